//! A thread's registers on x86-64, where a call's result has a register to itself.

use std::io;

use libc::user_regs_struct;

use super::{Registers, Syscall, Tid};

impl Tid {
    /// Its registers.
    pub fn registers(self) -> io::Result<Registers> {
        let all = self.all_registers()?;
        Ok(Registers {
            instruction: all.rip,
            stack: all.rsp,
            frame: all.rbp,
            link: 0,
            signature_bits: 0,
            result: all.rax as i64,
        })
    }

    /// Makes the call that it is entering return `result`, without being made.
    pub fn skip_call(self, result: i64) -> io::Result<()> {
        self.change_registers(|all| (all.orig_rax, all.rax) = (u64::MAX, result as u64))
    }

    /// Replaces the result of the call that it is returning from.
    pub fn set_result(self, result: i64) -> io::Result<()> {
        self.change_registers(|all| all.rax = result as u64)
    }

    /// Replaces an argument of the call that it is entering. See [`Self::restore_argument`].
    pub fn set_argument(self, index: usize, value: u64) -> io::Result<()> {
        self.change_registers(|user_regs_struct { rdi, rsi, rdx, r10, r8, r9, .. }| {
            if let Some(register) = [rdi, rsi, rdx, r10, r8, r9].into_iter().nth(index) {
                *register = value;
            }
        })
    }

    /// Puts back an argument of the call that it is returning from, as its program relies on.
    pub fn restore_argument(self, index: usize, value: u64) -> io::Result<()> {
        self.set_argument(index, value)
    }

    /// Prepares for it to be killed in the call that it is entering.
    pub fn mark_unmade(self, _call: &Syscall) -> io::Result<Unmade> {
        Ok(Unmade(()))
    }
}

/// What tells whether a thread was killed before its call had a result.
#[derive(Clone, Copy, Debug)]
pub struct Unmade(());

impl Unmade {
    /// The registers of an exiting thread, with an error as the result if its call has none.
    pub fn settle(self, registers: Registers) -> Registers {
        // The kernel itself leaves one there until the call has run.
        registers
    }
}
