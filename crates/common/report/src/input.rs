//! Reads the text files that users name.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use crate::Error;

/// The bytes of `path`, without a byte-order mark, if it has at most `most_mib`.
pub fn read_bytes(path: &Path, most_mib: u64) -> Result<Vec<u8>, Error> {
    let (mut bytes, most) = (Vec::new(), most_mib << 20);
    let read = File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes));
    match read {
        Ok(len) if len as u64 > most => return Err(Error::TooLarge(path.to_owned(), most_mib)),
        Ok(_) => Ok(bytes.strip_prefix("\u{feff}".as_bytes()).map(<[u8]>::to_vec).unwrap_or(bytes)),
        Err(cause) => Err(cause),
    }
    .map_err(|cause| Error::Read { path: path.to_owned(), cause })
}

/// A small file of settings.
pub fn read_text(path: &Path) -> Result<String, Error> {
    read_text_within(path, 1)
}

pub(crate) fn read_text_within(path: &Path, most_mib: u64) -> Result<String, Error> {
    let bytes = with_line_feeds(read_bytes(path, most_mib)?);
    String::from_utf8(bytes).map_err(|_| Error::NotText(path.to_owned()))
}

/// Converts a file whose lines end in a bare CR to LF line ends. A file that has at least as many
/// LFs as bare CRs is returned unchanged, because a CR in it may be data, as in a file name.
pub fn with_line_feeds(mut bytes: Vec<u8>) -> Vec<u8> {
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

/// What is wrong with a file, and at which byte.
#[derive(Debug)]
pub struct Flaw(pub usize, pub String);

/// Reads a TOML file of format 1, which `check` must then accept. Unless it `needs_version`, one that states none is of that format.
pub fn parse_toml<T: DeserializeOwned>(
    text: &str,
    path: &Path,
    needs_version: bool,
    check: impl FnOnce(&T) -> Result<(), Flaw>,
) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<Spanned<u32>>,
    }
    // TOML would keep a carriage return within a command of several lines.
    let text = &text.replace("\r\n", "\n");
    let flaw = |error: toml::de::Error| {
        Flaw(error.span().map_or(0, |span| span.start), error.message().to_owned())
    };
    let read = || match toml::from_str::<Versioned>(text).map_err(flaw)?.version {
        None if needs_version => Err(Flaw(
            0,
            "there is no version. Start the file with `version = 1`, in lower case".to_owned(),
        )),
        Some(version) if *version.get_ref() != 1 => Err(Flaw(
            version.span().start,
            "this brownout reads version 1. Use a newer one".to_owned(),
        )),
        _ => toml::from_str(text).map_err(flaw).and_then(|read| check(&read).map(|()| read)),
    };
    read().map_err(|Flaw(at, cause)| {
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
            assert_eq!(with_line_feeds(text.into()), expected.as_bytes(), "{text:?}");
        }
    }
}
