//! The calls that look at all that a case has made. They are judged like any other.

use super::node::Id;
use super::resolve::PATH_MAX;
use super::{Model, ROOT};
use crate::call::{ACCESS_ACL, Call, DEFAULT_ACL, Fd, Kind, PAGE, SLOTS, Target};
use crate::identity::Who;

/// Of a larger directory, only the names of the rest are compared.
const MOST_ENTRIES: usize = 12;
/// Of a larger file, only its ends and what has been written are.
const MOST_BYTES: u64 = 1 << 20;
const XATTR_ROOM: usize = 1 << 16;

impl Model {
    /// The calls that see the whole state, and whether the `named` paths are there.
    pub(crate) fn observations(&self, named: &[&String]) -> Vec<Call> {
        let (mut stats, mut rest, mut queue) =
            (Vec::new(), Vec::new(), vec![(".".to_owned(), ROOT)]);
        // What is open comes first, since opening a file again can refresh a cache.
        for (fd, file) in (0..SLOTS).map(Fd).filter_map(|fd| Some((fd, self.file(fd)?))) {
            stats.push(Call::Stat(Target::Fd(fd)));
            if self[file.node].kind == Kind::File
                && file.reads()
                && file.flags & libc::O_DIRECT == 0
            {
                rest.extend(self.ranges(file.node).into_iter().map(|(at, len)| Call::Read {
                    fd,
                    at: Some(at),
                    len,
                    pieces: 1,
                }));
            }
        }
        while let Some((path, id)) = queue.pop() {
            let node = &self[id];
            stats.push(Call::Stat(Target::Link(path.clone())));
            match node.kind {
                Kind::File => {
                    rest.extend(self.ranges(id).into_iter().map(|(at, len)| Call::Contents {
                        path: path.clone(),
                        at,
                        len,
                    }))
                }
                Kind::Symlink => rest.push(Call::ReadLink(path.clone())),
                Kind::Dir => rest.push(Call::Names(path.clone())),
                _ => {}
            }
            let acls = [(ACCESS_ACL, node.acl), (DEFAULT_ACL, node.default_acl)]
                .into_iter()
                .filter(|(_, acl)| acl.is_some())
                .map(|(name, _)| name);
            let names = node.xattrs.iter().flatten().map(|(name, _)| name.as_str()).chain(acls);
            rest.extend(names.map(|name| Call::GetXattr {
                target: Target::Link(path.clone()),
                name: name.to_owned(),
                room: XATTR_ROOM,
            }));
            rest.extend(
                node.xattrs.is_some().then(|| Call::ListXattr {
                    target: Target::Link(path.clone()),
                    room: XATTR_ROOM,
                }),
            );
            let below = |(name, id): (&String, &Id)| {
                (if path == "." { name.clone() } else { format!("{path}/{name}") }, *id)
            };
            queue.extend(
                node.entries
                    .iter()
                    .take(MOST_ENTRIES)
                    .rev()
                    .map(below)
                    .filter(|(path, _)| path.len() < PATH_MAX),
            );
        }
        // A name that is too long has its own cases.
        let is_absent = |path: &&&String| {
            self.lookup(path, super::resolve::Follow::IfSlash) == Err(libc::ENOENT)
        };
        stats.extend(
            named.iter().filter(is_absent).map(|path| Call::Stat(Target::Link((*path).clone()))),
        );
        let as_me = (self.who != Who::Me && self.me.is_privileged)
            .then_some([Call::As(Who::Me), Call::As(self.who)]);
        let [before, after] = as_me.map_or([None, None], |calls| calls.map(Some));
        before.into_iter().chain(stats).chain(rest).chain(after).collect()
    }

    /// What to read of `id`. Each goes past the end that it should have.
    fn ranges(&self, id: Id) -> Vec<(u64, u64)> {
        let content = &self[id].content;
        if content.size < MOST_BYTES {
            return vec![(0, content.size + 99)];
        }
        let ends = [
            (0, PAGE + 99),
            (content.size.saturating_sub(PAGE).min(i64::MAX.cast_unsigned() - 2 * PAGE), PAGE + 99),
        ];
        ends.into_iter()
            .chain(content.runs().filter(|&(at, _)| at < 1 << 62).map(|(at, len)| (at, len + 99)))
            .collect()
    }
}
