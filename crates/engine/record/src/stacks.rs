//! Who made each call. Stacks are unwound while the thread is stopped, and given names at the end,
//! once for each distinct address.

mod binary;
mod processor;
mod symbols;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::{fs, io};

use brownout_base::printable;
use brownout_model::{Frame, Origin, OriginId, Span};
use brownout_sys::ptrace::{Registers, Tid};
use framehop::{FrameAddress, Unwinder};

use self::binary::{Binaries, BinaryId};
use self::processor::{Cache, Walker};
use self::symbols::Symbols;
use crate::tracee::{Tracee, found};

/// Enough to get through a language's standard library and a few layers of the program.
const MOST_UNWOUND: usize = 16;
/// The most frames of the program's own that a report gives.
const MOST_SHOWN: usize = 6;
const SHELLS: [&str; 4] = ["sh", "dash", "bash", "busybox"];
const WINDOW_BYTES: usize = 4096;

/// An instruction, by the address that its binary gives it.
type Address = (BinaryId, u64);

/// Callers, innermost first.
#[derive(Default)]
pub(crate) struct Stack(Vec<Address>);

impl Stack {
    /// Equal for the same callers in another run.
    pub(crate) fn hash(&self) -> u64 {
        self.0.iter().fold(0, |hash: u64, (_, address)| {
            (hash ^ address).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        })
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct RawOrigin {
    call: &'static str,
    process: Arc<str>,
    numbers: (u32, u32),
    stack: Vec<Address>,
}

/// Executable memory, and for a file that we could read, what was added to its addresses.
#[derive(Clone, Copy)]
struct Code {
    addresses: Span,
    binary: Option<(BinaryId, u64)>,
    is_loader: bool,
}

struct Process {
    name: Arc<str>,
    is_shell: bool,
    number: u32,
    threads: HashMap<Tid, u32>,
    code: Vec<Code>,
    unwinder: Walker,
}

#[derive(Default)]
pub(crate) struct Origins {
    leaders: HashMap<Tid, Tid>,
    processes: HashMap<Tid, Process>,
    started: u32,
    binaries: Binaries,
    cache: Cache,
    ids: HashMap<RawOrigin, OriginId>,
}

impl Origins {
    pub(crate) fn forget(&mut self, tid: Tid) {
        self.leaders.remove(&tid);
        self.processes.remove(&tid);
    }

    /// The process that `tracee` belongs to, and what unwinding its stack needs.
    fn process(&mut self, tracee: Tracee) -> io::Result<(&mut Process, &mut Binaries, &mut Cache)> {
        let leader = match self.leaders.entry(tracee.0) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => *slot.insert(tracee.leader()?),
        };
        let process = match self.processes.entry(leader) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                let name = printable(
                    found(fs::read(Tracee(leader).proc("comm")))?
                        .unwrap_or_default()
                        .trim_ascii_end(),
                )
                .into();
                let program = found(fs::read_link(Tracee(leader).proc("exe")))?.unwrap_or_default();
                self.started += 1;
                slot.insert(Process {
                    name,
                    is_shell: SHELLS.iter().any(|shell| program.ends_with(shell)),
                    number: self.started - 1,
                    threads: HashMap::new(),
                    code: Vec::new(),
                    unwinder: Walker::new(),
                })
            }
        };
        Ok((process, &mut self.binaries, &mut self.cache))
    }

    /// The name of the process that `tracee` belongs to.
    pub(crate) fn name(&mut self, tracee: Tracee) -> io::Result<Arc<str>> {
        Ok(Arc::clone(&self.process(tracee)?.0.name))
    }

    /// Whether `tracee`, at the instruction `at`, is only on its way to running a program: a shell
    /// or glibc's dynamic loader.
    pub(crate) fn is_launching(&mut self, tracee: Tracee, at: u64) -> io::Result<bool> {
        let (process, binaries, _) = self.process(tracee)?;
        Ok(process.is_shell || process.code_at(at, tracee, binaries)?.is_loader)
    }

    /// The stack of `tracee`, which is stopped or inside the call that it had `registers` for.
    pub(crate) fn stack(&mut self, tracee: Tracee, registers: Registers) -> io::Result<Stack> {
        let (process, binaries, cache) = self.process(tracee)?;
        process.unwind(tracee, registers, binaries, cache).map(Stack)
    }

    /// The origin of a `call` by `tracee`.
    pub(crate) fn intern(
        &mut self,
        tracee: Tracee,
        call: &'static str,
        Stack(stack): Stack,
    ) -> io::Result<OriginId> {
        let (process, ..) = self.process(tracee)?;
        let threads = process.threads.len() as u32;
        let numbers = (process.number, *process.threads.entry(tracee.0).or_insert(threads));
        let (origin, next) = (
            RawOrigin { call, process: Arc::clone(&process.name), numbers, stack },
            OriginId(self.ids.len() as u32),
        );
        Ok(*self.ids.entry(origin).or_insert(next))
    }

    /// Every origin, in the order of their ids.
    pub(crate) fn resolve(self) -> Vec<Origin> {
        let mut symbols: HashMap<BinaryId, Symbols> = HashMap::new();
        let mut frames: HashMap<Address, Vec<Frame>> = HashMap::new();
        let mut origins = vec![Origin::default(); self.ids.len()];
        for (
            RawOrigin { call, process, numbers: (process_number, thread_number), stack: addresses },
            id,
        ) in self.ids
        {
            let mut stack = Vec::new();
            for (binary, address) in addresses {
                if stack.len() < MOST_SHOWN {
                    let symbols = symbols
                        .entry(binary)
                        .or_insert_with(|| Symbols::of(self.binaries.get(binary)));
                    stack.extend_from_slice(
                        frames
                            .entry((binary, address))
                            .or_insert_with(|| symbols.own_frames(address)),
                    );
                }
            }
            stack.truncate(MOST_SHOWN);
            origins[id.0 as usize] = Origin {
                call: call.to_owned(),
                process: process.to_string(),
                process_number,
                thread_number,
                stack,
            };
        }
        origins
    }
}

