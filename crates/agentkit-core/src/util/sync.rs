//! Locking without panics.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No value behind these locks is ever half-updated, so one that a panic poisoned is still good.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
