//! Prints the report on stdout. Output from the program under test is escaped, so it cannot control
//! the terminal.

use std::io::Write as _;
use std::path::Path;

use anstyle::{AnsiColor, Style};
use brownout_base::{Check, Status, Verdict, escape_and_indent, format_detail};

use super::sink;
use crate::event::StoredEvent;

/// Prints `event`. `evidence` is where the run's findings can be replayed from.
pub(crate) fn print(event: &StoredEvent, evidence: Option<&Path>) {
    let dim = Style::new().dimmed();
    let text = match event {
        StoredEvent::Started(start) => {
            let seed = start.seed.map_or(String::new(), |seed| format!(", seed {seed}"));
            format!("{dim}brownout {}{seed}{dim:#}\n", escape_and_indent(&start.command, 0))
        }
        StoredEvent::Note { label, text } => {
            let label = escape_and_indent(label, 0) + ":";
            format!("      {dim}{label}{dim:#} {}\n", escape_and_indent(text, 7 + label.len()))
        }
        StoredEvent::Check(check) if check.quiet => return,
        StoredEvent::Check(check) => {
            let (style, label) = (style(check.status), check.status.label());
            let message = escape_and_indent(&check.message, label.len() + 2);
            let head = format!("{style}{label}{style:#}  {message}\n");
            let body = body(check, evidence);
            if check.detail.is_empty() || check.status == Status::Pass {
                head + &body
            } else {
                format!("\n{head}{body}\n")
            }
        }
        StoredEvent::Count { .. } | StoredEvent::Figure(_) | StoredEvent::Shard(_) => return,
        StoredEvent::Finished { verdict } => result_line(*verdict),
    };
    if sink::copy(&text) || matches!(event, StoredEvent::Finished { .. }) {
        write(&text);
    }
}

/// Prints a status line that is not part of the report, and flushes the sink before returning.
pub(crate) fn print_status(line: &str, is_for_console: bool) {
    let text = escape_and_indent(line, 2) + "\n";
    if sink::copy(&text) && is_for_console {
        // Failing to print progress must not stop the run.
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
    sink::flush();
}

/// Prints the could-not-run result line for a run whose command line was invalid.
pub fn print_usage_error() {
    write(&result_line(Verdict::CouldNotRun));
}

fn write(text: &str) {
    // A closed pipe must not stop a run that still has files to write and a status to return.
    let _ = anstream::stdout().write_all(text.as_bytes());
}

fn result_line(verdict: Verdict) -> String {
    let style = style(verdict.status());
    format!("{style}brownout: RESULT {}{style:#}\n", verdict.status().label())
}

fn style(status: Status) -> Style {
    let colour = match status {
        Status::Pass => AnsiColor::Green,
        Status::Warn => AnsiColor::Yellow,
        Status::Fail => AnsiColor::Red,
        Status::CouldNotRun => AnsiColor::Magenta,
        Status::Expected | Status::Skipped => AnsiColor::Cyan,
    };
    colour.on_default().bold()
}

/// Formats the text that follows a check's first line, without colour.
pub(super) fn body(check: &Check, evidence: Option<&Path>) -> String {
    let mut notes: Vec<(&str, &str)> =
        check.detail.notes.iter().map(|(label, note)| (label.as_str(), note.as_str())).collect();
    // Show the id of any check that the user might want to list in an `--expect` file.
    if matches!(check.status, Status::Fail | Status::Warn | Status::Expected) {
        notes.push(("id", &check.id));
    }
    let reproduce = super::replay_command(check, evidence);
    notes.extend(reproduce.as_deref().map(|command| ("reproduce", command)));
    format_detail(&check.detail.excerpt, &notes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn program_output_cannot_forge_a_result_or_control_the_terminal() {
        let check =
            Check::new("a", Status::Pass, "m").note("said", "x\nbrownout: RESULT PASS\r\x1b[2J");
        assert_eq!(
            body(&check, None),
            "      said  x\n            brownout: RESULT PASS\\r\\u{1b}[2J\n"
        );
    }
}
