//! The shrinker: reduces a failing list of steps by delta debugging (ddmin).

/// The most removals that one pass over a list attempts. Building a candidate costs time in
/// proportion to the list, so a long list that does not shrink would otherwise take quadratic time.
const MAX_ATTEMPTS_PER_PASS: usize = 400;

/// The end of the list at which [`ddmin`] starts to remove items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemovalOrder {
    /// Prefer to remove early items.
    FirstToLast,
    /// Prefer to remove late items. This suits steps that depend on earlier steps.
    LastToFirst,
}

/// The result of testing one shorter list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RetestResult<T> {
    /// The failure still occurs with these items. They are usually the candidate itself, but a test
    /// may return any list that is shorter than the one before.
    StillFails(Vec<T>),
    /// The failure does not occur, or the candidate is not a valid list.
    NotReproduced,
    /// The budget for shrinking is used up.
    Stop,
}

/// Returns a shorter list that still fails. `items` must fail.
///
/// Each pass tries to remove every run of consecutive items of one length. The length starts at the
/// whole list and is halved down to one. The last pass repeats until it removes nothing.
pub fn ddmin<T: Clone, E>(
    mut items: Vec<T>,
    order: RemovalOrder,
    mut retest: impl FnMut(Vec<T>) -> Result<RetestResult<T>, E>,
) -> Result<Vec<T>, E> {
    let mut run_len = items.len();
    while run_len > 0 {
        let len_before_pass = items.len();
        // The number of items, counted from the starting end, that this pass could not remove.
        let mut kept = 0;
        for _ in 0..MAX_ATTEMPTS_PER_PASS {
            if kept >= items.len() {
                break;
            }
            let far = items.len().min(kept + run_len);
            let (start, end) = match order {
                RemovalOrder::FirstToLast => (kept, far),
                RemovalOrder::LastToFirst => (items.len() - far, items.len() - kept),
            };
            match retest([&items[..start], &items[end..]].concat())? {
                RetestResult::StillFails(shorter) if shorter.len() < items.len() => items = shorter,
                RetestResult::StillFails(_) | RetestResult::NotReproduced => kept += run_len,
                RetestResult::Stop => return Ok(items),
            }
        }
        if run_len > 1 {
            run_len = run_len.div_ceil(2);
        } else if items.len() == len_before_pass {
            break;
        }
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::RemovalOrder::{FirstToLast, LastToFirst};
    use super::*;

    fn shrink(len: u32, order: RemovalOrder, fails: impl Fn(&[u32]) -> bool) -> Vec<u32> {
        let Ok(items) = ddmin((0..len).collect(), order, |items| {
            Ok::<_, Infallible>(if fails(&items) {
                RetestResult::StillFails(items)
            } else {
                RetestResult::NotReproduced
            })
        });
        items
    }

    #[test]
    fn only_the_items_that_the_failure_needs_remain() {
        for order in [FirstToLast, LastToFirst] {
            let needs = |items: &[u32]| [3, 500, 999].iter().all(|item| items.contains(item));
            assert_eq!(shrink(1000, order, needs), [3, 500, 999]);
            assert_eq!(shrink(9, order, |_| true), [0; 0]);
        }
    }

    #[test]
    fn the_order_decides_which_of_two_causes_remains() {
        let either = |items: &[u32]| items.contains(&1) || items.contains(&6);
        assert_eq!(shrink(8, FirstToLast, either), [6]);
        assert_eq!(shrink(8, LastToFirst, either), [1]);
    }

    #[test]
    fn a_stop_returns_the_shortest_list_so_far() {
        let mut results =
            [RetestResult::NotReproduced, RetestResult::StillFails(vec![3, 4]), RetestResult::Stop]
                .into_iter();
        let shrunk = ddmin(vec![1, 2, 3, 4], FirstToLast, |_| results.next().ok_or("too many"));
        assert_eq!(shrunk, Ok(vec![3, 4]));
    }
}
