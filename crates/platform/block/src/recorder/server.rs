//! The recorder's FUSE server. It serves a single file, under any name, and logs each change to it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use brownout_model::ByteSpan;
use bytes::Bytes;
use fuser::{
    Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite,
    Request, Session, SessionACL, WriteFlags,
};
use rustix::fs::FallocateFlags;

use super::MAX_LOG_BYTES;
use crate::WriteLogEntry;
use crate::disk::punch_hole;

const FILE: INodeNo = INodeNo(2);
const CACHE_TTL: Duration = Duration::from_secs(86_400);

struct RecorderServer {
    image: File,
    log: File,
    fail_position: File,
    size: u64,
    latency: Duration,
}

impl RecorderServer {
    /// Applies a request to the image, unless the disk is set to fail. Logs the request before
    /// returning.
    fn perform(&self, entry: WriteLogEntry) -> io::Result<()> {
        // A disk with no latency would hide races between data writes and the journal.
        if entry != WriteLogEntry::Flush {
            std::thread::sleep(self.latency);
        }
        let (mut from, mut bytes) = ([0; 8], Vec::new());
        self.fail_position.read_exact_at(&mut from, 0)?;
        let is_failing = self.log.metadata()?.len() >= u64::from_le_bytes(from).min(MAX_LOG_BYTES);
        if is_failing {
            WriteLogEntry::Failed(entry.span().unwrap_or(ByteSpan::at(0, 0))).encode(&mut bytes);
            (&self.log).write_all(&bytes)?;
            return Err(io::ErrorKind::Other.into());
        }
        match &entry {
            WriteLogEntry::Write { offset, data, .. } => self.image.write_all_at(data, *offset)?,
            WriteLogEntry::Discard(span) => punch_hole(&self.image, *span)?,
            _ => {}
        }
        entry.encode(&mut bytes);
        (&self.log).write_all(&bytes)
    }

    fn perform_and_reply(&self, entry: WriteLogEntry, reply: ReplyEmpty) {
        match self.perform(entry) {
            Ok(()) => reply.ok(),
            Err(_) => reply.error(Errno::EIO),
        }
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let time = UNIX_EPOCH;
        FileAttr {
            ino,
            size: self.size,
            blocks: self.size / 512,
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind: if ino == FILE { FileType::RegularFile } else { FileType::Directory },
            perm: 0o600,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

impl Filesystem for RecorderServer {
    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&CACHE_TTL, &self.attributes(FILE), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&CACHE_TTL, &self.attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        // Direct I/O bypasses the page cache, so each of the loop device's requests arrives here.
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut bytes = vec![0; self.size.saturating_sub(offset).min(size.into()) as usize];
        match self.image.read_exact_at(&mut bytes, offset) {
            Ok(()) => reply.data(&bytes),
            Err(_) => reply.error(Errno::EIO),
        }
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let entry =
            WriteLogEntry::Write { offset, data: Bytes::copy_from_slice(data), is_fua: false };
        match self.perform(entry) {
            Ok(()) => reply.written(data.len() as u32),
            Err(_) => reply.error(Errno::EIO),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.perform_and_reply(WriteLogEntry::Flush, reply);
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if FallocateFlags::from_bits_retain(mode.cast_unsigned()).intersects(zeroing) {
            self.perform_and_reply(WriteLogEntry::Discard(ByteSpan::at(offset, len)), reply);
        } else {
            reply.error(Errno::EOPNOTSUPP);
        }
    }
}

/// Serves the FUSE connection on stdin until it closes. `arguments` come from
/// [`BlockRecorder::start`](super::BlockRecorder::start).
pub fn serve_recorder(arguments: &[String]) -> io::Result<()> {
    let [image, log, fail_position, parent_namespace, micros] = arguments else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let image = File::options().read(true).write(true).open(image)?;
    let server = RecorderServer {
        size: image.metadata()?.len(),
        image,
        log: File::options().append(true).open(log)?,
        fail_position: File::open(fail_position)?,
        latency: Duration::from_micros(micros.parse().map_err(io::Error::other)?),
    };
    // Leave the sandbox's mount namespace. As its last process, the server would unmount the
    // volumes on exit, and deadlock waiting for itself.
    rustix::thread::move_into_link_name_space(File::open(parent_namespace)?.as_fd(), None)?;
    let fuse = io::stdin().as_fd().try_clone_to_owned()?;
    Session::from_fd(server, fuse, SessionACL::All, Config::default())?.run()
}
