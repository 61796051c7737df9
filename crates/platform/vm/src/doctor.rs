//! What `--kernel` needs of a machine. Only a boot shows whether KVM works, so that is left to a run.

use brownout_base::{Check, Status};
use brownout_report::Run;

use crate::tool;

/// Reports whether QEMU is there. If not that is a skip, since only `--kernel` needs it.
pub fn doctor(run: &Run) {
    let (status, message) = match tool::qemu() {
        Ok(qemu) => (Status::Pass, format!("--kernel will use {}", qemu.get_program().display())),
        Err(error) => (Status::Skipped, format!("--kernel cannot be used: {error}")),
    };
    run.check(Check::new("doctor/qemu", status, message));
}
