//! SCSI commands and sense data, as defined by SPC and SBC.

use std::fmt;

use super::{Completion, IoDialect, IoReply, TargetError};
use crate::LbaRange;

/// How often to retry after UNIT ATTENTION. A new session gets one for each reset or change.
const MAX_ATTENTIONS: usize = 16;

const GOOD: u8 = 0x00;
const CHECK_CONDITION: u8 = 0x02;
pub(crate) const BUSY: u8 = 0x08;
pub(crate) const TASK_SET_FULL: u8 = 0x28;
pub(crate) const TASK_ABORTED: u8 = 0x40;

const SENSE_KEYS: [&str; 16] = [
    "NO-SENSE",
    "RECOVERED-ERROR",
    "NOT-READY",
    "MEDIUM-ERROR",
    "HARDWARE-ERROR",
    "ILLEGAL-REQUEST",
    "UNIT-ATTENTION",
    "DATA-PROTECT",
    "BLANK-CHECK",
    "VENDOR-SPECIFIC",
    "COPY-ABORTED",
    "ABORTED-COMMAND",
    "KEY-C",
    "VOLUME-OVERFLOW",
    "MISCOMPARE",
    "COMPLETED",
];

/// SCSI sense data, which says why a command ended in CHECK CONDITION.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SenseData {
    key: u8,
    code: u8,
    qualifier: u8,
}

impl SenseData {
    /// Parses fixed-format or descriptor-format sense data. Anything else becomes NO SENSE.
    pub(crate) fn parse(data: &[u8]) -> Self {
        let byte = |at: usize| data.get(at).copied().unwrap_or(0);
        match byte(0) & 0x7f {
            0x70 | 0x71 => Self { key: byte(2) & 15, code: byte(12), qualifier: byte(13) },
            0x72 | 0x73 => Self { key: byte(1) & 15, code: byte(2), qualifier: byte(3) },
            _ => Self::default(),
        }
    }

    pub(crate) fn is_not_ready(self) -> bool {
        self.key == 2
    }

    pub(crate) fn is_illegal(self) -> bool {
        self.key == 5
    }

    pub(crate) fn is_unknown_command(self) -> bool {
        self.is_illegal() && self.code == 0x20
    }

    /// Whether the key is UNIT ATTENTION: the unit reported an event, and did not run the command.
    pub(crate) fn is_attention(self) -> bool {
        self.key == 6
    }

    pub(crate) fn is_reset(self) -> bool {
        self.is_attention() && self.code == 0x29
    }

    pub(crate) fn is_aborted(self) -> bool {
        self.key == 11
    }

    pub(crate) fn is_medium_change(self) -> bool {
        self.is_attention() && self.code == 0x28
    }
}

impl fmt::Display for SenseData {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, code, qualifier } = *self;
        write!(out, "{}-{code:02x}-{qualifier:02x}", SENSE_KEYS[usize::from(key)])
    }
}

/// The error of a command that ended with `status` and `sense`, or `None` if it succeeded.
pub(super) fn status_error(status: u8, sense: SenseData) -> Option<TargetError> {
    match status {
        GOOD => None,
        // RECOVERED ERROR means that the command succeeded.
        CHECK_CONDITION if sense.key == 1 => None,
        CHECK_CONDITION => Some(TargetError::Sense(sense)),
        _ => Some(TargetError::Status(status)),
    }
}

/// Calls `send` until the unit answers with something other than UNIT ATTENTION.
pub(crate) fn retry_attentions<E>(
    mut send: impl FnMut() -> Result<Completion, E>,
) -> Result<Completion, E> {
    for _ in 0..MAX_ATTENTIONS {
        match send()? {
            (_, IoReply::Failed(TargetError::Sense(sense))) if sense.is_attention() => {}
            completed => return Ok(completed),
        }
    }
    send()
}

/// A SCSI command descriptor block, padded to 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cdb(pub(super) [u8; 16]);

