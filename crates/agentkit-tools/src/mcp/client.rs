//! Keeps one server usable: starts it, follows its list of tools, and reconnects.

use std::{
    sync::{Arc, Mutex, atomic::Ordering},
    time::Duration,
};

use agentkit_core::{Tool, ToolContext, Value};
use tokio::{
    sync::watch,
    task::AbortHandle,
    time::{Instant, timeout},
};

use super::{
    McpServer, McpState, McpStatus,
    connection::{Connection, Failure},
    server::Address,
    tool::{self, McpTool},
};
use crate::util::{Result, locked, text::head};

/// How long a running server gets to list its tools again, and so how long that can delay a step.
const TIME_TO_LIST: Duration = Duration::from_secs(10);
/// How soon a step tries again, without waiting, to start a server that has never started.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// Many servers say that their list holds for no time at all.
const MIN_LIST_LIFETIME: Duration = Duration::from_secs(60);
/// A step waits for a server's first start, which has its own time limit.
const UNTIL_IT_ENDS: Duration = Duration::MAX;
const MAX_INSTRUCTIONS_BYTES: usize = 2048;

pub(super) struct Client {
    pub(super) server: McpServer,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    /// Whether a call failed since the server last listed its tools. The next call then checks
    /// the connection first, since only a request without side effects can be sent twice.
    needs_health_check: bool,
    /// The last list. It outlives its connection, so that the model's next call can reconnect.
    listing: Option<Listing>,
    failure: Option<(String, Instant)>,
    update: Option<Update>,
}

struct Listing {
    tools: Vec<Arc<McpTool>>,
    instructions: Option<String>,
    made: Instant,
    lifetime: Option<Duration>,
}

/// The task that connects or lists. It is a task so that all turns can wait for it, and none can
/// cut it short.
#[derive(Clone)]
struct Update {
    /// Its sender is dropped when the task ends.
    running: watch::Receiver<()>,
    task: AbortHandle,
    started: Instant,
    /// For how long after its start a step waits for it.
    delays_steps_for: Duration,
}

impl Update {
    fn is_running(&self) -> bool {
        self.running.has_changed().is_ok()
    }

    async fn finished(mut self) {
        let _ = self.running.changed().await;
    }
}

impl State {
    fn open_connection(&self) -> Option<Arc<Connection>> {
        self.connection.clone().filter(|connection| !connection.is_closed())
    }

    fn running_update(&self) -> Option<Update> {
        self.update.clone().filter(Update::is_running)
    }
}

impl Client {
    pub(super) fn new(server: McpServer) -> Arc<Self> {
        Arc::new(Self { server, state: Mutex::default() })
    }

    pub(super) fn tools(&self) -> Vec<Arc<dyn Tool>> {
        let state = locked(&self.state);
        let tools = state.listing.iter().flat_map(|listing| &listing.tools);
        tools.map(|tool| Arc::clone(tool) as Arc<dyn Tool>).collect()
    }

    pub(super) fn instructions(&self) -> Option<String> {
        locked(&self.state).listing.as_ref()?.instructions.clone()
    }

    pub(super) fn status(&self) -> McpStatus {
        let state = locked(&self.state);
        let tools = state.listing.iter().flat_map(|listing| &listing.tools);
        let tools = tools.map(|tool| tool.name().to_owned()).collect();
        let state = match (&self.server.address, &state.connection, &state.failure) {
            (Address::Disabled, ..) => McpState::Disabled,
            (Address::Unusable(reason), ..) | (.., Some((reason, _))) => {
                McpState::Failed(reason.clone())
            }
            (_, Some(connection), _) if !connection.is_closed() => McpState::Connected,
            _ if state.running_update().is_some() => McpState::Starting,
            (_, Some(connection), _) => McpState::Failed(connection.reason_for_closing()),
            (_, None, None) => McpState::Stopped,
        };
        let (name, warnings) = (self.server.name.clone(), self.server.warnings.clone());
        McpStatus { name, state, tools, warnings }
    }

    pub(super) async fn start(self: &Arc<Self>) {
        if !matches!(self.server.address, Address::Disabled) {
            // The failure is in the status.
            let _ = self.connection().await;
        }
    }

    /// Brings the list of tools up to date, as far as that is worth delaying a step.
    pub(super) async fn prepare_step(self: &Arc<Self>) {
        let update = {
            let mut state = locked(&self.state);
            let delay = match (&state.listing, state.open_connection(), &state.failure) {
                _ if matches!(self.server.address, Address::Disabled) => None,
                (None, _, None) => Some(UNTIL_IT_ENDS),
                (None, _, Some((_, at))) => (at.elapsed() > RETRY_AFTER).then_some(Duration::ZERO),
                (Some(listing), Some(connection), _) if !state.needs_health_check => {
                    let has_expired = listing.lifetime.is_some_and(|l| listing.made.elapsed() > l);
                    let is_stale = connection.inbox.list_is_stale.load(Ordering::SeqCst);
                    (has_expired || is_stale).then_some(TIME_TO_LIST)
                }
                (Some(_), ..) => None,
            };
            state.running_update().or_else(|| Some(self.begin_update(&mut state, delay?)))
        };
        if let Some(update) = update {
            let left = update.delays_steps_for.saturating_sub(update.started.elapsed());
            let _ = timeout(left, update.finished()).await;
        }
    }

