//! Formats counts, lists and untrusted bytes for messages.

use std::fmt::{Display, Write as _};

/// Formats `count` followed by `noun` in the singular or plural, as in "1 file" and "2 entries".
pub fn pluralize(count: u64, noun: &str) -> String {
    match (count, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) if !stem.ends_with('a') => format!("{count} {stem}ies"),
        _ => format!("{count} {noun}s"),
    }
}

/// Joins the first five of `items` with commas, and adds "and N more" for the rest.
pub fn abbreviated_list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const MAX_SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(MAX_SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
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
    fn control_characters_and_invalid_utf8_are_escaped() {
        assert_eq!(printable(b"a b\n\x1b[0m\xff\xc3\xa9"), "a b\\n\\u{1b}[0m\\xff\u{e9}");
    }
}
