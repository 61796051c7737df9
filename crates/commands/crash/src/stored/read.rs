//! Reads a recording. Nothing in it is trusted to be well formed.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

use brownout_model::{
    Atomicity, AttrChange, Attrs, Change, Content, Frame, Inode, Kind, MAX_FILE_BYTES, Name, Op,
    Origin, OriginId, Place, Point, Shift, Span, SyncFlags, SyncScope, Timeline, Trace, Tree,
    TreePath,
};
use brownout_report::Evidence;
use bytes::Bytes;

use super::format::{self, Header, Line, Range, SCHEMA, Text};
use super::{TRACE, rerun_name};
use crate::Error;
use crate::scenario::Scenario;

static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
/// The most that a starting tree holds.
const MOST_ZEROS: u64 = 16 << 30;

/// What is wrong with a recording.
type Flaw = Box<dyn std::error::Error>;

/// The first recording of the scenario `name`, or of a run that had only one.
pub(crate) fn load(evidence: &Evidence, name: Option<&str>) -> Result<(Timeline, Scenario), Error> {
    read(evidence, name, TRACE, |reader, header, lines| {
        let stored = header.scenario.ok_or("it has no scenario")?;
        let Some(Line::Inode { kind: format::Kind::Dir, attrs: root, .. }) =
            lines.next().transpose()?
        else {
            return Err("it does not start with the data directory".into());
        };
        let (mut trace, stdin) = (
            reader.trace(Tree::new(attrs(root)), header.acks, lines)?,
            reader.fetch(stored.stdin)?,
        );
        trace.start.seal();
        trace.first_reads = (header.first_reads)
            .map(|reads| reads.into_iter().map(|(inode, at)| (Inode(inode), Point(at))).collect());
        Ok((Timeline::new(trace)?, super::scenario::restored(stored, stdin)?))
    })
}

/// A later run of that scenario, which began with `start`.
pub(super) fn load_rerun(
    evidence: &Evidence,
    name: Option<&str>,
    number: u32,
    start: &Tree,
) -> Result<Timeline, Error> {
    read(evidence, name, &rerun_name(number), |reader, header, lines| {
        Ok(Timeline::new(reader.trace(start.clone(), header.acks, lines)?)?)
    })
}

type Lines<'a> = &'a mut dyn Iterator<Item = Result<Line, Flaw>>;

fn read<T>(
    evidence: &Evidence,
    name: Option<&str>,
    stem: &str,
    parse: impl FnOnce(&Reader, Header, Lines<'_>) -> Result<T, Flaw>,
) -> Result<T, Error> {
    let dir = evidence.dir().join(name.unwrap_or_default());
    let [index, bytes] = ["jsonl", "bin"].map(|extension| dir.join(stem).with_extension(extension));
    let unreadable = |path: &std::path::Path, cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => Error::NoTrace(evidence.dir().to_owned()),
        _ => brownout_report::Error::Read { path: path.to_owned(), cause }.into(),
    };
    let mut lines =
        BufReader::new(File::open(&index).map_err(|cause| unreadable(&index, cause))?).split(b'\n');
    let reader = Reader {
        bytes: File::open(&bytes)
            .and_then(|file| brownout_sys::map_file(&file))
            .map_err(|cause| unreadable(&bytes, cause))?,
    };
    let header =
        lines.next().transpose().map_err(|cause| unreadable(&index, cause))?.unwrap_or_default();
    brownout_report::require_version(&header, SCHEMA, &index)?;
    let mut lines = lines.map(|line| Ok(serde_json::from_slice(&line?)?));
    let parsed = serde_json::from_slice(&header)
        .map_err(Flaw::from)
        .and_then(|header| parse(&reader, header, &mut lines));
    Ok(parsed.map_err(|flaw| brownout_report::Error::Damaged {
        dir: evidence.dir().to_owned(),
        cause: format!("{stem}.jsonl: {flaw}"),
    })?)
}

