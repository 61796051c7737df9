//! Compares the result of one call with the results that the model allows.

use std::fmt::Display;

use brownout_base::pluralize;

use crate::call_result::{CallOutput, CallResult, describe, errno_name};
use crate::mismatch::{Mismatch, ResultField};

/// Collects the errors that are allowed for one call, and records where its result differs.
pub(super) struct Verifier<'a> {
    result: &'a CallResult,
    must_fail: Vec<i32>,
    may_fail: Vec<i32>,
    mismatches: Vec<Mismatch>,
}

impl<'a> Verifier<'a> {
    pub(super) fn new(result: &'a CallResult) -> Self {
        Self { result, must_fail: Vec::new(), may_fail: Vec::new(), mismatches: Vec::new() }
    }

    pub(super) fn into_mismatches(self) -> Vec<Mismatch> {
        self.mismatches
    }

    /// If `applies`, the call must fail, and any of `errnos` is a correct error.
    pub(super) fn must_fail(&mut self, applies: bool, errnos: &[i32]) {
        if applies {
            self.must_fail.extend(errnos);
        }
    }

    /// If `applies`, the call may fail with one of `errnos`.
    pub(super) fn may_fail(&mut self, applies: bool, errnos: &[i32]) {
        if applies {
            self.may_fail.extend(errnos);
        }
    }

    /// Verifies that the call succeeded or failed as allowed. Returns its output if it correctly
    /// succeeded.
    pub(super) fn succeeded(&mut self) -> Option<&'a CallOutput> {
        match self.result {
            Ok(output) if self.must_fail.is_empty() => return Some(output),
            Err(errno) if self.must_fail.contains(errno) || self.may_fail.contains(errno) => {
                return None;
            }
            _ => {}
        }
        let mut names = Vec::from_iter(self.must_fail.iter().copied().map(errno_name));
        names.sort_unstable();
        names.dedup();
        let expected = if names.is_empty() { "success".to_owned() } else { names.join(" or ") };
        let got = if self.result.is_ok() { "success".to_owned() } else { describe(self.result) };
        self.fatal(ResultField::Errno, expected, got)
    }

    /// Verifies that the call failed, with `errno` or another allowed error.
    pub(super) fn failed_with<T>(&mut self, errno: i32) -> Option<T> {
        self.must_fail.push(errno);
        self.succeeded().and(None)
    }

    /// Unwraps the model's own `result`. If that is an errno, verifies that the call failed.
    pub(super) fn ok_or_failed<T>(&mut self, result: Result<T, i32>) -> Option<T> {
        result.map_or_else(|errno| self.failed_with(errno), Some)
    }

    /// Records a mismatch that ends the case.
    pub(super) fn fatal<T>(
        &mut self,
        field: impl Into<ResultField>,
        expected: impl Display,
        got: impl Display,
    ) -> Option<T> {
        self.mismatches.push(Mismatch::new(field, expected, got));
        None
    }

    /// Records a mismatch that lets the case continue, so that it does not hide later mismatches.
    pub(super) fn nonfatal(
        &mut self,
        field: impl Into<ResultField>,
        expected: impl Display,
        got: impl Display,
    ) {
        self.mismatches.push(Mismatch { is_fatal: false, ..Mismatch::new(field, expected, got) });
    }

    /// Verifies that `output` is the number `wanted`.
    pub(super) fn number(
        &mut self,
        field: impl Into<ResultField>,
        output: &CallOutput,
        wanted: u64,
    ) -> Option<()> {
        match output {
            CallOutput::Number(number) if *number != wanted => self.fatal(field, wanted, number),
            _ => Some(()),
        }
    }

    /// Verifies that `got` equals `wanted`. Both start at the file offset `at`.
    pub(super) fn bytes(
        &mut self,
        field: impl Into<ResultField>,
        got: &[u8],
        wanted: &[u8],
        at: u64,
    ) -> Option<()> {
        if got == wanted {
            return Some(());
        }
        let Some(first) = got.iter().zip(wanted).position(|(got, wanted)| got != wanted) else {
            let [wanted, got] = [wanted, got].map(|bytes| format!("{} bytes", bytes.len()));
            return self.fatal(field, wanted, got);
        };
        let sample = |bytes: &[u8]| {
            let hex = bytes[first..].iter().take(4).map(|byte| format!("{byte:02x}"));
            Vec::from_iter(hex).join(" ")
        };
        let wrong = got.iter().zip(wanted).filter(|(got, wanted)| got != wanted).count();
        let expected = format!("{} at offset {}", sample(wanted), at + first as u64);
        let got = format!("{} ({})", sample(got), pluralize(wrong, "wrong byte"));
        let position = Some(first as u64);
        self.mismatches.push(Mismatch { position, ..Mismatch::new(field, expected, got) });
        None
    }
}
