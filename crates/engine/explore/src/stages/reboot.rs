//! Finds out whether a failure needs the new boot id that follows a power cut.

use brownout_base::Check;

use super::Explorer;
use crate::{CheckInput, CrashState, Rejection};

impl Explorer<'_> {
    /// Adds a note to `check` if `state`, whose `rejection` has just been confirmed, passes with
    /// the boot id of the run that was crashed.
    pub(super) fn note_boot_id(
        &mut self,
        check: Check,
        state: &CrashState,
        rejection: &Rejection,
    ) -> Check {
        if !state.input.is_new_boot
            || rejection.is_hang()
            || !self.checker.runners[0].may_have_read_boot_id()
        {
            return check;
        }
        let expected = state.execution.expected_outcome();
        let reboots = state.input.reboots - 1;
        let same_boot = CheckInput { reboots, is_new_boot: false, ..state.input.clone() };
        match self.checker.check_once(&same_boot) {
            Ok(result) if result.rejection_against(expected).is_none() => {
                let text = "the same files pass if the boot id does not change. Look at what the \
                            program does when /proc/sys/kernel/random/boot_id shows a reboot";
                check.note("reboot", text)
            }
            // The finding stands without the note, even if the run has stopped.
            Ok(_) | Err(_) => check,
        }
    }
}
