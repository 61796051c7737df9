//! Posts the completions of the requests that the recorder ran, as late as the program allows.
//!
//! A program that does not wait for a request then always runs ahead of it, as it can on a slow
//! disk. A held completion is posted when the thread that submitted it:
//!
//! - waits for it in `io_uring_enter`, which gets only as many completions as it asks for;
//! - blocks in another call, such as `epoll_wait`, and the rest of its process is idle too;
//! - has run for [`BUSY_TIME`] or slept for [`SLEEP_TIME`], as it does if it polls the queue.
//!
//! A thread of ours watches for the last two. All cost time, so apart from the first requests on
//! each file, completions are held only while that time is within [`FREE_DELAY`] plus a quarter of
//! the recording.
//!
//! While other tasks can run, the [schedule](crate::Schedule) also holds a sync, as it holds
//! `fsync`. Until that hold ends, none of the three posts the sync's completion, or the later ones
//! of its submission.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use brownout_sys::CompletionSender;
use brownout_sys::ptrace::Tid;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::in_flight::RequestRange;
use crate::error::Result;
use crate::session::HeldSync;
use crate::tracee::{Tracee, if_exists};
use crate::uring::UringLimit;

const BUSY_TIME: Duration = Duration::from_millis(2);
const SLEEP_TIME: Duration = Duration::from_millis(20);
/// No completion is held for longer, whatever its submitter does.
const MAX_HOLD: Duration = Duration::from_millis(500);
/// Holding is cheap while the total delay is below this time plus a quarter of the time elapsed.
const FREE_DELAY: Duration = Duration::from_millis(100);
/// The delay that is charged each time that a program must wait for a held completion.
const WAIT_COST: Duration = Duration::from_micros(50);
const WATCH_INTERVAL: Duration = Duration::from_micros(250);

/// The completion of one request.
pub(super) struct Completion {
    pub(super) user_data: u64,
    pub(super) result: i32,
    /// The requests that the program then knows to be complete: this one, and those linked before.
    pub(super) ends: RequestRange,
    /// The call site of a sync among those requests that the schedule may hold.
    pub(super) hold_site: Option<u64>,
}

/// Whether a completion is held.
pub(super) enum CompletionHold {
    /// The completion tells the program nothing about the trace.
    Never,
    WhileCheap,
    Always,
}

/// The ring that some completions belong to, and who submitted their requests.
pub(super) struct CompletionRecipient {
    pub(super) ring: u64,
    pub(super) file: Arc<OwnedFd>,
    pub(super) thread: Tid,
    /// The leader of the thread's process.
    pub(super) process: Tid,
}

/// The held completions of one submission, in order.
struct HeldBatch {
    to: CompletionRecipient,
    completions: VecDeque<Completion>,
    since: Instant,
    /// The submitter's CPU time when it was first inspected.
    cpu_time: Option<Duration>,
    /// The id of the batch's [`HeldSync`], until the schedule releases it.
    held_sync: Option<u64>,
    /// How many completions to post at that release.
    owed: usize,
}

/// What the tracer thread and the watching thread share.
struct HeldCompletions {
    sender: CompletionSender,
    batches: Vec<HeldBatch>,
    held_sync_count: u64,
    /// The requests whose completions were posted, until the recorder takes them.
    posted: Vec<RequestRange>,
    /// How many completions were posted to each ring.
    sent: HashMap<u64, u32>,
    failure: Option<io::Error>,
    started: Instant,
    /// When a program last submitted requests or waited for them.
    used_at: Instant,
    /// How much the holds have delayed the programs.
    delay: Duration,
    /// Whether the watching thread sleeps until it is notified.
    is_parked: bool,
    is_closed: bool,
}

impl HeldCompletions {
    fn send(&mut self, to: &CompletionRecipient, completion: Completion) {
        let Completion { user_data, result, ends, .. } = completion;
        self.posted.push(ends);
        let sent = self.sent.entry(to.ring).or_default();
        *sent = sent.wrapping_add(1);
        match self.sender.send(to.file.as_fd(), user_data, result) {
            // The only thread that could use the ring has exited.
            Err(error) if error.raw_os_error() == Some(libc::EOWNERDEAD) => {}
            Err(error) => self.failure = Some(error),
            Ok(()) => {}
        }
    }

    /// Posts the oldest `count` completions of the `chosen` batches, apart from held syncs.
    /// Returns how many of the `count` were not posted.
    fn post(&mut self, mut count: usize, chosen: impl Fn(&HeldBatch) -> bool) -> usize {
        let mut batches = std::mem::take(&mut self.batches);
        for batch in batches.iter_mut().filter(|batch| chosen(batch)) {
            while count > 0
                && !batch.is_at_held_sync()
                && let Some(completion) = batch.completions.pop_front()
            {
                self.send(&batch.to, completion);
                count -= 1;
            }
        }
        batches.retain(|batch| !batch.completions.is_empty());
        self.batches = batches;
        count
    }

