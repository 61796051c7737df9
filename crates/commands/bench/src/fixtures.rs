//! The on-disk cache of fixtures, which are the prepared inputs of benchmarks.
//!
//! An entry consists of `KEY/data` and `KEY/entry.json`. It is built as `KEY.draft` and renamed
//! into place, so it appears complete or not at all.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use brownout_base::{Check, MetricUnit, Status, pluralize};
use brownout_dirtree::remove_all;
use brownout_process::ReaperError;
use brownout_report::Run;
use brownout_sys::{AtPath, PathError, interrupt};
use sha2::{Digest, Sha256};

use crate::Error;
use crate::custody::{file_digests, program_digests, shell_words};
use crate::family::FixtureSpec;
use crate::records::FixtureInfo;
use crate::tree::{ALL_MODE_BITS, TreeDigest, allocated_bytes, walk};

/// Part of every cache key, so that an entry in another format is never used.
const FORMAT: &str = "brownout.fixture/1";
const TAG_FILE: &str = "CACHEDIR.TAG";
const TAG_TEXT: &str = "Signature: 8a477f597d28d172789f06886806bc55\n# brownout's fixtures. Each can be built again.\n";
const INFO_FILE: &str = "entry.json";
const DATA_DIR: &str = "data";

/// The directory that holds the cached fixtures.
pub(crate) struct FixtureCache(PathBuf);

/// A validated entry of the fixture cache. It holds a shared lock, so no other run can replace or
/// prune the entry while this value lives.
pub(crate) struct CachedFixture {
    pub(crate) data: PathBuf,
    pub(crate) info: FixtureInfo,
    /// Says whether the fixture was found in the cache, built, or rebuilt.
    pub(crate) origin: &'static str,
    _lock: File,
}

/// The cache key of a fixture. It covers all the inputs of the fixture's command but not the
/// fixture's name, so families can share an entry.
pub(crate) fn cache_key(
    fixture: &FixtureSpec,
    size: Option<u64>,
    family_dir: &Path,
) -> Result<String, Error> {
    let named = shell_words(&fixture.command.0).filter(|word| {
        // brownout: allow(exists) a word of a command may not be a path at all
        word.contains(['/', '.']) && !word.starts_with("/proc/") && family_dir.join(word).is_file()
    });
    let declared = fixture.inputs.iter().map(|input| input.get_ref().as_str());
    let inputs = file_digests(declared.chain(named), family_dir)?;
    // With no declared inputs, the same command may build something else in another project.
    let project = fixture.inputs.is_empty().then(|| family_dir.to_string_lossy());
    let programs = program_digests([fixture.command.0.as_str()].into_iter(), family_dir);
    let (command, seed) = (&fixture.command.0, fixture.seed);
    let key_parts = serde_json::json!([FORMAT, command, size, seed, inputs, programs, project]);
    Ok(hex::encode(Sha256::digest(key_parts.to_string())))
}

fn is_key(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Converts the result of `try_lock` into whether the lock was acquired.
fn lock_acquired(attempt: Result<(), TryLockError>, path: &Path) -> Result<bool, Error> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(PathError::new(path, cause).into()),
    }
}

impl FixtureCache {
    pub(crate) fn open(named: Option<&Path>) -> Result<Self, Error> {
        let default_dir = || Some(brownout_report::cache_dir()?.join("fixtures"));
        let dir = named.map(Path::to_owned).or_else(default_dir).ok_or(Error::NoCacheDir)?;
        let dir = fs::create_dir_all(&dir).and_then(|()| dir.canonicalize()).at(&dir)?;
        // Test for emptiness before reading the tag: a concurrent run writes the tag before it adds
        // anything else.
        let is_empty = fs::read_dir(&dir).at(&dir)?.next().is_none();
        if is_empty {
            fs::write(dir.join(TAG_FILE), TAG_TEXT).at(&dir)?;
        } else if !brownout_sys::if_present(fs::read(dir.join(TAG_FILE)))
            .at(&dir)?
            .is_some_and(|tag| TAG_TEXT.as_bytes().starts_with(&tag))
        {
            return Err(Error::ForeignCache(dir));
        }
        Ok(Self(dir))
    }

    /// Opens the lock file of an entry. Lock files are never removed, so every run locks the same
    /// inode. The file's mtime records when the entry was last used.
    fn lock_file(&self, key: &str) -> Result<File, Error> {
        let path = self.0.join(format!("{key}.lock"));
        let opened =
            File::options().create(true).truncate(false).read(true).write(true).open(&path);
        Ok(opened.at(&path)?)
    }

    /// The entry's metadata, if the entry is complete, matches its digest and has no extra files.
    fn validate(entry: &Path) -> Option<FixtureInfo> {
        let info: FixtureInfo =
            // brownout: allow(error-as-fact) an unreadable cache entry is rebuilt
            serde_json::from_slice(&fs::read(entry.join(INFO_FILE)).ok()?).ok()?;
        // brownout: allow(error-as-fact) an unreadable cache entry is rebuilt
        let has_no_extras = fs::read_dir(entry).ok()?.count() == 2;
        (has_no_extras
            && TreeDigest::of(&entry.join(DATA_DIR), ALL_MODE_BITS).ok()?.sha256 == info.sha256)
            .then_some(info)
    }

