//! Finds the process and stack that made each call. Stacks are unwound while the task is stopped,
//! and symbolised at the end of the recording, once for each distinct address.

mod arch;
mod binary;
mod debug_file;
mod frame;
mod go;
mod jvm;
mod location;
mod node;
mod python;
mod resolver;
mod runtime;
mod sites;
mod symbol_cache;
mod symbols;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use brownout_base::printable;
use brownout_model::{ByteSpan, OpOrigin, OpOriginId};
use brownout_sys::ptrace::{Registers, Tid};
use framehop::{FrameAddress, Unwinder};

use self::arch::{NativeUnwinder, UnwindCache};
use self::binary::{BinaryCache, BinaryId};
pub use self::frame::{CodeOwner, SourceFrame};
use self::location::ProjectRoots;
use self::node::NodeProcesses;
pub use self::resolver::ResolvedStack;
pub(crate) use self::resolver::StackResolver;
use self::runtime::{CallingThread, ProcessImage, RuntimeFrame, RuntimeReader};
use self::sites::{SiteLimits, SiteTable};
use self::symbol_cache::SymbolCache;
use crate::op_log::CallOrigin;
use crate::syscalls::Call;
use crate::tracee::{Tracee, if_exists};

/// Enough frames to get through a language's standard library and a few layers of the program.
const MAX_UNWOUND_FRAMES: usize = 16;
/// Go's standard library alone can take ten frames.
const MAX_UNWOUND_GO_FRAMES: usize = 48;
const SHELLS: [&str; 4] = ["sh", "dash", "bash", "busybox"];
const WINDOW_BYTES: usize = 4096;

/// An instruction: its binary, and its virtual address in that ELF file.
type CodeAddress = (BinaryId, u64);

/// One frame of an unwound stack.
#[derive(Clone, PartialEq, Eq, Hash)]
enum RawFrame {
    Native(CodeAddress),
    Runtime(RuntimeFrame),
}

/// The frames of an unwound stack, innermost first.
#[derive(Default)]
pub(crate) struct RawStack {
    frames: Vec<RawFrame>,
    /// A hash of the innermost native frames, if there are any.
    native_hash: Option<u64>,
}

impl RawStack {
    /// Whether the innermost instruction is in no file.
    pub(crate) fn is_empty(&self) -> bool {
        self.native_hash.is_none()
    }

    /// A hash that is equal for the same native callers in another run.
    pub(crate) fn hash(&self) -> u64 {
        self.native_hash.unwrap_or(0)
    }
}

