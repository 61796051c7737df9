//! The kernel's optional bug detectors, such as KASAN and lockdep.

use serde::{Deserialize, Serialize};

use crate::Accel;

/// How long a task may stay in uninterruptible sleep, on a kernel that runs at full speed.
const HUNG_TASK_SECS: u32 = 20;
/// By default the kernel checks once for each timeout, and so misses a stall of almost twice that.
const HUNG_TASK_CHECK_SECS: u32 = 10;

/// A bug detector that a kernel can be built with or without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BugDetector {
    /// Finds a task that stays in uninterruptible sleep.
    HungTask,
    /// Finds locks that can deadlock.
    Lockdep,
    /// Finds invalid memory accesses.
    Kasan,
    /// Finds undefined behaviour.
    Ubsan,
    /// Finds memory leaks.
    Kmemleak,
}

impl BugDetector {
    /// Every detector.
    pub const ALL: [Self; 5] =
        [Self::HungTask, Self::Lockdep, Self::Kasan, Self::Ubsan, Self::Kmemleak];

    /// The detector's name in options and in check ids.
    pub fn name(self) -> &'static str {
        match self {
            Self::HungTask => "hung-task",
            Self::Lockdep => "lockdep",
            Self::Kasan => "kasan",
            Self::Ubsan => "ubsan",
            Self::Kmemleak => "kmemleak",
        }
    }

    /// A string that is in the kernel image only if it has this detector. `None` for the detectors
    /// that are probed in the running kernel instead.
    pub(crate) fn text_in_image(self) -> Option<&'static str> {
        match self {
            Self::Kasan => Some(crate::kernel::KASAN_MESSAGE),
            Self::Ubsan => Some("UBSAN: %s in %s:%d:%d"),
            Self::HungTask | Self::Lockdep | Self::Kmemleak => None,
        }
    }
}

/// The state of the bug detectors that can be probed in a booted kernel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct BugDetectorStates {
    pub(crate) running: Vec<BugDetector>,
    /// The detectors that are built in, but turned off during boot.
    pub(crate) stopped: Vec<BugDetector>,
}

/// The kernel arguments that set the hung-task timeout. The kernel measures it in real time, so it
/// is longer where emulation or KASAN makes a healthy wait for I/O slower.
pub(crate) fn hung_task_arguments(accel: Accel, has_kasan: bool) -> String {
    let emulation = if accel == Accel::Kvm { 1 } else { 3 };
    let timeout = HUNG_TASK_SECS * emulation * if has_kasan { 2 } else { 1 };
    format!(
        "sysctl.kernel.hung_task_timeout_secs={timeout} \
         sysctl.kernel.hung_task_check_interval_secs={HUNG_TASK_CHECK_SECS}"
    )
}
