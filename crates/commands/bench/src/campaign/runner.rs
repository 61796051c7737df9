//! Takes one sample: prepares, measures, verifies and cleans up, each in a scope of its own.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use brownout_process::{Job, Keeper, KeeperError, Outcome};
use brownout_record::{Program, RecordError, Surroundings, count_work};
use brownout_sys::{Ending, Isolation};

use super::plan::Plan;
use super::site::Site;
use crate::family::{Cache, Case, Fixture, Side, Words};
use crate::fixtures::{self, Master};
use crate::meter::{self, Cgroup, Instructions};
use crate::records::{Class, Fault, Form, Header, Journal, Reading, Row, Scope};
use crate::tree::{self, Survey};
use crate::{BenchOptions, Error, custody, protocol};

pub(super) struct Runner<'a> {
    options: &'a BenchOptions,
    pub(super) plan: &'a Plan,
    header: &'a Header,
    site: &'a mut Site,
    pub(super) journal: Journal,
    /// For each arm of the present case, until one is refused.
    reflinks: [bool; 2],
}

/// What the commands of one sample are given.
struct Stage<'a> {
    case: &'a Case<'a>,
    side: Side,
    /// The quick form has none.
    dir: Option<PathBuf>,
    env: Vec<(OsString, OsString)>,
    /// A row of the sample with nothing in it.
    blank: Row,
}

impl Stage<'_> {
    fn row(&self, scope: Scope) -> Row {
        Row { scope, ..self.blank.clone() }
    }
}

/// The fault of a command that ended as `ending`, if that is no success. A shell's 126 and 127 say that it never ran.
fn fault_of(ending: Ending, what: &str, class: Class) -> Option<Fault> {
    match ending {
        Ending::Exited(0) => None,
        Ending::Exited(126 | 127) => Some(
            Class::Unready
                .because(format!("{what} could not be started. Check its path and its mode")),
        ),
        _ => Some(class.because(format!("{what} {ending}"))),
    }
}

fn ns_since(started: Instant) -> u64 {
    started.elapsed().as_nanos() as u64
}

impl<'a> Runner<'a> {
    pub(super) fn new(
        options: &'a BenchOptions,
        plan: &'a Plan,
        header: &'a Header,
        site: &'a mut Site,
        journal: Journal,
    ) -> Self {
        Self { options, plan, header, site, journal, reflinks: [true; 2] }
    }

    fn take(&self, outcome: &Outcome, row: &mut Row) {
        meter::take_outcome(outcome, row);
        (row.ending, row.output) =
            (outcome.ending.to_string(), self.plan.redactor.output(&outcome.output));
    }

    /// There is none if it could not be built.
    pub(super) fn fixture(
        &mut self,
        case: &Case<'_>,
        fixture: &Fixture,
    ) -> Result<Option<Master>, Error> {
        let (plan, started, mut row) =
            (self.plan, Instant::now(), Row::new(&case.id, Scope::Fixture));
        let (cache, key) = (
            fixtures::Cache::open(self.options.cache.as_deref())?,
            fixtures::key(fixture, case.size, &plan.home)?,
        );
        let commit = self.header.source.as_ref().map(|source| source.commit.as_str());
        let master = cache.acquire(&key, commit, |dir| {
            let mut job = plan.job(&fixture.command.0, plan.family.limits.prepare());
            job.env = vec![
                ("BROWNOUT_DIR".into(), dir.into()),
                ("BROWNOUT_SEED".into(), fixture.seed.to_string().into()),
            ];
            job.env.extend(case.size.map(|size| ("BROWNOUT_SIZE".into(), size.to_string().into())));
            let outcome = self.site.steps.run(&job)?;
            self.take(&outcome, &mut row);
            row.fault = fault_of(outcome.ending, "its command", Class::Unready);
            Ok(row.fault.is_none())
        })?;
        self.reflinks = [true; 2];
        row.put("acquire_ns", ns_since(started));
        if let Some(master) = &master {
            (row.ending, row.fixture) =
                (master.history.to_owned(), Some(master.provenance.clone()));
        }
        self.journal.add(row).map(|()| master)
    }

