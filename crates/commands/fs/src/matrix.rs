//! `fs matrix`: interrupts a writer process in four ways, and verifies recovery from each.

mod table;

use brownout_base::{Check, Rng, Seed, Status, pluralize};
use brownout_block::{FsStep, WriteLogEntry};
use brownout_model::{ByteSpan, FileContent};
use brownout_vm::{GuestDisk, KernelReport, PowerCutTrigger, Vm};

use self::MatrixCell::{Kill, Panic, Power, Torn};
use self::table::RepeatResult;
use crate::checks::step_failed;
use crate::context::FsContext;
use crate::disk_session::DiskSession;
use crate::protocol::{DiskAction, DiskResult, FsResponse};
use crate::replay::RerunTask;
use crate::{Error, FsMatrixOptions, Result};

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
    pub const ALL: [Self; 4] = [Kill, Panic, Power, Torn];

    /// The cell's name in `--cells` and in check ids.
    pub fn name(self) -> &'static str {
        match self {
            Kill => "kill",
            Panic => "panic",
            Power => "power",
            Torn => "torn",
        }
    }

    fn event(self) -> &'static str {
        match self {
            Kill => "the writer was killed",
            Panic => "the kernel panicked",
            Power => "the power was cut",
            Torn => "a header was torn",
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
    session: DiskSession<'a>,
    drive: GuestDisk,
    empty_image: FileContent,
    /// The description's `redundant-headers`.
    headers: Vec<ByteSpan>,
    /// The name of each implementation that must recover the images.
    implementations: Vec<String>,
}

/// A value, or the failed check that prevented it. The outer error stops the run.
type OrFailedCheck<T> = Result<Result<T, Check>>;

pub(crate) fn matrix(context: &FsContext<'_>, task: &FsMatrixOptions, repeat: u32) -> Result<()> {
    let FsContext { plan, description, run, .. } = context;
    let mut filesystems = vec![plan.filesystem.clone()];
    let mut implementations = vec![description.name.clone()];
    if let Some(peer) = &task.peer {
        filesystems.push(peer.clone());
        implementations.push(peer.description()?.name);
    }
    let headers: Vec<_> =
        description.redundant_headers.iter().map(|header| header.span()).collect();
    let cells = if task.cells.is_empty() { &MatrixCell::ALL[..] } else { &task.cells };
    if headers.is_empty() && cells.iter().all(|cell| *cell == Torn) {
        return Err(Error::nothing_to_test("the description has no `redundant-headers` to tear"));
    }
    // Make room for a second header to fall back on, with a margin because mkfs may round the size
    // down.
    let second = headers.get(1).filter(|_| cells.contains(&Torn)).map_or(0, |header| header.end);
    let blank = context.blank_image(DEFAULT_VOLUME_BYTES.max(second.saturating_add(second / 2)));
    if blank.size() < second {
        return Err(Error::NoRoomForHeader(second));
    }
    let mut session = DiskSession::new(context, filesystems, &blank)?;
    let drive = session.drive().ok_or(Error::NeedsKernel("fs matrix"))?.clone();
    session.require(DiskAction::Format)?;
    let empty_image = session.content()?;
    let mut runner =
        MatrixRunner { context, session, drive, empty_image, headers, implementations };
    runner.run_controls()?;
    let mut rows = vec![table::heading(repeat)];
    for cell in MatrixCell::ALL {
        let id = format!("matrix/{}", cell.name());
        if !cells.contains(&cell) {
            run.mark_prefix_not_run(&id);
        } else if cell == Torn && runner.headers.is_empty() {
            run.mark_prefix_not_run(&id);
            run.count("cells_skipped_count", 1);
            rows.push(table::row(cell, &[]));
            let message = "torn headers are not tested: the description has no `redundant-headers`";
            run.simple_check(id, Status::not_run(task.cells.contains(&cell)), message);
        } else {
            rows.push(table::row(cell, &runner.run_cell(cell, id, repeat)?));
        }
    }
    run.figure(table::figure(rows, &runner.implementations));
    runner.session.shut_down()
}

