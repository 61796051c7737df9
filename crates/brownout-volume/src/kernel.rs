//! What the kernel says while a run lasts.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use brownout_core::{Check, Run, Status};
use brownout_model::counted;
use rustix::fs::{Mode, OFlags};

const WARNING: u32 = 4;
/// How lines start that report a bug of the kernel's own.
const BUGS: [&str; 7] = [
    "WARNING:",
    "BUG:",
    "kernel BUG at",
    "Oops:",
    "UBSAN:",
    "general protection fault",
    "INFO: task ",
];
const MOST_QUOTED: usize = 40;

/// A reader of `/dev/kmsg`.
pub struct KernelLog {
    file: io::Result<File>,
    /// Messages of the level "warning" or worse.
    warnings: u64,
    bugs: u64,
    /// The first report of a bug.
    quoted: Vec<String>,
    has_gaps: bool,
}

/// The level, the microseconds since boot, and the text of a record that the kernel itself made.
fn parse(record: &str) -> Option<(u32, u64, &str)> {
    let (fields, text) = record.split_once(';')?;
    let mut fields = fields.split(',');
    let level = fields.next()?.parse().ok().filter(|&level: &u32| level < 8)?;
    Some((level, fields.nth(1)?.parse().ok()?, text.lines().next()?))
}

