//! `fs tree --from`: copies a real tree onto the volume, and compares it with cold caches. It reads
//! the same tree from squashfs and erofs for reference.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_block::{FsCapability, FsDescription, FsSpec, FsStep, Volume, copy_image};
use brownout_process::heartbeat;
use brownout_sys::{AtPath, PathError};
use rustix::fs::{Advice, CWD, FileType, Mode, fadvise, mknodat};

use super::{ProblemList, timed_phase};
use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::pattern::first_difference;
use crate::volumes::{WORK_DIR, sync_volume, unmount_and_check};
use crate::walk::{sorted_names, walk};
use crate::{Error, Result};

pub(crate) const REFERENCE_FILESYSTEMS: [&str; 2] = ["squashfs", "erofs"];
const CHUNK_BYTES: u64 = 1 << 20;

/// A file's device and inode numbers.
type DevIno = (u64, u64);

/// Like [`walk`], for the user's own tree, whose errors are not the fault of the filesystem under
/// test.
fn walk_source(source: &Path, mut visit: impl FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    walk(source, &|path, cause| PathError::new(&source.join(path), cause).into(), &mut visit)
}

/// The size of the user's tree.
#[derive(Default)]
struct SourceTreeSize {
    entries: u64,
    /// The bytes that a copy needs.
    bytes: u64,
    /// The first file that is not empty, which the control alters.
    first_file: Option<PathBuf>,
}

impl SourceTreeSize {
    fn measure(source: &Path) -> Result<Self> {
        let mut info = Self::default();
        walk_source(source, |path, metadata| {
            let bytes = metadata.len().min(metadata.blocks() * 512 + 4096).next_multiple_of(4096);
            info.entries += 1;
            info.bytes = info.bytes.saturating_add(bytes);
            if metadata.is_file() && metadata.len() > 0 {
                info.first_file.get_or_insert_with(|| path.to_owned());
            }
            Ok(())
        })?;
        Ok(info)
    }

    fn volume_bytes(&self) -> u64 {
        self.bytes.saturating_mul(2) + self.entries * (24 << 10) + (256 << 20)
    }
}

/// The size of a volume that has room for a copy of `source`.
pub(crate) fn volume_size_for(source: &Path) -> Result<u64> {
    Ok(SourceTreeSize::measure(source)?.volume_bytes())
}

/// Copies everything under `source` into `target`, preserving holes, links, modes and owners.
pub(crate) fn copy_tree(engine: &FsEngine, source: &Path, target: &Path) -> Result<()> {
    let mut first_names: HashMap<DevIno, PathBuf> = HashMap::new();
    walk_source(source, |path, metadata| {
        let (from, to) = (source.join(path), target.join(path));
        let needed =
            if metadata.is_symlink() { FsCapability::Symlinks } else { FsCapability::Modes };
        if !(metadata.is_file() || metadata.is_dir() || engine.has(needed)) {
            return Err(Error::UnsupportedFile(from));
        }
        let mut first = path;
        if metadata.nlink() > 1 && !metadata.is_dir() && engine.has(FsCapability::HardLinks) {
            first = first_names.entry((metadata.dev(), metadata.ino())).or_insert(path.to_owned());
        }
        let mut result = if first != path {
            fs::hard_link(target.join(first), &to)
        } else if metadata.is_file() {
            let file = File::open(&from).at(&from)?;
            File::create_new(&to).and_then(|copy| copy_image(&file, &copy))
        } else if metadata.is_dir() {
            fs::create_dir_all(&to)
        } else if metadata.is_symlink() {
            symlink(fs::read_link(&from).at(&from)?, &to)
        } else {
            let kind = FileType::from_raw_mode(metadata.mode());
            mknodat(CWD, &to, kind, Mode::empty(), metadata.rdev()).map_err(Into::into)
        };
        if result.is_ok() && engine.has(FsCapability::Modes) {
            result = lchown(&to, Some(metadata.uid()), Some(metadata.gid()));
            if result.is_ok() && !metadata.is_symlink() {
                result = fs::set_permissions(&to, Permissions::from_mode(metadata.mode()));
            }
        }
        engine.advance();
        result.map_err(|cause| match cause.kind() {
            io::ErrorKind::StorageFull => Error::VolumeTooSmall(format!("while copying {path:?}")),
            _ => Error::step(FsStep::Copy, format!("{}: {cause}", path.display())),
        })
    })
}

