//! Finds the ring that a system call names, and releases the rings that no tracee has any more.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use brownout_dirtree::FileIdentity;
use brownout_sys::ptrace::Tid;

use super::{RegisterCall, Ring, RingArg, RingRegistration, SetupCall, UringLimit};
use crate::error::Result;
use crate::tracee::{Tracee, if_exists};

/// What `/proc` shows as the path of a ring.
const RING_PATH: &str = "anon_inode:[io_uring]";

/// A ring, and the `state` that a handler of system calls keeps for it.
pub(crate) struct FollowedRing<S> {
    /// A number that no other ring of the session has.
    pub(crate) id: u64,
    pub(crate) ring: Ring,
    pub(crate) state: RefCell<S>,
    /// The ring's inode, and the descriptor that it was created as.
    origin: Option<(Metadata, i32)>,
    /// The task that was last seen to have the ring.
    user: Cell<Tid>,
}

impl<S> FollowedRing<S> {
    fn is(&self, file: &Metadata) -> bool {
        self.origin.as_ref().is_some_and(|(own, _)| FileIdentity::from(own) == file.into())
    }

    /// Whether `tracee` has the ring mapped, or open as its original descriptor.
    fn is_held_by(&self, tracee: Tracee) -> io::Result<bool> {
        let Some((own, fd)) = &self.origin else { return Ok(false) };
        if tracee.stat_fd(*fd)?.is_some_and(|file| self.is(&file)) {
            return Ok(true);
        }
        let inode = format!(" {}", own.ino());
        let mut mappings = tracee.mappings()?.into_iter();
        Ok(mappings.any(|one| one.path == Path::new(RING_PATH) && one.file_key.ends_with(&inode)))
    }
}

/// The rings of a session's tracees.
#[derive(Default)]
pub(crate) struct RingTable<S> {
    rings: Vec<Rc<FollowedRing<S>>>,
    /// The rings that each thread has registered, by index.
    registered: HashMap<(Tid, u32), Rc<FollowedRing<S>>>,
    created: u64,
}

impl<S: Default> RingTable<S> {
    pub(crate) fn is_empty(&self) -> bool {
        self.rings.is_empty() && self.registered.is_empty()
    }

    /// Adds and returns the ring that `call` has created, unless its `result` is an error.
    pub(crate) fn add(
        &mut self,
        tracee: Tracee,
        call: SetupCall,
        result: i64,
    ) -> Result<Option<Rc<FollowedRing<S>>>> {
        let Some(ring) = call.exit(tracee, result)? else { return Ok(None) };
        let fd = ring.file.as_ref().map(|_| result as i32);
        let origin = match fd {
            Some(fd) => tracee.stat_fd(fd)?.map(|file| (file, fd)),
            None => None,
        };
        self.created += 1;
        let (id, state, user) = (self.created, RefCell::default(), Cell::new(tracee.0));
        let ring = Rc::new(FollowedRing { id, ring, state, origin, user });
        match fd {
            Some(_) => self.rings.push(Rc::clone(&ring)),
            None => drop(self.registered.insert((tracee.0, result as u32), Rc::clone(&ring))),
        }
        Ok(Some(ring))
    }

    /// The ring that `tracee` names by `argument`. It is `None` if that is no ring.
    pub(crate) fn find(
        &self,
        tracee: Tracee,
        argument: RingArg,
    ) -> Result<Option<Rc<FollowedRing<S>>>> {
        let fd = match argument {
            RingArg::Fd(fd) => fd,
            RingArg::Registered(index) => {
                return Ok(self.registered.get(&(tracee.0, index)).cloned());
            }
        };
        let Some(file) = tracee.stat_fd(fd)? else { return Ok(None) };
        // Before Linux 5.16 all rings share one inode, so the descriptor and the age decide.
        let has_fd =
            |ring: &&Rc<FollowedRing<S>>| matches!(ring.origin, Some((_, own)) if own == fd);
        match self.rings.iter().filter(|ring| ring.is(&file)).max_by_key(has_fd) {
            Some(ring) => Ok(Some(Rc::clone(ring))),
            None if tracee.fd_target(fd)?.as_deref() == Some(Path::new(RING_PATH)) => {
                UringLimit::UnknownRing.fail()
            }
            None => Ok(None),
        }
    }

    /// Applies `call`, which returned `result` for `ring`, and returns what it changed.
    pub(crate) fn register(
        &mut self,
        tracee: Tracee,
        ring: &Ring,
        call: RegisterCall,
        result: i64,
    ) -> Result<RingRegistration> {
        let Ok(result) = u32::try_from(result) else { return Ok(RingRegistration::Other) };
        let registration = if_exists(call.read(tracee, result))?.unwrap_or(RingRegistration::Other);
        match &registration {
            RingRegistration::Rings(rings) => {
                for &(index, fd) in rings {
                    if let Some(ring) = self.find(tracee, RingArg::Fd(fd))? {
                        self.registered.insert((tracee.0, index), ring);
                    }
                }
            }
            RingRegistration::NoRings(indices) => {
                for &index in indices {
                    self.registered.remove(&(tracee.0, index));
                }
            }
            RingRegistration::Resized(params) => drop(if_exists(ring.reopen(tracee, *params))?),
            _ => {}
        }
        Ok(registration)
    }

    /// Forgets the rings that `tid` registered, because it has exited or executed a program.
    pub(crate) fn forget_task(&mut self, tid: Tid) {
        self.registered.retain(|(owner, _), _| *owner != tid);
    }

    /// Releases the rings that none of `tasks` has. Until then our descriptor keeps a ring's
    /// requests and fixed files alive.
    pub(crate) fn sweep(&mut self, tasks: &HashSet<Tid>) {
        for ring in std::mem::take(&mut self.rings) {
            let user = tasks.get(&ring.user.get());
            for &tid in user.into_iter().chain(tasks) {
                // A task that cannot be inspected may have the ring.
                if !matches!(ring.is_held_by(Tracee(tid)), Ok(false)) {
                    ring.user.set(tid);
                    self.rings.push(ring);
                    break;
                }
            }
        }
    }
}
