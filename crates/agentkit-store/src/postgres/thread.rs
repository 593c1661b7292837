//! The thread on which the store's calls run.

use std::thread;

use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
    time::sleep,
};

use super::pool::FAREWELL;
use crate::fault::Outcome;

pub(super) const STOPPED: &str = "the store's thread has stopped";

/// On a caller's own task or runtime, a call would stop whenever that is not polled, and keep its
/// connection and its lock in the database from everyone else.
pub(super) struct StoreThread {
    runtime: Handle,
    /// Dropping it ends the thread.
    _alive: oneshot::Sender<()>,
}

impl StoreThread {
    pub(super) async fn start() -> Outcome<Self> {
        let (_alive, dropped) = oneshot::channel();
        let (report, started) = oneshot::channel();
        thread::Builder::new().name("agentkit-postgres".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Err(error) => drop(report.send(Err(error))),
                Ok(runtime) => runtime.block_on(async {
                    let _ = report.send(Ok(Handle::current()));
                    let _ = dropped.await;
                    sleep(FAREWELL).await;
                }),
            }
        })?;
        Ok(Self { runtime: started.await.map_err(|_| STOPPED)??, _alive })
    }

    /// Runs `work` to its end without needing further polls. Dropping the future stops it.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Outcome<T>> + Send + 'static,
    ) -> Outcome<T> {
        let (mut reply, answer) = oneshot::channel();
        self.runtime.spawn(async move {
            let outcome = tokio::select! {
                biased;
                () = reply.closed() => return,
                outcome = work => outcome,
            };
            let _ = reply.send(outcome);
        });
        answer.await.map_err(|_| STOPPED)?
    }
}
