//! An NBD client, after the NBD project's `proto.md`.

mod handshake;
mod transmission;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use self::handshake::{Export, Haggle};
use self::transmission::Transmission;
use super::address::NbdAddress;
use super::channel::Channel;
use super::facts::is_sector_size;
use super::wire::Wire;
use super::{
    Dialect, Facts, Feature, Identity, Link, OpenError, Purpose, Sharing, Support, Target, tls,
};
use crate::locked;
use crate::options::Plan;

const PATIENCE: Duration = Duration::from_secs(20);
/// A server that has all the clients it wants never greets the next.
const PATIENCE_FOR_ANOTHER: Duration = Duration::from_secs(2);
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

pub(super) struct Nbd {
    address: NbdAddress,
    /// Lanes take these in turn.
    dialects: Mutex<Vec<Dialect>>,
    /// Whether it has taken a connection beside those of the lanes.
    takes_more: AtomicBool,
}

impl Nbd {
    pub(super) fn new(address: NbdAddress, plan: &Plan) -> Self {
        let dialects = [Dialect::Structured, Dialect::Simple].into_iter();
        let dialects = dialects.filter(|&dialect| plan.allows(dialect)).collect();
        Self { address, dialects: Mutex::new(dialects), takes_more: AtomicBool::new(false) }
    }

    fn greet(&self, purpose: Purpose) -> Result<Haggle<Channel>, OpenError> {
        let may_wait = purpose != Purpose::Lane(0) && !self.takes_more.load(Ordering::Relaxed);
        let patience = if may_wait { PATIENCE_FOR_ANOTHER } else { PATIENCE };
        let mut haggle = Haggle::begin(Channel::connect(&self.address.endpoint, patience)?)?;
        haggle.talk.deadline = Some(std::time::Instant::now() + PATIENCE);
        self.takes_more.fetch_or(purpose == Purpose::Again, Ordering::Relaxed);
        if let Some(options) = &self.address.tls {
            let client = tls::client(options)?;
            haggle.ask_for_tls()?;
            haggle.talk.start_tls(client)?;
        }
        Ok(haggle)
    }

    fn facts(&self, export: &Export) -> Result<Facts, OpenError> {
        let has = |flag: u16| export.flags & flag != 0;
        let sector_bytes = export.block_sizes.map_or(512, |sizes| sizes.least.max(512));
        if !is_sector_size(sector_bytes) || export.size_bytes > i64::MAX as u64 {
            return Err(OpenError::Refused("the export's size or block size is impossible".into()));
        }
        let support = Feature::ALL.map(|feature| match feature {
            Feature::Flush => Support::stated(has(SEND_FLUSH)),
            Feature::Fua => Support::stated(has(SEND_FUA)),
            Feature::Discard => Support::stated(has(SEND_TRIM)),
            Feature::Zero | Feature::ZeroAllocated => Support::stated(has(SEND_WRITE_ZEROES)),
            Feature::ZeroFast => Support::stated(has(SEND_FAST_ZERO)),
            Feature::Status => Support::stated(export.allocation.is_some()),
            Feature::WholeRead => Support::stated(has(SEND_DF) && export.is_structured),
            // A server may advertise it, and still refuse every such request.
            Feature::Cache if has(SEND_CACHE) => Support::Unstated,
            Feature::Cache => Support::Denied,
            Feature::Geometry | Feature::Scsi => Support::Inexpressible,
        });
        let id = format!("{} {}", self.address.export, export.description);
        let most = export.block_sizes.map(|sizes| sizes.most).filter(|&most| most != u32::MAX);
        Ok(Facts {
            identity: Identity::new("nbd", &export.style.to_string(), &id),
            kind: format!(
                "an NBD export{}",
                if self.address.tls.is_some() { ", over TLS" } else { "" }
            ),
            size_bytes: export.size_bytes,
            sector_bytes,
            most_transfer_bytes: most,
            most_blanked_bytes: most.unwrap_or(u32::MAX),
            alignment: None,
            dialects: vec![if export.is_structured {
                Dialect::Structured
            } else {
                Dialect::Simple
            }],
            support,
            sharing: if has(CAN_MULTI_CONN) { Sharing::Links } else { Sharing::OneLink },
            is_read_only: has(READ_ONLY),
            is_file: false,
            is_cached: false,
            may_be_removable: false,
            medium: None,
        })
    }
}

impl Target for Nbd {
    fn open(&self, purpose: Purpose, depth: usize) -> Result<Box<dyn Link>, OpenError> {
        let lane = if let Purpose::Lane(lane) = purpose { lane } else { 0 };
        let is_structured =
            locked(&self.dialects).iter().cycle().nth(lane) == Some(&Dialect::Structured);
        let mut haggle = self.greet(purpose)?;
        let export = haggle.choose(&self.address.export, is_structured)?;
        let facts = self.facts(&export)?;
        let protocol = Transmission::new(depth, export.is_structured, export.allocation);
        Ok(Wire::new(haggle.talk, protocol, facts).without_deadline())
    }

    fn avoid(&self, dialects: &[Dialect]) -> bool {
        locked(&self.dialects).extract_if(.., |dialect| dialects.contains(dialect)).count() > 0
    }

    fn open_absent(&self) -> Result<Option<String>, OpenError> {
        self.greet(Purpose::Again)?.inquire(ABSENT_EXPORT)
    }
}
