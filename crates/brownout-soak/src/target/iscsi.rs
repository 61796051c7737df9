//! An iSCSI initiator, after RFC 7143: one connection a session, no digests, and error recovery level 0.

mod login;
mod pdu;
mod session;
mod survey;

use std::time::Duration;

use self::session::Session;
use super::address::{IscsiAddress, MOST_LUN};
use super::channel::Channel;
use super::scsi::Cdb;
use super::wire::Wire;
use super::{Link, OpenError, Purpose, Target};

const PATIENCE: Duration = Duration::from_secs(20);
/// Where the CHAP secret is, if the URL has none.
const SECRET_VARIABLE: &str = "BROWNOUT_CHAP_SECRET";

pub(super) struct Iscsi(IscsiAddress);

impl Iscsi {
    pub(super) fn new(mut address: IscsiAddress) -> Self {
        address.secret = address.secret.or_else(|| std::env::var(SECRET_VARIABLE).ok());
        Self(address)
    }

    fn log_in(&self, lun: u16, depth: usize) -> Result<Wire<Session>, OpenError> {
        if self.0.user.is_some() && self.0.secret.is_none() {
            return Err(OpenError::Refused(format!(
                "the URL names a user. Put the secret in {SECRET_VARIABLE}"
            )));
        }
        let mut channel = Channel::connect(&self.0.endpoint, PATIENCE)?;
        // A second login with the same id would end the first session.
        let id = getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))?;
        let terms = login::log_in(&mut channel, &self.0, id)?;
        Ok(Wire::new(channel, Session::new(terms, lun, depth), survey::unknown()))
    }
}

impl Target for Iscsi {
    fn open(&self, _: Purpose, depth: usize) -> Result<Box<dyn Link>, OpenError> {
        let mut wire = self.log_in(self.0.lun, depth)?;
        survey::survey(&mut wire)?;
        Ok(wire.without_deadline())
    }

    fn open_absent(&self) -> Result<Option<String>, OpenError> {
        let mut wire = self.log_in(MOST_LUN - u16::from(self.0.lun == MOST_LUN), 1)?;
        let answer = survey::ask(&mut wire, Cdb::TEST_UNIT_READY, 0)?;
        Ok(Some(answer.map_or_else(|refusal| refusal.to_string(), |_| "served".to_owned())))
    }
}
