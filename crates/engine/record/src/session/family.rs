//! The live tracees, shared by the thread that follows them and the one that directs them.

use std::collections::{HashMap, HashSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io};

use brownout_sys::Ending;
use brownout_sys::ptrace::Tid;

use crate::RecordError;
use crate::tracee::{Tracee, found};

#[derive(Default)]
pub(super) struct Family {
    members: Mutex<Members>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct Members {
    threads: HashSet<Tid>,
    /// The programs that have not been told to begin.
    held: HashSet<Tid>,
    /// How each program's first process ended, and whether it got as far as running the program.
    fates: HashMap<Tid, (Ending, bool)>,
    doomed: bool,
    failure: Option<RecordError>,
}

impl Family {
    pub(super) fn members(&self) -> MutexGuard<'_, Members> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn wait<'a>(
        &self,
        members: MutexGuard<'a, Members>,
        limit: Duration,
    ) -> MutexGuard<'a, Members> {
        self.changed.wait_timeout(members, limit).unwrap_or_else(PoisonError::into_inner).0
    }

    pub(super) fn expect(&self, firsts: &[Tid]) {
        self.members().held.extend(firsts);
        firsts.iter().for_each(|&first| self.add(first));
    }

    pub(super) fn release(&self, first: Tid) {
        let mut members = self.members();
        if members.held.remove(&first) && members.threads.contains(&first) {
            first.release();
        }
    }

    pub(super) fn add(&self, tid: Tid) {
        let mut members = self.members();
        members.threads.insert(tid);
        if members.doomed {
            tid.kill();
        }
    }

    /// Says that `tid` has gone, with its `fate` if it was a program's first process.
    pub(super) fn remove(&self, tid: Tid, fate: Option<(Ending, bool)>) {
        let mut members = self.members();
        members.threads.remove(&tid);
        members.fates.extend(fate.map(|fate| (tid, fate)));
        self.changed.notify_all();
    }

    /// Kills every member, and any that appears later.
    pub(super) fn kill(&self) {
        let mut members = self.members();
        members.doomed = true;
        members.threads.iter().for_each(|tid| tid.kill());
    }

    pub(super) fn fail(&self, error: RecordError) {
        self.members().failure.get_or_insert(error);
        self.kill();
        self.changed.notify_all();
    }

    pub(super) fn all_have_ended(&self) {
        self.members().threads.clear();
        self.changed.notify_all();
    }
}

impl Members {
    pub(super) fn take_failure(&mut self) -> Result<(), RecordError> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub(super) fn fate(&self, first: Tid) -> Option<(Ending, bool)> {
        self.fates.get(&first).copied()
    }

    pub(super) fn running(&self) -> impl Iterator<Item = Tid> {
        self.threads.difference(&self.held).copied()
    }

    /// Sends SIGTERM to each topmost process that has not been `asked` already.
    ///
    /// A server's own children are its business. One that only waits for a child, as a shell or
    /// `runuser` does, is no server, and would kill the real one or leave it behind.
    pub(super) fn terminate_servers(&self, asked: &mut HashSet<Tid>) -> io::Result<()> {
        let mut children: HashMap<Option<Tid>, Vec<Tid>> = HashMap::new();
        for tid in self.running() {
            if Tracee(tid).leader()? == tid {
                let parent = Tracee(tid).parent()?.filter(|parent| self.threads.contains(parent));
                children.entry(parent).or_default().push(tid);
            }
        }
        let mut queue = children.remove(&None).unwrap_or_default();
        while let Some(process) = queue.pop() {
            let call =
                found(fs::read_to_string(Tracee(process).proc("syscall")))?.unwrap_or_default();
            let waits = matches!(
                call.split(' ').next().map(str::parse),
                Some(Ok(libc::SYS_wait4 | libc::SYS_waitid))
            );
            match children.remove(&Some(process)) {
                _ if asked.contains(&process) => {}
                Some(children) if waits => queue.extend(children),
                _ => {
                    asked.insert(process);
                    process.terminate();
                }
            }
        }
        Ok(())
    }
}
