//! `fs matrix`: a writer is cut off in four ways, and what it leaves is recovered.

mod grid;

use std::fs::File;

use brownout_base::{Check, Random, Seed, Status, counted};
use brownout_block::{Cut, Entry, write_image};
use brownout_model::{Content, Span};
use brownout_vm::{Drive, Trigger};

use self::grid::{Grid, Square};
use crate::agent::{Job, Outcome, Reply};
use crate::engine::failure;
use crate::rerun::{self, Rerun};
use crate::site::{Site, Stage};
use crate::{Error, MatrixTask};

const USUAL_BYTES: u64 = 256 << 20;
/// The cut comes after at least this many acknowledgements, and fewer than twice as many.
const LEAST_ACKNOWLEDGED: u64 = 8;
/// If the drive has not stopped this many acknowledgements later, it never will.
const MOST_LATE: u64 = 1000;

/// A way of cutting the writer off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "their names say it")]
pub enum Cell {
    Kill,
    Panic,
    Power,
    Torn,
}

impl Cell {
    /// Each of them.
    pub const ALL: [Self; 4] = [Self::Kill, Self::Panic, Self::Power, Self::Torn];

    /// As the user calls it.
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

/// What a cut left.
struct Wreck {
    image: Content,
    acknowledged: u64,
    /// What became of the writer's work.
    story: String,
}

struct Matrix<'a> {
    stage: &'a Stage<'a>,
    site: Site<'a>,
    drive: Drive,
    empty: Content,
    /// The name of each implementation.
    readers: Vec<String>,
}

/// What a step gives, or the failure that it is.
type Judged<T> = Result<Result<T, Check>, Error>;

pub(crate) fn matrix(stage: &Stage<'_>, task: &MatrixTask, repeat: u32) -> Result<(), Error> {
    let filesystems: Vec<_> =
        [&stage.plan.filesystem].into_iter().chain(&task.peer).cloned().collect();
    let readers =
        filesystems.iter().map(|each| Ok(each.describe()?.name)).collect::<Result<_, Error>>()?;
    let cells = if task.cells.is_empty() { &Cell::ALL[..] } else { &task.cells };
    if stage.description.redundant_headers.is_empty()
        && cells.iter().all(|cell| *cell == Cell::Torn)
    {
        return Err(Error::Empty("the description has no `redundant-headers` to tear".to_owned()));
    }
    // A volume with only one header has none to fall back on. A mkfs may round its size down.
    let second = (stage.description.redundant_headers.get(1))
        .filter(|_| cells.contains(&Cell::Torn))
        .map_or(0, |header| header.span().end);
    let blank = stage.blank(USUAL_BYTES.max(second.saturating_add(second / 2)));
    if blank.size() < second {
        return Err(Error::OneHeader(second));
    }
    let mut site = Site::new(stage, filesystems, &blank)?;
    let drive = site.drive().ok_or(Error::NeedsKernel("fs matrix"))?.clone();
    site.require(Job::Format)?;
    let mut matrix = Matrix { stage, empty: site.content()?, site, drive, readers };
    matrix.hold_controls()?;
    let mut grid = Grid::new(repeat);
    for cell in Cell::ALL {
        let id = format!("matrix/{}", cell.name());
        if !cells.contains(&cell) {
            stage.run.leave_out(&id);
        } else if cell == Cell::Torn && stage.description.redundant_headers.is_empty() {
            stage.run.leave_out(&id);
            stage.run.count("cells_skipped_count", 1);
            grid.add(cell, Vec::new());
            stage.run.check(Check::new(
                id,
                Status::untried(task.cells.contains(&cell)),
                "no header is torn, as the description has no `redundant-headers`",
            ));
        } else {
            grid.add(cell, matrix.fill(cell, id, task, repeat)?);
        }
    }
    stage.run.figure(grid.into_figure(&matrix.readers));
    matrix.site.close()
}

