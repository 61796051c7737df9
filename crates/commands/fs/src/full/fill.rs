//! Fills a volume with ever smaller writes until it refuses them, and reads the files back.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_base::{Check, Status, WarningKind};
use brownout_block::FsCapability;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::Error;
use crate::engine::{FsEngine, heartbeat, in_parallel, sync_volume};
use crate::error::StepContext;
use crate::pattern::pattern_bytes;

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
    /// Runs `work` on `threads` new threads with this identity. They get `dir` as an open
    /// descriptor, so they need no permission on its parents.
    pub(super) fn on_threads<T: Send>(
        self,
        dir: &Path,
        threads: usize,
        work: impl Fn(&File, usize) -> T + Sync,
    ) -> Result<Vec<T>, Error> {
        let dir = File::open(dir).during("read")?;
        in_parallel(threads, |number| {
            if self == Self::Unprivileged {
                let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
                set_thread_groups(&[])
                    .and_then(|()| set_thread_res_gid(gid, gid, gid))
                    .and_then(|()| set_thread_res_uid(uid, uid, uid))
                    .map_err(io::Error::from)?;
            }
            Ok(work(&dir, number))
        })
    }

    pub(super) fn run<T: Send>(
        self,
        dir: &Path,
        work: impl Fn(&File) -> T + Sync,
    ) -> Result<T, Error> {
        Ok(self.on_threads(dir, 1, |dir, _| work(dir))?.remove(0))
    }
}

pub(super) fn open(dir: &File, name: &str) -> io::Result<File> {
    Ok(rustix::fs::openat(
        dir,
        name,
        OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC,
        Mode::from_raw_mode(0o644),
    )?
    .into())
}

/// Creates a directory that every user can write to.
pub(super) fn make_dir(engine: &FsEngine, dir: &Path) -> Result<(), Error> {
    fs::create_dir(dir).during("write")?;
    if engine.description.has(FsCapability::Modes) {
        fs::set_permissions(dir, Permissions::from_mode(0o777)).during("write")
    } else {
        Ok(())
    }
}

