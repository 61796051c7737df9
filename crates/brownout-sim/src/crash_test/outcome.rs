//! What a step can say of a state, and what a user can say of their files.

use std::error::Error;
use std::fmt;
use std::path::{Path, PathBuf};

/// What a step of a [`CrashTest`](crate::CrashTest) returns. `?` converts any error that is `Send`
/// and `Sync`, and `"text".into()` makes one.
pub type StepResult<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// How a check accepts a state.
///
/// A recovery that a fault or a crash has disturbed must end as the undisturbed one does, or in a
/// [`Refusal`]. The other answers are errors: a refusal, an [`IllegalNamespace`], or any of your own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The work that was in progress is there.
    Committed,
    /// It is not, and all before it is.
    RolledBack,
    /// The state is acceptable, and is not classified. `Ok(())` means this.
    Accepted,
}

impl From<()> for Outcome {
    fn from((): ()) -> Self {
        Self::Accepted
    }
}

impl Outcome {
    /// Requires what was `found` to be a committed prefix of what was `planned`, with at least the
    /// first `acknowledged` items.
    ///
    /// It is committed if it has more than those, or all. The workload should stop at its first error.
    pub fn of_prefix<T: PartialEq + fmt::Debug>(
        planned: &[T],
        found: &[T],
        acknowledged: usize,
    ) -> StepResult<Self> {
        if let Some((index, stray)) =
            found.iter().enumerate().find(|(index, item)| planned.get(*index) != Some(item))
        {
            let planned =
                planned.get(index).map_or("nothing".to_owned(), |item| format!("{item:?}"));
            return Err(
                format!("item {} is {stray:?}, where {planned} was written", index + 1).into()
            );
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

/// The error by which a recovery or a check says that the program will not open the data, and knows why.
///
/// It is a finding unless its type is [allowed](crate::CrashTest::allow_refusals). It may be the source of another error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(String);

impl Refusal {
    /// One for this type of error, such as `"UnprovableCompaction"`. The report counts each type.
    pub fn new(kind: impl Into<String>) -> Self {
        Self(kind.into())
    }

    /// The type of error.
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

/// A set of names that no legal recovery could leave.
///
/// Roles and generations report it, and a check may return it as an error. The
/// [`Finding`](crate::Finding) adds the operation and the seed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IllegalNamespace {
    path: PathBuf,
    explanation: String,
}

impl IllegalNamespace {
    /// One in which `path` is not as it should be.
    pub fn new(path: impl Into<PathBuf>, explanation: impl Into<String>) -> Self {
        Self { path: path.into(), explanation: explanation.into() }
    }

    /// The name that is at fault.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What is wrong with it.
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

/// What a file is to its program, for [`CrashTest::role`](crate::CrashTest::role).
///
/// A role holds for a file that lasts to the end, from the first acknowledgement at which it is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// The data itself. It may not be missing or emptied.
    SourceOfTruth,
    /// State that nothing else can rebuild. Nor may it become the default that recovery makes from nothing.
    MutableAuthority,
    /// A key. It must be a version that the workload wrote.
    SecretAuthority,
    /// It may vanish. It is taken out of some passing states, which must still pass.
    DerivedCache,
    /// It is never judged.
    Diagnostic,
}

impl Role {
    pub(super) fn inner(self) -> brownout_explore::Role {
        match self {
            Self::SourceOfTruth => brownout_explore::Role::SourceOfTruth,
            Self::MutableAuthority => brownout_explore::Role::MutableAuthority,
            Self::SecretAuthority => brownout_explore::Role::SecretAuthority,
            Self::DerivedCache => brownout_explore::Role::DerivedCache,
            Self::Diagnostic => brownout_explore::Role::Diagnostic,
        }
    }
}
