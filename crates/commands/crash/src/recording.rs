//! Prepares the data directory, makes the first recording of the workload, and reports that
//! recording's limitations.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use brownout_base::{Check, Reporter, Status, WarningKind, abbreviated_list, printable};
use brownout_dirtree::{DirMirror, DirOwner, snapshot};
use brownout_explore::{Rejection, Step, WorkloadRun};
use brownout_model::{
    Change, InodeBody, InodeData, InodeKind, OpId, ReadCounts, RecordMode, Timeline,
};
use brownout_record::{OpClock, OutsideChanges};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::command::UserCommand;
use crate::runner::{CommandRunner, LINGER_TIMEOUT, rejection};
use crate::scenario::Scenario;
use crate::workspace::CrashWorkspace;

/// The timeout for the `--ready` probe that checks that no server is answering yet.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// The names of caveats that later code looks up.
const OUTSIDE_WRITES: &str = "outside-writes";
const LATE_ACKS: &str = "late-acknowledgements";
const BUFFERED_ACKS: &str = "buffered";

/// A limitation of a recording, such as writes outside the data directory. It is stored with the
/// trace, and reported again whenever the trace is explored.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct RecordingCaveat {
    name: String,
    /// Whether the caveat is reported as a check. If not, it is only a note.
    warns: bool,
    text: String,
}

impl RecordingCaveat {
    /// Whether this caveat says that the server ignores SIGTERM, so that waiting for it to stop is
    /// pointless.
    pub(crate) fn is_server_ignoring_sigterm(&self) -> bool {
        self.name == "server"
    }

    /// Whether this caveat says that the workload buffered the acknowledgements of several commits.
    pub(crate) fn is_buffering(&self) -> bool {
        self.name == BUFFERED_ACKS
    }

    /// Whether this caveat says that the workload left files outside the data directory.
    pub(crate) fn is_outside_write(&self) -> bool {
        self.name == OUTSIDE_WRITES
    }

    pub(crate) fn report(&self, reporter: &Reporter) {
        let id = format!("recording/{}", self.name);
        match self.name.as_str() {
            _ if !self.warns => reporter.note(&self.name, &self.text),
            // These only warn: a control later tests whether the check command depends on them.
            OUTSIDE_WRITES | LATE_ACKS => {
                reporter.check(Check::warning(id, WarningKind::AllowedBehaviour, &self.text));
            }
            _ => reporter.simple_check(&id, Status::CouldNotRun, &self.text),
        }
    }
}

