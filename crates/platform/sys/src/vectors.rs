//! Wider vector instructions than the build may assume.

/// Runs `work`, compiled for AVX2 where the processor has it. Only what is inlined into it gains.
#[inline]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has just said that it has AVX2.
        return unsafe { wide(work) };
    }
    work()
}
