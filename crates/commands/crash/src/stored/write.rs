//! Writes a recording.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use brownout_model::{
    Atomicity, AttrChange, Attrs, Change, Inode, Kind, Place, Shift, Span, SyncFlags, SyncScope,
    Timeline, Tree, listing,
};
use serde::Serialize;

use super::format::{self, Header, Line, Range, SCHEMA, Text};
use crate::Error;
use crate::scenario::Scenario;

const RUN_BYTES: u64 = 1 << 24;

/// Writes the files whose names are `stem` and an extension. The starting tree goes with a `scenario`.
pub(super) fn save(
    stem: &Path,
    timeline: &Timeline,
    scenario: Option<&Scenario>,
) -> Result<(), Error> {
    let write = || -> io::Result<()> {
        let [index, bytes, text] = ["jsonl", "bin", "txt"]
            .map(|extension| File::create(stem.with_extension(extension)).map(BufWriter::new));
        let mut text = text?;
        listing(timeline).try_for_each(|line| writeln!(text, "{line}"))?;
        text.flush()?;
        Writer { index: index?, bytes: bytes?, stored: 0 }.all(timeline, scenario)
    };
    Ok(write().map_err(|cause| brownout_report::Error::Write { path: stem.to_owned(), cause })?)
}

struct Writer {
    index: BufWriter<File>,
    bytes: BufWriter<File>,
    stored: u64,
}

