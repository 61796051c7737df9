//! Finds the failures that a gate's shell script drops.
//!
//! A shell returns only the status of its last command. `set -e` and `pipefail` would catch more,
//! but they change what the script does, and can turn its failure into a pass. So brownout only
//! observes: it inserts commands, on the same lines, that append a status to a file and leave `$?`
//! as it was. The script runs as under plain `sh`, and the file is evaluated afterwards.
//!
//! [`syntax`] parses the script, and [`probes`] chooses which statuses to record.

mod probes;
mod syntax;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use brownout_sys::AtPath;

use self::probes::StatusProbe;
use crate::Error;
use crate::text::line_at;

/// The status of a command that SIGPIPE killed, which means only that its reader had read enough.
const SIGPIPE_STATUS: u8 = 141;
/// What programs print, in lower case, when they handle a closed pipe and exit with their own
/// status.
const BROKEN_PIPE_MESSAGES: [&str; 4] = ["broken pipe", "epipe", "sigpipe", "signal 13"];
const READER_LEFT_ADVICE: &str = "The next command of its pipeline had stopped reading. If this is \
    a check, send its output to a file first. If not, write `{ COMMAND || true; } | ..`";

/// Which failures inside a shell script count against it.
#[derive(Clone, Copy)]
pub(crate) enum ScriptFailureScope<'a> {
    /// A failure of any statement fails the script.
    AnyStatement,
    /// Only the script's own status. The statements before the last are set-up, which must not
    /// fail, except for those that name `checker`.
    LastStatement { checker: Option<&'a str> },
}

/// A command in a shell script that failed, and whose exit status the script ignored.
pub(crate) struct IgnoredFailure {
    /// Says which command failed, on which line, and with which status.
    pub(crate) description: String,
    pub(crate) status: u8,
    /// Set if the command may be a condition and not a check. Tells the user how to make that
    /// explicit.
    pub(crate) advice: Option<&'static str>,
}

/// A shell script with probes inserted that record exit statuses, prepared for one run.
pub(crate) struct ProbedScript<'a> {
    /// The text to give to `sh`.
    pub(crate) text: String,
    original: &'a str,
    probes: Vec<StatusProbe>,
    /// The file to which a probe appends its index and a status.
    records: PathBuf,
}

impl<'a> ProbedScript<'a> {
    /// Inserts the probes into `script`. They write their records to a file in `scratch`.
    pub(crate) fn new(
        script: &'a str,
        policy: ScriptFailureScope<'_>,
        scratch: &Path,
    ) -> Result<Self, Error> {
        let statements =
            syntax::parse(script).map_err(|offset| Error::ShellSyntax(line_at(script, offset)))?;
        let (mut text, probes) = probes::insert(script, &statements, policy);
        let records = scratch.join("statuses");
        if !probes.is_empty() {
            fs::write(&records, "").at(&records)?;
            text.insert_str(0, &probes::probe_functions(&records));
        }
        Ok(Self { text, original: script, probes, records })
    }

    /// The first failure that the run clearly dropped, or else the first ambiguous one. The file
    /// `output` holds what the run printed.
    pub(crate) fn ignored_failure(&self, output: &Path) -> Result<Option<IgnoredFailure>, Error> {
        if self.probes.is_empty() {
            return Ok(None);
        }
        let records = File::open(&self.records).at(&self.records)?;
        let mut counts = vec![0_u64; self.probes.len()];
        let (mut ambiguous, mut after_reader) = (None, None);
        for line in BufReader::new(records).lines() {
            let line = line.at(&self.records)?;
            let Some((index, status)) = parse_record(&line) else { continue };
            let Some(probe) = self.probes.get(index) else { continue };
            // A member of a pipeline keeps its pipes open until its status is recorded. So a writer
            // can get EPIPE only after its reader's record, and a reader EOF only after its
            // writer's.
            let has_reader_left =
                probe.pipe.is_some_and(|pipe| counts[pipe.reader] > counts[pipe.writer]);
            counts[index] += 1;
            if [0, SIGPIPE_STATUS, probe.harmless_status].contains(&status) || !probe.is_evaluated {
                continue;
            }
            let describe = |advice| self.describe(probe, status, advice);
            if has_reader_left {
                after_reader.get_or_insert_with(|| describe(Some(READER_LEFT_ADVICE)));
            } else if probe.advice.is_some() {
                ambiguous.get_or_insert_with(|| describe(probe.advice));
            } else {
                return Ok(Some(describe(None)));
            }
        }
        if ambiguous.is_none() && after_reader.is_some() && !mentions_broken_pipe(output)? {
            return Ok(after_reader);
        }
        Ok(ambiguous)
    }

    fn describe(
        &self,
        probe: &StatusProbe,
        status: u8,
        advice: Option<&'static str>,
    ) -> IgnoredFailure {
        let command = self.original[probe.span.clone()].lines().next().unwrap_or_default();
        let line = line_at(self.original, probe.span.start);
        let description = format!("`{command}` on line {line} exited with {status}");
        IgnoredFailure { description, status, advice }
    }
}

fn parse_record(line: &str) -> Option<(usize, u8)> {
    let (index, status) = line.split_once(' ')?;
    // A function can return more than 255 in dash.
    Some((index.parse().ok()?, status.parse().unwrap_or(u8::MAX)))
}

fn mentions_broken_pipe(output: &Path) -> Result<bool, Error> {
    let bytes = fs::read(output).at(output)?;
    let text = String::from_utf8_lossy(&bytes).to_ascii_lowercase();
    Ok(BROKEN_PIPE_MESSAGES.iter().any(|message| text.contains(message)))
}
