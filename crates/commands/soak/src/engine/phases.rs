//! Runs the phases of a soak in order: fill, first audit, control, matrix, random I/O, final audit.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use brownout_base::{Check, Status, WarningKind, pluralize};
use brownout_report::format_size;

use super::context::EngineContext;
use super::guarded_link::GuardedLink;
use super::io_queue::{IoQueue, SectorIo};
use super::matrix::{self, TestMatrix};
use super::opening::{self, IoLimits};
use super::shared::SharedState;
use super::traffic::{PeriodicTasks, TrafficGenerator};
use super::{EarlyExit, EngineResult, aliases, control, free_space, media, monitor, power_cut};
use crate::fingerprint::{Fingerprint, SECTOR_SIZE_PIN};
use crate::ledger::LedgerHeader;
use crate::message::{EngineMessage, EngineQuestion};
use crate::target::{
    BlockTarget, FeatureSupport, IoFeature, IoOp, LinkError, LinkPurpose, MultiConn, OpenError,
};
use crate::{Dialect, Error, LbaRange, locked};

/// The fill flushes after this many bytes, so that no single flush is slow enough to look like a
/// hang.
const FLUSH_INTERVAL_BYTES: u64 = 32 << 20;
/// How many failures each queue tolerates during an audit. Later failures may be of another kind.
const MAX_AUDIT_FAILURES: u32 = 16;

