//! Reads and parses the text files that users pass to brownout, with size limits.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use crate::Error;

/// Reads the file `path` and strips any byte-order mark. Fails if it is larger than `max_mib` MiB.
pub fn read_bytes(path: &Path, max_mib: u64) -> Result<Vec<u8>, Error> {
    let (mut bytes, max_bytes) = (Vec::new(), max_mib << 20);
    let read = File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes));
    match read {
        Ok(len) if len as u64 > max_bytes => return Err(Error::TooLarge(path.to_owned(), max_mib)),
        Ok(_) => Ok(bytes.strip_prefix("\u{feff}".as_bytes()).map(<[u8]>::to_vec).unwrap_or(bytes)),
        Err(cause) => Err(cause),
    }
    .map_err(|cause| Error::Read { path: path.to_owned(), cause })
}

/// Reads a UTF-8 configuration file of at most 1 MiB.
pub fn read_text(path: &Path) -> Result<String, Error> {
    read_text_up_to(path, 1)
}

pub(crate) fn read_text_up_to(path: &Path, max_mib: u64) -> Result<String, Error> {
    let bytes = convert_bare_crs(read_bytes(path, max_mib)?);
    String::from_utf8(bytes).map_err(|_| Error::NotUtf8(path.to_owned()))
}

/// Converts a file whose lines end in a bare CR to LF line ends. A file that has at least as many
/// LFs as bare CRs is returned unchanged, because a CR in it may be data, as in a file name.
pub fn convert_bare_crs(mut bytes: Vec<u8>) -> Vec<u8> {
    let is_bare_cr = |bytes: &[u8], at: usize| {
        bytes[at] == b'\r' && !matches!(bytes.get(at + 1), Some(b'\r' | b'\n'))
    };
    let bare_crs = (0..bytes.len()).filter(|&at| is_bare_cr(&bytes, at)).count();
    if bare_crs > bytes.iter().filter(|&&byte| byte == b'\n').count() {
        for at in 0..bytes.len() {
            if bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n') {
                bytes[at] = b'\n';
            }
        }
    }
    bytes
}

/// An error in a configuration file: its byte offset, and a description.
#[derive(Debug)]
pub struct ConfigError(pub usize, pub String);

/// Parses a TOML file of format version 1, then passes the result to `validate`. The `version` key
/// may be omitted unless `needs_version` is set.
pub fn parse_toml<T: DeserializeOwned>(
    text: &str,
    path: &Path,
    needs_version: bool,
    validate: impl FnOnce(&T) -> Result<(), ConfigError>,
) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct VersionField {
        version: Option<Spanned<u32>>,
    }
    // The TOML parser would keep carriage returns inside a multi-line command.
    let text = &text.replace("\r\n", "\n");
    let config_error = |error: toml::de::Error| {
        ConfigError(error.span().map_or(0, |span| span.start), error.message().to_owned())
    };
    let read = || match toml::from_str::<VersionField>(text).map_err(config_error)?.version {
        None if needs_version => Err(ConfigError(
            0,
            "the `version` key is missing. Start the file with `version = 1`, in lower case"
                .to_owned(),
        )),
        Some(version) if *version.get_ref() != 1 => Err(ConfigError(
            version.span().start,
            "this brownout reads only version 1. Use a newer brownout".to_owned(),
        )),
        _ => toml::from_str(text)
            .map_err(config_error)
            .and_then(|read| validate(&read).map(|()| read)),
    };
    read().map_err(|ConfigError(at, cause)| {
        let line = 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count();
        Error::Malformed { path: path.to_owned(), line, cause }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_cr_ends_a_line_only_in_a_file_that_mostly_uses_it() {
        for (text, expected) in [
            ("a\r\rb\r", "a\n\nb\n"),
            ("a\rb\rc\r\n", "a\nb\nc\r\n"),
            ("a\r\r\nb\r\r\n", "a\r\r\nb\r\r\n"),
            ("a\rb\nc\n", "a\rb\nc\n"),
        ] {
            assert_eq!(convert_bare_crs(text.into()), expected.as_bytes(), "{text:?}");
        }
    }
}
