//! Runs pjdfstest's files, each in a directory of its own.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_block::KernelLog;
use brownout_process::{Job, Keeper, KeeperError};
use brownout_report::{Progress, Run};
use brownout_sys::{Ending, Isolation};

use super::checkout::TestFile;
use super::sharing::Line;
use super::summary::Summary;
use super::tap::{Outcome, Tap};
use crate::protocol::{Ground, Request, Sickness};
use crate::remote::Remote;
use crate::site::{Premises, Recovery, Site, unguessable};
use crate::{Error, PjdfstestOptions};

/// For brownout's own calls on the filesystem.
pub(super) const CALL_LIMIT: Duration = Duration::from_secs(20);
const MOST_WRECKS: u32 = 8;
/// In the directory `$1` runs the rest, with its TAP in the file `$2` and its status in `$3`.
const LAUNCH: &str = r#"cd "$1" || exit; tap=$2 status=$3; shift 3; umask 022; { "$@"; echo $? >"$status"; } | head -c 16777216 >"$tap""#;

/// How one file went.
struct Ran<'a> {
    file: &'a TestFile,
    outcome: Outcome,
    /// All that it printed.
    output: String,
    /// What was wrong with the filesystem afterwards.
    sickness: Option<String>,
    /// Whether other files ran at the same time.
    had_company: bool,
    /// Whether it failed then, and not alone.
    is_disturbed: bool,
    /// Whether it hung, or the filesystem stopped working for a while.
    has_stalled: bool,
}

/// Why no more could be run, and what was left.
type Halt<'a> = (String, Vec<&'a TestFile>);

/// Runs one file at a time.
struct Runner<'a> {
    ground: &'a Ground,
    premises: &'a Premises,
    options: &'a PjdfstestOptions,
    remote: Remote,
}

/// Hears of each file as it ends.
type Heard<'a> = &'a (dyn Fn(&Ran<'_>) + Sync);

impl Ran<'_> {
    fn line(&self) -> Line {
        Line {
            id: self.file.id.clone(),
            outcome: self.outcome.clone(),
            is_disturbed: self.is_disturbed,
            is_grave: self.has_stalled || self.sickness.is_some(),
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.outcome, Outcome::Failed { .. })
    }
}

impl Runner<'_> {
    fn run<'a>(&mut self, file: &'a TestFile) -> Result<Ran<'a>, Error> {
        let name = unguessable().map_err(Error::Worker)?;
        let dir =
            Path::new(&self.ground.yard).join(format!("{}-{name}", file.id.replace('/', "-")));
        let made = self.remote.ask::<Result<(), String>>(&Request::MakeDir(dir.clone().into()))?;
        if let Err(cause) = made.unwrap_or_else(|lapse| Err(lapse.to_string())) {
            let sickness = format!("making a directory failed: {cause}");
            return Ok(Ran {
                file,
                outcome: Outcome::Unjudged(sickness.clone()),
                output: String::new(),
                sickness: Some(sickness),
                had_company: false,
                is_disturbed: false,
                has_stalled: false,
            });
        }
        let [tap, status] = ["tap", "status"]
            .map(|kind| self.premises.scratch.path().join(format!("{name}.{kind}")));
        [&tap, &status]
            .into_iter()
            .try_for_each(|path| fs::write(path, ""))
            .map_err(Error::Scratch)?;
        let head = ["sh", "-c", LAUNCH, "sh"]
            .map(OsString::from)
            .into_iter()
            .chain([&dir, &tap, &status].map(OsString::from));
        let argv = head
            .chain(file.interpreter.iter().map(OsString::from))
            .chain([file.path.clone().into()])
            .collect();
        let job = Job {
            argv,
            cwd: "/".into(),
            env: Vec::new(),
            limit: self.options.timeout,
            spare_descendants: false,
        };
        let (ending, stderr) = match Keeper::start(&Isolation {
            joins: self.premises.namespaces(),
            ..Isolation::default()
        })?
        .run(&job)
        {
            Ok(outcome) => (outcome.ending, outcome.output),
            Err(KeeperError::Stuck) => (Ending::TimedOut(job.limit), String::new()),
            Err(error) => return Err(error.into()),
        };
        let read = |path: &PathBuf| {
            fs::read(path)
                .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
                .map_err(Error::Scratch)
        };
        let (text, ending) = (
            read(&tap)?,
            read(&status)?
                .trim()
                .parse()
                .ok()
                .filter(|_| ending.is_success())
                .map_or(ending, Ending::Exited),
        );
        let outcome = Tap::read(&text).outcome((!ending.is_success()).then(|| ending.to_string()));
        let examined = self.remote.ask::<Option<Sickness>>(&Request::Examine(self.ground))?;
        let sickness = examined.map_or_else(
            |lapse| Some(lapse.to_string()),
            |sickness| sickness.map(|sickness| sickness.what),
        );
        if sickness.is_none() && !self.premises.place.keep {
            // What cannot be removed now is reported when the sandbox cannot.
            drop(self.remote.ask::<Result<(), String>>(&Request::Remove(dir.into()))?);
        }
        Ok(Ran {
            file,
            outcome,
            output: format!("{} ..\n{text}{stderr}\n", file.id),
            sickness,
            had_company: false,
            is_disturbed: false,
            has_stalled: matches!(ending, Ending::TimedOut(_)),
        })
    }
}

