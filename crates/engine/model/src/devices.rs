//! Works out which device each inode of a trace is on.
//!
//! The data directory and each [extra directory](crate::FileName::for_extra_dir) may be on a
//! filesystem of its own, so each counts as one. They share no log, and `syncfs` covers only one.

use crate::trace::Trace;
use crate::units::Inode;

/// The most extra directories that a tree may have.
pub const MAX_EXTRA_DIRS: usize = 32;

/// One filesystem of a trace: that of the data directory, or of an extra directory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TraceDevice(u8);

impl TraceDevice {
    /// The device of a file that never has a name, so that the trace does not show where it is.
    const UNKNOWN: Self = Self(MAX_EXTRA_DIRS as u8 + 1);
    /// The length of an array that has an element for each device.
    pub(crate) const COUNT: usize = MAX_EXTRA_DIRS + 2;

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// The device of each inode of a trace.
#[derive(Debug)]
pub struct InodeDevices {
    /// Indexed by inode. Empty if the trace has no extra directory.
    devices: Vec<TraceDevice>,
}

impl InodeDevices {
    /// Assigns the inodes of `trace`, which must be valid, to devices. No link or rename crosses
    /// devices, so an inode is on the device of every directory that ever holds it.
    pub fn new(trace: &Trace) -> Self {
        let extra_dirs = trace.start.extra_dirs();
        if extra_dirs.is_empty() {
            return Self { devices: Vec::new() };
        }
        let count = trace.start.next_inode().index() + trace.ops.len();
        let mut neighbours: Vec<Vec<Inode>> = vec![Vec::new(); count];
        let mut connect = |a: Inode, b: Inode| {
            if a != b {
                neighbours[a.index()].push(b);
                neighbours[b.index()].push(a);
            }
        };
        for (_, dentry, inode) in trace.start.paths() {
            if !dentry.name.is_extra_dir() {
                connect(dentry.dir, inode);
            }
        }
        for op in &trace.ops {
            match (op.change.inode(), &op.change.dentries()[..]) {
                (Some(inode), [dentry]) => connect(dentry.dir, inode),
                (_, [from, to]) => connect(from.dir, to.dir),
                _ => {}
            }
        }
        let mut devices = vec![TraceDevice::UNKNOWN; count];
        let roots = [Inode::ROOT].into_iter().chain(extra_dirs.into_iter().map(|(_, root)| root));
        for (root, device) in roots.zip((0..TraceDevice::UNKNOWN.0).map(TraceDevice)) {
            let mut queue = vec![root];
            while let Some(inode) = queue.pop() {
                devices[inode.index()] = device;
                queue.append(&mut neighbours[inode.index()]);
            }
        }
        Self { devices }
    }

    /// The device that `inode` is on.
    pub fn of(&self, inode: Inode) -> TraceDevice {
        self.devices.get(inode.index()).copied().unwrap_or_default()
    }
}
