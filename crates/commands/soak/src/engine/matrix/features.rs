//! Matrix tests of the optional commands (flush, FUA, discard, zeroing and others), which compare
//! what a target advertises with what it does.

use std::collections::BTreeSet;

use brownout_base::{Check, Status};

use super::TestResult;
use super::probe::MatrixProbe;
use crate::LbaRange;
use crate::engine::io_queue::{IoQueue, SectorIo};
use crate::engine::shared::SharedState;
use crate::engine::table::SectorContent;
use crate::engine::{EngineResult, aliases};
use crate::pattern::is_all;
use crate::target::{FeatureSupport, IoFeature, IoFlag, IoOp, IoReply, IoRequest, TargetError};

/// The size of a discard or zeroing test. It spans a whole cluster of most image formats, and parts
/// of two more.
const DISCARD_BYTES: u64 = 256 << 10;
/// The size in the first pass. Real clients discard or zero far more at once than they write.
const FIRST_DISCARD_BYTES: u64 = 9 << 20;

/// The operation that tests whether `feature` works. `None` for SCSI commands, which only `-X`
/// sends.
fn test_op(feature: IoFeature) -> Option<(IoOp, IoFlag)> {
    Some(match feature {
        IoFeature::Flush => (IoOp::Flush, IoFlag::None),
        IoFeature::Fua => (IoOp::Write, IoFlag::Fua),
        IoFeature::Discard => (IoOp::Discard, IoFlag::None),
        IoFeature::Zero => (IoOp::Zero, IoFlag::None),
        IoFeature::ZeroNoHole => (IoOp::Zero, IoFlag::NoHole),
        IoFeature::ZeroFast => (IoOp::Zero, IoFlag::Fast),
        IoFeature::BlockStatus => (IoOp::BlockStatus, IoFlag::None),
        IoFeature::Cache => (IoOp::Cache, IoFlag::None),
        IoFeature::WholeRead => (IoOp::Read, IoFlag::OnePiece),
        IoFeature::Geometry => (IoOp::Geometry, IoFlag::None),
        IoFeature::Scsi => return None,
    })
}

/// Why a quirk or the ledger forbids using `feature`, whatever the target advertises.
fn forbidden_reason(shared: &SharedState<'_>, feature: IoFeature) -> Option<String> {
    let (op, quirks) = (test_op(feature)?.0, shared.ctx.quirks());
    let is_discard_or_zero = matches!(op, IoOp::Discard | IoOp::Zero);
    let quirk =
        quirks.skips(feature.name()).or(quirks.skips(op.name()).filter(|_| is_discard_or_zero));
    let ledger = (is_discard_or_zero && shared.ctx.plan.keeps_ledger)
        .then(|| "a ledger cannot tell zeros from a lost write".to_owned());
    quirk.map(|quirk| format!("quirk {quirk}")).or(ledger)
}

fn test_io(queue: &IoQueue<'_>, feature: IoFeature, window: LbaRange) -> Option<SectorIo> {
    let (op, flag) = test_op(feature)?;
    let sectors =
        if matches!(op, IoOp::Flush | IoOp::Geometry) { LbaRange::default() } else { window };
    Some(SectorIo {
        flag,
        may_fail: true,
        ..SectorIo::new(op, sectors, queue.pick_dialect(0, sectors))
    })
}

/// Assumes that each advertised feature works, until the `advertised` test has run. Records each
/// forbidden feature as skipped.
pub(super) fn assume_advertised(queue: &IoQueue<'_>) {
    let (shared, ctx) = (queue.shared, queue.shared.ctx);
    for feature in IoFeature::ALL {
        let support = shared.info.support(feature);
        match forbidden_reason(shared, feature)
            .filter(|_| matches!(support, FeatureSupport::Advertised | FeatureSupport::Unknown))
        {
            Some(reason) => ctx.skip(format!("command/{}", feature.name()), reason),
            None => shared.set_working(feature, support == FeatureSupport::Advertised),
        }
    }
    for name in shared.info.dialects.iter().map(|dialect| dialect.name()).chain(["abort"]) {
        ctx.quirks()
            .skips(name)
            .into_iter()
            .for_each(|quirk| ctx.skip(format!("command/{name}"), format!("quirk {quirk}")));
    }
}

