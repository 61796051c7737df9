//! Finds the lines that a workload prints under a fault and never prints without one.
//!
//! All of the workload's stdout is acknowledgements. A program that reports an error there, as in
//! `write failed`, makes a check that counts lines believe that something was promised.

use std::collections::HashSet;

use bytes::Bytes;

/// The forms of the lines that the workload prints with no fault.
pub(super) struct UsualLines(Option<HashSet<Vec<u8>>>);

/// The words of `line` that have no digit. Counters, times and hashes vary from run to run.
fn form(line: &[u8]) -> Vec<u8> {
    let words = line.split(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric());
    let fixed = words.filter(|word| !word.is_empty() && !word.iter().any(u8::is_ascii_digit));
    fixed.collect::<Vec<&[u8]>>().join(&b' ')
}

fn lines(acks: &[u8]) -> impl Iterator<Item = &[u8]> {
    acks.split_inclusive(|&byte| byte == b'\n')
}

impl UsualLines {
    /// Learns from the output of some `runs` with no fault. If they differ, no line counts as stray.
    pub(super) fn new<'a>(runs: impl IntoIterator<Item = &'a Bytes>) -> Self {
        let mut forms = runs.into_iter().map(|acks| lines(acks).map(form).collect());
        let first: HashSet<Vec<u8>> = forms.next().unwrap_or_default();
        Self(forms.all(|other| other == first).then_some(first))
    }

    fn is_stray(&self, line: &[u8]) -> bool {
        // A crash can cut a usual line short.
        let (form, is_whole) = (form(line), line.ends_with(b"\n"));
        self.0.as_ref().is_some_and(|usual| match is_whole {
            true => !usual.contains(&form),
            false => !usual.iter().any(|known| known.starts_with(&form)),
        })
    }

    /// The lines of `acks` that no run without a fault printed.
    pub(super) fn stray<'a>(&self, acks: &'a [u8]) -> Vec<&'a [u8]> {
        lines(acks).filter(|line| self.is_stray(line)).map(<[u8]>::trim_ascii).collect()
    }

    /// `acks` without those lines.
    pub(super) fn without_stray(&self, acks: &[u8]) -> Bytes {
        lines(acks).filter(|line| !self.is_stray(line)).flatten().copied().collect()
    }
}
