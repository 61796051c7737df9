//! Runs a gate's commands, within its time.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_process::{Job, Keeper, KeeperError, Scratch};
use brownout_sys::{Ending, interrupt};

use crate::Error;
use crate::script::{Dropped, Observed, Strictness};
use crate::tree::repository;

const MOST_OUTPUT_MIB: u64 = 64;
/// The file in the scratch directory that holds what the last command printed.
const OUTPUT_FILE: &str = "output";
const USUAL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Of the end of what a command printed. Test runners put their failures there.
const SHOWN_BYTES: usize = 16 << 10;
const SIGKILL: i32 = 9;
/// git sets these for a hook. In a scratch copy they would lead it to the real repository.
const FORGET_GIT: &str = "unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_COMMON_DIR GIT_PREFIX; ";

/// The time that a whole run may take.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    pub(crate) started: Instant,
    pub(crate) whole: Option<Duration>,
}

impl Budget {
    /// What is left, or an error that says `when` nothing was.
    pub(crate) fn left(self, when: &'static str) -> Result<Duration, Error> {
        if interrupt::requested() {
            return Err(KeeperError::Interrupted.into());
        }
        let Some(whole) = self.whole else { return Ok(Duration::MAX) };
        whole.checked_sub(self.started.elapsed()).ok_or(Error::Budget(whole.into(), when))
    }
}

/// Where a command runs, and with what.
#[derive(Clone, Default)]
pub(crate) struct Place {
    pub(crate) dir: PathBuf,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) arguments: Vec<OsString>,
}

impl Place {
    pub(crate) fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), ..Self::default() }
    }
}

/// A command that ran to a verdict of its own.
pub(crate) struct Said {
    pub(crate) ending: Ending,
    /// What it printed, or the end of that.
    pub(crate) excerpt: String,
    /// All of it, if that was asked for or it failed.
    pub(crate) bytes: Vec<u8>,
}

impl Said {
    pub(crate) fn text(&self) -> String {
        plain(&self.bytes)
    }

    /// Whether a signal ended it, or what its shell ran.
    pub(crate) fn has_crashed(&self) -> bool {
        matches!(self.ending, Ending::Signalled(_) | Ending::Exited(129..160))
    }
}

/// One worker's means of running commands.
pub(crate) struct Shell {
    keeper: Option<Keeper>,
    /// Declared after the keeper, so that it is removed once nothing runs in it.
    scratch: Scratch,
    pub(crate) budget: Budget,
    pub(crate) timeout: Option<Duration>,
}

impl Shell {
    /// Makes a shell for the gates of the tree at `root`.
    pub(crate) fn new(budget: Budget, root: &Path) -> Result<Self, Error> {
        let scratch = scratch_outside(repository(root)?.unwrap_or(root))?;
        Ok(Self { keeper: None, scratch, budget, timeout: None })
    }

    /// A directory that lasts until it is dropped.
    pub(crate) fn room(&self) -> Result<Scratch, Error> {
        Scratch::new(self.scratch.path()).map_err(Error::at(self.scratch.path()))
    }

    /// Runs the user's `command`. An ending that is neither a pass nor a failure is an error.
    pub(crate) fn run(
        &mut self,
        command: &str,
        strictness: Strictness<'_>,
        place: &Place,
        is_read: bool,
    ) -> Result<Said, Error> {
        let observed = Observed::new(command, strictness, self.scratch.path())?;
        let mut said = self.run_to_any_end(&observed.text, place, is_read)?;
        let has_set_up = matches!(strictness, Strictness::LastStatement { .. });
        if said.ending.is_success() || has_set_up {
            let log = self.scratch.path().join(OUTPUT_FILE);
            match observed.dropped(&log)? {
                None => {}
                Some(Dropped { place, .. }) if has_set_up => {
                    return Err(Error::SetUp { place, output: said.excerpt });
                }
                Some(Dropped { place, advice: Some(advice), .. }) => {
                    return Err(Error::Ambiguous { place, advice, output: said.excerpt });
                }
                Some(Dropped { place, status, advice: None }) => {
                    said.ending = Ending::Exited(status.into());
                    said.bytes = std::fs::read(&log).map_err(Error::at(&log))?;
                    said.excerpt = format!(
                        "{}brownout: {place}, and the script ignored that. If it is harmless, add \
                         `|| true`",
                        said.excerpt.lines().flat_map(|line| [line, "\n"]).collect::<String>()
                    );
                }
            }
        }
        let remedy = match said.ending {
            Ending::Exited(2) => "See what it said. A command that fails must exit with 1",
            Ending::Exited(126) => "Make the program executable",
            Ending::Exited(127) => "Install the program, and list it in `needs`",
            Ending::Signalled(SIGKILL) | Ending::Exited(137) => "Check that it had enough memory",
            Ending::TimedOut(_) => "Raise the gate's timeout if it needs longer",
            _ => return Ok(said),
        };
        Err(declined(command, said, remedy))
    }

