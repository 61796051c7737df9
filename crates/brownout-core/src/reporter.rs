//! The forms in which a run is shown.

pub(crate) mod json;
mod junit;
mod progress;
mod sink;
pub(crate) mod terminal;

use std::io;
use std::path::{Path, PathBuf};

pub use self::progress::Progress;
pub use self::sink::Sink;
pub use self::terminal::print_usage_error;
use crate::Error;
use crate::event::Check;
use crate::report::Report;

/// The files that a report is written to.
#[derive(Clone, Debug, Default)]
pub struct Outputs {
    /// Where to write JSON.
    pub json: Option<PathBuf>,
    /// Where to write JUnit XML.
    pub junit: Option<PathBuf>,
}

impl Outputs {
    /// Writes every file, even if one fails. A file that failed is not tried again.
    pub(crate) fn write(&mut self, report: &Report<'_>) -> Result<(), Error> {
        let write = |slot: &mut Option<PathBuf>, render: fn(&Report<'_>) -> io::Result<String>| {
            let Some(path) = slot.take() else { return Ok(()) };
            match render(report).and_then(|text| std::fs::write(&path, text)) {
                Ok(()) => *slot = Some(path),
                Err(cause) => return Err(Error::Write { path, cause }),
            }
            Ok(())
        };
        write(&mut self.json, json::render).and(write(&mut self.junit, junit::render))
    }
}

/// `words` as a command that a shell reads back as those words.
pub fn command_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    // Only a NUL cannot be quoted, and no argument or path holds one.
    shlex::try_join(words).unwrap_or_default()
}

/// The command that replays `check`.
fn reproduce(check: &Check, evidence: Option<&Path>) -> Option<String> {
    Some(command_line([
        "brownout",
        "replay",
        &evidence?.to_string_lossy(),
        &check.finding?.to_string(),
    ]))
}
