//! Prepares the data directory, and makes the first recording of the workload.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use brownout_base::{Reporter, Status, abbreviated_list, printable};
use brownout_dirtree::{DirMirror, DirOwner, snapshot};
use brownout_explore::{CrashTestStep, Rejection, WorkloadRun};
use brownout_model::{Change, InodeBody, InodeKind, RecorderFaultMode, Timeline};
use brownout_record::{ChangesOutsideDataDir, OpPositionSampler, Schedule, SchedulingSummary};

use crate::caveat::{CaveatKind, RecordingCaveat, acks_are_batched, acks_come_late};
use crate::command::UserCommand;
use crate::outside::enclosing_dirs;
use crate::runner::{CommandRunner, LINGER_TIMEOUT, rejection};
use crate::scenario::Scenario;
use crate::schedules::FirstRunTiming;
use crate::workspace::CrashWorkspace;
use crate::{Error, Result};

/// The timeout for the `--ready` probe that checks that no server is answering yet.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// A sync that is held for this long may have caused the workload to time out.
const NOTICEABLE_HOLD: Duration = Duration::from_millis(20);

/// Copies the user's directory `source` to `to`.
///
/// An absolute symlink into the `--from` directory `from` is redirected into the data directory.
/// Otherwise the workload could write to the user's original through that link.
pub(crate) fn copy_start_tree(
    workspace: &CrashWorkspace,
    source: &Path,
    to: &Path,
    from: Option<&Path>,
) -> Result<()> {
    let mut tree = snapshot(source, DirOwner::User, &mut workspace.spool())?.tree;
    let mut copy = || -> io::Result<()> {
        std::fs::create_dir_all(to)?;
        let Some(from) = from else { return DirMirror::new(to).materialize(&tree) };
        let original = from.canonicalize()?;
        for (_, dentry, inode) in tree.paths() {
            let Some(node) = tree.node(inode) else { continue };
            let InodeBody::Symlink(target) = &node.body else { continue };
            let target = Path::new(OsStr::from_bytes(target));
            let top = target
                .ancestors()
                .filter(|dir| dir.is_absolute())
                // brownout: allow(error-as-fact) `from` resolves, so this is another directory
                .find(|dir| dir.canonicalize().is_ok_and(|dir| dir == original));
            let Some(rest) = top.and_then(|top| target.strip_prefix(top).ok()) else { continue };
            let target = workspace.data_dir().join(rest).into_os_string().into_encoded_bytes();
            let (kind, attrs) = (InodeKind::Symlink(target.into()), (*node.attrs).clone());
            let inode = tree.next_inode();
            let link = Change::Create { inode, dentry: Some(dentry.clone()), kind, attrs };
            tree.apply(&Change::Unlink { dentry })
                .and_then(|()| tree.apply(&link))
                .map_err(io::Error::other)?;
        }
        DirMirror::new(to).materialize(&tree)
    };
    copy().map_err(|cause| workspace.scratch_error(cause))
}

/// Runs `setup` in the data directory, and kills any processes that it leaves running.
pub(crate) fn run_setup(
    workspace: &CrashWorkspace,
    scenario: &Scenario,
    setup: &UserCommand,
    timeout: Duration,
) -> Result<()> {
    let mut runner = CommandRunner::in_place(workspace, scenario)?;
    let result = runner.run(setup, scenario.environment(), timeout, false)?;
    if result.exit.is_success() {
        return runner.save_setup_state();
    }
    workspace.require_free_space()?;
    Err(command_error(
        rejection(CrashTestStep::Setup, result.exit, result.output)
            .with_hung_processes(|| result.hung_processes),
        setup,
        scenario,
        Duration::ZERO,
    ))
}

/// Builds the error, with a remedy, for a command that failed before any crash was simulated.
/// `longest_hold` is the longest time for which one of its syncs was held.
fn command_error(
    failure: Rejection,
    command: &UserCommand,
    scenario: &Scenario,
    longest_hold: Duration,
) -> Error {
    let remedy = match (failure.is_hang(), failure.step) {
        (true, CrashTestStep::Server) => {
            "Check that --ready succeeds once the server is up, or raise --workload-timeout."
        }
        (true, _) => "If it needs longer, raise --workload-timeout.",
        (false, CrashTestStep::Server) => {
            "Fix the --serve command: the server must keep running until brownout stops it."
        }
        (false, _) => "Fix the command: it must succeed when there is no crash or fault.",
    };
    let mut hint = if failure.is_hang() { String::new() } else { scenario.path_hint(command) };
    let output = failure.reason.to_ascii_lowercase();
    let mount_errors = ["cross-device", "exdev", "resource busy", "ebusy"];
    if !scenario.dirs.extra.is_empty() && mount_errors.iter().any(|text| output.contains(text)) {
        hint += " Each --data directory is a mount point: it cannot be removed or renamed, and no \
                 file can be renamed or linked into or out of it. If the program needs that, give \
                 --data a parent directory.";
    }
    if longest_hold >= NOTICEABLE_HOLD {
        hint += &format!(
            " To simulate a slow disk, brownout held its syncs for up to {} ms. If that made it \
             time out, lower --max-hold.",
            longest_hold.as_millis()
        );
    }
    failure.into_error(format!("{remedy}{hint}")).into()
}

