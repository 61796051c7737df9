//! Runs one of the user's closures, and says how it failed.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::error::Error;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use brownout_explore::{Manner, Rejection};
use brownout_model::TreePath;

use super::{IllegalNamespace, Refusal, StepResult};
use crate::SimFs;

thread_local! {
    static IN_STEP: Cell<bool> = const { Cell::new(false) };
    /// Where the step in hand last panicked.
    static PANICKED_AT: RefCell<String> = const { RefCell::new(String::new()) };
}

/// How a step failed.
pub(super) struct Setback {
    pub(super) rejection: Rejection,
    /// The type of error, if it was a refusal.
    pub(super) refusal: Option<String>,
}

/// A check may panic on thousands of states, and only the report should speak of them.
pub(super) fn hush_panics() {
    static HUSHED: Once = Once::new();
    HUSHED.call_once(|| {
        let others = panic::take_hook();
        panic::set_hook(Box::new(move |panic| match (IN_STEP.get(), panic.location()) {
            (true, Some(place)) => {
                PANICKED_AT.set(format!(" at {}:{}", place.file(), place.line()))
            }
            _ => others(panic),
        }));
    });
}

/// Runs `body`, which is the step `name` on `fs`.
pub(super) fn attempt<R>(
    name: &'static str,
    fs: &SimFs,
    body: impl FnOnce() -> StepResult<R>,
) -> Result<R, Box<Setback>> {
    let outer = IN_STEP.replace(true);
    let result =
        panic::catch_unwind(AssertUnwindSafe(|| body().map_err(|error| of_error(name, &*error))));
    IN_STEP.set(outer);
    let rejection = match (fs.excess(), result) {
        // It may have caught the unwinding, or been unwound on another thread.
        (Some(excess), _) => Rejection::ended(name, Manner::Hung, excess, String::new()),
        (None, Ok(result)) => return result,
        (None, Err(panic)) => Rejection::ended(
            name,
            Manner::Aborted,
            format!("panicked{}", PANICKED_AT.take()),
            message(&*panic),
        ),
    };
    Err(Box::new(Setback { rejection, refusal: None }))
}

fn message(panic: &(dyn Any + Send)) -> String {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or_default().to_owned()
}

fn of_error(name: &'static str, error: &(dyn Error + 'static)) -> Box<Setback> {
    // The source of an `io::Error` skips the error that it wraps.
    let chain =
        std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
            Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
            None => error.source(),
        });
    let (mut said, mut refusal, mut path) = (String::new(), None, None);
    for error in chain {
        refusal =
            refusal.or(error.downcast_ref::<Refusal>().map(|refusal| refusal.kind().to_owned()));
        let illegal = error.downcast_ref::<IllegalNamespace>().map(IllegalNamespace::path);
        path = path.or(illegal.map(|path| TreePath::new(path.as_os_str().as_encoded_bytes())));
        let text = error.to_string();
        if !said.contains(&text) {
            said = if said.is_empty() { text } else { format!("{said}: {text}") };
        }
    }
    let rejection =
        Rejection { path, ..Rejection::ended(name, Manner::Objected, "returned an error", said) };
    Box::new(Setback { rejection, refusal })
}
