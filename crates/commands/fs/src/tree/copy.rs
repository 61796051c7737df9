//! A real tree: copied in, and compared cold, beside the read-only references.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_base::Status;
use brownout_block::{Capability, Description, Filesystem, Volume, copy_image};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::phase;
use crate::Error;
use crate::engine::{Engine, advance, count, doing, note, say, sync_volume};
use crate::error::During;

pub(crate) const REFERENCES: [&str; 2] = ["squashfs", "erofs"];
const MOST_DEPTH: usize = 1000;
const MOST_LISTED: usize = 100;
const CHUNK_BYTES: u64 = 1 << 20;

type Identity = (u64, u64);

fn names(dir: &Path) -> io::Result<Vec<OsString>> {
    let mut names: Vec<OsString> =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    names.sort_unstable();
    Ok(names)
}

/// Gives `take` each name under the user's `root`, in order and each directory first. It holds one directory a level.
fn walk(
    root: &Path,
    below: &Path,
    take: &mut dyn FnMut(&Path, &Metadata) -> Result<(), Error>,
) -> Result<(), Error> {
    let dir = root.join(below);
    if below.iter().count() > MOST_DEPTH {
        return Err(Error::file(&dir)(io::Error::other("it is nested more than 1,000 deep")));
    }
    for path in names(&dir).map_err(Error::file(&dir))?.into_iter().map(|name| below.join(name)) {
        let metadata =
            fs::symlink_metadata(root.join(&path)).map_err(Error::file(&root.join(&path)))?;
        take(&path, &metadata)?;
        if metadata.is_dir() {
            walk(root, &path, take)?;
        }
    }
    Ok(())
}

/// How many names `source` has, how many bytes a copy takes, and its first file that is not empty.
fn survey(source: &Path) -> Result<(u64, u64, Option<PathBuf>), Error> {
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
        advance(0);
        Ok(())
    })?;
    Ok((files, bytes, first))
}

/// The size of a volume that has room for `source`.
pub(crate) fn weigh(source: &Path) -> Result<u64, Error> {
    survey(source)
        .map(|(files, bytes, _)| bytes.saturating_mul(2) + files * (24 << 10) + (256 << 20))
}

/// Copies all under `source` into `target`, with holes, links, modes and owners.
pub(crate) fn copy_tree(
    source: &Path,
    target: &Path,
    description: &Description,
) -> Result<(), Error> {
    let mut linked: HashMap<Identity, PathBuf> = HashMap::new();
    walk(source, Path::new(""), &mut |path, metadata| {
        let (from, to) = (source.join(path), target.join(path));
        let needed = if metadata.is_symlink() { Capability::Symlinks } else { Capability::Modes };
        if !(metadata.is_file() || metadata.is_dir() || description.has(needed)) {
            return Err(Error::Unfit(from));
        }
        let file = metadata
            .is_file()
            .then(|| File::open(&from))
            .transpose()
            .map_err(Error::file(&from))?;
        let has_twins =
            metadata.nlink() > 1 && !metadata.is_dir() && description.has(Capability::HardLinks);
        let first = has_twins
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
        let own = || lchown(&to, Some(metadata.uid()), Some(metadata.gid()));
        let permit = || {
            if metadata.is_symlink() {
                Ok(())
            } else {
                fs::set_permissions(&to, Permissions::from_mode(metadata.mode()))
            }
        };
        advance(1);
        match made.and_then(|()| {
            if description.has(Capability::Modes) { own().and_then(|()| permit()) } else { Ok(()) }
        }) {
            Err(cause) if cause.kind() == io::ErrorKind::StorageFull => {
                Err(Error::TooSmall(format!("at {path:?}")))
            }
            made => {
                made.map_err(|cause| Error::step("copy", format!("{}: {cause}", path.display())))
            }
        }
    })
}

/// A copy held to its source. Only the reading of the copy is timed.
struct Comparison<'a> {
    description: &'a Description,
    /// Which inode of the copy each linked one of the source is, and the reverse.
    twins: [HashMap<Identity, Identity>; 2],
    walking: Duration,
    reading: Duration,
    bytes: u64,
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let (started, done) = (Instant::now(), work());
    *total += started.elapsed();
    done
}

