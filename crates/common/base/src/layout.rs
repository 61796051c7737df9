//! Formats a check's detail as plain text.
//!
//! The text may come from the program under test, so control characters are always escaped.

use crate::printable;

/// Formats the lines of `excerpt`, followed by `notes` as two aligned columns: label and text.
pub fn format_detail(excerpt: &[String], notes: &[(&str, &str)]) -> String {
    let mut text: String =
        excerpt.iter().map(|line| format!("\n{}", printable(line.as_bytes()))).collect();
    if !text.is_empty() {
        text += "\n\n";
    }
    let width = notes.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    let margin = if excerpt.is_empty() { 6 } else { 2 };
    for (label, note) in notes {
        let note = escape_and_indent(note, margin + width + 2);
        text += &format!("{:margin$}{:width$}  {note}\n", "", escape_and_indent(label, 0));
    }
    text
}

/// Escapes control characters in `text` and indents every line but the first, so that a program's
/// output cannot be mistaken for a line of brownout's own report.
pub fn escape_and_indent(text: &str, indent: usize) -> String {
    let escape = |line: &str| printable(line.replace('\t', "    ").as_bytes());
    let lines: Vec<String> = text.trim_end().lines().map(escape).collect();
    lines.join(&format!("\n{:indent$}", ""))
}
