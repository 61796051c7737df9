//! The calls that read, write, size and seek.

use libc::{
    EACCES, EBADF, EFBIG, EINVAL, EISDIR, ENXIO, O_APPEND, SEEK_CUR, SEEK_DATA, SEEK_END, SEEK_HOLE,
};

use super::Model;
use super::judge::Judge;
use super::node::{READ, SET_ID, WRITE};
use super::resolve::Follow;
use crate::answer::Reply;
use crate::call::{Data, Fd, Kind, Target};

/// A filesystem with large files may still refuse one past this size.
pub(super) const HUGE: u64 = 1 << 34;

impl Model {
    pub(super) fn truncate(
        &mut self,
        judge: &mut Judge<'_>,
        target: &Target,
        size: i64,
    ) -> Option<()> {
        judge.must(size < 0, &[EINVAL]);
        let id = judge.given(self.find(target))?;
        let kind = self[id].kind;
        judge.must(kind != Kind::File, &[if kind == Kind::Dir { EISDIR } else { EINVAL }]);
        match target {
            Target::Fd(fd) => judge.must(!self.file(*fd)?.writes(), &[EINVAL, EBADF]),
            _ => judge.must(!self.may(id, WRITE), &[EACCES]),
        }
        judge.may(size.cast_unsigned() > HUGE, &[EFBIG, EINVAL]);
        judge.settle()?;
        if self[id].content.size == size.cast_unsigned() {
            self[id].perhaps_modified()
        } else {
            self.wrote(id)
        }
        let node = &mut self[id];
        node.content.resize(size.cast_unsigned());
        node.open_bits |= node.mode & SET_ID;
        Some(())
    }

    pub(super) fn write(
        &mut self,
        judge: &mut Judge<'_>,
        fd: Fd,
        at: Option<u64>,
        data: Data,
    ) -> Option<()> {
        let file = self.file(fd)?;
        let (id, given) = (file.node, at.unwrap_or(file.offset));
        judge.must(!file.writes(), &[EBADF]);
        // Linux appends even a positioned write, as `pwrite(2)` admits.
        let offset = if file.flags & O_APPEND != 0 { self[id].content.size } else { given };
        judge.must(given.saturating_add(data.len) > i64::MAX.cast_unsigned(), &[EINVAL, EFBIG]);
        judge.may(offset > HUGE, &[EFBIG]);
        let reply = judge.settle()?;
        judge.number("count", reply, data.len)?;
        if data.len > 0 {
            self[id].content.write(offset, data.bytes());
            self.wrote(id);
            self.files[fd.0]
                .iter_mut()
                .filter(|_| at.is_none())
                .for_each(|file| file.offset = offset + data.len);
        }
        Some(())
    }

    pub(super) fn read(
        &mut self,
        judge: &mut Judge<'_>,
        fd: Fd,
        at: Option<u64>,
        len: u64,
    ) -> Option<()> {
        let file = self.file(fd)?;
        let (node, offset) = (&self[file.node], at.unwrap_or(file.offset));
        judge.must(!file.reads(), &[EBADF]);
        judge.must(node.is_dir(), &[EISDIR]);
        let Reply::Bytes(bytes) = judge.settle()? else { return None };
        judge.bytes("data", bytes, &node.content.read(offset, len), offset)?;
        self.files[fd.0]
            .iter_mut()
            .filter(|_| at.is_none())
            .for_each(|file| file.offset += bytes.len() as u64);
        Some(())
    }

    pub(super) fn contents(
        &mut self,
        judge: &mut Judge<'_>,
        path: &str,
        at: u64,
        len: u64,
    ) -> Option<()> {
        let id = judge.given(self.lookup(path, Follow::IfSlash))?;
        judge.must(self[id].kind == Kind::Symlink, &[libc::ELOOP]);
        judge.must(!self.may(id, READ), &[EACCES]);
        let Reply::Bytes(bytes) = judge.settle()? else { return None };
        judge.bytes("data", bytes, &self[id].content.read(at, len), at)
    }

    pub(super) fn seek(
        &mut self,
        judge: &mut Judge<'_>,
        fd: Fd,
        offset: i64,
        whence: i32,
    ) -> Option<()> {
        let file = self.file(fd)?;
        let (id, content, from) = (file.node, &self[file.node].content, offset.cast_unsigned());
        let position = if matches!(whence, SEEK_DATA | SEEK_HOLE) {
            let data = content.first_data(from.min(content.size));
            judge.must(from >= content.size, &[ENXIO]);
            judge.may(offset < 0, &[EINVAL]);
            judge.may(whence == SEEK_DATA && data.is_none(), &[ENXIO]);
            let &Reply::Number(found) = judge.settle()? else { return None };
            // Any zeros may be called data, and only zeros may be called a hole.
            let last =
                if whence == SEEK_DATA { data.unwrap_or(content.size - 1) } else { content.size };
            if !(from..=last).contains(&found) {
                return judge.fatal("offset", format_args!("from {from} to {last}"), found);
            }
            if whence == SEEK_HOLE && content.first_data(found) == Some(found) {
                return judge.fatal(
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
            let wanted = judge.given(base.checked_add_signed(offset).ok_or(EINVAL))?;
            judge.may(wanted > HUGE, &[EINVAL]);
            let reply = judge.settle()?;
            judge.number("offset", reply, wanted)?;
            wanted
        };
        let reading = self.start_reading(id);
        self.files[fd.0].as_mut().map(|file| (file.offset, file.reading) = (position, reading))
    }
}
