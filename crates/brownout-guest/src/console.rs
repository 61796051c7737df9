//! Reads a kernel's console for its reports of bugs.

pub(crate) mod lines;

use std::collections::VecDeque;

use brownout_core::{CASE_MARK, Check, Status};
use serde::{Deserialize, Serialize};

use crate::protocol::MARK;

const MOST_TRACE_LINES: usize = 400;
const MOST_REPORTS: usize = 64;
const MOST_LOG_LINES: usize = 10_000;
/// What `WARN` was given to say comes between these words and the report's first line.
const CUT: &str = "[ cut here ]";
const MOST_PREFACE_LINES: usize = 8;

/// How the first line of each kind of report starts, and words that it must hold. The first that fits decides.
const KINDS: [(&str, &str, &str); 22] = [
    ("kasan", "BUG: KASAN: ", ""),
    ("ubsan", "UBSAN: ", ""),
    ("kmemleak", "unreferenced object 0x", ""),
    ("warning", "WARNING: ", "CPU"),
    ("lockdep", "WARNING: ", "lock"),
    ("lockdep", "WARNING: suspicious RCU usage", ""),
    ("lockdep", "[ BUG: Invalid wait context", ""),
    ("lockdep", "BUG: MAX_", ""),
    ("lockdep", "INFO: trying to register non-static key", ""),
    ("warning", "WARNING: ", ""),
    ("oops", "BUG: kernel NULL pointer dereference", ""),
    ("oops", "BUG: unable to handle ", ""),
    ("oops", "Oops: ", ""),
    ("oops", "general protection fault", ""),
    ("oops", "divide error: ", ""),
    ("oops", "stack segment: ", ""),
    ("bug", "BUG: ", ""),
    ("bug", "BUG ", "): "),
    ("bug", "kernel BUG at ", ""),
    ("lockup", "watchdog: BUG: soft lockup", ""),
    ("hung-task", "INFO: task ", "blocked for more than"),
    ("panic", "Kernel panic - not syncing", ""),
];
/// The kinds of report after which lockdep goes on.
const SPARING_LOCKDEP: [&str; 5] = ["warning", "ubsan", "kmemleak", "lockup", "hung-task"];
/// Words with which a kernel says that a bug may go unreported.
const GAPS: [&str; 2] = [" printk messages dropped", "Kernel memory leak detector disabled"];
/// How the names start of functions that report a bug, wait, or allocate for whoever has one.
const BYSTANDERS: [&str; 44] = [
    "dump_stack",
    "show_stack",
    "panic",
    "vpanic",
    "schedule",
    "io_schedule",
    "kasan",
    "asan",
    "ubsan",
    "print_",
    "check_",
    "lock_",
    "validate_chain",
    "mark_lock",
    "might_",
    "mutex_",
    "rwsem_",
    "down",
    "raw_spin",
    "wait_for_",
    "wait_on_",
    "folio_wait",
    "bit_wait",
    "out_of_line_",
    "percpu_",
    "kmalloc",
    "kmem",
    "kzalloc",
    "kfree",
    "slab_",
    "vmalloc",
    "warn",
    "report_bug",
    "handle_bug",
    "exc_",
    "asm_",
    "memcpy",
    "memset",
    "memmove",
    "fortify_",
    "list_",
    "refcount_",
    "assfail",
    "assertfail",
];

/// A bug that a kernel, or a process that was being watched, has shown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Such as `warning` or `hang`.
    pub kind: String,
    /// Where it struck: a function, if one can be named.
    pub place: String,
    /// Its first line.
    pub headline: String,
    /// All of it.
    pub trace: Vec<String>,
    /// Whether it is the kernel's.
    pub is_kernels: bool,
    /// The case that had begun last, if one was running.
    pub case: Option<String>,
}

/// The function and the offset in it of a line that names code, and its module if it has one.
pub(crate) fn frame(line: &str) -> Option<(&str, u64, Option<&str>)> {
    let (before, after) = line.split_once("+0x")?;
    let (offset, rest) = after.split_once("/0x")?;
    let function = before.rsplit([' ', ':', '\t']).next()?;
    let module = rest.split_once(" [").and_then(|(_, name)| name.split([']', ' ']).next());
    // The unwinder marks its guesses.
    (!before.contains("? ")).then_some((function, u64::from_str_radix(offset, 16).ok()?, module))
}

impl Report {
    /// One whose place is the first function of `trace` that is no bystander, or else `fallback`.
    pub fn new(kind: &str, headline: String, trace: Vec<String>, fallback: &str) -> Self {
        let is_bystander = |name: &&str| {
            BYSTANDERS.iter().any(|start| name.trim_start_matches('_').starts_with(start))
        };
        let mut functions = trace.iter().filter_map(|line| frame(line)?.0.split('.').next());
        let place = functions.find(|name| !is_bystander(name)).unwrap_or(fallback).to_owned();
        Self { kind: kind.to_owned(), place, headline, trace, is_kernels: true, case: None }
    }

    /// One about a process.
    pub fn of_process(kind: &str, place: &str, headline: String, trace: Vec<String>) -> Self {
        Self {
            is_kernels: false,
            place: place.to_owned(),
            ..Self::new(kind, headline, trace, place)
        }
    }

    /// The failure `PREFIX/KIND/PLACE`.
    pub fn failure(&self, prefix: &str) -> Check {
        let mut check =
            Check::new(format!("{prefix}/{}", self.signature()), Status::Fail, &self.headline);
        check.detail.excerpt.clone_from(&self.trace);
        check
    }

    /// What is the same for reports of one bug.
    pub fn signature(&self) -> String {
        format!("{}/{}", self.kind, self.place)
    }
}

