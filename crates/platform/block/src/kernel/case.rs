//! Writes the id of each test case to a guest's kernel log, so that a bug report can name the case.

/// The prefix of the line in a guest's kernel log that gives the id of the test case now starting.
pub const CASE_LOG_PREFIX: &str = "brownout: case ";
/// The environment variable that lists the test cases that crashed earlier boots of a guest, one on
/// each line.
pub const FATAL_CASES_VARIABLE: &str = "BROWNOUT_FATAL_CASES";

/// In a guest, logs that test case `id` is starting, or with "" that no case is running. Returns
/// false if the case crashed an earlier boot and must be skipped.
pub fn begin_case(id: &str) -> bool {
    let Ok(fatal_cases) = std::env::var(FATAL_CASES_VARIABLE) else { return true };
    if brownout_sys::is_guest() {
        // The console shows this line before the write returns. If the write fails, the only loss
        // is that a kernel report cannot name the case.
        let _ = std::fs::write("/dev/kmsg", format!("<5>{CASE_LOG_PREFIX}{id}\n"));
    }
    !fatal_cases.lines().any(|fatal| fatal == id)
}
