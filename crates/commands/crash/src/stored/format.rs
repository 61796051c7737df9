//! The lines of `trace.jsonl`. Users keep these files, so this shape may only gain variants and
//! optional fields. Any other change needs a new version, and a reader for this one.

use serde::{Deserialize, Serialize};

pub(super) const SCHEMA: &str = "brownout.trace/1";

/// Bytes: a string if they are UTF-8, and otherwise an array of numbers.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(untagged)]
pub(super) enum Text {
    Unicode(String),
    Raw(Vec<u8>),
}

impl Text {
    pub(super) fn new(bytes: &[u8]) -> Self {
        String::from_utf8(bytes.to_vec())
            .map_or_else(|error| Self::Raw(error.into_bytes()), Self::Unicode)
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        match self {
            Self::Unicode(text) => text.into_bytes(),
            Self::Raw(bytes) => bytes,
        }
    }
}

/// A start and an end, in a file or in `trace.bin`.
pub(super) type Range = (u64, u64);

/// A directory's inode and a name in it.
pub(super) type Place = (u32, Text);

/// The first line.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Header {
    pub(super) schema: String,
    /// A rerun has none, and no starting tree either.
    pub(super) scenario: Option<Scenario>,
    pub(super) acks: Range,
    /// Each inode that was read, with the point of its first read. Absent if reads were not recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) first_reads: Option<Vec<(u32, u32)>>,
}

/// A program and its arguments.
pub(super) type Words = Vec<Text>;

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Scenario {
    pub(super) workload: Words,
    pub(super) program_sha256: Option<String>,
    pub(super) stdin: Range,
    pub(super) env: Vec<(Text, Text)>,
    pub(super) data_dir: Text,
    pub(super) port: Option<u16>,
    pub(super) recover: Option<Words>,
    /// What serves, and what says that it is ready.
    pub(super) server: Option<(Words, Words)>,
    pub(super) check: Option<Words>,
    pub(super) allow_refusals: bool,
    /// Globs for the types of refusal that are allowed. If it is absent, every type is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) refusal_types: Vec<String>,
    #[serde(flatten)]
    pub(super) roles: Roles,
    pub(super) model: String,
    pub(super) stale_garbage: bool,
    pub(super) caveats: Vec<crate::capture::Caveat>,
    /// The files that the workload left outside the data directory.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) outside_files: Vec<Text>,
    pub(super) opens_count: u64,
    pub(super) reads_count: u64,
    pub(super) read_bytes: u64,
}

/// Every later line. Inodes and origins are numbered from 0, in the order that they appear.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(super) enum Line {
    /// An inode of the starting tree. Each of its `runs` is an offset and the bytes there. `zeros`
    /// were written as zeros, and all else is holes.
    Inode { kind: Kind, attrs: Attrs, size: u64, runs: Vec<(u64, Range)>, zeros: Vec<Range> },
    /// A name in the starting tree.
    Name { place: Place, inode: u32 },
    Origin {
        call: String,
        process: String,
        process_number: u32,
        thread_number: u32,
        stack: Vec<Frame>,
    },
    /// `overlap` gives the points at which it began and ended, if other operations came between.
    Op {
        change: Change,
        origin: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        overlap: Option<(u32, u32)>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        atomicity: Option<Atomicity>,
    },
    /// The last. Without it the file was cut short.
    End,
}

/// Without one, a write arrives sector by sector and a resize arrives whole.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(super) enum Atomicity {
    /// The write arrives whole or not at all.
    Untorn,
    /// The resize grows the file block by block.
    Stepwise,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(super) enum Kind {
    File,
    Dir,
    Symlink(Text),
    Fifo,
    Socket,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Attrs {
    pub(super) mode: u32,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) modified_ns: Option<i64>,
    pub(super) extended: Vec<(Text, Text)>,
    /// The flag that `chattr +S` sets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) sync: bool,
    /// The flag that `chattr +D` sets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) dirsync: bool,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Frame {
    pub(super) function: Option<String>,
    pub(super) source: Option<String>,
    pub(super) address: String,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(super) enum Change {
    Create { inode: u32, place: Option<Place>, kind: Kind, attrs: Attrs },
    Link { inode: u32, place: Place },
    Unlink { place: Place },
    Rename { from: Place, to: Place },
    Exchange { from: Place, to: Place },
    Write { inode: u32, offset: u64, data: Range },
    Zero { inode: u32, span: Range },
    Resize { inode: u32, size: u64 },
    Collapse { inode: u32, span: Range },
    Insert { inode: u32, span: Range },
    SetAccess { inode: u32, mode: u32, uid: u32, gid: u32 },
    SetModified { inode: u32, modified_ns: i64 },
    SetExtended { inode: u32, name: Text, value: Option<Text> },
    SetSyncFlags { inode: u32, sync: bool, dirsync: bool },
    Sync { inode: u32 },
    SyncData { inode: u32 },
    SyncRange { inode: u32, span: Range },
    AlreadyDurable { inode: u32 },
    SyncByFlag { inode: u32 },
    SyncAll,
    FailedSync { inode: u32, span: Range },
    Hint { inode: u32 },
    Fault { path: Option<Text>, effect: String },
    Ack { upto: usize },
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Roles {
    /// Each role's name, and a glob for it.
    pub(super) roles: Vec<(String, String)>,
    pub(super) generations: Vec<Vec<String>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::require_published::<Header>(
            "trace-header",
            "brownout.trace/1: the first line of trace.jsonl",
        );
        brownout_testkit::require_published::<Line>(
            "trace-line",
            "brownout.trace/1: a later line of trace.jsonl",
        );
    }
}