    /// Posts the completions of each thread that seems to be waiting for them.
    fn post_awaited(&mut self) -> io::Result<()> {
        // Inspecting a thread is slow, and one that keeps calling `io_uring_enter` does not need it.
        let is_recent = |batch: &HeldBatch| batch.since.elapsed() < SLEEP_TIME;
        if self.used_at.elapsed() < WATCH_INTERVAL && self.batches.first().is_none_or(is_recent) {
            return Ok(());
        }
        let (mut seen, mut waiting) = (Vec::new(), Vec::new());
        for batch in &mut self.batches {
            if batch.since.elapsed() >= WATCH_INTERVAL
                && !batch.is_at_held_sync()
                && !seen.contains(&batch.to.thread)
            {
                seen.push(batch.to.thread);
                if batch.is_awaited()? {
                    waiting.push(batch.to.thread);
                    self.delay += batch.since.elapsed();
                }
            }
        }
        self.post(usize::MAX, |batch| waiting.contains(&batch.to.thread));
        Ok(())
    }
}

impl HeldBatch {
    /// Whether the next completion must wait for the schedule.
    fn is_at_held_sync(&self) -> bool {
        self.held_sync.is_some()
            && self.completions.front().is_some_and(|next| next.hold_site.is_some())
    }

    fn is_awaited(&mut self) -> io::Result<bool> {
        let (submitter, age) = (Tracee(self.to.thread), self.since.elapsed());
        if submitter.status()?.is_busy {
            let cpu_time = submitter.cpu_time()?;
            let busy = cpu_time.saturating_sub(*self.cpu_time.get_or_insert(cpu_time));
            // Only the clock is left if the thread has exited, or the kernel keeps no statistics.
            let limit = if cpu_time.is_zero() { SLEEP_TIME } else { MAX_HOLD };
            return Ok(busy > BUSY_TIME || age > limit);
        } else if age > SLEEP_TIME {
            return Ok(true);
        }
        let call = submitter.read_proc("syscall")?;
        let is_in = |number: &i64| call.starts_with(format!("{number} ").as_bytes());
        if call.starts_with(b"running")
            || [libc::SYS_nanosleep, libc::SYS_clock_nanosleep].iter().any(is_in)
        {
            return Ok(false);
        }
        let Some(threads) = if_exists(fs::read_dir(submitter.proc_path("task")))? else {
            return Ok(false);
        };
        for thread in threads {
            let Some(thread) = if_exists(thread)? else { return Ok(false) };
            if let Ok(tid) = thread.file_name().to_string_lossy().parse()
                && Tracee(Tid(tid)).status()?.is_busy
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

struct SharedCompletions {
    held: Mutex<HeldCompletions>,
    changed: Condvar,
}

impl SharedCompletions {
    /// The body of the watching thread.
    fn watch(&self) {
        let (mut held, mut active_at) = (self.held.lock(), Instant::now());
        while !held.is_closed {
            if !held.batches.is_empty() {
                active_at = Instant::now();
            }
            held.is_parked = active_at.elapsed() > SLEEP_TIME;
            if held.is_parked {
                self.changed.wait(&mut held);
                active_at = Instant::now();
            } else {
                self.changed.wait_for(&mut held, WATCH_INTERVAL);
            }
            if let Err(error) = held.post_awaited() {
                held.failure = Some(error);
                held.post(usize::MAX, |_| true);
            }
        }
    }
}

/// The completions that have not been posted. Its thread starts with the first of them.
#[derive(Default)]
pub(super) struct CompletionQueue(Option<(Arc<SharedCompletions>, JoinHandle<()>)>);

impl CompletionQueue {
    fn lock(&self) -> Option<MutexGuard<'_, HeldCompletions>> {
        self.0.as_ref().map(|(shared, _)| shared.held.lock())
    }

    fn start() -> io::Result<(Arc<SharedCompletions>, JoinHandle<()>)> {
        let held = HeldCompletions {
            sender: CompletionSender::new()?,
            batches: Vec::new(),
            held_sync_count: 0,
            posted: Vec::new(),
            sent: HashMap::new(),
            failure: None,
            started: Instant::now(),
            used_at: Instant::now(),
            delay: Duration::ZERO,
            is_parked: false,
            is_closed: false,
        };
        let shared =
            Arc::new(SharedCompletions { held: Mutex::new(held), changed: Condvar::new() });
        let watched = Arc::clone(&shared);
        Ok((shared, thread::Builder::new().spawn(move || watched.watch())?))
    }

    /// Adds the `completions` of one submission. `hold` says whether to hold each. If they
    /// include a sync that the schedule may hold, it is returned, and must be released later.
    pub(super) fn add(
        &mut self,
        to: CompletionRecipient,
        completions: Vec<Completion>,
        hold: impl Fn(&Completion) -> CompletionHold,
    ) -> Result<Option<HeldSync>> {
        let (shared, _) = match &mut self.0 {
            Some(running) => running,
            stopped => stopped.insert(Self::start().map_err(UringLimit::Undeliverable)?),
        };
        let mut held = shared.held.lock();
        held.used_at = Instant::now();
        let is_cheap = held.delay < FREE_DELAY + held.started.elapsed() / 4;
        let (mut later, mut is_only_for_schedule) = (VecDeque::new(), true);
        for completion in completions {
            let is_held = match hold(&completion) {
                CompletionHold::Never => false,
                // It may be linked to a completion that is held.
                CompletionHold::WhileCheap if !is_cheap => {
                    completion.hold_site.is_some() || !later.is_empty()
                }
                CompletionHold::WhileCheap | CompletionHold::Always => {
                    is_only_for_schedule = false;
                    true
                }
            };
            if is_held {
                later.push_back(completion);
            } else {
                held.send(&to, completion);
            }
        }
        let mut sync = None;
        if let Some(site) = later.iter().find_map(|completion| completion.hold_site) {
            held.held_sync_count += 1;
            sync = Some(HeldSync { id: held.held_sync_count, tid: to.thread, site });
        }
        if !later.is_empty() {
            held.batches.push(HeldBatch {
                to,
                completions: later,
                since: Instant::now(),
                cpu_time: None,
                held_sync: sync.as_ref().map(|sync| sync.id),
                owed: if is_only_for_schedule { usize::MAX } else { 0 },
            });
            if held.is_parked {
                shared.changed.notify_one();
            }
        }
        Ok(sync)
    }

    /// Ends the schedule's hold of the sync `id`, and posts the completions that were waited for.
    pub(super) fn release_sync(&self, id: u64) {
        let Some(mut held) = self.lock() else { return };
        let Some(index) = held.batches.iter().position(|batch| batch.held_sync == Some(id)) else {
            return;
        };
        let mut batch = held.batches.remove(index);
        let count = batch.owed.min(batch.completions.len());
        for completion in batch.completions.drain(..count) {
            held.send(&batch.to, completion);
        }
        if !batch.completions.is_empty() {
            // The submitter may still run ahead of the rest.
            (batch.held_sync, batch.since, batch.cpu_time) = (None, Instant::now(), None);
            held.batches.insert(index, batch);
        }
    }

    /// Posts the oldest `count` completions that `submitter` is owed on `ring`.
    pub(super) fn post(&self, ring: u64, submitter: Tid, count: u32) {
        if let Some(mut held) = self.lock().filter(|held| count > 0 && !held.batches.is_empty()) {
            held.used_at = Instant::now();
            held.delay += WAIT_COST;
            let is_own = |batch: &HeldBatch| batch.to.ring == ring && batch.to.thread == submitter;
            let missing = held.post(count as usize, is_own);
            for batch in held.batches.iter_mut().filter(|batch| is_own(batch)) {
                batch.owed = batch.owed.max(missing);
            }
        }
    }

    /// Posts every completion of `ring`, even that of a held sync.
    pub(super) fn post_all(&self, ring: u64) {
        if let Some(mut held) = self.lock() {
            for batch in held.batches.iter_mut().filter(|batch| batch.to.ring == ring) {
                batch.held_sync = None;
            }
            held.post(usize::MAX, |batch| batch.to.ring == ring);
        }
    }

    /// Drops the completions that the process of `leader` is owed, because it is gone.
    pub(super) fn discard(&self, leader: Tid) {
        if let Some(mut held) = self.lock() {
            held.batches.retain(|batch| batch.to.process != leader);
        }
    }

    /// Whether a completion with `user_data` is held for `ring`.
    pub(super) fn holds(&self, ring: u64, user_data: u64) -> bool {
        let Some(held) = self.lock() else { return false };
        let batches = held.batches.iter().filter(|batch| batch.to.ring == ring);
        batches.flat_map(|batch| &batch.completions).any(|one| one.user_data == user_data)
    }

    /// How many completions have been posted to `ring`.
    pub(super) fn sent_count(&self, ring: u64) -> u32 {
        self.lock().and_then(|held| held.sent.get(&ring).copied()).unwrap_or(0)
    }

    /// The requests whose completions were posted since the last call.
    pub(super) fn take_posted(&self) -> Result<Vec<RequestRange>> {
        let Some(mut held) = self.lock() else { return Ok(Vec::new()) };
        match held.failure.take() {
            Some(error) => UringLimit::Undeliverable(error).fail(),
            None => Ok(std::mem::take(&mut held.posted)),
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if let Some((shared, thread)) = self.0.take() {
            shared.held.lock().is_closed = true;
            shared.changed.notify_one();
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
    }
}
