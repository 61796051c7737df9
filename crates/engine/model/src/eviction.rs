//! Finds the pages that a failed sync dropped, and what the disk holds in their place.
//!
//! Dropped pages are clean, so the kernel may evict them at any time. A read then gets the disk's
//! old contents, or zeros for an append. The file keeps its size, which is not in the page cache.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use crate::content::FileContent;
use crate::crash::{Crash, Loss, LostPart};
use crate::durability::DurabilityPoints;
use crate::restart::ProcessKill;
use crate::timeline::Timeline;
use crate::trace::Change;
use crate::units::{ByteSpan, CrashPoint, Inode, OpId, PAGE_BYTES};

/// The most bytes in one [`Change::Evict`].
const MAX_EVICTION_BYTES: u64 = 1 << 20;

/// The pages of one file that a failed sync dropped, and that have not been written since.
#[derive(Clone, Debug)]
pub struct DroppedPages {
    /// The file.
    pub inode: Inode,
    /// The ranges of those pages.
    pub spans: Vec<ByteSpan>,
    /// The file's contents once they are all evicted.
    on_disk: FileContent,
}

impl DroppedPages {
    /// The operations that evict `span`, which must be within [`Self::spans`].
    pub fn evictions(&self, span: ByteSpan) -> impl Iterator<Item = Change> {
        span.chunks(MAX_EVICTION_BYTES).map(|chunk| Change::Evict {
            inode: self.inode,
            offset: chunk.start,
            data: self.on_disk.read(chunk).into(),
        })
    }
}

impl DurabilityPoints<'_> {
    /// The power cut that leaves what a recovery reads after `kill`, if every dropped page is evicted.
    pub fn crash_losing_dropped_pages(&self, kill: ProcessKill) -> Crash {
        let mut lost = Vec::new();
        for (op, span) in self.dropped_writes(kill) {
            // A truncation or a punched hole frees blocks, which no eviction brings back.
            if matches!(self.timeline().change(op), Change::Write { .. }) {
                lost.push(Loss { op, part: LostPart::Bytes(span) });
            }
        }
        self.crash(kill.point, &lost)
    }

    /// The pages that `crash` loses. It must come from [`Self::crash_losing_dropped_pages`].
    pub fn dropped_pages(&self, crash: &Crash) -> Vec<DroppedPages> {
        let mut pages: BTreeMap<Inode, RangeSet<u64>> = BTreeMap::new();
        for loss in &crash.lost {
            if let (Some(data), Some(span)) = (self.timeline().data(loss.op), loss.span()) {
                pages.entry(data.inode).or_default().insert(span.widened(PAGE_BYTES).range());
            }
        }
        let (tree, mut files) = (self.state(crash).tree, Vec::new());
        for (inode, ranges) in pages {
            let Some(on_disk) = tree.content(inode).cloned() else { continue };
            let whole = ByteSpan::at(0, on_disk.size());
            let spans = ranges.into_iter().filter_map(|range| whole.overlap(range.into()));
            files.push(DroppedPages { inode, spans: spans.collect(), on_disk });
        }
        files
    }
}

impl Timeline {
    /// Whether `op` is the eviction of dropped pages.
    pub fn is_eviction(&self, op: OpId) -> bool {
        matches!(self.change(op), Change::Evict { .. })
    }

    /// The first eviction between the points `from` and `to`.
    pub fn eviction_between(&self, from: CrashPoint, to: CrashPoint) -> Option<OpId> {
        (from.0..to.min(self.end()).0).map(OpId).find(|&op| self.is_eviction(op))
    }
}
