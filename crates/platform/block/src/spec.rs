//! Finds the description that the user named, and applies the user's options to it.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, FsDescription};

const BUILT_IN: [(&str, &str); 11] = [
    ("ext4", include_str!("../descriptions/ext4.toml")),
    ("xfs", include_str!("../descriptions/xfs.toml")),
    ("btrfs", include_str!("../descriptions/btrfs.toml")),
    ("fuse2fs", include_str!("../descriptions/fuse2fs.toml")),
    ("e2fsprogs", include_str!("../descriptions/e2fsprogs.toml")),
    ("f2fs", include_str!("../descriptions/f2fs.toml")),
    ("vfat", include_str!("../descriptions/vfat.toml")),
    ("exfat", include_str!("../descriptions/exfat.toml")),
    ("squashfs", include_str!("../descriptions/squashfs.toml")),
    ("erofs", include_str!("../descriptions/erofs.toml")),
    ("hammer2", include_str!("../descriptions/hammer2.toml")),
];

/// The ways in which a simulated disk breaks the guarantees that a filesystem relies on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskFaults {
    /// The size at which the disk tears writes, overriding the description's `atomic-unit`.
    pub atomic_unit: Option<u64>,
    /// Whether the disk acknowledges flushes without making anything durable.
    pub drops_flushes: bool,
}

/// The user's choice of filesystem: a description, mount options, a volume size and disk faults.
///
/// A spec embeds the description's text, so it can be sent to a guest or stored for replay.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FsSpec {
    /// The built-in name or the file path that the user gave.
    pub given: String,
    /// The description's TOML text.
    pub text: String,
    /// Mount options to add to those in the description.
    pub options: String,
    /// The volume size in bytes, if the user set one.
    pub size: Option<u64>,
    /// The timeout for each of the description's commands.
    pub limit: Duration,
    /// The faults of the simulated disk under the filesystem.
    #[serde(default)]
    pub hardware: DiskFaults,
}

impl FsSpec {
    /// Loads the built-in description called `name`, or else the description file at that path.
    pub fn find(name: &str) -> Result<Self, Error> {
        let text = match BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            Some((_, text)) => (*text).to_owned(),
            // brownout: allow(error-as-fact) reading the file then reports the real error
            None if Path::new(name).try_exists().unwrap_or(true) => {
                brownout_report::read_text(name.as_ref())?
            }
            None => {
                let known = BUILT_IN.map(|(known, _)| known).join(", ");
                return Err(Error::UnknownFilesystem(name.to_owned(), known));
            }
        };
        let this = Self {
            given: name.to_owned(),
            text,
            options: String::new(),
            size: None,
            limit: Duration::from_secs(300),
            hardware: DiskFaults::default(),
        };
        this.description().map(|_| this)
    }

    /// Whether the description came from a file rather than being built in.
    pub fn is_from_file(&self) -> bool {
        !BUILT_IN.iter().any(|(known, _)| known.eq_ignore_ascii_case(&self.given))
    }

    /// The volume size to use: the user's size, or else the larger of `min_bytes` and the
    /// description's minimum.
    pub fn size_for(&self, description: &FsDescription, min_bytes: u64) -> u64 {
        self.size.unwrap_or(description.minimum_size.max(min_bytes)).next_multiple_of(4096)
    }

    /// Fails if the user's size is below the description's minimum, where mkfs may silently omit
    /// the journal.
    pub fn validate_size(&self) -> Result<(), Error> {
        let min_bytes = self.description()?.minimum_size;
        if self.size.is_some_and(|size| size < min_bytes) {
            return Err(Error::BelowMinimum(min_bytes));
        }
        Ok(())
    }

    /// Parses the description, and applies the user's mount options and disk faults to it.
    pub fn description(&self) -> Result<FsDescription, Error> {
        let mut description = FsDescription::parse(&self.text)
            .map_err(|cause| Error::BadDescription { name: self.given.clone(), cause })?;
        // `errors=remount-ro` goes last, so that it overrides the superblock and earlier options.
        // Only in a guest can the user choose another value.
        let is_user_choice = self.options.contains("errors=") && brownout_sys::is_guest();
        let guard = (description.is_ext() && !is_user_choice).then_some("errors=remount-ro");
        description.atomic_unit = self.hardware.atomic_unit.unwrap_or(description.atomic_unit);
        description.drops_flushes = self.hardware.drops_flushes;
        let options =
            [description.options.as_str(), &self.options, guard.unwrap_or_default()].join(",");
        let options = options.split(',').map(str::trim).filter(|option| !option.is_empty());
        description.options = options.collect::<Vec<&str>>().join(",");
        if description.options.split(',').any(|option| option.ends_with("=panic")) {
            return Err(Error::PanicOption(description.options));
        }
        Ok(description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_description_parses_and_has_its_name() {
        for (name, _) in BUILT_IN {
            let description = FsSpec::find(&name.to_uppercase()).unwrap().description().unwrap();
            assert_eq!(description.name, name);
            assert_eq!(description.obsolete_capabilities().count(), 0);
        }
    }
}
