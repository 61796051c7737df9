//! Sizes, names and paths at and past their limits. These have wrecked filesystems, so they come
//! last and alone, and the likeliest to do so last of all.

use super::kit::*;
use super::{Catalogue, Phase};
use crate::call::{Call, Kind, Target};
use crate::feature::Feature;
use crate::session::{Flow, Session};

const PATH_MAX: usize = 4096;

/// Makes directories, and gives a path of `len` bytes in the deepest.
fn deep_path(s: &mut Session<'_>, len: usize) -> Flow<String> {
    let (name, mut path) = ("d".repeat(s.terms.facts.name_max.min(255) / 2), String::new());
    let watch = std::mem::replace(&mut s.watch, crate::session::Watch::Never);
    // The directories are part of what is tested.
    s.begin();
    while path.len() + name.len() + 2 <= len {
        path += &name;
        s.dir(&path, 0o755)?;
        path += "/";
    }
    s.watch = watch;
    Ok(path.clone() + &"f".repeat(len - path.len()))
}

/// Makes what `verb` acts on at `name`, unless it makes that itself, and then tries it.
fn apply(s: &mut Session<'_>, verb: Verb, name: &str) -> Flow {
    if !verb.creates() {
        s.make_one(name, if verb.name == "rmdir" { Kind::Dir } else { Kind::File })?;
    }
    s.test((verb.call)(name))
}

pub(super) fn add(cases: &mut Catalogue) {
    cases.phase = Phase::Alone;
    // A socket's path has a far lower limit of its own.
    let verbs = || verbs().filter(|verb| verb.name != "bind");
    cases.rule = "a name as long as statfs allows, and a path of 4,095 bytes, work like any other: path_resolution(7)";
    for verb in verbs() {
        cases.add(format!("{}/longest-name", verb.name), move |s| {
            verb.prepare(s).map(|()| s.begin())?;
            apply(s, verb, &"n".repeat(s.terms.facts.name_max))
        });
    }
    for verb in verbs().filter(|verb| {
        ["chmod", "open-create", "mkdir", "symlink", "link-to", "rename-to", "unlink"]
            .contains(&verb.name)
    }) {
        cases.add(format!("{}/longest-path", verb.name), move |s| {
            let path = verb.prepare(s).and_then(|()| deep_path(s, PATH_MAX - 1))?;
            apply(s, verb, &path)?;
            s.all(s.model.is_open(F0).then_some(Call::Close(F0)))?;
            s.test((verb.call)(&(path + "f")))
        });
    }
    cases.rule = "a long target is kept whole, or is refused: symlink(2)";
    for len in [1023, 1024, PATH_MAX - 1, PATH_MAX] {
        cases.add(format!("symlink/target-of-{len}-bytes"), move |s| {
            s.test(symlink(&"t/".repeat(len)[..len], "x"))
        });
    }
    cases.rule = "a huge size is set, or is refused with EFBIG: truncate(2), write(2)";
    for (id, size) in [
        ("a-petabyte", 999_999_999_999_999),
        ("17-tib", 17 << 40),
        ("the-largest-offset", i64::MAX),
    ] {
        for (verb, target) in [("truncate", path("f")), ("ftruncate", Target::Fd(F0))] {
            cases.add(format!("{verb}/to-{id}"), move |s| {
                s.need(Feature::Sparse).and_then(|()| s.open_file(F0, "f", 0))?;
                s.tests([Call::Truncate { target: target.clone(), size }, truncate(F0, 0)])
            });
        }
    }
    cases.rule = "a name that is too long is refused with ENAMETOOLONG, and is never cut short: path_resolution(7)";
    for verb in verbs() {
        cases.add(format!("{}/name-too-long", verb.name), move |s| {
            let longest = "n".repeat(s.terms.facts.name_max);
            // If the name were cut short, it would be this file's.
            if !verb.creates() {
                s.file(&longest, 10)?;
            }
            verb.prepare(s).and_then(|()| s.test((verb.call)(&(longest + "n"))))
        });
    }
}
