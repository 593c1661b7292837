//! The Agent Client Protocol, version 1, by which editors such as Zed and those of JetBrains run an
//! agent as their child process. It needs the feature `acp`.
//!
//! ```no_run
//! use agentkit::{Agent, Decision, Result, tools::Mcp, ui::acp};
//!
//! #[tokio::main]
//! async fn main() -> Result<()> {
//!     acp::serve(|project| async move {
//!         let agent = Agent::builder().hook(Mcp::new(project.mcp_servers));
//!         agent.approver(|_| async { Decision::AskUser }).build()
//!     })
//!     .await
//! }
//! ```

mod chat;
mod content;
#[cfg(all(test, feature = "testing"))]
mod tests;
mod updates;

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use agent_client_protocol::{
    self as protocol, ConnectTo, Lines, on_receive_notification, on_receive_request,
    schema::ProtocolVersion,
    v1::{Responder, schema},
};
use futures::{FutureExt, SinkExt, TryStreamExt, future::BoxFuture};
use tokio_util::codec::{FramedRead, FramedWrite, LinesCodec};

use self::chat::Chat;
use super::failure::invalid;
use crate::{Agent, Error, ErrorKind, QueryOptions, Result, tools::McpServer};

const MAX_MESSAGE_BYTES: usize = 64 << 20;
const MAX_OPEN_SESSIONS: usize = 256;

type Editor = protocol::v1::ConnectionTo<protocol::Client>;
type Open = dyn Fn(Project) -> BoxFuture<'static, Result<Agent>> + Send + Sync;

/// What an editor says about a session that it opens.
#[derive(Debug)]
#[non_exhaustive]
pub struct Project {
    /// The absolute path of the folder to work in.
    pub root: PathBuf,
    /// The servers that the user has set up in the editor, not yet started.
    pub mcp_servers: Vec<McpServer>,
}

/// Serves an editor on standard input and output, until it closes them. Print nothing else there.
///
/// `open` builds the agent for each session that the editor creates or loads, and its error is shown
/// to the user. To load a session, the agents need one id and one store. The agent is dropped when
/// its session is closed.
///
/// A call that gets [`Decision::AskUser`](crate::Decision::AskUser) becomes a permission request.
///
/// # Errors
/// `Transport` if the connection fails, or a message is over 64 MiB.
pub async fn serve<F>(open: impl Fn(Project) -> F + Send + Sync + 'static) -> Result<()>
where
    F: Future<Output = Result<Agent>> + Send + 'static,
{
    let codec = LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES);
    let incoming = FramedRead::new(tokio::io::stdin(), codec.clone()).map_err(io::Error::other);
    let outgoing = FramedWrite::new(tokio::io::stdout(), codec);
    let outgoing = SinkExt::<String>::sink_map_err(outgoing, io::Error::other);
    Server::new(move |project| open(project).boxed()).run(Lines::new(outgoing, incoming)).await
}

struct Server {
    open: Box<Open>,
    chats: Mutex<HashMap<schema::SessionId, Arc<Chat>>>,
}

impl Server {
    fn new(
        open: impl Fn(Project) -> BoxFuture<'static, Result<Agent>> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { open: Box::new(open), chats: Mutex::default() })
    }

    async fn run(
        self: Arc<Self>,
        transport: impl ConnectTo<protocol::Agent> + 'static,
    ) -> Result<()> {
        let connection = protocol::Agent
            .v1()
            .on_receive_request(
                async |_: schema::InitializeRequest, responder, _| {
                    responder.respond(capabilities())
                },
                on_receive_request!(),
            )
            .on_receive_request(
                async |request: schema::NewSessionRequest, responder, editor| {
                    respond(&editor, responder, self.clone().create(request))
                },
                on_receive_request!(),
            )
            .on_receive_request(
                async |request: schema::LoadSessionRequest, responder, editor| {
                    respond(&editor, responder, self.clone().load(request, editor.clone()))
                },
                on_receive_request!(),
            )
            .on_receive_request(
                async |request: schema::PromptRequest, responder, editor| {
                    // The turn is claimed before the next message is read, which may cancel it.
                    let chat = self.chat(&request.session_id);
                    let turn = chat.and_then(|chat| chat.prompt(request.prompt, editor.clone()));
                    let response = async { Ok(schema::PromptResponse::new(turn?.await?)) };
                    respond(&editor, responder, response)
                },
                on_receive_request!(),
            )
            .on_receive_request(
                async |request: schema::CloseSessionRequest, responder, editor| {
                    respond(&editor, responder, self.clone().close(request))
                },
                on_receive_request!(),
            )
            .on_receive_notification(
                async |cancel: schema::CancelNotification, _| {
                    self.chat(&cancel.session_id).iter().for_each(|chat| chat.cancel());
                    Ok(())
                },
                on_receive_notification!(),
            );
        let outcome = connection.connect_to(transport).await;
        let chats = std::mem::take(&mut *self.chats());
        futures::future::join_all(chats.values().map(|chat| chat.close())).await;
        outcome.map_err(connection_failed)
    }

