//! Runs the phases of a soak in order: fill, first audit, control, matrix, random I/O, final audit.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use brownout_base::{Status, ThreadPool, format_size, pluralize};
use parking_lot::Mutex;

use super::context::EngineContext;
use super::io_queue::{IoQueue, SectorIo};
use super::limits::IoLimits;
use super::matrix::{self, TestMatrix};
use super::shared::SharedState;
use super::traffic::{PeriodicTasks, TrafficGenerator};
use super::{
    EarlyExit, EngineResult, aliases, control, free_space, media, monitor, opening, power_cut,
};
use crate::fingerprint::{DeviceFingerprint, SECTOR_SIZE_PIN};
use crate::ledger::LedgerHeader;
use crate::message::{EngineExit, EngineMessage, EngineRequest};
use crate::pattern::random_id;
use crate::target::{FeatureSupport, IoFeature, IoOp};
use crate::{Error, IoDialect, LbaRange};

/// The fill flushes this often, so that no single flush is slow enough to look like a hang.
const FLUSH_INTERVAL_BYTES: u64 = 32 << 20;
/// How many failures each queue tolerates during an audit. Later failures may be of another kind.
const MAX_AUDIT_FAILURES: u32 = 16;

/// Runs `work` on every working queue, each on its own thread, and waits for them all.
fn run_in_parallel(
    queues: &mut [IoQueue],
    activity: &'static str,
    max_failures: u32,
    work: impl Fn(&mut IoQueue) -> EngineResult + Sync,
) -> EngineResult {
    tracing::debug!(activity, "starting a phase");
    let run_queue = |queue: &mut IoQueue| {
        (queue.activity, queue.max_failures, queue.failures) = (activity, max_failures, 0);
        let result = queue.reopen_if_idle().and_then(|()| work(queue));
        if let Err(EarlyExit::Error(error)) = &result {
            // End the run now, or other queues may wait for ever for this one's stripe locks.
            let exit = EngineExit::Error(error.to_string());
            queue.shared.ctx.supervisor.send(&EngineMessage::Finished(exit));
        }
        let has_passed = result.is_ok() && queue.failures == 0;
        (queue.max_failures, queue.failures) = (0, 0);
        has_passed
    };
    let mut working: Vec<_> =
        queues.iter_mut().filter(|queue| queue.link.error().is_none()).collect();
    let passes =
        ThreadPool::new(&mut working).run_each(|queue| Ok::<_, Error>(run_queue(queue)))?;
    if passes.is_empty() || passes.contains(&false) { Err(EarlyExit::Failed) } else { Ok(()) }
}

/// Writes `sectors`, or reads and verifies them, in ascending order with every queue kept full.
fn sweep(
    queues: &mut [IoQueue],
    op: IoOp,
    sectors: LbaRange,
    activity: &'static str,
) -> EngineResult {
    let next = AtomicU64::new(0);
    let max_failures = if op == IoOp::Read { MAX_AUDIT_FAILURES } else { 0 };
    run_in_parallel(queues, activity, max_failures, |queue| {
        let chunk = queue.shared.limits.chunk_sectors;
        let flush_every = (FLUSH_INTERVAL_BYTES / queue.shared.offset(chunk)).max(1);
        // A deep local queue must use io_uring, which is last in its list of dialects.
        let needs_last = queue.depth() > 1 && queue.dialects.iter().any(|it| it.is_blocking());
        loop {
            queue.drain_if_needed()?;
            if !queue.has_room() {
                queue.reap_one()?;
                continue;
            }
            let index = next.fetch_add(1, Ordering::Relaxed);
            let part = LbaRange::new(sectors.first + index * chunk, chunk).clip(sectors.numbers());
            if part.count == 0 {
                return queue.drain();
            }
            let choice = if needs_last { queue.dialects.len() as u64 - 1 } else { index };
            queue.submit(SectorIo::new(op, part, queue.pick_dialect(choice, part)))?;
            if op == IoOp::Write && (index + 1).is_multiple_of(flush_every) {
                queue.drain()?;
                queue.flush()?;
            }
        }
    })
}

fn first_working_queue<'q>(
    queues: &'q mut [IoQueue],
    activity: &'static str,
) -> EngineResult<&'q mut IoQueue> {
    let queue =
        queues.iter_mut().find(|queue| queue.link.error().is_none()).ok_or(EarlyExit::Failed)?;
    queue.activity = activity;
    queue.reopen_if_idle().map(|()| queue)
}

