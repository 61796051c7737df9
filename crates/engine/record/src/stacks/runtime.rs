//! The interface to the language runtimes, whose frames the native unwinder cannot see.
//!
//! Each runtime has a module with a [`Detector`], which is listed in [`DETECTORS`], and a
//! [`RuntimeReader`]. A tracee's memory can hold anything, so a reader bounds every loop and every
//! length. If it cannot read a stack it adds no frames: it never fails, and never guesses.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

use brownout_sys::ptrace::Registers;

use super::RawFrame;
use super::binary::BinaryCache;
use super::frame::{CodeOwner, SourceFrame};
use crate::tracee::{MemoryMapping, Tracee};

/// Recognises one runtime. It is called whenever a stack reaches a new range of code in a process
/// that has no reader yet, so it must reject other programs without a system call.
type Detector = fn(&mut ProcessImage<'_>) -> Option<Box<dyn RuntimeReader>>;

const DETECTORS: &[Detector] = &[super::python::detect, super::jvm::detect];

/// What a process has mapped.
pub(super) struct ProcessImage<'a> {
    pub(super) mappings: &'a [MemoryMapping],
    pub(super) binaries: &'a mut BinaryCache,
}

/// A thread that is stopped, or still inside the call that `registers` are from.
pub(super) struct CallingThread<'a> {
    pub(super) tracee: Tracee,
    pub(super) registers: Registers,
    pub(super) binaries: &'a BinaryCache,
}

/// Reads the stacks of one process's runtime. It is dropped when the process exits or executes a
/// program, and a forked child gets its own.
pub(super) trait RuntimeReader: Send {
    /// Adds the runtime's frames to `stack`, which holds the native frames of `thread`, innermost
    /// first. It may remove native frames that the new ones replace.
    fn extend_stack(&mut self, thread: &CallingThread<'_>, stack: &mut Vec<RawFrame>);

    /// Why this reader can give no frames at all, as a note for the report.
    fn limitation(&self) -> Option<String> {
        None
    }
}

/// The reader for the runtime that `process` runs, if it runs one.
pub(super) fn detect(process: &mut ProcessImage<'_>) -> Option<Box<dyn RuntimeReader>> {
    DETECTORS.iter().find_map(|detector| detector(process))
}

/// A frame that a runtime supplied. It is cheap to clone and to hash, so readers cache it.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct RuntimeFrame {
    /// Equal in another run. It leaves out the file's directory, which may be a temporary one.
    pub(super) stable_hash: u64,
    pub(super) source: Arc<SourceFrame>,
}

impl RuntimeFrame {
    pub(super) fn new(
        function: String,
        file: Option<PathBuf>,
        line: Option<u32>,
        owner: CodeOwner,
    ) -> Self {
        let file_name = file.as_ref().and_then(|file| file.file_name());
        let address = match file_name.zip(line) {
            Some((name, line)) => format!("{}:{line}", name.to_string_lossy()),
            None => function.clone(),
        };
        let mut hasher = DefaultHasher::new();
        (&function, &address).hash(&mut hasher);
        let source = SourceFrame { function: Some(function), file, line, address, owner };
        Self { stable_hash: hasher.finish(), source: Arc::new(source) }
    }
}

impl Hash for RuntimeFrame {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.stable_hash.hash(state);
    }
}
