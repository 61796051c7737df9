//! Prepares the data directory and records the workload in it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_core::{Check, Status};
use brownout_model::Timeline;
use brownout_record::{Outside, Ownership, Workload, record, snapshot};
use brownout_sys::{Ending, Job, Keeper};

use crate::Error;
use crate::command::Command;
use crate::examine::Voice;
use crate::layout::{lay_out, now};
use crate::site::Site;

const MOST_PATHS_SHOWN: usize = 5;

/// Fills the data directory with a copy of `from`.
pub(crate) fn copy_in(site: &Site, from: &Path) -> Result<(), Error> {
    lay_out(site.data(), &snapshot(from, Ownership::Theirs)?, now())
        .map_err(|cause| site.unusable(cause))
}

/// Runs `setup` in the data directory, and ends whatever it leaves running.
pub(crate) fn set_up(site: &Site, setup: &Command, limit: Duration) -> Result<(), Error> {
    let job = Job {
        argv: setup.0.clone(),
        cwd: site.data().into(),
        env: environment(site),
        limit,
        spare_descendants: false,
    };
    let outcome = Keeper::start(None)?.run(&job)?;
    require_success(site, "set-up", setup, outcome.ending, outcome.output)
}

/// What every command has added to its environment.
pub(crate) fn environment(site: &Site) -> Vec<(std::ffi::OsString, std::ffi::OsString)> {
    vec![("PWD".into(), site.data().into())]
}

fn require_success(
    site: &Site,
    step: &'static str,
    command: &Command,
    ending: Ending,
    output: String,
) -> Result<(), Error> {
    let remedy = match ending {
        Ending::Exited(0) => return Ok(()),
        Ending::TimedOut(_) => "If it needs longer, raise --workload-timeout.".to_owned(),
        _ => format!("It must succeed when nothing goes wrong: mend it.{}", command.path_hint()),
    };
    site.require_room()?;
    Err(Error::Step { step, ending, remedy, output })
}

/// Records `workload`, and reports what a user should know about the recording.
pub(crate) fn capture(
    site: &Site,
    workload: &Command,
    limit: Duration,
    voice: Voice<'_>,
) -> Result<Timeline, Error> {
    let progress = voice.run.progress("recording", None);
    let recording = record(Workload {
        argv: &workload.0,
        dir: site.data(),
        env: &environment(site),
        stdin: true,
        limit,
    })?;
    drop(progress);
    require_success(site, "workload", workload, recording.ending, recording.stderr)?;
    let timeline = Timeline::new(recording.trace)?;
    if !timeline.ops().any(|op| timeline.changes_tree(op)) {
        let Outside { lasting, passing } = recording.outside;
        let elsewhere =
            Some(some_of(&[lasting, passing].concat())).filter(|paths| !paths.is_empty());
        return Err(Error::Untouched(
            elsewhere.map_or(String::new(), |paths| format!(". It wrote to {paths}")),
        ));
    }
    let trace = timeline.trace();
    let processes: BTreeSet<&str> =
        trace.origins.iter().map(|origin| origin.process.as_str()).collect();
    let names: Vec<&str> = processes
        .iter()
        .take(MOST_PATHS_SHOWN)
        .copied()
        .chain((processes.len() > MOST_PATHS_SHOWN).then_some("others"))
        .collect();
    let message = format!(
        "recorded {} operations by {}; applying them gives the real final tree",
        trace.ops.len(),
        names.join(", ")
    );
    voice.check(Check::new("recording", Status::Pass, message));
    voice.count("recording_ns", recording.elapsed.as_nanos() as u64);
    if recording.refused_ring {
        voice.run.note(
            "io_uring",
            "the workload asked for it and was told that there is none, so this tests its fallback",
        );
    }
    if let Some(grace) = recording.killed_after {
        let message = format!(
            "processes were still running {grace:?} after the workload ended, and were killed. Have it wait for them"
        );
        voice.check(Check::new("recording/left-running", Status::Warn, message));
    }
    report_outside(&recording.outside, voice);
    if acks_come_late(&timeline) {
        let message = "every acknowledgement came after the last change, so none is tested against a later crash. \
                       If the workload buffers its output, flush it after each commit";
        voice.check(Check::new("recording/late-acknowledgements", Status::Warn, message));
    }
    Ok(timeline)
}

fn report_outside(Outside { lasting, passing }: &Outside, voice: Voice<'_>) {
    if !lasting.is_empty() {
        let message = format!(
            "the workload wrote outside the data directory, where no crash is simulated: {}. If that is part of its data, move it inside",
            some_of(lasting)
        );
        voice.check(Check::new("recording/outside-writes", Status::Warn, message));
    }
    if !passing.is_empty() {
        voice
            .run
            .note("outside", format!("the workload also made or removed {}", some_of(passing)));
    }
}

fn some_of(paths: &[PathBuf]) -> String {
    let shown: Vec<String> = paths
        .iter()
        .take(MOST_PATHS_SHOWN)
        .map(|path| brownout_model::printable(path.as_os_str().as_encoded_bytes()))
        .collect();
    let more = paths.len() - shown.len();
    shown.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

/// Whether several lines were printed, and all of them when the work was over.
fn acks_come_late(timeline: &Timeline) -> bool {
    let last_change = timeline.ops().rev().find(|&op| timeline.changes_tree(op));
    let lines = timeline.trace().acks.trim_ascii().split(|&byte| byte == b'\n').count();
    lines > 1 && last_change.is_some_and(|op| timeline.acked_at(op.after()) == 0)
}