pub(crate) const INQUIRY_BYTES: u32 = 96;
pub(crate) const SHORT_INQUIRY_BYTES: usize = 8;

impl Cdb {
    pub(crate) const TEST_UNIT_READY: Self = Self::padded([0; 6]);
    pub(crate) const INQUIRY: Self = Self::padded([0x12, 0, 0, 0, INQUIRY_BYTES as u8, 0]);
    pub(crate) const SHORT_INQUIRY: Self =
        Self::padded([0x12, 0, 0, 0, SHORT_INQUIRY_BYTES as u8, 0]);
    /// An INQUIRY with a page code but without the EVPD bit, which every device must refuse.
    pub(crate) const BAD_INQUIRY: Self = Self::padded([0x12, 0, 0x80, 0, INQUIRY_BYTES as u8, 0]);
    /// An operation code that is reserved for every type of device.
    pub(crate) const RESERVED: Self = Self::padded([0x1f, 0, 0, 0, 0, 0]);
    /// A MODE SENSE for all pages that returns only the header, with no block descriptor.
    pub(super) const MODE_SENSE: Self = Self::padded([0x1a, 0x08, 0x3f, 0, 4, 0]);
    pub(super) const SYNCHRONIZE_CACHE: Self = Self::padded([0x35, 0, 0, 0, 0, 0]);
    pub(super) const UNMAP: Self = Self([0x42, 0, 0, 0, 0, 0, 0, 0, 24, 0, 0, 0, 0, 0, 0, 0]);

    pub(crate) const READ: u8 = 0x08;
    pub(super) const WRITE: u8 = 0x0a;

    const fn padded(start: [u8; 6]) -> Self {
        let [a, b, c, d, e, f] = start;
        Self([a, b, c, d, e, f, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0])
    }

    /// An INQUIRY for a page of vital product data.
    pub(super) fn vpd_page(page: u8) -> Self {
        Self::padded([0x12, 1, page, 0, INQUIRY_BYTES as u8, 0])
    }

    fn block_command(code: u8, flags: u8, first: u64, count: u32) -> Self {
        let mut cdb = [0; 16];
        cdb[..2].copy_from_slice(&[code, flags]);
        if code & 0x80 == 0 {
            cdb[2..6].copy_from_slice(&(first as u32).to_be_bytes());
            cdb[7..9].copy_from_slice(&(count as u16).to_be_bytes());
        } else {
            cdb[2..10].copy_from_slice(&first.to_be_bytes());
            cdb[10..14].copy_from_slice(&count.to_be_bytes());
        }
        Self(cdb)
    }

    /// A READ or WRITE command, as `kind` says. The 10-byte form is used only if `dialect` asks for
    /// it, and the address and length fit in it.
    pub(crate) fn transfer(kind: u8, dialect: IoDialect, is_fua: bool, sectors: LbaRange) -> Self {
        let is_ten = dialect == IoDialect::Scsi10 && dialect.can_address(sectors);
        let group = if is_ten { 0x20 } else { 0x80 };
        Self::block_command(
            kind | group,
            u8::from(is_fua) << 3,
            sectors.first,
            sectors.count as u32,
        )
    }

    /// A WRITE SAME (16), or `None` for a count of zero, which would mean "to the device's end".
    pub(super) fn write_same(first: u64, count: u32) -> Option<Self> {
        (count > 0).then(|| Self::block_command(0x93, 0, first, count))
    }

    /// The command without its padding. The operation code's group determines the length.
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0[..match self.0[0] >> 5 {
            0 => 6,
            1 | 2 => 10,
            _ => 16,
        }]
    }
}

/// The parameter list for an UNMAP of one extent.
pub(super) fn unmap_list(first: u64, count: u32) -> [u8; 24] {
    let mut list = [0; 24];
    list[..4].copy_from_slice(&[0, 22, 0, 16]);
    list[8..16].copy_from_slice(&first.to_be_bytes());
    list[16..20].copy_from_slice(&count.to_be_bytes());
    list
}

