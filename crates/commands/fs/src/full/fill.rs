//! Writers that go on until they are refused, in ever smaller pieces, and the reading back of what they wrote.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_base::{Check, Status, WarningKind};
use brownout_block::Capability;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::Error;
use crate::engine::{Engine, advance, in_parallel, sync_volume};
use crate::error::During;
use crate::stuff::stuff;

/// A writer that is refused goes on with the next size of piece.
const PIECES: [u64; 4] = [1 << 20, 64 << 10, 4096, 512];
/// A file has up to this many.
const MOST_PIECES: u64 = 8;
/// A sync can free what had been set aside, so the writers start again after one, this often at most.
const MOST_ROUNDS: u32 = 10;
/// Most files are left to the sync of the volume, which is where a promise of too much space shows.
const FSYNC_EVERY: u64 = 4;
const NOBODY: u32 = 65534;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Who {
    Root,
    User,
}

impl fmt::Display for Who {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Self::Root { "root" } else { "user" })
    }
}

impl Who {
    /// Does `work` on `threads` new threads that have its identity. They reach `dir` by a descriptor.
    pub(super) fn on_threads<T: Send>(
        self,
        dir: &Path,
        threads: usize,
        work: impl Fn(&File, usize) -> T + Sync,
    ) -> Result<Vec<T>, Error> {
        let dir = File::open(dir).during("read")?;
        in_parallel(threads, |number| {
            if self == Self::User {
                let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
                set_thread_groups(&[])
                    .and_then(|()| set_thread_res_gid(gid, gid, gid))
                    .and_then(|()| set_thread_res_uid(uid, uid, uid))
                    .map_err(io::Error::from)?;
            }
            Ok(work(&dir, number))
        })
    }

