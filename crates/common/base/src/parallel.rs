//! The worker pool: applies a function to a list of items on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

/// Runs jobs on one thread for each of a set of workers.
///
/// A worker is whatever state a thread needs for itself, such as a child process or a directory.
/// Use `()` if it needs none. Items are started in order, and every item that is started is
/// finished, so the results always belong to the first items of the list.
#[derive(Debug)]
pub struct ThreadPool<'w, W> {
    workers: &'w mut [W],
    stack_bytes: Option<usize>,
}

impl<'w, W: Send> ThreadPool<'w, W> {
    /// Creates a pool of `workers`. Threads exist only while a method runs.
    pub fn new(workers: &'w mut [W]) -> Self {
        Self { workers, stack_bytes: None }
    }

    /// Gives each thread a stack of this size.
    #[must_use]
    pub fn with_stack_bytes(self, bytes: usize) -> Self {
        Self { stack_bytes: Some(bytes), ..self }
    }

    /// Calls `work` once for each worker, always on a new thread, and waits for them all. Returns
    /// the results in order, or the first error.
    pub fn run_each<R: Send, E: Send + From<io::Error>>(
        self,
        work: impl Fn(&mut W) -> Result<R, E> + Sync,
    ) -> Result<Vec<R>, E> {
        run_threads(self.workers, self.stack_bytes, work, || ())?.into_iter().collect()
    }

    /// Returns the result of `work` for each of `items`, in order, or the first error. No item is
    /// started after an error.
    pub fn try_map<T: Sync, R: Send, E: Send + From<io::Error>>(
        self,
        items: &[T],
        work: impl Fn(&mut W, &T) -> Result<R, E> + Sync,
    ) -> Result<Vec<R>, E> {
        self.map_until(items, work, Result::is_err)?.into_iter().collect()
    }

    /// Returns the result of `work` for the first items, in order. No item is started after
    /// `should_stop` has returned true for a result.
    ///
    /// # Errors
    /// If the pool has no workers, or a thread cannot be started.
    pub fn map_until<T: Sync, R: Send>(
        self,
        items: &[T],
        work: impl Fn(&mut W, &T) -> R + Sync,
        should_stop: impl Fn(&R) -> bool + Sync,
    ) -> io::Result<Vec<R>> {
        if self.workers.is_empty() && !items.is_empty() {
            return Err(io::Error::other("the thread pool has no workers"));
        }
        let next_index = AtomicUsize::new(0);
        let stop = || next_index.store(items.len(), Ordering::Relaxed);
        let run_worker = |worker: &mut W| {
            let mut results: Vec<(usize, R)> = Vec::new();
            loop {
                let index = next_index.fetch_add(1, Ordering::Relaxed);
                let Some(item) = items.get(index) else { return results };
                let result = work(worker, item);
                if should_stop(&result) {
                    stop();
                }
                results.push((index, result));
            }
        };
        let mut results: Vec<(usize, R)> = match self.workers {
            [only] if self.stack_bytes.is_none() => run_worker(only),
            workers => {
                let count = workers.len().min(items.len());
                let results =
                    run_threads(&mut workers[..count], self.stack_bytes, run_worker, stop)?;
                results.into_iter().flatten().collect()
            }
        };
        results.sort_unstable_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}

/// Runs `work` on a new thread for each worker. Calls `stop` if a thread cannot be started.
fn run_threads<W: Send, R: Send>(
    workers: &mut [W],
    stack_bytes: Option<usize>,
    work: impl Fn(&mut W) -> R + Sync,
    stop: impl Fn(),
) -> io::Result<Vec<R>> {
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for worker in workers {
            let mut builder = thread::Builder::new();
            if let Some(bytes) = stack_bytes {
                builder = builder.stack_size(bytes);
            }
            match builder.spawn_scoped(scope, || work(worker)) {
                Ok(thread) => threads.push(thread),
                Err(error) => {
                    stop();
                    return Err(error);
                }
            }
        }
        Ok(threads.into_iter().map(join).collect())
    })
}

/// Waits for `thread` and returns its result. If the thread panicked, the caller panics too.
pub fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn results_keep_the_order_of_the_items() {
        let items: Vec<u32> = (0..500).collect();
        let mut counts = [0; 4];
        let results = ThreadPool::new(&mut counts).try_map(&items, |count, item| {
            *count += 1;
            Ok::<_, io::Error>(item * 2)
        });
        assert_eq!(results.unwrap(), (0..500).map(|item| item * 2).collect::<Vec<_>>());
        assert_eq!(counts.iter().sum::<u32>(), 500);
    }

    #[test]
    fn all_workers_run_at_the_same_time() {
        let barrier = Barrier::new(3);
        let leaders = ThreadPool::new(&mut [(); 3])
            .map_until(&[(); 3], |(), ()| barrier.wait().is_leader(), |_| false)
            .unwrap();
        assert_eq!(leaders.iter().filter(|is_leader| **is_leader).count(), 1);
    }

    #[test]
    fn a_stop_leaves_the_results_of_the_first_items() {
        let items: Vec<usize> = (0..1000).collect();
        let results = ThreadPool::new(&mut [(); 3])
            .map_until(&items, |(), item| *item, |item| *item >= 10)
            .unwrap();
        assert!((11..=13).contains(&results.len()), "{results:?}");
        assert_eq!(results, items[..results.len()]);
    }

    #[test]
    fn a_pool_with_no_workers_is_an_error_and_not_an_empty_result() {
        assert!(ThreadPool::<()>::new(&mut []).map_until(&[1], |(), _| (), |()| false).is_err());
    }
}
