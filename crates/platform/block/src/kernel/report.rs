//! A kernel bug report, and the function that the bug is attributed to.

use brownout_base::{Check, Status};
use serde::{Deserialize, Serialize};

/// The maximum number of lines that are kept of one report.
pub const MAX_TRACE_LINES: usize = 400;
/// Prefixes of generic functions that report, wait or allocate on behalf of the buggy code. They
/// are skipped when locating a bug.
const GENERIC_FUNCTIONS: &str = "dump_stack show_stack panic vpanic schedule io_schedule \
    kasan asan ubsan print_ check_ lock_ validate_chain mark_lock might_ mutex_ rwsem_ down \
    raw_spin wait_for_ wait_on_ folio_wait bit_wait out_of_line_ percpu_ kmalloc kmem kzalloc \
    kfree slab_ vmalloc warn report_bug handle_bug exc_ asm_ memcpy memset memmove fortify_ \
    list_ refcount_ assfail assertfail";

/// The kind of a [`KernelReport`]. `docs/kernel.md` and `docs/guests.md` describe each kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the manual documents the variants")]
pub enum BugKind {
    Warning,
    Bug,
    Oops,
    Panic,
    Lockup,
    HungTask,
    Lockdep,
    Kasan,
    Ubsan,
    Kmemleak,
    Hang,
    Reset,
    Rmmod,
    /// A userspace process with this role, such as `driver` or `checker`, crashed or hung.
    Process(String),
}

impl BugKind {
    /// The kind's name in a check id.
    pub fn name(&self) -> &str {
        match self {
            Self::Warning => "warning",
            Self::Bug => "bug",
            Self::Oops => "oops",
            Self::Panic => "panic",
            Self::Lockup => "lockup",
            Self::HungTask => "hung-task",
            Self::Lockdep => "lockdep",
            Self::Kasan => "kasan",
            Self::Ubsan => "ubsan",
            Self::Kmemleak => "kmemleak",
            Self::Hang => "hang",
            Self::Reset => "reset",
            Self::Rmmod => "rmmod",
            Self::Process(role) => role,
        }
    }
}

/// A bug report from a kernel, or the crash or hang of a filesystem's userspace process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelReport {
    /// The kind of bug.
    pub kind: BugKind,
    /// Where the bug happened: the name of a function, if the trace has one.
    pub location: String,
    /// The report's first line.
    pub headline: String,
    /// The report's lines, including any stack trace.
    pub trace: Vec<String>,
    /// Whether the report is about the kernel rather than a process.
    pub is_from_kernel: bool,
    /// The id of the test case that was running, if any.
    pub case: Option<String>,
}

/// Parses a stack frame such as `f+0x12/0x80 [myfs]` into its function, offset and module.
pub fn parse_frame(line: &str) -> Option<(&str, u64, Option<&str>)> {
    let (before, after) = line.split_once("+0x")?;
    let (offset, rest) = after.split_once("/0x")?;
    let function = before.rsplit([' ', ':', '\t']).next()?;
    let module = rest.split_once(" [").and_then(|(_, name)| name.split([']', ' ']).next());
    // The unwinder marks unreliable frames with "? ".
    (!before.contains("? ")).then_some((function, u64::from_str_radix(offset, 16).ok()?, module))
}

impl KernelReport {
    /// Creates a kernel report. Its location is the first function in `trace` that is not generic,
    /// or else `fallback`.
    pub fn new(kind: BugKind, headline: &str, trace: Vec<String>, fallback: &str) -> Self {
        let is_generic = |name: &&str| {
            let name = name.trim_start_matches('_');
            GENERIC_FUNCTIONS.split(' ').any(|prefix| name.starts_with(prefix))
        };
        let mut functions = trace.iter().filter_map(|line| parse_frame(line)?.0.split('.').next());
        let location = functions.find(|name| !is_generic(name)).unwrap_or(fallback).to_owned();
        Self {
            kind,
            location,
            headline: headline.to_owned(),
            trace,
            is_from_kernel: true,
            case: None,
        }
    }

    /// Creates a report about a userspace process, such as a FUSE daemon or a checker.
    pub fn of_process(role: &str, location: &str, headline: String, trace: Vec<String>) -> Self {
        let (kind, location) = (BugKind::Process(role.to_owned()), location.to_owned());
        Self { kind, location, headline, trace, is_from_kernel: false, case: None }
    }

    /// Converts the report into a failed check with the id `PREFIX/KIND/LOCATION`.
    pub fn to_check(&self, prefix: &str) -> Check {
        let mut check =
            Check::new(format!("{prefix}/{}", self.signature()), Status::Fail, &self.headline);
        check.detail.excerpt.clone_from(&self.trace);
        check
    }

    /// Returns `KIND/LOCATION`, which identifies duplicate reports of one bug.
    pub fn signature(&self) -> String {
        format!("{}/{}", self.kind.name(), self.location)
    }
}
