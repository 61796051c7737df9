//! Linux's native asynchronous I/O.
//!
//! A write is logged when it is submitted, and is shortened if its completion says that it wrote
//! less. It ends, so that a later sync covers it, once the program can know that it is done:
//!
//! - when the program collects the completion, as [`ring`] describes;
//! - when `io_destroy` returns, or the process exits or executes another program. The kernel waits
//!   for every request first.

mod ring;

use std::collections::HashMap;

use brownout_model::{Change, Inode, MAX_FILE_BYTES, OpId, Point, Span, SyncScope};
use brownout_sys::ptrace::Tid;

use self::ring::{Ring, Tag};
use super::data::Destination;
use super::{Observer, Return};
use crate::RecordError;
use crate::calls::Source;
use crate::log::Caller;
use crate::tracee::{Tracee, found};

const PWRITE: u16 = 1;
const FSYNC: u16 = 2;
const FDSYNC: u16 = 3;
const PWRITEV: u16 = 8;
/// `IOCB_FLAG_RESFD`: the completion also signals an eventfd.
const SIGNALS_EVENTFD: u64 = 1;
/// The kernel's default for `fs.aio-max-nr`. No one call submits more.
const MOST_REQUESTS: u64 = 65_536;
/// The most that one write can move.
const MOST_BYTES: u64 = 0x7fff_f000;

/// A process's leader, and the address of one of its rings.
type RingId = (Tid, u64);

/// What a request will do to the data directory.
enum Request {
    Write { to: Destination, data: Vec<u8> },
    Sync(Change),
}

/// One `struct iocb`. Those that leave the data directory alone are followed too, so that their
/// completions are not taken for those of other requests.
pub(crate) struct Submission {
    tag: Tag,
    eventfd: Option<i32>,
    request: Option<Request>,
}

pub(crate) enum Intent {
    Submit(RingId, Vec<Submission>),
    Destroy(RingId),
}

impl Intent {
    /// Whether the call writes or syncs a file of the data directory.
    pub(super) fn concerns_data(&self) -> bool {
        matches!(self, Self::Submit(_, all) if all.iter().any(|one| one.request.is_some()))
    }
}

/// A request that has been submitted and has not ended.
#[derive(Clone)]
enum InFlight {
    Write { op: OpId, inode: Inode, span: Span, synced: bool, caller: Caller },
    Sync { change: Change, began: Point, caller: Caller },
    Unrelated,
}

impl InFlight {
    /// The operation and the length of a write.
    fn write(&self) -> Option<(OpId, u64)> {
        match self {
            Self::Write { op, span, .. } => Some((*op, span.len())),
            Self::Sync { .. } | Self::Unrelated => None,
        }
    }
}

/// The rings that have requests in flight.
#[derive(Default)]
pub(super) struct Rings(HashMap<RingId, Ring>);

impl Observer {
    pub(super) fn enter_submit(
        &mut self,
        tracee: Tracee,
        context: u64,
        count: u64,
        list: u64,
    ) -> Result<Option<Intent>, RecordError> {
        let Some(ring) = Ring::open(tracee, context)? else { return Ok(None) };
        let mut submissions = Vec::new();
        for position in 0..count.min(MOST_REQUESTS) {
            let Some([address]) = found(tracee.words(list.wrapping_add(8 * position)))? else {
                break;
            };
            let Some(iocb) = found(tracee.words::<8>(address))? else { break };
            let [data, .., flags_and_eventfd] = iocb;
            submissions.push(Submission {
                tag: Tag { address, data },
                eventfd: (flags_and_eventfd & SIGNALS_EVENTFD != 0)
                    .then_some((flags_and_eventfd >> 32) as i32),
                request: self.request(tracee, iocb)?,
            });
        }
        let id = (tracee.leader()?, context);
        self.rings.0.entry(id).or_insert(ring).begin_submit();
        Ok(Some(Intent::Submit(id, submissions)))
    }

    pub(super) fn enter_destroy(
        &self,
        tracee: Tracee,
        context: u64,
    ) -> Result<Option<Intent>, RecordError> {
        let id = (tracee.leader()?, context);
        Ok(self.rings.0.contains_key(&id).then_some(Intent::Destroy(id)))
    }

    /// Decodes a `struct iocb` of a little-endian machine.
    fn request(&mut self, tracee: Tracee, iocb: [u64; 8]) -> Result<Option<Request>, RecordError> {
        let [_, key_and_flags, opcode_and_fd, pointer, len, offset, ..] = iocb;
        let (flags, opcode, fd) =
            ((key_and_flags >> 32) as i32, opcode_and_fd as u16, (opcode_and_fd >> 32) as i32);
        if ![PWRITE, PWRITEV, FSYNC, FDSYNC].contains(&opcode) {
            return Ok(None);
        }
        let Some(metadata) = tracee.stat_descriptor(fd)? else { return Ok(None) };
        let Some(inode) = self.log.inode(&metadata) else {
            self.outside.written(&metadata, &tracee.descriptor(fd), false);
            return Ok(None);
        };
        self.note_stores(None)?;
        let source = match opcode {
            FSYNC | FDSYNC => {
                let scope = if opcode == FSYNC { SyncScope::Full } else { SyncScope::Data };
                return Ok(Some(Request::Sync(Change::Sync { inode, scope })));
            }
            PWRITE => Source::Buffer { pointer, len },
            _ => Source::Vector { pointer, count: len },
        };
        let data = found(tracee.gather(source, MOST_BYTES))?;
        let write = self.destination(tracee, fd, inode, Some(offset), flags)?.zip(data);
        // The log cannot hold a write that far out. It will fail, or else the proof will.
        let fits = |(to, data): &(Destination, Vec<u8>)| {
            metadata.is_file() && Span::at(to.offset, data.len() as u64).end <= MAX_FILE_BYTES
        };
        Ok(write.filter(fits).map(|(to, data)| Request::Write { to, data }))
    }

