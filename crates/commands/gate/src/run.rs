//! Implements `brownout gate`: selects the gates, runs them in parallel, and reports a summary.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_base::{Check, Status, ThreadPool, WarningKind, pluralize};
use brownout_report::{Run, name_glob, sha256_of};
use brownout_sys::AtPath;
use humantime::format_duration;
use parking_lot::Mutex;
use toml::Spanned;

use crate::attempt::{GateAttempt, GateContext, GateReport, check_id};
use crate::config::{GateConfig, GateLane, GateSpec};
use crate::control::ControlSpec;
use crate::error::if_present;
use crate::shell::{ShellRunner, WholeRunTimeLimit};
use crate::{Error, hook};

/// What `brownout gate` does with the selected gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateTask {
    /// Run each gate this many times.
    Run(NonZeroUsize),
    /// List the gates without running them.
    List,
    /// Record each gate's current findings as its baseline.
    RecordBaselines,
    /// Install a git hook that runs the gates before each push.
    InstallHook,
}

/// The options of `brownout gate`.
#[derive(Debug)]
pub struct GateOptions {
    /// The path of the configuration file.
    pub config: PathBuf,
    /// The gates to run, by name or glob. An empty list selects all of them.
    pub names: Vec<String>,
    /// The gates to skip, by name or glob.
    pub exclude: Vec<String>,
    /// The only lane to run.
    pub lane: Option<GateLane>,
    /// The tools that may differ from their pinned version or hash.
    pub unpin: Vec<String>,
    /// The time limit for the whole run. It overrides `budget` in the configuration.
    pub budget: Option<Duration>,
    /// How many gates run at once.
    pub jobs: NonZeroUsize,
    /// Whether a warning fails the run. An installed hook inherits this setting.
    pub deny_warnings: bool,
    /// Whether to run the gates, list them, record their baselines or install the hook.
    pub task: GateTask,
}

/// The names of the gates that `globs` match. A glob that matches no gate is an error.
fn matching_names<'a>(
    gates: &[&'a GateSpec],
    globs: &[String],
) -> Result<BTreeSet<&'a str>, Error> {
    let (names, mut matched) = (|| gates.iter().map(|gate| gate.name.as_str()), BTreeSet::new());
    for name in globs {
        let glob = name_glob(name)?.compile_matcher();
        if !names().any(|name| glob.is_match(name)) {
            let known = Vec::from_iter(names()).join(", ");
            return Err(Error::NoSuchGate { name: name.clone(), known });
        }
        matched.extend(names().filter(|name| glob.is_match(name)));
    }
    Ok(matched)
}

/// Runs `brownout gate`.
pub fn gate(options: &GateOptions, run: &Run) -> Result<(), Error> {
    let started = Instant::now();
    let config_hash = file_hash(&options.config)?;
    let config = GateConfig::load(&options.config)?;
    let all: Vec<&GateSpec> = config.gates.iter().map(Spanned::get_ref).collect();
    if all.is_empty() {
        return Err(Error::NoGates(options.config.clone()));
    }
    let is_needed =
        |name: &&String| all.iter().flat_map(|gate| &gate.needs).any(|need| need.tool == **name);
    if let Some(name) = options.unpin.iter().find(|name| !is_needed(name)) {
        return Err(Error::NoSuchTool(name.clone()));
    }
    let named = matching_names(&all, &options.names)?;
    let excluded = matching_names(&all, &options.exclude)?;
    let (mut chosen, mut skipped) = (Vec::new(), Vec::new());
    for &gate in &all {
        let is_selected = if named.is_empty() {
            options.task != GateTask::RecordBaselines || gate.baseline.is_some()
        } else {
            named.contains(&*gate.name)
        };
        if is_selected && options.lane.is_none_or(|lane| lane == gate.lane) {
            if excluded.contains(&*gate.name) { skipped.push(gate) } else { chosen.push(gate) }
        }
    }
    if chosen.is_empty() {
        return Err(Error::EmptySelection);
    }
    let budget =
        WholeRunTimeLimit { started, total: options.budget.or(config.budget.map(|time| time.0)) };
    let repeats = match options.task {
        GateTask::InstallHook => {
            let mut shell = ShellRunner::new(budget, &config.root)?;
            return hook::install(options, &config.root, &mut shell, run);
        }
        GateTask::List => {
            list(&chosen, run);
            return Ok(());
        }
        GateTask::RecordBaselines => 1,
        GateTask::Run(repeats) => repeats.get(),
    };
    let ran: BTreeSet<&str> = chosen.iter().map(|gate| gate.name.as_str()).collect();
    for gate in all.iter().filter(|gate| !ran.contains(gate.name.as_str())) {
        run.mark_id_not_run(&check_id(gate));
    }
    let mut summary = GateSummary::default();
    if let (Some(given), Some(configured)) = (options.budget, config.budget) {
        let [given, configured] = [given, configured.0].map(format_duration);
        let text = format!("--budget is {given}, instead of the configured {configured}");
        summary.overrides.insert(text);
    }
    for gate in skipped {
        let message = format!("{}: skipped by --exclude", gate.name);
        run.check(Check::warning(check_id(gate), WarningKind::AcceptedByUser, message));
        summary.overrides.insert(format!("--exclude skipped {}", gate.name));
    }
    let shared =
        GateContext { root: &config.root, unpinned: &options.unpin, tree: Mutex::default() };
    let runner = GateRunner { shared, options, config_hash, repeats, run };
    let mut shells: Vec<ShellRunner> = (0..options.jobs.get().min(chosen.len()))
        .map(|_| ShellRunner::new(budget, &config.root))
        .collect::<Result<_, _>>()?;
    let summary = Mutex::new(summary);
    let run_gate = |shell: &mut ShellRunner, &(index, gate): &(usize, &GateSpec)| {
        let report = runner.run_gate(gate, shell);
        summary.lock().add(index, report, run);
    };
    let numbered: Vec<(usize, &GateSpec)> = chosen.iter().copied().enumerate().collect();
    for batch in numbered.chunk_by(|(_, one), (_, next)| !one.alone && !next.alone) {
        ThreadPool::new(&mut shells)
            .map_until(batch, run_gate, |()| false)
            .map_err(Error::Thread)?;
    }
    summary.lock().report(&chosen, run);
    Ok(())
}

