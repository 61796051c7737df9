//! The `provenance` gate: a table must give the origin of every file, and a file that is *carried*
//! (copied unchanged from another project) must still be identical to its original.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use brownout_base::pluralize;
use brownout_report::sha256_of;
use brownout_sys::AtPath;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{BuiltinGate, BuiltinGateFindings, PLANTED, PlantedFault, with_new_file};
use crate::Error;
use crate::error::if_present;
use crate::matchers::{PathGlobs, StringOrFullForm};
use crate::shell::ShellRunner;
use crate::tree::{RepoTree, entry_exists};

/// The built-in gate that checks a table of where each file came from.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ProvenanceGate {
    files: StringOrFullForm<PathGlobs>,
    /// The CSV file that gives each file's origin.
    table: PathBuf,
    /// The directory that holds the originals. A carried file's `origin` is relative to it.
    originals: Option<PathBuf>,
}

/// One row of the provenance table.
#[derive(Deserialize)]
struct ProvenanceRow {
    file: PathBuf,
    kind: OriginKind,
    origin: String,
    /// The original's hash. A carried file must match it, but that alone does not prove its origin.
    #[serde(default)]
    sha256: String,
    /// The commit in the originals' repository from which a carried file was copied.
    #[serde(default)]
    commit: String,
}

/// The `kind` column of the provenance table.
#[derive(Deserialize, PartialEq)]
#[serde(from = "String")]
enum OriginKind {
    Carried,
    Derived,
    Ours,
    Unknown(String),
}

impl From<String> for OriginKind {
    fn from(text: String) -> Self {
        match text.to_lowercase().as_str() {
            "carried" => Self::Carried,
            "derived" => Self::Derived,
            "ours" => Self::Ours,
            other => Self::Unknown(other.to_owned()),
        }
    }
}

impl ProvenanceGate {
    fn rows(&self, tree: &RepoTree) -> Result<Vec<ProvenanceRow>, Error> {
        let bytes = tree.bytes(&self.table)?;
        let invalid = |cause: String| Error::InvalidTable { path: self.table.clone(), cause };
        let mut reader =
            csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_reader(&*bytes);
        let heading = reader.headers().map_err(|error| invalid(error.to_string()))?;
        let heading: csv::StringRecord = heading.iter().map(str::to_lowercase).collect();
        let columns: Vec<&str> = heading.iter().collect();
        if !["file", "kind", "origin"].iter().all(|name| columns.contains(name)) {
            return Err(invalid(format!(
                "its first line has the columns {columns:?}. Start it with file,kind,origin, with commas between them"
            )));
        }
        let mut rows = Vec::new();
        for record in reader.records() {
            let mut record =
                record.map_err(|error| invalid(format!("{error}. Save it as UTF-8")))?;
            record.extend(std::iter::repeat_n("", heading.len().saturating_sub(record.len())));
            if record.iter().any(|cell| !cell.is_empty()) {
                let row = record.deserialize::<ProvenanceRow>(Some(&heading));
                let row = row.map_err(|error| invalid(error.to_string()))?;
                let file = row.file.strip_prefix(".").unwrap_or(&row.file).to_owned();
                rows.push(ProvenanceRow { file, ..row });
            }
        }
        Ok(rows)
    }

    /// Describes how the carried file in `row` differs from its original or from the row's hash.
    fn difference(
        &self,
        tree: &RepoTree,
        row: &ProvenanceRow,
        shell: &mut ShellRunner,
    ) -> Result<Option<String>, Error> {
        let (hash, origin) = (tree.sha256(&row.file)?, &row.origin);
        if !row.sha256.is_empty() && !row.sha256.eq_ignore_ascii_case(&hash) {
            let difference =
                format!("is marked as carried, but differs from the sha256 of {origin}");
            return Ok(Some(difference));
        }
        let Some(dir) = &self.originals else { return Ok(None) };
        Ok(match original_sha256(&tree.root, dir, row, shell)? {
            Some(original) if original == hash => None,
            Some(_) => Some(format!("is marked as carried, but differs from {origin}")),
            None => Some(format!("is carried from {origin}, which is missing from the originals")),
        })
    }
}

/// The hash of the original of `row`, or `None` if it is missing. If `originals` is a git clone and
/// the row names a commit, the original is read from that commit, whatever is checked out.
fn original_sha256(
    root: &Path,
    originals: &Path,
    row: &ProvenanceRow,
    shell: &mut ShellRunner,
) -> Result<Option<String>, Error> {
    let dir = root.join(originals);
    let first = if_present(&dir, dir.read_dir())?.and_then(|mut entries| entries.next());
    first.ok_or_else(|| Error::NoOriginals(dir.clone()))?.at(&dir)?;
    let path = dir.join(&row.origin);
    if !row.commit.is_empty() && entry_exists(&dir.join(".git"))? {
        let object = format!("{}:{}", row.commit, row.origin);
        let arguments = ["cat-file", "blob", "--end-of-options", &object];
        return Ok(Some(hex::encode(Sha256::digest(shell.git(&dir, &arguments)?))));
    }
    if if_present(&path, path.canonicalize())? == Some(root.join(&row.file)) {
        return Err(Error::NoOrigin(format!("{}, which is its own origin,", row.file.display())));
    }
    if_present(&path, sha256_of(&path))
}

impl BuiltinGate for ProvenanceGate {
    fn scan(&self, tree: &RepoTree, shell: &mut ShellRunner) -> Result<BuiltinGateFindings, Error> {
        let mut scan = BuiltinGateFindings::default();
        let files = tree.select(&self.files)?;
        let rows = self.rows(tree)?;
        let mut listed: BTreeSet<&Path> = BTreeSet::new();
        for row in &rows {
            let problem = match &row.kind {
                _ if !listed.insert(&row.file) => "has two rows".to_owned(),
                _ if !tree.contains(&row.file) => "has a row, but is not in the tree".to_owned(),
                OriginKind::Unknown(kind) => {
                    format!("has the kind {kind:?}, which is not carried, derived or ours")
                }
                OriginKind::Ours => continue,
                _ if row.origin.is_empty() => "has no origin in its row".to_owned(),
                OriginKind::Derived => continue,
                OriginKind::Carried => match self.difference(tree, row, shell)? {
                    Some(difference) => difference,
                    None => continue,
                },
            };
            scan.add_problem(&row.file, problem);
        }
        for file in files.iter().filter(|file| !listed.contains(*file)) {
            scan.add_problem(file, format!("has no row in {}", self.table.display()));
        }
        scan.count_checked(files.len(), "file")?;
        let carried = rows.iter().filter(|row| row.kind == OriginKind::Carried).count();
        if self.originals.is_some() {
            scan.note_count(carried, "carried and compared");
        } else if carried > 0 {
            scan.unverified = Some(Error::NoOrigin(pluralize(carried, "carried file")));
        }
        scan.note_count(rows.len() - carried, "derived or ours, which cannot be verified");
        Ok(scan)
    }

    fn planted_faults(&self, tree: &RepoTree) -> Result<Vec<PlantedFault>, Error> {
        let mut faults = vec![("a file with no row", with_new_file(tree, &self.files)?)];
        if let Some(row) = self.rows(tree)?.iter().find(|row| row.kind == OriginKind::Carried) {
            faults.push(("a change to a carried file", tree.with_line(&row.file, PLANTED)?));
        }
        Ok(faults)
    }
}
