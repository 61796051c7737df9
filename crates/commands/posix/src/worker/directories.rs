//! Creates and removes the directories that cases run in, and tests whether the filesystem still
//! works.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use brownout_process::{heartbeat, remove_tree_while};
use rustix::fs::CWD;

use super::PosixWorker;
use crate::call::{ACCESS_ACL, DEFAULT_ACL, TestData};
use crate::call_page::CurrentCallSharedPage;
use crate::call_result::errno_name;
use crate::protocol::{HealthError, TestSandboxConfig};
use crate::session::KnownFeatures;
use crate::workspace::random_name;

/// With this much free, `ENOSPC` is a defect rather than a full filesystem.
const AMPLE_BYTES: u64 = 64 << 20;
const AMPLE_INODES: u64 = 2000;
/// Stops a removal whose listing loops forever.
const MAX_ENTRIES: u32 = 1_000_000;
/// Removal is retried, because a defective listing may skip entries.
const REMOVAL_PASSES: usize = 12;

/// Whether `errno` means that the filesystem at `dir` is really out of space or quota.
pub(super) fn is_out_of_space(errno: Option<i32>, dir: &Path) -> bool {
    let is_ample = |space: rustix::fs::StatVfs| {
        space.f_bavail.saturating_mul(space.f_frsize) >= AMPLE_BYTES
            && (space.f_files == 0 || space.f_ffree >= AMPLE_INODES)
    };
    errno == Some(libc::EDQUOT)
        || (errno == Some(libc::ENOSPC) && !rustix::fs::statvfs(dir).is_ok_and(is_ample))
}

pub(super) fn health_error(
    page: &CurrentCallSharedPage,
    env: &TestSandboxConfig,
    doing: &str,
    error: &io::Error,
) -> HealthError {
    let since = page.begin_call("statfs");
    let errno = error.raw_os_error();
    let meaning = match errno {
        Some(libc::ENOTCONN | libc::ECONNABORTED) => ", so the filesystem's daemon has died",
        Some(libc::EROFS) => ", so the filesystem has become read-only",
        _ => "",
    };
    let cause = errno.map_or_else(|| error.to_string(), errno_name);
    let message = format!("{doing} fails with {cause}{meaning}");
    HealthError { message, is_full: is_out_of_space(errno, env.work_dir.as_ref()), since }
}

impl PosixWorker {
    pub(super) fn make_dir(&self, dir: &Path, mode: u32) -> io::Result<()> {
        self.page.begin_call("mkdir of a work directory");
        fs::DirBuilder::new().mode(mode).create(dir)
    }

    pub(super) fn create_sandbox(
        &self,
        dir: &Path,
        sandbox: &Path,
    ) -> Result<TestSandboxConfig, String> {
        // Names the call in progress, and returns the function that describes its failure.
        let step = |doing: &'static str| {
            self.page.begin_call(doing);
            move |error: io::Error| format!("{doing} failed: {error}")
        };
        let failed = step("entering the directory");
        std::env::set_current_dir(dir).map_err(failed)?;
        let failed = step("creating a subdirectory");
        let parent = sandbox.parent().unwrap_or(dir);
        fs::DirBuilder::new().recursive(true).mode(0o755).create(parent).map_err(failed)?;
        // Other users can traverse the sandbox but cannot list it, so they cannot find the
        // world-writable directories inside.
        self.make_dir(sandbox, 0o711).map_err(failed)?;
        // Remove inherited ACLs and mode bits, which every case would otherwise inherit. A
        // filesystem that rejects these calls has none.
        let _ = [DEFAULT_ACL, ACCESS_ACL].map(|name| rustix::fs::removexattr(sandbox, name));
        let _ = fs::set_permissions(sandbox, fs::Permissions::from_mode(0o711));
        let work_dir = sandbox.join(random_name()?);
        self.make_dir(&work_dir, 0o755).map_err(failed)?;
        let failed = step("writing 4 MiB");
        let path = work_dir.join("room");
        let mut file = File::create(&path).map_err(failed)?;
        for start in 0..4 {
            file.write_all(TestData { start, len: 1 << 20 }.bytes()).map_err(failed)?;
        }
        let failed = step("finding the filesystem's type");
        let fs_type = super::measure::fs_type(&work_dir).map_err(failed)?;
        let params = self.measure(&work_dir, &file, &fs_type);
        drop(file);
        self.page.begin_call("unlink");
        let _ = fs::remove_file(path);
        let (invoker, features) = (self.invoker.clone(), KnownFeatures::default());
        Ok(TestSandboxConfig { work_dir: work_dir.into(), fs_type, params, invoker, features })
    }

    pub(super) fn new_name(&mut self, env: &TestSandboxConfig) -> PathBuf {
        self.name_counter += 1;
        Path::new(&env.work_dir).join(format!("{}-{}", std::process::id(), self.name_counter))
    }

    /// Creates a new directory for one item, and makes it the working directory.
    pub(super) fn enter_new_dir(&self, dir: &Path) -> io::Result<()> {
        self.make_dir(dir, 0o777)?;
        std::env::set_current_dir(dir)?;
        // A daemon may have applied its own umask. Correct that here, and leave the cases on modes
        // to report it.
        // brownout: allow(error-as-fact) the cases report a stat that fails
        if fs::metadata(".").is_ok_and(|found| found.mode() & 0o777 != 0o777) {
            let _ = fs::set_permissions(".", fs::Permissions::from_mode(0o777));
        }
        Ok(())
    }

    /// Creates and writes a file, and returns the error if that no longer works.
    pub(super) fn check_health(&mut self, env: &TestSandboxConfig) -> Option<HealthError> {
        let path = self.new_name(env);
        self.page.begin_call("creating a file to test that the filesystem still works");
        let made = File::create_new(&path).and_then(|mut file| file.write_all(b"well"));
        // Other cases test removal.
        let _ = fs::remove_file(path);
        made.err().map(|error| health_error(&self.page, env, "creating a file", &error))
    }

    /// Removes the sandboxes beside `own` that have the same owner and whose runs were killed.
    pub(super) fn remove_abandoned(&self, own: &Path) -> io::Result<()> {
        self.page.begin_call("searching for sandboxes of killed runs");
        let owner = fs::symlink_metadata(own)?.uid();
        for entry in fs::read_dir(own.parent().unwrap_or(own))?.take(MAX_ENTRIES as usize) {
            heartbeat();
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
        let path = CString::new(dir.as_os_str().as_encoded_bytes())?;
        let mut entries = 0;
        self.page.begin_call("removing the test files");
        let mut on_entry = || {
            heartbeat();
            entries += 1;
            if entries >= MAX_ENTRIES {
                return Err(io::Error::other("the directory listing never ends"));
            }
            Ok(())
        };
        std::env::set_current_dir("/")?;
        for _ in 0..REMOVAL_PASSES {
            match remove_tree_while(CWD, &path, &mut on_entry) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                finished => return finished,
            }
        }
        Err(ErrorKind::DirectoryNotEmpty.into())
    }
}
