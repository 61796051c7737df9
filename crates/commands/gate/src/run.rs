//! Implements `brownout gate`: selects the gates, runs them in parallel, and reports a summary.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use brownout_base::{Check, Status, WarningKind, pluralize};
use brownout_report::{Run, name_glob, sha256_of};
use toml::Spanned;

use crate::attempt::{GateAttempt, GateContext, GateReport, check_id};
use crate::config::{GateConfig, GateLane, GateSpec};
use crate::error::if_present;
use crate::shell::{RunBudget, ShellRunner};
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
            return Err(Error::NoSuchGate {
                name: name.clone(),
                known: names().collect::<Vec<&str>>().join(", "),
            });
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
    let (named, excluded) =
        (matching_names(&all, &options.names)?, matching_names(&all, &options.exclude)?);
    let is_chosen = |gate: &&GateSpec| {
        (named.is_empty() || named.contains(gate.name.as_str()))
            && options.lane.is_none_or(|lane| lane == gate.lane)
            && (options.task != GateTask::RecordBaselines
                || !named.is_empty()
                || gate.baseline.is_some())
    };
    let (skipped, chosen): (Vec<&GateSpec>, Vec<&GateSpec>) = all
        .iter()
        .copied()
        .filter(is_chosen)
        .partition(|gate| excluded.contains(gate.name.as_str()));
    if chosen.is_empty() {
        return Err(Error::EmptySelection);
    }
    let budget = RunBudget { started, total: options.budget.or(config.budget.map(|time| time.0)) };
    let repeats = match options.task {
        GateTask::InstallHook => {
            return hook::install(
                options,
                &config.root,
                &mut ShellRunner::new(budget, &config.root)?,
                run,
            );
        }
        GateTask::List => {
            list(&chosen, run);
            return Ok(());
        }
        GateTask::RecordBaselines => 1,
        GateTask::Run(repeats) => repeats.get(),
    };
    let ran: BTreeSet<&str> = chosen.iter().map(|gate| gate.name.as_str()).collect();
    all.iter()
        .filter(|gate| !ran.contains(gate.name.as_str()))
        .for_each(|gate| run.mark_id_not_run(&check_id(gate)));
    let mut summary = GateSummary::default();
    summary.overrides.extend(options.budget.zip(config.budget).map(|(given, configured)| {
        format!(
            "--budget is {}, instead of the configured {}",
            humantime::format_duration(given),
            humantime::format_duration(configured.0)
        )
    }));
    for gate in skipped {
        run.check(Check::warning(
            check_id(gate),
            WarningKind::AcceptedByUser,
            format!("{}: skipped by --exclude", gate.name),
        ));
        summary.overrides.insert(format!("--exclude skipped {}", gate.name));
    }
    let shared =
        GateContext { root: &config.root, unpinned: &options.unpin, tree: Mutex::default() };
    let runner = GateRunner { shared, options, config_hash, repeats, run };
    let mut shells: Vec<ShellRunner> = (0..options.jobs.get().min(chosen.len()))
        .map(|_| ShellRunner::new(budget, &config.root))
        .collect::<Result<_, _>>()?;
    for batch in chosen.chunk_by(|one, next| !one.alone && !next.alone) {
        runner.run_batch(batch, &mut shells, &mut summary);
    }
    summary.report(&chosen, run);
    Ok(())
}

fn list(gates: &[&GateSpec], run: &Run) {
    for gate in gates {
        let control = if gate.is_qualified() { "has a control" } else { "unqualified" };
        let message = format!("{}: {} lane, {control}, not run", gate.name, gate.lane.name());
        let check = Check::new(format!("list/{}", gate.name), Status::Pass, message);
        run.check(if gate.is_qualified() {
            check
        } else {
            check.into_warning(WarningKind::Information)
        });
    }
}

fn file_hash(path: &Path) -> Result<Option<String>, Error> {
    match if_present(path, path.metadata())? {
        Some(metadata) if metadata.is_file() => sha256_of(path).map(Some).map_err(Error::at(path)),
        _ => Ok(None),
    }
}

/// Runs gates on worker threads, and repeats them if `--repeat` is given.
struct GateRunner<'a> {
    shared: GateContext<'a>,
    options: &'a GateOptions,
    config_hash: Option<String>,
    repeats: usize,
    run: &'a Run,
}

