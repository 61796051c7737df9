//! The line to the supervisor.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::Receiver;

use crate::locked;
use crate::message::{Message, Question};

pub(super) struct Outlet {
    /// Whoever holds it has the only open question.
    answers: Mutex<Receiver<bool>>,
    waiting: AtomicU32,
}

impl Outlet {
    pub(super) fn new(answers: Receiver<bool>) -> Self {
        Self { answers: Mutex::new(answers), waiting: AtomicU32::new(0) }
    }

    /// Whether a thread is held up by the supervisor, and so may have left an answered request unreaped.
    pub(super) fn is_waited_for(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    fn waiting<T>(&self, work: impl FnOnce() -> T) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let done = work();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        done
    }

    pub(super) fn tell(&self, message: &Message) {
        let line = serde_json::to_string(message).map(|line| line + "\n").unwrap_or_default();
        if self.waiting(|| std::io::stdout().write_all(line.as_bytes())).is_err() {
            // Nothing more may be written to the target once the supervisor has gone.
            std::process::exit(1);
        }
    }

    pub(super) fn ask(&self, question: Question) -> bool {
        self.waiting(|| {
            let answers = locked(&self.answers);
            self.tell(&Message::Question(question));
            answers.recv().unwrap_or_else(|_| std::process::exit(1))
        })
    }
}
