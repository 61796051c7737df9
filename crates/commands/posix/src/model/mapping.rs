//! Models memory mappings, as `mmap(2)` specifies them.

use std::borrow::Cow;

use brownout_sys::page_bytes;
use libc::{EACCES, EFAULT};

use super::PosixModel;
use super::node::NodeId;
use super::verifier::Verifier;
use crate::call::{FsCall, TestData};
use crate::mismatch::ResultField;

#[derive(Clone)]
pub(super) struct ModelMapping {
    pub(super) node: NodeId,
    range: std::ops::Range<u64>,
    shared: bool,
    writable: bool,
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
            FsCall::Store { at, data } => mapping.writable && is_inside(at, data.len, size),
            FsCall::Load { at, len } => is_inside(at, len, size.next_multiple_of(page_bytes())),
            FsCall::ProbePage { at } => is_inside(at, 1, u64::MAX),
            _ => true,
        }
    }
}

impl Verifier<'_> {
    pub(super) fn apply_mapping(&mut self, call: &FsCall) -> Option<()> {
        if let FsCall::Mmap { fd, at, len, shared, writable } = *call {
            let file = self.file(fd)?;
            self.must_fail(!file.is_readable(), &[EACCES]);
            self.must_fail(shared && writable && !file.is_writable(), &[EACCES]);
            self.succeeded()?;
            let (node, range) = (file.node, at..(at + len).next_multiple_of(page_bytes()));
            self.mapping = Some(ModelMapping { node, range, shared, writable, stores: Vec::new() });
            return Some(());
        }
        let ModelMapping { node, shared, writable, ref stores, .. } = *self.mapping.as_ref()?;
        if let FsCall::Load { at, len } = *call {
            let mut content = Cow::Borrowed(&self[node].content);
            for (at, data) in stores {
                content.to_mut().write(*at, data.bytes());
            }
            return self.returned_bytes(ResultField::Data, &content.read_padded(at, len), at);
        }
        if let FsCall::ProbePage { at } = *call {
            self.must_fail(at >= self[node].content.size.next_multiple_of(page_bytes()), &[EFAULT]);
        }
        self.succeeded()?;
        match *call {
            FsCall::Store { at, data } if shared => self[node].content.write(at, data.bytes()),
            FsCall::Store { at, data } => self.mapping.as_mut()?.stores.push((at, data)),
            FsCall::Munmap => self.mapping = None,
            _ => {}
        }
        if shared && writable {
            self[node].allow_new_times();
            self[node].allow_setid_loss();
        }
        Some(())
    }
}
