//! Records Linux native asynchronous I/O (`io_submit`).
//!
//! A write is logged when it is submitted, and is shortened if its completion says that it wrote
//! less. It ends, so that a later sync covers it, once the program can know that it is done:
//!
//! - when the program collects the completion, as [`ring`] describes;
//! - when `io_destroy` returns, or the process exits or executes another program. The kernel waits
//!   for every request first.

mod ring;
mod submission;

use brownout_model::{ByteSpan, Change, CrashPoint, Inode, MAX_FILE_BYTES, OpId, SyncScope};
use brownout_sys::ptrace::Tid;

use self::ring::AioCompletionKey;
pub(super) use self::ring::AioRing;
pub(super) use self::submission::BegunSyncs;
use super::data::WriteTarget;
use super::{CallExit, SyscallRecorder};
use crate::error::Result;
use crate::op_log::CallOrigin;
use crate::syscalls::{Call, decode_iocb};
use crate::tracee::{Tracee, if_exists};

/// The completion also signals an eventfd.
const IOCB_FLAG_RESFD: u64 = 1;
/// The most that one write can transfer.
const MAX_RW_COUNT: u64 = 0x7fff_f000;

/// Identifies an AIO context: its process's thread group leader, and the address of its ring.
pub(super) type RingId = (Tid, u64);

/// An AIO request that writes or syncs a file of the data directory.
enum AioRequest {
    Write {
        to: WriteTarget,
        data: Vec<u8>,
    },
    /// `began` is set if the call was held before it started.
    Sync {
        change: Change,
        began: Option<CrashPoint>,
    },
}

/// One decoded `struct iocb`. Requests outside the data directory are tracked too, so that their
/// completions are not mistaken for those of other requests.
pub(crate) struct DecodedIocb {
    tag: AioCompletionKey,
    eventfd: Option<i32>,
    request: Option<AioRequest>,
}

impl DecodedIocb {
    /// Whether this is a sync or a synchronous write of a file of the data directory.
    fn is_sync(&self) -> bool {
        match &self.request {
            Some(AioRequest::Sync { .. }) => true,
            Some(AioRequest::Write { to, .. }) => to.synced,
            None => false,
        }
    }
}

/// A running `io_submit` or `io_destroy`.
pub(crate) enum PendingAio {
    Submit(RingId, Vec<DecodedIocb>),
    Destroy(RingId),
}

impl PendingAio {
    /// Whether the call writes or syncs a file of the data directory.
    pub(super) fn affects_data_dir(&self) -> bool {
        matches!(self, Self::Submit(_, all) if all.iter().any(|one| one.request.is_some()))
    }

    /// Whether the call both writes and syncs in the data directory. Other tasks can read those
    /// bytes only during a hold that follows the call.
    pub(super) fn writes_and_syncs(&self) -> bool {
        let Self::Submit(_, all) = self else { return false };
        all.iter().any(DecodedIocb::is_sync)
            && all.iter().any(|one| matches!(one.request, Some(AioRequest::Write { .. })))
    }
}

/// An AIO request that was submitted, and that the program does not yet know to be complete.
#[derive(Clone)]
pub(super) enum InFlightAio {
    Write { op: OpId, inode: Inode, span: ByteSpan, synced: bool, origin: CallOrigin },
    Sync { change: Change, began: CrashPoint, origin: CallOrigin },
    Unrelated,
}

impl InFlightAio {
    /// The operation id and length, if the request is a write.
    fn as_write(&self) -> Option<(OpId, u64)> {
        match self {
            Self::Write { op, span, .. } => Some((*op, span.len())),
            Self::Sync { .. } | Self::Unrelated => None,
        }
    }
}

impl SyscallRecorder {
    pub(super) fn enter_submit(
        &mut self,
        tracee: Tracee,
        context: u64,
        count: u64,
        list: u64,
    ) -> Result<Option<PendingAio>> {
        let begun = self.begun_syncs.remove(&tracee.0);
        let Some(ring) = AioRing::open(tracee, context)? else { return Ok(None) };
        let mut submissions = self.decode_iocbs(tracee, count, list)?;
        if let Some(begun) = begun {
            for iocb in &mut submissions {
                if let Some(AioRequest::Sync { change, began }) = &mut iocb.request {
                    *began = begun.start_of(change);
                }
            }
        }
        let id = (tracee.leader()?, context);
        self.rings.entry(id).or_insert(ring).begin_submit();
        Ok(Some(PendingAio::Submit(id, submissions)))
    }

