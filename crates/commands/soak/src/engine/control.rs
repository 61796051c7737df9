//! The negative control: each class of damage, done on purpose to a sector that the target returned, must be noticed and named.

use brownout_base::{Check, Status};

use super::classify::{Case, Class};
use super::lane::Lane;
use super::port::PREFILLS;
use super::{Halt, Step};
use crate::Sectors;
use crate::pattern::Origin;
use crate::target::Op;

/// The lane is idle, and the range has been filled.
pub(super) fn run(lane: &mut Lane<'_>) -> Step {
    let (world, first) = (lane.world, Sectors::new(lane.world.range.first, 1));
    lane.cover(Op::Write, first)?;
    lane.cover(Op::Read, first)?;
    let read =
        lane.port.fetch(world.request(Op::Read, first, lane.dialect(0, first)), PREFILLS[0])?;
    lane.drain()?;
    let generation = world.table.expected(first.first).generation;
    let is_noticed = |class: Class| {
        let Some(mut bytes) = read.as_ref().map(|buffer| buffer.bytes().to_vec()) else {
            return false;
        };
        let mut rewrite = |sector: u64, generation: u64| {
            world.pattern.write(
                &mut bytes,
                sector,
                generation,
                Origin { serial: 0, lane: 0, sectors: Sectors::new(sector, 1) },
            );
        };
        match class {
            Class::WrongSector => rewrite(first.first + 1, generation),
            Class::StaleGeneration => rewrite(first.first, generation - 1),
            Class::HeaderCorrupt => bytes[20] ^= 1,
            Class::PayloadMismatch => bytes[world.sector_bytes() - 9] ^= 1,
        }
        world.verify(&bytes, first.first).is_err_and(|(sector, expected)| {
            let (pattern, found) = (&world.pattern, bytes.as_slice());
            let case = Case {
                pattern,
                sector,
                expected,
                found,
                is_right_alone: false,
                witnesses: &[],
                last_change: None,
            };
            case.diagnose().class == class
        })
    };
    let was_sound = read.as_ref().is_some_and(|buffer| {
        world.verify(buffer.bytes(), first.first).is_ok_and(|bytes| bytes > 0)
    });
    if was_sound && Class::ALL.into_iter().all(is_noticed) {
        world.desk.pass(
            "control/damage-is-seen",
            "four kinds of damage that were done on purpose were each seen and named",
        );
        return Ok(());
    }
    let message = "the control failed: a sector could not be read back, or damage to it went unseen. Look for an excused failure above";
    world.desk.check(Check::new("control/damage-is-seen", Status::CouldNotRun, message));
    Err(Halt::Failed)
}
