//! A second place for the report, which outlasts a crash of this machine: a serial port, or a file.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags, fcntl_setfl};
use rustix::termios::{OutputModes, tcdrain, tcgetattr};

use crate::Error;

static OPEN: OnceLock<Open> = OnceLock::new();

/// Where the report and the progress go as well.
#[derive(Clone, Debug)]
pub struct Sink {
    /// A terminal device, whose speed is left as it is, or a file that is added to.
    pub path: PathBuf,
    /// Whether stdout gets nothing but the result.
    pub is_alone: bool,
}

struct Open {
    file: File,
    is_alone: bool,
    /// A raw terminal needs a carriage return before each newline.
    line_end: &'static str,
}

impl Sink {
    /// From now on it gets all that is printed.
    pub(crate) fn open(&self) -> Result<(), Error> {
        let open = || {
            // Without NONBLOCK, opening a port waits for a carrier.
            let flags =
                OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::NOCTTY | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(
                &self.path,
                flags | OFlags::NONBLOCK,
                Mode::from(0o666),
            )?);
            fcntl_setfl(&file, OFlags::APPEND)?;
            let is_raw = file.is_terminal()
                && !tcgetattr(&file)?
                    .output_modes
                    .contains(OutputModes::OPOST | OutputModes::ONLCR);
            Ok::<Open, io::Error>(Open {
                file,
                is_alone: self.is_alone,
                line_end: if is_raw { "\r\n" } else { "\n" },
            })
        };
        let open = open().map_err(|cause| Error::Write { path: self.path.clone(), cause })?;
        OPEN.get_or_init(|| open);
        Ok(())
    }
}

/// Writes `text`, without colour, to any sink. Says whether the console should have it too.
pub(super) fn copy(text: &str) -> bool {
    let Some(open) = OPEN.get() else { return true };
    let plain = anstream::adapter::strip_str(text).to_string().replace('\n', open.line_end);
    // If the sink has failed, the console is all that is left.
    (&open.file).write_all(plain.as_bytes()).is_err() || !open.is_alone
}

/// Returns when what the sink was given has left this machine's memory, if it can be made to.
pub(super) fn settle() {
    if let Some(Open { file, .. }) = OPEN.get() {
        let _ = if file.is_terminal() {
            tcdrain(file).map_err(io::Error::from)
        } else {
            file.sync_data()
        };
    }
}
