//! The body of a finding as text. Whatever a program under test said is shown, and never obeyed.

use crate::printable;

/// The lines of `excerpt`, and then `notes` with their labels in a column.
pub fn layout(excerpt: &[String], notes: &[(&str, &str)]) -> String {
    let mut text: String =
        excerpt.iter().map(|line| format!("\n{}", printable(line.as_bytes()))).collect();
    if !text.is_empty() {
        text += "\n\n";
    }
    let width = notes.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    let margin = if excerpt.is_empty() { 6 } else { 2 };
    text.extend(notes.iter().map(|(label, note)| {
        format!(
            "{:margin$}{:width$}  {}\n",
            "",
            indented(label, 0),
            indented(note, margin + width + 2)
        )
    }));
    text
}

/// `text` made safe, with its later lines indented so that none can pass for a line of ours.
pub fn indented(text: &str, indent: usize) -> String {
    let lines: Vec<String> = text
        .trim_end()
        .lines()
        .map(|line| printable(line.replace('\t', "    ").as_bytes()))
        .collect();
    lines.join(&format!("\n{:indent$}", ""))
}