fn mix(hash: u64, word: u64) -> u64 {
    (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// An origin before symbolisation.
#[derive(Clone, PartialEq, Eq, Hash)]
struct UnsymbolizedCallSite {
    call: &'static str,
    process: Arc<str>,
    process_number: u32,
    thread_number: u32,
    stack: Vec<RawFrame>,
}

/// A range of executable memory, with its binary and load bias if the binary could be read.
#[derive(Clone, Copy)]
struct CodeRegion {
    addresses: ByteSpan,
    binary: Option<(BinaryId, u64)>,
    is_loader: bool,
}

/// What the unwinder knows about one traced process.
struct TracedProcess {
    name: Arc<str>,
    is_shell: bool,
    number: u32,
    threads: HashMap<Tid, u32>,
    code: Vec<CodeRegion>,
    unwinder: NativeUnwinder,
    runtime: Option<Box<dyn RuntimeReader>>,
    /// Whether a stack of this process has had Go frames, or frames from a runtime.
    has_own_lines: bool,
}

/// Unwinds the stacks of tracees, and gives each distinct origin an id.
#[derive(Default)]
pub(crate) struct CallStackInterner {
    leaders: HashMap<Tid, Tid>,
    processes: HashMap<Tid, TracedProcess>,
    process_count: u32,
    binaries: BinaryCache,
    cache: UnwindCache,
    ids: HashMap<UnsymbolizedCallSite, OpOriginId>,
    node: NodeProcesses,
    sites: SiteTable,
    /// How many native frames to unwind, if not [`MAX_UNWOUND_FRAMES`].
    max_frames: Option<usize>,
    /// Why the runtimes of some former processes gave no frames.
    limitations: BTreeSet<String>,
}

impl CallStackInterner {
    pub(crate) fn forget(&mut self, tid: Tid) {
        self.leaders.remove(&tid);
        let runtime = self.processes.remove(&tid).and_then(|process| process.runtime);
        self.limitations.extend(runtime.and_then(|runtime| runtime.limitation()));
        self.node.forget(tid);
    }

    /// Prepares to read the stacks of the program that `tracee` has just executed.
    pub(crate) fn on_exec(&mut self, tracee: Tracee) {
        self.limitations.extend(self.node.on_exec(tracee));
    }

    /// Notes that `tracee` is about to make `call`, which a stack in Node.js depends on.
    pub(crate) fn on_call(&mut self, tracee: Tracee, call: Call) -> io::Result<()> {
        if !self.node.is_empty() {
            let leader = self.leader(tracee)?;
            self.node.on_call(leader, tracee, call);
        }
        Ok(())
    }

    /// Says of each runtime whose stacks could not be read what findings lack.
    pub(crate) fn limitations(&self) -> BTreeSet<String> {
        let current =
            self.processes.values().filter_map(|process| process.runtime.as_ref()?.limitation());
        self.limitations.iter().cloned().chain(current).chain(self.binaries.limitations()).collect()
    }

    /// The leader of the process that `tracee` belongs to.
    pub(crate) fn leader(&mut self, tracee: Tracee) -> io::Result<Tid> {
        Ok(match self.leaders.entry(tracee.0) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => *slot.insert(tracee.leader()?),
        })
    }

    /// The process that `tracee` belongs to, and the shared state that unwinding needs.
    fn process(
        &mut self,
        tracee: Tracee,
    ) -> io::Result<(&mut TracedProcess, &mut BinaryCache, &mut UnwindCache)> {
        let leader = self.leader(tracee)?;
        let process = match self.processes.entry(leader) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                let comm = Tracee(leader).read_proc("comm")?;
                let name = printable(comm.trim_ascii_end()).into();
                let program =
                    if_exists(fs::read_link(Tracee(leader).proc_path("exe")))?.unwrap_or_default();
                self.process_count += 1;
                slot.insert(TracedProcess {
                    name,
                    is_shell: SHELLS.iter().any(|shell| program.ends_with(shell)),
                    number: self.process_count - 1,
                    threads: HashMap::new(),
                    code: Vec::new(),
                    unwinder: NativeUnwinder::new(),
                    runtime: None,
                    has_own_lines: false,
                })
            }
        };
        Ok((process, &mut self.binaries, &mut self.cache))
    }

    /// The name of the process that `tracee` belongs to.
    pub(crate) fn process_name(&mut self, tracee: Tracee) -> io::Result<Arc<str>> {
        Ok(Arc::clone(&self.process(tracee)?.0.name))
    }

    /// Whether `tracee`, at the instruction `at`, is only starting another program: it is a shell,
    /// or is in glibc's dynamic loader.
    pub(crate) fn is_launching(&mut self, tracee: Tracee, at: u64) -> io::Result<bool> {
        let (process, binaries, _) = self.process(tracee)?;
        Ok(process.is_shell || process.code_at(at, tracee, binaries)?.is_loader)
    }

    /// Unwinds `tracee`, which must be stopped or still inside the call that `registers` are from.
    /// If the process runs a known language runtime, that runtime's frames follow the native ones.
    pub(crate) fn stack(&mut self, tracee: Tracee, registers: Registers) -> io::Result<RawStack> {
        let native = self.native_stack(tracee, registers)?;
        self.with_runtime_frames(tracee, registers, native)
    }

    /// The native part of [`Self::stack`]. It ends at code that is in no file, such as JIT output.
    pub(crate) fn native_stack(
        &mut self,
        tracee: Tracee,
        registers: Registers,
    ) -> io::Result<RawStack> {
        let wanted_frames = self.max_frames;
        let (process, binaries, cache) = self.process(tracee)?;
        // Further out there are only more frames of the interpreter.
        let mut max_frames =
            wanted_frames.filter(|_| process.runtime.is_none()).unwrap_or(MAX_UNWOUND_FRAMES);
        let (mut window, mut window_span) = ([0; WINDOW_BYTES], ByteSpan::at(0, 0));
        let mut read = |address: u64| -> Result<u64, ()> {
            if window_span.overlap(ByteSpan::at(address, 8)).is_none_or(|part| part.len() < 8) {
                let len = tracee.0.read_memory(address, &mut window).map_err(drop)?;
                window_span = ByteSpan::at(address, len as u64);
            }
            let word = window[..window_span.len() as usize]
                .get((address - window_span.start) as usize..)
                .and_then(<[u8]>::first_chunk);
            word.copied().map(u64::from_ne_bytes).ok_or(())
        };
        let mut state = arch::initial_registers(registers);
        let mut next = Some(FrameAddress::from_instruction_pointer(registers.instruction));
        let mut stack = Vec::with_capacity(MAX_UNWOUND_FRAMES);
        let mut native_hash = None;
        while let Some(frame) = next.filter(|_| stack.len() < max_frames) {
            let address = frame.address_for_lookup();
            let code = process.code_at(address, tracee, binaries)?;
            let Some((binary, bias)) = code.binary else {
                break;
            };
            let offset = address.wrapping_sub(bias);
            if stack.len() < MAX_UNWOUND_FRAMES {
                native_hash = Some(mix(native_hash.unwrap_or(0), offset));
            }
            let caller = match binaries.get(binary).go().and_then(|go| go.function_at(offset)) {
                Some(function) => {
                    process.has_own_lines = true;
                    max_frames = max_frames.max(MAX_UNWOUND_GO_FRAMES);
                    let own = arch::frame_registers(frame.address(), &state);
                    let innermost = stack.is_empty().then_some((offset, registers.link));
                    let caller = go::caller_registers(&function, own, innermost, &mut read);
                    arch::set_frame_registers(&mut state, caller.unwrap_or(own));
                    caller.map(|caller| caller.instruction)
                }
                None => process
                    .unwinder
                    .unwind_frame(frame, &mut state, cache, &mut read)
                    .ok()
                    .flatten(),
            };
            stack.push(RawFrame::Native((binary, offset)));
            let unsigned = caller.map(|address| address & !registers.signature_bits);
            next = unsigned.and_then(FrameAddress::from_return_address);
        }
        Ok(RawStack { frames: stack, native_hash })
    }

    /// Adds the frames of the language runtime of `tracee`, if it has one, to its native `stack`.
    pub(crate) fn with_runtime_frames(
        &mut self,
        tracee: Tracee,
        registers: Registers,
        mut stack: RawStack,
    ) -> io::Result<RawStack> {
        let (process, binaries, _) = self.process(tracee)?;
        if let Some(runtime) = &mut process.runtime {
            let thread = CallingThread { tracee, registers, binaries };
            runtime.extend_stack(&thread, &mut stack.frames);
            process.has_own_lines |=
                stack.frames.iter().any(|frame| matches!(frame, RawFrame::Runtime(_)));
        }
        if !self.node.is_empty() {
            let leader = self.leader(tracee)?;
            self.node.extend_stack(leader, tracee, &self.binaries, &mut stack)?;
        }
        Ok(stack)
    }

    /// The stack of a sync or an acknowledgement. Findings never blame those, so unwinding them is
    /// not worth its time unless the program is in a language whose findings show its lines.
    pub(crate) fn optional_stack(
        &mut self,
        tracee: Tracee,
        registers: Registers,
    ) -> io::Result<RawStack> {
        let leader = self.leader(tracee)?;
        match self.process(tracee)?.0.has_own_lines || self.node.contains(leader) {
            true => self.stack(tracee, registers),
            false => Ok(RawStack::default()),
        }
    }

    /// A hash of the place in the program that makes a call, including its line in an interpreted
    /// language. It is equal for the same place in another run.
    pub(crate) fn site_hash(&mut self, tracee: Tracee, registers: Registers) -> io::Result<u64> {
        let stack = self.stack(tracee, registers)?;
        let is_in_library = |frame: &RawFrame| {
            let RawFrame::Native((binary, _)) = frame else { return false };
            let path = &self.binaries.get(*binary).path;
            !symbols::is_runtime_library(path) && !python::is_part_of_python(path)
        };
        let limits = match stack.frames.last() {
            Some(RawFrame::Runtime(_)) if stack.frames.iter().any(is_in_library) => {
                SiteLimits::THROUGH_LIBRARY
            }
            _ => SiteLimits::DIRECT,
        };
        Ok(self.sites.site_hash(&stack, limits))
    }

    /// The addresses in `tracee` to which the frames of its `stack` return, innermost first.
    pub(crate) fn return_addresses(
        &mut self,
        tracee: Tracee,
        stack: &RawStack,
    ) -> io::Result<Vec<u64>> {
        let (process, ..) = self.process(tracee)?;
        let mut addresses = Vec::new();
        for frame in stack.frames.iter().skip(1) {
            let &RawFrame::Native((binary, offset)) = frame else { break };
            let mut loaded = process.code.iter().filter_map(|code| code.binary);
            if let Some((_, bias)) = loaded.find(|(id, _)| *id == binary) {
                // A caller's frame has the last byte of its call instruction.
                addresses.push(offset.wrapping_add(bias).wrapping_add(1));
            }
        }
        Ok(addresses)
    }

    /// The id of the origin for a `call` that `tracee` made with this stack.
    pub(crate) fn intern(
        &mut self,
        tracee: Tracee,
        call: &'static str,
        stack: RawStack,
    ) -> io::Result<CallOrigin> {
        let (process, ..) = self.process(tracee)?;
        let next_thread = process.threads.len() as u32;
        let origin = UnsymbolizedCallSite {
            call,
            process: Arc::clone(&process.name),
            process_number: process.number,
            thread_number: *process.threads.entry(tracee.0).or_insert(next_thread),
            stack: stack.frames,
        };
        let next = OpOriginId(self.ids.len() as u32);
        Ok(CallOrigin { call, id: *self.ids.entry(origin).or_insert(next) })
    }

    /// Symbolises every origin, and returns them in order of id. The tracees saw the data directory
    /// at `data_dir`.
    pub(crate) fn symbolize(self, data_dir: &Path) -> Vec<OpOrigin> {
        let mut symbols = SymbolCache::new(ProjectRoots::new(Some(data_dir)));
        let mut origins = vec![OpOrigin::default(); self.ids.len()];
        for (raw, id) in self.ids {
            let whole = symbols.frames(&raw.stack, &self.binaries);
            let stack = frame::shown_stack(&whole, &symbols.roots);
            let UnsymbolizedCallSite { process_number, thread_number, .. } = raw;
            let (call, process) = (raw.call.to_owned(), raw.process.to_string());
            origins[id.0 as usize] =
                OpOrigin { call, process, process_number, thread_number, stack };
        }
        origins
    }
}

impl TracedProcess {
    fn code_at(
        &mut self,
        address: u64,
        tracee: Tracee,
        binaries: &mut BinaryCache,
    ) -> io::Result<CodeRegion> {
        if let Some(code) = self.code.iter().find(|code| code.addresses.contains(address)) {
            return Ok(*code);
        }
        let mappings = tracee.mappings()?;
        if self.runtime.is_none() {
            self.runtime = runtime::detect(&mut ProcessImage { mappings: &mappings, binaries });
        }
        let mapping = mappings.into_iter().find(|mapping| mapping.addresses.contains(address));
        let addresses =
            mapping.as_ref().map_or(ByteSpan::at(address, 1), |mapping| mapping.addresses);
        let name = mapping.as_ref().and_then(|mapping| mapping.path.file_name());
        let is_loader = name.is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-linux"));
        let binary = mapping.filter(|mapping| mapping.executable).and_then(|mapping| {
            let id = binaries.load(&mapping)?;
            let (module, bias) = binaries.get(id).module(&mapping)?;
            self.unwinder.add_module(module);
            Some((id, bias))
        });
        let code = CodeRegion { addresses, binary, is_loader };
        self.code.push(code);
        Ok(code)
    }
}