impl<'a> Comparison<'a> {
    fn new(description: &'a Description) -> Self {
        Self {
            description,
            twins: Default::default(),
            walking: Duration::ZERO,
            reading: Duration::ZERO,
            bytes: 0,
        }
    }

    /// The outer error is the source's, and the inner one the copy's.
    fn contents(&mut self, from: &Path, to: &Path) -> io::Result<io::Result<()>> {
        let (source, mut meant, mut found) = (File::open(from)?, Vec::new(), Vec::new());
        let copy = match timed(&mut self.reading, || File::open(to)) {
            Ok(copy) => copy,
            Err(cause) => return Ok(Err(cause)),
        };
        for offset in (0..).step_by(CHUNK_BYTES as usize) {
            [&mut meant, &mut found].into_iter().for_each(Vec::clear);
            (&source).take(CHUNK_BYTES).read_to_end(&mut meant)?;
            found.reserve(meant.len() + 1);
            if let Err(cause) =
                timed(&mut self.reading, || (&copy).take(CHUNK_BYTES).read_to_end(&mut found))
            {
                return Ok(Err(cause));
            }
            self.bytes += found.len() as u64;
            advance(0);
            if meant != found {
                let same =
                    meant.iter().zip(&found).take_while(|(meant, found)| meant == found).count();
                return Ok(Err(io::Error::other(format!(
                    "it differs from byte {}",
                    offset + same as u64
                ))));
            }
            if (meant.len() as u64) < CHUNK_BYTES {
                break;
            }
        }
        Ok(Ok(()))
    }

    /// Requires all but the bytes and the entries of `to` to be as `meant`.
    fn attributes(&mut self, from: &Path, meant: &Metadata, to: &Path) -> io::Result<()> {
        let found = timed(&mut self.walking, || fs::symlink_metadata(to))?;
        let (ours, theirs) = ((meant.dev(), meant.ino()), (found.dev(), found.ino()));
        let access = |metadata: &Metadata| {
            format!("mode {:o} and owner {}:{}", metadata.mode(), metadata.uid(), metadata.gid())
        };
        let is_linked = (meant.nlink() > 1 || found.nlink() > 1)
            && !meant.is_dir()
            && self.description.has(Capability::HardLinks);
        let wrong = if meant.file_type() != found.file_type() || meant.rdev() != found.rdev() {
            "it has another type".to_owned()
        } else if self.description.has(Capability::Modes) && access(meant) != access(&found) {
            format!("it has {}, not {}", access(&found), access(meant))
        } else if meant.is_symlink()
            && fs::read_link(from)? != timed(&mut self.walking, || fs::read_link(to))?
        {
            "it has another target".to_owned()
        } else if is_linked
            && (*self.twins[0].entry(ours).or_insert(theirs) != theirs
                || *self.twins[1].entry(theirs).or_insert(ours) != ours)
        {
            "it is linked to other names".to_owned()
        } else if meant.is_dir() && names(from)? != timed(&mut self.walking, || names(to))? {
            "it lists other names".to_owned()
        } else {
            return Ok(());
        };
        Err(io::Error::other(wrong))
    }

