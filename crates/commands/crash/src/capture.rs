//! Prepares the data directory and records the workload in it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use brownout_base::{Check, Status, WarningKind, printable};
use brownout_dirtree::{Mirror, Ownership, snapshot};
use brownout_explore::{Performance, Rejection, some_of};
use brownout_model::{Body, Change, Kind, Mode, Node, OpId, Reading, Timeline};
use brownout_record::{Clock, Outside};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::command::Command;
use crate::scenario::Scenario;
use crate::site::Site;
use crate::voice::Voice;
use crate::worker::{GRACE, Worker, rejection};

/// How long the ready command may take to say that no server is there yet.
const PROBE_LIMIT: Duration = Duration::from_secs(2);
/// The names of the caveats that a later step acts on.
const OUTSIDE_WRITES: &str = "outside-writes";
const LATE_ACKS: &str = "late-acknowledgements";
const BUFFERED_ACKS: &str = "buffered";

/// A limit on what a recording shows. It is stored with the trace, and said whenever that is explored.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Caveat {
    name: String,
    /// Whether it is a check of the report, or only a note.
    warns: bool,
    text: String,
}

impl Caveat {
    /// Whether it says that the server does not stop on SIGTERM, so that waiting for that is wasted.
    pub(crate) fn is_deaf_server(&self) -> bool {
        self.name == "server"
    }

    /// Whether it says that the acknowledgements of several commits were held in a buffer.
    pub(crate) fn is_buffering(&self) -> bool {
        self.name == BUFFERED_ACKS
    }

    /// Whether it says that the workload left files outside the data directory.
    pub(crate) fn is_outside_write(&self) -> bool {
        self.name == OUTSIDE_WRITES
    }

    pub(crate) fn report(&self, voice: Voice<'_>) {
        let id = format!("recording/{}", self.name);
        match self.name.as_str() {
            _ if !self.warns => voice.run.note(&self.name, &self.text),
            // The controls find out whether the check depends on these.
            OUTSIDE_WRITES | LATE_ACKS => {
                voice.check(Check::warning(id, WarningKind::AllowedBehaviour, &self.text));
            }
            _ => voice.say(&id, Status::CouldNotRun, &self.text),
        }
    }
}

/// Fills the data directory with a copy of `from`.
///
/// A link that leads into `from` by an absolute path leads into the copy instead, or the workload
/// would write to the original through it.
pub(crate) fn copy_in(site: &Site, from: &Path, to: &Path) -> Result<(), Error> {
    let tree = snapshot(from, Ownership::Theirs, &mut site.spool())?.tree;
    let copy = || -> io::Result<()> {
        let (mut tree, original) = (tree.clone(), from.canonicalize()?);
        for (_, place, inode) in tree.paths() {
            let Some(Node { body: Body::Symlink(target), attrs, .. }) = tree.node(inode).cloned()
            else {
                continue;
            };
            let target = Path::new(OsStr::from_bytes(&target));
            let top = target
                .ancestors()
                .filter(|dir| dir.is_absolute())
                // brownout: allow(error-as-fact) a directory that cannot be resolved is not the one that was
                .find(|dir| dir.canonicalize().is_ok_and(|dir| dir == original));
            let Some(rest) = top.and_then(|top| target.strip_prefix(top).ok()) else { continue };
            let kind =
                Kind::Symlink(site.data().join(rest).into_os_string().into_encoded_bytes().into());
            let link = Change::Create {
                inode: tree.next_inode(),
                place: Some(place.clone()),
                kind,
                attrs: (*attrs).clone(),
            };
            tree.apply(&Change::Unlink { place })
                .and_then(|()| tree.apply(&link))
                .map_err(io::Error::other)?;
        }
        Mirror::new(to).lay_out(&tree)
    };
    copy().map_err(|cause| site.unusable(cause))
}