pub(super) fn fill(queues: &mut [IoQueue]) -> EngineResult {
    let queue = first_working_queue(queues, "the fill")?;
    let mut rest = queue.shared.range;
    if queue.shared.offset(rest.end()) > aliases::BOUNDARIES[0] {
        // Write one sector and look for it elsewhere first, to limit the damage from a wrap.
        rest.count -= 1;
        queue.write(LbaRange::one(rest.end()))?;
        queue.flush()?;
        aliases::check_sample(queue, rest.end(), true)?;
    }
    sweep(queues, IoOp::Write, rest, "the fill")
}

/// Verifies the whole range, bypassing this machine's page cache, and then reads its aliases.
pub(super) fn audit(queues: &mut [IoQueue], id: &str, activity: &'static str) -> EngineResult {
    let queue = first_working_queue(queues, activity)?;
    let shared = queue.shared;
    let ctx = shared.ctx;
    let flushed = queue.flush();
    queue.link.drop_page_cache()?;
    let verified_before = ctx.logs.total_counts().verified_bytes;
    let errors_before = ctx.error_count();
    sweep(queues, IoOp::Read, shared.range, activity).and(flushed)?;
    let verified = format_size(ctx.logs.total_counts().verified_bytes - verified_before);
    let queue = first_working_queue(queues, activity)?;
    aliases::check_sample(queue, shared.range.first, false)?;
    aliases::check_sample(queue, shared.range.end() - 1, false)?;
    let aliases = match aliases::check_all(queue)? {
        0 => String::new(),
        sectors => format!(", or in {} of aliases", format_size(shared.offset(sectors))),
    };
    if ctx.error_count() == errors_before {
        let message = format!("{activity} found no errors in {verified}{aliases}");
        ctx.simple_check(id, Status::Pass, message);
    }
    Ok(())
}

fn soak(queues: &mut [IoQueue], tasks: &mut PeriodicTasks) -> EngineResult {
    let ctx = queues[0].shared.ctx;
    let load = &ctx.plan.load;
    let queue_count = queues.len() as u64;
    let errors_before = ctx.error_count();
    let began = monitor::start_soak(ctx);
    let tasks = Mutex::new(tasks);
    let result = run_in_parallel(queues, "the soak", 0, |queue| {
        let id = u64::from(queue.link.queue_id);
        let quota =
            load.operations.map_or(u64::MAX, |all| all.saturating_sub(id).div_ceil(queue_count));
        let is_over = |issued: u64, now: Duration| {
            issued >= quota || now.saturating_sub(began) >= load.duration
        };
        let mut traffic = TrafficGenerator::new(queue);
        match id {
            0 => traffic.run(queue, Some(&mut **tasks.lock()), is_over),
            _ => traffic.run(queue, None, is_over),
        }
    });
    let Some((counts, time)) = monitor::report_soak_counts(ctx) else { return result };
    let audits = tasks.into_inner().audit_count;
    ctx.count("periodic_audits_count", audits);
    let text = format!(
        "{}\n{}\n{}; {}, of which {} took effect",
        counts.format_rates(time),
        counts.format_latencies(),
        pluralize(audits, "periodic audit"),
        pluralize(counts.aborts_requested, "abort probe"),
        counts.aborted
    );
    ctx.note("soak", text);
    let operations = pluralize(counts.operations, "operation");
    let done =
        format!("{operations} in {time:.1?}, with {} verified", format_size(counts.verified_bytes));
    let check = |status: Status, message: &str| ctx.simple_check("soak/traffic", status, message);
    match result {
        Ok(()) if ctx.is_interrupted() => {
            let asked = load.duration;
            let message = format!(
                "the soak was interrupted after {done}, but was meant to last {asked:?}. Let it finish, or lower -t"
            );
            check(Status::not_run(true), &message);
        }
        Ok(()) if counts.verified_bytes == 0 => {
            let message = format!("the soak verified nothing in {time:.1?}. Let it run longer");
            check(Status::CouldNotRun, &message);
        }
        Ok(()) if ctx.error_count() == errors_before => check(Status::Pass, &done),
        _ => ctx.note("done", done),
    }
    result
}

fn dialects_in_use(queues: &[IoQueue]) -> Vec<IoDialect> {
    let is_used = |dialect: &IoDialect| queues.iter().any(|queue| queue.dialects.contains(dialect));
    IoDialect::ALL.into_iter().filter(is_used).collect()
}

