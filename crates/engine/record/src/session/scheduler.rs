//! Keeps tasks paused while the other tasks make progress, as the session's schedule asks.
//!
//! A paused task is left in its ptrace stop. Only the clock of the task that is next in the
//! schedule's order runs. That task continues when no other task can make progress without it, or
//! when it has used its granted time. Time counts against that grant only while the other tasks
//! sleep or use a processor, so they get as far on a busy machine as on an idle one.
//!
//! The completion of an asynchronous sync is paused in the same way, while its task runs on.
//!
//! A hold is *useful* if it lasts for the schedule's [useful time](crate::Schedule::useful_hold), or until
//! the other tasks can get no further.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::time::{Duration, Instant};

use brownout_sys::ptrace::{Tid, TraceeStop};

use super::activity::{Wakeup, share_a_process};
use super::lineage::TaskTree;
use super::tasks::SharedTraceeTable;
use crate::schedule::{PauseBudget, PauseGrant, PauseKind, PausePool, TaskOrder};
use crate::sync_sites::{SiteStatus, SyncSite, SyncSiteCoverage};
use crate::tracee::Tracee;

/// The other tasks are sampled at an interval that doubles from the first of these to the second.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_micros(250);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_millis(2);
/// The interval is at least this many times the cost of a sample, which grows with the tasks.
const INTERVAL_PER_SAMPLE_COST: u32 = 3;

/// What a session's scheduler saw and did.
#[derive(Clone, Debug, Default)]
pub struct SchedulingSummary {
    /// Whether a task changed the data or acknowledged while another task could run, so that
    /// another recording may have another order.
    pub is_concurrent: bool,
    /// The longest time for which a task was paused.
    pub longest_pause: Duration,
    /// The call sites of the syncs, if the schedule tracks them.
    pub sync_sites: SyncSiteCoverage,
}

/// The ptrace stop in which a task is paused, or what is held in its place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PausedAt {
    Entry,
    Exit,
    /// The entry of an `io_submit`, whose syncs count as begun.
    Submission,
    /// An interruption of the task's wait for the completion of such a sync.
    Interrupt,
    /// The task runs, and the completion of its sync is held. The handler chose this id.
    Completion(u64),
}

struct Pause {
    tid: Tid,
    at: PausedAt,
    /// The pause with the lowest rank ends first.
    rank: u128,
    grant: PauseGrant,
    /// How much of the granted time is used.
    charged: Duration,
    began: Instant,
}

impl Pause {
    /// Whether the pause keeps `tid` in a ptrace stop.
    fn stops(&self, tid: Tid) -> bool {
        self.tid == tid && !matches!(self.at, PausedAt::Completion(_))
    }
}

/// What the tasks that are not paused were doing when they were sampled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TaskActivity {
    /// Some are busy, and have used this much processor time since the previous sample.
    Busy(Duration),
    /// All sleep, and a timer may wake one of them.
    Sleeping,
    /// All wait for another task, and have gone to sleep this many times in total.
    Blocked(u64),
    /// All wait for a child, or there are none.
    WaitingForChildren,
}

/// Pauses the tasks of one session, and decides when each continues.
pub(super) struct Scheduler<'a> {
    tasks: &'a SharedTraceeTable,
    /// False until the first program is launched, and in a session that has no schedule.
    has_schedule: bool,
    budget: PauseBudget,
    tree: TaskTree,
    /// The tasks that are known to be waiting for a child. Nothing that can wake one has happened.
    waiting_parents: HashSet<Tid>,
    is_concurrent: bool,
    pauses: Vec<Pause>,
    pause_count: u64,
    sampled_at: Instant,
    sample_interval: Duration,
    last_activity: Option<TaskActivity>,
    /// The processor time of each task that was busy in the last sample.
    cpu_times: HashMap<Tid, Duration>,
}

impl<'a> Scheduler<'a> {
    pub(super) fn new(tasks: &'a SharedTraceeTable, programs: &[Tid]) -> Self {
        Self {
            tasks,
            has_schedule: false,
            budget: PauseBudget::default(),
            tree: TaskTree::new(programs),
            waiting_parents: HashSet::new(),
            is_concurrent: false,
            pauses: Vec::new(),
            pause_count: 0,
            sampled_at: Instant::now(),
            sample_interval: MIN_SAMPLE_INTERVAL,
            last_activity: None,
            cpu_times: HashMap::new(),
        }
    }

    /// Updates what is known about the tasks for the event `stop`.
    pub(super) fn on_stop(&mut self, tid: Tid, stop: TraceeStop) {
        match stop {
            TraceeStop::SyscallEntry | TraceeStop::SyscallExit => return,
            TraceeStop::Exec if !self.has_schedule => {
                let schedule = self.tasks.table().schedule.take();
                self.has_schedule = schedule.is_some();
                self.budget = PauseBudget::new(schedule.unwrap_or_default());
            }
            TraceeStop::Spawned if self.has_schedule => {
                if let Ok(new) = tid.event_tid() {
                    self.tree.add(tid, new);
                }
            }
            TraceeStop::Exited(_) => self.tree.remove(tid),
            _ => {}
        }
        // A paused task stops again only if it has been killed, so no longer hold was possible.
        if let Some(index) = self.pauses.iter().position(|pause| pause.stops(tid))
            && let Some(site) = self.pauses.remove(index).grant.tracked_site
        {
            self.tasks.table().scheduling.sync_sites.mark(site, SiteStatus::Held);
        }
        // Every exit and every signal passes through the tracer before a parent can act on it.
        self.waiting_parents.clear();
    }

