//! Writes findings as SARIF 2.1.0, which code review sites can display.

use std::path::{Path, PathBuf};

use brownout_base::Status;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};

use crate::Error;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// The contents of a SARIF file.
#[derive(Debug, Default)]
pub struct SarifLog {
    /// The id and the description of each rule.
    pub rules: Vec<(&'static str, &'static str)>,
    /// The findings.
    pub results: Vec<SarifResult>,
    /// The reasons why the results may be incomplete.
    pub errors: Vec<String>,
}

/// One finding.
#[derive(Debug)]
pub struct SarifResult {
    /// The id of the rule that the code breaks.
    pub rule: &'static str,
    /// A failure is an error, an expected failure is a suppressed error, and the rest are warnings.
    pub status: Status,
    /// What is wrong, and how to fix it.
    pub message: String,
    /// The source file, if it is known. It should be relative to the project.
    pub path: Option<PathBuf>,
    /// The place in that file.
    pub region: Option<SarifRegion>,
    /// A text that identifies the finding even after its line has moved.
    pub fingerprint: Option<String>,
}

/// A part of a source file. Lines and columns count from 1, and columns count characters.
#[derive(Clone, Copy, Debug)]
pub enum SarifRegion {
    /// A whole line.
    Line(usize),
    /// The text between two positions.
    Span {
        /// The line and column of the first character.
        start: (usize, usize),
        /// The line and column after the last character.
        end: (usize, usize),
    },
}

/// A SARIF message. Brackets and braces are escaped, because SARIF reads them as links and
/// placeholders.
fn message(text: &str) -> Value {
    json!({ "text": text.replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}") })
}

impl SarifResult {
    fn to_json(&self) -> Value {
        let is_error = matches!(self.status, Status::Fail | Status::Expected);
        let mut result = json!({
            "ruleId": self.rule,
            "level": if is_error { "error" } else { "warning" },
            "message": message(&self.message),
        });
        if let Some(path) = &self.path {
            let scheme = if path.is_absolute() { "file://" } else { "" };
            let encoded = percent_encode(path.as_os_str().as_encoded_bytes(), ESCAPED);
            let mut location =
                json!({ "artifactLocation": { "uri": format!("{scheme}{encoded}") } });
            match self.region {
                Some(SarifRegion::Line(line)) => location["region"] = json!({ "startLine": line }),
                Some(SarifRegion::Span { start, end }) => {
                    location["region"] = json!({ "startLine": start.0, "startColumn": start.1, "endLine": end.0, "endColumn": end.1 })
                }
                None => {}
            }
            result["locations"] = json!([{ "physicalLocation": location }]);
        }
        if let Some(fingerprint) = &self.fingerprint {
            result["partialFingerprints"] = json!({ "brownoutCheckId/v1": fingerprint });
        }
        if self.status == Status::Expected {
            result["suppressions"] = json!([{ "kind": "external" }]);
        }
        result
    }
}

impl SarifLog {
    /// Writes the log to `path`.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        let rule =
            |&(id, text): &(&str, &str)| json!({ "id": id, "shortDescription": message(text) });
        let rules: Vec<Value> = self.rules.iter().map(rule).collect();
        let notification = |why: &String| json!({ "level": "error", "message": message(why) });
        let notifications: Vec<Value> = self.errors.iter().map(notification).collect();
        let log = json!({
            "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
            "version": "2.1.0",
            "runs": [{
                "tool": { "driver": { "name": "brownout", "version": env!("CARGO_PKG_VERSION"), "rules": rules } },
                "invocations": [{ "executionSuccessful": self.errors.is_empty(), "toolExecutionNotifications": notifications }],
                "columnKind": "unicodeCodePoints",
                "results": self.results.iter().map(SarifResult::to_json).collect::<Vec<Value>>(),
            }],
        });
        std::fs::write(path, format!("{log:#}\n")).map_err(Error::writing(path))
    }
}
