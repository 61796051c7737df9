//! What brownout needs to know of a filesystem. The format is `docs/descriptions.md`.

use std::path::Path;
use std::time::Duration;

use brownout_model::{Model, Span};
use brownout_report::parse_size;
use rustix::io::Errno;
use serde::de::{Error as _, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use crate::Error;

const VERSION: i64 = 1;
/// What a new volume is called.
pub const LABEL: &str = "BROWNOUT";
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
/// Expectation files for the defects that Linux is known to have, by the name of the filesystem.
const KNOWN_DEFECTS: [(&str, &str); 3] = [
    ("ext4", include_str!("../known-defects/ext4.toml")),
    ("xfs", include_str!("../known-defects/xfs.toml")),
    ("btrfs", include_str!("../known-defects/btrfs.toml")),
];
/// The errors other than EIO with which a driver may report corruption.
const CORRUPTION_ERRORS: [(&str, Errno); 2] =
    [("EBADMSG", Errno::BADMSG), ("EUCLEAN", Errno::UCLEAN)];

/// What a filesystem may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "their names say it")]
pub enum Capability {
    HardLinks,
    Symlinks,
    /// Modes and owners.
    Modes,
    Xattrs,
    Fallocate,
    PunchHole,
    Mmap,
    DirectIo,
    Freeze,
    /// Linux does not pass `syncfs` on to most FUSE drivers.
    Syncfs,
    /// Has no effect. Release 0.1 took it as an excuse for a `syncfs` that sends no flush.
    SyncfsFlush,
    /// Has no effect. Release 0.1 took it as an excuse for losses after a name is used again.
    NameReuse,
}

/// What a filesystem promises to do once it has reported a write error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AfterWriteError {
    /// Making a directory fails.
    RefusesChanges,
    /// `statfs` shows the mount as read-only.
    ReadOnly,
    /// Nothing more is written to the disk, even if that works again.
    StopsWriting,
}

/// A copy of what identifies a volume, such as a superblock.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Header {
    #[serde(deserialize_with = "size")]
    pub(crate) offset: u64,
    #[serde(deserialize_with = "size")]
    pub(crate) length: u64,
}

impl Header {
    /// Its bytes.
    pub fn span(&self) -> Span {
        Span::at(self.offset, self.length)
    }
}

/// Commands for parts of a volume that are mounted by name.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Subvolumes {
    /// Makes an empty one.
    pub create: String,
    /// Makes one that starts as a copy of what is mounted.
    pub snapshot: Option<String>,
    pub(crate) mount: String,
}

/// Commands for a volume on several devices.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Devices {
    /// How many.
    pub count: usize,
    pub(crate) mkfs: String,
    pub(crate) mount: String,
}

/// A filesystem, as its file has it.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[allow(missing_docs, reason = "the format's page says it")]
pub struct Description {
    version: i64,
    pub name: String,
    #[serde(rename = "type")]
    pub(crate) kind: Option<String>,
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
    #[serde(deserialize_with = "size")]
    pub minimum_size: u64,
    #[serde(deserialize_with = "size")]
    pub atomic_unit: u64,
    pub headers: Vec<Header>,
    pub redundant_headers: Vec<Header>,
    #[serde(deserialize_with = "sizes")]
    pub(crate) checksums: Vec<u64>,
    #[serde(skip)]
    pub(crate) drops_flushes: bool,
    #[serde(deserialize_with = "model")]
    pub model: Model,
    #[serde(deserialize_with = "names")]
    lacks: Vec<Capability>,
    pub root_reserve: bool,
    pub userspace: bool,
    pub mounts_clones: bool,
    pub peer: Option<String>,
    pub matrix_peer: Option<String>,
    pub untried: bool,
    pub subvolumes: Option<Subvolumes>,
    pub devices: Option<Devices>,
}

