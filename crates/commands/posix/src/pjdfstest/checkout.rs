//! Finds the test files in a checkout of pjdfstest, and verifies the prerequisites for running
//! them.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use brownout_base::Status;
use brownout_report::Run;
use brownout_sys::find_program;
use walkdir::WalkDir;

use crate::Error;

/// A test file that contains one of these words may fill or break the filesystem, or mount another
/// filesystem.
const RISKY_WORDS: [&str; 6] = ["ENAMETOOLONG", "ENOSPC", "EFBIG", "EMLINK", "EROFS", "mount "];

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
        let files = find_test_files(&dir.join("tests"))?;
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

/// The test files under `dir`, sorted by id. There are none if `dir` does not exist.
fn find_test_files(dir: &Path) -> Result<Vec<TestFile>, Error> {
    let unreadable = brownout_report::Error::reading(dir);
    let mut files = Vec::new();
    for entry in WalkDir::new(dir).min_depth(1).follow_links(true) {
        let path = match entry {
            Ok(entry) if entry.file_type().is_dir() => continue,
            Ok(entry) => entry.into_path(),
            // A dangling link is an error only if it is named as a test file, and is read below.
            Err(error) if error.io_error().is_some_and(|it| it.kind() == ErrorKind::NotFound) => {
                error.path().unwrap_or(dir).to_owned()
            }
            Err(error) => return Err(unreadable(error.into()).into()),
        };
        let id = path.strip_prefix(dir).unwrap_or(&path).display().to_string();
        if id.ends_with(".t") {
            let bytes = brownout_report::read_bytes(&path, 16)?;
            let text = String::from_utf8_lossy(&bytes);
            let shebang = text.lines().next().and_then(|line| line.strip_prefix("#!"));
            files.push(TestFile {
                id,
                sha256: brownout_report::sha256_of(&path).map_err(unreadable)?,
                path,
                interpreter: shebang.unwrap_or("sh").split_whitespace().map(String::from).collect(),
                must_run_alone: RISKY_WORDS.iter().any(|risk| text.contains(risk)),
                sleep_count: text.matches("sleep").count(),
            });
        }
    }
    files.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(files)
}
