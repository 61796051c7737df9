//! `--html`: one page that needs no other file and no network.
//!
//! Every text goes through [`text`], and then the template's escaping. The page's policy lets only
//! our own script and style run. Without the script, only the table of all checks is missing.

mod chart;
mod figures;
mod index;
mod timeline;

use std::collections::VecDeque;
use std::io::{self, Write};

use base64::Engine;
use brownout_base::{Check, Status, Verdict, counted, indented};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

use self::index::Index;
use super::{command_line, reproduce};
use crate::report::Report;

const STYLE: &str = include_str!("html/page.css");
const SCRIPT: &str = include_str!("html/page.js");
/// The most checks that are set out in full, and how many of them are open at first.
const MOST_CARDS: usize = 200;
const OPEN_CARDS: usize = 3;
/// With no finding, the page starts with the last few checks that held.
const MOST_HELD: usize = 12;
/// The notes that say what to do about a check, and how the page introduces each.
const ADVICE: [(&str, &str); 7] = [
    ("fix", "Fix"),
    ("next", "Next"),
    ("likely cause", "Likely cause"),
    ("reproducer", "Reproduce it without brownout"),
    ("run again", "Run it again"),
    ("if it is only slow", "If it is only slow"),
    ("if that is meant", "If that is meant"),
];

/// `words` with escapes for what a browser would obey or hide, such as a change of direction.
fn text(words: &str) -> String {
    indented(words, 0)
}

fn class(status: Status) -> String {
    status.label().to_lowercase()
}

fn badge(status: Status) -> Markup {
    html!(span.badge.(class(status)) { (status.label()) })
}

pub(super) fn render(report: &Report<'_>, out: &mut dyn Write) -> io::Result<()> {
    let (mut index, mut cards, mut held) = (Index::default(), Vec::new(), VecDeque::new());
    report.each_check(|check| {
        index.add(&check);
        if !check.quiet && check.status == Status::Pass {
            held.drain(..held.len().saturating_sub(MOST_HELD - 1));
            held.push_back(check.message);
        } else if !check.quiet && check.status != Status::Skipped {
            cards.push(check);
            if cards.len() > 2 * MOST_CARDS {
                keep_gravest(&mut cards);
            }
        }
        Ok(())
    })?;
    keep_gravest(&mut cards);
    let (verdict, command) = (report.verdict().status(), text(&report.start.command));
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
                header.(class(verdict)) {
                    p.command { "brownout " (command) }
                    h1 { (verdict.label()) }
                    p { (tally(report)) }
                }
                main {
                    section #next { h2 { "What to do next" } (advice(report, cards.first())) }
                    @if cards.is_empty() {
                        ul.held { @for message in &held { li { (badge(Status::Pass)) " " (text(message)) } } }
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
                            @for (place, check) in cards.iter().enumerate() { (card(report, check, place)) }
                            @if cards.len() == MOST_CARDS { p.dim { "Any others are among all checks, below." } }
                        }
                    }
                    @if !figures.is_empty() {
                        section #figures { h2 { "Figures" } @for figure in figures { (figures::draw(figure)) } }
                    }
                    section #checks { h2 { "All checks" } (index.render()?) }
                    section #run { h2 { "The run" } (labelled(notes)) (facts(report)) }
                }
                script { (PreEscaped(SCRIPT)) }
            }
        }
    };
    writeln!(out, "{}", page.0)
}

fn keep_gravest(cards: &mut Vec<Check>) {
    cards.sort_by_key(|check| std::cmp::Reverse(check.status.gravity()));
    cards.truncate(MOST_CARDS);
}

fn tally(report: &Report<'_>) -> String {
    let mut statuses = Vec::from_iter(&report.log.statuses);
    statuses.sort_by_key(|(status, _)| std::cmp::Reverse(status.gravity()));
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
        0 => "Nothing was judged".to_owned(),
        all => format!("{}: {}", counted(all, "check"), parts.collect::<Vec<String>>().join(", ")),
    }
}

/// `first` is the gravest check.
fn advice(report: &Report<'_>, first: Option<&Check>) -> Markup {
    let general = match report.verdict() {
        Verdict::Pass => "Nothing. A pass covers what this run tried, which “The run” sets out.",
        Verdict::Warn => "Read the warnings. They are remarks, and do not change the result.",
        Verdict::CouldNotRun => {
            "Mend what kept the run from a verdict, and run it again. This is neither a pass nor a failure."
        }
        Verdict::Fail => {
            "Mend it and run again. If it is acceptable, `brownout expectations` lists it for --expect, with your reason."
        }
    };
    let first = first.filter(|check| check.status != Status::Expected);
    let note = |check: &Check, wanted: &str| {
        check.detail.notes.iter().find(|(label, _)| label == wanted).map(|(_, said)| text(said))
    };
    html! {
        @if let Some(check) = first {
            p.lead { a href="#finding-1" { (text(&check.message)) } }
            dl {
                @for (label, title) in ADVICE {
                    @if let Some(said) = note(check, label) { dt { (title) } dd { (said) } }
                }
                @if let Some(command) = reproduce(check, report.evidence) {
                    dt { "Reproduce it" } dd { code { (text(&command)) } }
                }
            }
        }
        p.dim[first.is_some()] {
            @for (place, part) in general.split('`').enumerate() {
                @if place % 2 == 1 { code { (part) } } @else { (part) }
            }
        }
    }
}

fn labelled(notes: &[(String, String)]) -> Markup {
    html!(dl { @for (label, said) in notes {
        dt { (text(label)) } dd.lines[said.contains('\n')] { (text(said)) }
    } })
}

fn card(report: &Report<'_>, check: &Check, place: usize) -> Markup {
    let detail = &check.detail;
    let mut notes = detail.notes.clone();
    notes.push(("id".to_owned(), check.id.clone()));
    notes
        .extend(reproduce(check, report.evidence).map(|command| ("reproduce".to_owned(), command)));
    let excerpt: Vec<String> = detail.excerpt.iter().map(|line| text(line)).collect();
    html! {
        details.card.(class(check.status)) id=(format!("finding-{}", place + 1)) open[place < OPEN_CARDS] {
            summary { (badge(check.status)) " " (text(&check.message)) }
            @if !excerpt.is_empty() { pre tabindex="0" { (excerpt.join("\n")) } }
            (labelled(&notes))
            @for figure in &detail.figures { (figures::draw(figure)) }
            @if let Some(program) = &detail.program {
                details { summary { "A C program that shows it" } pre tabindex="0" { (text(program)) } }
            }
        }
    }
}

fn facts(report: &Report<'_>) -> Markup {
    let start = report.start;
    let words = ["brownout"].into_iter().chain(start.arguments.iter().skip(1).map(String::as_str));
    let mut facts = vec![("command line".to_owned(), command_line(words))];
    facts.extend(start.seed.map(|seed| ("seed".to_owned(), seed.to_string())));
    facts.extend(start.identities.clone());
    facts.extend(report.evidence.map(|dir| ("evidence".to_owned(), dir.display().to_string())));
    let counts: Vec<(String, String)> =
        report.log.counts.iter().map(|(name, value)| (name.clone(), value.to_string())).collect();
    html! {
        (labelled(&facts))
        @if !counts.is_empty() { details { summary { "Counts" } (labelled(&counts)) } }
    }
}
