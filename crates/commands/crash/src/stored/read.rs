//! Reads a stored recording. The files are untrusted, so everything in them is validated.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

use brownout_model::{
    Atomicity, AttrChange, Attrs, ByteSpan, Change, CrashPoint, Dentry, ExtentShift, FileContent,
    FileName, FileTree, Inode, InodeKind, MAX_FILE_BYTES, Op, OpOrigin, OriginId, StackFrame,
    SyncFlags, SyncScope, Timeline, Trace, TreePath,
};
use brownout_report::Evidence;
use bytes::Bytes;

use super::format::{self, SCHEMA, StoredBytes, StoredRange, StoredTraceHeader, StoredTraceLine};
use super::{TRACE_STEM, rerun_name};
use crate::Error;
use crate::scenario::Scenario;

static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
/// The most zero-filled bytes that a file in a starting tree can have.
const MAX_ZERO_BYTES: u64 = 16 << 30;

/// The reason why a stored recording is invalid.
type FormatError = Box<dyn std::error::Error>;

/// Loads the first recording of the scenario `name`, or of a run that had no named scenarios.
pub(crate) fn load(evidence: &Evidence, name: Option<&str>) -> Result<(Timeline, Scenario), Error> {
    read(evidence, name, TRACE_STEM, |reader, header, lines| {
        let stored = header.scenario.ok_or("the scenario is missing")?;
        let Some(StoredTraceLine::Inode {
            kind: format::StoredInodeKind::Dir, attrs: root, ..
        }) = lines.next().transpose()?
        else {
            return Err("the first inode is not the data directory".into());
        };
        let (mut trace, stdin) = (
            reader.trace(FileTree::new(attrs(root)), header.acks, lines)?,
            reader.fetch(stored.stdin)?,
        );
        trace.start.mark_as_base();
        trace.first_reads = (header.first_reads).map(|reads| {
            reads.into_iter().map(|(inode, at)| (Inode(inode), CrashPoint(at))).collect()
        });
        Ok((Timeline::new(trace)?, super::scenario::from_stored(stored, stdin)?))
    })
}

/// Loads the trace `rerun-N` of the scenario `name`. That run began from the tree `start`.
pub(super) fn load_rerun(
    evidence: &Evidence,
    name: Option<&str>,
    number: u32,
    start: &FileTree,
) -> Result<Timeline, Error> {
    read(evidence, name, &rerun_name(number), |reader, header, lines| {
        Ok(Timeline::new(reader.trace(start.clone(), header.acks, lines)?)?)
    })
}

type TraceLines<'a> = &'a mut dyn Iterator<Item = Result<StoredTraceLine, FormatError>>;

fn read<T>(
    evidence: &Evidence,
    name: Option<&str>,
    stem: &str,
    parse: impl FnOnce(&TraceReader, StoredTraceHeader, TraceLines<'_>) -> Result<T, FormatError>,
) -> Result<T, Error> {
    let dir = evidence.dir().join(name.unwrap_or_default());
    let [index, bytes] = ["jsonl", "bin"].map(|extension| dir.join(stem).with_extension(extension));
    let unreadable = |path: &std::path::Path, cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => Error::NoTrace(evidence.dir().to_owned()),
        _ => brownout_report::Error::Read { path: path.to_owned(), cause }.into(),
    };
    let mut lines =
        BufReader::new(File::open(&index).map_err(|cause| unreadable(&index, cause))?).split(b'\n');
    let reader = TraceReader {
        bytes: File::open(&bytes)
            .and_then(|file| brownout_sys::map_file(&file))
            .map_err(|cause| unreadable(&bytes, cause))?,
    };
    let header =
        lines.next().transpose().map_err(|cause| unreadable(&index, cause))?.unwrap_or_default();
    brownout_report::require_version(&header, SCHEMA, &index)?;
    let mut lines = lines.map(|line| Ok(serde_json::from_slice(&line?)?));
    let parsed = serde_json::from_slice(&header)
        .map_err(FormatError::from)
        .and_then(|header| parse(&reader, header, &mut lines));
    Ok(parsed.map_err(|error| brownout_report::Error::DamagedEvidence {
        dir: evidence.dir().to_owned(),
        cause: format!("{stem}.jsonl: {error}"),
    })?)
}

/// Converts the lines of a stored trace to model types, taking file data from `trace.bin`.
struct TraceReader {
    bytes: Bytes,
}