/// Runs `setup` in the data directory, and ends whatever it leaves running.
pub(crate) fn set_up(
    site: &Site,
    scenario: &Scenario,
    setup: &Command,
    limit: Duration,
) -> Result<(), Error> {
    let (ending, said) =
        Worker::in_place(site, scenario)?.0.run(setup, scenario.environment(), limit, false)?;
    if ending.is_success() {
        return Ok(());
    }
    site.require_room()?;
    Err(failed(rejection("set-up", ending, said), setup))
}

fn failed(failure: Rejection, command: &Command) -> Error {
    let remedy = match (failure.is_hang(), failure.step) {
        (true, "server") => {
            "Check that --ready succeeds once it is up, or raise --workload-timeout.".to_owned()
        }
        (true, _) => "If it needs longer, raise --workload-timeout.".to_owned(),
        (_, "server") => {
            format!("It must run until it is stopped: mend it.{}", command.path_hint())
        }
        _ => format!("It must succeed when nothing goes wrong: mend it.{}", command.path_hint()),
    };
    failure.into_error(remedy).into()
}

/// What the first run of a workload gave.
pub(crate) struct Captured {
    pub(crate) timeline: Timeline,
    /// They have been reported.
    pub(crate) caveats: Vec<Caveat>,
    /// The files that the workload left outside the data directory.
    pub(crate) outside_files: Vec<PathBuf>,
    pub(crate) reading: Reading,
    /// By operation, what the clock said.
    pub(crate) stamps: Vec<u64>,
}

/// Records the workload of `scenario` in the data directory.
pub(crate) fn capture(
    site: &Site,
    scenario: &Scenario,
    stdin: Stdio,
    limit: Duration,
    clock: Option<Clock>,
    voice: Voice<'_>,
) -> Result<Captured, Error> {
    let progress = voice.run.progress("recording", None);
    let (mut worker, shares_network) = Worker::in_place(site, scenario)?;
    worker.clock = clock;
    let server = scenario.steps.server.as_ref();
    let probe = server
        .filter(|_| shares_network)
        .map(|server| worker.run(&server.ready, scenario.environment(), PROBE_LIMIT, false));
    let ready_too_soon = probe.transpose()?.is_some_and(|(ending, _)| ending.is_success());
    let mounts = mount_points(site)?;
    let start = snapshot(site.data(), Ownership::Ours, &mut site.spool())?;
    let Performance { recording, failure, lingered, elapsed } =
        worker.perform(start, stdin, Mode::First, limit)?;
    drop(progress);
    if let Some(failure) = failure {
        let command = server
            .filter(|_| failure.step == "server")
            .map_or(&scenario.workload, |server| &server.serve);
        return Err(failed(failure, command));
    }
    let (timeline, Outside { mut lasting, passing, filled_dirs }) =
        (Timeline::new(recording.trace)?, recording.outside);
    // What is under a mount that the server made is the server's data, as its clients see it.
    let new_mounts: Vec<PathBuf> = mount_points(site)?.difference(&mounts).cloned().collect();
    let is_outside =
        |path: &PathBuf| server.is_none() || !new_mounts.iter().any(|dir| path.starts_with(dir));
    lasting.retain(is_outside);
    if !timeline.ops().any(|op| timeline.changes_tree(op)) {
        let elsewhere = Some(paths(&[lasting, passing].concat())).filter(|paths| !paths.is_empty());
        return Err(Error::Untouched(
            elsewhere.map_or(String::new(), |paths| format!(". It wrote to {paths}")),
        ));
    }
    let processes: BTreeSet<&str> =
        timeline.trace().origins.iter().map(|origin| origin.process.as_str()).collect();
    let message = format!(
        "recorded {} operations by {}; applying them gives the real final tree",
        timeline.end().0,
        some_of(processes)
    );
    voice.say("recording", Status::Pass, message);
    voice.count("recording_ns", elapsed.as_nanos() as u64);

    let mut caveats = Vec::new();
    let mut add = |applies: bool, warns: bool, name: &str, text: &str| {
        caveats.extend(applies.then(|| Caveat {
            name: name.to_owned(),
            warns,
            text: text.to_owned(),
        }))
    };
    let text =
        "the workload asked for it and was told that there is none, so this tests its fallback";
    add(recording.refused_ring, false, "io_uring", text);
    let text = format!(
        "processes were still running {GRACE:?} after the workload ended, and were killed, so what they had yet to do is not tested. Have it wait for them, or stop them"
    );
    add(lingered && server.is_none(), true, "left-running", &text);
    add(
        lingered && server.is_some(),
        false,
        "server",
        "it did not stop on SIGTERM, and was killed",
    );
    let text = "--ready succeeds before the server has started, and there is no private network here, so another server may be \
                answering. Use $BROWNOUT_PORT in every command";
    add(ready_too_soon, true, "ready-too-soon", text);
    let text = format!(
        "the workload wrote outside the data directory, where no crash is simulated: {}. If that is part of its data, move it inside",
        paths(&lasting)
    );
    add(!lasting.is_empty(), true, OUTSIDE_WRITES, &text);
    add(
        !passing.is_empty(),
        false,
        "outside",
        &format!("the workload also made or removed {}", paths(&passing)),
    );
    let text = "every acknowledgement came after the last change, so none is tested against a later crash. \
                If the workload buffers its output or sends it through a pipe, have it print directly and flush after each commit";
    let are_late = acks_come_late(&timeline, recording.relayed);
    add(are_late, true, LATE_ACKS, text);
    let text = "several similar lines were printed at once, as a buffer or a pipe prints them";
    add(are_late && acks_are_batched(&timeline, recording.relayed), false, BUFFERED_ACKS, text);
    caveats.iter().for_each(|caveat| caveat.report(voice));
    Ok(Captured {
        timeline,
        caveats,
        outside_files: [lasting, passing, filled_dirs]
            .concat()
            .into_iter()
            .filter(is_outside)
            .collect(),
        reading: recording.reading,
        stamps: recording.stamps,
    })
}

