//! The architecture-specific types and registers of the stack unwinder.

use brownout_sys::ptrace::Registers;
#[cfg(target_arch = "aarch64")]
use framehop::aarch64::{PtrAuthMask, UnwindRegsAarch64};
#[cfg(target_arch = "x86_64")]
use framehop::x86_64::UnwindRegsX86_64;
use framehop::{CacheNative, MayAllocateDuringUnwind, UnwinderNative};

use super::runtime::FrameRegisters;

pub(super) type UnwindCache = CacheNative<MayAllocateDuringUnwind>;
pub(super) type NativeUnwinder = UnwinderNative<bytes::Bytes, MayAllocateDuringUnwind>;

/// The registers from which the innermost frame is unwound.
#[cfg(target_arch = "x86_64")]
pub(super) fn initial_registers(registers: Registers) -> UnwindRegsX86_64 {
    UnwindRegsX86_64::new(registers.instruction, registers.stack, registers.frame)
}

/// The registers from which the innermost frame is unwound.
#[cfg(target_arch = "aarch64")]
pub(super) fn initial_registers(registers: Registers) -> UnwindRegsAarch64 {
    let Registers { link, stack, frame, signature_bits, .. } = registers;
    UnwindRegsAarch64::new_with_ptr_auth_mask(PtrAuthMask(!signature_bits), link, stack, frame)
}

/// The registers of the frame at `instruction`, which unwinding has reached with `state`.
#[cfg(target_arch = "x86_64")]
pub(super) fn frame_registers(instruction: u64, state: &UnwindRegsX86_64) -> FrameRegisters {
    FrameRegisters { instruction, stack: state.sp(), frame: state.bp() }
}

/// The registers of the frame at `instruction`, which unwinding has reached with `state`.
#[cfg(target_arch = "aarch64")]
pub(super) fn frame_registers(instruction: u64, state: &UnwindRegsAarch64) -> FrameRegisters {
    FrameRegisters { instruction, stack: state.sp(), frame: state.fp() }
}