    pub(super) fn does<T: Send>(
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

/// A directory in which anyone may write.
pub(super) fn make_dir(engine: &Engine, dir: &Path) -> Result<(), Error> {
    fs::create_dir(dir).during("write")?;
    if engine.description.has(Capability::Modes) {
        fs::set_permissions(dir, Permissions::from_mode(0o777)).during("write")
    } else {
        Ok(())
    }
}

pub(super) fn is_about_space(refusal: &str) -> bool {
    [Errno::NOSPC, Errno::DQUOT].iter().any(|errno| refusal.ends_with(&errno.to_string()))
}

/// What one file was given.
pub(super) struct Written {
    pub(super) name: String,
    pub(super) key: u64,
    pub(super) accepted: u64,
}

#[derive(Default)]
pub(super) struct Fill {
    pub(super) files: Vec<Written>,
    /// Each call and error that a writer met, and how often.
    pub(super) refusals: BTreeMap<String, u64>,
    pub(super) sync_errors: Vec<String>,
    fsyncs: u64,
}

/// Gives `file` the first `len` bytes of `key` in pieces. Returns how many it took, and why not all.
pub(super) fn pour(file: &mut File, key: u64, len: u64, piece: u64) -> (u64, Option<io::Error>) {
    let mut accepted = 0;
    while accepted < len {
        advance(0);
        match file.write(&stuff(key, accepted, piece.min(len - accepted) as usize)) {
            Ok(0) => return (accepted, Some(io::ErrorKind::WriteZero.into())),
            Ok(taken) => accepted += taken as u64,
            Err(error) => return (accepted, Some(error)),
        }
    }
    (accepted, None)
}

impl Fill {
    /// One writer's round. Writers take numbers from `next`, and stop once `total` has reached `cap`.
    fn write(
        engine: &Engine,
        dir: &File,
        (next, total): (&AtomicU64, &AtomicU64),
        cap: u64,
    ) -> Self {
        let mut this = Self::default();
        for piece in PIECES {
            while let Some(left) =
                cap.checked_sub(total.load(Ordering::Relaxed)).filter(|&left| left > 0)
            {
                let number = next.fetch_add(1, Ordering::Relaxed);
                let (name, mut random) =
                    (format!("fill-{number}"), engine.random(&format!("fill {number}")));
                let (key, len) =
                    (random.below(u64::MAX), left.min(1 + random.below(MOST_PIECES * piece)));
                // It is counted beforehand, so that the writers together keep to the cap.
                total.fetch_add(len, Ordering::Relaxed);
                let (accepted, refusal) = match open(dir, &name) {
                    Ok(mut file) => {
                        let (accepted, refusal) = pour(&mut file, key, len, piece);
                        let synced = (refusal.is_some() || number % FSYNC_EVERY == 0)
                            .then(|| file.sync_all());
                        this.fsyncs += u64::from(synced.is_some());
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
                        this.sync_errors.extend(errors.into_iter().filter_map(|(call, error)| {
                            Some(format!("{call} of {name}: {}", error?))
                        }));
                        this.files.push(Written { name, key, accepted });
                        (accepted, refusal.map(|error| format!("write: {error}")))
                    }
                    Err(error) => (0, Some(format!("open: {error}"))),
                };
                total.fetch_sub(len - accepted, Ordering::Relaxed);
                if let Some(refusal) = refusal {
                    *this.refusals.entry(refusal).or_default() += 1;
                    break;
                }
            }
        }
        this
    }

    /// Fills `dir` until no more is taken, or `cap` bytes have been.
    pub(super) fn run(engine: &Engine, dir: &Path, who: Who, cap: u64) -> Result<Self, Error> {
        let (mut this, next, total) = (Self::default(), AtomicU64::new(0), AtomicU64::new(0));
        for _ in 0..MOST_ROUNDS {
            let before = total.load(Ordering::Relaxed);
            for share in who.on_threads(dir, engine.plan.jobs, |dir, _| {
                Self::write(engine, dir, (&next, &total), cap)
            })? {
                this.files.extend(share.files);
                this.sync_errors.extend(share.sync_errors);
                this.fsyncs += share.fsyncs;
                share.refusals.into_iter().for_each(|(refusal, count)| {
                    *this.refusals.entry(refusal).or_default() += count
                });
            }
            if let Err(error) = sync_volume(dir) {
                this.sync_errors.push(format!("syncfs: {error}"));
            }
            if total.load(Ordering::Relaxed) == before {
                break;
            }
        }
        Ok(this)
    }

    pub(super) fn accepted(&self) -> u64 {
        self.files.iter().map(|file| file.accepted).sum()
    }

    /// What the writers were told. `free` bytes are left.
    pub(super) fn report(&self, id: String, who: Who, free: u64) -> Check {
        let took = format!(
            "from {who} it took {} MiB in {} files",
            self.accepted() >> 20,
            self.files.len()
        );
        let wrong =
            self.refusals.keys().chain(&self.sync_errors).find(|refusal| !is_about_space(refusal));
        let check = match (wrong, self.sync_errors.first()) {
            (Some(wrong), _) => Check::new(
                id,
                Status::Fail,
                format!("{took}, and gave an error that is not about space: {wrong}"),
            ),
            _ if self.refusals.is_empty() && self.sync_errors.is_empty() => Check::new(
                id,
                Status::Fail,
                format!("{took}, which is more than it can hold, and refused nothing"),
            ),
            // POSIX allows this. If data was lost as a result, the read-back fails.
            (_, Some(_)) => Check::warning(
                id,
                WarningKind::AllowedBehaviour,
                format!("{took}, and reported a lack of space at a sync or a close"),
            ),
            _ => {
                Check::new(id, Status::Pass, format!("{took}, and then refused for want of space"))
            }
        };
        let told: Vec<String> = self
            .refusals
            .iter()
            .map(|(refusal, count)| format!("{refusal}, {count} times"))
            .collect();
        let syncs = match &self.sync_errors[..] {
            [] => format!("{} calls of fsync, and each syncfs, returned 0", self.fsyncs),
            errors => {
                format!("{} failed\n{}", errors.len(), errors[..errors.len().min(5)].join("\n"))
            }
        };
        check
            .note("writers", told.join("\n"))
            .note("syncs", syncs)
            .note("free", format!("{} KiB", free >> 10))
    }

    /// How many files hold all that `write` accepted, and what is wrong with each of the rest.
    /// A file counts even if a later sync or close reported an error for it.
    pub(super) fn read_back(&self, dir: &Path) -> (u64, Vec<String>) {
        let damage = |file: &Written| {
            let mut bytes = Vec::new();
            advance(0);
            match File::open(dir.join(&file.name))
                .and_then(|real| real.take(file.accepted).read_to_end(&mut bytes))
            {
                Err(cause) => Some(cause.to_string()),
                Ok(len) if (len as u64) < file.accepted => {
                    Some(format!("it has {len} of its {} bytes", file.accepted))
                }
                Ok(len) => {
                    let meant = Some(stuff(file.key, 0, len)).filter(|meant| *meant != bytes)?;
                    meant
                        .iter()
                        .zip(&bytes)
                        .position(|(meant, found)| meant != found)
                        .map(|at| format!("it is wrong from byte {at} of {len}"))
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

    /// Changes the last byte of one file.
    pub(super) fn spoil(&self, dir: &Path) -> io::Result<()> {
        self.files.iter().filter(|file| file.accepted > 0).take(1).try_for_each(|file| {
            File::options()
                .write(true)
                .open(dir.join(&file.name))?
                .write_all_at(&[0], file.accepted - 1)
        })
    }
}
