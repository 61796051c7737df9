//! The tree of a seed image: each kind of structure that a filesystem has, in as few blocks as will do.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;

use brownout_block::{Capability, Description};
use rustix::fs::{XattrFlags, setxattr};

use super::Seen;

/// All files repeat these bytes, so that a page of data can be told from one that a driver interprets.
const FILLING: &[u8; 16] = b"brownout's seed\n";
const SIZES: [usize; 7] = [0, 1, 59, 200, 4096, 5000, 70_000];
/// More than an inode holds, so that there is a tree of them.
const EXTENTS: u64 = 24;
/// Enough long names for a directory of several blocks, which is indexed.
const NAMES: usize = 36;

/// Whether `page` is nothing but a file's data.
pub(crate) fn is_filling(page: &[u8]) -> bool {
    page.iter().zip(FILLING.iter().cycle()).all(|(byte, meant)| byte == meant || *byte == 0)
}

/// Adds to an error that it came from what a description can say that it `lacks`.
fn lacking(capability: &str) -> impl Fn(io::Error) -> io::Error {
    move |cause| {
        io::Error::other(format!("{cause}. If it has no {capability}, add that to `lacks`"))
    }
}

/// Writes it in `root`, and says what a reader must find there.
pub(super) fn populate(root: &Path, description: &Description) -> io::Result<Seen> {
    let filling = |len: usize| FILLING.iter().copied().cycle().take(len).collect::<Vec<u8>>();
    let mut seen = Seen::default();
    let mut add = |bytes: u64| (seen.names, seen.bytes) = (seen.names + 1, seen.bytes + bytes);
    for dir in ["a", "a/b", "a/b/c", "many"] {
        fs::create_dir(root.join(dir)).map(|()| add(0))?;
    }
    let long = (0..NAMES).map(|number| (format!("many/{number:n<200}"), 0));
    for (name, size) in SIZES
        .map(|size| (format!("size-{size}"), size))
        .into_iter()
        .chain(long)
        .chain([("a/b/c/deep".to_owned(), 300)])
    {
        fs::write(root.join(name), filling(size)).map(|()| add(size as u64))?;
    }
    let sparse = File::create_new(root.join("a/sparse"))?;
    (0..EXTENTS).try_for_each(|nth| sparse.write_all_at(&filling(16), nth * 8192))?;
    add((EXTENTS - 1) * 8192 + 16);
    if description.has(Capability::Symlinks) {
        symlink("size-1", root.join("short")).map(|()| add(0)).map_err(lacking("symlinks"))?;
        symlink("a/../".repeat(60) + "size-1", root.join("long")).map(|()| add(0))?;
    }
    if description.has(Capability::HardLinks) {
        fs::hard_link(root.join("size-200"), root.join("a/twin"))
            .map(|()| add(200))
            .map_err(lacking("hard-links"))?;
    }
    // The scratch space in which a tree is packed may have no such attributes.
    if description.has(Capability::Xattrs) && description.is_writable() {
        for (file, name, len) in
            [("size-1", "user.small", 8), ("size-59", "user.large", 900), ("a", "user.dir", 40)]
        {
            setxattr(root.join(file), name, &filling(len), XattrFlags::CREATE)
                .map_err(io::Error::from)
                .map_err(lacking("xattrs"))?;
        }
    }
    Ok(seen)
}
