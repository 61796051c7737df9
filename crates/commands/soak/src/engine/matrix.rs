//! The invariant matrix: named edge cases that are tried again and again, the least risky first.
//!
//! Tier 1 sends only valid requests. Tier 2 sends invalid ones that any client might. Tier 3 sends
//! what the target never offered.

mod bounds;
mod features;
mod lengths;
mod lifecycle;
mod probe;
mod requests;
mod scsi;

use std::collections::BTreeMap;
use std::time::Duration;

use brownout_base::{Check, Status, counted};
use globset::{GlobBuilder, GlobMatcher};

pub(super) use self::features::try_flush;
use self::probe::Probe;
use self::requests::Request;
use super::desk::Desk;
use super::lane::Lane;
use super::{Halt, Step};
use crate::Error;
use crate::message::Message;
use crate::options::Plan;

const PASS_EVERY: Duration = Duration::from_secs(3);
/// The matrix takes no more than this part of its lane's time.
const ONE_PART_IN: u32 = 20;
/// Where no clock may decide, a pass comes after this many requests.
const SEQUENTIAL_PASS_EVERY: u64 = 20_000;

const SKIPPED_BY_QUIRK: &str = "a quirk skips the command";

/// How one test ended.
enum Outcome {
    Held,
    /// It cannot be tried here, for this reason.
    Skipped(&'static str),
    Failed(String),
}

/// What a test needs to have been asked for.
#[derive(Clone, Copy, PartialEq)]
enum Gate {
    Open,
    Boundaries,
    Scsi,
}

type Body = fn(&mut Probe<'_, '_>) -> Step<Outcome>;

/// Their names, tiers, gates and bodies, in the order in which they run.
const TESTS: [(&str, u8, Gate, Body); 33] = [
    ("advertised", 1, Gate::Open, features::advertised),
    ("last-sector", 1, Gate::Open, bounds::last_sector),
    ("geometry-stable", 1, Gate::Open, lifecycle::geometry),
    ("transfer-sizes", 1, Gate::Open, lengths::ladder),
    ("discard", 1, Gate::Open, features::discard),
    ("zero", 1, Gate::Open, features::zero),
    ("zero-data", 1, Gate::Open, features::zero_data),
    ("read-ahead", 1, Gate::Open, lengths::read_ahead),
    ("neighbours", 1, Gate::Open, lengths::neighbours),
    ("aliases", 1, Gate::Open, bounds::aliases),
    ("reopen", 1, Gate::Open, lifecycle::reopen),
    ("boundary-4g", 1, Gate::Boundaries, bounds::boundary::<0>),
    ("boundary-2t", 1, Gate::Boundaries, bounds::boundary::<1>),
    ("scsi-inquiry", 1, Gate::Scsi, scsi::inquiry),
    ("scsi-ready", 1, Gate::Scsi, scsi::ready),
    ("scsi-capacity", 1, Gate::Scsi, scsi::capacity),
    ("scsi-read", 1, Gate::Scsi, scsi::read),
    ("past-end", 2, Gate::Open, bounds::past_end),
    ("straddle", 2, Gate::Open, bounds::straddle),
    ("past-end-write", 2, Gate::Open, bounds::past_end_write),
    ("high-word", 2, Gate::Open, bounds::high_word),
    ("zero-length", 2, Gate::Open, lengths::zero_length),
    ("unaligned-length", 2, Gate::Open, lengths::unaligned_length),
    ("unaligned-offset", 2, Gate::Open, lengths::unaligned_offset),
    ("maxxfer-over", 2, Gate::Open, lengths::over_the_limit),
    ("bad-unit", 2, Gate::Open, lifecycle::bad_unit),
    ("scsi-short-buffer", 2, Gate::Scsi, scsi::short_buffer),
    ("scsi-bad-field", 2, Gate::Scsi, scsi::bad_field),
    ("scsi-bad-opcode", 2, Gate::Scsi, scsi::bad_opcode),
    ("offset-overflow", 3, Gate::Open, bounds::overflow),
    ("past-end-blank", 3, Gate::Open, bounds::past_end_blank),
    ("unadvertised", 3, Gate::Open, features::unadvertised),
    ("random-cmd", 3, Gate::Open, features::unknown_command),
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    TESTS.iter().map(|&(name, ..)| name)
}

struct Entry {
    name: &'static str,
    tier: u8,
    body: Body,
    times_held: u64,
    /// Whether it is not to be tried again.
    is_over: bool,
}

pub(super) struct Matrix {
    entries: Vec<Entry>,
    requests: Vec<Request>,
    /// The reason for each test that cannot run, other than those that the user left out.
    untried: BTreeMap<&'static str, &'static str>,
    passes: u64,
    next_time: Duration,
    next_request: u64,
}

fn matchers(globs: &[String]) -> Result<Vec<GlobMatcher>, Error> {
    let matcher = |text: &String| {
        let glob = GlobBuilder::new(text.strip_prefix("matrix/").unwrap_or(text))
            .case_insensitive(true)
            .build()
            .map_err(|error| Error::Glob(error.to_string()))?;
        let matcher = Some(glob.compile_matcher())
            .filter(|matcher| names().any(|name| matcher.is_match(name)));
        matcher.ok_or_else(|| {
            Error::Glob(format!(
                "{text:?} matches none of {}",
                names().collect::<Vec<&str>>().join(", ")
            ))
        })
    };
    globs.iter().map(matcher).collect()
}

impl Matrix {
    /// The tests that the options and the quirks leave.
    pub(super) fn new(lane: &Lane<'_>) -> Result<Self, Error> {
        let (desk, probes) = (lane.world.desk, &lane.world.desk.plan.probes);
        let (include, exclude) = (matchers(&probes.include)?, matchers(&probes.exclude)?);
        let (mut entries, mut untried) = (Vec::new(), BTreeMap::new());
        for (name, tier, gate, body) in TESTS {
            let is_among =
                |matchers: &[GlobMatcher]| matchers.iter().any(|matcher| matcher.is_match(name));
            let quirk = desk
                .effects()
                .skips_test(name, tier)
                .or(desk.effects().skips("scsi").filter(|_| gate == Gate::Scsi));
            let missing_option = match gate {
                Gate::Boundaries if !probes.boundaries => Some("needs -B"),
                Gate::Scsi if !probes.scsi => Some("needs -X"),
                _ => (tier == 3 && !probes.risky).then_some("needs -Z"),
            };
            let id = format!("matrix/{name}");
            if is_among(&exclude) || !(include.is_empty() || is_among(&include)) {
                desk.skip(id, "not selected");
            } else if let Some(reason) = missing_option {
                untried.insert(name, reason);
            } else if let Some(quirk) = quirk {
                desk.skip(id, format!("quirk {quirk}"));
            } else {
                entries.push(Entry { name, tier, body, times_held: 0, is_over: false });
            }
        }
        features::take_on_trust(lane);
        let requests = requests::of(probes, &include);
        Ok(Self {
            entries,
            requests,
            untried,
            passes: 0,
            next_time: Duration::ZERO,
            next_request: 0,
        })
    }

