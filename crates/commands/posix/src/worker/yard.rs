//! The directories that cases run in, and the filesystem's health.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;

use super::Worker;
use crate::answer::errno_name;
use crate::call::{ACCESS_ACL, DEFAULT_ACL, Data};
use crate::protocol::{Ground, Sickness};
use crate::session::Features;

/// This much must fit before a run starts.
const LEAST_ROOM_MIB: usize = 4;
/// With less than this free, a refusal for want of space is believed.
const AMPLE: (u64, u64) = (64 << 20, 2000);
/// A removal that meets more entries is going round in circles.
const MOST_ENTRIES: u32 = 1_000_000;
/// A listing that skips entries needs more than one pass.
const REMOVAL_PASSES: usize = 12;

/// Whether `errno`, in `dir`, is honestly for want of room.
pub(super) fn is_for_want_of_room(errno: Option<i32>, dir: &Path) -> bool {
    let is_ample = |space: rustix::fs::StatVfs| {
        space.f_bavail.saturating_mul(space.f_frsize) >= AMPLE.0
            && (space.f_files == 0 || space.f_ffree >= AMPLE.1)
    };
    errno == Some(libc::EDQUOT)
        || (errno == Some(libc::ENOSPC) && !rustix::fs::statvfs(dir).is_ok_and(is_ample))
}

impl Worker {
    pub(super) fn make_dir(&self, dir: &Path, mode: u32) -> io::Result<()> {
        self.pulse.announce("mkdir of a directory to work in");
        fs::DirBuilder::new().mode(mode).create(dir)
    }

    pub(super) fn open(&self, dir: &Path, sandbox: &Path) -> Result<Ground, String> {
        let step = |what: &str| {
            let (_, what) = (self.pulse.announce(what), what.to_owned());
            move |error: io::Error| format!("{what} failed: {error}")
        };
        let failed = step("opening it");
        std::env::set_current_dir(dir).map_err(failed)?;
        // Others can pass through the sandbox but cannot list it, so they cannot find the directories that anyone may write to.
        let (failed, yard) =
            (step("making a directory there"), sandbox.join(crate::site::unguessable()?));
        let parents = sandbox.parent().map_or(Ok(()), |parent| {
            fs::DirBuilder::new().recursive(true).mode(0o755).create(parent)
        });
        parents.and_then(|()| self.make_dir(sandbox, 0o711)).map_err(failed)?;
        // What the sandbox has inherited would be handed down to every case. A filesystem that refuses these has none.
        let _ = [DEFAULT_ACL, ACCESS_ACL].map(|name| rustix::fs::removexattr(sandbox, name));
        let _ = fs::set_permissions(sandbox, fs::Permissions::from_mode(0o711));
        self.make_dir(&yard, 0o755).map_err(step("making a directory there"))?;
        let (failed, path) =
            (step(&format!("writing {LEAST_ROOM_MIB} MiB there")), yard.join("room"));
        let fill = |mut file: File| {
            (0..LEAST_ROOM_MIB as u16)
                .try_for_each(|start| file.write_all(Data { start, len: 1 << 20 }.bytes()))
                .map(|()| file)
        };
        let file = File::create(&path).and_then(fill).map_err(failed)?;
        let kind = self.kind_of(&yard).map_err(step("finding its type"))?;
        let facts = self.measure(&yard, &file, &kind);
        drop((file, self.pulse.announce("unlink"), fs::remove_file(path)));
        Ok(Ground {
            yard: yard.into(),
            kind,
            facts,
            me: self.me.clone(),
            features: Features::default(),
        })
    }

    fn new_name(&mut self, ground: &Ground) -> PathBuf {
        self.made += 1;
        Path::new(&ground.yard).join(format!("{}-{}", std::process::id(), self.made))
    }

    /// Makes a new directory for a trial, and goes there.
    pub(super) fn enter(&mut self, ground: &Ground) -> Result<PathBuf, Sickness> {
        let dir = self.new_name(ground);
        let entered = self.make_dir(&dir, 0o777).and_then(|()| std::env::set_current_dir(&dir));
        // A daemon may have applied a umask of its own, and that is for the cases on modes to find.
        // brownout: allow(error-as-fact) the cases report a stat that fails
        if fs::metadata(".").is_ok_and(|found| entered.is_ok() && found.mode() & 0o777 != 0o777) {
            let _ = fs::set_permissions(".", fs::Permissions::from_mode(0o777));
        }
        entered.map(|()| dir).map_err(|error| self.sickness(ground, "making a directory", &error))
    }

    pub(super) fn sickness(&self, ground: &Ground, doing: &str, error: &io::Error) -> Sickness {
        let (since, errno) = (self.pulse.announce("statfs"), error.raw_os_error());
        let meaning = match errno {
            Some(libc::ENOTCONN | libc::ECONNABORTED) => ", so its daemon has died",
            Some(libc::EROFS) => ", so it has turned read-only",
            _ => "",
        };
        let what = format!(
            "{doing} gives {}{meaning}",
            errno.map_or_else(|| error.to_string(), errno_name)
        );
        Sickness { what, is_full: is_for_want_of_room(errno, ground.yard.as_ref()), since }
    }

    /// Whether a file can still be made and written.
    pub(super) fn examine(&mut self, ground: &Ground) -> Option<Sickness> {
        let path = self.new_name(ground);
        self.pulse.announce("the making of a file, to see that the filesystem still works");
        let made = File::create_new(&path).and_then(|mut file| file.write_all(b"well"));
        // Removal has its own cases.
        let _ = fs::remove_file(path);
        made.err().map(|error| self.sickness(ground, "making a file", &error))
    }

    /// Removes the sandboxes beside `own` that have the same owner and whose runs were killed.
    pub(super) fn remove_abandoned(&self, own: &Path) -> io::Result<()> {
        self.pulse.announce("the search for sandboxes of killed runs");
        let owner = fs::symlink_metadata(own)?.uid();
        for entry in fs::read_dir(own.parent().unwrap_or(own))?.take(MOST_ENTRIES as usize) {
            self.pulse.beat();
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(crate::sandbox::is_abandoned) {
                // Another run may be removing it too.
                let found = brownout_sys::if_present(entry.metadata())?;
                if found.is_some_and(|found| found.is_dir() && found.uid() == owner) {
                    let _ = self.remove(&entry.path());
                }
            }
        }
        Ok(())
    }

    pub(super) fn remove(&self, dir: &Path) -> io::Result<()> {
        let (path, mut entries) = (CString::new(dir.as_os_str().as_encoded_bytes())?, 0);
        self.pulse.announce("the removal of its files");
        let mut go_on = || {
            self.pulse.beat();
            entries += 1;
            if entries < MOST_ENTRIES {
                Ok(())
            } else {
                Err(io::Error::other("its listing never ends"))
            }
        };
        std::env::set_current_dir("/")?;
        let mut passes =
            std::iter::repeat_with(|| brownout_process::remove_tree_while(CWD, &path, &mut go_on))
                .take(REMOVAL_PASSES);
        let is_unfinished = |pass: &io::Result<()>| {
            pass.as_ref().is_err_and(|error| error.kind() == ErrorKind::DirectoryNotEmpty)
        };
        passes
            .find(|pass| !is_unfinished(pass))
            .unwrap_or_else(|| Err(ErrorKind::DirectoryNotEmpty.into()))
    }
}
