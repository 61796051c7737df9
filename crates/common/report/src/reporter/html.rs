//! The `--html` report: one self-contained page that needs no network.
//!
//! All untrusted text goes through [`sanitize`], and then through the template's HTML escaping. The
//! Content Security Policy allows only the page's own script and style. With JavaScript disabled,
//! only the table of all checks is missing.

mod chart;
mod check_table;
mod figures;
mod timeline;

use std::collections::VecDeque;
use std::io::{self, Write};

use base64::Engine;
use brownout_base::{Check, Status, Verdict, escape_and_indent, pluralize};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

use self::check_table::CheckTable;
use super::{command_line, replay_command};
use crate::event_log::RunReport;

const STYLE: &str = include_str!("html/page.css");
const SCRIPT: &str = include_str!("html/page.js");
/// The most checks that the page shows in full, each as a collapsible card.
const MAX_CARDS: usize = 200;
/// How many cards are expanded when the page loads.
const OPEN_CARDS: usize = 3;
/// How many of the last passed checks the page lists when there is no finding.
const MAX_PASSES_LISTED: usize = 12;
/// The labels of the notes that tell the user what to do, each with its heading on the page.
const ADVICE: [(&str, &str); 8] = [
    ("fix", "Fix"),
    (crate::NextCommand::FIRST_LABEL, "First"),
    ("next", "Next"),
    ("likely cause", "Likely cause"),
    ("reproducer", "Reproduce it without brownout"),
    ("run again", "Run it again"),
    ("if it is only slow", "If it is only slow"),
    ("if that is meant", "If that is intended"),
];

/// Escapes characters that a browser would act on or hide, such as bidirectional overrides.
fn sanitize(raw: &str) -> String {
    escape_and_indent(raw, 0)
}

fn css_class(status: Status) -> String {
    status.label().to_lowercase()
}

fn badge(status: Status) -> Markup {
    html!(span.badge.(css_class(status)) { (status.label()) })
}

pub(super) fn render(report: &RunReport<'_>, out: &mut dyn Write) -> io::Result<()> {
    let (mut table, mut cards, mut passed) = (CheckTable::default(), Vec::new(), VecDeque::new());
    report.for_each_check(|check| {
        table.add(&check);
        if !check.quiet && check.status == Status::Pass {
            passed.drain(..passed.len().saturating_sub(MAX_PASSES_LISTED - 1));
            passed.push_back(check.message);
        } else if !check.quiet && check.status != Status::Skipped {
            cards.push(check);
            if cards.len() > 2 * MAX_CARDS {
                keep_most_severe(&mut cards);
            }
        }
        Ok(())
    })?;
    keep_most_severe(&mut cards);
    let (verdict, command) = (report.verdict().status(), sanitize(&report.header.command));
    let hash = |code: &str| base64::prelude::BASE64_STANDARD.encode(Sha256::digest(code));
    let policy = format!(
        "default-src 'none'; base-uri 'none'; form-action 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'",
        hash(STYLE),
        hash(SCRIPT)
    );
    let (figures, notes) = (&report.log.figures, &report.log.notes);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(policy);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (verdict.label()) " · brownout " (command) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header.(css_class(verdict)) {
                    p.command { "brownout " (command) }
                    h1 { (verdict.label()) }
                    p { (status_summary(report)) }
                }
                main {
                    section #next { h2 { "What to do next" } (advice(report, cards.first())) }
                    @if cards.is_empty() {
                        ul.held { @for message in &passed { li { (badge(Status::Pass)) " " (sanitize(message)) } } }
                    }
                    nav aria-label="Sections" {
                        @if !cards.is_empty() { a href="#findings" { "Findings" } }
                        @if !figures.is_empty() { a href="#figures" { "Figures" } }
                        a href="#checks" { "All checks" }
                        a href="#run" { "The run" }
                    }
                    @if !cards.is_empty() {
                        section #findings {
                            h2 { "Findings" }
                            @for (index, check) in cards.iter().enumerate() { (card(report, check, index)) }
                            @if cards.len() == MAX_CARDS { p.dim { "Any further findings are in the table of all checks below." } }
                        }
                    }
                    @if !figures.is_empty() {
                        section #figures { h2 { "Figures" } @for figure in figures { (figures::draw(figure)) } }
                    }
                    section #checks { h2 { "All checks" } (table.render()?) }
                    section #run { h2 { "The run" } (definition_list(notes)) (run_details(report)) }
                }
                script { (PreEscaped(SCRIPT)) }
            }
        }
    };
    writeln!(out, "{}", page.0)
}

