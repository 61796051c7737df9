//! Lists a directory through a tiny buffer, so that the driver must resume after almost every name.
//!
//! An ordinary listing reads a small directory in one call, and never tests the resumption code.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use brownout_process::heartbeat;
use rustix::fs::RawDir;
use rustix::io::Errno;

use crate::walk::sorted_names;

/// Room for one or two short names.
const TINY_BYTES: usize = 64;
/// More than the longest name of any filesystem needs.
const MAX_BYTES: usize = 8192;

/// The names in `dir`, without `.` and `..`. It stops after about `limit` names, in case the
/// listing never ends.
fn tiny_listing(dir: &Path, limit: usize) -> io::Result<Vec<OsString>> {
    let (dir, mut buffer) = (File::open(dir)?, vec![MaybeUninit::uninit(); MAX_BYTES]);
    let (mut names, mut size) = (Vec::new(), TINY_BYTES);
    while names.len() < limit {
        // Each iteration makes one getdents64 call.
        let mut batch = RawDir::new(&dir, &mut buffer[..size]);
        match batch.next() {
            None => break,
            // The next name does not fit.
            Some(Err(Errno::INVAL)) if size < MAX_BYTES => {
                size *= 2;
                continue;
            }
            Some(entry) => names.push(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()),
        }
        while !batch.is_buffer_empty()
            && let Some(entry) = batch.next()
        {
            names.push(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned());
        }
        size = TINY_BYTES;
        heartbeat();
    }
    names.retain(|name| name != "." && name != "..");
    Ok(names)
}

/// Fails unless an ordinary listing of `dir` and a tiny-buffer one give the same names, once each.
pub(super) fn compare_listings(dir: &Path) -> io::Result<()> {
    let ordinary = sorted_names(dir)?;
    let mut tiny = tiny_listing(dir, 2 * ordinary.len() + 16)?;
    tiny.sort_unstable();
    let repeated = |names: &[OsString]| {
        names.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0].clone())
    };
    let absent_from = |names: &[OsString], others: &[OsString]| {
        others.iter().find(|name| names.binary_search(name).is_err()).cloned()
    };
    let problems = [
        ("a directory listing repeats", repeated(&ordinary)),
        ("a listing through a 64-byte buffer repeats", repeated(&tiny)),
        ("a listing through a 64-byte buffer leaves out", absent_from(&tiny, &ordinary)),
        ("only a listing through a 64-byte buffer has", absent_from(&ordinary, &tiny)),
    ];
    match problems.into_iter().find_map(|(problem, name)| Some((problem, name?))) {
        Some((problem, name)) => Err(io::Error::other(format!("{problem} \"{}\"", name.display()))),
        None => Ok(()),
    }
}
