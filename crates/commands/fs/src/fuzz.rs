//! `fs fuzz`: gives a driver or a checker corrupted copies of a small seed image. It may refuse an
//! image or return errors, but must not crash or hang.

mod finding;
mod isolation;
mod mutation;
mod summary;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use brownout_base::{Progress, Status, ThreadPool, pluralize};
use brownout_block::{memory_file, read_image, shared_path, write_image};
use brownout_model::FileContent;
use brownout_process::CommandSpec;
use brownout_vm::KernelReport;
use parking_lot::Mutex;

pub(crate) use self::finding::SEED_IMAGE;
pub use self::mutation::ByteMutation;
use self::mutation::{Mutator, format_mutations};
pub(crate) use self::summary::{FuzzResult, FuzzSummary};
use crate::context::FsContext;
use crate::disk_session::DiskSession;
use crate::protocol::{DiskAction, DiskResult, VolumeScanResult};
use crate::run_program::run_command;
use crate::sharding::StoredUnitResult;
use crate::volumes::load_image;
use crate::{Error, FsFuzzOptions, Result};

/// The start of the id of every check on a corrupted image.
pub const FUZZ_ID_PREFIX: &str = "fuzz/";

/// The number of images that justifies starting another engine, and booting its guest.
const IMAGES_PER_ENGINE: u64 = 100;

/// Generates corrupted images and tests them. It is shared by one thread per engine.
struct Fuzzer<'a> {
    context: &'a FsContext<'a>,
    task: &'a FsFuzzOptions,
    request: DiskAction,
    mutator: Mutator,
    progress: Progress,
    next: AtomicU64,
    end: u64,
    summary: Mutex<FuzzSummary>,
    seed_is_saved: AtomicBool,
}

/// Starts a session on `image`. ext4 is mounted with `errors=continue`, because an image can
/// request a panic on errors, and stopping at the first error would hide later bugs.
fn new_session<'a>(context: &'a FsContext<'a>, image: &FileContent) -> Result<DiskSession<'a>> {
    let mut filesystem = context.plan.filesystem.clone();
    if context.description.is_ext() {
        filesystem.options.insert_str(0, "errors=continue,");
    }
    DiskSession::new(context, vec![filesystem], image)
}

fn validate(context: &FsContext<'_>, task: &FsFuzzOptions) -> Result<()> {
    let description = &context.description;
    if context.guest.is_none() && !task.checker && !description.userspace {
        Err(Error::NeedsKernel("fuzzing a kernel driver"))
    } else if task.checker && !description.has_checker() {
        Err(Error::nothing_to_test("--checker needs a `check` command in the description"))
    } else if task.writes && !description.is_writable() {
        Err(brownout_block::Error::ReadOnly(description.name.clone()).into())
    } else if description.headers.is_empty() {
        Err(Error::control_failed(
            "the description has no `headers`, so brownout cannot build an image that the driver must refuse. Add `headers`",
        ))
    } else {
        Ok(())
    }
}

