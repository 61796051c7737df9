//! Takes the samples of one case. For each sample it prepares a directory, measures, verifies and
//! cleans up, and logs each of those steps as its own row.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use brownout_dirtree::remove_all;
use brownout_process::{CommandResult, CommandSpec, Reaper, ReaperError};
use brownout_record::{RecordError, SessionConfig, TracedProgram, count_io};
use brownout_report::PositiveDuration;
use brownout_sys::{AtPath, IsolationConfig, ProcessExit};

use super::page_cache::set_page_cache;
use super::plan::CampaignPlan;
use super::workspace::BenchWorkspace;
use crate::family::{ArmSide, BenchCase, MemorySamplingOptions, NonEmptyText};
use crate::fixtures::{CachedFixture, FixtureCache, cache_key};
use crate::metrics::{self, InstructionCounter, MemoryCgroup, MemoryWatcher};
use crate::records::SampleFailureKind::{Exhausted, Failure, Hard, Inauthentic, Unready};
use crate::records::{
    FamilyOrigin, MetricValue, SampleFailure, SampleFailureKind, SampleLog, SampleRow, SampleStep,
};
use crate::tree::{self, TreeDigest};
use crate::{Error, protocol};

/// Runs the commands of one case's samples, and logs a row for each step.
pub(super) struct SampleRunner<'a> {
    pub(super) plan: &'a CampaignPlan<'a>,
    pub(super) case: &'a BenchCase<'a>,
    workspace: &'a mut BenchWorkspace,
    pub(super) log: &'a mut SampleLog,
    fixture: Option<CachedFixture>,
    /// For each arm, whether to copy the fixture by reflink. Cleared when a reflink copy fails.
    use_reflink: [bool; 2],
    /// An empty row with the current sample's case, arm, attempt and seed filled in.
    template: SampleRow,
}

/// Converts a command's exit into a fault of `class`, or `None` on success. The shell's statuses
/// 126 and 127 mean that the command never started, so they always give `Unready`.
fn exit_fault(exit: ProcessExit, what: &str, class: SampleFailureKind) -> Option<SampleFailure> {
    match exit {
        ProcessExit::Exited(0) => None,
        ProcessExit::Exited(126 | 127) => Some(
            Unready.fault(format!("{what} could not be started. Check its path and permissions")),
        ),
        _ => Some(class.fault(format!("{what} {exit}"))),
    }
}

fn set_var(spec: &mut CommandSpec, name: &str, value: impl AsRef<OsStr>) {
    spec.env.push((name.into(), value.as_ref().to_owned()));
}

impl<'a> SampleRunner<'a> {
    pub(super) fn new(
        plan: &'a CampaignPlan<'a>,
        case: &'a BenchCase<'a>,
        workspace: &'a mut BenchWorkspace,
        log: &'a mut SampleLog,
    ) -> Self {
        let template = SampleRow::new(&case.id, SampleStep::Fixture);
        Self { plan, case, workspace, log, fixture: None, use_reflink: [true; 2], template }
    }

    /// Gets the case's fixture, if it has one, from the cache, building it at `commit` if
    /// necessary. Returns false if the fixture's command fails.
    pub(super) fn acquire_fixture(&mut self, commit: Option<&str>) -> Result<bool, Error> {
        let Some(name) = &self.case.scenario.fixture else { return Ok(true) };
        let started = Instant::now();
        let plan = self.plan;
        let fixture = &plan.family.fixtures[name];
        let mut row = self.row(SampleStep::Fixture);
        let cache = FixtureCache::open(plan.options.cache_dir.as_deref())?;
        let key = cache_key(fixture, self.case.size, &plan.family_dir)?;
        self.fixture = cache.acquire(&key, commit, |dir| {
            let mut spec = plan.shell_command(&fixture.command.0, plan.family.limits.prepare.0);
            self.set_data_vars(&mut spec, dir, fixture.seed);
            let result = self.workspace.step_reaper.run(&spec)?;
            row.fault = exit_fault(self.record(&result, &mut row), "its command", Unready);
            Ok(row.fault.is_none())
        })?;
        row.set_time("acquire_ns", started.elapsed());
        if let Some(cached) = &self.fixture {
            row.ending = cached.origin.to_owned();
            row.fixture = Some(cached.info.clone());
        }
        self.log.add(row)?;
        Ok(self.fixture.is_some())
    }

