//! Captures a child process's output in bounded memory.

use std::collections::VecDeque;
use std::io::{self, Write};

/// How many bytes are kept from each end of the output. An error's cause is usually first or last.
const MAX_BYTES_PER_END: usize = 2048;

/// A writer that keeps only the first and last 2 KiB of a process's output.
#[derive(Debug, Default)]
pub struct CapturedOutput {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    skipped: usize,
}

impl CapturedOutput {
    /// Returns the captured text, with a line in the middle that counts any omitted bytes.
    pub fn text(&self) -> String {
        let mut bytes = self.head.clone();
        if self.skipped > 0 {
            bytes.extend(format!("\n[{} bytes omitted]\n", self.skipped).bytes());
        }
        bytes.extend(&self.tail);
        String::from_utf8_lossy(&bytes).trim_end().trim_start_matches(['\r', '\n']).to_owned()
    }

    /// Appends `bytes` to the output.
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(MAX_BYTES_PER_END - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(MAX_BYTES_PER_END);
        self.tail.drain(..excess);
        self.skipped += excess;
    }
}

impl Write for CapturedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes);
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
    fn long_output_keeps_its_start_and_end() {
        let mut output = CapturedOutput::default();
        write!(output, "first{}last", " ".repeat(100_000)).unwrap();
        let text = output.text();
        assert!(
            text.starts_with("first")
                && text.ends_with("last")
                && text.contains("[95913 bytes omitted]"),
            "{text}"
        );
    }
}
