//! A symbolised frame with its full path, and the shorter stack that a trace stores.

use std::path::PathBuf;

use brownout_model::StackFrame;

use super::location::ProjectRoots;

/// The maximum number of frames that a trace keeps from the user's call site outwards, and from
/// the system call outwards.
const MAX_SHOWN_FRAMES: usize = 6;

/// Whose code a frame is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CodeOwner {
    /// The user's own program, or code that is not known to be anyone else's.
    #[default]
    Project,
    /// An installed library or package.
    Dependency,
    /// A language's runtime or standard library.
    Runtime,
}

/// One frame of a symbolised stack. It holds a full path, so it is never stored in evidence.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourceFrame {
    /// The function's name.
    pub function: Option<String>,
    /// The source file, as the compiler or the runtime names it. It is usually absolute.
    pub file: Option<PathBuf>,
    /// The line in `file`, counting from 1.
    pub line: Option<u32>,
    /// Identifies the code without naming a directory: `libsqlite3.so.0+0x9a1c4`, or `app.py:11`.
    pub address: String,
    /// Whose code this is.
    pub owner: CodeOwner,
}

impl SourceFrame {
    /// The frame as a trace stores it.
    fn shown(&self, roots: &ProjectRoots) -> StackFrame {
        let source = self.file.as_ref().map(|file| match self.line {
            Some(line) => format!("{}:{line}", roots.shorten(file)),
            None => roots.shorten(file),
        });
        StackFrame {
            function: self.function.clone(),
            source,
            address: self.address.clone(),
            is_dependency: self.owner == CodeOwner::Dependency,
        }
    }
}

/// The frames of `stack` that a trace stores: none of the runtime's, and few of a dependency's.
pub(super) fn shown_stack(stack: &[SourceFrame], roots: &ProjectRoots) -> Vec<StackFrame> {
    let own = stack.iter().filter(|frame| frame.owner != CodeOwner::Runtime);
    let mut shown: Vec<StackFrame> = own.map(|frame| frame.shown(roots)).collect();
    let site = StackFrame::site_index(&shown);
    shown.truncate(site + MAX_SHOWN_FRAMES);
    if site > MAX_SHOWN_FRAMES {
        // The frame before the site is the function that the user called.
        shown.drain(MAX_SHOWN_FRAMES..site - 1);
    }
    shown
}
