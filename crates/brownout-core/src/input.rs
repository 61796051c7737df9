//! Reads the text files that users name.

use std::fs::File;
use std::io::Read;
use std::path::Path;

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
    String::from_utf8(read_bytes(path, 1)?).map_err(|_| Error::NotText(path.to_owned()))
}
