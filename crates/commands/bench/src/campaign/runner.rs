//! Takes one sample: prepares its directory, measures, verifies and cleans up. Each step is logged
//! as its own row.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use brownout_process::{CommandResult, CommandSpec, Reaper, ReaperError};
use brownout_record::{RecordError, SessionConfig, TracedProgram, count_io};
use brownout_sys::{IsolationConfig, ProcessExit};

use super::plan::CampaignPlan;
use super::workspace::BenchWorkspace;
use crate::family::{ArmSide, BenchCase, FixtureSpec, NonEmptyText, PageCacheState};
use crate::fixtures::{self, CachedFixture};
use crate::metrics::{self, InstructionCounter, MemoryCgroup};
use crate::records::{
    CampaignHeader, FamilyOrigin, MetricValue, SampleFault, SampleFaultClass, SampleLog, SampleRow,
    SampleStep,
};
use crate::tree::{self, TreeDigest};
use crate::{BenchOptions, Error, custody, protocol};

/// Runs the commands of a campaign's samples, and logs a row for each step.
pub(super) struct SampleRunner<'a> {
    options: &'a BenchOptions,
    pub(super) plan: &'a CampaignPlan,
    header: &'a CampaignHeader,
    workspace: &'a mut BenchWorkspace,
    pub(super) log: SampleLog,
    /// For each arm, whether to copy the fixture by reflink. Cleared when a reflink copy fails, and
    /// set again for the next case.
    use_reflink: [bool; 2],
}

/// The directory and environment that all the commands of one sample share.
struct SampleContext<'a> {
    case: &'a BenchCase<'a>,
    side: ArmSide,
    /// The sample's directory. The quick form has none.
    dir: Option<PathBuf>,
    env: Vec<(OsString, OsString)>,
    /// An empty row with the sample's case, arm, attempt and seed filled in.
    template: SampleRow,
}

impl SampleContext<'_> {
    fn row(&self, scope: SampleStep) -> SampleRow {
        SampleRow { scope, ..self.template.clone() }
    }
}

/// Converts a command's exit into a fault of `class`, or `None` on success. The shell's statuses
/// 126 and 127 mean that the command never started, so they always give `Unready`.
fn exit_fault(exit: ProcessExit, what: &str, class: SampleFaultClass) -> Option<SampleFault> {
    match exit {
        ProcessExit::Exited(0) => None,
        ProcessExit::Exited(126 | 127) => Some(
            SampleFaultClass::Unready
                .fault(format!("{what} could not be started. Check its path and permissions")),
        ),
        _ => Some(class.fault(format!("{what} {exit}"))),
    }
}

fn ns_since(started: Instant) -> u64 {
    started.elapsed().as_nanos() as u64
}

impl<'a> SampleRunner<'a> {
    pub(super) fn new(
        options: &'a BenchOptions,
        plan: &'a CampaignPlan,
        header: &'a CampaignHeader,
        workspace: &'a mut BenchWorkspace,
        log: SampleLog,
    ) -> Self {
        Self { options, plan, header, workspace, log, use_reflink: [true; 2] }
    }

    /// Stores a command's timings, exit status and redacted output in `row`.
    fn record_result(&self, result: &CommandResult, row: &mut SampleRow) {
        metrics::record_usage(result, row);
        (row.ending, row.output) =
            (result.exit.to_string(), self.plan.redactor.redact_output(&result.output));
    }