    /// Decodes the `count` requests whose addresses are at `list`, as far as they can be read.
    fn decode_iocbs(&mut self, tracee: Tracee, count: u64, list: u64) -> Result<Vec<DecodedIocb>> {
        let mut submissions = Vec::new();
        for (address, iocb) in tracee.iocbs(list, count)? {
            let [data, .., flags_and_eventfd] = iocb;
            submissions.push(DecodedIocb {
                tag: AioCompletionKey { address, data },
                eventfd: (flags_and_eventfd & IOCB_FLAG_RESFD != 0)
                    .then_some((flags_and_eventfd >> 32) as i32),
                request: self.decode_request(tracee, iocb)?,
            });
        }
        Ok(submissions)
    }

    pub(super) fn enter_destroy(&self, tracee: Tracee, context: u64) -> Result<Option<PendingAio>> {
        let id = (tracee.leader()?, context);
        Ok(self.rings.contains_key(&id).then_some(PendingAio::Destroy(id)))
    }

    /// What the request `iocb` will do to the data directory.
    fn decode_request(&mut self, tracee: Tracee, iocb: [u64; 8]) -> Result<Option<AioRequest>> {
        let Some(call @ (Call::Write { fd, .. } | Call::Sync { fd, .. })) = decode_iocb(iocb)
        else {
            return Ok(None);
        };
        let Some(metadata) = tracee.stat_fd(fd)? else { return Ok(None) };
        let Some(inode) = self.log.inode(&metadata) else {
            self.outside.record_write(&metadata, &tracee.fd_path(fd), false);
            return Ok(None);
        };
        self.log_stores(None)?;
        if let Call::Sync { scope, .. } = call {
            return Ok(Some(AioRequest::Sync {
                change: Change::Sync { inode, scope },
                began: None,
            }));
        }
        let Call::Write { source, offset, flags, .. } = call else { return Ok(None) };
        let data = if_exists(tracee.read_buffer(source, MAX_RW_COUNT))?;
        let write = self.write_target(tracee, fd, inode, offset, flags)?.zip(data);
        // The log cannot hold a write past `MAX_FILE_BYTES`. If it succeeds, verification fails.
        let fits = |(to, data): &(WriteTarget, Vec<u8>)| {
            metadata.is_file() && ByteSpan::at(to.offset, data.len() as u64).end <= MAX_FILE_BYTES
        };
        Ok(write.filter(fits).map(|(to, data)| AioRequest::Write { to, data }))
    }

    /// Logs what an `io_submit` or an `io_destroy` did, whether or not it succeeded.
    pub(super) fn exit_aio(&mut self, exit: CallExit, pending: PendingAio) -> Result<()> {
        let (id, submissions) = match pending {
            PendingAio::Submit(id, submissions) => (id, submissions),
            PendingAio::Destroy(id) => {
                self.end_rings(|other| other == id && exit.registers.result == 0);
                return Ok(());
            }
        };
        let accepted = usize::try_from(exit.registers.result).unwrap_or(0);
        let (mut known_origin, mut requests) = (None, Vec::new());
        for DecodedIocb { tag, eventfd, request } in submissions.into_iter().take(accepted) {
            let in_flight = match request {
                Some(request) => {
                    let origin = match known_origin {
                        Some(origin) => origin,
                        None => *known_origin.insert(self.origin(exit)?),
                    };
                    if let AioRequest::Sync { change, began: None } = &request {
                        let start = self.sync_start_origin(exit.tracee)?;
                        self.log.start_sync(change, start);
                    }
                    self.log_submission(request, origin)?
                }
                None => InFlightAio::Unrelated,
            };
            requests.push((tag, eventfd, in_flight));
        }
        if let Some(ring) = self.rings.get_mut(&id) {
            ring.end_submit(requests);
        }
        // Buffered writes, and most writes that fail, have already completed.
        self.poll_aio()
    }