/// Compares a copied tree with its source, and times only the accesses to the copy.
struct CopyVerifier<'a> {
    description: &'a FsDescription,
    /// Maps each hard-linked inode of the source to its inode in the copy, and the reverse.
    hard_links: [HashMap<DevIno, DevIno>; 2],
    walk_time: Duration,
    read_time: Duration,
    bytes: u64,
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let (started, done) = (Instant::now(), work());
    *total += started.elapsed();
    done
}

impl<'a> CopyVerifier<'a> {
    fn new(description: &'a FsDescription) -> Self {
        let (walk_time, read_time) = (Duration::ZERO, Duration::ZERO);
        Self { description, hard_links: Default::default(), walk_time, read_time, bytes: 0 }
    }

    /// Compares two files' data. The outer error concerns the source, and the inner error the copy.
    fn compare_data(&mut self, from: &Path, to: &Path) -> io::Result<io::Result<()>> {
        let (source, mut expected, mut actual) = (File::open(from)?, Vec::new(), Vec::new());
        let copy = match timed(&mut self.read_time, || File::open(to)) {
            Ok(copy) => copy,
            Err(cause) => return Ok(Err(cause)),
        };
        for offset in (0..).step_by(CHUNK_BYTES as usize) {
            expected.clear();
            actual.clear();
            (&source).take(CHUNK_BYTES).read_to_end(&mut expected)?;
            actual.reserve(expected.len() + 1);
            if let Err(cause) =
                timed(&mut self.read_time, || (&copy).take(CHUNK_BYTES).read_to_end(&mut actual))
            {
                return Ok(Err(cause));
            }
            self.bytes += actual.len() as u64;
            heartbeat();
            if let Some(at) = first_difference(&expected, &actual) {
                let message =
                    format!("its data differs from the source at byte {}", offset + at as u64);
                return Ok(Err(io::Error::other(message)));
            }
            if (expected.len() as u64) < CHUNK_BYTES {
                break;
            }
        }
        Ok(Ok(()))
    }

    /// Compares everything but file data: type, mode, owner, link target, hard links and entry
    /// names.
    fn compare_metadata(&mut self, from: &Path, expected: &Metadata, to: &Path) -> io::Result<()> {
        let actual = timed(&mut self.walk_time, || fs::symlink_metadata(to))?;
        let (source_id, copy_id) = ((expected.dev(), expected.ino()), (actual.dev(), actual.ino()));
        let access = |metadata: &Metadata| {
            format!("mode {:o} and owner {}:{}", metadata.mode(), metadata.uid(), metadata.gid())
        };
        let is_linked = (expected.nlink() > 1 || actual.nlink() > 1)
            && !expected.is_dir()
            && self.description.has(FsCapability::HardLinks);
        let wrong = if expected.file_type() != actual.file_type()
            || expected.rdev() != actual.rdev()
        {
            "its file type differs from the source".to_owned()
        } else if self.description.has(FsCapability::Modes) && access(expected) != access(&actual) {
            format!("it has {}, not {}", access(&actual), access(expected))
        } else if expected.is_symlink()
            && fs::read_link(from)? != timed(&mut self.walk_time, || fs::read_link(to))?
        {
            "its link target differs from the source".to_owned()
        } else if is_linked
            && (*self.hard_links[0].entry(source_id).or_insert(copy_id) != copy_id
                || *self.hard_links[1].entry(copy_id).or_insert(source_id) != source_id)
        {
            "its hard links differ from the source".to_owned()
        } else if expected.is_dir()
            && sorted_names(from)? != timed(&mut self.walk_time, || sorted_names(to))?
        {
            "its directory entries differ from the source".to_owned()
        } else {
            return Ok(());
        };
        Err(io::Error::other(wrong))
    }

