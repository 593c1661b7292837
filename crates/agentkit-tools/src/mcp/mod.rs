//! The client for Model Context Protocol servers.
//!
//! [`McpServer`] says how to reach a server. A `Client` keeps a `Connection` to it, replaces that
//! when it breaks, and holds the tools that the hook offers.

mod arguments;
mod client;
mod config;
mod connection;
mod content;
mod draft;
mod elicitation;
mod http;
mod inbox;
mod process;
mod repair;
mod schema;
mod server;
mod tool;
mod variables;

use std::{fmt, path::Path, sync::Arc};

use agentkit_core::{
    Result, Tool, async_trait,
    hook::{Hook, ModelStep, ToolOffer, TurnContext},
};
use futures::future::join_all;

use self::client::Client;
pub use self::{
    elicitation::{Elicitation, ElicitationAnswer},
    server::McpServer,
};

/// A hook that offers the tools of MCP servers, named `mcp__SERVER__TOOL`.
///
/// ```no_run
/// # fn main() -> agentkit_core::Result<()> {
/// let mcp = agentkit_tools::Mcp::load(".mcp.json")?;
/// let builder = agentkit_core::Agent::builder().hook(mcp);
/// # Ok(()) }
/// ```
///
/// The servers start with the first turn, or with [`start`](Self::start). One that fails leaves
/// the others working; it is logged with `tracing` and shown by [`status`](Self::status). Clones
/// share the servers, which end when the last clone is dropped, or when this process ends.
#[derive(Clone)]
pub struct Mcp(Arc<Clients>);

struct Clients(Vec<Arc<Client>>);

/// How a server is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct McpStatus {
    /// The server's name.
    pub name: String,
    /// Whether it can be called.
    pub state: McpState,
    /// The names under which its tools are offered.
    pub tools: Vec<String>,
    /// What its config file has that is not applied.
    pub warnings: Vec<String>,
}

/// The state of the connection to a server.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum McpState {
    /// It has not been started, or was closed.
    Stopped,
    /// It is being started or reached.
    Starting,
    /// It has listed its tools.
    Connected,
    /// It could not start, or the connection was lost, for this reason.
    Failed(String),
    /// Its config file, or the project's settings, turn it off.
    Disabled,
}

impl Mcp {
    /// The servers of a config file such as `.mcp.json`. None is started yet.
    ///
    /// A config file runs the programs that it names, so load only one that the user trusts.
    ///
    /// # Errors
    /// As [`McpServer::load`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::new(McpServer::load(path)?))
    }

    /// These servers, of which none is started yet. Of two with one name, the later is used.
    pub fn new(servers: impl IntoIterator<Item = McpServer>) -> Self {
        let mut unique = Vec::<McpServer>::new();
        for server in servers {
            unique.retain(|earlier| earlier.name != server.name);
            unique.push(server);
        }
        Self(Arc::new(Clients(unique.into_iter().map(Client::new).collect())))
    }

    /// Starts the servers that are not running, all at once, and waits until each is connected
    /// or has failed.
    pub async fn start(&self) -> Vec<McpStatus> {
        join_all(self.clients().map(Client::start)).await;
        self.status()
    }

    /// The state of each server.
    pub fn status(&self) -> Vec<McpStatus> {
        self.clients().map(|client| client.status()).collect()
    }

    /// The tools that the servers listed last, for calling them without an agent. They work as
    /// long as this value or a clone exists.
    pub fn tools(&self) -> Vec<Arc<dyn Tool>> {
        self.clients().flat_map(|client| client.tools()).collect()
    }

    /// Ends the servers, and waits for up to 5 seconds until they have ended. Unlike a drop, this
    /// gives a program time to exit by itself. A later turn starts them again.
    pub async fn close(&self) {
        join_all(self.clients().map(|client| client.close())).await;
    }

    fn clients(&self) -> impl Iterator<Item = &Arc<Client>> {
        self.0.0.iter()
    }
}

#[async_trait]
impl Hook for Mcp {
    async fn tools(&self, offer: &mut ToolOffer, _: &TurnContext) -> Result<()> {
        // A turn that resumes with open calls comes here without `before_model`.
        join_all(self.clients().map(Client::prepare_step)).await;
        for tool in Mcp::tools(self) {
            offer.add(tool);
        }
        Ok(())
    }

    async fn before_model(&self, step: &mut ModelStep, _: &TurnContext) -> Result<()> {
        join_all(self.clients().map(Client::prepare_step)).await;
        for instructions in self.clients().filter_map(|client| client.instructions()) {
            step.add_instructions(instructions);
        }
        Ok(())
    }
}

/// A server that is still starting is held by its task, so it has to be stopped here.
impl Drop for Clients {
    fn drop(&mut self) {
        for client in &self.0 {
            client.disconnect();
        }
    }
}

impl fmt::Debug for Mcp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mcp").field(&self.status()).finish()
    }
}

impl fmt::Display for McpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => f.write_str("stopped"),
            Self::Starting => f.write_str("starting"),
            Self::Connected => f.write_str("connected"),
            Self::Failed(reason) => write!(f, "failed: {reason}"),
            Self::Disabled => f.write_str("disabled"),
        }
    }
}