    /// A connection that works as far as is known, or the reason why there is none.
    async fn connection(self: &Arc<Self>) -> Result<Arc<Connection>, String> {
        let update = {
            let mut state = locked(&self.state);
            if let Some(connection) = state.open_connection().filter(|_| !state.needs_health_check)
            {
                return Ok(connection);
            }
            let is_first = state.listing.is_none() && state.failure.is_none();
            let delay = if is_first { UNTIL_IT_ENDS } else { Duration::ZERO };
            state.running_update().unwrap_or_else(|| self.begin_update(&mut state, delay))
        };
        update.finished().await;
        let state = locked(&self.state);
        state.open_connection().ok_or_else(|| match &state.failure {
            Some((reason, _)) => reason.clone(),
            None => "the connection closed".into(),
        })
    }

    fn begin_update(self: &Arc<Self>, state: &mut State, delays_steps_for: Duration) -> Update {
        let (sender, running) = watch::channel(());
        let client = Arc::clone(self);
        let task = tokio::spawn(async move {
            client.update().await;
            drop(sender);
        });
        let task = task.abort_handle();
        let update = Update { running, task, started: Instant::now(), delays_steps_for };
        state.update.insert(update).clone()
    }

    /// Lists the tools on the open connection, or if that fails, on a new one.
    async fn update(self: &Arc<Self>) {
        let open = locked(&self.state).open_connection();
        if let Some(connection) = open {
            let limit = TIME_TO_LIST.min(self.server.start_timeout);
            if let Ok(Ok(listing)) = timeout(limit, self.list(&connection)).await {
                return self.store(Ok((connection, listing)));
            }
            // A server that does one thing at a time is only busy, and must not lose its work.
            if !connection.is_closed() && !connection.inbox.running_calls().is_empty() {
                return connection.inbox.list_is_stale.store(true, Ordering::SeqCst);
            }
        }
        let old = locked(&self.state).connection.take();
        if let Some(old) = old {
            // The new program may need a file or port that the old one holds.
            old.close().await;
        }
        let mut process = None;
        let connect = async {
            let connection = Connection::open(&self.server, &mut process).await?;
            let listing = self.list(&connection).await?;
            Ok((Arc::new(connection), listing))
        };
        let outcome = timeout(self.server.start_timeout, connect).await.unwrap_or_else(|_| {
            let seconds = self.server.start_timeout.as_secs_f64();
            let facts = process.map(|process| process.diagnostics()).unwrap_or_default();
            Err(format!("it did not start within {seconds} s{facts}"))
        });
        self.store(outcome);
    }

    async fn list(self: &Arc<Self>, connection: &Connection) -> Result<Listing, String> {
        let (listed, lifetime) = connection.list_tools().await.map_err(|failure| {
            let (Failure::Refused(cause) | Failure::Lost(cause)) = failure;
            format!("it did not list its tools: {}", head(&cause, 2000))
        })?;
        let info = connection.info();
        let has_resources = info.as_ref().is_some_and(|info| info.capabilities.resources.is_some());
        let text = info.as_ref().and_then(|info| info.instructions.as_deref()).unwrap_or_default();
        let text = head(text.trim(), MAX_INSTRUCTIONS_BYTES);
        let name = &self.server.name;
        Ok(Listing {
            tools: tool::from_list(self, listed, has_resources),
            instructions: (!text.is_empty())
                .then(|| format!("The MCP server `{name}` says this about its tools:\n{text}")),
            made: Instant::now(),
            lifetime: lifetime.map(|lifetime| lifetime.max(MIN_LIST_LIFETIME)),
        })
    }

    fn store(&self, outcome: Result<(Arc<Connection>, Listing), String>) {
        let mut state = locked(&self.state);
        match outcome {
            Ok((connection, listing)) => {
                (state.connection, state.listing) = (Some(connection), Some(listing));
                (state.failure, state.needs_health_check) = (None, false);
            }
            Err(reason) => {
                tracing::warn!("the MCP server `{}` cannot be used: {reason}", self.server.name);
                state.failure = Some((reason, Instant::now()));
            }
        }
    }

    /// Sends a request once. Whatever goes wrong, it is never sent again.
    pub(super) async fn call(
        self: &Arc<Self>,
        method: &str,
        params: Value,
        context: &ToolContext,
    ) -> Result<Value> {
        let name = &self.server.name;
        let connection = self.connection().await.map_err(|reason| {
            format!("The call did not run, because the MCP server `{name}` is down: {reason}")
        })?;
        let result = connection.call(method, params, self.server.timeout, context).await;
        let mut state = locked(&self.state);
        let is_current = state.connection.as_ref().is_some_and(|c| Arc::ptr_eq(c, &connection));
        match result {
            Ok(result) => Ok(result),
            Err(Failure::Refused(cause)) => {
                // A restarted HTTP server refuses every call of a session that it has forgotten.
                state.needs_health_check |=
                    is_current && matches!(self.server.address, Address::Url(_));
                let cause = head(&cause, self.server.max_output / 2);
                Err(format!("The MCP server `{name}` refused the call: {cause}").into())
            }
            Err(Failure::Lost(cause)) => {
                if is_current {
                    state.needs_health_check = true;
                    state.failure = Some((cause.clone(), Instant::now()));
                }
                Err(format!(
                    "The MCP server `{name}` gave no result: {cause}\nThe call may have run, and \
                     was not repeated. The next call reconnects if needed."
                )
                .into())
            }
        }
    }

    /// Forgets the server, which ends once no call uses it.
    pub(super) fn disconnect(&self) -> Option<Arc<Connection>> {
        let state = std::mem::take(&mut *locked(&self.state));
        if let Some(update) = state.update {
            update.task.abort();
        }
        state.connection
    }

    pub(super) async fn close(&self) {
        if let Some(connection) = self.disconnect() {
            connection.close().await;
        }
    }
}