/// Records whether `feature` works, given the `reply` to its test request. Returns a failure
/// message if the feature should have worked.
fn evaluate_reply(
    shared: &SharedState<'_>,
    feature: IoFeature,
    io: SectorIo,
    reply: IoReply,
) -> Option<String> {
    let (ctx, name) = (shared.ctx, feature.name());
    let request = IoRequest { flag: io.flag, ..shared.request(io.op, io.sectors, io.dialect) };
    let error = if let IoReply::Failed(error) = reply { Some(error) } else { None };
    // Fast zeroing may be refused as unsupported depending on the data, and that is valid.
    let is_slow = feature == IoFeature::ZeroFast && error.is_some_and(TargetError::is_unsupported);
    let works = is_slow
        || reply == IoReply::Done(request.len.into())
        || (io.op == IoOp::Geometry && error.is_none());
    shared.set_working(feature, works);
    ctx.pin(name, if works { "works".to_owned() } else { reply.to_string() });
    let is_excused = error.is_some_and(|error| {
        let is_absent = feature == IoFeature::Cache || error.is_unsupported() || error.is_invalid();
        ctx.quirks().expects(io.op, error).is_some()
            || (is_absent && shared.info.support(feature) == FeatureSupport::Unknown)
    });
    let claim = if shared.info.support(feature) == FeatureSupport::Advertised {
        "is advertised but not implemented"
    } else {
        "fails"
    };
    (!works && !is_excused).then(|| format!("{name} {claim}: the {request} returned {reply}"))
}

/// Tests whether flush works. The fill needs to know, so this runs before the matrix.
pub(in crate::engine) fn try_flush(queue: &mut IoQueue<'_>) -> EngineResult {
    let shared = queue.shared;
    let is_offered = matches!(
        shared.info.support(IoFeature::Flush),
        FeatureSupport::Advertised | FeatureSupport::Unknown
    );
    if let Some(io) = test_io(queue, IoFeature::Flush, LbaRange::default())
        .filter(|_| is_offered && forbidden_reason(shared, IoFeature::Flush).is_none())
        && let Some(message) = evaluate_reply(shared, IoFeature::Flush, io, queue.execute(io)?)
    {
        shared.ctx.report_finding(Check::new("matrix/advertised", Status::Fail, message), None);
    }
    Ok(())
}

pub(super) fn advertised(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let (shared, mut failures) = (probe.shared, Vec::new());
    let max = (4096 / shared.offset(1))
        .min(shared.limits.chunk_sectors)
        .min(u64::from(shared.info.max_discard_bytes) / shared.offset(1));
    let window = probe.prepare_start(max.max(1))?;
    for feature in
        IoFeature::ALL.into_iter().filter(|&feature| forbidden_reason(shared, feature).is_none())
    {
        match (shared.info.support(feature), test_io(probe.queue, feature, window)) {
            (FeatureSupport::Unsupported, Some(_)) => {
                shared.ctx.pin(feature.name(), "not-advertised")
            }
            (FeatureSupport::Advertised | FeatureSupport::Unknown, Some(io)) => {
                failures.extend(evaluate_reply(shared, feature, io, probe.attempt(io)?));
                probe.queue.transfer(IoOp::Read, window)?;
                if io.op.modifies_data() {
                    probe.queue.transfer(IoOp::Write, window)?;
                }
            }
            _ => {}
        }
    }
    Ok(if failures.is_empty() {
        TestResult::Passed
    } else {
        TestResult::Failed(failures.join("\n"))
    })
}

/// Returns the sectors in `parts` that do not read as zeros.
fn nonzero_sectors(
    probe: &mut MatrixProbe<'_, '_>,
    parts: &[LbaRange],
) -> EngineResult<BTreeSet<u64>> {
    let mut found = BTreeSet::new();
    for &part in parts {
        let bytes = probe.queue.read_unverified(part)?.unwrap_or_default();
        let sectors = bytes.chunks(probe.shared.sector_bytes()).zip(part.numbers());
        found.extend(sectors.filter(|(bytes, _)| !is_all(bytes, 0)).map(|(_, sector)| sector));
    }
    Ok(found)
}

