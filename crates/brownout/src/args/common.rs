//! Options that mean the same to every command that has them.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use brownout_base::Seed;
use brownout_report::{Error, Outputs, RunOptions};
use clap::Args;

#[derive(Debug, Args)]
#[command(next_help_heading = "Reports")]
pub(crate) struct Reports {
    /// Write the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the report as one page of HTML
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Fail if there is a warning
    #[arg(long)]
    deny_warnings: bool,
}

impl Reports {
    pub(crate) fn into_options(self, command: &str) -> RunOptions {
        let identities = [
            ("brownout", env!("CARGO_PKG_VERSION").to_owned()),
            ("kernel", brownout_sys::kernel_release()),
        ];
        RunOptions {
            command: command.to_owned(),
            arguments: std::env::args_os()
                .map(|word| word.to_string_lossy().into_owned())
                .collect(),
            identities: identities
                .into_iter()
                .map(|(name, version)| (name.to_owned(), version))
                .collect(),
            deny_warnings: self.deny_warnings,
            outputs: Outputs { json: self.json, junit: self.junit, html: self.html },
            ..RunOptions::default()
        }
    }
}

#[derive(Debug, Args)]
pub(crate) struct Jobs {
    /// How much to run at once [default: by the number of cores]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
}

impl Jobs {
    pub(crate) fn or(self, usual: NonZeroUsize) -> NonZeroUsize {
        self.jobs.and_then(|jobs| NonZeroUsize::new(jobs.into())).unwrap_or(usual)
    }

    pub(crate) fn or_cores(self) -> NonZeroUsize {
        self.or(cores())
    }
}

#[derive(Debug, Args)]
pub(crate) struct Scratch {
    /// Where to make scratch space [default: $TMPDIR or /tmp]
    #[arg(long, value_name = "DIR")]
    pub(crate) scratch: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct Selecting {
    /// Take only what one of these matches
    #[arg(long, value_name = "GLOB,..", value_parser = globs)]
    include: Vec<Globs>,
    /// Leave out what one of these matches, even if it is included
    #[arg(long, value_name = "GLOB,..", value_parser = globs)]
    exclude: Vec<Globs>,
}

impl Selecting {
    pub(crate) fn include(&self) -> Globs {
        self.include.concat()
    }

    pub(crate) fn exclude(&self) -> Globs {
        self.exclude.concat()
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Exploring")]
pub(crate) struct Effort {
    /// What decides every random choice [default: a new one, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    jobs: Jobs,
}

impl Effort {
    /// Takes `seed`, if there is one, unless the user has given another.
    pub(crate) fn or_seed(self, seed: Option<Seed>) -> Self {
        Self { seed: self.seed.or(seed.map(|seed| seed.0)), ..self }
    }

    pub(crate) fn resolve(self) -> Result<(Seed, NonZeroUsize), Error> {
        self.resolve_with(cores())
    }

    /// For a command that runs `usual` jobs.
    pub(crate) fn resolve_with(self, usual: NonZeroUsize) -> Result<(Seed, NonZeroUsize), Error> {
        Ok((seed(self.seed)?, self.jobs.or(usual)))
    }
}

#[derive(Debug, Args)]
pub(crate) struct Keeping {
    #[command(flatten)]
    reports: Reports,
    /// Keep sealed evidence in this new directory [default: only for findings, in ~/.cache/brownout]
    #[arg(long, value_name = "DIR", help_heading = "Reports")]
    evidence: Option<PathBuf>,
    /// A TOML file of known failures, each with its reason
    #[arg(long, value_name = "FILE", help_heading = "Reports")]
    expect: Option<PathBuf>,
}

impl Keeping {
    pub(crate) fn evidence(&self) -> Option<&Path> {
        self.evidence.as_deref()
    }

    pub(crate) fn into_options(self, command: &str, seed: Option<Seed>) -> RunOptions {
        RunOptions {
            seed,
            evidence: self.evidence,
            expect: self.expect,
            ..self.reports.into_options(command)
        }
    }
}

/// The value of one argument. Spelt out, clap would take it for a list of arguments.
pub(crate) type Globs = Vec<String>;

/// Splits `text` at the commas that are not escaped, nor in a glob's braces or brackets.
pub(crate) fn globs(text: &str) -> Result<Globs, String> {
    let (mut depth, mut is_in_class, mut is_escaped) = (0, false, false);
    let splits = |letter: char| {
        match letter {
            _ if std::mem::take(&mut is_escaped) => {}
            _ if is_in_class => is_in_class = letter != ']',
            '\\' => is_escaped = true,
            '[' => is_in_class = true,
            '{' => depth += 1,
            '}' => depth -= 1,
            _ => return letter == ',' && depth == 0,
        }
        false
    };
    let globs: Globs = text.split(splits).map(|glob| glob.trim().to_owned()).collect();
    if globs.iter().any(String::is_empty) { Err("a glob is empty".to_owned()) } else { Ok(globs) }
}

/// The one that was `given`, or else a new one. In a guest, the host has chosen it.
pub(crate) fn seed(given: Option<u64>) -> Result<Seed, Error> {
    given.map(Seed).or_else(brownout_vm::relayed_seed).map_or_else(brownout_report::fresh_seed, Ok)
}

pub(crate) fn cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_that_belongs_to_a_glob_does_not_end_it() {
        assert_eq!(globs(r"a\,b, c[,{]d,{e,f}").unwrap(), [r"a\,b", "c[,{]d", "{e,f}"]);
    }
}
