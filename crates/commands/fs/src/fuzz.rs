//! `fs fuzz`: gives a driver or a checker corrupted copies of a small seed image. It may refuse an
//! image or return errors, but must not crash or hang.

mod finding;
mod isolation;
mod mutation;
mod summary;

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brownout_base::{Check, Progress, Status, pluralize};
use brownout_block::{FsSpec, memory_file, read_image, shared_path, write_image};
use brownout_model::FileContent;
use brownout_process::Reaper;
use brownout_sys::IsolationConfig;
use brownout_vm::KernelReport;

use self::finding::SEED_IMAGE;
pub(crate) use self::finding::{SCHEMA, replay_plan};
pub use self::mutation::ByteMutation;
use self::mutation::{Mutator, format_mutations};
pub(crate) use self::summary::{FuzzResult, FuzzSummary};
use crate::agent::{AgentRequest, AgentResult};
use crate::agent_session::{AgentSession, FsContext};
use crate::sharding::StoredUnitResult;
use crate::{Error, FuzzTask};

/// The number of images that justifies starting another agent, and booting its guest.
const IMAGES_PER_AGENT: u64 = 100;

/// Generates corrupted images and tests them. It is shared by one thread per agent.
struct Fuzzer<'a> {
    context: &'a FsContext<'a>,
    task: &'a FuzzTask,
    request: AgentRequest,
    mutator: Mutator,
    progress: Progress,
    next: AtomicU64,
    end: u64,
    state: Mutex<FuzzState>,
}

/// The results of a fuzzing run so far.
#[derive(Default)]
struct FuzzState {
    summary: FuzzSummary,
    /// Each signature that has been reported, and whether it was an expected failure.
    reported: BTreeSet<(String, bool)>,
    seed_is_saved: bool,
}

/// The filesystem with the mount options for fuzzing. ext4 gets `errors=continue`, because an image
/// can request a panic on errors, and stopping at the first error would hide later bugs.
fn fuzzed_filesystem(context: &FsContext<'_>) -> FsSpec {
    let mut filesystem = context.plan.filesystem.clone();
    if context.description.is_ext() {
        filesystem.options.insert_str(0, "errors=continue,");
    }
    filesystem
}

