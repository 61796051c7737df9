//! Names sandboxes. A sandbox is the directory that a run creates on the filesystem under test.
//!
//! The name identifies the process that created the sandbox, so that a later run can remove the
//! sandbox of a killed run. A lock would not work: the filesystem may not support locks, and an
//! open file would prevent remounting it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::workspace::random_name;

const PREFIX: &str = "brownout-";
/// After the prefix come this many hexadecimal digits of the scope, the process id and a nonce.
const SCOPE_DIGITS: usize = 10;
const PID_DIGITS: usize = 6;
const NONCE_DIGITS: usize = 5;

/// Identifies the boot and the PID namespace in which this process's id has a meaning.
fn scope() -> Option<u64> {
    // brownout: allow(error-as-fact) without a scope, no sandbox counts as abandoned
    let boot = fs::read_to_string(brownout_sys::BOOT_ID_FILE).ok()?.replace('-', "");
    // brownout: allow(error-as-fact) without a scope, no sandbox counts as abandoned
    let namespace = fs::metadata("/proc/self/ns/pid").ok()?.ino();
    let boot = u64::from_str_radix(boot.get(..SCOPE_DIGITS)?, 16).ok()?;
    Some((boot ^ namespace) & ((1 << (4 * SCOPE_DIGITS)) - 1))
}

/// A name for a new sandbox of this process. If `is_kept`, later runs will not remove the sandbox.
pub(crate) fn new_name(is_kept: bool) -> Result<String, String> {
    let random = random_name()?;
    Ok(match scope().filter(|_| !is_kept) {
        Some(scope) => format_name(scope, std::process::id(), &random),
        None => format!("{PREFIX}{random}"),
    })
}

fn format_name(scope: u64, pid: u32, random: &str) -> String {
    format!("{PREFIX}{scope:0SCOPE_DIGITS$x}{pid:0PID_DIGITS$x}{random:.NONCE_DIGITS$}")
}

/// The scope and process that created the sandbox `name`, or `None` if the name does not encode
/// them.
fn creator(name: &str) -> Option<(u64, Pid)> {
    let digits = name.strip_prefix(PREFIX)?;
    let is_well_formed = digits.len() == SCOPE_DIGITS + PID_DIGITS + NONCE_DIGITS
        && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    if !is_well_formed {
        return None;
    }
    let (scope, rest) = digits.split_at(SCOPE_DIGITS);
    let pid = i32::from_str_radix(&rest[..PID_DIGITS], 16).ok()?;
    Some((u64::from_str_radix(scope, 16).ok()?, Pid::from_raw(pid)?))
}

/// Whether `name` is a sandbox whose process has exited. A sandbox from another machine, boot or
/// container may still be in use, so it never counts as abandoned.
pub(crate) fn is_abandoned(name: &str) -> bool {
    creator(name).is_some_and(|(made_in, pid)| {
        scope() == Some(made_in) && test_kill_process(pid) == Err(Errno::SRCH)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sandbox_of_an_ended_process_in_this_scope_is_abandoned() {
        // No process has an id above 2^22.
        let (here, ended) = (scope().unwrap(), (1 << 22) + 1);
        assert!(is_abandoned(&format_name(here, ended, "0123456789ab")));
        let others = [
            format_name(here ^ 1, ended, "0123456789ab"),
            format_name(here, ended, "notes"),
            new_name(false).unwrap(),
            new_name(true).unwrap(),
        ];
        assert!(!others.iter().any(|name| is_abandoned(name)));
        assert!(creator(&new_name(false).unwrap()).is_some() && creator(&others[3]).is_none());
    }
}