/// Runs `work` on every working queue, each on its own thread, and waits for them all.
fn run_in_parallel<'w>(
    queues: &mut [IoQueue<'w>],
    activity: &'static str,
    max_failures: u32,
    work: impl Fn(&mut IoQueue<'w>) -> EngineResult + Sync,
) -> EngineResult {
    let results = std::thread::scope(|scope| {
        let threads = queues.iter_mut().filter(|queue| queue.link.error().is_none()).map(|queue| {
            (queue.activity, queue.max_failures, queue.failures) = (activity, max_failures, 0);
            std::thread::Builder::new().spawn_scoped(scope, || {
                match queue.reopen_if_idle().and_then(|()| work(queue)) {
                    Ok(()) if queue.failures > 0 => Err(EarlyExit::Failed),
                    // End the run now, or other queues may wait for ever for this one's stripe
                    // locks.
                    Err(EarlyExit::Error(error)) => {
                        queue
                            .shared
                            .ctx
                            .supervisor
                            .send(&EngineMessage::Finished(Err(error.to_string())));
                        Err(EarlyExit::Failed)
                    }
                    result => result,
                }
            })
        });
        let threads: Vec<_> = threads.collect();
        let join = |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, EngineResult>>| {
            thread.map_err(Error::from)?.join().unwrap_or(Err(EarlyExit::Failed))
        };
        threads.into_iter().map(join).collect::<Vec<EngineResult>>()
    });
    queues.iter_mut().for_each(|queue| (queue.max_failures, queue.failures) = (0, 0));
    if results.is_empty() { Err(EarlyExit::Failed) } else { results.into_iter().collect() }
}

/// Writes `sectors`, or reads and verifies them, in ascending order with every queue kept full.
fn sweep(
    queues: &mut [IoQueue<'_>],
    op: IoOp,
    sectors: LbaRange,
    activity: &'static str,
) -> EngineResult {
    let next = AtomicU64::new(0);
    run_in_parallel(
        queues,
        activity,
        if op == IoOp::Read { MAX_AUDIT_FAILURES } else { 0 },
        |queue| {
            let (shared, chunk) = (queue.shared, queue.shared.limits.chunk_sectors);
            let flush_every = (FLUSH_INTERVAL_BYTES / shared.offset(chunk)).max(1);
            // A deep local queue must use io_uring, which is last in its list of dialects.
            let deep = (queue.depth() > 1
                && queue.dialects.iter().any(|dialect| dialect.is_blocking()))
            .then(|| queue.dialects.len() as u64 - 1);
            loop {
                queue.drain_if_needed()?;
                if !queue.has_room() {
                    queue.reap_one()?;
                    continue;
                }
                let index = next.fetch_add(1, Ordering::Relaxed);
                let part =
                    LbaRange::new(sectors.first + index * chunk, chunk).clip(sectors.numbers());
                if part.count == 0 {
                    return queue.drain();
                }
                queue.submit(SectorIo::new(
                    op,
                    part,
                    queue.pick_dialect(deep.unwrap_or(index), part),
                ))?;
                if op == IoOp::Write && (index + 1).is_multiple_of(flush_every) {
                    queue.drain().and_then(|()| queue.flush())?;
                }
            }
        },
    )
}

fn first_working_queue<'l, 'w>(
    queues: &'l mut [IoQueue<'w>],
    activity: &'static str,
) -> EngineResult<&'l mut IoQueue<'w>> {
    let queue =
        queues.iter_mut().find(|queue| queue.link.error().is_none()).ok_or(EarlyExit::Failed)?;
    queue.activity = activity;
    queue.reopen_if_idle().map(|()| queue)
}

pub(super) fn fill(queues: &mut [IoQueue<'_>]) -> EngineResult {
    let queue = first_working_queue(queues, "the fill")?;
    let (shared, mut rest) = (queue.shared, queue.shared.range);
    if shared.offset(rest.end()) > aliases::BOUNDARIES[0] {
        // Write one sector first and look for it elsewhere, to limit the damage if the device
        // wraps.
        rest.count -= 1;
        queue.transfer(IoOp::Write, LbaRange::new(rest.end(), 1))?;
        queue.flush()?;
        aliases::check_sample(queue, rest.end(), true)?;
    }
    sweep(queues, IoOp::Write, rest, "the fill")
}

/// Verifies the whole range, bypassing this machine's page cache, and then reads its aliases.
pub(super) fn audit(queues: &mut [IoQueue<'_>], id: &str, activity: &'static str) -> EngineResult {
    let queue = first_working_queue(queues, activity)?;
    let (shared, ctx) = (queue.shared, queue.shared.ctx);
    let flushed = queue.flush();
    if shared.info.is_cached {
        queue.link.call(shared.request(
            IoOp::Cache,
            LbaRange::default(),
            shared.info.dialects[0],
        ))?;
    }
    let (before, errors) = (ctx.logs.total_counts(), ctx.error_count.load(Ordering::Relaxed));
    sweep(queues, IoOp::Read, shared.range, activity).and(flushed)?;
    let verified = ctx.logs.total_counts().since(&before).verified_bytes;
    let queue = first_working_queue(queues, activity)?;
    [shared.range.first, shared.range.end() - 1]
        .into_iter()
        .try_for_each(|sector| aliases::check_sample(queue, sector, false))?;
    let aliases = match aliases::check_all(queue)? {
        0 => String::new(),
        sectors => format!(", or in {} of aliases", format_size(shared.offset(sectors))),
    };
    if ctx.error_count.load(Ordering::Relaxed) == errors {
        ctx.pass(id, format!("{activity} found no errors in {}{aliases}", format_size(verified)));
    }
    Ok(())
}

/// Creates the I/O queues, the first on the link `first`. Stops at the first link that cannot be
/// used.
pub(super) fn open_queues<'w>(shared: &'w SharedState<'w>, first: GuardedLink) -> Vec<IoQueue<'w>> {
    let (ctx, depths) = (shared.ctx, &shared.limits.queue_depths);
    let mut queues = vec![IoQueue::new(shared, first, depths[0])];
    for (number, &depth) in depths.iter().enumerate().skip(1) {
        match opening::open_link(
            ctx,
            shared.target,
            LinkPurpose::Queue(number),
            depth,
            Duration::ZERO,
        ) {
            Ok(link) if link.info().has_same_geometry(&shared.info) => {
                queues.push(IoQueue::new(shared, GuardedLink::new(ctx, number, link, depth), depth))
            }
            Err(OpenError::Link(LinkError::Protocol(what))) => {
                let message =
                    format!("the target broke its protocol on connection {}: {what}", number + 1);
                ctx.report_finding(Check::new("target/protocol", Status::Fail, message), None);
                break;
            }
            Ok(link) => {
                let (sectors, bytes) = (link.info().sectors(), link.info().sector_bytes);
                let message = format!(
                    "the target reports a different size on connection {}: {sectors} sectors of {bytes} bytes",
                    number + 1
                );
                ctx.report_finding(
                    Check::new("target/geometry-stable", Status::Fail, message),
                    None,
                );
                break;
            }
            Err(error) => {
                let why = match error {
                    OpenError::Link(error) => error.to_string(),
                    error => error.to_string(),
                };
                let message = format!(
                    "the load is lighter than planned: the target accepted {number} of {} connections, and the next failed: {why}. Lower -w, or raise the target's connection limit",
                    depths.len()
                );
                ctx.check(if ctx.plan.load.is_worker_count_given {
                    Check::new("soak/links", Status::not_run(true), message)
                } else {
                    Check::warning("soak/links", WarningKind::AllowedBehaviour, message)
                });
                break;
            }
        }
    }
    queues
}

fn soak(queues: &mut [IoQueue<'_>], tasks: &mut PeriodicTasks) -> EngineResult {
    let (ctx, count) = (queues[0].shared.ctx, queues.len() as u64);
    let (load, began, errors) =
        (&ctx.plan.load, ctx.logs.now(), ctx.error_count.load(Ordering::Relaxed));
    ctx.supervisor.send(&EngineMessage::SoakStarted);
    let before = ctx.logs.total_counts();
    locked(&ctx.charts).add_sample(Duration::ZERO, before.clone());
    *locked(&ctx.logs.soak_start) = Some((began, before));
    let tasks = std::sync::Mutex::new(tasks);
    let result = run_in_parallel(queues, "the soak", 0, |queue| {
        let quota = load
            .operations
            .map_or(u64::MAX, |all| all.saturating_sub(queue.link.queue_id.into()).div_ceil(count));
        let mut tasks = (queue.link.queue_id == 0).then(|| locked(&tasks));
        let is_over = |issued: u64, now: Duration| {
            issued >= quota || now.saturating_sub(began) >= load.duration
        };
        TrafficGenerator::new(queue).run(
            queue,
            tasks.as_deref_mut().map(|tasks| &mut **tasks),
            is_over,
        )
    });
    let Some((counts, time)) = monitor::report_soak_counts(ctx) else { return result };
    let ([rates, latencies], audits) =
        (monitor::format_rates(&counts, time), locked(&tasks).audit_count);
    ctx.count("periodic_audits_count", audits);
    let done = format!(
        "{} in {time:.1?}, with {} verified",
        pluralize(counts.operations, "operation"),
        format_size(counts.verified_bytes)
    );
    let aborts = format!(
        "{}, of which {} took effect",
        pluralize(counts.aborts_requested, "abort probe"),
        counts.aborted
    );
    ctx.note(
        "soak",
        format!("{rates}\n{latencies}\n{}; {aborts}", pluralize(audits, "periodic audit")),
    );
    let check =
        |status: Status, message: String| ctx.check(Check::new("soak/traffic", status, message));
    match result {
        Ok(()) if ctx.is_interrupted.load(Ordering::Relaxed) => {
            let asked = load.duration;
            let message = format!(
                "the soak was interrupted after {done}, but was meant to last {asked:?}. Let it finish, or lower -t"
            );
            check(Status::not_run(true), message)
        }
        Ok(()) if counts.verified_bytes == 0 => check(
            Status::CouldNotRun,
            format!("the soak verified nothing in {time:.1?}. Let it run longer"),
        ),
        Ok(()) if ctx.error_count.load(Ordering::Relaxed) == errors => check(Status::Pass, done),
        _ => ctx.note("done", done),
    }
    result
}

fn fingerprint(queues: &[IoQueue<'_>]) -> Fingerprint {
    let shared = queues[0].shared;
    let is_used = |dialect: &Dialect| queues.iter().any(|queue| queue.dialects.contains(dialect));
    let dialects =
        Dialect::ALL.into_iter().filter(is_used).map(|dialect| dialect.name().to_owned());
    Fingerprint {
        identity: shared.info.identity.clone(),
        dialects: dialects.collect(),
        pins: shared.ctx.pins(),
        settings_hash: Some(shared.ctx.plan.settings_hash()),
    }
}

/// Reports each dialect that the user named, or that the target offers, but that no queue uses.
fn report_unused_dialects(ctx: &EngineContext, queues: &[IoQueue<'_>]) {
    let uses = |dialect: Dialect| queues.iter().any(|queue| queue.dialects.contains(&dialect));
    for dialect in Dialect::ALL.into_iter().filter(|&it| ctx.plan.allows(it) && !uses(it)) {
        let id = format!("command/{}", dialect.name());
        let is_requested = ctx.plan.target.dialects.contains(&dialect);
        let needs_link = dialect == Dialect::Simple && uses(Dialect::Structured);
        let reason = if needs_link {
            "it needs a second connection, or a run with only --dialect simple"
        } else {
            "the target or this system does not offer it"
        };
        match ctx.quirks().skips(dialect.name()) {
            _ if !is_requested && !needs_link => {}
            Some(quirk) => ctx.skip(id, format!("quirk {quirk}")),
            None if is_requested => ctx.cannot_run(&id, "--dialect", reason),
            None => ctx.skip(id, reason),
        }
    }
}

/// Runs every phase from the fill to the final audit.
fn run_phases<'w>(
    shared: &'w SharedState<'w>,
    mut queues: Vec<IoQueue<'w>>,
    tasks: &mut PeriodicTasks,
) -> EngineResult<Vec<IoQueue<'w>>> {
    let ctx = shared.ctx;
    matrix::try_flush(first_working_queue(&mut queues, "the first flush")?)?;
    if ctx.plan.keeps_ledger {
        if !shared.works(IoFeature::Flush)
            && shared.info.support(IoFeature::Fua) != FeatureSupport::Advertised
        {
            return Err(Error::NoFlushOrFua.into());
        }
        let (seed, sector_bytes) = (ctx.plan.load.seed, shared.info.sector_bytes);
        ctx.supervisor.send(&EngineMessage::StartLedger(LedgerHeader {
            run_id: shared.pattern.run_id,
            seed,
            sector_bytes,
            range: shared.range,
        }));
        // Wait until the old ledger has been replaced, before overwriting the sectors that it
        // describes.
        ctx.supervisor.ask(EngineQuestion::Barrier);
    }
    fill(&mut queues)?;
    audit(&mut queues, "audit/initial", "the first audit")?;
    control::run(first_working_queue(&mut queues, "the control")?)?;
    let matrix_result = tasks.matrix.run_pass(&mut queues[0], 0);
    if matrix_result.is_ok() && ctx.plan.tests.removable {
        queues = media::change_medium(shared, queues)?;
    }
    let soaked = matrix_result.and_then(|()| soak(&mut queues, tasks));
    if let Err(EarlyExit::Error(error)) = soaked {
        return Err(error.into());
    }
    let audited = if ctx.must_stop() {
        Err(EarlyExit::Failed)
    } else {
        audit(&mut queues, "audit/final", "the final audit")
    };
    audited.and(soaked).map(|()| queues)
}

pub(super) fn run(ctx: &'static EngineContext, target: &dyn BlockTarget) -> EngineResult {
    let mut link = opening::open_first_link(ctx, target)?;
    let info = link.info().clone();
    let limits = IoLimits::new(ctx, &info)?;
    limits.require_memory(ctx, &info)?;
    free_space::check_free_space(&ctx.plan, &info)?;
    opening::confirm(ctx, &mut link, &limits)?;
    locked(&ctx.charts).sector_bytes = Some(info.sector_bytes.into());
    let id =
        getrandom::u64().map_err(|error| Error::from(std::io::Error::other(error.to_string())))?;
    let shared = SharedState::new(ctx, target, info, limits, id);
    let queues = open_queues(&shared, link);
    let (in_flight, dialects) = (
        queues.iter().map(IoQueue::depth).sum::<usize>() as u64,
        fingerprint(&queues).dialects.join(", "),
    );
    let how = match shared.info.multi_conn {
        MultiConn::Unsupported => {
            "one connection, since the server does not offer multi-conn".to_owned()
        }
        MultiConn::Supported => pluralize(queues.len() as u64, "queue"),
    };
    ctx.note(
        "load",
        format!(
            "{} in flight on {how}; up to {} each; {dialects}",
            pluralize(in_flight, "request"),
            format_size(shared.offset(shared.limits.chunk_sectors))
        ),
    );
    ctx.pin(SECTOR_SIZE_PIN, shared.info.sector_bytes);
    report_unused_dialects(ctx, &queues);
    let mut tasks = PeriodicTasks::new(TestMatrix::new(&queues[0])?, ctx.logs.now());
    let result = run_phases(&shared, queues, &mut tasks);
    tasks.matrix.report(ctx);
    ctx.report_skips();
    ctx.count("errors_count", ctx.error_count.load(Ordering::Relaxed));
    let mut queues = result?;
    ctx.supervisor.send(&EngineMessage::Fingerprint(fingerprint(&queues)));
    if ctx.plan.cycles_power {
        if ctx.is_interrupted.load(Ordering::Relaxed) {
            let message = "the run was interrupted, so --power-cycle was not run";
            ctx.check(Check::new(power_cut::ID, Status::not_run(true), message));
        } else {
            power_cut::run(first_working_queue(&mut queues, "the last writes")?)?;
        }
    }
    Ok(())
}
