//! Cases that try every call that takes a path, on every type of file and with every kind of bad
//! path.

use super::CaseList;
use super::helpers::*;
use crate::call::FileKind;

pub(super) fn add(cases: &mut CaseList) {
    for op in path_calls() {
        cases.rule = "a call accepts the file types that its manual page lists, rejects the \
            others, and changes nothing if it fails";
        for fixture in FileFixture::all() {
            // Device nodes are never opened. Whether a socket can have xattrs depends on the
            // kernel.
            let is_left_out = matches!(fixture, FileFixture::Plain(kind) if (kind.is_device() && op.opens()) || (kind == FileKind::Socket && op.name.ends_with("xattr")));
            if !is_left_out && !op.name.starts_with("rename") {
                cases.add(format!("{}/on-{}", op.name, fixture.name()), move |s| {
                    op.prepare(s).and_then(|()| s.create_fixture("x", fixture))?;
                    s.test((op.call)("x"))
                });
            }
        }
        cases.rule = "a path is resolved as path_resolution(7) specifies";
        let paths = [
            ("under-absent", FileFixture::Missing, "x/y"),
            ("under-file", FileFixture::Plain(FileKind::File), "x/y"),
            ("under-fifo", FileFixture::Plain(FileKind::Fifo), "x/y"),
            ("under-dangling-link", FileFixture::Plain(FileKind::Symlink), "x/y"),
            ("under-link-to-dir", FileFixture::LinkToDir, "x/y"),
            ("in-subdirectory", FileFixture::NonEmptyDir, "x//./inside"),
            ("through-dot-dot", FileFixture::NonEmptyDir, "x/../x/inside"),
            ("slash-after-file", FileFixture::Plain(FileKind::File), "x/"),
            ("slash-after-dir", FileFixture::Plain(FileKind::Dir), "x/"),
            ("slash-after-absent", FileFixture::Missing, "x/"),
            ("dot", FileFixture::Plain(FileKind::Dir), "x/."),
        ];
        for (id, fixture, name) in paths {
            cases.add(format!("{}/{id}", op.name), move |s| {
                op.prepare(s).and_then(|()| s.create_fixture("x", fixture))?;
                s.test((op.call)(name))
            });
        }
        cases.add(format!("{}/dot-dot", op.name), move |s| {
            op.prepare(s)
                .and_then(|()| s.create_dir("x", 0o755))
                .and_then(|()| s.create_dir("x/y", 0o755))?;
            s.test((op.call)("x/y/.."))
        });
        cases.add(format!("{}/through-a-loop", op.name), move |s| {
            op.prepare(s).and_then(|()| s.setup([symlink("y", "x"), symlink("x", "y")]))?;
            s.test((op.call)("x/z"))
        });
    }
}
