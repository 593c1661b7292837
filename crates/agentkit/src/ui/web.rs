//! What every backend on axum needs: errors as responses, and an orderly shutdown.

use std::{io, time::Duration};

use axum::response::{IntoResponse, Response};
use axum::{Router, http::StatusCode, serve::ListenerExt};
use tokio::{net::TcpListener, signal, sync::oneshot, time::sleep};

use super::{explain, status};
use crate::{Agent, Error, ErrorKind, Result};

/// Orchestrators commonly kill a process 30 seconds after SIGTERM.
const GRACE: Duration = Duration::from_secs(20);
/// A response that follows another replica's turn does not end with this process's turns.
const LAST_RESPONSES: Duration = Duration::from_secs(2);

/// The error of an axum handler, into which `?` turns an [`Error`]. Its response has the error's
/// [`status`] and the sentence of [`explain`]. It needs the feature `axum`.
#[derive(Debug)]
pub struct Refusal(Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(status(&self.0));
        (status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), explain(&self.0)).into_response()
    }
}

/// Serves `routes` at `address`, which it logs, until SIGTERM or Ctrl-C. It needs the feature `axum`.
///
/// It then takes no more connections, [drains](agentkit_core::Agent::drain) the agent for up to 20
/// seconds, and gives open responses 2 more. With a [worker](crate::Worker) in each replica, a deploy
/// thus loses no turn.
///
/// ```no_run
/// use agentkit::ui::{self, ai_sdk};
///
/// # async fn run(agent: agentkit::Agent) -> agentkit::Result<()> {
/// agent.worker().start().await?;
/// // Your sign-in layer chooses the owner for each request.
/// let routes = ai_sdk::routes().layer(axum::Extension(agent.for_owner("c-17")));
/// ui::serve(&agent, "127.0.0.1:3000", routes).await
/// # }
/// ```
///
/// # Errors
/// `Config` if it cannot listen at the address.
pub async fn serve(agent: &Agent, address: &str, routes: Router) -> Result<()> {
    let failed = |cause: io::Error| {
        Error::new(ErrorKind::Config, format!("cannot serve at `{address}`: {cause}"))
    };
    let stop = stop_signal().map_err(failed)?;
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    tracing::info!(target: "agentkit", "listening on {}", listener.local_addr().map_err(failed)?);

    // Without this, a small event waits up to 40 ms for the acknowledgement of the one before.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let (close, closed) = oneshot::channel::<()>();
    let server = axum::serve(listener, routes).with_graceful_shutdown(async { drop(closed.await) });
    let mut server = tokio::spawn(server.into_future());
    stop.await;
    drop(close);
    tracing::info!(target: "agentkit", "shutting down");
    agent.drain(GRACE).await;
    tokio::select! {
        _ = &mut server => {}
        () = sleep(LAST_RESPONSES) => server.abort(),
    }
    Ok(())
}

/// The handlers are in place once this returns, so no signal is missed before the first poll.
#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(signal::ctrl_c().await) })
}
