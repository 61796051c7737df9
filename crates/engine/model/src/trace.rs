//! The trace: a record of what a program did to its files.

use bytes::Bytes;

use crate::name::{FileName, TreePath};
use crate::shift::ExtentShift;
use crate::tree::{Attrs, FileTree, InodeKind, InodeSyncFlags};
use crate::units::{ByteSpan, CrashPoint, Inode};

/// A durable starting tree, and the operations that followed in the order that they took effect.
#[derive(Clone, Debug)]
pub struct Trace {
    /// The tree before the first operation.
    pub start: FileTree,
    /// The operations.
    pub ops: Vec<Op>,
    /// The distinct processes and stacks that made the operations, indexed by [`OpOriginId`].
    pub origins: Vec<OpOrigin>,
    /// All the text that the program acknowledged. Each [`Change::Ack`] gives a prefix's length.
    pub acks: Bytes,
    /// When the program first read each file. `None` if reads were not recorded.
    pub first_reads: Option<Vec<(Inode, CrashPoint)>>,
    /// Whether some stores to a mapping may not have been seen one by one. If so, a crash can leave
    /// states that the trace does not give.
    pub has_unordered_stores: bool,
}

impl Trace {
    /// An empty trace that starts from the tree `start`.
    pub fn new(start: FileTree) -> Self {
        Self {
            start,
            ops: Vec::new(),
            origins: Vec::new(),
            acks: Bytes::new(),
            first_reads: None,
            has_unordered_stores: false,
        }
    }

    /// The point after the last operation.
    pub fn end(&self) -> CrashPoint {
        CrashPoint(self.ops.len() as u32)
    }

    /// Appends an operation that did not overlap any other in time.
    pub fn push(&mut self, change: Change, origin: OpOriginId) {
        let began = self.end();
        let (ended, atomicity) = (CrashPoint(began.0 + 1), Atomicity::Default);
        self.ops.push(Op { change, origin, began, ended, atomicity });
    }
}

/// One operation of a trace. A sync covers an operation only if it `ended` before the sync `began`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Op {
    /// What the operation did.
    pub change: Change,
    /// The process and stack that made the operation.
    pub origin: OpOriginId,
    /// When the program requested the operation.
    pub began: CrashPoint,
    /// When the program could know that the operation was complete.
    pub ended: CrashPoint,
    /// Whether a crash can keep only part of the operation.
    pub atomicity: Atomicity,
}

/// How much of a [`Change::Write`] or a [`Change::Resize`] reaches the disk as one unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Atomicity {
    /// A write persists sector by sector, and a resize persists atomically.
    #[default]
    Default,
    /// The write persists entirely or not at all, as `RWF_ATOMIC` promises.
    Untorn,
    /// The resize grows the file block by block, as `fallocate` does.
    Stepwise,
    /// The write is one instruction's store to a mapping. It persists sector by sector too.
    Store,
}

/// A directory and a name in it. As with the kernel's dentries, the name need not exist.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dentry {
    /// The parent directory.
    pub dir: Inode,
    /// The name in that directory.
    pub name: FileName,
}

/// What an operation did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Change {
    /// Creates the next unused inode, empty, at `dentry` or with no name.
    Create { inode: Inode, dentry: Option<Dentry>, kind: InodeKind, attrs: Attrs },
    /// Adds a name for `inode`. A directory can be linked only if it has no name.
    Link { inode: Inode, dentry: Dentry },
    /// Removes a name. If it is a directory, everything under it goes too.
    Unlink { dentry: Dentry },
    /// Moves a name, and replaces whatever was at `to`.
    Rename { from: Dentry, to: Dentry },
    /// Swaps the inodes of two names.
    Exchange { from: Dentry, to: Dentry },
    /// Writes bytes, and extends the file if they end past its size.
    Write { inode: Inode, offset: u64, data: Bytes },
    /// Zeroes a range without changing the size.
    Zero { inode: Inode, span: ByteSpan },
    /// Sets the file's size.
    Resize { inode: Inode, size: u64 },
    /// Removes or inserts a range, which moves the blocks after it.
    Shift { inode: Inode, shift: ExtentShift },
    /// Sets an attribute.
    Attr { inode: Inode, change: AttrChange },
    /// A sync of a file or directory succeeds.
    Sync { inode: Inode, scope: SyncScope },
    /// A sync of every filesystem of the trace succeeds.
    SyncAll,
    /// A sync fails, and the kernel forgets that the pages in `span` are dirty.
    FailedSync { inode: Inode, span: ByteSpan },
    /// Pages that a failed sync dropped leave the page cache, so their range now reads as `data`,
    /// which is what the disk holds. No crash can undo this.
    Evict { inode: Inode, offset: u64, data: Bytes },
    /// A call that resembles a sync but makes nothing durable, such as `sync_file_range`.
    SyncHint { inode: Inode },
    /// A fault is injected into a call on `path`, or into an allocation. `effect` says what the
    /// program saw, such as `fails with EIO`. Any consequences are separate, later operations.
    Fault { path: Option<TreePath>, effect: String },
    /// The program has now acknowledged the first `upto` bytes of [`Trace::acks`].
    Ack { upto: usize },
    /// The program is killed or ends, and starts again with no reboot. The later operations are
    /// those of its recovery. Nothing is lost, and nothing becomes durable.
    Restart,
}

impl Change {
    /// The inode that the change names. Those that remove or move a name have only entries.
    pub fn inode(&self) -> Option<Inode> {
        match self {
            Self::Create { inode, .. }
            | Self::Link { inode, .. }
            | Self::Attr { inode, .. }
            | Self::Sync { inode, .. }
            | Self::FailedSync { inode, .. }
            | Self::SyncHint { inode } => Some(*inode),
            _ => self.written_inode(),
        }
    }

