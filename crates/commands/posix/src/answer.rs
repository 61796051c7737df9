//! What a filesystem says to a call.

use brownout_sys::Extent;

use crate::call::Kind;

/// A reply, or the number of an error.
pub(crate) type Answer = Result<Reply, i32>;

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Number(u64),
    Bytes(Vec<u8>),
    Stat(Stat),
    /// With whether the end was reached.
    Entries(Vec<Entry>, bool),
    Extents(Vec<Extent>),
    Space(Space),
    /// Where a lock that is in the way starts, and its length.
    Blocker(Option<(u64, u64)>),
}

#[derive(Clone, Debug)]
pub(crate) struct Stat {
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) links: u64,
    pub(crate) size: u64,
    pub(crate) stored_bytes: u64,
    pub(crate) ino: u64,
    pub(crate) device: (u32, u32),
    /// Of access, modification and change, in nanoseconds.
    pub(crate) times: [i128; 3],
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) ino: u64,
    pub(crate) kind: Option<Kind>,
}

#[derive(Clone, Debug)]
pub(crate) struct Space {
    pub(crate) unit_bytes: u64,
    /// In all, free, and free to anyone.
    pub(crate) blocks: [u64; 3],
    /// In all, and free.
    pub(crate) files: [u64; 2],
    pub(crate) name_max: u64,
}

pub(crate) fn errno_name(errno: i32) -> String {
    match nix::errno::Errno::from_raw(errno) {
        nix::errno::Errno::UnknownErrno => format!("error {errno}"),
        known => format!("{known:?}"),
    }
}

pub(crate) fn kind_name(mode: u32) -> &'static str {
    Kind::of(mode).map_or("unknown", Kind::name)
}

/// `answer` in a few words.
pub(crate) fn describe(answer: &Answer) -> String {
    match answer {
        Err(errno) => errno_name(*errno),
        Ok(Reply::Number(0)) => "success".to_owned(),
        Ok(Reply::Number(number)) => number.to_string(),
        Ok(Reply::Bytes(bytes)) => format!("{} bytes", bytes.len()),
        Ok(Reply::Stat(Stat { mode, uid, gid, links, size, .. })) => {
            format!(
                "{} {:04o}, owner {uid}:{gid}, {links} links, {size} bytes",
                kind_name(*mode),
                mode & 0o7777
            )
        }
        Ok(Reply::Entries(entries, _)) => {
            format!("{} entries", entries.iter().filter(|entry| !is_dots(&entry.name)).count())
        }
        Ok(Reply::Extents(extents)) => format!("{} extents", extents.len()),
        Ok(Reply::Space(space)) => {
            format!("{} of {} blocks free", space.blocks[1], space.blocks[0])
        }
        Ok(Reply::Blocker(None)) => "no lock".to_owned(),
        Ok(Reply::Blocker(Some((at, len)))) => format!("a lock at {at} of length {len}"),
    }
}

pub(crate) fn is_dots(name: &str) -> bool {
    matches!(name, "." | "..")
}
