//! The controls of `fs crash` and `fs errors`. They show that the write log is complete, and that
//! the verifier accepts a correct image and rejects one that has lost synced data.

use brownout_base::{Status, pluralize};
use brownout_block::WriteLogEntry;
use brownout_model::PersistenceModel;

use super::harness::CrashHarness;
use super::op::{FsOp, FsOpKind};
use super::verifier::TreeVerifier;
use crate::Error;
use crate::engine::{note, report_status};

pub(super) fn run(harness: &mut CrashHarness<'_>, model: PersistenceModel) -> Result<(), Error> {
    let control_failed = |cause: String| Err(Error::ControlFailed(cause));
    harness.test_volume.disks[0].load(&harness.base_image)?;
    harness.engine.checker_control(&mut harness.test_volume, "control/checker")?;

    let ops = [
        FsOp::new(FsOpKind::Create, &["g"], &[]),
        FsOp::new(FsOpKind::Write, &["g"], &[0, 9000]),
        FsOp::new(FsOpKind::Sync, &[], &[]),
    ];
    let (initial, base) = (harness.initial.clone(), harness.base_image.clone());
    let Some(op_trace) = initial.trace(&ops, true) else {
        return control_failed("the control's own workload is invalid".to_owned());
    };
    harness.record(&ops, &op_trace)?;
    let (final_image, trace) = (
        harness.recording_volume.volume.disks[0].content()?,
        harness.recording_volume.trace(&base, [])?,
    );
    let writes = trace.log.entries.iter().filter_map(WriteLogEntry::span).count() as u64;
    if writes == 0 || trace.image(&trace.lossless_crash()).digest() != final_image.digest() {
        return control_failed(format!(
            "replaying a workload's log of {} does not reproduce the disk image. Check that `mount` uses \"$BROWNOUT_DEVICE\"",
            pluralize(writes, "write")
        ));
    }
    report_status(
        "control/recording",
        Status::Pass,
        format!(
            "replaying the {} logged writes and flushes of a workload reproduces the disk image",
            trace.log.entries.len()
        ),
    );

    let (verifier, done) =
        (TreeVerifier::new(&initial, &ops, &op_trace, model), ops.len()..=ops.len());
    for (image, completed, name) in [
        (&base, 0..=0, "the starting image"),
        (&final_image, done.clone(), "a cleanly unmounted image"),
    ] {
        if let Some(violation) = harness.test_image(image, &verifier, completed, true)? {
            return control_failed(format!(
                "with {name}, {}: {}\nNo power was cut, so correct the description, or run `brownout posix` on the filesystem",
                violation.headline(),
                violation.detail
            ));
        }
    }
    if harness
        .test_image(&base, &verifier, done, false)?
        .is_none_or(|violation| violation.kind != "lost")
    {
        return control_failed("a synced file was not reported as lost from the starting image, which does not contain it. Check that `mount` uses \"$BROWNOUT_DEVICE\"".to_owned());
    }
    report_status(
        "control/promises",
        Status::Pass,
        "a cleanly unmounted image is accepted, and an image that lacks the synced file is rejected",
    );
    if !harness.recording_volume.fsync_flushes && !harness.engine.description.may_mount_damaged() {
        note(
            "no flush",
            "fsync sends no flush to the disk, so only writes in order are tried: reordered writes could leave images that crash this machine's kernel. Use --kernel to try those in a guest",
        );
    }
    Ok(())
}
