//! Writes strings and flags as C literals.

/// A longer string is written as a call of `repeat()`, if it is repetitive.
const MAX_LITERAL_BYTES: usize = 60;

/// `text` as a C string literal. Question marks are escaped, because two can begin a trigraph.
pub(super) fn quoted(text: impl AsRef<[u8]>) -> String {
    let escape = |byte: u8| match byte {
        b'"' | b'\\' | b'?' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", text.as_ref().iter().copied().map(escape).collect::<String>())
}

pub(super) fn string(text: &str) -> String {
    if text.len() <= MAX_LITERAL_BYTES || !text.is_ascii() {
        return quoted(text);
    }
    let repeats = |(start, period): (usize, usize)| {
        let unit = text.get(start..start + period)?;
        let chunks = text.as_bytes()[start..].chunks(period);
        let count = chunks.take_while(|chunk| *chunk == unit.as_bytes()).count();
        Some(((count - 1) * period, start, unit, count))
    };
    let candidates = (0..8).flat_map(|start| (1..=256).map(move |period| (start, period)));
    let best = candidates.filter_map(repeats).max_by_key(|(saved, ..)| *saved);
    match best.filter(|(saved, ..)| *saved > MAX_LITERAL_BYTES / 2) {
        Some((_, start, unit, count)) => {
            let tail = string(&text[start + unit.len() * count..]);
            format!("repeat({}, {}, {count}, {tail})", quoted(&text[..start]), string(unit))
        }
        None => quoted(text),
    }
}

/// The bits of `flags` as a C expression, with `prefix` before each of their `names`.
pub(super) fn bits(flags: i32, prefix: &str, names: &[(i32, &str)]) -> String {
    let set = names.iter().filter(|(bit, _)| flags & bit == *bit);
    let set: Vec<String> = set.map(|(_, name)| format!("{prefix}{name}")).collect();
    if set.is_empty() { "0".to_owned() } else { set.join(" | ") }
}

pub(super) fn open_flags(flags: i32) -> String {
    use libc::*;
    let access = ["RDONLY", "WRONLY", "RDWR"][(flags & O_ACCMODE).min(2) as usize];
    let dir_flag = if flags & O_TMPFILE == O_TMPFILE { "TMPFILE" } else { "DIRECTORY" };
    let names = [
        (0, access),
        (O_CREAT, "CREAT"),
        (O_EXCL, "EXCL"),
        (O_TRUNC, "TRUNC"),
        (O_APPEND, "APPEND"),
        (O_DIRECTORY, dir_flag),
        (O_NOFOLLOW, "NOFOLLOW"),
        (O_NONBLOCK, "NONBLOCK"),
        (O_DIRECT, "DIRECT"),
        (O_SYNC, "SYNC"),
        (O_NOATIME, "NOATIME"),
    ];
    bits(flags, "O_", &names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_are_escaped_and_long_strings_use_repeat() {
        assert_eq!(string("a\"\n??/\u{e9}1"), r#""a\"\012\?\?/\303\2511""#);
        assert_eq!(string(&format!("d/{}", "n".repeat(256))), r#"repeat("d/", "n", 256, "")"#);
    }
}