/// Discards or zeroes the middle of a window. The window's ends and aliases must be unchanged, and
/// the middle must hold what the command promises.
fn discard_or_zero(
    probe: &mut MatrixProbe<'_, '_>,
    features: &[IoFeature],
) -> EngineResult<TestResult> {
    let shared = probe.shared;
    if shared.range.count < 3 {
        return Ok(TestResult::Skipped("the range is too small"));
    }
    if !shared.works(features[0]) {
        return Ok(TestResult::Skipped("the target lacks the command, or it is skipped"));
    }
    for &feature in features.iter().filter(|&&feature| shared.works(feature)) {
        // Use the range's end, which is above a 32-bit boundary if any part of the range is.
        let count =
            if probe.pass == 0 { FIRST_DISCARD_BYTES } else { DISCARD_BYTES } / shared.offset(1);
        let window =
            probe.prepare(LbaRange::new(shared.range.end().saturating_sub(count), count))?;
        let aliases = aliases::aliases_of(shared, window);
        let before = nonzero_sectors(probe, &aliases)?;
        if before.is_empty() && !aliases.is_empty() && feature == IoFeature::Discard {
            shared.ctx.skip(
                "matrix/discard-aliases".to_owned(),
                "the aliases hold only zeros, so a discard that wraps onto them would not be detected",
            );
        }
        let edge = (1 + probe.pass % 9).min((window.count - 1) / 2);
        let count = (window.count - 2 * edge)
            .min((u64::from(shared.info.max_discard_bytes) / shared.offset(1)).max(1));
        if let Some(io) = test_io(probe.queue, feature, LbaRange::new(window.first + edge, count)) {
            probe.queue.execute(SectorIo { may_fail: feature == IoFeature::ZeroFast, ..io })?;
        }
        let after = nonzero_sectors(probe, &aliases)?;
        if let Some(sector) = before.difference(&after).next() {
            probe.queue.transfer(IoOp::Write, window)?;
            return Ok(TestResult::Failed(format!(
                "a {} within {window} zeroed sector {sector}, outside the range: its offset wraps at 32 bits",
                feature.name()
            )));
        }
        probe.queue.transfer(IoOp::Read, window)?;
        probe.queue.transfer(IoOp::Write, window)?;
    }
    Ok(TestResult::Passed)
}

pub(super) fn discard(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    discard_or_zero(probe, &[IoFeature::Discard])
}

pub(super) fn zero(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    discard_or_zero(probe, &[IoFeature::Zero, IoFeature::ZeroNoHole, IoFeature::ZeroFast])
}

/// Writes zeros with a plain write. A target may store that as a hole, but must replace the old
/// data.
pub(super) fn zero_data(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let shared = probe.shared;
    if shared.tracks_flushes() {
        return Ok(TestResult::Skipped(
            "with --ledger or --reconnect, zeros cannot be distinguished from a lost write",
        ));
    }
    let window = probe.prepare_start(shared.limits.chunk_sectors + 1)?;
    let zeroed =
        window.clip(window.first + probe.pass % 2..window.first + shared.limits.chunk_sectors);
    let request = shared.request(IoOp::Write, zeroed, probe.queue.pick_dialect(probe.pass, zeroed));
    if zeroed.count > 0 {
        let (_, reply) = probe.send_with(request, |bytes| bytes.fill(0))?;
        let is_done = reply == IoReply::Done(request.len.into());
        shared.table.set_content(
            zeroed,
            if is_done { SectorContent::Zero } else { SectorContent::Unknown },
        );
        probe.queue.transfer(IoOp::Read, window)?;
        probe.queue.transfer(IoOp::Write, window)?;
        if !is_done {
            return Ok(TestResult::Failed(format!(
                "the {request}, whose data was all zeros, returned {reply}"
            )));
        }
    }
    Ok(TestResult::Passed)
}

/// Sends commands that the target does not advertise. It may refuse them, or perform them
/// correctly.
pub(super) fn unadvertised(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let (shared, mut result) = (
        probe.shared,
        TestResult::Skipped("the target advertises every command that this test could try"),
    );
    for feature in
        [IoFeature::Flush, IoFeature::Fua, IoFeature::Discard, IoFeature::Zero, IoFeature::Cache]
    {
        // An unadvertised flush or FUA guarantees nothing, so it must not count as durable.
        let is_forbidden = forbidden_reason(shared, feature).is_some()
            || (shared.tracks_flushes() && matches!(feature, IoFeature::Flush | IoFeature::Fua));
        if shared.info.support(feature) == FeatureSupport::Unsupported && !is_forbidden {
            let window = probe.prepare_start(1)?;
            let Some(io) = test_io(probe.queue, feature, window) else { continue };
            let reply = probe.attempt(io)?;
            probe.pin(&format!("unadvertised-{}", feature.name()), reply);
            probe.queue.transfer(IoOp::Read, window)?;
            probe.queue.transfer(IoOp::Write, window)?;
            result = TestResult::Passed;
        }
    }
    Ok(result)
}

pub(super) fn unknown_command(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    if probe.shared.ctx.quirks().skips(IoOp::Unassigned.name()).is_some() {
        return Ok(TestResult::Skipped(super::SKIPPED_BY_QUIRK));
    }
    let (_, reply) =
        probe.send(IoRequest::new(IoOp::Unassigned, 0, 0, probe.shared.info.dialects[0]))?;
    probe.pin("random-cmd", reply);
    Ok(match reply {
        IoReply::Done(_) => TestResult::Failed(
            "the target answered with success to a command number that no specification assigns"
                .to_owned(),
        ),
        _ => TestResult::Passed,
    })
}
