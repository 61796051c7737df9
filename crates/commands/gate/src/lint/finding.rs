//! The lint's rules, and the rendering of a finding in the style of rustc.
//!
//! Users' gate baselines record each finding's rule and message, so keep their wording stable.

use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Patch, Renderer, Snippet};
use brownout_base::Status;
use proc_macro2::LineColumn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LintRule {
    Exists,
    ErrorAsFact,
    WildcardError,
    DroppedEntries,
    DiscardedSync,
    BadException,
    UnusedException,
}

impl LintRule {
    /// The rules that apply to code, which are the ones that an exception can name.
    pub(super) const CODE_RULES: [Self; 5] = [
        Self::Exists,
        Self::ErrorAsFact,
        Self::WildcardError,
        Self::DroppedEntries,
        Self::DiscardedSync,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Exists => "exists",
            Self::ErrorAsFact => "error-as-fact",
            Self::WildcardError => "wildcard-error",
            Self::DroppedEntries => "dropped-entries",
            Self::DiscardedSync => "discarded-sync",
            Self::BadException => "bad-exception",
            Self::UnusedException => "unused-exception",
        }
    }

    /// The harm that breaking the rule does, shown as the label under the code.
    pub(super) fn harm(self) -> &'static str {
        match self {
            Self::Exists => "a denied permission or an I/O error reads as false",
            Self::ErrorAsFact => "every error is treated like NotFound",
            Self::WildcardError => "this catches every error, not only NotFound",
            Self::DroppedEntries => "a directory that cannot be read looks shorter, or empty",
            Self::DiscardedSync => "the data may be lost, and a later sync will not report it",
            Self::BadException => "a malformed exception suppresses nothing",
            Self::UnusedException => "an unused exception could hide a future finding",
        }
    }

    pub(super) fn status(self) -> Status {
        if self == Self::UnusedException { Status::Warn } else { Status::Fail }
    }
}

/// A place where code breaks a lint rule, located by byte offsets in its file.
pub(super) struct RuleViolation {
    pub(super) rule: LintRule,
    pub(super) range: Range<usize>,
    /// The offset at which the enclosing statement starts. An exception may be on any line from
    /// there to the violation.
    pub(super) statement_start: usize,
    pub(super) function: String,
    pub(super) message: String,
    pub(super) help: FixAdvice,
}

/// Advice on how to fix a lint violation.
pub(super) struct FixAdvice {
    pub(super) text: String,
    /// A suggested fix: the byte range to replace, and its replacement.
    pub(super) fix: Option<(Range<usize>, String)>,
}

impl FixAdvice {
    pub(super) fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), fix: None }
    }
}

/// A lint violation that is ready to report, with its line, column and rendered snippet.
pub(super) struct LintFinding {
    pub(super) rule: LintRule,
    pub(super) path: PathBuf,
    pub(super) function: String,
    /// Where the offending code starts. Columns count characters from 0.
    pub(super) start: LineColumn,
    pub(super) end: LineColumn,
    pub(super) message: String,
    pub(super) help: String,
    pub(super) rendered: String,
}

/// A file's text, with an index that maps byte offsets to lines.
pub(super) struct LineIndex<'a> {
    pub(super) text: &'a str,
    starts: Vec<usize>,
}

impl<'a> LineIndex<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let later = text.match_indices('\n').map(|(at, _)| at + 1);
        Self { text, starts: [0].into_iter().chain(later).collect() }
    }

    /// The line number, counted from 1, of the byte offset `at`.
    pub(super) fn number(&self, at: usize) -> usize {
        self.starts.partition_point(|&start| start <= at)
    }

    pub(super) fn range(&self, number: usize) -> Option<Range<usize>> {
        let start = *self.starts.get(number.checked_sub(1)?)?;
        Some(start..self.starts.get(number).copied().unwrap_or(self.text.len()))
    }

    fn position(&self, at: usize) -> LineColumn {
        let line = self.number(at);
        LineColumn { line, column: self.text[self.starts[line - 1]..at].chars().count() }
    }

    /// A snippet of the whole lines that contain `span`, and `span` relative to that snippet.
    fn snippet<T: Clone>(
        &self,
        span: &Range<usize>,
        name: &'a str,
    ) -> (Snippet<'a, T>, Range<usize>) {
        let (first, last) = (self.number(span.start), self.number(span.end));
        let start = self.starts[first - 1];
        let end = self.range(last).map_or(self.text.len(), |line| line.end);
        let snippet = Snippet::source(&self.text[start..end]).line_start(first).path(name);
        (snippet, span.start - start..span.end - start)
    }
}

impl RuleViolation {
    pub(super) fn into_finding(self, path: &Path, lines: &LineIndex<'_>) -> LintFinding {
        let name = path.to_string_lossy();
        let level = if self.rule.status() == Status::Fail { Level::ERROR } else { Level::WARNING };
        let (snippet, span) = lines.snippet(&self.range, &name);
        let marked = snippet.annotation(AnnotationKind::Primary.span(span).label(self.rule.harm()));
        let head = level.primary_title(&self.message).id(self.rule.name()).element(marked);
        let (groups, help) = match &self.help.fix {
            None => {
                (vec![head.element(Level::HELP.message(&self.help.text))], self.help.text.clone())
            }
            Some((at, replacement)) => {
                let (snippet, span) = lines.snippet(at, &name);
                let fix = Level::HELP
                    .secondary_title(&self.help.text)
                    .element(snippet.patch(Patch::new(span, replacement)));
                (vec![head, fix], format!("{}: {}", self.help.text, replacement.trim()))
            }
        };
        let rendered = Renderer::plain().render(&groups);
        drop(groups);
        let (start, end) = (lines.position(self.range.start), lines.position(self.range.end));
        let Self { rule, function, message, .. } = self;
        LintFinding { rule, path: path.to_owned(), function, start, end, message, help, rendered }
    }
}
