//! Every call that takes a path, on every type of file and through every kind of bad path.

use super::Catalogue;
use super::kit::*;
use crate::call::Kind;

pub(super) fn add(cases: &mut Catalogue) {
    for verb in verbs() {
        cases.rule = "a call acts on the types of file that its manual page gives, refuses the rest, and changes nothing if it fails";
        for shape in Shape::all() {
            // A device is never opened. Whether a socket can have attributes depends on the kernel.
            let is_left_out = matches!(shape, Shape::Of(kind) if (kind.is_device() && verb.opens()) || (kind == Kind::Socket && verb.name.ends_with("xattr")));
            if !is_left_out && !verb.name.starts_with("rename") {
                cases.add(format!("{}/on-{}", verb.name, shape.name()), move |s| {
                    verb.prepare(s).and_then(|()| s.shape("x", shape))?;
                    s.test((verb.call)("x"))
                });
            }
        }
        cases.rule = "a path is resolved as path_resolution(7) says";
        let paths = [
            ("under-absent", Shape::Absent, "x/y"),
            ("under-file", Shape::Of(Kind::File), "x/y"),
            ("under-fifo", Shape::Of(Kind::Fifo), "x/y"),
            ("under-dangling-link", Shape::Of(Kind::Symlink), "x/y"),
            ("under-link-to-dir", Shape::LinkToDir, "x/y"),
            ("in-subdirectory", Shape::FullDir, "x//./inside"),
            ("through-dot-dot", Shape::FullDir, "x/../x/inside"),
            ("slash-after-file", Shape::Of(Kind::File), "x/"),
            ("slash-after-dir", Shape::Of(Kind::Dir), "x/"),
            ("slash-after-absent", Shape::Absent, "x/"),
            ("dot", Shape::Of(Kind::Dir), "x/."),
        ];
        for (id, shape, name) in paths {
            cases.add(format!("{}/{id}", verb.name), move |s| {
                verb.prepare(s).and_then(|()| s.shape("x", shape))?;
                s.test((verb.call)(name))
            });
        }
        cases.add(format!("{}/dot-dot", verb.name), move |s| {
            verb.prepare(s).and_then(|()| s.dir("x", 0o755)).and_then(|()| s.dir("x/y", 0o755))?;
            s.test((verb.call)("x/y/.."))
        });
        cases.add(format!("{}/through-a-loop", verb.name), move |s| {
            verb.prepare(s).and_then(|()| s.all([symlink("y", "x"), symlink("x", "y")]))?;
            s.test((verb.call)("x/z"))
        });
    }
}