pub(crate) fn fuzz(context: &FsContext<'_>, task: &FsFuzzOptions) -> Result<()> {
    let FsContext { plan, description, run, .. } = context;
    run.count("images_count", 0);
    validate(context, task)?;
    // A regenerated seed image differs slightly, so a resumed run uses the saved seed image.
    let is_resumed = !plan.assignment.images.is_empty();
    let from =
        if is_resumed { Some(run.evidence_dir()?.join(SEED_IMAGE)) } else { task.from.clone() };
    let mut image = from.as_deref().map_or_else(|| Ok(context.blank_image(0)), load_image)?;
    image.set_size(image.size().max(1).next_multiple_of(4096));
    let mut session = new_session(context, &image)?;
    let expected = match from {
        Some(_) => VolumeScanResult::default(),
        None => session.require(DiskAction::CreateSeed)?,
    };
    let seed = session.content()?;
    let (request, pages_read) = if task.checker {
        (DiskAction::RunChecker, session.checker_control(&seed)?)
    } else {
        let pages_read = seed_control(&mut session, task.writes, &seed, &expected)?;
        refusal_controls(&mut session, &seed)?;
        (DiskAction::Scan { writes: task.writes }, pages_read)
    };
    let mutator = Mutator::new(seed, &pages_read, plan.seed);
    let pages = pluralize(mutator.nonzero_pages.len(), "page");
    let metadata = mutator.metadata_pages.len();
    let text =
        format!("{pages} with non-zero data, of which {metadata} hold metadata that is read");
    run.note("seed image", text);
    // A random sample can miss a known bug, so no expectation is reported as stale.
    run.mark_prefix_not_run(FUZZ_ID_PREFIX);
    let first = task.index.unwrap_or(0);
    let end = first + if task.index.is_some() || task.changes.is_some() { 1 } else { task.images };
    let pending = (first..end).filter(|&index| plan.assignment.is_pending(index)).count() as u64;
    let fuzzer = Fuzzer {
        context,
        task,
        request,
        mutator,
        progress: run.progress("images", Some(pending)),
        next: first.into(),
        end,
        summary: FuzzSummary { by_index: plan.assignment.images.clone(), ..Default::default() }
            .into(),
        seed_is_saved: is_resumed.into(),
    };
    if run.has_evidence() {
        fuzzer.save_seed()?;
    }
    if description.repair.is_some() && !fuzzer.accepts(&mut session, &fuzzer.build_image(&[])?)? {
        return Err(Error::Repair("it left an undamaged image unreadable".to_owned()));
    }
    let started = Instant::now();
    // One worker reuses the session of the controls. Each of the others starts its own.
    let mut sessions = vec![Some(session)];
    let max_jobs = pending.div_ceil(IMAGES_PER_ENGINE) as usize;
    sessions.resize_with(plan.jobs.min(max_jobs).max(1), || None);
    let result = ThreadPool::new(&mut sessions).run_each(|slot| fuzzer.run_worker(slot.take()));
    fuzzer.summary.lock().report(task, started.elapsed(), result.is_ok(), run);
    result.and(fuzzer.save_log())
}

/// The first control: the driver must read all that is `expected` in `seed`. Returns the offsets of
/// the pages that it read.
fn seed_control(
    session: &mut DiskSession<'_>,
    writes: bool,
    seed: &FileContent,
    expected: &VolumeScanResult,
) -> Result<Vec<u64>> {
    session.load(seed)?;
    let scan = session.require(DiskAction::Scan { writes })?;
    let is_short = scan.names < expected.names.max(1) || scan.bytes < expected.bytes;
    let found = format!("{} and {} bytes", pluralize(scan.names, "name"), scan.bytes);
    if let Some(error) = scan.first_error.or(is_short.then(|| format!("it has only {found}"))) {
        let cause = format!("the undamaged seed image cannot be read in full: {error}");
        return Err(Error::ControlFailed(cause));
    }
    let written = if writes { ", and accepts every write" } else { "" };
    let message = format!("the undamaged seed image can be read in full ({found}){written}");
    session.context.run.simple_check("control/seed", Status::Pass, message);
    Ok(scan.pages_read)
}

/// The other controls: the driver must refuse `seed` with destroyed headers, and with one wrong bit
/// in each header's checksum. Even a check of the magic number passes the first.
fn refusal_controls(session: &mut DiskSession<'_>, seed: &FileContent) -> Result<()> {
    let FsContext { description, run, .. } = session.context;
    // Some drivers check some headers only on a read-write mount.
    let scan = DiskAction::Scan { writes: description.is_writable() };
    if session.try_control(&description.with_corrupt_headers(seed), scan)?.is_some() {
        return Err(Error::control_failed(
            "an image whose headers are destroyed was mounted. Correct `headers` or `mount` in the description",
        ));
    }
    let message = "the driver refuses the seed image once its headers are destroyed";
    run.simple_check("control/refusal", Status::Pass, message);
    let Some(damaged) = description.with_wrong_checksums(seed) else {
        let message = "header checksums are not tested: the description has no `checksums`, or the seed image was made without them";
        run.simple_check("control/checksum", Status::Skipped, message);
        return Ok(());
    };
    if session.try_control(&damaged, scan)?.is_some() {
        return Err(Error::control_failed(
            "an image with a wrong checksum in each header was mounted. Make the driver verify them, or correct `checksums` in the description",
        ));
    }
    let message = "the driver refuses the seed image once one bit of each checksum is changed";
    run.simple_check("control/checksum", Status::Pass, message);
    Ok(())
}

