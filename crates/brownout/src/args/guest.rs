//! `--kernel` and its companions.

use std::path::PathBuf;
use std::time::Duration;

use brownout_report::parse_size;
use brownout_vm::{Accel, Detector, Errand, GuestOptions, Needs};
use clap::{Args, value_parser};

fn memory(text: &str) -> Result<u64, String> {
    let is_enough = |bytes: &u64| *bytes >= 256 << 20;
    Some(parse_size(text)?).filter(is_enough).ok_or_else(|| "it must be at least 256M".to_owned())
}

#[derive(Debug, Args)]
#[command(next_help_heading = "In a guest")]
pub(crate) struct GuestArgs {
    /// Run under QEMU, with no root, on this kernel: an image, a built source tree or a Debian package
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// Load this module, by name or as a .ko file, such as 'myfs.ko debug=1'
    #[arg(long, value_name = "MODULE", requires = "kernel")]
    module: Vec<String>,
    /// Add these to the kernel's command line
    #[arg(long, value_name = "ARGS", requires = "kernel")]
    kernel_args: Option<String>,
    /// Run this in the guest before the modules are loaded
    #[arg(long, value_name = "CMD", requires = "kernel")]
    before_load: Option<String>,
    /// Copy this file or tree into the guest. The programs and files that commands name go anyway
    #[arg(long, value_name = "PATH", requires = "kernel")]
    with: Vec<PathBuf>,
    /// The guest's memory, which is its scratch space too [default: 2G]
    #[arg(id = "guest_memory", long = "memory", value_name = "SIZE", value_parser = memory, requires = "kernel")]
    memory: Option<u64>,
    /// How many processors it has [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=255), requires = "kernel")]
    cpus: Option<u16>,
    /// How QEMU runs it [default: auto, which is kvm where that works]
    #[arg(long, ignore_case = true, value_parser = super::one_of(&Accel::ALL, Accel::name), requires = "kernel")]
    accel: Option<Accel>,
    /// Refuse a kernel in which these detectors of bugs are not running
    #[arg(long, value_name = "NAME", value_delimiter = ',', ignore_case = true, value_parser = super::one_of(&Detector::ALL, Detector::name), requires = "kernel")]
    require_detector: Vec<Detector>,
}

impl GuestArgs {
    pub(crate) fn is_wanted(&self) -> bool {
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

    /// For a command that is run there whole, has these `needs`, writes these `outputs`, and waits `timeout` at most.
    pub(crate) fn into_errand(
        self,
        needs: Needs,
        outputs: Vec<PathBuf>,
        timeout: Duration,
    ) -> Option<Errand> {
        Some(Errand { options: self.into_options()?, needs, outputs, timeout })
    }
}
