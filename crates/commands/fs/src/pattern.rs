//! Deterministic test data that does not compress or repeat, and can be regenerated at any offset.

/// Returns `len` bytes, starting at `offset`, of the pseudo-random stream that `key` selects.
pub(crate) fn pattern_bytes(key: u64, offset: u64, len: usize) -> Vec<u8> {
    let skipped = (offset % 8) as usize;
    let mut bytes = vec![0; (skipped + len).next_multiple_of(8)];
    let first = splitmix64(key).wrapping_add(offset / 8);
    for (word, step) in bytes.chunks_exact_mut(8).zip(0..) {
        // No byte is zero, so a hole is never mistaken for data.
        let value = splitmix64(first.wrapping_add(step)) | 0x0101_0101_0101_0101;
        word.copy_from_slice(&value.to_le_bytes());
    }
    bytes.drain(..skipped);
    bytes.truncate(len);
    bytes
}

/// The offset of the first byte at which `expected` and `actual` differ, or at which one ends.
pub(crate) fn first_difference(expected: &[u8], actual: &[u8]) -> Option<usize> {
    let common = || expected.iter().zip(actual).take_while(|(left, right)| left == right).count();
    (expected != actual).then(common)
}

/// SplitMix64's output for `counter`.
pub(crate) fn splitmix64(counter: u64) -> u64 {
    let word = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_depend_only_on_key_and_offset_and_differ_between_keys() {
        assert_eq!(pattern_bytes(7, 13, 21), pattern_bytes(7, 0, 64)[13..34]);
        assert_ne!(pattern_bytes(7, 8, 8), pattern_bytes(8, 0, 8));
    }
}
