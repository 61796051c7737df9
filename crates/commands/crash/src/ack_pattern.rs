//! `--ack`: the regular expression that selects the acknowledgements in a workload's output.

use std::borrow::Cow;
use std::fmt;

use brownout_explore::AckFilter;
use regex::bytes::Regex;
use serde::Deserialize;

/// A regular expression. A line that contains a match is an acknowledgement.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct AckPattern {
    text: String,
    pub(crate) filter: AckFilter,
}

impl AckPattern {
    /// Compiles `text`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let regex = Regex::new(text).map_err(|error| error.to_string())?;
        Ok(Self { text: text.to_owned(), filter: AckFilter::new(move |line| regex.is_match(line)) })
    }

    /// The expression as the user wrote it.
    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// The contents of `$BROWNOUT_ACKS`, after the workload has printed `output`.
    pub(crate) fn select<'a>(pattern: Option<&Self>, output: &'a [u8]) -> Cow<'a, [u8]> {
        match pattern {
            Some(pattern) => pattern.filter.select(output).into(),
            None => output.into(),
        }
    }
}

impl TryFrom<String> for AckPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

impl fmt::Debug for AckPattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(out)
    }
}
