//! A pseudo-terminal, which makes programs flush each line as they print it.

use std::fs::File;
use std::io;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

/// The reading and the writing end of a wide terminal that passes bytes through unchanged.
/// Reading fails with `EIO` once every writer has gone.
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
