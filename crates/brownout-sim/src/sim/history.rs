//! What has been done and said since a durable tree. Copies share it.

use std::collections::HashMap;
use std::panic::Location;
use std::path::{Path, PathBuf};

use brownout_model::{Change, Frame, Origin, OriginId, Point, Trace};
use bytes::Bytes;
use rpds::ListSync;

use super::projection::Placed;

/// How much of a dependency's path is shown.
const PARTS_SHOWN: usize = 3;

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) change: Change,
    pub(super) call: &'static str,
    pub(super) caller: &'static Location<'static>,
}

#[derive(Clone)]
pub(super) struct History {
    pub(super) start: Placed,
    /// Newest first.
    entries: ListSync<Entry>,
}

fn oldest_first<T>(list: &ListSync<T>) -> Vec<&T> {
    let mut items: Vec<&T> = list.iter().collect();
    items.reverse();
    items
}

fn frame(caller: &Location<'_>) -> Frame {
    let file = Path::new(caller.file());
    let hidden =
        if file.has_root() { file.components().count().saturating_sub(PARTS_SHOWN) } else { 0 };
    let shown: PathBuf = file.components().skip(hidden).collect();
    Frame { address: format!("{}:{}", shown.display(), caller.line()), ..Frame::default() }
}

impl History {
    pub(super) fn new(start: Placed) -> Self {
        Self { start, entries: ListSync::new_sync() }
    }

    pub(super) fn now(&self) -> Point {
        Point(self.entries.len() as u32)
    }

    pub(super) fn push(&mut self, entry: Entry) {
        self.entries.push_front_mut(entry);
    }

    pub(super) fn entries(&self) -> Vec<&Entry> {
        oldest_first(&self.entries)
    }

    /// As a trace of `process`, which has said `acks`.
    pub(super) fn trace(&self, process: &str, acks: &Acks) -> Trace {
        let said =
            oldest_first(&acks.said).into_iter().flat_map(|line| line.bytes().chain([b'\n']));
        let mut trace = Trace { acks: said.collect(), ..Trace::new(self.start.tree.clone()) };
        let mut origins: HashMap<(&str, &Location<'_>), OriginId> = HashMap::new();
        for Entry { change, call, caller } in self.entries() {
            let origin = *origins.entry((call, caller)).or_insert_with(|| {
                let (call, process, stack) =
                    ((*call).to_owned(), process.to_owned(), vec![frame(caller)]);
                trace.origins.push(Origin { call, process, stack, ..Origin::default() });
                OriginId(trace.origins.len() as u32 - 1)
            });
            trace.push(change.clone(), origin);
        }
        trace
    }
}

/// Acknowledgements.
#[derive(Clone, Default)]
pub(super) struct Acks {
    /// Those from before a test's crash, each ending in a line feed.
    pub(super) inherited: Bytes,
    /// Newest first.
    said: ListSync<String>,
    said_bytes: usize,
    pub(super) were_read: bool,
}

impl Acks {
    /// Adds `line`, and says how many bytes have now been said.
    pub(super) fn say(&mut self, line: String) -> usize {
        self.said_bytes += line.len() + 1;
        self.said.push_front_mut(line);
        self.said_bytes
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let inherited = String::from_utf8_lossy(&self.inherited);
        inherited
            .split_terminator('\n')
            .map(str::to_owned)
            .chain(oldest_first(&self.said).into_iter().cloned())
            .collect()
    }
}
