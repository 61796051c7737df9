//! Builds observations: read-only calls that inspect everything that a case has created. The model
//! verifies their results like those of any other call.

use super::node::NodeId;
use super::resolve::FollowLink;
use super::{PosixModel, ROOT};
use crate::call::{
    ACCESS_ACL, DEFAULT_ACL, FD_SLOTS, FdSlot, FileKind, FileRef, FsCall, MIN_PAGE, PATH_MAX,
};
use crate::identity::TestUser;

/// The number of entries per directory that are inspected. For the rest, only the names are
/// compared.
const MAX_ENTRIES: usize = 12;
/// A file of this size or more is read only at its two ends and where it was written.
const MAX_FULL_READ: u64 = 1 << 20;
const XATTR_BUF_LEN: usize = 1 << 16;

impl PosixModel {
    /// The calls that inspect the whole state, and confirm which of the paths in `named` do not
    /// exist.
    pub(crate) fn observations(&self, named: &[&String]) -> Vec<FsCall> {
        let (mut calls, mut reads) = (Vec::new(), Vec::new());
        // Inspect open descriptors first, because reopening a file can refresh a stale cache.
        for fd in (0..FD_SLOTS).map(FdSlot) {
            let Some(file) = self.file(fd) else { continue };
            calls.push(FsCall::Stat(FileRef::Fd(fd)));
            let is_direct = file.flags & libc::O_DIRECT != 0;
            if self[file.node].kind == FileKind::File && file.is_readable() && !is_direct {
                for (at, len) in self.read_ranges(file.node) {
                    reads.push(FsCall::Read { fd, at: Some(at), len, iovecs: 1 });
                }
            }
        }
        let mut queue = vec![(".".to_owned(), ROOT)];
        while let Some((path, id)) = queue.pop() {
            calls.push(FsCall::Stat(FileRef::NoFollow(path.clone())));
            self.add_reads(&path, id, &mut reads);
            for (name, child) in self[id].entries.iter().take(MAX_ENTRIES).rev() {
                let path = if path == "." { name.clone() } else { format!("{path}/{name}") };
                if path.len() < PATH_MAX {
                    queue.push((path, *child));
                }
            }
        }
        for &path in named {
            // Only ENOENT is confirmed here. Names that are too long have their own cases.
            if self.lookup(path, FollowLink::IfSlash) == Err(libc::ENOENT) {
                calls.push(FsCall::Stat(FileRef::NoFollow(path.clone())));
            }
        }
        calls.append(&mut reads);
        if self.caller != TestUser::Invoker && self.invoker.is_privileged {
            calls.insert(0, FsCall::SetUser(TestUser::Invoker));
            calls.push(FsCall::SetUser(self.caller));
        }
        calls
    }

    /// Adds the calls that read the contents and extended attributes of `id`, which is at `path`.
    fn add_reads(&self, path: &str, id: NodeId, reads: &mut Vec<FsCall>) {
        let node = &self[id];
        match node.kind {
            FileKind::File => {
                for (at, len) in self.read_ranges(id) {
                    reads.push(FsCall::ReadFile { path: path.to_owned(), at, len });
                }
            }
            FileKind::Symlink => reads.push(FsCall::ReadLink(path.to_owned())),
            FileKind::Dir => reads.push(FsCall::ListDir(path.to_owned())),
            _ => {}
        }
        let target = || FileRef::NoFollow(path.to_owned());
        let names = node.xattrs.iter().flatten().map(|(name, _)| name.as_str());
        let acls = [node.acl.and(Some(ACCESS_ACL)), node.default_acl.and(Some(DEFAULT_ACL))];
        for name in names.chain(acls.into_iter().flatten()).map(str::to_owned) {
            reads.push(FsCall::GetXattr { target: target(), name, buf_len: XATTR_BUF_LEN });
        }
        if node.xattrs.is_some() {
            reads.push(FsCall::ListXattr { target: target(), buf_len: XATTR_BUF_LEN });
        }
    }

    /// The offsets and lengths to read from `id`. Each read extends past the expected end of its
    /// data.
    fn read_ranges(&self, id: NodeId) -> Vec<(u64, u64)> {
        let content = &self[id].content;
        if content.size < MAX_FULL_READ {
            return vec![(0, content.size + 99)];
        }
        let tail =
            content.size.saturating_sub(MIN_PAGE).min(i64::MAX.cast_unsigned() - 2 * MIN_PAGE);
        let written = content.written_ranges().filter(|&(at, _)| at < 1 << 62);
        let ranges = [(0, MIN_PAGE), (tail, MIN_PAGE)].into_iter().chain(written);
        ranges.map(|(at, len)| (at, len + 99)).collect()
    }
}
