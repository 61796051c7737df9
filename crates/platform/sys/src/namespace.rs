//! Private views of the machine, in which copies of one program cannot disturb each other.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, move_into_link_name_space};
use serde::{Deserialize, Serialize};

/// What a keeper's commands have to themselves.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Isolation {
    /// A directory that they see in the place of another.
    pub bind: Option<Bind>,
    /// Whether they have a network with nothing but a loopback, and their own System V objects.
    pub network: bool,
    /// Whether they can mount things that nobody else sees. For that an ordinary user seems to them to be root.
    pub mounts: bool,
    /// Another keeper, whose namespaces they share.
    pub joins: Option<Namespaces>,
}

/// A directory to show in the place of another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bind {
    /// The real directory.
    pub source: std::ffi::OsString,
    /// Where it appears.
    pub target: std::ffi::OsString,
}

/// The namespaces of a live keeper, for a traced program to join.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Namespaces(pub u32);

impl Isolation {
    /// Gives this process, which must have one thread, the namespaces.
    pub fn enter(&self) -> io::Result<()> {
        self.joins.map_or(Ok(()), Namespaces::join)?;
        let (uid, gid) = (geteuid(), getegid());
        let mut flags = UnshareFlags::empty();
        flags.set(UnshareFlags::NEWNS, self.bind.is_some() || self.mounts);
        flags.set(UnshareFlags::NEWNET | UnshareFlags::NEWIPC, self.network);
        if flags.is_empty() {
            return Ok(());
        }
        flags.set(UnshareFlags::NEWUSER, !uid.is_root());
        // SAFETY: only unsharing the descriptor table can make descriptors invalid, and it is not asked for.
        unsafe { rustix::thread::unshare_unsafe(flags) }?;
        if !uid.is_root() {
            fs::write("/proc/self/setgroups", "deny")?;
            let map = |id: u32| format!("{} {id} 1", if self.mounts { 0 } else { id });
            fs::write("/proc/self/uid_map", map(uid.as_raw()))?;
            fs::write("/proc/self/gid_map", map(gid.as_raw()))?;
        }
        if flags.contains(UnshareFlags::NEWNS) {
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        }
        if let Some(Bind { source, target }) = &self.bind {
            mount_bind(source, target)?;
        }
        if self.network { raise_loopback() } else { Ok(()) }
    }
}

/// Moves this thread, and the threads and processes that it goes on to start, into a mount namespace
/// that ends with the last of them. Returns the one that it has left. Needs root.
pub fn hide_mounts() -> io::Result<File> {
    let outside = File::open("/proc/thread-self/ns/mnt")?;
    // SAFETY: only unsharing the descriptor table can make descriptors invalid, and it is not asked for.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    Ok(outside)
}

fn raise_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    // SAFETY: all zeros is a valid `ifreq`, and the request reads exactly one.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as libc::c_char, b'o' as libc::c_char]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

impl Namespaces {
    /// The table of their mounts, as `/proc/PID/mountinfo`.
    pub fn mount_table(self) -> io::Result<Vec<u8>> {
        fs::read(format!("/proc/{}/mountinfo", self.0))
    }

    /// Moves this process, which must have one thread, into them.
    pub fn join(self) -> io::Result<()> {
        let mut foreign = Vec::new();
        // The user namespace comes first, as it gives the right to join the rest.
        for kind in ["user", "mnt", "net", "ipc"] {
            let [ours, theirs] = ["self".to_owned(), self.0.to_string()]
                .map(|pid| PathBuf::from(format!("/proc/{pid}/ns/{kind}")));
            // A kernel may be built without one kind.
            if ours.try_exists()? && fs::metadata(&ours)?.ino() != fs::metadata(&theirs)?.ino() {
                foreign.push(File::open(theirs)?);
            }
        }
        foreign
            .iter()
            .try_for_each(|namespace| Ok(move_into_link_name_space(namespace.as_fd(), None)?))
    }
}

/// A TCP port that is free on 127.0.0.1, and that the kernel will not hand to a client by default.
pub fn free_port() -> io::Result<u16> {
    const PORTS: std::ops::Range<u32> = 20_000..30_000;
    // Runs that start together must not all choose the first.
    let port = |step: u32| {
        (PORTS.start
            + (std::process::id().wrapping_mul(97).wrapping_add(step)) % PORTS.len() as u32)
            as u16
    };
    let mut attempts = (0..200).map(|step| TcpListener::bind((Ipv4Addr::LOCALHOST, port(step))));
    let taken = |attempt: &io::Result<TcpListener>| {
        attempt.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    Ok(attempts
        .find(|attempt| !taken(attempt))
        .ok_or(io::ErrorKind::AddrInUse)??
        .local_addr()?
        .port())
}
