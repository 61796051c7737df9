//! A recorded set of findings that must not grow, and its file, format 1.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use brownout_report::{parse_toml, read_bytes};
use brownout_sys::Ending;
use serde::{Deserialize, Serialize};

use crate::error::if_present;
use crate::matchers::Pattern;
use crate::shell::Said;
use crate::{Error, counted};

const MOST_MIB: u64 = 128;
const MOST_SHOWN: usize = 20;

#[derive(Deserialize)]
#[serde(try_from = "Written")]
pub(crate) struct Baseline {
    pub(crate) file: PathBuf,
    /// The tool that makes the findings.
    pub(crate) checker: String,
    pattern: Pattern,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    file: PathBuf,
    checker: String,
    pattern: String,
    sample: String,
}

impl TryFrom<Written> for Baseline {
    type Error = String;
    fn try_from(Written { file, checker, pattern, sample }: Written) -> Result<Self, String> {
        Ok(Self { file, checker, pattern: Pattern::new(&pattern, sample)? })
    }
}

/// How often each finding occurs.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Findings(BTreeMap<String, u64>);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Record {
    version: u32,
    pub(crate) checker_sha256: String,
    pub(crate) findings: Findings,
}

impl Baseline {
    /// A finding is the text of a match's groups, so that a pattern can leave line numbers out.
    pub(crate) fn findings(&self, said: &Said) -> Result<Findings, Error> {
        let (text, mut findings) = (said.text(), Findings::default());
        for found in self.pattern.regex.captures_iter(&text) {
            let groups = found.iter().skip(usize::from(found.len() > 1)).flatten();
            let parts: Vec<&str> = groups.map(|group| group.as_str()).collect();
            *findings.0.entry(parts.join(" ")).or_default() += 1;
        }
        // A checker may exit with a failure for its findings. One that crashed has not listed them all.
        match said.ending {
            Ending::Exited(0) => Ok(findings),
            Ending::Exited(..128) if !findings.0.is_empty() => Ok(findings),
            ending => Err(Error::Unrecognised(ending)),
        }
    }

    /// Whether `said` has a line that is not part of a finding, such as an error message.
    pub(crate) fn has_other_output(&self, said: &Said) -> bool {
        let text = said.text();
        let mut findings =
            self.pattern.regex.find_iter(&text).map(|found| found.range()).peekable();
        let mut end = 0;
        text.split_inclusive('\n').any(|line| {
            let start = end;
            end += line.len();
            while findings.next_if(|finding| finding.end <= start).is_some() {}
            !line.trim().is_empty() && findings.peek().is_none_or(|finding| finding.start >= end)
        })
    }

    pub(crate) fn read(&self, root: &Path) -> Result<Record, Error> {
        let path = root.join(&self.file);
        if_present(&path, path.metadata())?.ok_or_else(|| Error::NoBaseline(self.file.clone()))?;
        let mut record: Record = parse_toml(
            &String::from_utf8_lossy(&read_bytes(&path, MOST_MIB)?),
            &path,
            true,
            |_| Ok(()),
        )?;
        record.checker_sha256.make_ascii_lowercase();
        Ok(record)
    }

    pub(crate) fn write(
        &self,
        root: &Path,
        checker_sha256: String,
        findings: Findings,
    ) -> Result<(), Error> {
        let (path, record) =
            (root.join(&self.file), Record { version: 1, checker_sha256, findings });
        let write = || {
            let dir = path.with_file_name("");
            std::fs::create_dir_all(&dir)?;
            let mut file = tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o666))
                .tempfile_in(&dir)?;
            file.write_all(toml::to_string(&record).map_err(std::io::Error::other)?.as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            std::fs::File::open(&dir)?.sync_all()
        };
        write().map_err(Error::at(&path))
    }
}

impl Findings {
    pub(crate) fn total(&self) -> u64 {
        self.0.values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// The findings that occur more often than `recorded` allows, in words.
    pub(crate) fn growth_from(&self, recorded: &Self) -> Option<String> {
        let allowed = |finding: &String| recorded.0.get(finding).copied().unwrap_or(0);
        let grown: Vec<(&String, &u64)> =
            self.0.iter().filter(|&(finding, &count)| count > allowed(finding)).collect();
        let excesses = grown.iter().map(|&(finding, count)| count - allowed(finding));
        let more = excesses.fold(0, u64::saturating_add);
        let lines = grown
            .iter()
            .take(MOST_SHOWN)
            .map(|(finding, count)| format!("\n{finding}: {count}, from {}", allowed(finding)));
        (more > 0).then(|| {
            lines.fold(
                format!("has {} beyond its baseline", counted(more, "finding")),
                |all, line| all + &line,
            )
        })
    }

    /// Of findings that have not grown.
    pub(crate) fn summary(&self, recorded: &Self) -> String {
        let all = counted(self.total(), "known finding");
        match recorded.total().saturating_sub(self.total()) {
            0 => all,
            gone => format!(
                "{all} ({gone} fewer than its baseline, which --record-baseline would tighten)"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_baseline_panics() {
        brownout_testkit::fuzz_file("baseline.toml", |path| {
            let pattern = Pattern::new("a", "a".to_owned()).unwrap();
            let baseline = Baseline { file: path.to_owned(), checker: String::new(), pattern };
            baseline.read("".as_ref()).is_ok_and(|Record { findings, .. }| {
                let none = Findings::default();
                findings.growth_from(&none).is_some() && none.summary(&findings).contains("fewer")
            })
        });
    }
}
