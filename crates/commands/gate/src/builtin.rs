//! The built-in gates, which check a repository's documents against its files.
//!
//! Each built-in gate is its own control: it plants faults in an in-memory view of the tree, and
//! must find every one of them.

mod absence;
mod citations;
mod history;
mod inventory;
mod prose;
mod provenance;

use std::collections::BTreeSet;
use std::path::Path;

use brownout_base::{abbreviated_lines, pluralize};

pub(crate) use self::absence::UnimplementedClaimGate;
pub(crate) use self::citations::CitationsGate;
pub(crate) use self::history::ChangelogGate;
pub(crate) use self::inventory::FileListSyncGate;
pub(crate) use self::provenance::ProvenanceGate;
use crate::Error;
use crate::evaluate::GateResult;
use crate::matchers::PathGlobs;
use crate::shell::ShellRunner;
use crate::tree::RepoTree;

const MAX_SHOWN: usize = 50;
const MAX_NAMED: usize = 10;
/// A word that no real repository contains, used in the names and text of planted faults.
const PLANTED: &str = "planted_by_the_control";

/// What a built-in gate found when it scanned a tree.
#[derive(Default)]
pub(crate) struct BuiltinGateFindings {
    /// Phrases for the report that say how much was checked and how much was skipped.
    facts: Vec<String>,
    problems: BTreeSet<String>,
    /// The size and description of the first set of items checked. `at-least` applies to that set.
    first_population: Option<(usize, String)>,
    /// Why the gate cannot pass even if it found no problem.
    unverified: Option<Error>,
}

impl BuiltinGateFindings {
    /// Records that `count` items called `noun` were checked. Checking none is an error.
    fn count_checked(&mut self, count: usize, noun: &str) -> Result<(), Error> {
        self.facts.push(pluralize(count, noun));
        self.first_population.get_or_insert_with(|| (count, pluralize(count, noun)));
        if count == 0 {
            return Err(Error::NothingToCheck(format!("the gate found no {noun}")));
        }
        Ok(())
    }

    /// Adds a count to the report, unless it is zero.
    fn note_count(&mut self, count: usize, what: &str) {
        if count > 0 {
            self.facts.push(format!("{count} {what}"));
        }
    }

    /// Adds the number of `items` to the report, and names the first few of them.
    fn note_items(&mut self, items: &[String], what: &str) {
        let names = abbreviated_lines(items, MAX_NAMED).join(", ");
        self.note_count(items.len(), &format!("{what} ({names})"));
    }

    /// Records a problem on one line of `file`.
    fn add_problem_at(&mut self, file: &Path, line: usize, problem: String) {
        self.problems.insert(format!("{}:{line}: {problem}", file.display()));
    }

    /// Records a problem with `file`. The text continues a sentence that starts with its path.
    fn add_problem(&mut self, file: &Path, problem: String) {
        self.problems.insert(format!("{} {problem}", file.display()));
    }
}

/// The description of a deliberate fault, and a view of the tree that contains it.
pub(crate) type PlantedFault = (&'static str, RepoTree);

/// A gate that brownout implements itself, in place of a user's command.
pub(crate) trait BuiltinGate {
    /// Checks that the gate's configuration keys are consistent.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
    /// Scans `tree` for problems.
    fn scan(&self, tree: &RepoTree, shell: &mut ShellRunner) -> Result<BuiltinGateFindings, Error>;
    /// The deliberate faults that `scan` must find, each planted in a view of the problem-free
    /// `tree`.
    fn planted_faults(&self, tree: &RepoTree) -> Result<Vec<PlantedFault>, Error>;
}

pub(crate) fn run(
    builtin: &dyn BuiltinGate,
    minimum: usize,
    tree: &RepoTree,
    shell: &mut ShellRunner,
) -> Result<GateResult, Error> {
    let BuiltinGateFindings { mut facts, problems, first_population, unverified } =
        builtin.scan(tree, shell)?;
    if !problems.is_empty() {
        let count = pluralize(problems.len(), "problem");
        let list = abbreviated_lines(problems, MAX_SHOWN).join("\n");
        return Ok(GateResult::Failed(format!("found {count} among {}\n{list}", facts.join(", "))));
    }
    if let Some((_, found)) = first_population.filter(|&(count, _)| count < minimum) {
        return Err(Error::TooFew { found, minimum });
    }
    if let Some(error) = unverified {
        return Err(error);
    }
    let faults = builtin.planted_faults(tree)?;
    for (fault, tree) in &faults {
        if builtin.scan(tree, shell).map_err(Error::in_control)?.problems.is_empty() {
            let problem = format!("planted {fault}, which the gate did not find");
            return Err(Error::ControlDidNotFail(problem));
        }
    }
    let count = pluralize(faults.len(), "fault");
    facts.push(format!("and its control planted {count} that the gate found"));
    Ok(GateResult::Passed(facts))
}

/// The first file in `tree` that `globs` match.
fn first_match<'a>(tree: &'a RepoTree, globs: &PathGlobs) -> Result<&'a Path, Error> {
    // `select` never returns an empty list.
    Ok(tree.select(globs)?[0])
}