/// Runs files from `queue`, `width` at once, until there are none or one finds the filesystem not working.
fn run_some<'a>(
    site: &Site,
    queue: &mut VecDeque<&'a TestFile>,
    width: usize,
    options: &PjdfstestOptions,
    heard: Heard<'_>,
) -> Result<Vec<Ran<'a>>, Error> {
    let shared = Mutex::new((queue, Vec::<Ran<'a>>::new()));
    let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || {
        Some(lock())
            .filter(|shared| shared.1.iter().all(|ran| ran.sickness.is_none()))
            .and_then(|mut shared| shared.0.pop_front())
    };
    let work = || {
        let mut runner = Runner {
            ground: &site.ground,
            premises: &site.premises,
            options,
            remote: site.premises.hire(),
        };
        while let Some(file) = next() {
            let ran = runner.run(file)?;
            heard(&ran);
            lock().1.push(Ran { had_company: width > 1, ..ran });
        }
        Ok::<(), Error>(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..width).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    Ok(std::mem::take(&mut lock().1))
}

/// Runs `files`, `jobs` at once where that is safe, and goes on after a wreck if it can.
fn run_through<'a>(
    site: &mut Site,
    files: Vec<&'a TestFile>,
    jobs: usize,
    options: &PjdfstestOptions,
    done: &mut Vec<Ran<'a>>,
    heard: Heard<'_>,
) -> Result<Option<Halt<'a>>, Error> {
    let (mut alone, mut together): (VecDeque<&TestFile>, VecDeque<&TestFile>) =
        files.into_iter().partition(|file| file.must_run_alone || jobs == 1);
    together.make_contiguous().sort_by_key(|file| std::cmp::Reverse(file.sleeps));
    alone.make_contiguous().sort_by_key(|file| file.must_run_alone);
    let mut wrecks = 0;
    while !(alone.is_empty() && together.is_empty()) {
        let (queue, width) =
            if together.is_empty() { (&mut alone, 1) } else { (&mut together, jobs) };
        let (mut suspects, well): (Vec<Ran<'a>>, Vec<Ran<'a>>) =
            run_some(site, queue, width, options, heard)?
                .into_iter()
                .partition(|ran| ran.sickness.is_some());
        done.extend(well);
        let names =
            suspects.iter().map(|ran| ran.file.id.as_str()).collect::<Vec<&str>>().join(" or ");
        let Some(sickness) = suspects.first().and_then(|ran| ran.sickness.clone()) else {
            continue;
        };
        let last_words = site.last_words();
        let recovery = site.recover()?;
        if recovery == Recovery::Well && width > 1 {
            // It has passed off, so these are judged like any other failure in company.
            let failed = |ran: Ran<'a>| Ran {
                outcome: Outcome::Failed { why: sickness.clone(), lines: Vec::new(), tests: 0 },
                sickness: None,
                has_stalled: true,
                ..ran
            };
            done.extend(suspects.into_iter().map(failed));
            continue;
        }
        wrecks += 1;
        let can_go_on = recovery != Recovery::Wrecked && wrecks < MOST_WRECKS;
        // The first to end is blamed, since the cause may need company. The rest are tried again, alone.
        let mut first = suspects.remove(0);
        let (why, lines, tests) = if let Outcome::Failed { why, lines, tests } = first.outcome {
            (format!("{why}; "), lines, tests)
        } else {
            Default::default()
        };
        let lines = lines
            .into_iter()
            .chain(last_words.lines().map(|line| format!("daemon: {line}")))
            .collect();
        let during = if suspects.is_empty() { String::new() } else { format!(" during {names}") };
        first.outcome = Outcome::Failed {
            why: format!("{why}the filesystem stopped working{during}: {sickness}"),
            lines,
            tests,
        };
        done.push(first);
        suspects.into_iter().for_each(|ran| alone.push_front(ran.file));
        if !can_go_on {
            let reason = format!(
                "the filesystem stopped working during {names}. Mount it again, and --exclude that"
            );
            return Ok(Some((reason, alone.into_iter().chain(together).collect())));
        }
    }
    Ok(None)
}

