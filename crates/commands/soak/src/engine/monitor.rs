//! The engine's main thread: the watchdog that reports hangs, and the periodic status line.

use std::ops::Range;
use std::time::Duration;

use brownout_base::{Check, format_size, pluralize};

use super::context::{EngineContext, failure};
use super::power_cut;
use super::request_counts::RequestCounts;
use crate::message::{EngineExit, EngineMessage};

const TICK: Duration = Duration::from_millis(50);
const STATUS_INTERVAL: Duration = Duration::from_secs(10);
/// The minimum watchdog timeout for opening the target. It exceeds the handshakes' own timeouts.
const MIN_OPEN_TIMEOUT: Duration = Duration::from_secs(45);
/// If one tick takes this long, this process was stopped, and the delay is not the target's fault.
const STALL_THRESHOLD: Duration = Duration::from_secs(1);

/// Starts measuring the soak phase, and returns the time at which it began.
pub(super) fn start_soak(ctx: &EngineContext) -> Duration {
    ctx.supervisor.send(&EngineMessage::SoakStarted);
    let (began, counts) = (ctx.logs.now(), ctx.logs.total_counts());
    ctx.charts.lock().add_sample(Duration::ZERO, counts.clone());
    *ctx.logs.soak_start.lock() = Some((began, counts));
    began
}

/// Reports the counts of the soak phase, and returns them with its duration. Returns `None` if the
/// phase has not begun or was already reported.
pub(super) fn report_soak_counts(ctx: &EngineContext) -> Option<(RequestCounts, Duration)> {
    let (began, before) = ctx.logs.soak_start.lock().take()?;
    let (all, time) = (ctx.logs.total_counts(), ctx.logs.now() - began);
    let counts = all.since(&before);
    ctx.charts.lock().add_last_sample(time, all);
    ctx.count("operations_count", counts.operations);
    ctx.count("verified_bytes", counts.verified_bytes);
    ctx.count("transferred_bytes", counts.transferred_bytes);
    ctx.count("abort_probes_count", counts.aborts_requested);
    ctx.count("soak_ns", time.as_nanos() as u64);
    Some((counts, time))
}

/// Finds a request or other operation that has timed out. Time before `timer_start` does not count.
fn find_hang(ctx: &EngineContext, timer_start: Duration) -> Option<(Check, Option<Range<u64>>)> {
    const ID: &str = "request/hang";
    let timeout = ctx.plan.target.request_timeout;
    let waited = |began: Duration| ctx.logs.now().saturating_sub(began.max(timer_start));
    let in_flight = ctx.logs.in_flight();
    let Some(oldest) = in_flight.first().filter(|oldest| waited(oldest.started) > timeout) else {
        let timeout = timeout.max(MIN_OPEN_TIMEOUT);
        let (what, _) =
            *ctx.logs.watched.lock().iter().find(|(_, began)| waited(*began) > timeout)?;
        let message = format!("hang: {what} has not returned after {timeout:?}");
        return Some((failure(ID, message), None));
    };
    let waiting: Vec<String> =
        in_flight.iter().skip(1).take(8).map(|record| record.request.to_string()).collect();
    let size = format_size(in_flight.iter().map(|it| it.request.buffer_len() as u64).sum());
    let abort = if oldest.is_aborted { ", or the request to abort it," } else { "" };
    let message = format!("hang: the {}{abort} has had no reply for {timeout:?}", oldest.request);
    let cause = "a lost completion or a deadlock. If the device is only slow, raise -W";
    let check = failure(ID, message)
        .note("request", format!("number {}, on queue {}", oldest.serial, oldest.queue))
        .note("in flight", format!("{}, with {size}", pluralize(in_flight.len(), "request")))
        .note("behind it", waiting.join("\n"))
        .note("likely cause", cause);
    Some((check, Some(oldest.request.byte_range())))
}

/// Runs the watchdog and the status line. Returns only after it has reported a hang.
pub(super) fn run_watchdog(ctx: &EngineContext) {
    let (mut timer_start, mut last) = (Duration::ZERO, Duration::ZERO);
    let (mut status_time, mut status_counts) = (Duration::ZERO, RequestCounts::new());
    let mut blocked_since = None;
    loop {
        std::thread::sleep(TICK);
        let now = ctx.logs.now();
        // Restart the timers if this process was stopped, or was blocked by its supervisor.
        blocked_since = ctx.supervisor.is_blocked().then(|| blocked_since.unwrap_or(now));
        let stall = STALL_THRESHOLD.min(ctx.plan.target.request_timeout / 2).max(TICK * 4);
        if now - blocked_since.unwrap_or(now).min(last) > stall {
            timer_start = now;
        }
        last = now;
        if let Some((check, bytes)) = find_hang(ctx, timer_start) {
            if power_cut::report_timeout(ctx) {
                return;
            }
            ctx.report_finding(check, bytes);
            report_soak_counts(ctx);
            return ctx.finish(EngineExit::StoppedEarly);
        }
        let soaking =
            ctx.logs.soak_start.lock().as_ref().map(|(began, _)| now.saturating_sub(*began));
        if let Some(at) = soaking.filter(|at| ctx.charts.lock().is_due(*at)) {
            let counts = ctx.logs.total_counts();
            ctx.charts.lock().add_sample(at, counts);
        }
        if now - status_time >= STATUS_INTERVAL {
            let counts = ctx.logs.total_counts();
            let recent = counts.since(&status_counts);
            let in_flight = ctx.logs.in_flight().len();
            // Do not print a status line over a prompt that the user has yet to answer.
            let is_prompting = blocked_since.is_some_and(|since| now - since >= stall);
            if in_flight > 0 || (recent.operations > 0 && !is_prompting) {
                ctx.print_status(&format!(
                    "{:>5}s  {}, {in_flight} in flight; {}; {}",
                    now.as_secs(),
                    recent.format_rates(now - status_time),
                    recent.format_latencies(),
                    pluralize(ctx.error_count(), "error")
                ));
            }
            (status_time, status_counts) = (now, counts);
        }
    }
}
