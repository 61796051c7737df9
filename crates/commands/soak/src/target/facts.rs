//! What a target says of itself.

use serde::{Deserialize, Serialize};

use super::Dialect;

/// What quirks match, and fingerprints are filed under.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) version: u64,
    pub(crate) revision: u64,
    /// Free text.
    pub(crate) id: String,
}

impl Identity {
    /// The version and revision are the first two numbers in `release`.
    pub(crate) fn new(name: &str, release: &str, id: &str) -> Self {
        let mut numbers =
            release.split(|letter: char| !letter.is_ascii_digit()).flat_map(str::parse::<u64>);
        let words = |text: &str, gap: &str| {
            let words = text.split(|letter: char| letter.is_whitespace() || letter.is_control());
            words.filter(|word| !word.is_empty()).collect::<Vec<&str>>().join(gap)
        };
        Self {
            name: Some(words(name, "_"))
                .filter(|name| !name.is_empty())
                .unwrap_or("unnamed".into()),
            version: numbers.next().unwrap_or(0),
            revision: numbers.next().unwrap_or(0),
            id: words(id, " "),
        }
    }
}

/// What a target may or may not do, beside reading and writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    Flush,
    Fua,
    Discard,
    Zero,
    ZeroAllocated,
    ZeroFast,
    Status,
    Cache,
    WholeRead,
    Geometry,
    Scsi,
}

impl Feature {
    pub(crate) const ALL: [Self; 11] = [
        Self::Flush,
        Self::Fua,
        Self::Discard,
        Self::Zero,
        Self::ZeroAllocated,
        Self::ZeroFast,
        Self::Status,
        Self::Cache,
        Self::WholeRead,
        Self::Geometry,
        Self::Scsi,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Flush => "flush",
            Self::Fua => "fua",
            Self::Discard => "discard",
            Self::Zero => "zero",
            Self::ZeroAllocated => "zero-no-hole",
            Self::ZeroFast => "zero-fast",
            Self::Status => "status",
            Self::Cache => "cache",
            Self::WholeRead => "read-whole",
            Self::Geometry => "geometry",
            Self::Scsi => "scsi",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Support {
    /// It cannot even be asked for.
    Inexpressible,
    /// The target says that it does not do it.
    Denied,
    /// Only trying can tell, and a refusal is no fault.
    Unstated,
    /// The target says that it does it.
    Advertised,
}

impl Support {
    pub(crate) fn stated(is_advertised: bool) -> Self {
        if is_advertised { Self::Advertised } else { Self::Denied }
    }
}

/// How workers can share a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// Each link sees what any other wrote, and a flush on one covers them all.
    Links,
    /// That is not promised, so all use one link.
    OneLink,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Facts {
    pub(crate) identity: Identity,
    /// What kind of target it is, and how it is reached, in words.
    pub(crate) kind: String,
    pub(crate) size_bytes: u64,
    /// A power of two, from 512 to 65,536.
    pub(crate) sector_bytes: u32,
    /// The largest read or write, if it states one.
    pub(crate) most_transfer_bytes: Option<u32>,
    /// The largest discard or zeroing.
    pub(crate) most_blanked_bytes: u32,
    /// What a buffer's address must be a multiple of, if the target sees our memory at all.
    pub(crate) alignment: Option<usize>,
    /// What this link speaks. The first reaches every sector.
    pub(crate) dialects: Vec<Dialect>,
    /// In the order of [`Feature::ALL`].
    pub(crate) support: [Support; Feature::ALL.len()],
    pub(crate) sharing: Sharing,
    pub(crate) is_read_only: bool,
    /// Whether it is a regular file: writing past its end makes it grow, and what is discarded reads as zeros.
    pub(crate) is_file: bool,
    /// Whether this machine's page cache is in the way.
    pub(crate) is_cached: bool,
    /// Whether its medium might be changed.
    pub(crate) may_be_removable: bool,
    /// A number that the system changes with the medium.
    pub(crate) medium: Option<u64>,
}

impl Facts {
    pub(crate) fn support(&self, feature: Feature) -> Support {
        self.support[feature as usize]
    }

    /// Whether all its requests are SCSI commands, to which SCSI's rules apply.
    pub(crate) fn is_scsi(&self) -> bool {
        self.support(Feature::Scsi) == Support::Advertised
    }

    /// Whether it is at the other end of a connection.
    pub(crate) fn is_remote(&self) -> bool {
        self.alignment.is_none()
    }

    pub(crate) fn has_geometry_of(&self, other: &Self) -> bool {
        (self.size_bytes, self.sector_bytes) == (other.size_bytes, other.sector_bytes)
    }

    pub(crate) fn sectors(&self) -> u64 {
        self.size_bytes / u64::from(self.sector_bytes)
    }
}

/// Whether the pattern can be laid out in sectors of this size.
pub(super) fn is_sector_size(bytes: u32) -> bool {
    bytes.is_power_of_two() && (512..=65_536).contains(&bytes)
}
