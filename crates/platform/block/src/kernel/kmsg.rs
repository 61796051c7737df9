//! Reads `/dev/kmsg`, in the format of the kernel's `Documentation/ABI/testing/dev-kmsg`.

use std::fs::File;
use std::io;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// The log level `KERN_WARNING`. Lower levels are more severe.
pub(super) const WARNING: u32 = 4;
/// The maximum length of a `/dev/kmsg` record.
const MAX_RECORD_BYTES: usize = 8192;

/// One `/dev/kmsg` record that the kernel itself logged. Records from userspace are not parsed.
pub(super) struct KmsgRecord<'a> {
    pub(super) level: u32,
    /// Microseconds since boot.
    pub(super) time_us: u64,
    text: &'a str,
}

impl<'a> KmsgRecord<'a> {
    pub(super) fn parse(line: &'a str) -> Option<Self> {
        let (fields, text) = line.split_once(';')?;
        let mut fields = fields.split(',');
        // Higher bits hold the facility, which is zero only for the kernel.
        let level = fields.next()?.parse().ok().filter(|&level: &u32| level < 8)?;
        Some(Self { level, time_us: fields.nth(1)?.parse().ok()?, text })
    }

    /// The lines of the message. The kernel escapes the newlines between them.
    pub(super) fn lines(&self) -> impl Iterator<Item = &'a str> {
        self.text.split("\\x0a")
    }
}

/// Opens `/dev/kmsg` for non-blocking reads, positioned at the oldest record.
pub(super) fn open() -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open("/dev/kmsg", flags, Mode::empty())?.into())
}

/// The result of one read of `/dev/kmsg`.
pub(super) enum KmsgRead {
    Text(String),
    /// Records were overwritten before they were read.
    Overrun,
    /// There are no new records.
    End,
}

pub(super) fn read(file: &File) -> io::Result<KmsgRead> {
    let mut buffer = [0; MAX_RECORD_BYTES];
    match rustix::io::retry_on_intr(|| rustix::io::read(file, &mut buffer)) {
        Ok(0) | Err(Errno::AGAIN) => Ok(KmsgRead::End),
        Ok(len) => Ok(KmsgRead::Text(String::from_utf8_lossy(&buffer[..len]).into_owned())),
        Err(Errno::PIPE) => Ok(KmsgRead::Overrun),
        Err(errno) => Err(errno.into()),
    }
}

/// Returns up to four recent kernel warnings or errors that mention the device `name`. Returns none
/// if the log cannot be read.
pub(crate) fn device_warnings(name: &str) -> Vec<String> {
    let Ok(file) = open() else { return Vec::new() };
    let names_device = |line: &str| {
        line.split(|letter: char| !letter.is_ascii_alphanumeric()).any(|word| word == name)
    };
    let (mut lines, mut latest_us) = (Vec::<(u64, String)>::new(), 0);
    loop {
        let text = match read(&file) {
            Ok(KmsgRead::Text(text)) => text,
            Ok(KmsgRead::Overrun) => continue,
            Ok(KmsgRead::End) | Err(_) => break,
        };
        for record in text.lines().filter_map(KmsgRecord::parse) {
            latest_us = record.time_us;
            if record.level <= WARNING && names_device(record.text) {
                lines.push((record.time_us, record.text.to_owned()));
            }
        }
    }
    let recent = lines
        .drain(lines.len().saturating_sub(4)..)
        .filter(|(time_us, _)| latest_us.saturating_sub(*time_us) < 200_000);
    recent.map(|(_, text)| text).collect()
}
