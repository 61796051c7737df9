//! The architecture-specific types and registers of the stack unwinder.

use brownout_sys::ptrace::Registers;
#[cfg(target_arch = "aarch64")]
use framehop::aarch64::{PtrAuthMask, UnwindRegsAarch64};
#[cfg(target_arch = "x86_64")]
use framehop::x86_64::UnwindRegsX86_64;
use framehop::{CacheNative, MayAllocateDuringUnwind, UnwinderNative};

pub(super) type UnwindCache = CacheNative<MayAllocateDuringUnwind>;
pub(super) type NativeUnwinder = UnwinderNative<bytes::Bytes, MayAllocateDuringUnwind>;

/// The registers of one frame, as unwinding recovered them.
#[derive(Clone, Copy)]
pub(super) struct FrameRegisters {
    /// The return address into the frame, or the instruction pointer of the innermost frame.
    pub(super) instruction: u64,
    pub(super) stack: u64,
    pub(super) frame: u64,
}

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

/// Continues unwinding from a frame that was reached without the native unwinder.
#[cfg(target_arch = "x86_64")]
pub(super) fn set_frame_registers(state: &mut UnwindRegsX86_64, registers: FrameRegisters) {
    *state = UnwindRegsX86_64::new(registers.instruction, registers.stack, registers.frame);
}

/// Continues unwinding from a frame that was reached without the native unwinder.
#[cfg(target_arch = "aarch64")]
pub(super) fn set_frame_registers(state: &mut UnwindRegsAarch64, registers: FrameRegisters) {
    state.set_lr(registers.instruction);
    state.set_sp(registers.stack);
    state.set_fp(registers.frame);
}