    /// Takes one sample and logs its rows. `step` selects what runs: the timed command, a work
    /// count or the verifier's control. Returns `None` if the preparation failed.
    pub(super) fn take_sample(
        &mut self,
        step: SampleStep,
        side: ArmSide,
        seed: u64,
        attempt: u32,
    ) -> Result<Option<SampleRow>, Error> {
        tracing::debug!(case = self.case.id, ?step, ?side, attempt, "taking a sample");
        self.template = SampleRow { arm: Some(side), attempt, seed, ..self.row(step) };
        let mut row = self.row(step);
        if step == SampleStep::Work
            && let Some(count) = self.with_prepared_sample(|this, _| this.count_instructions())?
        {
            row.metrics.insert(metrics::INSTRUCTIONS.to_owned(), count.into());
        }
        self.with_prepared_sample(|this, cache_fault| {
            match step {
                SampleStep::Control => this.verify(&mut row)?,
                SampleStep::Work => this.count_work(&mut row)?,
                _ if cache_fault.is_some() => {
                    row.ending = "was not run".to_owned();
                    row.fault = cache_fault;
                }
                _ => this.measure(&mut row)?,
            }
            this.log.add(row.clone())?;
            if step == SampleStep::Measure
                && row.fault.is_none()
                && this.plan.family.steps().verify.is_some()
            {
                let mut verified = this.row(SampleStep::Verify);
                this.verify(&mut verified)?;
                this.log.add(verified)?;
            }
            Ok(row)
        })
    }

    fn row(&self, scope: SampleStep) -> SampleRow {
        SampleRow { scope, ..self.template.clone() }
    }

    fn side(&self) -> ArmSide {
        self.template.arm.unwrap_or(ArmSide::Candidate)
    }

    /// The current sample's directory. The quick form has none.
    fn dir(&self) -> Option<PathBuf> {
        let parent =
            self.workspace.sample_parent(self.plan.family.location(self.case, self.side()));
        (self.plan.form != FamilyOrigin::Quick).then(|| parent.join("sample"))
    }

    /// Stores a command's timings, exit status and redacted output in `row`.
    fn record(&self, result: &CommandResult, row: &mut SampleRow) -> ProcessExit {
        metrics::record_usage(result, row);
        row.ending = result.exit.to_string();
        row.output = self.plan.redactor.redact_output(&result.output);
        result.exit
    }

    fn set_data_vars(&self, spec: &mut CommandSpec, dir: &Path, seed: u64) {
        set_var(spec, "BROWNOUT_DIR", dir);
        set_var(spec, "BROWNOUT_SEED", seed.to_string());
        if let Some(size) = self.case.size {
            set_var(spec, "BROWNOUT_SIZE", size.to_string());
        }
    }

    /// One of the family's commands, with the current sample's environment.
    fn command(&self, command: &NonEmptyText, timeout: PositiveDuration) -> CommandSpec {
        let mut spec = self.plan.shell_command(&command.0, timeout.0);
        let arm_env = &self.plan.family.arm(self.side()).env;
        for (name, value) in self.case.scenario.env.iter().chain(arm_env) {
            set_var(&mut spec, name, value);
        }
        if let Some(dir) = self.dir() {
            self.set_data_vars(&mut spec, &dir, self.template.seed);
            set_var(&mut spec, "BROWNOUT_METRICS", &self.workspace.metrics_file);
            set_var(&mut spec, "BROWNOUT_BEGIN", "/dev/null");
            set_var(&mut spec, "BROWNOUT_END", "/dev/null");
        }
        if self.plan.form == FamilyOrigin::BuiltIn {
            set_var(&mut spec, "BROWNOUT_PROGRAM", format!("/proc/{}/exe", std::process::id()));
        }
        spec
    }

