//! A run as part of a job that others share: shards beside it, or an interrupted run before it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status, WarningKind, counted};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Map;

use super::{Run, Stream};
use crate::event::Event;
use crate::evidence::Writer;
use crate::expectations::Expectations;
use crate::results::{self, Job, Journal};
use crate::{Error, Relayed, Shard};

/// The check of a shard that had no unit.
pub(crate) const IDLE: &str = "shard/idle";

pub(super) struct Sharing {
    pub(super) shard: Option<Shard>,
    /// The evidence that the run goes on from. It is left alone until the job is known to be the same.
    pub(super) earlier: Option<(PathBuf, Job)>,
    /// Whether results are kept.
    is_wanted: bool,
    journal: Option<Journal>,
    /// What the interrupted run found, and this one has not yet.
    unrepeated: Vec<Check>,
}

impl Sharing {
    pub(super) fn new(shard: Option<Shard>, is_wanted: bool) -> Self {
        Self { shard, earlier: None, is_wanted, journal: None, unrepeated: Vec::new() }
    }

    /// Prepares to go on from the run in `dir`, which had `shown` those checks.
    pub(super) fn resume(&mut self, dir: &Path, shown: Vec<Check>) -> Result<(), Error> {
        self.earlier = Job::read(dir)?.map(|job| (dir.to_owned(), job));
        // Other warnings and untried checks come again if they still hold. These are about units that will not be tried again.
        let stands = |check: &Check| {
            check.status == Status::Fail
                || (matches!(check.status, Status::Warn | Status::CouldNotRun)
                    && ["kernel/", "fuzz/"].iter().any(|start| check.id.starts_with(start)))
        };
        self.unrepeated = shown.into_iter().map(Check::unexcused).filter(stands).collect();
        Ok(())
    }

    pub(super) fn hear(&mut self, check: &Check, expectations: &Expectations) {
        // An expectation may excuse one failure with an id, and not another.
        self.unrepeated.retain(|known| {
            (&known.id, known.status) != (&check.id, check.status)
                || (expectations.excuses(check) && !expectations.excuses(known))
        });
    }
}

impl Run {
    /// Its share of the job.
    pub fn shard(&self) -> Option<Shard> {
        self.stream().sharing.shard
    }

    /// Whether its results are to be kept.
    pub fn keeps_results(&self) -> bool {
        self.stream().sharing.is_wanted
    }

    /// The evidence that it resumes.
    pub fn resumes(&self) -> Option<PathBuf> {
        self.stream().sharing.earlier.as_ref().map(|(dir, _)| dir.clone())
    }

    /// Says what the job is, and gives `take` each result that an interrupted run of it left.
    ///
    /// `terms` is a struct of all that decides the units and their results, but for the seed.
    pub fn begin_results<R: DeserializeOwned>(
        &self,
        terms: &impl Serialize,
        mut take: impl FnMut(R),
    ) -> Result<(), Error> {
        let mut stream = self.stream();
        if !stream.sharing.is_wanted || stream.sharing.journal.is_some() {
            return Ok(());
        }
        let terms = serde_json::to_value(terms)
            .and_then(serde_json::from_value::<Map<_, _>>)
            .map_err(Error::Terms)?;
        stream.relay(|| Relayed::Terms(terms.clone()));
        let job = Job::new(&stream.start.command, stream.start.seed, stream.sharing.shard, terms);
        let Some((dir, earlier)) = stream.sharing.earlier.clone() else {
            if !stream.is_relayed {
                let journal = Journal::open(&stream.evidence_dir()?, 0)?;
                stream.sharing.journal.insert(journal).append(&job)?;
            }
            return Ok(());
        };
        earlier.require_own(&dir)?;
        // A guest's host knows more of the terms, and compares them.
        let job = if stream.is_relayed { earlier.clone() } else { job };
        let other_shard = earlier.shard.filter(|_| earlier.shard != job.shard);
        if let Some(how) =
            job.difference(&earlier).or(other_shard.map(|shard| format!("it is shard {shard}")))
        {
            return Err(Error::OtherJob(dir, how));
        }
        let writer = (!stream.is_relayed).then(|| Writer::reopen(&dir)).transpose()?;
        let mut count = 0;
        let (len, _) = results::read(&dir, |result| {
            count += 1;
            take(result);
        })?;
        if let Some(writer) = writer {
            stream.keep(writer)?;
            stream.sharing.journal = Some(Journal::open(&dir, len)?);
            let text =
                format!("after {}. What had failed is tried again", counted(count, "result"));
            stream.emit(Event::Note { label: "resumed".to_owned(), text });
        }
        Ok(())
    }

    /// Keeps the result of one unit, if there is evidence. Of two for one unit, the later counts.
    pub fn keep_result(&self, result: &impl Serialize) {
        let stream = &mut *self.stream();
        if stream.sharing.is_wanted {
            stream.relay(|| Relayed::Result(serde_json::json!(result)));
        }
        if let Some(journal) = stream.sharing.journal.as_mut().filter(|_| stream.trouble.is_none())
        {
            stream.trouble = journal.append(result).err();
        }
    }

    /// Keeps `check`, which it will report once more is known, for a run that resumes this one before then.
    pub fn keep_ahead(&self, check: Check) {
        let stream = &mut *self.stream();
        if let (Some(writer), Some(_), None) =
            (&stream.evidence, &stream.sharing.journal, &stream.trouble)
        {
            stream.trouble = writer.keep_ahead(check).err();
        }
    }

    /// Whether the run that it resumes had a failure which has not come again, and so will stand.
    pub fn has_earlier_failure(&self) -> bool {
        let stream = self.stream();
        let mut earlier = stream.sharing.unrepeated.iter();
        earlier.any(|check| check.status == Status::Fail && !stream.expectations.excuses(check))
    }

    /// Says that this shard has no unit. That is no pass, and no reason why its job should not have one.
    pub fn report_idle_shard(&self) {
        let message = "this shard has nothing to do. Fewer shards would do the same";
        self.check(Check::warning(IDLE, WarningKind::Housekeeping, message));
    }
}

impl Stream {
    /// A failure that comes and goes is still one, and a kernel's report may be of a unit that passed.
    pub(super) fn report_earlier(&mut self) {
        if self.sharing.journal.is_none() {
            return;
        }
        let mut told = HashSet::new();
        for mut check in std::mem::take(&mut self.sharing.unrepeated) {
            // Each attempt may have had it.
            if !told.insert((
                check.id.clone(),
                check.status.gravity(),
                self.expectations.excuses(&check),
            )) {
                continue;
            }
            // The files that it would replay from may have been written again.
            (check.finding, check.replay) = (None, None);
            if !check.is_earlier() {
                check = check
                    .note(Check::EARLIER, "it was found before the run was resumed, and not since");
            }
            let check = self.expectations.apply(check);
            self.emit(Event::Check(check));
        }
    }

    /// Leaves to `merge` what a shard cannot say: which expectations are stale.
    pub(super) fn finish_shard(&mut self, shard: Shard) {
        let dir = self.evidence.as_ref().map(|writer| writer.dir().to_string_lossy().into_owned());
        let part = self.expectations.part(dir.unwrap_or_default());
        self.emit(Event::Shard(part));
        let text = format!("{shard}. `brownout merge` gives the verdict of them all");
        self.emit(Event::Note { label: "shard".to_owned(), text });
    }
}
