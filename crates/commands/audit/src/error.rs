//! The errors that prevent an audit.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use brownout_record::RecordError;

/// Why an audit could not run. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error("cannot use the project's directory {0:?}: {1}. Run the audit from that directory")]
    ProjectDir(PathBuf, io::Error),
    #[error("cannot run {0:?}: it is not an executable file, or not on PATH. Check its spelling")]
    NoSuchCommand(OsString),
    #[error("cannot execute {0:?}, for the reason printed above. Check that it runs by itself")]
    NotExecuted(OsString),
    #[error("{option} is not a valid glob: {cause}. Correct it")]
    Glob { option: &'static str, cause: globset::Error },
    #[error("cannot prepare the control in {0:?}: {1}. Set TMPDIR to a writable directory")]
    Scratch(PathBuf, io::Error),
    #[error(
        "the control failed: {0}. An audit cannot be trusted here. Set TMPDIR to a local filesystem, or else please report a bug"
    )]
    Control(String),
    #[error("the evidence in {0:?} is not that of `brownout audit`. Remove --sarif")]
    NotAnAudit(PathBuf),
    #[error("cannot read the stored finding {0}: {1}. Run the audit again")]
    StoredFinding(String, serde_json::Error),
    #[error("{0:?} is inside the evidence directory, which is sealed. Write it somewhere else")]
    SarifInEvidence(PathBuf),
}