fn list(gates: &[&GateSpec], run: &Run) {
    for gate in gates {
        let is_qualified = gate.is_qualified();
        let status = if is_qualified { Status::Pass } else { Status::Warn };
        let control = if is_qualified { "has a control" } else { "unqualified" };
        let message = format!("{}: {} lane, {control}, not run", gate.name, gate.lane.name());
        let check = Check::new(format!("list/{}", gate.name), status, message);
        run.check(check.with_warning_kind(WarningKind::Information));
    }
}

fn file_hash(path: &Path) -> Result<Option<String>, Error> {
    match if_present(path, path.metadata())? {
        Some(metadata) if metadata.is_file() => Ok(sha256_of(path).map(Some).at(path)?),
        _ => Ok(None),
    }
}

/// Runs a gate, and repeats it if `--repeat` is given.
struct GateRunner<'a> {
    shared: GateContext<'a>,
    options: &'a GateOptions,
    config_hash: Option<String>,
    repeats: usize,
    run: &'a Run,
}

impl GateRunner<'_> {
    fn run_gate(&self, gate: &GateSpec, shell: &mut ShellRunner) -> GateReport {
        tracing::debug!(gate = gate.name, "running a gate");
        let started = Instant::now();
        let is_recording = self.options.task == GateTask::RecordBaselines;
        let mut report = match self.repeats {
            1 => GateAttempt::new(gate, &self.shared, shell).finish(is_recording),
            _ => self.run_repeatedly(gate, shell),
        };
        if started.elapsed() > Duration::from_secs(1) {
            let took = Duration::from_secs(started.elapsed().as_secs());
            report.check = report.check.note("took", format_duration(took));
        }
        report
    }

    /// The files that define `gate`, with their hashes: its baseline, and the scripts and programs
    /// that its commands name.
    fn defining_files(&self, gate: &GateSpec) -> Result<Vec<(PathBuf, Option<String>)>, Error> {
        let controls = gate.controls().into_iter().flat_map(ControlSpec::commands);
        let is_separator =
            |character: char| character.is_whitespace() || "\"';&|()<>=`".contains(character);
        let mut paths: Vec<PathBuf> =
            gate.baseline.iter().map(|baseline| self.shared.root.join(&baseline.file)).collect();
        for word in [&gate.run].into_iter().chain(controls).flat_map(|it| it.split(is_separator)) {
            let path = self.shared.root.join(word);
            let is_script =
                [".sh", ".bash", ".py", ".pl", ".rb", ".js"].iter().any(|it| word.ends_with(it));
            // brownout: allow(error-as-fact) the word may not be a path, and may be too long for one
            let mode = path.metadata().map_or(0, |metadata| metadata.permissions().mode());
            if is_script || mode & 0o111 != 0 {
                paths.push(path);
            }
        }
        paths.into_iter().map(|path| file_hash(&path).map(|hash| (path, hash))).collect()
    }

    /// Runs `gate` once for each repeat. Returns the worst result, with a note of the failure rate.
    fn run_repeatedly(&self, gate: &GateSpec, shell: &mut ShellRunner) -> GateReport {
        let rank = |report: &GateReport| report.check.status.severity();
        let (mut worst, mut statuses): (Option<GateReport>, Vec<Status>) = (None, Vec::new());
        let mut rounds = || -> Result<(), Error> {
            let mut definition = self.defining_files(gate)?;
            definition.push((self.options.config.clone(), self.config_hash.clone()));
            for round in 1..=self.repeats {
                shell.budget.remaining("before all the repeats had run")?;
                let report = GateAttempt::new(gate, &self.shared, shell).finish(false);
                for (path, hash) in &definition {
                    if file_hash(path)? != *hash {
                        return Err(Error::DefinitionChanged(path.clone()));
                    }
                }
                let status = report.check.status;
                let (name, repeats) = (&gate.name, self.repeats);
                self.run
                    .print_status(&format!("{name}, run {round} of {repeats}: {}", status.label()));
                statuses.push(status);
                worst = worst.take().filter(|worst| rank(worst) >= rank(&report)).or(Some(report));
            }
            Ok(())
        };
        let stopped = rounds().err().map(|error| format!("{}: {error}", gate.name));
        let mut report = match (worst, stopped) {
            (Some(worst), None) => worst,
            (Some(worst), Some(why)) if worst.check.status == Status::Fail => {
                GateReport { check: worst.check.note("stopped", why), ..worst }
            }
            (_, why) => GateReport {
                check: Check::new(check_id(gate), Status::CouldNotRun, why.unwrap_or_default()),
                overrides: Vec::new(),
            },
        };
        let [failed, unjudged] =
            [Status::Fail, Status::CouldNotRun].map(|status| count_status(&statuses, status));
        let judged = statuses.len() - unjudged;
        let percentage = (judged > 0).then(|| {
            format!(" ({:.0}% of the runs with a result)", 100.0 * failed as f64 / judged as f64)
        });
        let rate = format!(
            "of {}, {} passed, {failed} failed{} and {unjudged} could not run",
            pluralize(statuses.len(), "run"),
            judged - failed,
            percentage.unwrap_or_default()
        );
        report.check = report.check.note("rate", rate);
        self.run.count("runs_count", statuses.len() as u64);
        self.run.count("runs_failed_count", failed as u64);
        report
    }
}

