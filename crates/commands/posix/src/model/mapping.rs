//! The calls on a mapping, by `mmap(2)`.

use brownout_sys::page_bytes;
use libc::{EACCES, EFAULT};

use super::Model;
use super::judge::Judge;
use super::node::{Id, SET_ID};
use crate::answer::Reply;
use crate::call::{Call, Data};

#[derive(Clone)]
pub(super) struct Mapping {
    pub(super) node: Id,
    range: std::ops::Range<u64>,
    is_shared: bool,
    is_writable: bool,
    /// What has been stored, if it is private.
    stores: Vec<(u64, Data)>,
}

impl Model {
    /// Whether `call` stays where it raises no signal. What a store past the end of the file does is left open.
    pub(super) fn admits_access(&self, call: &Call) -> bool {
        let Some(mapping) = &self.mapping else { return false };
        let size = self[mapping.node].content.size;
        let is_inside = |at: u64, len: u64, end: u64| {
            mapping.range.start <= at && at + len <= mapping.range.end.min(end)
        };
        match *call {
            Call::Store { at, data } => mapping.is_writable && is_inside(at, data.len, size),
            Call::Load { at, len } => is_inside(at, len, size.next_multiple_of(page_bytes())),
            Call::Touch { at } => is_inside(at, 1, u64::MAX),
            _ => true,
        }
    }

    pub(super) fn on_mapping(&mut self, judge: &mut Judge<'_>, call: &Call) -> Option<()> {
        if let Call::Map { fd, at, len, shared, writable } = *call {
            let file = self.file(fd)?;
            judge.must(!file.reads() || (shared && writable && !file.writes()), &[EACCES]);
            judge.settle()?;
            let range = at..(at + len).next_multiple_of(page_bytes());
            self.mapping = Some(Mapping {
                node: file.node,
                range,
                is_shared: shared,
                is_writable: writable,
                stores: Vec::new(),
            });
            return Some(());
        }
        let mapping = self.mapping.as_mut()?;
        let node = &mut self.nodes[mapping.node.0];
        judge.must(
            matches!(*call, Call::Touch { at } if at >= node.content.size.next_multiple_of(page_bytes())),
            &[EFAULT],
        );
        match (call, judge.settle()?) {
            (&Call::Load { at, len }, Reply::Bytes(bytes)) if mapping.stores.is_empty() => {
                return judge.bytes("data", bytes, &node.content.padded(at, len), at);
            }
            (&Call::Load { at, len }, Reply::Bytes(bytes)) => {
                let mut private = node.content.clone();
                mapping.stores.iter().for_each(|(at, data)| private.write(*at, data.bytes()));
                return judge.bytes("data", bytes, &private.padded(at, len), at);
            }
            (&Call::Store { at, data }, _) if mapping.is_shared => {
                node.content.write(at, data.bytes())
            }
            (&Call::Store { at, data }, _) => mapping.stores.push((at, data)),
            _ => {}
        }
        if mapping.is_shared && mapping.is_writable {
            node.perhaps_modified();
            node.open_bits |= node.mode & SET_ID;
        }
        self.mapping.take_if(|_| *call == Call::Unmap);
        Some(())
    }
}
