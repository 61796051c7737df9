//! Models `truncate`, `write`, `read` and `lseek`.

use libc::{
    EACCES, EBADF, EFBIG, EINVAL, EISDIR, ENXIO, O_APPEND, SEEK_CUR, SEEK_DATA, SEEK_END, SEEK_HOLE,
};

use super::PosixModel;
use super::node::{NodeId, READ, SET_ID, WRITE};
use super::resolve::FollowLink;
use super::verifier::Verifier;
use crate::call::{FdSlot, FileKind, FileRef, TestData};
use crate::call_result::CallOutput;
use crate::mismatch::ResultField;

/// Every filesystem with large files must accept sizes up to this one, and may reject larger sizes.
pub(super) const MIN_SIZE_LIMIT: u64 = 1 << 34;

impl PosixModel {
    /// Records a write to `id` if the call `has_changed` it. Otherwise its timestamps may change.
    pub(super) fn record_write_if(&mut self, has_changed: bool, id: NodeId) {
        if has_changed { self.record_write(id) } else { self[id].allow_new_times() }
    }

    pub(super) fn truncate(
        &mut self,
        verify: &mut Verifier<'_>,
        target: &FileRef,
        size: i64,
    ) -> Option<()> {
        verify.must_fail(size < 0, &[EINVAL]);
        let id = verify.ok_or_failed(self.find(target))?;
        let kind = self[id].kind;
        let errno = if kind == FileKind::Dir { EISDIR } else { EINVAL };
        verify.must_fail(kind != FileKind::File, &[errno]);
        match target {
            FileRef::Fd(fd) => verify.must_fail(!self.file(*fd)?.is_writable(), &[EINVAL, EBADF]),
            _ => verify.must_fail(!self.permits(id, WRITE), &[EACCES]),
        }
        verify.may_fail(size.cast_unsigned() > MIN_SIZE_LIMIT, &[EFBIG, EINVAL]);
        verify.succeeded()?;
        self.record_write_if(self[id].content.size != size.cast_unsigned(), id);
        let node = &mut self[id];
        node.content.resize(size.cast_unsigned());
        node.unspecified_bits |= node.mode & SET_ID;
        Some(())
    }

    pub(super) fn write(
        &mut self,
        verify: &mut Verifier<'_>,
        fd: FdSlot,
        at: Option<u64>,
        data: TestData,
    ) -> Option<()> {
        let file = self.file(fd)?;
        let (id, given) = (file.node, at.unwrap_or(file.offset));
        verify.must_fail(!file.is_writable(), &[EBADF]);
        // With O_APPEND, Linux appends even a positioned write. See BUGS in `pwrite(2)`.
        let offset = if file.flags & O_APPEND != 0 { self[id].content.size } else { given };
        verify
            .must_fail(given.saturating_add(data.len) > i64::MAX.cast_unsigned(), &[EINVAL, EFBIG]);
        verify.may_fail(offset > MIN_SIZE_LIMIT, &[EFBIG]);
        let output = verify.succeeded()?;
        verify.number(ResultField::Count, output, data.len)?;
        if data.len > 0 {
            self[id].content.write(offset, data.bytes());
            self.record_write(id);
            if at.is_none() {
                self.files[fd.0].as_mut()?.offset = offset + data.len;
            }
        }
        Some(())
    }

    pub(super) fn read(
        &mut self,
        verify: &mut Verifier<'_>,
        fd: FdSlot,
        at: Option<u64>,
        len: u64,
    ) -> Option<()> {
        let file = self.file(fd)?;
        let (node, offset) = (&self[file.node], at.unwrap_or(file.offset));
        verify.must_fail(!file.is_readable(), &[EBADF]);
        verify.must_fail(node.is_dir(), &[EISDIR]);
        let CallOutput::Bytes(bytes) = verify.succeeded()? else { return None };
        verify.bytes(ResultField::Data, bytes, &node.content.read(offset, len), offset)?;
        if at.is_none() {
            self.files[fd.0].as_mut()?.offset += bytes.len() as u64;
        }
        Some(())
    }

    pub(super) fn read_file(
        &mut self,
        verify: &mut Verifier<'_>,
        path: &str,
        at: u64,
        len: u64,
    ) -> Option<()> {
        let id = verify.ok_or_failed(self.lookup(path, FollowLink::IfSlash))?;
        verify.must_fail(self[id].kind == FileKind::Symlink, &[libc::ELOOP]);
        verify.must_fail(!self.permits(id, READ), &[EACCES]);
        let CallOutput::Bytes(bytes) = verify.succeeded()? else { return None };
        verify.bytes(ResultField::Data, bytes, &self[id].content.read(at, len), at)
    }

    pub(super) fn seek(
        &mut self,
        verify: &mut Verifier<'_>,
        fd: FdSlot,
        offset: i64,
        whence: i32,
    ) -> Option<()> {
        let file = self.file(fd)?;
        let (id, content, from) = (file.node, &self[file.node].content, offset.cast_unsigned());
        let position = if matches!(whence, SEEK_DATA | SEEK_HOLE) {
            let data = content.first_nonzero(from.min(content.size));
            verify.must_fail(from >= content.size, &[ENXIO]);
            verify.may_fail(offset < 0, &[EINVAL]);
            verify.may_fail(whence == SEEK_DATA && data.is_none(), &[ENXIO]);
            let &CallOutput::Number(found) = verify.succeeded()? else { return None };
            // Zeros may be reported as either data or a hole, but nonzero bytes are never a hole.
            let last =
                if whence == SEEK_DATA { data.unwrap_or(content.size - 1) } else { content.size };
            if !(from..=last).contains(&found) {
                return verify.fatal(
                    ResultField::Offset,
                    format_args!("from {from} to {last}"),
                    found,
                );
            }
            if whence == SEEK_HOLE && content.first_nonzero(found) == Some(found) {
                let got = format!("{found}, where there is data");
                return verify.fatal(ResultField::Offset, "a hole", got);
            }
            found
        } else {
            let base = match whence {
                SEEK_CUR => file.offset,
                SEEK_END => content.size,
                _ => 0,
            };
            let wanted = verify.ok_or_failed(base.checked_add_signed(offset).ok_or(EINVAL))?;
            verify.may_fail(wanted > MIN_SIZE_LIMIT, &[EINVAL]);
            let output = verify.succeeded()?;
            verify.number(ResultField::Offset, output, wanted)?;
            wanted
        };
        let listing = self.start_listing(id);
        let file = self.files[fd.0].as_mut()?;
        file.offset = position;
        file.listing = listing;
        Some(())
    }
}
