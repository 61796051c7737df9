//! What `--kernel` needs of a machine. Only a boot shows whether KVM works, so that is left to a run.

use brownout_core::{Check, Run, Status};

use crate::{Error, tool};

/// Reports whether QEMU is there. If not that is a skip, since only `--kernel` needs it.
pub fn doctor(run: &Run) {
    let qemu = match cfg!(target_arch = "x86_64") {
        true => tool::command("qemu-system-x86_64", "qemu-system-x86"),
        false => Err(Error::Processor),
    };
    let (status, message) = match qemu {
        Ok(qemu) => (Status::Pass, format!("--kernel will use {}", qemu.get_program().display())),
        Err(error) => (Status::Skipped, format!("--kernel cannot be used: {error}")),
    };
    run.check(Check::new("doctor/qemu", status, message));
}
