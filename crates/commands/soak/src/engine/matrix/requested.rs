//! Maps the user's options to the matrix tests that they ask for. A test that cannot run is
//! could-not-run if the user asked for it, and otherwise only skipped.

use globset::GlobMatcher;

use super::{TESTS, TestOption};
use crate::options::EdgeCaseTestOptions;

/// A command-line option, and the matrix tests of which at least one must run to satisfy it.
pub(super) struct RequestedTests {
    pub(super) option: String,
    pub(super) tests: Vec<&'static str>,
}

/// Lists the tests that `options` ask for. `include` holds a matcher for each `--include` glob.
pub(super) fn requested_tests(
    options: &EdgeCaseTestOptions,
    include: &[GlobMatcher],
) -> Vec<RequestedTests> {
    let mut requests = Vec::new();
    let mut request = |option: &str, wants: &dyn Fn(&str, u8, TestOption) -> bool| {
        let tests = TESTS.iter().filter(|&&(name, tier, switch, _)| wants(name, tier, switch));
        let tests = tests.map(|&(name, ..)| name).collect();
        requests.push(RequestedTests { option: option.to_owned(), tests });
    };
    if options.boundaries {
        request("-B", &|_, _, switch| switch == TestOption::Boundaries);
    }
    if options.risky {
        request("-Z", &|_, tier, _| tier == 3);
    }
    if options.write_past_end {
        request("--write-past-end", &|name, _, _| name == "past-end-write");
    }
    for (test, _, switch, _) in TESTS {
        if options.scsi && switch == TestOption::Scsi {
            request("-X", &|name, _, _| name == test);
        }
    }
    for (glob, matcher) in options.include.iter().zip(include) {
        request(&format!("--include {glob}"), &|name, _, _| matcher.is_match(name));
    }
    requests
}
