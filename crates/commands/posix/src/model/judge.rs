//! Holds one answer against what is allowed.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::answer::{Answer, Reply, describe, errno_name};

/// One way in which an answer is not allowed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Mismatch {
    /// What is wrong, such as `result` or `link count`.
    pub(crate) field: String,
    pub(crate) expected: String,
    pub(crate) got: String,
    /// Whether the model no longer knows the state, so that the case cannot go on.
    pub(crate) is_fatal: bool,
    /// For bytes that differ, the first of them in the reply.
    pub(crate) position: Option<u64>,
}

pub(super) struct Judge<'a> {
    answer: &'a Answer,
    must: Vec<i32>,
    may: Vec<i32>,
    found: Vec<Mismatch>,
}

impl<'a> Judge<'a> {
    pub(super) fn new(answer: &'a Answer) -> Self {
        Self { answer, must: Vec::new(), may: Vec::new(), found: Vec::new() }
    }

    pub(super) fn into_mismatches(self) -> Vec<Mismatch> {
        self.found
    }

    /// If `applies`, the call must fail, and one of `errnos` is a right way.
    pub(super) fn must(&mut self, applies: bool, errnos: &[i32]) {
        self.must.extend(errnos.iter().filter(|_| applies));
    }

    /// If `applies`, the call may fail with one of `errnos`.
    pub(super) fn may(&mut self, applies: bool, errnos: &[i32]) {
        self.may.extend(errnos.iter().filter(|_| applies));
    }

    /// Judges success or failure. Gives the reply if the call has rightly succeeded.
    pub(super) fn settle(&mut self) -> Option<&'a Reply> {
        match self.answer {
            Ok(reply) if self.must.is_empty() => return Some(reply),
            Err(errno) if self.must.contains(errno) || self.may.contains(errno) => return None,
            _ => {}
        }
        let mut names: Vec<String> = self.must.iter().map(|&errno| errno_name(errno)).collect();
        names.sort_unstable();
        names.dedup();
        let expected = if names.is_empty() { "success".to_owned() } else { names.join(" or ") };
        let got = if self.answer.is_ok() { "success".to_owned() } else { describe(self.answer) };
        self.fatal("result", expected, got)
    }

    /// The call must fail, and `errno` is a right way.
    pub(super) fn fail<T>(&mut self, errno: i32) -> Option<T> {
        self.must.push(errno);
        self.settle().and(None)
    }

    /// What `result` holds. If that is an error, the call must fail.
    pub(super) fn given<T>(&mut self, result: Result<T, i32>) -> Option<T> {
        result.map_or_else(|errno| self.fail(errno), Some)
    }

    pub(super) fn fatal<T>(
        &mut self,
        field: &'static str,
        expected: impl Display,
        got: impl Display,
    ) -> Option<T> {
        self.found.push(Mismatch {
            field: field.to_owned(),
            expected: expected.to_string(),
            got: got.to_string(),
            is_fatal: true,
            position: None,
        });
        None
    }

    /// Notes a mismatch after which the case can go on, so that it hides no other.
    pub(super) fn slight(
        &mut self,
        field: &'static str,
        expected: impl Display,
        got: impl Display,
    ) {
        self.found.push(Mismatch {
            field: field.to_owned(),
            expected: expected.to_string(),
            got: got.to_string(),
            is_fatal: false,
            position: None,
        });
    }

    /// Requires `reply` to be the number `wanted`.
    pub(super) fn number(&mut self, field: &'static str, reply: &Reply, wanted: u64) -> Option<()> {
        match reply {
            Reply::Number(number) if *number != wanted => self.fatal(field, wanted, number),
            _ => Some(()),
        }
    }

    /// Requires `got` to be the bytes `wanted`, which start at the offset `at`.
    pub(super) fn bytes(
        &mut self,
        field: &'static str,
        got: &[u8],
        wanted: &[u8],
        at: u64,
    ) -> Option<()> {
        if got == wanted {
            return Some(());
        }
        let Some(first) = got.iter().zip(wanted).position(|(got, wanted)| got != wanted) else {
            return self.fatal(
                field,
                format_args!("{} bytes", wanted.len()),
                format_args!("{} bytes", got.len()),
            );
        };
        let sample = |bytes: &[u8]| {
            bytes[first..]
                .iter()
                .take(4)
                .map(|byte| format!("{byte:02x}"))
                .collect::<Vec<String>>()
                .join(" ")
        };
        let wrong = got.iter().zip(wanted).filter(|(got, wanted)| got != wanted).count();
        let (expected, got) = (
            format!("{} at offset {}", sample(wanted), at + first as u64),
            format!("{} ({wrong} bytes differ)", sample(got)),
        );
        self.found.push(Mismatch {
            field: field.to_owned(),
            expected,
            got,
            is_fatal: true,
            position: Some(first as u64),
        });
        None
    }
}
