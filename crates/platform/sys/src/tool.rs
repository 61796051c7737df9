//! Runs a trusted outside program, such as `xz` or `sbatch`, and captures what it prints.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{FAST_POLL, spawn_with_death_signal};

/// Runs `command` until it exits, even after Ctrl-C. If it exceeds `timeout` or prints more than
/// `max_bytes`, its process group is killed and the error's kind is `TimedOut` or `FileTooLarge`.
pub fn output_with_timeout(
    mut command: Command,
    timeout: Duration,
    max_bytes: u64,
) -> io::Result<Output> {
    let new_file = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
    let [stdout, stderr] = [new_file()?, new_file()?];
    command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let started = Instant::now();
    let mut child = spawn_with_death_signal(command, &[])?;
    let error = loop {
        if let Some(status) = child.try_wait()? {
            return Ok(Output { status, stdout: read_all(stdout)?, stderr: read_all(stderr)? });
        }
        if started.elapsed() > timeout {
            let message = format!("the program did not finish within {timeout:?}");
            break io::Error::new(io::ErrorKind::TimedOut, message);
        }
        if stdout.metadata()?.len() + stderr.metadata()?.len() > max_bytes {
            let message = format!("the program printed more than {} MiB", max_bytes >> 20);
            break io::Error::new(io::ErrorKind::FileTooLarge, message);
        }
        std::thread::sleep(FAST_POLL);
    };
    kill_process_group(Pid::from_child(&child), Signal::KILL)?;
    child.wait()?;
    Err(error)
}

fn read_all(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_captured_and_both_limits_kill_the_program() {
        let run = |script: &str, seconds: u64| {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            output_with_timeout(command, Duration::from_secs(seconds), 1 << 20)
        };
        let output = run("echo a; echo b >&2; exit 3", 600).unwrap();
        assert_eq!(
            (output.status.code(), &*output.stdout, &*output.stderr),
            (Some(3), &b"a\n"[..], &b"b\n"[..])
        );
        assert_eq!(run("sleep 600", 0).unwrap_err().kind(), io::ErrorKind::TimedOut);
        let flood = run("head -c 2M /dev/zero; sleep 600", 600);
        assert_eq!(flood.unwrap_err().kind(), io::ErrorKind::FileTooLarge);
    }
}
