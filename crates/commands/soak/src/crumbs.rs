//! Breadcrumbs: each risky command is made durable before it is first sent, so that a crash names its cause.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status, WarningKind};
use brownout_report::Run;

use crate::Error;
use crate::supervisor::files::{require_ours, sync_name};
use crate::target::Identity;

const ID: &str = "resume/suspect";
const FAMILY: &str = "brownout.crumbs/";
const FORMAT: &str = "brownout.crumbs/1";

pub(crate) struct Crumbs {
    path: PathBuf,
    file: File,
}

impl Crumbs {
    /// Starts a run's part of the file, after those of earlier runs.
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        require_ours(path, FAMILY, "file of breadcrumbs")?;
        let file = OpenOptions::new().create(true).append(true).open(path);
        let file = file.and_then(|file| sync_name(path).map(|()| file));
        let file = file.map_err(|cause| Error::Write { path: path.to_owned(), cause })?;
        Ok(Self { path: path.to_owned(), file })
    }

    fn add(&mut self, line: &str) -> Result<(), Error> {
        let written = self
            .file
            .write_all(format!("{line}\n").as_bytes())
            .and_then(|()| self.file.sync_data());
        written.map_err(|cause| Error::Write { path: self.path.clone(), cause })
    }

    /// The blank line ends any half of a line that a crash left.
    pub(crate) fn begin(
        &mut self,
        Identity { name, version, revision, .. }: &Identity,
    ) -> Result<(), Error> {
        self.add(&format!("\n{FORMAT} name={name} version={version} revision={revision}"))
    }

    pub(crate) fn risk(&mut self, test: &str, command: &str) -> Result<(), Error> {
        self.add(&format!("risk {test} {command}"))
    }

    pub(crate) fn survived(&mut self, test: &str) -> Result<(), Error> {
        self.add(&format!("survived {test}"))
    }

    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        self.add("finished")
    }
}

/// Reports what the last run in `path` was doing when it ended.
pub(crate) fn resume(path: &Path, run: &Run) -> Result<(), Error> {
    let bytes = brownout_report::with_line_feeds(brownout_report::read_bytes(path, 64)?);
    let check = suspect(&String::from_utf8_lossy(&bytes))
        .ok_or_else(|| Error::OtherFile { path: path.to_owned(), kind: "file of breadcrumbs" })?;
    run.check(check);
    Ok(())
}

/// The same for the `text` of a file, if that is of breadcrumbs.
fn suspect(text: &str) -> Option<Check> {
    let (mut conditions, mut risk, mut last) = (None, None, String::new());
    for line in text.lines().map(|line| line.trim_matches(['\0', ' ', '\t', '\r'])) {
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        let word = word.to_ascii_lowercase();
        match word.as_str() {
            FORMAT => (conditions, risk) = (Some(rest), None),
            "risk" => risk = rest.split_once(' '),
            "survived" | "finished" => {}
            _ if word.starts_with(FAMILY) => conditions = None,
            _ => continue,
        }
        last = word;
    }
    let conditions = conditions?;
    let warning = |message: &str| Check::warning(ID, WarningKind::Information, message);
    Some(match (risk, last.as_str()) {
        (_, "finished") => {
            Check::new(ID, Status::Pass, "the last run came to its end, so there is no suspect")
        }
        (None, _) => {
            warning("the last run ended before its first risky command, so suspect plain requests")
        }
        (Some((test, command)), last) => {
            let mut check = warning(&if last == "risk" {
                format!(
                    "the suspect is the {command}, of the test {test}: the run ended while that was under way"
                )
            } else {
                format!(
                    "each risky command was survived once. The last was the {command}, of the test {test}"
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
                format!("put that in a quirks file, and run with -Q FILE -k crash-in-{test}"),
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
            suspect(text).is_some()
        });
    }
}
