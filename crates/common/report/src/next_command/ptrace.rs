//! The next command for a run in which ptrace was refused.

use std::fs;
use std::path::{Path, PathBuf};

use super::{NextCommand, shell_word};

/// The likeliest reason why ptrace is refused.
enum PtraceBlocker {
    /// A debugger or `strace` already traces brownout.
    Tracer,
    /// `kernel.yama.ptrace_scope` is 2, which allows ptrace only to root.
    Yama,
    /// A container, whose id is also its host name unless the user has changed that.
    Container {
        engine: &'static str,
        id: String,
        cwd: PathBuf,
        brownout: PathBuf,
    },
    Unknown,
}

impl PtraceBlocker {
    fn detect() -> Option<Self> {
        // brownout: allow(error-as-fact) it only chooses a hint
        let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
        if !read("/proc/self/status").contains("\nTracerPid:\t0\n") {
            return Some(Self::Tracer);
        }
        for (marker, engine) in [("/run/.containerenv", "podman"), ("/.dockerenv", "docker")] {
            // brownout: allow(exists) it only chooses a hint
            if Path::new(marker).exists() {
                let id = read("/proc/sys/kernel/hostname").trim().to_owned();
                let (cwd, brownout) =
                    std::env::current_dir().ok().zip(std::env::current_exe().ok())?;
                return Some(Self::Container { engine, id, cwd, brownout });
            }
        }
        (read("/proc/sys/kernel/yama/ptrace_scope").trim() == "2").then_some(Self::Yama)
    }
}

impl NextCommand {
    /// Changes the command so that it runs where ptrace is allowed.
    #[must_use]
    pub fn with_ptrace_allowed(self) -> Self {
        self.avoiding(PtraceBlocker::detect().unwrap_or(PtraceBlocker::Unknown))
    }

    fn avoiding(self, blocker: PtraceBlocker) -> Self {
        match blocker {
            PtraceBlocker::Tracer => self.after_step("leave the debugger or strace"),
            PtraceBlocker::Yama => self.after_command("sudo sysctl kernel.yama.ptrace_scope=1"),
            PtraceBlocker::Container { engine, id, cwd, brownout } => {
                // A running container cannot be given a capability, so a new one is needed.
                let id = shell_word(id);
                let prefix = format!(
                    "{engine} run --rm --cap-add SYS_PTRACE --volumes-from {id} --workdir {} \
                     --entrypoint '' \"$({engine} commit {id})\" ",
                    shell_word(cwd)
                );
                Self { prefix, program: brownout.into(), ..self }.after_step(
                    "go to the container's host. The command saves this container as an image, and \
                     runs in a copy of it that allows ptrace",
                )
            }
            PtraceBlocker::Unknown => {
                self.after_step("allow ptrace in this sandbox, or go to a machine that allows it")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::command;
    use super::*;

    #[test]
    fn the_users_command_is_repeated_where_ptrace_is_allowed() {
        let (id, cwd, brownout) = ("c1".into(), "/my app".into(), "/bin/brownout".into());
        let container = PtraceBlocker::Container { engine: "docker", id, cwd, brownout };
        assert_eq!(
            command("crash -- app").avoiding(container).line(),
            "docker run --rm --cap-add SYS_PTRACE --volumes-from c1 --workdir '/my app' \
             --entrypoint '' \"$(docker commit c1)\" /bin/brownout crash -- app"
        );
        assert_eq!(
            command("run").avoiding(PtraceBlocker::Yama).line(),
            "sudo sysctl kernel.yama.ptrace_scope=1 && brownout run"
        );
    }
}
