//! `--json`. Fields may be added to this format, and none is ever removed or changed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use brownout_base::{Status, Verdict};
use serde::ser::{Error as _, SerializeSeq};
use serde::{Serialize, Serializer};

use crate::report::Report;

pub(crate) const SCHEMA: &str = "brownout.report/1";

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Document<'a> {
    /// `brownout.report/1`.
    schema: &'static str,
    /// The subcommand. A report of evidence, or of merged shards, has that of their run.
    command: &'a str,
    verdict: Verdict,
    /// Null if the command uses none.
    seed: Option<u64>,
    #[cfg_attr(test, schemars(with = "Vec<Entry<'a>>"))]
    checks: Entries<'a>,
    /// Each name ends in `_count`, `_bytes` or `_ns`. What was not measured is absent.
    counts: &'a BTreeMap<String, u64>,
    notes: Vec<Note<'a>>,
    /// The versions of brownout and of the kernel that it ran on.
    identities: &'a BTreeMap<String, String>,
    /// The directory, if the run kept one.
    evidence: Option<Cow<'a, str>>,
}

/// One thing that was judged.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Entry<'a> {
    /// It stays the same across runs and releases.
    id: &'a str,
    status: Status,
    /// For people, as the excerpt and the notes are. Their words may change.
    message: &'a str,
    excerpt: &'a [String],
    notes: Vec<Note<'a>>,
    /// The number that `brownout replay` knows it by.
    finding: Option<u32>,
    /// The command that replays it.
    reproduce: Option<String>,
    /// A C program that shows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    program: Option<&'a str>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::require_published::<Document<'_>>(
            "report",
            "brownout.report/1: the file of --json",
        );
    }
}