impl TraceReader {
    fn trace(
        &self,
        start: FileTree,
        acks: StoredRange,
        lines: TraceLines<'_>,
    ) -> Result<Trace, FormatError> {
        let mut trace = Trace { acks: self.fetch(acks)?, ..Trace::new(start) };
        let mut named_dirs = HashSet::new();
        loop {
            match lines.next().ok_or("the file is truncated")?? {
                StoredTraceLine::Inode {
                    kind: stored_kind,
                    attrs: stored_attrs,
                    size,
                    runs,
                    zeros,
                } => {
                    let inode = trace.start.next_inode();
                    trace.start.apply(&Change::Create {
                        inode,
                        dentry: None,
                        kind: kind(stored_kind),
                        attrs: attrs(stored_attrs),
                    })?;
                    trace.start.set_content(inode, self.content(size, runs, zeros)?);
                }
                StoredTraceLine::Name { place: at, inode } => {
                    let (place, inode) = (dentry(at)?, Inode(inode));
                    let attached = place.dir == Inode::ROOT || named_dirs.contains(&place.dir);
                    if !attached
                        || (trace.start.is_dir(inode)
                            && (inode == Inode::ROOT || !named_dirs.insert(inode)))
                    {
                        return Err("the directories do not form a tree".into());
                    }
                    trace.start.apply(&Change::Link { inode, dentry: place })?;
                }
                StoredTraceLine::Origin { call, process, process_number, thread_number, stack } => {
                    let stack = stack.into_iter().map(
                        |format::StoredFrame { function, source, address }| StackFrame {
                            function,
                            source,
                            address,
                        },
                    );
                    trace.origins.push(OpOrigin {
                        call,
                        process,
                        process_number,
                        thread_number,
                        stack: stack.collect(),
                    });
                }
                StoredTraceLine::Op { change, origin, overlap, atomicity } => {
                    let (began, ended) = overlap.unwrap_or((trace.end().0, trace.end().0 + 1));
                    trace.ops.push(Op {
                        change: self.change(change)?,
                        origin: OriginId(origin),
                        began: CrashPoint(began),
                        ended: CrashPoint(ended),
                        atomicity: match atomicity {
                            None => Atomicity::Default,
                            Some(format::StoredAtomicity::Untorn) => Atomicity::Untorn,
                            Some(format::StoredAtomicity::Stepwise) => Atomicity::Stepwise,
                        },
                    });
                }
                StoredTraceLine::End => return Ok(trace),
            }
        }
    }

    fn fetch(&self, (start, end): StoredRange) -> Result<Bytes, FormatError> {
        let inside = self.bytes.get(usize::try_from(start)?..usize::try_from(end)?);
        Ok(self.bytes.slice_ref(inside.ok_or("a byte range is outside trace.bin")?))
    }

    fn content(
        &self,
        size: u64,
        runs: Vec<(u64, StoredRange)>,
        zeros: Vec<StoredRange>,
    ) -> Result<FileContent, FormatError> {
        let mut content = FileContent::default();
        content.set_size(span((0, size))?.end);
        if zeros
            .iter()
            .try_fold(0, |sum: u64, &(start, end)| {
                sum.checked_add(end.checked_sub(start).filter(|_| end <= size)?)
            })
            .is_none_or(|sum| sum > MAX_ZERO_BYTES)
        {
            return Err("a file has an invalid range of zeros".into());
        }
        for chunk in
            zeros.into_iter().flat_map(|range| clamped_span(range).chunks(ZEROS.len() as u64))
        {
            content.write(chunk.start, &Bytes::from_static(&ZEROS[..chunk.len() as usize]));
        }
        for (offset, range) in runs {
            let data = self.fetch(range)?;
            if offset.saturating_add(data.len() as u64) > size {
                return Err("a file has bytes past its end".into());
            }
            content.write(offset, &data);
        }
        Ok(content)
    }

