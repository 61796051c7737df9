//! Custody: records exactly which sources and programs were measured, and detects later changes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Status, WarningKind};
use brownout_process::{CommandSpec, Reaper};
use brownout_report::{Evidence, Run};
use brownout_sys::{AtPath, find_program};

use crate::Error;
use crate::family::{ArmSide, BenchFamily};
use crate::records::{BenchCampaign, CampaignHeader, GitRevision};
use crate::tree::source_digest;

const INTERPRETERS: [&str; 6] = ["sh", "bash", "python", "perl", "ruby", "node"];

/// SHA-256 digests, by file or program name.
type DigestMap = BTreeMap<String, String>;

/// Runs git queries on the repository that contains a directory.
pub(crate) struct GitRepo<'a>(pub(crate) &'a mut Reaper, pub(crate) &'a Path);

impl GitRepo<'_> {
    /// Runs git and returns its output. Returns `None` if git is missing or fails, as it does
    /// outside a repository.
    fn query(&mut self, args: &[&str]) -> Result<Option<String>, Error> {
        let script = r#"exec git --no-optional-locks --literal-pathspecs "$@" 2>/dev/null"#;
        let mut spec = CommandSpec::shell(script, self.1, Duration::from_secs(120));
        spec.argv.extend(args.iter().map(Into::into));
        let result = self.0.run(&spec)?;
        Ok(result.exit.is_success().then_some(result.output))
    }

    pub(crate) fn revision(&mut self) -> Result<Option<GitRevision>, Error> {
        let Some(ids) = self.query(&["rev-parse", "HEAD", "HEAD^{tree}"])? else { return Ok(None) };
        let Some((commit, tree)) = ids.split_once('\n') else { return Ok(None) };
        let is_dirty = self.has_changes(&["--untracked-files=no"])?;
        Ok(Some(GitRevision { commit: commit.to_owned(), tree: tree.to_owned(), is_dirty }))
    }

    /// The last commit that changed the file `name`, or `None` if the file differs from HEAD.
    pub(crate) fn commit_of(&mut self, name: &str) -> Result<Option<String>, Error> {
        let committed = self.query(&["rev-parse", &format!("HEAD:./{name}")])?;
        if committed.is_none() || committed != self.query(&["hash-object", "--", name])? {
            return Ok(None);
        }
        self.query(&["log", "-1", "--no-show-signature", "--format=%H", "--", name])
    }

    /// Whether `git status` with `args` lists a change or fails, as for a path outside the
    /// repository.
    pub(crate) fn has_changes(&mut self, args: &[&str]) -> Result<bool, Error> {
        let changes = self.query(&[&["status", "--porcelain"], args].concat())?;
        Ok(changes.is_none_or(|changes| !changes.is_empty()))
    }

    /// The path from `evidence` to the family's directory. It is relative if both are in the
    /// repository, so that it stays valid in a clone.
    pub(crate) fn path_from(&mut self, evidence: &Path) -> Result<PathBuf, Error> {
        let top = self.query(&["rev-parse", "--show-toplevel"])?;
        let evidence = evidence.canonicalize().at(evidence)?;
        let inside = top.and_then(|top| {
            Some((evidence.strip_prefix(&top).ok()?, self.1.strip_prefix(&top).ok()?))
        });
        Ok(inside.map_or(self.1.to_owned(), |(from, to)| {
            from.iter().map(|_| "..".as_ref()).chain(to).collect()
        }))
    }
}

/// The words of a shell command that name a program, or the script given to an interpreter.
fn program_words(command: &str) -> impl Iterator<Item = &str> {
    command.split([';', '|', '&', '\n', '(']).flat_map(|simple| {
        let is_prefix = |word: &&str| {
            word.contains('=') || ["exec", "then", "else", "do", "if", "env"].contains(word)
        };
        let mut words = simple
            .split_whitespace()
            .skip_while(is_prefix)
            .map(|word| word.trim_matches(['"', '\'', ')']));
        let program = words.next();
        let name = program.and_then(|program| program.rsplit('/').next()).unwrap_or_default();
        let unversioned = name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.');
        let is_interpreter = INTERPRETERS.contains(&unversioned);
        program.into_iter().chain(words.find(|word| is_interpreter && !word.starts_with('-')))
    })
}

/// Splits a shell command into words at whitespace, quotes and operators.
pub(crate) fn shell_words(command: &str) -> impl Iterator<Item = &str> {
    command
        .split(|character: char| character.is_whitespace() || "\"';|&()<>=".contains(character))
        .filter(|word| !word.is_empty())
}

