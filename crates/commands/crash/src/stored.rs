//! Recordings in an evidence directory.
//!
//! `trace.jsonl` holds the scenario, the starting tree and the operations, and `trace.bin` the bytes
//! that they refer to. `trace.txt` lists the operations for people, and is never read back. A later
//! run that a finding needs is in `rerun-N.*`, with no scenario and no tree. Each scenario of a
//! project has a directory of its own.

mod finding;
mod format;
mod read;
mod scenario;
mod write;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brownout_explore::{Episode, Witness};
use brownout_model::Timeline;
use brownout_report::{Evidence, Run};

pub(crate) use self::finding::{StoredLosses, StoredWitness};
pub(crate) use self::read::load;
use crate::Error;
use crate::scenario::Scenario;

/// What the files of the first recording are named after.
const TRACE: &str = "trace";

fn rerun_name(number: u32) -> String {
    format!("rerun-{number}")
}

/// The recording in `dir`: a run's evidence, or a scenario's directory in it.
pub(crate) fn open(dir: &Path) -> Result<(Timeline, Scenario), Error> {
    match Evidence::open(dir) {
        Err(brownout_report::Error::NotEvidence(_))
            // brownout: allow(exists) otherwise the first error is passed on
            if dir.join(TRACE).with_extension("jsonl").is_file() =>
        {
            let real = dir
                .canonicalize()
                .map_err(|cause| brownout_report::Error::Read { path: dir.to_owned(), cause })?;
            load(
                &Evidence::open(real.parent().unwrap_or(&real))?,
                real.file_name().and_then(|name| name.to_str()),
            )
        }
        evidence => load(&evidence?, None),
    }
}

/// What tells the recording in `dir` from every other.
pub(crate) fn digest(dir: &Path) -> Result<String, Error> {
    let hashes = ["jsonl", "bin"].map(|extension| {
        let path = dir.join(TRACE).with_extension(extension);
        brownout_report::sha256_of(&path)
            .map_err(|cause| brownout_report::Error::Read { path, cause })
    });
    Ok(hashes.into_iter().collect::<Result<_, _>>()?)
}

/// Stores a scenario's recordings, once there is a reason to.
pub(crate) struct Archive<'a> {
    run: &'a Run,
    name: Option<&'a str>,
    scenario: &'a Scenario,
    first: &'a Arc<Timeline>,
    dir: Option<PathBuf>,
    reruns: Vec<Arc<Timeline>>,
}

impl<'a> Archive<'a> {
    pub(crate) fn new(
        run: &'a Run,
        name: Option<&'a str>,
        scenario: &'a Scenario,
        first: &'a Arc<Timeline>,
    ) -> Self {
        Self { run, name, scenario, first, dir: None, reruns: Vec::new() }
    }

    /// Takes it that the first recording is in `dir`, where an interrupted run left it.
    pub(crate) fn resume(&mut self, dir: PathBuf) {
        self.dir = Some(dir);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.dir.is_some()
    }

    /// Stores the first recording unless that has been done, and returns its directory.
    pub(crate) fn open(&mut self) -> Result<PathBuf, Error> {
        if let Some(dir) = &self.dir {
            return Ok(dir.clone());
        }
        let dir = self.run.evidence_dir()?.join(self.name.unwrap_or_default());
        fs::create_dir_all(&dir)
            .map_err(|cause| brownout_report::Error::Write { path: dir.clone(), cause })?;
        write::save(&dir.join(TRACE), self.first, Some(self.scenario))?;
        Ok(self.dir.insert(dir).clone())
    }

    /// Stores all that `witness` needs, and returns what its check is to hold.
    pub(crate) fn keep(&mut self, witness: &Witness) -> Result<serde_json::Value, Error> {
        let (dir, name) = (self.open()?, self.name);
        Ok(serde_json::json!(
            StoredWitness::new(name, witness, |episode| self.number(&dir, episode))?
        ))
    }

    /// The number under which `episode` is stored, unless it is the first recording.
    fn number(&mut self, dir: &Path, episode: &Episode) -> Result<Option<u32>, Error> {
        if Arc::ptr_eq(&episode.timeline, self.first) {
            return Ok(None);
        }
        let known = self.reruns.iter().position(|other| Arc::ptr_eq(other, &episode.timeline));
        let number = known.unwrap_or(self.reruns.len()) as u32 + 1;
        if known.is_none() {
            write::save(&dir.join(rerun_name(number)), &episode.timeline, None)?;
            self.reruns.push(Arc::clone(&episode.timeline));
        }
        Ok(Some(number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_trace_or_finding_panics_when_it_is_crashed() {
        use brownout_base::Seed;
        use brownout_explore::Standard;
        use brownout_model::{Budget, Durability, Focus, Visited, explore};
        for name in ["crash/trace.jsonl", "crash/events.jsonl", "crash/rerun-1.jsonl"] {
            brownout_testkit::fuzz_file(name, |path| {
                let Ok(evidence) = Evidence::open(&path.with_file_name("")) else { return false };
                let Ok((timeline, scenario)) = load(&evidence, None) else { return false };
                let (durability, budget) = (
                    Durability::new(&timeline, scenario.rules),
                    Budget { states: 20, seed: Seed(1) },
                );
                explore(&durability, &Focus::default(), budget, |_, _, _| Visited::New);
                crate::figures::of_trace(&timeline, "");
                let Ok(standard) = Standard::new(&timeline, &scenario.roles).map(Arc::new) else {
                    return false;
                };
                let timeline = Arc::new(timeline);
                let rebuilt = evidence.with_findings(None, |evidence, findings| {
                    findings.iter().try_for_each(|check| {
                        let witness = StoredWitness::read(check, evidence)?.rebuild(
                            evidence,
                            &timeline,
                            &standard,
                            scenario.rules,
                        )?;
                        crate::figures::of_finding(&witness);
                        Ok::<(), Error>(())
                    })
                });
                rebuilt.is_ok()
            });
        }
    }
}
