//! Decides how many of an operation's callers make it a kind of its own.
//!
//! The coverage floor grows with the number of kinds. An interpreted test can reach one call from
//! hundreds of lines, so the outer frames of a stack count only while they give few kinds.

use std::collections::{HashMap, HashSet};

use crate::similarity::SimilarityHash;
use crate::trace::{OpOrigin, StackFrame};

/// The number of native frames that always count.
const MAX_INNER_FRAMES: usize = 6;
/// The maximum number of kinds into which the outer frames split one call.
const MAX_CALLER_CHAINS: usize = 8;

/// The number of frames of `stack` that always count: its first native frames, or its first frame.
fn inner_len(stack: &[StackFrame]) -> usize {
    stack.iter().take(MAX_INNER_FRAMES).take_while(|frame| frame.is_native()).count().max(1)
}

fn hash_of(stack: &[StackFrame], len: usize) -> SimilarityHash {
    SimilarityHash::of(stack.iter().take(len).map(|frame| frame.address.as_str()))
}

/// For each origin, a hash of the frames that count.
pub(crate) fn caller_keys(origins: &[OpOrigin]) -> Vec<SimilarityHash> {
    let mut keys = Vec::new();
    let mut groups: HashMap<SimilarityHash, Vec<usize>> = HashMap::new();
    for (index, OpOrigin { stack, .. }) in origins.iter().enumerate() {
        keys.push(hash_of(stack, inner_len(stack)));
        groups.entry(keys[index]).or_default().push(index);
    }
    for group in groups.values() {
        let stacks = || group.iter().map(|&index| origins[index].stack.as_slice());
        let shortest = stacks().map(inner_len).max().unwrap_or(0);
        for len in shortest + 1..=stacks().map(<[_]>::len).max().unwrap_or(0) {
            let longer: Vec<SimilarityHash> = stacks().map(|stack| hash_of(stack, len)).collect();
            if longer.iter().collect::<HashSet<_>>().len() > MAX_CALLER_CHAINS {
                break;
            }
            for (&index, key) in group.iter().zip(longer) {
                keys[index] = key;
            }
        }
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of kinds when each of `tests` lines reaches `call` through two functions.
    fn kinds(call: &[&str], tests: u32) -> usize {
        let mut origins = Vec::new();
        for line in 0..tests {
            for caller in ["db.py:20", "db.py:30"] {
                let test = format!("test.py:{line}");
                let frame =
                    |address: &str| StackFrame { address: address.into(), ..StackFrame::default() };
                let stack = call.iter().copied().chain([caller, &test]).map(frame).collect();
                origins.push(OpOrigin { stack, ..OpOrigin::default() });
            }
        }
        caller_keys(&origins).into_iter().collect::<HashSet<_>>().len()
    }

    #[test]
    fn many_callers_do_not_multiply_the_kinds() {
        for call in [&["db.py:5"][..], &["libdb.so+0x10", "libdb.so+0x20"]] {
            assert_eq!(kinds(call, 4), 8);
            assert_eq!(kinds(call, 300), 2);
        }
    }
}
