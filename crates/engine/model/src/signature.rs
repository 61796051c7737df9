//! Recognises operations that are repeats of one another.
//!
//! A loop that commits ten thousand times makes the same few calls on paths of the same shape. The
//! explorer uses that to spread its budget, and the diagnosis to report one cause once.

use std::collections::{HashMap, HashSet};

use xxhash_rust::xxh3::xxh3_64;

use crate::name::TreePath;
use crate::timeline::Step;
use crate::trace::{Change, Frame, Origin, Trace};

/// A hash of what makes operations alike. It orders nothing and is never stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Signature(pub(crate) u64);

impl Signature {
    fn of<'a>(parts: impl IntoIterator<Item = &'a str>) -> Self {
        Self(xxh3_64(parts.into_iter().collect::<Vec<&str>>().join("\0").as_bytes()))
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self(xxh3_64(&(u128::from(self.0) << 64 | u128::from(other.0)).to_le_bytes()))
    }
}

/// The kind of `change`, in a word that is also part of a finding's id.
pub(crate) fn verb(change: &Change) -> &'static str {
    match change {
        Change::Create { .. } => "create",
        Change::Link { .. } => "link",
        Change::Unlink { .. } => "unlink",
        Change::Rename { .. } => "rename",
        Change::Exchange { .. } => "exchange",
        Change::Write { .. } => "write",
        Change::Zero { .. } => "zero",
        Change::Resize { .. } => "resize",
        Change::Shift { .. } => "shift",
        Change::Attr { .. } => "attribute",
        Change::Sync { .. } | Change::SyncAll => "sync",
        Change::FailedSync { .. } => "failed-sync",
        Change::Hint { .. } => "hint",
        Change::Fault { .. } => "fault",
        Change::Ack { .. } => "acknowledgement",
    }
}

/// The path that identifies `step` from one run to the next. A temporary file's own name is often
/// random, so it goes by the name that it is given in the end.
pub(crate) fn lasting_path<'a>(
    change: &Change,
    step: &'a Step,
    last_paths: impl FnOnce(crate::Inode) -> &'a TreePath,
) -> &'a TreePath {
    match (change, step.subject) {
        (Change::Link { .. } | Change::Unlink { .. }, _) | (_, None) => &step.path,
        (_, Some(inode)) => step.new_path.as_ref().unwrap_or_else(|| last_paths(inode)),
    }
}

/// Fills in the signatures of `steps`.
pub(crate) fn assign(trace: &Trace, last_paths: &[TreePath], steps: &mut [Step]) {
    let origins: Vec<(Signature, Signature)> = (trace.origins.iter())
        .map(|origin| {
            let line = origin.stack.first().map(|Frame { function, source, address }| {
                source.as_deref().or(function.as_deref()).unwrap_or(address)
            });
            let callers = origin.stack.iter().map(|frame| frame.address.as_str());
            (Signature::of([origin.process.as_str(), line.unwrap_or("")]), Signature::of(callers))
        })
        .collect();
    let mut shapes: HashMap<TreePath, Signature> = HashMap::new();
    // The shapes of path that each call is used for, in one process and in all.
    let mut uses: HashMap<(Signature, Option<u32>), HashSet<Signature>> = HashMap::new();
    for (op, step) in trace.ops.iter().zip(&mut *steps) {
        let path = lasting_path(&op.change, step, |inode| &last_paths[inode.index()]).clone();
        let shape =
            *shapes.entry(path).or_insert_with_key(|path| Signature::of([shape(path).as_str()]));
        let (verb, (line, callers)) =
            (Signature::of([verb(&op.change)]), origins[op.origin.0 as usize]);
        (step.pattern, step.site) = (verb.and(line).and(shape), verb.and(line).and(callers));
        for process in [None, Some(trace.origins[op.origin.0 as usize].process_number)] {
            uses.entry((step.site, process)).or_default().insert(shape);
        }
    }
    for (op, step) in trace.ops.iter().zip(steps) {
        let origin = &trace.origins[op.origin.0 as usize];
        let shapes = |process: Option<u32>| uses.get(&(step.site, process)).map_or(0, HashSet::len);
        // One routine that handles file after file is one place in the program, whatever their names.
        if shapes(None) >= MANY_SHAPES
            || (shapes(Some(origin.process_number)) > 1 && tells_place(origin))
        {
            step.pattern = step.site;
        } else {
            step.site = step.site.and(step.pattern);
        }
    }
}

/// A call that is used for this many shapes of path is taken to be in a loop over files.
const MANY_SHAPES: usize = 6;

/// Whether the stack says where in the user's program the call is. An interpreter's does not.
fn tells_place(origin: &Origin) -> bool {
    const INTERPRETERS: [&str; 17] = [
        "python",
        "libpython",
        "pypy",
        "perl",
        "ruby",
        "libruby",
        "node",
        "libnode",
        "libuv",
        "libjava",
        "libnio",
        "php",
        "lua",
        "dash",
        "bash",
        "zsh",
        "busybox",
    ];
    origin.stack.len() > 1
        && !origin
            .stack
            .iter()
            .any(|frame| INTERPRETERS.iter().any(|name| frame.address.starts_with(name)))
}

/// `path` with `#` for whatever looks like a counter, a hash or a random suffix.
pub fn shape(path: &TreePath) -> String {
    path.to_string().split('/').map(shape_of_name).collect::<Vec<String>>().join("/")
}

fn shape_of_name(name: &str) -> String {
    let lower = name.to_ascii_lowercase();
    let temporary =
        ["tmp", "temp"].iter().filter_map(|word| Some(lower.find(word)? + word.len())).min();
    // mkstemp and its kin put six or more random characters after the word.
    let (name, random_tail) = match temporary {
        Some(end) if name.len() - end >= 6 && !lower[end..].starts_with("late") => {
            (&name[..end], "#")
        }
        _ => (name, ""),
    };
    let mut shaped = String::new();
    for piece in name.split_inclusive(|letter: char| !letter.is_ascii_alphanumeric()) {
        let word = piece.trim_end_matches(|letter: char| !letter.is_ascii_alphanumeric());
        let has_digit = word.bytes().any(|byte| byte.is_ascii_digit());
        let is_hex = !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        // Two hex letters alone are a directory of a hashed store, unless they spell `db`.
        if is_hex
            && (has_digit || word.len() >= 8 || (name.len() == 2 && word == name && name != "db"))
        {
            shaped.push('#');
        } else {
            for letter in word.chars() {
                if !letter.is_ascii_digit() {
                    shaped.push(letter);
                } else if !shaped.ends_with('#') {
                    shaped.push('#');
                }
            }
        }
        shaped.push_str(&piece[word.len()..]);
    }
    shaped + random_tail
}

#[cfg(test)]
mod tests {
    use super::shape_of_name;

    #[test]
    fn counters_hashes_and_random_suffixes_share_a_shape() {
        for (name, shape) in [
            ("db-journal", "db-journal"),
            ("db", "db"),
            ("a~", "a~"),
            ("ef", "#"),
            ("000012.log", "#.log"),
            ("segment17.dat", "segment#.dat"),
            ("e69de29bb2d1d6434b8b29ae775ad8c2e48c5391", "#"),
            ("tmp_obj_XaBcDe", "tmp#"),
            ("state.tmp", "state.tmp"),
            ("template.html", "template.html"),
            ("r\u{e9}sum\u{e9} 2", "r\u{e9}sum\u{e9} #"),
        ] {
            assert_eq!(shape_of_name(name), shape, "{name}");
        }
    }
}
