//! The users that cases make calls as. Their ids need no entry in the user database.

use std::io;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{
    CapabilitySet, CapabilitySets, set_capabilities, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};
use serde::{Deserialize, Serialize};

/// `REGULAR`, `MEMBER` and `STRANGER` are each a user id and that user's primary group id.
pub(crate) const REGULAR: u32 = 60_001;
pub(crate) const MEMBER: u32 = 60_002;
pub(crate) const STRANGER: u32 = 60_003;
pub(crate) const SHARED_GID: u32 = 60_010;

/// The user that a case makes a call as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum TestUser {
    /// The user who runs brownout.
    #[default]
    Invoker,
    /// An unprivileged user. This is the invoker, unless the invoker is root.
    Regular,
    /// A second unprivileged user, who shares the group `SHARED_GID` with `Regular`.
    Member,
    /// A third unprivileged user, who shares no group with the others.
    Stranger,
}

/// A user id with its primary and supplementary groups.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Credentials {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
    pub(crate) is_privileged: bool,
}

impl Credentials {
    /// The calling thread's credentials. If root cannot switch users, as in some containers, the
    /// thread drops its capabilities and counts as unprivileged.
    pub(crate) fn current() -> io::Result<Self> {
        let groups = getgroups()?.into_iter().map(|group| group.as_raw()).collect();
        let invoker =
            Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups, is_privileged: true };
        // Try the switch on another thread, so that this thread keeps its identity.
        let regular = TestUser::Regular.credentials(&invoker);
        let is_privileged = invoker.uid == 0
            && std::thread::spawn(move || regular.apply().is_ok()).join().unwrap_or(false);
        if !is_privileged {
            let none = CapabilitySet::empty();
            let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
            set_capabilities(None, sets)?;
        }
        Ok(Self { is_privileged, ..invoker })
    }

    /// Switches the calling thread to these credentials. The saved user id stays 0, so that the
    /// thread can switch back.
    pub(crate) fn apply(&self) -> rustix::io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        set_thread_groups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<Gid>>())?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, Uid::ROOT)
    }

    pub(crate) fn is_in_group(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }
}

impl TestUser {
    pub(crate) fn credentials(self, invoker: &Credentials) -> Credentials {
        let (id, groups) = match self {
            Self::Regular if invoker.is_privileged => (REGULAR, vec![SHARED_GID]),
            Self::Invoker | Self::Regular => return invoker.clone(),
            Self::Member => (MEMBER, vec![SHARED_GID]),
            Self::Stranger => (STRANGER, Vec::new()),
        };
        Credentials { uid: id, gid: id, groups, is_privileged: false }
    }
}