    /// Compares the trees, and reports that as the check `id`.
    fn run(
        mut self,
        source: &Path,
        copy: &Path,
        (files, first): (u64, &Path),
        engine: &Engine,
        id: &str,
    ) -> Result<(), Error> {
        doing(format!("reading {} cold", self.description.name), Some(files));
        let (mut wrong, mut listed) = (0, Vec::new());
        if names(source).map_err(Error::file(source))? != names(copy).during("comparison")? {
            (wrong, listed) = (1, vec![".: it lists other names".to_owned()]);
        }
        walk(source, Path::new(""), &mut |path, meant| {
            let (from, to) = (source.join(path), copy.join(path));
            let mut held = self.attributes(&from, meant, &to);
            if held.is_ok() && meant.is_file() {
                held = self.contents(&from, &to).map_err(Error::file(&from))?;
            }
            wrong += u64::from(held.is_err());
            listed.extend(
                held.err()
                    .filter(|_| listed.len() < MOST_LISTED)
                    .map(|cause| format!("{}: {cause}", path.display())),
            );
            advance(1);
            Ok(())
        })?;
        if wrong > 0 {
            return Err(Error::step(
                "comparison",
                format!(
                    "{wrong} of {files} names are not as in the source, which must not change meanwhile\n{}",
                    listed.join("\n")
                ),
            ));
        }
        let (name, mib) = (&self.description.name, self.bytes as f64 / f64::from(1 << 20));
        let (walking, reading) = (self.walking.as_secs_f64(), self.reading.as_secs_f64());
        note(
            name,
            format!(
                "cold, the walk took {walking:.2} s and reading {mib:.0} MiB took {reading:.2} s ({:.0} MiB a second)",
                mib / reading
            ),
        );
        let stem = id.trim_start_matches("tree/");
        count(&format!("{stem}_walk_ns"), self.walking.as_nanos() as u64);
        count(&format!("{stem}_read_ns"), self.reading.as_nanos() as u64);

        let (altered, mut head) = (engine.dock.path("altered"), Vec::new());
        File::open(source.join(first))
            .and_then(|file| file.take(1).read_to_end(&mut head))
            .map_err(Error::file(first))?;
        head.iter_mut().for_each(|byte| *byte = !*byte);
        fs::write(&altered, head).map_err(|cause| engine.dock.unusable(cause))?;
        if self.contents(&altered, &copy.join(first))?.is_ok() {
            return Err(Error::Blind("a file matches an altered source too".to_owned()));
        }
        say(
            id,
            Status::Pass,
            format!(
                "all {files} names on {name} have their source's bytes, links and modes, and an altered byte is noticed"
            ),
        );
        Ok(())
    }
}

pub(super) fn copy(engine: &Engine, source: &Path) -> Result<(), Error> {
    doing("surveying the source", None);
    if engine.dock.dir().starts_with(source.canonicalize().map_err(Error::file(source))?) {
        return Err(Error::file(source)(io::Error::other(
            "the scratch space is inside it, so give --scratch another place",
        )));
    }
    let (files, bytes, first) = survey(source)?;
    let first =
        first.ok_or_else(|| Error::Empty(format!("{source:?} holds no file with a byte in it")))?;
    engine.require_room(bytes.saturating_mul(2))?;
    count("files_count", files);
    let compare = |volume: &mut Volume, below: &str, id: &str| {
        // Nothing of the image may be cached, under the loop device or above it.
        let image = &volume.disks[0].image;
        volume.disks[0].settle()?;
        image
            .sync_all()
            .and_then(|()| Ok(rustix::fs::fadvise(image, 0, None, rustix::fs::Advice::DontNeed)?))
            .map_err(|cause| engine.dock.unusable(cause))?;
        volume.mount()?;
        Comparison::new(&volume.description).run(
            source,
            &volume.dir.join(below),
            (files, &first),
            engine,
            id,
        )?;
        Ok(volume.unmount().and_then(|()| volume.check())?)
    };
    let pack = |filesystem: &Filesystem| {
        doing(format!("packing {}", filesystem.given), None);
        Volume::pack(&engine.dock, filesystem, source, &engine.dock.path("image"))
    };
    if engine.description.is_writable() {
        let mut volume = engine.volume(engine.size(weigh(source)?), 1)?;
        engine.try_out(&mut volume)?;
        engine.trust();
        volume.mount()?;
        let work = volume.dir.join("work");
        fs::create_dir(&work).during("copy")?;
        phase("copy", files, || {
            copy_tree(source, &work, &engine.description)
                .and_then(|()| sync_volume(&work).during("sync"))
        })?;
        volume.unmount()?;
        engine.attempt("tree/copy", || compare(&mut volume, "work", "tree/copy"))?;
    } else {
        engine.try_packing()?;
        engine.trust();
        let mut volume = pack(&engine.plan.filesystem)?;
        engine.attempt("tree/copy", || compare(&mut volume, "", "tree/copy"))?;
    }
    for name in REFERENCES.into_iter().filter(|name| *name != engine.description.name) {
        let (id, reference) = (
            format!("tree/{name}"),
            Filesystem { limit: engine.plan.filesystem.limit, ..Filesystem::find(name)? },
        );
        // They are there for scale, and are not under test.
        if let Err(error) = pack(&reference)
            .map_err(Error::from)
            .and_then(|mut volume| compare(&mut volume, "", &id))
        {
            say(
                id,
                Status::Skipped,
                format!(
                    "there is no reading for {name}: {}",
                    error.to_string().lines().take(2).collect::<Vec<&str>>().join(": ")
                ),
            );
        }
    }
    Ok(())
}
