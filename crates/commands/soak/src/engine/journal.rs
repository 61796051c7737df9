//! What each lane has in flight, has lately done, and has done in all. Its size is fixed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::locked;
use crate::target::{Answer, Op, Request};

const KEPT: usize = 4096;
/// Four for each doubling, so a latency is known to within a quarter.
const BUCKETS: usize = 256;
pub(super) const CLASSES: [&str; 3] = ["read", "write", "other"];

#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) serial: u64,
    pub(super) lane: u16,
    pub(super) request: Request,
    /// Since the run's start.
    pub(super) began: Duration,
    /// Whether the target was asked to give it up.
    pub(super) is_aborted: bool,
    /// With how long it took.
    pub(super) answer: Option<(Answer, Duration)>,
}

impl Record {
    pub(super) fn touches(&self, place: &Range<u64>) -> bool {
        let Request { offset, len, .. } = self.request;
        offset < place.end && place.start < offset.saturating_add(len.into())
    }
}

#[derive(Clone, Debug)]
pub(super) struct Tally {
    pub(super) operations: u64,
    pub(super) moved_bytes: u64,
    pub(super) verified_bytes: u64,
    pub(super) aborts_asked: u64,
    pub(super) aborted: u64,
    latencies: [[u64; BUCKETS]; CLASSES.len()],
}

impl Tally {
    pub(super) const ZERO: Self = Self {
        operations: 0,
        moved_bytes: 0,
        verified_bytes: 0,
        aborts_asked: 0,
        aborted: 0,
        latencies: [[0; BUCKETS]; CLASSES.len()],
    };

    fn combine(&self, other: &Self, how: fn(u64, u64) -> u64) -> Self {
        let bucket = |class: usize, index: usize| {
            how(self.latencies[class][index], other.latencies[class][index])
        };
        Self {
            operations: how(self.operations, other.operations),
            moved_bytes: how(self.moved_bytes, other.moved_bytes),
            verified_bytes: how(self.verified_bytes, other.verified_bytes),
            aborts_asked: how(self.aborts_asked, other.aborts_asked),
            aborted: how(self.aborted, other.aborted),
            latencies: std::array::from_fn(|class| {
                std::array::from_fn(|index| bucket(class, index))
            }),
        }
    }

    pub(super) fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    /// A time that `percent` of the requests of `class` did not exceed, if there were any.
    pub(super) fn percentile(&self, class: usize, percent: u64) -> Option<Duration> {
        let buckets = &self.latencies[class];
        let (wanted, mut seen) = ((buckets.iter().sum::<u64>() * percent).div_ceil(100).max(1), 0);
        let index = buckets.iter().position(|count| {
            seen += count;
            seen >= wanted
        })?;
        Some(Duration::from_nanos((5 + index as u64 % 4) << (index / 4)))
    }
}

fn bucket(took: Duration) -> usize {
    let nanos = (took.as_nanos().min(1 << 60) as u64).max(4);
    let shift = nanos.ilog2() - 2;
    (shift * 4) as usize + (nanos >> shift) as usize % 4
}

pub(super) struct Journal {
    in_flight: Vec<Option<Record>>,
    past: VecDeque<Record>,
    pub(super) tally: Tally,
}

impl Journal {
    pub(super) fn begin(&mut self, tag: usize, record: Record) {
        self.in_flight[tag] = Some(record);
    }

    pub(super) fn abort(&mut self, tag: usize) {
        self.in_flight[tag].iter_mut().for_each(|record| record.is_aborted = true);
        self.tally.aborts_asked += 1;
    }

    pub(super) fn end(&mut self, tag: usize, answer: Answer, now: Duration) {
        let Some(record) = self.in_flight[tag].take() else { return };
        let took = now.saturating_sub(record.began);
        let class =
            [Op::Read, Op::Write].iter().position(|&op| op == record.request.op).unwrap_or(2);
        self.tally.operations += 1;
        self.tally.latencies[class][bucket(took)] += 1;
        match answer {
            Answer::Done(bytes) if class < 2 => self.tally.moved_bytes += bytes,
            Answer::Aborted => self.tally.aborted += 1,
            _ => {}
        }
        if self.past.len() == KEPT {
            self.past.pop_front();
        }
        self.past.push_back(Record { answer: Some((answer, took)), ..record });
    }
}