pub(super) fn is_space_error(refusal: &str) -> bool {
    [Errno::NOSPC, Errno::DQUOT].iter().any(|errno| refusal.ends_with(&errno.to_string()))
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
    /// How often each error of `open` or `write` occurred, by its text.
    pub(super) refusals: BTreeMap<String, u64>,
    pub(super) sync_errors: Vec<String>,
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
        heartbeat(0);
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
        (next, total): (&AtomicU64, &AtomicU64),
        cap: u64,
    ) -> Self {
        let mut result = Self::default();
        for chunk in WRITE_SIZES {
            while let Some(left) =
                cap.checked_sub(total.load(Ordering::Relaxed)).filter(|&left| left > 0)
            {
                let number = next.fetch_add(1, Ordering::Relaxed);
                let (name, mut random) =
                    (format!("fill-{number}"), engine.random(&format!("fill {number}")));
                let (key, len) = (
                    random.below(u64::MAX),
                    left.min(1 + random.below(MAX_WRITES_PER_FILE * chunk)),
                );
                // Count the bytes before writing them, so the writers together stay under the cap.
                total.fetch_add(len, Ordering::Relaxed);
                let (accepted, refusal) = match open(dir, &name) {
                    Ok(mut file) => {
                        let (accepted, refusal) = write_pattern(&mut file, key, len, chunk);
                        let synced = (refusal.is_some() || number % FSYNC_EVERY == 0)
                            .then(|| file.sync_all());
                        result.fsyncs += u64::from(synced.is_some());
                        let errors = [
                            (
                                "fsync",
                                synced
                                    .as_ref()
                                    .and_then(|synced| synced.as_ref().err())
                                    .map(ToString::to_string),
                            ),
                            (
                                "close",
                                brownout_sys::close(file.into())
                                    .err()
                                    .map(|error| error.to_string()),
                            ),
                        ];
                        result.sync_errors.extend(errors.into_iter().filter_map(
                            |(call, error)| Some(format!("{call} of {name}: {}", error?)),
                        ));
                        result.files.push(FilledFile { name, key, accepted });
                        (accepted, refusal.map(|error| format!("write: {error}")))
                    }
                    Err(error) => (0, Some(format!("open: {error}"))),
                };
                total.fetch_sub(len - accepted, Ordering::Relaxed);
                if let Some(refusal) = refusal {
                    *result.refusals.entry(refusal).or_default() += 1;
                    break;
                }
            }
        }
        result
    }

    /// Fills `dir` until the volume accepts no more, or until `cap` bytes are written.
    pub(super) fn run(
        engine: &FsEngine,
        dir: &Path,
        who: FillUser,
        cap: u64,
    ) -> Result<Self, Error> {
        let (mut result, next, total) = (Self::default(), AtomicU64::new(0), AtomicU64::new(0));
        for _ in 0..MAX_ROUNDS {
            let before = total.load(Ordering::Relaxed);
            for part in who.on_threads(dir, engine.plan.jobs, |dir, _| {
                Self::run_writer(engine, dir, (&next, &total), cap)
            })? {
                result.files.extend(part.files);
                result.sync_errors.extend(part.sync_errors);
                result.fsyncs += part.fsyncs;
                part.refusals.into_iter().for_each(|(refusal, count)| {
                    *result.refusals.entry(refusal).or_default() += count
                });
            }
            if let Err(error) = sync_volume(dir) {
                result.sync_errors.push(format!("syncfs: {error}"));
            }
            if total.load(Ordering::Relaxed) == before {
                break;
            }
        }
        Ok(result)
    }

    pub(super) fn accepted(&self) -> u64 {
        self.files.iter().map(|file| file.accepted).sum()
    }

    /// The check that the volume refused writes with the right error. `free` bytes are left on it.
    pub(super) fn to_check(&self, id: String, who: FillUser, free: u64) -> Check {
        let summary = format!(
            "the volume accepted {} MiB in {} files from {who}",
            self.accepted() >> 20,
            self.files.len()
        );
        let wrong =
            self.refusals.keys().chain(&self.sync_errors).find(|refusal| !is_space_error(refusal));
        let check = match (wrong, self.sync_errors.first()) {
            (Some(wrong), _) => Check::new(
                id,
                Status::Fail,
                format!("{summary}, and returned an error other than ENOSPC or EDQUOT: {wrong}"),
            ),
            _ if self.refusals.is_empty() && self.sync_errors.is_empty() => Check::new(
                id,
                Status::Fail,
                format!("{summary}, which is more than it can hold, and never returned an error"),
            ),
            // POSIX allows this. If data was lost as a result, the read-back fails.
            (_, Some(_)) => Check::warning(
                id,
                WarningKind::AllowedBehaviour,
                format!("{summary}, and reported a lack of space at a sync or a close"),
            ),
            _ => Check::new(
                id,
                Status::Pass,
                format!("{summary}, and then reported that it was full"),
            ),
        };
        let errors_seen: Vec<String> = self
            .refusals
            .iter()
            .map(|(refusal, count)| format!("{refusal}, {count} times"))
            .collect();
        let syncs = match &self.sync_errors[..] {
            [] => format!("all {} fsync calls and every syncfs returned 0", self.fsyncs),
            errors => {
                format!("{} failed\n{}", errors.len(), errors[..errors.len().min(5)].join("\n"))
            }
        };
        check
            .note("writers", errors_seen.join("\n"))
            .note("syncs", syncs)
            .note("free", format!("{} KiB", free >> 10))
    }

    /// Returns the number of files that hold everything that `write` accepted, and a description of
    /// each other file. A file must be intact even if a later sync or close of it failed.
    pub(super) fn read_back(&self, dir: &Path) -> (u64, Vec<String>) {
        let damage = |file: &FilledFile| {
            let mut bytes = Vec::new();
            heartbeat(0);
            match File::open(dir.join(&file.name))
                .and_then(|opened| opened.take(file.accepted).read_to_end(&mut bytes))
            {
                Err(cause) => Some(cause.to_string()),
                Ok(len) if (len as u64) < file.accepted => {
                    Some(format!("only {len} of its {} bytes are there", file.accepted))
                }
                Ok(len) => {
                    let expected = Some(pattern_bytes(file.key, 0, len))
                        .filter(|expected| *expected != bytes)?;
                    expected
                        .iter()
                        .zip(&bytes)
                        .position(|(expected, found)| expected != found)
                        .map(|at| format!("its data is wrong from byte {at} of {len}"))
                }
            }
        };
        let damaged: Vec<String> = self
            .files
            .iter()
            .filter_map(|file| Some(format!("{}: {}", file.name, damage(file)?)))
            .collect();
        ((self.files.len() - damaged.len()) as u64, damaged)
    }

    /// Corrupts the last byte of one file, for the control.
    pub(super) fn corrupt_one_byte(&self, dir: &Path) -> io::Result<()> {
        self.files.iter().filter(|file| file.accepted > 0).take(1).try_for_each(|file| {
            File::options()
                .write(true)
                .open(dir.join(&file.name))?
                .write_all_at(&[0], file.accepted - 1)
        })
    }
}
