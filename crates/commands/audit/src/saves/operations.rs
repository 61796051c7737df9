//! Decides whether two calls belong to one operation of the program.
//!
//! With a test on the stack, a task is one call into the program. With none, it is a whole process,
//! such as a server, and only the stacks tell its requests apart.

use crate::attribution::FileCaller;

/// Whether one function makes both calls, or makes one and is a caller of the other.
fn is_nested(first: &FileCaller, second: &FileCaller) -> bool {
    let calls = |outer: &FileCaller, inner: &FileCaller| {
        inner.site.callers.iter().any(|caller| caller.is_same_function(&outer.site.place))
    };
    first.site.place.is_same_function(&second.site.place)
        || calls(first, second)
        || calls(second, first)
}

/// Whether one function leads to both calls, from different lines.
fn has_common_caller(first: &FileCaller, second: &FileCaller) -> bool {
    first.site.callers.iter().any(|caller| {
        second.site.callers.iter().any(|other| {
            other.is_same_function(caller)
                && (first.task.test_frames.is_some()
                    || caller.line.is_none()
                    || caller.line != other.line)
        })
    })
}

/// Whether two calls belong together, unlike a server's "delete" and a later "put".
pub(super) fn is_one_operation(first: &FileCaller, second: &FileCaller) -> bool {
    first.task == second.task
        && (is_nested(first, second)
            || (first.task.test_frames.is_some() && has_common_caller(first, second)))
}

/// Whether two calls are known to serve one call from a test, or one request.
pub(super) fn is_one_request(first: &FileCaller, second: &FileCaller) -> bool {
    first.task == second.task && (first.task.test_frames.is_some() || is_nested(first, second))
}

/// Whether two calls may serve one request. A common caller may also be a server's dispatcher.
pub(super) fn may_be_one_request(first: &FileCaller, second: &FileCaller) -> bool {
    is_one_request(first, second) || (first.task == second.task && has_common_caller(first, second))
}
