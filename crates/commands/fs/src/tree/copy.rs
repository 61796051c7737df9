//! `fs tree --from`: copies a real tree onto the volume, and compares it with cold caches. It reads
//! the same tree from squashfs and erofs for reference.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_base::Status;
use brownout_block::{FsCapability, FsDescription, FsSpec, Volume, copy_image};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::timed_phase;
use crate::Error;
use crate::engine::{FsEngine, begin_phase, count, heartbeat, note, report_status, sync_volume};
use crate::error::StepContext;

pub(crate) const REFERENCE_FILESYSTEMS: [&str; 2] = ["squashfs", "erofs"];
const MAX_DEPTH: usize = 1000;
const MAX_LISTED: usize = 100;
const CHUNK_BYTES: u64 = 1 << 20;

/// A file's device and inode numbers.
type DevIno = (u64, u64);

fn sorted_names(dir: &Path) -> io::Result<Vec<OsString>> {
    let mut names: Vec<OsString> =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    names.sort_unstable();
    Ok(names)
}

/// Calls `visit` for each entry under `root`, in sorted order, each directory before its contents.
/// It keeps only one directory listing per level in memory.
fn walk(
    root: &Path,
    relative: &Path,
    visit: &mut dyn FnMut(&Path, &Metadata) -> Result<(), Error>,
) -> Result<(), Error> {
    let dir = root.join(relative);
    if relative.iter().count() > MAX_DEPTH {
        return Err(Error::file(&dir)(io::Error::other(
            "directories are nested more than 1,000 deep",
        )));
    }
    for path in
        sorted_names(&dir).map_err(Error::file(&dir))?.into_iter().map(|name| relative.join(name))
    {
        let metadata =
            fs::symlink_metadata(root.join(&path)).map_err(Error::file(&root.join(&path)))?;
        visit(&path, &metadata)?;
        if metadata.is_dir() {
            walk(root, &path, visit)?;
        }
    }
    Ok(())
}

/// Returns the number of entries in `source`, the bytes that a copy needs, and the first non-empty
/// file.
fn measure_source(source: &Path) -> Result<(u64, u64, Option<PathBuf>), Error> {
    let (mut files, mut bytes, mut first) = (0, 0_u64, None);
    walk(source, Path::new(""), &mut |path, metadata| {
        (files, bytes) = (
            files + 1,
            bytes.saturating_add(
                metadata.len().min(metadata.blocks() * 512 + 4096).next_multiple_of(4096),
            ),
        );
        first = first
            .take()
            .or_else(|| (metadata.is_file() && metadata.len() > 0).then(|| path.to_owned()));
        heartbeat(0);
        Ok(())
    })?;
    Ok((files, bytes, first))
}

/// The size of a volume that has room for a copy of `source`.
pub(crate) fn volume_size_for(source: &Path) -> Result<u64, Error> {
    measure_source(source)
        .map(|(files, bytes, _)| bytes.saturating_mul(2) + files * (24 << 10) + (256 << 20))
}