    /// Locks and returns the entry for `key`. If the entry is missing or damaged, `build` is called
    /// to fill a new directory. Returns `None` if `build` returns false.
    pub(crate) fn acquire(
        &self,
        key: &str,
        commit: Option<&str>,
        mut build: impl FnMut(&Path) -> Result<bool, Error>,
    ) -> Result<Option<CachedFixture>, Error> {
        let entry = self.0.join(key);
        let lock = self.lock_file(key)?;
        let mut origin = "found in the cache";
        let mut is_built = false;
        while !interrupt::is_requested() {
            if lock_acquired(lock.try_lock_shared(), &entry)? {
                if let Some(info) = Self::validate(&entry) {
                    lock.set_modified(SystemTime::now()).at(&entry)?;
                    let data = entry.join(DATA_DIR);
                    return Ok(Some(CachedFixture { data, info, origin, _lock: lock }));
                }
                if is_built {
                    let cause = io::Error::other("the fixture changed right after it was built");
                    return Err(PathError::new(&entry, cause).into());
                }
                lock.unlock().at(&entry)?;
                if lock_acquired(lock.try_lock(), &entry)? {
                    // Another run may have built the entry between the two locks.
                    if Self::validate(&entry).is_none() && !interrupt::is_requested() {
                        // brownout: allow(exists) the answer only selects the wording of a note
                        origin = if entry.exists() {
                            "rebuilt, because its cache entry was damaged"
                        } else {
                            "built for this run"
                        };
                        is_built = build_entry(&entry, commit, &mut build)?;
                        if !is_built {
                            return Ok(None);
                        }
                    }
                    lock.unlock().at(&entry)?;
                    continue;
                }
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Err(ReaperError::Interrupted.into())
    }
}

/// Builds a fixture in a draft directory, and renames it to `entry`. Returns false if `build` does.
fn build_entry(
    entry: &Path,
    commit: Option<&str>,
    build: &mut impl FnMut(&Path) -> Result<bool, Error>,
) -> Result<bool, Error> {
    let draft = entry.with_extension("draft");
    let data = draft.join(DATA_DIR);
    remove_all(&draft).and_then(|()| fs::create_dir_all(&data)).at(&draft)?;
    if !build(&data)? {
        remove_all(&draft).at(&draft)?;
        return Ok(false);
    }
    for item in walk(&data) {
        let item = item.at(&data)?;
        // An absolute symlink would make every copy point back at the cached original.
        let escapes = || -> io::Result<bool> {
            Ok(fs::read_link(item.path())?.is_absolute()
                || brownout_sys::if_present(item.path().canonicalize())?
                    .is_some_and(|end| !end.starts_with(&data)))
        };
        if item.path_is_symlink() && escapes().at(item.path())? {
            return Err(Error::FixtureLink(item.into_path()));
        }
    }
    let TreeDigest { sha256, logical_bytes, zero_bytes } = TreeDigest::of(&data, ALL_MODE_BITS)?;
    let info = FixtureInfo {
        sha256,
        commit: commit.map(str::to_owned),
        logical_bytes,
        is_hollow: zero_bytes > logical_bytes / 2,
    };
    let finish = || -> io::Result<()> {
        fs::write(draft.join(INFO_FILE), serde_json::to_vec(&info)?)?;
        rustix::fs::syncfs(File::open(&draft)?)?;
        remove_all(entry)?;
        fs::rename(&draft, entry)
    };
    Ok(finish().map(|()| true).at(entry)?)
}

/// Lists all cached fixtures except the `keep` most recently used, and removes them if `apply` is
/// set.
pub fn prune(cache: Option<&Path>, keep: usize, apply: bool, run: &Run) -> Result<(), Error> {
    let cache = FixtureCache::open(cache)?;
    let mut entries: Vec<(bool, SystemTime, PathBuf, String)> = Vec::new();
    for item in fs::read_dir(&cache.0).at(&cache.0)? {
        let path = item.at(&cache.0)?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let key = name.strip_suffix(".draft").unwrap_or(&name);
        if is_key(key) {
            let used = cache.lock_file(key)?.metadata().and_then(|lock| lock.modified());
            let used = used.at(&path)?;
            entries.push((key == name, used, path, key.to_owned()));
        }
    }
    entries.sort_by(|one, other| other.cmp(one));
    let kept = entries.iter().take(keep).filter(|(is_complete, ..)| *is_complete).count();
    let (mut count, mut freed) = (0, 0);
    for (_, used, path, key) in &entries[kept..] {
        let lock = cache.lock_file(key)?;
        if !lock_acquired(lock.try_lock(), path)? {
            run.note("in use", path.display());
            continue;
        }
        let bytes = allocated_bytes(path).at(path)?;
        if apply {
            remove_all(path).at(path)?;
        }
        let size = MetricUnit::Bytes.format(bytes as f64);
        let used = humantime::format_rfc3339_seconds((*used).max(SystemTime::UNIX_EPOCH));
        let action = if apply { "removed" } else { "would remove" };
        run.note(action, format!("{} ({size}, last used {used})", path.display()));
        count += 1;
        freed += bytes;
    }
    let action = if apply { "removed" } else { "--apply would remove" };
    let size = MetricUnit::Bytes.format(freed as f64);
    let message = format!("{action} {} ({size})", pluralize(count, "fixture"));
    run.check(Check::new("fixtures/prune", Status::Pass, message));
    Ok(())
}
