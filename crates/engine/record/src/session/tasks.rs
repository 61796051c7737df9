//! The set of live tasks, shared between the tracer thread and the thread that owns the session.

use std::collections::{HashMap, HashSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io};

use brownout_sys::ProcessExit;
use brownout_sys::ptrace::Tid;

use crate::RecordError;
use crate::tracee::{Tracee, if_exists};

/// A session's [`TaskTable`] behind a lock, with a condition variable that signals exits.
#[derive(Default)]
pub(super) struct SharedTasks {
    table: Mutex<TaskTable>,
    changed: Condvar,
}

/// The live tasks of a session, and how its programs exited.
#[derive(Default)]
pub(super) struct TaskTable {
    live: HashSet<Tid>,
    /// The first processes of the programs that have not been launched.
    held: HashSet<Tid>,
    /// How each program's first process exited, and whether its `exec` had succeeded.
    exits: HashMap<Tid, (ProcessExit, bool)>,
    /// Whether every task, including any new one, must be killed.
    is_killing: bool,
    failure: Option<RecordError>,
}

impl SharedTasks {
    pub(super) fn table(&self) -> MutexGuard<'_, TaskTable> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn wait<'a>(
        &self,
        table: MutexGuard<'a, TaskTable>,
        timeout: Duration,
    ) -> MutexGuard<'a, TaskTable> {
        self.changed.wait_timeout(table, timeout).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Adds the first process of each program, held until it is released.
    pub(super) fn add_held(&self, pids: &[Tid]) {
        self.table().held.extend(pids);
        pids.iter().for_each(|&pid| self.add(pid));
    }

    pub(super) fn release(&self, pid: Tid) {
        let mut table = self.table();
        if table.held.remove(&pid) && table.live.contains(&pid) {
            pid.start();
        }
    }

    pub(super) fn add(&self, tid: Tid) {
        let mut table = self.table();
        table.live.insert(tid);
        if table.is_killing {
            tid.kill();
        }
    }

    /// Removes a task that has exited. `status` is given if it was a program's first process.
    pub(super) fn remove(&self, tid: Tid, status: Option<(ProcessExit, bool)>) {
        let mut table = self.table();
        table.live.remove(&tid);
        table.exits.extend(status.map(|status| (tid, status)));
        self.changed.notify_all();
    }

    /// Kills every task, and any that appears later.
    pub(super) fn kill_all(&self) {
        let mut table = self.table();
        table.is_killing = true;
        table.live.iter().for_each(|tid| tid.kill());
    }

    pub(super) fn fail(&self, error: RecordError) {
        self.table().failure.get_or_insert(error);
        self.kill_all();
        self.changed.notify_all();
    }

    pub(super) fn mark_all_exited(&self) {
        self.table().live.clear();
        self.changed.notify_all();
    }
}

impl TaskTable {
    pub(super) fn take_failure(&mut self) -> Result<(), RecordError> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub(super) fn exit_status(&self, pid: Tid) -> Option<(ProcessExit, bool)> {
        self.exits.get(&pid).copied()
    }

    pub(super) fn running(&self) -> impl Iterator<Item = Tid> {
        self.live.difference(&self.held).copied()
    }

    /// Sends SIGTERM to each topmost process that is not yet in `signalled`.
    ///
    /// A server shuts down its own children. A process that only waits for a child, as a shell or
    /// `runuser` does, is skipped: signalling it would kill the real server or leave it behind.
    pub(super) fn terminate_servers(&self, signalled: &mut HashSet<Tid>) -> io::Result<()> {
        let mut children: HashMap<Option<Tid>, Vec<Tid>> = HashMap::new();
        for tid in self.running() {
            if Tracee(tid).leader()? == tid {
                let parent = Tracee(tid).parent()?.filter(|parent| self.live.contains(parent));
                children.entry(parent).or_default().push(tid);
            }
        }
        let mut queue = children.remove(&None).unwrap_or_default();
        while let Some(process) = queue.pop() {
            let call = if_exists(fs::read_to_string(Tracee(process).proc_path("syscall")))?
                .unwrap_or_default();
            let waits = matches!(
                call.split(' ').next().map(str::parse),
                Some(Ok(libc::SYS_wait4 | libc::SYS_waitid))
            );
            match children.remove(&Some(process)) {
                _ if signalled.contains(&process) => {}
                Some(children) if waits => queue.extend(children),
                _ => {
                    signalled.insert(process);
                    process.terminate();
                }
            }
        }
        Ok(())
    }
}