impl Default for Description {
    fn default() -> Self {
        Self {
            version: 0,
            name: String::new(),
            kind: None,
            options: String::new(),
            mkfs: None,
            pack: None,
            mount: None,
            unmount: None,
            check: None,
            reclaim: None,
            needs_reclaim: false,
            checks_before_recovery: false,
            after_write_error: Vec::new(),
            corruption_errors: Vec::new(),
            repair: None,
            modules: Vec::new(),
            package: None,
            minimum_size: 64 << 20,
            atomic_unit: 4096,
            headers: Vec::new(),
            redundant_headers: Vec::new(),
            checksums: Vec::new(),
            drops_flushes: false,
            model: Model::Posix,
            lacks: Vec::new(),
            root_reserve: false,
            userspace: false,
            mounts_clones: true,
            peer: None,
            matrix_peer: None,
            untried: false,
            subvolumes: None,
            devices: None,
        }
    }
}

fn size<'d, D: Deserializer<'d>>(input: D) -> Result<u64, D::Error> {
    match toml::Value::deserialize(input)? {
        toml::Value::String(text) => parse_size(&text),
        other => parse_size(&other.to_string()),
    }
    .map_err(D::Error::custom)
}

fn sizes<'d, D: Deserializer<'d>>(input: D) -> Result<Vec<u64>, D::Error> {
    let values = Vec::<toml::Value>::deserialize(input)?.into_iter();
    values.map(|value| size(value).map_err(D::Error::custom)).collect()
}

fn errors<'d, D: Deserializer<'d>>(input: D) -> Result<Vec<Errno>, D::Error> {
    let errno = |name: String| {
        let known = CORRUPTION_ERRORS.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
        known.map(|(_, errno)| *errno).ok_or_else(|| {
            D::Error::custom("the errors are EBADMSG and EUCLEAN. EIO is always accepted")
        })
    };
    Vec::<String>::deserialize(input)?.into_iter().map(errno).collect()
}

fn model<'d, D: Deserializer<'d>>(input: D) -> Result<Model, D::Error> {
    let name = String::deserialize(input)?;
    let model = Model::ALL.into_iter().find(|model| model.name().eq_ignore_ascii_case(&name));
    model.ok_or_else(|| {
        D::Error::custom(format!("the model is one of {}", Model::ALL.map(Model::name).join(", ")))
    })
}

/// A list of an enum's variants, in any letter case.
fn names<'d, D: Deserializer<'d>, T: Deserialize<'d>>(input: D) -> Result<Vec<T>, D::Error> {
    let names = Vec::<String>::deserialize(input)?.into_iter();
    names.map(|name| T::deserialize(name.to_ascii_lowercase().into_deserializer())).collect()
}

impl Description {
    fn parse(text: &str) -> Result<Self, String> {
        // TOML would keep a carriage return within a command of several lines.
        let text = &text.replace("\r\n", "\n");
        let table: toml::Table = toml::from_str(text).map_err(|error| error.to_string())?;
        match table.get("version").and_then(toml::Value::as_integer) {
            Some(VERSION) => {}
            Some(other) if other > VERSION => {
                return Err(format!("its version is {other}. Use a newer brownout"));
            }
            _ => return Err(format!("it needs the line `version = {VERSION}`")),
        }
        let this: Self = toml::from_str(text).map_err(|error| error.to_string())?;
        let is_inside = |header: &Header| (1..=1 << 20).contains(&header.length);
        let broken = [
            (this.name.is_empty(), "it needs a `name`"),
            (this.kind.is_none() && this.mount.is_none(), "it needs a `type` or a `mount` command"),
            (
                this.mkfs.is_some() == this.pack.is_some(),
                "it needs either `mkfs` or, if it is read-only, `pack`",
            ),
            (
                this.check.is_some() && this.headers.is_empty(),
                "a `check` needs `headers`, to be tried on a damaged one",
            ),
            (this.needs_reclaim && this.reclaim.is_none(), "`needs-reclaim` needs `reclaim`"),
            (this.redundant_headers.len() == 1, "`redundant-headers` are two or more"),
            (
                !this.headers.iter().chain(&this.redundant_headers).all(is_inside),
                "a header's length is from 1 to 1M",
            ),
            (
                !this.atomic_unit.is_power_of_two() || this.atomic_unit < 512,
                "`atomic-unit` is a power of two from 512",
            ),
            (this.minimum_size < 1 << 20, "`minimum-size` is at least 1M"),
            (
                this.userspace && this.mount.is_none(),
                "a `userspace` driver needs a `mount` command",
            ),
            (
                this.devices.as_ref().is_some_and(|devices| !(2..=16).contains(&devices.count)),
                "`devices.count` is from 2 to 16",
            ),
        ];
        broken
            .into_iter()
            .find(|(is_broken, _)| *is_broken)
            .map_or(Ok(this), |(_, cause)| Err(cause.to_owned()))
    }

