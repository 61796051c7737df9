//! Patterns for the first line of each kind of Linux bug report.

use super::BugKind::{
    self, Bug, HungTask, Kasan, Kmemleak, Lockdep, Lockup, Oops, Panic, Ubsan, Warning,
};

/// Recognises the first line of one kind of kernel bug report.
pub(super) struct ReportPattern {
    pub(super) kind: BugKind,
    prefix: &'static str,
    substring: &'static str,
    /// An example as the kernel prints it. Each run verifies that the example is recognised.
    pub(super) example: &'static str,
}

/// A line starts a report of `kind` if it begins with `prefix` and contains `substring`.
const fn pattern(
    kind: BugKind,
    prefix: &'static str,
    substring: &'static str,
    example: &'static str,
) -> ReportPattern {
    ReportPattern { kind, prefix, substring, example }
}

/// The first pattern that matches a line decides its kind.
#[rustfmt::skip]
pub(super) const PATTERNS: &[ReportPattern] = &[
    pattern(Kasan, "BUG: KASAN: ", "", "BUG: KASAN: slab-out-of-bounds in"),
    pattern(Ubsan, "UBSAN: ", "", "UBSAN: shift-out-of-bounds in a.c:1:2"),
    pattern(Kmemleak, "unreferenced object 0x", "", "unreferenced object 0xffff8880 (size 32):"),
    pattern(Warning, "WARNING: ", "CPU", "WARNING: CPU: 0 PID: 1 at a.c:1"),
    pattern(Lockdep, "WARNING: ", " lock", "WARNING: possible recursive locking detected"),
    pattern(Lockdep, "WARNING: bad unlock balance", "", "WARNING: bad unlock balance detected!"),
    pattern(Lockdep, "WARNING: suspicious RCU usage", "", "WARNING: suspicious RCU usage"),
    pattern(Lockdep, "[ BUG: Invalid wait context", "", "[ BUG: Invalid wait context ]"),
    pattern(Lockdep, "BUG: MAX_", "", "BUG: MAX_LOCKDEP_CHAINS too low!"),
    pattern(Lockdep, "INFO: trying to register non-static key", "", "INFO: trying to register non-static key."),
    pattern(Warning, "WARNING: ", "", "WARNING: stack recursion on stack type 1"),
    pattern(Oops, "BUG: kernel NULL pointer dereference", "", "BUG: kernel NULL pointer dereference, address: 8"),
    pattern(Oops, "BUG: unable to handle ", "", "BUG: unable to handle page fault for address: 8"),
    pattern(Oops, "Oops: ", "", "Oops: 0000 [#1] SMP"),
    pattern(Oops, "general protection fault", "", "general protection fault: 0000 [#1] SMP"),
    pattern(Oops, "divide error: ", "", "divide error: 0000 [#1] SMP"),
    pattern(Oops, "stack segment: ", "", "stack segment: 0000 [#1] SMP"),
    pattern(Oops, "invalid opcode: ", "", "invalid opcode: 0000 [#1] SMP"),
    // The next two patterns are for arm64.
    pattern(Oops, "Unable to handle kernel ", "", "Unable to handle kernel paging request at virtual address 8"),
    pattern(Oops, "Internal error: ", "[#", "Internal error: Oops: 0000000096000004 [#1] SMP"),
    pattern(Bug, "BUG: ", "", "BUG: scheduling while atomic: mount/94/0x00000002"),
    pattern(Bug, "BUG ", "): ", "BUG kmalloc-32 (Not tainted): Poison overwritten"),
    pattern(Bug, "kernel BUG at ", "", "kernel BUG at a.c:1!"),
    pattern(Bug, "VFS: Busy inodes after unmount", "", "VFS: Busy inodes after unmount of loop0"),
    pattern(Lockup, "watchdog: BUG: soft lockup", "", "watchdog: BUG: soft lockup - CPU#0 stuck for 26s!"),
    pattern(Lockup, "", "Watchdog detected hard LOCKUP on cpu ", "NMI watchdog: Watchdog detected hard LOCKUP on cpu 0"),
    pattern(Lockup, "rcu: INFO: ", " stall", "rcu: INFO: rcu_preempt self-detected stall on CPU"),
    // Recent kernels may say "blocked in I/O wait for more than".
    pattern(HungTask, "INFO: task ", " for more than ", "INFO: task umount:412 blocked for more than 120 seconds."),
    pattern(Panic, "Kernel panic - not syncing", "", "Kernel panic - not syncing: Attempted to kill init!"),
];

/// The pattern that matches `line`, if the line starts a report.
pub(super) fn find(line: &str) -> Option<&'static ReportPattern> {
    PATTERNS.iter().find(|known| line.starts_with(known.prefix) && line.contains(known.substring))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_example_exercises_its_own_pattern() {
        for pattern in PATTERNS {
            assert_eq!(find(pattern.example).map(|found| found.example), Some(pattern.example));
        }
    }
}
