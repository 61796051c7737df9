//! `--json`. Fields may be added to this format, and none is ever removed or changed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use serde::ser::{Error as _, SerializeSeq};
use serde::{Serialize, Serializer};

use crate::report::Report;
use crate::{Status, Verdict};

pub(crate) const SCHEMA: &str = "brownout.report/1";

#[derive(Serialize)]
struct Document<'a> {
    schema: &'static str,
    command: &'a str,
    verdict: Verdict,
    seed: Option<u64>,
    checks: Entries<'a>,
    counts: &'a BTreeMap<String, u64>,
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

/// The checks of a report, which are written as they are read.
struct Entries<'a>(&'a Report<'a>);

impl Serialize for Entries<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        let written = self.0.each_check(|check| {
            let entry = Entry {
                id: &check.id,
                status: check.status,
                message: &check.message,
                excerpt: &check.detail.excerpt,
                notes: notes(&check.detail.notes),
                finding: check.finding,
                reproduce: super::reproduce(&check, self.0.evidence),
                program: check.detail.program.as_deref(),
            };
            list.serialize_element(&entry).map_err(|error| io::Error::other(error.to_string()))
        });
        written.map_err(S::Error::custom).and_then(|()| list.end())
    }
}

fn notes(notes: &[(String, String)]) -> Vec<Note<'_>> {
    notes.iter().map(|(label, text)| Note { label, text }).collect()
}

pub(crate) fn render(report: &Report<'_>, out: &mut dyn Write) -> io::Result<()> {
    let document = Document {
        schema: SCHEMA,
        command: &report.start.command,
        verdict: report.verdict(),
        seed: report.start.seed,
        checks: Entries(report),
        counts: &report.log.counts,
        notes: notes(&report.log.notes),
        identities: &report.start.identities,
        evidence: report.evidence.map(|dir| dir.to_string_lossy()),
    };
    // It is written a few bytes at a time, which is too slow through a trait object.
    let mut out = BufWriter::new(out);
    serde_json::to_writer_pretty(&mut out, &document)?;
    out.write_all(b"\n").and_then(|()| out.flush())
}
