//! `brownout replay` for the findings of `brownout crash`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use brownout_base::{Check, Status};
use brownout_dirtree::Mirror;
use brownout_explore::{
    CONFIRMATIONS, Checker, Class, DEFAULT_WORKLOAD_LIMIT, Exhibit, Procedure, Rejection, Remark,
    Standard, WarningKind, Witness, Wreck, hang_limit, hold_controls, perform, try_fault,
};
use brownout_model::{Mode, Timeline, Tree};
use brownout_report::{Evidence, Run, command_line};

use crate::stored::{self, StoredWitness};
use crate::voice::{Voice, check_of, prefix};
use crate::{Error, ReplayOptions, crew};

/// The notes that say how a finding came about, which a replay does not change.
const KEPT_NOTES: [&str; 2] = ["first fault", "recovery fault"];

/// Builds the states of stored findings again, and runs the recovery and the check on them.
pub fn replay(evidence: &Evidence, options: &ReplayOptions, run: &Run) -> Result<(), Error> {
    let mut keep = options.keep.as_deref();
    evidence.with_findings(options.finding, |evidence, chosen| {
        let chosen: Vec<(&Check, StoredWitness)> = (chosen.iter())
            .map(|&check| Ok((check, StoredWitness::read(check, evidence)?)))
            .collect::<Result<_, Error>>()?;
        chosen
            .chunk_by(|a, b| a.1.scenario == b.1.scenario)
            .try_for_each(|chosen| replay_scenario(evidence, chosen, options, keep.take(), run))
    })
}

fn replay_scenario(
    evidence: &Evidence,
    chosen: &[(&Check, StoredWitness)],
    options: &ReplayOptions,
    keep: Option<&Path>,
    run: &Run,
) -> Result<(), Error> {
    let (first, name) = (&chosen[0], chosen[0].1.scenario.as_deref());
    let (timeline, mut scenario) = stored::load(evidence, name)?;
    let has_check = options.checking.check.is_some() || scenario.steps.check.is_some();
    let timeline = Arc::new(if has_check { timeline } else { timeline.with_epochs() });
    let rebuild = |stored: &StoredWitness, standard: &Arc<Standard>, rules| {
        stored.rebuild(evidence, &timeline, standard, rules)
    };
    if let Some(dir) = keep {
        let standard = Arc::new(Standard::new(&timeline, &scenario.roles)?);
        let exhibit = shown(&rebuild(&first.1, &standard, scenario.rules)?);
        let (tree, acks) = exhibit
            .as_ref()
            .map_or((&timeline.trace().start, &[][..]), |exhibit| (&exhibit.tree, &exhibit.acks));
        let dir =
            leave(dir, tree, acks).map_err(|cause| Error::Keep { path: dir.to_owned(), cause })?;
        let [data, acks] =
            ["data", "acks"].map(|name| command_line([&*dir.join(name).to_string_lossy()]));
        let number = first.0.finding.unwrap_or(1);
        run.note(
            "kept",
            format!(
                "finding {number}, as the crash left it: cd {data} && export BROWNOUT_ACKS={acks}"
            ),
        );
    }
    let site = scenario.resettle(&timeline, options.checking.scratch.as_deref())?;
    scenario.steps =
        scenario.steps.overridden(&options.checking, None, &timeline.tree_at(timeline.end()));
    if scenario.steps.server.is_some() {
        scenario.need_port()?;
    }
    let records = chosen.iter().any(|(_, stored)| stored.injects());
    let workers = crew::hire(&site, &scenario, &timeline, NonZeroUsize::MIN, records, run)?;
    let voice = brownout_explore::Voice(&Voice { run, prefix: &prefix(name) });
    let mut checker =
        Checker::new(workers, crew::terms(&scenario, options.checking.timeout), voice);
    // A check that has since been moved would fail on any state, and seem to reproduce every finding.
    let Some(standard) = hold_controls(&timeline, &mut checker, voice)? else {
        return Ok(());
    };
    for (check, stored) in chosen {
        let witness = rebuild(stored, &standard, scenario.rules)?;
        run.check(match repeat(&witness, &timeline, &mut checker)? {
            Repeat::Fails(rejection) => {
                let notes = check.detail.notes.iter().filter(|(label, _)| KEPT_NOTES.contains(&label.as_str())).cloned().collect();
                let again = Remark::new(&check.id, status_of(check), &check.message);
                check_of(rejection.annotate(Remark { excerpt: check.detail.excerpt.clone(), notes, ..again }))
            }
            Repeat::Passes => Check::new(&check.id, Status::Pass, format!("this state now passes. It was: {}", check.message)),
            Repeat::Unfired => {
                let message = format!("the fault never fired, because the program no longer makes that call. Run `crash` again. It was: {}", check.message);
                Check::new(&check.id, Status::CouldNotRun, message)
            }
        });
        run.count("states_checked_count", 1);
    }
    Ok(())
}