    fn change(&self, stored: format::StoredChange) -> Result<Change, FormatError> {
        use format::StoredChange as Stored;
        let attr = |inode: u32, change: AttrChange| Change::Attr { inode: Inode(inode), change };
        let sync = |inode: u32, scope: SyncScope| Change::Sync { inode: Inode(inode), scope };
        Ok(match stored {
            Stored::Create { inode, place: at, kind: stored_kind, attrs: stored_attrs } => {
                Change::Create {
                    inode: Inode(inode),
                    dentry: at.map(dentry).transpose()?,
                    kind: kind(stored_kind),
                    attrs: attrs(stored_attrs),
                }
            }
            Stored::Link { inode, place: at } => {
                Change::Link { inode: Inode(inode), dentry: dentry(at)? }
            }
            Stored::Unlink { place: at } => Change::Unlink { dentry: dentry(at)? },
            Stored::Rename { from, to } => Change::Rename { from: dentry(from)?, to: dentry(to)? },
            Stored::Exchange { from, to } => {
                Change::Exchange { from: dentry(from)?, to: dentry(to)? }
            }
            Stored::Write { inode, offset, data } => {
                Change::Write { inode: Inode(inode), offset, data: self.fetch(data)? }
            }
            Stored::Zero { inode, span: range } => {
                Change::Zero { inode: Inode(inode), span: clamped_span(range) }
            }
            Stored::Resize { inode, size } => Change::Resize { inode: Inode(inode), size },
            Stored::Collapse { inode, span: range } => {
                Change::Shift { inode: Inode(inode), shift: ExtentShift::Collapse(span(range)?) }
            }
            Stored::Insert { inode, span: range } => {
                Change::Shift { inode: Inode(inode), shift: ExtentShift::Insert(span(range)?) }
            }
            Stored::SetAccess { inode, mode, uid, gid } => {
                attr(inode, AttrChange::Access { mode, uid, gid })
            }
            Stored::SetModified { inode, modified_ns } => {
                attr(inode, AttrChange::Mtime(modified_ns))
            }
            Stored::SetExtended { inode, name, value } => {
                attr(inode, AttrChange::Xattr { name: bytes(name), value: value.map(bytes) })
            }
            Stored::SetSyncFlags { inode, sync, dirsync } => {
                attr(inode, AttrChange::SyncFlags(SyncFlags { sync, dirsync }))
            }
            Stored::Sync { inode } => sync(inode, SyncScope::Full),
            Stored::SyncData { inode } => sync(inode, SyncScope::Data),
            Stored::SyncRange { inode, span: range } => {
                sync(inode, SyncScope::Range(clamped_span(range)))
            }
            Stored::AlreadyDurable { inode } => sync(inode, SyncScope::AlreadyDurable),
            Stored::SyncByFlag { inode } => sync(inode, SyncScope::InodeFlag),
            Stored::SyncAll => Change::SyncAll,
            Stored::FailedSync { inode, span: range } => {
                Change::FailedSync { inode: Inode(inode), span: clamped_span(range) }
            }
            Stored::Hint { inode } => Change::SyncHint { inode: Inode(inode) },
            Stored::Fault { path, effect } => {
                Change::Fault { path: path.map(|path| TreePath::new(&path.into_bytes())), effect }
            }
            Stored::Ack { upto } => Change::Ack { upto },
        })
    }
}

fn span((start, end): StoredRange) -> Result<ByteSpan, FormatError> {
    if end > MAX_FILE_BYTES {
        Err("a file is too large".into())
    } else {
        Ok(ByteSpan { start, end })
    }
}

fn clamped_span((start, end): StoredRange) -> ByteSpan {
    ByteSpan { start: start.min(MAX_FILE_BYTES), end: end.min(MAX_FILE_BYTES) }
}

fn bytes(text: StoredBytes) -> Bytes {
    text.into_bytes().into()
}

fn dentry((dir, name): format::StoredDentry) -> Result<Dentry, FormatError> {
    Ok(Dentry {
        dir: Inode(dir),
        name: FileName::new(&name.into_bytes()).ok_or("a file name is invalid")?,
    })
}

fn kind(kind: format::StoredInodeKind) -> InodeKind {
    match kind {
        format::StoredInodeKind::File => InodeKind::File,
        format::StoredInodeKind::Dir => InodeKind::Dir,
        format::StoredInodeKind::Symlink(target) => InodeKind::Symlink(bytes(target)),
        format::StoredInodeKind::Fifo => InodeKind::Fifo,
        format::StoredInodeKind::Socket => InodeKind::Socket,
    }
}

fn attrs(attrs: format::StoredAttrs) -> Attrs {
    let extended =
        attrs.extended.into_iter().map(|(name, value)| (bytes(name), bytes(value))).collect();
    Attrs {
        mode: attrs.mode,
        uid: attrs.uid,
        gid: attrs.gid,
        mtime: attrs.modified_ns,
        xattrs: extended,
        sync_flags: SyncFlags { sync: attrs.sync, dirsync: attrs.dirsync },
    }
}