/// Copies the `--from` directory `from` to `to`.
///
/// An absolute symlink into `from` is redirected into the data directory. Otherwise the workload
/// could write to the user's original through that link.
pub(crate) fn copy_start_tree(
    workspace: &CrashWorkspace,
    from: &Path,
    to: &Path,
) -> Result<(), Error> {
    let tree = snapshot(from, DirOwner::User, &mut workspace.spool())?.tree;
    let copy = || -> io::Result<()> {
        let (mut tree, original) = (tree.clone(), from.canonicalize()?);
        for (_, dentry, inode) in tree.paths() {
            let Some(InodeData { body: InodeBody::Symlink(target), attrs, .. }) =
                tree.node(inode).cloned()
            else {
                continue;
            };
            let target = Path::new(OsStr::from_bytes(&target));
            let top = target
                .ancestors()
                .filter(|dir| dir.is_absolute())
                // brownout: allow(error-as-fact) `from` resolves, so this is another directory
                .find(|dir| dir.canonicalize().is_ok_and(|dir| dir == original));
            let Some(rest) = top.and_then(|top| target.strip_prefix(top).ok()) else { continue };
            let kind = InodeKind::Symlink(
                workspace.data_dir().join(rest).into_os_string().into_encoded_bytes().into(),
            );
            let link = Change::Create {
                inode: tree.next_inode(),
                dentry: Some(dentry.clone()),
                kind,
                attrs: (*attrs).clone(),
            };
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
) -> Result<(), Error> {
    let mut runner = CommandRunner::in_place(workspace, scenario)?;
    let (exit, output) = runner.run(setup, scenario.environment(), timeout, false)?;
    if exit.is_success() {
        return Ok(());
    }
    workspace.require_free_space()?;
    Err(command_error(rejection(Step::Setup, exit, output), setup))
}

/// Builds the error, with a remedy, for a command that failed before any crash was simulated.
fn command_error(failure: Rejection, command: &UserCommand) -> Error {
    let remedy = match (failure.is_hang(), failure.step) {
        (true, Step::Server) => {
            "Check that --ready succeeds once the server is up, or raise --workload-timeout."
                .to_owned()
        }
        (true, _) => "If it needs longer, raise --workload-timeout.".to_owned(),
        (_, Step::Server) => {
            format!(
                "Fix the --serve command: the server must keep running until brownout stops it.{}",
                command.path_hint()
            )
        }
        _ => format!(
            "Fix the command: it must succeed when there is no crash or fault.{}",
            command.path_hint()
        ),
    };
    failure.into_error(remedy).into()
}

/// The trace and other observations from the first recorded run of the workload.
pub(crate) struct FirstRecording {
    pub(crate) timeline: Timeline,
    /// The recording's limitations, which have already been reported.
    pub(crate) caveats: Vec<RecordingCaveat>,
    /// The files that the workload left outside the data directory.
    pub(crate) outside_files: Vec<PathBuf>,
    pub(crate) read_counts: ReadCounts,
    /// The block recorder's clock value at each operation. Used only with `--on`.
    pub(crate) clock_values: Vec<u64>,
}

/// Records the workload of `scenario` in the data directory.
pub(crate) fn record_workload(
    workspace: &CrashWorkspace,
    scenario: &Scenario,
    stdin: Stdio,
    timeout: Duration,
    clock: Option<OpClock>,
    reporter: &Reporter,
) -> Result<FirstRecording, Error> {
    let progress = reporter.progress("recording", None);
    let mut runner = CommandRunner::in_place(workspace, scenario)?;
    runner.clock = clock;
    let server = scenario.commands.server.as_ref();
    let probe = server
        .filter(|_| runner.shares_network)
        .map(|server| runner.run(&server.ready, scenario.environment(), PROBE_TIMEOUT, false));
    let ready_too_soon = probe.transpose()?.is_some_and(|(exit, _)| exit.is_success());
    let mounts = mount_points(workspace)?;
    let start = snapshot(workspace.data_dir(), DirOwner::Brownout, &mut workspace.spool())?;
    let WorkloadRun { recording, failure, left_processes, elapsed } =
        runner.record_workload(start, stdin, RecordMode::Baseline, timeout)?;
    drop(progress);
    if let Some(failure) = failure {
        let command = server
            .filter(|_| failure.step == Step::Server)
            .map_or(&scenario.workload, |server| &server.serve);
        return Err(command_error(failure, command));
    }
    let (timeline, OutsideChanges { mut remaining, transient, filled_dirs }) =
        (Timeline::new(recording.trace)?, recording.outside);
    // Files under a mount that the server created are a view of its data, not outside data.
    let new_mounts: Vec<PathBuf> = mount_points(workspace)?.difference(&mounts).cloned().collect();
    let is_outside =
        |path: &PathBuf| server.is_none() || !new_mounts.iter().any(|dir| path.starts_with(dir));
    remaining.retain(is_outside);
    if !timeline.has_changes() {
        let elsewhere =
            Some(format_paths(&[remaining, transient].concat())).filter(|paths| !paths.is_empty());
        return Err(Error::NoChanges(
            elsewhere.map_or(String::new(), |paths| format!(". It wrote to {paths}")),
        ));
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

    let mut caveats = Vec::new();
    let mut add = |applies: bool, warns: bool, name: &str, text: &str| {
        caveats.extend(applies.then(|| RecordingCaveat {
            name: name.to_owned(),
            warns,
            text: text.to_owned(),
        }))
    };
    let text = "the workload tried to use io_uring, which brownout blocks, so this run tests its fallback code";
    add(recording.refused_io_uring, false, "io_uring", text);
    let text = format!(
        "processes were still running {LINGER_TIMEOUT:?} after the workload ended, and were killed, so their remaining work is not tested. Make the workload wait for them or stop them"
    );
    add(left_processes && server.is_none(), true, "left-running", &text);
    add(
        left_processes && server.is_some(),
        false,
        "server",
        "the server did not stop on SIGTERM, and was killed",
    );
    let text = "--ready succeeds before the server has started, and network namespaces are unavailable, so another server may be \
                answering. Use $BROWNOUT_PORT in every command";
    add(ready_too_soon, true, "ready-too-soon", text);
    let text = format!(
        "the workload wrote outside the data directory, where no crash is simulated: {}. If those files are part of its data, move them into the data directory",
        format_paths(&remaining)
    );
    add(!remaining.is_empty(), true, OUTSIDE_WRITES, &text);
    add(
        !transient.is_empty(),
        false,
        "outside",
        &format!("the workload also created or removed {}", format_paths(&transient)),
    );
    let text = "every acknowledgement came after the last change, so none is tested against a later crash. \
                If the workload buffers its output or sends it through a pipe, make it print directly and flush after each commit";
    let are_late = acks_come_late(&timeline, recording.acks_relayed);
    add(are_late, true, LATE_ACKS, text);
    let text = "several similar lines were printed at once, which suggests that the workload's output is buffered";
    add(
        are_late && acks_are_batched(&timeline, recording.acks_relayed),
        false,
        BUFFERED_ACKS,
        text,
    );
    caveats.iter().for_each(|caveat| caveat.report(reporter));
    Ok(FirstRecording {
        timeline,
        caveats,
        outside_files: [remaining, transient, filled_dirs]
            .concat()
            .into_iter()
            .filter(is_outside)
            .collect(),
        read_counts: recording.read_counts,
        clock_values: recording.clock_values,
    })
}

/// The mount points of this mount namespace.
fn mount_points(workspace: &CrashWorkspace) -> Result<BTreeSet<PathBuf>, Error> {
    let table = fs::read("/proc/self/mountinfo").map_err(|cause| workspace.scratch_error(cause))?;
    let fields = table
        .split(|&byte| byte == b'\n')
        .filter_map(|line| line.split(|&byte| byte == b' ').nth(4));
    // mountinfo escapes a space in octal: see `proc_pid_mountinfo(5)`.
    Ok(fields.map(|dir| String::from_utf8_lossy(dir).replace("\\040", " ").into()).collect())
}

fn format_paths(paths: &[PathBuf]) -> String {
    abbreviated_list(paths.iter().map(|path| printable(path.as_os_str().as_encoded_bytes())))
}

/// Whether the workload printed everything after its last change, which suggests buffering. A
/// single line that was not relayed through a pipe does not count: one save normally ends so.
fn acks_come_late(timeline: &Timeline, relayed: bool) -> bool {
    let last_change = timeline.ops().rev().find(|&op| timeline.changes_tree(op));
    let lines = timeline.trace().acks.trim_ascii().split(|&byte| byte == b'\n').count();
    (lines > 1 || relayed) && last_change.is_some_and(|op| timeline.acked_at(op.after()) == 0)
}

/// Whether the acknowledgements of several commits arrived in one write or through a pipe. Such
/// lines are recognised by differing only in their digits.
fn acks_are_batched(timeline: &Timeline, relayed: bool) -> bool {
    let acks = &timeline.trace().acks;
    let has_repeats = |text: &[u8]| {
        let mut patterns = BTreeSet::new();
        let mut lines =
            text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        lines.any(|line| {
            !patterns.insert(line.iter().filter(|byte| !byte.is_ascii_digit()).collect::<Vec<_>>())
        })
    };
    let written = |op: OpId| &acks[timeline.acked_at(op.before())..timeline.acked_at(op.after())];
    (relayed && has_repeats(acks)) || timeline.ops().any(|op| has_repeats(written(op)))
}
