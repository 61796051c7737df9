//! Requests as system calls.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use brownout_sys::{Ring, RingOp, block};
use rustix::fs::{Advice, FallocateFlags, SeekFrom, fadvise, fallocate, seek};
use rustix::io::{Errno, ReadWriteFlags, preadv, pwritev, pwritev2};

use crate::target::scsi::{self, Cdb, Sense};
use crate::target::{Answer, Breach, Dialect, Facts, Hint, Job, Link, Op, Refusal};

pub(super) struct LocalLink {
    facts: Facts,
    file: Arc<File>,
    /// None where io_uring is switched off.
    ring: Option<Ring>,
    /// The jobs whose memory the ring has, and whether each is being cancelled.
    queued: Vec<Option<(Job, bool)>>,
    ended: VecDeque<(Job, Answer)>,
    breach: Option<Breach>,
}

/// Cuts `bytes` in three, at multiples of `unit` that vary with `offset`. A piece may be empty.
fn pieces(bytes: &mut [u8], unit: usize, offset: u64) -> [&mut [u8]; 3] {
    let units = bytes.len() / unit;
    let (first, rest) = bytes.split_at_mut(((offset >> 9) as usize % (units / 2 + 1)) * unit);
    let (second, third) = rest.split_at_mut(units / 2 * unit);
    [first, second, third]
}

impl LocalLink {
    pub(super) fn new(mut facts: Facts, file: Arc<File>, depth: usize) -> Self {
        let ring = Ring::new(Arc::clone(&file), depth).ok();
        facts.dialects.extend(ring.as_ref().map(|_| Dialect::Uring));
        Self {
            facts,
            file,
            ring,
            queued: (0..depth).map(|_| None).collect(),
            ended: VecDeque::new(),
            breach: None,
        }
    }

    fn call(&self, job: &mut Job) -> io::Result<Answer> {
        let (file, request, bytes) = (&*self.file, job.request, job.buffer.bytes_mut());
        let (offset, len) = (request.offset, u64::from(request.len));
        let unit = if self.facts.is_cached { 1 } else { self.facts.sector_bytes as usize };
        let blank = |mode: FallocateFlags| {
            fallocate(file, mode | FallocateFlags::KEEP_SIZE, offset, len).map(|()| len)
        };
        let done = match (request.op, request.dialect) {
            (Op::Read, Dialect::Vectored) => {
                preadv(file, &mut pieces(bytes, unit, offset).map(IoSliceMut::new), offset)? as u64
            }
            (Op::Read, _) => file.read_at(bytes, offset)? as u64,
            (Op::Write, _) if request.hint == Hint::Fua => {
                pwritev2(file, &[IoSlice::new(bytes)], offset, ReadWriteFlags::DSYNC)? as u64
            }
            (Op::Write, Dialect::Vectored) => pwritev(
                file,
                &pieces(bytes, unit, offset).map(|piece| IoSlice::new(piece)),
                offset,
            )? as u64,
            (Op::Write, _) => file.write_at(bytes, offset)? as u64,
            (Op::Flush, _) => file.sync_data().map(|()| 0)?,
            (Op::Discard, _) if self.facts.is_file => blank(FallocateFlags::PUNCH_HOLE)?,
            (Op::Zero, _) if self.facts.is_file => blank(FallocateFlags::ZERO_RANGE)?,
            (Op::Discard, _) => block::discard(file.as_fd(), offset, len).map(|()| len)?,
            (Op::Zero, _) => block::zero(file.as_fd(), offset, len).map(|()| len)?,
            (Op::Status, _) => mark_hole(file, offset, bytes).map(|()| len)?,
            (Op::Cache, _) => {
                fadvise(file, offset, NonZeroU64::new(len), Advice::DontNeed).map(|()| len)?
            }
            (Op::Geometry, _) => super::survey::size(file)?,
            (Op::Unknown, _) => brownout_sys::unassigned_ioctl(file.as_fd()).map(|()| 0)?,
            (Op::Scsi(cdb), _) => return pass_through(file, cdb, bytes),
        };
        Ok(Answer::Done(done))
    }
}

