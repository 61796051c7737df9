//! A run's evidence: a new directory of its events and inputs, sealed by a manifest of hashes.
//!
//! Events are appended a line at a time, so a killed run leaves all that it had found. The manifest
//! comes last. It shows accidental change; to show deliberate change, keep its hash elsewhere.

mod manifest;
mod writer;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use self::manifest::sha256_of;
pub(crate) use self::manifest::{Seal, inspect};
pub(crate) use self::writer::Writer;
pub use self::writer::cache_dir;
use crate::Error;
use crate::event::{Check, Event, SCHEMA, Start};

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
        while let Some(line) = lines.next() {
            match serde_json::from_slice(&line.map_err(unreadable)?) {
                Ok(event) => events.push(event),
                Err(error)
                    if error.is_eof() && lines.peek().is_none() && matches!(seal, Seal::Absent) => {
                }
                Err(error) => {
                    return Err(damaged(format!("line {} of {EVENTS}: {error}", events.len() + 1)));
                }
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

    /// The checks that can be replayed.
    pub fn findings(&self) -> impl Iterator<Item = &Check> {
        self.checks().filter(|check| check.finding.is_some())
    }

    pub(crate) fn events(&self) -> &[Event] {
        &self.events
    }
}
