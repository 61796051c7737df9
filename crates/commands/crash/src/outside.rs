//! Chooses the `--data` options to suggest for files that the workload changed outside its data.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use brownout_base::printable;
use brownout_report::command_line;

use crate::scenario::Scenario;

/// A message suggests at most this many directories.
const MAX_SUGGESTIONS: usize = 8;

/// For each of the `changed` paths, its nearest ancestor that the workload did not itself create.
pub(crate) fn enclosing_dirs(changed: &[PathBuf]) -> Vec<PathBuf> {
    let is_changed: HashSet<&Path> = changed.iter().map(PathBuf::as_path).collect();
    let mut dirs = BTreeSet::new();
    for path in changed {
        dirs.extend(path.ancestors().find(|dir| !is_changed.contains(dir)));
    }
    dirs.into_iter().map(Path::to_owned).collect()
}

fn data_option(dir: &Path) -> String {
    let dir = printable(dir.as_os_str().as_encoded_bytes());
    format!("--data {}", command_line([dir.as_str()]))
}

impl Scenario {
    /// Says how to have the outside `files` crashed too, as a clause such as "add --data /srv/wal".
    pub(crate) fn suggest_data<'a>(&self, files: impl IntoIterator<Item = &'a PathBuf>) -> String {
        let known: HashSet<&Path> = self.outside_dirs.iter().map(PathBuf::as_path).collect();
        let mut dirs = BTreeSet::new();
        for file in files {
            dirs.extend(file.ancestors().find(|dir| known.contains(dir)).or(file.parent()));
        }
        // A directory that holds the scratch space, such as /tmp, cannot be given to `--data`.
        let (unusable, mut usable): (Vec<&Path>, Vec<&Path>) =
            dirs.into_iter().partition(|dir| self.data_dir.starts_with(dir));
        usable.dedup_by(|inner, outer| inner.starts_with(outer));
        usable.truncate(MAX_SUGGESTIONS);
        let mut clauses = Vec::new();
        if !usable.is_empty() {
            let options: Vec<String> = usable.iter().map(|dir| data_option(dir)).collect();
            let mut clause = format!("add {}", options.join(" "));
            let mut replaced = Vec::new();
            for extra in &self.dirs.extra {
                if usable.iter().any(|dir| extra.path.starts_with(dir)) {
                    replaced.push(data_option(&extra.shown));
                }
            }
            if !replaced.is_empty() {
                clause += &format!(" in place of {}", replaced.join(" "));
            }
            clauses.push(clause);
        }
        if let Some(dir) = unusable.first() {
            clauses.push(format!(
                "move the files from {} into a directory of their own, and name that with --data",
                printable(dir.as_os_str().as_encoded_bytes())
            ));
        }
        clauses.join(", and ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_suggestion_is_the_outermost_directory_that_the_workload_did_not_create() {
        let suggest = |changed: &[&str]| {
            let changed: Vec<PathBuf> = changed.iter().map(PathBuf::from).collect();
            let (data_dir, outside_dirs) = ("/tmp/scratch/data".into(), enclosing_dirs(&changed));
            Scenario { data_dir, outside_dirs, ..Scenario::default() }.suggest_data(&changed)
        };
        assert_eq!(suggest(&["/wal/1", "/wal/done/1", "/a b/f"]), "add --data '/a b' --data /wal");
        assert_eq!(suggest(&["/srv/new", "/srv/new/f"]), "add --data /srv");
        assert!(
            suggest(&["/tmp/f", "/tmp/w/f"])
                .starts_with("add --data /tmp/w, and move the files from /tmp ")
        );
    }
}
