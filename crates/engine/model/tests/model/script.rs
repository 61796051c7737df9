//! Test helpers that build traces from short scripts, and format states as text.

use std::collections::BTreeSet;

use brownout_base::Seed;
use brownout_model::*;

/// Builds a trace from steps separated by `;`. The steps before `|` build the starting tree.
///
/// For example, `write f 0 a 600` writes 600 copies of the letter `a` to `f` at offset 0. The
/// step `extra @w` adds the extra directory `/w`, which the other steps know as `@w`.
pub(crate) fn trace(script: &str) -> Trace {
    let (setup, workload) = script.split_once('|').unwrap_or(("", script));
    let mut tree = FileTree::new(Attrs::default());
    let mut acks = Vec::new();
    for line in setup.split(';').filter(|line| !line.trim().is_empty()) {
        tree.apply(&parse_step(&tree, line, &mut acks).unwrap()).unwrap();
    }
    tree.mark_as_base();
    let mut trace = Trace::new(tree.clone());
    for line in workload.split(';').filter(|line| !line.trim().is_empty()) {
        let change = parse_step(&tree, line, &mut acks).unwrap_or_else(|| panic!("cannot {line}"));
        tree.apply(&change).unwrap();
        push(&mut trace, change, line);
    }
    trace.acks = acks.into();
    trace
}

pub(crate) fn push(trace: &mut Trace, change: Change, line: &str) {
    let call = line.split_whitespace().next().unwrap().to_owned();
    let known = trace.origins.iter().position(|origin| origin.call == call).unwrap_or_else(|| {
        // Each kind of store has a call site of its own.
        let site = StackFrame { address: call.clone(), ..StackFrame::default() };
        let stack = if call.starts_with("store") { vec![site] } else { Vec::new() };
        trace.origins.push(OpOrigin { call, process: "test".into(), stack, ..OpOrigin::default() });
        trace.origins.len() - 1
    });
    trace.push(change, OpOriginId(known as u32));
    trace.ops.last_mut().unwrap().atomicity = match trace.origins[known].call.as_str() {
        "untorn-write" => Atomicity::Untorn,
        "fallocate" => Atomicity::Stepwise,
        call if call.starts_with("store") => Atomicity::Store,
        _ => Atomicity::Default,
    };
}

pub(crate) fn parse_step(tree: &FileTree, line: &str, acks: &mut Vec<u8>) -> Option<Change> {
    let line = line.replace('@', "\0\0");
    let words: Vec<&str> = line.split_whitespace().collect();
    let inode = || tree.lookup(words[1].trim_start_matches('.').as_bytes());
    let number = |index: usize| words[index].parse::<u64>().unwrap();
    let dentry = |index: usize| {
        let (dir, name) = words[index].rsplit_once('/').unwrap_or(("", words[index]));
        Some(Dentry {
            dir: tree.lookup(dir.as_bytes())?,
            name: FileName::of_tree(name.as_bytes())?,
        })
    };
    let create = |kind| {
        Some(Change::Create {
            inode: tree.next_inode(),
            dentry: Some(dentry(1)?),
            kind,
            attrs: Attrs::default(),
        })
    };
    Some(match words[0] {
        "create" => create(InodeKind::File)?,
        "mkdir" | "extra" => create(InodeKind::Dir)?,
        "link" => Change::Link { inode: inode()?, dentry: dentry(2)? },
        "unlink" => Change::Unlink { dentry: dentry(1)? },
        "rename" => Change::Rename { from: dentry(1)?, to: dentry(2)? },
        "exchange" => Change::Exchange { from: dentry(1)?, to: dentry(2)? },
        "write" | "untorn-write" | "store-mark" | "store-body" | "store-copy" => Change::Write {
            inode: inode()?,
            offset: number(2),
            data: words[3].repeat(number(4) as usize).into(),
        },
        "punch" => Change::Zero { inode: inode()?, span: ByteSpan::at(number(2), number(3)) },
        "truncate" | "fallocate" => Change::Resize { inode: inode()?, size: number(2) },
        "collapse" => Change::Shift {
            inode: inode()?,
            shift: ExtentShift::Collapse(ByteSpan::at(number(2), number(3))),
        },
        "insert" => Change::Shift {
            inode: inode()?,
            shift: ExtentShift::Insert(ByteSpan::at(number(2), number(3))),
        },
        "chmod" => Change::Attr {
            inode: inode()?,
            change: AttrChange::Access { mode: number(2) as u32, uid: 0, gid: 0 },
        },
        "fsync" => Change::Sync { inode: inode()?, scope: SyncScope::Full },
        "fdatasync" => Change::Sync { inode: inode()?, scope: SyncScope::Data },
        "syncfs" => Change::Sync { inode: inode()?, scope: SyncScope::Filesystem },
        "flagged" => Change::Sync { inode: inode()?, scope: SyncScope::InodeFlag },
        "msync" => Change::Sync {
            inode: inode()?,
            scope: SyncScope::Range(ByteSpan::at(number(2), number(3))),
        },
        "failed-fsync" => Change::FailedSync { inode: inode()?, span: ByteSpan::ALL },
        "sync_file_range" => Change::SyncHint { inode: inode()? },
        "sync" => Change::SyncAll,
        "ack" => {
            acks.extend_from_slice(b"done\n");
            Change::Ack { upto: acks.len() }
        }
        other => panic!("unknown step {other}"),
    })
}

