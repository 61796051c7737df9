//! The `doctor` check for `--kernel`. It does not test KVM, because that takes a real boot.

use brownout_base::Status;
use brownout_report::Run;

use crate::tool;

/// Reports whether QEMU is installed. If not, the check is only skipped, because only `--kernel`
/// needs QEMU.
pub fn doctor(run: &Run) {
    let (status, message) = match tool::qemu() {
        Ok(qemu) => (Status::Pass, format!("--kernel will use {}", qemu.get_program().display())),
        Err(error) => (Status::Skipped, format!("--kernel cannot be used: {error}")),
    };
    run.simple_check("doctor/qemu", status, message);
}
