//! Tracks the completions of one AIO context.
//!
//! The kernel posts each completion at the tail of a ring in the program's memory. The program
//! collects it by advancing the ring's head, with or without a system call, or by reading the
//! eventfd that the request named.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;

use brownout_sys::ptrace::Tid;

use super::InFlightAio;
use crate::tracee::{Tracee, if_exists};

/// The size of `struct aio_ring`'s header, and of each `struct io_event` after it.
const SLOT_BYTES: u64 = 32;

/// The fields of a completion that identify its request.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct AioCompletionKey {
    /// The address of the `struct iocb`.
    pub(super) address: u64,
    /// The request's `aio_data`.
    pub(super) data: u64,
}

/// The in-flight requests that share one [`AioCompletionKey`].
///
/// `io_submit` copies a request, so a program may reuse the same `iocb` at once. Nobody can tell
/// such completions apart, so none of the requests ends until all have been collected.
#[derive(Default)]
struct SameTagAioRequests {
    requests: Vec<InFlightAio>,
    eventfd: Option<i32>,
    /// The posted results. The first `paired` of them are in the same order as `requests`.
    results: Vec<i64>,
    paired: usize,
    collected: usize,
}

impl SameTagAioRequests {
    /// Once every request has a result, pairs requests with results, and returns the new pairs.
    fn pair(&mut self) -> Vec<(InFlightAio, i64)> {
        if self.results.len() < self.requests.len() {
            return Vec::new();
        }
        let (requests, results) = (&self.requests[self.paired..], &mut self.results[self.paired..]);
        // Requests can complete in any order, so a write prefers a result equal to its length.
        let fits = |index: usize, result: i64| {
            let write = requests.get(index).and_then(InFlightAio::as_write);
            write.is_some_and(|(_, len)| u64::try_from(result) == Ok(len))
        };
        for index in 0..requests.len() {
            let is_free_match =
                |&other: &usize| fits(index, results[other]) && !fits(other, results[other]);
            if !fits(index, results[index])
                && let Some(other) = (0..results.len()).find(is_free_match)
            {
                results.swap(index, other);
            }
        }
        self.paired = self.requests.len();
        requests.iter().cloned().zip(results.iter().copied()).collect()
    }

    fn is_collected(&self) -> bool {
        !self.requests.is_empty() && self.collected >= self.requests.len()
    }
}

/// The fields at the start of `struct aio_ring`.
#[derive(Clone, Copy)]
struct RingHeader {
    slots: u32,
    head: u32,
    tail: u32,
}

impl RingHeader {
    fn read(tracee: Tracee, address: u64) -> io::Result<Option<Self>> {
        let header =
            if_exists(tracee.read_words(address))?.map(|[id_and_slots, head_and_tail]| Self {
                slots: (id_and_slots >> 32) as u32,
                head: head_and_tail as u32,
                tail: (head_and_tail >> 32) as u32,
            });
        Ok(header.filter(|header| header.head < header.slots && header.tail < header.slots))
    }

    /// The slots from `first` up to `end`, wrapping around the ring.
    fn slots_between(self, first: u32, end: u32) -> impl Iterator<Item = u32> {
        (first..self.slots).chain(0..first).take_while(move |&slot| slot != end)
    }
}

/// The completion ring of one AIO context, and the requests that are in flight on it.
pub(crate) struct AioRing {
    address: u64,
    /// A task through which the process's memory can be read, since its leader may have exited.
    reader: Tracee,
    /// The header as of the last update.
    last_header: RingHeader,
    groups: HashMap<AioCompletionKey, SameTagAioRequests>,
    /// The slot and tag of each completion that is posted but not collected, oldest first.
    uncollected: VecDeque<(u32, AioCompletionKey)>,
    /// How many `io_submit` calls are running. Their completions may already be posted.
    submitting: u32,
}

impl AioRing {
    /// The ring that `tracee` has at `address`, if there is one.
    pub(super) fn open(tracee: Tracee, address: u64) -> io::Result<Option<Self>> {
        Ok(RingHeader::read(tracee, address)?.map(|last_header| Self {
            address,
            reader: tracee,
            last_header,
            groups: HashMap::new(),
            uncollected: VecDeque::new(),
            submitting: 0,
        }))
    }

    pub(super) fn begin_submit(&mut self) {
        self.submitting += 1;
    }

    /// Adds the requests that the kernel accepted, each with its tag and its eventfd.
    pub(super) fn end_submit(
        &mut self,
        accepted: Vec<(AioCompletionKey, Option<i32>, InFlightAio)>,
    ) {
        self.submitting = self.submitting.saturating_sub(1);
        for (tag, eventfd, request) in accepted {
            let group = self.groups.entry(tag).or_default();
            group.requests.push(request);
            group.eventfd = eventfd;
        }
    }

    /// Whether the ring has no request in flight and no running `io_submit`.
    pub(super) fn is_idle(&self) -> bool {
        self.submitting == 0 && self.in_flight().next().is_none()
    }

    pub(super) fn in_flight(&self) -> impl Iterator<Item = &InFlightAio> {
        self.groups.values().flat_map(|group| &group.requests)
    }

    /// The requests whose results [`Self::take_results`] has not yet returned.
    pub(super) fn without_results(&self) -> impl Iterator<Item = &InFlightAio> {
        self.groups.values().flat_map(|group| &group.requests[group.paired..])
    }

