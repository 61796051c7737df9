//! Records a disk's writes and flushes without device-mapper, by backing a loop device with a FUSE
//! file.
//!
//! The loop driver turns a flush into `fsync`, a discard into a hole punch, and a FUA write into a
//! write followed by a flush. That extra flush can hide a flush that the filesystem forgot.

mod server;

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

pub use self::server::serve_recorder;
use crate::disk::{memory_file, unique_name};
use crate::sandbox::shared_path;
use crate::{Error, ImageDisk, MountSandbox, WriteLog};

/// The hidden subcommand that runs the recorder's FUSE server.
pub const RECORDER_COMMAND: &str = "__recorder";
const MAX_LOG_BYTES: u64 = 8 << 30;

/// Logs the block requests to one disk, and can make that disk start failing.
#[derive(Clone, Debug)]
pub struct BlockRecorder {
    log: Arc<File>,
    /// A file shared with the server, which holds the log position from which requests fail.
    fail_position: Arc<File>,
    size: u64,
}

impl BlockRecorder {
    /// Creates a zeroed disk of `size` bytes and its recorder. Each write takes at least `latency`.
    pub fn start(
        sandbox: &MountSandbox,
        size: u64,
        latency: Duration,
    ) -> Result<(Self, ImageDisk), Error> {
        let image = memory_file(size)?;
        let this =
            Self { log: memory_file(0)?.into(), fail_position: memory_file(8)?.into(), size };
        this.fail_from(None)?;
        let served = this.spawn_server(sandbox, &image, latency).map_err(Error::Recorder)?;
        Ok((this, ImageDisk { device: sandbox.attach_loop(&served, false)?, image, size }))
    }

    /// Spawns the FUSE server, and opens the file that it serves. The server exits once that file
    /// and its loop device are closed.
    fn spawn_server(
        &self,
        sandbox: &MountSandbox,
        image: &File,
        latency: Duration,
    ) -> io::Result<File> {
        let fuse = File::options().read(true).write(true).open("/dev/fuse")?;
        let path = sandbox.unique_path("recorded");
        std::fs::create_dir(&path)?;
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", fuse.as_raw_fd());
        let flags = MountFlags::NODEV | MountFlags::NOSUID;
        mount("brownout", &path, "fuse", flags, CString::new(options)?.as_c_str())?;
        let mut command = brownout_sys::helper_command(RECORDER_COMMAND);
        command
            .args([image, &self.log, &self.fail_position].map(shared_path))
            .args([sandbox.parent_namespace(), latency.as_micros().to_string()]);
        // The server needs its own process group: after Ctrl-C it must still serve the unmount.
        command.stdin(fuse).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        let spawned = command.spawn();
        drop(command);
        let served = spawned.and_then(|mut child| {
            std::thread::Builder::new().spawn(move || child.wait())?;
            File::options().read(true).write(true).open(path.join(unique_name()))
        });
        unmount(&path, UnmountFlags::DETACH)?;
        served
    }

    /// The log's current length in bytes. Every request that has completed is before this position.
    pub fn position(&self) -> u64 {
        // brownout: allow(error-as-fact) fstat cannot fail on an open in-memory file
        self.log.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Makes writes, discards and flushes fail once the log reaches `position`. `None` stops the
    /// failures.
    pub fn fail_from(&self, position: Option<u64>) -> Result<(), Error> {
        Ok(self.fail_position.write_all_at(&position.unwrap_or(u64::MAX).to_le_bytes(), 0)?)
    }

    /// Empties the log. The disk must not be mounted.
    pub fn clear_log(&self) -> Result<(), Error> {
        Ok(self.log.set_len(0)?)
    }

    /// Reads the log as it is now.
    pub fn log(&self) -> Result<WriteLog, Error> {
        let len = self.position();
        if len >= MAX_LOG_BYTES {
            let cause = "it has reached the limit of 8 GiB. Use a workload that writes less";
            return Err(Error::BadLog(cause.to_owned()));
        }
        let mut bytes = vec![0; len as usize];
        self.log.read_exact_at(&mut bytes, 0)?;
        WriteLog::from_recorder(bytes.into(), self.size)
    }
}
