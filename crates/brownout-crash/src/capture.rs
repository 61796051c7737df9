//! Prepares the data directory and records the workload in it.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_core::{Check, Status};
use brownout_model::{Body, Change, Kind, Node, Timeline};
use brownout_record::{Outside, Ownership, Workload, record, snapshot};
use brownout_sys::{Ending, Job, Keeper};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::command::Command;
use crate::examine::Voice;
use crate::layout::{lay_out, now};
use crate::site::Site;

const MOST_PATHS_SHOWN: usize = 5;

/// A limit on what a recording shows. It is stored with the trace, and said whenever that is explored.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Caveat {
    name: String,
    /// Whether it is a warning, or only a note.
    warns: bool,
    text: String,
}

impl Caveat {
    pub(crate) fn report(&self, voice: Voice<'_>) {
        if self.warns {
            voice.check(Check::new(format!("recording/{}", self.name), Status::Warn, &self.text));
        } else {
            voice.run.note(&self.name, &self.text);
        }
    }
}

/// Fills the data directory with a copy of `from`.
///
/// A link that leads into `from` by an absolute path leads into the copy instead, or the workload
/// would write to the original through it.
pub(crate) fn copy_in(site: &Site, from: &Path) -> Result<(), Error> {
    let tree = snapshot(from, Ownership::Theirs)?;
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
        lay_out(site.data(), &tree, now())
    };
    copy().map_err(|cause| site.unusable(cause))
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
pub(crate) fn environment(site: &Site) -> Vec<(OsString, OsString)> {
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

/// Records `workload`. The caveats have been reported.
pub(crate) fn capture(
    site: &Site,
    workload: &Command,
    limit: Duration,
    voice: Voice<'_>,
) -> Result<(Timeline, Vec<Caveat>), Error> {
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
    let (Outside { lasting, passing }, mut caveats) = (&recording.outside, Vec::new());
    let mut add = |applies: bool, warns: bool, name: &str, text: String| {
        caveats.extend(applies.then(|| Caveat { name: name.to_owned(), warns, text }))
    };
    let text =
        "the workload asked for it and was told that there is none, so this tests its fallback";
    add(recording.refused_ring, false, "io_uring", text.to_owned());
    let grace = recording.killed_after.unwrap_or_default();
    let text = format!(
        "processes were still running {grace:?} after the workload ended, and were killed. Have it wait for them"
    );
    add(recording.killed_after.is_some(), true, "left-running", text);
    let text = format!(
        "the workload wrote outside the data directory, where no crash is simulated: {}. If that is part of its data, move it inside",
        some_of(lasting)
    );
    add(!lasting.is_empty(), true, "outside-writes", text);
    add(
        !passing.is_empty(),
        false,
        "outside",
        format!("the workload also made or removed {}", some_of(passing)),
    );
    let text = "every acknowledgement came after the last change, so none is tested against a later crash. \
                If the workload buffers its output or sends it through a pipe, have it print directly and flush after each commit";
    add(
        acks_come_late(&timeline, recording.relayed),
        true,
        "late-acknowledgements",
        text.to_owned(),
    );
    caveats.iter().for_each(|caveat| caveat.report(voice));
    Ok((timeline, caveats))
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

/// Whether all that was printed came when the work was over, and may have been held back. One line,
/// printed directly, is just how a single save ends.
fn acks_come_late(timeline: &Timeline, relayed: bool) -> bool {
    let last_change = timeline.ops().rev().find(|&op| timeline.changes_tree(op));
    let lines = timeline.trace().acks.trim_ascii().split(|&byte| byte == b'\n').count();
    (lines > 1 || relayed) && last_change.is_some_and(|op| timeline.acked_at(op.after()) == 0)
}
