//! `fs errors`: the disk fails from some write on. No sync may then lie, and what was synced before must survive.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_core::Status;
use brownout_model::{Content, Random, Span};
use brownout_volume::{Capability, Entry};

use super::finding::{self, report};
use super::judge::{Flaw, Judge};
use super::rig::{Rig, flaw_of, write_and_sync};
use super::step::Verb;
use super::trial::{Budget, Failure};
use super::workload::{Script, Steps};
use super::{Campaign, lock};
use crate::engine::{Engine, count, note, say, sync_volume};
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
        let flaw = match left {
            _ if has_lied => Some(Flaw {
                kind: "unreported",
                said: "a new file was written and fsync returned 0".to_owned(),
                after: None,
            }),
            Err(error) => Some(flaw_of(error.into())?),
            // Each step that succeeded has made its promise, whether or not the disk took its writes.
            Ok(()) => self.rig.examine(&image, self.judge, ended..=ended, false)?,
        };
        let struck =
            refused.map_or(ended, |refused| take.stamps.partition_point(|&stamp| stamp <= refused));
        Ok(flaw.map(|flaw| (Failure { flaw, cuts: vec![(tape, cut)], ended: struck }, changed)))
    }
}

fn try_workload(
    campaign: &Campaign<'_>,
    rig: &mut Rig<'_>,
    steps: &Steps,
    (most, budget): (usize, &Budget),
    aftermath: &Aftermath,
    random: &mut Random,
) -> Result<Found, Error> {
    let ground = rig.ground.clone();
    let Some(script) = ground.script(&steps.0, true) else { return Ok(None) };
    let take = match rig.record(&steps.0, &script) {
        Ok(take) => take,
        Err(error) => {
            return Ok(Some((
                Failure { flaw: flaw_of(error)?, cuts: Vec::new(), ended: steps.0.len() },
                String::new(),
            )));
        }
    };
    let (log, mut faults) = (&take.tape.log, BTreeSet::new());
    let choices = (log.entries.len() - take.first) as u64 * 2;
    while (faults.len() as u64) < choices.min(most as u64) {
        faults.insert(random.below(choices) as usize);
    }
    let judge = Judge::new(&ground, &steps.0, &script, campaign.model);
    let mut trial = Trial { rig, steps, script: &script, judge: &judge, aftermath };
    for fault in faults.into_iter().take_while(|_| budget.spend()) {
        if let Some(found) =
            trial.fail_at(log.position_of(take.first + fault / 2), fault % 2 == 1)?
        {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

pub(crate) fn errors(engine: &Engine, task: &CrashTask) -> Result<(), Error> {
    let aftermath = Aftermath::default();
    let attend = |campaign: &Campaign<'_>,
                  rig: &mut Rig<'_>,
                  mut steps: Steps,
                  cuts: usize,
                  random: &mut Random| {
        // An unmount has no way to report an error, so it promises nothing.
        steps.0.retain(|step| {
            step.verb != Verb::Remount || engine.description.has(Capability::Syncfs)
        });
        steps
            .0
            .iter_mut()
            .filter(|step| step.verb == Verb::Remount)
            .for_each(|step| step.verb = Verb::Sync);
        let most = if task.workload.is_some() { cuts } else { (cuts / 3).clamp(1, MOST_FAULTS) };
        let Some((found, mut changed)) =
            try_workload(campaign, rig, &steps, (most, &campaign.budget), &aftermath, random)?
        else {
            return Ok(true);
        };
        let kind = found.flaw.kind;
        let (steps, found) = finding::shrink(steps, found, |fewer| {
            let again = try_workload(
                campaign,
                rig,
                fewer,
                (2 * MOST_FAULTS, &Budget::new(u64::MAX, false)),
                &Aftermath::default(),
                random,
            )?;
            Ok(again.filter(|(again, _)| again.flaw.kind == kind).map(|(again, blocks)| {
                changed = blocks;
                again
            }))
        })?;
        if campaign.is_new(&steps, &found) {
            report(engine, task, &steps, &found, &[("blocks changed afterwards", changed)])?;
        }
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
            return Err(Error::Empty(
                "no write of a workload was refused. Raise --max-states".to_owned(),
            ));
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
