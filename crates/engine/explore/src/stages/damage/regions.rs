//! Divides the bytes that a recovery reads into *regions*, each of which probably starts with a
//! header.
//!
//! A read shows where a record starts. A file that is mapped, or read in one piece, shows nothing,
//! so the workload's writes and the pages that hold data are regions too.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use brownout_model::{
    ByteSpan, FileRead, FileTree, Inode, OpId, PAGE_BYTES, Timeline, TreePath, path_shape,
    spread_order,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::CrashState;

/// The maximum number of regions that are kept in one group.
const MAX_GROUP_REGIONS: usize = 4096;

/// A range of one file. It is empty if it stands for the file's existence.
#[derive(Clone)]
pub(super) struct DamageRegion {
    pub(super) path: TreePath,
    pub(super) span: ByteSpan,
}

/// How the start of a region is known.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum RegionSource {
    /// The recovery reads or maps the region, from the call site with this hash.
    Read(u64),
    /// The workload wrote the region, from the call site with this hash.
    Write(u64),
    /// The region is a page that is not all zeros.
    Page,
    /// The recovery opens or inspects the file.
    Existence,
}

/// Equal for the regions that have the same source, in files of the same path shape.
pub(super) type GroupKey = (String, RegionSource);

/// The stored files that a recovery uses, and which of their bytes it reads.
#[derive(Default)]
pub(super) struct UsedFiles(BTreeMap<Inode, UsedFile>);

struct UsedFile {
    path: TreePath,
    /// Each read's bytes and call site, in the order of the reads.
    reads: Vec<(ByteSpan, u64)>,
    /// The bytes that are read, as sorted ranges that do not touch.
    coverage: Vec<ByteSpan>,
}

impl UsedFile {
    /// The parts of `span` that are read.
    fn read_parts(&self, span: ByteSpan) -> impl Iterator<Item = ByteSpan> {
        let first = self.coverage.partition_point(|range| range.end <= span.start);
        self.coverage[first..].iter().map_while(move |range| range.overlap(span))
    }
}

impl UsedFiles {
    /// The files of `tree` that `reads` use. The reads name the inodes of `start`, which is the
    /// recorder's copy of `tree`. Only the `chosen` paths count.
    pub(super) fn new(
        tree: &FileTree,
        start: &FileTree,
        reads: &[FileRead],
        chosen: impl Fn(&TreePath) -> bool,
    ) -> Self {
        let files = start.files().filter(|(path, ..)| chosen(path));
        let paths: HashMap<Inode, TreePath> = files.map(|(path, inode, _)| (inode, path)).collect();
        let mut used = Self::default();
        for read in reads {
            let Some(path) = paths.get(&read.inode) else { continue };
            let Some(inode) = tree.lookup(path.as_bytes()) else { continue };
            let new = || UsedFile { path: path.clone(), reads: Vec::new(), coverage: Vec::new() };
            let file = used.0.entry(inode).or_insert_with(new);
            let size = tree.content(inode).map_or(0, |content| content.size());
            if let Some(span) = read.span.overlap(ByteSpan::at(0, size)) {
                file.reads.push((span, read.callers));
            }
        }
        for file in used.0.values_mut() {
            file.coverage = file.reads.iter().map(|(span, _)| *span).collect();
            file.coverage.sort_unstable();
            file.coverage.dedup_by(|next, last| {
                let touches = next.start <= last.end;
                if touches {
                    last.end = last.end.max(next.end);
                }
                touches
            });
        }
        used
    }

    /// Whether any byte of `inode` is read.
    pub(super) fn is_read(&self, inode: Inode) -> bool {
        self.read_bytes(inode) > 0
    }

    /// How many distinct bytes of `inode` are read.
    pub(super) fn read_bytes(&self, inode: Inode) -> u64 {
        self.0.get(&inode).map_or(0, |file| file.coverage.iter().map(|range| range.len()).sum())
    }

    /// The regions of these files in `state`, in groups of similar ones.
    pub(super) fn regions(&self, state: &CrashState) -> Vec<(GroupKey, Vec<DamageRegion>)> {
        let (timeline, mut groups) = (&state.execution.timeline, RegionGroups::default());
        for file in self.0.values() {
            groups.add(file, RegionSource::Existence, ByteSpan::at(0, 0));
            for &(span, callers) in &file.reads {
                groups.add(file, RegionSource::Read(callers), span);
            }
        }
        for op in (0..state.crash.point.0).map(OpId) {
            if let Some((inode, written)) = written_span(timeline, op)
                && let Some(file) = self.0.get(&inode)
                && let Some(span) = file.read_parts(written).next()
            {
                groups.add(file, RegionSource::Write(call_site(timeline, op)), span);
            }
        }
        for (&inode, file) in &self.0 {
            let Some(content) = state.input.tree.content(inode) else { continue };
            for page in content.nonzero_runs().iter().flat_map(|run| run.chunks(PAGE_BYTES)) {
                if let Some(span) = file.read_parts(page).next() {
                    groups.add(file, RegionSource::Page, span);
                }
            }
        }
        groups.groups.into_iter().map(|(key, files)| (key, in_spread_order(&files))).collect()
    }
}

/// The file and the bytes that `op` wrote, if it is a write.
pub(super) fn written_span(timeline: &Timeline, op: OpId) -> Option<(Inode, ByteSpan)> {
    let data = timeline.data(op)?;
    Some((data.inode, data.written?))
}

/// A hash of the program and the line that made `op`.
pub(super) fn call_site(timeline: &Timeline, op: OpId) -> u64 {
    let origin = timeline.origin(op);
    let address = origin.stack.first().map_or("", |frame| &frame.address);
    xxh3_64(origin.process.as_bytes()) ^ xxh3_64(address.as_bytes()).rotate_left(1)
}

/// The spans of one group's regions, by file.
type SpansByFile = BTreeMap<TreePath, BTreeSet<ByteSpan>>;

/// Collects regions into groups, and keeps the groups in order of first appearance.
#[derive(Default)]
struct RegionGroups {
    groups: Vec<(GroupKey, SpansByFile)>,
    indexes: HashMap<GroupKey, usize>,
    shapes: HashMap<TreePath, String>,
}

impl RegionGroups {
    fn add(&mut self, file: &UsedFile, source: RegionSource, span: ByteSpan) {
        let shape = self.shapes.entry(file.path.clone()).or_insert_with_key(path_shape);
        let index = *self.indexes.entry((shape.clone(), source)).or_insert_with_key(|key| {
            self.groups.push((key.clone(), SpansByFile::new()));
            self.groups.len() - 1
        });
        self.groups[index].1.entry(file.path.clone()).or_default().insert(span);
    }
}

/// The regions of one group. Every file comes once before any comes twice, and both the files and
/// each file's regions come in the order first, last, middle.
fn in_spread_order(files: &SpansByFile) -> Vec<DamageRegion> {
    let files: Vec<_> = files.iter().collect();
    let mut regions = Vec::new();
    for file in spread_order(files.len()).take(MAX_GROUP_REGIONS) {
        let (path, spans) = (files[file].0, Vec::from_iter(files[file].1));
        for (turn, nth) in spread_order(spans.len()).take(MAX_GROUP_REGIONS).enumerate() {
            regions.push((turn, DamageRegion { path: path.clone(), span: *spans[nth] }));
        }
    }
    regions.sort_by_key(|(turn, _)| *turn);
    regions.into_iter().take(MAX_GROUP_REGIONS).map(|(_, region)| region).collect()
}
