//! The findings as SARIF 2.1.0, which code review sites read.

use std::path::Path;

use brownout_base::Status;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};

use super::finding::{Finding, Rule};
use crate::Error;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// Brackets would make a link of a message's words, and braces a placeholder.
fn message(text: &str) -> Value {
    json!({ "text": text.replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}") })
}

fn result(finding: &Finding) -> Value {
    let scheme = if finding.path.is_absolute() { "file://" } else { "" };
    let uri =
        format!("{scheme}{}", percent_encode(finding.path.as_os_str().as_encoded_bytes(), ESCAPED));
    let Finding { start, end, .. } = finding;
    let region = json!({ "startLine": start.line, "startColumn": start.column + 1, "endLine": end.line, "endColumn": end.column + 1 });
    json!({
        "ruleId": finding.rule.name(),
        "level": if finding.rule.status() == Status::Fail { "error" } else { "warning" },
        "message": message(&format!("{}. Help: {}", finding.message, finding.help)),
        "locations": [{ "physicalLocation": { "artifactLocation": { "uri": uri }, "region": region } }],
    })
}

/// `troubles` say why some files, or all, were not judged.
pub(super) fn write(path: &Path, findings: &[Finding], troubles: &[String]) -> Result<(), Error> {
    let rules = Rule::OF_CODE.into_iter().chain([Rule::BadException, Rule::UnusedException]);
    let rules: Vec<Value> = rules
        .map(|rule| json!({ "id": rule.name(), "shortDescription": message(rule.harm()) }))
        .collect();
    let notifications: Vec<Value> =
        troubles.iter().map(|why| json!({ "level": "error", "message": message(why) })).collect();
    let log = json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": { "name": "brownout", "version": env!("CARGO_PKG_VERSION"), "rules": rules } },
            "invocations": [{ "executionSuccessful": troubles.is_empty(), "toolExecutionNotifications": notifications }],
            "columnKind": "unicodeCodePoints",
            "results": findings.iter().map(result).collect::<Vec<Value>>(),
        }],
    });
    std::fs::write(path, format!("{log:#}\n")).map_err(Error::at(path))
}