    /// Whether a call of this `kind` could be paused in the stop `at`.
    pub(super) fn may_pause(&self, kind: PauseKind, at: PausedAt) -> bool {
        let schedule = &self.budget.schedule;
        let is_at_entry = kind == PauseKind::Delay || schedule.holds_before_call;
        (at == PausedAt::Submission || is_at_entry == (at == PausedAt::Entry))
            // A site must be counted even if no time is left to hold it.
            && (self.budget.has_time_for(kind) || schedule.tracks(kind))
    }

    /// The launched tasks other than `tid`, without those that are known to wait for a child.
    fn others(&self, tid: Tid) -> Vec<Tid> {
        let is_other = |other: &Tid| *other != tid && !self.waiting_parents.contains(other);
        self.tasks.table().running().filter(is_other).collect()
    }

    /// Like [`Tracee::wakeup`], but a parent that waits for a signal is waiting for its child, as a
    /// shell's `wait` and `timeout` do.
    fn wakeup(&mut self, tid: Tid) -> io::Result<Option<Wakeup>> {
        let wakeup = match Tracee(tid).wakeup()? {
            Some(Wakeup::Signal) if self.tree.has_child(tid) => Some(Wakeup::Child),
            wakeup => wakeup,
        };
        if wakeup == Some(Wakeup::Child) {
            self.waiting_parents.insert(tid);
        }
        Ok(wakeup)
    }

