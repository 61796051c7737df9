//! Linux's native asynchronous I/O.
//!
//! A write is logged when it is submitted, and ends when the program collects its completion: only
//! then may a sync be relied on to cover it. Programs collect with or without a system call, but
//! either way the head of a ring in their memory moves, so that is what is watched.

use std::collections::HashMap;
use std::io;

use brownout_model::{Change, Point, Span, SyncScope};
use brownout_sys::ptrace::Tid;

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
/// The size of `struct aio_ring`'s header, and of each `struct io_event` after it.
const SLOT_BYTES: u64 = 32;
/// The kernel's default for `fs.aio-max-nr`. No one call submits more.
const MOST_REQUESTS: u64 = 65_536;
/// The most that one write can move.
const MOST_BYTES: u64 = 0x7fff_f000;

enum Request {
    Write { to: Destination, data: Vec<u8> },
    Sync(Change),
}

pub(crate) struct Intent {
    context: u64,
    head: u32,
    /// Each with its position in the call's list, and its address.
    requests: Vec<(u64, u64, Request)>,
}

/// A request whose completion has not been collected.
struct Flight {
    submitted: Point,
    is_write: bool,
    /// What its success amounts to, besides the write.
    sync: Option<Change>,
    caller: Caller,
}

struct Ring {
    head: u32,
    /// By the address of the request.
    flights: HashMap<u64, Flight>,
}

/// The rings that have requests in flight, by process and address.
#[derive(Default)]
pub(super) struct Rings(HashMap<(Tid, u64), Ring>);

impl Rings {
    pub(super) fn forget(&mut self, tid: Tid) {
        self.0.retain(|(leader, _), _| *leader != tid);
    }
}

/// The number of slots in the ring at `context`, and its head.
fn ring_header(tracee: Tracee, context: u64) -> io::Result<Option<(u32, u32)>> {
    Ok(found(tracee.words(context))?
        .map(|[id_and_slots, head_and_tail]| ((id_and_slots >> 32) as u32, head_and_tail as u32)))
}

impl Observer {
    pub(super) fn enter_submit(
        &mut self,
        tracee: Tracee,
        context: u64,
        count: u64,
        list: u64,
    ) -> Result<Option<Intent>, RecordError> {
        let Some((_, head)) = ring_header(tracee, context)? else { return Ok(None) };
        let mut requests = Vec::new();
        for position in 0..count.min(MOST_REQUESTS) {
            let Some([address]) = found(tracee.words(list.wrapping_add(8 * position)))? else {
                break;
            };
            // `struct iocb`, on a little-endian machine.
            let Some([_, key_and_flags, opcode_and_fd, pointer, len, offset]) =
                found(tracee.words(address))?
            else {
                break;
            };
            let (flags, opcode, fd) =
                ((key_and_flags >> 32) as i32, opcode_and_fd as u16, (opcode_and_fd >> 32) as i32);
            if ![PWRITE, PWRITEV, FSYNC, FDSYNC].contains(&opcode) {
                continue;
            }
            let Some(metadata) = tracee.stat_descriptor(fd)? else { break };
            let Some(inode) = self.log.inode(&metadata) else {
                self.outside.written(&metadata, &tracee.descriptor(fd), false);
                continue;
            };
            self.note_stores(None)?;
            let request = match opcode {
                FSYNC => Request::Sync(Change::Sync { inode, scope: SyncScope::Full }),
                FDSYNC => Request::Sync(Change::Sync { inode, scope: SyncScope::Data }),
                _ => {
                    let source = if opcode == PWRITE {
                        Source::Buffer { pointer, len }
                    } else {
                        Source::Vector { pointer, count: len }
                    };
                    let data = found(tracee.gather(source, MOST_BYTES))?;
                    let Some((to, data)) =
                        self.destination(tracee, fd, inode, Some(offset), flags)?.zip(data)
                    else {
                        continue;
                    };
                    Request::Write { to, data }
                }
            };
            requests.push((position, address, request));
        }
        Ok((!requests.is_empty()).then_some(Intent { context, head, requests }))
    }

    pub(super) fn leave_submit(
        &mut self,
        done: Return,
        Intent { context, head, requests }: Intent,
    ) -> Result<(), RecordError> {
        let (caller, leader) = (self.caller(done, done.call)?, done.tracee.leader()?);
        for (_, address, request) in
            requests.into_iter().take_while(|(position, ..)| *position < done.value())
        {
            let submitted = self.log.now();
            let flight = match request {
                Request::Sync(change) => {
                    Flight { submitted, is_write: false, sync: Some(change), caller }
                }
                Request::Write { to: Destination { inode, offset, synced }, data } => {
                    let scope = SyncScope::Range(Span::at(offset, data.len() as u64));
                    self.log.write(inode, offset, &data, caller)?.ended = Point::NEVER;
                    Flight {
                        submitted,
                        is_write: true,
                        sync: synced.then_some(Change::Sync { inode, scope }),
                        caller,
                    }
                }
            };
            let ring = self
                .rings
                .0
                .entry((leader, context))
                .or_insert_with(|| Ring { head, flights: HashMap::new() });
            ring.flights.insert(address, flight);
        }
        Ok(())
    }

    /// Ends the requests whose completions have been collected since the last look.
    pub(super) fn note_reaped(&mut self) -> Result<(), RecordError> {
        let mut reaped = Vec::new();
        for (&(leader, context), ring) in &mut self.rings.0 {
            let Some((slots, head)) = ring_header(Tracee(leader), context)?
                .filter(|(slots, head)| head < slots && ring.head < *slots)
            else {
                ring.flights.clear();
                continue;
            };
            while ring.head != head {
                let event =
                    found(Tracee(leader).words(context + SLOT_BYTES * (1 + u64::from(ring.head))))?;
                reaped.extend(event.and_then(|[_, address, result]| {
                    Some((ring.flights.remove(&address)?, result as i64))
                }));
                ring.head = (ring.head + 1) % slots;
            }
        }
        self.rings.0.retain(|_, ring| !ring.flights.is_empty());
        for (Flight { submitted, is_write, sync, caller }, result) in reaped {
            if is_write {
                self.log.end(submitted);
            }
            if let Some(change) = sync {
                self.synced(
                    change,
                    if is_write { self.log.now() } else { submitted },
                    result,
                    caller,
                )?;
            }
        }
        Ok(())
    }
}