    pub(super) fn is_due(&self, plan: &Plan, issued: u64, now: Duration) -> bool {
        if plan.is_sequential() { issued >= self.next_request } else { now >= self.next_time }
    }

    /// Tries each test once. The lane is idle, and has issued `issued` random requests. Other lanes go on.
    pub(super) fn pass(&mut self, lane: &mut Lane<'_>, issued: u64) -> Step {
        let (desk, activity) = (lane.world.desk, lane.activity);
        let began = desk.journals.now();
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_over) {
            lane.activity = entry.name;
            let mut probe = Probe::new(lane, entry.name, entry.tier, self.passes);
            let (outcome, has_hung_up) = ((entry.body)(&mut probe), probe.finish());
            let (outcome, id) = (outcome?, format!("matrix/{}", entry.name));
            if self.passes == 0 && entry.tier > 1 {
                desk.outlet.tell(&Message::Survived(entry.name.to_owned()));
            }
            entry.is_over = has_hung_up || !matches!(outcome, Outcome::Held);
            match outcome {
                Outcome::Held => entry.times_held += 1,
                Outcome::Skipped(_) if entry.times_held > 0 => {}
                Outcome::Skipped(SKIPPED_BY_QUIRK) => desk.skip(id, SKIPPED_BY_QUIRK),
                Outcome::Skipped(reason) => {
                    self.untried.insert(entry.name, reason);
                }
                Outcome::Failed(message) => {
                    desk.find(Check::new(id, Status::Fail, message), None);
                }
            }
            if desk.must_stop() {
                return Err(Halt::Failed);
            }
        }
        self.report_unmet_requests(desk);
        let now = desk.journals.now();
        (lane.activity, self.passes) = (activity, self.passes + 1);
        (self.next_time, self.next_request) =
            (now + PASS_EVERY.max((now - began) * ONE_PART_IN), issued + SEQUENTIAL_PASS_EVERY);
        Ok(())
    }

    /// Reports the tests of each option that had no effect. It does so after the first pass, so
    /// that the user need not wait for the end of a long run.
    fn report_unmet_requests(&mut self, desk: &Desk) {
        let has_run = |name: &&str| {
            self.entries.iter().any(|entry| entry.name == *name) && !self.untried.contains_key(name)
        };
        let mut requests = std::mem::take(&mut self.requests);
        requests.retain(|request| !request.tests.iter().any(has_run));
        for Request { option, tests } in requests {
            for name in tests {
                if let Some(reason) = self.untried.remove(name) {
                    desk.cannot_run(&format!("matrix/{name}"), &option, reason);
                }
            }
        }
    }

    pub(super) fn report(&self, desk: &Desk) {
        for (name, reason) in &self.untried {
            desk.skip(format!("matrix/{name}"), reason);
        }
        let mut held = 0;
        for Entry { name, times_held, .. } in
            self.entries.iter().filter(|entry| entry.times_held > 0)
        {
            let id = format!("matrix/{name}");
            if !desk.has_found(&id) {
                let check = Check::new(
                    id,
                    Status::Pass,
                    format!("{name} held {}", counted(*times_held, "time")),
                );
                desk.check(Check { quiet: !desk.plan.is_verbose, ..check });
                held += 1;
            }
        }
        desk.count("matrix_passes_count", self.passes);
        desk.note(
            "matrix",
            format!("{} held, over {}", counted(held, "test"), counted(self.passes, "round")),
        );
    }
}
