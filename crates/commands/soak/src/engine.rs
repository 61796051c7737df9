//! The engine: the child process that sends all I/O to the target, and reports to the supervisor.
//!
//! `phases` drives a run. Each I/O thread owns an `IoQueue`, which sends requests and verifies the
//! replies against the `SectorTable` of expected contents. Every request passes through a
//! `RangeCheckedLink`, which logs it and refuses a write outside the range. The threads share an
//! `EngineContext` for reporting, and a `SharedState` for the target.
//!
//! The main thread sends no requests, so it stays free to run the watchdog that reports a hang.

mod aliases;
mod charts;
mod classify;
mod context;
mod control;
mod diagnosis;
mod flush_tracker;
mod free_space;
mod guarded_link;
mod io_queue;
mod limits;
mod matrix;
mod media;
mod monitor;
mod opening;
mod phases;
mod power_cut;
mod request_counts;
mod request_log;
mod shared;
mod stripes;
mod supervisor_pipe;
mod table;
mod traffic;
mod verify_ledger;

use std::sync::mpsc;
use std::{io, process, thread};

use brownout_process::ParentConnection;

use self::context::EngineContext;
use self::supervisor_pipe::SupervisorPipe;
use crate::Error;
use crate::message::{EngineExit, SupervisorMessage};

/// Why a phase of the run stopped before it was done.
#[derive(Debug)]
enum EarlyExit {
    /// A failure was found, and has already been reported.
    Failed,
    /// The run cannot continue, and the cause has not been reported yet.
    Error(Error),
}

/// The result of any engine operation that can stop the run early.
type EngineResult<T = ()> = Result<T, EarlyExit>;

impl From<Error> for EarlyExit {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// The engine process's main function. It runs until the supervisor kills it or a request hangs.
///
/// # Errors
/// Returns an error if stdin does not start with a plan, or if a thread cannot be spawned.
pub fn serve() -> io::Result<()> {
    let (parent, plan) = ParentConnection::connect()?;
    let (reply_sender, replies) = mpsc::channel();
    let ctx = &*Box::leak(Box::new(EngineContext::new(plan, SupervisorPipe::new(parent, replies))));
    let hook = std::panic::take_hook();
    // Exit on any panic, or the other threads would wait for ever for the panicked thread's locks.
    std::panic::set_hook(Box::new(move |info| {
        hook(info);
        process::exit(1)
    }));
    thread::Builder::new().spawn(move || {
        while let Ok(Some(message)) = parent.receive() {
            match message {
                SupervisorMessage::Stop => ctx.interrupt(),
                reply => drop(reply_sender.send(reply)),
            }
        }
        // Nothing more may be written to the target once the supervisor has exited.
        process::exit(1)
    })?;
    thread::Builder::new().spawn(move || {
        let result = match &ctx.plan.ledger_to_verify {
            Some(ledger) => verify_ledger::verify(ctx, ledger),
            None => phases::run(ctx),
        };
        ctx.finish(match result {
            Ok(()) => EngineExit::Complete,
            Err(EarlyExit::Failed) => EngineExit::StoppedEarly,
            Err(EarlyExit::Error(error)) => EngineExit::Error(error.to_string()),
        });
    })?;
    monitor::run_watchdog(ctx);
    Ok(())
}