    /// Gets the fixture of `case` from the cache, building it if necessary. Returns `None` if the
    /// fixture's command fails.
    pub(super) fn acquire_fixture(
        &mut self,
        case: &BenchCase<'_>,
        fixture: &FixtureSpec,
    ) -> Result<Option<CachedFixture>, Error> {
        let (plan, started, mut row) =
            (self.plan, Instant::now(), SampleRow::new(&case.id, SampleStep::Fixture));
        let (cache, key) = (
            fixtures::FixtureCache::open(self.options.cache_dir.as_deref())?,
            fixtures::cache_key(fixture, case.size, &plan.family_dir)?,
        );
        let commit = self.header.source.as_ref().map(|source| source.commit.as_str());
        let cached = cache.acquire(&key, commit, |dir| {
            let mut spec = plan.shell_command(&fixture.command.0, plan.family.limits.prepare());
            spec.env = vec![
                ("BROWNOUT_DIR".into(), dir.into()),
                ("BROWNOUT_SEED".into(), fixture.seed.to_string().into()),
            ];
            spec.env
                .extend(case.size.map(|size| ("BROWNOUT_SIZE".into(), size.to_string().into())));
            let result = self.workspace.step_reaper.run(&spec)?;
            self.record_result(&result, &mut row);
            row.fault = exit_fault(result.exit, "its command", SampleFaultClass::Unready);
            Ok(row.fault.is_none())
        })?;
        self.use_reflink = [true; 2];
        row.set_metric("acquire_ns", ns_since(started));
        if let Some(cached) = &cached {
            (row.ending, row.fixture) = (cached.origin.to_owned(), Some(cached.info.clone()));
        }
        self.log.add(row).map(|()| cached)
    }

    /// Takes one sample and logs its rows. The scope of `template` selects what runs: the timed
    /// command, a work count or the verifier's control. Returns `None` if the preparation failed.
    pub(super) fn take_sample(
        &mut self,
        case: &BenchCase<'_>,
        cached: Option<&CachedFixture>,
        template: SampleRow,
    ) -> Result<Option<SampleRow>, Error> {
        let context = self.context(case, template);
        let mut row = context.template.clone();
        if row.scope == SampleStep::Work {
            let counted = self.with_prepared_sample(&context, cached, |this, _| {
                this.count_instructions(&context)
            })?;
            row.metrics
                .extend(counted.map(|count| (metrics::INSTRUCTIONS.to_owned(), count.into())));
        }
        self.with_prepared_sample(&context, cached, |this, cache_fault| {
            match row.scope {
                SampleStep::Control => this.run_verifier_control(&context, &mut row)?,
                SampleStep::Work => this.count_work(&context, &mut row)?,
                _ if cache_fault.is_some() => {
                    (row.ending, row.fault) = ("was not run".to_owned(), cache_fault)
                }
                _ => this.measure(&context, &mut row)?,
            }
            this.log.add(row.clone())?;
            if row.scope == SampleStep::Measure && row.fault.is_none() {
                this.verify(&context)?;
            }
            Ok(row)
        })
    }

    fn context<'b>(&self, case: &'b BenchCase<'b>, template: SampleRow) -> SampleContext<'b> {
        let side = template.arm.unwrap_or(ArmSide::Candidate);
        let dir = (self.plan.form != FamilyOrigin::Quick).then(|| {
            self.workspace.sample_parent(self.plan.family.location(case, side)).join("sample")
        });
        let declared = case.scenario.env.iter().chain(&self.plan.family.arm(side).env);
        let mut env: Vec<(OsString, OsString)> =
            declared.map(|(name, value)| (name.into(), value.into())).collect();
        if let Some(dir) = &dir {
            let builtin: [(&str, Option<OsString>); 7] = [
                ("DIR", Some(dir.into())),
                ("SEED", Some(template.seed.to_string().into())),
                ("SIZE", case.size.map(|size| size.to_string().into())),
                ("METRICS", Some(self.workspace.metrics_file.clone().into())),
                ("BEGIN", Some("/dev/null".into())),
                ("END", Some("/dev/null".into())),
                (
                    "PROGRAM",
                    (self.plan.form == FamilyOrigin::BuiltIn)
                        .then(|| format!("/proc/{}/exe", std::process::id()).into()),
                ),
            ];
            env.extend(
                builtin
                    .into_iter()
                    .filter_map(|(name, value)| Some((format!("BROWNOUT_{name}").into(), value?))),
            );
        }
        SampleContext { case, side, dir, env, template }
    }

