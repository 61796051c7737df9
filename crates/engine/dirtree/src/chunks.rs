//! Reads the data of a sparse file in chunks of bounded size.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use brownout_model::{ByteSpan, PAGE_BYTES};

use crate::inode::{data_extents, merged_chunks};

const CHUNK_BYTES: u64 = 1 << 20;

/// Calls `on_chunk` with the offset and bytes of each part of `spans` that is inside `bounds`, in
/// order. `read_error` converts an error from reading `file`.
pub fn read_chunks<E>(
    file: &File,
    spans: &[ByteSpan],
    bounds: ByteSpan,
    read_error: impl Fn(io::Error) -> E,
    mut on_chunk: impl FnMut(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let mut bytes = Vec::new();
    for chunk in merged_chunks(spans, bounds, CHUNK_BYTES) {
        bytes.resize(chunk.len() as usize, 0);
        file.read_exact_at(&mut bytes, chunk.start).map_err(&read_error)?;
        on_chunk(chunk.start, &bytes)?;
    }
    Ok(())
}

/// Like [`read_chunks`], for each page that holds data in the first `size` bytes of `file`.
pub fn read_data_pages<E>(
    file: &File,
    size: u64,
    read_error: impl Fn(io::Error) -> E,
    on_chunk: impl FnMut(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let extents = data_extents(file, size).map_err(&read_error)?;
    let pages: Vec<ByteSpan> = extents.iter().map(|extent| extent.widened(PAGE_BYTES)).collect();
    read_chunks(file, &pages, ByteSpan::at(0, size), read_error, on_chunk)
}