impl Process {
    /// As much of the stack as can be found. It ends at code that is in no file, as a JIT makes.
    fn unwind(
        &mut self,
        tracee: Tracee,
        registers: Registers,
        binaries: &mut Binaries,
        cache: &mut Cache,
    ) -> io::Result<Vec<Address>> {
        let (mut window, mut held) = ([0; WINDOW_BYTES], Span::at(0, 0));
        let mut read = |address: u64| -> Result<u64, ()> {
            if held.overlap(Span::at(address, 8)).is_none_or(|part| part.len() < 8) {
                held = Span::at(
                    address,
                    tracee.0.read_memory(address, &mut window).map_err(drop)? as u64,
                );
            }
            let word = window[..held.len() as usize]
                .get((address - held.start) as usize..)
                .and_then(<[u8]>::first_chunk);
            word.copied().map(u64::from_ne_bytes).ok_or(())
        };
        let mut state = processor::start(registers);
        let mut next = Some(FrameAddress::from_instruction_pointer(registers.instruction));
        let mut stack = Vec::with_capacity(MOST_UNWOUND);
        while let Some(frame) = next.filter(|_| stack.len() < MOST_UNWOUND) {
            let address = frame.address_for_lookup();
            let Some((binary, bias)) = self.code_at(address, tracee, binaries)?.binary else {
                break;
            };
            stack.push((binary, address.wrapping_sub(bias)));
            let caller = self.unwinder.unwind_frame(frame, &mut state, cache, &mut read);
            let unsigned = caller.ok().flatten().map(|address| address & !registers.signature_bits);
            next = unsigned.and_then(FrameAddress::from_return_address);
        }
        Ok(stack)
    }

    fn code_at(
        &mut self,
        address: u64,
        tracee: Tracee,
        binaries: &mut Binaries,
    ) -> io::Result<Code> {
        let here = Span::at(address, 1);
        if let Some(code) = self.code.iter().find(|code| code.addresses.overlap(here).is_some()) {
            return Ok(*code);
        }
        let mapping = tracee
            .mappings()?
            .into_iter()
            .find(|mapping| mapping.addresses.overlap(here).is_some());
        let addresses = mapping.as_ref().map_or(here, |mapping| mapping.addresses);
        let name = mapping.as_ref().and_then(|mapping| mapping.path.file_name());
        let is_loader = name.is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-linux"));
        let binary = mapping.filter(|mapping| mapping.executable).and_then(|mapping| {
            let id = binaries.load(&mapping)?;
            let (module, bias) = binaries.get(id).module(&mapping)?;
            self.unwinder.add_module(module);
            Some((id, bias))
        });
        let code = Code { addresses, binary, is_loader };
        self.code.push(code);
        Ok(code)
    }
}
