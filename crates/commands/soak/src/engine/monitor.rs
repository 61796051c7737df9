//! The watchdog, and the status line.

use std::sync::atomic::Ordering;
use std::time::Duration;

use brownout_base::{Check, Status, counted};

use super::desk::Desk;
use super::journal::{CLASSES, Tally};
use super::power_cut;
use crate::locked;
use crate::message::Message;
use crate::sectors::size;

const TICK: Duration = Duration::from_millis(50);
const STATUS_EVERY: Duration = Duration::from_secs(10);
/// Opening has time limits of its own, which are shorter.
const LEAST_FOR_AN_ERRAND: Duration = Duration::from_secs(45);
/// A tick that takes this long means that this process was stopped.
const PAUSE: Duration = Duration::from_secs(1);

/// Rates and latencies.
pub(super) fn rates(tally: &Tally, time: Duration) -> [String; 2] {
    let seconds = time.as_secs_f64().max(1e-9);
    let latency = |(class, name): (usize, &&str)| {
        Some(format!(
            "{name} p50 {:.1?} p99 {:.1?}",
            tally.percentile(class, 50)?,
            tally.percentile(class, 99)?
        ))
    };
    [
        format!(
            "{:.0} ops/s, {:.1} MB/s",
            tally.operations as f64 / seconds,
            tally.moved_bytes as f64 / 1e6 / seconds
        ),
        CLASSES.iter().enumerate().filter_map(latency).collect::<Vec<String>>().join(", "),
    ]
}

/// Reports the counts of the soak phase, if it has begun and they have not been. Returns them, with its length.
pub(super) fn close_soak(desk: &Desk) -> Option<(Tally, Duration)> {
    let (began, before) = locked(&desk.journals.soak).take()?;
    let (all, time) = (desk.journals.tally(), desk.journals.now() - began);
    let tally = all.since(&before);
    locked(&desk.plots).close(time, all);
    desk.count("operations_count", tally.operations);
    desk.count("verified_bytes", tally.verified_bytes);
    desk.count("transferred_bytes", tally.moved_bytes);
    desk.count("abort_probes_count", tally.aborts_asked);
    desk.count("soak_ns", time.as_nanos() as u64);
    Some((tally, time))
}

/// What has waited too long since `forgiven`, if anything has.
fn hang(desk: &Desk, forgiven: Duration) -> Option<(Check, Option<std::ops::Range<u64>>)> {
    let (limit, in_flight) = (desk.plan.reach.watchdog, desk.journals.in_flight());
    let is_late = |began: Duration, limit: Duration| {
        desk.journals.now().saturating_sub(began.max(forgiven)) > limit
    };
    let check = |message: String| Check::new("request/hang", Status::Fail, message);
    let Some(oldest) = in_flight.first().filter(|oldest| is_late(oldest.began, limit)) else {
        let (errands, limit) = (locked(&desk.journals.errands), limit.max(LEAST_FOR_AN_ERRAND));
        let (what, _) = errands.iter().find(|(_, began)| is_late(*began, limit))?;
        return Some((check(format!("hang: {what} has not returned after {limit:?}")), None));
    };
    let waiting: Vec<String> =
        in_flight.iter().skip(1).take(8).map(|record| record.request.to_string()).collect();
    let bytes: u64 = in_flight.iter().map(|record| record.request.buffer_len() as u64).sum();
    let abort = if oldest.is_aborted { ", or the request to abort it," } else { "" };
    let check =
        check(format!("hang: the {}{abort} has had no answer for {limit:?}", oldest.request))
            .note("request", format!("number {}, on lane {}", oldest.serial, oldest.lane))
            .note(
                "in flight",
                format!("{}, with {}", counted(in_flight.len() as u64, "request"), size(bytes)),
            )
            .note("behind it", waiting.join("\n"))
            .note(
                "likely cause",
                "a lost completion or a deadlock. If the device is only slow, raise -W",
            );
    Some((
        check,
        Some(
            oldest.request.offset..oldest.request.offset.saturating_add(oldest.request.len.into()),
        ),
    ))
}

/// Returns only when something has hung.
pub(super) fn watch(desk: &Desk) {
    let (mut forgiven, mut last) = (Duration::ZERO, Duration::ZERO);
    let mut shown = (Duration::ZERO, Tally::ZERO);
    let mut held_since = None;
    loop {
        std::thread::sleep(TICK);
        let now = desk.journals.now();
        // Time that we lose ourselves is not the target's.
        held_since = desk.outlet.is_waited_for().then(|| held_since.unwrap_or(now));
        let lost = PAUSE.min(desk.plan.reach.watchdog / 2).max(TICK * 4);
        if now - held_since.unwrap_or(now).min(last) > lost {
            forgiven = now;
        }
        last = now;
        if let Some((check, place)) = hang(desk, forgiven) {
            if power_cut::report_timeout(desk) {
                return;
            }
            desk.find(check, place);
            close_soak(desk);
            return desk.finish(Ok(false));
        }
        let soaking =
            locked(&desk.journals.soak).as_ref().map(|(began, _)| now.saturating_sub(*began));
        if let Some(at) = soaking.filter(|at| locked(&desk.plots).is_due(*at)) {
            let tally = desk.journals.tally();
            locked(&desk.plots).read(at, tally);
        }
        if now - shown.0 >= STATUS_EVERY {
            let (tally, in_flight) = (desk.journals.tally(), desk.journals.in_flight().len());
            let recent = tally.since(&shown.1);
            let ([rates, latencies], errors) =
                (rates(&recent, now - shown.0), desk.errors.load(Ordering::Relaxed));
            // Nothing is said over a question that the user has yet to answer.
            if recent.operations > 0 && held_since.is_none_or(|since| now - since < lost)
                || in_flight > 0
            {
                let (at, errors) = (now.as_secs(), counted(errors, "error"));
                let latencies = if latencies.is_empty() { "no answers" } else { &latencies };
                desk.outlet.tell(&Message::Status(format!(
                    "{at:>5}s  {rates}, {in_flight} in flight; {latencies}; {errors}"
                )));
            }
            shown = (now, tally);
        }
    }
}
