//! Walks a thread's Java frames, from the last one that it saved. The frames' shapes are those of
//! HotSpot's `frame_x86.hpp` and `frame_aarch64.hpp`.

use std::collections::HashMap;

use brownout_model::ByteSpan;
use brownout_sys::ptrace::{Registers, Tid};

use super::code_cache::CodeCache;
use super::layout::{Layout, StackLayout, ThreadList};
use super::memory::TraceeMemory;
use super::methods::{JavaFrame, MethodNames};
use crate::stacks::runtime::RuntimeFrame;

/// Enough frames to get from inside a database to the program that called it.
const MAX_PROGRAM_FRAMES: usize = 48;
const MAX_WALKED_FRAMES: usize = 1024;
const MAX_THREADS: u64 = 100_000;

/// The slots of an interpreted frame, counted from its frame pointer.
const RETURN_SLOT: i64 = 1;
const CALLER_FP_SLOT: i64 = 0;
const CALLER_SP_SLOT: i64 = -1;
const METHOD_SLOT: i64 = -3;
const BYTECODE_POINTER_SLOT: i64 = if cfg!(target_arch = "aarch64") { -9 } else { -8 };

/// The registers of one frame.
#[derive(Clone, Copy)]
struct Frame {
    sp: u64,
    fp: u64,
    pc: u64,
}

/// Code that the JVM generates once, before any thread has a Java frame.
#[derive(Clone, Copy)]
struct FixedCode {
    interpreter: ByteSpan,
    call_stub_return: u64,
}

impl FixedCode {
    fn read(memory: &mut TraceeMemory, layout: &StackLayout) -> Option<Self> {
        let queue = memory.word(layout.interpreter, 0)?;
        let start = memory.word(queue, layout.stub_buffer)?;
        Some(Self {
            interpreter: ByteSpan::at(start, memory.int(queue, layout.buffer_limit)?),
            call_stub_return: memory.word(layout.call_stub_return, 0)?,
        })
    }
}

/// Reads the Java stacks of one JVM.
pub(super) struct StackWalker {
    layout: StackLayout,
    fixed_code: Option<FixedCode>,
    code: CodeCache,
    names: MethodNames,
    /// The `JavaThread` that each task had last.
    threads: HashMap<Tid, u64>,
}

impl StackWalker {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            layout: layout.stacks,
            fixed_code: None,
            code: CodeCache::new(layout.code),
            names: MethodNames::new(layout.methods),
            threads: HashMap::new(),
        }
    }

    /// The program's own frames in the task `tid`, innermost first.
    pub(super) fn program_frames(
        &mut self,
        memory: &mut TraceeMemory,
        tid: Tid,
        registers: Registers,
    ) -> Vec<RuntimeFrame> {
        let mut frames = Vec::new();
        if self.walk(memory, tid, registers, &mut frames).is_none() {
            // A virtual thread keeps some of its callers in the heap. How many depends on the JIT,
            // and a call site must not.
            frames.truncate(1);
        }
        frames.truncate(MAX_PROGRAM_FRAMES);
        frames
    }

    /// Adds the program's frames to `found`. Fails unless the whole stack could be read.
    fn walk(
        &mut self,
        memory: &mut TraceeMemory,
        tid: Tid,
        registers: Registers,
        found: &mut Vec<RuntimeFrame>,
    ) -> Option<()> {
        let thread = self.java_thread(memory, tid, registers.stack)?;
        let layout = &self.layout;
        if !layout.walkable_states.contains(&memory.signed_int(thread, layout.thread_state)?) {
            return None;
        }
        let mut next = Some(self.saved_frame(memory, thread.wrapping_add(layout.thread_anchor))??);
        let FixedCode { interpreter, call_stub_return } = match self.fixed_code {
            Some(known) => known,
            None => *self.fixed_code.insert(FixedCode::read(memory, layout)?),
        };
        for _ in 0..MAX_WALKED_FRAMES {
            let Some(Frame { sp, fp, pc }) = next else { return Some(()) };
            let pc = pc & !registers.signature_bits;
            if pc == call_stub_return {
                // Native code called Java here, as for reflection or a class's initialiser.
                let wrapper = memory.slot(fp, layout.call_wrapper_slot)?;
                next =
                    self.saved_frame(memory, wrapper.wrapping_add(layout.call_wrapper_anchor))?;
            } else if interpreter.contains(pc) {
                let method = memory.slot(fp, METHOD_SLOT)?;
                let method = self.names.read(memory, method)?;
                let pointer = memory.slot(fp, BYTECODE_POINTER_SLOT)?;
                let bci = pointer.wrapping_sub(self.names.bytecodes(method));
                add_frame(found, &self.names.frame(memory, method, bci)?)?;
                next = Some(Frame {
                    sp: memory.slot(fp, CALLER_SP_SLOT)?,
                    fp: memory.slot(fp, CALLER_FP_SLOT)?,
                    pc: memory.slot(fp, RETURN_SLOT)?,
                });
            } else {
                let frame = self.code.frame(memory, &mut self.names, sp, pc)?;
                for method in frame.methods.iter() {
                    add_frame(found, method)?;
                }
                let sp = sp.checked_add(frame.size_bytes)?;
                next = Some(Frame { sp, fp: memory.slot(sp, -2)?, pc: memory.slot(sp, -1)? });
            }
        }
        Some(())
    }

    /// The frame that the `JavaFrameAnchor` at `anchor` holds, which is `Some(None)` if it is empty.
    fn saved_frame(&self, memory: &mut TraceeMemory, anchor: u64) -> Option<Option<Frame>> {
        let sp = memory.word(anchor, self.layout.last_sp)?;
        if sp == 0 {
            return Some(None);
        }
        let pc = match memory.word(anchor, self.layout.last_pc)? {
            0 => memory.slot(sp, -1)?,
            saved => saved,
        };
        Some(Some(Frame { sp, fp: memory.word(anchor, self.layout.last_fp)?, pc }))
    }

    /// The `JavaThread` whose stack holds `sp`. Its thread id could be from another PID namespace.
    fn java_thread(&mut self, memory: &mut TraceeMemory, tid: Tid, sp: u64) -> Option<u64> {
        let layout = &self.layout;
        let owns_stack = |memory: &mut TraceeMemory, thread: u64| {
            let depth = memory.word(thread, layout.stack_base).and_then(|top| top.checked_sub(sp));
            depth.zip(memory.word(thread, layout.stack_size)).is_some_and(|(at, size)| at < size)
        };
        if let Some(&known) = self.threads.get(&tid)
            && owns_stack(memory, known)
        {
            return Some(known);
        }
        let mut thread = 0;
        for index in 0..MAX_THREADS {
            thread = match layout.threads {
                ThreadList::Linked { first, .. } if index == 0 => memory.word(first, 0)?,
                ThreadList::Linked { next, .. } => memory.word(thread, next)?,
                ThreadList::Array { list, length, threads } => {
                    let list = memory.word(list, 0)?;
                    let array = memory.word(list, threads)?;
                    memory.int(list, length).filter(|&len| index < len)?;
                    memory.word(array, 8 * index)?
                }
            };
            if owns_stack(memory, thread) {
                self.threads.insert(tid, thread);
                return Some(thread);
            }
        }
        None
    }
}

/// Adds `frame` to `found` if it is the program's. Fails at the base of a virtual thread.
fn add_frame(found: &mut Vec<RuntimeFrame>, frame: &JavaFrame) -> Option<()> {
    match frame {
        JavaFrame::Program(frame) => found.push(frame.clone()),
        JavaFrame::Skipped => {}
        JavaFrame::Continuation => return None,
    }
    Some(())
}
