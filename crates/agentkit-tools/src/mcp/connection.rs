//! One connection to a server, in either era of the protocol.
//!
//! Requests and results cross this module as JSON, so that one odd tool or block of content does
//! not make a whole result unreadable.

use std::{
    sync::{Arc, Mutex, atomic::Ordering},
    time::Duration,
};

use agentkit_core::{ToolContext, Value, json};
use rmcp::{
    Peer, RoleClient, ServiceError,
    model::{
        CancelledNotificationParam, ClientRequest, ErrorCode, GetExtensions, ProgressToken,
        ProtocolVersion, RequestId, ServerPeerInfo, SubscriptionFilter,
    },
    service::{
        ClientInitializeError, ClientLifecycleMode, PeerRequestOptions, RunningService,
        serve_client_with_lifecycle,
    },
    transport::async_rw::AsyncRwTransport,
};
use serde_json::Map;
use tokio::{runtime::Handle, task::JoinHandle, time};

use super::{
    McpServer,
    account::Account,
    elicitation::Responder,
    failure::{Failure, check_authorized, explain_start, root_cause},
    http,
    inbox::{Inbox, ObservedTransport, RunningCall},
    process::Process,
    repair,
    server::Address,
};
use crate::util::locked;

const MAX_PAGES: usize = 1000;
const MAX_LISTED_TOOLS: usize = 10_000;
/// How often one call may come back to ask for input.
const MAX_ROUNDS: usize = 20;
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(250);
const TIME_TO_CLOSE: Duration = Duration::from_millis(500);

pub(super) struct Connection {
    peer: Peer<RoleClient>,
    /// Dropping the service closes the transport.
    service: Mutex<Option<RunningService<RoleClient, Responder>>>,
    process: Option<Arc<Process>>,
    responder: Responder,
    pub(super) inbox: Arc<Inbox>,
    listener: Mutex<Option<JoinHandle<()>>>,
}