/// A view of `tree` with one new, empty file that `globs` match.
fn with_new_file(tree: &RepoTree, globs: &PathGlobs) -> Result<RepoTree, Error> {
    for path in tree.select(globs)? {
        let name = path.file_name().unwrap_or_default().display();
        let stem = path.file_stem().unwrap_or_default().display();
        let extension = path.extension().map_or(String::new(), |it| format!(".{}", it.display()));
        let grandparent = path.ancestors().nth(2).unwrap_or("".as_ref());
        let candidates = [
            path.with_file_name(format!("{PLANTED}{name}")),
            path.with_file_name(format!("{stem}{PLANTED}{extension}")),
            grandparent.join(format!("{PLANTED}/{name}")),
        ];
        if let Some(path) = candidates.iter().find(|path| globs.matches(path)) {
            return Ok(tree.with_file(path, String::new()));
        }
    }
    let problem = "cannot add a file that the globs match, because they have no wildcard";
    Err(Error::ControlDidNotFail(problem.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fuzz<T: BuiltinGate + serde::de::DeserializeOwned>(keys: &str, doc: &str) {
        let (builtin, dir) = (toml::from_str::<T>(keys).unwrap(), tempfile::tempdir().unwrap());
        let budget =
            crate::shell::WholeRunTimeLimit { started: std::time::Instant::now(), total: None };
        let mut shell = ShellRunner::new(budget, dir.path()).unwrap();
        let tree = RepoTree::list(dir.path(), &mut shell).unwrap();
        let tree = tree.with_file("src/io.c".as_ref(), "int open_file(void) {\n}\n".to_owned());
        let tree = tree.with_file("README".as_ref(), "It is at 1.2.".to_owned());
        brownout_testkit::fuzz(doc, |text| {
            let scan =
                builtin.scan(&tree.with_file("doc.md".as_ref(), text.to_owned()), &mut shell);
            scan.is_ok_and(|scan| scan.problems.is_empty())
        });
    }

    #[test]
    fn scanning_a_damaged_document_never_panics() {
        fuzz::<FileListSyncGate>(
            "files = 'src/*.c'\nlists = 'doc.md'",
            "| `src/io.c` | é $x/io.c |\n",
        );
        fuzz::<CitationsGate>(
            "docs = 'doc.md'",
            "`open_file()` é is at io.c:1-2,1 and src/io.c#L1.\n",
        );
        fuzz::<UnimplementedClaimGate>(
            "docs = 'doc.md'\nsources = 'src/*.c'",
            "É. `Io::shut` is not implemented.\n",
        );
        fuzz::<ProvenanceGate>(
            "files = 'src/*.c'\ntable = 'doc.md'",
            "file,kind,origin\nsrc/io.c,derived,\"é, up\"\n",
        );
        fuzz::<ChangelogGate>(
            "changelog = 'doc.md'\nversions = [{ files = 'README', pattern = 'at ([0-9.]+)', sample = 'at 1' }]",
            "## v1.2 é\n| 1.2-rc.1 | First |\n",
        );
    }
}
