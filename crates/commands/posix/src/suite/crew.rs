//! Shares a batch out among workers.

use std::sync::atomic::{AtomicUsize, Ordering};

use brownout_report::{Progress, Run};

use super::plan::Entry;
use crate::Error;
use crate::protocol::{Leave, Request, Trial};
use crate::pulse::Moment;
use crate::remote::{Lapse, Remote};
use crate::session::Stop;
use crate::site::Site;

#[derive(Default)]
pub(super) struct Crew(pub(super) Vec<Remote>);

/// How one entry went.
pub(super) struct Attempt {
    pub(super) trial: Trial,
    pub(super) lapse: Option<Lapse>,
    /// Which worker knows its files.
    pub(super) worker: usize,
    /// Whether its files were looked at again after a remount.
    pub(super) is_rechecked: bool,
    /// Whether other cases ran at the same time.
    pub(super) had_company: bool,
    /// Whether what went wrong did not when it was run again alone.
    pub(super) is_unrepeated: bool,
    /// The id of the case whose trouble it was caught up in.
    pub(super) victim_of: Option<String>,
    /// More to say about its own trouble.
    pub(super) notes: Vec<(&'static str, String)>,
}

impl Attempt {
    pub(super) fn new(reply: Result<Trial, Lapse>, worker: usize) -> Self {
        let (trial, lapse) =
            reply.map_or_else(|lapse| (Trial::default(), Some(lapse)), |trial| (trial, None));
        Self {
            trial,
            lapse,
            worker,
            is_rechecked: false,
            had_company: false,
            is_unrepeated: false,
            victim_of: None,
            notes: Vec::new(),
        }
    }

    /// If the filesystem hung or stopped working under it, when the call began that first showed that.
    pub(super) fn trouble(&self) -> Option<Moment> {
        let fatal = self
            .trial
            .defects
            .iter()
            .find(|defect| defect.mismatch.is_fatal)
            .map(|defect| defect.began);
        let sickness = self.trial.sickness.as_ref().map(|sickness| fatal.unwrap_or(sickness.since));
        self.lapse.as_ref().filter(|lapse| lapse.is_hang()).map(|lapse| lapse.since).or(sickness)
    }
}

impl Crew {
    /// Tries `batch` on `width` workers. None starts another entry once one has met trouble.
    pub(super) fn attempt(
        &mut self,
        site: &mut Site,
        batch: &[Entry],
        width: usize,
        leave: Leave,
        run: &Run,
        progress: &Progress,
    ) -> Result<Vec<Option<Attempt>>, Error> {
        let (width, next, ground) = (width.min(batch.len()), &AtomicUsize::new(0), &site.ground);
        let premises = &mut site.premises;
        let hire = || premises.spares.pop().unwrap_or_else(|| premises.hire());
        self.0.resize_with(width.max(self.0.len()), hire);
        let work = |worker: usize, remote: &mut Remote| {
            let mut done = Vec::new();
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(entry) = batch.get(index) else { return Ok::<_, Error>(done) };
                let reply = if run.begin_case(&entry.id) {
                    remote.ask(&Request::Try(ground, entry.item.clone(), leave))?
                } else {
                    Ok(Trial { stop: Some(Stop::Felled), ..Trial::default() })
                };
                let attempt = Attempt::new(reply, worker);
                if attempt.trouble().is_some() || attempt.lapse.is_some() {
                    next.fetch_max(batch.len(), Ordering::Relaxed);
                }
                progress.advance();
                done.push((index, Attempt { had_company: width > 1, ..attempt }));
            }
        };
        let mut attempts: Vec<Option<Attempt>> = batch.iter().map(|_| None).collect();
        std::thread::scope(|scope| {
            let threads: Vec<_> = self
                .0
                .iter_mut()
                .take(width)
                .enumerate()
                .map(|(worker, remote)| scope.spawn(move || work(worker, remote)))
                .collect();
            for thread in threads {
                let done =
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                done.into_iter().for_each(|(index, attempt)| attempts[index] = Some(attempt));
            }
            Ok::<(), Error>(())
        })?;
        run.begin_case("");
        Ok(attempts)
    }
}
