//! Populates the fuzzer's seed image with each kind of on-disk structure, in as few blocks as
//! possible.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;

use brownout_block::{FsCapability, FsDescription};
use rustix::fs::{XattrFlags, setxattr};

use crate::protocol::VolumeScanResult;

/// Every seed file repeats these bytes, so that data pages can be told from metadata pages.
const FILE_PATTERN: &[u8; 16] = b"brownout's seed\n";
const FILE_SIZES: [usize; 7] = [0, 1, 59, 200, 4096, 5000, 70_000];
/// More extents than fit in an inode, so that the filesystem builds an extent tree.
const EXTENT_COUNT: usize = 24;
/// Enough long names to make a directory span several blocks and get an index.
const LONG_NAME_COUNT: usize = 36;

/// Whether `page` holds only file data and zeros.
pub(crate) fn is_file_data(page: &[u8]) -> bool {
    page.iter()
        .zip(FILE_PATTERN.iter().cycle())
        .all(|(byte, expected)| byte == expected || *byte == 0)
}

/// Wraps an error with the advice to add `capability` to the description's `lacks`.
fn suggest_lacks(capability: &str) -> impl Fn(io::Error) -> io::Error {
    move |cause| {
        io::Error::other(format!(
            "{cause}. If the filesystem does not support {capability}, add it to the description's `lacks`"
        ))
    }
}

/// Writes the seed tree under `root`. Returns the counts that a scan of the tree must reach.
pub(super) fn populate(root: &Path, description: &FsDescription) -> io::Result<VolumeScanResult> {
    let pattern = |len: usize| FILE_PATTERN.iter().copied().cycle().take(len).collect::<Vec<u8>>();
    let mut expected = VolumeScanResult::default();
    let mut add = |bytes: usize| {
        expected.names += 1;
        expected.bytes += bytes as u64;
    };
    for dir in ["a", "a/b", "a/b/c", "many"] {
        fs::create_dir(root.join(dir))?;
        add(0);
    }
    let mut files = FILE_SIZES.map(|size| (format!("size-{size}"), size)).to_vec();
    files.extend((0..LONG_NAME_COUNT).map(|number| (format!("many/{number:n<200}"), 0)));
    files.push(("a/b/c/deep".to_owned(), 300));
    for (name, size) in files {
        fs::write(root.join(name), pattern(size))?;
        add(size);
    }
    let sparse = File::create_new(root.join("a/sparse"))?;
    for nth in 0..EXTENT_COUNT {
        sparse.write_all_at(&pattern(16), nth as u64 * 8192)?;
    }
    add((EXTENT_COUNT - 1) * 8192 + 16);
    if description.has(FsCapability::Symlinks) {
        for (name, target) in [("short", String::new()), ("long", "a/../".repeat(60))] {
            symlink(target + "size-1", root.join(name)).map_err(suggest_lacks("symlinks"))?;
            add(0);
        }
    }
    if description.has(FsCapability::HardLinks) {
        fs::hard_link(root.join("size-200"), root.join("a/twin"))
            .map_err(suggest_lacks("hard-links"))?;
        add(200);
    }
    // A read-only filesystem is packed from a scratch directory, which may not support xattrs.
    if description.has(FsCapability::Xattrs) && description.is_writable() {
        for (file, name, len) in
            [("size-1", "user.small", 8), ("size-59", "user.large", 900), ("a", "user.dir", 40)]
        {
            setxattr(root.join(file), name, &pattern(len), XattrFlags::CREATE)
                .map_err(io::Error::from)
                .map_err(suggest_lacks("xattrs"))?;
        }
    }
    Ok(expected)
}
