//! The unwinder for this processor.

use brownout_sys::ptrace::Registers;
#[cfg(target_arch = "aarch64")]
use framehop::aarch64::{PtrAuthMask, UnwindRegsAarch64};
#[cfg(target_arch = "x86_64")]
use framehop::x86_64::UnwindRegsX86_64;
use framehop::{CacheNative, MayAllocateDuringUnwind, UnwinderNative};

pub(super) type Cache = CacheNative<MayAllocateDuringUnwind>;
pub(super) type Walker = UnwinderNative<bytes::Bytes, MayAllocateDuringUnwind>;

/// What the innermost frame is unwound from.
#[cfg(target_arch = "x86_64")]
pub(super) fn start(registers: Registers) -> UnwindRegsX86_64 {
    UnwindRegsX86_64::new(registers.instruction, registers.stack, registers.frame)
}

/// What the innermost frame is unwound from.
#[cfg(target_arch = "aarch64")]
pub(super) fn start(registers: Registers) -> UnwindRegsAarch64 {
    let Registers { link, stack, frame, signature_bits, .. } = registers;
    UnwindRegsAarch64::new_with_ptr_auth_mask(PtrAuthMask(!signature_bits), link, stack, frame)
}
