//! Cases for sizes, names and paths at and beyond their limits.
//!
//! Such calls have broken real filesystems, so these cases run last and one at a time, with the
//! riskiest at the end.

use super::helpers::*;
use crate::call::PATH_MAX;

/// Creates nested directories, and returns a path of `len` bytes to a file in the deepest.
fn deep_path(s: &mut CaseSession<'_>, len: usize) -> CaseResult<String> {
    let name = "d".repeat(s.env.params.name_max.min(255) / 2);
    let mut path = String::new();
    let observe = std::mem::replace(&mut s.observe_mode, FileInspectionSchedule::Never);
    // Creating the directories is part of the test, and not setup.
    s.end_setup();
    while path.len() + name.len() + 2 <= len {
        path += &name;
        s.create_dir(&path, 0o755)?;
        path += "/";
    }
    s.observe_mode = observe;
    Ok(path.clone() + &"f".repeat(len - path.len()))
}

/// Creates the file that `op` needs at `name`, unless `op` creates it, and then tests `op`.
fn test_on_name(s: &mut CaseSession<'_>, op: PathCall, name: &str) -> CaseResult {
    if !op.creates() {
        s.create(name, op.target_kind())?;
    }
    s.test((op.call)(name))
}

pub(super) fn add(cases: &mut CaseList) {
    cases.phase = SuitePhase::Exclusive;
    // A socket address has a much lower length limit than a path.
    let ops = || path_calls().filter(|op| op.name != "bind");
    cases.rule = "a name of the maximum length that statfs reports and a path of 4,095 bytes \
        both work: path_resolution(7)";
    for op in ops() {
        cases.add(format!("{}/longest-name", op.name), move |s| {
            op.prepare(s)?;
            s.end_setup();
            test_on_name(s, op, &"n".repeat(s.env.params.name_max))
        });
    }
    let names = ["chmod", "open-create", "mkdir", "symlink", "link-to", "rename-to", "unlink"];
    for op in ops().filter(|op| names.contains(&op.name)) {
        cases.add(format!("{}/longest-path", op.name), move |s| {
            op.prepare(s)?;
            let path = deep_path(s, PATH_MAX - 1)?;
            test_on_name(s, op, &path)?;
            if s.model.is_open(F0) {
                s.setup([Close(F0)])?;
            }
            s.test((op.call)(&(path + "f")))
        });
    }
    cases.rule = "a long symlink target is either stored in full or rejected: symlink(2)";
    for len in [1023, 1024, PATH_MAX - 1, PATH_MAX] {
        cases.add(format!("symlink/target-of-{len}-bytes"), move |s| {
            s.test(symlink(&"t/".repeat(len)[..len], "x"))
        });
    }
    cases.rule = "a huge file size is either set or rejected with EFBIG: truncate(2), write(2)";
    for (id, size) in [
        ("a-petabyte", 999_999_999_999_999),
        ("17-tib", 17 << 40),
        ("the-largest-offset", i64::MAX),
    ] {
        for (op, target) in [("truncate", path("f")), ("ftruncate", Fd(F0))] {
            cases.add(format!("{op}/to-{id}"), move |s| {
                s.need(Feature::Sparse)?;
                s.open_file(F0, "f", 0)?;
                s.test_all([Truncate { target: target.clone(), size }, truncate(F0, 0)])
            });
        }
    }
    cases.rule = "a name that is too long is rejected with ENAMETOOLONG, and is never truncated: \
        path_resolution(7)";
    for op in ops() {
        cases.add(format!("{}/name-too-long", op.name), move |s| {
            let longest = "n".repeat(s.env.params.name_max);
            // If the filesystem truncated the long name, the call would find this file.
            if !op.creates() {
                s.create_file(&longest, 10)?;
            }
            op.prepare(s)?;
            s.test((op.call)(&(longest + "n")))
        });
    }
}