impl Writer {
    fn line(&mut self, line: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.index, line)?;
        self.index.write_all(b"\n")
    }

    fn store(&mut self, data: &[u8]) -> io::Result<Range> {
        self.bytes.write_all(data)?;
        self.stored += data.len() as u64;
        Ok((self.stored - data.len() as u64, self.stored))
    }

    fn all(mut self, timeline: &Timeline, scenario: Option<&Scenario>) -> io::Result<()> {
        let trace = timeline.trace();
        let stored = scenario.map(|scenario| {
            self.store(&scenario.stdin).map(|stdin| super::scenario::stored(scenario, stdin))
        });
        let header = Header {
            schema: SCHEMA.to_owned(),
            scenario: stored.transpose()?,
            acks: self.store(&trace.acks)?,
            first_reads: (trace.first_reads.as_ref())
                .map(|reads| reads.iter().map(|(inode, point)| (inode.0, point.0)).collect()),
        };
        self.line(&header)?;
        if scenario.is_some() {
            self.tree(&trace.start)?;
        }
        for origin in trace.origins.iter().cloned() {
            let stack = origin.stack.into_iter().map(|frame| format::Frame {
                function: frame.function,
                source: frame.source,
                address: frame.address,
            });
            self.line(&Line::Origin {
                call: origin.call,
                process: origin.process,
                process_number: origin.process_number,
                thread_number: origin.thread_number,
                stack: stack.collect(),
            })?;
        }
        for (id, op) in timeline.ops().zip(&trace.ops) {
            let overlap = ((op.began, op.ended) != (id.before(), id.after()))
                .then_some((op.began.0, op.ended.0));
            let change = self.change(&op.change)?;
            let atomicity = match op.atomicity {
                Atomicity::Default => None,
                Atomicity::Untorn => Some(format::Atomicity::Untorn),
                Atomicity::Stepwise => Some(format::Atomicity::Stepwise),
            };
            self.line(&Line::Op { change, origin: op.origin.0, overlap, atomicity })?;
        }
        self.bytes.flush()?;
        self.line(&Line::End)?;
        self.index.flush()
    }

    fn tree(&mut self, tree: &Tree) -> io::Result<()> {
        for (inode, node) in
            (0..tree.next_inode().0).map(Inode).filter_map(|inode| Some((inode, tree.node(inode)?)))
        {
            let content = tree.content(inode).cloned().unwrap_or_default();
            let pieces = content.stored().into_iter().flat_map(|run| run.chunks(RUN_BYTES));
            let runs = pieces
                .map(|run| Ok((run.start, self.store(&content.read(run))?)))
                .collect::<io::Result<_>>()?;
            let zeros = content.zero_filled().into_iter().map(|run| (run.start, run.end)).collect();
            self.line(&Line::Inode {
                kind: kind(&node.kind()),
                attrs: attrs(&node.attrs),
                size: content.size(),
                runs,
                zeros,
            })?;
        }
        tree.paths().iter().try_for_each(|(_, at, inode)| {
            self.line(&Line::Name { place: place(at), inode: inode.0 })
        })
    }

    fn change(&mut self, change: &Change) -> io::Result<format::Change> {
        use format::Change as Stored;
        let range = |span: &Span| (span.start, span.end);
        Ok(match change {
            Change::Create { inode, place: at, kind: what, attrs: with } => Stored::Create {
                inode: inode.0,
                place: at.as_ref().map(place),
                kind: kind(what),
                attrs: attrs(with),
            },
            Change::Link { inode, place: at } => Stored::Link { inode: inode.0, place: place(at) },
            Change::Unlink { place: at } => Stored::Unlink { place: place(at) },
            Change::Rename { from, to } => Stored::Rename { from: place(from), to: place(to) },
            Change::Exchange { from, to } => Stored::Exchange { from: place(from), to: place(to) },
            Change::Write { inode, offset, data } => {
                Stored::Write { inode: inode.0, offset: *offset, data: self.store(data)? }
            }
            Change::Zero { inode, span } => Stored::Zero { inode: inode.0, span: range(span) },
            Change::Resize { inode, size } => Stored::Resize { inode: inode.0, size: *size },
            &Change::Shift { inode: Inode(inode), shift } => match shift {
                Shift::Collapse(span) => Stored::Collapse { inode, span: range(&span) },
                Shift::Insert(span) => Stored::Insert { inode, span: range(&span) },
            },
            &Change::Attr { inode: Inode(inode), ref change } => match change {
                &AttrChange::Access { mode, uid, gid } => {
                    Stored::SetAccess { inode, mode, uid, gid }
                }
                &AttrChange::Modified(modified_ns) => Stored::SetModified { inode, modified_ns },
                &AttrChange::SyncFlags(SyncFlags { sync, dirsync }) => {
                    Stored::SetSyncFlags { inode, sync, dirsync }
                }
                AttrChange::Extended { name, value } => Stored::SetExtended {
                    inode,
                    name: Text::new(name),
                    value: value.as_deref().map(Text::new),
                },
            },
            &Change::Sync { inode: Inode(inode), scope } => match scope {
                SyncScope::Full => Stored::Sync { inode },
                SyncScope::Data => Stored::SyncData { inode },
                SyncScope::Range(span) => Stored::SyncRange { inode, span: range(&span) },
                SyncScope::Already => Stored::AlreadyDurable { inode },
                SyncScope::Flagged => Stored::SyncByFlag { inode },
            },
            Change::SyncAll => Stored::SyncAll,
            Change::FailedSync { inode, span } => {
                Stored::FailedSync { inode: inode.0, span: range(span) }
            }
            Change::Hint { inode } => Stored::Hint { inode: inode.0 },
            Change::Fault { path, effect } => Stored::Fault {
                path: path.as_ref().map(|path| Text::new(path.as_bytes())),
                effect: effect.clone(),
            },
            Change::Ack { upto } => Stored::Ack { upto: *upto },
        })
    }
}

fn place(place: &Place) -> format::Place {
    (place.dir.0, Text::new(place.name.as_bytes()))
}

fn kind(kind: &Kind) -> format::Kind {
    match kind {
        Kind::File => format::Kind::File,
        Kind::Dir => format::Kind::Dir,
        Kind::Symlink(target) => format::Kind::Symlink(Text::new(target)),
        Kind::Fifo => format::Kind::Fifo,
        Kind::Socket => format::Kind::Socket,
    }
}

fn attrs(attrs: &Attrs) -> format::Attrs {
    let extended =
        attrs.extended.iter().map(|(name, value)| (Text::new(name), Text::new(value))).collect();
    format::Attrs {
        mode: attrs.mode,
        uid: attrs.uid,
        gid: attrs.gid,
        modified_ns: attrs.modified,
        extended,
        sync: attrs.sync_flags.sync,
        dirsync: attrs.sync_flags.dirsync,
    }
}
