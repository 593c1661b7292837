//! A part of a request that runs on a task of its own.

use std::{pin::Pin, task::Context, task::Poll};

use futures::FutureExt;
use tokio::task::JoinHandle;

use crate::data::{error::Error, error::ErrorKind, error::Result};

/// Dropping it stops the task, so a call that is dropped leaves no request open.
pub(super) struct Task<T>(JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub(super) fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }

    pub(super) fn blocking(work: impl FnOnce() -> T + Send + 'static) -> Self {
        Self(tokio::task::spawn_blocking(work))
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.poll_unpin(cx).map_err(|fault| {
            Error::new(ErrorKind::Transport, format!("a task of the request stopped: {fault}"))
        })
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
