//! The client for Model Context Protocol servers.
//!
//! [`McpServer`] says how to reach a server. A `Client` keeps a `Connection` to it, replaces that
//! when it breaks, and holds the tools that the hook offers. A server's `Pool` has one client, or
//! one for each owner if owners sign in to it.

mod account;
mod arguments;
mod client;
mod config;
mod connection;
mod content;
mod draft;
mod elicitation;
mod failure;
mod http;
mod inbox;
#[cfg(feature = "mcp-oauth")]
mod oauth;
mod pool;
mod process;
mod repair;
mod schema;
mod server;
mod sse;
mod tool;
mod variables;

use std::{fmt, path::Path, sync::Arc};

use agentkit_core::{
    Result, Tool, async_trait,
    hook::{Hook, ModelStep, ToolOffer, TurnContext},
};
use futures::future::join_all;

#[cfg(feature = "mcp-oauth")]
pub use self::oauth::{McpOAuth, SignInLink, TokenStore};
use self::{client::Client, pool::Pool};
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
pub struct Mcp {
    pools: Arc<Pools>,
    /// Whom the methods are about. As a hook it goes by the turn's owners instead.
    owners: Vec<String>,
}

struct Pools(Vec<Arc<Pool>>);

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
    /// It has asked the owner to sign in, or to grant a further scope.
    NeedsSignIn,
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
        let pools = Arc::new(Pools(unique.into_iter().map(Pool::new).collect()));
        Self { pools, owners: Vec::new() }
    }

    /// The same servers, with the status, tools and sign-ins that an agent has after
    /// [`for_owner`](agentkit_core::Agent::for_owner). A turn or a call always uses the sign-in of
    /// its own owner, whichever value was given to the agent.
    #[cfg(feature = "mcp-oauth")]
    #[must_use]
    pub fn for_owner(&self, owner: &str) -> Self {
        let mut mcp = self.clone();
        mcp.owners.push(owner.into());
        mcp
    }

    /// Starts the servers that are not running, all at once, and waits until each is connected
    /// or has failed.
    pub async fn start(&self) -> Vec<McpStatus> {
        join_all(self.clients(&self.owners).iter().map(Client::start)).await;
        self.status()
    }

    /// The state of each server.
    pub fn status(&self) -> Vec<McpStatus> {
        self.clients(&self.owners).iter().map(|client| client.status()).collect()
    }

    /// The tools that the servers listed last, for calling them without an agent. They work as
    /// long as this value or a clone exists.
    pub fn tools(&self) -> Vec<Arc<dyn Tool>> {
        self.clients(&self.owners).iter().flat_map(|client| client.tools()).collect()
    }

    /// A link at which the owner can sign in to `server`, as for a "Connect" button. It is valid
    /// for 10 minutes, and leads back to [`finish_sign_in`](Self::finish_sign_in).
    ///
    /// # Errors
    /// `Config` if no server of this name has [`oauth`](McpServer::oauth). `Auth` if its
    /// authorisation server cannot be found or used. Any error of the token store.
    #[cfg(feature = "mcp-oauth")]
    pub async fn sign_in_link(&self, server: &str) -> Result<String> {
        let (pool, account) = self.account(server)?;
        let challenge = match pool.client(&self.owners).connection().await {
            Err(failure::Failure::Unauthorized(challenge)) => Some(challenge),
            _ => None,
        };
        account.link(challenge.as_deref()).await
    }

    /// Completes a sign-in, in any process that has the same token store. `callback` is the URL to
    /// which the browser came back, or only its path and query. Returns the server's name.
    ///
    /// Call it [for the owner](Self::for_owner) whose browser that is. It fails for a link that was
    /// made for anyone else, so nobody gains another's token by passing a link on.
    ///
    /// # Errors
    /// `InvalidRequest` if it answers no open link of this owner. `Auth` if the user or
    /// the authorisation server refused. Any error of the token store.
    #[cfg(feature = "mcp-oauth")]
    pub async fn finish_sign_in(&self, callback: &str) -> Result<String> {
        let servers = self.pools.0.iter().map(|pool| &*pool.server);
        oauth::finish(servers, &self.owners, callback).await
    }

    /// Removes the owner's tokens for `server` from the store, and closes their connection. The
    /// authorisation server is not told.
    ///
    /// # Errors
    /// `Config` if no server of this name has [`oauth`](McpServer::oauth). Any error of the store.
    #[cfg(feature = "mcp-oauth")]
    pub async fn sign_out(&self, server: &str) -> Result<()> {
        let (pool, account) = self.account(server)?;
        account.sign_out().await?;
        pool.client(&self.owners).close().await;
        Ok(())
    }

    #[cfg(feature = "mcp-oauth")]
    fn account(&self, server: &str) -> Result<(&Arc<Pool>, oauth::OAuthAccount)> {
        let pool = self.pools.0.iter().find(|pool| pool.server.name == server);
        let account = pool.and_then(|pool| oauth::OAuthAccount::new(&pool.server, &self.owners));
        pool.zip(account).ok_or_else(|| {
            let message = format!("there is no MCP server `{server}` that uses `oauth`");
            agentkit_core::Error::new(agentkit_core::ErrorKind::Config, message)
        })
    }

    /// Ends the servers, for all owners, and waits for up to 5 seconds until they have ended. Unlike
    /// a drop, this gives a program time to exit by itself. A later turn starts them again.
    pub async fn close(&self) {
        let clients: Vec<_> = self.pools.0.iter().flat_map(|pool| pool.clients()).collect();
        join_all(clients.iter().map(|client| client.close())).await;
    }

    fn clients(&self, owners: &[String]) -> Vec<Arc<Client>> {
        self.pools.0.iter().map(|pool| pool.client(owners)).collect()
    }

    async fn prepared_clients(&self, turn: &TurnContext) -> Vec<Arc<Client>> {
        let clients = self.clients(turn.owners());
        join_all(clients.iter().map(Client::prepare_step)).await;
        clients
    }
}

#[async_trait]
impl Hook for Mcp {
    async fn tools(&self, offer: &mut ToolOffer, turn: &TurnContext) -> Result<()> {
        // A turn that resumes with open calls comes here without `before_model`.
        for tool in self.prepared_clients(turn).await.iter().flat_map(|client| client.tools()) {
            offer.add(tool);
        }
        Ok(())
    }

    async fn before_model(&self, step: &mut ModelStep, turn: &TurnContext) -> Result<()> {
        let clients = self.prepared_clients(turn).await;
        for instructions in clients.iter().filter_map(|client| client.instructions()) {
            step.add_instructions(instructions);
        }
        Ok(())
    }
}

/// A server that is still starting is held by its task, so it has to be stopped here.
impl Drop for Pools {
    fn drop(&mut self) {
        for client in self.0.iter().flat_map(|pool| pool.clients()) {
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
            Self::NeedsSignIn => f.write_str("needs a sign-in"),
            Self::Failed(reason) => write!(f, "failed: {reason}"),
            Self::Disabled => f.write_str("disabled"),
        }
    }
}
