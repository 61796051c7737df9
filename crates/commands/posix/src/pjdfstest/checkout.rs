//! Finds the test files in a checkout of pjdfstest, and verifies the prerequisites for running
//! them.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use brownout_base::Status;
use brownout_report::Run;
use brownout_sys::find_program;

use crate::Error;

/// A test file that contains one of these words may fill or break the filesystem, or mount another
/// filesystem.
const RISKY_WORDS: [&str; 6] = ["ENAMETOOLONG", "ENOSPC", "EFBIG", "EMLINK", "EROFS", "mount "];
const MAX_DEPTH: usize = 8;

/// A built checkout of pjdfstest.
pub(super) struct PjdfstestCheckout {
    pub(super) dir: PathBuf,
    /// The test files, sorted by id.
    pub(super) files: Vec<TestFile>,
}

/// One of pjdfstest's `*.t` scripts.
pub(super) struct TestFile {
    /// The file's path relative to `tests`.
    pub(super) id: String,
    pub(super) path: PathBuf,
    pub(super) sha256: String,
    /// The words of the file's `#!` line.
    pub(super) interpreter: Vec<String>,
    pub(super) must_run_alone: bool,
    /// How often `sleep` occurs in the file, which predicts how long the file takes.
    pub(super) sleep_count: usize,
}

impl PjdfstestCheckout {
    /// Loads the checkout in `dir`. If prerequisites are missing, reports each with its remedy and
    /// returns `None`.
    pub(super) fn inspect(dir: Option<&Path>, run: &Run) -> Result<Option<Self>, Error> {
        let mut is_ready = true;
        let mut missing = |id: &str, hint: &str| {
            is_ready = false;
            run.simple_check(format!("prerequisite/{id}"), Status::CouldNotRun, hint);
        };
        if !brownout_sys::is_root() {
            missing("root", "pjdfstest needs root, because it switches users. Run this with sudo");
        }
        let clone = "Pass the path of a clone of github.com/pjd/pjdfstest with --pjdfstest";
        let Some(dir) = dir else {
            missing("checkout", &format!("no checkout of pjdfstest was given. {clone}"));
            return Ok(None);
        };
        let dir = std::path::absolute(dir).map_err(brownout_report::Error::reading(dir))?;
        let mut files = Vec::new();
        find_test_files(&dir.join("tests"), "", &mut files)?;
        files.sort_by(|a, b| a.id.cmp(&b.id));
        if files.is_empty() {
            missing("checkout", &format!("{dir:?} has no tests/**/*.t. {clone}"));
        } else if find_program("./pjdfstest".as_ref(), &dir).is_none() {
            let advice = "Build it as pjdfstest's README describes";
            missing("build", &format!("the pjdfstest program is missing from {dir:?}. {advice}"));
        }
        // Without openssl, every file name that a test generates is the same.
        // brownout: allow(error-as-fact) every test reports it if this file is missing
        let helpers = fs::read_to_string(dir.join("tests/misc.sh")).unwrap_or_default();
        if helpers.contains("openssl") && find_program("openssl".as_ref(), &dir).is_none() {
            missing("openssl", "pjdfstest needs openssl for file names: `apt-get install openssl`");
        }
        Ok(is_ready.then_some(Self { dir, files }))
    }
}

/// Adds the test files under `dir` to `files`, with `prefix` at the start of their ids.
fn find_test_files(dir: &Path, prefix: &str, files: &mut Vec<TestFile>) -> Result<(), Error> {
    let unreadable = brownout_report::Error::reading(dir);
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        _ if prefix.matches('/').count() > MAX_DEPTH => {
            let cause = format!("the directory is more than {MAX_DEPTH} levels deep");
            return Err(unreadable(io::Error::other(cause)).into());
        }
        entries => entries.map_err(unreadable)?,
    };
    for entry in entries {
        let entry = entry.map_err(unreadable)?;
        let (path, id) = (entry.path(), format!("{prefix}{}", entry.file_name().display()));
        let metadata = brownout_sys::if_present(path.metadata()).map_err(unreadable)?;
        if metadata.is_some_and(|metadata| metadata.is_dir()) {
            find_test_files(&path, &format!("{id}/"), files)?;
        } else if id.ends_with(".t") {
            let text =
                String::from_utf8_lossy(&brownout_report::read_bytes(&path, 16)?).into_owned();
            let shebang = text.lines().next().and_then(|line| line.strip_prefix("#!"));
            let interpreter =
                shebang.unwrap_or("sh").split_whitespace().map(str::to_owned).collect();
            files.push(TestFile {
                id,
                sha256: brownout_report::sha256_of(&path).map_err(unreadable)?,
                path,
                interpreter,
                must_run_alone: RISKY_WORDS.iter().any(|risk| text.contains(risk)),
                sleep_count: text.matches("sleep").count(),
            });
        }
    }
    Ok(())
}