/// Those of all lanes.
pub(super) struct Journals {
    started: Instant,
    serial: AtomicU64,
    all: Mutex<Vec<Arc<Mutex<Journal>>>>,
    /// What is being waited for that is no request, and since when.
    pub(super) errands: Mutex<Vec<(&'static str, Duration)>>,
    /// When the soak phase began, and the tally then, until it has been accounted for.
    pub(super) soak: Mutex<Option<(Duration, Tally)>>,
}

impl Journals {
    pub(super) fn new() -> Self {
        let (all, errands, soak) = Default::default();
        Self { started: Instant::now(), serial: AtomicU64::new(1), all, errands, soak }
    }

    pub(super) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn add(&self, depth: usize) -> Arc<Mutex<Journal>> {
        let journal = Journal {
            in_flight: vec![None; depth],
            past: VecDeque::with_capacity(KEPT),
            tally: Tally::ZERO,
        };
        let journal = Arc::new(Mutex::new(journal));
        locked(&self.all).push(Arc::clone(&journal));
        journal
    }

    /// Does `work` under the watchdog's eye.
    pub(super) fn errand<T>(&self, what: &'static str, work: impl FnOnce() -> T) -> T {
        let errand = (what, self.now());
        locked(&self.errands).push(errand);
        let done = work();
        locked(&self.errands).retain(|other| *other != errand);
        done
    }

    pub(super) fn tally(&self) -> Tally {
        locked(&self.all).iter().fold(Tally::ZERO, |sum, journal| {
            sum.combine(&locked(journal).tally, u64::saturating_add)
        })
    }

    fn gather(&self, with_past: bool) -> Vec<Record> {
        let mut records: Vec<Record> = Vec::new();
        for journal in locked(&self.all).iter() {
            let journal = locked(journal);
            records.extend(
                journal
                    .in_flight
                    .iter()
                    .flatten()
                    .chain(journal.past.iter().take_while(|_| with_past)),
            );
        }
        records.sort_unstable_by_key(|record| record.serial);
        records
    }

    /// The oldest first.
    pub(super) fn in_flight(&self) -> Vec<Record> {
        self.gather(false)
    }

    /// The last 4,096, and any older that is still in flight. The oldest is first.
    pub(super) fn last(&self) -> Vec<Record> {
        let records = self.gather(true);
        let old = records.len().saturating_sub(KEPT);
        let kept = records
            .into_iter()
            .enumerate()
            .filter(|(index, record)| *index >= old || record.answer.is_none());
        kept.map(|(_, record)| record).collect()
    }
}

/// A heading, then a line for each of `records`: those that touch `place` and then the rest, the newest first.
pub(super) fn listing(records: &[Record], place: Option<Range<u64>>) -> Vec<String> {
    let touches = |record: &Record| place.as_ref().is_some_and(|place| record.touches(place));
    let (near, far): (Vec<&Record>, Vec<&Record>) =
        records.iter().rev().partition(|record| touches(record));
    let line = |record: &Record| {
        let end = record
            .answer
            .map_or("in flight".to_owned(), |(answer, took)| format!("{answer} in {took:.1?}"));
        let (mark, at) = (if touches(record) { '*' } else { ' ' }, record.began.as_secs_f64());
        let abort = if record.is_aborted { ", and its abort" } else { "" };
        format!(
            "{mark} {:>9} {at:>12.6} {:>4}  {}{abort}: {end}",
            record.serial, record.lane, record.request
        )
    };
    let heading = format!(
        "  {:>9} {:>12} lane  request (* touches the place; newest first)",
        "number", "second"
    );
    (!records.is_empty())
        .then_some(heading)
        .into_iter()
        .chain(near.into_iter().chain(far).map(line))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_at_most_a_quarter_above_the_truth() {
        let mut tally = Tally::ZERO;
        (1..=1000)
            .for_each(|micros| tally.latencies[0][bucket(Duration::from_micros(micros))] += 1);
        for (percent, truth) in [(50, 500), (99, 990)] {
            assert!(
                (truth..=truth * 5 / 4)
                    .contains(&tally.percentile(0, percent).unwrap().as_micros())
            );
        }
        assert_eq!(tally.percentile(1, 50), None);
    }
}
