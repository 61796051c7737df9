//! Why an examination could not go on.

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Worker(Cause),
    /// A run went past `limit`. Under a fault that is a finding, and no error.
    #[error("{cause}")]
    Runaway { limit: &'static str, cause: Cause },
    #[error("the {step} {ending}. {remedy}{}", said(.output))]
    Step { step: &'static str, ending: String, remedy: String, output: String },
    #[error("the recording is inconsistent: {0}. Please report this")]
    Inconsistent(#[from] brownout_model::TraceError),
    #[error(
        "{0}. In a glob, put a bracket or a brace that stands for itself in brackets, as in [[]"
    )]
    Glob(#[from] globset::Error),
    #[error("{what} {glob:?} matches {matches}, so nothing would be tested by it. {remedy}")]
    NoMatch { what: &'static str, glob: String, matches: &'static str, remedy: String },
    #[error(
        "the phase and the paths that were chosen have no crash point in common. Widen one of them"
    )]
    EmptyFocus,
    #[error("{path} has the roles {} and {}. Give it one", .roles[0], .roles[1])]
    TwoRoles { path: String, roles: [&'static str; 2] },
    /// The user's limit on time has passed. The stages end, and the floor decides the verdict.
    #[error("the time limit has passed")]
    OutOfTime,
    #[error("faults cannot be injected: {0}")]
    Unrepeatable(String),
}

fn said(output: &str) -> String {
    if output.is_empty() { String::new() } else { format!("\nIt said: {output}") }
}
