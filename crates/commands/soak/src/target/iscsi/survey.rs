//! Asks a SCSI unit what it is, and what it can do.

use std::io;

use super::session::Session;
use crate::target::facts::is_sector_size;
use crate::target::scsi::{Cdb, INQUIRY_BYTES, Inquiry, capacity, field};
use crate::target::wire::Wire;
use crate::target::{
    Answer, Buffer, Dialect, Facts, Feature, Identity, Job, Link, Op, OpenError, Refusal, Request,
    Sharing, Support,
};

const BLOCK_LIMITS: u8 = 0xb0;
const PROVISIONING: u8 = 0xb2;
/// A new session hears of resets and changes first, one at a time.
const MOST_ATTENTIONS: usize = 16;

/// What is known of a unit before it has been asked.
pub(super) fn unknown() -> Facts {
    Facts {
        identity: Identity::default(),
        kind: "an iSCSI unit".to_owned(),
        size_bytes: 0,
        sector_bytes: 512,
        most_transfer_bytes: None,
        most_blanked_bytes: u32::MAX,
        alignment: None,
        dialects: Vec::new(),
        support: [Support::Inexpressible; Feature::ALL.len()],
        sharing: Sharing::Links,
        is_read_only: false,
        is_file: false,
        is_cached: false,
        may_be_removable: false,
        medium: None,
    }
}

/// The data that `cdb` returns, of at most `len` bytes.
pub(super) fn ask(
    wire: &mut Wire<Session>,
    cdb: Cdb,
    len: u32,
) -> Result<Result<Vec<u8>, Refusal>, OpenError> {
    let mut attentions = 0;
    loop {
        let mut buffer = Buffer::default();
        buffer.shape(len as usize, 0);
        wire.submit(Job {
            tag: 0,
            request: Request::new(Op::Scsi(cdb), 0, len, Dialect::Scsi16),
            buffer,
        });
        match wire.reap() {
            Some((job, Answer::Done(len))) => {
                return Ok(Ok(job.buffer.bytes()[..len as usize].to_vec()));
            }
            Some((_, Answer::Refused(Refusal::Sense(sense))))
                if sense.is_attention() && attentions < MOST_ATTENTIONS =>
            {
                attentions += 1;
            }
            Some((_, Answer::Refused(refusal))) => return Ok(Err(refusal)),
            _ => {
                return Err(wire
                    .take_breach()
                    .unwrap_or(io::Error::other("a command was dropped").into())
                    .into());
            }
        }
    }
}

fn unusable(why: impl std::fmt::Display) -> OpenError {
    OpenError::Refused(format!(
        "{why}. Check the LUN at the end of the URL, and that its medium is in"
    ))
}

/// Fills in the facts of `wire`.
pub(super) fn survey(wire: &mut Wire<Session>) -> Result<(), OpenError> {
    let inquiry =
        ask(wire, Cdb::INQUIRY, INQUIRY_BYTES)?.ok().and_then(|data| Inquiry::parse(&data));
    let inquiry =
        inquiry.filter(Inquiry::is_disk).ok_or_else(|| unusable("that unit is no disk"))?;
    ask(wire, Cdb::TEST_UNIT_READY, 0)?
        .map_err(|refusal| unusable(format!("the unit answers {refusal}")))?;
    let long = ask(wire, Cdb::READ_CAPACITY_16, 32)?.ok().and_then(|data| capacity(&data, 8));
    let short = ask(wire, Cdb::READ_CAPACITY_10, 8)?.ok().and_then(|data| capacity(&data, 4));
    let (last, sector_bytes) =
        long.or(short).ok_or_else(|| unusable("the unit gives no capacity"))?;
    let size_bytes =
        last.checked_add(1).and_then(|sectors| sectors.checked_mul(sector_bytes.into()));
    let Some(size_bytes) =
        size_bytes.filter(|&size| size <= i64::MAX as u64 && is_sector_size(sector_bytes))
    else {
        return Err(OpenError::Refused(format!(
            "the unit's last sector is {last}, of {sector_bytes} bytes. Use one whose sectors are a power of two from 512 to 65536"
        )));
    };
    (wire.protocol.sector_bytes, wire.protocol.has_long_capacity) = (sector_bytes, long.is_some());
    let mode = ask(wire, Cdb::MODE_SENSE, 4)?.ok().and_then(|data| field(&data, 2, 1)).unwrap_or(0);
    let limits = ask(wire, Cdb::page(BLOCK_LIMITS), INQUIRY_BYTES)?.unwrap_or_default();
    let provisioning = ask(wire, Cdb::page(PROVISIONING), INQUIRY_BYTES)?.unwrap_or_default();
    let limit = |at: usize, len: usize| {
        let sectors = field(&limits, at, len).filter(|&sectors| sectors > 0)?;
        u32::try_from(sectors.checked_mul(sector_bytes.into())?).ok()
    };
    let unmaps = field(&provisioning, 5, 1).is_some_and(|bits| bits & 0x80 != 0);
    let support = Feature::ALL.map(|feature| match feature {
        Feature::Flush | Feature::Zero => Support::Unstated,
        Feature::Fua => Support::stated(mode & 0x10 != 0),
        Feature::Discard => Support::stated(unmaps),
        Feature::Geometry | Feature::Scsi => Support::Advertised,
        _ => Support::Inexpressible,
    });
    let mut dialects = Vec::new();
    for dialect in [Dialect::Scsi16, Dialect::Scsi10] {
        let read = Cdb::transfer(Cdb::READ, dialect == Dialect::Scsi10, false, 0, 1);
        dialects.extend(
            (!ask(wire, read, sector_bytes)?.is_err_and(Refusal::is_unsupported))
                .then_some(dialect),
        );
    }
    if !dialects.first().is_some_and(|dialect| dialect.reaches(last, 1)) {
        return Err(unusable("the unit knows no READ that reaches its last sector"));
    }
    wire.facts = Facts {
        identity: Identity::new(&inquiry.product, &inquiry.revision, &inquiry.to_string()),
        size_bytes,
        sector_bytes,
        most_transfer_bytes: limit(8, 4),
        most_blanked_bytes: [limit(20, 4), limit(36, 8)]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(u32::MAX),
        dialects,
        support,
        is_read_only: mode & 0x80 != 0,
        may_be_removable: inquiry.is_removable,
        ..unknown()
    };
    Ok(())
}