    /// Whether it does not say that it lacks `capability`.
    pub fn has(&self, capability: Capability) -> bool {
        !self.lacks.contains(&capability)
    }

    /// The entries of `lacks` that excused failures in release 0.1, and now have no effect.
    pub fn obsolete_excuses(&self) -> impl Iterator<Item = &'static str> {
        [(Capability::NameReuse, "name-reuse"), (Capability::SyncfsFlush, "syncfs-flush")]
            .into_iter()
            .filter(|(capability, _)| !self.has(*capability))
            .map(|(_, name)| name)
    }

    /// The text of an expectation file for the known defects of the filesystem with this name.
    pub fn known_defects(&self) -> Option<&'static str> {
        let known = KNOWN_DEFECTS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&self.name));
        known.map(|(_, text)| *text)
    }

    /// It, with only the capabilities that `other` has too.
    #[must_use]
    pub fn shared_with(&self, other: &Self) -> Self {
        Self { lacks: [&self.lacks[..], &other.lacks].concat(), ..self.clone() }
    }

    /// Whether a command mounts it, which is told the name of a subvolume.
    pub fn mounts_by_name(&self) -> bool {
        self.subvolumes.is_some() || self.mount.is_some()
    }

    /// Whether images that no honest disk could leave may be mounted here.
    pub fn takes_damage(&self) -> bool {
        self.userspace || brownout_sys::is_guest()
    }

    /// Whether it has a checker.
    pub fn has_checker(&self) -> bool {
        self.check.is_some()
    }

    /// Whether its mkfs names the volume.
    pub fn is_labelled(&self) -> bool {
        self.mkfs.as_ref().is_some_and(|mkfs| mkfs.contains("BROWNOUT_LABEL"))
    }

    /// The commands that run where a volume is.
    pub fn commands(&self) -> impl Iterator<Item = &String> {
        let named = self.subvolumes.iter().flat_map(|commands| {
            [&commands.create, &commands.mount].into_iter().chain(&commands.snapshot)
        });
        let several = self.devices.iter().flat_map(|devices| [&devices.mkfs, &devices.mount]);
        let usual =
            [&self.mkfs, &self.pack, &self.mount, &self.unmount, &self.check, &self.reclaim];
        usual.into_iter().flatten().chain(named).chain(several)
    }

    /// The names of the modules that it needs, if a kernel has them as modules.
    pub fn modules(&self) -> Vec<String> {
        let fuse = self.userspace.then(|| "fuse".to_owned());
        self.modules.iter().chain(&self.kind).cloned().chain(fuse).collect()
    }

    /// Whether `errors=` says what it does on finding damage.
    pub fn is_ext(&self) -> bool {
        self.kind.as_deref().is_some_and(|kind| ["ext2", "ext3", "ext4"].contains(&kind))
    }

    /// Whether it can be written to.
    pub fn is_writable(&self) -> bool {
        self.mkfs.is_some()
    }
}