/// Marks a hole that starts where the part that `units` stands for does, or now and then the first in it.
fn mark_hole(file: &File, offset: u64, units: &mut [u8]) -> io::Result<()> {
    // The search for a hole may go through the whole file.
    let hole = if (offset >> 12).is_multiple_of(16) {
        seek(file, SeekFrom::Hole(offset))?
    } else {
        offset
    };
    let data = match seek(file, SeekFrom::Data(hole)) {
        Err(Errno::NXIO) => u64::MAX,
        other => other?,
    };
    let [from, to] = [hole, data.max(hole)]
        .map(|at| (at.saturating_sub(offset) / 512).min(units.len() as u64) as usize);
    units[from..to].fill(1);
    Ok(())
}

fn pass_through(file: &File, cdb: Cdb, bytes: &mut [u8]) -> io::Result<Answer> {
    let reply = block::scsi_read(file.as_fd(), cdb.bytes(), bytes)?;
    let sense = Sense::parse(&reply.sense);
    Ok(match reply.status {
        scsi::CHECK_CONDITION if !sense.is_recovered() => Answer::Refused(Refusal::Sense(sense)),
        _ if reply.host_status != 0 => Answer::Refused(Refusal::Transport(reply.host_status)),
        scsi::GOOD | scsi::CHECK_CONDITION => {
            Answer::Done(bytes.len().saturating_sub(reply.residual) as u64)
        }
        status => Answer::Refused(Refusal::Status(status)),
    })
}

impl Link for LocalLink {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn submit(&mut self, mut job: Job) {
        let request = job.request;
        let queued = match request.op {
            _ if request.dialect != Dialect::Uring => None,
            Op::Read => Some(RingOp::Read),
            Op::Write if request.hint == Hint::Fua => Some(RingOp::WriteDurably),
            Op::Write => Some(RingOp::Write),
            Op::Flush => Some(RingOp::SyncData),
            _ => None,
        };
        if let (Some(op), Some(ring)) = (queued, &mut self.ring) {
            let ((memory, part), tag) = (job.buffer.lend(), job.tag);
            self.queued[tag] = Some((job, false));
            self.breach = self
                .breach
                .take()
                .or(ring.push(tag, op, request.offset, memory, part).err().map(Breach::from));
        } else {
            let answer = self.call(&mut job).unwrap_or_else(|error| Answer::Refused(error.into()));
            self.ended.push_back((job, answer));
        }
    }

    fn reap(&mut self) -> Option<(Job, Answer)> {
        if let Some(ended) = self.ended.pop_front() {
            return Some(ended);
        }
        let reaped = match self.breach {
            None => self.ring.as_mut()?.reap().map_err(|error| self.breach = Some(error.into())),
            Some(_) => Err(()),
        };
        let Ok(reaped) = reaped else {
            return self
                .queued
                .iter_mut()
                .find_map(Option::take)
                .map(|(job, _)| (job, Answer::Broken));
        };
        let reaped = reaped?;
        let (mut job, is_cancelled) = self.queued[reaped.tag].take()?;
        job.buffer.take_back(reaped.memory, reaped.part);
        let answer = match reaped.result.map_err(Refusal::from) {
            Ok(len) if is_cancelled && len < job.request.len as usize => Answer::Aborted,
            Ok(len) => Answer::Done(len as u64),
            Err(refusal)
                if is_cancelled && (refusal.is(Errno::CANCELED) || refusal.is(Errno::INTR)) =>
            {
                Answer::Aborted
            }
            Err(refusal) => Answer::Refused(refusal),
        };
        Some((job, answer))
    }

    fn abort(&mut self, tag: usize) -> bool {
        let (Some((_, is_cancelled)), Some(ring)) = (&mut self.queued[tag], &mut self.ring) else {
            return false;
        };
        *is_cancelled = ring.cancel(tag);
        *is_cancelled
    }

    fn breach(&self) -> Option<&Breach> {
        self.breach.as_ref()
    }
}
