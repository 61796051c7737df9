//! A run's evidence: a new directory of its events and inputs, sealed by a manifest of hashes.
//!
//! Events are appended a line at a time, so a killed run leaves all that it had found. The manifest
//! comes last. It shows accidental change; to show deliberate change, keep its hash elsewhere.

mod manifest;
mod writer;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use brownout_base::{Check, Seed};
use serde::Deserialize;

pub use self::manifest::sha256_of;
pub(crate) use self::manifest::{Seal, inspect};
pub use self::writer::cache_dir;
pub(crate) use self::writer::{Writer, require_unfinished};
use crate::Error;
use crate::event::{Event, SCHEMA, Start};

const EVENTS: &str = "events.jsonl";

/// The part of a stored file that every version has.
#[derive(Deserialize)]
struct Versioned {
    schema: String,
}

/// Refuses `json` if it says that it is another version of the format `known`.
pub fn require_version(json: &[u8], known: &'static str, path: &Path) -> Result<(), Error> {
    let family = known.trim_end_matches(|letter: char| letter.is_ascii_digit());
    match serde_json::from_slice::<Versioned>(json) {
        Ok(Versioned { schema }) if schema != known && schema.starts_with(family) => {
            Err(Error::Newer { path: path.to_owned(), found: schema, known })
        }
        _ => Ok(()),
    }
}

/// Evidence that has been read, and that matches its manifest if it has one.
#[derive(Debug)]
pub struct Evidence {
    dir: PathBuf,
    /// The hash of its manifest.
    seal: Option<String>,
    start: Start,
    /// All but the first.
    events: Vec<Event>,
}

impl Evidence {
    /// Reads the evidence in `dir`. That of a killed run is read as far as it goes.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        Self::sift(dir, |_| true)
    }

    /// As [`Self::open`], with only the checks that it `keeps`.
    pub(crate) fn sift(dir: &Path, mut keeps: impl FnMut(&Check) -> bool) -> Result<Self, Error> {
        let damaged = |cause: String| Error::Damaged { dir: dir.to_owned(), cause };
        let path = dir.join(EVENTS);
        let unreadable = |cause: io::Error| Error::Read { path: path.clone(), cause };
        let seal = inspect(dir)?;
        let mut lines =
            BufReader::new(File::open(&path).map_err(unreadable)?).split(b'\n').peekable();
        if let Some(Ok(first)) = lines.peek() {
            require_version(first, SCHEMA, &path)?;
        }
        // Files that someone added do not make those of the run any less true.
        if let Seal::Present { changed, .. } = &seal
            && !changed.is_empty()
        {
            return Err(damaged(changed.join("; ")));
        }
        let mut events = Vec::new();
        for (line, number) in lines.zip(1..) {
            match Event::parse(&String::from_utf8_lossy(&line.map_err(unreadable)?)) {
                Ok(Event::Check(check)) if !keeps(&check) => {}
                Ok(event) => events.push(event),
                // A kill leaves the last line torn, and a power cut any that were not yet synced.
                Err(_) if matches!(seal, Seal::Absent) => break,
                Err(error) => return Err(damaged(format!("line {number} of {EVENTS}: {error}"))),
            }
        }
        // With no manifest nothing vouches for the events, whatever the last of them says.
        events.pop_if(|last| matches!((last, &seal), (Event::Finished { .. }, Seal::Absent)));
        let mut events = events.into_iter();
        let Some(Event::Started(start)) = events.next() else {
            return Err(damaged(format!("{EVENTS} has no start")));
        };
        let seal = if let Seal::Present { sha256, .. } = seal { Some(sha256) } else { None };
        Ok(Self { dir: dir.to_owned(), seal, start, events: events.collect() })
    }

    /// The seed of the run in `dir`, if that can be read. Nothing else is, so nothing is checked.
    pub fn seed_of(dir: &Path) -> Option<Seed> {
        // brownout: allow(error-as-fact) it is only a default, and opening the evidence says what is wrong
        let first = BufReader::new(File::open(dir.join(EVENTS)).ok()?).lines().next()?.ok()?;
        serde_json::from_str::<Start>(&first).ok()?.seed.map(Seed)
    }

    /// The directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// How the run was started.
    pub fn start(&self) -> &Start {
        &self.start
    }

    /// The SHA-256 of its manifest, if its run finished.
    pub fn seal(&self) -> Option<&str> {
        self.seal.as_deref()
    }

    /// All that the run judged.
    pub fn checks(&self) -> impl Iterator<Item = &Check> {
        self.events.iter().filter_map(|event| match event {
            Event::Check(check) => Some(check),
            _ => None,
        })
    }

    /// Its counts, by name.
    pub fn counts(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::<&str, u64>::new();
        for event in &self.events {
            if let Event::Count { name, value } = event {
                let sum = counts.entry(name).or_default();
                *sum = sum.saturating_add(*value);
            }
        }
        counts
    }

    /// The labels of its notes.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.events.iter().filter_map(|event| match event {
            Event::Note { label, .. } => Some(label.as_str()),
            _ => None,
        })
    }

    /// Gives `replay` finding `number`, or all findings, with the evidence that holds their files.
    pub fn with_findings<E: From<Error>>(
        &self,
        number: Option<u32>,
        mut replay: impl FnMut(&Self, &[&Check]) -> Result<(), E>,
    ) -> Result<(), E> {
        let chosen = self.findings(number)?;
        let (merged, own): (Vec<&Check>, Vec<&Check>) =
            chosen.into_iter().partition(|check| check.origin.is_some());
        if !own.is_empty() {
            replay(self, &own)?;
        }
        for (name, number) in merged.into_iter().filter_map(|check| check.origin.as_ref()) {
            let inside = Path::new(name).file_name().unwrap_or_default();
            let shard = Self::open(&self.dir.join(inside))?;
            replay(&shard, &shard.findings(Some(*number))?)?;
        }
        Ok(())
    }

    fn findings(&self, number: Option<u32>) -> Result<Vec<&Check>, Error> {
        let mut all: Vec<&Check> = self.checks().filter(|check| check.finding.is_some()).collect();
        let count = all.len();
        all.retain(|check| number.is_none() || check.finding == number);
        match number {
            _ if count == 0 => Err(Error::NoFindings(self.dir.clone())),
            Some(number) if all.is_empty() => Err(Error::NoSuchFinding(number, count)),
            _ => Ok(all),
        }
    }

    /// Makes it again at `to`, unless that has been done. Images are shared where they can be.
    pub(crate) fn copy_to(&self, to: &Path) -> Result<(), Error> {
        fn copy(from: &Path, to: &Path) -> io::Result<()> {
            fs::create_dir(to)?;
            fs::read_dir(from)?.try_for_each(|entry| {
                let entry = entry?;
                let (from, to) = (entry.path(), to.join(entry.file_name()));
                match entry.file_type()? {
                    kind if kind.is_dir() => copy(&from, &to),
                    kind if !kind.is_file() => Ok(()),
                    // A shard that is resumed writes these again.
                    _ if from.extension().is_none_or(|ending| ending != "img") => {
                        fs::copy(&from, &to).map(drop)
                    }
                    _ => fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop)),
                }
            })
        }
        match copy(&self.dir, to) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
                Err(Error::Write { path: to.to_owned(), cause })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn events(&self) -> &[Event] {
        &self.events
    }
}
