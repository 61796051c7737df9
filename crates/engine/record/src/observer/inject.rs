//! Lists the calls that could go wrong, or makes one of them go wrong.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use brownout_model::{Change, FaultKind, Firing, Mode, Sighting, TreePath, shape};
use brownout_sys::ptrace::Registers;

use super::sight::Sight;
use super::{Observer, Return};
use crate::RecordError;
use crate::calls::{Call, Source};
use crate::tracee::{Tracee, found};

const MOST_SIGHTINGS: usize = 2_000_000;
/// A lasting fault is logged only this often. A loop that retries could strike it for ever.
const MOST_LOGGED: u32 = 20;

#[derive(Default)]
pub(super) struct Injector {
    pub(super) sightings: Vec<Sighting>,
    pub(super) firing: Option<Firing>,
    /// How many calls have been like the fault's.
    fitting: u32,
    shapes: HashMap<TreePath, Arc<str>>,
}

/// What a fault has done to a call.
pub(super) enum Strike {
    /// It will return this without being made.
    Skipped(Return),
    Tampered(Tamper),
}

/// What is left to do when a call returns.
pub(super) enum Tamper {
    /// Put back the argument at an index, and perhaps a word at an address.
    Restore((usize, u64), Option<(u64, u64)>),
    Corrupt(Source),
    /// Have it return this.
    Answer(i64),
}

impl Observer {
    /// Notes `call`, which is named `name`, or strikes it if it is the fault's.
    pub(super) fn inject(
        &mut self,
        tracee: Tracee,
        name: &'static str,
        call: Call,
        arguments: [u64; 6],
    ) -> Result<Option<Strike>, RecordError> {
        let elsewhere = matches!(&self.mode, Mode::Inject(fault) if fault.address.call != name && !matches!(call, Call::Grow { .. }) && !(fault.spreads() && self.injector.firing.is_some()));
        if elsewhere || self.switches.disarmed.load(Ordering::SeqCst) {
            return Ok(None);
        }
        let Some((sight, registers)) =
            self.sight(tracee, name, call, arguments)?.zip(found(tracee.0.registers())?)
        else {
            return Ok(None);
        };
        // Their memory says nothing of the user's program, and a shell that has none can spin for ever.
        if sight.path.is_none() && self.origins.is_launching(tracee, registers.instruction)? {
            return Ok(None);
        }
        let seen = self.sighting(tracee, &sight)?;
        let Mode::Inject(fault) = &self.mode else {
            if self.injector.sightings.len() == MOST_SIGHTINGS {
                return Err(RecordError::Limit("2,000,000 calls that can fail"));
            }
            let callers = self.origins.stack(tracee, registers)?.hash();
            self.injector.sightings.push(Sighting { callers, ..seen });
            return Ok(None);
        };
        let fits = fault.fits(&seen)
            || (fault.spreads()
                && self.injector.firing.is_some()
                && seen.kinds.has(fault.kind)
                && matches!(call, Call::Write { .. } | Call::Copy { .. } | Call::Allocate { .. }));
        self.injector.fitting = self.injector.fitting.saturating_add(u32::from(fits));
        let Some(repeat) =
            self.injector.fitting.checked_sub(fault.address.occurrence).filter(|_| fits)
        else {
            return Ok(None);
        };
        self.injector.firing = Some(Firing { recurs: repeat > 0 });
        if repeat > 0 && !fault.lasting {
            return Ok(None);
        }
        let (kind, entering) = (fault.kind, Return { tracee, call: sight.call, registers });
        if repeat < MOST_LOGGED {
            let caller = self.caller(entering, sight.call)?;
            self.log.push(Change::Fault { path: sight.path, effect: kind.effect() }, caller)?;
        }
        Ok(found(strike(entering, kind, call, arguments, sight.shorter))?)
    }

