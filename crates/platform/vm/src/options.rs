//! The user's options for a guest, and the things that a test needs inside it.

use std::io::ErrorKind::{IsADirectory, NotFound};
use std::path::{Path, PathBuf};

use brownout_block::{FsDescription, FsSpec};
use brownout_sys::AtPath;
use serde::{Deserialize, Serialize};

use crate::{BugDetector, Error};

/// How QEMU runs the guest's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Accel {
    /// Use KVM if it works on this host, and emulation otherwise.
    Auto,
    /// Use hardware virtualisation.
    Kvm,
    /// Use QEMU's software emulation.
    Tcg,
}

impl Accel {
    /// Every accelerator.
    pub const ALL: [Self; 3] = [Self::Auto, Self::Kvm, Self::Tcg];

    /// The accelerator's name, as given to `--accel`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        }
    }
}

/// `--kernel` and the related options. They are stored with a finding, so that it can be replayed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the command-line help documents the fields")]
pub struct GuestOptions {
    pub kernel: PathBuf,
    /// Each entry is a module's name or file, followed by its parameters.
    pub modules: Vec<String>,
    pub kernel_args: String,
    pub before_load: Option<String>,
    pub with: Vec<PathBuf>,
    pub memory_bytes: u64,
    pub cpus: u16,
    pub accel: Accel,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_detectors: Vec<BugDetector>,
}

impl GuestOptions {
    /// Identifies the guest: these options, and the hashes of the kernel and modules that are given
    /// as files.
    pub fn identity(&self) -> Result<serde_json::Value, Error> {
        let modules = self.modules.iter().filter_map(|module| module.split_whitespace().next());
        let hash = |path: &Path| match brownout_report::sha256_of(path) {
            Err(error) if matches!(error.kind(), NotFound | IsADirectory) => Ok(None),
            hashed => hashed.map(Some).at(path),
        };
        let hashes = [self.kernel.as_path()].into_iter().chain(modules.map(Path::new)).map(hash);
        Ok(serde_json::json!([self, hashes.collect::<Result<Vec<_>, _>>()?]))
    }

    /// Formats these options as shell arguments.
    pub(crate) fn command_line(&self) -> String {
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        let mut pairs = vec![("--kernel", text(&self.kernel))];
        pairs.extend(self.modules.iter().map(|module| ("--module", module.clone())));
        pairs.push(("--kernel-args", self.kernel_args.clone()));
        pairs.extend(self.before_load.iter().map(|script| ("--before-load", script.clone())));
        pairs.extend(self.with.iter().map(|path| ("--with", text(path))));
        pairs.push(("--memory", format!("{}M", self.memory_bytes >> 20)));
        pairs.push(("--cpus", self.cpus.to_string()));
        if self.accel != Accel::Auto {
            pairs.push(("--accel", self.accel.name().to_owned()));
        }
        let required = self.required_detectors.iter();
        pairs.extend(required.map(|detector| ("--require-detector", detector.name().to_owned())));
        let given = pairs.iter().filter(|(_, value)| !value.is_empty());
        brownout_report::command_line(given.flat_map(|(flag, value)| [*flag, value]))
    }
}

/// The programs, files and kernel modules that a test needs inside its guest.
#[derive(Clone, Debug, Default)]
pub struct GuestNeeds {
    /// Shell commands that will run in the guest. The programs and files that they name are copied
    /// in.
    pub commands: Vec<String>,
    /// A directory to search for the files that `commands` name, besides the working directory.
    pub extra_dir: PathBuf,
    /// Files and directory trees to copy in at the same paths. Missing paths are ignored.
    pub files: Vec<PathBuf>,
    /// The modules under test. They are loaded while the kernel is watched, and unloaded at the
    /// end.
    pub drivers: Vec<String>,
    /// Supporting modules, which are loaded during boot and are not under test.
    pub helper_modules: Vec<&'static str>,
}

impl GuestNeeds {
    /// Adds the commands and modules needed to make, mount and check a volume of `description`.
    pub fn add_description(&mut self, description: &FsDescription) {
        self.commands.extend(description.commands().cloned());
        self.drivers.extend(description.modules());
    }

    /// Like [`Self::add_description`], and also copies the description's file, which the command
    /// reads again in the guest.
    pub fn add_filesystem(&mut self, filesystem: &FsSpec) -> Result<(), brownout_block::Error> {
        if filesystem.is_from_file() {
            self.files.push(filesystem.given.clone().into());
        }
        self.add_description(&filesystem.description()?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_keeps_a_chosen_accelerator() {
        let json = r#"{"kernel": "k", "modules": [], "kernel_args": "", "with": [],
            "memory_bytes": 268435456, "cpus": 1, "accel": "tcg"}"#;
        let options: GuestOptions = serde_json::from_str(json).unwrap();
        assert_eq!(options.command_line(), "--kernel k --memory 256M --cpus 1 --accel tcg");
    }
}