/// Formats a tree like `d/ d/f=a3.0x2`, in which the file `d/f` holds three `a`s and two zeros.
pub(crate) fn format_tree(tree: &FileTree) -> String {
    let mut entries: Vec<String> = (tree.paths().into_iter())
        .map(|(path, _, inode)| {
            let mode = Some(tree.node(inode).unwrap().attrs.mode)
                .filter(|mode| *mode != 0)
                .map_or(String::new(), |mode| format!("({mode})"));
            tree.content(inode).map_or(format!("{path}/{mode}"), |content| {
                format!("{path}{mode}={}", format_content(content))
            })
        })
        .collect();
    entries.sort();
    entries.join(" ")
}

pub(crate) fn format_content(content: &FileContent) -> String {
    let bytes = content.read(ByteSpan::ALL);
    let run = |run: &[u8]| {
        if run[0] == 0 {
            format!("0x{}", run.len())
        } else {
            format!("{}{}", run[0] as char, run.len())
        }
    };
    bytes.chunk_by(|a, b| a == b).map(run).collect::<Vec<_>>().join(".")
}

pub(crate) fn all_states(
    timeline: &Timeline,
    rules: impl Into<CrashRules>,
) -> (Vec<(Crash, State)>, Coverage) {
    let mut states = Vec::new();
    let coverage = enumerate_states(
        &DurabilityPoints::new(timeline, rules.into()),
        &CrashScope::default(),
        StateBudget { states: 50_000, seed: Seed(1) },
        |crash, state, _| {
            states.push((crash, state));
            VisitResult::New
        },
    );
    (states, coverage)
}

/// Every tree that a crash after the whole of `script` can leave.
pub(crate) fn outcomes(script: &str, model: PersistenceModel) -> BTreeSet<String> {
    outcomes_of(trace(&format!("{script}; ack")), model)
}

pub(crate) fn outcomes_of(trace: Trace, model: PersistenceModel) -> BTreeSet<String> {
    let timeline = Timeline::new(trace).unwrap();
    let (states, coverage) = all_states(&timeline, model);
    assert!(coverage.is_exhaustive(), "{coverage:?}");
    let at_end = states.iter().filter(|(_, state)| state.acked == timeline.trace().acks.len());
    at_end.map(|(_, state)| format_tree(&state.tree)).collect()
}

#[track_caller]
pub(crate) fn assert_outcomes(script: &str, model: PersistenceModel, expected: &[&str]) {
    assert_eq!(
        outcomes(script, model),
        expected.iter().map(|tree| tree.to_string()).collect(),
        "{model}: {script}"
    );
}
