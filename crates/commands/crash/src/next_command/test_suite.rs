//! Recognises a command that runs a test suite, which is a job for `brownout audit`.

use std::ffi::OsString;

/// Programs and Python modules that only run tests.
const TEST_RUNNERS: [&str; 13] = [
    "pytest",
    "py.test",
    "unittest",
    "tox",
    "nox",
    "jest",
    "vitest",
    "mocha",
    "ctest",
    "rspec",
    "prove",
    "phpunit",
    "gotestsum",
];
/// Tools that run tests when they are given one of [`TEST_VERBS`].
const BUILD_TOOLS: [&str; 16] = [
    "cargo", "go", "npm", "yarn", "pnpm", "bun", "deno", "node", "mvn", "mvnw", "gradle",
    "gradlew", "make", "meson", "dotnet", "mix",
];
const TEST_VERBS: [&str; 3] = ["test", "nextest", "--test"];

/// Whether `command` runs a test suite, perhaps through a wrapper such as `uv run` or `sh -c`.
pub fn is_test_suite(command: &[OsString]) -> bool {
    let words = command.iter().filter_map(|word| word.to_str()).flat_map(str::split_whitespace);
    let mut tool = None;
    for word in words {
        let name = word.rsplit('/').next().unwrap_or(word);
        match (tool, word) {
            _ if TEST_RUNNERS.contains(&name) => return true,
            (Some("make"), "check") | (Some("mvn" | "mvnw"), "verify") => return true,
            // These start the user's own program, whose arguments may be any words.
            (Some("cargo" | "go"), "run") => return false,
            (Some("node"), _) if !word.starts_with('-') => return false,
            (Some(_), _) if TEST_VERBS.contains(&word) => return true,
            (None, _) if BUILD_TOOLS.contains(&name) => tool = Some(name),
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_suite_is_told_from_a_program_whose_argument_is_test() {
        for line in ["pytest -x", "uv run python -m pytest", "cargo +beta test", "./gradlew test"] {
            assert!(is_test_suite(&[line.into()]), "{line}");
        }
        for line in ["./app test", "cargo run -- test", "node app.js test", "npm start"] {
            assert!(!is_test_suite(&[line.into()]), "{line}");
        }
    }
}
