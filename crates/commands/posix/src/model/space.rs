//! The calls that allocate, punch, move and share ranges of a file.

use libc::*;

use super::Model;
use super::data::HUGE;
use super::judge::Judge;
use super::node::SET_ID;
use crate::answer::Reply;
use crate::call::{Fd, Kind};

impl Model {
    pub(super) fn allocate(
        &mut self,
        judge: &mut Judge<'_>,
        fd: Fd,
        mode: i32,
        at: i64,
        len: i64,
    ) -> Option<()> {
        let file = self.file(fd)?;
        let (id, kind, size) = (file.node, self[file.node].kind, self[file.node].content.size);
        judge.must(at < 0 || len <= 0, &[EINVAL]);
        judge.must(!file.writes(), &[EBADF]);
        judge.must(kind == Kind::Fifo, &[ESPIPE]);
        judge.must(mode == FALLOC_FL_PUNCH_HOLE, &[EOPNOTSUPP, EINVAL]);
        let (at, end) = (at.cast_unsigned(), at.saturating_add(len).cast_unsigned());
        judge.may(end > HUGE, &[EFBIG]);
        let moves = matches!(mode, FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE);
        judge.may(moves && !(at | end).is_multiple_of(self.facts.block_bytes), &[EINVAL]);
        judge.must(
            (mode == FALLOC_FL_COLLAPSE_RANGE && end >= size)
                || (mode == FALLOC_FL_INSERT_RANGE && at >= size),
            &[EINVAL],
        );
        judge.settle()?;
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
        node.open_bits |= node.mode & SET_ID;
        if moves || (zeroes && at < size) {
            self.wrote(id)
        } else {
            node.perhaps_modified()
        }
        Some(())
    }

    /// The errors of moving bytes from one open file to another.
    fn require_transfer(&self, judge: &mut Judge<'_>, from: Fd, to: Fd) -> Option<()> {
        let (source, target) = (self.file(from)?, self.file(to)?);
        judge.must(self[source.node].is_dir() || self[target.node].is_dir(), &[EISDIR]);
        judge.must(!source.reads() || !target.writes() || target.flags & O_APPEND != 0, &[EBADF]);
        Some(())
    }

    pub(super) fn copy(
        &mut self,
        judge: &mut Judge<'_>,
        (from, from_at): (Fd, u64),
        (to, to_at): (Fd, u64),
        len: u64,
    ) -> Option<()> {
        self.require_transfer(judge, from, to)?;
        let (source, target) = (self.file(from)?.node, self.file(to)?.node);
        let most = len.min(self[source].content.size.saturating_sub(from_at));
        judge.must(source == target && from_at.abs_diff(to_at) < most, &[EINVAL]);
        let &Reply::Number(copied) = judge.settle()? else { return None };
        // It may copy less than was asked, but not nothing.
        if !(most.min(1)..=most).contains(&copied) {
            return judge.fatal("count", most, copied);
        }
        let bytes = self[source].content.read(from_at, copied).into_owned();
        self[target].content.write(to_at, &bytes);
        if copied > 0 {
            self.wrote(target)
        } else {
            self[target].perhaps_modified()
        }
        Some(())
    }

    pub(super) fn reflink(&mut self, judge: &mut Judge<'_>, from: Fd, to: Fd) -> Option<()> {
        self.require_transfer(judge, from, to)?;
        let (source, target) = (self.file(from)?.node, self.file(to)?.node);
        let size = self[source].content.size;
        judge.must(source == target && size > 0, &[EINVAL]);
        // Part of a block cannot be shared into the middle of a file.
        judge.may(
            self[target].content.size > size && !size.is_multiple_of(self.facts.block_bytes),
            &[EINVAL],
        );
        judge.settle()?;
        let bytes = self[source].content.read(0, size).into_owned();
        self[target].content.write(0, &bytes);
        if size > 0 {
            self.wrote(target)
        } else {
            self[target].perhaps_modified()
        }
        Some(())
    }
}
