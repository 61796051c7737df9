//! Lists the files and the bytes that a program reads, so that damage can be aimed at them.

use std::fs::Metadata;
use std::io;
use std::sync::atomic::Ordering;

use brownout_model::{ByteSpan, FileRead};

use super::SyscallRecorder;
use crate::RecordError;
use crate::error::Result;
use crate::syscalls::{Call, FileArg, ReflinkSource, decode_read_iocb};
use crate::tracee::{Tracee, if_exists};

const MAX_FILE_READS: usize = 2_000_000;

impl SyscallRecorder {
    /// Lists what `call` reads, maps, opens or inspects in the data directory. An asynchronous
    /// request has no system call `arguments`.
    pub(super) fn list_reads(
        &mut self,
        tracee: Tracee,
        call: Call,
        arguments: Option<[u64; 6]>,
    ) -> Result<()> {
        // What a server reads while it shuts down is not part of its recovery.
        if self.flags.disarmed.load(Ordering::SeqCst) {
            return Ok(());
        }
        if let Call::IoSubmit { count, list, .. } = call {
            for (_, iocb) in tracee.iocbs(list, count)? {
                if let Some(read) = decode_read_iocb(iocb) {
                    self.list_reads(tracee, read, None)?;
                }
            }
            return Ok(());
        }
        let Some((file, span)) = self.used_bytes(tracee, call, arguments)? else { return Ok(()) };
        let Some(inode) = self.log.inode(&file).filter(|_| file.is_file()) else { return Ok(()) };
        let Some(registers) = if_exists(tracee.0.registers())? else { return Ok(()) };
        if self.file_reads.len() == MAX_FILE_READS {
            return Err(RecordError::Limit("2,000,000 reads"));
        }
        let callers = self.origins.site_hash(tracee, registers)?;
        self.file_reads.push(FileRead { inode, span, callers });
        Ok(())
    }

    /// The file that `call` uses, and the bytes of it that the call can read.
    fn used_bytes(
        &mut self,
        tracee: Tracee,
        call: Call,
        arguments: Option<[u64; 6]>,
    ) -> io::Result<Option<(Metadata, ByteSpan)>> {
        let no_bytes = ByteSpan::at(0, 0);
        let (file, span) = match call {
            Call::Read { .. } | Call::Copy { .. } => return self.expected_read(tracee, call),
            Call::MapShared { fd, .. } | Call::MapPrivate(fd) => {
                let Some([_, len, .., offset]) = arguments else { return Ok(None) };
                (tracee.stat_fd(fd)?, ByteSpan::at(offset, len))
            }
            Call::Reflink(_, ReflinkSource::Fd(fd)) => (tracee.stat_fd(fd)?, ByteSpan::ALL),
            Call::Reflink(_, ReflinkSource::Range(address)) => {
                let fd = tracee.read_word(address)?.map_or(-1, |fd| fd as i32);
                (tracee.stat_fd(fd)?, ByteSpan::ALL)
            }
            Call::Open { at, .. } | Call::Openat2 { at, .. } => {
                (tracee.stat_file(FileArg { at, follow: true })?, no_bytes)
            }
            Call::Inspect(target) => (tracee.stat_file(target)?, no_bytes),
            _ => return Ok(None),
        };
        Ok(file.map(|file| (file, span)))
    }
}
