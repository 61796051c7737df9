//! Cases that try every call that takes a path, on every type of file and with every kind of bad
//! path.

use super::helpers::FileFixture::{LinkToDir, Missing, NonEmptyDir, Plain};
use super::helpers::*;

pub(super) fn add(cases: &mut CaseList) {
    for op in path_calls() {
        cases.rule = "a call accepts the file types that its manual page lists, rejects the \
            others, and changes nothing if it fails";
        for fixture in FileFixture::all() {
            // Device nodes are never opened. Whether a socket can have xattrs depends on the
            // kernel.
            let is_left_out = match fixture {
                Plain(Char | Block) => op.opens(),
                Plain(Socket) => op.name.ends_with("xattr"),
                _ => false,
            };
            if !is_left_out && !op.name.starts_with("rename") {
                cases.add(format!("{}/on-{}", op.name, fixture.name()), move |s| {
                    op.prepare(s)?;
                    s.create_fixture("x", fixture)?;
                    s.test((op.call)("x"))
                });
            }
        }
        cases.rule = "a path is resolved as path_resolution(7) specifies";
        let paths = [
            ("under-absent", Missing, "x/y"),
            ("under-file", Plain(File), "x/y"),
            ("under-fifo", Plain(Fifo), "x/y"),
            ("under-dangling-link", Plain(Symlink), "x/y"),
            ("under-link-to-dir", LinkToDir, "x/y"),
            ("in-subdirectory", NonEmptyDir, "x//./inside"),
            ("through-dot-dot", NonEmptyDir, "x/../x/inside"),
            ("slash-after-file", Plain(File), "x/"),
            ("slash-after-dir", Plain(Dir), "x/"),
            ("slash-after-absent", Missing, "x/"),
            ("dot", Plain(Dir), "x/."),
        ];
        for (id, fixture, name) in paths {
            cases.add(format!("{}/{id}", op.name), move |s| {
                op.prepare(s)?;
                s.create_fixture("x", fixture)?;
                s.test((op.call)(name))
            });
        }
        cases.add(format!("{}/dot-dot", op.name), move |s| {
            op.prepare(s)?;
            s.create_dir("x", 0o755)?;
            s.create_dir("x/y", 0o755)?;
            s.test((op.call)("x/y/.."))
        });
        cases.add(format!("{}/through-a-loop", op.name), move |s| {
            op.prepare(s)?;
            s.setup([symlink("y", "x"), symlink("x", "y")])?;
            s.test((op.call)("x/z"))
        });
    }
}
