//! What a child printed, within a bound.

use std::collections::VecDeque;
use std::io::{self, Write};

/// Kept from each end. A cause tends to be printed first or last.
const END_BYTES: usize = 2048;

/// The start and the end of all that is written to it.
#[derive(Debug, Default)]
pub struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    skipped: usize,
}

impl Output {
    /// What was kept, with a line that says how much was not.
    pub fn text(&self) -> String {
        let gap = if self.skipped > 0 {
            format!("\n[{} bytes left out]\n", self.skipped)
        } else {
            String::new()
        };
        let bytes: Vec<u8> =
            self.head.iter().chain(gap.as_bytes()).chain(&self.tail).copied().collect();
        String::from_utf8_lossy(&bytes).trim_end().trim_start_matches(['\r', '\n']).to_owned()
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (head, rest) = bytes.split_at(bytes.len().min(END_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(END_BYTES);
        self.tail.drain(..excess);
        self.skipped += excess;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_its_first_and_last_words() {
        let mut output = Output::default();
        write!(output, "first{}last", " ".repeat(100_000)).unwrap();
        let text = output.text();
        assert!(
            text.starts_with("first")
                && text.ends_with("last")
                && text.contains("[95913 bytes left out]"),
            "{text}"
        );
    }
}
