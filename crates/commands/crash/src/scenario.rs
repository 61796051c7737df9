//! What is being tested: all that is needed to run any of its commands again.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use brownout_model::{Body, Change, Kind, Reading, Rules, Span, Timeline};
use bytes::Bytes;

use crate::capture::Caveat;
use crate::command::{Command, Steps};
use crate::site::Site;
use crate::{Error, Roles};

/// What was recorded, where, and how its states are judged.
#[derive(Default)]
pub(crate) struct Scenario {
    pub(crate) workload: Command,
    pub(crate) program_sha256: Option<String>,
    /// What the workload was given to read, if that was kept for running it again.
    pub(crate) stdin: Bytes,
    /// The user's additions to every command's environment.
    pub(crate) env: Vec<(OsString, OsString)>,
    /// The data directory's path.
    pub(crate) data: PathBuf,
    /// The port for the server. Data may hold it, so it is the same for every state.
    pub(crate) port: Option<u16>,
    pub(crate) caveats: Vec<Caveat>,
    /// The files that the workload left outside the data directory.
    pub(crate) outside_files: Vec<PathBuf>,
    pub(crate) reading: Reading,
    pub(crate) steps: Steps,
    pub(crate) roles: Roles,
    pub(crate) rules: Rules,
}

impl Scenario {
    /// What every command has added to its environment.
    pub(crate) fn environment(&self) -> Vec<(OsString, OsString)> {
        let port = self.port.map(|port| ("BROWNOUT_PORT".into(), port.to_string().into()));
        self.env
            .iter()
            .cloned()
            .chain([("PWD".into(), self.data.clone().into())])
            .chain(port)
            .collect()
    }

    /// Chooses a port, unless it has one.
    pub(crate) fn need_port(&mut self) -> Result<(), Error> {
        self.port = Some(self.port.map_or_else(brownout_sys::free_port, Ok).map_err(Error::Port)?);
        Ok(())
    }

    /// Moves to a site for checking the recording again. It is at the recorded path if that can be
    /// had, and must be if the recording is seen to hold it.
    pub(crate) fn resettle(
        &mut self,
        timeline: &Timeline,
        scratch: Option<&Path>,
    ) -> Result<Site, Error> {
        let needed = || mentions(timeline, self.data.as_os_str().as_encoded_bytes());
        let site = match scratch {
            Some(_) if !needed() => Site::new(scratch)?,
            _ => Site::again(&self.data)
                .or_else(|error| if needed() { Err(error) } else { Site::new(scratch) })?,
        };
        self.data = site.data().to_owned();
        Ok(site)
    }

    /// Whether a symbolic link leads into the data directory by its absolute path. A tracer outside
    /// a worker's namespace would follow that to another tree.
    pub(crate) fn has_links_home(&self, timeline: &Timeline) -> bool {
        let trace = timeline.trace();
        let at_start = trace
            .start
            .paths()
            .into_iter()
            .filter_map(|(_, _, inode)| Some(trace.start.node(inode)?.kind()));
        let made = trace.ops.iter().filter_map(|op| {
            if let Change::Create { kind, .. } = &op.change { Some(kind.clone()) } else { None }
        });
        let home = self.data.as_os_str().as_encoded_bytes();
        at_start
            .chain(made)
            .any(|kind| matches!(kind, Kind::Symlink(target) if target.starts_with(home)))
    }
}

/// Whether any file, link or acknowledgement holds `text` as it is.
fn mentions(timeline: &Timeline, text: &[u8]) -> bool {
    let finder = memchr::memmem::Finder::new(text);
    let holds = |bytes: &[u8]| finder.find(bytes).is_some();
    let trace = timeline.trace();
    let in_start =
        trace.start.paths().into_iter().filter_map(|(_, _, inode)| trace.start.node(inode)).any(
            |node| match &node.body {
                Body::File(content) => {
                    let chunks = content.stored().into_iter().flat_map(|run| run.chunks(1 << 20));
                    chunks
                        .map(|chunk| Span::at(chunk.start, chunk.len() + text.len() as u64))
                        .any(|chunk| holds(&content.read(chunk)))
                }
                Body::Symlink(target) => holds(target),
                _ => false,
            },
        );
    let written = |change: &Change| matches!(change, Change::Write { data, .. } | Change::Create { kind: Kind::Symlink(data), .. } if holds(data));
    in_start || holds(&trace.acks) || trace.ops.iter().any(|op| written(&op.change))
}
