//! Reads the text files that users pass to brownout, with size limits.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Error;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads the file `path` and strips any byte-order mark. Fails if it is larger than `max_mib` MiB.
pub fn read_bytes(path: &Path, max_mib: u64) -> Result<Vec<u8>, Error> {
    let max_bytes = max_mib << 20;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(Error::reading(path))?;
    if bytes.len() as u64 > max_bytes {
        return Err(Error::TooLarge(path.to_owned(), max_mib));
    }
    if bytes.starts_with(BYTE_ORDER_MARK) {
        bytes.drain(..BYTE_ORDER_MARK.len());
    }
    Ok(bytes)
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
