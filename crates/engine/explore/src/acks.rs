//! Splits a workload's output into lines, and selects those that are acknowledgements (`--ack`).

use std::ops::Range;
use std::sync::Arc;

use brownout_model::{OpId, Timeline};

/// A test for the lines of a workload's output that are acknowledgements.
#[derive(Clone)]
pub struct AckFilter(Arc<LineTest>);

type LineTest = dyn Fn(&[u8]) -> bool + Send + Sync;

/// One acknowledgement in a recording.
pub(crate) struct AckLine {
    /// The line's bytes in the workload's output.
    pub(crate) span: Range<usize>,
    /// The write that printed the line's last byte.
    pub(crate) op: OpId,
}

/// `line` without its line end, and without a byte-order mark.
fn bare(line: &[u8]) -> &[u8] {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// The lines of `text`, each with its line end.
pub(crate) fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

/// The words of `text` that contain no digit. Counters, times and hashes vary from run to run.
pub(crate) fn fixed_words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let words = text.split(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric());
    words.filter(|word| !word.is_empty() && !word.iter().any(u8::is_ascii_digit))
}

/// The [`fixed_words`] of `text`, joined by spaces.
pub(crate) fn line_pattern(text: &[u8]) -> Vec<u8> {
    fixed_words(text).collect::<Vec<&[u8]>>().join(&b' ')
}

impl AckFilter {
    /// A filter that gives each line to `matches`, without its line end.
    pub fn new(matches: impl Fn(&[u8]) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(matches))
    }

    fn matches(&self, line: &[u8]) -> bool {
        (self.0)(bare(line))
    }

    /// The lines of `output` that are acknowledgements.
    pub fn select(&self, output: &[u8]) -> Vec<u8> {
        lines(output).filter(|line| self.matches(line)).flatten().copied().collect()
    }
}

impl AckLine {
    /// The acknowledgements of `timeline`. With no `filter`, they are all lines that are not blank.
    pub(crate) fn all(timeline: &Timeline, filter: Option<&AckFilter>) -> Vec<Self> {
        let mut writes = timeline.ops().filter(|&op| timeline.is_ack(op)).peekable();
        let (mut found, mut end) = (Vec::new(), 0);
        for line in lines(&timeline.trace().acks) {
            let span = end..end + line.len();
            end = span.end;
            while writes.next_if(|op| timeline.acked_at(op.after()) < end).is_some() {}
            let Some(&op) = writes.peek() else { break };
            let is_ack = match filter {
                Some(filter) => filter.matches(line),
                None => !line.trim_ascii().is_empty(),
            };
            if is_ack {
                found.push(Self { span, op });
            }
        }
        found
    }

    /// The line's text, without its line end.
    pub(crate) fn text<'a>(&self, timeline: &'a Timeline) -> &'a [u8] {
        bare(&timeline.trace().acks[self.span.clone()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_matches_whatever_its_line_end_or_byte_order_mark() {
        let filter = AckFilter::new(|line| line == b"ok");
        let selected = filter.select("\u{feff}ok\r\nnot ok\nok\nok".as_bytes());
        assert_eq!(selected, "\u{feff}ok\r\nok\nok".as_bytes());
    }
}
