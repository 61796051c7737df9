//! Selects AVX2 code at run time, because the build cannot assume that the CPU has it.

/// Runs `work`, using AVX2 if the CPU supports it. Only code that is inlined into `work` benefits.
#[inline]
pub fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: AVX2 support was detected above.
        return unsafe { wide(work) };
    }
    work()
}
