//! What was measured, exactly, and whether that is still what is there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_process::{Job, Keeper};
use brownout_report::{Evidence, Run};
use brownout_sys::find_program;

use crate::Error;
use crate::family::{Family, Side};
use crate::records::{Campaign, Header, Source};
use crate::tree::source_digest;

const INTERPRETERS: [&str; 6] = ["sh", "bash", "python", "perl", "ruby", "node"];

type Digests = BTreeMap<String, String>;

/// Asks about the repository that holds a directory.
pub(crate) struct Git<'a>(pub(crate) &'a mut Keeper, pub(crate) &'a Path);

impl Git<'_> {
    /// What git prints. There is nothing if it fails, as it does outside a repository, or is missing.
    fn ask(&mut self, words: &[&str]) -> Result<Option<String>, Error> {
        let start = [
            "/bin/sh",
            "-c",
            "exec git --no-optional-locks --literal-pathspecs \"$@\" 2>/dev/null",
            "git",
        ];
        let argv = start.iter().chain(words).map(Into::into).collect();
        let job = Job {
            argv,
            cwd: self.1.into(),
            env: Vec::new(),
            limit: Duration::from_secs(120),
            spare_descendants: false,
        };
        let outcome = self.0.run(&job)?;
        Ok(outcome.ending.is_success().then_some(outcome.output))
    }

    pub(crate) fn source(&mut self) -> Result<Option<Source>, Error> {
        let Some(ids) = self.ask(&["rev-parse", "HEAD", "HEAD^{tree}"])? else { return Ok(None) };
        let is_dirty = self
            .ask(&["status", "--porcelain", "--untracked-files=no"])?
            .is_none_or(|changes| !changes.is_empty());
        Ok(ids.split_once('\n').map(|(commit, tree)| Source {
            commit: commit.to_owned(),
            tree: tree.to_owned(),
            is_dirty,
        }))
    }

    /// The last commit that changed the file `name`, if HEAD has it as it is.
    pub(crate) fn commit_of(&mut self, name: &str) -> Result<Option<String>, Error> {
        let committed = self.ask(&["rev-parse", &format!("HEAD:./{name}")])?;
        if committed.is_none() || committed != self.ask(&["hash-object", "--", name])? {
            return Ok(None);
        }
        self.ask(&["log", "-1", "--no-show-signature", "--format=%H", "--", name])
    }

    /// Whether something at `path` is outside the repository, or is not ignored and not as HEAD has it.
    pub(crate) fn is_changed(&mut self, path: &str) -> Result<bool, Error> {
        Ok(self
            .ask(&["status", "--porcelain", "--untracked-files=normal", "--", path])?
            .is_none_or(|changes| !changes.is_empty()))
    }

    /// The way to its directory from `evidence`: a relative one if both are in the repository, so that it holds in a clone.
    pub(crate) fn way_from(&mut self, evidence: &Path) -> Result<PathBuf, Error> {
        let (top, evidence) = (
            self.ask(&["rev-parse", "--show-toplevel"])?,
            evidence.canonicalize().map_err(Error::at(evidence))?,
        );
        let inside = top.and_then(|top| {
            Some((evidence.strip_prefix(&top).ok()?, self.1.strip_prefix(&top).ok()?))
        });
        Ok(inside.map_or(self.1.to_owned(), |(from, to)| {
            from.iter().map(|_| "..".as_ref()).chain(to).collect()
        }))
    }
}

/// The words of `command` that stand where a program does, or an interpreter's script.
fn program_words(command: &str) -> impl Iterator<Item = &str> {
    command.split([';', '|', '&', '\n', '(']).flat_map(|simple| {
        let is_lead = |word: &&str| {
            word.contains('=') || ["exec", "then", "else", "do", "if", "env"].contains(word)
        };
        let mut words = simple
            .split_whitespace()
            .skip_while(is_lead)
            .map(|word| word.trim_matches(['"', '\'', ')']));
        let program = words.next();
        let name = program.map(|program| {
            program.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.')
        });
        let is_interpreter = name
            .and_then(|name| name.rsplit('/').next())
            .is_some_and(|name| INTERPRETERS.contains(&name));
        program.into_iter().chain(words.find(|word| is_interpreter && !word.starts_with('-')))
    })
}

/// All the words of `command`, without their quotes.
pub(crate) fn words(command: &str) -> impl Iterator<Item = &str> {
    command
        .split(|letter: char| letter.is_whitespace() || "\"';|&()<>=".contains(letter))
        .filter(|word| !word.is_empty())
}

