//! What a target advertises against what it does: flush, FUA, discard, zeroing and the rest.

use std::collections::BTreeSet;

use brownout_base::{Check, Status};

use super::Outcome;
use super::probe::Probe;
use crate::Sectors;
use crate::engine::lane::{Lane, Order};
use crate::engine::table::Content;
use crate::engine::world::World;
use crate::engine::{Step, aliases};
use crate::pattern::is_all;
use crate::target::{Answer, Feature, Hint, Op, Refusal, Request, Support};

/// Large enough to hold a whole cluster of most image formats, with parts of two more.
const BLANKED_BYTES: u64 = 256 << 10;
/// The same for the first pass. Real clients blank far more at once than they write.
const MOST_BLANKED_BYTES: u64 = 9 << 20;

/// The request that shows whether `feature` works. SCSI commands are for `-X` alone.
fn trial(feature: Feature) -> Option<(Op, Hint)> {
    Some(match feature {
        Feature::Flush => (Op::Flush, Hint::None),
        Feature::Fua => (Op::Write, Hint::Fua),
        Feature::Discard => (Op::Discard, Hint::None),
        Feature::Zero => (Op::Zero, Hint::None),
        Feature::ZeroAllocated => (Op::Zero, Hint::Allocated),
        Feature::ZeroFast => (Op::Zero, Hint::Fast),
        Feature::Status => (Op::Status, Hint::None),
        Feature::Cache => (Op::Cache, Hint::None),
        Feature::WholeRead => (Op::Read, Hint::Whole),
        Feature::Geometry => (Op::Geometry, Hint::None),
        Feature::Scsi => return None,
    })
}

/// Why `feature` must not be used, whatever the target says.
fn ban(world: &World<'_>, feature: Feature) -> Option<String> {
    let (op, effects) = (trial(feature)?.0, world.desk.effects());
    let is_blanking = matches!(op, Op::Discard | Op::Zero);
    let quirk = effects.skips(feature.name()).or(effects.skips(op.name()).filter(|_| is_blanking));
    let ledger = (is_blanking && world.desk.plan.keeps_ledger)
        .then(|| "a ledger cannot tell zeros from a lost write".to_owned());
    quirk.map(|quirk| format!("quirk {quirk}")).or(ledger)
}

fn order(lane: &Lane<'_>, feature: Feature, window: Sectors) -> Option<Order> {
    let (op, hint) = trial(feature)?;
    let sectors = if matches!(op, Op::Flush | Op::Geometry) { Sectors::default() } else { window };
    Some(Order { hint, may_fail: true, ..Order::new(op, sectors, lane.dialect(0, sectors)) })
}

/// Takes the target at its word until `advertised` has run, and counts what is banned as skipped.
pub(super) fn take_on_trust(lane: &Lane<'_>) {
    let (world, desk) = (lane.world, lane.world.desk);
    for feature in Feature::ALL {
        let support = world.facts.support(feature);
        match ban(world, feature)
            .filter(|_| matches!(support, Support::Advertised | Support::Unstated))
        {
            Some(reason) => desk.skip(format!("command/{}", feature.name()), reason),
            None => world.set_working(feature, support == Support::Advertised),
        }
    }
    for name in world.facts.dialects.iter().map(|dialect| dialect.name()).chain(["abort"]) {
        desk.effects()
            .skips(name)
            .into_iter()
            .for_each(|quirk| desk.skip(format!("command/{name}"), format!("quirk {quirk}")));
    }
}