/// Runs each unexpected failure again alone, to tell the user whether it needs concurrent callers.
/// It is a failure either way.
fn confirm<'a>(
    site: &mut Site,
    options: &PjdfstestOptions,
    done: &mut Vec<Ran<'a>>,
    summary: &Summary<'_>,
    progress: &Progress,
) -> Result<Option<Halt<'a>>, Error> {
    let is_in_doubt = |ran: &&Ran<'_>| {
        ran.had_company
            && ran.sickness.is_none()
            && ran.has_failed()
            && !summary.is_in_a_manifest(&ran.file.id)
    };
    let (files, mut again): (Vec<&TestFile>, _) =
        (done.iter().filter(is_in_doubt).map(|ran| ran.file).collect(), Vec::new());
    progress.set_left(files.len() as u64);
    let halt = run_through(site, files, 1, options, &mut again, &|_| progress.advance())?;
    for second in again {
        let Some(first) = done.iter_mut().find(|ran| ran.file.id == second.file.id) else {
            continue;
        };
        if second.has_failed() {
            *first = second;
        } else {
            first.is_disturbed = matches!(second.outcome, Outcome::Passed(_));
            first.output += &format!("alone: {}", second.output);
        }
    }
    // What was not run again keeps its first result.
    Ok(halt.map(|(reason, _)| (reason, Vec::new())))
}

pub(super) fn run_all(
    site: &mut Site,
    files: Vec<&TestFile>,
    options: &PjdfstestOptions,
    kernel: &Mutex<KernelLog>,
    summary: &mut Summary<'_>,
    run: &Run,
) -> Result<(), Error> {
    let (mut done, progress) = (Vec::new(), run.progress("files", Some(files.len() as u64)));
    // A pass is final. What a failure comes to is known at the end.
    let manifests = summary.manifests;
    let heard = |ran: &Ran<'_>| {
        // A resumed run may not see these again, and must still report them.
        if let Some(check) = kernel.lock().unwrap_or_else(PoisonError::into_inner).alarm() {
            run.keep_ahead(check);
        }
        if let Outcome::Failed { why, .. } = &ran.outcome
            && manifests.claim(&ran.file.id).is_none()
        {
            let id = &ran.file.id;
            run.keep_ahead(Check::new(id, Status::Fail, format!("{id}: {why}")));
        }
        if ran.sickness.is_none() && matches!(ran.outcome, Outcome::Passed(_) | Outcome::Skipped(_))
        {
            run.keep_result(&ran.line());
        }
        progress.advance();
    };
    let mut halt = run_through(site, files, options.jobs.get(), options, &mut done, &heard);
    if matches!(halt, Ok(None)) {
        halt = confirm(site, options, &mut done, summary, &progress);
    }
    drop(progress);
    done.sort_by_key(|ran| &ran.file.id);
    let unexpected: Vec<&TestFile> = done
        .iter()
        .filter(|ran| ran.has_failed() && !summary.is_in_a_manifest(&ran.file.id))
        .map(|ran| ran.file)
        .collect();
    let log: String = done.iter().map(|ran| ran.output.as_str()).collect();
    for line in done.iter().map(Ran::line) {
        run.keep_result(&line);
        summary.take_line(line);
    }
    if site.premises.place.keep || run.has_evidence() || !unexpected.is_empty() {
        summary.head("test log", save(run, "tap.log", &log)?.display());
    }
    if let Some((reason, rest)) = halt?.filter(|(_, rest)| !rest.is_empty()) {
        rest.iter().for_each(|file| summary.block(&file.id, &reason));
        run.check(Check::new(
            "run/cut-short",
            Status::CouldNotRun,
            format!("{} files were not run: {reason}", rest.len()),
        ));
    }
    if options.reruns && !unexpected.is_empty() && !site.premises.is_wrecked {
        let progress = run.progress("files again", Some(unexpected.len() as u64));
        let again = run_some(site, &mut unexpected.into(), 1, options, &|_| progress.advance())?;
        drop(progress);
        site.premises.is_wrecked |= again.iter().any(|ran| ran.sickness.is_some());
        summary.head(
            "rerun log",
            save(
                run,
                "rerun-verbose.log",
                &again.iter().map(|ran| ran.output.as_str()).collect::<String>(),
            )?
            .display(),
        );
        let passed: Vec<&str> = again
            .iter()
            .filter(|ran| matches!(ran.outcome, Outcome::Passed(_)))
            .map(|ran| ran.file.id.as_str())
            .collect();
        if !passed.is_empty() {
            summary.head("passed alone", passed.join(", "));
        }
    }
    Ok(())
}

fn save(run: &Run, name: &str, text: &str) -> Result<PathBuf, Error> {
    let path = run.evidence_dir()?.join(name);
    // An interrupted run may have left its own.
    let file = fs::File::options().create(true).append(true).open(&path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|cause| Error::Write { path: path.clone(), cause })?;
    Ok(path)
}
