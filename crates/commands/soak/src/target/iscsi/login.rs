//! The iSCSI login phase: CHAP authentication, and negotiation of the session's parameters.

use std::collections::BTreeMap;

use base64::Engine;
use md5::{Digest, Md5};

use super::pdu::{HEADER_BYTES, IMMEDIATE, MAX_SEGMENT_BYTES, PduHeader, at};
use crate::target::address::IscsiAddress;
use crate::target::socket::HandshakeStream;
use crate::target::{LinkResult, OpenResult, protocol_error, refused};

const LOGIN: u8 = 0x03;
const LOGIN_RESPONSE: u8 = 0x23;
const TRANSIT: u8 = 0x80;
const CONTINUE: u8 = 0x40;
const SECURITY: u8 = 0;
const OPERATIONAL: u8 = 1;
const FULL_FEATURE: u8 = 3;
const FIRST_CMD_SN: u32 = 1;
const MAX_EXCHANGES: u32 = 32;
const MAX_LENGTH: u32 = (1 << 24) - 1;
/// Declarative keys: the target states them, and expects no answer.
const DECLARATIVE_KEYS: [&str; 4] =
    ["TargetAlias", "TargetAddress", "TargetPortalGroupTag", "MaxRecvDataSegmentLength"];

/// The parameters and sequence numbers of an iSCSI session, as negotiated at login.
#[derive(Clone, Copy, Debug)]
pub(super) struct SessionParams {
    /// The maximum data length of one PDU to the target.
    pub(super) segment_bytes: usize,
    /// The maximum immediate data, which is sent with a command without waiting for an R2T.
    pub(super) immediate_bytes: usize,
    pub(super) cmd_sn: u32,
    pub(super) max_cmd_sn: u32,
    pub(super) exp_stat_sn: u32,
}

/// The state of an iSCSI login that is in progress.
struct IscsiLogin<'a, T> {
    stream: &'a mut T,
    id: [u8; 8],
    exchanges: u32,
    exp_stat_sn: u32,
    max_cmd_sn: u32,
    /// Every key that we have sent.
    sent: Vec<String>,
    /// Every key that the target has sent, with its value.
    received: BTreeMap<String, String>,
}

/// Explains a login status. `moved_to` is the portal to which the target redirects, if any.
fn login_error<T>(class: u8, detail: u8, moved_to: &str) -> OpenResult<T> {
    match (class, detail) {
        (1, _) => {
            refused(format!("the target has moved to {moved_to:?}. Put that portal in the URL"))
        }
        (2, 1) => refused("the target does not accept this login. Check the CHAP user and secret"),
        (2, 2) => {
            refused("the target does not allow this initiator. Allow it, or add ?initiator-name=")
        }
        (2, 3 | 4) => {
            refused("the portal has no target of that name for this initiator. Check the URL")
        }
        _ => refused(format!(
            "the target refuses the login with status {class:02x}{detail:02x}. Check the target's log"
        )),
    }
}