impl Connection {
    /// Connects in whichever era the server speaks. `started` is given each program that is run,
    /// so that the caller can quote its log if this takes too long.
    pub(super) async fn open(
        server: &McpServer,
        account: Option<&Arc<dyn Account>>,
        started: &mut Option<Arc<Process>>,
    ) -> Result<Self, Failure> {
        let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
        let probe = ClientLifecycleMode::Auto {
            preferred_versions: preferred_versions.clone(),
            legacy_version: None,
        };
        let error = match Self::open_in(probe, server, account, started).await? {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        check_authorized(error.auth_challenge())?;
        let second_mode = match &error {
            // A slow server answered the probe after the wait for it, and refused the handshake.
            ClientInitializeError::JsonRpcError(error)
                if error.code == ErrorCode::UNSUPPORTED_PROTOCOL_VERSION =>
            {
                ClientLifecycleMode::Discover { preferred_versions }
            }
            // Some older servers exit, fail or answer nonsense when they get the probe.
            _ => ClientLifecycleMode::Initialize,
        };
        match Self::open_in(second_mode, server, account, started).await? {
            Ok(connection) => Ok(connection),
            Err(error) => {
                check_authorized(error.auth_challenge())?;
                Err(Failure::Lost(explain_start(&error) + &explanation(started.as_deref()).await))
            }
        }
    }

    /// The outer error means that nothing could be started or sent.
    async fn open_in(
        mode: ClientLifecycleMode,
        server: &McpServer,
        account: Option<&Arc<dyn Account>>,
        process: &mut Option<Arc<Process>>,
    ) -> Result<Result<Self, ClientInitializeError>, Failure> {
        let inbox = Arc::<Inbox>::default();
        let responder = Responder::new(server, &inbox);
        let service = match &server.address {
            Address::Program(program, args) => {
                let (started, stdout, stdin) =
                    Process::start(server, program, args).map_err(Failure::Lost)?;
                *process = Some(Arc::new(started));
                let transport = AsyncRwTransport::new(repair::output(stdout), stdin);
                let transport = ObservedTransport(transport, Arc::clone(&inbox));
                serve_client_with_lifecycle(responder.clone(), transport, mode).await
            }
            Address::Url(url) => {
                let transport =
                    http::transport(server, url, account.cloned()).map_err(Failure::Lost)?;
                let transport = ObservedTransport(transport, Arc::clone(&inbox));
                serve_client_with_lifecycle(responder.clone(), transport, mode).await
            }
            Address::Unusable(reason) => return Err(Failure::Lost(reason.clone())),
            Address::Disabled => return Err(Failure::Lost("it is disabled".into())),
        };
        Ok(service.map(|service| Self {
            peer: service.peer().clone(),
            service: Mutex::new(Some(service)),
            process: process.clone(),
            responder,
            inbox,
            listener: Mutex::default(),
        }))
    }

    pub(super) fn info(&self) -> Option<Arc<ServerPeerInfo>> {
        self.peer.peer_info()
    }

    fn is_modern(&self) -> bool {
        self.info().is_some_and(|info| !info.protocol_version.has_initialize())
    }

    fn announces_changes(&self) -> bool {
        self.info().and_then(|info| info.capabilities.tools.as_ref()?.list_changed) == Some(true)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.peer.is_transport_closed()
    }

    /// Why a closed connection closed.
    pub(super) fn reason_for_closing(&self) -> String {
        let facts = self.process.as_deref().map(Process::diagnostics).unwrap_or_default();
        format!("the connection closed{facts}")
    }

    pub(super) async fn close(&self) {
        let service = locked(&self.service).take();
        if let Some(mut service) = service {
            let _ = service.close_with_timeout(TIME_TO_CLOSE).await;
        }
        if let Some(process) = &self.process {
            process.end().await;
        }
    }

    /// The tools of all pages, and how long the server says that the list holds.
    pub(super) async fn list_tools(&self) -> Result<(Vec<Value>, Option<Duration>), Failure> {
        self.listen();
        self.inbox.list_is_stale.store(false, Ordering::SeqCst);
        let (mut tools, mut params, mut lifetime) = (Vec::new(), json!({}), None);
        // An empty cursor leads to a page like any other. But many servers write one for "no more",
        // and then refuse it or start again.
        let mut has_followed_empty = false;
        for _ in 0..MAX_PAGES {
            let mut page = match self.request("tools/list", params.clone(), None).await {
                Err(Failure::Refused(_)) if params["cursor"] == "" => return Ok((tools, lifetime)),
                // A server that has only resources or prompts need not know the method.
                Err(Failure::Refused(_))
                    if self.info().is_some_and(|info| info.capabilities.tools.is_none()) =>
                {
                    return Ok((tools, None));
                }
                page => page?,
            };
            let listed = page.get_mut("tools").and_then(Value::as_array_mut);
            let listed = listed.ok_or_else(|| Failure::Lost("its list has no `tools`".into()))?;
            if params["cursor"] == "" && listed.first() == tools.first() && !tools.is_empty() {
                return Ok((tools, lifetime));
            }
            tools.append(listed);
            lifetime = page["ttlMs"].as_u64().map(Duration::from_millis);
            match page["nextCursor"].as_str() {
                _ if tools.len() > MAX_LISTED_TOOLS => break,
                Some("") if std::mem::replace(&mut has_followed_empty, true) => {
                    return Ok((tools, lifetime));
                }
                Some(cursor) => params = json!({"cursor": cursor}),
                None => return Ok((tools, lifetime)),
            }
        }
        Err(Failure::Lost(format!(
            "its list has more than {MAX_LISTED_TOOLS} tools or {MAX_PAGES} pages"
        )))
    }

    /// Subscribes to changes of the list, which a modern server announces only on request.
    fn listen(&self) {
        let mut listener = locked(&self.listener);
        let is_listening = listener.as_ref().is_some_and(|task| !task.is_finished());
        if is_listening || !self.is_modern() || !self.announces_changes() {
            return;
        }
        let (peer, inbox) = (self.peer.clone(), Arc::clone(&self.inbox));
        *listener = Some(tokio::spawn(async move {
            let filter = SubscriptionFilter::builder().tools_list_changed().build();
            let Ok(mut subscription) = peer.listen(filter).await else { return };
            // The inbox has already seen each notification.
            while let Ok(Some(_)) = subscription.next().await {}
            inbox.list_is_stale.store(true, Ordering::SeqCst);
        }));
    }

    /// Runs a request for a tool, with its progress and its forms. Dropping the future cancels it.
    /// `params` are left as they were last sent, so that a call can go on after a sign-in.
    pub(super) async fn call(
        &self,
        method: &str,
        params: &mut Value,
        max_silence: Duration,
        context: &ToolContext,
    ) -> Result<Value, Failure> {
        let call = self.inbox.begin_call(context);
        let result = tokio::select! {
            // The turn's reader may have been away, and an answer that came meanwhile counts.
            biased;
            result = self.run_rounds(method, params, &call.token, context) => result,
            () = self.silence(&call, max_silence) => Err(Failure::Lost(format!(
                "it sent nothing for {} s, so the call was cancelled",
                max_silence.as_secs_f64()
            ))),
        };
        // Word of a change that the call made can arrive after its result, except on the single
        // pipe of an older server.
        if self.announces_changes() && (self.is_modern() || self.process.is_none()) {
            self.inbox.list_is_stale.store(true, Ordering::SeqCst);
        }
        result
    }

    /// Ends once `limit` has passed with no progress and no open form.
    async fn silence(&self, call: &RunningCall<'_>, limit: Duration) {
        let mut open_forms = self.inbox.open_forms.subscribe();
        loop {
            let waits_for_user = *open_forms.borrow_and_update() > 0;
            tokio::select! {
                biased;
                () = call.progressed.notified() => {}
                _ = open_forms.changed() => {}
                () = time::sleep(limit), if !waits_for_user => return,
            }
        }
    }

    /// A modern server asks for input by ending the request, and gets it again with the answers.
    async fn run_rounds(
        &self,
        method: &str,
        params: &mut Value,
        token: &ProgressToken,
        context: &ToolContext,
    ) -> Result<Value, Failure> {
        for _ in 0..MAX_ROUNDS {
            let result = self.request(method, params.clone(), Some(token)).await?;
            if result["resultType"] != "input_required" {
                return Ok(result);
            }
            let mut answers = Map::new();
            for (key, request) in result["inputRequests"].as_object().into_iter().flatten() {
                if request["method"] != "elicitation/create" {
                    let method = &request["method"];
                    return Err(Failure::Refused(format!(
                        "it needs {method}, which is not supported"
                    )));
                }
                let answer = self.responder.elicit(&request["params"], Some(context.clone())).await;
                answers.insert(key.clone(), answer);
            }
            if let Some(params) = params.as_object_mut() {
                params.retain(|key, _| key != "requestState" && key != "inputResponses");
            }
            if let Some(state) = result.get("requestState") {
                params["requestState"] = state.clone();
            } else if answers.is_empty() {
                return Err(Failure::Refused("it asked for input, but named none".into()));
            }
            if answers.is_empty() {
                time::sleep(PAUSE_BETWEEN_ROUNDS).await;
            } else {
                params["inputResponses"] = answers.into();
            }
        }
        Err(Failure::Refused(format!("it still asked for input after {MAX_ROUNDS} rounds")))
    }

    async fn request(
        &self,
        method: &str,
        params: Value,
        progress_token: Option<&ProgressToken>,
    ) -> Result<Value, Failure> {
        let unreadable = |cause: serde_json::Error| Failure::Lost(cause.to_string());
        let request = json!({"method": method, "params": params});
        let mut request: ClientRequest = serde_json::from_value(request).map_err(unreadable)?;
        if let Some(token) = progress_token {
            request.extensions_mut().insert(token.clone());
        }
        let exchange = async {
            let options = PeerRequestOptions::no_options();
            let handle = self.peer.send_cancellable_request(request, options).await?;
            let mut unanswered = CancelOnDrop(&self.peer, Some(handle.id.clone()));
            let result = handle.await_response().await;
            unanswered.1 = None;
            result
        };
        match exchange.await {
            Ok(result) => serde_json::to_value(result).map_err(unreadable),
            Err(ServiceError::McpError(error)) if error.code == repair::UNREADABLE => {
                Err(Failure::Lost(error.message.into()))
            }
            Err(ServiceError::McpError(error)) => {
                Err(Failure::Refused(format!("{} (error {})", error.message, error.code.0)))
            }
            Err(ServiceError::TransportClosed) => {
                let explanation = explanation(self.process.as_deref()).await;
                Err(Failure::Lost(format!("the connection closed{explanation}")))
            }
            Err(ServiceError::ResponseTooLarge { max_line_length }) => Err(Failure::Lost(format!(
                "its answer is larger than {} MiB",
                max_line_length >> 20
            ))),
            Err(error) => {
                check_authorized(error.auth_challenge())?;
                Err(Failure::Lost(root_cause(&error)))
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(listener) = locked(&self.listener).take() {
            listener.abort();
        }
    }
}

/// Tells the server that nobody waits for a request any more.
struct CancelOnDrop<'a>(&'a Peer<RoleClient>, Option<RequestId>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let (Some(id), Ok(runtime)) = (self.1.take(), Handle::try_current()) {
            let peer = self.0.clone();
            let notice = CancelledNotificationParam::new(Some(id), None);
            runtime.spawn(async move { peer.notify_cancelled(notice).await });
        }
    }
}

async fn explanation(process: Option<&Process>) -> String {
    match process {
        Some(process) => process.explanation().await,
        None => String::new(),
    }
}
