//! What came of judging a state.

use std::collections::BTreeMap;
use std::fmt;

use brownout_model::TreePath;

use crate::{Error, Remark, some_of};

/// What a check or a recovery says became of the work in progress.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// It is there.
    Committed,
    /// It is not.
    RolledBack,
    /// The program would not open the data, and gave this type of error.
    Refused(String),
}

impl Class {
    /// Whether the program would not open the data.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_))
    }
}

impl fmt::Display for Class {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Committed => out.write_str("committed"),
            Self::RolledBack => out.write_str("rolled back"),
            Self::Refused(kind) => write!(out, "refused {kind}"),
        }
    }
}

/// The note on the `classes` of so many states, if they call for one.
pub fn outcomes(
    classes: &BTreeMap<Class, u64>,
    states: u64,
    allows_refusals: bool,
) -> Option<String> {
    let unclassified = states.checked_sub(classes.values().sum()).filter(|&count| count > 0);
    let counts = classes.iter().map(|(class, count)| format!("{count} {class}"));
    let counts = some_of(counts.chain(unclassified.map(|count| format!("{count} not classified"))));
    let not = if allows_refusals { "" } else { "not " };
    (allows_refusals || !classes.is_empty()).then(|| format!("{counts}. Refusals are {not}allowed"))
}

/// The way in which a step failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// In the one that is meant for saying that something is wrong.
    Objected,
    /// In another orderly one.
    Exited,
    /// It panicked, or was killed.
    Aborted,
    /// It did not end.
    Hung,
}

/// How a step failed.
#[derive(Clone, Debug)]
pub struct Ending {
    /// In which way.
    pub manner: Manner,
    /// The rest of a sentence about the step.
    pub words: String,
}

/// Why a state is not acceptable.
#[derive(Clone, Debug)]
pub struct Rejection {
    /// `workload`, `recovery`, `server`, `check`, `rule`, `roles` or `outcome`.
    pub step: &'static str,
    /// How the step ended, if it was one of the user's.
    pub ending: Option<Ending>,
    /// Its reason.
    pub said: String,
    /// The name that should not be as it is, if the reason is an illegal namespace.
    pub path: Option<TreePath>,
}

impl Rejection {
    /// One of brownout's own.
    pub fn by(step: &'static str, said: String) -> Self {
        Self { step, ending: None, said, path: None }
    }

    /// One by a step of the user's.
    pub fn ended(
        step: &'static str,
        manner: Manner,
        words: impl fmt::Display,
        said: String,
    ) -> Self {
        Self { ending: Some(Ending { manner, words: words.to_string() }), ..Self::by(step, said) }
    }

    /// The way in which the step failed, if it was one of the user's.
    pub fn manner(&self) -> Option<Manner> {
        self.ending.as_ref().map(|ending| ending.manner)
    }

    /// Whether the step did not end.
    pub fn is_hang(&self) -> bool {
        self.manner() == Some(Manner::Hung)
    }

    /// The error for a step that had to succeed.
    pub fn into_error(self, remedy: impl Into<String>) -> Error {
        let ending = self.ending.map_or("failed".to_owned(), |ending| ending.words);
        Error::Step { step: self.step, ending, remedy: remedy.into(), output: self.said }
    }

    /// Adds its words to `check`.
    pub fn annotate(&self, check: Remark) -> Remark {
        // A check's plain refusal needs no comment, unless it gave no reason.
        let remarkable = |ending: &&Ending| {
            self.step != "check" || self.said.is_empty() || ending.manner != Manner::Objected
        };
        let ending = self.ending.as_ref().filter(remarkable).map(|ending| ending.words.as_str());
        let label = if self.step == "outcome" {
            self.step.to_owned()
        } else {
            format!("{} said", self.step)
        };
        Remark { rejection: Some(self.clone()), ..check }
            .note(self.step, ending.unwrap_or_default())
            .note(&label, &self.said)
    }

    /// A stack trace should not push the explanation off the screen. `replay` shows more of it.
    pub(crate) fn abridged(&self) -> Self {
        const END_LINES: usize = 6;
        const MOST_REASONS: usize = 2;
        let lines: Vec<&str> = self.said.lines().collect();
        let Some(left_out @ 2..) = lines.len().checked_sub(2 * END_LINES) else {
            return self.clone();
        };
        let (head, (middle, tail)) = (&lines[..END_LINES], lines[END_LINES..].split_at(left_out));
        // A server's banner comes first and its stack last, and the reason is in between.
        let is_reason = |line: &&str| {
            ["panic", "fatal", "error"].iter().any(|word| line.to_lowercase().contains(word))
        };
        let reasons: Vec<&str> =
            middle.iter().copied().filter(is_reason).take(MOST_REASONS).collect();
        let gap = format!("[{} lines left out]", left_out - reasons.len());
        Self { said: [head, &reasons, &[&gap], tail].concat().join("\n"), ..self.clone() }
    }
}

/// All that is said of a state.
#[derive(Clone, Debug, Default)]
pub struct Judgement {
    /// Its class, if it was given one.
    pub class: Option<Class>,
    /// Why it is not acceptable, if it is not.
    pub rejection: Option<Rejection>,
    /// Why the built-in rule can neither accept nor reject it, if it cannot.
    pub doubt: Option<String>,
}

impl From<Rejection> for Judgement {
    fn from(rejection: Rejection) -> Self {
        Self { rejection: Some(rejection), ..Self::default() }
    }
}

impl Judgement {
    /// That of a state which no step has failed on. If refusals are `forbidden`, that is the setting to allow them.
    pub fn classified(class: Option<Class>, forbidden: Option<&str>) -> Self {
        let refusal = class.as_ref().filter(|class| class.is_refusal()).zip(forbidden);
        let objection =
            |(class, setting)| format!("{class}, and refusals are not allowed: see {setting}");
        Self {
            rejection: refusal.map(|refusal| Rejection::by("outcome", objection(refusal))),
            class,
            doubt: None,
        }
    }

    /// Why it is not acceptable, if it ends a recovery that would have been `undisturbed` otherwise.
    pub fn against(&self, undisturbed: Option<&Class>) -> Option<Rejection> {
        let changed = undisturbed
            .zip(self.class.as_ref())
            .filter(|(before, now)| before != now && !now.is_refusal());
        let objection = |(before, now)| {
            format!("{now}, where the recovery that nothing disturbs ends as {before}")
        };
        self.rejection
            .clone()
            .or(changed.map(|classes| Rejection::by("outcome", objection(classes))))
    }

    /// As [`Self::against`], where a refusal is no answer either.
    pub fn without_refusal(&self, undisturbed: Option<&Class>) -> Option<Rejection> {
        let refusal = self.class.as_ref().filter(|class| class.is_refusal());
        self.against(undisturbed)
            .or(refusal.map(|class| Rejection::by("outcome", class.to_string())))
    }

    /// Whether it shows that damage was noticed.
    pub fn objects(&self) -> bool {
        self.rejection.is_some() || self.class.as_ref().is_some_and(Class::is_refusal)
    }
}

#[cfg(test)]
mod tests;