    /// Compares the trees, and reports a pass as the check `id`. As a control, an altered copy of
    /// one file must not match.
    fn run(
        mut self,
        engine: &FsEngine,
        source: &Path,
        copy: &Path,
        info: &SourceTreeSize,
        id: &str,
    ) -> Result<()> {
        let (name, files) = (&self.description.name, info.entries);
        engine.begin_phase(format!("reading {name} with cold caches"), Some(files));
        let mut problems = ProblemList::default();
        if sorted_names(source).at(source)? != sorted_names(copy).during(FsStep::Comparison)? {
            problems.add(".: its directory entries differ from the source".to_owned());
        }
        walk_source(source, |path, expected| {
            let (from, to) = (source.join(path), copy.join(path));
            let mut result = self.compare_metadata(&from, expected, &to);
            if result.is_ok() && expected.is_file() {
                result = self.compare_data(&from, &to).at(&from)?;
            }
            if let Err(cause) = result {
                problems.add(format!("{}: {cause}", path.display()));
            }
            engine.advance();
            Ok(())
        })?;
        problems.into_result(FsStep::Comparison, |wrong| {
            format!("{wrong} of {files} entries differ from the source, which must not change")
        })?;
        let mib = self.bytes as f64 / f64::from(1 << 20);
        let (walking, reading) = (self.walk_time.as_secs_f64(), self.read_time.as_secs_f64());
        let rate = mib / reading;
        let text = format!(
            "with cold caches, the walk took {walking:.2} s and reading {mib:.0} MiB took {reading:.2} s ({rate:.0} MiB a second)"
        );
        engine.note(name, text);
        let stem = id.trim_start_matches("tree/");
        engine.count(&format!("{stem}_walk_ns"), self.walk_time.as_nanos() as u64);
        engine.count(&format!("{stem}_read_ns"), self.read_time.as_nanos() as u64);

        let first = info.first_file.as_deref().unwrap_or(Path::new(""));
        let mut head = [0];
        File::open(source.join(first)).and_then(|mut file| file.read_exact(&mut head)).at(first)?;
        let altered = engine.sandbox.unique_path("altered");
        fs::write(&altered, [!head[0]]).map_err(|cause| engine.scratch_error(cause))?;
        if self.compare_data(&altered, &copy.join(first))?.is_ok() {
            return Err(Error::control_failed("a copied file also matches an altered source"));
        }
        let message = format!(
            "all {files} entries on {name} match the source in data, links and modes, and a deliberately altered byte is detected"
        );
        engine.pass(id, message);
        Ok(())
    }
}

pub(super) fn test_copy(engine: &FsEngine, source: &Path) -> Result<()> {
    engine.begin_phase("scanning the source tree", None);
    if engine.sandbox.dir().starts_with(source.canonicalize().at(source)?) {
        let cause = "it contains brownout's scratch directory, so point --scratch elsewhere";
        return Err(PathError::new(source, io::Error::other(cause)).into());
    }
    let info = SourceTreeSize::measure(source)?;
    if info.first_file.is_none() {
        return Err(Error::NothingToTest(format!("{source:?} holds no file with any data")));
    }
    engine.require_scratch_space(info.bytes.saturating_mul(2))?;
    engine.count("files_count", info.entries);
    let compare = |mut volume: Volume, relative: &str, id: &str| {
        // Drop the image's cached pages, both above and below the loop device.
        let image = &volume.disks[0].image;
        volume.disks[0].flush_cache()?;
        let dropped =
            image.sync_all().and_then(|()| Ok(fadvise(image, 0, None, Advice::DontNeed)?));
        dropped.map_err(|cause| engine.scratch_error(cause))?;
        volume.mount()?;
        let copy = volume.dir.join(relative);
        CopyVerifier::new(&volume.description).run(engine, source, &copy, &info, id)?;
        unmount_and_check(&mut volume)
    };
    let pack = |filesystem: &FsSpec| {
        engine.begin_phase(format!("packing {}", filesystem.given), None);
        engine.pack(filesystem, source)
    };
    let (volume, relative) = if engine.description.is_writable() {
        let mut volume = engine.mount_control(engine.new_volume(info.volume_bytes())?)?;
        engine.finish_controls();
        volume.mount()?;
        let work = volume.dir.join(WORK_DIR);
        fs::create_dir(&work).during(FsStep::Copy)?;
        timed_phase(engine, "copy", info.entries, || {
            copy_tree(engine, source, &work)?;
            sync_volume(&work).during(FsStep::Sync)
        })?;
        volume.unmount()?;
        (volume, WORK_DIR)
    } else {
        engine.packing_control()?;
        engine.finish_controls();
        (pack(&engine.plan.filesystem)?, "")
    };
    engine.run_part("tree/copy", || compare(volume, relative, "tree/copy"))?;
    for name in REFERENCE_FILESYSTEMS.into_iter().filter(|name| *name != engine.description.name) {
        let id = format!("tree/{name}");
        let reference = engine.find_filesystem(name)?;
        // The reference filesystems are not under test, so a failure only skips their timing.
        if let Err(error) = pack(&reference).and_then(|volume| compare(volume, "", &id)) {
            let cause = error.to_string().lines().take(2).collect::<Vec<&str>>().join(": ");
            engine.skip(id, format!("no reference timing for {name}: {cause}"));
        }
    }
    Ok(())
}
