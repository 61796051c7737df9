//! The engine's end of the connection to its supervisor.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::Receiver;

use brownout_base::{Event, EventSink};
use brownout_process::ParentConnection;
use parking_lot::Mutex;

use crate::message::{EngineMessage, EngineRequest, SupervisorMessage};

/// Sends events, messages and requests from any engine thread to the supervisor process, and tracks
/// whether a thread is blocked on it.
pub(super) struct SupervisorPipe {
    parent: ParentConnection<SupervisorMessage, EngineMessage>,
    /// Holding this lock ensures that only one request is open at a time.
    replies: Mutex<Receiver<SupervisorMessage>>,
    blocked_threads: AtomicU32,
}

impl SupervisorPipe {
    pub(super) fn new(
        parent: ParentConnection<SupervisorMessage, EngineMessage>,
        replies: Receiver<SupervisorMessage>,
    ) -> Self {
        Self { parent, replies: Mutex::new(replies), blocked_threads: AtomicU32::new(0) }
    }

    /// Whether a thread is blocked on the supervisor, and so cannot reap its completed requests.
    pub(super) fn is_blocked(&self) -> bool {
        self.blocked_threads.load(Ordering::Relaxed) > 0
    }

    fn blocking<T>(&self, work: impl FnOnce() -> T) -> T {
        self.blocked_threads.fetch_add(1, Ordering::Relaxed);
        let result = work();
        self.blocked_threads.fetch_sub(1, Ordering::Relaxed);
        result
    }

    pub(super) fn send(&self, message: &EngineMessage) {
        self.blocking(|| self.parent.send(message));
    }

    /// Sends `request`, and waits until the supervisor has done it.
    pub(super) fn call(&self, request: EngineRequest) -> SupervisorMessage {
        self.blocking(|| {
            let replies = self.replies.lock();
            self.parent.send(&EngineMessage::Request(request));
            replies.recv().unwrap_or_else(|_| std::process::exit(1))
        })
    }
}

impl EventSink for SupervisorPipe {
    fn accept(&self, event: Event) {
        self.blocking(|| self.parent.reporter().report(event));
    }
}
