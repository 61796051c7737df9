//! Decides whether the test caused a bug report in the host's log, which the whole machine shares.
//!
//! A report counts against the test unless there is evidence of another cause.

use brownout_process::read_stat;
use procfs::process::StatFlags;

use super::report::parse_frame;
use super::{BugKind, KernelReport};

/// Source directories of subsystems that no filesystem or block device uses.
const UNRELATED_SOURCES: [&str; 10] = [
    "arch/x86/kvm/",
    "drivers/bluetooth/",
    "drivers/gpu/",
    "drivers/hid/",
    "drivers/media/",
    "drivers/net/wireless/",
    "net/bluetooth/",
    "net/mac80211/",
    "net/wireless/",
    "sound/",
];

/// The likely cause of a kernel bug report on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum KernelBugCause {
    /// The test caused the report: nothing points to another cause.
    Test,
    /// The report arose in the named process, which is older than brownout. The test may still be
    /// the cause, for example by holding a lock that the process needs.
    OtherProcess(String),
    /// The report is only a notice, or is a warning from a subsystem unrelated to storage.
    Unrelated,
}

pub(super) fn attribute(report: &KernelReport) -> KernelBugCause {
    let is_warning = report.kind == BugKind::Warning;
    if is_warning && (is_notice(report) || is_outside_storage(&report.headline)) {
        return KernelBugCause::Unrelated;
    }
    let older = task_id(report).and_then(older_process);
    // The log uses the pids of the initial PID namespace, which may not be ours. So the process
    // name must match too.
    let is_named = |name: &String| report.trace.iter().any(|line| line.contains(name.as_str()));
    older.filter(is_named).map_or(KernelBugCause::Test, KernelBugCause::OtherProcess)
}

/// Whether a "WARNING: " line is only advice to the administrator, with no CPU and no stack trace.
fn is_notice(report: &KernelReport) -> bool {
    !report.headline.contains("CPU") && report.trace.iter().all(|line| parse_frame(line).is_none())
}

fn is_outside_storage(headline: &str) -> bool {
    headline.split(' ').any(|word| UNRELATED_SOURCES.iter().any(|dir| word.starts_with(dir)))
}

/// The pid of the task in which the report arose.
fn task_id(report: &KernelReport) -> Option<u32> {
    if report.kind == BugKind::HungTask {
        let (task, _) = report.headline.rsplit_once(" blocked")?;
        return task.rsplit(':').next()?.parse().ok();
    }
    let (_, rest) = report.trace.iter().find_map(|line| line.split_once(" PID: "))?;
    rest.split(' ').next()?.parse().ok()
}

/// Returns the name of task `id`, if it is a user process that started before brownout.
fn older_process(id: u32) -> Option<String> {
    // An unreadable process is not evidence of another cause.
    let (other, own) = (read_stat(id)?, read_stat(std::process::id())?);
    let is_kernel_thread = other.flags & StatFlags::PF_KTHREAD.bits() != 0;
    (!is_kernel_thread && other.starttime < own.starttime).then_some(other.comm)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attribution_of(kind: BugKind, text: &str) -> KernelBugCause {
        let trace: Vec<String> = text.lines().map(str::to_owned).collect();
        attribute(&KernelReport::new(kind, &trace[0].clone(), trace, "unknown"))
    }

    #[test]
    fn only_a_notice_or_a_warning_outside_storage_is_unrelated() {
        let unrelated = [
            "WARNING: CPU: 1 PID: 0 at drivers/gpu/drm/drm_vblank.c:7 f+0x1/0x2 [drm]",
            "WARNING: net/mac80211/rx.c:7 at f+0x1/0x2, CPU#1: irq/0",
            "WARNING: The mand mount option has been deprecated",
        ];
        for text in unrelated {
            assert_eq!(attribution_of(BugKind::Warning, text), KernelBugCause::Unrelated, "{text}");
        }
        let related = [
            (BugKind::Warning, "WARNING: CPU: 1 PID: 0 at /src/sound/myfs.c:7 f+0x1/0x2 [myfs]"),
            (BugKind::Warning, "WARNING: CPU: 1 PID: 0 at mm/page_alloc.c:7 f+0x1/0x2"),
            (BugKind::Warning, "WARNING: stack recursion on stack type 1\n f+0x1/0x2"),
            (BugKind::Bug, "kernel BUG at drivers/gpu/drm/drm_vblank.c:7!"),
        ];
        for (kind, text) in related {
            assert_eq!(attribution_of(kind, text), KernelBugCause::Test, "{text}");
        }
    }

    #[test]
    fn another_process_is_blamed_only_if_it_is_older_and_its_name_matches() {
        let hung = |name: &str, id: u32| {
            attribution_of(
                BugKind::HungTask,
                &format!("INFO: task {name}:{id} blocked for more than 120 seconds."),
            )
        };
        let own = std::process::id();
        let [first, ours] = [1, own].map(|id| read_stat(id).unwrap());
        assert_eq!(hung(&ours.comm, own), KernelBugCause::Test);
        assert_eq!(hung("\u{1}", 1), KernelBugCause::Test);
        if first.starttime < ours.starttime {
            assert_eq!(hung(&first.comm, 1), KernelBugCause::OtherProcess(first.comm));
        }
    }
}
