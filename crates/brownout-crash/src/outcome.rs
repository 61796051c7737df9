//! What came of judging a state.

use std::fmt;

use brownout_core::Check;
use brownout_sys::Ending;

use crate::Error;

/// What a check or a recovery says became of the work in progress.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    Committed,
    RolledBack,
    /// The program would not open the data, and gave this type of error.
    Refused(String),
}

impl Class {
    /// The class that the last line of `text` gives, if there is one.
    pub(crate) fn parse(text: &str) -> Result<Option<Self>, Error> {
        let Some(line) = text
            .trim_start_matches('\u{feff}')
            .lines()
            .map(str::trim)
            .rfind(|line| !line.is_empty())
        else {
            return Ok(None);
        };
        let (word, kind) = line
            .split_once([' ', '\t', ':'])
            .map_or((line, ""), |(word, rest)| (word, rest.trim()));
        match line.to_ascii_lowercase().replace([' ', '_'], "-").as_str() {
            "committed" => Ok(Some(Self::Committed)),
            "rolled-back" => Ok(Some(Self::RolledBack)),
            _ if word.eq_ignore_ascii_case("refused") && !kind.is_empty() => {
                Ok(Some(Self::Refused(kind.to_owned())))
            }
            _ => Err(Error::Outcome(line.to_owned())),
        }
    }

    pub(crate) fn is_refusal(&self) -> bool {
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

/// Why a state is not acceptable.
#[derive(Clone, Debug)]
pub(crate) struct Rejection {
    /// `workload`, `recovery`, `server`, `check`, `rule`, `roles` or `outcome`.
    pub(crate) step: &'static str,
    /// How the step ended, if it was a command.
    pub(crate) ending: Option<Ending>,
    pub(crate) said: String,
}

impl Rejection {
    /// One of brownout's own.
    pub(crate) fn by(step: &'static str, said: String) -> Self {
        Self { step, ending: None, said }
    }

    pub(crate) fn is_hang(&self) -> bool {
        matches!(self.ending, Some(Ending::TimedOut(_)))
    }

    /// Adds its words to `check`.
    pub(crate) fn annotate(&self, check: Check) -> Check {
        // A check's plain refusal needs no comment, unless it gave no reason.
        let remarkable = |ending: &Ending| {
            self.step != "check"
                || self.said.is_empty()
                || !matches!(ending, Ending::Exited(1..126))
        };
        let ending = self.ending.filter(remarkable).map(|ending| ending.to_string());
        let label = if self.step == "outcome" {
            self.step.to_owned()
        } else {
            format!("{} said", self.step)
        };
        check.note(self.step, ending.unwrap_or_default()).note(&label, &self.said)
    }

    /// A stack trace should not push the explanation off the screen. `replay` shows more of it.
    pub(crate) fn abridged(&self) -> Self {
        const END_LINES: usize = 6;
        let lines: Vec<&str> = self.said.lines().collect();
        let Some(left_out @ 2..) = lines.len().checked_sub(2 * END_LINES) else {
            return self.clone();
        };
        let (head, tail) =
            (lines[..END_LINES].join("\n"), lines[END_LINES + left_out..].join("\n"));
        Self { said: format!("{head}\n[{left_out} lines left out]\n{tail}"), ..self.clone() }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Judgement {
    pub(crate) class: Option<Class>,
    pub(crate) rejection: Option<Rejection>,
}

impl From<Rejection> for Judgement {
    fn from(rejection: Rejection) -> Self {
        Self { class: None, rejection: Some(rejection) }
    }
}

impl Judgement {
    /// Why it is not acceptable, if it ends a recovery that would have been `undisturbed` otherwise.
    pub(crate) fn against(&self, undisturbed: Option<&Class>) -> Option<Rejection> {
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
    pub(crate) fn without_refusal(&self, undisturbed: Option<&Class>) -> Option<Rejection> {
        let refusal = self.class.as_ref().filter(|class| class.is_refusal());
        self.against(undisturbed)
            .or(refusal.map(|class| Rejection::by("outcome", class.to_string())))
    }

    /// Whether it shows that damage was noticed.
    pub(crate) fn objects(&self) -> bool {
        self.rejection.is_some() || self.class.as_ref().is_some_and(Class::is_refusal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_is_read_as_scripts_write_it() {
        let parse = |text| Class::parse(text).ok();
        assert_eq!(parse(" \n"), Some(None));
        assert_eq!(parse("\u{feff}Committed\r\n\r\n"), Some(Some(Class::Committed)));
        assert_eq!(parse("committed\nrolled back"), Some(Some(Class::RolledBack)));
        assert_eq!(parse("REFUSED: Bad Marker\n"), Some(Some(Class::Refused("Bad Marker".into()))));
        assert_eq!((parse("refused"), parse("done")), (None, None));
    }
}
