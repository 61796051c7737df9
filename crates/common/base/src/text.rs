//! Formats counts, lists and untrusted bytes for messages.

use std::fmt::{Display, Write as _};

/// Returns early with a formatted message as the error, unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}

/// Formats `count` followed by `noun` in the singular or plural, as in "1 file" and "2 entries".
pub fn pluralize(count: impl TryInto<u64>, noun: &str) -> String {
    match (count.try_into().unwrap_or(u64::MAX), noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (count, Some(stem)) if !stem.ends_with(['a', 'e']) => format!("{count} {stem}ies"),
        (count, _) => format!("{count} {noun}s"),
    }
}

/// Returns the first `max` of `items` as lines, followed by "and N more" if there are others.
pub fn abbreviated_lines<T: Display>(
    items: impl IntoIterator<Item = T>,
    max: usize,
) -> Vec<String> {
    let mut items = items.into_iter();
    let mut lines: Vec<String> = items.by_ref().take(max).map(|item| item.to_string()).collect();
    if let more @ 1.. = items.count() {
        lines.push(format!("and {more} more"));
    }
    lines
}

/// Joins the first five of `items` with commas, and adds "and N more" for the rest.
pub fn abbreviated_list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const MAX_SHOWN: usize = 5;
    let mut shown = abbreviated_lines(items, MAX_SHOWN);
    match shown.split_off(shown.len().min(MAX_SHOWN)).pop() {
        Some(more) => format!("{} {more}", shown.join(", ")),
        None => shown.join(", "),
    }
}

/// Converts `bytes` to one line that is safe to print on a terminal. Control characters,
/// bidirectional overrides and invalid UTF-8 become escape sequences.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control()
                || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
            {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        for byte in chunk.invalid() {
            // Writing to a `String` cannot fail.
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_and_long_lists_read_as_english() {
        assert_eq!(
            [pluralize(1, "key"), pluralize(2, "key"), pluralize(0, "entry")],
            ["1 key", "2 keys", "0 entries"]
        );
        assert_eq!(abbreviated_lines(1..=3, 2), ["1", "2", "and 1 more"]);
        assert_eq!([1..=2, 1..=7].map(abbreviated_list), ["1, 2", "1, 2, 3, 4, 5 and 2 more"]);
    }

    #[test]
    fn control_characters_and_invalid_utf8_are_escaped() {
        assert_eq!(printable(b"a b\n\x1b[0m\xff\xc3\xa9"), "a b\\n\\u{1b}[0m\\xff\u{e9}");
    }
}
