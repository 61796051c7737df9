//! The errors that stop `gate` or `lint`, or one gate, from reaching a result.

use std::io;
use std::path::{Path, PathBuf};

use brownout_process::ReaperError;
use brownout_sys::{AtPath, PathError, ProcessExit};

/// An error of `gate` or `lint`. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error(transparent)]
    Reaper(#[from] ReaperError),
    #[error("{0}. Check that it exists, and its permissions")]
    Io(#[from] PathError),
    #[error("{0}. Fix the glob")]
    Glob(#[from] globset::Error),
    #[error("{0:?} has no [[gate]] table. Add one, or name another file with --config")]
    NoGates(PathBuf),
    #[error("no gate matches {name:?}. The gates are {known}")]
    NoSuchGate { name: String, known: String },
    #[error("no gate is selected. Check --lane and --exclude")]
    EmptySelection,
    #[error("--unpin names the tool {0:?}, which no gate needs. Check its spelling")]
    NoSuchTool(String),
    #[error(
        "the time budget of {0} was used up {1}. Raise --budget, or move the gate to the heavy lane"
    )]
    BudgetExhausted(humantime::Duration, &'static str),
    #[error("`{command}` {exit}. {remedy}")]
    CouldNotRun { command: String, exit: ProcessExit, remedy: &'static str, output: String },
    #[error(
        "the shell syntax at line {0} of the command is invalid, or brownout cannot parse it. Fix the syntax, or move the command to a script file"
    )]
    ShellSyntax(usize),
    #[error("{description}, and it is unclear whether that should fail the gate. {advice}")]
    Ambiguous { description: String, advice: &'static str, output: String },
    #[error(
        "{description} before the script's last command, which is the one that may fail. If that is harmless, add `|| true`"
    )]
    SetUp { description: String, output: String },
    #[error(
        "the gate checked {found}, but must check at least {minimum}. Fix its globs, or lower at-least"
    )]
    TooFew { found: String, minimum: usize },
    #[error(
        "the baseline's checker {0} with fewer findings than the baseline, and printed other text, so it may have stopped early. If it did finish, run with --record-baseline"
    )]
    MayHaveStopped(ProcessExit),
    #[error(
        "{0} cannot be compared with an original, and the table alone proves nothing. Set `originals` to a directory that holds the original files"
    )]
    NoOrigin(String),
    #[error("the command printed over {0} MiB, which is too much to evaluate. Reduce its output")]
    TooMuchOutput(u64),
    #[error(
        "the tool {tool} is missing: it is not {places}. Install it, or give its location with `search` or `env`"
    )]
    MissingTool { tool: String, places: String },
    #[error(
        "the tool {tool} does not match its pin: {found}. Install the pinned version, or run with --unpin {tool}"
    )]
    PinMismatch { tool: String, found: String },
    #[error("there is nothing to check: {0}. Fix the gate, or remove it")]
    NothingToCheck(String),
    #[error(
        "the control {0}, so nothing shows that the check can fail. Fix the control or the check"
    )]
    ControlDidNotFail(String),
    #[error("the control planted no fault: {0}. Update the control to match the tree")]
    NothingPlanted(String),
    #[error(
        "the control would write to {0:?} through a symlink that leaves the scratch copy. Name a file inside the tree"
    )]
    OutsideCopy(PathBuf),
    #[error(
        "the gate fails in the scratch copy before anything is planted: it {0}. The copy lacks the files that git ignores. Make the gate create them, or give the control `says`"
    )]
    BrokenCopy(String),
    #[error(
        "with nothing planted and two of its files swapped, the gate {0}, so it may be skipping a faulty file. If the order matters, make the control change a file that is neither first nor last, or give it `plant`"
    )]
    OrderDependent(String),
    #[error("the gate's control could not run: {0}")]
    Control(Box<Error>),
    #[error("the baseline file {0:?} does not exist. Create it with --record-baseline")]
    NoBaseline(PathBuf),
    #[error(
        "the baseline was recorded by a checker with the SHA-256 {recorded}, but {path:?} has {found}. Use the recorded checker, or run with --record-baseline"
    )]
    CheckerChanged { path: PathBuf, recorded: String, found: String },
    #[error(
        "the baseline's checker {0}, but printed no finding that the baseline's pattern matches. Check the pattern and the checker"
    )]
    NoFindingsMatched(ProcessExit),
    #[error(
        "{0:?} changed during the run, so the remaining repeats were cancelled. Run the gate again"
    )]
    DefinitionChanged(PathBuf),
    #[error("{0:?} is not in a git repository. Run brownout inside one")]
    NoRepository(PathBuf),
    #[error(
        "this clone is shallow, so brownout cannot tell whether a cited commit exists. Run `git fetch --unshallow`"
    )]
    ShallowClone,
    #[error(
        "the `originals` directory {0:?} is missing or empty, so no carried file can be compared. Put the original files there"
    )]
    NoOriginals(PathBuf),
    #[error("{path:?} is not a valid provenance table: {cause}")]
    InvalidTable { path: PathBuf, cause: String },
    #[error(
        "{path:?} already holds a hook that brownout did not write, so it was not changed. Add this line near its start: {line}"
    )]
    ForeignHook { path: PathBuf, line: String },
    #[error("cannot start a thread: {0}. Lower --jobs, or raise the limit on virtual memory")]
    Thread(io::Error),
    #[error(
        "there is no Rust file to lint in {0}. Check the paths, and the include and exclude settings"
    )]
    NothingToLint(String),
}

impl Error {
    /// Marks this error as having happened while a control ran.
    pub(crate) fn in_control(self) -> Self {
        Self::Control(self.into())
    }

    /// The output of the command that caused this error, or an empty string.
    pub(crate) fn output(&self) -> &str {
        match self {
            Self::CouldNotRun { output, .. }
            | Self::Ambiguous { output, .. }
            | Self::SetUp { output, .. } => output,
            Self::Control(error) => error.output(),
            _ => "",
        }
    }
}

impl From<walkdir::Error> for Error {
    fn from(error: walkdir::Error) -> Self {
        let path = error.path().map(Path::to_owned).unwrap_or_default();
        let cause = error.into_io_error().unwrap_or(io::ErrorKind::InvalidInput.into());
        Self::Io(PathError { path, cause })
    }
}

/// Converts "not found" into `None`, and attaches `path` to any other error.
pub(crate) fn if_present<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>, Error> {
    Ok(brownout_sys::if_present(result).at(path)?)
}
