//! Bytes for files: they do not compress, no two pieces are alike, and they can be made again at any offset.

/// `len` bytes from `offset` of the file that `key` stands for.
pub(crate) fn stuff(key: u64, offset: u64, len: usize) -> Vec<u8> {
    let skipped = (offset % 8) as usize;
    let (mut bytes, first) =
        (vec![0; (skipped + len).next_multiple_of(8)], mix(key).wrapping_add(offset / 8));
    for (word, step) in bytes.chunks_exact_mut(8).zip(0..) {
        // No byte is zero, so a hole never passes for one.
        word.copy_from_slice(
            &(mix(first.wrapping_add(step)) | 0x0101_0101_0101_0101).to_le_bytes(),
        );
    }
    bytes.drain(..skipped);
    bytes.truncate(len);
    bytes
}

/// SplitMix64's output for `counter`.
pub(crate) fn mix(counter: u64) -> u64 {
    let word = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_is_the_same_however_it_is_asked_for_and_unlike_another_files() {
        assert_eq!(stuff(7, 13, 21), stuff(7, 0, 64)[13..34]);
        assert_ne!(stuff(7, 8, 8), stuff(8, 0, 8));
    }
}