/// Notes whether `feature` works, given the `answer` to its trial. Returns what is wrong, if that is a broken promise.
fn judge(world: &World<'_>, feature: Feature, order: Order, answer: Answer) -> Option<String> {
    let (desk, name) = (world.desk, feature.name());
    let request =
        Request { hint: order.hint, ..world.request(order.op, order.sectors, order.dialect) };
    let refusal = if let Answer::Refused(refusal) = answer { Some(refusal) } else { None };
    // Whether zeroing is fast may depend on what is there.
    let is_slow = feature == Feature::ZeroFast && refusal.is_some_and(Refusal::is_unsupported);
    let works = is_slow
        || answer == Answer::Done(request.len.into())
        || (order.op == Op::Geometry && refusal.is_none());
    world.set_working(feature, works);
    desk.pin(name, if works { "works".to_owned() } else { answer.to_string() });
    let is_excused = refusal.is_some_and(|refusal| {
        let is_absent =
            feature == Feature::Cache || refusal.is_unsupported() || refusal.is_invalid();
        desk.effects().expects(order.op, refusal).is_some()
            || (is_absent && world.facts.support(feature) == Support::Unstated)
    });
    let claim = if world.facts.support(feature) == Support::Advertised {
        "is advertised and not implemented"
    } else {
        "fails"
    };
    (!works && !is_excused).then(|| format!("{name} {claim}: the {request} gave {answer}"))
}

/// Finds out whether flush works, which the fill needs to know.
pub(in crate::engine) fn try_flush(lane: &mut Lane<'_>) -> Step {
    let world = lane.world;
    let is_offered =
        matches!(world.facts.support(Feature::Flush), Support::Advertised | Support::Unstated);
    if let Some(order) = order(lane, Feature::Flush, Sectors::default())
        .filter(|_| is_offered && ban(world, Feature::Flush).is_none())
        && let Some(message) = judge(world, Feature::Flush, order, lane.perform(order)?)
    {
        world.desk.find(Check::new("matrix/advertised", Status::Fail, message), None);
    }
    Ok(())
}

pub(super) fn advertised(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (world, mut broken) = (probe.world, Vec::new());
    let most = (4096 / world.offset(1))
        .min(world.shape.usual)
        .min(u64::from(world.facts.most_blanked_bytes) / world.offset(1));
    let window = probe.fresh(most.max(1))?;
    for feature in Feature::ALL.into_iter().filter(|&feature| ban(world, feature).is_none()) {
        match (world.facts.support(feature), order(probe.lane, feature, window)) {
            (Support::Denied, Some(_)) => world.desk.pin(feature.name(), "not-advertised"),
            (Support::Advertised | Support::Unstated, Some(order)) => {
                broken.extend(judge(world, feature, order, probe.attempt(order)?));
                probe.lane.cover(Op::Read, window)?;
                if order.op.alters() {
                    probe.lane.cover(Op::Write, window)?;
                }
            }
            _ => {}
        }
    }
    Ok(if broken.is_empty() { Outcome::Held } else { Outcome::Failed(broken.join("\n")) })
}

/// Those of `parts` that are not zeros.
fn filled(probe: &mut Probe<'_, '_>, parts: &[Sectors]) -> Step<BTreeSet<u64>> {
    let mut found = BTreeSet::new();
    for &part in parts {
        let bytes = probe.lane.contents(part)?.unwrap_or_default();
        let sectors = bytes.chunks(probe.world.sector_bytes()).zip(part.numbers());
        found.extend(sectors.filter(|(bytes, _)| !is_all(bytes, 0)).map(|(_, sector)| sector));
    }
    Ok(found)
}

