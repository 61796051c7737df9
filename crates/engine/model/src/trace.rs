//! A record of what a program did to its files.

use bytes::Bytes;

use crate::name::{Name, TreePath};
use crate::shift::Shift;
use crate::tree::{Attrs, Kind, SyncFlags, Tree};
use crate::units::{Inode, Point, Span};

/// A durable starting tree, and the operations that followed in the order that they took effect.
#[derive(Clone, Debug)]
pub struct Trace {
    /// The tree before the first operation.
    pub start: Tree,
    /// The operations.
    pub ops: Vec<Op>,
    /// Where the operations came from.
    pub origins: Vec<Origin>,
    /// Everything that the program acknowledged. Each [`Change::Ack`] says how much so far.
    pub acks: Bytes,
    /// When the program first read each file that it read. None if reads were not recorded.
    pub first_reads: Option<Vec<(Inode, Point)>>,
}

impl Trace {
    /// A trace in which nothing has happened to `start` yet.
    pub fn new(start: Tree) -> Self {
        Self { start, ops: Vec::new(), origins: Vec::new(), acks: Bytes::new(), first_reads: None }
    }

    /// The point after the last operation.
    pub fn end(&self) -> Point {
        Point(self.ops.len() as u32)
    }

    /// Appends an operation that overlapped no other.
    pub fn push(&mut self, change: Change, origin: OriginId) {
        let began = self.end();
        let (ended, atomicity) = (Point(began.0 + 1), Atomicity::Default);
        self.ops.push(Op { change, origin, began, ended, atomicity });
    }
}

/// One step of a trace. A sync covers an operation only if that `ended` before the sync `began`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Op {
    /// What happened.
    pub change: Change,
    /// Who did it.
    pub origin: OriginId,
    /// When the program asked for it.
    pub began: Point,
    /// When the program could know that it was done.
    pub ended: Point,
    /// Whether a crash can keep only part of it.
    pub atomicity: Atomicity,
}

/// How much of a [`Change::Write`] or a [`Change::Resize`] reaches the disk as one unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Atomicity {
    /// A write arrives sector by sector, and a resize arrives whole.
    #[default]
    Default,
    /// The write arrives whole or not at all, as `RWF_ATOMIC` promises.
    Untorn,
    /// The resize grows the file block by block, as `fallocate` does.
    Stepwise,
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    /// The directory.
    pub dir: Inode,
    /// The name.
    pub name: Name,
}

/// What an operation did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Change {
    /// The next unused inode appears, empty, at `place` or with no name.
    Create { inode: Inode, place: Option<Place>, kind: Kind, attrs: Attrs },
    /// `inode` gains a name. A directory can only gain its first.
    Link { inode: Inode, place: Place },
    /// A name goes, with whatever is under it.
    Unlink { place: Place },
    /// A name moves, and replaces whatever was at `to`.
    Rename { from: Place, to: Place },
    /// Two names swap their inodes.
    Exchange { from: Place, to: Place },
    /// Bytes are written, and the file grows if they end past it.
    Write { inode: Inode, offset: u64, data: Bytes },
    /// A range becomes zeros. The size stays.
    Zero { inode: Inode, span: Span },
    /// The size is set.
    Resize { inode: Inode, size: u64 },
    /// A range is removed or inserted, and the blocks after it move.
    Shift { inode: Inode, shift: Shift },
    /// An attribute is set.
    Attr { inode: Inode, change: AttrChange },
    /// A sync of a file or directory succeeds.
    Sync { inode: Inode, scope: SyncScope },
    /// A sync of the whole filesystem succeeds.
    SyncAll,
    /// A sync fails, and the kernel forgets that the pages in `span` are dirty.
    FailedSync { inode: Inode, span: Span },
    /// A call that looks like a sync and promises nothing, such as `sync_file_range`.
    Hint { inode: Inode },
    /// A fault is injected into a call on `path`, or into an allocation. `effect` says what the program saw, such as
    /// `fails with EIO`. Whatever else comes of it is in the operations that follow.
    Fault { path: Option<TreePath>, effect: String },
    /// The program has now acknowledged the first `upto` bytes of [`Trace::acks`].
    Ack { upto: usize },
}

/// What a sync asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncScope {
    /// Contents and attributes, as `fsync`.
    Full,
    /// Contents, as `fdatasync`.
    Data,
    /// Some bytes and the size needed to read them, as `msync` or a write with `O_SYNC`.
    Range(Span),
    /// No call: the inode came from elsewhere with its contents durable already. Unlike a real sync,
    /// this takes nothing else to the disk with it.
    Already,
    /// No call: the inode's [`SyncFlags`] ask the kernel to commit a directory's entries or a
    /// file's size as soon as they change. XFS and Btrfs do not do so.
    Flagged,
}

/// A change to [`Attrs`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum AttrChange {
    /// New permission bits and owner. They go together because `chown` can clear bits.
    Access { mode: u32, uid: u32, gid: u32 },
    /// A new modification time, in nanoseconds since 1970.
    Modified(i64),
    /// An extended attribute is set, or removed if there is no `value`.
    Extended { name: Bytes, value: Option<Bytes> },
    /// New flags, as `chattr` sets them.
    SyncFlags(SyncFlags),
}

/// An index into [`Trace::origins`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OriginId(pub u32);

/// Where in which program an operation came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The call, such as `fdatasync`.
    pub call: String,
    /// The process's name.
    pub process: String,
    /// Which process of the workload it was, counting from 0 as they first appear in the trace.
    pub process_number: u32,
    /// Which of that process's threads it was, counting likewise.
    pub thread_number: u32,
    /// The callers, innermost first, without those in the C library or a language's runtime.
    pub stack: Vec<Frame>,
}

/// One caller.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function, where a symbol names it.
    pub function: Option<String>,
    /// The source file and line, where there is debug information.
    pub source: Option<String>,
    /// The binary and the address in it, such as `libsqlite3.so.0+0x9a1c4`.
    pub address: String,
}
