//! `brownout replay` for the findings of `brownout crash`.

use std::num::NonZeroUsize;
use std::path::Path;
use std::{fs, io};

use brownout_core::{Check, Detail, Evidence, Run, Status, command_line};
use brownout_model::{Durability, State, Timeline};

use crate::checking::{Checker, Procedure};
use crate::examine::Voice;
use crate::layout::{lay_out, now};
use crate::stored::{self, StoredCrash};
use crate::{Error, ReplayOptions, controls};

/// Builds the states of stored findings again, and runs the recovery and the check on them.
pub fn replay(evidence: &Evidence, options: &ReplayOptions, run: &Run) -> Result<(), Error> {
    let chosen: Vec<&Check> = evidence
        .findings()
        .filter(|check| options.finding.is_none_or(|number| check.finding == Some(number)))
        .collect();
    if chosen.is_empty() {
        return Err(Error::NoSuchFinding(match (evidence.findings().count(), options.finding) {
            (count @ 1.., Some(number)) => {
                format!("there is no finding {number}: they are numbered from 1 to {count}")
            }
            _ => "the evidence holds no finding to replay".to_owned(),
        }));
    }
    let (timeline, scenario) = stored::load(evidence)?;
    let durability = Durability::new(&timeline, scenario.rules);
    let state_of = |check: &Check| {
        StoredCrash::read(check, evidence)
            .map(|crash| durability.state(&durability.crash(crash.point, &crash.lost)))
    };
    let states: Vec<State> =
        chosen.iter().map(|check| state_of(check)).collect::<Result<_, _>>()?;
    if let Some(dir) = &options.keep {
        let dir = keep(dir, &timeline, &states[0])
            .map_err(|cause| Error::Keep { path: dir.clone(), cause })?;
        let [data, acks] =
            ["data", "acks"].map(|name| command_line([&*dir.join(name).to_string_lossy()]));
        let number = chosen[0].finding.unwrap_or(1);
        run.note(
            "kept",
            format!(
                "finding {number}, as the crash left it: cd {data} && export BROWNOUT_ACKS={acks}"
            ),
        );
    }
    let site = scenario.site(&timeline, options.checking.scratch.as_deref())?;
    let steps = scenario.steps.overridden(&options.checking, &timeline.tree_at(timeline.end()));
    let mut checker =
        Checker::new(&site, &timeline, &steps, NonZeroUsize::MIN, options.checking.timeout, run)?;
    // A check that has since been moved would fail on any state, and seem to reproduce every finding.
    if !controls::hold(&timeline, &mut checker, Voice { run, prefix: "crash" })? {
        return Ok(());
    }
    for (check, state) in chosen.into_iter().zip(&states) {
        run.check(match checker.once(state, Procedure::Full)? {
            Some(rejection) => {
                let detail = Detail { excerpt: check.detail.excerpt.clone(), notes: Vec::new() };
                rejection.annotate(Check {
                    detail,
                    ..Check::new(&check.id, Status::Fail, &check.message)
                })
            }
            None => Check::new(
                &check.id,
                Status::Pass,
                format!("this state now passes. It was: {}", check.message),
            ),
        });
    }
    run.count("states_checked_count", states.len() as u64);
    Ok(())
}

fn keep(dir: &Path, timeline: &Timeline, state: &State) -> io::Result<std::path::PathBuf> {
    fs::create_dir_all(dir)?;
    if fs::read_dir(dir)?.next().is_some() {
        return Err(io::ErrorKind::DirectoryNotEmpty.into());
    }
    lay_out(&dir.join("data"), &state.tree, now())?;
    fs::write(dir.join("acks"), &timeline.trace().acks[..state.acked])?;
    std::path::absolute(dir)
}
