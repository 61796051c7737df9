//! Keeps each write and flush of a disk, with no device-mapper: its loop device is over a file that FUSE serves.
//!
//! The loop driver turns a flush into `fsync`, a discard into a punched hole, and FUA into a write
//! and a flush. The last can hide a flush that a filesystem left out.

mod server;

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
use crate::dock::shared_path;
use crate::{Disk, Dock, Error, WriteLog};

/// The hidden command that serves the file.
pub const RECORDER: &str = "__recorder";
const MOST_LOG_BYTES: u64 = 8 << 30;

/// The log of one disk, and the switch that makes it fail.
#[derive(Clone, Debug)]
pub struct Recorder {
    log: Arc<File>,
    /// It holds the position from which writes fail.
    switch: Arc<File>,
    size: u64,
}

impl Recorder {
    /// A disk of `size` zeros whose writes each take `latency`, and its recorder.
    pub fn start(dock: &Dock, size: u64, latency: Duration) -> Result<(Self, Disk), Error> {
        let (image, this) = (
            memory_file(size)?,
            Self { log: memory_file(0)?.into(), switch: memory_file(8)?.into(), size },
        );
        this.fail_from(None)?;
        let served = this.serve(dock, &image, latency).map_err(Error::Recorder)?;
        Ok((this, Disk { device: dock.attach(&served, false)?, image, size }))
    }

    /// The server ends when the file that this returns, and its loop device, have been closed.
    fn serve(&self, dock: &Dock, image: &File, latency: Duration) -> io::Result<File> {
        let (path, fuse) =
            (dock.path("recorded"), File::options().read(true).write(true).open("/dev/fuse")?);
        std::fs::create_dir(&path)?;
        let options = std::ffi::CString::new(format!(
            "fd={},rootmode=40000,user_id=0,group_id=0",
            fuse.as_raw_fd()
        ))?;
        mount(
            "brownout",
            &path,
            "fuse",
            MountFlags::NODEV | MountFlags::NOSUID,
            options.as_c_str(),
        )?;
        let mut command = brownout_sys::helper_command(RECORDER);
        command
            .args([image, &self.log, &self.switch].map(shared_path))
            .args([dock.outside(), latency.as_micros().to_string()]);
        // It must outlive a signal to our group, to serve the unmounting that follows.
        let spawned = command
            .stdin(fuse)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        drop(command);
        let served = spawned.and_then(|mut child| {
            std::thread::Builder::new().spawn(move || child.wait())?;
            File::options().read(true).write(true).open(path.join(unique_name()))
        });
        unmount(&path, UnmountFlags::DETACH)?;
        served
    }

    /// A number that grows with the log. Whatever has been answered is before it.
    pub fn position(&self) -> u64 {
        // brownout: allow(error-as-fact) a file in memory that we hold cannot fail to say its size
        self.log.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Has writes, discards and flushes fail from `position` on, or none.
    pub fn fail_from(&self, position: Option<u64>) -> Result<(), Error> {
        Ok(self.switch.write_all_at(&position.unwrap_or(u64::MAX).to_le_bytes(), 0)?)
    }

    /// Empties the log. Nothing may have the disk mounted.
    pub fn rewind(&self) -> Result<(), Error> {
        Ok(self.log.set_len(0)?)
    }

    /// The log so far.
    pub fn log(&self) -> Result<WriteLog, Error> {
        let len = self.position();
        if len >= MOST_LOG_BYTES {
            return Err(Error::Log("it has grown past the limit of 8 GiB. Write less".to_owned()));
        }
        let mut bytes = vec![0; len as usize];
        self.log.read_exact_at(&mut bytes, 0)?;
        WriteLog::recorded(bytes.into(), self.size)
    }
}
