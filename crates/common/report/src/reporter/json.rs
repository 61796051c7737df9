//! The `--json` report. Fields may be added to this format, but none is ever removed or changed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use brownout_base::{Status, Verdict};
use serde::ser::{Error as _, SerializeSeq};
use serde::{Serialize, Serializer};

use crate::event_log::RunReport;

pub(crate) const SCHEMA: &str = "brownout.report/1";

/// The top-level object of a JSON report.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct JsonReport<'a> {
    /// `brownout.report/1`.
    schema: &'static str,
    /// The subcommand. For stored evidence or merged shards, the subcommand of the original run.
    command: &'a str,
    verdict: Verdict,
    /// The run's seed, or null if the command uses none.
    seed: Option<u64>,
    #[cfg_attr(test, schemars(with = "Vec<JsonCheck<'a>>"))]
    checks: StreamedChecks<'a>,
    /// Measured numbers. Each name ends in `_count`, `_bytes` or `_ns`. A number that was not
    /// measured is absent.
    counts: &'a BTreeMap<String, u64>,
    notes: Vec<JsonNote<'a>>,
    /// The versions of brownout and of the kernel that it ran on.
    identities: &'a BTreeMap<String, String>,
    /// The evidence directory, if the run kept one.
    evidence: Option<Cow<'a, str>>,
}

/// One check in a JSON report.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct JsonCheck<'a> {
    /// The check's identifier, which is stable across runs and releases.
    id: &'a str,
    status: Status,
    /// Text for people. The wording of the message, excerpt and notes may change between releases.
    message: &'a str,
    excerpt: &'a [String],
    notes: Vec<JsonNote<'a>>,
    /// The finding number that `brownout replay` accepts.
    finding: Option<u32>,
    /// The command that replays the finding.
    reproduce: Option<String>,
    /// A C program that reproduces the failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    program: Option<&'a str>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct JsonNote<'a> {
    label: &'a str,
    text: &'a str,
}

/// Serializes a report's checks one at a time, so that they need not all be in memory.
struct StreamedChecks<'a>(&'a RunReport<'a>);

impl Serialize for StreamedChecks<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        let written = self.0.for_each_check(|check| {
            let entry = JsonCheck {
                id: &check.id,
                status: check.status,
                message: &check.message,
                excerpt: &check.detail.excerpt,
                notes: notes(&check.detail.notes),
                finding: check.finding,
                reproduce: super::replay_command(&check, self.0.evidence),
                program: check.detail.program.as_deref(),
            };
            list.serialize_element(&entry).map_err(|error| io::Error::other(error.to_string()))
        });
        written.map_err(S::Error::custom).and_then(|()| list.end())
    }
}

fn notes(notes: &[(String, String)]) -> Vec<JsonNote<'_>> {
    notes.iter().map(|(label, text)| JsonNote { label, text }).collect()
}

pub(crate) fn render(report: &RunReport<'_>, out: &mut dyn Write) -> io::Result<()> {
    let document = JsonReport {
        schema: SCHEMA,
        command: &report.header.command,
        verdict: report.verdict(),
        seed: report.header.seed,
        checks: StreamedChecks(report),
        counts: &report.log.counts,
        notes: notes(&report.log.notes),
        identities: &report.header.identities,
        evidence: report.evidence.map(|dir| dir.to_string_lossy()),
    };
    // The serializer makes many tiny writes, which are too slow through a trait object.
    let mut out = BufWriter::new(out);
    serde_json::to_writer_pretty(&mut out, &document)?;
    out.write_all(b"\n").and_then(|()| out.flush())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::assert_schema_published::<JsonReport<'_>>(
            "report",
            "brownout.report/1: the file of --json",
        );
    }
}
