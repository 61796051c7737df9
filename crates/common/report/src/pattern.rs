//! Compiles regular expressions in which `^` and `$` match at the ends of each line.

use std::ops::Deref;
use std::sync::OnceLock;

use regex::{Regex, RegexBuilder};

/// Compiles a pattern that the user gave. A line may end in LF or CRLF.
pub fn line_regex(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern).multi_line(true).crlf(true).build()
}

/// Compiles one of brownout's own patterns. Panics if it is invalid.
#[allow(clippy::expect_used, reason = "the patterns are constants, apart from escaped names")]
pub fn compile_regex(pattern: &str) -> Regex {
    line_regex(pattern).expect("a valid pattern")
}

/// A constant pattern that is compiled when it is first used.
#[derive(Debug)]
pub struct LazyRegex(&'static str, OnceLock<Regex>);

impl LazyRegex {
    /// Stores `pattern` without compiling it.
    pub const fn new(pattern: &'static str) -> Self {
        Self(pattern, OnceLock::new())
    }
}

impl Deref for LazyRegex {
    type Target = Regex;

    fn deref(&self) -> &Regex {
        self.1.get_or_init(|| compile_regex(self.0))
    }
}
