//! The negative control, which proves that the verifier can fail. It damages a copy of a good
//! sector in each of four ways, and requires each to be detected and classified correctly.

use brownout_base::{Check, Status};

use super::classify::{BadSector, DamageKind};
use super::guarded_link::PREFILLS;
use super::io_queue::IoQueue;
use super::{EarlyExit, EngineResult};
use crate::LbaRange;
use crate::pattern::WriteOrigin;
use crate::target::IoOp;

/// Runs the control. `queue` must be idle, and the range must have been filled.
pub(super) fn run(queue: &mut IoQueue<'_>) -> EngineResult {
    let (shared, first) = (queue.shared, LbaRange::new(queue.shared.range.first, 1));
    queue.transfer(IoOp::Write, first)?;
    queue.transfer(IoOp::Read, first)?;
    let read = queue
        .link
        .try_read(shared.request(IoOp::Read, first, queue.pick_dialect(0, first)), PREFILLS[0])?;
    queue.drain()?;
    let generation = shared.table.expected(first.first).generation;
    let is_detected = |kind: DamageKind| {
        let Some(mut bytes) = read.as_ref().map(|buffer| buffer.bytes().to_vec()) else {
            return false;
        };
        let mut rewrite = |sector: u64, generation: u64| {
            shared.pattern.fill(
                &mut bytes,
                sector,
                generation,
                WriteOrigin { serial: 0, queue: 0, sectors: LbaRange::new(sector, 1) },
            );
        };
        match kind {
            DamageKind::WrongSector => rewrite(first.first + 1, generation),
            DamageKind::StaleGeneration => rewrite(first.first, generation - 1),
            DamageKind::HeaderCorrupt => bytes[20] ^= 1,
            DamageKind::PayloadMismatch => bytes[shared.sector_bytes() - 9] ^= 1,
        }
        shared.verify(&bytes, first.first).is_err_and(|(sector, expected)| {
            let (pattern, found) = (&shared.pattern, bytes.as_slice());
            let bad_sector = BadSector {
                pattern,
                sector,
                expected,
                found,
                is_correct_alone: false,
                covering_writes: &[],
                last_change: None,
            };
            bad_sector.diagnose().kind == kind
        })
    };
    let was_correct = read.as_ref().is_some_and(|buffer| {
        shared.verify(buffer.bytes(), first.first).is_ok_and(|bytes| bytes > 0)
    });
    if was_correct && DamageKind::ALL.into_iter().all(is_detected) {
        shared.ctx.pass(
            "control/damage-is-seen",
            "the verifier detected and classified all four kinds of deliberate damage",
        );
        return Ok(());
    }
    let message = "the control failed: a sector could not be read back, or deliberate damage to it was not detected. An expected failure above may be the cause";
    shared.ctx.check(Check::new("control/damage-is-seen", Status::CouldNotRun, message));
    Err(EarlyExit::Failed)
}
