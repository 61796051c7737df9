//! The seccomp filter: classic BPF over `struct seccomp_data`.

use std::io;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, sock_filter,
};
use serde::{Deserialize, Serialize};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
const X32_CALL_BIT: u32 = 0x4000_0000;
const NUMBER_AT: u32 = 0;
const ARCH_AT: u32 = 4;
const ARGUMENTS_AT: u32 = 16;

/// The filter's message to the tracer that a call uses another ABI than ours.
pub(super) const FOREIGN: u32 = 1;

/// A call at which to stop. Arguments are tested by their low 32 bits.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Trap {
    /// Every call with this number.
    Always(i64),
    /// Those in which `argument` has any of `bits`.
    AnyBit { number: i64, argument: u32, bits: u32 },
    /// Those in which `argument` is `value`.
    Equal { number: i64, argument: u32, value: u32 },
    /// None: each call with this number returns 0 and does nothing. It overrides the traps after it.
    Feigned(i64),
}

impl Trap {
    /// The number of its call.
    pub fn number(self) -> i64 {
        let (Self::Always(number)
        | Self::Feigned(number)
        | Self::AnyBit { number, .. }
        | Self::Equal { number, .. }) = self;
        number
    }
}

fn program(traps: &[Trap]) -> Vec<sock_filter> {
    let op = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: u32| op(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let unless = |test: u32, value: u32, skip: u8| op(BPF_JMP | test, value, 0, skip);
    let stop = |message: u32| op(BPF_RET, libc::SECCOMP_RET_TRACE | message, 0, 0);
    let mut program = vec![
        load(ARCH_AT),
        op(BPF_JMP | BPF_JEQ, AUDIT_ARCH, 1, 0),
        stop(FOREIGN),
        load(NUMBER_AT),
    ];
    if cfg!(target_arch = "x86_64") {
        program.extend([unless(BPF_JSET, X32_CALL_BIT, 1), stop(FOREIGN)]);
    }
    for trap in traps {
        let (number, argument, test, value) = match *trap {
            Trap::Always(number) => {
                program.extend([unless(BPF_JEQ, number as u32, 1), stop(0)]);
                continue;
            }
            Trap::Feigned(number) => {
                program.extend([
                    unless(BPF_JEQ, number as u32, 1),
                    op(BPF_RET, libc::SECCOMP_RET_ERRNO, 0, 0),
                ]);
                continue;
            }
            Trap::AnyBit { number, argument, bits } => (number, argument, BPF_JSET, bits),
            Trap::Equal { number, argument, value } => (number, argument, BPF_JEQ, value),
        };
        let argument = load(ARGUMENTS_AT + 8 * argument);
        program.extend([
            unless(BPF_JEQ, number as u32, 4),
            argument,
            unless(test, value, 1),
            stop(0),
            load(NUMBER_AT),
        ]);
    }
    program.push(op(BPF_RET, SECCOMP_RET_ALLOW, 0, 0));
    program
}

/// Makes this thread, and all that descends from it, stop at `traps`.
pub(super) fn install(traps: &[Trap]) -> io::Result<()> {
    let mut program = program(traps);
    let header = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let attempt = || {
        // SAFETY: `header` describes `program`, and both outlive the call, which copies them.
        let result = unsafe {
            libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::c_ulong::from(libc::SECCOMP_MODE_FILTER),
                &raw const header,
            )
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // Giving up set-user-ID programs is the price of a filter for all but root, which keeps them.
    attempt().or_else(|_| {
        rustix::thread::set_no_new_privs(true)?;
        attempt()
    })
}
