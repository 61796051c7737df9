//! The properties of a target: its identity, its geometry and the optional commands it supports.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{IoDialect, IoFlag, IoOp, IoRequest};
use crate::LbaRange;

/// A target's name and version, which quirks match against and fingerprints record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TargetIdentity {
    pub(crate) name: String,
    pub(crate) version: u64,
    pub(crate) revision: u64,
    /// A free-text description, such as the vendor and model.
    pub(crate) id: String,
}

impl TargetIdentity {
    /// The version and revision are the first two numbers in `release`.
    pub(crate) fn new(name: &str, release: &str, id: &str) -> Self {
        let mut numbers =
            release.split(|letter: char| !letter.is_ascii_digit()).flat_map(str::parse::<u64>);
        let words = |text: &str, separator: &str| {
            let words = text.split(|letter: char| letter.is_whitespace() || letter.is_control());
            words.filter(|word| !word.is_empty()).collect::<Vec<&str>>().join(separator)
        };
        let name = words(name, "_");
        Self {
            name: if name.is_empty() { "unnamed".to_owned() } else { name },
            version: numbers.next().unwrap_or(0),
            revision: numbers.next().unwrap_or(0),
            id: words(id, " "),
        }
    }
}

/// An optional command or flag that a target may support, beyond plain reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IoFeature {
    Flush,
    Fua,
    Discard,
    Zero,
    ZeroNoHole,
    ZeroFast,
    BlockStatus,
    Cache,
    WholeRead,
    Geometry,
    Scsi,
}

impl IoFeature {
    pub(crate) const ALL: [Self; 11] = [
        Self::Flush,
        Self::Fua,
        Self::Discard,
        Self::Zero,
        Self::ZeroNoHole,
        Self::ZeroFast,
        Self::BlockStatus,
        Self::Cache,
        Self::WholeRead,
        Self::Geometry,
        Self::Scsi,
    ];

    /// The feature's name, and the operation and flag of a request that uses it.
    fn definition(self) -> (&'static str, Option<(IoOp, IoFlag)>) {
        match self {
            Self::Flush => ("flush", Some((IoOp::Flush, IoFlag::None))),
            Self::Fua => ("fua", Some((IoOp::Write, IoFlag::Fua))),
            Self::Discard => ("discard", Some((IoOp::Discard, IoFlag::None))),
            Self::Zero => ("zero", Some((IoOp::Zero, IoFlag::None))),
            Self::ZeroNoHole => ("zero-no-hole", Some((IoOp::Zero, IoFlag::NoHole))),
            Self::ZeroFast => ("zero-fast", Some((IoOp::Zero, IoFlag::Fast))),
            Self::BlockStatus => ("status", Some((IoOp::BlockStatus, IoFlag::None))),
            Self::Cache => ("cache", Some((IoOp::Cache, IoFlag::None))),
            Self::WholeRead => ("read-whole", Some((IoOp::Read, IoFlag::OnePiece))),
            Self::Geometry => ("geometry", Some((IoOp::Geometry, IoFlag::None))),
            Self::Scsi => ("scsi", None),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        self.definition().0
    }

    /// The operation and flag of a request that uses this feature. `None` for SCSI commands.
    pub(crate) fn op(self) -> Option<(IoOp, IoFlag)> {
        self.definition().1
    }
}

/// What a target says about its support for an [`IoFeature`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum FeatureSupport {
    /// The target's protocol or interface has no way to request the feature.
    #[default]
    Unavailable,
    /// The target says that it does not support the feature.
    Unsupported,
    /// The only way to find out is to try the feature, and a refusal is not a failure.
    Unknown,
    /// The target says that it supports the feature.
    Advertised,
}

impl FeatureSupport {
    /// Whether the feature may work, and so is worth trying.
    pub(crate) fn is_possible(self) -> bool {
        matches!(self, Self::Advertised | Self::Unknown)
    }

    pub(crate) fn from_flag(is_advertised: bool) -> Self {
        if is_advertised { Self::Advertised } else { Self::Unsupported }
    }
}

