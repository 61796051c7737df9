//! Counts user-space instructions with `perf_event_open`, on machines that have the counter.

use brownout_base::ensure;
use perf_event::events::{Event, Hardware, Software};
use perf_event::{Builder, Counter, ReadFormat};

/// Counts the instructions of every program that a process starts from now on, each from its
/// `exec`. The parent process itself is not counted.
pub(crate) struct InstructionCounter {
    counter: Counter,
    /// A dummy counter that children do not inherit. If a child inherits all its parent's counters,
    /// the kernel may swap the two sets, and the originals then vanish when the child exits. Later
    /// children would go uncounted. This counter prevents that swap.
    _anchor: Counter,
}

impl InstructionCounter {
    pub(crate) fn for_children_of(parent: u32) -> Result<Self, String> {
        Self::for_event(Hardware::INSTRUCTIONS, parent)
    }

    fn for_event(event: impl Event, parent: u32) -> Result<Self, String> {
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
                "counting instructions is not permitted. Run `sysctl kernel.perf_event_paranoid=2`"
                    .to_owned()
            }
            std::io::ErrorKind::NotFound => "this machine has no instruction counter".to_owned(),
            _ => format!("instructions cannot be counted: {cause}"),
        })
    }

    pub(crate) fn read(mut self) -> Result<u64, String> {
        let read = self.counter.read_full().map_err(|cause| cause.to_string())?;
        ensure!(
            read.time_running() >= read.time_enabled(),
            "some instructions were missed: the counter was multiplexed, or a core has none"
        );
        Ok(read.count())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    /// Uses page faults, because virtual machines seldom count instructions and every kernel counts
    /// faults.
    #[test]
    fn children_are_counted_and_the_parent_is_not() {
        let faults = |script: &str| {
            let mut shell = Command::new("sh")
                .args(["-c", &format!("echo; read _; {script}; :")])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            std::io::Read::read_exact(shell.stdout.as_mut().unwrap(), &mut [0]).unwrap();
            let counter = InstructionCounter::for_event(Software::PAGE_FAULTS, shell.id());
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
