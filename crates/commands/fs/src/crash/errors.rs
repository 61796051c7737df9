//! `fs errors`: the disk fails from some write on. No sync may then lie, and what was synced before must survive.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_base::{Random, Status};
use brownout_block::{AfterWriteError, Capability, Entry};
use brownout_model::{Content, Span};
use rustix::fs::StatVfsMountFlags;

use super::judge::{Flaw, Judge};
use super::rig::{Rig, Take, flaw_of, write_and_sync};
use super::step::Verb;
use super::trial::{Budget, Failure, record};
use super::workload::{Script, Steps};
use super::{Campaign, Unit, finding, lock};
use crate::engine::{Engine, count, is_out_of_time, note, say, sync_volume};
use crate::{CrashTask, Error};

const USUAL_STATES: u64 = 200;
/// At how many writes one workload's disk begins to fail, at most.
const MOST_FAULTS: usize = 12;
const MOST_LISTED: usize = 8;

/// What the faults did, over the whole run.
#[derive(Default)]
struct Aftermath {
    fired: AtomicU64,
    /// Those after which the volume refused a change.
    stopped: AtomicU64,
    healed: AtomicU64,
    /// Of those, the ones in which the disk was then written to.
    changed: AtomicU64,
    /// The blocks of the last of those.
    example: std::sync::Mutex<String>,
}

/// The blocks in which two images differ, as runs of block numbers.
fn changed_blocks(before: &Content, after: &Content, unit: u64) -> String {
    let name = |span: &Span| match (span.start / unit, (span.end - 1) / unit) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    let runs = before.differences(after);
    let more = if runs.len() > MOST_LISTED {
        format!(" and {} more runs", runs.len() - MOST_LISTED)
    } else {
        String::new()
    };
    runs.iter().take(MOST_LISTED).map(name).collect::<Vec<String>>().join(", ") + &more
}

struct Trial<'a, 'b> {
    rig: &'a mut Rig<'b>,
    steps: &'a Steps,
    script: &'a Script,
    judge: &'a Judge<'a>,
    aftermath: &'a Aftermath,
}

/// A failure, and the blocks that changed once the disk worked again.
type Found = Option<(Failure, String)>;

impl Trial<'_, '_> {
    /// Fails the disk from `position` on. If it `heals`, it works again once that has been reported.
    fn fail_at(&mut self, position: u64, heals: bool) -> Result<Found, Error> {
        let take = self.rig.perform(&self.steps.0, self.script, Some(position))?;
        let (studio, aftermath) = (&mut self.rig.studio, self.aftermath);
        let refused =
            take.tape.log.entries.iter().position(|entry| matches!(entry, Entry::Refused(_)));
        // However little the workload wrote this time, the disk fails now.
        studio.recorder.fail_from(Some(0))?;
        let dir = studio.volume.dir.clone();
        let has_lied = write_and_sync(&dir, "after-the-fault").is_ok();
        // Once an error has been reported, Linux need not report it again.
        let _ = sync_volume(&dir);
        let has_stopped = std::fs::create_dir(dir.join("after-the-report")).is_err();
        let is_read_only = rustix::fs::statvfs(&dir)
            .is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY));
        let at_fault = studio.volume.disks[0].content()?;
        studio.recorder.fail_from((!heals).then_some(0))?;
        let left = studio.volume.unmount();
        // What the device's cache could not write must not reach the image later.
        let _ = studio.volume.disks[0].settle();
        studio.recorder.fail_from(None)?;
        let (tape, image) = (studio.tape(&self.rig.base, [])?, studio.volume.disks[0].content()?);
        let changed = changed_blocks(&at_fault, &image, studio.volume.description.atomic_unit);
        for (tally, counts) in [
            (&aftermath.fired, refused.is_some()),
            (&aftermath.stopped, has_stopped),
            (&aftermath.healed, heals),
            (&aftermath.changed, !changed.is_empty()),
        ] {
            tally.fetch_add(counts.into(), Ordering::Relaxed);
        }
        if !changed.is_empty() {
            lock(&aftermath.example).clone_from(&changed);
        }
        // A disk that never works again loses its cache too.
        let cut = if heals { tape.whole() } else { tape.barest(tape.log.entries.len()) };
        let (ended, image) = (take.stamps.len(), tape.image(&cut));
        let broken_promise =
            studio.volume.description.after_write_error.iter().find_map(|promise| {
                let (kind, said) = match promise {
                    AfterWriteError::RefusesChanges if !has_stopped => {
                        ("accepts-changes", "mkdir succeeded".to_owned())
                    }
                    AfterWriteError::ReadOnly if !is_read_only => {
                        ("stays-writable", "statfs does not give ST_RDONLY".to_owned())
                    }
                    AfterWriteError::StopsWriting if !changed.is_empty() => {
                        ("keeps-writing", format!("blocks {changed} changed"))
                    }
                    _ => return None,
                };
                let said = format!("{said}, against the description's `after-write-error`");
                Some(Flaw { kind, said, after: None })
            });
        let flaw = match left {
            _ if has_lied => Some(Flaw {
                kind: "unreported",
                said: "a new file was written and fsync returned 0".to_owned(),
                after: None,
            }),
            Err(error) => Some(flaw_of(error.into())?),
            // Each step that succeeded has made its promise, whether or not the disk took its writes.
            Ok(()) => {
                self.rig.examine(&image, self.judge, ended..=ended, false)?.or(broken_promise)
            }
        };
        let ended = refused.map_or(ended, |refused| take.step_at(refused));
        let (cuts, stamps) = (vec![(tape, cut)], take.stamps);
        Ok(flaw.map(|flaw| (Failure { flaw, cuts, ended, stamps }, changed)))
    }
}

