//! Tests of the debug log that `BROWNOUT_LOG` turns on.

use crate::snapshot::assert_snapshot;
use crate::support::{BROWNOUT, CHECK, RunOutput, SAFE_SAVE, SETUP, TestEnv};

fn crash_with_log(level: &str) -> RunOutput {
    let env = TestEnv::new();
    let mut command = env.command(BROWNOUT);
    command.args(["crash", "--setup", SETUP, "--check", CHECK, "--", "sh", "-c", SAFE_SAVE]);
    env.run_command(command.env("BROWNOUT_LOG", level))
}

/// Whether a process logged `message`, and was not the process that logged first.
pub(crate) fn is_logged_by_a_child(run: &RunOutput, message: &str) -> bool {
    let mut entries =
        run.text.lines().filter_map(|line| line.strip_prefix("brownout[")?.split_once(']'));
    let (main_pid, _) = entries.next().unwrap();
    entries.any(|(pid, entry)| pid != main_pid && entry.contains(message))
}

#[test]
fn a_reaper_s_log_reaches_the_user() {
    let run = crash_with_log("debug").is("PASS");
    assert!(is_logged_by_a_child(&run, "running a command"), "{}", run.text);
}

#[test]
fn an_unknown_level_is_refused() {
    assert_snapshot(&crash_with_log("loud").is("COULD-NOT-RUN").text);
}
