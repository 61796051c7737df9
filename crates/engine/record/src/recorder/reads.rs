//! Counts opens and reads. They change nothing, so they are handled entirely at system call entry.

use std::fs::Metadata;
use std::io;

use brownout_model::ByteSpan;

use super::{PendingChange, SyscallRecorder};
use crate::syscalls::{Call, CopySource, FileArg, ReflinkSource};
use crate::tracee::Tracee;

impl SyscallRecorder {
    /// Adds `call` to the read counts.
    pub(super) fn count_read(
        &mut self,
        tracee: Tracee,
        call: Call,
        change: Option<&PendingChange>,
    ) -> io::Result<()> {
        self.record_first_read(tracee, call)?;
        self.details.uses_ipc_objects |= matches!(call, Call::GetIpcObject);
        if let Call::Open { at, .. } | Call::Openat2 { at, .. } = call {
            let is_known = |file: Metadata| self.log.inode(&file).is_some();
            let inside = matches!(change, Some(PendingChange::Name(change)) if change.creates_inside())
                || tracee.stat_file(FileArg { at, follow: true })?.is_some_and(is_known);
            self.details.read_counts.opens += u64::from(inside);
        } else if let Some((_, span)) = self.expected_read(tracee, call)? {
            self.details.read_counts.reads += 1;
            self.details.read_counts.read_bytes += span.len();
        }
        Ok(())
    }

    /// Records when a file is first read, by any means. The built-in rule uses this to pair a
    /// source file with the file that is written next.
    fn record_first_read(&mut self, tracee: Tracee, call: Call) -> io::Result<()> {
        let fd = match call {
            Call::Read { fd, .. }
            | Call::MapShared { fd, .. }
            | Call::MapPrivate(fd)
            | Call::Reflink(_, ReflinkSource::Fd(fd)) => fd,
            Call::Copy { from, .. } => from.fd,
            Call::Reflink(_, ReflinkSource::Range(address)) => {
                tracee.read_word(address)?.map_or(-1, |fd| fd as i32)
            }
            _ => return Ok(()),
        };
        let file = tracee.stat_fd(fd)?.filter(|file| file.is_file() && file.len() > 0);
        if let Some(inode) = file.and_then(|file| self.log.inode(&file)) {
            self.first_reads.entry(inode).or_insert(self.log.now());
        }
        Ok(())
    }

    /// The file and the bytes that `call` will read, if it reads a file in the data directory.
    pub(super) fn expected_read(
        &mut self,
        tracee: Tracee,
        call: Call,
    ) -> io::Result<Option<(Metadata, ByteSpan)>> {
        let (Call::Read { fd, .. } | Call::Copy { from: CopySource { fd, .. }, .. }) = call else {
            return Ok(None);
        };
        let Some(file) = self.data_file(tracee, fd)? else { return Ok(None) };
        Ok(self.read_span(tracee, call, &file)?.map(|span| (file, span)))
    }

    /// The bytes that `call`, a read or a copy, will read from its source, the regular `file`.
    pub(super) fn read_span(
        &mut self,
        tracee: Tracee,
        call: Call,
        file: &Metadata,
    ) -> io::Result<Option<ByteSpan>> {
        let (fd, len, offset) = match call {
            Call::Read { fd, into, offset } => (fd, tracee.length(into)?, offset),
            Call::Copy { from, .. } => (from.fd, from.len, tracee.read_word(from.pointer)?),
            _ => return Ok(None),
        };
        let offset = match offset {
            None => self.fd_info(tracee, fd)?.map(|fd_info| fd_info.position),
            given => given,
        };
        Ok(offset.map(|offset| ByteSpan::at(offset, len.min(file.len().saturating_sub(offset)))))
    }
}
