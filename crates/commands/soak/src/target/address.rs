//! Parses the target argument: a path, an NBD URI or an iSCSI URL.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;

use fluent_uri::Uri;
use fluent_uri::pct_enc::{EStr, Encoder};
use serde::{Deserialize, Serialize};

const NBD_PORT: u16 = 10_809;
const ISCSI_PORT: u16 = 3260;
/// The highest LUN that SCSI's flat space addressing can express.
pub(super) const MAX_LUN: u16 = 0x3fff;

/// The location of the target under test, parsed from the command line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TargetAddress {
    /// A file or a block device.
    Local(OsString),
    /// An export of an NBD server.
    Nbd(NbdAddress),
    /// A logical unit of an iSCSI target.
    Iscsi(IscsiAddress),
}

/// The TCP or Unix socket on which a network target listens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum SocketEndpoint {
    Tcp(String, u16),
    /// A socket path. If it starts with NUL, it is a name in the abstract namespace.
    Unix(OsString),
}

/// The `tls-` parameters of an `nbds` URI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct TlsOptions {
    pub(super) hostname: String,
    pub(super) certificates: Option<OsString>,
    pub(super) verifies_peer: bool,
}

/// An NBD export: the server's socket, the export's name, and any TLS settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NbdAddress {
    pub(super) endpoint: SocketEndpoint,
    pub(super) export: String,
    pub(super) tls: Option<TlsOptions>,
}

/// An iSCSI unit: the portal, the target name and LUN, and the credentials for logging in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IscsiAddress {
    pub(super) endpoint: SocketEndpoint,
    pub(super) target: String,
    pub(super) lun: u16,
    pub(super) initiator: String,
    pub(super) user: Option<String>,
    pub(super) secret: Option<String>,
}

impl TargetAddress {
    /// Parses a target argument. Anything that does not start with a scheme and `://` is a path.
    ///
    /// # Errors
    /// Returns a message for the user if `text` is a malformed or unsupported URI.
    pub fn parse(text: &OsStr) -> Result<Self, String> {
        let is_scheme = |scheme: &str| {
            scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte))
        };
        let uri = text.to_str().and_then(|text| Some((text, text.split_once("://")?)));
        let Some((text, (scheme, rest))) = uri.filter(|(_, (scheme, _))| is_scheme(scheme)) else {
            if text.as_encoded_bytes().starts_with(b"nbd:") {
                return Err("write it as nbd://HOST:PORT/EXPORT or nbd+unix:///EXPORT?socket=PATH"
                    .to_owned());
            }
            return Ok(Self::Local(text.to_owned()));
        };
        match scheme.to_ascii_lowercase().as_str() {
            scheme @ ("nbd" | "nbds" | "nbd+unix" | "nbds+unix") => {
                parse_nbd(text, scheme).map(Self::Nbd)
            }
            "iscsi" => parse_iscsi(rest).map(Self::Iscsi),
            _ => Err(format!(
                "{scheme} is not a supported scheme. Use a path, nbd://, nbds://, nbd+unix://, nbds+unix:// or iscsi://"
            )),
        }
    }
}

/// Removes any CHAP secret from a command-line argument, so that reports can show the argument.
pub fn without_secret(word: &str) -> String {
    let hidden = || {
        let (scheme, rest) = word.split_once("://")?;
        let (user, secret, location) = split_credentials(rest);
        secret.filter(|_| scheme.eq_ignore_ascii_case("iscsi"))?;
        Some(format!("{scheme}://{}@{location}", user?))
    };
    hidden().unwrap_or_else(|| word.to_owned())
}

/// Splits `USER%SECRET@PLACE`, as libiscsi and QEMU spell it, or `USER:SECRET@PLACE`.
fn split_credentials(text: &str) -> (Option<&str>, Option<&str>, &str) {
    let Some((userinfo, location)) = text.rsplit_once('@') else { return (None, None, text) };
    match userinfo.split_once('%').or_else(|| userinfo.split_once(':')) {
        Some((user, secret)) => (Some(user), Some(secret), location),
        None => (Some(userinfo), None, location),
    }
}