/// How a disk falls short of what a filesystem assumes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    /// It tears writes inside the description's unit, and not inside this one.
    pub atomic_unit: Option<u64>,
    /// It answers a flush, and does nothing.
    pub drops_flushes: bool,
}

/// A filesystem as the user chose it. It holds all of the description, so it means the same anywhere.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filesystem {
    /// What the user called it.
    pub given: String,
    /// The description's text.
    pub text: String,
    /// Mount options beside the description's.
    pub options: String,
    /// The size of a volume, if the user set it.
    pub size: Option<u64>,
    /// How long each of its commands may take.
    pub limit: Duration,
    /// What is beneath it.
    #[serde(default)]
    pub hardware: Hardware,
}

impl Filesystem {
    /// The built-in one called `name`, or else the one in that file.
    pub fn find(name: &str) -> Result<Self, Error> {
        let text = match BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            Some((_, text)) => (*text).to_owned(),
            // brownout: allow(error-as-fact) reading it says why it cannot be looked at
            None if Path::new(name).try_exists().unwrap_or(true) => {
                brownout_report::read_text(name.as_ref())?
            }
            None => {
                return Err(Error::Unknown(
                    name.to_owned(),
                    BUILT_IN.map(|(known, _)| known).join(", "),
                ));
            }
        };
        let this = Self {
            given: name.to_owned(),
            text,
            options: String::new(),
            size: None,
            limit: Duration::from_secs(300),
            hardware: Hardware::default(),
        };
        this.describe().map(|_| this)
    }

    /// Whether it was given as a file, and not by a built-in name.
    pub fn is_a_file(&self) -> bool {
        !BUILT_IN.iter().any(|(known, _)| known.eq_ignore_ascii_case(&self.given))
    }

    /// The size of a volume of its `description`, for a test that wants `least` bytes.
    pub fn size_for(&self, description: &Description, least: u64) -> u64 {
        self.size.unwrap_or(description.minimum_size.max(least)).next_multiple_of(4096)
    }

    /// Fails if the user's size is below the description's least. A mkfs may leave the journal out of such a volume.
    pub fn require_size(&self) -> Result<(), Error> {
        let least = self.describe()?.minimum_size;
        if self.size.is_some_and(|size| size < least) {
            Err(Error::BelowMinimum(least))
        } else {
            Ok(())
        }
    }

    /// Its description, with the user's mount options in it.
    pub fn describe(&self) -> Result<Description, Error> {
        let mut description = Description::parse(&self.text).map_err(|cause| {
            Error::Description { name: self.given.clone(), cause: cause.trim_end().to_owned() }
        })?;
        // It comes last, so that it holds whatever an image or an earlier option asks for.
        let is_chosen = self.options.contains("errors=") && brownout_sys::is_guest();
        let guard = (description.is_ext() && !is_chosen).then_some("errors=remount-ro");
        description.atomic_unit = self.hardware.atomic_unit.unwrap_or(description.atomic_unit);
        description.drops_flushes = self.hardware.drops_flushes;
        let options =
            [description.options.as_str(), &self.options, guard.unwrap_or_default()].join(",");
        description.options = options
            .split(',')
            .map(str::trim)
            .filter(|option| !option.is_empty())
            .collect::<Vec<&str>>()
            .join(",");
        if description.options.split(',').any(|option| option.ends_with("=panic")) {
            return Err(Error::Panics(description.options));
        }
        Ok(description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_description_is_sound_and_has_its_name() {
        for (name, _) in BUILT_IN {
            assert_eq!(
                Filesystem::find(&name.to_uppercase()).unwrap().describe().unwrap().name,
                name
            );
            let description = Filesystem::find(name).unwrap().describe().unwrap();
            assert_eq!(description.obsolete_excuses().count(), 0);
        }
    }

    #[test]
    fn no_damaged_description_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("description.toml"), |text| {
            Description::parse(text).is_ok()
        });
    }
}
