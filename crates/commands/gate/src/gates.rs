//! `brownout gate`: chooses the gates, runs them side by side, and sums them up.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use brownout_base::{Check, Status, WarningKind};
use brownout_report::{Run, sha256_of};
use globset::GlobBuilder;
use toml::Spanned;

use crate::attempt::{Attempt, Outcome, Site, id_of};
use crate::config::{Config, Gate, Lane};
use crate::error::if_present;
use crate::shell::{Budget, Shell};
use crate::{Error, counted, hook};

/// What to do with the gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateTask {
    /// Run each this many times.
    Run(NonZeroUsize),
    /// Show them, and run none.
    List,
    /// Write their baselines.
    RecordBaselines,
    /// Have git run them before a push.
    InstallHook,
}

/// What `brownout gate` was asked for.
#[derive(Debug)]
pub struct GateOptions {
    /// The configuration.
    pub config: PathBuf,
    /// Names or globs. None means all.
    pub names: Vec<String>,
    /// Gates to skip.
    pub exclude: Vec<String>,
    /// The only lane to run.
    pub lane: Option<Lane>,
    /// Tools that need not be as pinned.
    pub unpin: Vec<String>,
    /// In place of the configuration's.
    pub budget: Option<Duration>,
    /// How many gates run at once.
    pub jobs: NonZeroUsize,
    /// Whether a warning fails the run, which the hook must ask for too.
    pub deny_warnings: bool,
    /// What to do.
    pub task: GateTask,
}

