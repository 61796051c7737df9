//! The basic header segment that starts every iSCSI protocol data unit (PDU).

use crate::target::{LinkResult, protocol_error};

pub(super) const HEADER_BYTES: usize = 48;
/// The `MaxRecvDataSegmentLength` that this initiator declares.
pub(super) const MAX_SEGMENT_BYTES: usize = 256 << 10;
/// The reserved value of a task tag or transfer tag, which means "no tag".
pub(super) const NO_TAG: u32 = u32::MAX;
pub(super) const IMMEDIATE: u8 = 0x40;
pub(super) const FINAL: u8 = 0x80;

/// The offsets of the header's 32-bit fields. Different PDU types reuse the same offset.
pub(super) mod at {
    pub(crate) const TASK: usize = 16;
    /// The target transfer tag. Also a command's expected length, and the task tag to abort.
    pub(crate) const TRANSFER: usize = 20;
    pub(crate) const CMD_SN: usize = 24;
    pub(crate) const STAT_SN: usize = 24;
    pub(crate) const EXP_STAT_SN: usize = 28;
    pub(crate) const EXP_CMD_SN: usize = 28;
    pub(crate) const MAX_CMD_SN: usize = 32;
    pub(crate) const REF_CMD_SN: usize = 32;
    pub(crate) const DATA_SN: usize = 36;
    pub(crate) const OFFSET: usize = 40;
    pub(crate) const RESIDUAL: usize = 44;
    pub(crate) const DESIRED_LENGTH: usize = 44;
}

/// The 48-byte basic header segment of an iSCSI PDU.
#[derive(Clone, Copy, Debug)]
pub(super) struct PduHeader(pub(super) [u8; HEADER_BYTES]);

impl PduHeader {
    /// Builds a header. `address` is a LUN, or a login's ISID and TSIH. `words` are offsets and
    /// values.
    pub(super) fn new(opcode: u8, flags: u8, address: [u8; 8], words: &[(usize, u32)]) -> Self {
        let mut bytes = [0; HEADER_BYTES];
        bytes[..2].copy_from_slice(&[opcode, flags]);
        bytes[8..16].copy_from_slice(&address);
        for &(at, word) in words {
            bytes[at..at + 4].copy_from_slice(&word.to_be_bytes());
        }
        Self(bytes)
    }

    pub(super) fn opcode(&self) -> u8 {
        self.0[0] & 0x3f
    }

    pub(super) fn flags(&self) -> u8 {
        self.0[1]
    }

    pub(super) fn address(&self) -> [u8; 8] {
        std::array::from_fn(|index| self.0[8 + index])
    }

    pub(super) fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|index| self.0[at + index]))
    }

    /// Returns where the data segment lies in the bytes after the header, and how many of those
    /// bytes belong to this PDU, padding included.
    pub(super) fn data_range(&self) -> LinkResult<(std::ops::Range<usize>, usize)> {
        let (start, len) = (usize::from(self.0[4]) * 4, (self.word(4) & 0xff_ffff) as usize);
        if len > MAX_SEGMENT_BYTES {
            return protocol_error(format!(
                "a PDU has {len} bytes of data, but the declared maximum is {MAX_SEGMENT_BYTES}"
            ));
        }
        Ok((start..start + len, start + len.next_multiple_of(4)))
    }

    pub(super) fn encode(mut self, data: &[u8], out: &mut Vec<u8>) {
        self.0[4..8].copy_from_slice(&(data.len() as u32).to_be_bytes());
        out.extend_from_slice(&self.0);
        out.extend_from_slice(data);
        out.resize(out.len() + data.len().next_multiple_of(4) - data.len(), 0);
    }
}

/// Whether sequence number `first` comes before `second`, allowing for wrap-around.
pub(super) fn precedes(first: u32, second: u32) -> bool {
    (first.wrapping_sub(second) as i32) < 0
}
