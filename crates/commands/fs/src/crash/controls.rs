//! Shows that the recording is whole, and that the judge can tell a kept promise from a broken one.

use brownout_base::{Status, counted};
use brownout_block::Entry;
use brownout_model::Model;

use super::judge::Judge;
use super::rig::Rig;
use super::step::{Step, Verb};
use crate::Error;
use crate::engine::{note, say};

pub(super) fn hold(rig: &mut Rig<'_>, model: Model) -> Result<(), Error> {
    let blind = |cause: String| Err(Error::Blind(cause));
    rig.viewer.disks[0].load(&rig.base)?;
    rig.engine.try_checker(&mut rig.viewer, "control/checker")?;

    let steps = [
        Step::new(Verb::Create, &["g"], &[]),
        Step::new(Verb::Write, &["g"], &[0, 9000]),
        Step::new(Verb::Sync, &[], &[]),
    ];
    let (ground, base) = (rig.ground.clone(), rig.base.clone());
    let Some(script) = ground.script(&steps, true) else {
        return blind("its workload cannot run".to_owned());
    };
    rig.record(&steps, &script)?;
    let (last, tape) = (rig.studio.volume.disks[0].content()?, rig.studio.tape(&base, [])?);
    let writes = tape.log.entries.iter().filter_map(Entry::span).count() as u64;
    if writes == 0 || tape.image(&tape.whole()).digest() != last.digest() {
        return blind(format!(
            "a workload left {} in the log, which do not give the disk's image. Check that `mount` uses \"$BROWNOUT_DEVICE\"",
            counted(writes, "write")
        ));
    }
    say(
        "control/recording",
        Status::Pass,
        format!(
            "the {} writes and flushes of a workload give the disk's image",
            tape.log.entries.len()
        ),
    );

    let (judge, done) = (Judge::new(&ground, &steps, &script, model), steps.len()..=steps.len());
    for (image, ended, name) in
        [(&base, 0..=0, "the starting image"), (&last, done.clone(), "a cleanly unmounted image")]
    {
        if let Some(flaw) = rig.examine(image, &judge, ended, true)? {
            return blind(format!(
                "with {name}, {}: {}\nNo power was cut, so correct the description, or run `brownout posix` on the filesystem",
                flaw.headline(),
                flaw.said
            ));
        }
    }
    if rig.examine(&base, &judge, done, false)?.is_none_or(|flaw| flaw.kind != "lost") {
        return blind("the starting image passes for one that holds a synced file. Check that `mount` uses \"$BROWNOUT_DEVICE\"".to_owned());
    }
    say(
        "control/promises",
        Status::Pass,
        "a cleanly unmounted image is accepted, and the starting image is rejected in its place",
    );
    if !rig.studio.flushes && !rig.engine.description.takes_damage() {
        note(
            "no flush",
            "fsync does not flush the disk. So only writes in order are tried: other images could harm this kernel. --kernel tries them in a guest",
        );
    }
    Ok(())
}
