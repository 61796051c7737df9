//! The NBD handshake, from the server's greeting to the start of the transmission phase.

use bytes::{Buf, BufMut};

use crate::target::socket::HandshakeStream;
use crate::target::{AbsentUnitReply, LinkResult, OpenError, OpenResult, protocol_error, refused};

const NBDMAGIC: u64 = 0x4e42_444d_4147_4943;
const OLDSTYLE: u64 = 0x0000_4202_8186_1253;
const IHAVEOPT: u64 = 0x4948_4156_454f_5054;
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const FIXED_NEWSTYLE: u16 = 1;
const NO_ZEROES: u16 = 2;
const HAS_FLAGS: u16 = 1;
const PADDING_BYTES: usize = 124;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_STARTTLS: u32 = 5;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERROR: u32 = 1 << 31;
const ERR_UNSUP: u32 = REP_ERROR + 1;
const ERR_TLS_REQD: u32 = REP_ERROR + 5;
const ERR_UNKNOWN: u32 = REP_ERROR + 6;
/// The names of the option errors, in numerical order from `ERR_UNSUP`.
const ERROR_NAMES: [&str; 9] = [
    "UNSUP",
    "POLICY",
    "INVALID",
    "PLATFORM",
    "TLS_REQD",
    "UNKNOWN",
    "SHUTDOWN",
    "BLOCK_SIZE_REQD",
    "TOO_BIG",
];

const INFO_EXPORT: u16 = 0;
const INFO_DESCRIPTION: u16 = 2;
const INFO_BLOCK_SIZE: u16 = 3;
const ALLOCATION: &str = "base:allocation";

/// Limits an option reply. A valid reply holds one or two strings of at most 4,096 bytes.
const MAX_REPLY_BYTES: u32 = 64 << 10;
const MAX_REPLIES: usize = 256;

/// The minimum and maximum request sizes that an NBD server advertises.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockSizes {
    pub(super) min: u32,
    pub(super) max: u32,
}

/// The properties of an NBD export, as learned in the handshake.
#[derive(Debug, Default)]
pub(super) struct ExportInfo {
    /// The handshake style: 0 for oldstyle, 1 for newstyle, 2 for fixed newstyle.
    pub(super) style: u8,
    pub(super) size_bytes: u64,
    pub(super) flags: u16,
    pub(super) block_sizes: Option<BlockSizes>,
    pub(super) description: String,
    pub(super) is_structured: bool,
    /// The id of the `base:allocation` metadata context, if the server offers block status.
    pub(super) allocation_context: Option<u32>,
}

/// The data of each reply to a handshake option, or the server's refusal.
type OptionReply = Result<Vec<Vec<u8>>, OptionError>;

/// The server's error reply to a handshake option.
struct OptionError {
    code: u32,
    message: String,
}

impl OptionError {
    fn name(&self) -> String {
        let known =
            self.code.checked_sub(ERR_UNSUP).and_then(|index| ERROR_NAMES.get(index as usize));
        known.map_or_else(|| format!("{:#x}", self.code), |name| format!("NBD_REP_ERR_{name}"))
    }

    fn to_open_error(&self, what: &str) -> OpenError {
        let remedy = match self.code {
            ERR_TLS_REQD => "Use the scheme nbds or nbds+unix",
            ERR_UNKNOWN => "Put the export's name after the URI's host and a /",
            _ => "Check the server's settings and its log",
        };
        let (name, text) = (self.name(), &self.message);
        let text = if text.is_empty() { String::new() } else { format!(" {text:?}") };
        OpenError::Refused(format!("the server refuses {what} with {name}{text}. {remedy}"))
    }
}

/// The client's side of an NBD handshake that is in progress.
pub(super) struct Negotiation<T> {
    pub(super) stream: T,
    /// The handshake flags that both sides support. `None` for an oldstyle server.
    flags: Option<u16>,
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_u32(text.len() as u32);
    out.put_slice(text.as_bytes());
}

impl<T: HandshakeStream> Negotiation<T> {
    pub(super) fn begin(mut stream: T) -> LinkResult<Self> {
        let greeting = stream.read_exact(16)?;
        let mut greeting = greeting.as_slice();
        let flags = match (greeting.try_get_u64()?, greeting.try_get_u64()?) {
            (NBDMAGIC, OLDSTYLE) => None,
            (NBDMAGIC, IHAVEOPT) => {
                let flags =
                    stream.read_exact(2)?.as_slice().try_get_u16()? & (FIXED_NEWSTYLE | NO_ZEROES);
                stream.write(&u32::from(flags).to_be_bytes());
                Some(flags)
            }
            _ => return protocol_error("the server is not an NBD server"),
        };
        Ok(Self { stream, flags })
    }