struct Reader {
    bytes: Bytes,
}

impl Reader {
    fn trace(&self, start: Tree, acks: Range, lines: Lines<'_>) -> Result<Trace, Flaw> {
        let mut trace = Trace { acks: self.fetch(acks)?, ..Trace::new(start) };
        let mut named_dirs = HashSet::new();
        loop {
            match lines.next().ok_or("it is cut short")?? {
                Line::Inode { kind: what, attrs: with, size, runs, zeros } => {
                    let inode = trace.start.next_inode();
                    trace.start.apply(&Change::Create {
                        inode,
                        place: None,
                        kind: kind(what),
                        attrs: attrs(with),
                    })?;
                    trace.start.set_content(inode, self.content(size, runs, zeros)?);
                }
                Line::Name { place: at, inode } => {
                    let (place, inode) = (place(at)?, Inode(inode));
                    let attached = place.dir == Inode::ROOT || named_dirs.contains(&place.dir);
                    if !attached
                        || (trace.start.is_dir(inode)
                            && (inode == Inode::ROOT || !named_dirs.insert(inode)))
                    {
                        return Err("its directories are not a tree".into());
                    }
                    trace.start.apply(&Change::Link { inode, place })?;
                }
                Line::Origin { call, process, process_number, thread_number, stack } => {
                    let stack =
                        stack.into_iter().map(|format::Frame { function, source, address }| {
                            Frame { function, source, address }
                        });
                    trace.origins.push(Origin {
                        call,
                        process,
                        process_number,
                        thread_number,
                        stack: stack.collect(),
                    });
                }
                Line::Op { change, origin, overlap, atomicity } => {
                    let (began, ended) = overlap.unwrap_or((trace.end().0, trace.end().0 + 1));
                    trace.ops.push(Op {
                        change: self.change(change)?,
                        origin: OriginId(origin),
                        began: Point(began),
                        ended: Point(ended),
                        atomicity: match atomicity {
                            None => Atomicity::Default,
                            Some(format::Atomicity::Untorn) => Atomicity::Untorn,
                            Some(format::Atomicity::Stepwise) => Atomicity::Stepwise,
                        },
                    });
                }
                Line::End => return Ok(trace),
            }
        }
    }

    fn fetch(&self, (start, end): Range) -> Result<Bytes, Flaw> {
        let inside = self.bytes.get(usize::try_from(start)?..usize::try_from(end)?);
        Ok(self.bytes.slice_ref(inside.ok_or("it refers to bytes that trace.bin does not have")?))
    }

