//! Transfers files between the host and the guest in chunks, skipping holes and zero pages.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use brownout_model::ByteSpan;
use serde::{Deserialize, Serialize};

const CHUNK_BYTES: u64 = 192 << 10;

/// One piece of a file in transfer. A file's first chunk has no data, and creates or truncates it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FileChunk {
    /// The file's path relative to the root of the transfer. It is empty if the root is the file.
    pub(crate) path: PathBuf,
    size: u64,
    offset: u64,
    data: String,
}

/// Splits `file` into chunks labelled with `path`, and passes each to `send`.
pub(crate) fn send_file<E: From<io::Error>>(
    file: &File,
    path: &Path,
    mut send: impl FnMut(FileChunk) -> Result<(), E>,
) -> Result<(), E> {
    let content = brownout_block::read_image(file)?;
    let parts = content.nonzero_runs().into_iter().flat_map(|run| run.chunks(CHUNK_BYTES));
    [ByteSpan::at(0, 0)].into_iter().chain(parts).try_for_each(|part| {
        let data = STANDARD.encode(content.read(part));
        send(FileChunk { path: path.to_owned(), size: content.size(), offset: part.start, data })
    })
}

impl FileChunk {
    /// Writes the chunk to its file under `root`. Paths that escape `root` are rejected, because a
    /// crafted image may have compromised the guest.
    pub(crate) fn write_under(&self, root: &Path) -> io::Result<File> {
        if !self.path.components().all(|part| matches!(part, Component::Normal(_))) {
            let cause = format!("{:?} is outside the destination directory", self.path);
            return Err(io::Error::other(cause));
        }
        let path: PathBuf = root.components().chain(self.path.components()).collect();
        fs::create_dir_all(path.with_file_name(""))?;
        let is_first = self.data.is_empty();
        let file = File::options().write(true).create(is_first).truncate(is_first).open(path)?;
        file.set_len(self.size)?;
        file.write_all_at(&STANDARD.decode(&self.data).map_err(io::Error::other)?, self.offset)?;
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparse_file_arrives_intact_and_escaping_paths_are_rejected() {
        let (dir, file) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        file.write_all_at(b"late", 1 << 20).and_then(|()| file.set_len(3 << 20)).unwrap();
        let transfer = |path: &str| {
            send_file(&file, path.as_ref(), |chunk| chunk.write_under(dir.path()).map(drop))
        };
        transfer("a/b").unwrap();
        let bytes = fs::read(dir.path().join("a/b")).unwrap();
        assert_eq!((bytes.len(), &bytes[1 << 20..][..5]), (3 << 20, &b"late\0"[..]));
        assert!(
            transfer("a/../../c").is_err()
                && transfer(dir.path().join("c").to_str().unwrap()).is_err()
        );
    }
}
