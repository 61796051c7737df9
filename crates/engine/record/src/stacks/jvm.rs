//! Reads the Java stack of a HotSpot thread from its memory, with no agent.
//!
//! A thread that calls native code first saves its last Java frame, and its Java frames then stay
//! where they are until it returns. libjvm exports the [`layout`] of its structures for debuggers.
//! [`frames`] walks the stack, [`code_cache`] gives the methods that the JIT compiled into a frame,
//! and [`methods`] gives their names and lines. After the recording, [`sources`] finds the files.

mod code_cache;
mod compressed;
mod frames;
mod layout;
mod memory;
mod methods;
mod sources;

use std::path::{Path, PathBuf};

use object::{Object, ObjectSymbol};

use self::frames::StackWalker;
use self::layout::{ExportedSymbols, Layout, VmTables};
use self::memory::TraceeMemory;
pub(super) use self::sources::locate_sources;
use super::RawFrame;
use super::runtime::{CallingThread, ProcessImage, RuntimeReader};

/// What is known about the structures of one JVM.
enum VmState {
    /// The JVM's tables are not filled in until the dynamic loader has initialised libjvm.
    Unread(ExportedSymbols),
    /// The JVM's version has a layout that cannot be read.
    Unknown,
    Known(Box<StackWalker>),
}

struct HotSpotReader {
    /// The directory of the JDK's native libraries.
    libraries: PathBuf,
    state: VmState,
}

/// A reader for `process`, if it has loaded libjvm.
pub(super) fn detect(process: &mut ProcessImage<'_>) -> Option<Box<dyn RuntimeReader>> {
    let mut mappings = process.mappings.iter();
    let mapping = mappings.find(|it| it.executable && it.path.ends_with("libjvm.so"))?;
    let id = process.binaries.load(mapping)?;
    let binary = process.binaries.get(id);
    let (_, bias) = binary.module(mapping)?;
    let mut symbols = ExportedSymbols::new();
    for symbol in object::File::parse(&*binary.image).ok()?.dynamic_symbols() {
        if let Some(name) = symbol.name().ok().and_then(|name| name.strip_prefix("gHotSpotVM")) {
            symbols.insert(name.to_owned(), symbol.address().wrapping_add(bias));
        }
    }
    // The library is `lib/server/libjvm.so`.
    let libraries = mapping.path.parent().and_then(Path::parent)?.to_owned();
    Some(Box::new(HotSpotReader { libraries, state: VmState::Unread(symbols) }))
}

impl RuntimeReader for HotSpotReader {
    fn extend_stack(&mut self, thread: &CallingThread<'_>, stack: &mut Vec<RawFrame>) {
        let memory = &mut TraceeMemory::new(thread.tracee);
        if let VmState::Unread(symbols) = &self.state
            && let Some(tables) = VmTables::read(memory, symbols)
        {
            self.state = match Layout::new(memory, &tables) {
                Some(layout) => VmState::Known(Box::new(StackWalker::new(layout))),
                None => VmState::Unknown,
            };
        }
        let VmState::Known(walker) = &mut self.state else { return };
        stack.retain(|frame| match frame {
            RawFrame::Native((binary, _)) => {
                !thread.binaries.get(*binary).path.starts_with(&self.libraries)
            }
            RawFrame::Runtime(_) => true,
        });
        let frames = walker.program_frames(memory, thread.tracee.0, thread.registers);
        stack.extend(frames.into_iter().map(RawFrame::Runtime));
    }

    fn limitation(&self) -> Option<String> {
        let note = "the JVM is not HotSpot 11 to 22 or 25, so findings show its native frames and \
                    no Java lines";
        matches!(self.state, VmState::Unknown).then(|| note.to_owned())
    }
}