    /// The requests whose results have become known since the last call, with those results.
    pub(super) fn take_results(&mut self) -> Vec<(InFlightAio, i64)> {
        self.groups.values_mut().flat_map(SameTagAioRequests::pair).collect()
    }

    /// Removes the requests that the program knows to be complete, and returns them with their
    /// results in the order that they were submitted.
    pub(super) fn take_collected(&mut self) -> Vec<(InFlightAio, i64)> {
        let groups = self.groups.extract_if(|_, group| group.is_collected());
        let mut collected: Vec<(InFlightAio, i64)> =
            groups.flat_map(|(_, group)| group.requests.into_iter().zip(group.results)).collect();
        collected.sort_by_key(|(request, _)| match request {
            InFlightAio::Write { op, .. } => Some(op.before()),
            InFlightAio::Sync { began, .. } => Some(*began),
            InFlightAio::Unrelated => None,
        });
        collected
    }

    /// Reads the completions that were posted or collected since the last update. The ring belongs
    /// to the process of `leader`, whose tasks are among `tasks`.
    pub(super) fn update(&mut self, leader: Tid, tasks: &HashSet<Tid>) -> io::Result<()> {
        let Some(header) = self.read_header(leader, tasks)? else { return Ok(()) };
        for slot in header.slots_between(self.last_header.tail, header.tail) {
            let event = self.address + SLOT_BYTES * (1 + u64::from(slot));
            // The task was just killed. The next update resumes here through another task.
            let Some([data, address, result]) = if_exists(self.reader.read_words(event))? else {
                return Ok(());
            };
            let tag = AioCompletionKey { address, data };
            self.groups.entry(tag).or_default().results.push(result as i64);
            self.uncollected.push_back((slot, tag));
            self.last_header.tail = (slot + 1) % header.slots;
        }
        for slot in header.slots_between(self.last_header.head, header.head) {
            if self.uncollected.front().is_some_and(|&(oldest, _)| oldest == slot) {
                self.collect(0);
            }
        }
        self.last_header.head = header.head;
        self.collect_by_eventfd()
    }

    fn read_header(&mut self, leader: Tid, tasks: &HashSet<Tid>) -> io::Result<Option<RingHeader>> {
        let is_ours = |header: &RingHeader| header.slots == self.last_header.slots;
        if tasks.contains(&self.reader.0)
            && let Some(header) = RingHeader::read(self.reader, self.address)?.filter(is_ours)
        {
            return Ok(Some(header));
        }
        for task in tasks.iter().copied().map(Tracee) {
            if task.leader()? == leader
                && let Some(header) = RingHeader::read(task, self.address)?.filter(is_ours)
            {
                self.reader = task;
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    /// Records that the program has collected the completion at `index` in `uncollected`.
    fn collect(&mut self, index: usize) {
        let tag = self.uncollected.remove(index).map(|(_, tag)| tag);
        if let Some(group) = tag.and_then(|tag| self.groups.get_mut(&tag)) {
            group.collected += 1;
        }
    }

    /// Collects the completions that the program has learned of through an eventfd. The eventfd
    /// counts the unread completions, which are the newest, so the program knows of all earlier
    /// ones.
    fn collect_by_eventfd(&mut self) -> io::Result<()> {
        let mut unread: HashMap<i32, u64> = HashMap::new();
        for index in (0..self.uncollected.len()).rev() {
            let group = self.groups.get(&self.uncollected[index].1);
            let Some(eventfd) = group.and_then(|group| group.eventfd) else { continue };
            let count = match unread.get(&eventfd) {
                Some(&count) => count,
                None => eventfd_count(self.reader, eventfd)?,
            };
            unread.insert(eventfd, count.saturating_sub(1));
            if count == 0 {
                self.collect(index);
            }
        }
        Ok(())
    }
}

/// The counter of the eventfd `fd`, or 0 if the program has closed it.
fn eventfd_count(tracee: Tracee, fd: i32) -> io::Result<u64> {
    let info = tracee.read_proc(format_args!("fdinfo/{fd}"))?;
    let info = String::from_utf8_lossy(&info);
    let Some(count) = info.lines().find_map(|line| line.strip_prefix("eventfd-count:")) else {
        return Ok(0);
    };
    u64::from_str_radix(count.trim(), 16).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use brownout_model::{ByteSpan, Inode, OpId, OpOriginId};

    use super::*;
    use crate::op_log::CallOrigin;

    #[test]
    fn writes_that_share_a_tag_get_the_results_that_match_their_lengths() {
        let origin = CallOrigin { call: "io_submit", id: OpOriginId(0) };
        let write = |len| InFlightAio::Write {
            op: OpId(0),
            inode: Inode(1),
            span: ByteSpan::at(0, len),
            synced: false,
            origin,
        };
        let requests = vec![write(3), write(5), write(7)];
        let mut group =
            SameTagAioRequests { requests, results: vec![7, -5], ..SameTagAioRequests::default() };
        assert!(group.pair().is_empty(), "one result is still missing");
        group.results.push(3);
        let results: Vec<i64> = group.pair().iter().map(|(_, result)| *result).collect();
        assert_eq!(results, [3, -5, 7]);
    }
}
