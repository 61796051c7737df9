//! Writes and verifies the manifest, which lists the size and hash of every evidence file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use super::{EVENTS_FILE, require_version};
use crate::Error;

pub(super) const MANIFEST_FILE: &str = "manifest.json";
const SCHEMA: &str = "brownout.manifest/1";

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Manifest {
    schema: String,
    files: BTreeMap<String, FileDigest>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct FileDigest {
    size_bytes: u64,
    sha256: String,
}

impl Manifest {
    fn to_json(&self) -> io::Result<Vec<u8>> {
        Ok([serde_json::to_vec_pretty(self)?, b"\n".to_vec()].concat())
    }
}

/// Whether an evidence directory has a manifest, and how its files differ from that manifest.
pub(crate) enum SealStatus {
    Absent,
    Present {
        /// The hash of the manifest, which indirectly covers every file that it lists.
        sha256: String,
        file_count: usize,
        /// A description of each listed file that is now missing or modified.
        changed: Vec<String>,
        /// A description of each file that the manifest does not list.
        added: Vec<String>,
    },
}

/// The SHA-256 of the file at `path`, in hex.
pub fn sha256_of(path: &Path) -> io::Result<String> {
    sha256_of_chunks(path, |_| Ok(()))
}

/// Like [`sha256_of`], and passes each chunk of the file to `on_chunk`. Chunks are whole pages.
pub fn sha256_of_chunks(
    path: &Path,
    mut on_chunk: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 17, File::open(path)?);
    let mut hash = Sha256::new();
    loop {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            return Ok(hex::encode(hash.finalize()));
        }
        on_chunk(chunk)?;
        hash.update(chunk);
        let len = chunk.len();
        reader.consume(len);
    }
}

/// Hashes every file under `dir` except the manifest. Symlinks and devices map to `None`, and are
/// never opened.
fn hash_files(dir: &Path) -> io::Result<BTreeMap<String, Option<FileDigest>>> {
    let mut found = BTreeMap::new();
    for entry in WalkDir::new(dir).min_depth(1) {
        let entry = entry?;
        let name = entry.path().strip_prefix(dir).map_err(io::Error::other)?.to_string_lossy();
        let metadata = entry.metadata()?;
        if !metadata.is_dir() && name != MANIFEST_FILE {
            let sha256 = metadata.is_file().then(|| sha256_of(entry.path())).transpose()?;
            let size_bytes = metadata.len();
            found.insert(name.into_owned(), sha256.map(|sha256| FileDigest { size_bytes, sha256 }));
        }
    }
    Ok(found)
}

/// Syncs the files in `dir`, then durably writes a manifest that lists them.
pub(super) fn seal(dir: &Path) -> io::Result<()> {
    let files: BTreeMap<String, FileDigest> =
        hash_files(dir)?.into_iter().filter_map(|(name, entry)| Some((name, entry?))).collect();
    let with_parents: BTreeSet<&Path> =
        files.keys().flat_map(|name| Path::new(name).ancestors()).collect();
    with_parents.into_iter().try_for_each(|name| File::open(dir.join(name))?.sync_all())?;
    let json = Manifest { schema: SCHEMA.to_owned(), files }.to_json()?;
    brownout_sys::replace_file(&dir.join(MANIFEST_FILE), 0o666, &json[..])?;
    sync_with_ancestors(dir)
}

/// Syncs `dir` and its ancestors on the same filesystem, because the run may have created them.
fn sync_with_ancestors(dir: &Path) -> io::Result<()> {
    let dir = dir.canonicalize()?;
    let device = dir.metadata()?.dev();
    for path in dir.ancestors() {
        match File::open(path) {
            // brownout cannot have created a directory that it is not allowed to read.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && path != dir => break,
            Ok(opened) if opened.metadata()?.dev() != device => break,
            opened => opened?.sync_all()?,
        }
    }
    Ok(())
}

/// Compares the files in `dir` with its manifest.
pub(crate) fn verify_seal(dir: &Path) -> Result<SealStatus, Error> {
    let path = dir.join(MANIFEST_FILE);
    let unreadable = Error::reading(dir);
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let started = dir.join(EVENTS_FILE).try_exists().map_err(unreadable)?;
            return started.then_some(SealStatus::Absent).ok_or(Error::NotEvidence(dir.to_owned()));
        }
        read => read.map_err(Error::reading(&path))?,
    };
    require_version(&text, SCHEMA, &path)?;
    let sha256 = hex::encode(Sha256::digest(&text));
    // Require the exact bytes that brownout would write, so that any edit to the manifest shows.
    let is_canonical = |manifest: &Manifest| {
        manifest.schema == SCHEMA
            && manifest.files.contains_key(EVENTS_FILE)
            && manifest.to_json().is_ok_and(|written| written == text)
    };
    let Some(manifest) = serde_json::from_slice::<Manifest>(&text).ok().filter(is_canonical) else {
        let changed = vec![format!("{MANIFEST_FILE} has been modified")];
        return Ok(SealStatus::Present { sha256, file_count: 0, changed, added: Vec::new() });
    };
    let mut found = hash_files(dir).map_err(unreadable)?;
    let changed = manifest.files.iter().filter_map(|(name, sealed)| match found.remove(name) {
        None => Some(format!("{name} is missing")),
        Some(Some(now)) if now == *sealed => None,
        Some(Some(now)) if now.size_bytes < sealed.size_bytes => Some(format!(
            "{name} is truncated to {} of its {} bytes",
            now.size_bytes, sealed.size_bytes
        )),
        Some(_) => Some(format!("{name} has changed")),
    });
    let changed = changed.collect();
    let added = found.into_keys().map(|name| format!("{name} was added")).collect();
    Ok(SealStatus::Present { sha256, file_count: manifest.files.len(), changed, added })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::assert_schema_published::<Manifest>(
            "manifest",
            "brownout.manifest/1: manifest.json",
        );
    }
}
