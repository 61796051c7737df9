//! The counts themselves, and budgets for them.

use std::fmt;

const SCHEMA: &str = "brownout.receipt/1";

/// One thing that is counted. A call counts whether or not it succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Work {
    /// Files opened or made.
    Opens,
    /// Calls of `metadata`, `symlink_metadata`, `exists`, `read_link` and `size`.
    Probes,
    /// Directories listed.
    Listings,
    /// Reads. Reading to the end is one.
    Reads,
    /// The bytes that they returned.
    ReadBytes,
    /// Writes and changes of size.
    Writes,
    /// The bytes that they took.
    WrittenBytes,
    /// Syncs of open files.
    FileSyncs,
    /// Calls of `sync_dir`.
    DirectorySyncs,
    /// Renames.
    Renames,
    /// Directories and links made.
    Links,
    /// Files and directories removed.
    Removes,
    /// Allocations and reallocations of memory.
    Allocations,
    /// The bytes that they asked for.
    AllocatedBytes,
}

/// How many kinds of work are on files. They come first.
pub(super) const ON_FILES: usize = Work::Allocations as usize;

/// In the order of [`Work`].
const NAMES: [&str; ON_FILES + 2] = [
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
    pub(super) on_files: [u64; ON_FILES],
    pub(super) allocated: Option<[u64; 2]>,
}

impl Receipt {
    /// How much `work` was done. It is `None` for allocations, unless they were
    /// [measured](super::Counted::measure) with a [`CountingAllocator`](super::CountingAllocator) installed.
    pub fn get(&self, work: Work) -> Option<u64> {
        self.nth(work as usize)
    }

    fn nth(&self, index: usize) -> Option<u64> {
        self.on_files.get(index).copied().or_else(|| Some(self.allocated?[index - ON_FILES]))
    }

    fn entries(&self) -> impl Iterator<Item = (&'static str, Option<u64>)> {
        NAMES.into_iter().enumerate().map(|(index, name)| (name, self.nth(index)))
    }

    /// Requires each kind of work in `budget` to be at most its limit.
    ///
    /// # Panics
    ///
    /// With all that is over. Also if `budget` is empty, or limits what was not counted.
    #[track_caller]
    pub fn assert_within(&self, budget: &[(Work, u64)]) {
        assert!(!budget.is_empty(), "an empty budget cannot fail: give at least one limit");
        let excess = |&(work, most): &(Work, u64)| match self.get(work) {
            Some(done) => {
                (done > most).then(|| format!("{work:?} is {done}, over the budget of {most}"))
            }
            None => Some(format!(
                "{work:?} was not counted: make `CountingAllocator` the `#[global_allocator]`, and use `Counted::measure`"
            )),
        };
        let over: Vec<String> = budget.iter().filter_map(excess).collect();
        assert!(over.is_empty(), "{}\n{self:?}", over.join("\n"));
    }

    /// One JSON object: `"schema": "brownout.receipt/1"`, and then each count under a name such as
    /// `opens_count` or `read_bytes`. What was not counted is `null`. Later releases may add names.
    pub fn to_json(&self) -> String {
        let field = |(name, count): (&str, Option<u64>)| {
            format!(",\"{name}\":{}", count.map_or("null".to_owned(), |count| count.to_string()))
        };
        format!("{{\"schema\":\"{SCHEMA}\"{}}}", self.entries().map(field).collect::<String>())
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_map()
            .entries(self.entries().filter_map(|(name, count)| Some((name, count?))))
            .finish()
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
