//! Accepts connections, closes those of clients that stall, and stops in stages.
//!
//! `axum::serve` has no time limits and cannot close a connection, so this drives hyper itself.

use std::{io, pin::pin, time::Duration};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::timeout,
};
use tokio_io_timeout::TimeoutStream;

/// How long clients get to take the last event of a cancelled turn.
const TIME_FOR_LAST_EVENTS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Stage {
    Serving,
    /// No new request is taken, and running turns go on.
    Draining,
    /// Running turns are cancelled.
    Cancelling,
}

pub(crate) async fn reached(stage: Stage, mut current: watch::Receiver<Stage>) {
    // It fails only once the server has stopped, which is past every stage.
    let _ = current.wait_for(|current| *current >= stage).await;
}

pub(crate) struct Server {
    pub(crate) app: Router,
    pub(crate) stage: watch::Sender<Stage>,
    pub(crate) client_timeout: Duration,
    pub(crate) grace: Duration,
}

impl Server {
    /// Serves until `stop` is ready. When this returns, every connection and turn has been dropped.
    pub(crate) async fn run(self, mut listener: TcpListener, stop: impl Future<Output = ()>) {
        let (mut connections, mut stop) = (JoinSet::new(), pin!(stop));
        loop {
            tokio::select! {
                // axum's `accept` waits and tries again when the process is out of descriptors.
                (stream, _) = Listener::accept(&mut listener) => {
                    // Otherwise an event waits up to 40 ms for the acknowledgement of the last.
                    drop(stream.set_nodelay(true));
                    connections.spawn(self.serve(stream));
                }
                Some(_) = connections.join_next() => {}
                () = &mut stop => break,
            }
        }
        drop(listener);
        for (stage, limit) in
            [(Stage::Draining, self.grace), (Stage::Cancelling, TIME_FOR_LAST_EVENTS)]
        {
            self.stage.send_replace(stage);
            let all_closed = async { while connections.join_next().await.is_some() {} };
            let _ = timeout(limit, all_closed).await;
        }
        connections.shutdown().await;
    }

    fn serve(&self, stream: TcpStream) -> impl Future<Output = ()> + use<> {
        let mut stream = TimeoutStream::new(stream);
        stream.set_write_timeout(Some(self.client_timeout));
        let service = TowerToHyperService::new(self.app.clone());
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.client_timeout)
            .serve_connection(TokioIo::new(Box::pin(stream)), service);
        let draining = reached(Stage::Draining, self.stage.subscribe());
        async move {
            let mut connection = pin!(connection);
            // A connection's error concerns only its own client, which is gone.
            tokio::select! {
                _ = &mut connection => return,
                () = draining => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        }
    }
}

/// Starts to listen for Ctrl-C and SIGTERM. The future is ready at the first of them.
#[cfg(unix)]
pub(crate) fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Starts to listen for Ctrl-C. The future is ready at the first.
#[cfg(windows)]
pub(crate) fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        interrupt.recv().await;
    })
}