    fn content(
        &self,
        size: u64,
        runs: Vec<(u64, Range)>,
        zeros: Vec<Range>,
    ) -> Result<Content, Flaw> {
        let mut content = Content::default();
        content.set_size(span((0, size))?.end);
        if zeros
            .iter()
            .try_fold(0, |sum: u64, &(start, end)| {
                sum.checked_add(end.checked_sub(start).filter(|_| end <= size)?)
            })
            .is_none_or(|sum| sum > MOST_ZEROS)
        {
            return Err("a file has more zeros than it can".into());
        }
        for chunk in zeros.into_iter().flat_map(|range| clipped(range).chunks(ZEROS.len() as u64)) {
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

    fn change(&self, stored: format::Change) -> Result<Change, Flaw> {
        use format::Change as Stored;
        let attr = |inode: u32, change: AttrChange| Change::Attr { inode: Inode(inode), change };
        let sync = |inode: u32, scope: SyncScope| Change::Sync { inode: Inode(inode), scope };
        Ok(match stored {
            Stored::Create { inode, place: at, kind: what, attrs: with } => Change::Create {
                inode: Inode(inode),
                place: at.map(place).transpose()?,
                kind: kind(what),
                attrs: attrs(with),
            },
            Stored::Link { inode, place: at } => {
                Change::Link { inode: Inode(inode), place: place(at)? }
            }
            Stored::Unlink { place: at } => Change::Unlink { place: place(at)? },
            Stored::Rename { from, to } => Change::Rename { from: place(from)?, to: place(to)? },
            Stored::Exchange { from, to } => {
                Change::Exchange { from: place(from)?, to: place(to)? }
            }
            Stored::Write { inode, offset, data } => {
                Change::Write { inode: Inode(inode), offset, data: self.fetch(data)? }
            }
            Stored::Zero { inode, span: range } => {
                Change::Zero { inode: Inode(inode), span: clipped(range) }
            }
            Stored::Resize { inode, size } => Change::Resize { inode: Inode(inode), size },
            Stored::Collapse { inode, span: range } => {
                Change::Shift { inode: Inode(inode), shift: Shift::Collapse(span(range)?) }
            }
            Stored::Insert { inode, span: range } => {
                Change::Shift { inode: Inode(inode), shift: Shift::Insert(span(range)?) }
            }
            Stored::SetAccess { inode, mode, uid, gid } => {
                attr(inode, AttrChange::Access { mode, uid, gid })
            }
            Stored::SetModified { inode, modified_ns } => {
                attr(inode, AttrChange::Modified(modified_ns))
            }
            Stored::SetExtended { inode, name, value } => {
                attr(inode, AttrChange::Extended { name: bytes(name), value: value.map(bytes) })
            }
            Stored::SetSyncFlags { inode, sync, dirsync } => {
                attr(inode, AttrChange::SyncFlags(SyncFlags { sync, dirsync }))
            }
            Stored::Sync { inode } => sync(inode, SyncScope::Full),
            Stored::SyncData { inode } => sync(inode, SyncScope::Data),
            Stored::SyncRange { inode, span: range } => {
                sync(inode, SyncScope::Range(clipped(range)))
            }
            Stored::AlreadyDurable { inode } => sync(inode, SyncScope::Already),
            Stored::SyncByFlag { inode } => sync(inode, SyncScope::Flagged),
            Stored::SyncAll => Change::SyncAll,
            Stored::FailedSync { inode, span: range } => {
                Change::FailedSync { inode: Inode(inode), span: clipped(range) }
            }
            Stored::Hint { inode } => Change::Hint { inode: Inode(inode) },
            Stored::Fault { path, effect } => {
                Change::Fault { path: path.map(|path| TreePath::new(&path.into_bytes())), effect }
            }
            Stored::Ack { upto } => Change::Ack { upto },
        })
    }
}

fn span((start, end): Range) -> Result<Span, Flaw> {
    if end > MAX_FILE_BYTES { Err("a file is too large".into()) } else { Ok(Span { start, end }) }
}

fn clipped((start, end): Range) -> Span {
    Span { start: start.min(MAX_FILE_BYTES), end: end.min(MAX_FILE_BYTES) }
}

fn bytes(text: Text) -> Bytes {
    text.into_bytes().into()
}

fn place((dir, name): format::Place) -> Result<Place, Flaw> {
    Ok(Place {
        dir: Inode(dir),
        name: Name::new(&name.into_bytes()).ok_or("it holds a name that no file can have")?,
    })
}

fn kind(kind: format::Kind) -> Kind {
    match kind {
        format::Kind::File => Kind::File,
        format::Kind::Dir => Kind::Dir,
        format::Kind::Symlink(target) => Kind::Symlink(bytes(target)),
        format::Kind::Fifo => Kind::Fifo,
        format::Kind::Socket => Kind::Socket,
    }
}

fn attrs(attrs: format::Attrs) -> Attrs {
    let extended =
        attrs.extended.into_iter().map(|(name, value)| (bytes(name), bytes(value))).collect();
    Attrs {
        mode: attrs.mode,
        uid: attrs.uid,
        gid: attrs.gid,
        modified: attrs.modified_ns,
        extended,
        sync_flags: SyncFlags { sync: attrs.sync, dirsync: attrs.dirsync },
    }
}
