//! Parses filesystem descriptions: TOML files that say how to make, mount and check a filesystem.
//!
//! `docs/descriptions.md` documents the format.

use std::path::Path;

use brownout_base::ensure;
use brownout_model::{ByteSpan, PersistenceModel};
use brownout_report::{ByteSize, parse_choice, parse_toml};
use rustix::io::Errno;
use serde::de::{Error as _, IntoDeserializer};
use serde::{Deserialize, Deserializer};

/// The label that brownout gives to every volume that it formats.
pub const VOLUME_LABEL: &str = "BROWNOUT";
/// Expectation files that list the known defects of Linux filesystems, by filesystem name.
const KNOWN_DEFECTS: [(&str, &str); 3] = [
    ("ext4", include_str!("../known-defects/ext4.toml")),
    ("xfs", include_str!("../known-defects/xfs.toml")),
    ("btrfs", include_str!("../known-defects/btrfs.toml")),
];
/// The errors other than EIO with which a driver may report corruption.
const CORRUPTION_ERRORS: [(&str, Errno); 2] =
    [("EBADMSG", Errno::BADMSG), ("EUCLEAN", Errno::UCLEAN)];

/// An optional feature, which a description can declare missing in its `lacks` list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "the names are self-explanatory")]
pub enum FsCapability {
    HardLinks,
    Symlinks,
    /// Permission bits and file owners.
    Modes,
    Xattrs,
    Fallocate,
    PunchHole,
    Mmap,
    DirectIo,
    Freeze,
    /// A working `syncfs`. Linux does not pass that call on to most FUSE drivers.
    Syncfs,
    /// Obsolete and ignored. In release 0.1, lacking it excused a `syncfs` that sends no flush.
    SyncfsFlush,
    /// Obsolete and ignored. In release 0.1, lacking it excused data loss after a name was reused.
    NameReuse,
}

/// What a filesystem promises to do once it has reported a write error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AfterWriteError {
    /// Further changes, such as `mkdir`, fail.
    RefusesChanges,
    /// `statfs` shows the mount as read-only.
    ReadOnly,
    /// The filesystem writes nothing more to the disk, even if the disk recovers.
    StopsWriting,
}

/// The location on disk of a structure that identifies a filesystem, such as a superblock.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SuperblockLocation {
    #[serde(deserialize_with = "size")]
    pub(crate) offset: u64,
    #[serde(deserialize_with = "size")]
    pub(crate) length: u64,
}

impl SuperblockLocation {
    /// The byte range that the header occupies.
    pub fn span(&self) -> ByteSpan {
        ByteSpan::at(self.offset, self.length)
    }
}

/// The shell commands that create, snapshot and mount a filesystem's named subvolumes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubvolumeCommands {
    /// The command that creates an empty subvolume.
    pub create: String,
    /// The command that creates a snapshot of the mounted subvolume.
    pub snapshot: Option<String>,
    pub(crate) mount: String,
}

/// The shell commands that format and mount a filesystem that spans several devices.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MultiDeviceCommands {
    /// The number of devices.
    pub count: usize,
    pub(crate) mkfs: String,
    pub(crate) mount: String,
}