fn open() -> io::Result<File> {
    Ok(rustix::fs::open(
        "/dev/kmsg",
        OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?
    .into())
}

/// Gives `take` each record that is waiting. Says whether any had been overwritten.
fn drain(mut file: &File, mut take: impl FnMut(u32, u64, &str)) -> bool {
    let (mut record, mut has_gaps) = ([0; 8192], false);
    loop {
        match file.read(&mut record) {
            Ok(len @ 1..) => {
                if let Some((level, time, text)) = parse(&String::from_utf8_lossy(&record[..len])) {
                    take(level, time, text);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => has_gaps = true,
            _ => return has_gaps,
        }
    }
}

/// The kernel's latest complaints about the device called `name`, if its log can be read.
pub(crate) fn complaints(name: &str) -> Vec<String> {
    let mut lines: Vec<(u64, String)> = Vec::new();
    let mut latest = 0;
    if let Ok(file) = open() {
        drain(&file, |level, time, text| {
            latest = time;
            if level <= WARNING
                && text
                    .split(|letter: char| !letter.is_ascii_alphanumeric())
                    .any(|word| word == name)
            {
                lines.push((time, text.to_owned()));
            }
        });
    }
    let recent = lines
        .drain(lines.len().saturating_sub(4)..)
        .filter(|(time, _)| latest.saturating_sub(*time) < 200_000);
    recent.map(|(_, text)| text).collect()
}

impl KernelLog {
    /// Starts with the next message.
    pub fn follow() -> Self {
        let file = open().and_then(|mut file| file.seek(SeekFrom::End(0)).map(|_| file));
        Self { file, warnings: 0, bugs: 0, quoted: Vec::new(), has_gaps: false }
    }

    fn take(&mut self, level: u32, text: &str) {
        // It limits the rate of its routine messages, and says so as a warning.
        if text.ends_with(" callbacks suppressed") {
            return;
        }
        self.warnings += u64::from(level <= WARNING);
        self.bugs += u64::from(BUGS.iter().any(|start| text.starts_with(start)));
        if self.bugs == 1 && self.quoted.len() < MOST_QUOTED && level <= WARNING {
            self.quoted.push(text.to_owned());
        }
    }

    /// Reads what is new. The kernel keeps only so much.
    fn catch_up(&mut self) {
        let mut new = Vec::new();
        if let Ok(file) = &self.file {
            self.has_gaps |= drain(file, |level, _, text| new.push((level, text.to_owned())));
        }
        new.iter().for_each(|(level, text)| self.take(*level, text));
    }

    /// Reads what is new, and gives the check `kernel/log` if that has just become a warning.
    pub fn alarm(&mut self) -> Option<Check> {
        let is_calm = |log: &Self| log.bugs == 0 && !log.has_gaps;
        let was_calm = is_calm(self);
        self.catch_up();
        (was_calm && !is_calm(self)).then(|| self.so_far().0)
    }

    /// The check `kernel/log`, and the counts if there are any.
    pub fn sum_up(mut self) -> (Check, Vec<(&'static str, u64)>) {
        self.catch_up();
        self.so_far()
    }

    /// Reports that check and those counts.
    pub fn report(self, run: &Run) {
        let (check, counts) = self.sum_up();
        counts.into_iter().for_each(|(name, value)| run.count(name, value));
        run.check(check);
    }

    fn so_far(&self) -> (Check, Vec<(&'static str, u64)>) {
        let check = |status: Status, message: String| Check::new("kernel/log", status, message);
        if let Err(cause) = &self.file {
            return (
                check(
                    Status::Skipped,
                    format!("the kernel's log was not watched: /dev/kmsg gives {cause}"),
                ),
                Vec::new(),
            );
        }
        let warnings = counted(self.warnings, "warning or error message");
        let mut check = match (self.bugs, self.has_gaps) {
            (0, false) => {
                check(Status::Pass, format!("the kernel reported no bug, and logged {warnings}"))
            }
            (0, true) => check(
                Status::Warn,
                "the kernel's log overflowed, so a report of a bug may have been missed".to_owned(),
            ),
            (bugs, _) => check(
                Status::Warn,
                format!("the kernel reported {} of its own during the run", counted(bugs, "bug")),
            )
            .note("beware", "the log is the whole machine's, so something else may be the cause"),
        };
        check.detail.excerpt.clone_from(&self.quoted);
        (check, vec![("kernel_warnings_count", self.warnings), ("kernel_bugs_count", self.bugs)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heard(records: &[&str]) -> (Check, Vec<(&'static str, u64)>) {
        let mut log = KernelLog {
            file: File::open("/dev/null"),
            warnings: 0,
            bugs: 0,
            quoted: Vec::new(),
            has_gaps: false,
        };
        records
            .iter()
            .filter_map(|record| parse(record))
            .for_each(|(level, _, text)| log.take(level, text));
        log.sum_up()
    }

    #[test]
    fn a_bug_is_quoted_and_a_healthy_log_or_a_programs_line_is_none() {
        let healthy = [
            "6,9,100,-;EXT4-fs (loop0): recovery complete\n",
            "3,10,101,-;Buffer I/O error on dev loop0\n SUBSYSTEM=block\n",
            "12,11,102,-;WARNING: from a program\n",
        ];
        let (check, counts) = heard(&healthy);
        assert_eq!((check.status, counts[0].1), (Status::Pass, 1));
        let (check, counts) = heard(&[
            healthy[1],
            "4,12,103,-;WARNING: CPU: 1 PID: 7 at fs/buffer.c:1 f+0x1/0x2\n",
            "4,13,104,-;Call Trace:\n",
        ]);
        assert_eq!((check.status, counts[1].1, check.detail.excerpt.len()), (Status::Warn, 1, 2));
    }

    #[test]
    fn the_first_report_of_a_bug_is_an_alarm_and_no_other_is() {
        let (records, mut kernel) = io::pipe().unwrap();
        rustix::fs::fcntl_setfl(&records, OFlags::NONBLOCK).unwrap();
        let file = Ok(std::os::fd::OwnedFd::from(records).into());
        let mut log = KernelLog { file, warnings: 0, bugs: 0, quoted: Vec::new(), has_gaps: false };
        let alarms = ["6,1,1,-;mounted\n", "4,2,2,-;BUG: a\n", "4,3,3,-;BUG: b\n"].map(|record| {
            io::Write::write_all(&mut kernel, record.as_bytes()).unwrap();
            log.alarm().map(|check| check.status)
        });
        assert_eq!(alarms, [None, Some(Status::Warn), None]);
    }

    #[test]
    fn no_damaged_record_panics() {
        brownout_mangle::fuzz(
            "4,12,103,-;WARNING: CPU: 1 PID: 7 at fs/buffer.c:1 f+0x1/0x2\n",
            |text| heard(&[text]).0.status == Status::Warn,
        );
    }
}