/// The names of the gates that `globs` match. Each must match one.
fn matching<'a>(gates: &[&'a Gate], globs: &[String]) -> Result<BTreeSet<&'a str>, Error> {
    let (names, mut matched) = (|| gates.iter().map(|gate| gate.name.as_str()), BTreeSet::new());
    for name in globs {
        let glob = GlobBuilder::new(name).case_insensitive(true).build()?.compile_matcher();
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
    let config_hash = hash_of(&options.config)?;
    let config = Config::load(&options.config)?;
    let all: Vec<&Gate> = config.gates.iter().map(Spanned::get_ref).collect();
    if all.is_empty() {
        return Err(Error::NoGates(options.config.clone()));
    }
    let is_needed =
        |name: &&String| all.iter().flat_map(|gate| &gate.needs).any(|need| need.tool == **name);
    if let Some(name) = options.unpin.iter().find(|name| !is_needed(name)) {
        return Err(Error::NoSuchTool(name.clone()));
    }
    let (named, excluded) = (matching(&all, &options.names)?, matching(&all, &options.exclude)?);
    let is_chosen = |gate: &&Gate| {
        (named.is_empty() || named.contains(gate.name.as_str()))
            && options.lane.is_none_or(|lane| lane == gate.lane)
            && (options.task != GateTask::RecordBaselines
                || !named.is_empty()
                || gate.baseline.is_some())
    };
    let (skipped, chosen): (Vec<&Gate>, Vec<&Gate>) = all
        .iter()
        .copied()
        .filter(is_chosen)
        .partition(|gate| excluded.contains(gate.name.as_str()));
    if chosen.is_empty() {
        return Err(Error::EmptySelection);
    }
    let budget = Budget { started, whole: options.budget.or(config.budget.map(|time| time.0)) };
    let repeats = match options.task {
        GateTask::InstallHook => {
            return hook::install(
                options,
                &config.root,
                &mut Shell::new(budget, &config.root)?,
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
        .for_each(|gate| run.leave_out_id(&id_of(gate)));
    let mut summary = Summary::default();
    summary.overrides.extend(options.budget.zip(config.budget).map(|(given, written)| {
        format!(
            "--budget is {}, in place of {}",
            humantime::format_duration(given),
            humantime::format_duration(written.0)
        )
    }));
    for gate in skipped {
        run.check(Check::warning(
            id_of(gate),
            WarningKind::AcceptedByUser,
            format!("{}: skipped by --exclude", gate.name),
        ));
        summary.overrides.insert(format!("--exclude skipped {}", gate.name));
    }
    let site = Site { root: &config.root, unpinned: &options.unpin, tree: Mutex::default() };
    let runner = Runner { site, options, config_hash, repeats, run };
    let mut shells: Vec<Shell> = (0..options.jobs.get().min(chosen.len()))
        .map(|_| Shell::new(budget, &config.root))
        .collect::<Result<_, _>>()?;
    for batch in chosen.chunk_by(|one, next| !one.alone && !next.alone) {
        runner.run_batch(batch, &mut shells, &mut summary);
    }
    summary.report(&chosen, run);
    Ok(())
}

fn list(gates: &[&Gate], run: &Run) {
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

fn hash_of(path: &Path) -> Result<Option<String>, Error> {
    match if_present(path, path.metadata())? {
        Some(found) if found.is_file() => sha256_of(path).map(Some).map_err(Error::at(path)),
        _ => Ok(None),
    }
}

struct Runner<'a> {
    site: Site<'a>,
    options: &'a GateOptions,
    config_hash: Option<String>,
    repeats: usize,
    run: &'a Run,
}

impl Runner<'_> {
    /// Reports them in their order, each as soon as those before it are done.
    fn run_batch(&self, gates: &[&Gate], shells: &mut [Shell], summary: &mut Summary) {
        let (next, (sender, results)) = (AtomicUsize::new(0), mpsc::channel());
        std::thread::scope(|scope| {
            for shell in shells.iter_mut().take(gates.len()) {
                let (next, sender) = (&next, sender.clone());
                scope.spawn(move || {
                    let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                    taken
                        .take_while(|&at| at < gates.len())
                        .try_for_each(|at| sender.send((at, self.repeat(gates[at], shell))).ok())
                });
            }
            drop(sender);
            let (mut waiting, mut reported) = (BTreeMap::new(), 0);
            for (at, outcome) in results {
                waiting.insert(at, outcome);
                while let Some(Outcome { check, overrides }) = waiting.remove(&reported) {
                    summary.statuses.push(check.status);
                    summary.overrides.extend(overrides);
                    self.run.check(check);
                    reported += 1;
                }
            }
        });
    }

    fn repeat(&self, gate: &Gate, shell: &mut Shell) -> Outcome {
        let (started, is_recording) =
            (Instant::now(), self.options.task == GateTask::RecordBaselines);
        let mut outcome = match self.repeats {
            1 => Attempt::new(gate, &self.site, shell).finish(is_recording),
            _ => self.rate(gate, shell),
        };
        if started.elapsed() > Duration::from_secs(1) {
            outcome.check = outcome.check.note(
                "took",
                humantime::format_duration(Duration::from_secs(started.elapsed().as_secs())),
            );
        }
        outcome
    }

    /// The configuration, the baseline, and the programs and scripts that the commands name, each with its hash.
    fn definition(&self, gate: &Gate) -> Result<Vec<(PathBuf, Option<String>)>, Error> {
        let commands = [&gate.run]
            .into_iter()
            .chain(gate.controls().iter().flat_map(|control| control.commands()));
        let is_break = |letter: char| letter.is_whitespace() || "\"';&|()<>=`".contains(letter);
        let mut paths: Vec<PathBuf> =
            gate.baseline.iter().map(|baseline| self.site.root.join(&baseline.file)).collect();
        for path in commands
            .flat_map(|command| command.split(is_break))
            .map(|word| self.site.root.join(word))
        {
            let is_script = path.extension().is_some_and(|end| {
                ["sh", "bash", "py", "pl", "rb", "js"].iter().any(|known| end == *known)
            });
            // A word that is no path may be too long for one.
            let is_program =
                path.metadata().is_ok_and(|found| found.permissions().mode() & 0o111 != 0); // brownout: allow(error-as-fact) the word is only a guess at a path
            paths.extend((is_script || is_program).then_some(path));
        }
        paths.into_iter().map(|path| hash_of(&path).map(|hash| (path, hash))).collect()
    }

    /// Runs `gate` again and again. Its worst outcome stands for all.
    fn rate(&self, gate: &Gate, shell: &mut Shell) -> Outcome {
        let rank = |outcome: &Outcome| {
            [Status::Pass, Status::Warn, Status::CouldNotRun, Status::Fail]
                .iter()
                .position(|&status| status == outcome.check.status)
        };
        let (mut worst, mut statuses): (Option<Outcome>, Vec<Status>) = (None, Vec::new());
        let mut rounds = || -> Result<(), Error> {
            let mut definition = self.definition(gate)?;
            definition.push((self.options.config.clone(), self.config_hash.clone()));
            for round in 1..=self.repeats {
                shell.budget.left("before all its repeats were made")?;
                let outcome = Attempt::new(gate, &self.site, shell).finish(false);
                for (path, hash) in &definition {
                    if hash_of(path)? != *hash {
                        return Err(Error::Redefined(path.clone()));
                    }
                }
                self.run.status(&format!(
                    "{}, run {round} of {}: {}",
                    gate.name,
                    self.repeats,
                    outcome.check.status.label()
                ));
                statuses.push(outcome.check.status);
                worst =
                    worst.take().filter(|worst| rank(worst) >= rank(&outcome)).or(Some(outcome));
            }
            Ok(())
        };
        let stopped = rounds().err().map(|error| format!("{}: {error}", gate.name));
        let unjudged = |why: &str| Outcome {
            check: Check::new(id_of(gate), Status::CouldNotRun, why),
            overrides: Vec::new(),
        };
        let mut outcome = match (worst, &stopped) {
            (Some(worst), None) => worst,
            (Some(worst), Some(why)) if worst.check.status == Status::Fail => {
                Outcome { check: worst.check.note("stopped", why), ..worst }
            }
            (_, why) => unjudged(why.as_deref().unwrap_or_default()),
        };
        let [failed, unjudged] =
            [Status::Fail, Status::CouldNotRun].map(|status| tally(&statuses, status));
        let judged = statuses.len() - unjudged;
        let share = (judged > 0)
            .then(|| format!(" ({:.0}% of those judged)", 100.0 * failed as f64 / judged as f64));
        let rate = format!(
            "of {}, {} passed, {failed} failed{} and {unjudged} could not run",
            counted(statuses.len(), "run"),
            judged - failed,
            share.unwrap_or_default()
        );
        outcome.check = outcome.check.note("rate", rate);
        self.run.count("runs_count", statuses.len() as u64);
        self.run.count("runs_failed_count", failed as u64);
        outcome
    }
}

fn tally(statuses: &[Status], status: Status) -> usize {
    statuses.iter().filter(|&&other| other == status).count()
}

#[derive(Default)]
struct Summary {
    statuses: Vec<Status>,
    overrides: BTreeSet<String>,
}

impl Summary {
    fn report(&self, gates: &[&Gate], run: &Run) {
        let unqualified: Vec<&str> = gates
            .iter()
            .filter(|gate| !gate.is_qualified())
            .map(|gate| gate.name.as_str())
            .collect();
        let [passed, warned, failed, unjudged] =
            [Status::Pass, Status::Warn, Status::Fail, Status::CouldNotRun]
                .map(|status| tally(&self.statuses, status));
        run.note("summary", format!("of {}, {passed} passed, {warned} warned, {failed} failed and {unjudged} could not run", counted(gates.len(), "gate")));
        if !unqualified.is_empty() {
            run.note("unqualified", unqualified.join(", "));
        }
        self.overrides.iter().for_each(|words| run.note("override", words));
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