/// The big-endian number in the `len` bytes at offset `at`, or `None` if `data` is too short.
pub(crate) fn read_be(data: &[u8], at: usize, len: usize) -> Option<u64> {
    Some(data.get(at..at + len)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

/// One of the two READ CAPACITY commands, with the layout of its data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ReadCapacity {
    pub(crate) cdb: Cdb,
    pub(crate) data_bytes: u32,
    lba_bytes: usize,
}

impl ReadCapacity {
    pub(crate) const TEN: Self =
        Self { cdb: Cdb::padded([0x25, 0, 0, 0, 0, 0]), data_bytes: 8, lba_bytes: 4 };
    pub(crate) const SIXTEEN: Self = Self {
        cdb: Cdb([0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 32, 0, 0]),
        data_bytes: 32,
        lba_bytes: 8,
    };

    /// Parses the command's data into the last sector's number and the sector size.
    pub(crate) fn parse(self, data: &[u8]) -> Option<(u64, u32)> {
        Some((read_be(data, 0, self.lba_bytes)?, read_be(data, self.lba_bytes, 4)? as u32))
    }
}

/// Standard INQUIRY data.
pub(crate) struct InquiryData {
    /// The peripheral qualifier and device type. It is 0 for a connected disk.
    pub(crate) peripheral: u8,
    pub(crate) is_removable: bool,
    pub(crate) vendor: String,
    pub(crate) product: String,
    pub(crate) revision: String,
}

impl InquiryData {
    pub(crate) fn parse(data: &[u8]) -> Option<Self> {
        let data = data.get(..36)?;
        let text = |from: usize, to: usize| {
            String::from_utf8_lossy(&data[from..to]).trim_matches([' ', '\0']).to_owned()
        };
        Some(Self {
            peripheral: data[0],
            is_removable: data[1] & 0x80 != 0,
            vendor: text(8, 16),
            product: text(16, 32),
            revision: text(32, 36),
        })
    }

    /// Whether the device supports block commands: a disk, an optical memory or a simplified disk.
    pub(crate) fn is_disk(&self) -> bool {
        matches!(self.peripheral, 0x00 | 0x07 | 0x0e)
    }
}

impl fmt::Display for InquiryData {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {} {}", self.vendor, self.product, self.revision)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_never_truncates_its_address_or_length() {
        let write = |first, count| {
            Cdb::transfer(Cdb::WRITE, IoDialect::Scsi10, true, LbaRange::new(first, count))
        };
        assert_eq!(write(0x0102_0304, 5).bytes(), [0x2a, 8, 1, 2, 3, 4, 0, 0, 5, 0]);
        assert_eq!(write(1 << 32, 1).bytes(), [0x8a, 8, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0]);
        assert_eq!(write(0, 1 << 16).bytes()[10..14], [0, 1, 0, 0]);
        assert_eq!(Cdb::write_same(7, 0), None);
    }

    #[test]
    fn fixed_and_descriptor_sense_data_parse_to_the_same_value() {
        let fixed = SenseData::parse(&[0xf0, 0, 5, 0, 0, 0, 0, 10, 0, 0, 0, 0, 0x21, 0]);
        assert_eq!(fixed, SenseData::parse(&[0x72, 5, 0x21, 0]));
        assert_eq!(fixed.to_string(), "ILLEGAL-REQUEST-21-00");
    }

    #[test]
    fn no_damaged_reply_panics() {
        let good = [&[0x70, 0, 5][..], &[b'a'; 33]].concat();
        let read = |data: &Vec<u8>| {
            let is_illegal = SenseData::parse(data).is_illegal();
            ReadCapacity::SIXTEEN.parse(data).zip(InquiryData::parse(data)).is_some() && is_illegal
        };
        assert!(read(&good));
        assert!(brownout_testkit::damaged_copies(&good).filter(|data| !read(data)).count() > 0);
    }
}
