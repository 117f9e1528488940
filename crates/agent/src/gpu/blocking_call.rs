//! Calls that may never return. NVML has no timeouts, and blocks in the kernel when a card is wedged.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Instant;

/// One call at a time on a thread that nothing joins, so a call that hangs costs one thread in all.
#[derive(Debug)]
pub struct BlockingCall<T> {
    answer: Option<Receiver<T>>,
    overdue: bool,
}

pub enum Answer<T> {
    InTime(T),
    /// To a call that had missed an earlier deadline.
    Late(T),
    None,
}

impl<T> Default for BlockingCall<T> {
    fn default() -> Self {
        Self { answer: None, overdue: false }
    }
}

impl<T: Send + 'static> BlockingCall<T> {
    /// Does nothing while the last call is still out.
    pub fn start(&mut self, call: impl FnOnce() -> T + Send + 'static) {
        if self.answer.is_none() {
            let (sender, receiver) = mpsc::channel();
            // A thread that cannot start drops its sender, which reads as no answer.
            _ = thread::Builder::new().name("nvml".to_owned()).spawn(move || _ = sender.send(call()));
            *self = Self { answer: Some(receiver), overdue: false };
        }
    }

    /// A call is waited for only once, so that one that hangs does not slow every later round.
    pub fn finish(&mut self, deadline: Instant) -> Answer<T> {
        let Some(receiver) = self.answer.take() else { return Answer::None };
        let patience = deadline.saturating_duration_since(Instant::now());
        match receiver.recv_timeout(if self.overdue { Default::default() } else { patience }) {
            Ok(answer) if self.overdue => Answer::Late(answer),
            Ok(answer) => Answer::InTime(answer),
            Err(RecvTimeoutError::Timeout) => {
                *self = Self { answer: Some(receiver), overdue: true };
                Answer::None
            }
            Err(RecvTimeoutError::Disconnected) => Answer::None,
        }
    }
}

impl<T> Answer<T> {
    pub fn value(self) -> Option<T> {
        match self {
            Self::InTime(value) | Self::Late(value) => Some(value),
            Self::None => None,
        }
    }
}