    /// Fills in and keeps `blank`, whose scope says what to do. There is no row if the preparation failed.
    pub(super) fn sample(
        &mut self,
        case: &Case<'_>,
        master: Option<&Master>,
        blank: Row,
    ) -> Result<Option<Row>, Error> {
        let stage = self.stage(case, blank);
        let mut row = stage.blank.clone();
        if row.scope == Scope::Work {
            let counted =
                self.prepared(&stage, master, |this, _| this.count_instructions(&stage))?;
            row.metrics.extend(counted.map(|count| (meter::INSTRUCTIONS.to_owned(), count.into())));
        }
        self.prepared(&stage, master, |this, unproved| {
            match row.scope {
                Scope::Control => this.try_verifier(&stage, &mut row)?,
                Scope::Work => this.count_work(&stage, &mut row)?,
                _ if unproved.is_some() => {
                    (row.ending, row.fault) = ("was not run".to_owned(), unproved)
                }
                _ => this.measure(&stage, &mut row)?,
            }
            this.journal.add(row.clone())?;
            if row.scope == Scope::Measure && row.fault.is_none() {
                this.verify(&stage)?;
            }
            Ok(row)
        })
    }

    fn stage<'b>(&self, case: &'b Case<'b>, blank: Row) -> Stage<'b> {
        let side = blank.arm.unwrap_or(Side::Candidate);
        let dir = (self.plan.form != Form::Quick)
            .then(|| self.site.place(self.plan.family.place(case, side)).join("sample"));
        let given = case.scenario.env.iter().chain(&self.plan.family.arm(side).env);
        let mut env: Vec<(OsString, OsString)> =
            given.map(|(name, value)| (name.into(), value.into())).collect();
        if let Some(dir) = &dir {
            let ours: [(&str, Option<OsString>); 7] = [
                ("DIR", Some(dir.into())),
                ("SEED", Some(blank.seed.to_string().into())),
                ("SIZE", case.size.map(|size| size.to_string().into())),
                ("METRICS", Some(self.site.metrics.clone().into())),
                ("BEGIN", Some("/dev/null".into())),
                ("END", Some("/dev/null".into())),
                (
                    "PROGRAM",
                    (self.plan.form == Form::BuiltIn)
                        .then(|| format!("/proc/{}/exe", std::process::id()).into()),
                ),
            ];
            env.extend(
                ours.into_iter()
                    .filter_map(|(name, value)| Some((format!("BROWNOUT_{name}").into(), value?))),
            );
        }
        Stage { case, side, dir, env, blank }
    }

    fn job(&self, stage: &Stage<'_>, command: &Words, limit: std::time::Duration) -> Job {
        Job { env: stage.env.clone(), ..self.plan.job(&command.0, limit) }
    }

    fn own_job(&self, stage: &Stage<'_>) -> Job {
        let family = &self.plan.family;
        self.job(stage, &family.arm(stage.side).command, family.limits.measure.0)
    }

    /// Runs a step into `row`. What it leaves running lasts until the clean-up is over.
    fn step(&mut self, job: Job, row: &mut Row) -> Result<Outcome, Error> {
        let outcome = self.site.steps.run(&Job { spare_descendants: true, ..job })?;
        self.take(&outcome, row);
        Ok(outcome)
    }

