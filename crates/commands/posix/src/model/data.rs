//! Models `truncate`, `write`, `read` and `lseek`.

use libc::{
    EACCES, EBADF, EFBIG, EINVAL, EISDIR, ENXIO, O_APPEND, SEEK_CUR, SEEK_DATA, SEEK_END, SEEK_HOLE,
};

use super::PosixModel;
use super::node::{READ, SET_ID, WRITE};
use super::resolve::FollowLink;
use super::verifier::Verifier;
use crate::call::{FdSlot, FileKind, FileRef, TestData};
use crate::call_result::CallOutput;

/// Every filesystem with large files must accept sizes up to this one, and may reject larger sizes.
pub(super) const MIN_SIZE_LIMIT: u64 = 1 << 34;

impl PosixModel {
    pub(super) fn truncate(
        &mut self,
        verify: &mut Verifier<'_>,
        target: &FileRef,
        size: i64,
    ) -> Option<()> {
        verify.must_fail(size < 0, &[EINVAL]);
        let id = verify.ok_or_failed(self.find(target))?;
        let kind = self[id].kind;
        verify.must_fail(
            kind != FileKind::File,
            &[if kind == FileKind::Dir { EISDIR } else { EINVAL }],
        );
        match target {
            FileRef::Fd(fd) => verify.must_fail(!self.file(*fd)?.is_writable(), &[EINVAL, EBADF]),
            _ => verify.must_fail(!self.permits(id, WRITE), &[EACCES]),
        }
        verify.may_fail(size.cast_unsigned() > MIN_SIZE_LIMIT, &[EFBIG, EINVAL]);
        verify.succeeded()?;
        if self[id].content.size == size.cast_unsigned() {
            self[id].allow_new_times()
        } else {
            self.record_write(id)
        }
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
        verify.number("count", output, data.len)?;
        if data.len > 0 {
            self[id].content.write(offset, data.bytes());
            self.record_write(id);
            self.files[fd.0]
                .iter_mut()
                .filter(|_| at.is_none())
                .for_each(|file| file.offset = offset + data.len);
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
        verify.bytes("data", bytes, &node.content.read(offset, len), offset)?;
        self.files[fd.0]
            .iter_mut()
            .filter(|_| at.is_none())
            .for_each(|file| file.offset += bytes.len() as u64);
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
        verify.bytes("data", bytes, &self[id].content.read(at, len), at)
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
                return verify.fatal("offset", format_args!("from {from} to {last}"), found);
            }
            if whence == SEEK_HOLE && content.first_nonzero(found) == Some(found) {
                return verify.fatal(
                    "offset",
                    "a hole",
                    format_args!("{found}, where there is data"),
                );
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
            verify.number("offset", output, wanted)?;
            wanted
        };
        let listing = self.start_listing(id);
        self.files[fd.0].as_mut().map(|file| (file.offset, file.listing) = (position, listing))
    }
}
