//! Models `fallocate`, `copy_file_range` and `FICLONE`.

use libc::*;

use super::PosixModel;
use super::data::MIN_SIZE_LIMIT;
use super::node::SET_ID;
use super::verifier::Verifier;
use crate::call::{FdSlot, FileKind};
use crate::call_result::CallOutput;
use crate::mismatch::ResultField;

impl PosixModel {
    pub(super) fn allocate(
        &mut self,
        verify: &mut Verifier<'_>,
        fd: FdSlot,
        mode: i32,
        at: i64,
        len: i64,
    ) -> Option<()> {
        let file = self.file(fd)?;
        let (id, kind, size) = (file.node, self[file.node].kind, self[file.node].content.size);
        verify.must_fail(at < 0 || len <= 0, &[EINVAL]);
        verify.must_fail(!file.is_writable(), &[EBADF]);
        verify.must_fail(kind == FileKind::Fifo, &[ESPIPE]);
        verify.must_fail(mode == FALLOC_FL_PUNCH_HOLE, &[EOPNOTSUPP, EINVAL]);
        let (at, end) = (at.cast_unsigned(), at.saturating_add(len).cast_unsigned());
        verify.may_fail(end > MIN_SIZE_LIMIT, &[EFBIG]);
        let moves = matches!(mode, FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE);
        verify.may_fail(moves && !(at | end).is_multiple_of(self.params.block_bytes), &[EINVAL]);
        verify.must_fail(mode == FALLOC_FL_COLLAPSE_RANGE && end >= size, &[EINVAL]);
        verify.must_fail(mode == FALLOC_FL_INSERT_RANGE && at >= size, &[EINVAL]);
        verify.succeeded()?;
        let node = &mut self[id];
        let zeroes = mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE) != 0;
        match mode {
            FALLOC_FL_COLLAPSE_RANGE => node.content.shift(end, at),
            FALLOC_FL_INSERT_RANGE => node.content.shift(at, end),
            _ => {
                node.content.zero(at, if zeroes { end } else { at });
                node.content.size =
                    if mode & FALLOC_FL_KEEP_SIZE == 0 { size.max(end) } else { size };
            }
        }
        node.unspecified_bits |= node.mode & SET_ID;
        self.record_write_if(moves || (zeroes && at < size), id);
        Some(())
    }

    /// Adds the errors for copying or cloning data between two descriptors.
    fn require_transfer(&self, verify: &mut Verifier<'_>, from: FdSlot, to: FdSlot) -> Option<()> {
        let (source, target) = (self.file(from)?, self.file(to)?);
        verify.must_fail(self[source.node].is_dir() || self[target.node].is_dir(), &[EISDIR]);
        verify.must_fail(!source.is_readable() || !target.is_writable(), &[EBADF]);
        verify.must_fail(target.flags & O_APPEND != 0, &[EBADF]);
        Some(())
    }

    pub(super) fn copy(
        &mut self,
        verify: &mut Verifier<'_>,
        (from, from_at): (FdSlot, u64),
        (to, to_at): (FdSlot, u64),
        len: u64,
    ) -> Option<()> {
        self.require_transfer(verify, from, to)?;
        let (source, target) = (self.file(from)?.node, self.file(to)?.node);
        let max_len = len.min(self[source].content.size.saturating_sub(from_at));
        verify.must_fail(source == target && from_at.abs_diff(to_at) < max_len, &[EINVAL]);
        let &CallOutput::Number(copied) = verify.succeeded()? else { return None };
        // A short copy is allowed, but it must make progress.
        if !(max_len.min(1)..=max_len).contains(&copied) {
            return verify.fatal(ResultField::Count, max_len, copied);
        }
        let bytes = self[source].content.read(from_at, copied).into_owned();
        self[target].content.write(to_at, &bytes);
        self.record_write_if(copied > 0, target);
        Some(())
    }

    pub(super) fn reflink(
        &mut self,
        verify: &mut Verifier<'_>,
        from: FdSlot,
        to: FdSlot,
    ) -> Option<()> {
        self.require_transfer(verify, from, to)?;
        let (source, target) = (self.file(from)?.node, self.file(to)?.node);
        let size = self[source].content.size;
        verify.must_fail(source == target && size > 0, &[EINVAL]);
        // A partial block cannot be cloned into the middle of a file.
        let is_partial = !size.is_multiple_of(self.params.block_bytes);
        verify.may_fail(is_partial && self[target].content.size > size, &[EINVAL]);
        verify.succeeded()?;
        let bytes = self[source].content.read(0, size).into_owned();
        self[target].content.write(0, &bytes);
        self.record_write_if(size > 0, target);
        Some(())
    }
}
