//! Carries files between host and guest, at the cost of what is not zeros.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use brownout_model::Span;
use serde::{Deserialize, Serialize};

const PARCEL_BYTES: u64 = 192 << 10;

/// A part of a file. The first of each file is empty, and makes it anew.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Parcel {
    /// Under a directory that both ends know. It is empty if that is the file.
    pub(crate) path: PathBuf,
    size: u64,
    offset: u64,
    data: String,
}

/// Gives `send` all of `file`, as `path`.
pub(crate) fn pack<E: From<io::Error>>(
    file: &File,
    path: &Path,
    mut send: impl FnMut(Parcel) -> Result<(), E>,
) -> Result<(), E> {
    let content = brownout_block::read_image(file)?;
    let parts = content.stored().into_iter().flat_map(|run| run.chunks(PARCEL_BYTES));
    [Span::at(0, 0)].into_iter().chain(parts).try_for_each(|part| {
        let data = STANDARD.encode(content.read(part));
        send(Parcel { path: path.to_owned(), size: content.size(), offset: part.start, data })
    })
}

impl Parcel {
    /// Writes it under `root`. A guest's kernel may have been subverted by an image, so no path leads out.
    pub(crate) fn unpack(&self, root: &Path) -> io::Result<File> {
        if !self.path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(io::Error::other(format!("{:?} is not under it", self.path)));
        }
        let path: PathBuf = root.components().chain(self.path.components()).collect();
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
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
    fn a_sparse_file_arrives_whole_and_no_path_leads_out() {
        let (dir, file) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        file.write_all_at(b"late", 1 << 20).and_then(|()| file.set_len(3 << 20)).unwrap();
        let carry =
            |path: &str| pack(&file, path.as_ref(), |parcel| parcel.unpack(dir.path()).map(drop));
        carry("a/b").unwrap();
        let bytes = fs::read(dir.path().join("a/b")).unwrap();
        assert_eq!((bytes.len(), &bytes[1 << 20..][..5]), (3 << 20, &b"late\0"[..]));
        assert!(
            carry("a/../../c").is_err() && carry(dir.path().join("c").to_str().unwrap()).is_err()
        );
    }
}
