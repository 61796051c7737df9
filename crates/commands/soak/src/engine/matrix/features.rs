//! Matrix tests of the optional commands (flush, FUA, discard, zeroing and others), which compare
//! what a target advertises with what it does.

use std::collections::BTreeSet;

use super::probe::TestContext;
use super::{TestResult, TestStop, fail, skip, skip_if};
use crate::LbaRange;
use crate::engine::io_queue::{IoQueue, SectorIo};
use crate::engine::shared::SharedState;
use crate::engine::table::SectorContent;
use crate::engine::{EngineResult, aliases};
use crate::pattern::is_all;
use crate::target::{FeatureSupport, IoFeature, IoOp, IoReply, TargetError};

/// The size of a discard or zeroing test. It spans a whole cluster of most image formats, and parts
/// of two more.
const DISCARD_BYTES: u64 = 256 << 10;
/// The size in the first pass. Real clients discard or zero far more at once than they write.
const FIRST_DISCARD_BYTES: u64 = 9 << 20;

/// Why a quirk or the ledger forbids using `feature`, whatever the target advertises.
fn forbidden_reason(shared: &SharedState, feature: IoFeature) -> Option<String> {
    let (op, _) = feature.op()?;
    let quirks = shared.ctx.quirks();
    let is_discard_or_zero = matches!(op, IoOp::Discard | IoOp::Zero);
    match quirks.skips(feature.name()).or(quirks.skips(op.name()).filter(|_| is_discard_or_zero)) {
        Some(quirk) => Some(format!("quirk {quirk}")),
        None if is_discard_or_zero && shared.ctx.plan.keeps_ledger => {
            Some("a ledger cannot tell zeros from a lost write".to_owned())
        }
        None => None,
    }
}

/// The request that tests whether `feature` works. `None` for SCSI commands, which only `-X` sends.
fn test_io(queue: &IoQueue, feature: IoFeature, window: LbaRange) -> Option<SectorIo> {
    let (op, flag) = feature.op()?;
    let sectors = if op.has_range() { window } else { LbaRange::EMPTY };
    Some(SectorIo { flag, may_fail: true, ..queue.io(op, sectors) })
}

/// Assumes that each advertised feature works, until the `advertised` test has run. Records each
/// forbidden feature as skipped.
pub(super) fn assume_advertised(shared: &SharedState) {
    for feature in IoFeature::ALL {
        let support = shared.info.support(feature);
        match forbidden_reason(shared, feature).filter(|_| support.is_possible()) {
            Some(reason) => shared.ctx.skip(&format!("command/{}", feature.name()), reason),
            None => shared.set_working(feature, support == FeatureSupport::Advertised),
        }
    }
    for name in shared.info.dialects.iter().map(|dialect| dialect.name()).chain(["abort"]) {
        if let Some(quirk) = shared.ctx.quirks().skips(name) {
            shared.ctx.skip(&format!("command/{name}"), format!("quirk {quirk}"));
        }
    }
}

/// Records whether `feature` works, given the `reply` to its test request. Returns a failure
/// message if the feature should have worked.
fn evaluate(
    shared: &SharedState,
    feature: IoFeature,
    io: SectorIo,
    reply: IoReply,
) -> Option<String> {
    let name = feature.name();
    let request = shared.request_for(io);
    let error = reply.error();
    // Fast zeroing may be refused as unsupported depending on the data, and that is valid.
    let is_slow = feature == IoFeature::ZeroFast && error.is_some_and(TargetError::is_unsupported);
    let works = is_slow || reply.completes(request) || (io.op == IoOp::Geometry && error.is_none());
    shared.set_working(feature, works);
    shared.ctx.pin(name, if works { "works".to_owned() } else { reply.to_string() });
    let is_advertised = shared.info.support(feature) == FeatureSupport::Advertised;
    let is_excused = error.is_some_and(|error| {
        let is_absent = feature == IoFeature::Cache || error.is_unsupported() || error.is_invalid();
        shared.ctx.quirks().expects(io.op, error).is_some() || (is_absent && !is_advertised)
    });
    let claim = if is_advertised { "is advertised but not implemented" } else { "fails" };
    (!works && !is_excused).then(|| format!("{name} {claim}: the {request} returned {reply}"))
}