impl<'a> Fuzzer<'a> {
    fn mutations(&self, index: u64) -> Vec<ByteMutation> {
        self.task.changes.clone().unwrap_or_else(|| self.mutator.mutations(index))
    }

    /// The index and the mutations of an image, for a finding's `image` note.
    fn describe_image(&self, index: u64) -> String {
        format!("{index}, with {}", format_mutations(&self.mutations(index)))
    }

    /// Applies `mutations` to the seed image, then runs the description's `repair` command on it.
    fn build_image(&self, mutations: &[ByteMutation]) -> Result<FileContent> {
        let Some(image) = self.mutator.apply(mutations) else {
            let cause = "the seed image does not match the finding's stored changes";
            return Err(Error::Replay(cause.to_owned()));
        };
        let Some(script) = &self.context.description.repair else { return Ok(image) };
        let file = memory_file(0)?;
        write_image(&image, &file)?;
        let changes = format_mutations(mutations);
        let result = run_command(&CommandSpec {
            argv: ["sh", "-c", script].map(Into::into).into(),
            cwd: ".".into(),
            env: vec![
                ("BROWNOUT_DEVICE".into(), shared_path(&file).into()),
                ("BROWNOUT_CHANGES".into(), changes.clone().into()),
            ],
            timeout: self.context.plan.filesystem.limit,
            keep_daemons: false,
        })?;
        if !result.exit.is_success() {
            let cause =
                format!("with the changes {changes}, it {}: {}", result.exit, result.output);
            return Err(Error::Repair(cause));
        }
        file.set_len(image.size())?;
        Ok(read_image(&file)?)
    }

    /// Tests images until none is left, in `session` or else in a new session. After an error, the
    /// other threads stop too.
    fn run_worker(&self, session: Option<DiskSession<'a>>) -> Result<()> {
        let mut session = match session {
            Some(session) => session,
            None => new_session(self.context, &self.mutator.seed)?,
        };
        let result = self.test_images(&mut session);
        self.next.store(self.end, Ordering::Relaxed);
        result?;
        session.shut_down()
    }

    /// Whether the driver or checker accepts the undamaged `image` without any error.
    fn accepts(&self, session: &mut DiskSession<'_>, image: &FileContent) -> Result<bool> {
        Ok(session.try_control(image, self.request)?.is_some_and(|scan| scan.first_error.is_none()))
    }

    fn test_image(&self, session: &mut DiskSession<'_>, index: u64) -> Result<FuzzResult> {
        let image = self.build_image(&self.mutations(index))?;
        let (result, reports) = match session.test_image(&image, self.request)? {
            DiskResult::Done(scan) if scan.first_error.is_some() => (FuzzResult::Errors, vec![]),
            DiskResult::Done(_) => (FuzzResult::Accepted, vec![]),
            DiskResult::Failed(..) => (FuzzResult::Refused, vec![]),
            DiskResult::Crashed(reports) => (FuzzResult::Finding, reports),
        };
        tracing::debug!(index, ?result, "tested an image");
        let signatures: Vec<String> = reports.iter().map(KernelReport::signature).collect();
        self.summary.lock().add(index, result, &signatures);
        self.context.run.save_result(&StoredUnitResult::Image(index, result, signatures));
        for report in reports {
            if self.context.is_new_finding(&report.to_check("fuzz")) {
                self.report_finding(session, index, &report)?;
            }
        }
        Ok(result)
    }
}
