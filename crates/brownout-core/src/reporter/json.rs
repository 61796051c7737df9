//! `--json`. Fields may be added to this format, and none is ever removed or changed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;

use serde::Serialize;

use crate::report::Report;
use crate::{Status, Verdict};

pub(crate) const SCHEMA: &str = "brownout.report/1";

#[derive(Serialize)]
struct Document<'a> {
    schema: &'static str,
    command: &'a str,
    verdict: Verdict,
    seed: Option<u64>,
    checks: Vec<Entry<'a>>,
    counts: &'a BTreeMap<&'a str, u64>,
    notes: Vec<Note<'a>>,
    identities: &'a BTreeMap<String, String>,
    evidence: Option<Cow<'a, str>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    id: &'a str,
    status: Status,
    message: &'a str,
    excerpt: &'a [String],
    notes: Vec<Note<'a>>,
    finding: Option<u32>,
    reproduce: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    program: Option<&'a str>,
}

#[derive(Serialize)]
struct Note<'a> {
    label: &'a str,
    text: &'a str,
}

pub(crate) fn render(report: &Report<'_>) -> io::Result<String> {
    let checks = report.checks.iter().map(|check| Entry {
        id: &check.id,
        status: check.status,
        message: &check.message,
        excerpt: &check.detail.excerpt,
        notes: check.detail.notes.iter().map(|(label, text)| Note { label, text }).collect(),
        finding: check.finding,
        reproduce: super::reproduce(check, report.evidence),
        program: check.detail.program.as_deref(),
    });
    let document = Document {
        schema: SCHEMA,
        command: &report.start.command,
        verdict: report.verdict,
        seed: report.start.seed,
        checks: checks.collect(),
        counts: &report.counts,
        notes: report.notes.iter().map(|&(label, text)| Note { label, text }).collect(),
        identities: &report.start.identities,
        evidence: report.evidence.map(|dir| dir.to_string_lossy()),
    };
    Ok(serde_json::to_string_pretty(&document)? + "\n")
}
