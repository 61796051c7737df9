//! Runs one of pjdfstest's test files, in a directory of its own.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use brownout_process::{CommandSpec, Reaper, ReaperError};
use brownout_sys::{IsolationConfig, ProcessExit};

use super::checkout::TestFile;
use super::sharding::StoredFileResult;
use super::tap::{TapParser, TestFileResult};
use crate::Error;
use crate::protocol::PosixRequest;
use crate::worker_handle::WorkerHandle;
use crate::workspace::{FsUnderTest, random_name};

/// Runs a command in the directory `$1`, writing its TAP output to the file `$2` and its exit
/// status to `$3`. `dd` limits the output to about a million reads, and so to 16 MiB. Unlike `head`
/// it does not buffer, so the output of a file that hangs is kept.
const LAUNCH: &str = r#"cd "$1" || exit; tap=$2 status=$3; shift 3; umask 022
{ "$@"; echo $? >"$status"; } | dd bs=16 count=1048576 >"$tap" 2>/dev/null"#;

/// One run of one pjdfstest test file.
pub(super) struct TestFileRun<'a> {
    pub(super) file: &'a TestFile,
    pub(super) result: TestFileResult,
    /// Everything that the file printed.
    pub(super) output: String,
    /// Why the filesystem did not work after the file had run, if it did not.
    pub(super) health_error: Option<String>,
    pub(super) finished: Instant,
    pub(super) ran_in_parallel: bool,
    /// Whether the file failed alongside others, but passed when it ran again alone.
    pub(super) passed_alone: bool,
    /// Whether the file hung, or the filesystem temporarily stopped working.
    pub(super) has_stalled: bool,
}

impl<'a> TestFileRun<'a> {
    fn new(file: &'a TestFile, result: TestFileResult, health_error: Option<String>) -> Self {
        Self {
            file,
            result,
            output: String::new(),
            health_error,
            finished: Instant::now(),
            ran_in_parallel: false,
            passed_alone: false,
            has_stalled: false,
        }
    }

    pub(super) fn run(
        file: &'a TestFile,
        tested: &FsUnderTest,
        worker: &mut WorkerHandle,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let FsUnderTest { env, workspace } = tested;
        let name = random_name().map_err(Error::Worker)?;
        let dir = Path::new(&env.work_dir).join(format!("{}-{name}", file.id.replace('/', "-")));
        if let Err(cause) = worker.perform(PosixRequest::MakeDir(dir.clone().into()))? {
            let error = format!("creating a directory failed: {cause}");
            return Ok(Self::new(file, TestFileResult::Unjudged(error.clone()), Some(error)));
        }
        let [tap, status] =
            ["tap", "status"].map(|kind| workspace.scratch.path().join(format!("{name}.{kind}")));
        for path in [&tap, &status] {
            fs::write(path, "").map_err(Error::Scratch)?;
        }
        let mut command = CommandSpec::shell(LAUNCH, "/".as_ref(), timeout);
        command.argv.extend([&dir, &tap, &status].map(OsString::from));
        command.argv.extend(file.interpreter.iter().map(OsString::from));
        command.argv.push(file.path.clone().into());
        let isolation = IsolationConfig { joins: workspace.namespaces(), ..Default::default() };
        let (mut exit, stderr) = match Reaper::spawn(&isolation)?.run(&command) {
            Ok(result) => (result.exit, result.output),
            Err(ReaperError::Unkillable) => (ProcessExit::TimedOut(timeout), String::new()),
            Err(error) => return Err(error.into()),
        };
        let text = String::from_utf8_lossy(&fs::read(tap).map_err(Error::Scratch)?).into_owned();
        let status = fs::read_to_string(status).map_err(Error::Scratch)?;
        if let (true, Ok(status)) = (exit.is_success(), status.trim().parse()) {
            exit = ProcessExit::Exited(status);
        }
        tracing::debug!(file = file.id, %exit, "ran a pjdfstest file");
        let result = TapParser::read(&text).result((!exit.is_success()).then(|| exit.to_string()));
        let health_error = worker.perform(PosixRequest::CheckHealth(env.clone()))?.err();
        if health_error.is_none() && !workspace.location.keep {
            // If this fails, removing the sandbox will fail too, and that is reported.
            let _ = worker.perform(PosixRequest::Remove(dir.into()))?;
        }
        let output = format!("{} ..\n{text}{stderr}\n", file.id);
        let has_stalled = matches!(exit, ProcessExit::TimedOut(_));
        Ok(Self { output, has_stalled, ..Self::new(file, result, health_error) })
    }

    pub(super) fn to_stored(&self) -> StoredFileResult {
        StoredFileResult {
            id: self.file.id.clone(),
            outcome: self.result.clone(),
            passed_alone: self.passed_alone,
            is_grave: self.has_stalled || self.health_error.is_some(),
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.result, TestFileResult::Failed { .. })
    }

    pub(super) fn has_passed(&self) -> bool {
        matches!(self.result, TestFileResult::Passed(_))
    }
}