/// A parsed filesystem description: the commands that make, mount and check one filesystem type,
/// and the guarantees that it gives.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[allow(missing_docs, reason = "docs/descriptions.md documents each field")]
pub struct FsDescription {
    #[serde(rename = "version")]
    _version: u32,
    pub name: String,
    #[serde(rename = "type")]
    pub(crate) fs_type: Option<String>,
    pub(crate) options: String,
    pub(crate) mkfs: Option<String>,
    pub(crate) pack: Option<String>,
    pub(crate) mount: Option<String>,
    pub(crate) unmount: Option<String>,
    pub(crate) check: Option<String>,
    pub reclaim: Option<String>,
    pub needs_reclaim: bool,
    pub checks_before_recovery: bool,
    #[serde(deserialize_with = "names")]
    pub after_write_error: Vec<AfterWriteError>,
    #[serde(deserialize_with = "errors")]
    pub corruption_errors: Vec<Errno>,
    pub repair: Option<String>,
    modules: Vec<String>,
    pub(crate) package: Option<String>,
    #[serde(default = "default_minimum_size", deserialize_with = "size")]
    pub minimum_size: u64,
    #[serde(default = "default_atomic_unit", deserialize_with = "size")]
    pub atomic_unit: u64,
    pub headers: Vec<SuperblockLocation>,
    pub redundant_headers: Vec<SuperblockLocation>,
    #[serde(deserialize_with = "sizes")]
    pub(crate) checksums: Vec<u64>,
    #[serde(skip)]
    pub(crate) drops_flushes: bool,
    #[serde(deserialize_with = "model")]
    pub model: PersistenceModel,
    #[serde(deserialize_with = "names")]
    lacks: Vec<FsCapability>,
    pub root_reserve: bool,
    pub userspace: bool,
    #[serde(default = "default_mounts_clones")]
    pub mounts_clones: bool,
    pub peer: Option<String>,
    pub matrix_peer: Option<String>,
    pub untried: bool,
    pub subvolumes: Option<SubvolumeCommands>,
    pub devices: Option<MultiDeviceCommands>,
}

fn default_minimum_size() -> u64 {
    64 << 20
}

fn default_atomic_unit() -> u64 {
    4096
}

fn default_mounts_clones() -> bool {
    true
}

fn size<'d, D: Deserializer<'d>>(input: D) -> Result<u64, D::Error> {
    Ok(ByteSize::deserialize(input)?.0)
}

fn sizes<'d, D: Deserializer<'d>>(input: D) -> Result<Vec<u64>, D::Error> {
    Ok(Vec::<ByteSize>::deserialize(input)?.into_iter().map(|size| size.0).collect())
}

fn errors<'d, D: Deserializer<'d>>(input: D) -> Result<Vec<Errno>, D::Error> {
    let errno = |name: String| {
        let known = CORRUPTION_ERRORS.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
        known.map(|(_, errno)| *errno).ok_or_else(|| {
            D::Error::custom("only EBADMSG and EUCLEAN can be listed. EIO is always accepted")
        })
    };
    Vec::<String>::deserialize(input)?.into_iter().map(errno).collect()
}

fn model<'d, D: Deserializer<'d>>(input: D) -> Result<PersistenceModel, D::Error> {
    let name = String::deserialize(input)?;
    parse_choice(&PersistenceModel::ALL, PersistenceModel::name, &name).map_err(D::Error::custom)
}

/// Deserializes a list of enum variants, ignoring letter case.
fn names<'d, D: Deserializer<'d>, T: Deserialize<'d>>(input: D) -> Result<Vec<T>, D::Error> {
    let names = Vec::<String>::deserialize(input)?.into_iter();
    names.map(|name| T::deserialize(name.to_ascii_lowercase().into_deserializer())).collect()
}

