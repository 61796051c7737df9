//! `brownout replay` for the findings of `brownout crash`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use brownout_base::{Check, Reporter, Status, WarningKind};
use brownout_dirtree::DirMirror;
use brownout_explore::{Checker, Invariants, ReplayResult};
use brownout_model::FileTree;
use brownout_report::{Evidence, Run, command_line};

use crate::runner::CommandRunner;
use crate::scenario::scenario_reporter;
use crate::stored::{self, StoredReproducer};
use crate::user_dirs::UserDirs;
use crate::{AckPattern, CheckOptions, Error, ReplayOptions, Result};

/// The labels of notes that describe how a finding arose. A replay copies these unchanged.
const COPIED_NOTES: [&str; 3] = ["first fault", "recovery fault", "schedule"];

/// Rebuilds the state of each stored finding, and runs the recovery and check commands on it.
pub fn replay(evidence: &Evidence, options: &ReplayOptions, run: &Run) -> Result<()> {
    let mut keep_in = options.keep_in.as_deref();
    evidence.with_findings(options.finding, |evidence, chosen| {
        let chosen: Vec<(&Check, StoredReproducer)> = (chosen.iter())
            .map(|&check| Ok((check, StoredReproducer::read(check, evidence)?)))
            .collect::<Result<_, Error>>()?;
        chosen
            .chunk_by(|a, b| a.1.scenario == b.1.scenario)
            .try_for_each(|chosen| replay_scenario(evidence, chosen, options, keep_in.take(), run))
    })
}

fn replay_scenario(
    evidence: &Evidence,
    chosen: &[(&Check, StoredReproducer)],
    options: &ReplayOptions,
    keep_in: Option<&Path>,
    run: &Run,
) -> Result<()> {
    let (first_check, first) = &chosen[0];
    let name = first.scenario.as_deref();
    let (timeline, mut scenario) = stored::load(evidence, name)?;
    let CheckOptions { check, read, ack, .. } = &options.checking;
    let has_check = check.is_some() || read.is_some() || scenario.commands.check.is_some();
    let timeline = Arc::new(if has_check { timeline } else { timeline.with_epochs() });
    let rebuild = |stored: &StoredReproducer, invariants: &Arc<Invariants>, rules| {
        stored.rebuild(evidence, &timeline, invariants, rules)
    };
    if let Some(dir) = keep_in {
        let invariants = Arc::new(Invariants::new(&timeline, &scenario.roles)?);
        let input = rebuild(first, &invariants, scenario.rules)?.input();
        let (tree, acks) = input
            .as_ref()
            .map_or((&timeline.trace().start, &[][..]), |input| (&input.tree, &input.acks));
        let acks = AckPattern::select(ack.as_ref().or(scenario.commands.ack.as_ref()), acks);
        let dir = write_state(dir, tree, &acks, &scenario.dirs)
            .map_err(|cause| Error::KeepIn { path: dir.to_owned(), cause })?;
        let [data, acks] =
            ["data", "acks"].map(|name| command_line([&*dir.join(name).to_string_lossy()]));
        let number = first_check.finding.unwrap_or(1);
        let mut command = format!("cd {data} && export BROWNOUT_ACKS={acks}");
        if let Some(input) = input.as_ref().filter(|input| !input.recovery_acks.is_empty()) {
            let path = dir.join("recovery-acks");
            fs::write(&path, &input.recovery_acks)
                .map_err(|cause| Error::KeepIn { path: dir.clone(), cause })?;
            command +=
                &format!(" BROWNOUT_RECOVERY_ACKS={}", command_line([&*path.to_string_lossy()]));
        }
        let mut text = format!("finding {number}, in its crashed state: {command}");
        let copies = scenario.dirs.copies_beside(&dir.join("data")).extra_dirs;
        for (extra, (_, copy)) in scenario.dirs.extra.iter().zip(&copies) {
            text += &format!("\n--data {:?} is in {copy:?}", extra.shown);
        }
        run.note("kept", text);
    }
    let workspace = scenario.recreate_workspace(&timeline, options.checking.scratch.as_deref())?;
    scenario.override_commands(&options.checking, None, &timeline)?;
    let records = chosen.iter().any(|(_, stored)| stored.injects());
    let mut runners =
        CommandRunner::pool(&workspace, &scenario, &timeline, NonZeroUsize::MIN, records, run)?;
    let reporter = scenario_reporter(run, name);
    let mut checker =
        Checker::new(&mut runners, scenario.check_config(options.checking.timeout), &reporter);
    // Run the controls first: a broken check command would appear to reproduce every finding.
    let Some(invariants) = checker.run_controls(&timeline)? else { return Ok(()) };
    for (check, stored) in chosen {
        let reproducer = rebuild(stored, &invariants, scenario.rules)?;
        let result = checker.replay(&reproducer, &timeline.trace().start)?;
        run.check(replayed_check(check, result, &reporter));
        run.count("states_checked_count", 1);
    }
    Ok(())
}

/// The check to report for the stored finding `original`, whose replay had `result`.
fn replayed_check(original: &Check, result: ReplayResult, reporter: &Reporter) -> Check {
    let Check { id, message, detail, .. } = original;
    let (status, now) = match result {
        ReplayResult::Passes => (Status::Pass, "this state now passes"),
        ReplayResult::FaultNotHit => (
            Status::CouldNotRun,
            "the fault never fired, because the program no longer makes that call. Run `crash` again",
        ),
        ReplayResult::OtherHarm(mut check) => {
            check.id = reporter.full_id(&check.id);
            return *check;
        }
        ReplayResult::Fails(rejection) => {
            // A finding that was only a warning or could-not-run keeps that status.
            let mut check = match original.excused.unwrap_or(original.status) {
                Status::Warn => Check::warning(id, WarningKind::AllowedBehaviour, message),
                Status::CouldNotRun => Check::new(id, Status::CouldNotRun, message),
                _ => Check::new(id, Status::Fail, message),
            };
            check.detail.excerpt.clone_from(&detail.excerpt);
            check.detail.notes.clone_from(&detail.notes);
            check.detail.notes.retain(|(label, _)| COPIED_NOTES.contains(&label.as_str()));
            return rejection.annotate(check);
        }
    };
    Check::new(id, status, format!("{now}. The finding was: {message}"))
}

/// Writes a crash state and its acknowledgements to `dir` for `--keep-in`. `dir` must be empty.
fn write_state(dir: &Path, tree: &FileTree, acks: &[u8], dirs: &UserDirs) -> io::Result<PathBuf> {
    fs::create_dir_all(dir)?;
    if fs::read_dir(dir)?.next().is_some() {
        return Err(io::ErrorKind::DirectoryNotEmpty.into());
    }
    let dir = std::path::absolute(dir)?;
    fs::create_dir(dir.join("data"))?;
    DirMirror::at(dirs.copies_beside(&dir.join("data"))).materialize(tree)?;
    fs::write(dir.join("acks"), acks).map(|()| dir)
}
