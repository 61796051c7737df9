//! An iSCSI initiator that follows RFC 7143, with one connection per session, no digests, and error
//! recovery level 0.

mod login;
mod pdu;
mod query;
mod session;

use std::collections::BTreeMap;

use parking_lot::Mutex;

use self::session::IscsiSession;
use super::address::{IscsiAddress, MAX_LUN};
use super::network_link::NetworkLink;
use super::scsi::Cdb;
use super::socket::{HANDSHAKE_TIMEOUT, SocketStream};
use super::{
    AbsentUnitReply, BlockTarget, LinkPurpose, OpenResult, TargetInfo, TargetLink, refused,
};
use crate::pattern::random_id;

/// The environment variable that holds the CHAP secret, if the URL has none.
const SECRET_VARIABLE: &str = "BROWNOUT_CHAP_SECRET";

/// A link to a unit, over one session. Its properties are unknown until the unit is queried.
type IscsiLink = NetworkLink<IscsiSession>;

/// A logical unit that is reached over iSCSI. Each link to it is a separate session.
pub(super) struct IscsiTarget {
    address: IscsiAddress,
    /// The session id of each I/O queue. Logging in again with the same id makes the target end the
    /// old session and all its tasks.
    sessions: Mutex<BTreeMap<usize, u64>>,
}

impl IscsiTarget {
    pub(super) fn new(mut address: IscsiAddress) -> Self {
        address.secret = address.secret.or_else(|| std::env::var(SECRET_VARIABLE).ok());
        Self { address, sessions: Mutex::default() }
    }

    fn log_in(&self, purpose: LinkPurpose, lun: u16, depth: usize) -> OpenResult<IscsiLink> {
        if self.address.user.is_some() && self.address.secret.is_none() {
            return refused(format!(
                "the URL has a CHAP user but no secret. Put the secret in {SECRET_VARIABLE}"
            ));
        }
        let mut stream = SocketStream::connect(&self.address.endpoint, HANDSHAKE_TIMEOUT)?;
        let mut id = random_id()?;
        if let LinkPurpose::Queue(queue) = purpose {
            id = *self.sessions.lock().entry(queue).or_insert(id);
        }
        let params = login::log_in(&mut stream, &self.address, id)?;
        let session = IscsiSession::new(params, lun, depth);
        Ok(NetworkLink::new(stream, session, TargetInfo::default()))
    }
}

impl BlockTarget for IscsiTarget {
    fn open(&self, purpose: LinkPurpose, depth: usize) -> OpenResult<Box<dyn TargetLink>> {
        let mut link = self.log_in(purpose, self.address.lun, depth)?;
        query::query_unit(&mut link)?;
        Ok(link.without_deadline())
    }

    fn open_absent(&self) -> OpenResult<AbsentUnitReply> {
        let mut link =
            self.log_in(LinkPurpose::Reopen, MAX_LUN - u16::from(self.address.lun == MAX_LUN), 1)?;
        Ok(match query::run_command(&mut link, Cdb::TEST_UNIT_READY, 0)? {
            Ok(_) => AbsentUnitReply::Served,
            Err(error) => AbsentUnitReply::Refused(error.to_string()),
        })
    }
}