impl FsDescription {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let this: Self = match parse_toml(text, Path::new(""), true, |_| Ok(())) {
            Ok(this) => this,
            Err(brownout_report::Error::Malformed { line, cause, .. }) => {
                return Err(format!("line {line}: {cause}"));
            }
            Err(error) => return Err(error.to_string()),
        };
        ensure!(!this.name.is_empty(), "it needs a `name`");
        let has_mount = this.mount.is_some();
        ensure!(this.fs_type.is_some() || has_mount, "it needs a `type` or a `mount` command");
        ensure!(
            this.mkfs.is_some() != this.pack.is_some(),
            "it needs exactly one of `mkfs` and, for a read-only filesystem, `pack`"
        );
        ensure!(
            this.check.is_none() || !this.headers.is_empty(),
            "`check` needs `headers`, which brownout damages to test the checker"
        );
        ensure!(!this.needs_reclaim || this.reclaim.is_some(), "`needs-reclaim` needs `reclaim`");
        let copies = this.redundant_headers.len();
        ensure!(copies != 1, "`redundant-headers` needs at least two entries");
        for SuperblockLocation { length, .. } in this.headers.iter().chain(&this.redundant_headers)
        {
            ensure!((1..=1 << 20).contains(length), "a header's length must be from 1 to 1M");
        }
        let is_valid_unit = this.atomic_unit.is_power_of_two() && this.atomic_unit >= 512;
        ensure!(is_valid_unit, "`atomic-unit` must be a power of two, and at least 512");
        ensure!(this.minimum_size >= 1 << 20, "`minimum-size` must be at least 1M");
        ensure!(!this.userspace || has_mount, "a `userspace` driver needs a `mount` command");
        if let Some(devices) = &this.devices {
            ensure!((2..=16).contains(&devices.count), "`devices.count` must be from 2 to 16");
        }
        Ok(this)
    }

    /// Whether the filesystem has `capability`, which is assumed unless `lacks` lists it.
    pub fn has(&self, capability: FsCapability) -> bool {
        !self.lacks.contains(&capability)
    }

    /// The entries of `lacks` that excused failures in release 0.1, and now have no effect.
    pub fn obsolete_capabilities(&self) -> impl Iterator<Item = &'static str> {
        [(FsCapability::NameReuse, "name-reuse"), (FsCapability::SyncfsFlush, "syncfs-flush")]
            .into_iter()
            .filter(|(capability, _)| !self.has(*capability))
            .map(|(_, name)| name)
    }

    /// The text of the built-in expectation file for this filesystem's known defects, if any.
    pub fn known_defects(&self) -> Option<&'static str> {
        let known = KNOWN_DEFECTS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&self.name));
        known.map(|(_, text)| *text)
    }

    /// Returns this description with only the capabilities that `other` also has.
    #[must_use]
    pub fn intersect(&self, other: &Self) -> Self {
        Self { lacks: [&self.lacks[..], &other.lacks].concat(), ..self.clone() }
    }

    /// Whether the filesystem is mounted by a command, which can be given a subvolume's name.
    pub fn mounts_by_name(&self) -> bool {
        self.subvolumes.is_some() || self.mount.is_some()
    }

    /// Whether it is safe here to mount images that a correct disk could never leave. That needs a
    /// userspace driver or a disposable guest.
    pub fn may_mount_damaged(&self) -> bool {
        self.userspace || brownout_sys::is_guest()
    }

    /// Whether the description has a `check` command.
    pub fn has_checker(&self) -> bool {
        self.check.is_some()
    }

    /// Whether the `mkfs` command gives the volume a label.
    pub fn is_labelled(&self) -> bool {
        self.mkfs.as_ref().is_some_and(|mkfs| mkfs.contains("BROWNOUT_LABEL"))
    }

    /// The shell commands that must be able to run on the machine that has the volume.
    pub fn commands(&self) -> impl Iterator<Item = &String> {
        let subvolume = self.subvolumes.iter().flat_map(|commands| {
            [&commands.create, &commands.mount].into_iter().chain(&commands.snapshot)
        });
        let multi_device = self.devices.iter().flat_map(|devices| [&devices.mkfs, &devices.mount]);
        let basic =
            [&self.mkfs, &self.pack, &self.mount, &self.unmount, &self.check, &self.reclaim];
        basic.into_iter().flatten().chain(subvolume).chain(multi_device)
    }

    /// The names of the kernel modules that the filesystem needs, unless they are built in.
    pub fn modules(&self) -> Vec<String> {
        let fuse = self.userspace.then(|| "fuse".to_owned());
        self.modules.iter().chain(&self.fs_type).cloned().chain(fuse).collect()
    }

    /// Whether this is ext2, ext3 or ext4, whose `errors=` option sets the response to corruption.
    pub fn is_ext(&self) -> bool {
        self.fs_type.as_deref().is_some_and(|kind| ["ext2", "ext3", "ext4"].contains(&kind))
    }

    /// Whether the filesystem is writable. A read-only filesystem has `pack` instead of `mkfs`.
    pub fn is_writable(&self) -> bool {
        self.mkfs.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsing_a_damaged_description_never_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("description.toml"), |text| {
            FsDescription::parse(text).is_ok()
        });
    }
}
