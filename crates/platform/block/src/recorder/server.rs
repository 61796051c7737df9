//! The process that serves a recorded disk's one file, under any name.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use brownout_model::Span;
use bytes::Bytes;
use fuser::{
    Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite,
    Request, Session, SessionACL, WriteFlags,
};
use rustix::fs::FallocateFlags;

use super::MOST_LOG_BYTES;
use crate::Entry;
use crate::disk::punch;

const FILE: INodeNo = INodeNo(2);
const CACHED: Duration = Duration::from_secs(86_400);

struct Server {
    image: File,
    log: File,
    switch: File,
    size: u64,
    latency: Duration,
}

impl Server {
    /// Does what `entry` says, unless the disk is failing. It is in the log before it is answered.
    fn perform(&self, entry: Entry) -> io::Result<()> {
        // A disk that answers at once hides races between data and the journal.
        if entry != Entry::Flush {
            std::thread::sleep(self.latency);
        }
        let (mut from, mut bytes) = ([0; 8], Vec::new());
        self.switch.read_exact_at(&mut from, 0)?;
        let is_failing = self.log.metadata()?.len() >= u64::from_le_bytes(from).min(MOST_LOG_BYTES);
        match (&entry, entry.span()) {
            (_, span) if is_failing => {
                Entry::Refused(span.unwrap_or(Span::at(0, 0))).encode(&mut bytes)
            }
            (Entry::Write { offset, data, .. }, _) => self.image.write_all_at(data, *offset)?,
            (_, span) => span.map_or(Ok(()), |span| punch(&self.image, span))?,
        }
        if !is_failing {
            entry.encode(&mut bytes);
        }
        (&self.log).write_all(&bytes)?;
        if is_failing { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
    }

    fn answer(&self, entry: Entry, reply: ReplyEmpty) {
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

impl Filesystem for Server {
    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&CACHED, &self.attributes(FILE), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&CACHED, &self.attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        // With no cache in between, each request of the loop device arrives as it is.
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
        match self.perform(Entry::Write {
            offset,
            data: Bytes::copy_from_slice(data),
            is_fua: false,
        }) {
            Ok(()) => reply.written(data.len() as u32),
            Err(_) => reply.error(Errno::EIO),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.answer(Entry::Flush, reply);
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
        if FallocateFlags::from_bits_retain(mode.cast_unsigned())
            .intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE)
        {
            self.answer(Entry::Discard(Span::at(offset, len)), reply);
        } else {
            reply.error(Errno::EOPNOTSUPP);
        }
    }
}

/// Serves the FUSE connection on stdin until it ends. `arguments` are those of [`Recorder::start`](super::Recorder::start).
pub fn serve_recorder(arguments: &[String]) -> io::Result<()> {
    let [image, log, switch, outside, micros] = arguments else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let image = File::options().read(true).write(true).open(image)?;
    let server = Server {
        size: image.metadata()?.len(),
        image,
        log: File::options().append(true).open(log)?,
        switch: File::open(switch)?,
        latency: Duration::from_micros(micros.parse().map_err(io::Error::other)?),
    };
    // If it were the last in the volumes' namespace, its exit would unmount them and wait for itself.
    rustix::thread::move_into_link_name_space(File::open(outside)?.as_fd(), None)?;
    Session::from_fd(
        server,
        io::stdin().as_fd().try_clone_to_owned()?,
        SessionACL::All,
        Config::default(),
    )?
    .run()
}