/// Tests whether flush works. The fill needs to know, so this runs before the matrix.
pub(in crate::engine) fn try_flush(queue: &mut IoQueue) -> EngineResult {
    let shared = queue.shared;
    if shared.info.support(IoFeature::Flush).is_possible()
        && forbidden_reason(shared, IoFeature::Flush).is_none()
        && let Some(io) = test_io(queue, IoFeature::Flush, LbaRange::EMPTY)
        && let Some(message) = evaluate(shared, IoFeature::Flush, io, queue.execute(io)?)
    {
        shared.ctx.fail("matrix/advertised", message);
    }
    Ok(())
}

pub(super) fn advertised(probe: &mut TestContext<'_>) -> TestResult {
    let shared = probe.shared;
    let max = u64::from(shared.info.max_discard_bytes.min(4096)) / shared.offset(1);
    let window = probe.prepare_start(max.clamp(1, shared.limits.chunk_sectors))?;
    let mut failures = Vec::new();
    for feature in IoFeature::ALL {
        let Some(io) = test_io(probe.queue, feature, window) else { continue };
        match shared.info.support(feature) {
            _ if forbidden_reason(shared, feature).is_some() => {}
            FeatureSupport::Unavailable => {}
            FeatureSupport::Unsupported => shared.ctx.pin(feature.name(), "not-advertised"),
            FeatureSupport::Advertised | FeatureSupport::Unknown => {
                failures.extend(evaluate(shared, feature, io, probe.attempt(io)?));
                probe.queue.verify(window)?;
                if io.op.modifies_data() {
                    probe.queue.write(window)?;
                }
            }
        }
    }
    if failures.is_empty() { Ok(()) } else { fail(failures.join("\n")) }
}

/// Returns the sectors in `parts` that do not read as zeros.
fn nonzero_sectors(queue: &mut IoQueue, parts: &[LbaRange]) -> EngineResult<BTreeSet<u64>> {
    let mut found = BTreeSet::new();
    for &part in parts {
        let bytes = queue.read_unverified(part)?.unwrap_or_default();
        let sectors = queue.shared.info.split(&bytes, part);
        found.extend(sectors.filter(|(bytes, _)| !is_all(bytes, 0)).map(|(_, sector)| sector));
    }
    Ok(found)
}

/// Discards or zeroes the middle of a window. The window's ends and aliases must be unchanged, and
/// the middle must hold what the command promises.
fn discard_or_zero(probe: &mut TestContext<'_>, features: &[IoFeature]) -> TestResult {
    let shared = probe.shared;
    skip_if(shared.range.count < 3, "the range is too small")?;
    skip_if(!shared.works(features[0]), "the target lacks the command, or it is skipped")?;
    let count =
        if probe.pass == 0 { FIRST_DISCARD_BYTES } else { DISCARD_BYTES } / shared.offset(1);
    let max_count = (u64::from(shared.info.max_discard_bytes) / shared.offset(1)).max(1);
    for &feature in features.iter().filter(|&&feature| shared.works(feature)) {
        // Use the range's end, which is above a 32-bit boundary if any part of the range is.
        let window =
            probe.prepare(LbaRange::new(shared.range.end().saturating_sub(count), count))?;
        let aliases = aliases::aliases_of(shared, window);
        let before = nonzero_sectors(probe.queue, &aliases)?;
        if before.is_empty() && !aliases.is_empty() && feature == IoFeature::Discard {
            let reason = "the aliases hold only zeros, so a discard that wraps onto them would not be detected";
            shared.ctx.skip("matrix/discard-aliases", reason);
        }
        let edge = (1 + probe.pass % 9).min((window.count - 1) / 2);
        let middle = LbaRange::new(window.first + edge, (window.count - 2 * edge).min(max_count));
        if let Some(io) = test_io(probe.queue, feature, middle) {
            probe.queue.execute(SectorIo { may_fail: feature == IoFeature::ZeroFast, ..io })?;
        }
        let after = nonzero_sectors(probe.queue, &aliases)?;
        if let Some(sector) = before.difference(&after).next() {
            probe.queue.write(window)?;
            return fail(format!(
                "a {} within {window} zeroed sector {sector}, outside the range: its offset wraps at 32 bits",
                feature.name()
            ));
        }
        probe.verify_and_rewrite(window)?;
    }
    Ok(())
}

