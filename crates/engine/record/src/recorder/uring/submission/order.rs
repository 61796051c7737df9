//! Decides when an entry may start, by following the links and drains of its submission.

use std::io;
use std::time::Instant;

use super::{MAX_WAIT, QueuedSqe, Submission, SubmissionStep, SubmitterAction, steps};
use crate::error::Result;
use crate::recorder::uring::PendingUring;
use crate::recorder::uring::completions::Completion;
use crate::recorder::uring::requests::{RequestExecutor, RequestResult};
use crate::recorder::{CallExit, SyscallRecorder};
use crate::tracee::Tracee;
use crate::uring::{Sqe, SqeOperation, UringLimit};

/// What the next entry is linked to.
#[derive(Clone, Copy)]
pub(super) enum LinkState {
    /// Nothing: the entry starts a chain.
    None,
    /// Requests that have completed.
    Completed,
    /// The request `sqe`, which the kernel has not seen yet. The entry `last` holds the link, and is
    /// either that request or its timeout.
    Kernel { sqe: Sqe, last: QueuedSqe },
    /// A request that failed, so the entry is cancelled. It has a completion unless `is_silent`.
    Broken { is_silent: bool },
    /// The chain has an invalid entry. The kernel gets all of it, and runs none of it.
    Refused,
}

impl Submission {
    /// Records how the request `sqe` ended. `is_posted` means that the kernel posted its completion.
    pub(super) fn complete(&mut self, sqe: Sqe, outcome: RequestResult, is_posted: bool) {
        let RequestResult { result, has_failed } = outcome;
        let ends = (self.ring.id, self.chain_start)..=self.next_id();
        let is_silent = match self.link {
            LinkState::Broken { is_silent } => is_silent,
            _ => sqe.skips_success() && !has_failed,
        };
        if !is_silent && !is_posted {
            let user_data = sqe.user_data();
            self.completions.push(Completion { user_data, result, ends, hold_site: None });
        }
        let mut state = self.ring.state.borrow_mut();
        state.run_count += 1;
        state.final_tail = state.final_tail.wrapping_add(u32::from(!is_silent));
        drop(state);
        self.follow(sqe, has_failed);
    }

    /// Sets the link for the entry after `sqe`, which has completed.
    fn follow(&mut self, sqe: Sqe, has_failed: bool) {
        match self.link {
            _ if !sqe.links() => self.end_chain(),
            LinkState::Broken { .. } => {}
            _ if has_failed && !sqe.hard_links() => {
                self.link = LinkState::Broken { is_silent: sqe.skips_success() }
            }
            _ => self.link = LinkState::Completed,
        }
    }

    pub(super) fn end_chain(&mut self) {
        self.link = LinkState::None;
        // A drained chain also completes before any later request starts.
        if std::mem::take(&mut self.chain_drains) {
            self.start_drain();
        }
    }

    fn start_drain(&self) {
        let mut state = self.ring.state.borrow_mut();
        state.drain_tail = Some(state.final_tail);
    }

    fn begin_chain(&mut self) {
        self.chain_start = self.next_id().1;
        let len = self.entries.iter().take_while(|entry| entry.sqe.links()).count() + 1;
        let (mut drains, mut is_refused, mut ends_call) = (false, false, false);
        let mut refuses_drains = self.ring.state.borrow().skips_completions;
        for QueuedSqe { sqe, .. } in self.entries.iter().take(len) {
            refuses_drains |= sqe.skips_success();
            let is_invalid = sqe.is_invalid() || (sqe.drains() && refuses_drains);
            drains |= sqe.drains();
            is_refused |= is_invalid;
            ends_call = is_invalid && !sqe.links() && !self.ring.ring.submits_past_errors();
        }
        if ends_call {
            self.count -= self.entries.split_off(len).len() as u32;
        }
        if is_refused {
            self.link = LinkState::Refused;
        } else if drains && !self.chain_drains {
            self.chain_drains = true;
            self.start_drain();
        }
    }

    /// Leaves `entry` to the kernel.
    pub(super) fn pass(&mut self, tracee: Tracee, entry: QueuedSqe) -> io::Result<()> {
        let sqe = entry.sqe;
        let mut state = self.ring.state.borrow_mut();
        state.final_tail = state.final_tail.wrapping_add(u32::from(!sqe.skips_success()));
        if !matches!(self.link, LinkState::Refused) {
            for slot in sqe.opened_slots() {
                state.fixed.set_file(slot, None);
            }
        }
        // Our no-ops skip their completions, after which the kernel refuses to drain.
        let drains_itself = state.run_count > 0 && !state.skips_completions;
        drop(state);
        if sqe.drains() && drains_itself {
            self.replace(tracee, entry, sqe.without_drain())?;
        }
        match (self.link, sqe.operation()) {
            _ if !sqe.links() => self.end_chain(),
            (LinkState::Refused, _) => {}
            (LinkState::Kernel { sqe, .. }, SqeOperation::LinkTimeout) => {
                self.link = LinkState::Kernel { sqe, last: entry }
            }
            _ => self.link = LinkState::Kernel { sqe, last: entry },
        }
        self.kernel_work.push(sqe.user_data());
        self.pop_entry();
        Ok(())
    }
}

