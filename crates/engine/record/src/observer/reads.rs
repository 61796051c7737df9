//! Opens and reads. They change nothing, and what they will do is known as they begin.

use std::io;

use super::{Intent, Observer};
use crate::calls::{Call, Target};
use crate::tracee::{Tracee, found};

impl Observer {
    /// Adds `call` to the work receipt.
    pub(super) fn count(
        &mut self,
        tracee: Tracee,
        call: Call,
        arguments: [u64; 6],
        intent: Option<&Intent>,
    ) -> io::Result<()> {
        self.note_first_read(tracee, call, arguments)?;
        if let Call::Open { at, .. } | Call::OpenHow { at, .. } = call {
            let inside = matches!(intent, Some(Intent::Name(intent)) if intent.creates_inside())
                || tracee
                    .target(Target { at, follow: true })?
                    .is_some_and(|(file, ..)| self.log.inode(&file).is_some());
            self.reading.opens += u64::from(inside);
        } else if let Some(len) = self.will_read(tracee, call, arguments)? {
            self.reading.reads += 1;
            self.reading.read_bytes += len;
        }
        Ok(())
    }

    /// Notes when a file is first read, in any way. The built-in rule pairs it with what is written next.
    fn note_first_read(
        &mut self,
        tracee: Tracee,
        call: Call,
        arguments: [u64; 6],
    ) -> io::Result<()> {
        let fd = match call {
            Call::Read { fd, .. } | Call::Map { fd, .. } | Call::MapPrivately(fd) => fd,
            Call::Copy { from, .. } => from.fd,
            Call::Reshape(_) if arguments[1] as u32 == libc::FICLONE as u32 => arguments[2] as i32,
            // The source is the first field of `struct file_clone_range`.
            Call::Reshape(_) => found(tracee.words(arguments[2]))?.map_or(-1, |[fd]| fd as i32),
            _ => return Ok(()),
        };
        let file = tracee.stat_descriptor(fd)?.filter(|file| file.is_file() && file.len() > 0);
        if let Some(inode) = file.and_then(|file| self.log.inode(&file)) {
            self.first_reads.entry(inode).or_insert(self.log.now());
        }
        Ok(())
    }

    /// How many bytes `call` will get, if it reads a file in the data directory.
    pub(super) fn will_read(
        &mut self,
        tracee: Tracee,
        call: Call,
        arguments: [u64; 6],
    ) -> io::Result<Option<u64>> {
        let (Call::Read { fd, .. } | Call::Copy { from: crate::calls::Tap { fd, .. }, .. }) = call
        else {
            return Ok(None);
        };
        let Some(file) = tracee
            .stat_descriptor(fd)?
            .filter(|file| file.is_file() && self.log.inode(file).is_some())
        else {
            return Ok(None);
        };
        let (len, offset) = match call {
            Call::Read { into, offset, .. } => (tracee.length(into)?, offset),
            Call::Copy { from, .. } => {
                (arguments[from.len_at], found(tracee.words(from.pointer))?.map(|[offset]| offset))
            }
            _ => (0, None),
        };
        let offset = match offset {
            None => self.description(tracee, fd)?.map(|open| open.position),
            given => given,
        };
        Ok(offset.map(|offset| len.min(file.len().saturating_sub(offset))))
    }
}
