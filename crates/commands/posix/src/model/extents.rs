//! Models `fallocate`, `copy_file_range` and `FICLONE`.

use libc::*;

use super::data::MIN_SIZE_LIMIT;
use super::node::NodeId;
use super::verifier::Verifier;
use crate::call::{FdSlot, FileKind};
use crate::call_result::CallOutput;
use crate::mismatch::ResultField;

impl Verifier<'_> {
    pub(super) fn allocate(&mut self, fd: FdSlot, mode: i32, at: i64, len: i64) -> Option<()> {
        let file = self.file(fd)?;
        let (id, kind, size) = (file.node, self[file.node].kind, self[file.node].content.size);
        self.must_fail(at < 0 || len <= 0, &[EINVAL]);
        self.must_fail(!file.is_writable(), &[EBADF]);
        self.must_fail(kind == FileKind::Fifo, &[ESPIPE]);
        self.must_fail(mode == FALLOC_FL_PUNCH_HOLE, &[EOPNOTSUPP, EINVAL]);
        let (at, end) = (at.cast_unsigned(), at.saturating_add(len).cast_unsigned());
        self.may_fail(end > MIN_SIZE_LIMIT, &[EFBIG]);
        let moves = matches!(mode, FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE);
        self.may_fail(moves && !(at | end).is_multiple_of(self.params.block_bytes), &[EINVAL]);
        self.must_fail(mode == FALLOC_FL_COLLAPSE_RANGE && end >= size, &[EINVAL]);
        self.must_fail(mode == FALLOC_FL_INSERT_RANGE && at >= size, &[EINVAL]);
        self.succeeded()?;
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
        node.allow_setid_loss();
        self.record_write_if(moves || (zeroes && at < size), id);
        Some(())
    }

    /// Adds the errors for copying or cloning data between two descriptors, and returns their
    /// files.
    fn require_transfer(&self, from: FdSlot, to: FdSlot) -> Option<(NodeId, NodeId)> {
        let (source, target) = (self.file(from)?, self.file(to)?);
        self.must_fail(self[source.node].is_dir() || self[target.node].is_dir(), &[EISDIR]);
        self.must_fail(!source.is_readable() || !target.is_writable(), &[EBADF]);
        self.must_fail(target.flags & O_APPEND != 0, &[EBADF]);
        Some((source.node, target.node))
    }

    pub(super) fn copy(
        &mut self,
        (from, from_at): (FdSlot, u64),
        (to, to_at): (FdSlot, u64),
        len: u64,
    ) -> Option<()> {
        let (source, target) = self.require_transfer(from, to)?;
        let max_len = len.min(self[source].content.size.saturating_sub(from_at));
        self.must_fail(source == target && from_at.abs_diff(to_at) < max_len, &[EINVAL]);
        let &CallOutput::Number(copied) = self.succeeded()? else { return None };
        // A short copy is allowed, but it must make progress.
        if !(max_len.min(1)..=max_len).contains(&copied) {
            return self.fatal(ResultField::Count, max_len, copied);
        }
        let bytes = self[source].content.read(from_at, copied).into_owned();
        self[target].content.write(to_at, &bytes);
        self.record_write_if(copied > 0, target);
        Some(())
    }

    pub(super) fn reflink(&mut self, from: FdSlot, to: FdSlot) -> Option<()> {
        let (source, target) = self.require_transfer(from, to)?;
        let size = self[source].content.size;
        self.must_fail(source == target && size > 0, &[EINVAL]);
        // A partial block cannot be cloned into the middle of a file.
        let is_partial = !size.is_multiple_of(self.params.block_bytes);
        self.may_fail(is_partial && self[target].content.size > size, &[EINVAL]);
        self.succeeded()?;
        let bytes = self[source].content.read(0, size).into_owned();
        self[target].content.write(0, &bytes);
        self.record_write_if(size > 0, target);
        Some(())
    }
}
