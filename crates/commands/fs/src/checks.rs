//! The checks and phrases that several subcommands report.

use brownout_base::{Check, Status, abbreviated_lines};
use brownout_block::{FsDescription, FsStep};

pub(crate) const CHECKER_CONTROL: &str = "control/checker";
const MAX_EXCERPT_LINES: usize = 20;

/// Builds a failed check. The first line of `detail` ends its message, and the other lines become
/// its excerpt.
pub(crate) fn failed_check(id: impl Into<String>, headline: &str, detail: &str) -> Check {
    let mut lines = detail.lines().filter(|line| !line.trim().is_empty());
    let message = format!("{headline}: {}", lines.next().unwrap_or_default());
    let mut check = Check::new(id, Status::Fail, message);
    check.detail.excerpt = abbreviated_lines(lines, MAX_EXCERPT_LINES);
    check
}

/// The failed check `PART/STEP` for a step that failed. Its message starts with `preamble`.
pub(crate) fn step_failed(part: &str, preamble: &str, step: FsStep, detail: &str) -> Check {
    let id = format!("{part}/{}", step.id());
    failed_check(id, &format!("{preamble}the {step} failed"), detail)
}

/// The check for a checker's control that has not failed, on a volume with this many `disks`.
pub(crate) fn checker_control_result(id: &str, description: &FsDescription, disks: usize) -> Check {
    if !description.has_checker() {
        let message = "the description has no `check` command, so no filesystem checker is run";
        return Check::new(id, Status::Skipped, message);
    }
    let name = &description.name;
    let devices = if disks > 1 { " on several devices" } else { "" };
    let message = format!(
        "the checker of {name} accepts an undamaged volume{devices} and rejects a copy with a damaged header"
    );
    Check::new(id, Status::Pass, message)
}

/// The end of a sentence about a volume, if the description has a checker for it to pass.
pub(crate) fn and_passes_checker(description: &FsDescription) -> &'static str {
    if description.has_checker() { " and passes the filesystem checker" } else { "" }
}
