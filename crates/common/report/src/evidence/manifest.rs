//! The manifest: the size and hash of every file in an evidence directory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{EVENTS, require_version};
use crate::Error;

pub(super) const NAME: &str = "manifest.json";
pub(super) const DRAFT: &str = "manifest.draft";
const SCHEMA: &str = "brownout.manifest/1";

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Manifest {
    schema: String,
    files: BTreeMap<String, Entry>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Entry {
    size_bytes: u64,
    sha256: String,
}

impl Manifest {
    fn text(&self) -> io::Result<Vec<u8>> {
        Ok([serde_json::to_vec_pretty(self)?, b"\n".to_vec()].concat())
    }
}

/// How a directory compares with its manifest.
pub(crate) enum Seal {
    Absent,
    Present {
        /// The hash of the manifest, which stands for all the rest.
        sha256: String,
        file_count: usize,
        /// A phrase for each sealed file that is no longer as it was.
        changed: Vec<String>,
        /// A phrase for each file that was not sealed.
        added: Vec<String>,
    },
}

/// The SHA-256 of the file at `path`, in hex.
pub fn sha256_of(path: &Path) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 16, File::open(path)?);
    let mut hash = Sha256::new();
    loop {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            return Ok(hex::encode(hash.finalize()));
        }
        hash.update(chunk);
        let len = chunk.len();
        reader.consume(len);
    }
}

/// Every file under `dir` but the manifest. A link or a device has no entry, and is never opened.
fn survey(dir: &Path) -> io::Result<BTreeMap<String, Option<Entry>>> {
    let mut found = BTreeMap::new();
    let mut queue = vec![String::new()];
    while let Some(prefix) = queue.pop() {
        for entry in fs::read_dir(dir.join(&prefix))? {
            let entry = entry?;
            let (name, metadata) =
                (format!("{prefix}{}", entry.file_name().to_string_lossy()), entry.metadata()?);
            if metadata.is_dir() {
                queue.push(name + "/");
            } else if name != NAME {
                let hashed = metadata.is_file().then(|| sha256_of(&entry.path())).transpose()?;
                found.insert(
                    name,
                    hashed.map(|sha256| Entry { size_bytes: metadata.len(), sha256 }),
                );
            }
        }
    }
    Ok(found)
}

/// Makes the files in `dir` durable, and then a manifest of them.
pub(super) fn seal(dir: &Path) -> io::Result<()> {
    let files: BTreeMap<String, Entry> =
        survey(dir)?.into_iter().filter_map(|(name, entry)| Some((name, entry?))).collect();
    let with_parents: BTreeSet<&Path> =
        files.keys().flat_map(|name| Path::new(name).ancestors()).collect();
    with_parents.into_iter().try_for_each(|name| File::open(dir.join(name))?.sync_all())?;
    let draft = dir.join(DRAFT);
    let mut file = File::create_new(&draft)?;
    file.write_all(&Manifest { schema: SCHEMA.to_owned(), files }.text()?)?;
    file.sync_all()?;
    fs::rename(draft, dir.join(NAME))?;
    sync_with_name(dir)
}

/// Syncs `dir`, and the directories above it on its filesystem, any of which may be as new as it is.
fn sync_with_name(dir: &Path) -> io::Result<()> {
    let dir = dir.canonicalize()?;
    let device = dir.metadata()?.dev();
    for path in dir.ancestors() {
        match File::open(path) {
            // One that we cannot read is not one that we made.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && path != dir => break,
            Ok(opened) if opened.metadata()?.dev() != device => break,
            opened => opened?.sync_all()?,
        }
    }
    Ok(())
}

pub(crate) fn inspect(dir: &Path) -> Result<Seal, Error> {
    let path = dir.join(NAME);
    let unreadable = |cause: io::Error| Error::Read { path: dir.to_owned(), cause };
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let started = dir.join(EVENTS).try_exists().map_err(unreadable)?;
            return if started {
                Ok(Seal::Absent)
            } else {
                Err(Error::NotEvidence(dir.to_owned()))
            };
        }
        read => read.map_err(|cause| Error::Read { path: path.clone(), cause })?,
    };
    require_version(&text, SCHEMA, &path)?;
    let sha256 = hex::encode(Sha256::digest(&text));
    // A manifest has one spelling, so that no byte of it can change unnoticed.
    let as_written = |manifest: &Manifest| {
        manifest.schema == SCHEMA
            && manifest.files.contains_key(EVENTS)
            && manifest.text().is_ok_and(|written| written == text)
    };
    let Some(manifest) = serde_json::from_slice::<Manifest>(&text).ok().filter(as_written) else {
        return Ok(Seal::Present {
            sha256,
            file_count: 0,
            changed: vec![format!("{NAME} is not as brownout wrote it")],
            added: Vec::new(),
        });
    };
    let mut found = survey(dir).map_err(unreadable)?;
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
    Ok(Seal::Present { sha256, file_count: manifest.files.len(), changed, added })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::require_published::<Manifest>(
            "manifest",
            "brownout.manifest/1: manifest.json",
        );
    }
}