/// Copies everything under `source` into `target`, preserving holes, links, modes and owners.
pub(crate) fn copy_tree(
    source: &Path,
    target: &Path,
    description: &FsDescription,
) -> Result<(), Error> {
    let mut linked: HashMap<DevIno, PathBuf> = HashMap::new();
    walk(source, Path::new(""), &mut |path, metadata| {
        let (from, to) = (source.join(path), target.join(path));
        let needed =
            if metadata.is_symlink() { FsCapability::Symlinks } else { FsCapability::Modes };
        if !(metadata.is_file() || metadata.is_dir() || description.has(needed)) {
            return Err(Error::UnsupportedFile(from));
        }
        let file = metadata
            .is_file()
            .then(|| File::open(&from))
            .transpose()
            .map_err(Error::file(&from))?;
        let is_hard_linked =
            metadata.nlink() > 1 && !metadata.is_dir() && description.has(FsCapability::HardLinks);
        let first = is_hard_linked
            .then(|| {
                linked.entry((metadata.dev(), metadata.ino())).or_insert_with(|| path.to_owned())
            })
            .filter(|first| *first != path);
        let made = match (first, file) {
            (Some(first), _) => fs::hard_link(target.join(first), &to),
            (_, Some(file)) => File::create_new(&to).and_then(|copy| copy_image(&file, &copy)),
            _ if metadata.is_dir() => fs::create_dir_all(&to),
            _ if metadata.is_symlink() => {
                symlink(fs::read_link(&from).map_err(Error::file(&from))?, &to)
            }
            _ => mknodat(
                CWD,
                &to,
                FileType::from_raw_mode(metadata.mode()),
                Mode::empty(),
                metadata.rdev(),
            )
            .map_err(Into::into),
        };
        let set_owner = || lchown(&to, Some(metadata.uid()), Some(metadata.gid()));
        let set_mode = || {
            if metadata.is_symlink() {
                Ok(())
            } else {
                fs::set_permissions(&to, Permissions::from_mode(metadata.mode()))
            }
        };
        heartbeat(1);
        match made.and_then(|()| {
            if description.has(FsCapability::Modes) {
                set_owner().and_then(|()| set_mode())
            } else {
                Ok(())
            }
        }) {
            Err(cause) if cause.kind() == io::ErrorKind::StorageFull => {
                Err(Error::VolumeTooSmall(format!("while copying {path:?}")))
            }
            made => {
                made.map_err(|cause| Error::step("copy", format!("{}: {cause}", path.display())))
            }
        }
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
        Self {
            description,
            hard_links: Default::default(),
            walk_time: Duration::ZERO,
            read_time: Duration::ZERO,
            bytes: 0,
        }
    }

    /// Compares two files' data. The outer error concerns the source, and the inner error the copy.
    fn compare_data(&mut self, from: &Path, to: &Path) -> io::Result<io::Result<()>> {
        let (source, mut expected, mut actual) = (File::open(from)?, Vec::new(), Vec::new());
        let copy = match timed(&mut self.read_time, || File::open(to)) {
            Ok(copy) => copy,
            Err(cause) => return Ok(Err(cause)),
        };
        for offset in (0..).step_by(CHUNK_BYTES as usize) {
            [&mut expected, &mut actual].into_iter().for_each(Vec::clear);
            (&source).take(CHUNK_BYTES).read_to_end(&mut expected)?;
            actual.reserve(expected.len() + 1);
            if let Err(cause) =
                timed(&mut self.read_time, || (&copy).take(CHUNK_BYTES).read_to_end(&mut actual))
            {
                return Ok(Err(cause));
            }
            self.bytes += actual.len() as u64;
            heartbeat(0);
            if expected != actual {
                let same = expected
                    .iter()
                    .zip(&actual)
                    .take_while(|(expected, actual)| expected == actual)
                    .count();
                return Ok(Err(io::Error::other(format!(
                    "its data differs from the source at byte {}",
                    offset + same as u64
                ))));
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
    /// the file `first` must not match.
    fn run(
        mut self,
        source: &Path,
        copy: &Path,
        (files, first): (u64, &Path),
        engine: &FsEngine,
        id: &str,
    ) -> Result<(), Error> {
        begin_phase(format!("reading {} with cold caches", self.description.name), Some(files));
        let (mut wrong, mut listed) = (0, Vec::new());
        if sorted_names(source).map_err(Error::file(source))?
            != sorted_names(copy).during("comparison")?
        {
            (wrong, listed) =
                (1, vec![".: its directory entries differ from the source".to_owned()]);
        }
        walk(source, Path::new(""), &mut |path, expected| {
            let (from, to) = (source.join(path), copy.join(path));
            let mut result = self.compare_metadata(&from, expected, &to);
            if result.is_ok() && expected.is_file() {
                result = self.compare_data(&from, &to).map_err(Error::file(&from))?;
            }
            wrong += u64::from(result.is_err());
            listed.extend(
                result
                    .err()
                    .filter(|_| listed.len() < MAX_LISTED)
                    .map(|cause| format!("{}: {cause}", path.display())),
            );
            heartbeat(1);
            Ok(())
        })?;
        if wrong > 0 {
            return Err(Error::step(
                "comparison",
                format!(
                    "{wrong} of {files} entries differ from the source (which must not change during the test)\n{}",
                    listed.join("\n")
                ),
            ));
        }
        let (name, mib) = (&self.description.name, self.bytes as f64 / f64::from(1 << 20));
        let (walking, reading) = (self.walk_time.as_secs_f64(), self.read_time.as_secs_f64());
        note(
            name,
            format!(
                "with cold caches, the walk took {walking:.2} s and reading {mib:.0} MiB took {reading:.2} s ({:.0} MiB a second)",
                mib / reading
            ),
        );
        let stem = id.trim_start_matches("tree/");
        count(&format!("{stem}_walk_ns"), self.walk_time.as_nanos() as u64);
        count(&format!("{stem}_read_ns"), self.read_time.as_nanos() as u64);

        let (altered, mut head) = (engine.sandbox.unique_path("altered"), Vec::new());
        File::open(source.join(first))
            .and_then(|file| file.take(1).read_to_end(&mut head))
            .map_err(Error::file(first))?;
        head.iter_mut().for_each(|byte| *byte = !*byte);
        fs::write(&altered, head).map_err(|cause| engine.sandbox.scratch_error(cause))?;
        if self.compare_data(&altered, &copy.join(first))?.is_ok() {
            return Err(Error::ControlFailed(
                "a copied file also matches a deliberately altered source".to_owned(),
            ));
        }
        report_status(
            id,
            Status::Pass,
            format!(
                "all {files} entries on {name} match the source in data, links and modes, and a deliberately altered byte is detected"
            ),
        );
        Ok(())
    }
}

pub(super) fn test_copy(engine: &FsEngine, source: &Path) -> Result<(), Error> {
    begin_phase("scanning the source tree", None);
    if engine.sandbox.dir().starts_with(source.canonicalize().map_err(Error::file(source))?) {
        return Err(Error::file(source)(io::Error::other(
            "it contains brownout's scratch directory, so point --scratch elsewhere",
        )));
    }
    let (files, bytes, first) = measure_source(source)?;
    let first = first
        .ok_or_else(|| Error::NothingToTest(format!("{source:?} holds no file with any data")))?;
    engine.require_scratch_space(bytes.saturating_mul(2))?;
    count("files_count", files);
    let compare = |volume: &mut Volume, relative: &str, id: &str| {
        // Drop the image's cached pages, both above and below the loop device.
        let image = &volume.disks[0].image;
        volume.disks[0].flush_cache()?;
        image
            .sync_all()
            .and_then(|()| Ok(rustix::fs::fadvise(image, 0, None, rustix::fs::Advice::DontNeed)?))
            .map_err(|cause| engine.sandbox.scratch_error(cause))?;
        volume.mount()?;
        CopyVerifier::new(&volume.description).run(
            source,
            &volume.dir.join(relative),
            (files, &first),
            engine,
            id,
        )?;
        Ok(volume.unmount().and_then(|()| volume.run_checker())?)
    };
    let pack = |filesystem: &FsSpec| {
        begin_phase(format!("packing {}", filesystem.given), None);
        Volume::pack(&engine.sandbox, filesystem, source, &engine.sandbox.unique_path("image"))
    };
    if engine.description.is_writable() {
        let mut volume = engine.new_volume(engine.volume_size(volume_size_for(source)?), 1)?;
        engine.mount_control(&mut volume)?;
        engine.finish_controls();
        volume.mount()?;
        let work = volume.dir.join("work");
        fs::create_dir(&work).during("copy")?;
        timed_phase("copy", files, || {
            copy_tree(source, &work, &engine.description)
                .and_then(|()| sync_volume(&work).during("sync"))
        })?;
        volume.unmount()?;
        engine.run_part("tree/copy", || compare(&mut volume, "work", "tree/copy"))?;
    } else {
        engine.packing_control()?;
        engine.finish_controls();
        let mut volume = pack(&engine.plan.filesystem)?;
        engine.run_part("tree/copy", || compare(&mut volume, "", "tree/copy"))?;
    }
    for name in REFERENCE_FILESYSTEMS.into_iter().filter(|name| *name != engine.description.name) {
        let (id, reference) = (
            format!("tree/{name}"),
            FsSpec { limit: engine.plan.filesystem.limit, ..FsSpec::find(name)? },
        );
        // The reference filesystems are not under test, so a failure only skips their timing.
        if let Err(error) = pack(&reference)
            .map_err(Error::from)
            .and_then(|mut volume| compare(&mut volume, "", &id))
        {
            report_status(
                id,
                Status::Skipped,
                format!(
                    "no reference timing for {name}: {}",
                    error.to_string().lines().take(2).collect::<Vec<&str>>().join(": ")
                ),
            );
        }
    }
    Ok(())
}
