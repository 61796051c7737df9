//! Compares the result of one call with the results that the model allows.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::{Deref, DerefMut};

use brownout_base::pluralize;

use super::PosixModel;
use super::node::NodeId;
use crate::call::FileRef;
use crate::call_result::{CallOutput, CallResult, describe, errno_name};
use crate::mismatch::{Mismatch, ResultField};

/// Applies one call to the model, which it dereferences to. It collects the errors that are allowed
/// for the call, and records where the result differs.
pub(super) struct Verifier<'a> {
    model: &'a mut PosixModel,
    result: &'a CallResult,
    // These are cells, so that a rule can add to them while it borrows an inode from the model.
    must_fail: RefCell<Vec<i32>>,
    may_fail: RefCell<Vec<i32>>,
    mismatches: RefCell<Vec<Mismatch>>,
}

impl Deref for Verifier<'_> {
    type Target = PosixModel;

    fn deref(&self) -> &PosixModel {
        self.model
    }
}

impl DerefMut for Verifier<'_> {
    fn deref_mut(&mut self) -> &mut PosixModel {
        self.model
    }
}

impl<'a> Verifier<'a> {
    pub(super) fn new(model: &'a mut PosixModel, result: &'a CallResult) -> Self {
        let (must_fail, may_fail, mismatches) = Default::default();
        Self { model, result, must_fail, may_fail, mismatches }
    }

    pub(super) fn into_mismatches(self) -> Vec<Mismatch> {
        self.mismatches.into_inner()
    }

    /// If `applies`, the call must fail, and any of `errnos` is a correct error.
    pub(super) fn must_fail(&self, applies: bool, errnos: &[i32]) {
        if applies {
            self.must_fail.borrow_mut().extend(errnos);
        }
    }

    /// If `applies`, the call may fail with one of `errnos`.
    pub(super) fn may_fail(&self, applies: bool, errnos: &[i32]) {
        if applies {
            self.may_fail.borrow_mut().extend(errnos);
        }
    }

    /// The call must fail unless the caller has the permissions `wanted` on `id`.
    pub(super) fn require_permission(&self, id: NodeId, wanted: u32) {
        self.must_fail(!self.permits(id, wanted), &[libc::EACCES]);
    }

    /// Verifies that the call succeeded or failed as allowed. Returns its output if it correctly
    /// succeeded.
    pub(super) fn succeeded(&self) -> Option<&'a CallOutput> {
        let (must_fail, may_fail) = (self.must_fail.borrow(), self.may_fail.borrow());
        match self.result {
            Ok(output) if must_fail.is_empty() => return Some(output),
            Err(errno) if must_fail.contains(errno) || may_fail.contains(errno) => return None,
            _ => {}
        }
        let mut names = Vec::from_iter(must_fail.iter().copied().map(errno_name));
        names.sort_unstable();
        names.dedup();
        let expected = if names.is_empty() { "success".to_owned() } else { names.join(" or ") };
        let got = if self.result.is_ok() { "success".to_owned() } else { describe(self.result) };
        self.fatal(ResultField::Errno, expected, got)
    }

    /// Verifies that the call failed, with `errno` or another allowed error.
    pub(super) fn failed_with<T>(&self, errno: i32) -> Option<T> {
        self.must_fail(true, &[errno]);
        self.succeeded().and(None)
    }

    /// Unwraps the model's own `result`. If that is an errno, verifies that the call failed.
    pub(super) fn ok_or_failed<T>(&self, result: Result<T, i32>) -> Option<T> {
        result.map_or_else(|errno| self.failed_with(errno), Some)
    }

    /// The file that `target` refers to. If there is none, verifies that the call failed.
    pub(super) fn require_file(&self, target: &FileRef) -> Option<NodeId> {
        self.ok_or_failed(self.find(target))
    }

    /// Records a mismatch that ends the case.
    pub(super) fn fatal<T>(
        &self,
        field: impl Into<ResultField>,
        expected: impl Display,
        got: impl Display,
    ) -> Option<T> {
        self.mismatches.borrow_mut().push(Mismatch::new(field, expected, got));
        None
    }

    /// Records a mismatch that lets the case continue, so that it does not hide later mismatches.
    pub(super) fn nonfatal(&self, mismatch: Mismatch) {
        self.mismatches.borrow_mut().push(Mismatch { is_fatal: false, ..mismatch });
    }

    /// Like [`Self::nonfatal`], unless the same field of `id` has been reported before.
    pub(super) fn report_once(&mut self, id: NodeId, mismatch: Mismatch) {
        if !self[id].reported_fields.contains(&mismatch.field) {
            self[id].reported_fields.push(mismatch.field.clone());
            self.nonfatal(mismatch);
        }
    }

    /// Verifies that the call succeeded and returned the number `wanted`.
    pub(super) fn returned_number(&self, field: ResultField, wanted: u64) -> Option<()> {
        match self.succeeded()? {
            CallOutput::Number(number) if *number != wanted => self.fatal(field, wanted, number),
            _ => Some(()),
        }
    }

    /// Verifies that the call succeeded and returned `wanted`, which starts at the file offset
    /// `at`.
    pub(super) fn returned_bytes(
        &self,
        field: impl Into<ResultField>,
        wanted: &[u8],
        at: u64,
    ) -> Option<()> {
        let CallOutput::Bytes(got) = self.succeeded()? else { return None };
        if got == wanted {
            return Some(());
        }
        let Some(first) = got.iter().zip(wanted).position(|(got, wanted)| got != wanted) else {
            let [wanted, got] = [wanted, &got[..]].map(|bytes| format!("{} bytes", bytes.len()));
            return self.fatal(field, wanted, got);
        };
        let sample = |bytes: &[u8]| {
            let hex = bytes[first..].iter().take(4).map(|byte| format!("{byte:02x}"));
            Vec::from_iter(hex).join(" ")
        };
        let wrong = got.iter().zip(wanted).filter(|(got, wanted)| got != wanted).count();
        let expected = format!("{} at offset {}", sample(wanted), at + first as u64);
        let got = format!("{} ({})", sample(got), pluralize(wrong, "wrong byte"));
        let mismatch = Mismatch::new(field, expected, got);
        self.mismatches.borrow_mut().push(Mismatch { position: Some(first as u64), ..mismatch });
        None
    }
}
