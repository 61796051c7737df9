//! `brownout lint`: finds Rust code that takes a failed observation for a fact.
//!
//! It has no types to go by. It follows what a name was bound to within a function, and stays
//! silent where it cannot tell that a value came from the filesystem.

mod exceptions;
mod files;
mod finding;
mod meaning;
mod nesting;
mod outcome;
mod sarif;
mod source;
mod visitor;

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use brownout_base::{Check, Status, WarningKind};
use brownout_process::KeeperError;
use brownout_report::Run;
use brownout_sys::interrupt;

use self::files::Source;
use self::finding::{Finding, Rule};
use self::source::Linted;
use crate::{Error, counted};

/// It is touched only as deep as the code nests, which [`nesting`] bounds.
const STACK_BYTES: usize = 1 << 30;

/// One fault of each kind, which every run must find.
const CONTROL: &str = "fn control(path: &Path, file: &File) {
    path.exists();
    fs::metadata(path).is_ok();
    match fs::metadata(path) { Ok(_) => true, Err(_) => false };
    fs::read_dir(path)?.flatten();
    let _ = file.sync_all();
}";

/// What `brownout lint` was asked for.
#[derive(Debug)]
pub struct LintOptions {
    /// Files, and directories to search.
    pub paths: Vec<PathBuf>,
    /// A configuration other than the usual one.
    pub config: Option<PathBuf>,
    /// Globs of the only files to read.
    pub include: Vec<String>,
    /// Globs of files to leave.
    pub exclude: Vec<String>,
    /// Where to write the findings as SARIF.
    pub sarif: Option<PathBuf>,
    /// How many files are read at once.
    pub jobs: NonZeroUsize,
}

/// Runs `brownout lint`.
pub fn lint(options: &LintOptions, run: &Run) -> Result<(), Error> {
    let started = Instant::now();
    // First, so that what an earlier run left is never taken for this one's.
    options
        .sarif
        .iter()
        .try_for_each(|path| sarif::write(path, &[], &["the run did not finish".to_owned()]))?;
    let control =
        source::lint(CONTROL, "control".as_ref()).map_or(Vec::new(), |linted| linted.findings);
    if let Some(rule) =
        Rule::OF_CODE.iter().find(|&&rule| !control.iter().any(|finding| finding.rule == rule))
    {
        return Err(Error::Blind(format!(
            "planted a fault for {}, which was not found",
            rule.name()
        )));
    }
    let listing = files::list(options)?;
    let results = lint_all(&listing.sources, options.jobs)?;
    let test_files = files::of_tests(&listing.sources, &results);
    let (mut findings, mut unjudged, mut seen) = (Vec::new(), listing.unreadable, HashMap::new());
    let (mut linted_files, mut lines, mut excused) = (0, 0, 0);
    for (Source { path, real, .. }, result) in listing.sources.iter().zip(results) {
        match result {
            _ if test_files.contains(real) => {}
            Err(why) => unjudged.push((path.clone(), why)),
            Ok(linted) => {
                (linted_files, lines, excused) =
                    (linted_files + 1, lines + linted.lines, excused + linted.excused);
                linted.findings.iter().for_each(|finding| run.check(check_of(finding, &mut seen)));
                findings.extend(linted.findings);
            }
        }
    }
    for (path, why) in &unjudged {
        run.check(Check::new(format!("lint/unread/{}", path.display()), Status::CouldNotRun, why));
    }
    if linted_files == 0 && unjudged.is_empty() {
        let paths: Vec<String> = options.paths.iter().map(|path| format!("{path:?}")).collect();
        return Err(Error::NothingToLint(paths.join(", ")));
    }
    let failures = findings.iter().filter(|finding| finding.rule.status() == Status::Fail).count();
    let summary = format!(
        "{} in {} of {}",
        counted(failures, "finding"),
        counted(lines, "line"),
        counted(linted_files, "file")
    );
    match failures + unjudged.len() {
        0 => run.check(Check::new("lint/files", Status::Pass, summary)),
        _ => run.note("summary", summary),
    }
    let spared = [
        (excused, "finding", "with an exception"),
        (test_files.len() + listing.tests, "file", "of tests"),
        (listing.out_of_scope, "file", "out of scope"),
    ];
    let spared: Vec<String> = spared
        .iter()
        .filter(|(count, ..)| *count > 0)
        .map(|&(count, noun, why)| format!("{} {why}", counted(count, noun)))
        .collect();
    if !spared.is_empty() {
        run.note("spared", spared.join(", "));
    }
    let counts = [
        ("files_count", linted_files),
        ("lines_count", lines),
        ("findings_count", failures),
        ("exceptions_count", excused),
    ];
    counts.into_iter().for_each(|(name, count)| run.count(name, count as u64));
    run.count("lint_ns", started.elapsed().as_nanos() as u64);
    let reasons: Vec<String> = unjudged.into_iter().map(|(_, why)| why).collect();
    options.sarif.iter().try_for_each(|path| sarif::write(path, &findings, &reasons))
}

/// An id names no line, so that it outlasts edits elsewhere in the file.
fn check_of(finding: &Finding, seen: &mut HashMap<String, usize>) -> Check {
    let mut id =
        format!("lint/{}/{}/{}", finding.rule.name(), finding.path.display(), finding.function);
    let times = seen.entry(id.clone()).or_default();
    *times += 1;
    id.extend((*times > 1).then(|| format!("/{times}")));
    let mut check = Check::new(
        id,
        finding.rule.status(),
        format!("{}:{}: {}", finding.path.display(), finding.start.line, finding.message),
    );
    check.detail.excerpt = finding.rendered.lines().map(str::to_owned).collect();
    if check.status == Status::Warn { check.into_warning(WarningKind::StaleEntry) } else { check }
}

/// The result for each of `sources`, in their order.
fn lint_all(sources: &[Source], jobs: NonZeroUsize) -> Result<Vec<Result<Linted, String>>, Error> {
    let queue = Mutex::new(sources.iter().enumerate());
    let next = || queue.lock().ok()?.next().filter(|_| !interrupt::requested());
    let work = || -> Vec<_> {
        std::iter::from_fn(next)
            .map(|(at, source)| (at, source::read_and_lint(&source.path)))
            .collect()
    };
    let mut results = std::thread::scope(|scope| -> Result<Vec<_>, Error> {
        let start = |_| {
            std::thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, work)
                .map_err(Error::Thread)
        };
        let workers: Vec<_> =
            (0..jobs.get().min(sources.len())).map(start).collect::<Result<_, _>>()?;
        Ok(workers
            .into_iter()
            .flat_map(|worker| {
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect())
    })?;
    if results.len() < sources.len() {
        return Err(KeeperError::Interrupted.into());
    }
    results.sort_by_key(|&(at, _)| at);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

type Paths = HashSet<PathBuf>;

/// `path` as users see it.
fn plain(path: &Path) -> PathBuf {
    path.strip_prefix(".").unwrap_or(path).to_owned()
}