fn parse_uri(text: &str) -> Result<Uri<&str>, String> {
    let uri = Uri::parse(text).map_err(|error| {
        format!("{error}. Percent-encode special characters, such as %20 for a space")
    })?;
    if uri.has_fragment() { Err("the URI contains a #. Write it as %23".into()) } else { Ok(uri) }
}

fn percent_decode<E: Encoder>(text: &EStr<E>) -> OsString {
    OsString::from_vec(text.decode().to_bytes().into_owned())
}

fn parse_name(text: OsString, max_len: usize) -> Result<String, String> {
    let name = text.into_string().ok().filter(|name| name.len() <= max_len && !name.contains('\0'));
    name.ok_or_else(|| format!("a name in the URI is not UTF-8 text of at most {max_len} bytes"))
}

fn query_parameters(uri: &Uri<&str>) -> Vec<(String, OsString)> {
    let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
    let pairs = pairs.filter(|pair| !pair.is_empty());
    let split = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, EStr::EMPTY)));
    split.map(|(key, value)| (key.as_str().to_ascii_lowercase(), percent_decode(value))).collect()
}

/// Parses the host and port. There is no default host, so that a run never overwrites a target that
/// the user did not name.
fn parse_tcp(uri: &Uri<&str>, default_port: u16) -> Result<SocketEndpoint, String> {
    let authority = uri.authority().filter(|authority| !authority.host().is_empty());
    let authority = authority.ok_or("the URI has no host. Put one after the //")?;
    let port = authority.port_to_u16().map_err(|_| "the port is greater than 65535")?;
    let host = authority.host().trim_matches(['[', ']']);
    Ok(SocketEndpoint::Tcp(host.to_owned(), port.unwrap_or(default_port)))
}

fn parse_nbd(text: &str, scheme: &str) -> Result<NbdAddress, String> {
    let uri = parse_uri(text)?;
    let (is_unix, is_tls) = (scheme.ends_with("+unix"), scheme.starts_with("nbds"));
    let (mut socket, mut hostname, mut certificates, mut verifies_peer) = (None, None, None, true);
    for (key, value) in query_parameters(&uri) {
        match (key.as_str(), value.to_str()) {
            ("socket", _) if is_unix => socket = Some(value),
            ("socket", _) => return Err("socket= needs the scheme nbd+unix or nbds+unix".into()),
            (key, _) if key.starts_with("tls-") && !is_tls => {
                return Err(format!("{key}= needs the scheme nbds or nbds+unix"));
            }
            ("tls-hostname", _) => hostname = Some(parse_name(value, 255)?),
            ("tls-certificates", _) => certificates = Some(value),
            ("tls-verify-peer", Some("0" | "false")) => verifies_peer = false,
            ("tls-verify-peer", Some("1" | "true")) => verifies_peer = true,
            ("tls-type", Some("x509")) => {}
            ("tls-type" | "tls-psk-file", _) => {
                return Err("only TLS with X.509 certificates is supported".into());
            }
            _ => return Err(format!("{key}={} is not a supported parameter", value.display())),
        }
    }
    let endpoint = if is_unix {
        SocketEndpoint::Unix(socket.ok_or("the URI has no socket. Add ?socket=PATH")?)
    } else {
        parse_tcp(&uri, NBD_PORT)?
    };
    let hostname = hostname.unwrap_or_else(|| match &endpoint {
        SocketEndpoint::Tcp(host, _) => host.clone(),
        SocketEndpoint::Unix(_) => "localhost".to_owned(),
    });
    let path = parse_name(percent_decode(uri.path()), 4097)?;
    Ok(NbdAddress {
        endpoint,
        export: path.strip_prefix('/').unwrap_or(&path).to_owned(),
        tls: is_tls.then_some(TlsOptions { hostname, certificates, verifies_peer }),
    })
}

