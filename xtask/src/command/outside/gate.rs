//! Holds a mock's replies, so that a check can stop a process in the middle of a call.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::program::{WAIT_LIMIT, eventually};

/// While the gate is closed, it counts the calls that wait.
#[derive(Clone, Default)]
pub(super) struct Gate(Arc<(Mutex<Option<usize>>, Condvar)>);

impl Gate {
    pub(super) fn close(&self) {
        *self.waiting() = Some(0);
    }

    pub(super) fn open(&self) {
        *self.waiting() = None;
        self.0.1.notify_all();
    }

    /// Returns once the gate is open.
    pub(super) fn pass(&self) {
        let mut waiting = self.waiting();
        *waiting = waiting.map(|calls| calls + 1);
        drop(self.0.1.wait_timeout_while(waiting, WAIT_LIMIT, |waiting| waiting.is_some()));
    }

    pub(super) fn wait_for(&self, calls: usize) -> Result<()> {
        let what = format!("{calls} calls at a gate");
        eventually(&what, || Ok((*self.waiting() == Some(calls)).then_some(())))
    }

    fn waiting(&self) -> MutexGuard<'_, Option<usize>> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
