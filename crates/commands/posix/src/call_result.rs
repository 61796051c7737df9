//! The results that a filesystem returns for calls.

use brownout_sys::FileExtent;

use crate::call::FileKind;

/// The output of a successful call, or the errno of a failed call.
pub(crate) type CallResult = Result<CallOutput, i32>;

/// What a successful filesystem call returned.
#[derive(Clone, Debug)]
pub(crate) enum CallOutput {
    Number(u64),
    Bytes(Vec<u8>),
    Stat(FileStat),
    /// Directory entries, and whether the listing reached the end of the directory.
    Entries(Vec<ListedEntry>, bool),
    Extents(Vec<FileExtent>),
    Statfs(StatfsInfo),
    /// The start and length of the conflicting lock that `F_OFD_GETLK` found, if any.
    ConflictingLock(Option<(u64, u64)>),
}

/// The result of `stat` or `statx`.
#[derive(Clone, Debug)]
pub(crate) struct FileStat {
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) links: u64,
    pub(crate) size: u64,
    pub(crate) allocated_bytes: u64,
    pub(crate) ino: u64,
    pub(crate) device: (u32, u32),
    /// The atime, mtime and ctime, in nanoseconds since the epoch.
    pub(crate) times: [i128; 3],
}

/// A directory entry, as `getdents64` returned it.
#[derive(Clone, Debug)]
pub(crate) struct ListedEntry {
    pub(crate) name: String,
    pub(crate) ino: u64,
    pub(crate) kind: Option<FileKind>,
}

/// The result of `statvfs`.
#[derive(Clone, Debug)]
pub(crate) struct StatfsInfo {
    pub(crate) block_bytes: u64,
    /// The total, free and available blocks. Available blocks are those that non-root users can
    /// use.
    pub(crate) blocks: [u64; 3],
    /// The total and free inodes.
    pub(crate) inodes: [u64; 2],
    pub(crate) name_max: u64,
}

pub(crate) fn errno_name(errno: i32) -> String {
    match nix::errno::Errno::from_raw(errno) {
        nix::errno::Errno::UnknownErrno => format!("error {errno}"),
        known => format!("{known:?}"),
    }
}

pub(crate) fn kind_name(mode: u32) -> &'static str {
    FileKind::from_mode(mode).map_or("unknown", FileKind::name)
}

/// Summarises a call's result for a report, as in `EEXIST` or `20 bytes`.
pub(crate) fn describe(result: &CallResult) -> String {
    match result {
        Err(errno) => errno_name(*errno),
        Ok(CallOutput::Number(0)) => "success".to_owned(),
        Ok(CallOutput::Number(number)) => number.to_string(),
        Ok(CallOutput::Bytes(bytes)) => format!("{} bytes", bytes.len()),
        Ok(CallOutput::Stat(FileStat { mode, uid, gid, links, size, .. })) => {
            let (kind, mode) = (kind_name(*mode), mode & 0o7777);
            format!("{kind} {mode:04o}, owner {uid}:{gid}, {links} links, {size} bytes")
        }
        Ok(CallOutput::Entries(entries, _)) => {
            format!("{} entries", entries.iter().filter(|entry| !is_dot_entry(&entry.name)).count())
        }
        Ok(CallOutput::Extents(extents)) => format!("{} extents", extents.len()),
        Ok(CallOutput::Statfs(space)) => {
            format!("{} of {} blocks free", space.blocks[1], space.blocks[0])
        }
        Ok(CallOutput::ConflictingLock(None)) => "no lock".to_owned(),
        Ok(CallOutput::ConflictingLock(Some((at, len)))) => {
            format!("a lock at {at} of length {len}")
        }
    }
}

pub(crate) fn is_dot_entry(name: &str) -> bool {
    matches!(name, "." | "..")
}