    fn arm_command(&self) -> CommandSpec {
        self.command(&self.plan.family.arm(self.side()).command, self.plan.family.limits.measure)
    }

    /// Runs a `prepare` or `cleanup` command and records the result in `row`. Processes that it
    /// leaves running, such as a server, live until the sample has been cleaned up.
    fn run_step(&mut self, spec: CommandSpec, row: &mut SampleRow) -> Result<ProcessExit, Error> {
        let result = self.workspace.step_reaper.run(&CommandSpec { keep_daemons: true, ..spec })?;
        Ok(self.record(&result, row))
    }

    /// Prepares a sample, calls `work`, and cleans up. `work` receives a fault if the page cache
    /// could not be proved cold. Returns `None` if the preparation failed.
    fn with_prepared_sample<T>(
        &mut self,
        work: impl FnOnce(&mut Self, Option<SampleFailure>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let family = &self.plan.family;
        let dir = self.dir();
        let mut row = self.row(SampleStep::Prepare);
        if let Some(dir) = &dir {
            fs::create_dir(dir).at(dir)?;
            self.copy_fixture(dir, &mut row)?;
        }
        if let (Some(command), None) = (&family.steps().prepare, &row.fault) {
            let exit = self.run_step(self.command(command, family.limits.prepare), &mut row)?;
            row.fault = exit_fault(exit, "its command", Unready);
        }
        let is_ready = row.fault.is_none();
        let mut cache_fault = None;
        if let (Some(dir), true) = (&dir, is_ready) {
            let image = self.workspace.image(family.location(self.case, self.side()));
            // In a guest, volume images live in RAM and cannot be evicted.
            let image = image.filter(|_| !brownout_sys::is_guest());
            cache_fault = set_page_cache(dir, image, self.case.cache, &mut row).at(dir)?;
            let [allocated, logical] = tree::disk_usage(dir).at(dir)?;
            row.set_metric(metrics::DISK_BEFORE, allocated);
            row.set_metric(metrics::LOGICAL_BEFORE, logical);
            let metrics_file = &self.workspace.metrics_file;
            fs::write(metrics_file, "").at(metrics_file)?;
        }
        if dir.is_some() || family.steps().prepare.is_some() {
            self.log.add(row)?;
        }
        let result = if is_ready { Some(work(self, cache_fault)?) } else { None };
        self.clean_up()?;
        Ok(result)
    }

    /// Copies any fixture into `dir`, by reflink if possible, and checks the copy's digest.
    fn copy_fixture(&mut self, dir: &Path, row: &mut SampleRow) -> Result<(), Error> {
        let side = self.side();
        let Some(fixture) = &self.fixture else { return Ok(()) };
        let started = Instant::now();
        let use_reflink = &mut self.use_reflink[side as usize];
        let result = loop {
            let mut spec =
                self.plan.shell_command(r#"exec cp -aT "$@""#, self.plan.family.limits.prepare.0);
            let reflink = if *use_reflink { "--reflink=always" } else { "--reflink=never" };
            spec.argv.extend([Path::new(reflink), &fixture.data, dir].map(OsString::from));
            let result = self.workspace.step_reaper.run(&spec)?;
            if result.exit.is_success() || !*use_reflink {
                break result;
            }
            *use_reflink = false;
            remove_all(dir).at(dir)?;
        };
        row.set_time(if *use_reflink { "reflink_ns" } else { "copy_ns" }, started.elapsed());
        row.output = result.output;
        row.fault = exit_fault(result.exit, "the copy of the fixture", Unready);
        if row.fault.is_none()
            && TreeDigest::of(dir, tree::ALL_MODE_BITS)?.sha256 != fixture.info.sha256
        {
            let reason = "the copy differs from the fixture. Use a filesystem that preserves permissions and links";
            row.fault = Some(Unready.fault(reason));
        }
        Ok(())
    }

    /// Runs and times the arm's command, and stores all its metrics and any fault in `row`.
    fn measure(&mut self, row: &mut SampleRow) -> Result<(), Error> {
        let result = if let Some(memory) = self.plan.family.memory() {
            self.run_watching_memory(memory, row)?
        } else {
            let result = self.workspace.timed_reaper.run(&self.arm_command())?;
            self.record(&result, row);
            result
        };
        let mut harness_fault = None;
        if let Some(dir) = self.dir() {
            harness_fault = self.read_harness_metrics(row).err();
            self.record_disk_usage(&dir, row);
        }
        // Running out of memory explains any other fault. A gap in the observations does not.
        row.fault = (row.fault.take_if(|fault| fault.class == Exhausted))
            .or(exit_fault(result.exit, "the command", Hard))
            .or(harness_fault)
            .or(row.fault.take());
        if result.left_running && result.exit.is_success() {
            let reason = "the command left a process running, whose work was not timed. Make the command wait for it";
            let fault = Some(Failure.fault(reason));
            self.log.add(SampleRow { fault, ..self.row(SampleStep::Cleanup) })?;
        }
        Ok(())
    }

    /// Runs the arm's command under a reaper of its own, and stores its memory metrics and any
    /// memory fault in `row`.
    fn run_watching_memory(
        &self,
        memory: &MemorySamplingOptions,
        row: &mut SampleRow,
    ) -> Result<CommandResult, Error> {
        let markers = &self.workspace.markers;
        let mut spec = self.arm_command();
        set_var(&mut spec, "BROWNOUT_BEGIN", &markers.begin);
        set_var(&mut spec, "BROWNOUT_END", &markers.end);
        // The reaper joins the cgroup before timing starts. It must exit before the cgroup is
        // removed, so the cgroup is declared first.
        let mut cgroup = None;
        let mut reaper = Reaper::spawn(&IsolationConfig::default())?;
        if let Some(dir) = &self.plan.options.cgroup {
            cgroup = Some(MemoryCgroup::open(dir)?);
        } else if memory.cgroup {
            let parent = self.plan.options.cgroup_parent.as_deref();
            cgroup = Some(MemoryCgroup::create(parent, reaper.id(), memory.limit)?);
        }
        let mut watcher = MemoryWatcher::new(memory, reaper.id(), cgroup.as_ref());
        let result = watcher.watch(markers, || reaper.run(&spec))??;
        self.record(&result, row);
        row.fault = watcher.record(row);
        Ok(result)
    }

    fn record_disk_usage(&self, dir: &Path, row: &mut SampleRow) {
        let parts = self.plan.family.disk.iter();
        let parts =
            parts.map(|(name, path)| (metrics::disk_metric(name), dir.join(path.get_ref())));
        for (metric, path) in parts.chain([(metrics::DISK_AFTER.to_owned(), dir.to_owned())]) {
            let space = tree::allocated_bytes(&path).map_err(|cause| match cause.kind() {
                ErrorKind::NotFound => "the path does not exist after the command".to_owned(),
                _ => cause.to_string(),
            });
            row.metrics.insert(metric, space.into());
        }
        if let Some(Ok(before)) = self.log.rows.last().map(|row| row.metric(metrics::DISK_BEFORE)) {
            row.set_metric(metrics::DISK_BEFORE, before);
        }
    }

    /// Parses the file `$BROWNOUT_METRICS` into `row`, redacting secrets in its text.
    fn read_harness_metrics(&self, row: &mut SampleRow) -> Result<(), SampleFailure> {
        let report = brownout_report::read_text(&self.workspace.metrics_file)
            .map_err(|error| Inauthentic.fault(error.to_string()))?;
        let parsed = protocol::parse_report(&self.plan.family, &report, row);
        for value in row.metrics.values_mut() {
            if let MetricValue::Missing { reason, .. } = value {
                *reason = self.plan.redactor.redact_output(reason);
            }
        }
        parsed.map_err(|fault| fault.class.fault(self.plan.redactor.redact_output(&fault.reason)))
    }

    /// Counts the instructions of the arm's command. The inner error says why there is no count.
    fn count_instructions(&mut self) -> Result<Result<u64, String>, Error> {
        let counter = match InstructionCounter::for_children_of(self.workspace.timed_reaper.id()) {
            Ok(counter) => counter,
            Err(reason) => return Ok(Err(reason)),
        };
        let exit = self.workspace.timed_reaper.run(&self.arm_command())?.exit;
        Ok(if exit.is_success() { counter.read() } else { Err(format!("the command {exit}")) })
    }

    /// Runs the arm's command under the recorder, and stores its opens, bytes and syncs in `row`.
    fn count_work(&self, row: &mut SampleRow) -> Result<(), Error> {
        let spec = self.arm_command();
        let dir = self.dir();
        let config = SessionConfig {
            dir: &self.plan.family_dir,
            env: &spec.env,
            namespaces: None,
            ack_file: None,
        };
        let own_dirs: Vec<&Path> = dir.as_deref().into_iter().chain([config.dir]).collect();
        let program = TracedProgram::new(&spec.argv);
        let metrics_file = &self.workspace.metrics_file;
        // Tracing slows the command and this run is not timed, so allow ten times the timeout.
        let work = match count_io(config, program, &own_dirs, metrics_file, spec.timeout * 10) {
            Err(RecordError::Interrupted) => return Err(ReaperError::Interrupted.into()),
            Err(error) => Err(error.to_string()),
            Ok((exit, output, work)) => {
                row.ending = exit.to_string();
                row.output = self.plan.redactor.redact_output(&output);
                exit.is_success()
                    .then_some(work)
                    .ok_or(format!("when it was traced, the command {exit}"))
            }
        };
        if work.is_ok() && dir.is_some() {
            row.fault = self.read_harness_metrics(row).err();
        }
        metrics::record_work(work, row);
        Ok(())
    }

    /// Runs the verifier. It must fail in a control row, whose benchmark command has not run, and
    /// must pass in any other.
    fn verify(&mut self, row: &mut SampleRow) -> Result<(), Error> {
        let family = &self.plan.family;
        let Some(command) = &family.steps().verify else { return Ok(()) };
        let result =
            self.workspace.timed_reaper.run(&self.command(command, family.limits.verify))?;
        row.fault = match self.record(&result, row) {
            exit if row.scope != SampleStep::Control => exit_fault(exit, "the verifier", Failure),
            ProcessExit::Exited(0) => Some(Unready.fault("the verifier passes even when the benchmark command has not run, so it proves nothing. Make it check the command's result")),
            exit @ (ProcessExit::Exited(126 | 127) | ProcessExit::TimedOut(_)) => exit_fault(exit, "the verifier", Unready),
            _ => None,
        };
        Ok(())
    }

    fn clean_up(&mut self) -> Result<(), Error> {
        let family = &self.plan.family;
        let mut row = self.row(SampleStep::Cleanup);
        if let Some(command) = &family.steps().cleanup {
            let exit = self.run_step(self.command(command, family.limits.cleanup), &mut row)?;
            row.fault = exit_fault(exit, "the clean-up", Failure);
        }
        if family.steps().prepare.is_some() || family.steps().cleanup.is_some() {
            self.workspace.step_reaper.kill_daemons()?;
        }
        let Some(dir) = &self.dir() else { return Ok(()) };
        let started = Instant::now();
        let removed = remove_all(dir);
        row.set_time("remove_ns", started.elapsed());
        if let Err(cause) = &removed {
            let reason = format!("the sample's directory could not be removed: {cause}");
            row.fault = Some(Failure.fault(reason));
        }
        self.log.add(row).and(removed.at(dir).map_err(Error::from))
    }
}
