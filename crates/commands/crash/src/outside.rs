//! Keeps track of the files that the workload changed outside its data, and chooses the `--data`
//! options to suggest for them.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use brownout_base::{Reporter, printable};
use brownout_record::ChangesOutsideDataDir;
use brownout_report::shell_word;

use crate::caveat::CaveatKind;
use crate::recording::format_paths;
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
    format!("--data {}", shell_word(dir))
}

impl Scenario {
    /// Whether the workload leaves files outside its data, or changes the directory of `--here`.
    pub(crate) fn changes_users_files(&self) -> bool {
        let is_here = |path: &PathBuf| self.dirs.here.iter().any(|here| path.starts_with(here));
        self.has_caveat(CaveatKind::OutsideWrites) || self.outside_files.iter().any(is_here)
    }

    /// Adds the outside changes of later `recordings` to those of the first.
    pub(crate) fn add_outside_changes(
        &mut self,
        recordings: Vec<ChangesOutsideDataDir>,
        is_volatile: impl Fn(&Path) -> bool,
        reporter: &Reporter,
    ) {
        let mut known: HashSet<PathBuf> = self.outside_files.iter().cloned().collect();
        for ChangesOutsideDataDir { mut remaining, transient, filled_dirs } in recordings {
            let mut changed = [&remaining[..], &transient].concat();
            changed.retain(|path| !is_volatile(path));
            for dir in enclosing_dirs(&changed) {
                if !known.contains(&dir) && !self.outside_dirs.contains(&dir) {
                    self.outside_dirs.push(dir);
                }
            }
            for path in [&remaining[..], &transient, &filled_dirs].concat() {
                if known.insert(path.clone()) {
                    self.outside_files.push(path);
                }
            }
            remaining.retain(|path| !is_volatile(path));
            if !remaining.is_empty() && !self.has_caveat(CaveatKind::OutsideWrites) {
                let text = self.describe_outside_writes(&remaining);
                self.add_caveat(CaveatKind::OutsideWrites, &text, reporter);
            }
        }
    }

    /// The warning for a workload that left `files` outside its data.
    pub(crate) fn describe_outside_writes(&self, files: &[PathBuf]) -> String {
        format!(
            "the workload wrote outside the data directory, where no crash is simulated: {}. If \
             those files are part of its data, {}",
            format_paths(files),
            self.suggest_data(files)
        )
    }

    /// The directories that hold the outside `files`: those that `--data` can name, and the others.
    fn dirs_holding<'a>(
        &self,
        files: impl IntoIterator<Item = &'a PathBuf>,
    ) -> (Vec<&'a Path>, Vec<&'a Path>) {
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
        (usable, unusable)
    }

    /// Every `--data` of a test that also crashes the outside `files`, or none if no test can.
    pub(crate) fn data_options_for<'a>(
        &self,
        files: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Vec<PathBuf> {
        let (usable, _) = self.dirs_holding(files);
        let mut paths = Vec::new();
        for extra in &self.dirs.extra {
            if !usable.is_empty() && !usable.iter().any(|dir| extra.path.starts_with(dir)) {
                paths.push(extra.shown.clone());
            }
        }
        paths.extend(usable.into_iter().map(Path::to_owned));
        paths
    }

    /// Says how to have the outside `files` crashed too, as a clause such as "add --data /srv/wal".
    pub(crate) fn suggest_data<'a>(&self, files: impl IntoIterator<Item = &'a PathBuf>) -> String {
        let (usable, unusable) = self.dirs_holding(files);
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
