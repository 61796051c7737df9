//! The forms in which a run is shown.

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

pub use self::progress::Progress;
pub use self::sink::Sink;
pub use self::terminal::print_usage_error;
use crate::Error;
use crate::event::{Event, Start};
use crate::report::{Log, Report, unfinished};

/// The files that a report is written to.
#[derive(Clone, Debug, Default)]
pub struct Outputs {
    /// Where to write JSON.
    pub json: Option<PathBuf>,
    /// Where to write JUnit XML.
    pub junit: Option<PathBuf>,
    /// Where to write HTML.
    pub html: Option<PathBuf>,
}

type Render = fn(&Report<'_>, &mut dyn Write) -> io::Result<()>;

impl Outputs {
    /// All that are wanted.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.json, &self.junit, &self.html].into_iter().filter_map(Option::as_deref)
    }

    /// Writes a could-not-run report to each file, for a run of `command` that has not started.
    pub fn write_unstarted(mut self, command: &str) -> Result<(), Error> {
        let message = "the run did not start: its command line was refused, or it was killed. \
                       See what brownout printed, and run it again";
        let mut log = Log::default();
        log.push(&Event::Check(Check { message: message.to_owned(), ..unfinished() }));
        self.write(&Report { start: &Start::for_command(command), log: &log, evidence: None })
    }

    /// Writes every file, even if one fails. A file that failed is not tried again.
    pub(crate) fn write(&mut self, report: &Report<'_>) -> Result<(), Error> {
        let write = |slot: &mut Option<PathBuf>, render: Render| {
            let Some(path) = slot.take() else { return Ok(()) };
            let file = File::create(&path).map(|file| BufWriter::with_capacity(1 << 16, file));
            match file.and_then(|mut file| render(report, &mut file).and_then(|()| file.flush())) {
                Ok(()) => *slot = Some(path),
                Err(cause) => return Err(Error::Write { path, cause }),
            }
            Ok(())
        };
        write(&mut self.json, json::render)
            .and(write(&mut self.junit, junit::render))
            .and(write(&mut self.html, html::render))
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
