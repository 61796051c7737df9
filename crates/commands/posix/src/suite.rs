//! `brownout posix`: the order in which things are tried.

mod book;
mod causes;
mod crew;
mod judging;
mod outcome;
mod plan;
mod reference;
mod remounting;
mod second_opinion;
mod sharing;
mod summary;
mod trouble;
mod wording;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use brownout_base::{Check, Status};
use brownout_block::KernelLog;
use brownout_report::{Run, Shard};

use self::book::Book;
use self::crew::{Attempt, Crew};
use self::outcome::Line;
use self::plan::Entry;
pub use self::plan::list_cases;
use self::reference::References;
use self::sharing::Outcomes;
pub use self::sharing::merge_posix;
use crate::cases::{Phase, control};
use crate::feature::Feature;
use crate::protocol::{Item, Leave, Request, Trial};
use crate::session::Stop;
use crate::site::Site;
use crate::volume::TestVolume;
use crate::{Error, PosixOptions, capabilities};

/// How many cases are run between one report and the next, and between remounts.
const BATCH: usize = 400;
/// A sequence leaves far more behind than a case does.
const SEQUENCES_IN_A_BATCH: usize = 32;
/// How many cases wait at once for a clock that ticks in seconds.
const SLEEPERS: usize = 48;
/// A run of a few cases has no use for more workers.
const MOST_STARTED_AHEAD: usize = 4;
/// The control is no part of the plan.
const CONTROL_PLACE: u64 = u64::MAX;

struct Suite<'a> {
    options: &'a PosixOptions,
    run: &'a Run,
    site: &'a mut Site,
    /// The volume that `--on` made.
    volume: Option<&'a mut TestVolume>,
    kernel: &'a mut KernelLog,
    crew: Crew,
    references: References,
    book: Book<'a>,
    shard: Shard,
    /// What an interrupted run has done.
    earlier: Outcomes,
    /// For each feature that is unusable because an unselected probe failed, that probe's id.
    unreported_probes: BTreeMap<Feature, String>,
    /// How many more wrecks are worth recovering from.
    patience: u32,
    /// Whether cases have been seen to disturb each other, so that they now run one at a time.
    is_serial: bool,
    /// Why no more can be run.
    halt: Option<String>,
}

/// Runs the cases, or the random sequences, on the filesystem that `options` name.
pub fn posix(options: &PosixOptions, run: &Run) -> Result<(), Error> {
    let mut kernel = KernelLog::follow_if_permitted();
    let tested = run_suite(options, None, &mut kernel, run);
    kernel.report(run);
    tested
}

/// As [`posix`], under the caller's watch on the `kernel`. The filesystem may be the `volume` of
/// `--on`, which is then remounted between batches.
pub(crate) fn run_suite(
    options: &PosixOptions,
    volume: Option<&mut TestVolume>,
    kernel: &mut KernelLog,
    run: &Run,
) -> Result<(), Error> {
    let features =
        options.capabilities.as_deref().map(capabilities::load).transpose()?.unwrap_or_default();
    let plan = plan::Plan::new(&options.selection, options.random, options.seed, run)?;
    let workers = options.jobs.get().min(MOST_STARTED_AHEAD);
    Site::with(&options.place, options.timeout, workers, run, |site| {
        site.ground.features = features;
        run.note("filesystem", summary::introduction(&site.ground));
        let mut earlier = Outcomes::begin(options, &site.ground, run)?;
        if volume.is_some() && run.resumes().is_some() {
            earlier = Outcomes::default();
            run.note("repeated", "every case, since no checker saw the interrupted run's volume");
        }
        let shard = run.shard().unwrap_or(Shard::WHOLE);
        let mut suite = Suite {
            options,
            run,
            references: References::new(options, &site.ground.kind)?,
            site,
            volume,
            kernel,
            unreported_probes: BTreeMap::new(),
            crew: Crew::default(),
            book: Book::new(run, Some(shard.part_of(plan.len))),
            shard,
            earlier,
            patience: trouble::PATIENCE,
            is_serial: false,
            halt: None,
        };
        let started = Instant::now();
        let ran = suite.run_all(plan);
        let absent = &suite.site.ground.features.absent;
        run.keep_result(&<Line>::End(absent.clone(), suite.halt));
        if run.shard().is_some() && ran.is_ok() && suite.book.tally.cases() == 0 {
            run.report_idle_shard();
        }
        suite.book.summarise(absent, options.random.is_some(), started.elapsed());
        ran
    })
}

