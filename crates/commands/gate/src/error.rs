//! Why a run, or one gate of it, could not be judged.

use std::io;
use std::path::{Path, PathBuf};

use brownout_process::KeeperError;
use brownout_sys::Ending;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error(transparent)]
    Keeper(#[from] KeeperError),
    #[error("cannot use {path:?}: {cause}. Check that it exists, and its permissions")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{0}. Correct the glob")]
    Glob(#[from] globset::Error),
    #[error("{0:?} has no [[gate]] table. Add one, or name another file with --config")]
    NoGates(PathBuf),
    #[error("no gate matches {name:?}. The gates are {known}")]
    NoSuchGate { name: String, known: String },
    #[error("no gate is selected. Check --lane and --exclude")]
    EmptySelection,
    #[error("no gate needs the tool {0:?}. Check --unpin")]
    NoSuchTool(String),
    #[error(
        "the budget of {0} was used up {1}. Raise --budget, or move the gate to the heavy lane"
    )]
    Budget(humantime::Duration, &'static str),
    #[error("`{command}` {ending}, which means that it could not run. {remedy}")]
    Declined { command: String, ending: Ending, remedy: &'static str, output: String },
    #[error(
        "the shell syntax at line {0} of its command is wrong, or brownout cannot follow it. Correct it, or move the command to a script file"
    )]
    ShellSyntax(usize),
    #[error("{place}, and it is unclear whether that should fail the gate. {advice}")]
    Ambiguous { place: String, advice: &'static str, output: String },
    #[error("{place} before the command that is judged. If that is harmless, add `|| true`")]
    SetUp { place: String, output: String },
    #[error("it has {found}, and must have at least {least}. Correct the gate, or lower at-least")]
    TooFew { found: String, least: usize },
    #[error(
        "its checker {0} with fewer findings than the baseline, and printed other text, so it may have stopped early. If it did finish, run with --record-baseline"
    )]
    MayHaveStopped(Ending),
    #[error(
        "{0} cannot be compared with an original, and a table that agrees with itself proves nothing. Give the gate `originals`, a directory that holds the origin's files"
    )]
    NoOrigin(String),
    #[error("it printed over {0} MiB, so its output cannot be judged. Make it quieter")]
    Flood(u64),
    #[error("the tool {tool} is missing: it is not {places}. Install it, or say where it is")]
    MissingTool { tool: String, places: String },
    #[error(
        "the tool {tool} is not the pinned one: {found}. Install that one, or run with --unpin {tool}"
    )]
    OtherTool { tool: String, found: String },
    #[error("its population is empty: {0}. Correct the gate, or remove it")]
    Empty(String),
    #[error(
        "its control {0}, so the gate is not shown able to fail. Mend the control or the check"
    )]
    Blind(String),
    #[error("its control's change altered nothing: {0}. Bring the control up to date")]
    Unaltered(String),
    #[error("its control's change to {0:?} would leave the scratch copy. Name a file in the tree")]
    Escape(PathBuf),
    #[error(
        "it fails in the scratch copy before anything is planted: it {0}. The copy has no ignored files. Have the gate make them, or give the control `says`"
    )]
    BrokenCopy(String),
    #[error(
        "with nothing planted and two of its files swapped it {0}, so it may overlook a file that is wrong. If their order matters, have the control change one that is neither first nor last, or give it `plant`"
    )]
    Order(String),
    #[error("its control could not run: {0}")]
    Control(Box<Error>),
    #[error("there is no baseline {0:?}. Make it with --record-baseline")]
    NoBaseline(PathBuf),
    #[error(
        "its baseline is of a checker with the SHA-256 {recorded}, and {path:?} has {found}. Use that checker, or run with --record-baseline"
    )]
    OtherChecker { path: PathBuf, recorded: String, found: String },
    #[error(
        "its checker {0}, and printed no finding that the baseline's pattern matches. Check the pattern and the checker"
    )]
    Unrecognised(Ending),
    #[error("{0:?} changed during the run, so no more repeats were made. Run them again")]
    Redefined(PathBuf),
    #[error("{0:?} is in no git repository. Run this in one")]
    NoRepository(PathBuf),
    #[error(
        "this clone is shallow, so a commit that it lacks may exist. Run `git fetch --unshallow`"
    )]
    Shallow,
    #[error("the originals are not in {0:?}, so no carried copy can be compared. Put them there")]
    NoOriginals(PathBuf),
    #[error("{path:?} is not a table of origins: {cause}")]
    Table { path: PathBuf, cause: String },
    #[error(
        "{path:?} is another hook, and was left as it is. Add this line near its start: {line}"
    )]
    OtherHook { path: PathBuf, line: String },
    #[error("cannot start a thread: {0}. Lower --jobs, or raise the limit on virtual memory")]
    Thread(io::Error),
    #[error("there is no Rust file to lint in {0}. Check the paths, and any include and exclude")]
    NothingToLint(String),
}

impl Error {
    pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    /// What the command that could not run printed.
    pub(crate) fn output(&self) -> &str {
        match self {
            Self::Declined { output, .. }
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
        Self::Io {
            path,
            cause: error.into_io_error().unwrap_or(io::ErrorKind::InvalidInput.into()),
        }
    }
}

/// `None` if the file that `result` is about does not exist.
pub(crate) fn if_present<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>, Error> {
    brownout_sys::if_present(result).map_err(Error::at(path))
}
