//! From the server's greeting to the start of transmission.

use bytes::{Buf, BufMut};

use crate::target::channel::Talk;
use crate::target::{Breach, OpenError, violation};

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
/// From `ERR_UNSUP` on.
const ERRORS: [&str; 9] = [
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

/// A reply holds a string or two of at most 4,096 bytes.
const MOST_REPLY_BYTES: u32 = 64 << 10;
const MOST_REPLIES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) struct BlockSizes {
    pub(super) least: u32,
    pub(super) most: u32,
}

#[derive(Debug, Default)]
pub(super) struct Export {
    /// 0 for oldstyle, 1 for newstyle, 2 for fixed newstyle.
    pub(super) style: u8,
    pub(super) size_bytes: u64,
    pub(super) flags: u16,
    pub(super) block_sizes: Option<BlockSizes>,
    pub(super) description: String,
    pub(super) is_structured: bool,
    /// The id of the context that block status answers in.
    pub(super) allocation: Option<u32>,
}

/// An option's error reply.
struct Denial {
    code: u32,
    message: String,
}

impl Denial {
    fn name(&self) -> String {
        let known = self.code.checked_sub(ERR_UNSUP).and_then(|index| ERRORS.get(index as usize));
        known.map_or_else(|| format!("{:#x}", self.code), |name| format!("NBD_REP_ERR_{name}"))
    }

    fn refusing(&self, what: &str) -> OpenError {
        let remedy = match self.code {
            ERR_TLS_REQD => "Use the scheme nbds or nbds+unix",
            ERR_UNKNOWN => "Put the export's name after the URI's host and a /",
            _ => "Check the server's settings and its log",
        };
        let said =
            if self.message.is_empty() { String::new() } else { format!(" {:?}", self.message) };
        OpenError::Refused(format!(
            "the server refuses {what} with {}{said}. {remedy}",
            self.name()
        ))
    }
}

pub(super) struct Haggle<T> {
    pub(super) talk: T,
    /// The handshake flags that both sides have. An oldstyle server has no such field.
    flags: Option<u16>,
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_u32(text.len() as u32);
    out.put_slice(text.as_bytes());
}

impl<T: Talk> Haggle<T> {
    pub(super) fn begin(mut talk: T) -> Result<Self, Breach> {
        let greeting = talk.hear(16)?;
        let mut greeting = greeting.as_slice();
        let flags = match (greeting.try_get_u64()?, greeting.try_get_u64()?) {
            (NBDMAGIC, OLDSTYLE) => None,
            (NBDMAGIC, IHAVEOPT) => {
                let flags = talk.hear(2)?.as_slice().try_get_u16()? & (FIXED_NEWSTYLE | NO_ZEROES);
                talk.say(&u32::from(flags).to_be_bytes());
                Some(flags)
            }
            _ => return violation("what answers is no NBD server"),
        };
        Ok(Self { talk, flags })
    }

    fn has(&self, flag: u16) -> bool {
        self.flags.is_some_and(|flags| flags & flag != 0)
    }

    fn send(&mut self, option: u32, data: &[u8]) {
        let mut message = IHAVEOPT.to_be_bytes().to_vec();
        message.put_u32(option);
        message.put_u32(data.len() as u32);
        message.put_slice(data);
        self.talk.say(&message);
    }

    /// Sends an option, and returns the data of the replies before the last, which must be of the kind `expected`.
    fn option(
        &mut self,
        option: u32,
        data: &[u8],
        expected: Option<u32>,
    ) -> Result<Result<Vec<Vec<u8>>, Denial>, Breach> {
        self.send(option, data);
        let mut replies = Vec::new();
        while replies.len() < MOST_REPLIES {
            let header = self.talk.hear(20)?;
            let mut header = header.as_slice();
            if (header.try_get_u64()?, header.try_get_u32()?) != (REPLY_MAGIC, option) {
                return violation(format!(
                    "the reply to option {option} has another magic or option"
                ));
            }
            let (kind, len) = (header.try_get_u32()?, header.try_get_u32()?);
            if len > MOST_REPLY_BYTES || (kind == REP_ACK && len != 0) {
                return violation(format!("a reply to option {option} has a length of {len}"));
            }
            let data = self.talk.hear(len as usize)?;
            match kind {
                REP_ACK => return Ok(Ok(replies)),
                code @ REP_ERROR.. => {
                    return Ok(Err(Denial {
                        code,
                        message: String::from_utf8_lossy(&data).into(),
                    }));
                }
                _ if Some(kind) == expected => replies.push(data),
                _ => return violation(format!("option {option} has a reply of type {kind}")),
            }
        }
        violation(format!("option {option} has more than {MOST_REPLIES} replies"))
    }

    /// After this, the caller starts TLS.
    pub(super) fn ask_for_tls(&mut self) -> Result<(), OpenError> {
        if !self.has(FIXED_NEWSTYLE) {
            return Err(OpenError::Refused(
                "the server's handshake is too old for TLS. Use the scheme nbd".into(),
            ));
        }
        self.option(OPT_STARTTLS, &[], None)?.map(drop).map_err(|denial| denial.refusing("TLS"))
    }

