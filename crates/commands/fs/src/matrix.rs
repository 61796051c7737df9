//! `fs matrix`: interrupts a writer process in four ways, and verifies recovery from each.

mod table;

use std::fs::File;

use brownout_base::{Check, Rng, Seed, Status, pluralize};
use brownout_block::{BlockCrash, WriteLogEntry, write_image};
use brownout_model::{ByteSpan, FileContent};
use brownout_vm::{GuestDisk, StopTrigger};

use self::table::{MatrixTable, RepeatResult};
use crate::agent::{AgentRequest, AgentResponse, AgentResult};
use crate::agent_session::{AgentSession, FsContext};
use crate::engine::failed_check;
use crate::rerun::{self, RerunTask};
use crate::{Error, MatrixTask};

const DEFAULT_VOLUME_BYTES: u64 = 256 << 20;
/// The writer is interrupted after at least this many acknowledgements, and fewer than twice as
/// many.
const MIN_ACKS: u64 = 8;
/// The test gives up if the writer is still running this many acknowledgements after it was due to
/// be interrupted.
const MAX_EXTRA_ACKS: u64 = 1000;

/// A way to interrupt the writer in `fs matrix`: kill it, panic the kernel, cut the power, or tear
/// a header write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "the enum's comment lists them")]
pub enum MatrixCell {
    Kill,
    Panic,
    Power,
    Torn,
}

impl MatrixCell {
    /// Every cell, in the order in which they run.
    pub const ALL: [Self; 4] = [Self::Kill, Self::Panic, Self::Power, Self::Torn];

    /// The cell's name in `--cells` and in check ids.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "kill",
            Self::Panic => "panic",
            Self::Power => "power",
            Self::Torn => "torn",
        }
    }

    fn event(self) -> &'static str {
        match self {
            Self::Kill => "the writer was killed",
            Self::Panic => "the kernel panicked",
            Self::Power => "the power was cut",
            Self::Torn => "a header was torn",
        }
    }
}

/// The disk image that an interrupted writer left, and how many files it had acknowledged.
struct InterruptedImage {
    image: FileContent,
    acknowledged: u64,
    /// For the report: how many files were acknowledged, and which writes were lost.
    summary: String,
}

/// Runs the cells of `fs matrix` on one guest disk.
struct MatrixRunner<'a> {
    context: &'a FsContext<'a>,
    session: AgentSession<'a>,
    drive: GuestDisk,
    empty_image: FileContent,
    /// The name of each implementation that must recover the images.
    implementations: Vec<String>,
}

/// A value, or the failed check that prevented it. The outer error stops the run.
type OrFailedCheck<T> = Result<Result<T, Check>, Error>;

pub(crate) fn matrix(context: &FsContext<'_>, task: &MatrixTask, repeat: u32) -> Result<(), Error> {
    let filesystems: Vec<_> =
        [&context.plan.filesystem].into_iter().chain(&task.peer).cloned().collect();
    let implementations = filesystems
        .iter()
        .map(|each| Ok(each.description()?.name))
        .collect::<Result<_, Error>>()?;
    let cells = if task.cells.is_empty() { &MatrixCell::ALL[..] } else { &task.cells };
    if context.description.redundant_headers.is_empty()
        && cells.iter().all(|cell| *cell == MatrixCell::Torn)
    {
        return Err(Error::NothingToTest(
            "the description has no `redundant-headers` to tear".to_owned(),
        ));
    }
    // Make room for a second header to fall back on, with a margin because mkfs may round the size
    // down.
    let second = (context.description.redundant_headers.get(1))
        .filter(|_| cells.contains(&MatrixCell::Torn))
        .map_or(0, |header| header.span().end);
    let blank = context.blank_image(DEFAULT_VOLUME_BYTES.max(second.saturating_add(second / 2)));
    if blank.size() < second {
        return Err(Error::NoRoomForHeader(second));
    }
    let mut session = AgentSession::new(context, filesystems, &blank)?;
    let drive = session.drive().ok_or(Error::NeedsKernel("fs matrix"))?.clone();
    session.require(AgentRequest::Format)?;
    let mut matrix =
        MatrixRunner { context, empty_image: session.content()?, session, drive, implementations };
    matrix.run_controls()?;
    let mut grid = MatrixTable::new(repeat);
    for cell in MatrixCell::ALL {
        let id = format!("matrix/{}", cell.name());
        if !cells.contains(&cell) {
            context.run.mark_prefix_not_run(&id);
        } else if cell == MatrixCell::Torn && context.description.redundant_headers.is_empty() {
            context.run.mark_prefix_not_run(&id);
            context.run.count("cells_skipped_count", 1);
            grid.add(cell, Vec::new());
            context.run.check(Check::new(
                id,
                Status::not_run(task.cells.contains(&cell)),
                "torn headers are not tested, because the description has no `redundant-headers`",
            ));
        } else {
            grid.add(cell, matrix.run_cell(cell, id, task, repeat)?);
        }
    }
    context.run.figure(grid.into_figure(&matrix.implementations));
    matrix.session.shut_down()
}

