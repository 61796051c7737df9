//! The user's answers, and the user's commands.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::Duration;

use brownout_process::{Job, Keeper};
use brownout_report::{Run, command_line};
use brownout_sys::{Isolation, interrupt};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{Error, QuirkSource, Sectors, SoakOptions};

const COMMAND_LIMIT: Duration = Duration::from_secs(600);

/// Shows `question`, and requires a yes on stdin.
pub(super) fn confirm(run: &Run, question: &str) -> Result<(), Error> {
    run.status(&format!("{question}\nType yes to go on:"));
    let (stdin, mut line) = (io::stdin(), Vec::new());
    // A byte at a time, so that no buffer hides the next answer from `poll`.
    while line.last() != Some(&b'\n') && line.len() < 64 {
        let watched = [stdin.as_fd()].into_iter().chain(interrupt::descriptor());
        let mut waits: Vec<PollFd<'_>> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let (waited, mut byte) = (rustix::io::retry_on_intr(|| poll(&mut waits, None)), [0]);
        if waited.is_err() || interrupt::requested() {
            return Err(Error::Unconfirmed);
        }
        match rustix::io::read(&stdin, &mut byte) {
            Ok(1) => line.push(byte[0]),
            _ if stdin.is_terminal() => return Err(Error::Unconfirmed),
            _ => break,
        }
    }
    match line.trim_ascii().to_ascii_lowercase().as_slice() {
        b"y" | b"yes" => Ok(()),
        _ => Err(Error::Unconfirmed),
    }
}

/// Runs the user's commands. What they leave running, such as a server, lasts as long as this does.
#[derive(Default)]
pub(super) struct Commands(Vec<Keeper>);

impl Commands {
    /// Runs the `script` of `option`, with `argument` in `$1` and `$BROWNOUT_MEDIUM` if there is one.
    pub(super) fn run(
        &mut self,
        option: &'static str,
        script: &OsStr,
        argument: Option<&str>,
    ) -> Result<(), Error> {
        let mut keeper = Keeper::start(&Isolation::default())?;
        let shell = [OsStr::new("sh"), OsStr::new("-c"), script, OsStr::new("sh")].into_iter();
        let outcome = keeper.run(&Job {
            argv: shell.chain(argument.map(OsStr::new)).map(OsString::from).collect(),
            cwd: ".".into(),
            env: argument.iter().map(|&value| ("BROWNOUT_MEDIUM".into(), value.into())).collect(),
            limit: COMMAND_LIMIT,
            spare_descendants: true,
        })?;
        self.0.push(keeper);
        if outcome.ending.is_success() {
            Ok(())
        } else {
            Err(Error::Command { option, ending: outcome.ending, output: outcome.output })
        }
    }
}

/// The command that makes the same traffic, one request at a time. It leaves out `-y` on purpose.
pub(super) fn sequential_command(options: &SoakOptions, range: Sectors) -> String {
    let (load, probes, reach) = (&options.load, &options.probes, &options.reach);
    let mut words = format!("-d -r {},{} -w 1 -q 1 -s {}", range.first, range.count, load.seed);
    let switches = [
        (probes.boundaries, " -B"),
        (probes.scsi, " -X"),
        (probes.risky, " -Z"),
        (probes.write_past_end, " --write-past-end"),
        (load.audit_every.is_none(), " -A 0"),
        (matches!(options.quirks, QuirkSource::Ignored), " -K"),
    ];
    words.extend(switches.into_iter().filter_map(|(is_on, switch)| is_on.then_some(switch)));
    let list = |items: Vec<&str>| Some(items.join(",")).filter(|list| !list.is_empty());
    let strings = |items: &[String]| list(items.iter().map(String::as_str).collect());
    let values = [
        ("-t", Some(format!("{}s", load.time.as_secs().max(1)))),
        ("-M", load.most_transfer_bytes.map(|bytes| bytes.to_string())),
        ("--cache", reach.cache.map(|cache| cache.name().to_owned())),
        ("--dialect", list(reach.dialects.iter().map(|dialect| dialect.name()).collect())),
        (
            "-Q",
            if let QuirkSource::File(path) = &options.quirks {
                Some(path.display().to_string())
            } else {
                None
            },
        ),
        ("-k", strings(&options.forced)),
        ("--include", strings(&probes.include)),
        ("--exclude", strings(&probes.exclude)),
        ("--ledger", options.ledger.as_ref().map(|path| path.display().to_string())),
    ];
    let values =
        values.iter().filter_map(|(option, value)| Some([*option, value.as_deref()?])).flatten();
    command_line(
        ["brownout", "soak", &reach.name].into_iter().chain(words.split(' ')).chain(values),
    )
}