/// The properties that a target reports when a link to it is opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct TargetInfo {
    pub(crate) identity: TargetIdentity,
    /// The kind of target, for the report, such as "a file, with O_DIRECT".
    pub(crate) description: String,
    pub(crate) size_bytes: u64,
    /// A power of two, from 512 to 65,536.
    pub(crate) sector_bytes: u32,
    /// The maximum size of a read or write, if the target states one.
    pub(crate) max_transfer_bytes: Option<u32>,
    /// The maximum size of a discard or write-zeroes request.
    pub(crate) max_discard_bytes: u32,
    /// The required alignment of a buffer's address. `None` for a network target.
    pub(crate) alignment: Option<usize>,
    /// The dialects that this link supports. The first can address every sector.
    pub(crate) dialects: Vec<IoDialect>,
    /// The support for each feature, in the order of [`IoFeature::ALL`].
    pub(crate) support: [FeatureSupport; IoFeature::ALL.len()],
    /// Whether each link sees what any other wrote, and a flush on one covers them all. If not,
    /// all workers share one link.
    pub(crate) has_multi_conn: bool,
    pub(crate) is_read_only: bool,
    /// Whether the target is a regular file. A file grows when it is written past its end, and its
    /// discarded sectors read as zeros.
    pub(crate) is_file: bool,
    /// Whether I/O goes through this machine's page cache.
    pub(crate) is_cached: bool,
    /// Whether the target might have a removable medium.
    pub(crate) may_be_removable: bool,
    /// Linux's disk sequence number (`diskseq`), which changes when the medium does.
    pub(crate) disk_sequence: Option<u64>,
}

impl TargetInfo {
    pub(crate) fn support(&self, feature: IoFeature) -> FeatureSupport {
        self.support[feature as usize]
    }

    /// Whether every request is sent as a SCSI command, so that SCSI's rules apply to the replies.
    pub(crate) fn is_scsi(&self) -> bool {
        self.support(IoFeature::Scsi) == FeatureSupport::Advertised
    }

    /// Whether the target is reached over a socket.
    pub(crate) fn is_remote(&self) -> bool {
        self.alignment.is_none()
    }

    pub(crate) fn has_same_geometry(&self, other: &Self) -> bool {
        (self.size_bytes, self.sector_bytes) == (other.size_bytes, other.sector_bytes)
    }

    pub(crate) fn geometry(&self) -> String {
        format!("{} sectors of {} bytes", self.sectors(), self.sector_bytes)
    }

    /// The byte offset of `sector`, which is also the size of that many sectors.
    pub(crate) fn offset(&self, sector: u64) -> u64 {
        sector * u64::from(self.sector_bytes)
    }

    pub(crate) fn byte_range(&self, sectors: LbaRange) -> Range<u64> {
        self.offset(sectors.first)..self.offset(sectors.end())
    }

    /// Splits `bytes`, the data of `sectors`, into each sector's data and number.
    pub(crate) fn split<'b>(
        &self,
        bytes: &'b [u8],
        sectors: LbaRange,
    ) -> impl Iterator<Item = (&'b [u8], u64)> + use<'b> {
        bytes.chunks(self.sector_bytes as usize).zip(sectors.numbers())
    }

    pub(crate) fn request(&self, op: IoOp, sectors: LbaRange, dialect: IoDialect) -> IoRequest {
        IoRequest::new(op, self.offset(sectors.first), self.offset(sectors.count) as u32, dialect)
    }

    /// A read of `sectors` in the link's first dialect.
    pub(crate) fn read(&self, sectors: LbaRange) -> IoRequest {
        self.request(IoOp::Read, sectors, self.dialects[0])
    }

    /// A request that addresses no sectors, with a buffer of `len` bytes.
    pub(crate) fn command(&self, op: IoOp, len: u32) -> IoRequest {
        IoRequest::new(op, 0, len, self.dialects[0])
    }

    pub(crate) fn sectors(&self) -> u64 {
        self.size_bytes / u64::from(self.sector_bytes)
    }
}

/// Whether the test pattern supports sectors of this size.
pub(super) fn is_sector_size(bytes: u32) -> bool {
    bytes.is_power_of_two() && (512..=65_536).contains(&bytes)
}