    fn sighting(&mut self, tracee: Tracee, sight: &Sight) -> io::Result<Sighting> {
        let path = sight.path.as_ref().map(|path| {
            let known = self.injector.shapes.entry(path.clone());
            (known.key().clone(), Arc::clone(known.or_insert_with_key(|path| shape(path).into())))
        });
        let process = self.origins.name(tracee)?;
        Ok(Sighting {
            process,
            call: sight.call,
            path,
            kinds: sight.kinds,
            callers: 0,
            point: self.log.now(),
        })
    }
}

/// The error that `kind` makes a call return, or 0.
fn errno(kind: FaultKind) -> i32 {
    match kind {
        FaultKind::Eio => libc::EIO,
        FaultKind::Enospc => libc::ENOSPC,
        FaultKind::Edquot => libc::EDQUOT,
        FaultKind::Eacces => libc::EACCES,
        FaultKind::Eintr => libc::EINTR,
        FaultKind::Enomem => libc::ENOMEM,
        _ => 0,
    }
}

fn strike(
    entering: Return,
    kind: FaultKind,
    call: Call,
    arguments: [u64; 6],
    shorter: u64,
) -> io::Result<Strike> {
    let (tracee, result) = (entering.tracee, -i64::from(errno(kind)));
    let mut word = None;
    let (index, changed) = match (kind, call) {
        // Linux closes the descriptor whatever it reports.
        (_, Call::Close(_)) => return Ok(Strike::Tampered(Tamper::Answer(result))),
        (FaultKind::CorruptRead, Call::Read { into, .. }) => {
            return Ok(Strike::Tampered(Tamper::Corrupt(into)));
        }
        (_, Call::Grow { is_brk: true }) => (0, 0),
        (FaultKind::ShortRead | FaultKind::ShortWrite, Call::Copy { from, .. }) => {
            (from.len_at, shorter)
        }
        (
            FaultKind::ShortRead | FaultKind::ShortWrite,
            Call::Read { into: source, .. } | Call::Write { source, .. },
        ) => {
            if let Source::Vector { pointer, .. } = source {
                let (index, [_, len], before) = piece_at(tracee, source, shorter - 1)?;
                let length_field = pointer + 16 * index + 8;
                tracee.0.write_word(length_field, shorter - before)?;
                word = Some((length_field, len));
                (2, index + 1)
            } else {
                (2, shorter)
            }
        }
        _ => {
            tracee.0.skip_call(result)?;
            return Ok(Strike::Skipped(Return {
                registers: Registers { result, ..entering.registers },
                ..entering
            }));
        }
    };
    tracee.0.set_argument(index, changed)?;
    Ok(Strike::Tampered(Tamper::Restore((index, arguments[index]), word)))
}

/// The piece of `source` that holds its byte `at`: its index, itself, and how many bytes precede it.
fn piece_at(tracee: Tracee, source: Source, at: u64) -> io::Result<(u64, [u64; 2], u64)> {
    let mut before = 0;
    for (index, [address, len]) in (0..).zip(tracee.pieces(source)?) {
        if at - before < len {
            return Ok((index, [address, len], before));
        }
        before += len;
    }
    Err(io::Error::from_raw_os_error(libc::EFAULT))
}

impl Tamper {
    pub(super) fn finish(self, done: Return) -> io::Result<()> {
        let tid = done.tracee.0;
        match self {
            Self::Restore((index, argument), word) => {
                word.map_or(Ok(()), |(address, word)| tid.write_word(address, word))?;
                tid.restore_argument(index, argument)
            }
            Self::Answer(result) => tid.set_result(result),
            Self::Corrupt(_) if done.registers.result <= 0 => Ok(()),
            Self::Corrupt(source) => {
                // Most of a page is unused zeros, so the bit is in the middle one of the other bytes.
                let bytes = done.tracee.gather(source, done.value())?;
                let mut used = (0..).zip(&bytes).filter(|(_, byte)| **byte != 0);
                let at = used.nth(used.clone().count() / 2).map_or(0, |(at, _)| at);
                let (_, [address, _], before) = piece_at(done.tracee, source, at)?;
                let address = address + at - before;
                let [word] = done.tracee.words(address & !7)?;
                tid.write_word(address & !7, word ^ 1 << (8 * (address & 7)))
            }
        }
    }
}
