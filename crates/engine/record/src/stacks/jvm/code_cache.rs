//! Finds the blob of generated code that holds an address, and the methods that are active there.
//!
//! The JIT inlines methods, so one compiled frame stands for several Java frames. For each call in
//! an `nmethod`, a `PcDesc` leads to a chain of scopes, each a method and a bytecode index.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::layout::{CodeLayout, NmethodLayout};
use super::memory::TraceeMemory;
use super::methods::{JavaFrame, MethodNames};

const MAX_HEAPS: u64 = 8;
/// The maximum number of steps from an address back to the start of its blob.
const MAX_SEGMENT_HOPS: usize = 10_000;
const FREE_SEGMENT: u8 = 0xff;
const MAX_INLINED_METHODS: usize = 256;

/// A frame of generated code other than the interpreter.
pub(super) struct CompiledFrame {
    pub(super) size_bytes: u64,
    /// Innermost first. A stub or the wrapper of a native method has none.
    pub(super) methods: Arc<[JavaFrame]>,
}

/// One region of the code cache.
struct CodeHeap {
    addresses: Range<u64>,
    segment_map: u64,
    log2_segment_size: u64,
}

/// The addresses of the parts of one `nmethod`.
struct NmethodParts {
    code: u64,
    pc_descs: u64,
    pc_descs_end: u64,
    scopes: u64,
    metadata: u64,
    deopt_handlers: [u64; 2],
}

/// Reads compiled frames, and remembers their methods.
pub(super) struct CodeCache {
    layout: CodeLayout,
    /// The heaps as they were last read. They never move or shrink.
    heaps: Vec<CodeHeap>,
    /// The address of the string "nmethod", once a blob has had it.
    nmethod_name: Option<u64>,
    /// The methods at each return address of each compilation. Compilation ids are never reused.
    calls: HashMap<(u64, u64), Arc<[JavaFrame]>>,
}

impl CodeCache {
    pub(super) fn new(layout: CodeLayout) -> Self {
        Self { layout, heaps: Vec::new(), nmethod_name: None, calls: HashMap::new() }
    }

    /// The frame at `sp` that will continue at `pc`.
    pub(super) fn frame(
        &mut self,
        memory: &mut TraceeMemory,
        names: &mut MethodNames,
        sp: u64,
        mut pc: u64,
    ) -> Option<CompiledFrame> {
        let blob = self.blob_at(memory, pc)?;
        let is_nmethod = self.is_nmethod(memory, blob)?;
        let layout = &self.layout;
        let size_bytes = 8 * memory.int(blob, layout.frame_size).filter(|&words| words > 0)?;
        if !is_nmethod {
            return Some(CompiledFrame { size_bytes, methods: Arc::default() });
        }
        let parts = self.parts(memory, blob)?;
        if parts.deopt_handlers.contains(&pc) {
            // The JVM has discarded this code, and moved the real return address into the frame.
            let saved_at = memory.int(blob, layout.orig_pc_offset)?;
            pc = memory.word(sp, saved_at)?;
        }
        let call = (memory.int(blob, layout.compile_id)?, pc);
        if !self.calls.contains_key(&call) {
            let methods = self.scopes(memory, names, blob, &parts, pc)?;
            self.calls.insert(call, methods.into());
        }
        Some(CompiledFrame { size_bytes, methods: Arc::clone(self.calls.get(&call)?) })
    }

    /// The blob that holds `pc`. A heap's segment map says how far back each segment's block starts.
    fn blob_at(&mut self, memory: &mut TraceeMemory, pc: u64) -> Option<u64> {
        if !self.heaps.iter().any(|heap| heap.addresses.contains(&pc)) {
            self.heaps = self.read_heaps(memory)?;
        }
        let heap = self.heaps.iter().find(|heap| heap.addresses.contains(&pc))?;
        let mut segment = (pc - heap.addresses.start) >> heap.log2_segment_size;
        for _ in 0..MAX_SEGMENT_HOPS {
            match memory.byte(heap.segment_map, segment)? {
                0 => {
                    let block = heap.addresses.start + (segment << heap.log2_segment_size);
                    let blob = block.checked_add(self.layout.heap_block_bytes)?;
                    let size = memory.int(blob, self.layout.blob_size)?;
                    return (pc.checked_sub(blob)? < size).then_some(blob);
                }
                FREE_SEGMENT => return None,
                back => segment = segment.checked_sub(back.into())?,
            }
        }
        None
    }

