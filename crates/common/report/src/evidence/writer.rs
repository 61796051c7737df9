//! Makes an evidence directory.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status};

use super::{EVENTS, Evidence, Seal, inspect, manifest};
use crate::Error;
use crate::event::Event;

/// Checks that a run is going to report, in case it is killed first.
const AHEAD: &str = "ahead.jsonl";

/// Where the events of the attempt with this `number` are set aside.
fn earlier_events(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("events-{number}.jsonl"))
}

/// Adds the checks in the file at `path`, as far as it can be read, to `checks`. Says whether it exists.
fn gather(path: &Path, checks: &mut Vec<Check>) -> Result<bool, Error> {
    let unreadable = |cause: io::Error| Error::Read { path: path.to_owned(), cause };
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        opened => opened.map_err(unreadable)?,
    };
    for line in io::BufReader::new(file).split(b'\n') {
        // A kill leaves a line torn.
        if let Ok(Event::Check(check)) =
            Event::parse(&String::from_utf8_lossy(&line.map_err(unreadable)?))
            && !check.quiet
        {
            checks.push(check);
        }
    }
    Ok(true)
}

/// Adds to `checks` those of the attempts before the last in `dir`, and those that any had yet to report.
fn with_earlier(dir: &Path, mut checks: Vec<Check>) -> Result<Vec<Check>, Error> {
    let mut number = 1;
    while gather(&earlier_events(dir, number), &mut checks)? {
        number += 1;
    }
    gather(&dir.join(AHEAD), &mut checks)?;
    Ok(checks)
}

/// brownout's part of the user's cache, if they have one. It may not exist yet.
pub fn cache_dir() -> Option<PathBuf> {
    let named =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("brownout"))
}

/// If `dir` holds a run of `command` that did not come to its end, the checks that it showed in any attempt. Any other run is refused.
pub(crate) fn require_unfinished(dir: &Path, command: &str) -> Result<Option<Vec<Check>>, Error> {
    let is_sealed = match inspect(dir) {
        Err(Error::NotEvidence(_)) => return Ok(None),
        seal => matches!(seal?, Seal::Present { .. }),
    };
    let is_unjudged = |check: &Check| check.status == Status::CouldNotRun;
    match Evidence::sift(dir, |check| !check.quiet || is_unjudged(check)) {
        // It was killed before its first line.
        Err(Error::Damaged { .. }) if !is_sealed => with_earlier(dir, Vec::new()).map(Some),
        Err(error) => Err(error),
        Ok(run) if run.start().command != command => {
            let how = format!("its command is {:?}", run.start().command);
            Err(Error::OtherJob(dir.to_owned(), how))
        }
        Ok(run) if is_sealed && !run.checks().any(is_unjudged) => {
            Err(Error::Finished(dir.to_owned()))
        }
        Ok(run) => with_earlier(dir, run.checks().cloned().collect()).map(Some),
    }
}

/// Keeps a run from being resumed while it goes on, where the filesystem has locks.
fn lock(events: File, dir: &Path) -> Result<File, Error> {
    match events.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::StillGoing(dir.to_owned())),
        _ => Ok(events),
    }
}

pub(crate) struct Writer {
    dir: PathBuf,
    events: File,
}

impl Writer {
    /// Starts evidence in `dir`, which must be new or empty.
    pub(crate) fn create(dir: &Path) -> Result<Self, Error> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::EvidenceExists(dir.to_owned()),
            _ => Error::Write { path: dir.to_owned(), cause },
        };
        fs::create_dir_all(dir).map_err(failed)?;
        if fs::read_dir(dir).map_err(failed)?.next().is_some() {
            return Err(Error::EvidenceExists(dir.to_owned()));
        }
        let events = lock(File::create_new(dir.join(EVENTS)).map_err(failed)?, dir)?;
        Ok(Self { dir: std::path::absolute(dir).map_err(failed)?, events })
    }

    /// Starts again in the evidence of an interrupted run, whose events go to `events-N.jsonl`.
    pub(crate) fn reopen(dir: &Path) -> Result<Self, Error> {
        let failed = |cause: io::Error| Error::Write { path: dir.to_owned(), cause };
        let opened = File::options().read(true).append(true).open(dir.join(EVENTS));
        let events = lock(opened.map_err(failed)?, dir)?;
        let set_aside = || {
            for name in [manifest::NAME, manifest::DRAFT] {
                match fs::remove_file(dir.join(name)) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    removed => removed?,
                }
            }
            File::open(dir)?.sync_all()?;
            let mut number = 1;
            let mut old = loop {
                match File::create_new(earlier_events(dir, number)) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
                    made => break made?,
                }
            };
            io::copy(&mut &events, &mut old)?;
            old.sync_all()?;
            File::open(dir)?.sync_all()?;
            events.set_len(0)
        };
        set_aside().map_err(failed)?;
        Ok(Self { dir: std::path::absolute(dir).map_err(failed)?, events })
    }

    /// Starts evidence for a run that named no place for it: in the user's cache, or with the
    /// temporary files if they have none that they can write to.
    pub(crate) fn create_unnamed(command: &str) -> Result<Self, Error> {
        let command = command.replace(' ', "-");
        let new_in = |parent: &Path, prefix: String| {
            fs::create_dir_all(parent)?;
            tempfile::Builder::new().prefix(&prefix).tempdir_in(parent).map(tempfile::TempDir::keep)
        };
        let dir =
            match cache_dir().map(|cache| new_in(&cache.join("evidence"), format!("{command}-"))) {
                Some(Ok(dir)) => dir,
                _ => new_in(&std::env::temp_dir(), format!("brownout-evidence-{command}-"))
                    .map_err(|cause| Error::Write { path: std::env::temp_dir(), cause })?,
            };
        Self::create(&dir)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn append(&mut self, line: &[u8]) -> Result<(), Error> {
        self.events.write_all(line).map_err(|cause| self.unwritable(cause))
    }

    pub(crate) fn append_all(&mut self, lines: io::Result<impl BufRead>) -> Result<(), Error> {
        let copied = lines.and_then(|mut lines| io::copy(&mut lines, &mut self.events));
        copied.map(drop).map_err(|cause| self.unwritable(cause))
    }

    pub(crate) fn keep_ahead(&self, check: Check) -> Result<(), Error> {
        let path = self.dir.join(AHEAD);
        let file = File::options().append(true).create(true).open(&path);
        file.and_then(|mut file| file.write_all(&Event::Check(check).line()))
            .map_err(|cause| Error::Write { path, cause })
    }

    fn unwritable(&self, cause: io::Error) -> Error {
        Error::Write { path: self.dir.join(EVENTS), cause }
    }

    pub(crate) fn seal(&self) -> Result<(), Error> {
        manifest::seal(&self.dir).map_err(|cause| Error::Write { path: self.dir.clone(), cause })
    }
}