impl Suite<'_> {
    fn run_all(&mut self, plan: plan::Plan) -> Result<(), Error> {
        let shard = self.shard;
        let is_needed = move |entry: &Entry| shard.owns(entry.place) || entry.is_probe();
        let (mut rest, mut queue) =
            (plan.entries.filter(is_needed).peekable(), VecDeque::<Entry>::new());
        self.hold_control()?;
        self.probe_persistence()?;
        while self.halt.is_none() {
            if queue.is_empty() {
                let Some(first) = rest.next() else { return Ok(()) };
                let most = if matches!(first.item, Item::Sequence(_)) {
                    SEQUENCES_IN_A_BATCH
                } else {
                    BATCH
                };
                queue.extend(
                    std::iter::from_fn(|| rest.next_if(|next| next.phase == first.phase))
                        .take(most - 1),
                );
                queue.push_front(first);
                queue = self.without_earlier(queue)?;
            }
            if !queue.is_empty() {
                queue = self.run_batch(queue.into())?;
            }
        }
        let rest = self.without_earlier(queue.into_iter().chain(rest))?;
        let rest = rest.into_iter().filter(|entry| shard.owns(entry.place));
        self.book.give_up(rest, self.halt.as_deref().unwrap_or_default());
        Ok(())
    }

    /// Reports those of `entries` that an interrupted run has done, and returns the others.
    fn without_earlier(
        &mut self,
        entries: impl IntoIterator<Item = Entry>,
    ) -> Result<VecDeque<Entry>, Error> {
        let mut others = VecDeque::new();
        for entry in entries {
            match self.earlier.take(entry.place).filter(|_| !entry.is_probe()) {
                Some(outcome) => {
                    self.book.enter(&entry, outcome).map(|()| self.book.progress.advance())?
                }
                None => others.push_back(entry),
            }
        }
        Ok(others)
    }

    /// Has files damaged behind the model's back. If that goes unseen, a pass would mean nothing.
    fn hold_control(&mut self) -> Result<(), Error> {
        let mut unseen = Vec::new();
        for (index, damage) in control::DAMAGE.into_iter().enumerate() {
            let trial = self.site.premises.caretaker.ask::<Trial>(&Request::Try(
                &self.site.ground,
                Item::Control(index),
                Leave::default(),
            ))?;
            let entry = || Entry {
                id: "control/damage-is-seen".to_owned(),
                place: CONTROL_PLACE,
                rule: control::RULE,
                phase: Phase::Alone,
                item: Item::Control(index),
                is_selected: true,
            };
            match trial {
                Ok(Trial { stop: Some(Stop::Invalid(_)), sickness: None, .. }) if index > 0 => {}
                Ok(Trial { defects, sickness: None, .. }) => {
                    unseen.extend(defects.is_empty().then_some(damage))
                }
                trial => return self.settle(vec![(entry(), Attempt::new(trial, 0))]),
            }
        }
        // A control that holds has judged nothing about the filesystem, so it is no check and cannot make a run pass.
        if unseen.is_empty() {
            self.book
                .progress
                .aside(|| self.run.note("control", "damage that was done on purpose was seen"));
        } else {
            let message = format!(
                "the control failed: {} could not be made and seen. Check that a file there can be written and read back",
                unseen.join(" or ")
            );
            self.book.say(Check::new("control/damage-is-seen", Status::CouldNotRun, message));
        }
        Ok(())
    }

    /// Runs and reports `batch`, and gives back what was not reached because of trouble.
    fn run_batch(&mut self, batch: Vec<Entry>) -> Result<VecDeque<Entry>, Error> {
        let phase = batch[0].phase;
        if let Phase::Probe(feature) = phase
            && self.site.ground.features.declared_absent.contains(&feature)
        {
            let blocked = |entry: Entry| {
                (
                    entry,
                    Attempt::new(
                        Ok(Trial { stop: Some(Stop::Blocked(feature)), ..Trial::default() }),
                        0,
                    ),
                )
            };
            self.book.progress.advance();
            return self.settle(batch.into_iter().map(blocked).collect()).map(|()| VecDeque::new());
        }
        let width = match phase {
            _ if self.is_serial => 1,
            Phase::Usual => self.options.jobs.get(),
            Phase::Timed if self.site.ground.facts.tick_ns > 10_000_000 => SLEEPERS,
            Phase::Timed => self.options.jobs.get(),
            Phase::Probe(_) | Phase::Alone => 1,
        };
        let remounts = matches!(phase, Phase::Usual | Phase::Timed | Phase::Alone)
            && !self.site.ground.features.absent.contains_key(&Feature::Persistence);
        let attempts = self.crew.attempt(
            self.site,
            &batch,
            width,
            Leave { failed: self.options.place.keep, passed: remounts },
            self.run,
            &self.book.progress,
        )?;
        let (mut done, mut unreached) = (Vec::new(), VecDeque::new());
        for (entry, attempt) in batch.into_iter().zip(attempts) {
            match attempt {
                Some(attempt) => done.push((entry, attempt)),
                None => unreached.push_back(entry),
            }
        }
        if remounts && !done.iter().any(|(_, attempt)| attempt.trouble().is_some()) {
            self.recheck(&mut done)?;
        }
        self.settle(done).map(|()| unreached)
    }

    /// Deals with any trouble among `done`, and reports each.
    fn settle(&mut self, mut done: Vec<(Entry, Attempt)>) -> Result<(), Error> {
        self.find_culprits(&mut done)?;
        // A resumed run does not repeat the cases that passed, so it must learn of this.
        if let Some(check) = self.kernel.alarm() {
            self.run.keep_ahead(check);
        }
        done.into_iter().try_for_each(|(entry, attempt)| self.report(&entry, attempt))
    }
}
