//! Fills a volume with ever smaller writes until it refuses them, and reads the files back.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_base::{Check, Status, ThreadPool, WarningKind, abbreviated_lines};
use brownout_block::{FsCapability, FsStep};
use brownout_process::heartbeat;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::Result;
use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::pattern::{first_difference, pattern_bytes};
use crate::volumes::sync_volume;

/// The sizes of writes. A writer that gets an error continues with the next smaller size.
const WRITE_SIZES: [u64; 4] = [1 << 20, 64 << 10, 4096, 512];
/// The maximum size of a file, as a number of writes.
const MAX_WRITES_PER_FILE: u64 = 8;
/// The maximum number of fill rounds. Each round ends with a sync, which can free reserved space
/// for another round.
const MAX_ROUNDS: u32 = 10;
/// One file in this many is fsynced. The others wait for `syncfs`, which exposes a filesystem that
/// accepted more data than it has room for.
const FSYNC_EVERY: u64 = 4;
const NOBODY: u32 = 65534;

/// The identity that writes the files: root, or the unprivileged user `nobody`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FillUser {
    Root,
    Unprivileged,
}

impl fmt::Display for FillUser {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Self::Root { "root" } else { "user" })
    }
}

impl FillUser {
    /// Runs `work` on `count` new threads with this identity, which a thread cannot give up again.
    /// They get `dir` as an open descriptor, so they need no permission on its parents.
    fn on_threads<T: Send>(
        self,
        dir: &Path,
        count: usize,
        work: impl Fn(&File) -> T + Sync,
    ) -> Result<Vec<T>> {
        let dir = File::open(dir).during(FsStep::Read)?;
        let run = |(): &mut ()| -> io::Result<T> {
            if self == Self::Unprivileged {
                let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
                set_thread_groups(&[])?;
                set_thread_res_gid(gid, gid, gid)?;
                set_thread_res_uid(uid, uid, uid)?;
            }
            Ok(work(&dir))
        };
        Ok(ThreadPool::new(&mut vec![(); count]).run_each(run)?)
    }

    pub(super) fn run<T: Send>(self, dir: &Path, work: impl Fn(&File) -> T + Sync) -> Result<T> {
        Ok(self.on_threads(dir, 1, work)?.remove(0))
    }
}

pub(super) fn open(dir: &File, name: &str) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(dir, name, flags, Mode::from_raw_mode(0o644))?.into())
}

/// Creates a directory that every user can write to.
pub(super) fn make_dir(engine: &FsEngine, dir: &Path) -> Result<()> {
    fs::create_dir(dir).during(FsStep::Write)?;
    if engine.has(FsCapability::Modes) {
        fs::set_permissions(dir, Permissions::from_mode(0o777)).during(FsStep::Write)?;
    }
    Ok(())
}

/// A call that failed during a fill, and its error.
pub(super) struct FillError(String, io::Error);

impl FillError {
    pub(super) fn is_no_space(&self) -> bool {
        matches!(Errno::from_io_error(&self.1), Some(Errno::NOSPC | Errno::DQUOT))
    }
}

impl fmt::Display for FillError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.0, self.1)
    }
}

/// One file of a fill: its name, the key of its data, and how many bytes `write` accepted.
pub(super) struct FilledFile {
    pub(super) name: String,
    pub(super) key: u64,
    pub(super) accepted: u64,
}

/// The files that a fill wrote, and the errors that it met.
#[derive(Default)]
pub(super) struct FillResult {
    pub(super) files: Vec<FilledFile>,
    /// The errors of `open` and `write`.
    pub(super) refusals: Vec<FillError>,
    /// The errors of `fsync`, `syncfs` and `close`.
    sync_errors: Vec<FillError>,
    fsyncs: u64,
}

/// Writes the first `len` bytes of the pattern `key` to `file`, `chunk` bytes at a time. Returns
/// the number of bytes accepted, and the error that stopped it.
pub(super) fn write_pattern(
    file: &mut File,
    key: u64,
    len: u64,
    chunk: u64,
) -> (u64, Option<io::Error>) {
    let mut accepted = 0;
    while accepted < len {
        heartbeat();
        match file.write(&pattern_bytes(key, accepted, chunk.min(len - accepted) as usize)) {
            Ok(0) => return (accepted, Some(io::ErrorKind::WriteZero.into())),
            Ok(taken) => accepted += taken as u64,
            Err(error) => return (accepted, Some(error)),
        }
    }
    (accepted, None)
}

impl FillResult {
    /// One writer thread's part of a round. The writers take file numbers from `next`, and stop
    /// once `total` reaches `cap` bytes.
    fn run_writer(
        engine: &FsEngine,
        dir: &File,
        next: &AtomicU64,
        total: &AtomicU64,
        cap: u64,
    ) -> Self {
        let mut result = Self::default();
        for chunk in WRITE_SIZES {
            while let left @ 1.. = cap.saturating_sub(total.load(Ordering::Relaxed)) {
                let number = next.fetch_add(1, Ordering::Relaxed);
                let mut random = engine.random(&format!("fill {number}"));
                let key = random.below(u64::MAX);
                let len = left.min(1 + random.below(MAX_WRITES_PER_FILE * chunk));
                // Count the bytes before writing them, so the writers together stay under the cap.
                total.fetch_add(len, Ordering::Relaxed);
                let accepted = result.write_file(dir, number, key, len, chunk);
                total.fetch_sub(len - accepted, Ordering::Relaxed);
                if accepted < len {
                    break;
                }
            }
        }
        result
    }