impl<T: HandshakeStream> IscsiLogin<'_, T> {
    /// The value that the target has sent for `key`, or an empty string.
    fn value(&self, key: &str) -> &str {
        self.received.get(key).map_or("", String::as_str)
    }

    /// Sends `key=value` pairs and receives the whole response. Returns the target's new stage, if
    /// it has moved to one.
    fn exchange(
        &mut self,
        stage: u8,
        next: Option<u8>,
        pairs: &[String],
    ) -> OpenResult<Option<u8>> {
        self.sent.extend(pairs.iter().filter_map(|pair| Some(pair.split_once('=')?.0.to_owned())));
        let mut data: String = pairs.iter().map(|pair| format!("{pair}\0")).collect();
        let (mut flags, mut text) = (next.map_or(0, |next| TRANSIT | next), Vec::new());
        let reply = loop {
            self.exchanges += 1;
            if self.exchanges > MAX_EXCHANGES {
                return protocol_error("the target keeps the login going without finishing it");
            }
            let mut out = Vec::new();
            let words = [(at::CMD_SN, FIRST_CMD_SN), (at::EXP_STAT_SN, self.exp_stat_sn)];
            PduHeader::new(LOGIN | IMMEDIATE, flags | stage << 2, self.id, &words)
                .encode(data.as_bytes(), &mut out);
            self.stream.write(&out);
            let mut reply = PduHeader([0; HEADER_BYTES]);
            reply.0.copy_from_slice(&self.stream.read_exact(HEADER_BYTES)?);
            if reply.opcode() != LOGIN_RESPONSE {
                return protocol_error("the server is not an iSCSI target");
            }
            let (part, len) = reply.data_range()?;
            text.extend_from_slice(&self.stream.read_exact(len)?[part]);
            self.exp_stat_sn = reply.word(at::STAT_SN).wrapping_add(1);
            self.max_cmd_sn = reply.word(at::MAX_CMD_SN);
            if reply.flags() & CONTINUE == 0 {
                break reply;
            }
            (flags, data) = (0, String::new());
        };
        let text = String::from_utf8_lossy(&text);
        let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
        self.received.extend(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())));
        match (reply.0[36], reply.0[37]) {
            (0, _) => Ok((reply.flags() & TRANSIT != 0).then_some(reply.flags() & 3)),
            (class, detail) => login_error(class, detail, self.value("TargetAddress")),
        }
    }

    /// Sends `pairs`, then answers the target's keys until it moves from `stage` to `next`.
    fn finish_stage(&mut self, stage: u8, next: u8, mut pairs: Vec<String>) -> OpenResult {
        loop {
            match self.exchange(stage, Some(next), &pairs)? {
                Some(moved) if moved == next => return Ok(()),
                Some(moved) => {
                    return protocol_error(format!(
                        "the target moved the login to stage {moved}, which was not requested"
                    ));
                }
                None => {}
            }
            let is_unanswered = |key: &&String| {
                !self.sent.contains(key)
                    && !DECLARATIVE_KEYS.contains(&key.as_str())
                    && !key.starts_with("CHAP_")
            };
            let unanswered = self.received.keys().filter(is_unanswered);
            pairs = unanswered.map(|key| format!("{key}={}", self.answer(key))).collect();
        }
    }

    /// Our answer to a key that the target offers. A standard key may not get `NotUnderstood`.
    fn answer(&self, key: &str) -> &'static str {
        let offers = |value: &str| self.value(key).split(',').any(|one| one == value);
        match key {
            "IFMarker" | "OFMarker" => "No",
            "TaskReporting" if offers("RFC3720") => "RFC3720",
            "IFMarkInt" | "OFMarkInt" | "TaskReporting" => "Reject",
            "iSCSIProtocolLevel" => "0",
            _ => "NotUnderstood",
        }
    }

    /// Asks for a CHAP challenge, and returns the `key=value` pairs that answer it.
    fn chap(&mut self, user: &str, secret: &str) -> OpenResult<Vec<String>> {
        self.exchange(SECURITY, None, &["CHAP_A=5".to_owned()])?;
        let id = parse_number(self.value("CHAP_I")).and_then(|id| u8::try_from(id).ok());
        let (Some(5), Some(id), Some(challenge)) =
            (parse_number(self.value("CHAP_A")), id, parse_binary(self.value("CHAP_C")))
        else {
            return protocol_error("the target sent no CHAP challenge for MD5");
        };
        let response =
            Md5::new().chain_update([id]).chain_update(secret).chain_update(challenge).finalize();
        Ok(vec![format!("CHAP_N={user}"), format!("CHAP_R=0x{}", hex::encode(response))])
    }

    fn negotiated_length(&self, key: &str, default: u32) -> LinkResult<usize> {
        let value = self.received.get(key).filter(|value| *value != "Irrelevant");
        match value.map_or(Some(default), |value| parse_number(value)) {
            Some(len @ 512..=MAX_LENGTH) => Ok(len as usize),
            _ => protocol_error(format!(
                "the target's {key} is not a length from 512 to {MAX_LENGTH}"
            )),
        }
    }
}

fn parse_number(text: &str) -> Option<u32> {
    match text.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => u32::from_str_radix(digits, 16).ok(),
        _ => text.parse().ok(),
    }
}

fn parse_binary(text: &str) -> Option<Vec<u8>> {
    match text.split_at_checked(2)? {
        ("0x" | "0X", digits) => hex::decode("0".repeat(digits.len() % 2) + digits).ok(),
        ("0b" | "0B", digits) => base64::engine::general_purpose::STANDARD.decode(digits).ok(),
        _ => None,
    }
}

