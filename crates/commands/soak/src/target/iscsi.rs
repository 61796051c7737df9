//! An iSCSI initiator, after RFC 7143: one connection a session, no digests, and error recovery level 0.

mod login;
mod pdu;
mod session;
mod survey;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use self::session::Session;
use super::address::{IscsiAddress, MOST_LUN};
use super::channel::Channel;
use super::scsi::Cdb;
use super::wire::Wire;
use super::{Link, OpenError, Purpose, SERVED, Target};
use crate::locked;

const PATIENCE: Duration = Duration::from_secs(20);
/// Where the CHAP secret is, if the URL has none.
const SECRET_VARIABLE: &str = "BROWNOUT_CHAP_SECRET";

pub(super) struct Iscsi {
    address: IscsiAddress,
    /// The id of each lane's session. A login ends any session that has its id, and all tasks of that.
    sessions: Mutex<BTreeMap<usize, u64>>,
}

impl Iscsi {
    pub(super) fn new(mut address: IscsiAddress) -> Self {
        address.secret = address.secret.or_else(|| std::env::var(SECRET_VARIABLE).ok());
        Self { address, sessions: Mutex::default() }
    }

    fn log_in(&self, purpose: Purpose, lun: u16, depth: usize) -> Result<Wire<Session>, OpenError> {
        if self.address.user.is_some() && self.address.secret.is_none() {
            return Err(OpenError::Refused(format!(
                "the URL names a user. Put the secret in {SECRET_VARIABLE}"
            )));
        }
        let mut channel = Channel::connect(&self.address.endpoint, PATIENCE)?;
        let mut id = getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))?;
        if let Purpose::Lane(lane) = purpose {
            id = *locked(&self.sessions).entry(lane).or_insert(id);
        }
        let terms = login::log_in(&mut channel, &self.address, id)?;
        Ok(Wire::new(channel, Session::new(terms, lun, depth), survey::unknown()))
    }
}

impl Target for Iscsi {
    fn open(&self, purpose: Purpose, depth: usize) -> Result<Box<dyn Link>, OpenError> {
        let mut wire = self.log_in(purpose, self.address.lun, depth)?;
        survey::survey(&mut wire)?;
        Ok(wire.without_deadline())
    }

    fn open_absent(&self) -> Result<Option<String>, OpenError> {
        let mut wire =
            self.log_in(Purpose::Again, MOST_LUN - u16::from(self.address.lun == MOST_LUN), 1)?;
        let answer = survey::ask(&mut wire, Cdb::TEST_UNIT_READY, 0)?;
        Ok(Some(answer.map_or_else(|refusal| refusal.to_string(), |_| SERVED.to_owned())))
    }
}
