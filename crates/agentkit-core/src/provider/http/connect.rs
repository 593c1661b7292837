//! Lets the requests that find a client without a connection share one handshake.
//!
//! Only the handshake tells whether a server speaks HTTP/2. So reqwest opens a socket for every
//! such request, and closes all but one afterwards: 2,000 calls at once would take 2,000 files.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::{FutureExt, future::BoxFuture};
use hyper_util::client::legacy::connect::Connection;
use tokio::sync::Mutex;
use tower_service::Service;

use crate::data::error;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// How long a request waits for reqwest to hand it the connection that another has just opened.
const HANDOVER_WAIT: Duration = Duration::from_millis(250);

/// Wraps reqwest's connector. `connect_timeout` covers the wait here too.
#[derive(Clone)]
pub(super) struct SharedHandshake<C> {
    connector: C,
    /// The latest handshake and when it ended. It is locked during one that others should wait for.
    latest: Arc<Mutex<Option<(Outcome, Instant)>>>,
}

enum Outcome {
    Http1,
    Http2,
    Failed(String),
}

impl<C> SharedHandshake<C> {
    pub(super) fn new(connector: C) -> Self {
        Self { connector, latest: Arc::default() }
    }

    async fn connect<Target>(mut self, target: Target) -> Result<C::Response, BoxError>
    where
        C: Service<Target, Response: Connection, Error = BoxError>,
    {
        let asked = Instant::now();
        let latest = self.latest.lock().await;
        let held = match &*latest {
            Some((Outcome::Http2, ended)) if *ended > asked => {
                drop(latest);
                // reqwest races this future against its pool, and ignores it once the pool has won.
                tokio::time::sleep(HANDOVER_WAIT).await;
                return Err("the server closed a new connection at once".into());
            }
            Some((Outcome::Failed(cause), ended)) if *ended > asked => {
                return Err(cause.as_str().into());
            }
            Some((Outcome::Http1, _)) => {
                drop(latest);
                None
            }
            _ => Some(latest),
        };
        poll_fn(|cx| self.connector.poll_ready(cx)).await?;
        let connected = self.connector.call(target).await;
        let outcome = match &connected {
            Ok(connection) if connection.connected().is_negotiated_h2() => Outcome::Http2,
            Ok(_) => Outcome::Http1,
            Err(cause) => Outcome::Failed(error::chain(&**cause)),
        };
        if let Some(mut latest) = held.or_else(|| self.latest.try_lock().ok()) {
            *latest = Some((outcome, Instant::now()));
        }
        connected
    }
}

impl<C, Target: Send + 'static> Service<Target> for SharedHandshake<C>
where
    C: Service<Target, Response: Connection + Send, Error = BoxError, Future: Send>,
    C: Clone + Send + 'static,
{
    type Response = C::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<C::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Target) -> Self::Future {
        self.clone().connect(target).boxed()
    }
}