    fn ask_about(
        &mut self,
        option: u32,
        name: &str,
    ) -> Result<Result<Vec<Vec<u8>>, Denial>, Breach> {
        let mut data = Vec::new();
        put_string(&mut data, name);
        [2, INFO_BLOCK_SIZE, INFO_DESCRIPTION].into_iter().for_each(|word| data.put_u16(word));
        self.option(option, &data, Some(REP_INFO))
    }

    /// Says what the server answers about an export, without opening it.
    pub(super) fn inquire(&mut self, name: &str) -> Result<Option<String>, OpenError> {
        if !self.has(FIXED_NEWSTYLE) {
            return Ok(None);
        }
        let answer = self.ask_about(OPT_INFO, name)?;
        // The server may hang up without a reply, so any end will do.
        let _ = self.option(OPT_ABORT, &[], None);
        Ok(Some(answer.map_or_else(|denial| denial.name(), |_| crate::target::SERVED.to_owned())))
    }

    fn allocation(&mut self, name: &str) -> Result<Option<u32>, Breach> {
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
            _ => violation("the server selected a metadata context that was not asked for"),
        }
    }

    /// Opens the export `name`.
    pub(super) fn choose(
        &mut self,
        name: &str,
        wants_structure: bool,
    ) -> Result<Export, OpenError> {
        let mut export = Export::default();
        if self.has(FIXED_NEWSTYLE) {
            export.style = 2;
            export.is_structured =
                wants_structure && self.option(OPT_STRUCTURED_REPLY, &[], None)?.is_ok();
            if export.is_structured {
                export.allocation = self.allocation(name)?;
            }
            match self.ask_about(OPT_GO, name)? {
                Ok(infos) => return Ok(informed(export, &infos)?),
                Err(denial) if denial.code == ERR_UNSUP => {}
                Err(denial) => return Err(denial.refusing(&format!("the export {name:?}"))),
            }
        }
        if self.flags.is_none() && !name.is_empty() {
            return Err(OpenError::Refused(
                "an oldstyle server has no named exports. Leave the name out".into(),
            ));
        }
        Ok(self.choose_plainly(name, export)?)
    }

    fn choose_plainly(&mut self, name: &str, mut export: Export) -> Result<Export, Breach> {
        if self.flags.is_some() {
            export.style = export.style.max(1);
            self.send(OPT_EXPORT_NAME, name.as_bytes());
        }
        export.size_bytes = self.talk.hear(8)?.as_slice().try_get_u64()?;
        if self.flags.is_none() {
            self.talk.hear(2)?;
        }
        let flags = self.talk.hear(2)?.as_slice().try_get_u16()?;
        // The oldest servers send no flags.
        export.flags = if flags & HAS_FLAGS == 0 { 0 } else { flags };
        self.talk.hear(if self.has(NO_ZEROES) { 0 } else { PADDING_BYTES })?;
        Ok(export)
    }
}

fn informed(mut export: Export, infos: &[Vec<u8>]) -> Result<Export, Breach> {
    for info in infos {
        let mut info = info.as_slice();
        match (info.try_get_u16()?, info.len()) {
            (INFO_EXPORT, 10) => {
                (export.size_bytes, export.flags) = (info.try_get_u64()?, info.try_get_u16()?)
            }
            (INFO_BLOCK_SIZE, 12) => {
                let (least, preferred, most) =
                    (info.try_get_u32()?, info.try_get_u32()?, info.try_get_u32()?);
                if !least.is_power_of_two()
                    || least > 1 << 16
                    || !preferred.is_power_of_two()
                    || preferred < least.max(512)
                    || most < preferred
                {
                    return violation(format!(
                        "the block sizes {least}, {preferred} and {most} are not a minimum, a preferred size and a maximum"
                    ));
                }
                export.block_sizes = Some(BlockSizes { least, most });
            }
            (kind @ (INFO_EXPORT | INFO_BLOCK_SIZE), len) => {
                return violation(format!("information of type {kind} has a length of {len}"));
            }
            (INFO_DESCRIPTION, _) => {
                export.description = String::from_utf8_lossy(info).into_owned()
            }
            _ => {}
        }
    }
    if export.flags & HAS_FLAGS == 0 {
        return violation("the server gave no NBD_INFO_EXPORT, or one without NBD_FLAG_HAS_FLAGS");
    }
    Ok(export)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::mangle::{Script, mangled};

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

    fn open(bytes: &[u8]) -> Result<Export, OpenError> {
        Haggle::begin(Script(bytes))?.choose("", true)
    }

    #[test]
    fn a_handshake_gives_the_export_and_ignores_what_is_new() {
        let export = open(&greeting()).unwrap();
        assert_eq!((export.size_bytes, export.flags, export.allocation), (1 << 20, 13, Some(7)));
        assert_eq!(export.block_sizes.map(|sizes| (sizes.least, sizes.most)), Some((512, 1 << 17)));
    }

    #[test]
    fn a_mangled_handshake_ends_in_an_error_or_in_sizes_that_can_be_used() {
        let mut refused = 0;
        for bytes in mangled(&greeting()) {
            match open(&bytes).map(|export| export.block_sizes) {
                Ok(Some(sizes)) => {
                    assert!(sizes.least.is_power_of_two() && sizes.most >= sizes.least.max(512))
                }
                Ok(None) => {}
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 1000);
    }
}
