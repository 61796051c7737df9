//! Opens a pseudo-terminal, which makes most programs flush their output after each line.

use std::fs::File;
use std::io;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

/// Opens a raw, 1000-column pseudo-terminal, and returns its reading and writing ends. Reads fail
/// with `EIO` once every writer has closed.
pub fn raw_terminal() -> io::Result<(File, File)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = openpt(flags)?;
    unlockpt(&reader)?;
    let writer = ioctl_tiocgptpeer(&reader, flags)?;
    let mut settings = tcgetattr(&writer)?;
    settings.make_raw();
    tcsetattr(&writer, OptionalActions::Now, &settings)?;
    tcsetwinsize(&writer, Winsize { ws_row: 1000, ws_col: 1000, ws_xpixel: 0, ws_ypixel: 0 })?;
    Ok((reader.into(), writer.into()))
}
