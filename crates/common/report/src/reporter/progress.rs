//! Shows progress on stderr: as a bar on a terminal, and otherwise as an occasional line.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressState, ProgressStyle};

const LOG_INTERVAL_SECONDS: u64 = 30;

/// The progress bar for one stage of a run. Dropping it clears the bar.
#[derive(Debug)]
pub struct Progress {
    bar: ProgressBar,
    lines_logged: AtomicU64,
}

/// Estimates the remaining time from the average rate of the whole stage. Using the recent rate
/// would let one hung unit inflate the estimate to hours.
fn estimate(elapsed: Duration, done: u64, total: u64) -> String {
    let seconds = elapsed.as_secs_f64() * total.saturating_sub(done) as f64 / done as f64;
    Duration::try_from_secs_f64(seconds).map_or_else(
        |_| "no estimate yet".to_owned(),
        |left| format!("about {} left", HumanDuration(left)),
    )
}

impl Progress {
    pub(crate) fn new(title: &str, total: Option<u64>) -> Self {
        let template = match total {
            Some(_) => "{msg} [{bar:30}] {pos}/{len}, {left}",
            None => "{msg} {spinner} {pos} in {elapsed}",
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let style = style.with_key("left", |state: &ProgressState, out: &mut dyn fmt::Write| {
            // The bar writes to a `String`, which cannot fail.
            let _ =
                out.write_str(&estimate(state.elapsed(), state.pos(), state.len().unwrap_or(0)));
        });
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style.progress_chars("=> ")).with_message(title.to_owned());
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self { bar, lines_logged: AtomicU64::new(0) }
    }

    /// Adjusts the total so that `remaining` units are left.
    pub fn set_remaining(&self, remaining: u64) {
        self.bar.set_length(self.bar.position().saturating_add(remaining));
    }

    /// Hides the bar while `print` runs.
    pub fn suspend(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
    }

    /// Counts one more unit as done.
    pub fn advance(&self) {
        self.bar.inc(1);
        let due = self.bar.elapsed().as_secs() / LOG_INTERVAL_SECONDS;
        if self.lines_logged.fetch_max(due, Ordering::Relaxed) < due && !io::stderr().is_terminal()
        {
            let left = self.bar.length().map(|total| {
                format!("/{total}, {}", estimate(self.bar.elapsed(), self.bar.position(), total))
            });
            // Failing to print progress must not stop the run.
            let _ = writeln!(
                io::stderr(),
                "{} {}{}",
                self.bar.message(),
                self.bar.position(),
                left.unwrap_or_default()
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_uses_the_average_rate_and_needs_one_finished_unit() {
        let elapsed = Duration::from_secs(490);
        assert_eq!(estimate(elapsed, 1960, 2000), "about 10 seconds left");
        assert_eq!(estimate(elapsed, 7, 5), "about 0 seconds left");
        assert_eq!(estimate(elapsed, 0, 2000), "no estimate yet");
    }
}