    async fn create(
        self: Arc<Self>,
        request: schema::NewSessionRequest,
    ) -> Result<schema::NewSessionResponse> {
        let agent = self.agent(&request.cwd, request.mcp_servers).await?;
        let session = agent.create_session(QueryOptions::new()).await?;
        let id = schema::SessionId::from(session.id().to_owned());
        self.chats().insert(id.clone(), Chat::new(session, request.cwd));
        Ok(schema::NewSessionResponse::new(id))
    }

    async fn load(
        self: Arc<Self>,
        request: schema::LoadSessionRequest,
        editor: Editor,
    ) -> Result<schema::LoadSessionResponse> {
        let agent = self.agent(&request.cwd, request.mcp_servers).await?;
        let chat = Chat::new(agent.resume_session(&request.session_id.0).await?, request.cwd);
        let replaced = self.chats().insert(request.session_id, chat.clone());
        if let Some(replaced) = replaced {
            replaced.close().await;
        }
        chat.replay(editor).await.map(|()| schema::LoadSessionResponse::new())
    }

    async fn close(
        self: Arc<Self>,
        request: schema::CloseSessionRequest,
    ) -> Result<schema::CloseSessionResponse> {
        let chat = self.chat(&request.session_id)?;
        self.chats().remove(&request.session_id);
        chat.close().await;
        Ok(schema::CloseSessionResponse::new())
    }

    async fn agent(&self, root: &Path, servers: Vec<schema::McpServer>) -> Result<Agent> {
        if !root.is_absolute() {
            return Err(invalid(format!("`cwd` must be an absolute path, and is {root:?}")));
        }
        if self.chats().len() >= MAX_OPEN_SESSIONS {
            let message = format!("{MAX_OPEN_SESSIONS} sessions are open; close one first");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let mcp_servers =
            servers.into_iter().filter_map(|server| mcp_server(server, root)).collect();
        (self.open)(Project { root: root.into(), mcp_servers }).await
    }

    fn chat(&self, id: &schema::SessionId) -> Result<Arc<Chat>> {
        self.chats().get(id).cloned().ok_or_else(|| {
            Error::new(ErrorKind::SessionNotFound, format!("the session `{id}` is not open"))
        })
    }

    fn chats(&self) -> MutexGuard<'_, HashMap<schema::SessionId, Arc<Chat>>> {
        self.chats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn capabilities() -> schema::InitializeResponse {
    let sessions =
        schema::SessionCapabilities::new().close(schema::SessionCloseCapabilities::new());
    let capabilities = schema::AgentCapabilities::new()
        .load_session(true)
        .prompt_capabilities(schema::PromptCapabilities::new().image(true).embedded_context(true))
        .mcp_capabilities(schema::McpCapabilities::new().http(true))
        .session_capabilities(sessions);
    schema::InitializeResponse::new(ProtocolVersion::V1).agent_capabilities(capabilities)
}

/// A server of a transport that [`capabilities`] does not offer is left out, and costs only itself.
fn mcp_server(server: schema::McpServer, root: &Path) -> Option<McpServer> {
    match server {
        schema::McpServer::Stdio(given) => {
            let server = McpServer::stdio(given.name, given.command, given.args).current_dir(root);
            Some(given.env.into_iter().fold(server, |server, set| server.env(set.name, set.value)))
        }
        schema::McpServer::Http(given) => {
            let (server, headers) =
                (McpServer::http(given.name, given.url), given.headers.into_iter());
            Some(headers.fold(server, |server, header| server.header(header.name, header.value)))
        }
        _ => {
            tracing::warn!(target: "agentkit", "an MCP server that is neither stdio nor HTTP is left out");
            None
        }
    }
}

/// Answers a request on a task, so that the connection goes on reading, and its end cuts no turn's
/// ending short.
fn respond<T: protocol::JsonRpcResponse + Send>(
    editor: &Editor,
    responder: Responder<T>,
    response: impl Future<Output = Result<T>> + Send + 'static,
) -> protocol::Result<()> {
    let task = tokio::spawn(response);
    editor.spawn(async move {
        let response = task.await.map_err(protocol::Error::into_internal_error);
        responder.respond_with_result(response.and_then(|response| response.map_err(for_editor)))
    })
}

fn for_editor(error: Error) -> protocol::Error {
    let code = match error.kind() {
        ErrorKind::InvalidRequest => schema::ErrorCode::InvalidParams,
        ErrorKind::SessionNotFound => schema::ErrorCode::ResourceNotFound,
        _ => schema::ErrorCode::InternalError,
    };
    protocol::Error::new(i32::from(code), error.to_string())
}

fn connection_failed(error: protocol::Error) -> Error {
    Error::new(ErrorKind::Transport, format!("the connection to the editor failed: {error}"))
}
