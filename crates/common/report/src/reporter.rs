//! The reporters, which show a run on the terminal or write it as JSON, JUnit XML or HTML.

mod html;
pub(crate) mod json;
mod junit;
mod progress;
mod sink;
pub(crate) mod terminal;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use brownout_base::Check;

pub(crate) use self::progress::ProgressDisplay;
pub use self::sink::SecondaryReportOutput;
pub use self::terminal::print_usage_error;
use crate::Error;
use crate::event::{RunHeader, StoredEvent};
use crate::event_log::{EventLog, RunReport, unfinished_check};

/// The paths of the report files that the user requested.
#[derive(Clone, Debug, Default)]
pub struct ReportPaths {
    /// Where to write JSON.
    pub json: Option<PathBuf>,
    /// Where to write JUnit XML.
    pub junit: Option<PathBuf>,
    /// Where to write HTML.
    pub html: Option<PathBuf>,
}

/// A function that writes a report in one format.
type RenderFn = fn(&RunReport<'_>, &mut dyn Write) -> io::Result<()>;

impl ReportPaths {
    /// The paths of all requested report files.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.json, &self.junit, &self.html].into_iter().filter_map(Option::as_deref)
    }

    /// Writes a could-not-run report to each file, for a run of `command` that has not started.
    pub fn write_not_started(mut self, command: &str) -> Result<(), Error> {
        let message = "the run did not start: its command line was rejected, or it was killed. \
                       See what brownout printed, and run it again";
        let check = Check { message: message.to_owned(), ..unfinished_check() };
        self.write_placeholder(&RunHeader::for_command(command), check)
    }

    /// Writes a report that holds only `check` to each file.
    pub(crate) fn write_placeholder(
        &mut self,
        header: &RunHeader,
        check: Check,
    ) -> Result<(), Error> {
        let mut log = EventLog::default();
        log.push(&StoredEvent::Check(check));
        self.write(&RunReport { header, log: &log, evidence: None })
    }

    /// Writes every report file, even if one fails. A path that fails is removed from `self`, so
    /// that it is not tried again.
    pub(crate) fn write(&mut self, report: &RunReport<'_>) -> Result<(), Error> {
        let write = |slot: &mut Option<PathBuf>, render: RenderFn| {
            let Some(path) = slot.take() else { return Ok(()) };
            let file = File::create(&path).map_err(Error::writing(&path))?;
            let mut file = BufWriter::with_capacity(1 << 16, file);
            render(report, &mut file).and_then(|()| file.flush()).map_err(Error::writing(&path))?;
            *slot = Some(path);
            Ok(())
        };
        write(&mut self.json, json::render)
            .and(write(&mut self.junit, junit::render))
            .and(write(&mut self.html, html::render))
    }
}

/// Joins `words` into a shell command line, quoting them where necessary.
pub fn command_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    // Quoting fails only on a NUL byte, which no argument or path can contain.
    shlex::try_join(words).unwrap_or_default()
}

/// The command that replays `check`.
fn replay_command(check: &Check, evidence: Option<&Path>) -> Option<String> {
    let number = check.finding?;
    Some(format!("brownout replay {} {number}", crate::shell_word(evidence?)))
}
