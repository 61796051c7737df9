//! The cache of prepared inputs. An entry is `KEY/data` and `KEY/entry.json`, and appears whole or not at all.

use std::ffi::CString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use brownout_base::{Check, Status};
use brownout_process::KeeperError;
use brownout_report::Run;
use brownout_sys::interrupt;
use sha2::{Digest, Sha256};

use crate::Error;
use crate::custody::{file_digests, program_digests, words};
use crate::family::Fixture;
use crate::records::Provenance;
use crate::tree::{ALL_BITS, Survey, allocated, walk};
use crate::units::Unit;

/// It is part of every key, so that an entry of another format is never taken.
const FORMAT: &str = "brownout.fixture/1";
const MARK: &str = "CACHEDIR.TAG";
const MARK_TEXT: &str = "Signature: 8a477f597d28d172789f06886806bc55\n# brownout's fixtures. Each can be built again.\n";
const ENTRY: &str = "entry.json";
const DATA: &str = "data";

pub(crate) struct Cache(PathBuf);

/// An entry that is whole, and that nothing replaces or prunes while this is held.
pub(crate) struct Master {
    pub(crate) data: PathBuf,
    pub(crate) provenance: Provenance,
    /// Whether it was there, built, or built again.
    pub(crate) history: &'static str,
    _lock: File,
}

/// Removes what is at `path`, if anything is.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match brownout_process::remove_tree(
        rustix::fs::CWD,
        &CString::new(path.as_os_str().as_encoded_bytes())?,
    ) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// It covers all that the fixture's command is given, and no name, so that families can share an entry.
pub(crate) fn key(fixture: &Fixture, size: Option<u64>, home: &Path) -> Result<String, Error> {
    let named = words(&fixture.command.0).filter(|word| {
        // brownout: allow(exists) a word of a command is only a guess at a path
        word.contains(['/', '.']) && !word.starts_with("/proc/") && home.join(word).is_file()
    });
    let inputs = file_digests(
        fixture.inputs.iter().map(|input| input.get_ref().as_str()).chain(named),
        home,
    )?;
    // With no inputs declared, the same words may mean something else in another project.
    let project = fixture.inputs.is_empty().then(|| home.to_string_lossy());
    let programs = program_digests([fixture.command.0.as_str()].into_iter(), home);
    let facts = serde_json::json!([
        FORMAT,
        fixture.command.0,
        size,
        fixture.seed,
        inputs,
        programs,
        project
    ]);
    Ok(hex::encode(Sha256::digest(facts.to_string())))
}

fn is_key(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `attempt` got its lock.
fn got(attempt: Result<(), TryLockError>, path: &Path) -> Result<bool, Error> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(Error::at(path)(cause)),
    }
}

impl Cache {
    pub(crate) fn open(named: Option<&Path>) -> Result<Self, Error> {
        let usual = || Some(brownout_report::cache_dir()?.join("fixtures"));
        let dir = named.map(Path::to_owned).or_else(usual).ok_or(Error::NoCache)?;
        let dir =
            fs::create_dir_all(&dir).and_then(|()| dir.canonicalize()).map_err(Error::at(&dir))?;
        // In this order, as another run marks the directory before it adds anything else.
        let is_empty = fs::read_dir(&dir).map_err(Error::at(&dir))?.next().is_none();
        if is_empty {
            fs::write(dir.join(MARK), MARK_TEXT).map_err(Error::at(&dir))?;
        } else if !brownout_sys::if_present(fs::read(dir.join(MARK)))
            .map_err(Error::at(&dir))?
            .is_some_and(|mark| MARK_TEXT.as_bytes().starts_with(&mark))
        {
            return Err(Error::ForeignCache(dir));
        }
        Ok(Self(dir))
    }

    /// It is never removed, so all who open it lock one file. Its time is that of the entry's last use.
    fn lock_file(&self, key: &str) -> Result<File, Error> {
        let path = self.0.join(format!("{key}.lock"));
        File::options()
            .create(true)
            .truncate(false)
            .read(true)
            .write(true)
            .open(&path)
            .map_err(Error::at(&path))
    }

    /// What the entry says of itself, if it is all there, is as it says, and has nothing beside it.
    fn validate(entry: &Path) -> Option<Provenance> {
        let provenance: Provenance =
            // brownout: allow(error-as-fact) an entry that cannot be read is built again
            serde_json::from_slice(&fs::read(entry.join(ENTRY)).ok()?).ok()?;
        // brownout: allow(error-as-fact) an entry that cannot be read is built again
        let is_alone = fs::read_dir(entry).ok()?.count() == 2;
        (is_alone && Survey::of(&entry.join(DATA), ALL_BITS).ok()?.sha256 == provenance.sha256)
            .then_some(provenance)
    }

