//! The negative control, which proves that the verifier can fail. It damages a copy of a good
//! sector in each of four ways, and requires each to be detected and classified correctly.

use brownout_base::Status;

use super::classify::{BadSector, DamageKind};
use super::io_queue::IoQueue;
use super::shared::SharedState;
use super::{EarlyExit, EngineResult};
use crate::LbaRange;
use crate::pattern::WriteOrigin;
use crate::target::IoOp;

const ID: &str = "control/damage-is-seen";

/// Whether the verifier diagnoses `kind` in a damaged copy of `good`, the data of `sector`.
fn detects(shared: &SharedState, good: &[u8], sector: u64, kind: DamageKind) -> bool {
    let mut bytes = good.to_vec();
    let generation = shared.table.expected(sector).generation;
    let mut rewrite = |sector: u64, generation: u64| {
        shared.pattern.fill(&mut bytes, sector, generation, WriteOrigin::unknown(sector));
    };
    match kind {
        DamageKind::WrongSector => rewrite(sector + 1, generation),
        DamageKind::StaleGeneration => rewrite(sector, generation - 1),
        DamageKind::HeaderCorrupt => bytes[20] ^= 1,
        DamageKind::PayloadMismatch => bytes[good.len() - 9] ^= 1,
    }
    shared.verify(&bytes, sector).is_err_and(|(sector, expected)| {
        BadSector::new(&shared.pattern, sector, expected, &bytes).diagnose().kind == kind
    })
}

/// Runs the control. `queue` must be idle, and the range must have been filled.
pub(super) fn run(queue: &mut IoQueue) -> EngineResult {
    let shared = queue.shared;
    let sector = shared.range.first;
    queue.write(LbaRange::one(sector))?;
    queue.verify(LbaRange::one(sector))?;
    let read = queue.link.try_read(queue.request(IoOp::Read, LbaRange::one(sector)))?;
    queue.drain()?;
    if let Some(good) = read
        && shared.verify(good.bytes(), sector).is_ok_and(|bytes| bytes > 0)
        && DamageKind::ALL.into_iter().all(|kind| detects(shared, good.bytes(), sector, kind))
    {
        let message = "the verifier detected and classified all four kinds of deliberate damage";
        shared.ctx.simple_check(ID, Status::Pass, message);
        return Ok(());
    }
    let message = "the control failed: a sector could not be read back, or deliberate damage to it was not detected. An expected failure above may be the cause";
    shared.ctx.simple_check(ID, Status::CouldNotRun, message);
    Err(EarlyExit::Failed)
}