fn locate_program(word: &str, family_dir: &Path) -> Option<PathBuf> {
    find_program(word.as_ref(), family_dir)
        // brownout: allow(exists) a word of a command may not be a path at all
        .or_else(|| Some(family_dir.join(word)).filter(|path| path.is_file()))
}

/// The digests of the programs that `commands` name. Unreadable programs are left out.
pub(crate) fn program_digests<'a>(
    commands: impl Iterator<Item = &'a str>,
    family_dir: &Path,
) -> DigestMap {
    // A program may also be an argument of a wrapper such as `taskset`.
    let is_program =
        |word: &&str| word.contains('/') && find_program(word.as_ref(), family_dir).is_some();
    let words: BTreeSet<&str> = commands
        .flat_map(|command| program_words(command).chain(shell_words(command).filter(is_program)))
        .collect();
    let digest = |word: &str| source_digest(&locate_program(word, family_dir)?).ok();
    words.into_iter().filter_map(|word| Some((word.to_owned(), digest(word)?))).collect()
}

pub(crate) fn file_digests<'a>(
    names: impl Iterator<Item = &'a str>,
    family_dir: &Path,
) -> Result<DigestMap, Error> {
    names.map(|name| Ok((name.to_owned(), source_digest(&family_dir.join(name))?))).collect()
}

/// Whether both arms have the same command, environment and `on`, comparing the files that they
/// name by digest. Such a run compares A against A.
pub(crate) fn arms_are_identical(
    family: &BenchFamily,
    files: &DigestMap,
    programs: &DigestMap,
) -> bool {
    let digest = |word: &str| {
        let word = word.trim_matches(['"', '\'']);
        let mut all = files.iter().chain(programs);
        let named =
            all.find(|(name, _)| name.trim_start_matches("./") == word.trim_start_matches("./"));
        named.map_or(word, |(_, digest)| digest).to_owned()
    };
    let [baseline, candidate] = [ArmSide::Baseline, ArmSide::Candidate].map(|side| {
        let arm = family.arm(side);
        let command: Vec<String> = arm.command.0.split_whitespace().map(digest).collect();
        let env: Vec<(&String, String)> =
            arm.env.iter().map(|(name, value)| (name, digest(value))).collect();
        (command, env, &arm.on)
    });
    family.baseline.is_some() && baseline == candidate
}

/// Describes each file or program in `header` that has changed or is missing.
pub(crate) fn changed_inputs(
    header: &CampaignHeader,
    family_dir: &Path,
) -> Result<Vec<String>, Error> {
    let files =
        header.files.iter().map(|(name, digest)| (name, digest, Some(family_dir.join(name))));
    let programs = header
        .programs
        .iter()
        .map(|(name, digest)| (name, digest, locate_program(name, family_dir)));
    let mut changes = BTreeSet::new();
    for (name, digest, path) in files.chain(programs) {
        let change = match path {
            Some(path) if path.try_exists().at(&path)? => {
                if source_digest(&path)? == *digest {
                    continue;
                }
                "has changed"
            }
            _ => "is missing",
        };
        // A file may be both a declared source and a program, and is then listed only once.
        changes.insert(format!("{} {change}", name.trim_start_matches("./")));
    }
    Ok(Vec::from_iter(changes))
}

/// Reports whether the benchmark evidence in `dir` still matches its sources. The sources are
/// looked for in `sources`, or else where the benchmark ran. Does nothing for other evidence, or
/// for evidence that has already failed verification.
pub fn verify_sources(dir: &Path, sources: Option<&Path>, run: &Run) -> Result<(), Error> {
    if run.has_failed() || !BenchCampaign::exists_in(dir)? {
        return Ok(());
    }
    let header = BenchCampaign::read(&Evidence::open(dir)?)?.header;
    let family_dir = sources.map_or_else(|| dir.join(&header.home), Path::to_owned);
    let (status, message) = if sources.is_none() && !family_dir.try_exists().at(&family_dir)? {
        let message = "the benchmark's sources are no longer at the recorded path. Give the family's directory with --sources";
        (Status::Skipped, message.to_owned())
    } else if let changes @ [_, ..] = &changed_inputs(&header, &family_dir)?[..] {
        let changes = changes.join("; ");
        (Status::Warn, format!("the evidence is stale: {changes}. Run the family again"))
    } else {
        let count = header.files.len() + header.programs.len();
        let message =
            format!("all {count} sources and programs are unchanged since the benchmark ran");
        (Status::Pass, message)
    };
    let identities: Vec<String> =
        header.identities.iter().map(|(name, identity)| format!("{name} was {identity}")).collect();
    let check =
        Check::new("evidence/current", status, message).with_warning_kind(WarningKind::Information);
    run.check(check.note("not checked", identities.join("\n")));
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