    /// The entry `key`. If it is missing or damaged, `build` fills a directory for it, and says whether that worked.
    pub(crate) fn acquire(
        &self,
        key: &str,
        commit: Option<&str>,
        mut build: impl FnMut(&Path) -> Result<bool, Error>,
    ) -> Result<Option<Master>, Error> {
        let (entry, lock, mut history) =
            (self.0.join(key), self.lock_file(key)?, "it was in the cache");
        let mut is_built = false;
        while !interrupt::requested() {
            if got(lock.try_lock_shared(), &entry)? {
                if let Some(provenance) = Self::validate(&entry) {
                    lock.set_modified(SystemTime::now()).map_err(Error::at(&entry))?;
                    return Ok(Some(Master {
                        data: entry.join(DATA),
                        provenance,
                        history,
                        _lock: lock,
                    }));
                }
                if is_built {
                    return Err(Error::at(&entry)(io::Error::other(
                        "it changed as soon as it was built",
                    )));
                }
                lock.unlock().map_err(Error::at(&entry))?;
                if got(lock.try_lock(), &entry)? {
                    // Another run may have built it between the two locks.
                    if Self::validate(&entry).is_none() && !interrupt::requested() {
                        // brownout: allow(exists) it only chooses the wording
                        history = if entry.exists() {
                            "its entry in the cache was damaged, and was built again"
                        } else {
                            "it was built"
                        };
                        is_built = publish(&entry, commit, &mut build)?;
                        if !is_built {
                            return Ok(None);
                        }
                    }
                    lock.unlock().map_err(Error::at(&entry))?;
                    continue;
                }
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Err(KeeperError::Interrupted.into())
    }
}

fn publish(
    entry: &Path,
    commit: Option<&str>,
    build: &mut impl FnMut(&Path) -> Result<bool, Error>,
) -> Result<bool, Error> {
    let draft = entry.with_extension("draft");
    let data = draft.join(DATA);
    remove(&draft).and_then(|()| fs::create_dir_all(&data)).map_err(Error::at(&draft))?;
    if !build(&data)? {
        return remove(&draft).map(|()| false).map_err(Error::at(&draft));
    }
    for found in walk(&data) {
        let found = found.map_err(Error::at(&data))?;
        // An absolute link would lead each copy back to the master.
        let leaves = || -> io::Result<bool> {
            Ok(fs::read_link(found.path())?.is_absolute()
                || brownout_sys::if_present(found.path().canonicalize())?
                    .is_some_and(|end| !end.starts_with(&data)))
        };
        if found.path_is_symlink() && leaves().map_err(Error::at(found.path()))? {
            return Err(Error::FixtureLink(found.into_path()));
        }
    }
    let Survey { sha256, logical_bytes, zero_bytes } = Survey::of(&data, ALL_BITS)?;
    let provenance = Provenance {
        sha256,
        commit: commit.map(str::to_owned),
        logical_bytes,
        is_hollow: zero_bytes > logical_bytes / 2,
    };
    let finish = || -> io::Result<()> {
        fs::write(draft.join(ENTRY), serde_json::to_vec(&provenance)?)?;
        rustix::fs::syncfs(File::open(&draft)?)?;
        remove(entry)?;
        fs::rename(&draft, entry)
    };
    finish().map(|()| true).map_err(Error::at(entry))
}

/// Lists the entries of the cache but for the `keep` that were used last, and removes them if told to `apply`.
pub fn prune(cache: Option<&Path>, keep: usize, apply: bool, run: &Run) -> Result<(), Error> {
    let cache = Cache::open(cache)?;
    let mut entries: Vec<(bool, SystemTime, PathBuf, String)> = Vec::new();
    for found in fs::read_dir(&cache.0).map_err(Error::at(&cache.0))? {
        let path = found.map_err(Error::at(&cache.0))?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let key = name.strip_suffix(".draft").unwrap_or(&name);
        if is_key(key) {
            let used = cache
                .lock_file(key)?
                .metadata()
                .and_then(|lock| lock.modified())
                .map_err(Error::at(&path))?;
            entries.push((key == name, used, path, key.to_owned()));
        }
    }
    entries.sort_by(|one, other| other.cmp(one));
    let kept = entries.iter().take(keep).filter(|(is_whole, ..)| *is_whole).count();
    let (mut count, mut freed) = (0, 0);
    for (_, used, path, key) in &entries[kept..] {
        let lock = cache.lock_file(key)?;
        if !got(lock.try_lock(), path)? {
            run.note("in use", path.display());
            continue;
        }
        let bytes = allocated(path).map_err(Error::at(path))?;
        if apply {
            remove(path).map_err(Error::at(path))?;
        }
        let (size, used) = (
            Unit::Bytes.show(bytes as f64),
            humantime::format_rfc3339_seconds((*used).max(SystemTime::UNIX_EPOCH)),
        );
        run.note(
            if apply { "removed" } else { "would remove" },
            format!("{}, of {size}, last used {used}", path.display()),
        );
        (count, freed) = (count + 1, freed + bytes);
    }
    let what = format!(
        "{}, of {}",
        brownout_base::counted(count, "fixture"),
        Unit::Bytes.show(freed as f64)
    );
    let message =
        if apply { format!("removed {what}") } else { format!("--apply would remove {what}") };
    run.check(Check::new("fixtures/prune", Status::Pass, message));
    Ok(())
}
