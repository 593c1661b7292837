//! A place for the work of one request, which the next can go on from.

use std::{any::Any, sync::Arc, sync::Mutex};

use super::sync::lock;

/// Holds one value for a truncator, an encoder or a fold, whose type only that code knows. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Memo(Arc<Mutex<Option<Box<dyn Any + Send>>>>);

impl Memo {
    /// Empties the memo, and returns its value if that is a `T`.
    pub(crate) fn take<T: Any>(&self) -> Option<Box<T>> {
        lock(&self.0).take()?.downcast().ok()
    }

    pub(crate) fn put(&self, value: Box<dyn Any + Send>) {
        *lock(&self.0) = Some(value);
    }
}

debug_as!(Memo, |_, f| f.write_str(".."));