/// Reports the load, and each dialect that no queue uses although it was named or is offered.
fn report_load(shared: &SharedState, queues: &[IoQueue]) {
    let ctx = shared.ctx;
    let used = dialects_in_use(queues);
    let in_flight = pluralize(queues.iter().map(IoQueue::depth).sum::<usize>(), "request");
    let how = match shared.info.has_multi_conn {
        true => pluralize(queues.len(), "queue"),
        false => "one connection, since the server does not offer multi-conn".to_owned(),
    };
    let size = format_size(shared.offset(shared.limits.chunk_sectors));
    let names = IoDialect::join(&used, ", ");
    ctx.note("load", format!("{in_flight} in flight on {how}; up to {size} each; {names}"));
    let is_unused = |dialect: &IoDialect| ctx.plan.allows(*dialect) && !used.contains(dialect);
    for dialect in IoDialect::ALL.into_iter().filter(is_unused) {
        let id = format!("command/{dialect}");
        let is_requested = ctx.plan.target.dialects.contains(&dialect);
        let needs_link = dialect == IoDialect::Simple && used.contains(&IoDialect::Structured);
        let reason = if needs_link {
            "it needs a second connection, or a run with only --dialect simple"
        } else {
            "the target or this system does not offer it"
        };
        match ctx.quirks().skips(dialect.name()) {
            _ if !is_requested && !needs_link => {}
            Some(quirk) => ctx.skip(&id, format!("quirk {quirk}")),
            None if is_requested => ctx.cannot_run(&id, "--dialect", reason),
            None => ctx.skip(&id, reason),
        }
    }
}

/// Runs every phase from the fill to the final audit.
fn run_phases(mut queues: Vec<IoQueue>, tasks: &mut PeriodicTasks) -> EngineResult<Vec<IoQueue>> {
    let shared = queues[0].shared;
    let ctx = shared.ctx;
    matrix::try_flush(first_working_queue(&mut queues, "the first flush")?)?;
    if ctx.plan.keeps_ledger {
        let has_fua = shared.info.support(IoFeature::Fua) == FeatureSupport::Advertised;
        if !shared.works(IoFeature::Flush) && !has_fua {
            return Err(Error::NoFlushOrFua.into());
        }
        // The old ledger must be replaced before the sectors that it describes are overwritten.
        ctx.supervisor.call(EngineRequest::StartLedger(LedgerHeader {
            run_id: shared.pattern.run_id,
            seed: ctx.plan.load.seed,
            sector_bytes: shared.info.sector_bytes,
            range: shared.range,
        }));
    }
    fill(&mut queues)?;
    audit(&mut queues, "audit/initial", "the first audit")?;
    control::run(first_working_queue(&mut queues, "the control")?)?;
    let matrix_result = tasks.matrix.run_pass(&mut queues[0], 0);
    if matrix_result.is_ok() && ctx.plan.tests.removable {
        queues = media::change_medium(queues)?;
    }
    let soaked = matrix_result.and_then(|()| soak(&mut queues, tasks));
    if let Err(EarlyExit::Error(error)) = soaked {
        return Err(error.into());
    }
    if ctx.must_stop() {
        return Err(EarlyExit::Failed);
    }
    audit(&mut queues, "audit/final", "the final audit").and(soaked).map(|()| queues)
}

pub(super) fn run(ctx: &'static EngineContext) -> EngineResult {
    let mut link = opening::open_first_link(ctx)?;
    let info = link.info().clone();
    let limits = IoLimits::new(ctx, &info)?;
    limits.require_memory(&ctx.plan, &info)?;
    free_space::check_free_space(&ctx.plan, &info)?;
    opening::confirm(ctx, &mut link, &limits)?;
    ctx.charts.lock().sector_bytes = Some(info.sector_bytes.into());
    let run_id = random_id().map_err(Error::from)?;
    // The engine does one run and exits, so this state is never freed.
    let shared = &*Box::leak(Box::new(SharedState::new(ctx, info, limits, run_id)));
    let queues = opening::open_queues(shared, link);
    report_load(shared, &queues);
    ctx.pin(SECTOR_SIZE_PIN, shared.info.sector_bytes);
    let mut tasks = PeriodicTasks::new(TestMatrix::new(shared)?, ctx.logs.now());
    let result = run_phases(queues, &mut tasks);
    tasks.matrix.report(ctx);
    ctx.report_skips();
    ctx.count("errors_count", ctx.error_count());
    let mut queues = result?;
    ctx.supervisor.send(&EngineMessage::Fingerprint(DeviceFingerprint {
        identity: shared.info.identity.clone(),
        dialects: dialects_in_use(&queues).iter().map(IoDialect::to_string).collect(),
        pins: ctx.pins(),
        settings_hash: Some(ctx.plan.settings_hash()),
    }));
    if ctx.plan.cycles_power && ctx.is_interrupted() {
        let message = "the run was interrupted, so --power-cycle was not run";
        ctx.simple_check(power_cut::ID, Status::not_run(true), message);
    } else if ctx.plan.cycles_power {
        power_cut::run(first_working_queue(&mut queues, "the last writes")?)?;
    }
    Ok(())
}