fn parse_iscsi(rest: &str) -> Result<IscsiAddress, String> {
    const FORM: &str = "write it as iscsi://[USER@]HOST[:PORT]/TARGET-NAME/LUN";
    let (user, secret, location) = split_credentials(rest);
    let text = format!("iscsi://{location}");
    let uri = parse_uri(&text)?;
    let path = parse_name(percent_decode(uri.path()), 255)?;
    let (target, lun) =
        path.strip_prefix('/').and_then(|path| path.rsplit_once('/')).ok_or(FORM)?;
    let mut initiator = "iqn.2026-01.invalid.brownout:soak".to_owned();
    for (key, value) in query_parameters(&uri) {
        if key != "initiator-name" {
            return Err(format!(
                "{key}= is not a supported parameter. The only one is initiator-name="
            ));
        }
        initiator = parse_name(value, 223)?;
    }
    Ok(IscsiAddress {
        endpoint: parse_tcp(&uri, ISCSI_PORT)?,
        target: target.to_owned(),
        lun: lun.parse().ok().filter(|&lun| lun <= MAX_LUN).ok_or(FORM)?,
        initiator,
        user: user.map(str::to_owned),
        secret: secret.map(str::to_owned),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<TargetAddress, String> {
        TargetAddress::parse(text.as_ref())
    }

    #[test]
    fn an_export_is_the_path_without_its_first_slash() {
        for (text, export) in
            [("/a%20b", "a b"), ("", ""), ("/", ""), ("//dev/x", "/dev/x"), ("/%C3%A9", "é")]
        {
            let endpoint = SocketEndpoint::Tcp("::1".into(), NBD_PORT);
            let expected = NbdAddress { endpoint, export: export.into(), tls: None };
            assert_eq!(parse(&format!("NBD://[::1]{text}")), Ok(TargetAddress::Nbd(expected)));
        }
    }

    #[test]
    fn a_malformed_uri_is_refused_with_its_cause() {
        for (text, words) in [
            ("nbd:///a", "no host"),
            ("nbd+unix:///a", "no socket"),
            ("nbd://h/?tls-hostname=h", "needs the scheme nbds"),
            ("nbds://h/?tls-type=psk", "X.509"),
            ("nbd://h/?colour=red", "colour=red"),
            ("nbd://h:99999", "port"),
            ("nbd://h/a b", "%20"),
            ("iscsi://h/iqn.x", "TARGET-NAME/LUN"),
            ("iscsi://h/iqn.x/16384", "TARGET-NAME/LUN"),
            ("http://h/", "not a supported scheme"),
        ] {
            assert!(parse(text).unwrap_err().contains(words), "{text}");
        }
        assert_eq!(parse("./a://b"), Ok(TargetAddress::Local("./a://b".into())));
    }

    #[test]
    fn a_secret_is_read_and_never_shown() {
        for text in ["iscsi://me%s:e@t@h/iqn.a:b/1", "iscsi://me:s:e@t@h/iqn.a:b/1"] {
            let Ok(TargetAddress::Iscsi(address)) = parse(text) else { panic!("{text}") };
            assert_eq!((address.secret.as_deref(), &*address.target), (Some("s:e@t"), "iqn.a:b"));
            assert_eq!(without_secret(text), "iscsi://me@h/iqn.a:b/1");
        }
    }

    #[test]
    fn no_damaged_address_or_range_panics() {
        for good in [
            "iscsi://me%25word@[::1]:3260/iqn.2026-01.test:disk/1",
            "nbds+unix:///disk?socket=/a%20b&tls-certificates=c",
            "nbd://127.0.0.1:10809/disk",
        ] {
            brownout_testkit::fuzz(good, |text| {
                without_secret(text);
                parse(text).is_ok()
            });
        }
        brownout_testkit::fuzz("0x10,4K", |text| {
            text.parse::<crate::LbaRange>().map(|range| range.to_string()).is_ok()
        });
    }
}
