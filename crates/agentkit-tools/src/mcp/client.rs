//! Keeps one server usable: starts it, follows its list of tools, and reconnects.

use std::{
    sync::{Arc, Mutex, Weak, atomic::Ordering},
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
    account::{Account, SignInId},
    connection::Connection,
    failure::Failure,
    pool::Pool,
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
/// One sign-in, and one more for a scope that only the call itself reveals.
const MAX_SIGN_INS_FOR_A_CALL: usize = 2;

pub(super) struct Client {
    pub(super) server: Arc<McpServer>,
    pub(super) pool: Weak<Pool>,
    account: Option<Arc<dyn Account>>,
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
    /// Whether the server was too busy with calls to list its tools, the last time it was asked.
    was_too_busy: bool,
    failure: Option<(Failure, Instant)>,
    /// The sign-in with which the last attempt to connect or list began.
    tried_sign_in: SignInId,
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
    pub(super) fn new(
        server: Arc<McpServer>,
        pool: Weak<Pool>,
        account: Option<Arc<dyn Account>>,
    ) -> Arc<Self> {
        Arc::new(Self { server, pool, account, state: Mutex::default() })
    }

    pub(super) fn tools(&self) -> Vec<Arc<dyn Tool>> {
        self.offered(&locked(&self.state)).into_iter().map(|tool| tool as Arc<dyn Tool>).collect()
    }

    fn offered(&self, state: &State) -> Vec<Arc<McpTool>> {
        match &state.listing {
            Some(listing) => listing.tools.clone(),
            None if self.needs_sign_in(state) => vec![tool::sign_in(self)],
            None => Vec::new(),
        }
    }

    fn needs_sign_in(&self, state: &State) -> bool {
        self.account.is_some() && matches!(state.failure, Some((Failure::Unauthorized(_), _)))
    }

    pub(super) fn instructions(&self) -> Option<String> {
        locked(&self.state).listing.as_ref()?.instructions.clone()
    }

    pub(super) fn status(&self) -> McpStatus {
        let state = locked(&self.state);
        let tools = self.offered(&state).iter().map(|tool| tool.name().to_owned()).collect();
        let state = match (&self.server.address, &state.connection, &state.failure) {
            (Address::Disabled, ..) => McpState::Disabled,
            (Address::Unusable(reason), ..) => McpState::Failed(reason.clone()),
            _ if self.needs_sign_in(&state) => McpState::NeedsSignIn,
            (.., Some((failure, _))) => McpState::Failed(failure.cause().into()),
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
        self.notice_sign_in().await;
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
            let update =
                state.running_update().or_else(|| Some(self.begin_update(&mut state, delay?)));
            let is_busy = state.open_connection().is_some_and(|open| open.inbox.has_calls());
            update.filter(|_| !(state.was_too_busy && is_busy))
        };
        if let Some(update) = update {
            let left = update.delays_steps_for.saturating_sub(update.started.elapsed());
            let _ = timeout(left, update.finished()).await;
        }
    }

    /// Connects if the owner has signed in since the server asked for that, in any process.
    async fn notice_sign_in(self: &Arc<Self>) {
        if self.needs_sign_in(&locked(&self.state))
            && let Ok(current @ Some(_)) = self.sign_in_id().await
        {
            self.connect_with(current).await;
        }
    }

    /// Makes sure that the server has been asked since this sign-in. An attempt that is under way
    /// may have begun before it, so that can take two.
    async fn connect_with(self: &Arc<Self>, sign_in: SignInId) {
        for _ in 0..2 {
            let update = {
                let mut state = locked(&self.state);
                if state.tried_sign_in == sign_in {
                    return;
                }
                let running = state.running_update();
                running.unwrap_or_else(|| self.begin_update(&mut state, Duration::ZERO))
            };
            update.finished().await;
        }
    }

    async fn sign_in_id(&self) -> agentkit_core::Result<SignInId> {
        match &self.account {
            Some(account) => account.sign_in_id().await,
            None => Ok(None),
        }
    }

    /// A connection that works as far as is known, or the reason why there is none.
    pub(super) async fn connection(self: &Arc<Self>) -> Result<Arc<Connection>, Failure> {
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
            Some((failure, _)) => failure.clone(),
            None => Failure::Lost("the connection closed".into()),
        })
    }

    fn begin_update(self: &Arc<Self>, state: &mut State, delays_steps_for: Duration) -> Update {
        let (sender, running) = watch::channel(());
        let client = Arc::clone(self);
        let task = tokio::spawn(async move {
            let sign_in = client.sign_in_id().await.unwrap_or_default();
            client.update().await;
            locked(&client.state).tried_sign_in = sign_in;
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
            let outcome = timeout(limit, self.list(&connection)).await;
            if let Ok(Ok(listing)) = outcome {
                return self.store(Ok((connection, listing)));
            }
            // A server that does one thing at a time is only busy, and must not lose its work.
            if !connection.is_closed() && connection.inbox.has_calls() {
                locked(&self.state).was_too_busy = outcome.is_err();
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
            let connection =
                Connection::open(&self.server, self.account.as_ref(), &mut process).await?;
            let listing = self.list(&connection).await?;
            Ok((Arc::new(connection), listing))
        };
        let outcome = timeout(self.server.start_timeout, connect).await.unwrap_or_else(|_| {
            let seconds = self.server.start_timeout.as_secs_f64();
            let facts = process.map(|process| process.diagnostics()).unwrap_or_default();
            Err(Failure::Lost(format!("it did not start within {seconds} s{facts}")))
        });
        self.store(outcome);
    }

    async fn list(&self, connection: &Connection) -> Result<Listing, Failure> {
        let (listed, lifetime) =
            connection.list_tools().await.map_err(|failure| match failure {
                Failure::Unauthorized(_) => failure,
                _ => Failure::Lost(format!(
                    "it did not list its tools: {}",
                    head(failure.cause(), 2000)
                )),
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

    fn store(&self, outcome: Result<(Arc<Connection>, Listing), Failure>) {
        let mut state = locked(&self.state);
        match outcome {
            Ok((connection, listing)) => {
                (state.connection, state.listing) = (Some(connection), Some(listing));
                (state.failure, state.needs_health_check, state.was_too_busy) =
                    (None, false, false);
            }
            Err(failure) => {
                state.failure = Some((failure.clone(), Instant::now()));
                if !self.needs_sign_in(&state) {
                    let (name, cause) = (&self.server.name, failure.cause());
                    tracing::warn!("the MCP server `{name}` cannot be used: {cause}");
                }
            }
        }
    }

    /// Sends a request. It is sent again only after a sign-in, when it is known not to have run.
    pub(super) async fn call(
        self: &Arc<Self>,
        method: &str,
        mut params: Value,
        context: &ToolContext,
    ) -> Result<Value> {
        let mut sign_ins_left = MAX_SIGN_INS_FOR_A_CALL;
        loop {
            let connection = self.signed_in(&mut sign_ins_left, context).await?;
            let sign_in = self.sign_in_id().await.map_err(|error| self.not_run(error.message()))?;
            let call = connection.call(method, &mut params, self.server.timeout, context);
            let failure = match call.await {
                Ok(result) => return Ok(result),
                Err(failure) => failure,
            };
            self.note_failed_call(&connection, &failure);
            let name = &self.server.name;
            let message = match (&failure, &self.account) {
                (Failure::Unauthorized(_), Some(_)) => {
                    self.ask_to_sign_in(&failure, sign_in, &mut sign_ins_left, context).await?;
                    continue;
                }
                (Failure::Lost(cause), _) => format!(
                    "The MCP server `{name}` gave no result: {cause}\nThe call may have run, and \
                     was not repeated. The next call reconnects if needed."
                ),
                _ => {
                    let cause = head(failure.cause(), self.server.max_output / 2);
                    format!("The MCP server `{name}` refused the call: {cause}")
                }
            };
            return Err(message.into());
        }
    }

    /// Connects, after a sign-in if the server asks for one.
    pub(super) async fn sign_in(self: &Arc<Self>, context: &ToolContext) -> Result<()> {
        let mut sign_ins_left = MAX_SIGN_INS_FOR_A_CALL;
        self.signed_in(&mut sign_ins_left, context).await.map(drop)
    }

    async fn signed_in(
        self: &Arc<Self>,
        sign_ins_left: &mut usize,
        context: &ToolContext,
    ) -> Result<Arc<Connection>> {
        loop {
            let failure = match self.connection().await {
                Ok(connection) => return Ok(connection),
                Err(failure) => failure,
            };
            let tried = locked(&self.state).tried_sign_in;
            self.ask_to_sign_in(&failure, tried, sign_ins_left, context).await?;
        }
    }

    /// Has the owner replace the sign-in that led to `failure`. Fails if that is no cure for it.
    async fn ask_to_sign_in(
        self: &Arc<Self>,
        failure: &Failure,
        refused: SignInId,
        sign_ins_left: &mut usize,
        context: &ToolContext,
    ) -> Result<()> {
        let (Failure::Unauthorized(challenge), Some(account), 1..) =
            (failure, &self.account, *sign_ins_left)
        else {
            return Err(self.not_run(failure.cause()).into());
        };
        *sign_ins_left -= 1;
        let signed_in = account.sign_in(challenge, refused, context).await;
        // The new token may show other tools, or be a stranger to the server's session.
        self.connect_with(signed_in.map_err(|error| self.not_run(error.message()))?).await;
        Ok(())
    }

    fn not_run(&self, reason: &str) -> String {
        let name = &self.server.name;
        format!("The call did not run, because the MCP server `{name}` is unavailable: {reason}")
    }

    fn note_failed_call(&self, connection: &Arc<Connection>, failure: &Failure) {
        let mut state = locked(&self.state);
        if !state.connection.as_ref().is_some_and(|current| Arc::ptr_eq(current, connection)) {
            return;
        }
        // A restarted HTTP server refuses every call of a session that it has forgotten.
        let is_http = matches!(self.server.address, Address::Url(_));
        state.needs_health_check |= is_http || matches!(failure, Failure::Lost(_));
        if !matches!(failure, Failure::Refused(_)) {
            state.failure = Some((failure.clone(), Instant::now()));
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
