//! A run's events, gathered up for the reporters that write one file.

use std::collections::BTreeMap;
use std::path::Path;

use crate::event::{Check, Event, Start};
use crate::verdict::{Status, Verdict};

pub(crate) struct Report<'a> {
    pub(crate) start: &'a Start,
    pub(crate) verdict: Verdict,
    pub(crate) checks: Vec<Check>,
    pub(crate) notes: Vec<(&'a str, &'a str)>,
    pub(crate) counts: BTreeMap<&'a str, u64>,
    pub(crate) evidence: Option<&'a Path>,
}

impl<'a> Report<'a> {
    /// Until `events` say that the run finished, it is one that could not run.
    pub(crate) fn new(start: &'a Start, events: &'a [Event], evidence: Option<&'a Path>) -> Self {
        let (mut checks, mut notes, mut counts) = (Vec::new(), Vec::new(), BTreeMap::new());
        for event in events {
            match event {
                Event::Check(check) => checks.push(check.clone()),
                Event::Note { label, text } => notes.push((label.as_str(), text.as_str())),
                Event::Count { name, value } => {
                    let sum: &mut u64 = counts.entry(name.as_str()).or_default();
                    *sum = sum.saturating_add(*value);
                }
                Event::Started(_) | Event::Finished { .. } => {}
            }
        }
        checks.extend((!matches!(events.last(), Some(Event::Finished { .. }))).then(unfinished));
        let verdict = Verdict::of(checks.iter().map(|check| check.status), start.deny_warnings);
        Self { start, verdict, checks, notes, counts, evidence }
    }
}

/// What stands for the missing end of a run.
pub(crate) fn unfinished() -> Check {
    Check::new(
        "run/unfinished",
        Status::CouldNotRun,
        "the run has not finished: it is still going, or it was killed. Run it again",
    )
}

/// The verdict of the checks among `events`.
pub(crate) fn verdict_of(start: &Start, events: &[Event]) -> Verdict {
    let statuses = events.iter().filter_map(|event| {
        if let Event::Check(check) = event { Some(check.status) } else { None }
    });
    Verdict::of(statuses, start.deny_warnings)
}
