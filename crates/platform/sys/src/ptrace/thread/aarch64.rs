//! A thread's registers on aarch64, where `x0` is both a call's first argument and its result.

use std::io;
use std::sync::OnceLock;

use super::{Registers, Syscall, Tid};

const NT_ARM_SYSTEM_CALL: usize = 0x404;
const NT_ARM_PAC_MASK: usize = 0x406;
const FRAME: usize = 29;
const LINK: usize = 30;

/// The calls that take a descriptor first and return a count, which may be the same number.
const COUNTING: [i64; 8] = {
    use libc::*;
    [
        SYS_write,
        SYS_pwrite64,
        SYS_writev,
        SYS_pwritev,
        SYS_pwritev2,
        SYS_sendfile,
        SYS_splice,
        SYS_copy_file_range,
    ]
};
/// The kernel reads only the low half of a descriptor, and no count has this bit.
const UNMADE_BIT: u64 = 1 << 62;

impl Tid {
    /// Its registers.
    pub fn registers(self) -> io::Result<Registers> {
        let all = self.all_registers()?;
        Ok(Registers {
            instruction: all.pc,
            stack: all.sp,
            frame: all.regs[FRAME],
            link: all.regs[LINK],
            signature_bits: self.signature_bits()?,
            result: all.regs[0] as i64,
        })
    }

    fn signature_bits(self) -> io::Result<u64> {
        static OF_THIS_MACHINE: OnceLock<u64> = OnceLock::new();
        if let Some(&bits) = OF_THIS_MACHINE.get() {
            return Ok(bits);
        }
        // SAFETY: any bits are valid for integers.
        let bits = match unsafe { self.register_set::<[u64; 2]>(NT_ARM_PAC_MASK) } {
            Ok([_of_data, of_code]) => of_code,
            // The processor or the kernel has no pointer authentication.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => 0,
            Err(error) => return Err(error),
        };
        Ok(*OF_THIS_MACHINE.get_or_init(|| bits))
    }

    /// Makes the call that it is entering return `result`, without being made.
    pub fn skip_call(self, result: i64) -> io::Result<()> {
        // The kernel has already taken the call's number from `x8`.
        self.set_register_set(NT_ARM_SYSTEM_CALL, &-1_i32)?;
        self.set_result(result)
    }

    /// Replaces the result of the call that it is returning from.
    pub fn set_result(self, result: i64) -> io::Result<()> {
        self.set_argument(0, result as u64)
    }

    /// Replaces an argument of the call that it is entering. See [`Self::restore_argument`].
    pub fn set_argument(self, index: usize, value: u64) -> io::Result<()> {
        self.change_registers(|all| {
            if let Some(register) = all.regs[..6].get_mut(index) {
                *register = value;
            }
        })
    }

    /// Puts back an argument of the call that it is returning from, as its program relies on.
    pub fn restore_argument(self, index: usize, value: u64) -> io::Result<()> {
        // The result has replaced the first, and a call that restarts gets the kernel's copy of it.
        if index == 0 { Ok(()) } else { self.set_argument(index, value) }
    }

    /// Prepares for it to be killed in the call that it is entering.
    pub fn mark_unmade(self, call: &Syscall) -> io::Result<Unmade> {
        let mut first = call.arguments[0];
        if call.number.is_some_and(|number| COUNTING.contains(&number)) {
            first |= UNMADE_BIT;
            self.set_argument(0, first)?;
        }
        Ok(Unmade { first, instruction: call.instruction })
    }
}

/// What tells whether a thread was killed before its call had a result.
#[derive(Clone, Copy, Debug)]
pub struct Unmade {
    first: u64,
    instruction: u64,
}

impl Unmade {
    /// The registers of an exiting thread, with an error as the result if its call has none.
    pub fn settle(self, registers: Registers) -> Registers {
        // A call that never began has left `x0` alone. One that was interrupted has been wound back.
        if registers.result as u64 == self.first || registers.instruction != self.instruction {
            return Registers { result: -i64::from(libc::ENOSYS), ..registers };
        }
        registers
    }
}
