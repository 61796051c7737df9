//! Tells apart the calls that have one native stack by the lines that a language runtime supplied.
//!
//! Each fault site costs a run, and the coverage floor requires every site. An interpreted test can
//! reach one native stack from hundreds of lines, so only the first few get sites of their own.

use std::collections::HashMap;

use super::frame::CodeOwner;
use super::{RawFrame, RawStack, mix};

/// The maximum numbers of lines, and of further chains of callers, for one native stack.
#[derive(Clone, Copy)]
pub(super) struct SiteLimits {
    lines: usize,
    chains: usize,
}

impl SiteLimits {
    /// For a call that the runtime makes itself, where only the line says how an error is handled.
    pub(super) const DIRECT: Self = Self { lines: 16, chains: 8 };
    /// For a call from a native library. Each line that uses one reaches dozens of its stacks.
    pub(super) const THROUGH_LIBRARY: Self = Self { lines: 3, chains: 0 };
}

/// The number of callers of a line that count.
const MAX_CALLERS: usize = 5;

/// The lines and callers that each native stack has been reached from, in one run.
#[derive(Default)]
pub(super) struct SiteTable(HashMap<u64, KnownSites>);

#[derive(Default)]
struct KnownSites {
    /// The hash of each line, and of that line with its first chain of callers.
    lines: Vec<(u64, u64)>,
    chains: Vec<u64>,
}

impl SiteTable {
    /// A hash of the place in the program that has `stack`. It is equal in another run that reaches
    /// the same places in the same order. Within the limits, the order does not matter.
    pub(super) fn site_hash(&mut self, stack: &RawStack, limits: SiteLimits) -> u64 {
        let mut frames = stack.frames.iter().filter_map(|frame| match frame {
            RawFrame::Runtime(frame) if frame.source.owner != CodeOwner::Runtime => {
                Some(frame.stable_hash)
            }
            _ => None,
        });
        let Some(line) = frames.next() else { return stack.hash() };
        let chain = frames.take(MAX_CALLERS).fold(mix(stack.hash(), line), mix);
        let known = self.0.entry(stack.hash()).or_default();
        match known.lines.iter().find(|(known, _)| *known == line) {
            Some(&(_, first)) if first == chain || known.chains.contains(&chain) => {}
            Some(&(_, first)) if known.chains.len() >= limits.chains => return first,
            Some(_) => known.chains.push(chain),
            None if known.lines.len() >= limits.lines => return stack.hash(),
            None => known.lines.push((line, chain)),
        }
        chain
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::stacks::runtime::RuntimeFrame;

    fn stack(dir: &str, lines: [u32; 2]) -> RawStack {
        let frame = |line| {
            let file = Some(format!("{dir}/app.py").into());
            RawFrame::Runtime(RuntimeFrame::new("f".into(), file, Some(line), CodeOwner::Project))
        };
        RawStack { frames: lines.map(frame).into(), native_hash: Some(7) }
    }

    #[test]
    fn lines_and_callers_have_their_own_sites_up_to_a_limit() {
        let (mut table, limits) = (SiteTable::default(), SiteLimits::DIRECT);
        let by_caller: HashSet<u64> =
            (0..500).map(|n| table.site_hash(&stack("/a", [1, n]), limits)).collect();
        assert_eq!(by_caller.len(), 1 + limits.chains);
        let by_line: HashSet<u64> =
            (1..500).map(|n| table.site_hash(&stack("/a", [n, 0]), limits)).collect();
        assert_eq!(by_line.len(), limits.lines + 1);
        let in_another_run = SiteTable::default().site_hash(&stack("/b", [1, 3]), limits);
        assert_eq!(in_another_run, table.site_hash(&stack("/a", [1, 3]), limits));
    }
}
