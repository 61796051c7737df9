//! Follows the completions of one AIO context.
//!
//! The kernel posts each completion at the tail of a ring in the program's memory. The program
//! collects it by moving the ring's head, with or without a system call, or by reading the eventfd
//! that the request named.

use std::collections::{HashMap, HashSet, VecDeque};
use std::{fs, io};

use brownout_sys::ptrace::Tid;

use super::InFlight;
use crate::tracee::{Tracee, found};

/// The size of `struct aio_ring`'s header, and of each `struct io_event` after it.
const SLOT_BYTES: u64 = 32;

/// All that a completion says about which request it is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tag {
    /// The address of the `struct iocb`.
    pub(super) address: u64,
    /// Its `aio_data`.
    pub(super) data: u64,
}

/// The requests in flight that have one tag.
///
/// `io_submit` copies a request, so a program may submit the same one again at once. Neither the
/// program nor we can tell their completions apart, so none ends until all have been collected.
#[derive(Default)]
struct Group {
    requests: Vec<InFlight>,
    eventfd: Option<i32>,
    /// The results that have been posted. The first `paired` are in the order of `requests`.
    results: Vec<i64>,
    paired: usize,
    collected: usize,
}

impl Group {
    /// Once every request has a result, pairs them, and returns the new pairs.
    fn pair(&mut self) -> Vec<(InFlight, i64)> {
        if self.results.len() < self.requests.len() {
            return Vec::new();
        }
        let (requests, results) = (&self.requests[self.paired..], &mut self.results[self.paired..]);
        // They need not complete in order, so a write takes the result that is its own length.
        let fits = |index: usize, result: i64| {
            let write = requests.get(index).and_then(InFlight::write);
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

/// The start of `struct aio_ring`.
#[derive(Clone, Copy)]
struct Header {
    slots: u32,
    head: u32,
    tail: u32,
}

impl Header {
    fn read(tracee: Tracee, address: u64) -> io::Result<Option<Self>> {
        let header = found(tracee.words(address))?.map(|[id_and_slots, head_and_tail]| Self {
            slots: (id_and_slots >> 32) as u32,
            head: head_and_tail as u32,
            tail: (head_and_tail >> 32) as u32,
        });
        Ok(header.filter(|header| header.head < header.slots && header.tail < header.slots))
    }

    /// The slots from `first` up to `end`, round the ring.
    fn slots_between(self, first: u32, end: u32) -> impl Iterator<Item = u32> {
        (first..self.slots).chain(0..first).take_while(move |&slot| slot != end)
    }
}

pub(super) struct Ring {
    address: u64,
    /// A thread through which the process's memory can be read. Its leader may have exited.
    reader: Tracee,
    /// The header as of the last look.
    seen: Header,
    groups: HashMap<Tag, Group>,
    /// The slot and the tag of each completion that is posted and not collected, oldest first.
    uncollected: VecDeque<(u32, Tag)>,
    /// How many calls of `io_submit` are under way. Their completions can be posted already.
    submitting: u32,
}

impl Ring {
    /// The ring that `tracee` has at `address`, if there is one.
    pub(super) fn open(tracee: Tracee, address: u64) -> io::Result<Option<Self>> {
        Ok(Header::read(tracee, address)?.map(|seen| Self {
            address,
            reader: tracee,
            seen,
            groups: HashMap::new(),
            uncollected: VecDeque::new(),
            submitting: 0,
        }))
    }

    pub(super) fn begin_submit(&mut self) {
        self.submitting += 1;
    }

    /// Adds the requests that the kernel accepted, each with its tag and its eventfd.
    pub(super) fn end_submit(&mut self, accepted: Vec<(Tag, Option<i32>, InFlight)>) {
        self.submitting = self.submitting.saturating_sub(1);
        for (tag, eventfd, request) in accepted {
            let group = self.groups.entry(tag).or_default();
            group.requests.push(request);
            group.eventfd = eventfd;
        }
    }

    /// Whether there is nothing left to follow.
    pub(super) fn is_idle(&self) -> bool {
        self.submitting == 0 && self.in_flight().next().is_none()
    }

    pub(super) fn in_flight(&self) -> impl Iterator<Item = &InFlight> {
        self.groups.values().flat_map(|group| &group.requests)
    }

    /// The requests whose results [`Self::take_results`] has not given yet.
    pub(super) fn without_results(&self) -> impl Iterator<Item = &InFlight> {
        self.groups.values().flat_map(|group| &group.requests[group.paired..])
    }

    /// The requests whose results have become known since the last call, with those results.
    pub(super) fn take_results(&mut self) -> Vec<(InFlight, i64)> {
        self.groups.values_mut().flat_map(Group::pair).collect()
    }

    /// Removes the requests that the program knows to be complete, and returns them with their
    /// results in the order that they were submitted.
    pub(super) fn take_collected(&mut self) -> Vec<(InFlight, i64)> {
        let groups = self.groups.extract_if(|_, group| group.is_collected());
        let mut collected: Vec<(InFlight, i64)> =
            groups.flat_map(|(_, group)| group.requests.into_iter().zip(group.results)).collect();
        collected.sort_by_key(|(request, _)| match request {
            InFlight::Write { op, .. } => Some(op.before()),
            InFlight::Sync { began, .. } => Some(*began),
            InFlight::Unrelated => None,
        });
        collected
    }

    /// Reads what has happened since the last look. The ring belongs to the process of `leader`,
    /// whose threads are among `threads`.
    pub(super) fn update(&mut self, leader: Tid, threads: &HashSet<Tid>) -> io::Result<()> {
        let Some(header) = self.read_header(leader, threads)? else { return Ok(()) };
        for slot in header.slots_between(self.seen.tail, header.tail) {
            let event = self.address + SLOT_BYTES * (1 + u64::from(slot));
            // The thread was killed just now. The next look resumes here through another.
            let Some([data, address, result]) = found(self.reader.words(event))? else {
                return Ok(());
            };
            let tag = Tag { address, data };
            self.groups.entry(tag).or_default().results.push(result as i64);
            self.uncollected.push_back((slot, tag));
            self.seen.tail = (slot + 1) % header.slots;
        }
        for slot in header.slots_between(self.seen.head, header.head) {
            if self.uncollected.front().is_some_and(|&(oldest, _)| oldest == slot) {
                self.collect(0);
            }
        }
        self.seen.head = header.head;
        self.collect_by_eventfd()
    }

    fn read_header(&mut self, leader: Tid, threads: &HashSet<Tid>) -> io::Result<Option<Header>> {
        let is_ours = |header: &Header| header.slots == self.seen.slots;
        if threads.contains(&self.reader.0)
            && let Some(header) = Header::read(self.reader, self.address)?.filter(is_ours)
        {
            return Ok(Some(header));
        }
        for thread in threads.iter().copied().map(Tracee) {
            if thread.leader()? == leader
                && let Some(header) = Header::read(thread, self.address)?.filter(is_ours)
            {
                self.reader = thread;
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    /// Notes that the program has collected the completion at `index` of `uncollected`.
    fn collect(&mut self, index: usize) {
        let tag = self.uncollected.remove(index).map(|(_, tag)| tag);
        if let Some(group) = tag.and_then(|tag| self.groups.get_mut(&tag)) {
            group.collected += 1;
        }
    }

    /// An eventfd counts the completions that the program has not read yet. Those are the newest,
    /// so the program has heard of all before them.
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

/// The counter of the eventfd `fd`. It is 0 if the program has finished with it and closed it.
fn eventfd_count(tracee: Tracee, fd: i32) -> io::Result<u64> {
    let info = found(fs::read(tracee.proc(format_args!("fdinfo/{fd}"))))?.unwrap_or_default();
    let info = String::from_utf8_lossy(&info);
    let Some(count) = info.lines().find_map(|line| line.strip_prefix("eventfd-count:")) else {
        return Ok(0);
    };
    u64::from_str_radix(count.trim(), 16).map_err(io::Error::other)
}
