//! Runs a gate's shell commands, within the gate's timeout and the run's time budget.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_process::{CommandSpec, Reaper, ReaperError, ScratchDir};
use brownout_sys::{AtPath, ProcessExit, interrupt};

use crate::Error;
use crate::script::{IgnoredFailure, ProbedScript, ScriptFailureScope};
use crate::tree::git_root;

const MAX_OUTPUT_MIB: u64 = 64;
/// The file in the scratch directory that holds what the last command printed.
const OUTPUT_FILE: &str = "output";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How much of a command's output is shown. It is taken from the end, where test runners list
/// failures.
const SHOWN_BYTES: usize = 16 << 10;
const SEE_OUTPUT: &str = "See its output for the cause";
const SIGKILL: i32 = 9;
/// Unsets the variables that git sets for a hook. In a scratch copy they would point git at the
/// real repository.
const UNSET_GIT_VARS: &str =
    "unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_COMMON_DIR GIT_PREFIX; ";

/// The time limit for a whole run of `brownout gate`.
#[derive(Clone, Copy)]
pub(crate) struct WholeRunTimeLimit {
    pub(crate) started: Instant,
    pub(crate) total: Option<Duration>,
}

impl WholeRunTimeLimit {
    /// The time that remains. If none does, the error says `when` the budget ran out.
    pub(crate) fn remaining(self, when: &'static str) -> Result<Duration, Error> {
        if interrupt::is_requested() {
            return Err(ReaperError::Interrupted.into());
        }
        let Some(total) = self.total else { return Ok(Duration::MAX) };
        total.checked_sub(self.started.elapsed()).ok_or(Error::BudgetExhausted(total.into(), when))
    }
}

/// The working directory, extra environment and `"$@"` of a gate's shell command.
#[derive(Clone, Default)]
pub(crate) struct ShellContext {
    pub(crate) dir: PathBuf,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) arguments: Vec<OsString>,
}

impl ShellContext {
    pub(crate) fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), ..Self::default() }
    }

    pub(crate) fn with_arguments(self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        Self { arguments: arguments.into_iter().map(|it| it.as_ref().into()).collect(), ..self }
    }
}

/// The exit status and output of a gate's shell command.
pub(crate) struct ShellOutput {
    pub(crate) exit: ProcessExit,
    /// The output to show the user, which is only the end of a long output.
    pub(crate) excerpt: String,
    /// The whole output. It is empty unless the caller asked for it or the command failed.
    pub(crate) bytes: Vec<u8>,
}

impl ShellOutput {
    pub(crate) fn text(&self) -> String {
        strip_ansi(&self.bytes)
    }
}

/// Runs shell commands for one worker thread, with its own reaper and scratch directory.
pub(crate) struct ShellRunner {
    reaper: Option<Reaper>,
    /// Declared after the reaper, so that the directory is removed only once no process uses it.
    scratch: ScratchDir,
    pub(crate) budget: WholeRunTimeLimit,
    pub(crate) timeout: Option<Duration>,
}

impl ShellRunner {
    /// Creates a runner for the gates of the tree at `root`.
    pub(crate) fn new(budget: WholeRunTimeLimit, root: &Path) -> Result<Self, Error> {
        let scratch = scratch_outside(git_root(root)?.unwrap_or(root))?;
        Ok(Self { reaper: None, scratch, budget, timeout: None })
    }

    /// Creates a scratch directory that is removed when it is dropped.
    pub(crate) fn scratch_dir(&self) -> Result<ScratchDir, Error> {
        Ok(ScratchDir::new(self.scratch.path()).at(self.scratch.path())?)
    }

    /// Runs the user's `command` with probes. An exit that means "could not run", such as status
    /// 127 or a timeout, is an error.
    pub(crate) fn run(
        &mut self,
        command: &str,
        policy: ScriptFailureScope<'_>,
        context: &ShellContext,
        needs_output: bool,
    ) -> Result<ShellOutput, Error> {
        let probed = ProbedScript::new(command, policy, self.scratch.path())?;
        let mut output = self.run_unchecked(&probed.text, context, needs_output)?;
        let has_set_up = matches!(policy, ScriptFailureScope::LastStatement { .. });
        if output.exit.is_success() || has_set_up {
            let log = self.scratch.path().join(OUTPUT_FILE);
            match probed.ignored_failure(&log)? {
                None => {}
                Some(IgnoredFailure { description, .. }) if has_set_up => {
                    return Err(Error::SetUp { description, output: output.excerpt });
                }
                Some(IgnoredFailure { description, advice: Some(advice), .. }) => {
                    return Err(Error::Ambiguous { description, advice, output: output.excerpt });
                }
                Some(IgnoredFailure { description, status, advice: None }) => {
                    output.exit = ProcessExit::Exited(status.into());
                    output.bytes = std::fs::read(&log).at(&log)?;
                    output.excerpt = format!(
                        "{}brownout: {description}, and the script ignored that. If it is harmless, add \
                         `|| true`",
                        output.excerpt.lines().flat_map(|line| [line, "\n"]).collect::<String>()
                    );
                }
            }
        }
        let remedy = match output.exit {
            ProcessExit::Exited(2) => {
                "See its output. Status 2 means could-not-run, so make a failing check exit with 1"
            }
            ProcessExit::Exited(126) => "Make the program executable",
            ProcessExit::Exited(127) => "Install the program, and list it in `needs`",
            ProcessExit::Signalled(SIGKILL) | ProcessExit::Exited(137) => {
                "Check that it had enough memory"
            }
            ProcessExit::TimedOut(_) => "Raise the gate's timeout if it needs longer",
            _ => return Ok(output),
        };
        Err(could_not_run(command, output, remedy))
    }

