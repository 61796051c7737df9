//! Each file has a row that gives its origin, and a carried copy is still identical.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use brownout_report::sha256_of;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{Builtin, PLANTED, Plant, Survey, with_newcomer};
use crate::error::if_present;
use crate::matchers::{Globs, Short};
use crate::shell::Shell;
use crate::tree::Tree;
use crate::{Error, counted};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Provenance {
    files: Short<Globs>,
    /// A CSV file.
    table: PathBuf,
    /// The directory in which a carried file's `origin` is a path.
    originals: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Row {
    file: PathBuf,
    kind: String,
    origin: String,
    /// Of the original. A carried file must match it, which alone does not prove its origin.
    #[serde(default)]
    sha256: String,
    /// The commit of the originals' repository that a carried file was taken from.
    #[serde(default)]
    commit: String,
}

impl Row {
    fn is_carried(&self) -> bool {
        self.kind.eq_ignore_ascii_case("carried")
    }
}

impl Provenance {
    fn rows(&self, tree: &Tree) -> Result<Vec<Row>, Error> {
        let (bytes, flaw) = (tree.bytes(&self.table)?, |cause: String| Error::Table {
            path: self.table.clone(),
            cause,
        });
        let mut reader =
            csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_reader(&*bytes);
        let heading = reader.headers().map_err(|error| flaw(error.to_string()))?;
        let heading: csv::StringRecord = heading.iter().map(str::to_lowercase).collect();
        if !["file", "kind", "origin"]
            .iter()
            .all(|column| heading.iter().any(|name| name == *column))
        {
            return Err(flaw(format!(
                "its first line has the columns {:?}. Start it with file,kind,origin, with commas between them",
                heading.iter().collect::<Vec<&str>>()
            )));
        }
        let mut rows = Vec::new();
        for record in reader.records() {
            let mut record = record.map_err(|error| flaw(format!("{error}. Save it as UTF-8")))?;
            (record.len()..heading.len()).for_each(|_| record.push_field(""));
            if record.iter().any(|cell| !cell.is_empty()) {
                let row: Row =
                    record.deserialize(Some(&heading)).map_err(|error| flaw(error.to_string()))?;
                rows.push(Row {
                    file: row.file.strip_prefix(".").unwrap_or(&row.file).to_owned(),
                    ..row
                });
            }
        }
        Ok(rows)
    }

    /// How the carried file of `row` differs from its original, or from the row's hash.
    fn difference(
        &self,
        tree: &Tree,
        row: &Row,
        shell: &mut Shell,
    ) -> Result<Option<String>, Error> {
        let hash = tree.sha256(&row.file)?;
        if !row.sha256.is_empty() && !row.sha256.eq_ignore_ascii_case(&hash) {
            return Ok(Some(format!("is carried, and differs from the sha256 of {}", row.origin)));
        }
        let Some(dir) = &self.originals else { return Ok(None) };
        Ok(match original_sha256(&tree.root, dir, row, shell)? {
            Some(original) if original == hash => None,
            Some(_) => Some(format!("is carried, and differs from {}", row.origin)),
            None => Some(format!("is carried from {}, which the originals lack", row.origin)),
        })
    }
}

/// The hash of the original of `row`, if it exists. If `originals` is a git clone and the row names
/// a commit, the original is read from that commit, whatever is checked out.
fn original_sha256(
    root: &Path,
    originals: &Path,
    row: &Row,
    shell: &mut Shell,
) -> Result<Option<String>, Error> {
    let dir = root.join(originals);
    let first = if_present(&dir, dir.read_dir())?.and_then(|mut entries| entries.next());
    first.ok_or_else(|| Error::NoOriginals(dir.clone()))?.map_err(Error::at(&dir))?;
    let (path, git) = (dir.join(&row.origin), dir.join(".git"));
    if !row.commit.is_empty() && if_present(&git, git.symlink_metadata())?.is_some() {
        let object = format!("{}:{}", row.commit, row.origin);
        let arguments = ["cat-file", "blob", "--end-of-options", &object].map(OsStr::new);
        return Ok(Some(hex::encode(Sha256::digest(shell.git(&dir, &arguments)?))));
    }
    if if_present(&path, path.canonicalize())? == Some(root.join(&row.file)) {
        return Err(Error::NoOrigin(format!("{}, which is its own origin,", row.file.display())));
    }
    if_present(&path, sha256_of(&path))
}

impl Builtin for Provenance {
    fn survey(&self, tree: &Tree, shell: &mut Shell) -> Result<Survey, Error> {
        let (mut survey, files, rows) =
            (Survey::default(), tree.select(&self.files)?, self.rows(tree)?);
        let mut listed: BTreeSet<&Path> = BTreeSet::new();
        for row in &rows {
            let flaw = match row.kind.to_lowercase().as_str() {
                _ if !listed.insert(&row.file) => Some("has two rows".to_owned()),
                _ if !tree.has(&row.file) => Some("has a row, and is not in the tree".to_owned()),
                "carried" | "derived" if row.origin.is_empty() => {
                    Some("has no origin in its row".to_owned())
                }
                "carried" => self.difference(tree, row, shell)?,
                "derived" | "ours" => None,
                kind => Some(format!("is of the kind {kind:?}, and not carried, derived or ours")),
            };
            survey.problems.extend(flaw.map(|flaw| format!("{} {flaw}", row.file.display())));
        }
        let unlisted = files.iter().filter(|file| !listed.contains(*file));
        survey.problems.extend(
            unlisted
                .map(|file| format!("{} has no row in {}", file.display(), self.table.display())),
        );
        survey.population(files.len(), "file")?;
        let carried = rows.iter().filter(|row| row.is_carried()).count();
        match self.originals {
            Some(_) => survey.aside(carried, "carried and compared"),
            None if carried > 0 => {
                survey.unverified = Some(Error::NoOrigin(counted(carried, "carried file")));
            }
            None => {}
        }
        survey.aside(rows.len() - carried, "derived or ours, which no test can check");
        Ok(survey)
    }

    fn plants(&self, tree: &Tree) -> Result<Vec<Plant>, Error> {
        let mut plants = vec![("a file with no row", with_newcomer(tree, &self.files)?)];
        if let Some(row) = self.rows(tree)?.iter().find(|row| row.is_carried()) {
            plants.push(("a change to a carried file", tree.with_line(&row.file, PLANTED)?));
        }
        Ok(plants)
    }
}
