//! Quotes an acknowledgement. A line that the program printed in several writes is quoted whole.

use std::ops::Range;

use brownout_base::printable;

/// The maximum number of bytes of an acknowledgement that are quoted.
const MAX_QUOTED_BYTES: usize = 60;
/// How far to look for each end of the line. Output with no newlines must not take quadratic time.
const MAX_LINE_BYTES: usize = 1024;

/// Quotes the lines of `acks` of which one write printed the bytes `written`.
pub(super) fn describe(acks: &[u8], written: Range<usize>) -> String {
    let mut earlier = (0..written.start).rev().take(MAX_LINE_BYTES);
    let start = match earlier.find(|&at| acks[at] == b'\n') {
        Some(newline) => newline + 1,
        None if written.start <= MAX_LINE_BYTES => 0,
        None => written.start,
    };
    let so_far = &acks[start..written.end];
    if so_far.ends_with(b"\n") || written.end == acks.len() {
        return quote(so_far);
    }
    let mut later = (written.end..acks.len()).take(MAX_LINE_BYTES);
    let end = later.find(|&at| acks[at] == b'\n');
    let line = &acks[start..end.unwrap_or(acks.len().min(written.end + MAX_LINE_BYTES))];
    if line.trim_ascii_end() == so_far.trim_ascii_end() {
        format!("{}, no newline yet", quote(line))
    } else {
        format!("{}, first {} of {} bytes", quote(line), so_far.len(), line.len())
    }
}

fn quote(text: &[u8]) -> String {
    let text = text.trim_ascii_end();
    let more = if text.len() > MAX_QUOTED_BYTES { "..." } else { "" };
    format!("\"{}\"{more}", printable(&text[..text.len().min(MAX_QUOTED_BYTES)]))
}

#[cfg(test)]
mod tests {
    use super::describe;

    #[test]
    fn each_write_of_a_line_shows_the_whole_line() {
        let acks = b"one\nsaved 2\r\nend";
        assert_eq!(
            [0..4, 4..9, 9..11, 11..13, 13..16].map(|written| describe(acks, written)),
            [
                r#""one""#,
                r#""saved 2", first 5 of 8 bytes"#,
                r#""saved 2", no newline yet"#,
                r#""saved 2""#,
                r#""end""#
            ]
        );
    }
}