    /// Logs what an `io_submit` or an `io_destroy` did, whether or not it succeeded.
    pub(super) fn leave_aio(&mut self, done: Return, intent: Intent) -> Result<(), RecordError> {
        let (id, submissions) = match intent {
            Intent::Submit(id, submissions) => (id, submissions),
            Intent::Destroy(id) => {
                self.end_rings(|other| other == id && done.registers.result == 0);
                return Ok(());
            }
        };
        let accepted = usize::try_from(done.registers.result).unwrap_or(0);
        let (mut known_caller, mut flights) = (None, Vec::new());
        for Submission { tag, eventfd, request } in submissions.into_iter().take(accepted) {
            let flight = match request {
                Some(request) => {
                    let caller = known_caller.map_or_else(|| self.caller(done, done.call), Ok)?;
                    known_caller = Some(caller);
                    self.submit(request, caller)?
                }
                None => InFlight::Unrelated,
            };
            flights.push((tag, eventfd, flight));
        }
        if let Some(ring) = self.rings.0.get_mut(&id) {
            ring.end_submit(flights);
        }
        // Buffered writes, and most that fail, have completed already.
        self.note_reaped()
    }

    fn submit(&mut self, request: Request, caller: Caller) -> Result<InFlight, RecordError> {
        let began = self.log.now();
        let (to, data) = match request {
            Request::Sync(change) => return Ok(InFlight::Sync { change, began, caller }),
            Request::Write { to, data } => (to, data),
        };
        let Destination { inode, synced, atomicity, .. } = to;
        // An earlier request of the same call may have moved the end of the file.
        let offset = if to.appends { self.log.size(inode) } else { to.offset };
        let logged = self.log.write(inode, offset, &data, caller)?;
        (logged.ended, logged.atomicity) = (Point::NEVER, atomicity);
        let span = Span::at(offset, data.len() as u64);
        Ok(InFlight::Write { op: OpId(began.0), inode, span, synced, caller })
    }

    /// Takes in the completions that have been posted, and those that have been collected, since
    /// the last look.
    pub(super) fn note_reaped(&mut self) -> Result<(), RecordError> {
        let (mut completed, mut collected) = (Vec::new(), Vec::new());
        for (&(leader, _), ring) in &mut self.rings.0 {
            ring.update(leader, &self.threads)?;
            completed.extend(ring.take_results());
            collected.extend(ring.take_collected());
        }
        self.rings.0.retain(|_, ring| !ring.is_idle());
        self.shorten_writes(&completed)?;
        // Every write ends before any of the syncs is logged.
        for (op, _) in collected.iter().filter_map(|(flight, _)| flight.write()) {
            self.log.end(op, self.log.now());
        }
        collected.into_iter().try_for_each(|(flight, result)| self.log_sync(flight, result))
    }

    /// Corrects the log for those of the `completed` writes that failed or were short.
    fn shorten_writes(&mut self, completed: &[(InFlight, i64)]) -> Result<(), RecordError> {
        let short: Vec<(OpId, u64)> = (completed.iter())
            .filter_map(|(flight, result)| {
                let ((op, len), written) = (flight.write()?, u64::try_from(*result).unwrap_or(0));
                (written < len).then_some((op, written))
            })
            .collect();
        let Some(first) = short.iter().map(|(op, _)| *op).min() else { return Ok(()) };
        let unconfirmed = self.rings.0.values().flat_map(Ring::without_results);
        let oldest =
            unconfirmed.filter_map(InFlight::write).map(|(op, _)| op).fold(first, Ord::min);
        self.log.shorten_writes(&short, oldest)
    }

    /// Logs the sync that a collected request amounts to, if any.
    fn log_sync(&mut self, flight: InFlight, result: i64) -> Result<(), RecordError> {
        match flight {
            InFlight::Sync { change, began, caller } => self.synced(change, began, result, caller),
            InFlight::Write { op, inode, span, synced: true, caller } => {
                let span = u64::try_from(result).map_or(span, |len| Span::at(span.start, len));
                // The kernel may have synced before another write to the range, so the sync must
                // not cover that one.
                let is_overwritten = self.log.ops_since(op.after()).iter().any(|later| {
                    matches!(&later.change, Change::Write { inode: file, offset, data }
                        if *file == inode
                            && Span::at(*offset, data.len() as u64).overlap(span).is_some())
                });
                let began = if is_overwritten { op.after() } else { self.log.now() };
                if is_overwritten {
                    self.log.end(op, began);
                }
                let change = Change::Sync { inode, scope: SyncScope::Range(span) };
                self.synced(change, began, result, caller)
            }
            InFlight::Write { .. } | InFlight::Unrelated => Ok(()),
        }
    }

    /// Ends the writes of a process that has exited or executed another program.
    pub(super) fn end_requests_of(&mut self, process: Tid) {
        self.end_rings(|(leader, _)| leader == process);
    }

    /// Ends the writes of the `chosen` rings, which the kernel has waited for. Their syncs count
    /// for nothing, because the program never learned whether they succeeded.
    fn end_rings(&mut self, chosen: impl Fn(RingId) -> bool) {
        for (_, ring) in self.rings.0.extract_if(|id, _| chosen(*id)) {
            for (op, _) in ring.in_flight().filter_map(InFlight::write) {
                self.log.end(op, self.log.now());
            }
        }
    }
}
