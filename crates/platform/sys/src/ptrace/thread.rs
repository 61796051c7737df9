//! Reading and steering one traced thread.
//!
//! A thread can be killed at any moment, even while it is stopped. Every request about it then
//! fails with `ESRCH`, and [`wait`](super::wait) goes on to report its end.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::{fmt, io, mem, ptr};

use libc::{c_long, c_uint, user_regs_struct};
use rustix::process::{Pid, Signal, kill_process};

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::Unmade;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::Unmade;
use super::filter::FOREIGN;

/// A traced thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tid(pub i32);

impl fmt::Display for Tid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// A call that a thread is about to make.
#[derive(Clone, Copy, Debug)]
pub struct Syscall {
    /// Its number, or none if it belongs to a 32-bit ABI.
    pub number: Option<i64>,
    /// Its arguments.
    pub arguments: [u64; 6],
    /// The instruction that it returns to.
    pub instruction: u64,
}

/// What a stack is unwound from, and what a call returned.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    /// The instruction pointer.
    pub instruction: u64,
    /// The stack pointer.
    pub stack: u64,
    /// The frame pointer.
    pub frame: u64,
    /// The return address, if the processor has a register for it.
    pub link: u64,
    /// The bits of a return address that hold its signature, if the processor signs them.
    pub signature_bits: u64,
    /// The result of a call that has returned, which is a negated `errno` on failure. See [`Unmade`].
    pub result: i64,
}

/// The seccomp form of `struct ptrace_syscall_info`.
#[derive(Default)]
#[repr(C)]
struct SyscallInfo {
    header: [u64; 3],
    number: u64,
    arguments: [u64; 6],
    filter_message: u32,
}

const PTRACE_GET_SYSCALL_INFO: c_uint = 0x420e;
const NT_PRSTATUS: usize = 1;

impl Tid {
    /// Makes a ptrace request.
    ///
    /// # Safety
    /// If `request` takes `data` as a pointer, it must point to as much as the request reads or writes.
    unsafe fn request(
        self,
        request: impl Into<i64>,
        address: usize,
        data: usize,
    ) -> io::Result<()> {
        // SAFETY: the caller vouches for `data`, and no request used here takes `address` as ours.
        let result: c_long = unsafe {
            libc::syscall(libc::SYS_ptrace, request.into(), c_long::from(self.0), address, data)
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    pub(super) fn seize(self) -> io::Result<()> {
        let options = libc::PTRACE_O_EXITKILL
            | libc::PTRACE_O_TRACESYSGOOD
            | libc::PTRACE_O_TRACESECCOMP
            | libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK
            | libc::PTRACE_O_TRACEEXEC
            | libc::PTRACE_O_TRACEEXIT;
        // SAFETY: the data is a set of flags.
        unsafe { self.request(libc::PTRACE_SEIZE, 0, options as usize) }
    }

    /// Lets it run to its next trap, delivering `signal` unless that is 0.
    pub fn resume(self, signal: i32) -> io::Result<()> {
        // SAFETY: the data is a signal number.
        unsafe { self.request(libc::PTRACE_CONT, 0, signal as usize) }
    }

    /// Lets it make the call that it is entering, and stops it as that returns.
    pub fn finish_call(self) -> io::Result<()> {
        // SAFETY: the data is a signal number.
        unsafe { self.request(libc::PTRACE_SYSCALL, 0, 0) }
    }

    /// Leaves it suspended until a signal continues it.
    pub fn listen(self) -> io::Result<()> {
        // SAFETY: the request takes no data.
        unsafe { self.request(libc::PTRACE_LISTEN, 0, 0) }
    }

    /// The call that it is entering.
    pub fn syscall(self) -> io::Result<Syscall> {
        let mut info = SyscallInfo::default();
        // SAFETY: the kernel writes no more than the size given, and any bits are valid for `info`.
        unsafe {
            self.request(
                PTRACE_GET_SYSCALL_INFO,
                mem::size_of::<SyscallInfo>(),
                &raw mut info as usize,
            )
        }?;
        // A thread that was killed has moved on to its exit, where there is no call to describe.
        if info.header[0] as u8 != 3 {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        Ok(Syscall {
            number: (info.filter_message != FOREIGN).then_some(info.number as i64),
            arguments: info.arguments,
            instruction: info.header[1],
        })
    }

    /// The id of what it has just made, or the id that it had before it executed a program just now.
    pub fn other_id(self) -> io::Result<Self> {
        let mut id: libc::c_ulong = 0;
        // SAFETY: the request writes one unsigned long.
        unsafe { self.request(libc::PTRACE_GETEVENTMSG, 0, &raw mut id as usize) }
            .map(|()| Self(id as i32))
    }

    /// The set of its registers that ELF calls `kind`.
    ///
    /// # Safety
    /// Any bits must be valid for `T`.
    unsafe fn register_set<T>(self, kind: usize) -> io::Result<T> {
        // SAFETY: the caller vouches for the bits, and the kernel writes no more than `room` describes.
        unsafe {
            let mut set: T = mem::zeroed();
            let mut room = libc::iovec { iov_base: (&raw mut set).cast(), iov_len: size_of::<T>() };
            self.request(libc::PTRACE_GETREGSET, kind, &raw mut room as usize).map(|()| set)
        }
    }

    fn set_register_set<T>(self, kind: usize, set: &T) -> io::Result<()> {
        let iov_base = ptr::from_ref(set).cast_mut().cast();
        let mut given = libc::iovec { iov_base, iov_len: size_of::<T>() };
        // SAFETY: the kernel only reads `set`, and no more of it than `given` describes.
        unsafe { self.request(libc::PTRACE_SETREGSET, kind, &raw mut given as usize) }
    }

    fn all_registers(self) -> io::Result<user_regs_struct> {
        // SAFETY: the struct is all integers.
        unsafe { self.register_set(NT_PRSTATUS) }
    }

    fn change_registers(self, change: impl FnOnce(&mut user_regs_struct)) -> io::Result<()> {
        let mut registers = self.all_registers()?;
        change(&mut registers);
        self.set_register_set(NT_PRSTATUS, &registers)
    }

    /// Replaces the word of its memory at `address`, even if that is read-only.
    pub fn write_word(self, address: u64, word: u64) -> io::Result<()> {
        // SAFETY: the data is the word itself, and the address is only looked up in the other process.
        unsafe { self.request(libc::PTRACE_POKEDATA, address as usize, word as usize) }
    }

    /// Fills `buffer` from its memory at `address`, as far as that is mapped. Returns how far.
    pub fn read_memory(self, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let remote = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: buffer.len() };
        // SAFETY: `local` is exactly `buffer`, and `remote` is only ever looked up in the other process.
        let read =
            unsafe { libc::process_vm_readv(self.0, &raw const local, 1, &raw const remote, 1, 0) };
        usize::try_from(read).map_err(|_| io::Error::last_os_error())
    }

    /// Lets a program that was launched begin. Any thread may ask, as it may of the next two, while
    /// the tracer has not yet seen this one go.
    pub fn release(self) {
        self.signal(Signal::CONT);
    }

    /// Asks its process to stop.
    pub fn terminate(self) {
        self.signal(Signal::TERM);
    }

    /// Kills its whole process.
    pub fn kill(self) {
        self.signal(Signal::KILL);
    }

    fn signal(self, signal: Signal) {
        // It fails only if the thread has already gone, which its tracer will hear of.
        if let Some(pid) = Pid::from_raw(self.0) {
            let _ = kill_process(pid, signal);
        }
    }
}
