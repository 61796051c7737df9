//! Builds observations: read-only calls that inspect everything that a case has created. The model
//! verifies their results like those of any other call.

use super::node::NodeId;
use super::resolve::PATH_MAX;
use super::{PosixModel, ROOT};
use crate::call::{ACCESS_ACL, DEFAULT_ACL, FD_SLOTS, FdSlot, FileKind, FileRef, FsCall, MIN_PAGE};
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
        let (mut stats, mut rest, mut queue) =
            (Vec::new(), Vec::new(), vec![(".".to_owned(), ROOT)]);
        // Inspect open descriptors first, because reopening a file can refresh a stale cache.
        for (fd, file) in (0..FD_SLOTS).map(FdSlot).filter_map(|fd| Some((fd, self.file(fd)?))) {
            stats.push(FsCall::Stat(FileRef::Fd(fd)));
            if self[file.node].kind == FileKind::File
                && file.is_readable()
                && file.flags & libc::O_DIRECT == 0
            {
                rest.extend(
                    self.read_ranges(file.node).into_iter().map(|(at, len)| FsCall::Read {
                        fd,
                        at: Some(at),
                        len,
                        iovecs: 1,
                    }),
                );
            }
        }
        while let Some((path, id)) = queue.pop() {
            let node = &self[id];
            stats.push(FsCall::Stat(FileRef::NoFollow(path.clone())));
            match node.kind {
                FileKind::File => rest.extend(
                    self.read_ranges(id).into_iter().map(|(at, len)| FsCall::ReadFile {
                        path: path.clone(),
                        at,
                        len,
                    }),
                ),
                FileKind::Symlink => rest.push(FsCall::ReadLink(path.clone())),
                FileKind::Dir => rest.push(FsCall::ListDir(path.clone())),
                _ => {}
            }
            let acls = [(ACCESS_ACL, node.acl), (DEFAULT_ACL, node.default_acl)]
                .into_iter()
                .filter(|(_, acl)| acl.is_some())
                .map(|(name, _)| name);
            let names = node.xattrs.iter().flatten().map(|(name, _)| name.as_str()).chain(acls);
            rest.extend(names.map(|name| FsCall::GetXattr {
                target: FileRef::NoFollow(path.clone()),
                name: name.to_owned(),
                buf_len: XATTR_BUF_LEN,
            }));
            rest.extend(node.xattrs.is_some().then(|| FsCall::ListXattr {
                target: FileRef::NoFollow(path.clone()),
                buf_len: XATTR_BUF_LEN,
            }));
            let below = |(name, id): (&String, &NodeId)| {
                (if path == "." { name.clone() } else { format!("{path}/{name}") }, *id)
            };
            queue.extend(
                node.entries
                    .iter()
                    .take(MAX_ENTRIES)
                    .rev()
                    .map(below)
                    .filter(|(path, _)| path.len() < PATH_MAX),
            );
        }
        // Only ENOENT is confirmed here. Names that are too long have their own cases.
        let is_absent = |path: &&&String| {
            self.lookup(path, super::resolve::FollowLink::IfSlash) == Err(libc::ENOENT)
        };
        stats.extend(
            named
                .iter()
                .filter(is_absent)
                .map(|path| FsCall::Stat(FileRef::NoFollow((*path).clone()))),
        );
        let switch_user = (self.caller != TestUser::Invoker && self.invoker.is_privileged)
            .then_some([FsCall::SetUser(TestUser::Invoker), FsCall::SetUser(self.caller)]);
        let [before, after] = switch_user.map_or([None, None], |calls| calls.map(Some));
        before.into_iter().chain(stats).chain(rest).chain(after).collect()
    }

    /// The offsets and lengths to read from `id`. Each read extends past the expected end of its
    /// data.
    fn read_ranges(&self, id: NodeId) -> Vec<(u64, u64)> {
        let content = &self[id].content;
        if content.size < MAX_FULL_READ {
            return vec![(0, content.size + 99)];
        }
        let ends = [
            (0, MIN_PAGE + 99),
            (
                content.size.saturating_sub(MIN_PAGE).min(i64::MAX.cast_unsigned() - 2 * MIN_PAGE),
                MIN_PAGE + 99,
            ),
        ];
        ends.into_iter()
            .chain(
                content
                    .written_ranges()
                    .filter(|&(at, _)| at < 1 << 62)
                    .map(|(at, len)| (at, len + 99)),
            )
            .collect()
    }
}
