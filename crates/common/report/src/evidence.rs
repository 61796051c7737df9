//! Reads a run's evidence: a directory of its events and inputs, sealed by a manifest of hashes.
//!
//! Events are appended a line at a time, so a killed run leaves everything it had found. The
//! manifest is written last, and reveals accidental changes. To detect tampering as well, the user
//! must keep the manifest's hash elsewhere.

mod manifest;
mod writer;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use brownout_base::{Check, Seed};
use serde::Deserialize;
use walkdir::WalkDir;

pub(crate) use self::manifest::{SealStatus, verify_seal};
pub use self::manifest::{sha256_of, sha256_of_chunks};
pub use self::writer::cache_dir;
pub(crate) use self::writer::{EvidenceWriter, load_interrupted_run};
use crate::Error;
use crate::event::{RunHeader, SCHEMA, StoredEvent};

const EVENTS_FILE: &str = "events.jsonl";

/// The `schema` field, which every version of every stored JSON format has.
#[derive(Deserialize)]
struct SchemaField {
    schema: String,
}

/// Fails if the `schema` field of `json` names a different version of the format `supported`.
pub fn require_version(json: &[u8], supported: &'static str, path: &Path) -> Result<(), Error> {
    let family = supported.trim_end_matches(|character: char| character.is_ascii_digit());
    match serde_json::from_slice::<SchemaField>(json) {
        Ok(SchemaField { schema }) if schema != supported && schema.starts_with(family) => {
            Err(Error::UnsupportedFormat { path: path.to_owned(), found: schema, supported })
        }
        _ => Ok(()),
    }
}

/// An evidence directory that has been loaded and, if it is sealed, verified against its manifest.
#[derive(Debug)]
pub struct Evidence {
    dir: PathBuf,
    /// The SHA-256 of the manifest, or `None` if the run did not finish.
    manifest_hash: Option<String>,
    header: RunHeader,
    /// Every event after the initial `Started` event.
    events: Vec<StoredEvent>,
}

impl Evidence {
    /// Reads the evidence in `dir`. A killed run's evidence is read up to its last complete event.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        Self::open_filtered(dir, |_| true)
    }

    /// Like [`Self::open`], but keeps only the checks for which `keep` returns true.
    pub(crate) fn open_filtered(
        dir: &Path,
        mut keep: impl FnMut(&Check) -> bool,
    ) -> Result<Self, Error> {
        let damaged = |cause: String| Error::DamagedEvidence { dir: dir.to_owned(), cause };
        let path = dir.join(EVENTS_FILE);
        let unreadable = Error::reading(&path);
        let seal = verify_seal(dir)?;
        let mut lines =
            BufReader::new(File::open(&path).map_err(unreadable)?).split(b'\n').peekable();
        if let Some(Ok(first)) = lines.peek() {
            require_version(first, SCHEMA, &path)?;
        }
        // Files added after sealing do not invalidate the run's own files.
        if let SealStatus::Present { changed, .. } = &seal
            && !changed.is_empty()
        {
            return Err(damaged(changed.join("; ")));
        }
        let mut events = Vec::new();
        for (line, number) in lines.zip(1..) {
            match StoredEvent::parse(&String::from_utf8_lossy(&line.map_err(unreadable)?)) {
                Ok(StoredEvent::Check(check)) if !keep(&check) => {}
                Ok(event) => events.push(event),
                // A kill can tear the last line, and a power failure can tear any unsynced line.
                Err(_) if matches!(seal, SealStatus::Absent) => break,
                Err(error) => {
                    return Err(damaged(format!("line {number} of {EVENTS_FILE}: {error}")));
                }
            }
        }
        // Without a manifest the events are unverified, so the run counts as unfinished.
        events.pop_if(|last| {
            matches!((last, &seal), (StoredEvent::Finished { .. }, SealStatus::Absent))
        });
        let mut events = events.into_iter();
        let Some(StoredEvent::Started(header)) = events.next() else {
            return Err(damaged(format!("{EVENTS_FILE} has no start")));
        };
        let manifest_hash = match seal {
            SealStatus::Present { sha256, .. } => Some(sha256),
            SealStatus::Absent => None,
        };
        Ok(Self { dir: dir.to_owned(), manifest_hash, header, events: events.collect() })
    }

    /// Reads only the seed of the run in `dir`, without verifying the evidence.
    pub fn read_seed(dir: &Path) -> Option<Seed> {
        // brownout: allow(error-as-fact) only a default; `Evidence::open` reports any error
        let first = BufReader::new(File::open(dir.join(EVENTS_FILE)).ok()?).lines().next()?.ok()?;
        serde_json::from_str::<RunHeader>(&first).ok()?.seed.map(Seed)
    }

    /// The path of the evidence directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// How the run was started.
    pub fn header(&self) -> &RunHeader {
        &self.header
    }

    /// The SHA-256 of the manifest, or `None` if the run did not finish.
    pub fn manifest_hash(&self) -> Option<&str> {
        self.manifest_hash.as_deref()
    }

    /// The checks that the run reported, in order.
    pub fn checks(&self) -> impl Iterator<Item = &Check> {
        self.events.iter().filter_map(|event| match event {
            StoredEvent::Check(check) => Some(check),
            _ => None,
        })
    }

    /// The totals of the run's counts, by name.
    pub fn counts(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::<&str, u64>::new();
        for event in &self.events {
            if let StoredEvent::Count { name, value } = event {
                let sum = counts.entry(name).or_default();
                *sum = sum.saturating_add(*value);
            }
        }
        counts
    }

    /// The labels of the run's notes.
    pub fn note_labels(&self) -> impl Iterator<Item = &str> {
        self.events.iter().filter_map(|event| match event {
            StoredEvent::Note { label, .. } => Some(label.as_str()),
            _ => None,
        })
    }

    /// Calls `replay` for finding `number`, or for all findings if `number` is `None`. A finding
    /// that was merged from a shard is passed with that shard's evidence, which holds its files.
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

    /// Copies the evidence directory to `to`, unless `to` exists. Disk images are hard-linked where
    /// possible.
    pub(crate) fn copy_to(&self, to: &Path) -> Result<(), Error> {
        let copy = || -> io::Result<()> {
            fs::create_dir(to)?;
            for entry in WalkDir::new(&self.dir).min_depth(1) {
                let entry = entry?;
                let (from, kind) = (entry.path(), entry.file_type());
                let to = to.join(from.strip_prefix(&self.dir).map_err(io::Error::other)?);
                // Resuming a shard rewrites the other files, so the copy must not share them.
                let is_image = from.extension().is_some_and(|extension| extension == "img");
                if kind.is_dir() {
                    fs::create_dir(to)?;
                } else if kind.is_file() && (!is_image || fs::hard_link(from, &to).is_err()) {
                    fs::copy(from, to)?;
                }
            }
            Ok(())
        };
        match copy() {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            copied => copied.map_err(Error::writing(to)),
        }
    }

    pub(crate) fn events(&self) -> &[StoredEvent] {
        &self.events
    }
}