impl SyscallRecorder {
    /// Handles the first entry that is left, unless it must wait for steps, which are then added.
    pub(super) fn handle_entry(
        &mut self,
        stop: CallExit,
        submission: &mut Submission,
        entry: QueuedSqe,
    ) -> Result<SubmitterAction> {
        let (tracee, sqe, ring) = (stop.tracee, entry.sqe, submission.ring.clone());
        if matches!(submission.link, LinkState::None) {
            submission.begin_chain();
        }
        ring.state.borrow_mut().skips_completions |= sqe.skips_success();
        if matches!(submission.link, LinkState::Refused) {
            submission.pass(tracee, entry)?;
            return Ok(SubmitterAction::Continue);
        }
        let has_run_requests = ring.state.borrow().run_count > 0;
        let executor = match (submission.link, sqe.operation()) {
            (LinkState::Broken { .. }, _) | (LinkState::Completed, SqeOperation::LinkTimeout) => {
                RequestExecutor::Nobody(-libc::ECANCELED)
            }
            (LinkState::Completed, SqeOperation::Nop) => RequestExecutor::Nobody(0),
            (LinkState::None, SqeOperation::Nop) if has_run_requests && sqe.links() => {
                RequestExecutor::Nobody(0)
            }
            _ => self.executor(tracee, &ring, sqe)?,
        };
        let is_kernel = matches!(executor, RequestExecutor::Kernel);
        let starts_chain = !matches!(submission.link, LinkState::Kernel { .. });
        let obeys_drain = !is_kernel || (has_run_requests && starts_chain);
        let first_awaited = match (submission.link, &executor) {
            _ if obeys_drain && ring.state.borrow().drain_tail.is_some() => Some(0),
            (_, RequestExecutor::Nobody(_)) => None,
            (LinkState::Completed, _) => Some(submission.chain_start),
            _ => None,
        };
        // A request that waits for a sync ends that sync by starting, so its thread is held first.
        if let Some(first) = first_awaited
            && let Some(site) = self.uring.take_hold_site((ring.id, first)..=submission.next_id())
        {
            return Ok(SubmitterAction::Call(
                libc::SYS_sched_yield,
                [0; 6],
                PendingUring::Hold { site },
            ));
        }
        if obeys_drain && self.drain(tracee, submission)? {
            return Ok(SubmitterAction::Continue);
        }
        if is_kernel {
            if matches!(sqe.operation(), SqeOperation::Cancel) {
                self.post_everything(tracee, submission)?;
            } else if matches!(submission.link, LinkState::Completed) {
                self.post_chain(tracee, submission)?;
            }
            submission.pass(tracee, entry)?;
        } else if let LinkState::Kernel { sqe, last } = submission.link {
            self.await_predecessor(tracee, submission, sqe, last)?;
        } else {
            return self.run_entry(stop, submission, entry, executor);
        }
        Ok(SubmitterAction::Continue)
    }

    /// Completes every earlier request, if a drain is in effect. Returns whether that added steps.
    fn drain(&mut self, tracee: Tracee, submission: &mut Submission) -> Result<bool> {
        let ring = submission.ring.clone();
        if matches!(submission.link, LinkState::Kernel { .. }) {
            return Ok(false);
        }
        let Some(tail) = ring.state.borrow_mut().drain_tail.take() else { return Ok(false) };
        self.post_everything(tracee, submission)?;
        self.end_requests((ring.id, 0)..=(ring.id, u64::MAX))?;
        submission.began = self.log.now();
        if steps::has_reached(ring.ring.completion_tail(tracee)?, tail) {
            return Ok(false);
        }
        let deadline = Instant::now() + MAX_WAIT;
        submission
            .steps
            .extend([SubmissionStep::Submit, SubmissionStep::AwaitTail { tail, deadline }]);
        Ok(true)
    }

    /// Has the kernel run its part of a chain, which ends with the request `sqe` and the entry
    /// `last`, before the next entry.
    fn await_predecessor(
        &mut self,
        tracee: Tracee,
        submission: &mut Submission,
        sqe: Sqe,
        last: QueuedSqe,
    ) -> Result<()> {
        if sqe.skips_success() {
            return UringLimit::Feature("a link from other I/O that skips its completion").fail();
        }
        // The awaited completion is known only by its `user_data`, so no other may have that.
        let (ring, user_data) = (submission.ring.clone(), sqe.user_data());
        if submission.kernel_work.iter().filter(|&&other| other == user_data).count() > 1 {
            return UringLimit::AmbiguousLink.fail();
        }
        if submission.completions.iter().any(|other| other.user_data == user_data)
            || self.uring.completions.holds(ring.id, user_data)
        {
            self.post_everything(tracee, submission)?;
        }
        let tail = ring.ring.completion_tail(tracee)?;
        let in_transit = self.completions_in_transit(tracee, &ring)?;
        let first = tail.wrapping_add(in_transit);
        let unlinked = ring.ring.entry(tracee, last.index)?.without_link();
        submission.replace(tracee, last, unlinked)?;
        let deadline = Instant::now() + MAX_WAIT;
        if in_transit > 0 {
            submission.steps.push_back(SubmissionStep::AwaitTail { tail: first, deadline });
        }
        submission.steps.extend([
            SubmissionStep::Submit,
            SubmissionStep::AwaitRequest { sqe, first, deadline },
        ]);
        Ok(())
    }
}
