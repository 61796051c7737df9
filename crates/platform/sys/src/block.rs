//! Block device ioctls: discard, zero-out and SCSI pass-through.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::files::check_errno;

const BLKDISCARD: u32 = 0x1277;
const BLKZEROOUT: u32 = 0x127f;
const SG_IO: u32 = 0x2285;
const SG_DXFER_NONE: i32 = -1;
const SG_DXFER_FROM_DEV: i32 = -3;
const SCSI_TIMEOUT_MS: u32 = 60_000;

fn range_ioctl(fd: BorrowedFd<'_>, request: u32, extent: [u64; 2]) -> io::Result<()> {
    // SAFETY: `BLKDISCARD` and `BLKZEROOUT` read two 64-bit numbers, and write no memory.
    check_errno(unsafe { libc::ioctl(fd.as_raw_fd(), request as _, extent.as_ptr()) }).map(drop)
}

/// Discards `len` bytes of a block device at `offset`, with `BLKDISCARD`.
pub fn discard(fd: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<()> {
    range_ioctl(fd, BLKDISCARD, [offset, len])
}

/// Zeroes `len` bytes of a block device at `offset`, with `BLKZEROOUT`.
pub fn zero(fd: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<()> {
    range_ioctl(fd, BLKZEROOUT, [offset, len])
}

/// The status and sense data of a completed SCSI command.
#[derive(Debug)]
pub struct ScsiReply {
    /// The SCSI status byte that the device returned.
    pub status: u8,
    /// Nonzero if the host adapter failed the command.
    pub host_status: u16,
    /// The sense data, padded with zeros.
    pub sense: [u8; 96],
    /// The number of requested bytes that were not transferred.
    pub residual: usize,
}

/// `sg_io_hdr` from `<scsi/sg.h>`, with pointers stored as integers.
#[repr(C)]
#[derive(Default)]
struct SgIoHeader {
    interface_id: i32,
    dxfer_direction: i32,
    cmd_len: u8,
    mx_sb_len: u8,
    iovec_count: u16,
    dxfer_len: u32,
    dxferp: usize,
    cmdp: usize,
    sbp: usize,
    timeout: u32,
    flags: u32,
    pack_id: i32,
    usr_ptr: usize,
    status: u8,
    masked_status: u8,
    msg_status: u8,
    sb_len_wr: u8,
    host_status: u16,
    driver_status: u16,
    resid: i32,
    duration: u32,
    info: u32,
}

/// Sends the SCSI command `cdb` with `SG_IO`. Any data that the device returns goes into `data`.
pub fn scsi_read(fd: BorrowedFd<'_>, cdb: &[u8], data: &mut [u8]) -> io::Result<ScsiReply> {
    let mut sense = [0; 96];
    let mut header = SgIoHeader {
        interface_id: b'S'.into(),
        dxfer_direction: if data.is_empty() { SG_DXFER_NONE } else { SG_DXFER_FROM_DEV },
        cmd_len: cdb.len().try_into().map_err(io::Error::other)?,
        mx_sb_len: sense.len() as u8,
        dxfer_len: data.len().try_into().map_err(io::Error::other)?,
        dxferp: data.as_mut_ptr().expose_provenance(),
        cmdp: cdb.as_ptr().expose_provenance(),
        sbp: sense.as_mut_ptr().expose_provenance(),
        timeout: SCSI_TIMEOUT_MS,
        ..SgIoHeader::default()
    };
    // SAFETY: each pointer covers as many bytes as the header says. All of them outlive the ioctl,
    // which blocks until the command completes.
    check_errno(unsafe { libc::ioctl(fd.as_raw_fd(), SG_IO as _, &raw mut header) })?;
    let residual = header.resid.try_into().unwrap_or(0);
    Ok(ScsiReply { status: header.status, host_status: header.host_status, sense, residual })
}
