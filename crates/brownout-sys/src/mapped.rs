//! Files read through a mapping.

use std::fs::File;
use std::io;

use bytes::Bytes;

/// The bytes of `file`, read as they are touched. It must be a file that nothing writes in place.
pub fn map_file(file: &File) -> io::Result<Bytes> {
    // SAFETY: a mapping is sound while its file does not change. Callers map only executables and
    // libraries that a running program has itself mapped on that same understanding.
    unsafe { memmap2::Mmap::map(file) }.map(Bytes::from_owner)
}
