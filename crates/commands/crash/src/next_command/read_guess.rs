//! Suggests a `--read` command for a test that has nothing to judge its states with.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use brownout_model::{ByteSpan, Timeline};
use brownout_report::{NextCommand, shell_word, shell_words};

use super::edit::TestEdit;
use crate::{CrashOptions, TraceSource};

const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
/// The suggested `cat` names at most this many files.
const MAX_FILES: usize = 4;

/// The test with a `--read` in place of its check, unless it already has one.
pub(super) fn suggest(options: &CrashOptions, timeline: &Timeline) -> Option<NextCommand> {
    if options.checking.read.is_some() {
        return None;
    }
    let mut edit = TestEdit::new(options);
    if options.checking.check.is_some() {
        edit = edit.remove("check");
    }
    // An option that was typed after `--` went to the workload.
    if let TraceSource::Workload(words) = &options.source
        && let [workload @ .., option, command] = &words[..]
        && let Some(key @ ("read" | "check")) = option.to_str().and_then(|it| it.strip_prefix("--"))
        && !workload.is_empty()
    {
        let workload = TraceSource::Workload(workload.to_vec());
        return Some(edit.set(key, command).set_workload(workload).finish());
    }
    let changed: HashSet<_> = timeline.ops().filter_map(|op| timeline.subject(op)).collect();
    let tree = timeline.final_tree();
    let mut files = Vec::new();
    for (path, _, content) in tree.files().filter(|(_, inode, _)| changed.contains(inode)) {
        let mut name =
            OsString::from(if path.as_user_path().starts_with(b"-") { "./" } else { "" });
        name.push(OsStr::from_bytes(&path.as_user_path()));
        if content.read(ByteSpan::at(0, SQLITE_MAGIC.len() as u64)) == SQLITE_MAGIC {
            return Some(edit.set("read", format!("sqlite3 {} .dump", shell_word(name))).finish());
        }
        files.push(name);
    }
    files.truncate(MAX_FILES);
    let command =
        if files.is_empty() { "ls".into() } else { format!("cat {}", shell_words(&files)) };
    let step = format!(
        "if your program has a command that prints its data, use that in place of `{command}`, \
         which also fails on states that the program can repair"
    );
    Some(edit.set("read", command).finish().after_step(step))
}
