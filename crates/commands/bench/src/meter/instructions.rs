//! Instructions outside the kernel, where the machine counts them.

use perf_event::events::{Event, Hardware, Software};
use perf_event::{Builder, Counter, ReadFormat};

/// A count for all that a process starts from now on, each from its `exec`. The process itself is not counted.
pub(crate) struct Instructions {
    counter: Counter,
    /// A child that inherits every counter may swap them with its parent, and take the original along when it exits.
    /// Its later siblings then go uncounted. One that is not inherited rules the swap out.
    _anchor: Counter,
}

impl Instructions {
    pub(crate) fn under(parent: u32) -> Result<Self, String> {
        Self::of(Hardware::INSTRUCTIONS, parent)
    }

    fn of(event: impl Event, parent: u32) -> Result<Self, String> {
        let mut builder = Builder::new(event);
        builder.observe_pid(parent.cast_signed()).inherit(true).enabled(false).enable_on_exec(true);
        builder
            .exclude_kernel(true)
            .exclude_hv(true)
            .read_format(ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING);
        let both = builder.build().and_then(|counter| {
            let anchor = builder.event(Software::DUMMY).inherit(false).build()?;
            Ok(Self { counter, _anchor: anchor })
        });
        both.map_err(|cause| match cause.kind() {
            std::io::ErrorKind::PermissionDenied => {
                "counting is not allowed: `sysctl kernel.perf_event_paranoid=2` allows it"
                    .to_owned()
            }
            std::io::ErrorKind::NotFound => "this machine does not count instructions".to_owned(),
            _ => format!("instructions cannot be counted: {cause}"),
        })
    }

    pub(crate) fn read(mut self) -> Result<u64, String> {
        let read = self.counter.read_full().map_err(|cause| cause.to_string())?;
        if read.time_running() < read.time_enabled() {
            return Err("the counter was shared, or a core has none, so it missed some".to_owned());
        }
        Ok(read.count())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    /// Virtual machines seldom count instructions, and every kernel counts page faults in the same way.
    #[test]
    fn what_a_process_starts_is_counted() {
        let faults = |script: &str| {
            let mut shell = Command::new("sh")
                .args(["-c", &format!("echo; read _; {script}; :")])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            std::io::Read::read_exact(shell.stdout.as_mut().unwrap(), &mut [0]).unwrap();
            let counter = Instructions::of(Software::PAGE_FAULTS, shell.id());
            shell.stdin.take().unwrap().write_all(b"\n").unwrap();
            shell.wait().unwrap();
            counter.map(|counter| counter.read().unwrap())
        };
        match faults("env true") {
            Ok(once) => {
                for _ in 0..10 {
                    let thrice = faults("env true; env true; env true").unwrap();
                    assert!(once > 0 && 2 * thrice > 5 * once, "{thrice} against {once}");
                }
                assert_eq!(faults(":"), Ok(0));
            }
            Err(reason) => {
                assert!(std::env::var_os("CI").is_none(), "{reason}");
                writeln!(std::io::stderr(), "skipped: {reason}").unwrap();
            }
        }
    }
}
