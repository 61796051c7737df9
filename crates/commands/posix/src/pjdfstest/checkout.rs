//! A checkout of pjdfstest, and what it needs of the machine.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status};
use brownout_report::Run;
use brownout_sys::find_program;

use crate::Error;

/// A file that names one of these may fill or wreck the filesystem, or mount another.
const RISKS: [&str; 6] = ["ENAMETOOLONG", "ENOSPC", "EFBIG", "EMLINK", "EROFS", "mount "];
const DEEPEST: usize = 8;

pub(super) struct Checkout {
    pub(super) dir: PathBuf,
    /// In the order of their ids.
    pub(super) files: Vec<TestFile>,
}

pub(super) struct TestFile {
    /// Its path under `tests`.
    pub(super) id: String,
    pub(super) path: PathBuf,
    pub(super) sha256: String,
    /// The words of its `#!` line.
    pub(super) interpreter: Vec<String>,
    pub(super) must_run_alone: bool,
    /// How often it says `sleep`. Those that sleep most take longest.
    pub(super) sleeps: usize,
}

impl Checkout {
    /// The one in `dir`, if all is there that it needs. Each thing that is not is reported with its remedy.
    pub(super) fn inspect(dir: Option<&Path>, run: &Run) -> Result<Option<Self>, Error> {
        let mut missing = Vec::new();
        let mut require = |id: &str, is_there: bool, hint: String| {
            missing.extend(
                (!is_there)
                    .then(|| Check::new(format!("prerequisite/{id}"), Status::CouldNotRun, hint)),
            )
        };
        require(
            "root",
            brownout_sys::is_root(),
            "pjdfstest changes users, so it needs root. Run this with sudo".to_owned(),
        );
        let clone = "Name a clone of github.com/pjd/pjdfstest with --pjdfstest";
        require("checkout", dir.is_some(), format!("there is no checkout of pjdfstest. {clone}"));
        let mut checkout = None;
        if let Some(dir) = dir {
            let unreadable = |cause: io::Error| Error::Read { path: dir.to_owned(), cause };
            let (dir, mut files) = (std::path::absolute(dir).map_err(unreadable)?, Vec::new());
            gather(&dir.join("tests"), "", &mut files)?;
            files.sort_by(|a, b| a.id.cmp(&b.id));
            require("checkout", !files.is_empty(), format!("{dir:?} has no tests/**/*.t. {clone}"));
            let is_built = files.is_empty() || find_program("./pjdfstest".as_ref(), &dir).is_some();
            require(
                "build",
                is_built,
                format!(
                    "{dir:?} is not built. In it, run `autoreconf -ifs && ./configure && make pjdfstest`"
                ),
            );
            // Without it every name that a test makes up is the same.
            // brownout: allow(error-as-fact) no test runs without this file, and each says so
            let uses_openssl = fs::read_to_string(dir.join("tests/misc.sh"))
                .is_ok_and(|text| text.contains("openssl"));
            require(
                "openssl",
                !uses_openssl || find_program("openssl".as_ref(), &dir).is_some(),
                "pjdfstest makes its names with openssl: `apt-get install openssl`".to_owned(),
            );
            checkout = Some(Self { dir, files });
        }
        let is_ready = missing.is_empty();
        missing.into_iter().for_each(|check| run.check(check));
        Ok(checkout.filter(|_| is_ready))
    }
}

/// Adds the tests in `dir`, whose ids start with `prefix`.
fn gather(dir: &Path, prefix: &str, files: &mut Vec<TestFile>) -> Result<(), Error> {
    let unreadable = |cause: io::Error| Error::Read { path: dir.to_owned(), cause };
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        _ if prefix.matches('/').count() > DEEPEST => {
            return Err(unreadable(io::Error::other(format!(
                "it is more than {DEEPEST} levels deep"
            ))));
        }
        entries => entries.map_err(unreadable)?,
    };
    for entry in entries {
        let entry = entry.map_err(unreadable)?;
        let (path, id) = (entry.path(), format!("{prefix}{}", entry.file_name().display()));
        if brownout_sys::if_present(path.metadata())
            .map_err(unreadable)?
            .is_some_and(|found| found.is_dir())
        {
            gather(&path, &format!("{id}/"), files)?;
        } else if id.ends_with(".t") {
            let text =
                String::from_utf8_lossy(&brownout_report::read_bytes(&path, 16)?).into_owned();
            let interpreter = text
                .lines()
                .next()
                .and_then(|line| line.strip_prefix("#!"))
                .unwrap_or("sh")
                .split_whitespace()
                .map(str::to_owned)
                .collect();
            files.push(TestFile {
                id,
                sha256: brownout_report::sha256_of(&path).map_err(unreadable)?,
                path,
                interpreter,
                must_run_alone: RISKS.iter().any(|risk| text.contains(risk)),
                sleeps: text.matches("sleep").count(),
            });
        }
    }
    Ok(())
}