pub(super) fn discard(probe: &mut TestContext<'_>) -> TestResult {
    discard_or_zero(probe, &[IoFeature::Discard])
}

pub(super) fn zero(probe: &mut TestContext<'_>) -> TestResult {
    discard_or_zero(probe, &[IoFeature::Zero, IoFeature::ZeroNoHole, IoFeature::ZeroFast])
}

/// Writes zeros with a plain write. A target may make a hole, but must replace the old data.
pub(super) fn zero_data(probe: &mut TestContext<'_>) -> TestResult {
    let shared = probe.shared;
    let reason = "with --ledger or --reconnect, zeros cannot be distinguished from a lost write";
    skip_if(shared.tracks_flushes(), reason)?;
    let chunk = shared.limits.chunk_sectors;
    let window = probe.prepare_start(chunk + 1)?;
    let zeroed = window.clip(window.first + probe.pass % 2..window.first + chunk);
    if zeroed.count == 0 {
        return Ok(());
    }
    let request =
        shared.info.request(IoOp::Write, zeroed, probe.queue.pick_dialect(probe.pass, zeroed));
    let (_, reply) = probe.send_with(request, |bytes| bytes.fill(0))?;
    let is_done = reply.completes(request);
    let content = if is_done { SectorContent::Zero } else { SectorContent::Unknown };
    shared.table.set_content(zeroed, content);
    probe.verify_and_rewrite(window)?;
    if !is_done {
        return fail(format!("the {request}, whose data was all zeros, returned {reply}"));
    }
    Ok(())
}

/// Sends commands that the target does not advertise. It must refuse or correctly perform them.
pub(super) fn unadvertised(probe: &mut TestContext<'_>) -> TestResult {
    use IoFeature::{Cache, Discard, Flush, Fua, Zero};
    let shared = probe.shared;
    let mut result = skip("the target advertises every command that this test could try");
    for feature in [Flush, Fua, Discard, Zero, Cache] {
        // An unadvertised flush or FUA guarantees nothing, so it must not count as durable.
        let is_forbidden = forbidden_reason(shared, feature).is_some()
            || (shared.tracks_flushes() && matches!(feature, Flush | Fua));
        if shared.info.support(feature) == FeatureSupport::Unsupported && !is_forbidden {
            let window = probe.prepare_start(1)?;
            let Some(io) = test_io(probe.queue, feature, window) else { continue };
            let reply = probe.attempt(io)?;
            probe.pin(&format!("unadvertised-{}", feature.name()), reply);
            probe.verify_and_rewrite(window)?;
            result = Ok(());
        }
    }
    result
}

pub(super) fn unknown_command(probe: &mut TestContext<'_>) -> TestResult {
    if probe.shared.ctx.quirks().skips(IoOp::Unassigned.name()).is_some() {
        return Err(TestStop::SkippedByQuirk);
    }
    let (_, reply) = probe.send(probe.shared.info.command(IoOp::Unassigned, 0))?;
    probe.pin("random-cmd", reply);
    if let IoReply::Done(_) = reply {
        return fail(
            "the target answered with success to a command number that no specification assigns",
        );
    }
    Ok(())
}
