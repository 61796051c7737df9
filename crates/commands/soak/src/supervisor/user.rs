//! Interaction with the user: the confirmation prompt, the user's shell commands, and the command
//! line that reproduces a failure.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::Duration;

use brownout_process::{CommandSpec, Reaper};
use brownout_report::{Run, command_line};
use brownout_sys::{IsolationConfig, interrupt, wait_readable};

use crate::{Error, IoDialect, LbaRange, QuirkSource, SoakOptions};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);
const NO_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

/// Shows `question`, and requires a yes on stdin.
pub(super) fn confirm(run: &Run, question: &str) -> Result<(), Error> {
    run.print_status(&format!("{question}\nType yes to continue:"));
    let (stdin, mut line) = (io::stdin(), Vec::new());
    // Read one byte at a time, so that no buffering hides the next answer from `poll`.
    while line.last() != Some(&b'\n') && line.len() < 64 {
        let watched = [stdin.as_fd()].into_iter().chain(interrupt::poll_fd());
        if wait_readable(watched, NO_TIMEOUT).is_err() || interrupt::is_requested() {
            return Err(Error::Unconfirmed);
        }
        let mut byte = [0];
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

/// Runs the `-H` and `--power-cycle` commands. A process that they leave running, such as a
/// restarted server, is killed only when this value is dropped.
#[derive(Default)]
pub(super) struct UserCommands(Vec<Reaper>);

impl UserCommands {
    /// Runs `script`, the value of `option`. Any `argument` is passed in `$1` and
    /// `$BROWNOUT_MEDIUM`.
    pub(super) fn run(
        &mut self,
        option: &'static str,
        script: &OsStr,
        argument: Option<&str>,
    ) -> Result<(), Error> {
        tracing::debug!(option, ?script, "running the user's command");
        let mut reaper = Reaper::spawn(&IsolationConfig::default())?;
        let shell = [OsStr::new("sh"), OsStr::new("-c"), script, OsStr::new("sh")].into_iter();
        let result = reaper.run(&CommandSpec {
            argv: shell.chain(argument.map(OsStr::new)).map(OsString::from).collect(),
            cwd: ".".into(),
            env: argument.iter().map(|&value| ("BROWNOUT_MEDIUM".into(), value.into())).collect(),
            timeout: COMMAND_TIMEOUT,
            keep_daemons: true,
        })?;
        self.0.push(reaper);
        if !result.exit.is_success() {
            return Err(Error::Command { option, ending: result.exit, output: result.output });
        }
        Ok(())
    }
}

/// The command line that repeats this run with one request at a time. It omits `-y` on purpose, so
/// that the user must confirm again.
pub(super) fn sequential_command(options: &SoakOptions, range: LbaRange) -> String {
    let SoakOptions { load, tests, target, .. } = options;
    let fixed = format!("-d -r {},{} -w 1 -q 1 -s {}", range.first, range.count, load.seed);
    let mut words = vec!["brownout", "soak", &target.name];
    words.extend(fixed.split(' '));
    for (is_on, switch) in [
        (tests.boundaries, "-B"),
        (tests.scsi, "-X"),
        (tests.risky, "-Z"),
        (tests.write_past_end, "--write-past-end"),
        (load.audit_interval.is_none(), "-A0"),
        (matches!(options.quirks, QuirkSource::Ignored), "-K"),
    ] {
        if is_on {
            words.push(switch);
        }
    }
    let seconds = |time: Duration| format!("{}s", time.as_secs().max(1));
    let quirks_file = match &options.quirks {
        QuirkSource::File(path) => Some(path.display().to_string()),
        _ => None,
    };
    let values = [
        ("-t", Some(seconds(load.duration))),
        ("--operations", load.operations.map(|count| count.to_string())),
        ("-W", Some(seconds(target.request_timeout))),
        ("--reconnect", target.reconnect.map(seconds)),
        ("-M", load.max_transfer_bytes.map(|bytes| bytes.to_string())),
        ("--cache", target.cache.map(|cache| cache.name().to_owned())),
        ("--dialect", Some(IoDialect::join(&target.dialects, ","))),
        ("-Q", quirks_file),
        ("-k", Some(options.forced_quirks.join(","))),
        ("--include", Some(tests.include.join(","))),
        ("--exclude", Some(tests.exclude.join(","))),
        ("--ledger", options.ledger.as_ref().map(|path| path.display().to_string())),
    ];
    for (option, value) in &values {
        if let Some(value) = value.as_deref().filter(|value| !value.is_empty()) {
            words.extend([*option, value]);
        }
    }
    command_line(words)
}
