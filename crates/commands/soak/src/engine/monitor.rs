//! The engine's main thread: the watchdog that reports hangs, and the periodic status line.

use std::sync::atomic::Ordering;
use std::time::Duration;

use brownout_base::{Check, Status, pluralize};
use brownout_report::format_size;

use super::context::EngineContext;
use super::power_cut;
use super::request_log::{LATENCY_CLASSES, RequestCounts};
use crate::locked;
use crate::message::EngineMessage;

const TICK: Duration = Duration::from_millis(50);
const STATUS_INTERVAL: Duration = Duration::from_secs(10);
/// The minimum watchdog timeout for opening the target. It exceeds the handshakes' own timeouts.
const MIN_OPEN_TIMEOUT: Duration = Duration::from_secs(45);
/// If one tick takes this long, this process was stopped, and the delay is not the target's fault.
const STALL_THRESHOLD: Duration = Duration::from_secs(1);

/// Formats the throughput and the latency percentiles of `counts`, which took `time`.
pub(super) fn format_rates(counts: &RequestCounts, time: Duration) -> [String; 2] {
    let seconds = time.as_secs_f64().max(1e-9);
    let latency = |(class, name): (usize, &&str)| {
        Some(format!(
            "{name} p50 {:.1?} p99 {:.1?}",
            counts.percentile(class, 50)?,
            counts.percentile(class, 99)?
        ))
    };
    [
        format!(
            "{:.0} ops/s, {:.1} MB/s",
            counts.operations as f64 / seconds,
            counts.transferred_bytes as f64 / 1e6 / seconds
        ),
        LATENCY_CLASSES.iter().enumerate().filter_map(latency).collect::<Vec<String>>().join(", "),
    ]
}

/// Reports the counts of the soak phase, and returns them with its duration. Returns `None` if the
/// phase has not begun or was already reported.
pub(super) fn report_soak_counts(ctx: &EngineContext) -> Option<(RequestCounts, Duration)> {
    let (began, before) = locked(&ctx.logs.soak_start).take()?;
    let (all, time) = (ctx.logs.total_counts(), ctx.logs.now() - began);
    let counts = all.since(&before);
    locked(&ctx.charts).add_last_sample(time, all);
    ctx.count("operations_count", counts.operations);
    ctx.count("verified_bytes", counts.verified_bytes);
    ctx.count("transferred_bytes", counts.transferred_bytes);
    ctx.count("abort_probes_count", counts.aborts_requested);
    ctx.count("soak_ns", time.as_nanos() as u64);
    Some((counts, time))
}

/// Finds a request or other operation that has timed out. Time before `timer_start` does not count.
fn find_hang(
    ctx: &EngineContext,
    timer_start: Duration,
) -> Option<(Check, Option<std::ops::Range<u64>>)> {
    let (timeout, in_flight) = (ctx.plan.target.request_timeout, ctx.logs.in_flight());
    let is_late = |began: Duration, timeout: Duration| {
        ctx.logs.now().saturating_sub(began.max(timer_start)) > timeout
    };
    let check = |message: String| Check::new("request/hang", Status::Fail, message);
    let Some(oldest) = in_flight.first().filter(|oldest| is_late(oldest.started, timeout)) else {
        let (watched, timeout) = (locked(&ctx.logs.watched), timeout.max(MIN_OPEN_TIMEOUT));
        let (what, _) = watched.iter().find(|(_, began)| is_late(*began, timeout))?;
        return Some((check(format!("hang: {what} has not returned after {timeout:?}")), None));
    };
    let waiting: Vec<String> =
        in_flight.iter().skip(1).take(8).map(|record| record.request.to_string()).collect();
    let bytes: u64 = in_flight.iter().map(|record| record.request.buffer_len() as u64).sum();
    let abort = if oldest.is_aborted { ", or the request to abort it," } else { "" };
    let check =
        check(format!("hang: the {}{abort} has had no reply for {timeout:?}", oldest.request))
            .note("request", format!("number {}, on queue {}", oldest.serial, oldest.queue))
            .note(
                "in flight",
                format!(
                    "{}, with {}",
                    pluralize(in_flight.len() as u64, "request"),
                    format_size(bytes)
                ),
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

/// Runs the watchdog and the status line. Returns only after it has reported a hang.
pub(super) fn run_watchdog(ctx: &EngineContext) {
    let (mut timer_start, mut last) = (Duration::ZERO, Duration::ZERO);
    let mut last_status = (Duration::ZERO, RequestCounts::ZERO);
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
            return ctx.finish(Ok(false));
        }
        let soaking =
            locked(&ctx.logs.soak_start).as_ref().map(|(began, _)| now.saturating_sub(*began));
        if let Some(at) = soaking.filter(|at| locked(&ctx.charts).is_due(*at)) {
            let counts = ctx.logs.total_counts();
            locked(&ctx.charts).add_sample(at, counts);
        }
        if now - last_status.0 >= STATUS_INTERVAL {
            let (counts, in_flight) = (ctx.logs.total_counts(), ctx.logs.in_flight().len());
            let recent = counts.since(&last_status.1);
            let ([rates, latencies], errors) = (
                format_rates(&recent, now - last_status.0),
                ctx.error_count.load(Ordering::Relaxed),
            );
            // Do not print a status line over a prompt that the user has yet to answer.
            if recent.operations > 0 && blocked_since.is_none_or(|since| now - since < stall)
                || in_flight > 0
            {
                let (at, errors) = (now.as_secs(), pluralize(errors, "error"));
                let latencies = if latencies.is_empty() { "no replies" } else { &latencies };
                ctx.supervisor.send(&EngineMessage::Status(format!(
                    "{at:>5}s  {rates}, {in_flight} in flight; {latencies}; {errors}"
                )));
            }
            last_status = (now, counts);
        }
    }
}
