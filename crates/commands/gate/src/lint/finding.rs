//! The rules, and a finding as rustc would show it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Patch, Renderer, Snippet};
use brownout_base::Status;
use proc_macro2::LineColumn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    Exists,
    ErrorAsFact,
    WildcardError,
    DroppedEntries,
    DiscardedSync,
    BadException,
    UnusedException,
}

impl Rule {
    /// Those that an exception can name.
    pub(super) const OF_CODE: [Self; 5] = [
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

    /// What goes wrong where it is broken.
    pub(super) fn harm(self) -> &'static str {
        match self {
            Self::Exists => "a denied permission or an I/O error reads as false",
            Self::ErrorAsFact => "every error reads as NotFound does",
            Self::WildcardError => "every error comes here, and not only NotFound",
            Self::DroppedEntries => "a listing that failed looks shorter, or empty",
            Self::DiscardedSync => "the data may be lost, and a later sync will not say so",
            Self::BadException => "it excuses nothing",
            Self::UnusedException => "it would hide a later finding",
        }
    }

    pub(super) fn status(self) -> Status {
        if self == Self::UnusedException { Status::Warn } else { Status::Fail }
    }
}

/// A fault, by the bytes of its file.
pub(super) struct Fault {
    pub(super) rule: Rule,
    pub(super) at: Range<usize>,
    /// Where its statement starts. An exception may be on any line from there to the fault.
    pub(super) statement: usize,
    pub(super) function: String,
    pub(super) message: String,
    pub(super) help: String,
    /// Bytes to replace, and the honest form.
    pub(super) fix: Option<(Range<usize>, String)>,
}

/// A fault as it is reported.
pub(super) struct Finding {
    pub(super) rule: Rule,
    pub(super) path: PathBuf,
    pub(super) function: String,
    /// Columns count characters from 0.
    pub(super) start: LineColumn,
    pub(super) end: LineColumn,
    pub(super) message: String,
    pub(super) help: String,
    pub(super) rendered: String,
}

/// A file's text, by the line.
pub(super) struct Lines<'a> {
    pub(super) text: &'a str,
    starts: Vec<usize>,
}

impl<'a> Lines<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            text,
            starts: [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect(),
        }
    }

    /// From 1.
    pub(super) fn number(&self, at: usize) -> usize {
        self.starts.partition_point(|&start| start <= at)
    }

    pub(super) fn range(&self, number: usize) -> Option<Range<usize>> {
        Some(
            *self.starts.get(number.checked_sub(1)?)?
                ..self.starts.get(number).copied().unwrap_or(self.text.len()),
        )
    }

    fn position(&self, at: usize) -> LineColumn {
        let line = self.number(at);
        LineColumn { line, column: self.text[self.starts[line - 1]..at].chars().count() }
    }

    /// The whole lines that hold `span`, and `span` within them.
    fn snippet<T: Clone>(
        &self,
        span: &Range<usize>,
        name: &'a str,
    ) -> (Snippet<'a, T>, Range<usize>) {
        let (first, last) = (self.number(span.start), self.number(span.end));
        let (start, end) =
            (self.starts[first - 1], self.range(last).map_or(self.text.len(), |line| line.end));
        (
            Snippet::source(&self.text[start..end]).line_start(first).path(name),
            span.start - start..span.end - start,
        )
    }
}

impl Fault {
    pub(super) fn into_finding(self, path: &Path, lines: &Lines<'_>) -> Finding {
        let (name, level) = (
            path.to_string_lossy(),
            if self.rule.status() == Status::Fail { Level::ERROR } else { Level::WARNING },
        );
        let (snippet, span) = lines.snippet(&self.at, &name);
        let marked = snippet.annotation(AnnotationKind::Primary.span(span).label(self.rule.harm()));
        let head = level.primary_title(&self.message).id(self.rule.name()).element(marked);
        let (groups, help) = match &self.fix {
            None => (vec![head.element(Level::HELP.message(&self.help))], self.help.clone()),
            Some((at, honest)) => {
                let (snippet, span) = lines.snippet(at, &name);
                let fix = Level::HELP
                    .secondary_title(&self.help)
                    .element(snippet.patch(Patch::new(span, honest)));
                (vec![head, fix], format!("{}: {}", self.help, honest.trim()))
            }
        };
        let rendered = Renderer::plain().render(&groups);
        drop(groups);
        let (start, end) = (lines.position(self.at.start), lines.position(self.at.end));
        Finding {
            rule: self.rule,
            path: path.to_owned(),
            function: self.function,
            start,
            end,
            message: self.message,
            help,
            rendered,
        }
    }
}
