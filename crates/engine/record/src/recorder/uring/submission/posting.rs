//! Passes a submission's completions to the queue that holds them, and has those posted that the
//! program is about to see.

use std::io;
use std::sync::Arc;

use super::Submission;
use crate::error::Result;
use crate::recorder::SyscallRecorder;
use crate::recorder::uring::RecordedRing;
use crate::recorder::uring::completions::{Completion, CompletionHold, CompletionRecipient};
use crate::recorder::uring::in_flight::hold_of;
use crate::tracee::Tracee;
use crate::uring::EnterCall;

impl SyscallRecorder {
    /// Passes on the completions of `submission`, to be posted when the program waits for them.
    pub(super) fn hand_over(&mut self, tracee: Tracee, submission: &mut Submission) -> Result<()> {
        let (ring, mut completions) =
            (&submission.ring, std::mem::take(&mut submission.completions));
        if completions.is_empty() {
            return Ok(());
        }
        let Some(to) = self.recipient(tracee, ring)? else { return Ok(()) };
        // A wait on an `IOPOLL` ring does not block for a completion that we post.
        if !ring.ring.has_polled_completions() {
            for completion in &mut completions {
                completion.hold_site = self.uring.hold_site(completion.ends.clone());
            }
        }
        let in_flight = &self.uring.in_flight;
        let hold = |completion: &Completion| hold_of(in_flight, &completion.ends);
        let held_sync = self.uring.completions.add(to, completions, hold)?;
        self.uring.new_held_syncs.extend(held_sync);
        Ok(())
    }

    /// Where the completions go that `tracee` is about to be sent on `ring`.
    fn recipient(
        &mut self,
        tracee: Tracee,
        ring: &RecordedRing,
    ) -> io::Result<Option<CompletionRecipient>> {
        let Some(file) = &ring.ring.file else { return Ok(None) };
        // This notes the completion queue's tail before more are sent.
        self.completions_in_transit(tracee, ring)?;
        let (thread, process) = (tracee.0, self.origins.leader(tracee)?);
        Ok(Some(CompletionRecipient { ring: ring.id, file: Arc::clone(file), thread, process }))
    }

    /// A lower bound on the completions that we have posted and that are not in the queue yet. With
    /// `IORING_SETUP_DEFER_TASKRUN` they arrive only when the program next waits.
    pub(super) fn completions_in_transit(
        &self,
        tracee: Tracee,
        ring: &RecordedRing,
    ) -> io::Result<u32> {
        let sent = self.uring.completions.sent_count(ring.id);
        let tail = ring.ring.completion_tail(tracee)?;
        let delivered = &mut ring.state.borrow_mut().delivered;
        let count = sent.wrapping_sub(delivered.0).saturating_sub(tail.wrapping_sub(delivered.1));
        if count == 0 {
            *delivered = (sent, tail);
        }
        Ok(count)
    }

    /// Posts the completions of the current chain and ends its requests, because a request of the
    /// kernel's is about to reveal them. Other requests stay in flight, so that a sync later in the
    /// submission does not cover them.
    pub(super) fn post_chain(&mut self, tracee: Tracee, submission: &mut Submission) -> Result<()> {
        let chain = (submission.ring.id, submission.chain_start)..=submission.next_id();
        let is_earlier = |completion: &Completion| completion.ends.start() < chain.start();
        let completions =
            submission.completions.split_off(submission.completions.partition_point(is_earlier));
        if !completions.is_empty()
            && let Some(to) = self.recipient(tracee, &submission.ring)?
        {
            self.uring.completions.add(to, completions, |_| CompletionHold::Never)?;
        }
        self.end_requests(chain)
    }

    /// Posts the completion of every request that the recorder has run for the ring, and ends the
    /// current chain's requests.
    pub(super) fn post_everything(
        &mut self,
        tracee: Tracee,
        submission: &mut Submission,
    ) -> Result<()> {
        self.hand_over(tracee, submission)?;
        self.uring.completions.post_all(submission.ring.id);
        self.poll_uring()?;
        let id = submission.next_id();
        self.end_requests((id.0, submission.chain_start)..=id)
    }

    /// Posts the completions that `call` waits for. If it `only_polls`, it gets one even if it waits
    /// for none. Returns whether the call would now return without waiting.
    pub(super) fn post_wanted(
        &mut self,
        tracee: Tracee,
        ring: &RecordedRing,
        call: EnterCall,
        only_polls: bool,
    ) -> io::Result<bool> {
        let Some(wanted) = call.wait_count() else { return Ok(true) };
        let ready = ring.ring.ready_completions(tracee)?;
        let coming = ready.saturating_add(self.completions_in_transit(tracee, ring)?);
        let missing = wanted.max(only_polls.into()).saturating_sub(coming);
        self.uring.completions.post(ring.id, tracee.0, missing);
        Ok(ring.ring.ready_completions(tracee)? >= wanted)
    }
}