    /// Writes the file with this `number`, and returns how many of its `len` bytes were accepted.
    fn write_file(&mut self, dir: &File, number: u64, key: u64, len: u64, chunk: u64) -> u64 {
        let name = format!("fill-{number}");
        let mut file = match open(dir, &name) {
            Ok(file) => file,
            Err(error) => {
                self.refusals.push(FillError("open".to_owned(), error));
                return 0;
            }
        };
        let (accepted, refusal) = write_pattern(&mut file, key, len, chunk);
        if refusal.is_some() || number.is_multiple_of(FSYNC_EVERY) {
            self.fsyncs += 1;
            self.record_sync(format!("fsync of {name}"), file.sync_all());
        }
        self.record_sync(format!("close of {name}"), brownout_sys::close(file.into()));
        if let Some(error) = refusal {
            self.refusals.push(FillError("write".to_owned(), error));
        }
        self.files.push(FilledFile { name, key, accepted });
        accepted
    }

    fn record_sync(&mut self, call: String, result: io::Result<()>) {
        if let Err(error) = result {
            self.sync_errors.push(FillError(call, error));
        }
    }

    /// Fills `dir` until the volume accepts no more, or until `cap` bytes are written.
    pub(super) fn run(engine: &FsEngine, dir: &Path, who: FillUser, cap: u64) -> Result<Self> {
        let mut result = Self::default();
        let (next, total) = (AtomicU64::new(0), AtomicU64::new(0));
        let writer = |dir: &File| Self::run_writer(engine, dir, &next, &total, cap);
        for _ in 0..MAX_ROUNDS {
            let before = total.load(Ordering::Relaxed);
            for part in who.on_threads(dir, engine.plan.jobs, writer)? {
                result.files.extend(part.files);
                result.refusals.extend(part.refusals);
                result.sync_errors.extend(part.sync_errors);
                result.fsyncs += part.fsyncs;
            }
            result.record_sync("syncfs".to_owned(), sync_volume(dir));
            if total.load(Ordering::Relaxed) == before {
                break;
            }
        }
        Ok(result)
    }

    fn errors(&self) -> impl Iterator<Item = &FillError> {
        self.refusals.iter().chain(&self.sync_errors)
    }

    pub(super) fn first_error(&self) -> Option<String> {
        self.errors().next().map(FillError::to_string)
    }

    pub(super) fn accepted(&self) -> u64 {
        self.files.iter().map(|file| file.accepted).sum()
    }

    /// The check that the volume refused writes with the right error. `free` bytes are left on it.
    pub(super) fn to_check(&self, id: String, who: FillUser, free: u64) -> Check {
        let (mib, files) = (self.accepted() >> 20, self.files.len());
        let wrong = self.errors().find(|error| !error.is_no_space());
        let wrong =
            wrong.map(|error| format!("and gave an error other than ENOSPC or EDQUOT: {error}"));
        let (status, ending) = match &wrong {
            Some(wrong) => (Status::Fail, wrong.as_str()),
            // POSIX allows this. If data was lost as a result, the read-back fails.
            None if !self.sync_errors.is_empty() => {
                (Status::Warn, "and reported a lack of space at a sync or a close")
            }
            None if self.refusals.is_empty() => {
                (Status::Fail, "which is more than it can hold, and never returned an error")
            }
            None => (Status::Pass, "and then reported that it was full"),
        };
        let mut counts = BTreeMap::<String, u64>::new();
        for refusal in &self.refusals {
            *counts.entry(refusal.to_string()).or_default() += 1;
        }
        let refusals: Vec<_> =
            counts.iter().map(|(call, count)| format!("{call}, {count} times")).collect();
        let syncs = match self.sync_errors.len() {
            0 => format!("all {} fsync calls and every syncfs returned 0", self.fsyncs),
            count => {
                format!("{count} failed\n{}", abbreviated_lines(&self.sync_errors, 5).join("\n"))
            }
        };
        let message =
            format!("the volume accepted {mib} MiB in {files} files from {who}, {ending}");
        Check::new(id, status, message)
            .with_warning_kind(WarningKind::AllowedBehaviour)
            .note("writers", refusals.join("\n"))
            .note("syncs", syncs)
            .note("free", format!("{} KiB", free >> 10))
    }

    /// Returns the number of files that hold everything that `write` accepted, and a description of
    /// each other file. A file must be intact even if a later sync or close of it failed.
    pub(super) fn read_back(&self, dir: &Path) -> (u64, Vec<String>) {
        let damage = |file: &FilledFile| {
            let mut bytes = Vec::new();
            heartbeat();
            let read = File::open(dir.join(&file.name))
                .and_then(|opened| opened.take(file.accepted).read_to_end(&mut bytes));
            let problem = match read {
                Err(cause) => cause.to_string(),
                Ok(len) if (len as u64) < file.accepted => {
                    format!("only {len} of its {} bytes are there", file.accepted)
                }
                Ok(len) => {
                    let at = first_difference(&pattern_bytes(file.key, 0, len), &bytes)?;
                    format!("its data is wrong from byte {at} of {len}")
                }
            };
            Some(format!("{}: {problem}", file.name))
        };
        let damaged: Vec<String> = self.files.iter().filter_map(damage).collect();
        ((self.files.len() - damaged.len()) as u64, damaged)
    }

    /// Corrupts the last byte of one file, for the control.
    pub(super) fn corrupt_one_byte(&self, dir: &Path) -> io::Result<()> {
        let Some(file) = self.files.iter().find(|file| file.accepted > 0) else { return Ok(()) };
        File::options()
            .write(true)
            .open(dir.join(&file.name))?
            .write_all_at(&[0], file.accepted - 1)
    }
}
