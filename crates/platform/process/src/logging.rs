//! The debug log that `BROWNOUT_LOG` turns on.
//!
//! Every brownout process writes its log to its own stderr, one line for each entry. A parent
//! recognises those lines in the output of a child and passes them on, so all reach the user.

use std::fmt;
use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// The environment variable that holds the log level.
pub const LOG_VARIABLE: &str = "BROWNOUT_LOG";

/// Each log line starts with this text and the id of the process.
const LINE_START: &str = "brownout[";

/// The value of `BROWNOUT_LOG` is not a log level.
#[derive(Debug, thiserror::Error)]
#[error("{LOG_VARIABLE} is {0:?}. Set it to off, error, warn, info, debug or trace")]
pub struct InvalidLogLevel(String);

/// Starts this process's log, if `BROWNOUT_LOG` is set.
pub fn init_logging() -> Result<(), InvalidLogLevel> {
    let Some(value) = std::env::var_os(LOG_VARIABLE) else { return Ok(()) };
    let value = value.to_string_lossy();
    let level: LevelFilter =
        value.trim().parse().map_err(|_| InvalidLogLevel(value.to_string()))?;
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_timer(ProcessAndTime)
        .with_writer(|| LogWriter)
        // Reporting a failed write would panic if stderr is closed.
        .log_internal_errors(false)
        .finish();
    // This fails only if the log has already been started.
    let _ = tracing::subscriber::set_global_default(subscriber);
    Ok(())
}

/// If `line` of a child's output belongs to its log, copies the line to this process's log and
/// returns true.
pub(crate) fn forward_child_line(line: &str) -> bool {
    let is_log_line = LevelFilter::current() != LevelFilter::OFF && line.starts_with(LINE_START);
    if is_log_line {
        // A log that cannot be written is no reason to stop.
        let _ = LogWriter.write_all(line.as_bytes());
    }
    is_log_line
}

/// Formats the start of a log line.
struct ProcessAndTime;

impl FormatTime for ProcessAndTime {
    fn format_time(&self, out: &mut Writer<'_>) -> fmt::Result {
        write!(out, "{LINE_START}{}] ", std::process::id())?;
        SystemTime.format_time(out)
    }
}

/// Writes each log entry to stderr as one line, with control characters escaped.
struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let line = brownout_base::printable(entry.trim_ascii_end()) + "\n";
        // A child's stdout and stderr share a pipe. The lock keeps this line out of a message.
        let _stdout = io::stdout().lock();
        io::stderr().write_all(line.as_bytes())?;
        Ok(entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
