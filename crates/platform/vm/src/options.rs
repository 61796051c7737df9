//! What the user asked of a guest, and what a test needs in it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use brownout_block::{Description, Filesystem};
use serde::{Deserialize, Serialize};

use crate::{Detector, Error};

/// How QEMU runs the guest's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Accel {
    /// With KVM, if that works here.
    Auto,
    /// On the processor.
    Kvm,
    /// By emulation.
    Tcg,
}

impl Accel {
    /// Each of them.
    pub const ALL: [Self; 3] = [Self::Auto, Self::Kvm, Self::Tcg];

    /// As the user and QEMU call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        }
    }
}

/// `--kernel` and its companions. A finding stores them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the options' help says it")]
pub struct GuestOptions {
    pub kernel: PathBuf,
    /// Each is a name or a file, and then its parameters.
    pub modules: Vec<String>,
    pub kernel_args: String,
    pub before_load: Option<String>,
    pub with: Vec<PathBuf>,
    pub memory_bytes: u64,
    pub cpus: u16,
    pub accel: Accel,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_detectors: Vec<Detector>,
}

impl GuestOptions {
    /// What tells it from another guest: these options, and the hashes of those of its kernel and modules that are files.
    pub fn identity(&self) -> Result<serde_json::Value, Error> {
        let modules = self.modules.iter().filter_map(|module| module.split_whitespace().next());
        let hash = |path: &Path| match brownout_report::sha256_of(path) {
            Err(error)
                if [ErrorKind::NotFound, ErrorKind::IsADirectory].contains(&error.kind()) =>
            {
                Ok(None)
            }
            hashed => hashed.map(Some).map_err(Error::file(path)),
        };
        let hashes = [self.kernel.as_path()].into_iter().chain(modules.map(Path::new)).map(hash);
        Ok(serde_json::json!([self, hashes.collect::<Result<Vec<_>, _>>()?]))
    }

    /// The options that ask for it, as a shell takes them.
    pub(crate) fn command_line(&self) -> String {
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        let mut pairs = vec![("--kernel", text(&self.kernel))];
        pairs.extend(self.modules.iter().map(|module| ("--module", module.clone())));
        pairs.push(("--kernel-args", self.kernel_args.clone()));
        pairs.extend(self.before_load.iter().map(|script| ("--before-load", script.clone())));
        pairs.extend(self.with.iter().map(|path| ("--with", text(path))));
        pairs.push(("--memory", format!("{}M", self.memory_bytes >> 20)));
        pairs.push(("--cpus", self.cpus.to_string()));
        let required = self.required_detectors.iter();
        pairs.extend(required.map(|detector| ("--require-detector", detector.name().to_owned())));
        let given = pairs.iter().filter(|(_, value)| !value.is_empty());
        brownout_report::command_line(given.flat_map(|(flag, value)| [*flag, value]))
    }
}

/// What a test wants in its guest.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// Shell commands. Each program and file that a word of one names is there.
    pub commands: Vec<String>,
    /// Where else than in the working directory those words are looked for.
    pub home: PathBuf,
    /// Files and trees that are there under the same paths, if they exist.
    pub files: Vec<PathBuf>,
    /// Modules under test. They are loaded while the kernel is watched, and removed at the end.
    pub drivers: Vec<String>,
    /// Modules that only serve the test.
    pub helpers: Vec<&'static str>,
}

impl Needs {
    /// Adds all that it takes to make, mount and check a volume of `description`.
    pub fn describe(&mut self, description: &Description) {
        self.commands.extend(description.commands().cloned());
        self.drivers.extend(description.modules());
    }

    /// As that, for a command that looks `filesystem` up again in the guest.
    pub fn described(&mut self, filesystem: &Filesystem) -> Result<(), brownout_block::Error> {
        self.files.extend(filesystem.is_a_file().then(|| filesystem.given.clone().into()));
        filesystem.describe().map(|description| self.describe(&description))
    }
}
