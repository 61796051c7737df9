//! Shows progress on stderr: as a bar on a terminal, and otherwise as an occasional line.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use brownout_base::ProgressUpdate;
use indicatif::{HumanDuration, ProgressBar, ProgressState, ProgressStyle};

const LOG_INTERVAL_SECONDS: u64 = 30;

/// Shows the progress of the stage that started last, if it is still running.
#[derive(Debug, Default)]
pub(crate) struct ProgressDisplay(Option<StageBar>);

impl ProgressDisplay {
    /// Applies `update` to the bar `id`. An update to a bar that has been replaced is ignored.
    pub(crate) fn apply(&mut self, id: u64, update: ProgressUpdate) {
        match (update, self.0.as_mut().filter(|stage| stage.id == id)) {
            (ProgressUpdate::Started { activity, total }, _) => {
                tracing::debug!(activity, total, "a stage begins");
                // Clear the old bar before the new one is drawn.
                self.0 = None;
                self.0 = Some(StageBar::new(id, &activity, total));
            }
            (ProgressUpdate::Advanced(units), Some(stage)) => stage.advance(units),
            (ProgressUpdate::Remaining(units), Some(stage)) => {
                stage.bar.set_length(stage.bar.position().saturating_add(units));
            }
            (ProgressUpdate::Finished, Some(_)) => self.0 = None,
            (_, None) => {}
        }
    }

    /// Hides the bar while `print` runs.
    pub(crate) fn suspend(&self, print: impl FnOnce()) {
        match &self.0 {
            Some(stage) => stage.bar.suspend(print),
            None => print(),
        }
    }
}

/// The progress bar for one stage of a run. Dropping it clears the bar.
#[derive(Debug)]
struct StageBar {
    id: u64,
    bar: ProgressBar,
    /// How many log intervals had passed when the last progress line was printed.
    logged_intervals: u64,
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

impl StageBar {
    fn new(id: u64, title: &str, total: Option<u64>) -> Self {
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
        Self { id, bar, logged_intervals: 0 }
    }

    fn advance(&mut self, units: u64) {
        self.bar.inc(units);
        let due = self.bar.elapsed().as_secs() / LOG_INTERVAL_SECONDS;
        if self.logged_intervals < due && !io::stderr().is_terminal() {
            self.logged_intervals = due;
            let done = self.bar.position();
            let mut line = format!("{} {done}", self.bar.message());
            if let Some(total) = self.bar.length() {
                line += &format!("/{total}, {}", estimate(self.bar.elapsed(), done, total));
            }
            // Failing to print progress must not stop the run.
            let _ = writeln!(io::stderr(), "{line}");
        }
    }
}

impl Drop for StageBar {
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