    fn has(&self, flag: u16) -> bool {
        self.flags.is_some_and(|flags| flags & flag != 0)
    }

    fn send(&mut self, option: u32, data: &[u8]) {
        let mut message = IHAVEOPT.to_be_bytes().to_vec();
        message.put_u32(option);
        message.put_u32(data.len() as u32);
        message.put_slice(data);
        self.stream.write(&message);
    }

    /// Sends an option, and returns the data of each reply before the final ACK. Those replies must
    /// be of the type `wanted`.
    fn option(&mut self, option: u32, data: &[u8], wanted: Option<u32>) -> LinkResult<OptionReply> {
        self.send(option, data);
        let mut replies = Vec::new();
        while replies.len() < MAX_REPLIES {
            let header = self.stream.read_exact(20)?;
            let mut header = header.as_slice();
            if (header.try_get_u64()?, header.try_get_u32()?) != (REPLY_MAGIC, option) {
                return protocol_error(format!(
                    "the reply to option {option} has the wrong magic or option number"
                ));
            }
            let (kind, len) = (header.try_get_u32()?, header.try_get_u32()?);
            if len > MAX_REPLY_BYTES || (kind == REP_ACK && len != 0) {
                return protocol_error(format!(
                    "a reply to option {option} has an invalid length of {len}"
                ));
            }
            let data = self.stream.read_exact(len as usize)?;
            match kind {
                REP_ACK => return Ok(Ok(replies)),
                code @ REP_ERROR.. => {
                    let message = String::from_utf8_lossy(&data).into();
                    return Ok(Err(OptionError { code, message }));
                }
                _ if Some(kind) == wanted => replies.push(data),
                _ => {
                    return protocol_error(format!(
                        "option {option} got a reply of unexpected type {kind}"
                    ));
                }
            }
        }
        protocol_error(format!("option {option} has more than {MAX_REPLIES} replies"))
    }

    /// Sends `NBD_OPT_STARTTLS`. If it succeeds, the caller must start TLS on the stream.
    pub(super) fn request_tls(&mut self) -> OpenResult {
        if !self.has(FIXED_NEWSTYLE) {
            return refused("the server's handshake is too old for TLS. Use the scheme nbd");
        }
        self.option(OPT_STARTTLS, &[], None)?.map(drop).map_err(|error| error.to_open_error("TLS"))
    }

    fn request_info(&mut self, option: u32, name: &str) -> LinkResult<OptionReply> {
        let mut data = Vec::new();
        put_string(&mut data, name);
        data.put_slice(&[2, INFO_BLOCK_SIZE, INFO_DESCRIPTION].map(u16::to_be_bytes).concat());
        self.option(option, &data, Some(REP_INFO))
    }

    /// Asks about an export without opening it.
    pub(super) fn probe_export(&mut self, name: &str) -> OpenResult<AbsentUnitReply> {
        if !self.has(FIXED_NEWSTYLE) {
            return Ok(AbsentUnitReply::CannotAsk);
        }
        let answer = self.request_info(OPT_INFO, name)?;
        // The server may disconnect without replying to NBD_OPT_ABORT, so errors are ignored.
        let _ = self.option(OPT_ABORT, &[], None);
        Ok(match answer {
            Ok(_) => AbsentUnitReply::Served,
            Err(error) => AbsentUnitReply::Refused(error.name()),
        })
    }

    fn select_allocation_context(&mut self, name: &str) -> LinkResult<Option<u32>> {
        let mut data = Vec::new();
        put_string(&mut data, name);
        data.put_u32(1);
        put_string(&mut data, ALLOCATION);
        let contexts = self.option(OPT_SET_META_CONTEXT, &data, Some(REP_META_CONTEXT))?;
        match contexts.unwrap_or_default().as_slice() {
            [] => Ok(None),
            [one] if one.get(4..) == Some(ALLOCATION.as_bytes()) => {
                Ok(Some(one.as_slice().try_get_u32()?))
            }
            _ => protocol_error("the server selected a metadata context that was not requested"),
        }
    }

    /// Opens the export `name`, which ends the handshake.
    pub(super) fn open_export(
        &mut self,
        name: &str,
        wants_structured: bool,
    ) -> OpenResult<ExportInfo> {
        let mut export = ExportInfo::default();
        if self.has(FIXED_NEWSTYLE) {
            export.style = 2;
            export.is_structured =
                wants_structured && self.option(OPT_STRUCTURED_REPLY, &[], None)?.is_ok();
            if export.is_structured {
                export.allocation_context = self.select_allocation_context(name)?;
            }
            match self.request_info(OPT_GO, name)? {
                Ok(infos) => return Ok(apply_info_replies(export, &infos)?),
                Err(error) if error.code == ERR_UNSUP => {}
                Err(error) => return Err(error.to_open_error(&format!("the export {name:?}"))),
            }
        }
        if self.flags.is_none() && !name.is_empty() {
            return refused(
                "an oldstyle server has no named exports. Remove the name from the URI",
            );
        }
        Ok(self.open_without_go(name, export)?)
    }

