//! The gates that hold a repository's documents against its tree.
//!
//! Each plants its own faults in a view of the tree, and must find every one.

mod absence;
mod citations;
mod history;
mod inventory;
mod prose;
mod provenance;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub(crate) use self::absence::Absence;
pub(crate) use self::citations::Citations;
pub(crate) use self::history::History;
pub(crate) use self::inventory::Inventory;
pub(crate) use self::provenance::Provenance;
use crate::judge::Judgement;
use crate::matchers::Globs;
use crate::shell::Shell;
use crate::tree::Tree;
use crate::{Error, counted};

const MOST_SHOWN: usize = 50;
const MAX_NAMED: usize = 10;
/// A word that no real tree has.
const PLANTED: &str = "planted_by_the_control";

/// What a gate saw.
#[derive(Default)]
pub(crate) struct Survey {
    /// Its populations, and what it left alone.
    facts: Vec<String>,
    problems: BTreeSet<String>,
    /// The size of its first population, which a gate's `at-least` applies to, and that in words.
    first_population: Option<(usize, String)>,
    /// Why it cannot pass even if it has no problem.
    unverified: Option<Error>,
}

impl Survey {
    /// Notes a population, which must not be empty.
    fn population(&mut self, count: usize, noun: &str) -> Result<(), Error> {
        self.facts.push(counted(count, noun));
        self.first_population.get_or_insert_with(|| (count, counted(count, noun)));
        if count == 0 { Err(Error::Empty(format!("it found no {noun}"))) } else { Ok(()) }
    }

    /// Notes what was seen and not checked.
    fn aside(&mut self, count: usize, what: &str) {
        self.facts.extend((count > 0).then(|| format!("{count} {what}")));
    }

    /// The same, naming the first few of `items`.
    fn name(&mut self, items: &[String], what: &str) {
        let (shown, rest) = items.split_at(items.len().min(MAX_NAMED));
        let more = if rest.is_empty() { "" } else { " ..." };
        self.aside(items.len(), &format!("{what} ({}{more})", shown.join(" ")));
    }
}

/// A fault in words, and a tree that has it.
pub(crate) type Plant = (&'static str, Tree);

pub(crate) trait Builtin {
    /// Whether its keys go together.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }
    fn survey(&self, tree: &Tree, shell: &mut Shell) -> Result<Survey, Error>;
    /// For a tree that has no problem.
    fn plants(&self, tree: &Tree) -> Result<Vec<Plant>, Error>;
}

pub(crate) fn run(
    builtin: &dyn Builtin,
    least: usize,
    tree: &Tree,
    shell: &mut Shell,
) -> Result<Judgement, Error> {
    let Survey { mut facts, problems, first_population, unverified } =
        builtin.survey(tree, shell)?;
    if !problems.is_empty() {
        let head =
            format!("found {} among {}", counted(problems.len(), "problem"), facts.join(", "));
        return Ok(Judgement::Fails(
            problems.iter().take(MOST_SHOWN).fold(head, |all, problem| all + "\n" + problem),
        ));
    }
    if let Some((_, found)) = first_population.filter(|&(count, _)| count < least) {
        return Err(Error::TooFew { found, least });
    }
    if let Some(error) = unverified {
        return Err(error);
    }
    let plants = builtin.plants(tree)?;
    for (fault, tree) in &plants {
        if builtin
            .survey(tree, shell)
            .map_err(|error| Error::Control(error.into()))?
            .problems
            .is_empty()
        {
            return Err(Error::Blind(format!("planted {fault}, which was not found")));
        }
    }
    facts.push(format!("it found the {} that its control planted", counted(plants.len(), "fault")));
    Ok(Judgement::Holds(facts))
}

/// The first of the files that `globs` have.
fn first<'a>(tree: &'a Tree, globs: &Globs) -> Result<&'a Path, Error> {
    tree.select(globs)?.first().copied().ok_or_else(|| Error::Empty("it names no files".to_owned()))
}

/// `tree`, with a new file that `globs` have.
fn with_newcomer(tree: &Tree, globs: &Globs) -> Result<Tree, Error> {
    let names = |path: &Path| -> [PathBuf; 3] {
        let (name, stem) = (
            path.file_name().unwrap_or_default().display(),
            path.file_stem().unwrap_or_default().display(),
        );
        let end = path.extension().map_or(String::new(), |end| format!(".{}", end.display()));
        [
            format!("{PLANTED}{name}"),
            format!("{stem}{PLANTED}{end}"),
            format!("../{PLANTED}/{name}"),
        ]
        .map(|name| match name.strip_prefix("../") {
            Some(name) => path.parent().and_then(Path::parent).unwrap_or("".as_ref()).join(name),
            None => path.with_file_name(name),
        })
    };
    let path = tree.select(globs)?.into_iter().flat_map(names).find(|path| globs.has(path));
    let path = path.ok_or_else(|| {
        Error::Blind("cannot add a file that the globs match, as they have no wildcard".to_owned())
    })?;
    Ok(tree.with(&path, String::new()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fuzz<T: Builtin + serde::de::DeserializeOwned>(keys: &str, doc: &str) {
        let (builtin, dir) = (toml::from_str::<T>(keys).unwrap(), tempfile::tempdir().unwrap());
        let budget = crate::shell::Budget { started: std::time::Instant::now(), whole: None };
        let mut shell = Shell::new(budget, dir.path()).unwrap();
        let tree = Tree::list(dir.path(), &mut shell).unwrap();
        let tree = tree.with("src/io.c".as_ref(), "int open_file(void) {\n}\n".to_owned());
        let tree = tree.with("README".as_ref(), "It is at 1.2.".to_owned());
        brownout_testkit::fuzz(doc, |text| {
            let survey = builtin.survey(&tree.with("doc.md".as_ref(), text.to_owned()), &mut shell);
            survey.is_ok_and(|survey| survey.problems.is_empty())
        });
    }

    #[test]
    fn no_damaged_document_panics() {
        fuzz::<Inventory>("files = 'src/*.c'\nlists = 'doc.md'", "| `src/io.c` | é $x/io.c |\n");
        fuzz::<Citations>("docs = 'doc.md'", "`open_file()` é is at io.c:1-2,1 and src/io.c#L1.\n");
        fuzz::<Absence>(
            "docs = 'doc.md'\nsources = 'src/*.c'",
            "É. `Io::shut` is not implemented.\n",
        );
        fuzz::<Provenance>(
            "files = 'src/*.c'\ntable = 'doc.md'",
            "file,kind,origin\nsrc/io.c,derived,\"é, up\"\n",
        );
        fuzz::<History>(
            "changelog = 'doc.md'\nversions = [{ files = 'README', pattern = 'at ([0-9.]+)', sample = 'at 1' }]",
            "## v1.2 é\n| 1.2-rc.1 | First |\n",
        );
    }
}