    /// Runs a command that must succeed, and returns what it printed.
    pub(crate) fn require(&mut self, command: &str, place: &Place) -> Result<Said, Error> {
        match self.run(command, Strictness::AnyStatement, place, true)? {
            said if said.ending.is_success() => Ok(said),
            said => Err(declined(command, said, "See what it said")),
        }
    }

    /// What `git ARGUMENTS` prints on stdout.
    pub(crate) fn git(&mut self, dir: &Path, arguments: &[&OsStr]) -> Result<Vec<u8>, Error> {
        let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
        let place =
            Place { arguments: arguments.iter().map(Into::into).collect(), ..Place::new(dir) };
        // Its warnings would mix with its answer. Only if it fails is it run again to hear them.
        let said = self.run_to_any_end(r#"git "$@" 2>/dev/null || git "$@""#, &place, true)?;
        match said.ending.is_success() {
            true => Ok(said.bytes),
            false => Err(declined(&format!("git {}", words.join(" ")), said, "See what it said")),
        }
    }

    /// The path that `git rev-parse QUESTION` answers with.
    pub(crate) fn git_path(&mut self, dir: &Path, question: &[&str]) -> Result<PathBuf, Error> {
        let arguments: Vec<&OsStr> = ["rev-parse"].iter().chain(question).map(OsStr::new).collect();
        let mut answer = self.git(dir, &arguments)?;
        answer.pop_if(|byte| *byte == b'\n');
        Ok(dir.join(OsString::from_vec(answer)))
    }

    pub(crate) fn run_to_any_end(
        &mut self,
        command: &str,
        place: &Place,
        is_read: bool,
    ) -> Result<Said, Error> {
        let left = self.budget.left("before it was done")?;
        let script = format!("{FORGET_GIT}{command}");
        let words = ["/bin/sh", "-c", &script, "sh"].map(OsString::from);
        let job = Job {
            argv: words.into_iter().chain(place.arguments.iter().cloned()).collect(),
            cwd: place.dir.clone().into(),
            env: place.env.clone(),
            limit: self.timeout.unwrap_or(USUAL_TIMEOUT).min(left),
            spare_descendants: false,
        };
        let mut keeper =
            self.keeper.take().map_or_else(|| Keeper::start(&Default::default()), Ok)?;
        let (log, most) = (self.scratch.path().join(OUTPUT_FILE), MOST_OUTPUT_MIB << 20);
        let outcome = keeper.run_logged(&job, &log, most + 1)?;
        self.keeper = Some(keeper);
        if matches!(outcome.ending, Ending::TimedOut(_)) {
            self.budget.left("while it ran, and it was ended")?;
        }
        let is_wanted = is_read || !outcome.ending.is_success();
        let bytes =
            if is_wanted { std::fs::read(&log).map_err(Error::at(&log))? } else { Vec::new() };
        let is_whole = bytes.len() as u64 <= most;
        if is_read && !is_whole {
            return Err(Error::Flood(MOST_OUTPUT_MIB));
        }
        let excerpt = match bytes.len().checked_sub(SHOWN_BYTES) {
            _ if !is_wanted || !is_whole => plain(outcome.output.as_bytes()),
            None | Some(0) => plain(&bytes),
            Some(start) => format!("[{start} bytes left out]\n{}", plain(&bytes[start..])),
        };
        Ok(Said { ending: outcome.ending, excerpt, bytes })
    }
}

/// Makes scratch space in `$TMPDIR`. If that is inside `tree` it prefers a system directory,
/// because a gate that searches the tree would find the faults planted in other gates' copies.
fn scratch_outside(tree: &Path) -> Result<Scratch, Error> {
    let parent = std::env::temp_dir();
    let scratch = Scratch::new(&parent).map_err(Error::at(&parent))?;
    if !scratch.path().starts_with(tree) {
        return Ok(scratch);
    }
    let mut others = ["/tmp", "/var/tmp"].into_iter().flat_map(|dir| Scratch::new(dir.as_ref()));
    Ok(others.find(|other| !other.path().starts_with(tree)).unwrap_or(scratch))
}

/// Without colours.
fn plain(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&anstream::adapter::strip_bytes(bytes).into_vec()).into_owned()
}

fn declined(command: &str, said: Said, remedy: &'static str) -> Error {
    let mut lines = command.trim().lines();
    let command = lines.next().unwrap_or_default().to_owned()
        + if lines.next().is_some() { " ..." } else { "" };
    Error::Declined { command, ending: said.ending, remedy, output: said.excerpt }
}
