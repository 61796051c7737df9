//! Breadcrumbs (`-P`): a durable log of each risky command, written before the command is first
//! sent. If the command crashes this machine, the log's last line names it.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status, WarningKind};
use brownout_report::Run;

use crate::Error;
use crate::supervisor::files::require_file_type;
use crate::target::TargetIdentity;

const ID: &str = "resume/suspect";
const FORMAT_PREFIX: &str = "brownout.crumbs/";
const FORMAT: &str = "brownout.crumbs/1";

/// The breadcrumb file and its path, or nothing if `-P` was not given. Every line is synced.
pub(crate) struct BreadcrumbLog(Option<(File, PathBuf)>);

impl BreadcrumbLog {
    /// Opens the breadcrumb file for appending, so that the lines of earlier runs are kept.
    pub(crate) fn open(path: Option<&Path>) -> Result<Self, Error> {
        let Some(path) = path else { return Ok(Self(None)) };
        require_file_type(path, FORMAT_PREFIX, "breadcrumb file")?;
        let write_error = |cause| Error::Write { path: path.to_owned(), cause };
        let file = OpenOptions::new().create(true).append(true).open(path).map_err(write_error)?;
        brownout_sys::sync_parent(path).map_err(write_error)?;
        Ok(Self(Some((file, path.to_owned()))))
    }

    fn append(&mut self, line: &str) -> Result<(), Error> {
        let Some((file, path)) = &mut self.0 else { return Ok(()) };
        let written =
            file.write_all(format!("{line}\n").as_bytes()).and_then(|()| file.sync_data());
        written.map_err(|cause| Error::Write { path: path.clone(), cause })
    }

    /// Starts this run's section. The leading newline ends any partial line that a crash left.
    pub(crate) fn begin(&mut self, identity: &TargetIdentity) -> Result<(), Error> {
        let TargetIdentity { name, version, revision, .. } = identity;
        self.append(&format!("\n{FORMAT} name={name} version={version} revision={revision}"))
    }

    pub(crate) fn log_risk(&mut self, test: &str, command: &str) -> Result<(), Error> {
        self.append(&format!("risk {test} {command}"))
    }

    pub(crate) fn log_survived(&mut self, test: &str) -> Result<(), Error> {
        self.append(&format!("survived {test}"))
    }

    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        self.append("finished")
    }
}

/// Reports what the last run in the breadcrumb file `path` was doing when it ended.
pub(crate) fn report_suspect(path: &Path, run: &Run) -> Result<(), Error> {
    let bytes = brownout_report::convert_bare_crs(brownout_report::read_bytes(path, 64)?);
    let check = find_suspect(&String::from_utf8_lossy(&bytes))
        .ok_or_else(|| Error::WrongFileType { path: path.to_owned(), kind: "breadcrumb file" })?;
    run.check(check);
    Ok(())
}

/// Where a run was when it wrote its last breadcrumb.
#[derive(Clone, Copy, PartialEq)]
enum RunStage {
    OrdinaryIo,
    RiskyTest,
    Finished,
}

/// Names the suspect command in the `text` of a breadcrumb file. Returns `None` for other text.
fn find_suspect(text: &str) -> Option<Check> {
    let (mut conditions, mut risk, mut stage) = (None, None, RunStage::OrdinaryIo);
    for line in text.lines().map(|line| line.trim_matches(['\0', ' ', '\t', '\r'])) {
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        match word.to_ascii_lowercase().as_str() {
            FORMAT => (conditions, risk, stage) = (Some(rest), None, RunStage::OrdinaryIo),
            "risk" => (risk, stage) = (rest.split_once(' '), RunStage::RiskyTest),
            "survived" => stage = RunStage::OrdinaryIo,
            "finished" => stage = RunStage::Finished,
            word if word.starts_with(FORMAT_PREFIX) => conditions = None,
            _ => {}
        }
    }
    let conditions = conditions?;
    let warning = |message: &str| Check::warning(ID, WarningKind::Information, message);
    Some(match (risk, stage) {
        (_, RunStage::Finished) => {
            Check::new(ID, Status::Pass, "the last run finished normally, so there is no suspect")
        }
        (None, _) => {
            warning("the last run ended before its first risky command, so suspect ordinary I/O")
        }
        (Some((test, command)), _) => {
            let mut check = warning(&if stage == RunStage::RiskyTest {
                format!(
                    "the suspect is the {command}, sent by the test {test}: the run ended during that test"
                )
            } else {
                format!(
                    "the run survived every risky command that it logged. The last was the {command}, sent by the test {test}"
                )
            });
            check.detail.excerpt = vec![
                format!("quirk   crash-in-{test}"),
                format!("match   {conditions}"),
                format!("because A run ended after the {command}."),
                format!("action  skiptest {test}"),
                "status  suspected".to_owned(),
            ];
            check.note(
                "next",
                format!("to skip the test, copy this entry to a quirks file and run with -Q FILE -k crash-in-{test}"),
            )
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_breadcrumb_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("crumbs.txt"), |text| {
            find_suspect(text).is_some()
        });
    }
}
