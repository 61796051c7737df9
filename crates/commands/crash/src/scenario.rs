//! [`Scenario`], which holds everything needed to run any command of a crash test again.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::Reporter;
use brownout_explore::{CheckConfig, CheckKind};
use brownout_model::{ByteSpan, Change, CrashRules, InodeBody, InodeKind, ReadCounts, Timeline};
use bytes::Bytes;

use crate::command::{CheckCommands, UserCommand};
use crate::recording::RecordingCaveat;
use crate::workspace::CrashWorkspace;
use crate::{Error, RoleOptions};

/// The reporter for a scenario. Its check ids begin with `crash/`, or `crash/NAME/` in a project.
pub(crate) fn scenario_reporter(run: &Reporter, name: Option<&str>) -> Reporter {
    run.with_id_prefix(&name.map_or("crash".to_owned(), |name| format!("crash/{name}")))
}

/// One crash test: its workload, environment and data directory, and how its states are checked.
#[derive(Default)]
pub(crate) struct Scenario {
    pub(crate) workload: UserCommand,
    pub(crate) program_sha256: Option<String>,
    /// The workload's stdin, if it was saved for later runs.
    pub(crate) stdin: Bytes,
    /// The user's additions to every command's environment.
    pub(crate) env: Vec<(OsString, OsString)>,
    /// The data directory's path.
    pub(crate) data_dir: PathBuf,
    /// The server's TCP port. The data may contain it, so every state uses the same port.
    pub(crate) port: Option<u16>,
    pub(crate) caveats: Vec<RecordingCaveat>,
    /// The files that the workload left outside the data directory.
    pub(crate) outside_files: Vec<PathBuf>,
    pub(crate) read_counts: ReadCounts,
    pub(crate) commands: CheckCommands,
    pub(crate) roles: RoleOptions,
    pub(crate) rules: CrashRules,
}

impl Scenario {
    /// The variables to add to every command's environment.
    pub(crate) fn environment(&self) -> Vec<(OsString, OsString)> {
        let port = self.port.map(|port| ("BROWNOUT_PORT".into(), port.to_string().into()));
        self.env
            .iter()
            .cloned()
            .chain([("PWD".into(), self.data_dir.clone().into())])
            .chain(port)
            .collect()
    }

    /// The explorer's settings for checking this scenario's states. `timeout` limits each command.
    pub(crate) fn check_config(&self, timeout: Option<Duration>) -> CheckConfig<'_> {
        let commands = &self.commands;
        // A check command that needs a server would fail on every state if it ran without one.
        let can_run_alone = commands.recover.is_some() && commands.server.is_none();
        CheckConfig {
            rules: self.rules,
            roles: &self.roles,
            read_counts: self.read_counts,
            kind: match commands.check {
                Some(_) => CheckKind::Command { can_run_alone },
                None => CheckKind::BuiltInRule,
            },
            has_recovery: commands.has_recovery(),
            allowed_refusals: &commands.allowed_refusals,
            integrity_only: false,
            acks_are_buffered: self.caveats.iter().any(RecordingCaveat::is_buffering),
            writes_outside: self.caveats.iter().any(RecordingCaveat::is_outside_write),
            changes_outside: !self.outside_files.is_empty(),
            timeout,
        }
    }

    /// Picks a free port for the server, unless the scenario already has one.
    pub(crate) fn allocate_port(&mut self) -> Result<(), Error> {
        self.port =
            Some(self.port.map_or_else(brownout_sys::free_port, Ok).map_err(Error::NoFreePort)?);
        Ok(())
    }

    /// Creates a workspace for checking a stored recording. It reuses the recorded path if
    /// possible, and must do so if the recorded data contains that path.
    pub(crate) fn recreate_workspace(
        &mut self,
        timeline: &Timeline,
        scratch: Option<&Path>,
    ) -> Result<CrashWorkspace, Error> {
        let needed = || trace_contains(timeline, self.data_dir.as_os_str().as_encoded_bytes());
        let workspace = match scratch {
            Some(_) if !needed() => CrashWorkspace::new(scratch)?,
            _ => CrashWorkspace::recreate(&self.data_dir).or_else(|error| {
                if needed() { Err(error) } else { CrashWorkspace::new(scratch) }
            })?,
        };
        self.data_dir = workspace.data_dir().to_owned();
        Ok(workspace)
    }

    /// Whether a symlink points into the data directory by an absolute path. A tracer outside a
    /// runner's mount namespace would follow such a link into the wrong tree.
    pub(crate) fn has_absolute_links(&self, timeline: &Timeline) -> bool {
        let trace = timeline.trace();
        let at_start = trace
            .start
            .paths()
            .into_iter()
            .filter_map(|(_, _, inode)| Some(trace.start.node(inode)?.kind()));
        let created = trace.ops.iter().filter_map(|op| {
            if let Change::Create { kind, .. } = &op.change { Some(kind.clone()) } else { None }
        });
        let data_dir = self.data_dir.as_os_str().as_encoded_bytes();
        at_start
            .chain(created)
            .any(|kind| matches!(kind, InodeKind::Symlink(target) if target.starts_with(data_dir)))
    }
}

/// Whether any file, symlink or acknowledgement in the trace contains `text` verbatim.
fn trace_contains(timeline: &Timeline, text: &[u8]) -> bool {
    let finder = memchr::memmem::Finder::new(text);
    let contains = |bytes: &[u8]| finder.find(bytes).is_some();
    let trace = timeline.trace();
    let in_start =
        trace.start.paths().into_iter().filter_map(|(_, _, inode)| trace.start.node(inode)).any(
            |node| match &node.body {
                InodeBody::File(content) => {
                    let chunks =
                        content.nonzero_runs().into_iter().flat_map(|run| run.chunks(1 << 20));
                    chunks
                        .map(|chunk| ByteSpan::at(chunk.start, chunk.len() + text.len() as u64))
                        .any(|chunk| contains(&content.read(chunk)))
                }
                InodeBody::Symlink(target) => contains(target),
                _ => false,
            },
        );
    let written = |change: &Change| matches!(change, Change::Write { data, .. } | Change::Create { kind: InodeKind::Symlink(data), .. } if contains(data));
    in_start || contains(&trace.acks) || trace.ops.iter().any(|op| written(&op.change))
}
