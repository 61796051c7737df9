//! `fs boot`: the volume as a machine's root filesystem.

mod root;

use brownout_base::{Check, Status};
use brownout_block::LABEL;
use brownout_vm::{Heard, Machine};

pub(crate) use self::root::read_back;
use self::root::{Brief, Milestone, Progress};
pub use self::root::{ROOT, play_root};
use crate::Error;
use crate::agent::{Job, Outcome};
use crate::engine::failure;
use crate::rerun::{self, Rerun};
use crate::site::{Site, Stage};

const USUAL_BYTES: u64 = 256 << 20;
const WRONG_LABEL: &str = "ELSEWHERE";

/// How far a boot got.
struct Transcript<'a> {
    reached: Vec<Milestone>,
    /// What stopped it.
    trouble: Option<String>,
    /// Unless it went down.
    machine: Option<Machine<'a>>,
}

pub(crate) fn boot(stage: &Stage<'_>) -> Result<(), Error> {
    let (description, run) = (&stage.description, stage.run);
    let fail = |check: Check| rerun::report(stage, check, Rerun::Boot);
    if description.userspace || !description.is_labelled() {
        return Err(Error::NoRoot(description.name.clone()));
    }
    let mut site =
        Site::new(stage, vec![stage.plan.filesystem.clone()], &stage.blank(USUAL_BYTES))?;
    let drive = site.drive().ok_or(Error::NeedsKernel("fs boot"))?.clone();
    site.require(Job::Install)?;
    let installed = site.content()?;
    site.try_checker(&installed)?;
    site.close()?;

    site.load(&installed)?;
    let control = start(stage, &site, WRONG_LABEL)?;
    let Some(machine) = control.machine.filter(|_| control.reached.is_empty()) else {
        let how = if control.reached.is_empty() {
            "the guest went down"
        } else {
            "it was mounted. Have `mount` use \"$BROWNOUT_LABEL\""
        };
        return Err(Error::Blind(format!("with a label that the volume does not have, {how}")));
    };
    drop(machine);
    let said = control.trouble.unwrap_or_default();
    let message = "a boot with a wrong label does not reach the volume's first process";
    run.check(
        Check::new("control/label", Status::Pass, message)
            .note("it said", said.lines().last().unwrap_or_default()),
    );

    site.load(&installed)?;
    let Transcript { reached, trouble, machine } = start(stage, &site, LABEL)?;
    drop(machine);
    reached.iter().for_each(|milestone| {
        run.check(Check::new(milestone.id(), Status::Pass, milestone.claim()))
    });
    if let Some(missed) = Milestone::ALL.get(reached.len()) {
        run.leave_out("boot/");
        let said = trouble.unwrap_or("the guest went down".to_owned());
        fail(failure(
            missed.id().to_owned(),
            &format!("it is not so that {}", missed.claim()),
            &said,
        ));
        return Ok(());
    }
    // The power goes now, as it may once the root is read-only.
    let tape = drive.tape(description.atomic_unit);
    site.load(&tape.image(&tape.barest(tape.log.entries.len())))?;
    for job in [Job::Inspect, Job::Check] {
        match site.ask(job)? {
            Outcome::Done(_) => continue,
            Outcome::Refused(step, said) => fail(failure(
                "boot/afterwards".to_owned(),
                &format!("after the power went, the {step} failed"),
                &said,
            )),
            Outcome::Broke(reports) => {
                reports.iter().for_each(|report| fail(stage.failure("boot/afterwards", report)))
            }
        }
        return site.close();
    }
    let checked = if description.has_checker() { ", and checks clean" } else { "" };
    run.check(Check::new(
        "boot/afterwards",
        Status::Pass,
        format!("after the power has gone, the volume holds what was written{checked}"),
    ));
    site.close()
}

/// Boots with the volume of `label` as the root.
fn start<'a>(stage: &Stage<'_>, site: &Site<'a>, label: &str) -> Result<Transcript<'a>, Error> {
    let (plan, mut machine) = (stage.plan, site.boot()?.ok_or(Error::NeedsKernel("fs boot"))?);
    let brief = Brief {
        filesystem: Some(plan.filesystem.clone()),
        label: label.to_owned(),
        key: plan.seed,
    };
    let brief = serde_json::to_string(&brief).map_err(std::io::Error::from)?;
    machine.replace_init(vec![ROOT.to_owned(), brief], plan.filesystem.limit);
    let (mut reached, mut trouble, mut is_up) = (Vec::new(), None, true);
    while is_up && trouble.is_none() && reached.len() < Milestone::ALL.len() {
        match machine.hear()? {
            Heard::Line(line) => match serde_json::from_str(&line).map_err(std::io::Error::from)? {
                Progress::Reached(milestone) => reached.push(milestone),
                Progress::Failed(said) => trouble = Some(said),
                Progress::Unable(cause) => return Err(Error::Relayed(cause)),
            },
            Heard::Down | Heard::Ended(_) => is_up = false,
            Heard::Nothing => {}
        }
    }
    stage.tell(&machine.reports()?, "booting from the volume");
    Ok(Transcript { reached, trouble, machine: is_up.then_some(machine) })
}