impl Matrix<'_> {
    fn hold_controls(&mut self) -> Result<(), Error> {
        self.site.try_checker(&self.empty)?;
        for by in 0..self.readers.len() {
            self.site.load(&self.empty)?;
            self.site.require(Job::Recover { by, acknowledged: 0 })?;
            self.site.load(&self.empty)?;
            if self.site.control(Job::Recover { by, acknowledged: 1 })?.is_ok() {
                return Err(Error::Blind("an empty volume passes for one that holds a synced file. Check that `mount` uses \"$BROWNOUT_DEVICE\"".to_owned()));
            }
        }
        let message = format!(
            "with {}, an empty volume recovers, and a file that it lacks is missed",
            self.readers.join(" and ")
        );
        self.stage.run.check(Check::new("control/recovery", Status::Pass, message));
        Ok(())
    }

    /// Tries `cell` so many times. It passes only if each does. Returns how each went.
    fn fill(
        &mut self,
        cell: Cell,
        id: String,
        task: &MatrixTask,
        repeat: u32,
    ) -> Result<Vec<Square>, Error> {
        let (run, mut stories, mut failures) = (self.stage.run, Vec::new(), Vec::<Check>::new());
        let (mut is_kernel_sound, mut squares) = (true, Vec::new());
        let progress = run.progress(cell.name(), Some(repeat.into()));
        let mut ended = Ok(());
        for round in 0..repeat {
            let mut random = Random::new(Seed(self.stage.plan.seed), &format!("{id} {round}"));
            let flaw = self.cut(cell, round, &mut random).and_then(|cut| match cut {
                Ok(wreck) => {
                    stories.push(wreck.story.clone());
                    let flaw = self.judge(cell, &wreck)?.err();
                    Ok(flaw.map(|check| (check.note("the cut", &wreck.story), Some(wreck.image))))
                }
                Err(check) => Ok(Some((check, None))),
            });
            let flaw = match flaw {
                Ok(flaw) => flaw,
                // The failures of earlier repeats are still reported.
                Err(error) => {
                    ended = Err(error);
                    break;
                }
            };
            let is_quiet = self.site.tell(&format!("the {} cell ran", cell.name()));
            is_kernel_sound &= is_quiet;
            squares.push(match &flaw {
                Some((check, _)) => (check.status, check.message.clone()),
                None if is_quiet => (Status::Pass, stories.last().cloned().unwrap_or_default()),
                None => (Status::Fail, "the kernel reported a bug".to_owned()),
            });
            if let Some((check, image)) = flaw {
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
                    .map(|image| self.keep(&image, cell, round));
                failures.push(kept.into_iter().fold(check, |check, kept| check.note("kept", kept)));
            }
            run.count("cuts_count", 1);
            progress.advance();
        }
        drop(progress);
        if is_kernel_sound && failures.is_empty() && ended.is_ok() {
            let checked =
                if self.stage.description.has_checker() { ", and it checks clean" } else { "" };
            let message = format!(
                "{}, {}: {} recovered all that was synced{checked}",
                cell.event(),
                counted(repeat.into(), "time"),
                self.readers.join(" and ")
            );
            run.check(Check::new(id, Status::Pass, message).note("the cuts", stories.join("\n")));
        }
        for (index, check) in failures.iter().enumerate() {
            let alike =
                |other: &&Check| other.id == check.id && run.excuses(other) == run.excuses(check);
            if !failures[..index].iter().any(|other| alike(&other)) {
                let ended =
                    format!("{} of {repeat} ended so", failures.iter().filter(alike).count());
                let again = Rerun::Matrix { cell, peer: task.peer.clone().map(Box::new), repeat };
                rerun::report(self.stage, check.clone().note("repeats", ended), again);
            }
        }
        ended.map(|()| squares)
    }

    /// Says where in the evidence `image` now is, or why it is not.
    fn keep(&self, image: &Content, cell: Cell, round: u32) -> String {
        let kept = self.stage.run.evidence_dir().map_err(Error::from).and_then(|dir| {
            let path = dir.join(format!("{}-{}.img", cell.name(), round + 1));
            File::create_new(&path)
                .and_then(|file| write_image(image, &file))
                .map_err(Error::file(&path))?;
            Ok(path.display().to_string())
        });
        kept.unwrap_or_else(|error| format!("nothing: {error}"))
    }

    /// The failure that `outcome` is, if it is one. Its id is the part that follows the cell's.
    fn flaw(&self, who: &str, outcome: Outcome) -> Option<Check> {
        match outcome {
            Outcome::Done(_) => None,
            Outcome::Refused(step, said) => Some(failure(
                format!("{who}/{}", step.replace(' ', "-")),
                &format!("with {who} the {step} failed"),
                &said,
            )),
            Outcome::Broke(reports) => {
                let (first, others) = reports.split_first()?;
                self.stage.tell(others, "the matrix ran");
                Some(self.stage.failure(who, first))
            }
        }
    }

    /// Runs the writer on an empty volume, and cuts it off.
    fn cut(&mut self, cell: Cell, round: u32, random: &mut Random) -> Judged<Wreck> {
        let (due, mut acknowledged) = (LEAST_ACKNOWLEDGED + random.below(LEAST_ACKNOWLEDGED), 0);
        let headers: Vec<Span> =
            self.stage.description.redundant_headers.iter().map(|header| header.span()).collect();
        self.site.load(&self.empty)?;
        self.site.begin(Job::Write)?;
        // The writer ends only by saying why, so until then each acknowledgement shows that it is running.
        while !self.drive.is_stopped() {
            match self.site.hear()? {
                Some(Reply::Acknowledged(count)) => acknowledged = count,
                Some(Reply::Outcome(Outcome::Broke(reports)))
                    if cell == Cell::Panic && acknowledged >= due =>
                {
                    let (asked, others): (Vec<_>, Vec<_>) = reports
                        .into_iter()
                        .partition(|report| report.headline.contains("sysrq triggered crash"));
                    if asked.is_empty()
                        && let Some(check) =
                            self.flaw(&self.readers[0], Outcome::Broke(others.clone()))
                    {
                        return Ok(Err(check));
                    }
                    self.site.survived.extend(others);
                    break;
                }
                Some(Reply::Outcome(Outcome::Refused(step, said)))
                    if step == "writer" && said.contains("(os error 28)") =>
                {
                    return Err(Error::TooSmall(said));
                }
                Some(Reply::Outcome(outcome)) => match self.flaw(&self.readers[0], outcome) {
                    None => break,
                    Some(check) => {
                        self.site.abandon();
                        return Ok(Err(check));
                    }
                },
                _ => continue,
            }
            match cell {
                _ if acknowledged > due + MOST_LATE && cell != Cell::Kill => {
                    let what = match cell {
                        Cell::Torn => {
                            "no redundant header was written. Correct `redundant-headers`"
                        }
                        Cell::Power => {
                            "nothing was written to the disk. Check that `mount` uses \"$BROWNOUT_DEVICE\""
                        }
                        _ => {
                            "the kernel did not panic when asked. Build it with MAGIC_SYSRQ_SERIAL"
                        }
                    };
                    return Err(Error::Uncut(acknowledged, what));
                }
                // A filesystem that never flushes loses its power all the same.
                Cell::Power if acknowledged == due + 2 => {
                    self.drive.arm(Trigger::Write(vec![Span::ALL]))
                }
                _ if acknowledged != due => {}
                Cell::Kill => self.site.begin(Job::Kill)?,
                Cell::Panic => self.site.machine().iter().for_each(|machine| machine.panic()),
                Cell::Power => self.drive.arm(Trigger::Flush),
                Cell::Torn => self.drive.arm(Trigger::Write(headers.clone())),
            }
        }
        let story =
            |acknowledged: u64| format!("{} had been acknowledged", counted(acknowledged, "file"));
        if !self.drive.is_stopped() {
            return Ok(Ok(Wreck {
                image: self.drive.content(),
                acknowledged,
                story: story(acknowledged),
            }));
        }
        // The writer now waits for the drive, so what it has said is all that it will.
        let reports = self.site.machine().map_or(Ok(Vec::new()), |machine| machine.reports())?;
        while reports.is_empty()
            && let Some(Reply::Acknowledged(count)) = self.site.hear()?
        {
            acknowledged = count;
        }
        self.site.survived.extend(reports);
        self.site.abandon();
        let (image, loss) = self.leavings(cell, round, &headers, random).ok_or(Error::Uncut(
            acknowledged,
            "the second half of each header was zeros anyway. Shorten `redundant-headers`",
        ))?;
        Ok(Ok(Wreck { image, acknowledged, story: format!("{}, and {loss}", story(acknowledged)) }))
    }

    /// What the stopped drive keeps, and what it loses. The first round loses all that it can, and later ones a part.
    /// None if a tear would change nothing.
    fn leavings(
        &self,
        cell: Cell,
        round: u32,
        headers: &[Span],
        random: &mut Random,
    ) -> Option<(Content, String)> {
        let tape = self.drive.tape(self.stage.description.atomic_unit);
        let Cut { flushed, end, mut kept } = tape.whole();
        let (flying, last) = (kept.len(), tape.log.entries.last().and_then(Entry::span));
        let header =
            headers.iter().find(|header| last.is_some_and(|last| header.overlap(last).is_some()));
        if let Some(header) = header.filter(|_| cell == Cell::Torn) {
            let mut image = tape.image(&Cut { flushed, end, kept });
            let half = Span { start: header.start + header.len() / 2, end: header.end };
            let is_torn = image.read(half).iter().any(|&byte| byte != 0);
            image.zero(half);
            let loss = format!("the second half of the header at {} is zeros", header.start);
            return is_torn.then_some((image, loss));
        }
        let surely_lost = random.below(flying as u64) as usize;
        kept.retain(|&(index, _)| round > 0 && index != surely_lost && random.chance(50));
        let loss = format!(
            "{} of the {} in flight did not arrive",
            flying - kept.len(),
            counted(flying as u64, "write")
        );
        self.stage.run.count("writes_dropped_count", (flying - kept.len()) as u64);
        Some((tape.image(&Cut { flushed, end, kept }), loss))
    }

    /// Each implementation recovers its own copy, which must then satisfy the checker.
    /// Before that the checker judges the image itself, if that should need no recovery.
    fn judge(&mut self, cell: Cell, wreck: &Wreck) -> Judged<()> {
        let is_consistent = match cell {
            // The volume was unmounted.
            Cell::Kill => true,
            // Most checkers reject a journal that has not been replayed.
            Cell::Panic | Cell::Power => self.stage.description.checks_before_recovery,
            // One header has been damaged on purpose.
            Cell::Torn => false,
        };
        if is_consistent && self.stage.description.has_checker() {
            self.site.load(&wreck.image)?;
            let outcome = match self.site.ask(Job::Check)? {
                Outcome::Refused(_, said) => {
                    Outcome::Refused("check before recovery".to_owned(), said)
                }
                other => other,
            };
            if let Some(check) = self.flaw(&self.readers[0], outcome) {
                return Ok(Err(check));
            }
        }
        for by in 0..self.readers.len() {
            self.site.load(&wreck.image)?;
            for job in [Job::Recover { by, acknowledged: wreck.acknowledged }, Job::Check] {
                let outcome = self.site.ask(job)?;
                // That is a bug of the peer's, and says nothing of the image.
                let is_abstention = by > 0
                    && matches!(job, Job::Recover { .. })
                    && matches!(&outcome, Outcome::Broke(reports) if reports.iter().all(|report| !report.is_kernels));
                if let Some(check) = self.flaw(&self.readers[by], outcome) {
                    if !is_abstention {
                        return Ok(Err(check));
                    }
                    let message = format!(
                        "the peer gave no opinion: {}. Give another --peer, or --peer none",
                        check.message
                    );
                    return Ok(Err(Check { status: Status::CouldNotRun, message, ..check }));
                }
            }
        }
        Ok(Ok(()))
    }
}
