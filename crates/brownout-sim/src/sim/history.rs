//! The operations and acknowledgements that a simulated filesystem has seen since its last durable
//! tree. Forks share this data.

use std::collections::HashMap;
use std::panic::Location;
use std::path::{Path, PathBuf};

use brownout_model::{Change, CrashPoint, OpOrigin, OpOriginId, StackFrame, Trace};
use bytes::Bytes;
use rpds::ListSync;

use super::projection::DentryIndexedTree;

/// How many trailing components of a dependency's absolute source path a report shows.
const PARTS_SHOWN: usize = 3;

/// One operation on the simulated filesystem, with the source line that made it.
#[derive(Clone)]
pub(super) struct LoggedOp {
    pub(super) change: Change,
    pub(super) call: &'static str,
    pub(super) caller: &'static Location<'static>,
}

/// A durable starting tree, and the operations that have been made on it since.
#[derive(Clone)]
pub(super) struct OpHistory {
    pub(super) start: DentryIndexedTree,
    /// The operations, newest first.
    entries: ListSync<LoggedOp>,
}

fn oldest_first<T>(list: &ListSync<T>) -> Vec<&T> {
    let mut items: Vec<&T> = list.iter().collect();
    items.reverse();
    items
}

fn frame(caller: &Location<'_>) -> StackFrame {
    let file = Path::new(caller.file());
    let hidden =
        if file.has_root() { file.components().count().saturating_sub(PARTS_SHOWN) } else { 0 };
    let shown: PathBuf = file.components().skip(hidden).collect();
    let address = format!("{}:{}", shown.display(), caller.line());
    StackFrame { address, ..StackFrame::default() }
}

impl OpHistory {
    pub(super) fn new(start: DentryIndexedTree) -> Self {
        Self { start, entries: ListSync::new_sync() }
    }

    pub(super) fn now(&self) -> CrashPoint {
        CrashPoint(self.entries.len() as u32)
    }

    pub(super) fn push(&mut self, entry: LoggedOp) {
        self.entries.push_front_mut(entry);
    }

    pub(super) fn entries(&self) -> Vec<&LoggedOp> {
        oldest_first(&self.entries)
    }

    /// This history as a trace, attributed to `process` and with the acknowledgements `acks`.
    pub(super) fn trace(&self, process: &str, acks: &AckLog) -> Trace {
        let bytes =
            oldest_first(&acks.recent).into_iter().flat_map(|line| line.bytes().chain([b'\n']));
        let mut trace = Trace { acks: bytes.collect(), ..Trace::new(self.start.tree.clone()) };
        let mut origins: HashMap<(&str, &Location<'_>), OpOriginId> = HashMap::new();
        for LoggedOp { change, call, caller } in self.entries() {
            let origin = *origins.entry((call, caller)).or_insert_with(|| {
                let (call, process, stack) =
                    ((*call).to_owned(), process.to_owned(), vec![frame(caller)]);
                trace.origins.push(OpOrigin { call, process, stack, ..OpOrigin::default() });
                OpOriginId(trace.origins.len() as u32 - 1)
            });
            trace.push(change.clone(), origin);
        }
        trace
    }
}

/// The lines that the workload has acknowledged, or those that its recoveries have.
#[derive(Clone, Default)]
pub(super) struct AckLog {
    /// The lines acknowledged before a crash test's crash, each ending in a newline.
    pub(super) inherited: Bytes,
    /// The lines acknowledged on this filesystem, newest first.
    recent: ListSync<String>,
    recent_bytes: usize,
    pub(super) were_read: bool,
}

impl AckLog {
    /// Adds `line`, and returns the total bytes acknowledged on this filesystem.
    pub(super) fn push(&mut self, line: String) -> usize {
        self.recent_bytes += line.len() + 1;
        self.recent.push_front_mut(line);
        self.recent_bytes
    }

    /// Whether any line has been acknowledged on this filesystem.
    pub(super) fn has_recent(&self) -> bool {
        self.recent_bytes > 0
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let inherited = String::from_utf8_lossy(&self.inherited);
        let recent = oldest_first(&self.recent).into_iter().cloned();
        inherited.split_terminator('\n').map(str::to_owned).chain(recent).collect()
    }
}