    /// Does `work` between a preparation and a clean-up. It is told why the cache is not proved to be as declared.
    fn prepared<T>(
        &mut self,
        stage: &Stage<'_>,
        master: Option<&Master>,
        work: impl FnOnce(&mut Self, Option<Fault>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let (mut row, mut unproved, family) = (stage.row(Scope::Prepare), None, &self.plan.family);
        if let Some(dir) = &stage.dir {
            fs::create_dir(dir).map_err(Error::at(dir))?;
            if let Some(master) = master {
                self.copy(master, dir, stage.side, &mut row)?;
            }
        }
        if let Some(command) = family.steps().prepare.as_ref().filter(|_| row.fault.is_none()) {
            let ending =
                self.step(self.job(stage, command, family.limits.prepare()), &mut row)?.ending;
            row.fault = fault_of(ending, "its command", Class::Unready);
        }
        let is_ready = row.fault.is_none();
        if let Some(dir) = stage.dir.as_ref().filter(|_| is_ready) {
            let image = self.site.image(family.place(stage.case, stage.side));
            // A guest's images are its memory, and cannot be evicted.
            let image = image.filter(|_| !brownout_sys::is_guest());
            unproved = set_cache(dir, image, stage.case.cache, &mut row).map_err(Error::at(dir))?;
            fs::write(&self.site.metrics, "").map_err(Error::at(&self.site.metrics))?;
        }
        if stage.dir.is_some() || family.steps().prepare.is_some() {
            self.journal.add(row)?;
        }
        let result = is_ready.then(|| work(self, unproved)).transpose()?;
        self.clean_up(stage).map(|()| result)
    }

    fn copy(
        &mut self,
        master: &Master,
        dir: &Path,
        side: Side,
        row: &mut Row,
    ) -> Result<(), Error> {
        let started = Instant::now();
        let outcome = loop {
            let when =
                if self.reflinks[side as usize] { "--reflink=always" } else { "--reflink=never" };
            let argv = vec![
                "cp".into(),
                "-aT".into(),
                when.into(),
                master.data.clone().into(),
                dir.into(),
            ];
            let outcome = self
                .site
                .steps
                .run(&Job { argv, ..self.plan.job("", self.plan.family.limits.prepare()) })?;
            if outcome.ending.is_success() || !std::mem::take(&mut self.reflinks[side as usize]) {
                break outcome;
            }
            fixtures::remove(dir).map_err(Error::at(dir))?;
        };
        row.put(
            if self.reflinks[side as usize] { "reflink_ns" } else { "copy_ns" },
            ns_since(started),
        );
        (row.output, row.fault) =
            (outcome.output, fault_of(outcome.ending, "the copy of the fixture", Class::Unready));
        if row.fault.is_none()
            && Survey::of(dir, tree::ALL_BITS)?.sha256 != master.provenance.sha256
        {
            row.fault = Some(Class::Unready.because(
                "the copy differs from the fixture. Use a filesystem that keeps modes and links",
            ));
        }
        Ok(())
    }

    fn measure(&mut self, stage: &Stage<'_>, row: &mut Row) -> Result<(), Error> {
        let (family, mut job, mut seen_wrong) = (&self.plan.family, self.own_job(stage), None);
        let outcome = match family.memory() {
            None => {
                let outcome = self.site.timer.run(&job)?;
                self.take(&outcome, row);
                outcome
            }
            Some(memory) => {
                let marks = &self.site.marks;
                job.env.extend([
                    ("BROWNOUT_BEGIN".into(), marks.begin.clone().into()),
                    ("BROWNOUT_END".into(), marks.end.clone().into()),
                ]);
                // The keeper is in the cgroup before the timer starts, and has left before the cgroup goes.
                #[allow(clippy::needless_late_init, reason = "it must be dropped after the keeper")]
                let cgroup;
                let mut keeper = Keeper::start(&Isolation::default())?;
                let limit = memory.limit.map(|limit| limit.0);
                cgroup = match &self.options.cgroup {
                    Some(dir) => Some(Cgroup::named(dir)?),
                    None => memory
                        .cgroup
                        .then(|| {
                            Cgroup::make(self.options.cgroup_parent.as_deref(), keeper.id(), limit)
                        })
                        .transpose()?,
                };
                let (outcome, seen) =
                    marks.watch(memory, keeper.id(), cgroup.as_ref(), || keeper.run(&job))?;
                let outcome = outcome?;
                self.take(&outcome, row);
                seen_wrong = seen.take(row);
                outcome
            }
        };
        let mut reported = Ok(());
        if let Some(dir) = &stage.dir {
            reported = self.read_report(row);
            let parts = family
                .disk
                .iter()
                .map(|(name, path)| (meter::disk_metric(name), dir.join(path.get_ref())));
            for (metric, path) in parts.chain([(meter::DISK_AFTER.to_owned(), dir.clone())]) {
                let space = tree::allocated(&path).map_err(|cause| match cause.kind() {
                    ErrorKind::NotFound => "the command left nothing there".to_owned(),
                    _ => cause.to_string(),
                });
                row.metrics.insert(metric, space.into());
            }
            let before = self
                .journal
                .rows
                .last()
                .and_then(|prepared| prepared.metrics.get(meter::DISK_BEFORE));
            row.metrics.extend(before.map(|space| (meter::DISK_BEFORE.to_owned(), space.clone())));
        }
        let (exhausted, uncovered) = match seen_wrong {
            Some(fault) if fault.class == Class::Exhausted => (Some(fault), None),
            other => (None, other),
        };
        row.fault = exhausted
            .or(fault_of(outcome.ending, "the command", Class::Hard))
            .or(reported.err())
            .or(uncovered);
        if outcome.left_running && outcome.ending.is_success() {
            let fault = Class::Failure.because(
                "the command had left a process running, whose work was not timed. Have it wait",
            );
            self.journal.add(Row { fault: Some(fault), ..stage.row(Scope::Cleanup) })?;
        }
        Ok(())
    }

    fn read_report(&self, row: &mut Row) -> Result<(), Fault> {
        let report = brownout_report::read_text(&self.site.metrics)
            .map_err(|error| Class::Inauthentic.because(error.to_string()))?;
        let (taken, redactor) =
            (protocol::take_report(&self.plan.family, &report, row), &self.plan.redactor);
        for reading in row.metrics.values_mut() {
            if let Reading::Missing { reason, .. } = reading {
                *reason = redactor.output(reason);
            }
        }
        taken.map_err(|fault| fault.class.because(redactor.output(&fault.reason)))
    }

    fn count_instructions(&mut self, stage: &Stage<'_>) -> Result<Result<u64, String>, Error> {
        let counter = match Instructions::under(self.site.timer.id()) {
            Ok(counter) => counter,
            Err(reason) => return Ok(Err(reason)),
        };
        let ending = self.site.timer.run(&self.own_job(stage))?.ending;
        Ok(if ending.is_success() { counter.read() } else { Err(format!("the command {ending}")) })
    }

    fn count_work(&mut self, stage: &Stage<'_>, row: &mut Row) -> Result<(), Error> {
        let job = self.own_job(stage);
        let surroundings = Surroundings { dir: &self.plan.home, env: &job.env, namespaces: None };
        let own: Vec<&Path> = stage.dir.as_deref().into_iter().chain([&*self.plan.home]).collect();
        // Tracing slows it, and this run is not timed.
        let work = match count_work(
            surroundings,
            Program::new(&job.argv),
            (&own, &self.site.metrics),
            job.limit * 10,
        ) {
            Err(RecordError::Interrupted) => return Err(KeeperError::Interrupted.into()),
            Err(error) => Err(error.to_string()),
            Ok((ending, output, work)) => {
                (row.ending, row.output) = (ending.to_string(), self.plan.redactor.output(&output));
                if ending.is_success() {
                    Ok(work)
                } else {
                    Err(format!("when it was traced, the command {ending}"))
                }
            }
        };
        if work.is_ok() && stage.dir.is_some() {
            row.fault = self.read_report(row).err();
        }
        meter::take_work(work, row);
        Ok(())
    }

    fn run_verifier(&mut self, stage: &Stage<'_>, row: &mut Row) -> Result<Option<Ending>, Error> {
        let family = &self.plan.family;
        let Some(command) = &family.steps().verify else { return Ok(None) };
        let outcome = self.site.timer.run(&self.job(stage, command, family.limits.verify()))?;
        self.take(&outcome, row);
        Ok(Some(outcome.ending))
    }

    fn verify(&mut self, stage: &Stage<'_>) -> Result<(), Error> {
        let mut row = stage.row(Scope::Verify);
        let Some(ending) = self.run_verifier(stage, &mut row)? else { return Ok(()) };
        row.fault = fault_of(ending, "the verifier", Class::Failure);
        self.journal.add(row)
    }

    fn try_verifier(&mut self, stage: &Stage<'_>, row: &mut Row) -> Result<(), Error> {
        let blind = "the verifier passes where the command has not run, so it proves nothing. Have it check what the command leaves";
        row.fault = match self.run_verifier(stage, row)? {
            Some(Ending::Exited(0)) => Some(Class::Unready.because(blind)),
            Some(ending @ (Ending::Exited(126 | 127) | Ending::TimedOut(_))) => {
                fault_of(ending, "the verifier", Class::Unready)
            }
            _ => None,
        };
        Ok(())
    }

    fn clean_up(&mut self, stage: &Stage<'_>) -> Result<(), Error> {
        let (family, mut row) = (&self.plan.family, stage.row(Scope::Cleanup));
        let steps = family.steps();
        if let Some(command) = &steps.cleanup {
            let ending =
                self.step(self.job(stage, command, family.limits.cleanup()), &mut row)?.ending;
            row.fault = fault_of(ending, "the clean-up", Class::Failure);
        }
        if steps.prepare.is_some() || steps.cleanup.is_some() {
            self.site.steps.clear()?;
        }
        let Some(dir) = &stage.dir else { return Ok(()) };
        let (started, removed) = (Instant::now(), fixtures::remove(dir));
        row.put("remove_ns", ns_since(started));
        if let Err(cause) = &removed {
            row.fault = Some(
                Class::Failure
                    .because(format!("the sample's directory could not be removed: {cause}")),
            );
        }
        self.journal.add(row).and(removed.map_err(Error::at(dir)))
    }

    /// Keeps whether all that was measured is still as it was at the start.
    pub(super) fn close(&mut self) -> Result<(), Error> {
        let mut changes = custody::changes(self.header, &self.plan.home)?;
        let now = self.plan.identities(&mut self.site.steps)?;
        let differs = now
            .iter()
            .filter(|(name, identity)| self.header.identities.get(*name) != Some(identity));
        changes.extend(differs.map(|(name, _)| format!("the identity {name} has changed")));
        let fault = (!changes.is_empty())
            .then(|| Class::Failure.because(format!("during the run, {}", changes.join("; "))));
        self.journal.add(Row { fault, ..Row::new("", Scope::Custody) })
    }
}

/// Puts the files in `dir` into the page cache, or takes them out. The fault says that they are not proved cold.
fn set_cache(
    dir: &Path,
    image: Option<&Path>,
    cache: Cache,
    row: &mut Row,
) -> std::io::Result<Option<Fault>> {
    let started = Instant::now();
    let reason = match cache {
        Cache::Warm => tree::warm(dir).map(|()| None)?,
        Cache::Cold => {
            let [pages, mut cached] = tree::chill(dir)?;
            // A loop device reads through its image's cache, to which the filesystem may add a few blocks of its own at any time.
            let beneath = image.map(|image| tree::evict(&fs::File::open(image)?)).transpose()?;
            cached = cached
                .max(beneath.filter(|&beneath| beneath > pages / 20 + 16).unwrap_or(0).min(pages));
            row.put("evicted_pages_count", pages.saturating_sub(cached));
            match [pages, cached] {
                [0, _] => Some("its directory holds no data that could be cold".to_owned()),
                [_, 0] => None,
                _ => Some(format!(
                    "{cached} of {pages} pages stay in memory, as on tmpfs, so reads would be at cache speed. Use a disk"
                )),
            }
        }
    };
    row.put("cache_ns", ns_since(started));
    let [allocated, logical] = tree::space(dir)?;
    row.put(meter::DISK_BEFORE, allocated);
    row.put(meter::LOGICAL_BEFORE, logical);
    Ok(reason.map(|reason| Class::Unproved.because(format!("not cold: {reason}"))))
}
