//! [`Receipt`], which holds the counts of work and checks them against a budget.

use std::fmt;

const SCHEMA: &str = "brownout.receipt/1";

/// A kind of work that is counted. A call counts whether or not it succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Work {
    /// Files opened or created.
    Opens,
    /// Calls of `metadata`, `symlink_metadata`, `exists`, `read_link` and `size`.
    Probes,
    /// Directories listed.
    Listings,
    /// Read calls. Reading to the end of a file counts as one.
    Reads,
    /// The bytes that reads returned.
    ReadBytes,
    /// Write calls and changes of a file's size.
    Writes,
    /// The bytes that writes accepted.
    WrittenBytes,
    /// Syncs of open files.
    FileSyncs,
    /// Calls of `sync_dir`.
    DirectorySyncs,
    /// Calls of `rename`.
    Renames,
    /// Directories and links created.
    Links,
    /// Files and directories removed.
    Removes,
    /// Allocations and reallocations of memory.
    Allocations,
    /// The bytes that allocations requested.
    AllocatedBytes,
}

/// How many variants of [`Work`] count filesystem work. They come before those for allocations.
pub(super) const FILE_WORK_KINDS: usize = Work::Allocations as usize;

/// The JSON name of each count, in the order of [`Work`].
const NAMES: [&str; FILE_WORK_KINDS + 2] = [
    "opens_count",
    "probes_count",
    "listings_count",
    "reads_count",
    "read_bytes",
    "writes_count",
    "written_bytes",
    "file_syncs_count",
    "directory_syncs_count",
    "renames_count",
    "links_count",
    "removes_count",
    "allocations_count",
    "allocated_bytes",
];

/// How much of each kind of [`Work`] was done.
///
/// With the feature `serde` it implements `Serialize`, in the shape of [`to_json`](Self::to_json).
#[derive(Clone, PartialEq, Eq)]
pub struct Receipt {
    pub(super) file_counts: [u64; FILE_WORK_KINDS],
    pub(super) allocated: Option<[u64; 2]>,
}

impl Receipt {
    /// How much `work` was done. This is `None` for allocations, unless they were
    /// [measured](super::Counted::measure) with a [`CountingAllocator`](super::CountingAllocator)
    /// installed.
    pub fn get(&self, work: Work) -> Option<u64> {
        self.nth(work as usize)
    }

    fn nth(&self, index: usize) -> Option<u64> {
        match index.checked_sub(FILE_WORK_KINDS) {
            None => Some(self.file_counts[index]),
            Some(index) => Some(self.allocated?[index]),
        }
    }

    fn entries(&self) -> impl Iterator<Item = (&'static str, Option<u64>)> {
        NAMES.into_iter().enumerate().map(|(index, name)| (name, self.nth(index)))
    }

    /// Asserts that each kind of work in `budget` is at most its limit.
    ///
    /// # Panics
    ///
    /// If any count is over its limit, listing all that are. Also if `budget` is empty, or limits
    /// work that was not counted.
    #[track_caller]
    pub fn assert_within(&self, budget: &[(Work, u64)]) {
        assert!(!budget.is_empty(), "an empty budget cannot fail: give at least one limit");
        let excess = |&(work, limit): &(Work, u64)| match self.get(work) {
            Some(done) => {
                (done > limit).then(|| format!("{work:?} is {done}, over the budget of {limit}"))
            }
            None => Some(format!(
                "{work:?} was not counted: make `CountingAllocator` the `#[global_allocator]`, and use `Counted::measure`"
            )),
        };
        let over: Vec<String> = budget.iter().filter_map(excess).collect();
        assert!(over.is_empty(), "{}\n{self:?}", over.join("\n"));
    }

    /// The receipt as one JSON object: `"schema": "brownout.receipt/1"`, and then each count under
    /// a name such as `opens_count` or `read_bytes`. Work that was not counted is `null`. Later
    /// releases may add names.
    pub fn to_json(&self) -> String {
        let field = |(name, count): (&str, Option<u64>)| {
            format!(",\"{name}\":{}", count.map_or("null".to_owned(), |count| count.to_string()))
        };
        format!("{{\"schema\":\"{SCHEMA}\"{}}}", self.entries().map(field).collect::<String>())
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = self.entries().filter_map(|(name, count)| Some((name, count?)));
        out.debug_map().entries(counted).finish()
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Receipt {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let mut map = serializer.serialize_map(Some(NAMES.len() + 1))?;
        map.serialize_entry("schema", SCHEMA)?;
        self.entries().try_for_each(|(name, count)| map.serialize_entry(name, &count))?;
        map.end()
    }
}
