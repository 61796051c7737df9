//! Writes the lint's findings as SARIF 2.1.0, which code review sites can display.

use std::path::Path;

use brownout_base::Status;
use brownout_sys::AtPath;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};

use super::finding::{LintFinding, LintRule};
use crate::Error;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// A SARIF message. Brackets and braces are escaped, because SARIF reads them as links and
/// placeholders.
fn message(text: &str) -> Value {
    json!({ "text": text.replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}") })
}

fn result(finding: &LintFinding) -> Value {
    let scheme = if finding.path.is_absolute() { "file://" } else { "" };
    let uri =
        format!("{scheme}{}", percent_encode(finding.path.as_os_str().as_encoded_bytes(), ESCAPED));
    let LintFinding { start, end, .. } = finding;
    let region = json!({ "startLine": start.line, "startColumn": start.column + 1, "endLine": end.line, "endColumn": end.column + 1 });
    json!({
        "ruleId": finding.rule.name(),
        "level": if finding.rule.status() == Status::Fail { "error" } else { "warning" },
        "message": message(&format!("{}. Help: {}", finding.message, finding.help)),
        "locations": [{ "physicalLocation": { "artifactLocation": { "uri": uri }, "region": region } }],
    })
}

/// Writes `findings` to `path`. `errors` are the reasons why some or all files were not linted.
pub(super) fn write(path: &Path, findings: &[LintFinding], errors: &[String]) -> Result<(), Error> {
    let rules =
        LintRule::CODE_RULES.into_iter().chain([LintRule::BadException, LintRule::UnusedException]);
    let rules: Vec<Value> = rules
        .map(|rule| json!({ "id": rule.name(), "shortDescription": message(rule.harm()) }))
        .collect();
    let notifications: Vec<Value> =
        errors.iter().map(|why| json!({ "level": "error", "message": message(why) })).collect();
    let log = json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": { "name": "brownout", "version": env!("CARGO_PKG_VERSION"), "rules": rules } },
            "invocations": [{ "executionSuccessful": errors.is_empty(), "toolExecutionNotifications": notifications }],
            "columnKind": "unicodeCodePoints",
            "results": findings.iter().map(result).collect::<Vec<Value>>(),
        }],
    });
    Ok(std::fs::write(path, format!("{log:#}\n")).at(path)?)
}
