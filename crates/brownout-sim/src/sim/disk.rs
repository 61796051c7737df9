//! The state behind a [`SimFs`](super::SimFs): its files, history, open handles and armed faults.

use std::io;
use std::panic::Location;

use brownout_explore::CrashTestStep;
use brownout_model::{
    ByteSpan, Change, CrashPoint, DataDirReadCounts, DurabilityPoints, FileContent, FileRead,
    FileTree, Inode, Transfer, TreePath,
};

use super::fault::InjectedEffect;
use super::handles::{HandleId, HandleTable};
use super::history::{AckLog, LoggedOp, OpHistory};
use super::injector::{FaultInjector, SimCall};
use super::limits::EndlessLoopDetector;
use super::projection::{DentryIndexedTree, TouchedInodesTrace};
use super::{SimConfig, repeatable_hash, walk};
use crate::Call;

/// The history is compacted when it has doubled in length and has at least this many operations.
const MIN_COMPACTED_OPS: u32 = 1024;

/// The path, paths or open file that a filesystem call acts on.
#[derive(Clone, Copy)]
pub(super) enum CallTarget<'a> {
    Path(&'a [u8]),
    /// The destination and the source of a rename or a link.
    Paths(&'a [u8], &'a [u8]),
    Handle(HandleId),
}

/// The whole state of one simulated filesystem.
pub(super) struct SimDisk {
    pub(super) tree: FileTree,
    pub(super) history: OpHistory,
    pub(super) acks: AckLog,
    /// What the recoveries of a crash test have acknowledged.
    pub(super) recovery_acks: AckLog,
    pub(super) settings: SimConfig,
    pub(super) handles: HandleTable,
    pub(super) injector: FaultInjector,
    pub(super) read_counts: DataDirReadCounts,
    /// The uses of files so far, if a crash test has asked for them.
    pub(super) file_reads: Option<Vec<FileRead>>,
    /// The source location of the current call.
    pub(super) caller: &'static Location<'static>,
    /// The step of a crash test that this filesystem is for. A step needs its whole history, so the
    /// history is not compacted.
    pub(super) step: Option<CrashTestStep>,
    pub(super) limits: Option<EndlessLoopDetector>,
    compact_at: CrashPoint,
}

/// The length at which `history` is next compacted.
fn next_compaction(history: &OpHistory) -> CrashPoint {
    CrashPoint(history.now().0.saturating_mul(2).max(MIN_COMPACTED_OPS))
}

impl SimDisk {
    pub(super) fn new(tree: FileTree, history: OpHistory, settings: SimConfig) -> Self {
        Self {
            tree,
            compact_at: next_compaction(&history),
            history,
            acks: AckLog::default(),
            recovery_acks: AckLog::default(),
            settings,
            handles: HandleTable::default(),
            injector: FaultInjector::default(),
            read_counts: DataDirReadCounts::default(),
            file_reads: None,
            caller: Location::caller(),
            step: None,
            limits: None,
        }
    }

    /// A new disk with `tree` and `history`, and with this disk's settings and acknowledgements.
    pub(super) fn successor(&self, tree: FileTree, history: OpHistory) -> Self {
        let (acks, recovery_acks) = (self.acks.clone(), self.recovery_acks.clone());
        Self { acks, recovery_acks, ..Self::new(tree, history, self.settings) }
    }

    /// The disk that follows a crash that left the files `durable`.
    pub(super) fn after_crash(&self, durable: DentryIndexedTree) -> Self {
        self.successor(durable.tree.clone(), OpHistory::new(durable))
    }

    pub(super) fn acknowledge(&mut self, line: String) {
        let log = match self.step {
            Some(CrashTestStep::Recovery) => &mut self.recovery_acks,
            _ => &mut self.acks,
        };
        let upto = log.push(line);
        self.record("acknowledge", Change::Ack { upto });
    }

