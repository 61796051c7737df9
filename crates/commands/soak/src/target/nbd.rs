//! An NBD client that follows the NBD project's `proto.md`.

mod handshake;
mod transmission;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use self::handshake::{ExportInfo, Negotiation};
use self::transmission::NbdTransmission;
use super::address::NbdAddress;
use super::info::is_sector_size;
use super::network_link::NetworkLink;
use super::socket::{HANDSHAKE_TIMEOUT, SocketStream};
use super::{
    AbsentUnitReply, BlockTarget, FeatureSupport, IoDialect, IoFeature, LinkPurpose, OpenResult,
    TargetIdentity, TargetInfo, TargetLink, refused, tls,
};
use crate::options::SoakPlan;

/// The greeting timeout for an additional connection. It is short because a server at its client
/// limit never greets the next client.
const EXTRA_CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
const ABSENT_EXPORT: &str = "brownout-no-such-export";

const READ_ONLY: u16 = 1 << 1;
const SEND_FLUSH: u16 = 1 << 2;
const SEND_FUA: u16 = 1 << 3;
const SEND_TRIM: u16 = 1 << 5;
const SEND_WRITE_ZEROES: u16 = 1 << 6;
const SEND_DF: u16 = 1 << 7;
const CAN_MULTI_CONN: u16 = 1 << 8;
const SEND_CACHE: u16 = 1 << 10;
const SEND_FAST_ZERO: u16 = 1 << 11;

/// An export of an NBD server. Each link to it is a separate connection.
pub(super) struct NbdTarget {
    address: NbdAddress,
    /// The allowed dialects, which are assigned to the I/O queues in rotation.
    dialects: Mutex<Vec<IoDialect>>,
    /// Whether the server has accepted a connection in addition to those of the I/O queues.
    accepts_extra_client: AtomicBool,
}

impl NbdTarget {
    pub(super) fn new(address: NbdAddress, plan: &SoakPlan) -> Self {
        let mut dialects = vec![IoDialect::Structured, IoDialect::Simple];
        dialects.retain(|&dialect| plan.allows(dialect));
        Self { address, dialects: Mutex::new(dialects), accepts_extra_client: false.into() }
    }

    fn connect(&self, purpose: LinkPurpose) -> OpenResult<Negotiation<SocketStream>> {
        let may_be_at_limit =
            purpose != LinkPurpose::Queue(0) && !self.accepts_extra_client.load(Ordering::Relaxed);
        let timeout = if may_be_at_limit { EXTRA_CLIENT_TIMEOUT } else { HANDSHAKE_TIMEOUT };
        let mut negotiation =
            Negotiation::begin(SocketStream::connect(&self.address.endpoint, timeout)?)?;
        negotiation.stream.deadline = Some(std::time::Instant::now() + HANDSHAKE_TIMEOUT);
        self.accepts_extra_client.fetch_or(purpose == LinkPurpose::Reopen, Ordering::Relaxed);
        if let Some(options) = &self.address.tls {
            let client = tls::client(options)?;
            negotiation.request_tls()?;
            negotiation.stream.start_tls(client)?;
        }
        Ok(negotiation)
    }

    fn target_info(&self, export: &ExportInfo) -> OpenResult<TargetInfo> {
        let has = |flag: u16| export.flags & flag != 0;
        let sector_bytes = export.block_sizes.map_or(512, |sizes| sizes.min.max(512));
        if !is_sector_size(sector_bytes) || export.size_bytes > i64::MAX as u64 {
            return refused("the server reports an invalid export size or block size");
        }
        let by_flag = |flag: u16| FeatureSupport::from_flag(has(flag));
        let has_status = export.allocation_context.is_some();
        let support = IoFeature::ALL.map(|feature| match feature {
            IoFeature::Flush => by_flag(SEND_FLUSH),
            IoFeature::Fua => by_flag(SEND_FUA),
            IoFeature::Discard => by_flag(SEND_TRIM),
            IoFeature::Zero | IoFeature::ZeroNoHole => by_flag(SEND_WRITE_ZEROES),
            IoFeature::ZeroFast => by_flag(SEND_FAST_ZERO),
            IoFeature::BlockStatus => FeatureSupport::from_flag(has_status),
            IoFeature::WholeRead => FeatureSupport::from_flag(has(SEND_DF) && export.is_structured),
            // A server may advertise NBD_CMD_CACHE and still refuse every such request.
            IoFeature::Cache if has(SEND_CACHE) => FeatureSupport::Unknown,
            IoFeature::Cache => FeatureSupport::Unsupported,
            IoFeature::Geometry | IoFeature::Scsi => FeatureSupport::Unavailable,
        });
        let id = format!("{} {}", self.address.export, export.description);
        let max = export.block_sizes.map(|sizes| sizes.max).filter(|&max| max != u32::MAX);
        let transport = if self.address.tls.is_some() { ", over TLS" } else { "" };
        let dialect = if export.is_structured { IoDialect::Structured } else { IoDialect::Simple };
        Ok(TargetInfo {
            identity: TargetIdentity::new("nbd", &export.style.to_string(), &id),
            description: format!("an NBD export{transport}"),
            size_bytes: export.size_bytes,
            sector_bytes,
            max_transfer_bytes: max,
            max_discard_bytes: max.unwrap_or(u32::MAX),
            dialects: vec![dialect],
            support,
            has_multi_conn: has(CAN_MULTI_CONN),
            is_read_only: has(READ_ONLY),
            ..TargetInfo::default()
        })
    }
}

impl BlockTarget for NbdTarget {
    fn open(&self, purpose: LinkPurpose, depth: usize) -> OpenResult<Box<dyn TargetLink>> {
        let queue = if let LinkPurpose::Queue(queue) = purpose { queue } else { 0 };
        let is_structured =
            self.dialects.lock().iter().cycle().nth(queue) == Some(&IoDialect::Structured);
        let mut negotiation = self.connect(purpose)?;
        let export = negotiation.open_export(&self.address.export, is_structured)?;
        let info = self.target_info(&export)?;
        let protocol = NbdTransmission::new(depth, export.is_structured, export.allocation_context);
        Ok(NetworkLink::new(negotiation.stream, protocol, info).without_deadline())
    }

    fn disable_dialects(&self, dialects: &[IoDialect]) -> bool {
        self.dialects.lock().extract_if(.., |dialect| dialects.contains(dialect)).count() > 0
    }

    fn open_absent(&self) -> OpenResult<AbsentUnitReply> {
        self.connect(LinkPurpose::Reopen)?.probe_export(ABSENT_EXPORT)
    }
}
