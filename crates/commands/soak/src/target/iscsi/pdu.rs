//! The frame of every iSCSI message.

use crate::target::{Breach, violation};

pub(super) const HEADER_BYTES: usize = 48;
/// What we declare as `MaxRecvDataSegmentLength`.
pub(super) const MOST_SEGMENT_BYTES: usize = 256 << 10;
/// A task tag, or a transfer tag, that stands for none.
pub(super) const NO_TAG: u32 = u32::MAX;
pub(super) const IMMEDIATE: u8 = 0x40;
pub(super) const FINAL: u8 = 0x80;

/// Where the 32-bit fields are. Messages of different kinds use one place for different things.
pub(super) mod at {
    pub(crate) const TASK: usize = 16;
    /// Also a command's expected length, and the task that an abort refers to.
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

#[derive(Clone, Copy, Debug)]
pub(super) struct Header(pub(super) [u8; HEADER_BYTES]);

impl Header {
    /// `address` is a LUN, or a login's ISID and TSIH.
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

    /// Where its data is in the bytes that follow it, and how many of those are its own.
    pub(super) fn body(&self) -> Result<(std::ops::Range<usize>, usize), Breach> {
        let (start, len) = (usize::from(self.0[4]) * 4, (self.word(4) & 0xff_ffff) as usize);
        if len > MOST_SEGMENT_BYTES {
            return violation(format!(
                "a message has {len} bytes of data, and {MOST_SEGMENT_BYTES} were allowed"
            ));
        }
        Ok((start..start + len, start + len.next_multiple_of(4)))
    }

    pub(super) fn put(mut self, data: &[u8], out: &mut Vec<u8>) {
        self.0[4..8].copy_from_slice(&(data.len() as u32).to_be_bytes());
        out.extend_from_slice(&self.0);
        out.extend_from_slice(data);
        out.resize(out.len() + data.len().next_multiple_of(4) - data.len(), 0);
    }
}

/// Whether `first` comes before `second`, among numbers that wrap.
pub(super) fn precedes(first: u32, second: u32) -> bool {
    (first.wrapping_sub(second) as i32) < 0
}