    fn log_submission(&mut self, request: AioRequest, origin: CallOrigin) -> Result<InFlightAio> {
        let now = self.log.now();
        let (to, data) = match request {
            AioRequest::Sync { change, began } => {
                return Ok(InFlightAio::Sync { change, began: began.unwrap_or(now), origin });
            }
            AioRequest::Write { to, data } => (to, data),
        };
        let WriteTarget { inode, synced, atomicity, .. } = to;
        // An earlier request of the same call may have moved the end of the file.
        let offset = if to.appends { self.log.size(inode) } else { to.offset };
        let logged = self.log.write(inode, offset, &data, origin)?;
        (logged.ended, logged.atomicity) = (CrashPoint::NEVER, atomicity);
        let span = ByteSpan::at(offset, data.len() as u64);
        Ok(InFlightAio::Write { op: OpId(now.0), inode, span, synced, origin })
    }

    /// Logs the completions that the kernel has posted, or the program has collected, since the
    /// last poll.
    pub(super) fn poll_aio(&mut self) -> Result<()> {
        let (mut completed, mut collected) = (Vec::new(), Vec::new());
        for (&(leader, _), ring) in &mut self.rings {
            ring.update(leader, &self.tasks)?;
            completed.extend(ring.take_results());
            collected.extend(ring.take_collected());
        }
        self.rings.retain(|_, ring| !ring.is_idle());
        self.shorten_writes(&completed)?;
        // Every collected write must end before any collected sync is logged.
        for (op, _) in collected.iter().filter_map(|(in_flight, _)| in_flight.as_write()) {
            self.log.end_now(op)?;
        }
        for (in_flight, result) in collected {
            self.log_collected(in_flight, result)?;
        }
        Ok(())
    }

    /// Corrects the log for the `completed` writes that failed or were short.
    fn shorten_writes(&mut self, completed: &[(InFlightAio, i64)]) -> Result<()> {
        let mut short = Vec::new();
        for (in_flight, result) in completed {
            let written = u64::try_from(*result).unwrap_or(0);
            if let Some((op, len)) = in_flight.as_write()
                && written < len
            {
                short.push((op, written));
            }
        }
        let Some(first) = short.iter().map(|(op, _)| *op).min() else { return Ok(()) };
        let unconfirmed = self.rings.values().flat_map(AioRing::without_results);
        let oldest =
            unconfirmed.filter_map(InFlightAio::as_write).map(|(op, _)| op).fold(first, Ord::min);
        self.log.shorten_writes(&short, oldest)
    }

    /// Logs a collected request as a sync, if it was one or was a synchronous write.
    pub(super) fn log_collected(&mut self, in_flight: InFlightAio, result: i64) -> Result<()> {
        match in_flight {
            InFlightAio::Sync { change, began, origin } => {
                self.log_sync(change, began, result, origin)
            }
            InFlightAio::Write { op, inode, span, synced: true, origin } => {
                let span = u64::try_from(result).map_or(span, |len| ByteSpan::at(span.start, len));
                // The kernel may have synced before a later write to the range, so the sync must
                // not cover that write.
                let is_overwritten = self.log.ops_since(op.after()).iter().any(|later| {
                    matches!(&later.change, Change::Write { inode: file, offset, data }
                        if *file == inode
                            && ByteSpan::at(*offset, data.len() as u64).overlap(span).is_some())
                });
                let began = if is_overwritten { op.after() } else { self.log.now() };
                if is_overwritten {
                    self.log.set_ended(op, began);
                }
                let change = Change::Sync { inode, scope: SyncScope::Range(span) };
                self.log_sync(change, began, result, origin)
            }
            InFlightAio::Write { .. } | InFlightAio::Unrelated => Ok(()),
        }
    }

    /// Ends the writes of the `chosen` rings, which the kernel has waited for. Their syncs are
    /// ignored, because the program never learned whether they succeeded.
    pub(super) fn end_rings(&mut self, chosen: impl Fn(RingId) -> bool) {
        for (_, ring) in self.rings.extract_if(|id, _| chosen(*id)) {
            for (op, _) in ring.in_flight().filter_map(InFlightAio::as_write) {
                self.log.set_ended(op, self.log.now());
            }
        }
    }
}
