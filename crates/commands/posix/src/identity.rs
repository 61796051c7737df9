//! Who makes a call. These ids need no entry in the user database.

use std::io;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{
    CapabilitySet, CapabilitySets, set_capabilities, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Who {
    /// Whoever runs the suite.
    Me,
    /// Someone with no privilege: `Me`, unless that is root.
    User,
    /// Another, who shares the group `TEAM` with the user.
    Friend,
    Stranger,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Credentials {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
    pub(crate) is_privileged: bool,
}

impl Credentials {
    /// This thread's. A root that cannot become others, as in some containers, gives up its privileges instead.
    pub(crate) fn own() -> io::Result<Self> {
        let groups = getgroups()?.into_iter().map(|group| group.as_raw()).collect();
        let me =
            Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups, is_privileged: true };
        let is_able = || {
            std::thread::scope(|scope| {
                scope.spawn(|| Who::User.credentials(&me).assume().is_ok()).join().unwrap_or(false)
            })
        };
        let is_privileged = me.uid == 0 && is_able();
        if !is_privileged {
            let none = CapabilitySet::empty();
            set_capabilities(
                None,
                CapabilitySets { effective: none, permitted: none, inheritable: none },
            )?;
        }
        Ok(Self { is_privileged, ..me })
    }

    /// Gives them to this thread. The saved id stays root's, so that there is a way back.
    pub(crate) fn assume(&self) -> rustix::io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        set_thread_groups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<Gid>>())?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, Uid::ROOT)
    }

    pub(crate) fn is_in(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }
}

impl Who {
    /// Each is a user's id and that of their own group.
    pub(crate) const USER: u32 = 60_001;
    pub(crate) const FRIEND: u32 = 60_002;
    pub(crate) const STRANGER: u32 = 60_003;
    pub(crate) const TEAM: u32 = 60_010;

    pub(crate) fn credentials(self, me: &Credentials) -> Credentials {
        let (id, groups) = match self {
            Self::User if me.is_privileged => (Self::USER, vec![Self::TEAM]),
            Self::Me | Self::User => return me.clone(),
            Self::Friend => (Self::FRIEND, vec![Self::TEAM]),
            Self::Stranger => (Self::STRANGER, Vec::new()),
        };
        Credentials { uid: id, gid: id, groups, is_privileged: false }
    }
}