/// The log entry from which the disk fails, and whether it works again later.
type Fault = (usize, bool);

/// The faults of the coverage floor: both kinds, at the first request of each kind of operation.
fn floor_faults(steps: &Steps, take: &Take) -> Vec<Fault> {
    let mut verbs = HashSet::new();
    (take.first..take.tape.log.entries.len())
        .filter(|&entry| {
            verbs.insert(steps.0.get(take.step_at(entry)).map(|step| step.verb.name()))
        })
        .flat_map(|entry| [(entry, false), (entry, true)])
        .collect()
}

/// How hard one workload is tried.
struct Effort<'a> {
    /// Whether the faults of the coverage floor are tried first.
    is_floor: bool,
    /// How many faults are sampled after those.
    sampled: usize,
    budget: &'a Budget,
}

fn try_workload(
    campaign: &Campaign<'_>,
    rig: &mut Rig<'_>,
    steps: &Steps,
    effort: &Effort<'_>,
    aftermath: &Aftermath,
    random: &mut Random,
) -> Result<Found, Error> {
    let ground = rig.ground.clone();
    let Some(script) = ground.script(&steps.0, true) else { return Ok(None) };
    let take = match record(rig, steps, &script, effort.is_floor)? {
        Ok(take) => take,
        Err(result) => return Ok(result.map(|failure| (failure, String::new()))),
    };
    let floor = if effort.is_floor { floor_faults(steps, &take) } else { Vec::new() };
    let (log, mut sampled) = (&take.tape.log, BTreeSet::<Fault>::new());
    let entries = log.entries.len() - take.first;
    while sampled.len() < effort.sampled.min(2 * entries) {
        sampled.insert((take.first + random.below(entries as u64) as usize, random.chance(50)));
    }
    sampled.retain(|fault| !floor.contains(fault));
    let judge = Judge::new(&ground, &steps.0, &script, campaign.model);
    let mut trial = Trial { rig, steps, script: &script, judge: &judge, aftermath };
    for (index, &(entry, heals)) in floor.iter().chain(&sampled).enumerate() {
        let is_floor = index < floor.len();
        if !effort.budget.spend(is_floor) {
            trial.rig.cost.floor.missed += floor.len().saturating_sub(index) as u64;
            break;
        }
        trial.rig.cost.floor.tried += u64::from(is_floor);
        if let Some(found) = trial.fail_at(log.position_of(entry), heals)? {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

pub(crate) fn errors(engine: &Engine, task: &CrashTask) -> Result<(), Error> {
    let aftermath = Aftermath::default();
    let attend =
        |campaign: &Campaign<'_>, rig: &mut Rig<'_>, mut unit: Unit, random: &mut Random| {
            let steps = &mut unit.steps;
            // An unmount has no way to report an error, so it promises nothing.
            steps.0.retain(|step| {
                step.verb != Verb::Remount || engine.description.has(Capability::Syncfs)
            });
            steps
                .0
                .iter_mut()
                .filter(|step| step.verb == Verb::Remount)
                .for_each(|step| step.verb = Verb::Sync);
            let sampled = match task.workload {
                Some(_) => unit.cuts,
                None => unit.cuts.div_ceil(3).min(MOST_FAULTS),
            };
            let effort = Effort { is_floor: unit.is_floor, sampled, budget: &campaign.budget };
            let Some((found, mut changed)) =
                try_workload(campaign, rig, &unit.steps, &effort, &aftermath, random)?
            else {
                return Ok(true);
            };
            campaign.announce(&unit, &found);
            let (kind, budget) = (found.flaw.kind, &Budget::for_shrinking(u64::MAX));
            let (steps, found) = finding::shrink(unit.steps, found, |fewer| {
                let again = try_workload(
                    campaign,
                    rig,
                    fewer,
                    &Effort { is_floor: false, sampled: 2 * MOST_FAULTS, budget },
                    &Aftermath::default(),
                    random,
                )?;
                Ok(again.filter(|(again, _)| again.flaw.kind == kind).map(|(again, blocks)| {
                    changed = blocks;
                    again
                }))
            })?;
            let check = finding::describe(engine, task, &steps, &found);
            campaign.report(&steps, &found, check.note("blocks changed afterwards", changed))?;
            Ok(false)
        };
    let found = Campaign::wage(engine, task, USUAL_STATES, attend)?;
    let [fired, stopped, healed, changed] =
        [aftermath.fired, aftermath.stopped, aftermath.healed, aftermath.changed]
            .map(AtomicU64::into_inner);
    count("faults_fired_count", fired);
    count("faults_then_written_count", changed);
    let example = Some(lock(&aftermath.example).clone()).filter(|_| changed > 0);
    let example = example.map_or(String::new(), |blocks| {
        format!(", as to blocks {blocks} of {} bytes", engine.description.atomic_unit)
    });
    note(
        "afterwards",
        format!(
            "the volume refused changes after {stopped} faults. Of the {healed} disks that then worked again, {changed} were written to{example}"
        ),
    );
    match (found, fired) {
        (0, 0) => {
            let budget = if is_out_of_time() { "--max-time" } else { "--max-states" };
            return Err(Error::Empty(format!(
                "no write of a workload was refused. Raise {budget}"
            )));
        }
        (0, _) => say(
            "errors/reported",
            Status::Pass,
            format!("{fired} faults struck a workload, and after each one fsync reported an error"),
        ),
        _ => {}
    }
    Ok(())
}