fn locate(word: &str, home: &Path) -> Option<PathBuf> {
    find_program(word.as_ref(), home)
        // brownout: allow(exists) a word of a command is only a guess at a path
        .or_else(|| Some(home.join(word)).filter(|path| path.is_file()))
}

/// Those of the programs that `commands` name. One that cannot be read has none.
pub(crate) fn program_digests<'a>(commands: impl Iterator<Item = &'a str>, home: &Path) -> Digests {
    // A program may also be the argument of another, as of `taskset`.
    let is_program =
        |word: &&str| word.contains('/') && find_program(word.as_ref(), home).is_some();
    let words: BTreeSet<&str> = commands
        .flat_map(|command| program_words(command).chain(words(command).filter(is_program)))
        .collect();
    words
        .into_iter()
        .filter_map(|word| Some((word.to_owned(), source_digest(&locate(word, home)?).ok()?)))
        .collect()
}

pub(crate) fn file_digests<'a>(
    names: impl Iterator<Item = &'a str>,
    home: &Path,
) -> Result<Digests, Error> {
    names.map(|name| Ok((name.to_owned(), source_digest(&home.join(name))?))).collect()
}

/// Whether the arms are alike, once each file that they name is replaced by its digest.
pub(crate) fn is_same_twice(family: &Family, files: &Digests, programs: &Digests) -> bool {
    let digest = |word: &str| {
        let word = word.trim_matches(['"', '\'']);
        let named = files
            .iter()
            .chain(programs)
            .find(|(name, _)| name.trim_start_matches("./") == word.trim_start_matches("./"));
        named.map_or(word, |(_, digest)| digest).to_owned()
    };
    let [baseline, candidate] = [Side::Baseline, Side::Candidate].map(|side| {
        let arm = family.arm(side);
        let command: Vec<String> = arm.command.0.split_whitespace().map(digest).collect();
        let env: Vec<(&String, String)> =
            arm.env.iter().map(|(name, value)| (name, digest(value))).collect();
        (command, env, &arm.on)
    });
    family.baseline.is_some() && baseline == candidate
}

/// A phrase for each file or program of `header` that is no longer as it was.
pub(crate) fn changes(header: &Header, home: &Path) -> Result<Vec<String>, Error> {
    let files = header.files.iter().map(|(name, digest)| (name, digest, Some(home.join(name))));
    let programs = header.programs.iter().map(|(name, digest)| (name, digest, locate(name, home)));
    let mut changes = Vec::new();
    for (name, digest, path) in files.chain(programs) {
        match path {
            Some(path) if path.try_exists().map_err(Error::at(&path))? => {
                changes.extend(
                    (source_digest(&path)? != *digest).then(|| format!("{name} has changed")),
                );
            }
            _ => changes.push(format!("{name} is missing")),
        }
    }
    changes.dedup();
    Ok(changes)
}

/// If `dir` holds a benchmark's intact evidence, says whether it is of the sources that are now in `sources`, or where it was run.
pub fn verify_sources(dir: &Path, sources: Option<&Path>, run: &Run) -> Result<(), Error> {
    if run.has_failed() || !Campaign::is_in(dir)? {
        return Ok(());
    }
    let header = Campaign::read(&Evidence::open(dir)?)?.header;
    let home = sources.map_or_else(|| dir.join(&header.home), Path::to_owned);
    let (status, message) = if sources.is_none() && !home.try_exists().map_err(Error::at(&home))? {
        (
            Status::Skipped,
            "the sources are not where they were. Name the family's directory with --sources"
                .to_owned(),
        )
    } else {
        match &changes(&header, &home)?[..] {
            [] => (
                Status::Pass,
                format!(
                    "all {} sources and programs are as they were",
                    header.files.len() + header.programs.len()
                ),
            ),
            changes => (
                Status::Warn,
                format!("the evidence is stale: {}. Run the family again", changes.join("; ")),
            ),
        }
    };
    let identities: Vec<String> =
        header.identities.iter().map(|(name, identity)| format!("{name} was {identity}")).collect();
    let check = Check::new("evidence/current", status, message);
    crate::judge::report(check.note("not checked", identities.join("\n")), run);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_and_scripts_are_found_and_outputs_are_not() {
        let words: Vec<&str> =
            program_words("A=1 python3 -u h.py out > log; exec './x' -o y | wc").collect();
        assert_eq!(words, ["python3", "h.py", "./x", "wc"]);
    }
}