    /// Runs a command that must succeed.
    pub(crate) fn run_checked(
        &mut self,
        command: &str,
        context: &ShellContext,
    ) -> Result<(), Error> {
        let output = self.run(command, ScriptFailureScope::AnyStatement, context, true)?;
        if output.exit.is_success() {
            Ok(())
        } else {
            Err(could_not_run(command, output, SEE_OUTPUT))
        }
    }

    /// Runs git with `arguments` in `dir`, and returns its stdout.
    pub(crate) fn git(
        &mut self,
        dir: &Path,
        arguments: &[impl AsRef<OsStr>],
    ) -> Result<Vec<u8>, Error> {
        let context = ShellContext::new(dir).with_arguments(arguments);
        // Discard stderr so that warnings do not mix with the answer. On failure, run git again to
        // capture the error.
        let output = self.run_unchecked(r#"git "$@" 2>/dev/null || git "$@""#, &context, true)?;
        if output.exit.is_success() {
            return Ok(output.bytes);
        }
        let command = format!("git {}", context.arguments.join(" ".as_ref()).display());
        Err(could_not_run(&command, output, SEE_OUTPUT))
    }

    /// The path of the file `name` in the git directory of the repository at `dir`.
    pub(crate) fn git_path(&mut self, dir: &Path, name: &str) -> Result<PathBuf, Error> {
        let mut answer = self.git(dir, &["rev-parse", "--git-path", name])?;
        answer.pop_if(|byte| *byte == b'\n');
        Ok(dir.join(OsString::from_vec(answer)))
    }

    /// Runs `command` without probes, and returns its output however it exits.
    pub(crate) fn run_unchecked(
        &mut self,
        command: &str,
        context: &ShellContext,
        needs_output: bool,
    ) -> Result<ShellOutput, Error> {
        let remaining = self.budget.remaining("before the gate finished")?;
        let script = format!("{UNSET_GIT_VARS}{command}");
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT).min(remaining);
        let mut spec = CommandSpec::shell(&script, &context.dir, timeout);
        spec.argv.extend_from_slice(&context.arguments);
        spec.env = context.env.clone();
        let mut reaper =
            self.reaper.take().map_or_else(|| Reaper::spawn(&Default::default()), Ok)?;
        let (log, max_bytes) = (self.scratch.path().join(OUTPUT_FILE), MAX_OUTPUT_MIB << 20);
        let result = reaper.run_logged(&spec, &log, max_bytes + 1)?;
        self.reaper = Some(reaper);
        if matches!(result.exit, ProcessExit::TimedOut(_)) {
            self.budget.remaining("while the gate ran, so its command was killed")?;
        }
        let is_wanted = needs_output || !result.exit.is_success();
        let bytes = if is_wanted { std::fs::read(&log).at(&log)? } else { Vec::new() };
        let is_complete = bytes.len() as u64 <= max_bytes;
        if needs_output && !is_complete {
            return Err(Error::TooMuchOutput(MAX_OUTPUT_MIB));
        }
        let excerpt = match bytes.len().checked_sub(SHOWN_BYTES) {
            _ if !is_wanted || !is_complete => strip_ansi(result.output.as_bytes()),
            None | Some(0) => strip_ansi(&bytes),
            Some(start) => format!("[{start} bytes left out]\n{}", strip_ansi(&bytes[start..])),
        };
        Ok(ShellOutput { exit: result.exit, excerpt, bytes })
    }
}

/// Creates scratch space in `$TMPDIR`, or in a system directory if `$TMPDIR` is inside `tree`.
/// Otherwise a gate that searches the tree would find the faults planted in other gates' copies.
fn scratch_outside(tree: &Path) -> Result<ScratchDir, Error> {
    let parent = std::env::temp_dir();
    let scratch = ScratchDir::new(&parent).at(&parent)?;
    if !scratch.path().starts_with(tree) {
        return Ok(scratch);
    }
    let mut others = ["/tmp", "/var/tmp"].into_iter().flat_map(|dir| ScratchDir::new(dir.as_ref()));
    Ok(others.find(|other| !other.path().starts_with(tree)).unwrap_or(scratch))
}

/// Decodes `bytes` as text, without ANSI escape sequences.
fn strip_ansi(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&anstream::adapter::strip_bytes(bytes).into_vec()).into_owned()
}

fn could_not_run(command: &str, output: ShellOutput, remedy: &'static str) -> Error {
    let mut lines = command.trim().lines();
    let command = lines.next().unwrap_or_default().to_owned()
        + if lines.next().is_some() { " ..." } else { "" };
    Error::CouldNotRun { command, exit: output.exit, remedy, output: output.excerpt }
}
