//! Finds the command that the user probably meant, when the command line cannot be parsed.

use std::ffi::OsString;
use std::path::Path;

use brownout_crash::{PROJECT_FILE, ProjectLanguage, is_test_suite};
use brownout_report::NextCommand;
use clap::CommandFactory;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use crate::args::Cli;

/// A longer command line is not searched for the place of a missing `--`.
const MAX_WORDS: usize = 100;

/// The command to type in place of the arguments `words`, which clap rejected with `error`.
pub(crate) fn next_command(words: &[OsString], error: &clap::Error) -> Option<NextCommand> {
    let here = Path::new(".");
    // brownout: allow(exists) it only chooses a hint
    let start = if Path::new(PROJECT_FILE).exists() { "run" } else { "init" };
    let Some((first, rest)) = words.split_first() else {
        return Some(NextCommand::brownout([start]));
    };
    let takes_workload = first == "crash" || first == "audit";
    let is_program = brownout_sys::find_program(first, here).is_some()
        && (!rest.is_empty() || first.as_encoded_bytes().contains(&b'/'));
    let corrected = match error.kind() {
        ErrorKind::MissingRequiredArgument if takes_workload && !has_workload(words) => {
            if first == "crash" {
                return Some(NextCommand::brownout([start]));
            }
            let tests = ProjectLanguage::detect(here).test_command().iter().map(Into::into);
            return Some(NextCommand::as_typed().with_workload(tests.collect()));
        }
        _ if first == "--" => [&["crash".into()], words].concat(),
        ErrorKind::InvalidSubcommand if !takes_workload && (is_program || is_test_suite(words)) => {
            [&["crash".into(), "--".into()], words].concat()
        }
        _ => match with_spelling_corrected(words, error) {
            Some(words) => words,
            None if takes_workload => with_separator(words)?,
            None => return None,
        },
    };
    // A test suite with no options to judge it is a job for `audit`.
    let is_bare = corrected.get(1).is_some_and(|word| word == "--");
    let next = NextCommand::brownout(corrected);
    Some(if is_bare && is_test_suite(next.workload()) { next.into_audit() } else { next })
}

fn has_workload(words: &[OsString]) -> bool {
    words.iter().rev().skip(1).any(|word| word == "--")
}

fn is_valid(cli: &mut clap::Command, words: &[OsString]) -> bool {
    cli.try_get_matches_from_mut([&["brownout".into()], words].concat()).is_ok()
}

/// `words` with clap's own suggestion for a misspelt command or option, if that makes them valid.
fn with_spelling_corrected(words: &[OsString], error: &clap::Error) -> Option<Vec<OsString>> {
    let text = |kind: ContextKind| match error.get(kind)? {
        ContextValue::String(text) => Some(text),
        // The best suggestion is the last.
        ContextValue::Strings(texts) => texts.last(),
        _ => None,
    };
    let wrong = text(ContextKind::InvalidSubcommand).or(text(ContextKind::InvalidArg))?;
    let right = text(ContextKind::SuggestedSubcommand).or(text(ContextKind::SuggestedArg))?;
    let mut words = words.to_vec();
    *words.iter_mut().find(|word| *word == wrong.as_str())? = right.into();
    is_valid(&mut Cli::command(), &words).then_some(words)
}

/// `words` with the `--` that the user left out. Any of brownout's options that follow the workload
/// are moved before it.
fn with_separator(words: &[OsString]) -> Option<Vec<OsString>> {
    if words.len() > MAX_WORDS || words.iter().any(|word| word == "--") {
        return None;
    }
    let mut cli = Cli::command();
    let starts_with = |at: usize, prefix: &[u8]| words[at].as_encoded_bytes().starts_with(prefix);
    for start in (1..words.len()).filter(|&at| !starts_with(at, b"-")) {
        let options = (start + 1..words.len()).filter(|&at| starts_with(at, b"--"));
        for end in options.chain([words.len()]) {
            let moved =
                [&words[..start], &words[end..], &["--".into()], &words[start..end]].concat();
            if is_valid(&mut cli, &moved) {
                return Some(moved);
            }
        }
    }
    None
}
