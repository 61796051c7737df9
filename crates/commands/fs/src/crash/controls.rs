//! The controls of `fs crash` and `fs errors`. They show that the write log is complete, and that
//! the verifier accepts a correct image and rejects one that has lost synced data.

use brownout_base::pluralize;
use brownout_block::WriteLogEntry;

use super::harness::CrashHarness;
use super::verifier::{TreeVerifier, ViolationKind};
use super::workload::FsWorkload;
use crate::checks::CHECKER_CONTROL;
use crate::{Error, Result};

const CHECK_MOUNT: &str = "Check that `mount` uses \"$BROWNOUT_DEVICE\"";

pub(super) fn run(harness: &mut CrashHarness<'_>) -> Result<()> {
    let engine = harness.engine;
    let base = harness.base_image.clone();
    harness.test_volume.disks[0].load(&base)?;
    engine.checker_control(&mut harness.test_volume, CHECKER_CONTROL)?;

    let workload = FsWorkload::built_in("create g;write g 0 9000;sync");
    let op_trace = harness.initial.trace(&workload.0, true);
    let op_trace = op_trace.ok_or(Error::control_failed("the control's workload is invalid"))?;
    harness.record(&op_trace)?;
    let final_image = harness.recording.volume.disks[0].content()?;
    let trace = harness.recording.trace(&base, [])?;
    let entries = trace.log.entries.len();
    let writes = trace.log.entries.iter().filter_map(WriteLogEntry::span).count();
    if writes == 0 || trace.image(&trace.lossless_crash()).digest() != final_image.digest() {
        let writes = pluralize(writes, "write");
        return Err(Error::ControlFailed(format!(
            "replaying a workload's log of {writes} does not reproduce the disk image. {CHECK_MOUNT}"
        )));
    }
    let message = format!(
        "replaying the {entries} logged writes and flushes of a workload reproduces the disk image"
    );
    engine.pass("control/recording", message);

    let verifier = TreeVerifier::new(&op_trace, harness.model);
    let all = workload.0.len();
    for (image, completed, name) in
        [(&base, 0, "the starting image"), (&final_image, all, "a cleanly unmounted image")]
    {
        if let Some(violation) =
            harness.test_image(image, &verifier, completed..=completed, true)?
        {
            return Err(Error::ControlFailed(format!(
                "with {name}, {violation}\nNo power was cut, so correct the description, or run `brownout posix` on the filesystem"
            )));
        }
    }
    let violation = harness.test_image(&base, &verifier, all..=all, false)?;
    if violation.is_none_or(|violation| violation.kind != ViolationKind::Lost) {
        return Err(Error::ControlFailed(format!(
            "a synced file was not reported as lost from the starting image, which does not contain it. {CHECK_MOUNT}"
        )));
    }
    engine.pass(
        "control/promises",
        "a cleanly unmounted image is accepted, and an image that lacks the synced file is rejected",
    );
    if !harness.recording.fsync_flushes && !engine.description.may_mount_damaged() {
        engine.note(
            "no flush",
            "fsync sends no flush to the disk, so only writes in order are tried: reordered writes could leave images that crash this machine's kernel. Use --kernel to try those in a guest",
        );
    }
    Ok(())
}
