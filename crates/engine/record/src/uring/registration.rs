//! Decodes `io_uring_register`.

use std::io;

use brownout_model::ByteSpan;

use super::RingArg;
use crate::tracee::Tracee;

const USE_REGISTERED_RING: u32 = 1 << 31;
/// The descriptor that leaves a slot of the fixed files as it is.
pub(crate) const FILES_SKIP: i32 = -2;
/// The kernel's limit on the fixed files of one ring.
const MAX_FIXED_FILES: u32 = 1 << 20;

/// The arguments of an `io_uring_register`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RegisterCall {
    pub(crate) ring: RingArg,
    opcode: u32,
    address: u64,
    count: u32,
}

/// What a successful `io_uring_register` changed.
pub(crate) enum RingRegistration {
    /// These slots of the fixed files now hold these descriptors. A negative one empties its slot.
    Files(Vec<(u32, i32)>),
    NoFiles,
    /// These fixed buffers are now these ranges of memory.
    Buffers(Vec<(u32, ByteSpan)>),
    NoBuffers,
    /// The fixed buffers were copied from another ring.
    ClonedBuffers,
    /// The calling thread can now name the rings with these descriptors by these indices.
    Rings(Vec<(u32, i32)>),
    /// These indices no longer name rings.
    NoRings(Vec<u32>),
    /// The ring accepts only certain requests.
    Restrictions,
    /// The ring has new queues, which the parameters at this address describe.
    Resized(u64),
    /// The call had this opcode, which is newer than brownout.
    Unknown(u32),
    Other,
}

impl RegisterCall {
    pub(crate) fn new(&[ring, opcode, address, count, ..]: &[u64; 6]) -> Self {
        let ring = RingArg::new(ring, opcode as u32 & USE_REGISTERED_RING != 0);
        Self { ring, opcode: opcode as u32 & !USE_REGISTERED_RING, address, count: count as u32 }
    }

    /// Whether this is `IORING_REGISTER_SYNC_CANCEL`.
    pub(crate) fn cancels(self) -> bool {
        self.opcode == 24
    }

    /// Whether this is `IORING_REGISTER_EVENTFD_ASYNC`. That eventfd is signalled only for the
    /// completions of the kernel's own worker threads.
    pub(crate) fn registers_async_eventfd(self) -> bool {
        self.opcode == 7
    }

    /// The second argument that would make this call `IORING_REGISTER_EVENTFD`.
    pub(crate) fn eventfd_opcode(self) -> u64 {
        let is_registered = matches!(self.ring, RingArg::Registered(_));
        4 | if is_registered { u64::from(USE_REGISTERED_RING) } else { 0 }
    }

    /// Reads what the call registered, given that it returned `result`.
    pub(super) fn read(self, tracee: Tracee, result: u32) -> io::Result<RingRegistration> {
        const BUFFERS: u32 = 0;
        const UNREGISTER_BUFFERS: u32 = 1;
        const FILES: u32 = 2;
        const UNREGISTER_FILES: u32 = 3;
        const FILES_UPDATE: u32 = 6;
        const RESTRICTIONS: u32 = 11;
        const FILES2: u32 = 13;
        const FILES_UPDATE2: u32 = 14;
        const BUFFERS2: u32 = 15;
        const BUFFERS_UPDATE: u32 = 16;
        const RING_FDS: u32 = 20;
        const UNREGISTER_RING_FDS: u32 = 21;
        const CLONE_BUFFERS: u32 = 30;
        const RESIZE_RINGS: u32 = 33;
        const BPF_FILTER: u32 = 37;
        const FIRST_UNKNOWN: u32 = 38;
        let Self { opcode, address, count, .. } = self;
        // The first slot, the address of the array, and its length.
        let (first, array, count) = match opcode {
            FILES2 | BUFFERS2 => {
                let [count, _, array] = tracee.read_words(address)?;
                (0, array, count as u32)
            }
            FILES_UPDATE | FILES_UPDATE2 | BUFFERS_UPDATE => {
                let [first, array] = tracee.read_words(address)?;
                (first as u32, array, result)
            }
            RING_FDS | UNREGISTER_RING_FDS => (0, address, result),
            _ => (0, address, count),
        };
        let pairs = || -> io::Result<Vec<[u64; 2]>> {
            let count = if array == 0 { 0 } else { u64::from(count) };
            (0..count).map(|nth| tracee.read_words(array + 16 * nth)).collect()
        };
        Ok(match opcode {
            FILES | FILES2 | FILES_UPDATE | FILES_UPDATE2 => {
                let slots = (first..).zip(read_fds(tracee, array, count)?);
                RingRegistration::Files(slots.filter(|(_, fd)| *fd != FILES_SKIP).collect())
            }
            UNREGISTER_FILES => RingRegistration::NoFiles,
            BUFFERS | BUFFERS2 | BUFFERS_UPDATE => {
                let spans = pairs()?.into_iter().map(|[start, len]| ByteSpan::at(start, len));
                RingRegistration::Buffers((first..).zip(spans).collect())
            }
            UNREGISTER_BUFFERS => RingRegistration::NoBuffers,
            CLONE_BUFFERS => RingRegistration::ClonedBuffers,
            RING_FDS => RingRegistration::Rings(
                pairs()?.into_iter().map(|[index, fd]| (index as u32, fd as i32)).collect(),
            ),
            UNREGISTER_RING_FDS => RingRegistration::NoRings(
                pairs()?.into_iter().map(|[index, _]| index as u32).collect(),
            ),
            RESTRICTIONS | BPF_FILTER => RingRegistration::Restrictions,
            RESIZE_RINGS => RingRegistration::Resized(address),
            FIRST_UNKNOWN.. => RingRegistration::Unknown(opcode),
            _ => RingRegistration::Other,
        })
    }
}

/// Reads an array of `count` descriptors. A null `address` holds none.
pub(crate) fn read_fds(tracee: Tracee, address: u64, count: u32) -> io::Result<Vec<i32>> {
    let count = if address == 0 { 0 } else { count.min(MAX_FIXED_FILES) };
    let mut fds = vec![[0; 4]; count as usize];
    tracee.read(address, fds.as_flattened_mut())?;
    Ok(fds.into_iter().map(i32::from_ne_bytes).collect())
}
