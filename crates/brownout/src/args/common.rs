//! Groups of options that several commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use brownout_base::Seed;
use brownout_report::{Error, ReportPaths, RunOptions};
use clap::Args;

#[derive(Debug, Args)]
#[command(next_help_heading = "Reports")]
pub(crate) struct ReportArgs {
    /// Write the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the report as a self-contained HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Treat warnings as failures
    #[arg(long)]
    deny_warnings: bool,
}

impl ReportArgs {
    pub(crate) fn into_options(self, command: &str) -> RunOptions {
        let identities = [
            ("brownout".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
            ("kernel".to_owned(), brownout_sys::kernel_release()),
        ];
        RunOptions {
            command: command.to_owned(),
            arguments: std::env::args_os().map(|word| word.to_string_lossy().into()).collect(),
            identities: identities.into(),
            deny_warnings: self.deny_warnings,
            outputs: ReportPaths { json: self.json, junit: self.junit, html: self.html },
            ..RunOptions::default()
        }
    }
}

#[derive(Debug, Args)]
pub(crate) struct JobsArg {
    /// Number of parallel jobs [default: based on the number of cores]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
}

impl JobsArg {
    pub(crate) fn or(self, default_jobs: NonZeroUsize) -> NonZeroUsize {
        self.jobs.and_then(|jobs| NonZeroUsize::new(jobs.into())).unwrap_or(default_jobs)
    }

    pub(crate) fn or_cores(self) -> NonZeroUsize {
        self.or(cores())
    }
}

#[derive(Debug, Args)]
pub(crate) struct ScratchArg {
    /// Directory in which to create scratch space [default: $TMPDIR or /tmp]
    #[arg(long, value_name = "DIR")]
    pub(crate) scratch: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct FilterArgs {
    /// Select only the tests, gates or rules whose names match one of these globs
    #[arg(long, value_name = "GLOB,..", value_parser = parse_globs)]
    include: Vec<GlobsArg>,
    /// Skip whatever matches one of these globs, even if --include matches it too
    #[arg(long, value_name = "GLOB,..", value_parser = parse_globs)]
    exclude: Vec<GlobsArg>,
}

impl FilterArgs {
    pub(crate) fn include(&self) -> GlobsArg {
        self.include.concat()
    }

    pub(crate) fn exclude(&self) -> GlobsArg {
        self.exclude.concat()
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Exploring")]
pub(crate) struct SeedAndJobsArgs {
    /// Seed for every random choice [default: a new seed, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    jobs: JobsArg,
}

impl SeedAndJobsArgs {
    /// Returns the seed and the number of jobs, with the defaults `seed` and `jobs`.
    pub(crate) fn resolve(
        self,
        seed: Option<Seed>,
        jobs: NonZeroUsize,
    ) -> Result<(Seed, NonZeroUsize), Error> {
        Ok((seed_or_random(self.seed.map(Seed).or(seed))?, self.jobs.or(jobs)))
    }
}

#[derive(Debug, Args)]
pub(crate) struct EvidenceArgs {
    #[command(flatten)]
    reports: ReportArgs,
    /// Keep sealed evidence in this new directory [default: only for findings, in ~/.cache/brownout]
    #[arg(long, value_name = "DIR", help_heading = "Reports")]
    pub(super) evidence: Option<PathBuf>,
    /// TOML file of known failures to excuse, each with a reason
    #[arg(long, value_name = "FILE", help_heading = "Reports")]
    expect: Option<PathBuf>,
}

impl EvidenceArgs {
    pub(crate) fn into_options(self, command: &str, seed: Option<Seed>) -> RunOptions {
        let Self { reports, evidence, expect } = self;
        RunOptions { seed, evidence, expect, ..reports.into_options(command) }
    }
}

/// The globs in one argument. This is an alias because clap treats a literal `Vec` as repeated
/// arguments.
pub(crate) type GlobsArg = Vec<String>;

/// Splits `text` at commas, except those that are escaped or inside a glob's braces or brackets.
pub(crate) fn parse_globs(text: &str) -> Result<GlobsArg, String> {
    let (mut depth, mut is_in_class, mut is_escaped) = (0, false, false);
    let splits = |character: char| {
        match character {
            _ if std::mem::take(&mut is_escaped) => {}
            _ if is_in_class => is_in_class = character != ']',
            '\\' => is_escaped = true,
            '[' => is_in_class = true,
            '{' => depth += 1,
            '}' => depth -= 1,
            _ => return character == ',' && depth == 0,
        }
        false
    };
    let globs: GlobsArg = text.split(splits).map(|glob| glob.trim().to_owned()).collect();
    if globs.iter().any(String::is_empty) { Err("a glob is empty".to_owned()) } else { Ok(globs) }
}

/// Returns the `given` seed, or else a random one. A child run takes its parent's seed.
pub(crate) fn seed_or_random(given: Option<Seed>) -> Result<Seed, Error> {
    given.or_else(brownout_report::inherited_seed).map_or_else(brownout_report::random_seed, Ok)
}

pub(crate) fn cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

pub(super) fn parse_percent(text: &str) -> Result<u8, String> {
    let number = text.trim().trim_end_matches('%').parse().ok().filter(|&percent| percent <= 100);
    number.ok_or_else(|| "expected a whole number from 0 to 100".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_that_belongs_to_a_glob_does_not_split_it() {
        assert_eq!(parse_globs(r"a\,b, c[,{]d,{e,f}").unwrap(), [r"a\,b", "c[,{]d", "{e,f}"]);
    }
}
