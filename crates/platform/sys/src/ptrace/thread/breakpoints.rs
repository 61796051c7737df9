//! Hardware breakpoints, which stop one thread with SIGTRAP and leave the program's code unchanged.

use std::io;

use super::{Tid, arch};

/// How many breakpoints a thread can have.
pub const MAX_BREAKPOINTS: usize = 4;
/// How far from an instruction the two ends of its loop are searched for.
const MAX_LOOP_BYTES: usize = 512;

impl Tid {
    /// Replaces the thread's breakpoints by the first [`MAX_BREAKPOINTS`] of `addresses`. Returns
    /// false, and leaves none, if the machine does not have that many to spare.
    pub fn set_breakpoints(self, addresses: &[u64]) -> io::Result<bool> {
        match self.load_breakpoints(&addresses[..addresses.len().min(MAX_BREAKPOINTS)]) {
            Ok(()) => Ok(true),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Err(error),
            // Kernels, hypervisors and sandboxes refuse with many different errors.
            Err(_refused) => {
                let _ = self.load_breakpoints(&[]);
                Ok(false)
            }
        }
    }

    /// At a stop for SIGTRAP, the address of the hardware breakpoint that caused it, if one did.
    pub fn breakpoint_address(self) -> io::Result<Option<u64>> {
        let info = self.signal_info()?;
        let is_breakpoint = info.si_signo == libc::SIGTRAP && info.si_code == libc::TRAP_HWBKPT;
        // SAFETY: a SIGTRAP with this code has an address.
        Ok(is_breakpoint.then(|| unsafe { info.si_addr() } as u64))
    }

    /// Guesses where the loops around `instruction` end, innermost first: after each branch that
    /// follows it and leads back to it. The code is not disassembled, so a guess may not even be
    /// the start of an instruction. A breakpoint there is never reached.
    pub fn loop_ends(self, instruction: u64) -> io::Result<Vec<u64>> {
        let mut code = [0; MAX_LOOP_BYTES];
        let len = self.read_memory(instruction, &mut code)?;
        let mut ends = Vec::new();
        for at in (0..len).step_by(arch::INSTRUCTION_ALIGNMENT) {
            if let Some((branch_len, distance)) = arch::decode_branch(&code[at..len])
                && (-(MAX_LOOP_BYTES as i64)..=0).contains(&(at as i64 + distance))
            {
                ends.push(instruction + at as u64 + branch_len);
            }
        }
        Ok(ends)
    }
}