fn count_status(statuses: &[Status], status: Status) -> usize {
    statuses.iter().filter(|&&other| other == status).count()
}

/// The statuses and overrides of all the gates in a run.
#[derive(Default)]
struct GateSummary {
    statuses: Vec<Status>,
    overrides: BTreeSet<String>,
    /// The reports of gates that finished before an earlier gate, by their position in the run.
    waiting: BTreeMap<usize, GateReport>,
}

impl GateSummary {
    /// Reports gates in configuration order, each as soon as all earlier gates have finished.
    fn add(&mut self, index: usize, report: GateReport, run: &Run) {
        self.waiting.insert(index, report);
        while let Some(GateReport { check, overrides }) = self.waiting.remove(&self.statuses.len())
        {
            self.statuses.push(check.status);
            self.overrides.extend(overrides);
            run.check(check);
        }
    }

    fn report(&self, gates: &[&GateSpec], run: &Run) {
        let unqualified = gates.iter().filter(|gate| !gate.is_qualified());
        let unqualified: Vec<&str> = unqualified.map(|gate| gate.name.as_str()).collect();
        let [passed, warned, failed, unjudged] =
            [Status::Pass, Status::Warn, Status::Fail, Status::CouldNotRun]
                .map(|status| count_status(&self.statuses, status));
        let total = pluralize(gates.len(), "gate");
        let problems = format!("{warned} warned, {failed} failed and {unjudged} could not run");
        run.note("summary", format!("of {total}, {passed} passed, {problems}"));
        if !unqualified.is_empty() {
            run.note("unqualified", unqualified.join(", "));
        }
        for text in &self.overrides {
            run.note("override", text);
        }
        run.count("gates_count", gates.len() as u64);
        run.count("gates_failed_count", failed as u64);
        run.count("gates_unjudged_count", unjudged as u64);
        run.count("gates_unqualified_count", unqualified.len() as u64);
        run.count("overrides_count", self.overrides.len() as u64);
    }
}