    fn command_spec(
        &self,
        context: &SampleContext<'_>,
        command: &NonEmptyText,
        timeout: std::time::Duration,
    ) -> CommandSpec {
        CommandSpec { env: context.env.clone(), ..self.plan.shell_command(&command.0, timeout) }
    }

    fn arm_command(&self, context: &SampleContext<'_>) -> CommandSpec {
        let family = &self.plan.family;
        self.command_spec(context, &family.arm(context.side).command, family.limits.measure.0)
    }

    /// Runs a `prepare` or `cleanup` command and records the result in `row`. Processes that it
    /// leaves running, such as a server, live until the sample has been cleaned up.
    fn run_step(&mut self, spec: CommandSpec, row: &mut SampleRow) -> Result<CommandResult, Error> {
        let result = self.workspace.step_reaper.run(&CommandSpec { keep_daemons: true, ..spec })?;
        self.record_result(&result, row);
        Ok(result)
    }

    /// Prepares a sample, calls `work`, and cleans up. `work` receives a fault if the page cache
    /// could not be proved cold. Returns `None` if the preparation failed.
    fn with_prepared_sample<T>(
        &mut self,
        context: &SampleContext<'_>,
        cached: Option<&CachedFixture>,
        work: impl FnOnce(&mut Self, Option<SampleFault>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let (mut row, mut cache_fault, family) =
            (context.row(SampleStep::Prepare), None, &self.plan.family);
        if let Some(dir) = &context.dir {
            fs::create_dir(dir).map_err(Error::at(dir))?;
            if let Some(cached) = cached {
                self.copy_fixture(cached, dir, context.side, &mut row)?;
            }
        }
        if let Some(command) = family.steps().prepare.as_ref().filter(|_| row.fault.is_none()) {
            let exit = self
                .run_step(self.command_spec(context, command, family.limits.prepare()), &mut row)?
                .exit;
            row.fault = exit_fault(exit, "its command", SampleFaultClass::Unready);
        }
        let is_ready = row.fault.is_none();
        if let Some(dir) = context.dir.as_ref().filter(|_| is_ready) {
            let image = self.workspace.image(family.location(context.case, context.side));
            // In a guest, volume images live in RAM and cannot be evicted.
            let image = image.filter(|_| !brownout_sys::is_guest());
            cache_fault =
                set_page_cache(dir, image, context.case.cache, &mut row).map_err(Error::at(dir))?;
            fs::write(&self.workspace.metrics_file, "")
                .map_err(Error::at(&self.workspace.metrics_file))?;
        }
        if context.dir.is_some() || family.steps().prepare.is_some() {
            self.log.add(row)?;
        }
        let result = is_ready.then(|| work(self, cache_fault)).transpose()?;
        self.clean_up(context).map(|()| result)
    }

    /// Copies the fixture into `dir`, by reflink if possible, and checks the copy's digest.
    fn copy_fixture(
        &mut self,
        cached: &CachedFixture,
        dir: &Path,
        side: ArmSide,
        row: &mut SampleRow,
    ) -> Result<(), Error> {
        let started = Instant::now();
        let result = loop {
            let reflink = if self.use_reflink[side as usize] {
                "--reflink=always"
            } else {
                "--reflink=never"
            };
            let argv = vec![
                "cp".into(),
                "-aT".into(),
                reflink.into(),
                cached.data.clone().into(),
                dir.into(),
            ];
            let result = self.workspace.step_reaper.run(&CommandSpec {
                argv,
                ..self.plan.shell_command("", self.plan.family.limits.prepare())
            })?;
            if result.exit.is_success() || !std::mem::take(&mut self.use_reflink[side as usize]) {
                break result;
            }
            fixtures::remove_if_present(dir).map_err(Error::at(dir))?;
        };
        row.set_metric(
            if self.use_reflink[side as usize] { "reflink_ns" } else { "copy_ns" },
            ns_since(started),
        );
        (row.output, row.fault) = (
            result.output,
            exit_fault(result.exit, "the copy of the fixture", SampleFaultClass::Unready),
        );
        if row.fault.is_none()
            && TreeDigest::of(dir, tree::ALL_MODE_BITS)?.sha256 != cached.info.sha256
        {
            row.fault = Some(SampleFaultClass::Unready.fault(
                "the copy differs from the fixture. Use a filesystem that preserves permissions and links",
            ));
        }
        Ok(())
    }

    /// Runs and times the arm's command, and stores all its metrics and any fault in `row`.
    fn measure(&mut self, context: &SampleContext<'_>, row: &mut SampleRow) -> Result<(), Error> {
        let (family, mut spec, mut memory_fault) =
            (&self.plan.family, self.arm_command(context), None);
        let result = match family.memory() {
            None => {
                let result = self.workspace.timed_reaper.run(&spec)?;
                self.record_result(&result, row);
                result
            }
            Some(memory) => {
                let markers = &self.workspace.markers;
                spec.env.extend([
                    ("BROWNOUT_BEGIN".into(), markers.begin.clone().into()),
                    ("BROWNOUT_END".into(), markers.end.clone().into()),
                ]);
                // The reaper joins the cgroup before timing starts, and must exit before the cgroup
                // is removed.
                #[allow(clippy::needless_late_init, reason = "it must be dropped after the reaper")]
                let cgroup;
                let mut reaper = Reaper::spawn(&IsolationConfig::default())?;
                let limit = memory.limit.map(|limit| limit.0);
                cgroup = match &self.options.cgroup {
                    Some(dir) => Some(MemoryCgroup::open(dir)?),
                    None => memory
                        .cgroup
                        .then(|| {
                            MemoryCgroup::create(
                                self.options.cgroup_parent.as_deref(),
                                reaper.id(),
                                limit,
                            )
                        })
                        .transpose()?,
                };
                let (result, memory_report) =
                    markers.watch(memory, reaper.id(), cgroup.as_ref(), || reaper.run(&spec))?;
                let result = result?;
                self.record_result(&result, row);
                memory_fault = memory_report.record(row);
                result
            }
        };
        let mut reported = Ok(());
        if let Some(dir) = &context.dir {
            reported = self.read_harness_metrics(row);
            let parts = family
                .disk
                .iter()
                .map(|(name, path)| (metrics::disk_metric(name), dir.join(path.get_ref())));
            for (metric, path) in parts.chain([(metrics::DISK_AFTER.to_owned(), dir.clone())]) {
                let space = tree::allocated_bytes(&path).map_err(|cause| match cause.kind() {
                    ErrorKind::NotFound => "the path does not exist after the command".to_owned(),
                    _ => cause.to_string(),
                });
                row.metrics.insert(metric, space.into());
            }
            let before = self
                .log
                .rows
                .last()
                .and_then(|prepared| prepared.metrics.get(metrics::DISK_BEFORE));
            row.metrics
                .extend(before.map(|space| (metrics::DISK_BEFORE.to_owned(), space.clone())));
        }
        let (exhausted, coverage_fault) = match memory_fault {
            Some(fault) if fault.class == SampleFaultClass::Exhausted => (Some(fault), None),
            other => (None, other),
        };
        row.fault = exhausted
            .or(exit_fault(result.exit, "the command", SampleFaultClass::Hard))
            .or(reported.err())
            .or(coverage_fault);
        if result.left_running && result.exit.is_success() {
            let fault = SampleFaultClass::Failure.fault(
                "the command left a process running, whose work was not timed. Make the command wait for it",
            );
            self.log.add(SampleRow { fault: Some(fault), ..context.row(SampleStep::Cleanup) })?;
        }
        Ok(())
    }

    /// Parses the file `$BROWNOUT_METRICS` into `row`, redacting secrets in its text.
    fn read_harness_metrics(&self, row: &mut SampleRow) -> Result<(), SampleFault> {
        let report = brownout_report::read_text(&self.workspace.metrics_file)
            .map_err(|error| SampleFaultClass::Inauthentic.fault(error.to_string()))?;
        let (parsed, redactor) =
            (protocol::parse_report(&self.plan.family, &report, row), &self.plan.redactor);
        for value in row.metrics.values_mut() {
            if let MetricValue::Missing { reason, .. } = value {
                *reason = redactor.redact_output(reason);
            }
        }
        parsed.map_err(|fault| fault.class.fault(redactor.redact_output(&fault.reason)))
    }

    /// Runs the arm's command under an instruction counter. The inner error says why there is no
    /// count.
    fn count_instructions(
        &mut self,
        context: &SampleContext<'_>,
    ) -> Result<Result<u64, String>, Error> {
        let counter = match InstructionCounter::for_children_of(self.workspace.timed_reaper.id()) {
            Ok(counter) => counter,
            Err(reason) => return Ok(Err(reason)),
        };
        let exit = self.workspace.timed_reaper.run(&self.arm_command(context))?.exit;
        Ok(if exit.is_success() { counter.read() } else { Err(format!("the command {exit}")) })
    }

    /// Runs the arm's command under the recorder, and stores its opens, bytes and syncs in `row`.
    fn count_work(
        &mut self,
        context: &SampleContext<'_>,
        row: &mut SampleRow,
    ) -> Result<(), Error> {
        let spec = self.arm_command(context);
        let surroundings =
            SessionConfig { dir: &self.plan.family_dir, env: &spec.env, namespaces: None };
        let own_dirs: Vec<&Path> =
            context.dir.as_deref().into_iter().chain([&*self.plan.family_dir]).collect();
        // Tracing slows the command and this run is not timed, so allow ten times the timeout.
        let work = match count_io(
            surroundings,
            TracedProgram::new(&spec.argv),
            &own_dirs,
            &self.workspace.metrics_file,
            spec.timeout * 10,
        ) {
            Err(RecordError::Interrupted) => return Err(ReaperError::Interrupted.into()),
            Err(error) => Err(error.to_string()),
            Ok((exit, output, work)) => {
                (row.ending, row.output) =
                    (exit.to_string(), self.plan.redactor.redact_output(&output));
                if exit.is_success() {
                    Ok(work)
                } else {
                    Err(format!("when it was traced, the command {exit}"))
                }
            }
        };
        if work.is_ok() && context.dir.is_some() {
            row.fault = self.read_harness_metrics(row).err();
        }
        metrics::record_work(work, row);
        Ok(())
    }

    fn run_verifier(
        &mut self,
        context: &SampleContext<'_>,
        row: &mut SampleRow,
    ) -> Result<Option<ProcessExit>, Error> {
        let family = &self.plan.family;
        let Some(command) = &family.steps().verify else { return Ok(None) };
        let result = self.workspace.timed_reaper.run(&self.command_spec(
            context,
            command,
            family.limits.verify(),
        ))?;
        self.record_result(&result, row);
        Ok(Some(result.exit))
    }

    fn verify(&mut self, context: &SampleContext<'_>) -> Result<(), Error> {
        let mut row = context.row(SampleStep::Verify);
        let Some(exit) = self.run_verifier(context, &mut row)? else { return Ok(()) };
        row.fault = exit_fault(exit, "the verifier", SampleFaultClass::Failure);
        self.log.add(row)
    }

    /// Runs the verifier on a sample whose command has not run. The verifier must fail there.
    fn run_verifier_control(
        &mut self,
        context: &SampleContext<'_>,
        row: &mut SampleRow,
    ) -> Result<(), Error> {
        let message = "the verifier passes even when the benchmark command has not run, so it proves nothing. Make it check the command's result";
        row.fault = match self.run_verifier(context, row)? {
            Some(ProcessExit::Exited(0)) => Some(SampleFaultClass::Unready.fault(message)),
            Some(exit @ (ProcessExit::Exited(126 | 127) | ProcessExit::TimedOut(_))) => {
                exit_fault(exit, "the verifier", SampleFaultClass::Unready)
            }
            _ => None,
        };
        Ok(())
    }

    fn clean_up(&mut self, context: &SampleContext<'_>) -> Result<(), Error> {
        let (family, mut row) = (&self.plan.family, context.row(SampleStep::Cleanup));
        let steps = family.steps();
        if let Some(command) = &steps.cleanup {
            let exit = self
                .run_step(self.command_spec(context, command, family.limits.cleanup()), &mut row)?
                .exit;
            row.fault = exit_fault(exit, "the clean-up", SampleFaultClass::Failure);
        }
        if steps.prepare.is_some() || steps.cleanup.is_some() {
            self.workspace.step_reaper.kill_daemons()?;
        }
        let Some(dir) = &context.dir else { return Ok(()) };
        let (started, removed) = (Instant::now(), fixtures::remove_if_present(dir));
        row.set_metric("remove_ns", ns_since(started));
        if let Err(cause) = &removed {
            row.fault = Some(
                SampleFaultClass::Failure
                    .fault(format!("the sample's directory could not be removed: {cause}")),
            );
        }
        self.log.add(row).and(removed.map_err(Error::at(dir)))
    }

    /// Logs the custody row, which records whether any source, program or identity changed during
    /// the run.
    pub(super) fn record_custody(&mut self) -> Result<(), Error> {
        let mut changes = custody::changed_inputs(self.header, &self.plan.family_dir)?;
        let now = self.plan.identities(&mut self.workspace.step_reaper)?;
        let differs = now
            .iter()
            .filter(|(name, identity)| self.header.identities.get(*name) != Some(identity));
        changes.extend(differs.map(|(name, _)| format!("the identity {name} has changed")));
        let fault = (!changes.is_empty()).then(|| {
            SampleFaultClass::Failure.fault(format!("during the run, {}", changes.join("; ")))
        });
        self.log.add(SampleRow { fault, ..SampleRow::new("", SampleStep::Custody) })
    }
}

/// Loads the files in `dir` into the page cache, or evicts them, as `cache` requires. Returns a
/// fault if they should be cold and that cannot be proved.
fn set_page_cache(
    dir: &Path,
    image: Option<&Path>,
    cache: PageCacheState,
    row: &mut SampleRow,
) -> std::io::Result<Option<SampleFault>> {
    let started = Instant::now();
    let reason = match cache {
        PageCacheState::Warm => tree::warm_tree(dir).map(|()| None)?,
        PageCacheState::Cold => {
            let [pages, mut cached] = tree::evict_tree(dir)?;
            // A loop device reads through the page cache of its image file. The filesystem may read
            // a few blocks into that cache at any time, so tolerate a small remainder.
            let image_pages =
                image.map(|image| tree::evict(&fs::File::open(image)?)).transpose()?;
            cached = cached.max(
                image_pages
                    .filter(|&image_pages| image_pages > pages / 20 + 16)
                    .unwrap_or(0)
                    .min(pages),
            );
            row.set_metric("evicted_pages_count", pages.saturating_sub(cached));
            match [pages, cached] {
                [0, _] => Some("the sample's directory holds no file data to evict".to_owned()),
                [_, 0] => None,
                _ => Some(format!(
                    "{cached} of {pages} pages stay in memory after eviction, as on tmpfs, so reads would be at cache speed. Use a directory on a disk"
                )),
            }
        }
    };
    row.set_metric("cache_ns", ns_since(started));
    let [allocated, logical] = tree::disk_usage(dir)?;
    row.set_metric(metrics::DISK_BEFORE, allocated);
    row.set_metric(metrics::LOGICAL_BEFORE, logical);
    Ok(reason.map(|reason| {
        SampleFaultClass::Unproved.fault(format!("the page cache is not cold: {reason}"))
    }))
}