    /// The file whose bytes or size the change sets.
    pub fn written_inode(&self) -> Option<Inode> {
        match self {
            Self::Write { inode, .. }
            | Self::Evict { inode, .. }
            | Self::Zero { inode, .. }
            | Self::Resize { inode, .. }
            | Self::Shift { inode, .. } => Some(*inode),
            _ => None,
        }
    }

    /// Replaces every inode number in the change, including those of its directories.
    pub fn renumber(&mut self, new_number: impl Fn(Inode) -> Inode) {
        let update = |inode: &mut Inode| *inode = new_number(*inode);
        match self {
            Self::Create { inode, dentry: Some(dentry), .. } | Self::Link { inode, dentry } => {
                update(inode);
                update(&mut dentry.dir);
            }
            Self::Unlink { dentry } => update(&mut dentry.dir),
            Self::Rename { from, to } | Self::Exchange { from, to } => {
                update(&mut from.dir);
                update(&mut to.dir);
            }
            Self::Create { inode, dentry: None, .. }
            | Self::Write { inode, .. }
            | Self::Evict { inode, .. }
            | Self::Zero { inode, .. }
            | Self::Resize { inode, .. }
            | Self::Shift { inode, .. }
            | Self::Attr { inode, .. }
            | Self::Sync { inode, .. }
            | Self::FailedSync { inode, .. }
            | Self::SyncHint { inode } => update(inode),
            Self::SyncAll | Self::Fault { .. } | Self::Ack { .. } | Self::Restart => {}
        }
    }

    /// The directories whose entries the change alters.
    pub fn changed_dirs(&self) -> Vec<Inode> {
        self.dentries().iter().map(|dentry| dentry.dir).collect()
    }

    /// The directory entries that the change alters. The source of a move comes first.
    pub fn dentries(&self) -> Vec<&Dentry> {
        match self {
            Self::Create { dentry: Some(dentry), .. }
            | Self::Link { dentry, .. }
            | Self::Unlink { dentry } => vec![dentry],
            Self::Rename { from, to } | Self::Exchange { from, to } => vec![from, to],
            _ => Vec::new(),
        }
    }
}

/// How much of an inode a sync makes durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncScope {
    /// Contents and attributes, as `fsync` does.
    Full,
    /// Contents only, as `fdatasync` does.
    Data,
    /// A range of bytes and the size needed to read it, as `msync` or an `O_SYNC` write does.
    Range(ByteSpan),
    /// Not a system call: the inode was moved in with its contents already durable. Unlike a real
    /// sync, this does not commit the filesystem's log.
    AlreadyDurable,
    /// Not a system call: the inode's [`InodeSyncFlags`] make the kernel commit a directory's
    /// entries, or a file's size, as soon as they change. XFS and Btrfs ignore this.
    InodeFlag,
    /// Everything on the inode's [`TraceDevice`](crate::TraceDevice), as `syncfs` does. A trace with only one
    /// device has [`Change::SyncAll`] instead.
    Filesystem,
}

/// A change to an inode's [`Attrs`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum AttrChange {
    /// New permission bits and owner. They are one change because `chown` can clear set-id bits.
    Access { mode: u32, uid: u32, gid: u32 },
    /// A new modification time, in nanoseconds since 1970.
    Mtime(i64),
    /// An extended attribute is set, or removed if there is no `value`.
    Xattr { name: Bytes, value: Option<Bytes> },
    /// New inode flags, as `chattr` sets them.
    SyncFlags(InodeSyncFlags),
}

/// An index into [`Trace::origins`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpOriginId(pub u32);

/// The system call, process, thread and stack that made an operation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct OpOrigin {
    /// The call's name, such as `fdatasync`.
    pub call: String,
    /// The process's name.
    pub process: String,
    /// The process's number, counting from 0 in order of first appearance in the trace.
    pub process_number: u32,
    /// The thread's number within its process, counted in the same way.
    pub thread_number: u32,
    /// The callers, innermost first, without those in the C library or a language's runtime.
    pub stack: Vec<StackFrame>,
}

/// One frame of a symbolised call stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackFrame {
    /// The function's name, if the binary has a symbol for it.
    pub function: Option<String>,
    /// The source file and line, if the binary has debug information.
    pub source: Option<String>,
    /// The binary and the address in it, such as `libsqlite3.so.0+0x9a1c4`. A frame of an
    /// interpreted language has its file's name and its line instead.
    pub address: String,
    /// Whether the code is in an installed library or package, and so is not the user's own.
    pub is_dependency: bool,
}

impl StackFrame {
    /// Whether the frame is an address in a binary, and not a line that a runtime supplied.
    pub fn is_native(&self) -> bool {
        self.address.contains("+0x")
    }

    /// The position in `stack` of the frame that a finding shows: the innermost line of the user's
    /// own code, or else the innermost line of a dependency, or else the innermost frame.
    pub fn site_index(stack: &[Self]) -> usize {
        let own = stack.iter().position(|frame| frame.source.is_some() && !frame.is_dependency);
        own.or_else(|| stack.iter().position(|frame| frame.source.is_some())).unwrap_or(0)
    }
}

impl OpOrigin {
    /// The frame that a finding shows as the call site. See [`StackFrame::site_index`].
    pub fn site(&self) -> Option<&StackFrame> {
        self.stack.get(StackFrame::site_index(&self.stack))
    }
}
