//! Decides which skipped tests the user asked for. Those could not run; the rest do not apply.

use globset::GlobMatcher;

use super::{Gate, TESTS};
use crate::options::Probes;

/// An option, and tests of which at least one must run to satisfy it.
pub(super) struct Request {
    pub(super) option: String,
    pub(super) tests: Vec<&'static str>,
}

/// What `probes` ask for. `include` holds the matcher of each of its `--include` globs.
pub(super) fn of(probes: &Probes, include: &[GlobMatcher]) -> Vec<Request> {
    let mut requests = Vec::new();
    let mut request = |option: &str, wants: &dyn Fn(&str, u8, Gate) -> bool| {
        let tests = TESTS.iter().filter(|&&(name, tier, gate, _)| wants(name, tier, gate));
        let tests = tests.map(|&(name, ..)| name).collect();
        requests.push(Request { option: option.to_owned(), tests });
    };
    if probes.boundaries {
        request("-B", &|_, _, gate| gate == Gate::Boundaries);
    }
    if probes.risky {
        request("-Z", &|_, tier, _| tier == 3);
    }
    if probes.write_past_end {
        request("--write-past-end", &|name, _, _| name == "past-end-write");
    }
    for (test, ..) in TESTS.iter().filter(|&&(_, _, gate, _)| probes.scsi && gate == Gate::Scsi) {
        request("-X", &|name, _, _| name == *test);
    }
    for (glob, matcher) in probes.include.iter().zip(include) {
        request(&format!("--include {glob}"), &|name, _, _| matcher.is_match(name));
    }
    requests
}