    fn open_without_go(&mut self, name: &str, mut export: ExportInfo) -> LinkResult<ExportInfo> {
        if self.flags.is_some() {
            export.style = export.style.max(1);
            self.send(OPT_EXPORT_NAME, name.as_bytes());
        }
        export.size_bytes = self.stream.read_exact(8)?.as_slice().try_get_u64()?;
        if self.flags.is_none() {
            self.stream.read_exact(2)?;
        }
        let flags = self.stream.read_exact(2)?.as_slice().try_get_u16()?;
        // The oldest servers send no flags.
        export.flags = if flags & HAS_FLAGS == 0 { 0 } else { flags };
        self.stream.read_exact(if self.has(NO_ZEROES) { 0 } else { PADDING_BYTES })?;
        Ok(export)
    }
}

fn apply_info_replies(mut export: ExportInfo, infos: &[Vec<u8>]) -> LinkResult<ExportInfo> {
    for info in infos {
        let mut info = info.as_slice();
        match (info.try_get_u16()?, info.len()) {
            (INFO_EXPORT, 10) => {
                (export.size_bytes, export.flags) = (info.try_get_u64()?, info.try_get_u16()?)
            }
            (INFO_BLOCK_SIZE, 12) => {
                let (min, preferred, max) =
                    (info.try_get_u32()?, info.try_get_u32()?, info.try_get_u32()?);
                let is_min_valid = min.is_power_of_two() && min <= 1 << 16;
                let is_ordered = (min.max(512)..=max).contains(&preferred);
                if !(is_min_valid && preferred.is_power_of_two() && is_ordered) {
                    return protocol_error(format!(
                        "the server advertises invalid block sizes: minimum {min}, preferred {preferred}, maximum {max}"
                    ));
                }
                export.block_sizes = Some(BlockSizes { min, max });
            }
            (kind @ (INFO_EXPORT | INFO_BLOCK_SIZE), len) => {
                return protocol_error(format!(
                    "an NBD_REP_INFO of type {kind} has an invalid length of {len}"
                ));
            }
            (INFO_DESCRIPTION, _) => export.description = String::from_utf8_lossy(info).into(),
            _ => {}
        }
    }
    if export.flags & HAS_FLAGS == 0 {
        return protocol_error(
            "the server gave no NBD_INFO_EXPORT, or one without NBD_FLAG_HAS_FLAGS",
        );
    }
    Ok(export)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::fake_server::{CannedStream, damaged_copies};

    fn greeting() -> Vec<u8> {
        let reply = |option: u32, kind: u32, data: &[u8]| {
            let words = [option, kind, data.len() as u32].map(u32::to_be_bytes).concat();
            [&REPLY_MAGIC.to_be_bytes()[..], &words, data].concat()
        };
        [
            b"NBDMAGICIHAVEOPT\0\x03".to_vec(),
            reply(8, REP_ACK, b""),
            reply(10, REP_META_CONTEXT, b"\0\0\0\x07base:allocation"),
            reply(10, REP_ACK, b""),
            reply(7, REP_INFO, b"\0\0\0\0\0\0\0\x10\0\0\0\x0d"),
            reply(7, REP_INFO, b"\0\x03\0\0\x02\0\0\0\x10\0\0\x02\0\0"),
            reply(7, REP_INFO, b"\0\x63news"),
            reply(7, REP_ACK, b""),
        ]
        .concat()
    }

    fn open(bytes: &[u8]) -> OpenResult<ExportInfo> {
        Negotiation::begin(CannedStream(bytes))?.open_export("", true)
    }

    #[test]
    fn a_handshake_returns_the_export_and_ignores_unknown_info_types() {
        let export = open(&greeting()).unwrap();
        assert_eq!(
            (export.size_bytes, export.flags, export.allocation_context),
            (1 << 20, 13, Some(7))
        );
        assert_eq!(export.block_sizes.map(|sizes| (sizes.min, sizes.max)), Some((512, 1 << 17)));
    }

    #[test]
    fn a_corrupted_handshake_fails_or_gives_valid_block_sizes() {
        let mut refused = 0;
        for bytes in damaged_copies(&greeting()) {
            match open(&bytes).map(|export| export.block_sizes) {
                Ok(Some(sizes)) => {
                    assert!(sizes.min.is_power_of_two() && sizes.max >= sizes.min.max(512))
                }
                Ok(None) => {}
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 1000);
    }
}