/// Keeps a random subset of the writes in flight, from which at least one write is missing.
fn lose_some<T>(in_flight: &mut Vec<T>, random: &mut Rng) {
    let surely_lost = random.below(in_flight.len() as u64);
    let mut positions = 0..;
    in_flight.retain(|_| {
        let is_surely_lost = positions.next() == Some(surely_lost);
        random.chance(50) && !is_surely_lost
    });
}

impl MatrixRunner<'_> {
    fn run_controls(&mut self) -> Result<()> {
        self.session.checker_control(&self.empty_image)?;
        for driver in 0..self.implementations.len() {
            let recover = |acknowledged| DiskAction::Recover { driver, acknowledged };
            self.session.load(&self.empty_image)?;
            self.session.require(recover(0))?;
            if self.session.try_control(&self.empty_image, recover(1))?.is_some() {
                return Err(Error::control_failed(
                    "a synced file was not reported as missing from an empty volume. Check that `mount` uses \"$BROWNOUT_DEVICE\"",
                ));
            }
        }
        let names = self.implementations.join(" and ");
        let message = format!(
            "with {names}, an empty volume recovers, and a missing synced file is detected"
        );
        self.context.run.simple_check("control/recovery", Status::Pass, message);
        Ok(())
    }

    /// Runs `cell` `repeat` times and reports it. The cell passes only if every repeat does.
    /// Returns the result of each repeat.
    fn run_cell(&mut self, cell: MatrixCell, id: String, repeat: u32) -> Result<Vec<RepeatResult>> {
        let run = self.context.run;
        let progress = run.progress(cell.name(), Some(repeat.into()));
        let mut failures = Vec::new();
        let results: Result<Vec<RepeatResult>> = (0..repeat)
            .map(|round| {
                let result = self.run_repeat(cell, &id, round, &mut failures)?;
                run.count("cuts_count", 1);
                progress.advance();
                Ok(result)
            })
            .collect();
        drop(progress);
        // The failures of earlier repeats are reported even after an error.
        for check in failures.iter().filter(|check| self.context.is_new_finding(check)) {
            let is_similar =
                |other: &&Check| other.id == check.id && run.excuses(other) == run.excuses(check);
            let count = failures.iter().filter(is_similar).count();
            let check =
                check.clone().note("repeats", format!("{count} of {repeat} had this result"));
            let peer = self.session.filesystems.get(1).cloned().map(Box::new);
            RerunTask::Matrix { cell, peer, repeat }.report(check, self.context.plan, run);
        }
        let results = results?;
        if results.iter().all(|(status, _)| *status == Status::Pass) {
            let (times, names) = (pluralize(repeat, "time"), self.implementations.join(" and "));
            let mut message =
                format!("{}, {times}: {names} recovered every synced file", cell.event());
            if self.context.description.has_checker() {
                message += ", and the volume passes the filesystem checker";
            }
            let cuts: Vec<&str> = results.iter().map(|(_, summary)| summary.as_str()).collect();
            run.check(Check::new(id, Status::Pass, message).note("the cuts", cuts.join("\n")));
        }
        Ok(results)
    }

    /// Runs one repeat of `cell`, and adds its failure, if any, to `failures`.
    fn run_repeat(
        &mut self,
        cell: MatrixCell,
        id: &str,
        round: u32,
        failures: &mut Vec<Check>,
    ) -> Result<RepeatResult> {
        let mut random = Rng::new(Seed(self.context.plan.seed), &format!("{id} {round}"));
        let activity = format!("the {} cell ran", cell.name());
        let (mut check, image) = match self.interrupt_writer(cell, round, &mut random)? {
            Err(check) => (check, None),
            Ok(interrupted) => match self.verify_recovery(cell, &interrupted)? {
                Some(check) => {
                    (check.note("the cut", interrupted.summary), Some(interrupted.image))
                }
                None if self.session.flush_reports(&activity) => {
                    return Ok((Status::Pass, interrupted.summary));
                }
                None => return Ok((Status::Fail, "the kernel reported a bug".to_owned())),
            },
        };
        self.session.flush_reports(&activity);
        let result = (check.status, check.message.clone());
        check.id = format!("{id}/{}", check.id);
        check.message = match image {
            Some(_) => format!("after {}, {}", cell.event(), check.message),
            None => format!("in the {} cell, before any recovery, {}", cell.name(), check.message),
        };
        if let Some(image) = image
            && check.status == Status::Fail
            && failures.iter().all(|known| known.id != check.id)
            && !self.context.run.excuses(&check)
        {
            let name = format!("{}-{}.img", cell.name(), round + 1);
            check = match self.context.save_image(&name, &image) {
                Ok(path) => check.note("kept", path.display()),
                Err(error) => check.note("kept", format!("nothing: {error}")),
            };
        }
        failures.push(check);
        Ok(result)
    }

    /// The failed check for the `result` of a `driver`, if it is a failure. The caller prefixes its
    /// id with the cell's.
    fn to_failure(&self, driver: usize, result: DiskResult) -> Option<Check> {
        let name = &self.implementations[driver];
        match result {
            DiskResult::Done(_) => None,
            DiskResult::Failed(step, message) => {
                Some(step_failed(name, &format!("with {name}, "), step, &message))
            }
            DiskResult::Crashed(reports) => {
                let (first, others) = reports.split_first()?;
                self.context.report_kernel(others, "the matrix ran");
                Some(self.context.crash_check(name, first))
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
        let due = MIN_ACKS + random.below(MIN_ACKS);
        let mut acknowledged = 0;
        let is_our_panic = |report: &KernelReport| report.headline.contains(Vm::SYSRQ_PANIC);
        self.session.load(&self.empty_image)?;
        self.session.send(DiskAction::StartWriter)?;
        // The writer always reports why it stops, so each acknowledgement shows it is still
        // running.
        while !self.drive.is_stopped() {
            match self.session.poll()? {
                Some(FsResponse::Acknowledged(count)) => {
                    acknowledged = count;
                    self.interrupt_if_due(cell, acknowledged, due)?;
                }
                Some(FsResponse::DiskDone(DiskResult::Crashed(mut reports)))
                    if cell == Panic && acknowledged >= due && reports.iter().any(is_our_panic) =>
                {
                    reports.retain(|report| !is_our_panic(report));
                    self.session.kernel_reports.extend(reports);
                    break;
                }
                Some(FsResponse::DiskDone(result)) => {
                    let Some(check) = self.to_failure(0, result) else { break };
                    self.session.kill();
                    return Ok(Err(check));
                }
                _ => {}
            }
        }
        let (image, loss) = if self.drive.is_stopped() {
            // The writer is now blocked on the stopped drive, so collect its last acknowledgements.
            let reports = self.session.vm().map_or(Ok(Vec::new()), |vm| vm.wait_for_reports())?;
            while reports.is_empty()
                && let Some(FsResponse::Acknowledged(count)) = self.session.poll()?
            {
                acknowledged = count;
            }
            self.session.kernel_reports.extend(reports);
            self.session.kill();
            self.crash_image(cell, round, random).ok_or(Error::WriterNotInterrupted(
                acknowledged,
                "the header's second half is zeros anyway. Shorten `redundant-headers`",
            ))?
        } else {
            (self.drive.content(), String::new())
        };
        let summary = format!("{} had been acknowledged{loss}", pluralize(acknowledged, "file"));
        Ok(Ok(InterruptedImage { image, acknowledged, summary }))
    }

    /// Interrupts the writer once `due` files are `acknowledged`. Fails if that has had no effect.
    fn interrupt_if_due(&mut self, cell: MatrixCell, acknowledged: u64, due: u64) -> Result<()> {
        if acknowledged > due + MAX_EXTRA_ACKS {
            let cause = match cell {
                Kill => return Ok(()),
                Panic => "the kernel did not panic when asked. Build it with MAGIC_SYSRQ_SERIAL",
                Power => "the disk got no write. Check that `mount` uses \"$BROWNOUT_DEVICE\"",
                Torn => "no redundant header was written. Correct `redundant-headers`",
            };
            return Err(Error::WriterNotInterrupted(acknowledged, cause));
        }
        match (cell, acknowledged.checked_sub(due), self.session.vm()) {
            (Kill, Some(0), _) => self.session.send(DiskAction::KillWriter)?,
            (Panic, Some(0), Some(vm)) => vm.panic(),
            (Power, Some(0), _) => self.drive.stop_at(PowerCutTrigger::Flush),
            // If the filesystem never flushes, cut the power at its next write instead.
            (Power, Some(2), _) => self.drive.stop_at(PowerCutTrigger::Write(vec![ByteSpan::ALL])),
            (Torn, Some(0), _) => self.drive.stop_at(PowerCutTrigger::Write(self.headers.clone())),
            _ => {}
        }
        Ok(())
    }

    /// Builds the image that the stopped drive leaves, with a clause that says what was lost. In
    /// the power cell, the first round loses every write in flight, and later rounds lose a random
    /// subset. Returns `None` if tearing the header would change nothing.
    fn crash_image(
        &self,
        cell: MatrixCell,
        round: u32,
        random: &mut Rng,
    ) -> Option<(FileContent, String)> {
        let trace = self.drive.trace(self.context.description.atomic_unit);
        let mut crash = trace.lossless_crash();
        if cell == Torn
            && let Some(last) = trace.log.entries.last().and_then(WriteLogEntry::span)
            && let Some(header) = self.headers.iter().find(|header| header.overlap(last).is_some())
        {
            let mut image = trace.image(&crash);
            let half = ByteSpan { start: header.start + header.len() / 2, end: header.end };
            let is_torn = image.read(half).iter().any(|&byte| byte != 0);
            image.zero(half);
            let loss =
                format!(", and the second half of the header at byte {} was zeroed", header.start);
            return is_torn.then_some((image, loss));
        }
        let in_flight = crash.persisted.len();
        match round {
            0 => crash.persisted.clear(),
            _ => lose_some(&mut crash.persisted, random),
        }
        let lost = in_flight - crash.persisted.len();
        self.context.run.count("writes_dropped_count", lost as u64);
        let writes = pluralize(in_flight, "write");
        let loss = format!(", and {lost} of the {writes} in flight did not reach the disk");
        Some((trace.image(&crash), loss))
    }

    /// Has each implementation recover its own copy of the image, which must then pass the checker.
    /// An image that should need no recovery must also pass the checker beforehand. Returns the
    /// first failure.
    fn verify_recovery(
        &mut self,
        cell: MatrixCell,
        interrupted: &InterruptedImage,
    ) -> Result<Option<Check>> {
        let InterruptedImage { image, acknowledged, .. } = interrupted;
        let is_consistent = match cell {
            // The volume was unmounted.
            Kill => true,
            // Most checkers reject a journal that has not been replayed.
            Panic | Power => self.context.description.checks_before_recovery,
            // One header has been damaged on purpose.
            Torn => false,
        };
        if is_consistent && self.context.description.has_checker() {
            self.session.load(image)?;
            let mut result = self.session.execute(DiskAction::RunChecker)?;
            if let DiskResult::Failed(step, _) = &mut result {
                *step = FsStep::CheckBeforeRecovery;
            }
            if let Some(check) = self.to_failure(0, result) {
                return Ok(Some(check));
            }
        }
        for driver in 0..self.implementations.len() {
            self.session.load(image)?;
            let request = DiskAction::Recover { driver, acknowledged: *acknowledged };
            let result = self.session.execute(request)?;
            // A crash of a userspace peer is a bug in the peer, and says nothing about the image.
            let is_peer_crash = driver > 0
                && matches!(&result, DiskResult::Crashed(reports) if reports.iter().all(|report| !report.is_from_kernel));
            if let Some(mut check) = self.to_failure(driver, result) {
                if is_peer_crash {
                    check.status = Status::CouldNotRun;
                    check.message = format!(
                        "the peer could not verify the image: {}. Use another --peer, or --peer none",
                        check.message
                    );
                }
                return Ok(Some(check));
            }
            let result = self.session.execute(DiskAction::RunChecker)?;
            if let Some(check) = self.to_failure(driver, result) {
                return Ok(Some(check));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_power_cut_loses_a_write_whatever_its_log_index() {
        for seed in 0..100 {
            let mut in_flight = vec![1000, 1001];
            lose_some(&mut in_flight, &mut Rng::new(Seed(seed), ""));
            assert!(in_flight.len() < 2, "seed {seed}");
        }
    }
}