/// The status of the finding `check` when it fails again. One that was only a warning, as after a
/// lying sync that the user did not name, or that could not be judged, stays so.
fn status_of(check: &Check) -> brownout_explore::Status {
    match check.excused.unwrap_or(check.status) {
        Status::Warn => brownout_explore::Status::Warn(WarningKind::AllowedBehaviour),
        Status::CouldNotRun => brownout_explore::Status::CouldNotRun,
        _ => brownout_explore::Status::Fail,
    }
}

/// The state that `witness` starts from, if a crash left one.
fn shown(witness: &Witness) -> Option<Exhibit> {
    match witness {
        Witness::Crash(wreck) | Witness::Recovery(wreck, _) => Some(wreck.exhibit.clone()),
        Witness::Bereft(wreck) => Some(wreck.without_caches().0),
        Witness::Hang(_) => None,
    }
}

enum Repeat {
    Fails(Rejection),
    Passes,
    Unfired,
}

fn repeat(
    witness: &Witness,
    timeline: &Timeline,
    checker: &mut Checker<'_>,
) -> Result<Repeat, Error> {
    let mut class_of = |wreck: Option<&Wreck>| -> Result<Option<Class>, Error> {
        Ok(wreck
            .map(|wreck| checker.once(&wreck.exhibit, Procedure::Full))
            .transpose()?
            .and_then(|judgement| judgement.class))
    };
    let (rejection, fired) = match witness {
        Witness::Crash(wreck) => {
            let class = class_of(wreck.episode.after.as_deref())?;
            (checker.once(&wreck.exhibit, Procedure::Full)?.against(class.as_ref()), true)
        }
        Witness::Bereft(wreck) => {
            let class = class_of(Some(wreck))?;
            (
                checker
                    .once(&wreck.without_caches().0, Procedure::Full)?
                    .without_refusal(class.as_ref()),
                true,
            )
        }
        Witness::Recovery(wreck, fault) => {
            let (class, limit) = (class_of(Some(wreck))?, checker.limit);
            let (mut rejection, mut fired) = (None, false);
            for _ in 0..CONFIRMATIONS {
                if rejection.is_none() {
                    let trial = try_fault(checker.worker()?, wreck, fault, limit)?;
                    fired |= trial.as_ref().is_ok_and(|trial| trial.recording.firing.is_some());
                    rejection =
                        trial.map_or_else(Some, |trial| trial.judgement.against(class.as_ref()));
                }
            }
            (rejection, fired)
        }
        Witness::Hang(fault) => {
            let start = &timeline.trace().start;
            let usual =
                checker.worker()?.rerun(start, Mode::Plain, DEFAULT_WORKLOAD_LIMIT)?.elapsed;
            let limit = hang_limit(usual).max(checker.limit);
            match perform(checker.worker()?, start, fault, limit, None)? {
                Ok(done) => {
                    (done.failure.filter(Rejection::is_hang), done.recording.firing.is_some())
                }
                Err(runaway) => (Some(runaway), true),
            }
        }
    };
    Ok(rejection.map_or(if fired { Repeat::Passes } else { Repeat::Unfired }, Repeat::Fails))
}

fn leave(dir: &Path, tree: &Tree, acks: &[u8]) -> io::Result<PathBuf> {
    fs::create_dir_all(dir)?;
    if fs::read_dir(dir)?.next().is_some() {
        return Err(io::ErrorKind::DirectoryNotEmpty.into());
    }
    let dir = std::path::absolute(dir)?;
    fs::create_dir(dir.join("data"))?;
    Mirror::new(&dir.join("data")).lay_out(tree)?;
    fs::write(dir.join("acks"), acks).map(|()| dir)
}
