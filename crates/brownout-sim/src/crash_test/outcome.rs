//! The values and errors with which a step classifies a crash state, and the roles of files.

use std::error::Error;
use std::fmt;
use std::path::{Path, PathBuf};

/// What a step of a [`CrashTest`](crate::CrashTest) returns. `?` converts any error that is `Send`
/// and `Sync`, and `"text".into()` creates an error from a string.
pub type StepResult<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// What a check reports about the interrupted work when it accepts a crash state.
///
/// A recovery that suffers a fault or a crash must reach the same outcome as an uninterrupted
/// recovery, or end in a [`Refusal`]. A check gives any other answer as an error: a refusal, an
/// [`IllegalNamespace`], or an error of your own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The work that was in progress at the crash is present.
    Committed,
    /// The work that was in progress at the crash is absent, and all earlier work is present.
    RolledBack,
    /// The state is acceptable, and is not classified. Returning `Ok(())` means this.
    Accepted,
}

impl From<()> for Outcome {
    fn from((): ()) -> Self {
        Self::Accepted
    }
}

impl Outcome {
    /// Verifies that the items `found` are a prefix of the items `planned`, and include at least
    /// the first `acknowledged` of them.
    ///
    /// The outcome is `Committed` if `found` has more items than were acknowledged, or has every
    /// item, and `RolledBack` otherwise. The workload should stop at its first error.
    pub fn of_prefix<T: PartialEq + fmt::Debug>(
        planned: &[T],
        found: &[T],
        acknowledged: usize,
    ) -> StepResult<Self> {
        for (index, item) in found.iter().enumerate() {
            let written = match planned.get(index) {
                Some(written) if written == item => continue,
                Some(written) => format!("{written:?}"),
                None => "nothing".to_owned(),
            };
            return Err(format!("item {} is {item:?}, but {written} was written", index + 1).into());
        }
        match found.len() {
            present if present < acknowledged => {
                Err(format!("{acknowledged} acknowledged, {present} present").into())
            }
            present if present > acknowledged || present == planned.len() => Ok(Self::Committed),
            _ => Ok(Self::RolledBack),
        }
    }
}

/// The error that a recovery or a check returns when the program deliberately refuses to open the
/// data.
///
/// A refusal is a finding unless its type is [allowed](crate::CrashTest::allow_refusals). It is
/// also recognised as the source of another error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(String);

impl Refusal {
    /// Creates a refusal of the type `kind`, such as `"UnprovableCompaction"`. The report counts
    /// each type.
    pub fn new(kind: impl Into<String>) -> Self {
        Self(kind.into())
    }

    /// The type of the refusal, as given to [`Self::new`].
    pub fn kind(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "refused {}", self.0)
    }
}

impl Error for Refusal {}

/// The error for a set of files that no correct recovery could leave, such as a merged segment
/// beside its sources.
///
/// Roles and generations report this error, and a check may return it. The
/// [`Finding`](crate::Finding) adds the operation and the seed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IllegalNamespace {
    path: PathBuf,
    explanation: String,
}

impl IllegalNamespace {
    /// Creates the error for `path`, with an explanation of what is wrong with that file.
    pub fn new(path: impl Into<PathBuf>, explanation: impl Into<String>) -> Self {
        Self { path: path.into(), explanation: explanation.into() }
    }

    /// The path of the offending file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What is wrong with the file.
    pub fn explanation(&self) -> &str {
        &self.explanation
    }
}

impl fmt::Display for IllegalNamespace {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "illegal namespace at {}: {}", self.path.display(), self.explanation)
    }
}

impl Error for IllegalNamespace {}

/// The purpose of a file in your program, for [`CrashTest::role`](crate::CrashTest::role).
///
/// A role applies to a file that exists at the end of the workload. It applies from the start if
/// the file exists then, and otherwise from the first acknowledgement at which it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// The primary data. The file must not be missing or emptied after recovery.
    SourceOfTruth,
    /// State that cannot be rebuilt. The file must not be missing, emptied, or reset to the default
    /// that the recovery creates.
    MutableAuthority,
    /// A key or other secret. The file must hold a version that the workload wrote.
    SecretAuthority,
    /// A cache that may be lost. The file is removed from some passing states, which must still
    /// pass.
    DerivedCache,
    /// A log or similar file, which is never verified.
    Diagnostic,
}

impl Role {
    pub(super) fn to_internal(self) -> brownout_explore::FileRole {
        match self {
            Self::SourceOfTruth => brownout_explore::FileRole::SourceOfTruth,
            Self::MutableAuthority => brownout_explore::FileRole::MutableAuthority,
            Self::SecretAuthority => brownout_explore::FileRole::SecretAuthority,
            Self::DerivedCache => brownout_explore::FileRole::DerivedCache,
            Self::Diagnostic => brownout_explore::FileRole::Diagnostic,
        }
    }
}
