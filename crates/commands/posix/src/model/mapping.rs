//! Models memory mappings, as `mmap(2)` specifies them.

use brownout_sys::page_bytes;
use libc::{EACCES, EFAULT};

use super::PosixModel;
use super::node::{NodeId, SET_ID};
use super::verifier::Verifier;
use crate::call::{FsCall, TestData};
use crate::call_result::CallOutput;
use crate::mismatch::ResultField;

#[derive(Clone)]
pub(super) struct ModelMapping {
    pub(super) node: NodeId,
    range: std::ops::Range<u64>,
    is_shared: bool,
    is_writable: bool,
    /// The stores made to a private mapping, which do not reach the file.
    stores: Vec<(u64, TestData)>,
}

impl PosixModel {
    /// Whether `call` accesses the mapping without raising a signal. Stores past the end of the
    /// file are excluded, because their effect is unspecified.
    pub(super) fn is_safe_access(&self, call: &FsCall) -> bool {
        let Some(mapping) = &self.mapping else { return false };
        let size = self[mapping.node].content.size;
        let is_inside = |at: u64, len: u64, end: u64| {
            mapping.range.start <= at && at + len <= mapping.range.end.min(end)
        };
        match *call {
            FsCall::Store { at, data } => mapping.is_writable && is_inside(at, data.len, size),
            FsCall::Load { at, len } => is_inside(at, len, size.next_multiple_of(page_bytes())),
            FsCall::ProbePage { at } => is_inside(at, 1, u64::MAX),
            _ => true,
        }
    }

    pub(super) fn apply_mapping(&mut self, verify: &mut Verifier<'_>, call: &FsCall) -> Option<()> {
        if let FsCall::Mmap { fd, at, len, shared, writable } = *call {
            let file = self.file(fd)?;
            verify.must_fail(!file.is_readable(), &[EACCES]);
            verify.must_fail(shared && writable && !file.is_writable(), &[EACCES]);
            verify.succeeded()?;
            let range = at..(at + len).next_multiple_of(page_bytes());
            self.mapping = Some(ModelMapping {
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
        if let FsCall::ProbePage { at } = *call {
            verify.must_fail(at >= node.content.size.next_multiple_of(page_bytes()), &[EFAULT]);
        }
        match (call, verify.succeeded()?) {
            (&FsCall::Load { at, len }, CallOutput::Bytes(bytes)) if mapping.stores.is_empty() => {
                return verify.bytes(
                    ResultField::Data,
                    bytes,
                    &node.content.read_padded(at, len),
                    at,
                );
            }
            (&FsCall::Load { at, len }, CallOutput::Bytes(bytes)) => {
                let mut private = node.content.clone();
                for (at, data) in &mapping.stores {
                    private.write(*at, data.bytes());
                }
                return verify.bytes(ResultField::Data, bytes, &private.read_padded(at, len), at);
            }
            (&FsCall::Store { at, data }, _) if mapping.is_shared => {
                node.content.write(at, data.bytes())
            }
            (&FsCall::Store { at, data }, _) => mapping.stores.push((at, data)),
            _ => {}
        }
        if mapping.is_shared && mapping.is_writable {
            node.allow_new_times();
            node.unspecified_bits |= node.mode & SET_ID;
        }
        if *call == FsCall::Munmap {
            self.mapping = None;
        }
        Some(())
    }
}