impl GateRunner<'_> {
    /// Runs `gates` in parallel, one for each shell. Results are reported in configuration order,
    /// each as soon as all earlier gates have finished.
    fn run_batch(
        &self,
        gates: &[&GateSpec],
        shells: &mut [ShellRunner],
        summary: &mut GateSummary,
    ) {
        let (next, (sender, results)) = (AtomicUsize::new(0), mpsc::channel());
        std::thread::scope(|scope| {
            for shell in shells.iter_mut().take(gates.len()) {
                let (next, sender) = (&next, sender.clone());
                scope.spawn(move || {
                    let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                    taken.take_while(|&index| index < gates.len()).try_for_each(|index| {
                        sender.send((index, self.run_gate(gates[index], shell))).ok()
                    })
                });
            }
            drop(sender);
            let (mut waiting, mut reported) = (BTreeMap::new(), 0);
            for (index, report) in results {
                waiting.insert(index, report);
                while let Some(GateReport { check, overrides }) = waiting.remove(&reported) {
                    summary.statuses.push(check.status);
                    summary.overrides.extend(overrides);
                    self.run.check(check);
                    reported += 1;
                }
            }
        });
    }

    fn run_gate(&self, gate: &GateSpec, shell: &mut ShellRunner) -> GateReport {
        let (started, is_recording) =
            (Instant::now(), self.options.task == GateTask::RecordBaselines);
        let mut report = match self.repeats {
            1 => GateAttempt::new(gate, &self.shared, shell).finish(is_recording),
            _ => self.run_repeatedly(gate, shell),
        };
        if started.elapsed() > Duration::from_secs(1) {
            report.check = report.check.note(
                "took",
                humantime::format_duration(Duration::from_secs(started.elapsed().as_secs())),
            );
        }
        report
    }

    /// The files that define `gate`, with their hashes: its baseline, and the scripts and programs
    /// that its commands name.
    fn defining_files(&self, gate: &GateSpec) -> Result<Vec<(PathBuf, Option<String>)>, Error> {
        let commands = [&gate.run]
            .into_iter()
            .chain(gate.controls().iter().flat_map(|control| control.commands()));
        let is_separator =
            |character: char| character.is_whitespace() || "\"';&|()<>=`".contains(character);
        let mut paths: Vec<PathBuf> =
            gate.baseline.iter().map(|baseline| self.shared.root.join(&baseline.file)).collect();
        for path in commands
            .flat_map(|command| command.split(is_separator))
            .map(|word| self.shared.root.join(word))
        {
            let is_script = path.extension().is_some_and(|extension| {
                ["sh", "bash", "py", "pl", "rb", "js"].iter().any(|known| extension == *known)
            });
            // A word that is not a path can fail with ENAMETOOLONG, so every error is ignored.
            let is_program =
                path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o111 != 0); // brownout: allow(error-as-fact) the word may not be a path
            paths.extend((is_script || is_program).then_some(path));
        }
        paths.into_iter().map(|path| file_hash(&path).map(|hash| (path, hash))).collect()
    }

    /// Runs `gate` once for each repeat. Returns the worst result, with a note of the failure rate.
    fn run_repeatedly(&self, gate: &GateSpec, shell: &mut ShellRunner) -> GateReport {
        let rank = |report: &GateReport| {
            [Status::Pass, Status::Warn, Status::CouldNotRun, Status::Fail]
                .iter()
                .position(|&status| status == report.check.status)
        };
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
                self.run.print_status(&format!(
                    "{}, run {round} of {}: {}",
                    gate.name,
                    self.repeats,
                    report.check.status.label()
                ));
                statuses.push(report.check.status);
                worst = worst.take().filter(|worst| rank(worst) >= rank(&report)).or(Some(report));
            }
            Ok(())
        };
        let stopped = rounds().err().map(|error| format!("{}: {error}", gate.name));
        let unjudged = |why: &str| GateReport {
            check: Check::new(check_id(gate), Status::CouldNotRun, why),
            overrides: Vec::new(),
        };
        let mut report = match (worst, &stopped) {
            (Some(worst), None) => worst,
            (Some(worst), Some(why)) if worst.check.status == Status::Fail => {
                GateReport { check: worst.check.note("stopped", why), ..worst }
            }
            (_, why) => unjudged(why.as_deref().unwrap_or_default()),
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
}

impl GateSummary {
    fn report(&self, gates: &[&GateSpec], run: &Run) {
        let unqualified: Vec<&str> = gates
            .iter()
            .filter(|gate| !gate.is_qualified())
            .map(|gate| gate.name.as_str())
            .collect();
        let [passed, warned, failed, unjudged] =
            [Status::Pass, Status::Warn, Status::Fail, Status::CouldNotRun]
                .map(|status| count_status(&self.statuses, status));
        run.note("summary", format!("of {}, {passed} passed, {warned} warned, {failed} failed and {unjudged} could not run", pluralize(gates.len(), "gate")));
        if !unqualified.is_empty() {
            run.note("unqualified", unqualified.join(", "));
        }
        self.overrides.iter().for_each(|text| run.note("override", text));
        let counts = [
            ("gates", gates.len()),
            ("gates_failed", failed),
            ("gates_unjudged", unjudged),
            ("gates_unqualified", unqualified.len()),
            ("overrides", self.overrides.len()),
        ];
        counts
            .into_iter()
            .for_each(|(name, count)| run.count(&format!("{name}_count"), count as u64));
    }
}
