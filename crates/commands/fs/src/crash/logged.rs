//! `fs crash --log`: the crash images of a log that dm-log-writes recorded.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use brownout_base::{Check, Status, WarningKind, counted, printable};
use brownout_block::{Cut, Disk, Entry, Tape, Volume, WriteLog, read_image};
use brownout_model::Content;

use super::judge::Flaw;
use super::rig::{flaw_of, read_tree, visit};
use super::totals::Cost;
use super::trial::fewest_losses;
use super::{Coverage, USUAL_STATES, finding, lock, report_coverage};
use crate::engine::{
    Engine, advance, check, count, doing, failure, has_found_enough, in_parallel, is_stopping,
    note, say, send, stop_after,
};
use crate::message::Message;
use crate::sharing::Line;
use crate::{Error, LogTask};

struct Reel<'a> {
    engine: &'a Engine,
    task: &'a LogTask,
    tape: Tape,
    size: u64,
}

fn load(engine: &Engine, task: &LogTask) -> Result<(Content, WriteLog), Error> {
    let mut start = Content::default();
    match (&task.image, engine.plan.filesystem.size) {
        (Some(path), _) => {
            start =
                File::open(path).and_then(|file| read_image(&file)).map_err(Error::file(path))?
        }
        (None, Some(size)) => start.set_size(size),
        (None, None) => {
            return Err(Error::Empty(
                "a log needs --image, or --size if the device held only zeros".to_owned(),
            ));
        }
    }
    let bytes = File::open(&task.log)
        .and_then(|file| brownout_sys::map_file(&file))
        .map_err(Error::file(&task.log))?;
    let log = WriteLog::parse(&bytes, start.size())?;
    Ok((start, log))
}

impl Reel<'_> {
    fn viewer(&self) -> Result<Volume, Error> {
        let dock = &self.engine.dock;
        Ok(Volume::new(
            dock,
            &self.engine.plan.filesystem,
            vec![Disk::in_memory(dock, self.size)?],
        )?)
    }

    /// Runs the user's check in `dir`, as after so many `entries`.
    fn ask(
        &self,
        viewer: &mut Volume,
        dir: std::path::PathBuf,
        entries: usize,
    ) -> Result<Option<Flaw>, Error> {
        let Some(check) = &self.task.check else { return Ok(None) };
        let mark = self.tape.log.entries[..entries].iter().rev().find_map(|entry| {
            if let Entry::Mark(text) = entry { Some(printable(text)) } else { None }
        });
        let env = [
            ("BROWNOUT_DIR", dir.into()),
            ("BROWNOUT_MARK", mark.unwrap_or_default().into()),
            ("BROWNOUT_ENTRIES", entries.to_string().into()),
        ];
        viewer
            .run("user's check", &format!("cd \"$BROWNOUT_DIR\" || exit; {check}"), &env)
            .map(|_| None)
            .or_else(|error| flaw_of(error.into()).map(Some))
    }

    fn examine(
        &self,
        viewer: &mut Volume,
        cut: &Cut,
        entries: usize,
    ) -> Result<Option<Flaw>, Error> {
        visit(viewer, &self.tape.image(cut), |viewer| {
            read_tree(self.engine, &viewer.dir)?;
            self.ask(viewer, viewer.dir.clone(), entries)
        })
    }

    /// The check for the `flaw` that `cut` leaves.
    fn describe(&self, flaw: &Flaw, cut: &Cut) -> Check {
        let id = format!("crash/{}/log", flaw.kind.replace("'s ", "-"));
        let headline =
            format!("after a power cut before entry {}, {}", cut.end + 1, flaw.headline());
        failure(id, &headline, &flaw.said).note("lost writes", self.tape.losses(cut).join("\n"))
    }

    /// `start` is the cut at which the filesystem is first whole.
    fn hold_controls(&self, start: &Cut) -> Result<(), Error> {
        let (mut viewer, all) = (self.viewer()?, self.tape.log.entries.len());
        if let Some(flaw) = self.examine(&mut viewer, start, start.end)? {
            return Err(Error::Blind(format!(
                "with the starting image, {}: {}\nGive the image that the log was made on, or with --after the mark that follows mkfs",
                flaw.headline(),
                flaw.said
            )));
        }
        self.engine.try_checker(&mut viewer, "control/checker")?;
        if self.task.check.is_some() {
            let empty = self.engine.dock.make_dir("empty")?;
            if self.examine(&mut viewer, start, all)?.is_none()
                && self.ask(&mut viewer, empty, all)?.is_none()
            {
                return Err(Error::Blind("at the log's end, --check accepts both the starting image and an empty directory. Make it read the files".to_owned()));
            }
            say(
                "control/check",
                Status::Pass,
                "the check rejects a volume that lacks the workload's files",
            );
        }
        Ok(())
    }
}

/// The check for a log with no flush, whose writes this machine's kernel may only see in order.
fn reordering_untried(task: &LogTask) -> Check {
    let message = "the log has no flush, so a power cut could keep any subset of its writes. Only prefixes are tried, as other images could harm this kernel. Give --kernel, or accept that with a lower --min-coverage";
    let check = Check::new("coverage/reordering", Status::CouldNotRun, message);
    if task.limits.min_coverage < 100 {
        check.into_warning(WarningKind::AcceptedByUser)
    } else {
        check
    }
}