impl MatrixRunner<'_> {
    fn run_controls(&mut self) -> Result<(), Error> {
        self.session.checker_control(&self.empty_image)?;
        for index in 0..self.implementations.len() {
            self.session.load(&self.empty_image)?;
            self.session
                .require(AgentRequest::Recover { implementation: index, acknowledged: 0 })?;
            self.session.load(&self.empty_image)?;
            if self
                .session
                .run_control(AgentRequest::Recover { implementation: index, acknowledged: 1 })?
                .is_ok()
            {
                return Err(Error::ControlFailed("a synced file was not reported as missing from an empty volume. Check that `mount` uses \"$BROWNOUT_DEVICE\"".to_owned()));
            }
        }
        let message = format!(
            "with {}, an empty volume passes recovery, and a missing synced file is detected",
            self.implementations.join(" and ")
        );
        self.context.run.check(Check::new("control/recovery", Status::Pass, message));
        Ok(())
    }

    /// Runs `cell` `repeat` times and reports it. The cell passes only if every repeat does.
    /// Returns the result of each repeat.
    fn run_cell(
        &mut self,
        cell: MatrixCell,
        id: String,
        task: &MatrixTask,
        repeat: u32,
    ) -> Result<Vec<RepeatResult>, Error> {
        let (run, mut summaries, mut failures) =
            (self.context.run, Vec::new(), Vec::<Check>::new());
        let (mut is_kernel_ok, mut results) = (true, Vec::new());
        let progress = run.progress(cell.name(), Some(repeat.into()));
        let mut ended = Ok(());
        for round in 0..repeat {
            let mut random = Rng::new(Seed(self.context.plan.seed), &format!("{id} {round}"));
            let failure = self.interrupt_writer(cell, round, &mut random).and_then(|interrupted| {
                match interrupted {
                    Ok(interrupted) => {
                        summaries.push(interrupted.summary.clone());
                        let failure = self.verify_recovery(cell, &interrupted)?.err();
                        Ok(failure.map(|check| {
                            (check.note("the cut", &interrupted.summary), Some(interrupted.image))
                        }))
                    }
                    Err(check) => Ok(Some((check, None))),
                }
            });
            let failure = match failure {
                Ok(failure) => failure,
                // The failures of earlier repeats are still reported.
                Err(error) => {
                    ended = Err(error);
                    break;
                }
            };
            let is_quiet = self.session.flush_reports(&format!("the {} cell ran", cell.name()));
            is_kernel_ok &= is_quiet;
            results.push(match &failure {
                Some((check, _)) => (check.status, check.message.clone()),
                None if is_quiet => (Status::Pass, summaries.last().cloned().unwrap_or_default()),
                None => (Status::Fail, "the kernel reported a bug".to_owned()),
            });
            if let Some((check, image)) = failure {
                let when = if image.is_some() {
                    format!("after {}", cell.event())
                } else {
                    format!("in the {} cell, before any recovery", cell.name())
                };
                let check = Check {
                    id: format!("{id}/{}", check.id),
                    message: format!("{when}, {}", check.message),
                    ..check
                };
                let is_new =
                    failures.iter().all(|known| known.id != check.id) && !run.excuses(&check);
                let kept = image
                    .filter(|_| is_new && check.status == Status::Fail)
                    .map(|image| self.save_image(&image, cell, round));
                failures.push(kept.into_iter().fold(check, |check, kept| check.note("kept", kept)));
            }
            run.count("cuts_count", 1);
            progress.advance();
        }
        drop(progress);
        if is_kernel_ok && failures.is_empty() && ended.is_ok() {
            let checked = if self.context.description.has_checker() {
                ", and the volume passes the filesystem checker"
            } else {
                ""
            };
            let message = format!(
                "{}, {}: {} recovered every synced file{checked}",
                cell.event(),
                pluralize(repeat, "time"),
                self.implementations.join(" and ")
            );
            run.check(Check::new(id, Status::Pass, message).note("the cuts", summaries.join("\n")));
        }
        for (index, check) in failures.iter().enumerate() {
            let is_similar =
                |other: &&Check| other.id == check.id && run.excuses(other) == run.excuses(check);
            if !failures[..index].iter().any(|other| is_similar(&other)) {
                let ended = format!(
                    "{} of {repeat} repeats had this result",
                    failures.iter().filter(is_similar).count()
                );
                let again =
                    RerunTask::Matrix { cell, peer: task.peer.clone().map(Box::new), repeat };
                rerun::report(self.context, check.clone().note("repeats", ended), again);
            }
        }
        ended.map(|()| results)
    }

    /// Saves `image` in the evidence. Returns its path, or why it could not be saved, for a note.
    fn save_image(&self, image: &FileContent, cell: MatrixCell, round: u32) -> String {
        let kept = self.context.run.evidence_dir().map_err(Error::from).and_then(|dir| {
            let path = dir.join(format!("{}-{}.img", cell.name(), round + 1));
            File::create_new(&path)
                .and_then(|file| write_image(image, &file))
                .map_err(Error::file(&path))?;
            Ok(path.display().to_string())
        });
        kept.unwrap_or_else(|error| format!("nothing: {error}"))
    }

    /// The failed check for `result`, if it is a failure. The caller prefixes its id with the
    /// cell's.
    fn to_failure(&self, driver: &str, result: AgentResult) -> Option<Check> {
        match result {
            AgentResult::Done(_) => None,
            AgentResult::Failed(step, message) => Some(failed_check(
                format!("{driver}/{}", step.replace(' ', "-")),
                &format!("with {driver}, the {step} failed"),
                &message,
            )),
            AgentResult::Crashed(reports) => {
                let (first, others) = reports.split_first()?;
                self.context.report_kernel(others, "the matrix ran");
                Some(self.context.failed_check(driver, first))
            }
        }
    }

    /// Runs the writer on an empty volume, and interrupts it as `cell` requires.
    fn interrupt_writer(
        &mut self,
        cell: MatrixCell,
        round: u32,
        random: &mut Rng,
    ) -> OrFailedCheck<InterruptedImage> {
        let (due, mut acknowledged) = (MIN_ACKS + random.below(MIN_ACKS), 0);
        let headers: Vec<ByteSpan> =
            self.context.description.redundant_headers.iter().map(|header| header.span()).collect();
        self.session.load(&self.empty_image)?;
        self.session.send(AgentRequest::StartWriter)?;
        // The writer always reports why it stops, so each acknowledgement shows it is still
        // running.
        while !self.drive.is_stopped() {
            match self.session.poll()? {
                Some(AgentResponse::Acknowledged(count)) => acknowledged = count,
                Some(AgentResponse::Finished(AgentResult::Crashed(reports)))
                    if cell == MatrixCell::Panic && acknowledged >= due =>
                {
                    let (requested, others): (Vec<_>, Vec<_>) = reports
                        .into_iter()
                        .partition(|report| report.headline.contains("sysrq triggered crash"));
                    if requested.is_empty()
                        && let Some(check) = self.to_failure(
                            &self.implementations[0],
                            AgentResult::Crashed(others.clone()),
                        )
                    {
                        return Ok(Err(check));
                    }
                    self.session.kernel_reports.extend(others);
                    break;
                }
                Some(AgentResponse::Finished(AgentResult::Failed(step, message)))
                    if step == "writer" && message.contains("(os error 28)") =>
                {
                    return Err(Error::VolumeTooSmall(message));
                }
                Some(AgentResponse::Finished(result)) => {
                    match self.to_failure(&self.implementations[0], result) {
                        None => break,
                        Some(check) => {
                            self.session.kill();
                            return Ok(Err(check));
                        }
                    }
                }
                _ => continue,
            }
            match cell {
                _ if acknowledged > due + MAX_EXTRA_ACKS && cell != MatrixCell::Kill => {
                    let what = match cell {
                        MatrixCell::Torn => {
                            "no redundant header was written. Correct `redundant-headers`"
                        }
                        MatrixCell::Power => {
                            "nothing was written to the disk. Check that `mount` uses \"$BROWNOUT_DEVICE\""
                        }
                        _ => {
                            "the kernel did not panic when asked. Build it with MAGIC_SYSRQ_SERIAL"
                        }
                    };
                    return Err(Error::WriterNotInterrupted(acknowledged, what));
                }
                // If the filesystem never flushes, cut the power at its next write instead.
                MatrixCell::Power if acknowledged == due + 2 => {
                    self.drive.stop_at(StopTrigger::Write(vec![ByteSpan::ALL]))
                }
                _ if acknowledged != due => {}
                MatrixCell::Kill => self.session.send(AgentRequest::KillWriter)?,
                MatrixCell::Panic => {
                    self.session.machine().iter().for_each(|machine| machine.panic())
                }
                MatrixCell::Power => self.drive.stop_at(StopTrigger::Flush),
                MatrixCell::Torn => self.drive.stop_at(StopTrigger::Write(headers.clone())),
            }
        }
        let summary = |acknowledged: u64| {
            format!("{} had been acknowledged", pluralize(acknowledged, "file"))
        };
        if !self.drive.is_stopped() {
            return Ok(Ok(InterruptedImage {
                image: self.drive.content(),
                acknowledged,
                summary: summary(acknowledged),
            }));
        }
        // The writer is now blocked on the stopped drive, so collect its last acknowledgements.
        let reports =
            self.session.machine().map_or(Ok(Vec::new()), |machine| machine.wait_for_reports())?;
        while reports.is_empty()
            && let Some(AgentResponse::Acknowledged(count)) = self.session.poll()?
        {
            acknowledged = count;
        }
        self.session.kernel_reports.extend(reports);
        self.session.kill();
        let (image, loss) = self.crash_image(cell, round, &headers, random).ok_or(Error::WriterNotInterrupted(
            acknowledged,
            "the second half of the header is already zeros, so tearing it changes nothing. Shorten `redundant-headers`",
        ))?;
        Ok(Ok(InterruptedImage {
            image,
            acknowledged,
            summary: format!("{}, and {loss}", summary(acknowledged)),
        }))
    }

    /// Builds the image that the stopped drive leaves, with a description of what was lost. In the
    /// power cell, the first round loses every write in flight, and later rounds lose a random
    /// subset. Returns `None` if tearing the header would change nothing.
    fn crash_image(
        &self,
        cell: MatrixCell,
        round: u32,
        headers: &[ByteSpan],
        random: &mut Rng,
    ) -> Option<(FileContent, String)> {
        let trace = self.drive.trace(self.context.description.atomic_unit);
        let BlockCrash { flushed, end, persisted: mut kept } = trace.lossless_crash();
        let (in_flight, last) =
            (kept.len(), trace.log.entries.last().and_then(WriteLogEntry::span));
        let header =
            headers.iter().find(|header| last.is_some_and(|last| header.overlap(last).is_some()));
        if let Some(header) = header.filter(|_| cell == MatrixCell::Torn) {
            let mut image = trace.image(&BlockCrash { flushed, end, persisted: kept });
            let half = ByteSpan { start: header.start + header.len() / 2, end: header.end };
            let is_torn = image.read(half).iter().any(|&byte| byte != 0);
            image.zero(half);
            let loss = format!("the second half of the header at byte {} was zeroed", header.start);
            return is_torn.then_some((image, loss));
        }
        let surely_lost = random.below(in_flight as u64) as usize;
        kept.retain(|&(index, _)| round > 0 && index != surely_lost && random.chance(50));
        let loss = format!(
            "{} of the {} in flight did not reach the disk",
            in_flight - kept.len(),
            pluralize(in_flight as u64, "write")
        );
        self.context.run.count("writes_dropped_count", (in_flight - kept.len()) as u64);
        Some((trace.image(&BlockCrash { flushed, end, persisted: kept }), loss))
    }

    /// Has each implementation recover its own copy of the image, which must then pass the checker.
    /// An image that should need no recovery must also pass the checker beforehand.
    fn verify_recovery(
        &mut self,
        cell: MatrixCell,
        interrupted: &InterruptedImage,
    ) -> OrFailedCheck<()> {
        let is_consistent = match cell {
            // The volume was unmounted.
            MatrixCell::Kill => true,
            // Most checkers reject a journal that has not been replayed.
            MatrixCell::Panic | MatrixCell::Power => {
                self.context.description.checks_before_recovery
            }
            // One header has been damaged on purpose.
            MatrixCell::Torn => false,
        };
        if is_consistent && self.context.description.has_checker() {
            self.session.load(&interrupted.image)?;
            let result = match self.session.execute(AgentRequest::RunChecker)? {
                AgentResult::Failed(_, message) => {
                    AgentResult::Failed("check before recovery".to_owned(), message)
                }
                other => other,
            };
            if let Some(check) = self.to_failure(&self.implementations[0], result) {
                return Ok(Err(check));
            }
        }
        for index in 0..self.implementations.len() {
            self.session.load(&interrupted.image)?;
            for request in [
                AgentRequest::Recover {
                    implementation: index,
                    acknowledged: interrupted.acknowledged,
                },
                AgentRequest::RunChecker,
            ] {
                let result = self.session.execute(request)?;
                // A crash of a userspace peer is a bug in the peer, and says nothing about the
                // image.
                let is_peer_crash = index > 0
                    && matches!(request, AgentRequest::Recover { .. })
                    && matches!(&result, AgentResult::Crashed(reports) if reports.iter().all(|report| !report.is_from_kernel));
                if let Some(check) = self.to_failure(&self.implementations[index], result) {
                    if !is_peer_crash {
                        return Ok(Err(check));
                    }
                    let message = format!(
                        "the peer implementation crashed or hung, so it could not verify the image: {}. Use another --peer, or --peer none",
                        check.message
                    );
                    return Ok(Err(Check { status: Status::CouldNotRun, message, ..check }));
                }
            }
        }
        Ok(Ok(()))
    }
}