fn keep_most_severe(cards: &mut Vec<Check>) {
    cards.sort_by_key(|check| std::cmp::Reverse(check.status.severity()));
    cards.truncate(MAX_CARDS);
}

fn status_summary(report: &RunReport<'_>) -> String {
    let mut statuses = Vec::from_iter(&report.log.statuses);
    statuses.sort_by_key(|(status, _)| std::cmp::Reverse(status.severity()));
    let parts = statuses.iter().map(|(status, count)| {
        let word = match status {
            Status::Pass => "passed",
            Status::Warn => "warned",
            Status::Fail => "failed",
            Status::CouldNotRun => "could not run",
            Status::Expected => "failed as expected",
            Status::Skipped => "skipped",
        };
        format!("{count} {word}")
    });
    match report.log.statuses.values().sum() {
        0 => "Nothing was checked".to_owned(),
        all => format!("{}: {}", pluralize(all, "check"), Vec::from_iter(parts).join(", ")),
    }
}

/// Renders the "What to do next" section. `first` is the most severe check.
fn advice(report: &RunReport<'_>, first: Option<&Check>) -> Markup {
    let general = match report.verdict() {
        Verdict::Pass => "Nothing. A pass covers only what this run tested: see “The run” below.",
        Verdict::Warn => "Read the warnings. They do not affect the result.",
        Verdict::CouldNotRun => {
            "Fix the problem that stopped the test, and run it again. This is neither a pass nor a failure."
        }
        Verdict::Fail => {
            "Fix the failure and run again. If the failure is acceptable, record it with `brownout expectations`, add your reason, and pass that file to --expect."
        }
    };
    let first = first.filter(|check| check.status != Status::Expected);

    html! {
        @if let Some(check) = first {
            p.lead { a href="#finding-1" { (sanitize(&check.message)) } }
            dl {
                @for (label, title) in ADVICE {
                    @if let Some(said) = check.note_text(label) { dt { (title) } dd { (sanitize(said)) } }
                }
                @if let Some(command) = replay_command(check, report.evidence) {
                    dt { "Reproduce it" } dd { code { (sanitize(&command)) } }
                }
            }
        }
        p.dim[first.is_some()] {
            @for (index, part) in general.split('`').enumerate() {
                @if index % 2 == 1 { code { (part) } } @else { (part) }
            }
        }
    }
}

fn definition_list(notes: &[(String, String)]) -> Markup {
    html!(dl { @for (label, note) in notes {
        dt { (sanitize(label)) } dd.lines[note.contains('\n')] { (sanitize(note)) }
    } })
}

fn card(report: &RunReport<'_>, check: &Check, index: usize) -> Markup {
    let detail = &check.detail;
    let mut notes = detail.notes.clone();
    notes.push(("id".to_owned(), check.id.clone()));
    if let Some(command) = replay_command(check, report.evidence) {
        notes.push(("reproduce".to_owned(), command));
    }
    let excerpt: Vec<String> = detail.excerpt.iter().map(|line| sanitize(line)).collect();
    html! {
        details.card.(css_class(check.status)) id=(format!("finding-{}", index + 1)) open[index < OPEN_CARDS] {
            summary { (badge(check.status)) " " (sanitize(&check.message)) }
            @if !excerpt.is_empty() { pre tabindex="0" { (excerpt.join("\n")) } }
            (definition_list(&notes))
            @for figure in &detail.figures { (figures::draw(figure)) }
            @if let Some(program) = &detail.program {
                details { summary { "A C program that reproduces it" } pre tabindex="0" { (sanitize(program)) } }
            }
        }
    }
}

fn run_details(report: &RunReport<'_>) -> Markup {
    let start = report.header;
    let words = ["brownout"].into_iter().chain(start.arguments.iter().skip(1).map(String::as_str));
    let mut facts = vec![("command line".to_owned(), command_line(words))];
    facts.extend(start.seed.map(|seed| ("seed".to_owned(), seed.to_string())));
    facts.extend(start.identities.clone());
    facts.extend(report.evidence.map(|dir| ("evidence".to_owned(), dir.display().to_string())));
    let counts: Vec<(String, String)> =
        report.log.counts.iter().map(|(name, value)| (name.clone(), value.to_string())).collect();
    html! {
        (definition_list(&facts))
        @if !counts.is_empty() { details { summary { "Counts" } (definition_list(&counts)) } }
    }
}
