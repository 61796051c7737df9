//! Progress on stderr: a bar on a terminal, and now and then a line in a log.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressState, ProgressStyle};

const LOG_EVERY_SECONDS: u64 = 30;

/// One stage of work. Its bar goes when it is dropped.
#[derive(Debug)]
pub struct Progress {
    bar: ProgressBar,
    lines_logged: AtomicU64,
}

/// The time left, at the rate of the whole stage. The recent rate would turn one hung unit into hours.
fn estimate(elapsed: Duration, done: u64, total: u64) -> String {
    let seconds = elapsed.as_secs_f64() * total.saturating_sub(done) as f64 / done as f64;
    Duration::try_from_secs_f64(seconds).map_or_else(
        |_| "no estimate yet".to_owned(),
        |left| format!("about {} left", HumanDuration(left)),
    )
}

impl Progress {
    pub(crate) fn new(what: &str, total: Option<u64>) -> Self {
        let template = match total {
            Some(_) => "{msg} [{bar:30}] {pos}/{len}, {left}",
            None => "{msg} {spinner} {pos} in {elapsed}",
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let style = style.with_key("left", |state: &ProgressState, out: &mut dyn fmt::Write| {
            // The bar writes to a string.
            let _ =
                out.write_str(&estimate(state.elapsed(), state.pos(), state.len().unwrap_or(0)));
        });
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style.progress_chars("=> ")).with_message(what.to_owned());
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self { bar, lines_logged: AtomicU64::new(0) }
    }

    /// Corrects the total: this many units are left.
    pub fn set_left(&self, left: u64) {
        self.bar.set_length(self.bar.position().saturating_add(left));
    }

    /// Hides the bar while `print` runs.
    pub fn aside(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
    }

    /// Counts one more unit as done.
    pub fn advance(&self) {
        self.bar.inc(1);
        let due = self.bar.elapsed().as_secs() / LOG_EVERY_SECONDS;
        if self.lines_logged.fetch_max(due, Ordering::Relaxed) < due && !io::stderr().is_terminal()
        {
            let left = self.bar.length().map(|total| {
                format!("/{total}, {}", estimate(self.bar.elapsed(), self.bar.position(), total))
            });
            // Progress that nobody can read is no reason to stop.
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
    fn the_estimate_is_from_the_whole_stage_and_needs_one_unit() {
        let elapsed = Duration::from_secs(490);
        assert_eq!(estimate(elapsed, 1960, 2000), "about 10 seconds left");
        assert_eq!(estimate(elapsed, 7, 5), "about 0 seconds left");
        assert_eq!(estimate(elapsed, 0, 2000), "no estimate yet");
    }
}
