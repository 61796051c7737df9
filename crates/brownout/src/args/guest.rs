//! The arguments that run a command in a QEMU guest: `--kernel` and the related options.

use std::path::PathBuf;
use std::time::Duration;

use brownout_base::ensure;
use brownout_report::parse_size;
use brownout_vm::{Accel, BugDetector, GuestCommand, GuestNeeds, GuestOptions};
use clap::{Args, value_parser};

fn memory(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text)?;
    ensure!(bytes >= 256 << 20, "it must be at least 256M");
    Ok(bytes)
}

#[derive(Debug, Args)]
#[command(next_help_heading = "In a guest")]
pub(crate) struct GuestArgs {
    /// Run in a QEMU guest (no root needed) with this kernel: an image, a built source tree or a
    /// Debian package
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// Load this module, given by name or as a .ko file, with any parameters: 'myfs.ko debug=1'
    #[arg(long, value_name = "MODULE", requires = "kernel")]
    module: Vec<String>,
    /// Add these arguments to the guest kernel's command line
    #[arg(long, value_name = "ARGS", requires = "kernel")]
    kernel_args: Option<String>,
    /// Run this shell command in the guest before the modules are loaded
    #[arg(long, value_name = "CMD", requires = "kernel")]
    before_load: Option<String>,
    /// Copy this file or directory into the guest. Programs and files named in commands are copied
    /// automatically
    #[arg(long, value_name = "PATH", requires = "kernel")]
    with: Vec<PathBuf>,
    /// The guest's memory, which also holds its scratch space [default: 2G]
    #[arg(id = "guest_memory", long = "memory", value_name = "SIZE", value_parser = memory, requires = "kernel")]
    memory: Option<u64>,
    /// The number of CPUs in the guest [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=255), requires = "kernel")]
    cpus: Option<u16>,
    /// QEMU's accelerator [default: auto, which uses KVM if it works]
    #[arg(long, ignore_case = true, value_parser = super::one_of(&Accel::ALL, Accel::name), requires = "kernel")]
    accel: Option<Accel>,
    /// Refuse to run unless these bug detectors are active in the guest kernel
    #[arg(long, value_name = "NAME", value_delimiter = ',', ignore_case = true, value_parser = super::one_of(&BugDetector::ALL, BugDetector::name), requires = "kernel")]
    require_detector: Vec<BugDetector>,
}

impl GuestArgs {
    pub(crate) fn is_requested(&self) -> bool {
        self.kernel.is_some()
    }

    pub(crate) fn into_options(self) -> Option<GuestOptions> {
        Some(GuestOptions {
            kernel: self.kernel?,
            modules: self.module,
            kernel_args: self.kernel_args.unwrap_or_default(),
            before_load: self.before_load,
            with: self.with,
            memory_bytes: self.memory.unwrap_or(2 << 30),
            cpus: self.cpus.unwrap_or(1),
            accel: self.accel.unwrap_or(Accel::Auto),
            required_detectors: self.require_detector,
        })
    }

    /// Returns a [`GuestCommand`] that runs the whole command in the guest, if `--kernel` was
    /// given.
    pub(crate) fn into_guest_command(
        self,
        needs: GuestNeeds,
        outputs: Vec<PathBuf>,
        timeout: Duration,
    ) -> Option<GuestCommand> {
        Some(GuestCommand { options: self.into_options()?, needs, outputs, timeout })
    }
}
