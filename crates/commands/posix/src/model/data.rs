//! Models `truncate`, `write`, `read` and `lseek`.

use libc::{
    EBADF, EFBIG, EINVAL, EISDIR, ENXIO, O_APPEND, SEEK_CUR, SEEK_DATA, SEEK_END, SEEK_HOLE,
};

use super::node::{NodeId, READ, WRITE};
use super::resolve::FollowLink;
use super::verifier::Verifier;
use crate::call::{FdSlot, FileKind, FileRef, TestData};
use crate::call_result::CallOutput;
use crate::mismatch::ResultField::{Count, Data, Offset};

/// Every filesystem with large files must accept sizes up to this one, and may reject larger sizes.
pub(super) const MIN_SIZE_LIMIT: u64 = 1 << 34;

impl Verifier<'_> {
    /// Records a write to `id` if the call `has_changed` it. Otherwise its timestamps may change.
    pub(super) fn record_write_if(&mut self, has_changed: bool, id: NodeId) {
        if has_changed { self.record_write(id) } else { self[id].allow_new_times() }
    }

    pub(super) fn truncate(&mut self, target: &FileRef, size: i64) -> Option<()> {
        self.must_fail(size < 0, &[EINVAL]);
        let id = self.require_file(target)?;
        let kind = self[id].kind;
        let errno = if kind == FileKind::Dir { EISDIR } else { EINVAL };
        self.must_fail(kind != FileKind::File, &[errno]);
        match target {
            FileRef::Fd(fd) => self.must_fail(!self.file(*fd)?.is_writable(), &[EINVAL, EBADF]),
            _ => self.require_permission(id, WRITE),
        }
        self.may_fail(size.cast_unsigned() > MIN_SIZE_LIMIT, &[EFBIG, EINVAL]);
        self.succeeded()?;
        self.record_write_if(self[id].content.size != size.cast_unsigned(), id);
        self[id].content.resize(size.cast_unsigned());
        self[id].allow_setid_loss();
        Some(())
    }

    pub(super) fn write(&mut self, fd: FdSlot, at: Option<u64>, data: TestData) -> Option<()> {
        let file = self.file(fd)?;
        let (id, given) = (file.node, at.unwrap_or(file.offset));
        self.must_fail(!file.is_writable(), &[EBADF]);
        // With O_APPEND, Linux appends even a positioned write. See BUGS in `pwrite(2)`.
        let offset = if file.flags & O_APPEND != 0 { self[id].content.size } else { given };
        self.must_fail(given.saturating_add(data.len) > i64::MAX.cast_unsigned(), &[EINVAL, EFBIG]);
        self.may_fail(offset > MIN_SIZE_LIMIT, &[EFBIG]);
        self.returned_number(Count, data.len)?;
        if data.len > 0 {
            self[id].content.write(offset, data.bytes());
            self.record_write(id);
            if at.is_none() {
                self.files[fd.0].as_mut()?.offset = offset + data.len;
            }
        }
        Some(())
    }

    pub(super) fn read(&mut self, fd: FdSlot, at: Option<u64>, len: u64) -> Option<()> {
        let file = self.file(fd)?;
        let (node, offset) = (&self[file.node], at.unwrap_or(file.offset));
        self.must_fail(!file.is_readable(), &[EBADF]);
        self.must_fail(node.is_dir(), &[EISDIR]);
        let bytes = node.content.read(offset, len);
        self.returned_bytes(Data, &bytes, offset)?;
        if at.is_none() {
            self.files[fd.0].as_mut()?.offset = offset + bytes.len() as u64;
        }
        Some(())
    }

    pub(super) fn read_file(&self, path: &str, at: u64, len: u64) -> Option<()> {
        let id = self.ok_or_failed(self.lookup(path, FollowLink::IfSlash))?;
        self.must_fail(self[id].kind == FileKind::Symlink, &[libc::ELOOP]);
        self.require_permission(id, READ);
        self.returned_bytes(Data, &self[id].content.read(at, len), at)
    }

    pub(super) fn seek(&mut self, fd: FdSlot, offset: i64, whence: i32) -> Option<()> {
        let file = self.file(fd)?;
        let (id, content, from) = (file.node, &self[file.node].content, offset.cast_unsigned());
        let position = if matches!(whence, SEEK_DATA | SEEK_HOLE) {
            let data = content.first_nonzero(from.min(content.size));
            self.must_fail(from >= content.size, &[ENXIO]);
            self.may_fail(offset < 0, &[EINVAL]);
            self.may_fail(whence == SEEK_DATA && data.is_none(), &[ENXIO]);
            let &CallOutput::Number(found) = self.succeeded()? else { return None };
            // Zeros may be reported as either data or a hole, but nonzero bytes are never a hole.
            let last =
                if whence == SEEK_DATA { data.unwrap_or(content.size - 1) } else { content.size };
            if !(from..=last).contains(&found) {
                return self.fatal(Offset, format_args!("from {from} to {last}"), found);
            }
            if whence == SEEK_HOLE && content.first_nonzero(found) == Some(found) {
                return self.fatal(Offset, "a hole", format!("{found}, where there is data"));
            }
            found
        } else {
            let base = match whence {
                SEEK_CUR => file.offset,
                SEEK_END => content.size,
                _ => 0,
            };
            let wanted = self.ok_or_failed(base.checked_add_signed(offset).ok_or(EINVAL))?;
            self.may_fail(wanted > MIN_SIZE_LIMIT, &[EINVAL]);
            self.returned_number(Offset, wanted)?;
            wanted
        };
        let listing = self.start_listing(id);
        let file = self.files[fd.0].as_mut()?;
        (file.offset, file.listing) = (position, listing);
        Some(())
    }
}
