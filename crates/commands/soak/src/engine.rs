//! The process that touches the target. It reads a plan on stdin, and tells its supervisor what it sees.
//!
//! A `Port` records and guards each request on one link. A `Lane` is a thread's port, and keeps
//! the `Table` of what each sector should hold in step with its requests. The main thread makes no
//! request, so it is free to name one that hangs.

mod aliases;
mod classify;
mod control;
mod desk;
mod diagnosis;
mod free_space;
mod journal;
mod lane;
mod matrix;
mod media;
mod monitor;
mod opening;
mod outlet;
mod phases;
mod plots;
mod port;
mod power_cut;
mod promises;
mod recovery;
mod stripes;
mod table;
mod traffic;
mod world;

use std::io;
use std::sync::atomic::Ordering;

use self::desk::Desk;
use crate::Error;
use crate::message::{STOP, YES};
use crate::options::Plan;

/// Why work ends before it is done.
#[derive(Debug)]
enum Halt {
    /// A failure has been reported.
    Failed,
    Error(Error),
}

type Step<T = ()> = Result<T, Halt>;

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// Is the engine, until its supervisor ends it.
///
/// # Errors
/// If stdin holds no plan, or no thread can be started.
pub fn serve() -> io::Result<()> {
    let plan: Plan =
        serde_json::from_str(&io::stdin().lines().next().unwrap_or(Ok(String::new()))?)?;
    let (sender, answers) = std::sync::mpsc::channel();
    let desk: &'static Desk = Box::leak(Box::new(Desk::new(plan, answers)));
    let hook = std::panic::take_hook();
    // The other threads would wait for ever for the locks of one that panicked.
    std::panic::set_hook(Box::new(move |info| {
        hook(info);
        std::process::exit(1)
    }));
    std::thread::Builder::new().spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            match line.as_str() {
                STOP => desk.is_interrupted.store(true, Ordering::Relaxed),
                answer => drop(sender.send(answer == YES)),
            }
        }
        std::process::exit(1)
    })?;
    std::thread::Builder::new().spawn(move || {
        let target = crate::target::find(&desk.plan);
        let ended = match &desk.plan.promised {
            Some(promised) => recovery::verify(desk, &*target, promised),
            None => phases::run(desk, &*target),
        };
        desk.finish(match ended {
            Ok(()) => Ok(true),
            Err(Halt::Failed) => Ok(false),
            Err(Halt::Error(error)) => Err(error.to_string()),
        });
    })?;
    monitor::watch(desk);
    Ok(())
}