    fn read_heaps(&self, memory: &mut TraceeMemory) -> Option<Vec<CodeHeap>> {
        let layout = &self.layout;
        let array = memory.word(layout.heaps, 0)?;
        let (data, mut heaps) = (memory.word(array, layout.array_data)?, Vec::new());
        for index in 0..memory.int(array, layout.array_len)?.min(MAX_HEAPS) {
            let heap = memory.word(data, 8 * index)?;
            let log2_segment_size = memory.int(heap, layout.log2_segment_size);
            heaps.push(CodeHeap {
                addresses: memory.word(heap, layout.heap_low)?
                    ..memory.word(heap, layout.heap_high)?,
                segment_map: memory.word(heap, layout.segmap_low)?,
                log2_segment_size: log2_segment_size.filter(|&bits| bits < 32)?,
            });
        }
        Some(heaps)
    }

    /// Whether `blob` is a compiled Java method. Every such blob has the same string as its name.
    fn is_nmethod(&mut self, memory: &mut TraceeMemory, blob: u64) -> Option<bool> {
        let name = memory.word(blob, self.layout.blob_name)?;
        if self.nmethod_name != Some(name) {
            if memory.string(blob, self.layout.blob_name)? != "nmethod" {
                return Some(false);
            }
            self.nmethod_name = Some(name);
        }
        Some(true)
    }

    fn parts(&self, memory: &mut TraceeMemory, blob: u64) -> Option<NmethodParts> {
        // The address at which the offset in the blob's `field` points, counting from `base`.
        let at = |memory: &mut TraceeMemory, base: u64, field: u64| {
            Some(base.wrapping_add_signed(memory.signed_int(blob, field)?.into()))
        };
        Some(match self.layout.nmethod {
            NmethodLayout::Inline {
                code_begin,
                scopes_data_begin,
                deopt_handler_begins: [plain, for_handles],
                metadata_offset,
                dependencies_offset,
            } => NmethodParts {
                code: memory.word(blob, code_begin)?,
                pc_descs: at(memory, blob, self.layout.scopes_pcs_offset)?,
                pc_descs_end: at(memory, blob, dependencies_offset)?,
                scopes: memory.word(blob, scopes_data_begin)?,
                metadata: at(memory, blob, metadata_offset)?,
                deopt_handlers: [memory.word(blob, plain)?, memory.word(blob, for_handles)?],
            },
            NmethodLayout::Split {
                code_offset,
                scopes_data_offset,
                deopt_handler_offsets: [plain, for_handles],
                immutable_data,
                mutable_data,
                relocation_size,
            } => {
                let immutable = memory.word(blob, immutable_data)?;
                let mutable = memory.word(blob, mutable_data)?;
                let scopes = at(memory, immutable, scopes_data_offset)?;
                NmethodParts {
                    code: at(memory, blob, code_offset)?,
                    pc_descs: at(memory, immutable, self.layout.scopes_pcs_offset)?,
                    pc_descs_end: scopes,
                    scopes,
                    metadata: at(memory, mutable, relocation_size)?,
                    deopt_handlers: [at(memory, blob, plain)?, at(memory, blob, for_handles)?],
                }
            }
        })
    }

    /// The offset of the innermost scope of the call that returns to `pc`. The `PcDesc`s are sorted.
    fn first_scope(&self, memory: &mut TraceeMemory, parts: &NmethodParts, pc: u64) -> Option<u64> {
        let layout = &self.layout;
        let wanted = i32::try_from(pc.checked_sub(parts.code)?).ok()?;
        let count = parts.pc_descs_end.checked_sub(parts.pc_descs)? / layout.pc_desc_bytes;
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            let desc = parts.pc_descs + middle * layout.pc_desc_bytes;
            match memory.signed_int(desc, layout.pc_offset)? {
                offset if offset < wanted => low = middle + 1,
                offset if offset > wanted => high = middle,
                _ => return memory.int(desc, layout.scope_decode_offset).filter(|&at| at > 0),
            }
        }
        None
    }

    /// The methods that are active in the call that returns to `pc`, innermost first.
    fn scopes(
        &self,
        memory: &mut TraceeMemory,
        names: &mut MethodNames,
        blob: u64,
        parts: &NmethodParts,
        pc: u64,
    ) -> Option<Vec<JavaFrame>> {
        let (mut scope, mut frames) = (self.first_scope(memory, parts, pc)?, Vec::new());
        while frames.len() < MAX_INLINED_METHODS {
            let mut bytes = (scope..).map_while(|offset| memory.byte(parts.scopes, offset));
            let mut next = || self.layout.encoding.unsigned(&mut bytes);
            // The method's index and the bytecode index are both stored plus one.
            let (caller, index, bci) =
                (next()?, next()?.checked_sub(1)?, next()?.saturating_sub(1));
            let method = memory.slot(parts.metadata, index.into())?;
            let constant = names.read(memory, method)?;
            frames.push(names.frame(memory, constant, bci.into())?);
            if caller == 0 {
                // Only a correct reading ends at the method that the blob was compiled from.
                return (method == memory.word(blob, self.layout.method)?).then_some(frames);
            }
            scope = caller.into();
        }
        None
    }
}