/// The check for so many `states`, of which none has failed.
pub(crate) fn log_passes(task: &LogTask, states: u64) -> Check {
    let asked = if task.check.is_some() { ", pass the check" } else { "" };
    let states = counted(states, "state");
    let message = format!("all {states} mount, can be read{asked}, take a write and unmount clean");
    Check::new("crash/states", Status::Pass, message)
}

pub(crate) fn logged(engine: &Engine, task: &LogTask) -> Result<(), Error> {
    let (start, log) = load(engine, task)?;
    let is_mark = |entry: &Entry| matches!(entry, Entry::Mark(text) if Some(&text[..]) == task.after.as_ref().map(String::as_bytes));
    let first = match &task.after {
        Some(mark) => {
            log.entries
                .iter()
                .position(is_mark)
                .ok_or_else(|| Error::Empty(format!("the log has no mark {mark:?}")))?
                + 1
        }
        None => 0,
    };
    let (description, size) = (&engine.description, start.size());
    let [writes, flushes] =
        [|entry: &&Entry| entry.span().is_some(), |entry: &&Entry| **entry == Entry::Flush]
            .map(|is: fn(&&Entry) -> bool| log.entries[first..].iter().filter(is).count());
    if writes == 0 {
        return Err(Error::Empty("the log has no write".to_owned()));
    }
    note("log", format!("{writes} writes and {flushes} flushes"));
    // All that came before the mark is taken to be durable.
    let mut log = log;
    if first > 0 {
        log.entries.insert(first - 1, Entry::Flush);
    }
    let reel = Reel {
        engine,
        task,
        size,
        tape: Tape::new(
            start,
            log,
            description.atomic_unit,
            flushes > 0 || description.takes_damage(),
        ),
    };
    doing("trying the controls", None);
    reel.hold_controls(&Cut {
        flushed: first,
        end: first + usize::from(first > 0),
        kept: Vec::new(),
    })?;
    engine.trust();
    stop_after(task.limits.max_time);
    if !reel.tape.reorders {
        check(reordering_untried(task));
    }

    let (share, started) = (&engine.plan.share, Instant::now());
    let floor = reel.tape.floor_cuts(first, |_| ());
    let floor_size = floor.len() as u64;
    let most = task.max_states.unwrap_or(USUAL_STATES.max(floor_size)) as usize;
    let mut sampled = reel.tape.cuts(first, most, &mut engine.random("cuts"));
    sampled.retain(|cut| !floor.contains(cut));
    let cuts = (0..).zip(floor.into_iter().chain(sampled).take(most));
    let cuts: Vec<(u64, Cut)> = cuts.filter(|(number, _)| share.wants(*number)).collect();
    let floor_tried = share.passed.iter().filter(|(number, _)| *number < floor_size).count();
    let floor_tried = AtomicU64::new(floor_tried as u64);
    doing("checking states", Some(cuts.len() as u64));
    let (next, checked, found) = (
        AtomicUsize::new(0),
        AtomicU64::new(share.passed.len() as u64),
        Mutex::new(HashSet::new()),
    );
    let worked = in_parallel(
        if description.mounts_clones { engine.plan.jobs.min(cuts.len()) } else { 1 },
        |_| {
            let mut viewer = reel.viewer()?;
            while let Some((number, cut)) =
                cuts.get(next.fetch_add(1, Ordering::Relaxed)).filter(|_| !is_stopping())
            {
                let flaw = reel.examine(&mut viewer, cut, cut.end)?;
                checked.fetch_add(1, Ordering::Relaxed);
                floor_tried.fetch_add((*number < floor_size).into(), Ordering::Relaxed);
                advance(1);
                if flaw.is_none() {
                    send(&Message::Result(Line::Passed(*number, Cost::default())));
                }
                let Some(flaw) = flaw.filter(|flaw| lock(&found).insert(flaw.kind)) else {
                    continue;
                };
                send(&Message::Seen(*number, reel.describe(&flaw, cut)));
                let (flaw, cut) = fewest_losses(&reel.tape, cut.clone(), flaw, |cut| {
                    reel.examine(&mut viewer, cut, cut.end)
                })?;
                send(&Message::Finding(
                    reel.describe(&flaw, &cut),
                    finding::exhibits(engine, None, Some(reel.tape.image(&cut)))?,
                ));
                send(&Message::Settled(*number));
            }
            Ok(())
        },
    );
    let checked = checked.into_inner();
    count("states_checked_count", checked);
    worked?;
    let findings = lock(&found).len() as u64;
    send(&Message::Result(Line::Cuts(share.shard().index(), findings, has_found_enough())));
    let own_floor = (0..floor_size).filter(|&number| share.shard().owns(number)).count() as u64;
    let tried = floor_tried.into_inner();
    let coverage =
        Coverage { tried, missed: own_floor.saturating_sub(tried), ..Coverage::default() };
    report_coverage(engine, coverage, task.limits, started.elapsed());
    match (findings, checked) {
        (0, 0) if share.shard.is_some() => send(&Message::Idle),
        (0, 0) => return Err(Error::Empty("no state was checked. Raise --max-time".to_owned())),
        (0, _) => check(log_passes(task, checked)),
        _ => {}
    }
    if task.check.is_none() {
        note("scope", "a log does not say what was promised. Give --check to test that");
    }
    Ok(())
}
