//! Runs one of the user's closures, and converts its error, panic or hang into a rejection.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::error::Error;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use brownout_explore::{CrashTestStep, FailureKind, Rejection};
use brownout_model::TreePath;

use super::{IllegalNamespace, Refusal, StepResult};
use crate::SimFs;

thread_local! {
    static IN_STEP: Cell<bool> = const { Cell::new(false) };
    /// The source location of the last panic in the current step.
    static PANICKED_AT: RefCell<String> = const { RefCell::new(String::new()) };
}

/// The failure of one of the user's closures: an error, a panic or a hang.
pub(super) struct StepError {
    pub(super) rejection: Rejection,
    /// The type of the refusal, if the error was a [`Refusal`].
    pub(super) refusal: Option<String>,
}

/// Silences panic messages from the user's closures. A check may panic on thousands of states, and
/// the report summarises them.
pub(super) fn silence_step_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic| match (IN_STEP.get(), panic.location()) {
            (true, Some(location)) => {
                PANICKED_AT.set(format!(" at {}:{}", location.file(), location.line()))
            }
            _ => previous_hook(panic),
        }));
    });
}

/// Runs `body`, which is the user's `step` on `fs`, and catches its errors and panics.
pub(super) fn run_step<R>(
    step: CrashTestStep,
    fs: &SimFs,
    body: impl FnOnce() -> StepResult<R>,
) -> Result<R, Box<StepError>> {
    let outer = IN_STEP.replace(true);
    let result =
        panic::catch_unwind(AssertUnwindSafe(|| body().map_err(|error| step_error(step, &*error))));
    IN_STEP.set(outer);
    let rejection = match (fs.exceeded_limit(), result) {
        // A step that exceeded a limit has hung, even if it or another thread caught the unwinding.
        (Some(limit), _) => Rejection::from_failure(step, FailureKind::Hung, limit, String::new()),
        (None, Ok(result)) => return result,
        (None, Err(panic)) => {
            let description = format!("panicked{}", PANICKED_AT.take());
            Rejection::from_failure(step, FailureKind::Aborted, description, panic_message(&*panic))
        }
    };
    Err(Box::new(StepError { rejection, refusal: None }))
}

fn panic_message(panic: &(dyn Any + Send)) -> String {
    match panic.downcast_ref::<&str>() {
        Some(text) => (*text).to_owned(),
        None => panic.downcast_ref::<String>().cloned().unwrap_or_default(),
    }
}

fn step_error(step: CrashTestStep, error: &(dyn Error + 'static)) -> Box<StepError> {
    // `io::Error::source` skips the error that it wraps, so use `get_ref` instead.
    let chain =
        std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
            Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
            None => error.source(),
        });
    let mut rejection =
        Rejection::from_failure(step, FailureKind::Rejected, "returned an error", String::new());
    let mut refusal = None;
    for error in chain {
        if let Some(found) = error.downcast_ref::<Refusal>() {
            refusal.get_or_insert_with(|| found.kind().to_owned());
        }
        if let Some(illegal) = error.downcast_ref::<IllegalNamespace>()
            && rejection.path.is_none()
        {
            rejection.path = Some(TreePath::new(illegal.path().as_os_str().as_encoded_bytes()));
            rejection.path_problem = Some(illegal.explanation().to_owned());
        }
        let (reason, text) = (&mut rejection.reason, error.to_string());
        if !reason.contains(&text) {
            *reason = if reason.is_empty() { text } else { format!("{reason}: {text}") };
        }
    }
    Box::new(StepError { rejection, refusal })
}
