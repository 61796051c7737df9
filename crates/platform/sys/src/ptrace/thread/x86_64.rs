//! Register access on x86-64, where a system call's result does not overwrite an argument.

use std::io;

use libc::user_regs_struct;

use super::{Registers, Syscall, Tid};

impl Tid {
    /// Reads the thread's registers.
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

    /// Skips the system call that the thread is entering, and makes it return `result`.
    pub fn skip_call(self, result: i64) -> io::Result<()> {
        self.change_registers(|all| (all.orig_rax, all.rax) = (u64::MAX, result as u64))
    }

    /// Replaces the result of the system call that the thread is returning from.
    pub fn set_result(self, result: i64) -> io::Result<()> {
        self.change_registers(|all| all.rax = result as u64)
    }

    /// Replaces an argument of the system call that the thread is entering. Undo this with
    /// [`Self::restore_argument`].
    pub fn set_argument(self, index: usize, value: u64) -> io::Result<()> {
        self.change_registers(|user_regs_struct { rdi, rsi, rdx, r10, r8, r9, .. }| {
            if let Some(register) = [rdi, rsi, rdx, r10, r8, r9].into_iter().nth(index) {
                *register = value;
            }
        })
    }

    /// Restores an argument register when a system call returns, because programs expect the kernel
    /// to preserve it.
    pub fn restore_argument(self, index: usize, value: u64) -> io::Result<()> {
        self.set_argument(index, value)
    }

    /// Makes the thread run another system call than the one that it is entering. When that returns,
    /// use [`Self::finish_call`] or [`Self::restart_call`].
    pub fn replace_call(self, number: i64, arguments: [u64; 6]) -> io::Result<()> {
        self.change_registers(|all| {
            all.orig_rax = number as u64;
            [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9] = arguments;
        })
    }

    /// Makes the replaced system call that the thread is returning from look like `call`, returning
    /// `result`.
    pub fn finish_call(self, call: &Syscall, result: i64) -> io::Result<()> {
        self.change_registers(|all| {
            all.rax = result as u64;
            [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9] = call.arguments;
        })
    }

    /// Makes the thread, which is returning from a replaced system call, enter `call` again.
    pub fn restart_call(self, call: &Syscall) -> io::Result<()> {
        self.change_registers(|all| {
            // The `syscall` instruction is two bytes long.
            (all.rax, all.rip) = (call.number.unwrap_or(-1) as u64, call.instruction - 2);
            [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9] = call.arguments;
        })
    }

    /// Marks the system call that the thread is entering, in case the thread is killed during it.
    pub fn mark_pending(self, _call: &Syscall) -> io::Result<PendingCall> {
        Ok(PendingCall(()))
    }
}

/// Marks a system call in progress, to tell whether a killed thread had completed the call.
#[derive(Clone, Copy, Debug)]
pub struct PendingCall(());

impl PendingCall {
    /// Returns the registers of an exiting thread, with an error as the result if the call never
    /// completed.
    pub fn final_registers(self, registers: Registers) -> Registers {
        // The kernel itself keeps -ENOSYS in `rax` until the call has run.
        registers
    }
}