/// Logs in to the target. `id` becomes the initiator's session id (ISID).
pub(super) fn log_in(
    stream: &mut impl HandshakeStream,
    address: &IscsiAddress,
    id: u64,
) -> OpenResult<SessionParams> {
    // The ISID is of the random type, and the TSIH is 0 for a new session.
    let id = (0x80 << 56 | (id >> 24) << 16).to_be_bytes();
    let mut login = IscsiLogin {
        stream,
        id,
        exchanges: 0,
        exp_stat_sn: 0,
        max_cmd_sn: 0,
        sent: Vec::new(),
        received: BTreeMap::new(),
    };
    let mut pairs = vec![
        format!("InitiatorName={}", address.initiator),
        format!("TargetName={}", address.target),
        "SessionType=Normal".to_owned(),
        format!("AuthMethod={}None", if address.user.is_some() { "CHAP," } else { "" }),
    ];
    if let (Some(user), Some(secret)) = (&address.user, &address.secret) {
        login.exchange(SECURITY, None, &std::mem::take(&mut pairs))?;
        if login.value("AuthMethod") == "CHAP" {
            pairs = login.chap(user, secret)?;
        }
    }
    login.finish_stage(SECURITY, OPERATIONAL, pairs)?;
    let offer = format!(
        "HeaderDigest=None DataDigest=None MaxRecvDataSegmentLength={MAX_SEGMENT_BYTES} InitialR2T=Yes \
         ImmediateData=Yes FirstBurstLength=65536 MaxBurstLength=1048576 MaxOutstandingR2T=1 MaxConnections=1 \
         DataPDUInOrder=Yes DataSequenceInOrder=Yes ErrorRecoveryLevel=0 DefaultTime2Wait=0 DefaultTime2Retain=0"
    );
    login.finish_stage(OPERATIONAL, FULL_FEATURE, offer.split(' ').map(str::to_owned).collect())?;
    let differs =
        |key: &str, ours: &str| login.received.get(key).is_some_and(|theirs| theirs != ours);
    if differs("HeaderDigest", "None") || differs("DataDigest", "None") {
        return refused(
            "the target requires digests, which brownout does not support. Set its HeaderDigest and DataDigest to None",
        );
    }
    let segment_bytes = login.negotiated_length("MaxRecvDataSegmentLength", 8192)?;
    let burst = login.negotiated_length("FirstBurstLength", 65_536)?.min(65_536);
    Ok(SessionParams {
        segment_bytes,
        immediate_bytes: if differs("ImmediateData", "Yes") { 0 } else { segment_bytes.min(burst) },
        cmd_sn: FIRST_CMD_SN,
        max_cmd_sn: login.max_cmd_sn,
        exp_stat_sn: login.exp_stat_sn,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TargetAddress;
    use crate::target::fake_server::{CannedStream, damaged_copies};

    #[test]
    fn a_multi_pdu_login_succeeds_and_a_corrupted_one_never_gives_invalid_parameters() {
        let Ok(TargetAddress::Iscsi(address)) =
            TargetAddress::parse("iscsi://me:secret@h/t/1".as_ref())
        else {
            panic!()
        };
        let mut good = Vec::new();
        for (flags, text) in [
            (0, "AuthMethod=CHAP\0"),
            (0, "CHAP_A=5\0CHAP_I=0x10\0CHAP_C=0bAAEC\0"),
            (0x81, ""),
            (0x44, "MaxRecvDataSegmentLength=40"),
            (0x04, "96\0X-new=1\0"),
            (0x87, "FirstBurstLength=0x200\0"),
        ] {
            PduHeader::new(LOGIN_RESPONSE, flags, [0; 8], &[(at::STAT_SN, 8)])
                .encode(text.as_bytes(), &mut good);
        }
        let params = log_in(&mut CannedStream(&good), &address, 1).unwrap();
        assert_eq!(
            (params.segment_bytes, params.immediate_bytes, params.exp_stat_sn),
            (4096, 512, 9)
        );
        for params in
            damaged_copies(&good).flat_map(|bytes| log_in(&mut CannedStream(&bytes), &address, 1))
        {
            assert!(params.segment_bytes >= params.immediate_bytes.max(512));
        }
    }
}