pub(crate) fn fuzz(context: &FsContext<'_>, task: &FuzzTask) -> Result<(), Error> {
    let (description, run) = (&context.description, context.run);
    run.count("images_count", 0);
    let preconditions = [
        (
            context.guest.is_none() && !task.checker && !description.userspace,
            Error::NeedsKernel("fuzzing a kernel driver"),
        ),
        (
            task.checker && !description.has_checker(),
            Error::NothingToTest("--checker needs a `check` command in the description".to_owned()),
        ),
        (
            task.writes && !description.is_writable(),
            brownout_block::Error::ReadOnly(description.name.clone()).into(),
        ),
        (
            description.headers.is_empty(),
            Error::ControlFailed(
                "the description has no `headers`, so brownout cannot build an image that the driver must refuse. Add `headers`"
                    .to_owned(),
            ),
        ),
    ];
    preconditions
        .into_iter()
        .find(|(is_violated, _)| *is_violated)
        .map_or(Ok(()), |(_, error)| Err(error))?;
    let assignment = &context.plan.assignment;
    // A regenerated seed image differs slightly, so a resumed run uses the saved seed image.
    let kept = (!assignment.images.is_empty()).then(|| run.evidence_dir()).transpose()?;
    let from = kept.as_ref().map(|dir| dir.join(SEED_IMAGE)).or(task.from.clone());
    let task = &FuzzTask { from, ..task.clone() };
    let given = task
        .from
        .as_ref()
        .map(|path| File::open(path).and_then(|file| read_image(&file)).map_err(Error::file(path)));
    let mut image = given.transpose()?.unwrap_or_else(|| context.blank_image(0));
    image.set_size(image.size().max(1).next_multiple_of(4096));
    let mut session = AgentSession::new(context, vec![fuzzed_filesystem(context)], &image)?;
    let (seed, read) = run_controls(context, task, &mut session)?;
    let mutator = Mutator::new(seed, &read, context.plan.seed);
    let (all, preferred) = (mutator.nonzero_pages.len() as u64, mutator.metadata_pages.len());
    run.note(
        "seed image",
        format!(
            "{} with non-zero data, of which {preferred} hold metadata that is read",
            pluralize(all, "page")
        ),
    );
    // A random sample can miss a known bug, so no expectation is reported as stale.
    run.mark_prefix_not_run("fuzz/");
    let count = if task.index.is_some() || task.changes.is_some() { 1 } else { task.images };
    let first = task.index.unwrap_or(0);
    let own = (first..first + count).filter(|&index| assignment.is_pending(index)).count() as u64;
    let mut state = FuzzState { seed_is_saved: kept.is_some(), ..FuzzState::default() };
    assignment.images.iter().for_each(|&(index, result)| state.summary.add(index, result, &[]));
    let fuzzer = Fuzzer {
        context,
        task,
        request: if task.checker {
            AgentRequest::RunChecker
        } else {
            AgentRequest::Scan { writes: task.writes }
        },
        mutator,
        progress: run.progress("images", Some(own)),
        next: first.into(),
        end: first + count,
        state: state.into(),
    };
    if run.has_evidence() {
        fuzzer.save_seed()?;
    }
    if description.repair.is_some() && !fuzzer.accepts(&mut session, &fuzzer.build_image(&[])?)? {
        return Err(Error::Repair("it left an undamaged image unreadable".to_owned()));
    }
    let (agents, started) =
        (own.div_ceil(IMAGES_PER_AGENT).min(context.plan.jobs as u64), Instant::now());
    let result = std::thread::scope(|scope| {
        let other = || {
            fuzzer.run_worker(AgentSession::new(
                context,
                vec![fuzzed_filesystem(context)],
                &fuzzer.mutator.seed,
            )?)
        };
        let others: Vec<_> =
            (1..agents).map(|_| std::thread::Builder::new().spawn_scoped(scope, other)).collect();
        let joined =
            |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, Result<(), Error>>>| {
                thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
        let own = fuzzer.run_worker(session);
        others.into_iter().map(joined).fold(own, Result::and)
    });
    let kept = fuzzer.finish(started.elapsed(), result.is_ok());
    result.and(kept)
}

/// Runs the controls. Returns the seed image, and the offsets of the pages that were read from it.
fn run_controls(
    context: &FsContext<'_>,
    task: &FuzzTask,
    session: &mut AgentSession<'_>,
) -> Result<(FileContent, Vec<u64>), Error> {
    let expected = task
        .from
        .is_none()
        .then(|| session.require(AgentRequest::CreateSeed))
        .transpose()?
        .unwrap_or_default();
    let seed = session.content()?;
    if task.checker {
        let read = session.checker_control(&seed)?.unwrap_or_default().pages_read;
        return Ok((seed, read));
    }
    session.load(&seed)?;
    let scan = session.require(AgentRequest::Scan { writes: task.writes })?;
    let is_short = scan.names < expected.names.max(1) || scan.bytes < expected.bytes;
    let found = format!("{} and {} bytes", pluralize(scan.names, "name"), scan.bytes);
    if let Some(error) = scan.first_error.or(is_short.then(|| format!("a scan found only {found}")))
    {
        return Err(Error::ControlFailed(format!(
            "the undamaged seed image cannot be read in full: {error}"
        )));
    }
    let written = if task.writes { ", and accepts every write" } else { "" };
    context.run.check(Check::new(
        "control/seed",
        Status::Pass,
        format!("the undamaged seed image can be read in full ({found}){written}"),
    ));
    session.load(&context.description.with_corrupt_headers(&seed))?;
    // Some drivers check some headers only on a read-write mount.
    if session
        .run_control(AgentRequest::Scan { writes: context.description.is_writable() })?
        .is_ok()
    {
        return Err(Error::ControlFailed("an image whose headers are destroyed was mounted. Correct `headers` or `mount` in the description".to_owned()));
    }
    context.run.check(Check::new(
        "control/refusal",
        Status::Pass,
        "the driver refuses the seed image once its headers are destroyed",
    ));
    context.run.check(checksum_control(context, session, &seed)?);
    Ok((seed, scan.pages_read))
}

/// The control for checksums: the driver must refuse `seed` with one bit wrong in each header's
/// checksum. Destroyed headers are not enough, as even a check of the magic number refuses those.
fn checksum_control(
    context: &FsContext<'_>,
    session: &mut AgentSession<'_>,
    seed: &FileContent,
) -> Result<Check, Error> {
    let id = "control/checksum";
    let Some(damaged) = context.description.with_wrong_checksums(seed) else {
        let message = "header checksums are not tested: the description has no `checksums`, or the seed image was made without them";
        return Ok(Check::new(id, Status::not_run(false), message));
    };
    session.load(&damaged)?;
    if session
        .run_control(AgentRequest::Scan { writes: context.description.is_writable() })?
        .is_ok()
    {
        return Err(Error::ControlFailed("an image with a wrong checksum in each header was mounted. Make the driver verify them, or correct `checksums` in the description".to_owned()));
    }
    Ok(Check::new(
        id,
        Status::Pass,
        "the driver refuses the seed image once one bit of each header checksum is changed",
    ))
}

impl Fuzzer<'_> {
    fn state(&self) -> MutexGuard<'_, FuzzState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn mutations(&self, index: u64) -> Vec<ByteMutation> {
        self.task.changes.clone().unwrap_or_else(|| self.mutator.mutations(index))
    }

    /// Applies `mutations` to the seed image, then runs the description's `repair` command on it.
    fn build_image(&self, mutations: &[ByteMutation]) -> Result<FileContent, Error> {
        let mismatch = || {
            Error::Replay("the seed image does not match the finding's stored changes".to_owned())
        };
        let image = self.mutator.apply(mutations).ok_or_else(mismatch)?;
        let Some(script) = &self.context.description.repair else { return Ok(image) };
        let file = memory_file(0)?;
        write_image(&image, &file)?;
        let spec = brownout_process::CommandSpec {
            argv: ["sh", "-c", script].map(Into::into).into(),
            cwd: ".".into(),
            env: vec![
                ("BROWNOUT_DEVICE".into(), shared_path(&file).into()),
                ("BROWNOUT_CHANGES".into(), format_mutations(mutations).into()),
            ],
            timeout: self.context.plan.filesystem.limit,
            keep_daemons: false,
        };
        let result =
            Reaper::spawn(&IsolationConfig::default()).and_then(|mut reaper| reaper.run(&spec));
        let result = result.map_err(brownout_block::Error::from)?;
        if !result.exit.is_success() {
            return Err(Error::Repair(format!(
                "on the image with the changes {}, it {}: {}",
                format_mutations(mutations),
                result.exit,
                result.output
            )));
        }
        file.set_len(image.size())?;
        Ok(read_image(&file)?)
    }

    /// Tests images until none is left. After an error, the other threads stop too.
    fn run_worker(&self, mut session: AgentSession<'_>) -> Result<(), Error> {
        let indices = std::iter::repeat_with(|| self.next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < self.end)
            .filter(|&index| self.context.plan.assignment.is_pending(index));
        let result = self.test_images(&mut session, indices);
        self.next.store(self.end, Ordering::Relaxed);
        result?;
        session.shut_down()
    }

    /// Whether the driver or checker accepts the undamaged `image` without any error.
    fn accepts(&self, session: &mut AgentSession<'_>, image: &FileContent) -> Result<bool, Error> {
        session.load(image)?;
        Ok(session.run_control(self.request)?.is_ok_and(|scan| scan.first_error.is_none()))
    }

    fn test_image(&self, session: &mut AgentSession<'_>, index: u64) -> Result<FuzzResult, Error> {
        let mutations = self.mutations(index);
        let (result, reports) =
            match session.execute_on(&self.build_image(&mutations)?, self.request)? {
                AgentResult::Done(scan) if scan.first_error.is_some() => {
                    (FuzzResult::Errors, Vec::new())
                }
                AgentResult::Done(_) => (FuzzResult::Accepted, Vec::new()),
                AgentResult::Failed(..) => (FuzzResult::Refused, Vec::new()),
                AgentResult::Crashed(reports) => (FuzzResult::Finding, reports),
            };
        let signatures: Vec<String> = reports.iter().map(KernelReport::signature).collect();
        self.state().summary.add(index, result, &signatures);
        self.context.run.save_result(&StoredUnitResult::Image(index, result, signatures));
        for report in reports {
            let key = (report.signature(), self.context.run.excuses(&report.to_check("fuzz")));
            if self.state().reported.insert(key) {
                self.report_finding(session, index, &mutations, report)?;
            }
        }
        Ok(result)
    }

    fn finish(self, elapsed: Duration, is_complete: bool) -> Result<(), Error> {
        let (task, run) = (self.task, self.context.run);
        self.state().summary.report(task, elapsed, is_complete, run);
        self.save_log()
    }
}
