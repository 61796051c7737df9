//! Implements `brownout lint`, which finds Rust code that treats an I/O error as a fact, such as
//! "the file does not exist".
//!
//! The lint has no type information. It tracks what each name was bound to within a function, and
//! stays silent where it cannot tell that a value came from the filesystem.

mod exceptions;
mod files;
mod finding;
mod handling;
mod infer;
mod nesting;
mod sarif;
mod source;
mod visitor;

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use brownout_base::{Check, Status, ThreadPool, WarningKind, pluralize};
use brownout_process::ReaperError;
use brownout_report::Run;
use brownout_sys::interrupt;

use self::files::LintFile;
use self::finding::{LintFinding, LintRule};
use self::source::FileLintResult;
use crate::Error;

/// The stack size of each lint thread. Only as much is touched as the code nests, and [`nesting`]
/// bounds that.
const STACK_BYTES: usize = 1 << 30;

/// The lint's control: code with one violation of each rule, all of which every run must find.
const CONTROL: &str = "fn control(path: &Path, file: &File) {
    path.exists();
    fs::metadata(path).is_ok();
    match fs::metadata(path) { Ok(_) => true, Err(_) => false };
    fs::read_dir(path)?.flatten();
    let _ = file.sync_all();
}";

/// The options of `brownout lint`.
#[derive(Debug)]
pub struct LintOptions {
    /// The Rust files to lint, and the directories to search for more.
    pub paths: Vec<PathBuf>,
    /// The configuration file, if it is not `brownout.toml` in the current directory.
    pub config: Option<PathBuf>,
    /// If not empty, only the files that match these globs are linted.
    pub include: Vec<String>,
    /// The files that match these globs are not linted.
    pub exclude: Vec<String>,
    /// Where to write the findings as SARIF.
    pub sarif: Option<PathBuf>,
    /// How many files are linted in parallel.
    pub jobs: NonZeroUsize,
}

/// Runs `brownout lint`.
pub fn lint(options: &LintOptions, run: &Run) -> Result<(), Error> {
    let started = Instant::now();
    // Overwrite the SARIF file first, so that an earlier run's results are never mistaken for this
    // run's.
    if let Some(path) = &options.sarif {
        sarif::write(path, &[], &["the run did not finish".to_owned()])?;
    }
    let control =
        source::lint(CONTROL, "control".as_ref()).map_or(Vec::new(), |linted| linted.findings);
    for rule in LintRule::CODE_RULES {
        if !control.iter().any(|finding| finding.rule == rule) {
            let rule = rule.name();
            let problem =
                format!("planted a violation of the rule {rule}, which the lint did not find");
            return Err(Error::ControlDidNotFail(problem));
        }
    }
    let listing = files::list(options)?;
    let results = lint_all(&listing.sources, options.jobs)?;
    let test_files = files::test_only_files(&listing.sources, &results);
    let mut findings = Vec::new();
    let mut unlinted = listing.unreadable;
    let mut id_counts = HashMap::new();
    let (mut linted_files, mut lines, mut suppressed) = (0, 0, 0);
    for (LintFile { path, canonical, .. }, result) in listing.sources.iter().zip(results) {
        match result {
            _ if test_files.contains(canonical) => {}
            Err(why) => unlinted.push((path.clone(), why)),
            Ok(linted) => {
                linted_files += 1;
                lines += linted.lines;
                suppressed += linted.suppressed;
                for finding in &linted.findings {
                    run.check(finding_check(finding, &mut id_counts));
                }
                findings.extend(linted.findings);
            }
        }
    }
    for (path, why) in &unlinted {
        run.check(Check::new(format!("lint/unread/{}", path.display()), Status::CouldNotRun, why));
    }
    if linted_files == 0 && unlinted.is_empty() {
        let paths: Vec<String> = options.paths.iter().map(|path| format!("{path:?}")).collect();
        return Err(Error::NothingToLint(paths.join(", ")));
    }
    let failures = findings.iter().filter(|finding| finding.rule.status() == Status::Fail).count();
    let found = pluralize(failures, "finding");
    let summary =
        format!("{found} in {} of {}", pluralize(lines, "line"), pluralize(linted_files, "file"));
    match failures + unlinted.len() {
        0 => run.check(Check::new("lint/files", Status::Pass, summary)),
        _ => run.note("summary", summary),
    }
    let skipped = [
        (suppressed, "finding", "with an exception"),
        (test_files.len() + listing.tests, "file", "of tests"),
        (listing.out_of_scope, "file", "out of scope"),
    ];
    let skipped: Vec<String> = skipped
        .iter()
        .filter(|(count, ..)| *count > 0)
        .map(|&(count, noun, why)| format!("{} {why}", pluralize(count, noun)))
        .collect();
    if !skipped.is_empty() {
        run.note("spared", skipped.join(", "));
    }
    run.count("files_count", linted_files as u64);
    run.count("lines_count", lines as u64);
    run.count("findings_count", failures as u64);
    run.count("exceptions_count", suppressed as u64);
    run.count("lint_ns", started.elapsed().as_nanos() as u64);
    let reasons: Vec<String> = unlinted.into_iter().map(|(_, why)| why).collect();
    match &options.sarif {
        Some(path) => sarif::write(path, &findings, &reasons),
        None => Ok(()),
    }
}

/// Converts a finding into a check. The id has no line number, so it survives edits elsewhere in
/// the file.
fn finding_check(finding: &LintFinding, id_counts: &mut HashMap<String, usize>) -> Check {
    let mut id =
        format!("lint/{}/{}/{}", finding.rule.name(), finding.path.display(), finding.function);
    let occurrence = id_counts.entry(id.clone()).or_default();
    *occurrence += 1;
    if *occurrence > 1 {
        id += &format!("/{occurrence}");
    }
    let message = format!("{}:{}: {}", finding.path.display(), finding.start.line, finding.message);
    let mut check = Check::new(id, finding.rule.status(), message);
    check.detail.excerpt = finding.rendered.lines().map(str::to_owned).collect();
    check.with_warning_kind(WarningKind::StaleEntry)
}

/// Lints `sources` on `jobs` threads, and returns the results in the same order.
fn lint_all(
    sources: &[LintFile],
    jobs: NonZeroUsize,
) -> Result<Vec<Result<FileLintResult, String>>, Error> {
    let mut workers = vec![(); jobs.get().min(sources.len())];
    let lint = |(): &mut (), file: &LintFile| source::read_and_lint(&file.path);
    let pool = ThreadPool::new(&mut workers).with_stack_bytes(STACK_BYTES);
    let results =
        pool.map_until(sources, lint, |_| interrupt::is_requested()).map_err(Error::Thread)?;
    if results.len() < sources.len() { Err(ReaperError::Interrupted.into()) } else { Ok(results) }
}

type PathSet = HashSet<PathBuf>;

/// Removes a leading `./` from `path`, for display.
fn display_path(path: &Path) -> PathBuf {
    path.strip_prefix(".").unwrap_or(path).to_owned()
}