/// A console, as far as it has been read.
#[derive(Debug, Default)]
pub(crate) struct Console {
    pub(crate) log: VecDeque<String>,
    open: Option<(&'static str, String, Vec<String>)>,
    reports: Vec<Report>,
    /// The case that has begun last, if one is running.
    pub(crate) case: Option<String>,
    /// How many lines have come since the last mark, and how many between that and the one before.
    spells: (usize, usize),
    /// The first line since this was cleared to say that a bug may go unreported.
    pub(crate) gap: Option<String>,
    /// Whether it has shown a panic.
    pub(crate) has_died: bool,
    /// Whether it has shown a report that turns lockdep off, since this was cleared.
    pub(crate) explains_lockdep: bool,
}

/// `line` without the time and the caller that the kernel may put before it.
fn bare(line: &str) -> &str {
    let is_stamp = |stamp: &str| stamp.chars().all(|letter| " .0123456789TC".contains(letter));
    let mut rest = line;
    while let Some((_, after)) = rest
        .strip_prefix('[')
        .and_then(|rest| rest.split_once(']'))
        .filter(|(stamp, _)| is_stamp(stamp))
    {
        rest = after;
    }
    if rest.len() == line.len() { line } else { rest.strip_prefix(' ').unwrap_or(rest) }
}

impl Console {
    /// Takes the next line. Returns its number if it is a mark.
    pub(crate) fn take(&mut self, line: &str) -> Option<u64> {
        let line = line.trim_end();
        let text = bare(line);
        if let Some(number) = text.strip_prefix(MARK) {
            self.close();
            self.spells = (0, self.spells.0);
            return number.parse().ok();
        }
        if let Some(id) = text.strip_prefix(CASE_MARK.trim_end()) {
            self.close();
            self.case = Some(id.trim().to_owned()).filter(|id| !id.is_empty());
        }
        self.spells.0 += 1;
        self.has_died |= text.starts_with("Kernel panic - ");
        let fits = |(_, start, words): &&(&str, &str, &str)| {
            text.starts_with(start) && text.contains(words)
        };
        if GAPS.iter().any(|words| text.contains(words)) {
            self.gap.get_or_insert_with(|| text.to_owned());
        }
        let is_dying = (self.open.as_ref())
            .is_some_and(|(kind, first, _)| *kind == "oops" || first.starts_with("kernel BUG at"));
        // One fault prints several lines that could each start a report.
        let is_sequel = is_dying
            && (text.starts_with("Oops: ") || text.contains("not syncing: Fatal exception"));
        if text.contains(CUT) {
            self.close();
        } else if let Some((kind, ..)) = KINDS.iter().find(fits).filter(|_| !is_sequel) {
            self.close();
            let recent = self.log.iter().rev().take(MOST_PREFACE_LINES).map(|line| bare(line));
            let count =
                recent.clone().position(|line| line.contains(CUT) || line.starts_with("---[ end"));
            let is_cut =
                |&count: &usize| recent.clone().nth(count).is_some_and(|line| line.contains(CUT));
            let mut preface: Vec<String> =
                recent.clone().take(count.filter(is_cut).unwrap_or(0)).map(str::to_owned).collect();
            preface.reverse();
            self.open = Some((kind, text.to_owned(), preface));
        }
        if let Some((_, _, trace)) =
            self.open.as_mut().filter(|(.., trace)| trace.len() < MOST_TRACE_LINES)
        {
            trace.push(text.to_owned());
        }
        if text.starts_with("---[ end ") && !is_dying {
            self.close();
        }
        if self.log.len() == MOST_LOG_LINES {
            self.log.pop_front();
        }
        self.log.push_back(line.to_owned());
        None
    }

    /// Ends the report that is being read.
    pub(crate) fn close(&mut self) {
        if let Some((kind, headline, trace)) = self.open.take() {
            self.add(Report::new(kind, headline, trace, "unknown"));
        }
    }

    pub(crate) fn add(&mut self, mut report: Report) {
        report.case.clone_from(&self.case);
        self.explains_lockdep |= !SPARING_LOCKDEP.contains(&&*report.kind);
        let is_new = self.reports.iter().all(|known| known.signature() != report.signature());
        if is_new && self.reports.len() < MOST_REPORTS {
            self.reports.push(report);
        }
    }

    /// The reports that have ended since this was last asked.
    pub(crate) fn reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }

    /// The lines after the last that holds `words`.
    pub(crate) fn after(&self, words: &str) -> Vec<String> {
        let from = self
            .log
            .iter()
            .rposition(|line| line.contains(words))
            .map_or(self.log.len(), |at| at + 1);
        self.log.range(from..).take(MOST_TRACE_LINES).map(|line| bare(line).to_owned()).collect()
    }

    /// The last few of the lines between its last two marks.
    pub(crate) fn last_spell(&self) -> Vec<String> {
        let end = self.log.len().saturating_sub(self.spells.0);
        let lines = self.log.range(end.saturating_sub(self.spells.1.min(MOST_PREFACE_LINES))..end);
        lines.map(|line| bare(line).to_owned()).collect()
    }

    /// Its last lines, or those that lead up to a panic.
    pub(crate) fn last_words(&self) -> String {
        let panic = self.log.iter().position(|line| line.contains("Kernel panic"));
        let end = panic.map_or(self.log.len(), |at| at + 1);
        let lines = self.log.range(end.saturating_sub(8)..end).map(|line| bare(line));
        Some(lines.collect::<Vec<&str>>().join("\n"))
            .filter(|text| !text.is_empty())
            .unwrap_or("none".to_owned())
    }
}

#[cfg(test)]
mod tests;