/// Blanks all but the ends of a window. The ends must stay, and the middle must be what the table then says.
fn blank(probe: &mut Probe<'_, '_>, features: &[Feature]) -> Step<Outcome> {
    let world = probe.world;
    if world.range.count < 3 {
        return Ok(Outcome::Skipped("the range is too small"));
    }
    if !world.works(features[0]) {
        return Ok(Outcome::Skipped("the command is absent, or left out"));
    }
    for &feature in features.iter().filter(|&&feature| world.works(feature)) {
        // At the range's end, which is above a boundary if any of it is.
        let count =
            if probe.pass == 0 { MOST_BLANKED_BYTES } else { BLANKED_BYTES } / world.offset(1);
        let window = probe.renew(Sectors::new(world.range.end().saturating_sub(count), count))?;
        let aliases = aliases::of(world, window);
        let before = filled(probe, &aliases)?;
        if before.is_empty() && !aliases.is_empty() && feature == Feature::Discard {
            world.desk.skip(
                "matrix/discard-aliases".to_owned(),
                "they hold only zeros, so a discard that wraps would not show",
            );
        }
        let edge = (1 + probe.pass % 9).min((window.count - 1) / 2);
        let count = (window.count - 2 * edge)
            .min((u64::from(world.facts.most_blanked_bytes) / world.offset(1)).max(1));
        if let Some(order) = order(probe.lane, feature, Sectors::new(window.first + edge, count)) {
            probe.lane.perform(Order { may_fail: feature == Feature::ZeroFast, ..order })?;
        }
        let after = filled(probe, &aliases)?;
        if let Some(sector) = before.difference(&after).next() {
            probe.lane.cover(Op::Write, window)?;
            return Ok(Outcome::Failed(format!(
                "a {} within {window} emptied sector {sector}, outside the range: its offset wraps at 32 bits",
                feature.name()
            )));
        }
        probe.lane.cover(Op::Read, window)?;
        probe.lane.cover(Op::Write, window)?;
    }
    Ok(Outcome::Held)
}

pub(super) fn discard(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    blank(probe, &[Feature::Discard])
}

pub(super) fn zero(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    blank(probe, &[Feature::Zero, Feature::ZeroAllocated, Feature::ZeroFast])
}

/// A target may treat a plain write of zeros as a hole, and must still replace what was there.
pub(super) fn zero_data(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let world = probe.world;
    if world.tracks_flushes() {
        return Ok(Outcome::Skipped("zeros could not be told from a write that may be lost"));
    }
    let window = probe.fresh(world.shape.usual + 1)?;
    let zeroed = window.within(window.first + probe.pass % 2..window.first + world.shape.usual);
    let request = world.request(Op::Write, zeroed, probe.lane.dialect(probe.pass, zeroed));
    if zeroed.count > 0 {
        let (_, answer) = probe.send_with(request, |bytes| bytes.fill(0))?;
        let is_done = answer == Answer::Done(request.len.into());
        world.table.mark(zeroed, if is_done { Content::Zero } else { Content::Unknown });
        probe.lane.cover(Op::Read, window)?;
        probe.lane.cover(Op::Write, window)?;
        if !is_done {
            return Ok(Outcome::Failed(format!("the {request}, which were zeros, gave {answer}")));
        }
    }
    Ok(Outcome::Held)
}

/// What was not offered may be refused, or done right.
pub(super) fn unadvertised(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (world, mut outcome) =
        (probe.world, Outcome::Skipped("the target advertises all that could be tried"));
    for feature in [Feature::Flush, Feature::Fua, Feature::Discard, Feature::Zero, Feature::Cache] {
        // An unadvertised FUA promises nothing.
        let is_banned = ban(world, feature).is_some()
            || (world.tracks_flushes() && matches!(feature, Feature::Flush | Feature::Fua));
        if world.facts.support(feature) == Support::Denied && !is_banned {
            let window = probe.fresh(1)?;
            let Some(order) = order(probe.lane, feature, window) else { continue };
            let answer = probe.attempt(order)?;
            probe.pin(&format!("unadvertised-{}", feature.name()), answer);
            probe.lane.cover(Op::Read, window)?;
            probe.lane.cover(Op::Write, window)?;
            outcome = Outcome::Held;
        }
    }
    Ok(outcome)
}

pub(super) fn unknown_command(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    if probe.world.desk.effects().skips(Op::Unknown.name()).is_some() {
        return Ok(Outcome::Skipped(super::SKIPPED_BY_QUIRK));
    }
    let (_, answer) = probe.send(Request::new(Op::Unknown, 0, 0, probe.world.facts.dialects[0]))?;
    probe.pin("random-cmd", answer);
    Ok(match answer {
        Answer::Done(_) => Outcome::Failed(
            "a command that no specification assigns was answered with success".to_owned(),
        ),
        _ => Outcome::Held,
    })
}
