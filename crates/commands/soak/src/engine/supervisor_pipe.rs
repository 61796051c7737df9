//! The engine's end of the pipe to its supervisor.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::Receiver;

use crate::locked;
use crate::message::{EngineMessage, EngineQuestion};

/// Sends messages and questions from any engine thread to the supervisor process.
pub(super) struct SupervisorPipe {
    /// The supervisor's answers. Holding the lock ensures that only one question is open at a time.
    answers: Mutex<Receiver<bool>>,
    waiting: AtomicU32,
}

impl SupervisorPipe {
    pub(super) fn new(answers: Receiver<bool>) -> Self {
        Self { answers: Mutex::new(answers), waiting: AtomicU32::new(0) }
    }

    /// Whether a thread is blocked on the supervisor, and so may not have reaped a completed
    /// request.
    pub(super) fn is_blocked(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    fn waiting<T>(&self, work: impl FnOnce() -> T) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let done = work();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        done
    }

    pub(super) fn send(&self, message: &EngineMessage) {
        let line = serde_json::to_string(message).map(|line| line + "\n").unwrap_or_default();
        if self.waiting(|| std::io::stdout().write_all(line.as_bytes())).is_err() {
            // Nothing more may be written to the target once the supervisor has exited.
            std::process::exit(1);
        }
    }

    pub(super) fn ask(&self, question: EngineQuestion) -> bool {
        self.waiting(|| {
            let answers = locked(&self.answers);
            self.send(&EngineMessage::Question(question));
            answers.recv().unwrap_or_else(|_| std::process::exit(1))
        })
    }
}