    /// Whether any other task could make progress while `tid` is paused.
    pub(super) fn has_company(&mut self, tid: Tid) -> io::Result<bool> {
        for other in self.others(tid) {
            if self.wakeup(other)? != Some(Wakeup::Child) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Notes whether another task could have run while `tid` changed the data or acknowledged.
    pub(super) fn detect_concurrency(&mut self, tid: Tid) -> io::Result<()> {
        if self.is_concurrent || !self.has_schedule {
            return Ok(());
        }
        for other in self.others(tid) {
            // On a busy machine, a shell may not have begun to wait for its command yet.
            let is_starting_command = self.tree.may_descend_from(tid, other)
                && Tracee(other).status()?.is_busy
                && !share_a_process(tid, other)?;
            if !is_starting_command && self.wakeup(other)? != Some(Wakeup::Child) {
                self.is_concurrent = true;
                self.tasks.table().scheduling.is_concurrent = true;
                break;
            }
        }
        Ok(())
    }

    /// Pauses `tid` in a call from `site`, if the budget allows. Returns whether it did.
    pub(super) fn pause(&mut self, tid: Tid, kind: PauseKind, at: PausedAt, site: u64) -> bool {
        self.try_pause(tid, kind, at, site).is_some()
    }

    /// Like [`Self::pause`], but returns the time that the pause was granted.
    pub(super) fn try_pause(
        &mut self,
        tid: Tid,
        kind: PauseKind,
        at: PausedAt,
        site: u64,
    ) -> Option<PauseGrant> {
        let client = self.tasks.table().launched_client();
        let has_client = client.is_some_and(|program| self.tree.has_program(program));
        let sync_site = SyncSite { hash: site, has_client };
        if self.budget.schedule.tracks(kind) {
            let status = self.budget.schedule.status_if_missed(sync_site);
            self.tasks.table().scheduling.sync_sites.mark(sync_site, status);
        }
        let grant = self.budget.grant(kind, sync_site)?;
        self.pause_with(tid, at, site, grant);
        Some(grant)
    }

    /// Pauses `tid` for the time of `grant`, which a call from `site` got.
    pub(super) fn pause_with(&mut self, tid: Tid, at: PausedAt, site: u64, grant: PauseGrant) {
        if self.pauses.is_empty() {
            self.sampled_at = Instant::now();
        }
        self.restart_sampling();
        self.pause_count += 1;
        let rank = self.rank(tid, site);
        self.pauses.push(Pause {
            tid,
            at,
            rank,
            grant,
            charged: Duration::ZERO,
            began: Instant::now(),
        });
    }

    fn rank(&self, tid: Tid, site: u64) -> u128 {
        let schedule = &self.budget.schedule;
        let rank = match schedule.order {
            TaskOrder::LatestPause => !u128::from(self.pause_count),
            TaskOrder::OldestTask => self.tree.position(tid),
            TaskOrder::Shuffled(seed) => {
                let mut hasher = DefaultHasher::new();
                (seed, self.tree.position(tid), site).hash(&mut hasher);
                hasher.finish().into()
            }
        };
        if schedule.is_reversed { !rank } else { rank }
    }

    fn restart_sampling(&mut self) {
        (self.sample_interval, self.last_activity) = (MIN_SAMPLE_INTERVAL, None);
    }

    /// How long the tracer may wait before it calls [`Self::next_to_continue`]. `None` if no task
    /// is paused.
    pub(super) fn time_to_next_sample(&self) -> Option<Duration> {
        self.pauses.first()?;
        Some(self.sample_interval.saturating_sub(self.sampled_at.elapsed()))
    }

    /// Ends one pause if its time has come, and returns its task.
    pub(super) fn next_to_continue(&mut self) -> io::Result<Option<(Tid, PausedAt)>> {
        if self.time_to_next_sample() != Some(Duration::ZERO) {
            return Ok(None);
        }
        // A hold that makes up for a missed one ends last, so that no delay can make it useless.
        let order = |pause: &Pause| (pause.grant.pool == PausePool::MissedSites, pause.rank);
        let next =
            (0..self.pauses.len()).min_by_key(|&index| order(&self.pauses[index])).unwrap_or(0);
        let started = Instant::now();
        let activity = self.sample()?;
        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut self.sampled_at, now);
        let charged = match activity {
            TaskActivity::Busy(cpu_time) => elapsed.min(cpu_time),
            // A late sample says little about the time before it.
            _ => elapsed.min(2 * self.sample_interval.max(MAX_SAMPLE_INTERVAL)),
        };
        let pause = &mut self.pauses[next];
        pause.charged += charged;
        let is_over = pause.charged >= pause.grant.time;
        self.budget.spend(pause.grant.pool, charged, elapsed);
        // The tasks are read one by one, so one sample can miss a task that wakes another and then
        // sleeps. Two equal samples show that all of them were asleep at once.
        let is_stuck = activity == TaskActivity::WaitingForChildren
            || (matches!(activity, TaskActivity::Blocked(_))
                && self.last_activity == Some(activity));
        let max_pause = self.budget.schedule.max_pause();
        let ended = if is_stuck || is_over || self.budget.is_out_of_wall_time() {
            Some(next)
        } else {
            self.pauses.iter().position(|pause| now - pause.began >= max_pause)
        };
        let Some(ended) = ended else {
            let doubled = (2 * self.sample_interval).min(MAX_SAMPLE_INTERVAL);
            self.sample_interval = doubled.max((now - started) * INTERVAL_PER_SAMPLE_COST);
            self.last_activity = Some(activity);
            return Ok(None);
        };
        let Pause { tid, at, grant, charged, began, .. } = self.pauses.remove(ended);
        tracing::debug!(%tid, pool = ?grant.pool, is_stuck, time = ?now - began, "ending a pause");
        self.restart_sampling();
        let summary = &mut self.tasks.table().scheduling;
        summary.longest_pause = summary.longest_pause.max(now - began);
        // A delayed task could have got further, had its delay ended first.
        let is_exhausted =
            is_stuck && self.pauses.iter().all(|pause| pause.grant.kind == PauseKind::Hold);
        if let Some(site) = grant.tracked_site
            && (is_exhausted
                || charged >= self.budget.schedule.useful_hold(site)
                || now - began >= max_pause)
        {
            summary.sync_sites.mark(site, SiteStatus::Held);
        }
        Ok(Some((tid, at)))
    }

    /// Finds out what the tasks that are not paused are doing.
    fn sample(&mut self) -> io::Result<TaskActivity> {
        let mut others: Vec<Tid> = self.tasks.table().running().collect();
        others.retain(|&other| self.pauses.iter().all(|pause| !pause.stops(other)));
        let earlier = std::mem::take(&mut self.cpu_times);
        let (mut sleeps, mut used) = (0, Duration::ZERO);
        for &other in &others {
            let status = Tracee(other).status()?;
            sleeps += status.sleeps;
            if status.is_busy {
                let total = Tracee(other).cpu_time()?;
                used += total.saturating_sub(*earlier.get(&other).unwrap_or(&total));
                self.cpu_times.insert(other, total);
            }
        }
        if !self.cpu_times.is_empty() {
            return Ok(TaskActivity::Busy(used));
        }
        let mut activity = TaskActivity::WaitingForChildren;
        for other in others {
            let is_owed_completion = self.pauses.iter().any(|pause| pause.tid == other);
            match self.wakeup(other)? {
                None => return Ok(TaskActivity::Busy(Duration::ZERO)),
                Some(Wakeup::Completion) if is_owed_completion => {
                    activity = TaskActivity::Blocked(sleeps)
                }
                Some(Wakeup::Timer | Wakeup::Signal | Wakeup::Completion) => {
                    return Ok(TaskActivity::Sleeping);
                }
                Some(Wakeup::OtherTask) => activity = TaskActivity::Blocked(sleeps),
                Some(Wakeup::Child) => {}
            }
        }
        Ok(activity)
    }
}