    /// Applies `change` to the files and adds it to the history. The caller has already validated
    /// it.
    pub(super) fn apply(&mut self, call: &'static str, change: Change) -> io::Result<()> {
        self.tree.apply(&change).map_err(io::Error::other)?;
        self.record(call, change);
        Ok(())
    }

    /// Adds `change` to the history.
    pub(super) fn record(&mut self, call: &'static str, change: Change) {
        if let Some(limits) = &mut self.limits {
            limits.count_change(&change);
        }
        self.history.push(LoggedOp { change, call, caller: self.caller });
        if self.history.now() >= self.compact_at && self.step.is_none() {
            self.project();
        }
    }

    /// Builds the reduced trace from which crashes are simulated. Outside a crash test, this also
    /// compacts the history by folding the durable operations into its starting tree.
    pub(super) fn project(&mut self) -> TouchedInodesTrace {
        self.history.start.build_index();
        let projection = TouchedInodesTrace::new(&self.history);
        if self.step.is_none() {
            let (timeline, now) = (&projection.timeline, self.history.now());
            let at_risk = DurabilityPoints::new(timeline, self.settings.rules()).pending(now);
            self.compact(at_risk.first().map_or(now, |loss| loss.op.before()));
        }
        projection
    }

    fn compact(&mut self, upto: CrashPoint) {
        let (mut compacted, entries) =
            (OpHistory::new(self.history.start.clone()), self.history.entries());
        for entry in &entries[..upto.index()] {
            if let Some(unlinked) = compacted.start.replay(&entry.change)
                && !self.handles.is_open(unlinked)
            {
                compacted.start.tree.set_content(unlinked, FileContent::default());
                self.tree.set_content(unlinked, FileContent::default());
            }
        }
        for &entry in &entries[upto.index()..] {
            compacted.push(entry.clone());
        }
        self.compact_at = next_compaction(&compacted);
        self.history = compacted;
    }

    /// Notes that the current call reads `span` of `inode`, or only uses the file if that is empty.
    pub(super) fn list_read(&mut self, inode: Inode, span: ByteSpan) {
        if let Some(reads) = &mut self.file_reads {
            reads.push(FileRead { inode, span, callers: repeatable_hash(self.caller) });
        }
    }

    /// Applies any fault that fires on the current call: returns its error, or else its effect on
    /// the call. `name` is the call's name in reports, and `len` is how many bytes it would move or
    /// names it would create.
    pub(super) fn inject(
        &mut self,
        call: Call,
        name: &'static str,
        target: CallTarget<'_>,
        len: usize,
    ) -> io::Result<Option<InjectedEffect>> {
        self.inject_transfer(call, name, target, len, Transfer::None)
    }

    /// Like [`Self::inject`], for a call that moves the data `transfer`.
    pub(super) fn inject_transfer(
        &mut self,
        call: Call,
        name: &'static str,
        target: CallTarget<'_>,
        len: usize,
        transfer: Transfer,
    ) -> io::Result<Option<InjectedEffect>> {
        if self.injector.is_idle() {
            return Ok(None);
        }
        let canonical = |path: &[u8]| walk::canonical_path(&self.tree, path);
        let (path, source) = match target {
            CallTarget::Path(path) => (canonical(path), None),
            CallTarget::Paths(to, from) => (canonical(to), Some(canonical(from))),
            CallTarget::Handle(id) => (TreePath::new(self.handles.path(id)), None),
        };
        let by_name = !matches!(target, CallTarget::Handle(_));
        let (caller, point) = (self.caller, self.history.now());
        let pending = SimCall { call, name, path, source, by_name, len, transfer, caller, point };
        let Some((effect, record)) = self.injector.inject(pending) else { return Ok(None) };
        if let Some(limits) = &mut self.limits {
            limits.count_fault();
        }
        if let Some(change) = record {
            self.record(name, change);
        }
        match effect {
            InjectedEffect::Errno(errno) => Err(errno.into()),
            InjectedEffect::Error(kind) => {
                Err(io::Error::new(kind, format!("injected fault: {kind}")))
            }
            effect => Ok(Some(effect)),
        }
    }
}
