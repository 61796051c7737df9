//! One report of a bug, and the function that it is blamed on.

use brownout_base::{Check, Status};
use serde::{Deserialize, Serialize};

/// The maximum length of a report's trace.
pub const MOST_TRACE_LINES: usize = 400;
/// How the names start of functions that report a bug, wait, or allocate for whoever has one.
const BYSTANDERS: [&str; 44] = [
    "dump_stack",
    "show_stack",
    "panic",
    "vpanic",
    "schedule",
    "io_schedule",
    "kasan",
    "asan",
    "ubsan",
    "print_",
    "check_",
    "lock_",
    "validate_chain",
    "mark_lock",
    "might_",
    "mutex_",
    "rwsem_",
    "down",
    "raw_spin",
    "wait_for_",
    "wait_on_",
    "folio_wait",
    "bit_wait",
    "out_of_line_",
    "percpu_",
    "kmalloc",
    "kmem",
    "kzalloc",
    "kfree",
    "slab_",
    "vmalloc",
    "warn",
    "report_bug",
    "handle_bug",
    "exc_",
    "asm_",
    "memcpy",
    "memset",
    "memmove",
    "fortify_",
    "list_",
    "refcount_",
    "assfail",
    "assertfail",
];

/// A bug that a kernel, or a process that was being watched, has shown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Such as `warning` or `hang`.
    pub kind: String,
    /// Where it struck: a function, if one can be named.
    pub place: String,
    /// Its first line.
    pub headline: String,
    /// All of it.
    pub trace: Vec<String>,
    /// Whether it is the kernel's.
    pub is_kernels: bool,
    /// The case that had begun last, if one was running.
    pub case: Option<String>,
}

/// The function and the offset in it of a line that names code, and its module if it has one.
pub fn frame(line: &str) -> Option<(&str, u64, Option<&str>)> {
    let (before, after) = line.split_once("+0x")?;
    let (offset, rest) = after.split_once("/0x")?;
    let function = before.rsplit([' ', ':', '\t']).next()?;
    let module = rest.split_once(" [").and_then(|(_, name)| name.split([']', ' ']).next());
    // The unwinder marks its guesses.
    (!before.contains("? ")).then_some((function, u64::from_str_radix(offset, 16).ok()?, module))
}

impl Report {
    /// One whose place is the first function of `trace` that is no bystander, or else `fallback`.
    pub fn new(kind: &str, headline: String, trace: Vec<String>, fallback: &str) -> Self {
        let is_bystander = |name: &&str| {
            BYSTANDERS.iter().any(|start| name.trim_start_matches('_').starts_with(start))
        };
        let mut functions = trace.iter().filter_map(|line| frame(line)?.0.split('.').next());
        let place = functions.find(|name| !is_bystander(name)).unwrap_or(fallback).to_owned();
        Self { kind: kind.to_owned(), place, headline, trace, is_kernels: true, case: None }
    }

    /// One about a process.
    pub fn of_process(kind: &str, place: &str, headline: String, trace: Vec<String>) -> Self {
        Self {
            is_kernels: false,
            place: place.to_owned(),
            ..Self::new(kind, headline, trace, place)
        }
    }

    /// The failure `PREFIX/KIND/PLACE`.
    pub fn failure(&self, prefix: &str) -> Check {
        let mut check =
            Check::new(format!("{prefix}/{}", self.signature()), Status::Fail, &self.headline);
        check.detail.excerpt.clone_from(&self.trace);
        check
    }

    /// What is the same for reports of one bug.
    pub fn signature(&self) -> String {
        format!("{}/{}", self.kind, self.place)
    }
}
