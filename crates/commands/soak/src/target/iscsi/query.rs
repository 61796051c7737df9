//! Queries a SCSI unit for its identity, capacity, limits and supported commands.

use std::io;

use super::IscsiLink;
use crate::LbaRange;
use crate::target::info::is_sector_size;
use crate::target::scsi::{
    Cdb, INQUIRY_BYTES, InquiryData, ReadCapacity, read_be, retry_attentions,
};
use crate::target::{
    FeatureSupport, IoDialect, IoFeature, IoOp, IoReply, IoRequest, OpenError, OpenResult,
    TargetError, TargetIdentity, TargetInfo, TargetLink, refused,
};

const BLOCK_LIMITS: u8 = 0xb0;
const PROVISIONING: u8 = 0xb2;

/// Runs `cdb`, and returns up to `len` bytes of its data or the error that the unit gave.
pub(super) fn run_command(
    link: &mut IscsiLink,
    cdb: Cdb,
    len: u32,
) -> OpenResult<Result<Vec<u8>, TargetError>> {
    let request = IoRequest::new(IoOp::Scsi(cdb), 0, len, IoDialect::Scsi16);
    match retry_attentions(|| Ok::<_, OpenError>(link.call(request)))? {
        (buffer, IoReply::Done(len)) => Ok(Ok(buffer.bytes()[..len as usize].to_vec())),
        (_, IoReply::Failed(error)) => Ok(Err(error)),
        (_, IoReply::Aborted | IoReply::LinkDown) => {
            let no_reply = io::Error::other("a SCSI command got no reply").into();
            Err(link.error.take().unwrap_or(no_reply).into())
        }
    }
}

fn unusable(why: impl std::fmt::Display) -> OpenError {
    OpenError::Refused(format!(
        "{why}. Check the LUN at the end of the URL, and that the unit has a medium"
    ))
}

/// Runs `cdb`, and returns up to `len` bytes of its data, or no bytes if the unit gave an error.
fn read_data(link: &mut IscsiLink, cdb: Cdb, len: u32) -> OpenResult<Vec<u8>> {
    Ok(run_command(link, cdb, len)?.unwrap_or_default())
}

/// Queries the unit, and stores its properties in `link.info`.
pub(super) fn query_unit(link: &mut IscsiLink) -> OpenResult {
    let inquiry = InquiryData::parse(&read_data(link, Cdb::INQUIRY, INQUIRY_BYTES)?);
    let inquiry =
        inquiry.filter(InquiryData::is_disk).ok_or_else(|| unusable("the unit is not a disk"))?;
    run_command(link, Cdb::TEST_UNIT_READY, 0)?
        .map_err(|error| unusable(format!("TEST UNIT READY returned {error}")))?;
    let mut capacity = None;
    for command in [ReadCapacity::SIXTEEN, ReadCapacity::TEN] {
        let parsed = command.parse(&read_data(link, command.cdb, command.data_bytes)?);
        capacity = capacity.or(Some(command).zip(parsed));
    }
    let (read_capacity, (last, sector_bytes)) =
        capacity.ok_or_else(|| unusable("the unit does not report its capacity"))?;
    let size = (u128::from(last) + 1) * u128::from(sector_bytes);
    if size > i64::MAX as u128 || !is_sector_size(sector_bytes) {
        return refused(format!(
            "the unit reports an unsupported geometry: last sector {last}, sector size {sector_bytes} bytes. The sector size must be a power of two from 512 to 65536"
        ));
    }
    (link.protocol.sector_bytes, link.protocol.read_capacity) = (sector_bytes, read_capacity);
    let mode = read_be(&read_data(link, Cdb::MODE_SENSE, 4)?, 2, 1).unwrap_or(0);
    let limits = read_data(link, Cdb::vpd_page(BLOCK_LIMITS), INQUIRY_BYTES)?;
    let provisioning = read_data(link, Cdb::vpd_page(PROVISIONING), INQUIRY_BYTES)?;
    let limit = |at: usize, len: usize| {
        let sectors = read_be(&limits, at, len).filter(|&sectors| sectors > 0)?;
        u32::try_from(sectors.checked_mul(sector_bytes.into())?).ok()
    };
    let unmaps = read_be(&provisioning, 5, 1).is_some_and(|bits| bits & 0x80 != 0);
    let support = IoFeature::ALL.map(|feature| match feature {
        IoFeature::Flush | IoFeature::Zero => FeatureSupport::Unknown,
        IoFeature::Fua => FeatureSupport::from_flag(mode & 0x10 != 0),
        IoFeature::Discard => FeatureSupport::from_flag(unmaps),
        IoFeature::Geometry | IoFeature::Scsi => FeatureSupport::Advertised,
        _ => FeatureSupport::Unavailable,
    });
    let mut dialects = Vec::new();
    for dialect in [IoDialect::Scsi16, IoDialect::Scsi10] {
        let read = Cdb::transfer(Cdb::READ, dialect, false, LbaRange::one(0));
        if !run_command(link, read, sector_bytes)?.is_err_and(TargetError::is_unsupported) {
            dialects.push(dialect);
        }
    }
    if !dialects.first().is_some_and(|dialect| dialect.can_address(LbaRange::one(last))) {
        return Err(unusable("the unit supports no READ command that can address its last sector"));
    }
    link.info = TargetInfo {
        identity: TargetIdentity::new(&inquiry.product, &inquiry.revision, &inquiry.to_string()),
        size_bytes: size as u64,
        sector_bytes,
        max_transfer_bytes: limit(8, 4),
        max_discard_bytes: limit(20, 4).unwrap_or(u32::MAX).min(limit(36, 8).unwrap_or(u32::MAX)),
        dialects,
        support,
        is_read_only: mode & 0x80 != 0,
        may_be_removable: inquiry.is_removable,
        description: "an iSCSI unit".to_owned(),
        has_multi_conn: true,
        ..TargetInfo::default()
    };
    Ok(())
}
