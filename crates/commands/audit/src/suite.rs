//! Runs a suite under the tracer, and ends whatever it leaves running.

use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_record::{
    PtraceSession, RecordError, SessionConfig, TracedProgram, observe_file_calls,
};
use brownout_sys::ProcessExit;
use parking_lot::Mutex;

use crate::attribution::Attributor;
use crate::observer::SuiteObserver;
use crate::{Error, SuiteSpec};

/// A process that outlives the suite is ended once it has touched no file for this long.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// How long such a process may go on touching files.
pub(crate) const MAX_LINGER_TIME: Duration = Duration::from_secs(30);
/// How long a process may take to exit after a signal, before it is killed.
const GRACE_TIME: Duration = Duration::from_secs(2);

/// How a run of a suite ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SuiteEnd {
    /// The command exited, and left these processes.
    Exited(ProcessExit, Leftovers),
    /// The command was still running after this time. The text says what its processes waited for.
    TimedOut(Duration, String),
    Interrupted,
}

/// The processes that were still running when a suite's command had exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Leftovers {
    None,
    /// They no longer touched files, and were ended.
    Idle,
    /// They were ended although they still touched files.
    Busy,
}

/// Runs `suite` with `stdin`, and returns how it ended and what was observed.
pub(crate) fn run_suite(
    suite: &SuiteSpec,
    attributor: Attributor,
    stdin: Stdio,
) -> Result<(SuiteEnd, Arc<Mutex<SuiteObserver>>), Error> {
    let name = suite.command.first().cloned().unwrap_or_default();
    if brownout_sys::find_program(&name, &suite.dir).is_none() {
        return Err(Error::NoSuchCommand(name));
    }
    let observer = Arc::new(Mutex::new(SuiteObserver::new(attributor)));
    let config = SessionConfig { dir: &suite.dir, env: &[], namespaces: None, ack_file: None };
    let program = TracedProgram { stdin, ..TracedProgram::new(&suite.command) };
    let observing = observe_file_calls(config, program, Arc::clone(&observer))?;
    let end = match wait_for_suite(&observing.session, suite.max_time, &observer) {
        Ok(end) => observing.finish().map(|()| end),
        Err(RecordError::Interrupted) => {
            observing.session.let_interrupted_tracees_exit(GRACE_TIME)?;
            drop(observing);
            Err(RecordError::Interrupted)
        }
        Err(error) => Err(error),
    };
    let end = match end {
        Err(RecordError::Interrupted) => SuiteEnd::Interrupted,
        Err(RecordError::NotExecuted { program, .. }) => return Err(Error::NotExecuted(program)),
        end => end?,
    };
    let is_complete =
        matches!(end, SuiteEnd::Exited(ProcessExit::Exited(_), Leftovers::None | Leftovers::Idle));
    observer.lock().saves.finish(is_complete);
    Ok((end, observer))
}

fn wait_for_suite(
    session: &PtraceSession,
    max_time: Duration,
    observer: &Mutex<SuiteObserver>,
) -> Result<SuiteEnd, RecordError> {
    session.launch(0);
    let Some(exit) = session.wait(0, max_time)? else {
        let processes = session.describe_processes();
        session.terminate_tracees(GRACE_TIME)?;
        return Ok(SuiteEnd::TimedOut(max_time, processes));
    };
    let exited = Instant::now();
    let leftovers = loop {
        let calls = observer.lock().counts.total();
        if session.wait_idle(QUIET_TIME)? {
            return Ok(SuiteEnd::Exited(exit, Leftovers::None));
        } else if observer.lock().counts.total() == calls {
            break Leftovers::Idle;
        } else if exited.elapsed() > MAX_LINGER_TIME {
            break Leftovers::Busy;
        }
    };
    observer.lock().saves.ignore_later_kills();
    session.terminate_tracees(GRACE_TIME)?;
    Ok(SuiteEnd::Exited(exit, leftovers))
}
