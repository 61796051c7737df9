//! Copies the terminal report to a serial port or file, so that it survives a crash of this
//! machine.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::termios::{OutputModes, tcdrain, tcgetattr};

use crate::Error;

static OPEN_SINK: OnceLock<OpenOutputFile> = OnceLock::new();

/// A second destination for the report and progress lines: a serial port or a file.
#[derive(Clone, Debug)]
pub struct SecondaryReportOutput {
    /// A terminal device, whose speed is not changed, or a file to append to.
    pub path: PathBuf,
    /// Whether the sink replaces stdout, which then gets only the final result line.
    pub replaces_stdout: bool,
}

struct OpenOutputFile {
    file: File,
    replaces_stdout: bool,
    /// A raw terminal needs a carriage return before each newline.
    line_end: &'static str,
}

impl SecondaryReportOutput {
    /// Opens the sink. Everything printed from now on is copied to it.
    pub(crate) fn open(&self) -> Result<(), Error> {
        let open = || -> io::Result<OpenOutputFile> {
            // Without NONBLOCK, opening a port waits for a carrier.
            let flags = (OFlags::NOCTTY | OFlags::NONBLOCK).bits().cast_signed();
            let file =
                File::options().append(true).create(true).custom_flags(flags).open(&self.path)?;
            fcntl_setfl(&file, OFlags::APPEND)?;
            let adds_cr = OutputModes::OPOST | OutputModes::ONLCR;
            let is_raw = file.is_terminal() && !tcgetattr(&file)?.output_modes.contains(adds_cr);
            let line_end = if is_raw { "\r\n" } else { "\n" };
            Ok(OpenOutputFile { file, replaces_stdout: self.replaces_stdout, line_end })
        };
        let open = open().map_err(Error::writing(&self.path))?;
        OPEN_SINK.get_or_init(|| open);
        Ok(())
    }
}

/// Writes `text` without colour to the sink, if one is open. Returns whether the console should
/// also show the text.
pub(super) fn copy(text: &str) -> bool {
    let Some(open) = OPEN_SINK.get() else { return true };
    let plain = anstream::adapter::strip_str(text).to_string().replace('\n', open.line_end);
    // If writing to the sink fails, fall back to the console.
    (&open.file).write_all(plain.as_bytes()).is_err() || !open.replaces_stdout
}

/// Waits until the sink's output has been transmitted or synced to disk. Errors are ignored.
pub(super) fn flush() {
    if let Some(OpenOutputFile { file, .. }) = OPEN_SINK.get() {
        let _ = if file.is_terminal() {
            tcdrain(file).map_err(io::Error::from)
        } else {
            file.sync_data()
        };
    }
}
