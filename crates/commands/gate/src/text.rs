//! Finds line numbers and identifiers in documents, scripts and source code.

pub(crate) fn count_newlines(text: &str) -> usize {
    text.bytes().filter(|&byte| byte == b'\n').count()
}

/// The line number, counted from 1, of the byte `offset` in `text`.
pub(crate) fn line_at(text: &str, offset: usize) -> usize {
    1 + count_newlines(&text[..offset])
}

/// Splits `text` at every character that cannot be part of an identifier.
pub(crate) fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '_')
}
