//! A run's events, gathered up for the reporters that write one file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use brownout_base::{Check, Figure, Status, Verdict};

use crate::event::{Event, Start};

/// A run can have a million checks. Past this many bytes they wait in a temporary file.
const MOST_HELD_BYTES: usize = 16 << 20;

/// All events after the first, as lines of JSON, and what they add up to.
#[derive(Default)]
pub(crate) struct Log {
    /// The earlier lines, and how many bytes they take.
    spilled: Option<(File, u64)>,
    held: Vec<u8>,
    pub(crate) notes: Vec<(String, String)>,
    pub(crate) figures: Vec<Figure>,
    pub(crate) counts: BTreeMap<String, u64>,
    pub(crate) statuses: BTreeMap<Status, u64>,
    /// How many checks can be replayed.
    pub(crate) findings: u32,
}

impl Log {
    /// Adds `event`, and returns its line.
    pub(crate) fn push(&mut self, event: &Event) -> &[u8] {
        match event {
            Event::Check(check) => {
                *self.statuses.entry(check.status).or_default() += 1;
                self.findings += u32::from(check.finding.is_some());
            }
            Event::Note { label, text } => self.notes.push((label.clone(), text.clone())),
            Event::Figure(figure) => self.figures.push(figure.clone()),
            Event::Count { name, value } => {
                let sum = self.counts.entry(name.clone()).or_default();
                *sum = sum.saturating_add(*value);
            }
            _ => {}
        }
        if self.held.len() > MOST_HELD_BYTES && self.spill().is_ok() {
            self.held.clear();
        }
        let start = self.held.len();
        self.held.extend(event.line());
        &self.held[start..]
    }

    /// Lines that cannot be spilled stay in memory.
    fn spill(&mut self) -> io::Result<()> {
        let (file, len) = match &mut self.spilled {
            Some(spilled) => spilled,
            none => none.insert((tempfile::tempfile()?, 0)),
        };
        file.write_all_at(&self.held, *len)?;
        *len += self.held.len() as u64;
        Ok(())
    }

    pub(crate) fn text(&self) -> io::Result<Box<dyn BufRead + '_>> {
        let Some((file, len)) = &self.spilled else { return Ok(Box::new(&self.held[..])) };
        let mut file = file;
        file.rewind()?;
        Ok(Box::new(BufReader::with_capacity(1 << 16, file.take(*len)).chain(&self.held[..])))
    }

    pub(crate) fn events(&self) -> io::Result<impl Iterator<Item = io::Result<Event>>> {
        Ok(self.text()?.lines().map(|line| Event::parse(&line?).map_err(io::Error::from)))
    }

    pub(crate) fn has(&self, status: Status) -> bool {
        self.statuses.contains_key(&status)
    }

    pub(crate) fn verdict(&self, start: &Start) -> Verdict {
        Verdict::of(self.statuses.keys().copied(), start.deny_warnings)
    }
}

pub(crate) struct Report<'a> {
    pub(crate) start: &'a Start,
    pub(crate) log: &'a Log,
    pub(crate) evidence: Option<&'a Path>,
}

impl Report<'_> {
    pub(crate) fn verdict(&self) -> Verdict {
        self.log.verdict(self.start)
    }

    /// Gives each check to `take`, in order.
    pub(crate) fn each_check(
        &self,
        mut take: impl FnMut(Check) -> io::Result<()>,
    ) -> io::Result<()> {
        self.log.events()?.try_for_each(|event| match event? {
            Event::Check(check) => take(check),
            _ => Ok(()),
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_that_were_spilled_come_back_in_order_each_time() {
        let (mut log, long) = (Log::default(), "m".repeat(1 << 20));
        for number in 0..40 {
            log.push(&Event::Check(Check::new(number.to_string(), Status::Pass, &long)));
        }
        assert!(log.held.len() < MOST_HELD_BYTES);
        for _ in 0..2 {
            let ids = log.events().unwrap().map(|event| match event.unwrap() {
                Event::Check(check) => check.id,
                other => panic!("{other:?}"),
            });
            assert!(ids.eq((0..40).map(|number| number.to_string())));
        }
    }
}
