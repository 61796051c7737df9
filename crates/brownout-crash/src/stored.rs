//! A recording in an evidence directory.
//!
//! `trace.jsonl` holds the scenario, the starting tree and the operations, and `trace.bin` the bytes
//! that they refer to. `trace.txt` lists the operations for people, and is never read back.

mod finding;
mod format;
mod read;
mod write;

use std::path::{Path, PathBuf};

use brownout_model::{Body, Change, Kind, Rules, Span, Timeline};

pub(crate) use self::finding::StoredCrash;
pub(crate) use self::read::load;
pub(crate) use self::write::save;
use crate::Error;
use crate::capture::Caveat;
use crate::command::{Command, Steps};
use crate::site::Site;

const INDEX: &str = "trace.jsonl";
const BYTES: &str = "trace.bin";
const LISTING: &str = "trace.txt";

/// What was recorded, where, and how its states were judged.
pub(crate) struct Scenario {
    pub(crate) workload: Command,
    pub(crate) program_sha256: Option<String>,
    /// The data directory's path.
    pub(crate) data: PathBuf,
    pub(crate) caveats: Vec<Caveat>,
    pub(crate) steps: Steps,
    pub(crate) rules: Rules,
}

impl Scenario {
    /// A site for checking the recording again. It is at the recorded path if that can be had, and
    /// must be if the recording is seen to hold it.
    pub(crate) fn site(&self, timeline: &Timeline, scratch: Option<&Path>) -> Result<Site, Error> {
        let needed = || mentions(timeline, self.data.as_os_str().as_encoded_bytes());
        if scratch.is_some() && !needed() {
            return Site::new(scratch);
        }
        Site::again(&self.data)
            .or_else(|error| if needed() { Err(error) } else { Site::new(scratch) })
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
