//! Converts the lint's findings to SARIF.

use std::path::Path;

use brownout_report::{SarifLog, SarifRegion, SarifResult};

use super::finding::{LintFinding, LintRule};
use crate::Error;

fn result(finding: &LintFinding) -> SarifResult {
    let [start, end] = [finding.start, finding.end].map(|at| (at.line, at.column + 1));
    SarifResult {
        rule: finding.rule.name(),
        status: finding.rule.status(),
        message: format!("{}. Help: {}", finding.message, finding.help),
        path: Some(finding.path.clone()),
        region: Some(SarifRegion::Span { start, end }),
        fingerprint: None,
    }
}

/// Writes `findings` to `path`. `errors` are the reasons why some or all files were not linted.
pub(super) fn write(path: &Path, findings: &[LintFinding], errors: &[String]) -> Result<(), Error> {
    let rules =
        LintRule::CODE_RULES.into_iter().chain([LintRule::BadException, LintRule::UnusedException]);
    let log = SarifLog {
        rules: rules.map(|rule| (rule.name(), rule.harm())).collect(),
        results: findings.iter().map(result).collect(),
        errors: errors.to_vec(),
    };
    Ok(log.write(path)?)
}
