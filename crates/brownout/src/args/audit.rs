//! The command-line options of `audit`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use brownout_audit::{AuditOptions, SuiteSpec};
use brownout_report::{RunOptions, parse_nonzero_time};
use clap::Args;

use super::common::{EvidenceArgs, GlobsArg, parse_globs};

#[derive(Debug, Args)]
#[command(after_help = "Example:\n  brownout audit --sarif audit.sarif -- pytest")]
pub(crate) struct AuditArgs {
    /// The command that runs the test suite, such as `pytest` or `cargo test`
    #[arg(value_name = "COMMAND", last = true, required = true)]
    command: Vec<OsString>,
    /// Treat these source files, packages or commands as the program under test
    #[arg(long, value_name = "GLOB,..", value_parser = parse_globs)]
    program_code: Vec<GlobsArg>,
    /// Treat these source files, packages or commands as tests, whose saves are not findings
    #[arg(long, value_name = "GLOB,..", value_parser = parse_globs)]
    test_code: Vec<GlobsArg>,
    /// End the suite if it is still running after this long. The run is then could-not-run
    #[arg(long, value_name = "TIME", default_value = "6h", value_parser = parse_nonzero_time)]
    max_time: Duration,
    /// Write the findings as SARIF 2.1.0
    #[arg(long, value_name = "FILE", help_heading = "Reports")]
    sarif: Option<PathBuf>,
    #[command(flatten)]
    keeping: EvidenceArgs,
}

impl AuditArgs {
    pub(crate) fn into_options(self) -> io::Result<(RunOptions, AuditOptions)> {
        let suite = SuiteSpec {
            command: self.command,
            dir: std::env::current_dir()?,
            program: self.program_code.concat(),
            tests: self.test_code.concat(),
            max_time: self.max_time,
        };
        Ok((self.keeping.into_options("audit", None), AuditOptions { suite, sarif: self.sarif }))
    }
}