/// Records the workload in the data directory. Adds to `scenario` what the recording shows about
/// the workload, and reports the recording's caveats. Returns the trace, the value of `clock` at
/// each operation, and the run's timing.
pub(crate) fn record_workload(
    workspace: &CrashWorkspace,
    scenario: &mut Scenario,
    stdin: Stdio,
    timeout: Duration,
    clock: Option<OpPositionSampler>,
    reporter: &Reporter,
) -> Result<(Timeline, Vec<u64>, FirstRunTiming)> {
    let progress = reporter.progress("recording", None);
    let mut runner = CommandRunner::in_place(workspace, scenario)?;
    let schedule = Schedule::first(scenario.max_hold()).within(timeout);
    runner.schedule = Some(if clock.is_some() { schedule.for_real_disk() } else { schedule });
    runner.clock = clock;
    runner.boot_for_workload()?;
    let server = scenario.commands.server.as_ref();
    let mut caveats = Vec::new();
    let mut add = |kind: CaveatKind, text: &str| caveats.push(RecordingCaveat::new(kind, text));
    if let Some(server) = server.filter(|_| runner.shares_network)
        && runner
            .run(&server.ready, scenario.environment(), PROBE_TIMEOUT, false)?
            .exit
            .is_success()
    {
        let text = "--ready succeeds before the server has started, and network namespaces are \
                    unavailable, so another server may be answering. Use $BROWNOUT_PORT in every command";
        add(CaveatKind::ReadyTooSoon, text);
    }
    let start = workspace.snapshot_all(&scenario.dirs.copies_beside(workspace.data_dir()))?;
    let (WorkloadRun { recording, failure, left_processes, elapsed }, details) =
        runner.record_workload(start, stdin, RecorderFaultMode::Baseline, timeout)?;
    drop(progress);
    if let Some(failure) = failure {
        let server = server.filter(|_| failure.step == CrashTestStep::Server);
        let command = server.map_or(&scenario.workload, |server| &server.serve);
        return Err(command_error(failure, command, scenario, details.scheduling.longest_pause));
    }
    let timeline = Timeline::new(recording.trace)?;
    let ChangesOutsideDataDir { mut remaining, mut transient, filled_dirs } = details.outside;
    let outside_files = [&remaining[..], &transient, &filled_dirs].concat();
    let is_volatile = runner.volatile_paths()?;
    drop(runner);
    let changed = [&remaining[..], &transient].concat();
    // A reboot removes these files, so the crash is simulated for them too.
    remaining.retain(|path| !is_volatile(path));
    transient.retain(|path| !is_volatile(path));
    scenario.outside_dirs = enclosing_dirs(&[&remaining[..], &transient].concat());
    if !timeline.has_changes() {
        let files = if remaining.is_empty() { &changed } else { &remaining };
        let (mut hint, data) = (String::new(), scenario.data_options_for(files));
        if !changed.is_empty() {
            let remedy = scenario.suggest_data(files);
            hint = format!(". It wrote to {}: to crash that, {remedy}", format_paths(&changed));
        }
        let is_here = scenario.dirs.here.is_some();
        return Err(if is_here {
            Error::NoChangesHere { hint, data }
        } else {
            Error::NoChanges { hint, data }
        });
    }
    let processes: BTreeSet<&str> =
        timeline.trace().origins.iter().map(|origin| origin.process.as_str()).collect();
    let message = format!(
        "recorded {} operations by {}; replaying them reproduces the real final tree",
        timeline.end().0,
        abbreviated_list(processes)
    );
    reporter.simple_check("recording", Status::Pass, message);
    reporter.count("recording_ns", elapsed.as_nanos() as u64);

    if left_processes && server.is_some() {
        add(CaveatKind::ServerIgnoresSigterm, "the server did not stop on SIGTERM, and was killed");
    } else if left_processes {
        let text = format!(
            "processes were still running {LINGER_TIMEOUT:?} after the workload ended, and were \
             killed, so their remaining work is not tested. Make the workload wait for them or stop them"
        );
        add(CaveatKind::LeftRunning, &text);
    }
    if !remaining.is_empty() {
        add(CaveatKind::OutsideWrites, &scenario.describe_outside_writes(&remaining));
    }
    if !transient.is_empty() {
        let text = format!("the workload also created or removed {}", format_paths(&transient));
        add(CaveatKind::TransientOutsideFiles, &text);
    }
    for text in &details.stack_limitations {
        add(CaveatKind::NoSourceLines, &printable(text.as_bytes()));
    }
    if details.uses_ipc_objects {
        let text = "the workload uses System V objects or message queues, which a reboot removes";
        add(CaveatKind::IpcObjects, text);
    }
    if acks_come_late(&timeline, details.acks_relayed) {
        let text = "every acknowledgement came after the last change, so none is tested against a \
                    later crash. If the workload buffers its output or sends it through a pipe, \
                    make it print directly and flush after each commit";
        add(CaveatKind::LateAcks, text);
        if acks_are_batched(&timeline, details.acks_relayed) {
            let text = "several similar lines were printed at once, which suggests that the \
                        workload's output is buffered";
            add(CaveatKind::BufferedAcks, text);
        }
    }
    scenario.caveats = caveats;
    scenario.report_caveats(reporter);
    scenario.outside_files = outside_files;
    scenario.read_counts = details.read_counts;
    let SchedulingSummary { is_concurrent, sync_sites, .. } = details.scheduling;
    scenario.sync_sites = sync_sites;
    let timing = FirstRunTiming { elapsed, is_concurrent };
    Ok((timeline, details.clock_values, timing))
}

pub(crate) fn format_paths(paths: &[PathBuf]) -> String {
    abbreviated_list(paths.iter().map(|path| printable(path.as_os_str().as_encoded_bytes())))
}