/// The directories at which something is mounted.
fn mount_points(site: &Site) -> Result<BTreeSet<PathBuf>, Error> {
    let table = fs::read("/proc/self/mountinfo").map_err(|cause| site.unusable(cause))?;
    let fields = table
        .split(|&byte| byte == b'\n')
        .filter_map(|line| line.split(|&byte| byte == b' ').nth(4));
    // A space is written in octal, by `proc_pid_mountinfo(5)`.
    Ok(fields.map(|dir| String::from_utf8_lossy(dir).replace("\\040", " ").into()).collect())
}

fn paths(paths: &[PathBuf]) -> String {
    some_of(paths.iter().map(|path| printable(path.as_os_str().as_encoded_bytes())))
}

/// Whether all that was printed came when the work was over, and may have been held back. One line,
/// printed directly, is just how a single save ends.
fn acks_come_late(timeline: &Timeline, relayed: bool) -> bool {
    let last_change = timeline.ops().rev().find(|&op| timeline.changes_tree(op));
    let lines = timeline.trace().acks.trim_ascii().split(|&byte| byte == b'\n').count();
    (lines > 1 || relayed) && last_change.is_some_and(|op| timeline.acked_at(op.after()) == 0)
}

/// Whether lines that differ only in their numbers, as those of several commits do, came in one
/// write or through a pipe.
fn acks_are_batched(timeline: &Timeline, relayed: bool) -> bool {
    let acks = &timeline.trace().acks;
    let has_repeats = |text: &[u8]| {
        let mut forms = BTreeSet::new();
        let mut lines =
            text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        lines.any(|line| {
            !forms.insert(line.iter().filter(|byte| !byte.is_ascii_digit()).collect::<Vec<_>>())
        })
    };
    let written = |op: OpId| &acks[timeline.acked_at(op.before())..timeline.acked_at(op.after())];
    (relayed && has_repeats(acks)) || timeline.ops().any(|op| has_repeats(written(op)))
}
