//! Signing in to MCP servers.
//!
//! `protocol` talks to the authorisation server, through rmcp. An `OAuthAccount` decides when, and
//! keeps all that it knows in the application's store, so any process can take the next step.

mod account;
mod protocol;
mod records;

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, Weak},
};

use agentkit_core::{Result, ToolContext, async_trait};
use futures::{FutureExt, future::BoxFuture};
use tokio::sync::Notify;

pub(super) use self::account::{OAuthAccount, finish};

/// Where [`McpOAuth`] keeps tokens, and sign-ins that are under way.
///
/// A key names an owner and a server. **A value holds secrets.** The store is read before each
/// request to the server, so processes that share it see each other's sign-ins.
#[async_trait]
pub trait TokenStore: Send + Sync + 'static {
    /// The value that was last saved under `key`, if any.
    async fn load(&self, key: &str) -> Result<Option<String>>;

    /// Replaces the value under `key`, or removes it if `value` is `None`.
    async fn save(&self, key: &str, value: Option<&str>) -> Result<()>;
}

/// A link that the user must open before a call can go on.
#[derive(Clone)]
#[non_exhaustive]
pub struct SignInLink {
    /// The server's name.
    pub server: String,
    /// The page at which to sign in. It is on HTTPS, unless it and the server are on loopback.
    pub url: String,
    /// The call that waits, with its owners and its session.
    pub context: ToolContext,
}

/// How owners sign in to MCP servers, for [`McpServer::oauth`](crate::McpServer::oauth). One value
/// serves any number of servers and owners.
#[derive(Clone)]
pub struct McpOAuth {
    redirect_url: String,
    store: Arc<dyn TokenStore>,
    show: Arc<dyn Fn(SignInLink) -> BoxFuture<'static, Result<()>> + Send + Sync>,
    client_name: String,
    client_metadata_url: Option<String>,
    /// By the issuer at which each is registered.
    clients: HashMap<String, RegisteredClient>,
    allows_private_addresses: bool,
    shared: Arc<Shared>,
}

#[derive(Clone)]
struct RegisteredClient {
    id: String,
    secret: Option<String>,
}

#[derive(Default)]
struct Shared {
    /// The locks of the accounts that are being changed, by their keys.
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// Spares the calls that wait in this process the time until their next look at the store.
    on_finish: Notify,
}

impl McpOAuth {
    /// After a sign-in the browser goes to `redirect_url`, where you must call
    /// [`Mcp::finish_sign_in`](crate::Mcp::finish_sign_in).
    ///
    /// `show` is called when a call needs a sign-in. Once it has returned, the call waits for as
    /// long as the link is valid. If there is nobody to ask, return an error, which the model gets.
    pub fn new<F>(
        redirect_url: impl Into<String>,
        store: impl TokenStore,
        show: impl Fn(SignInLink) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Self {
            redirect_url: redirect_url.into(),
            store: Arc::new(store),
            show: Arc::new(move |link| show(link).boxed()),
            client_name: "agentkit".into(),
            client_metadata_url: None,
            clients: HashMap::new(),
            allows_private_addresses: false,
            shared: Arc::default(),
        }
    }

    /// The name under which your application registers, and which the user is shown.
    #[must_use]
    pub fn client_name(self, name: impl Into<String>) -> Self {
        Self { client_name: name.into(), ..self }
    }

    /// The HTTPS address of your client ID metadata document. It takes the place of a registration
    /// wherever the authorisation server supports that.
    #[must_use]
    pub fn client_metadata_url(self, url: impl Into<String>) -> Self {
        Self { client_metadata_url: Some(url.into()), ..self }
    }

    /// A client that you have registered at the authorisation server `issuer`, such as
    /// `https://github.com/login/oauth`. No other server gets its id or its secret.
    #[must_use]
    pub fn client(mut self, issuer: &str, id: impl Into<String>, secret: Option<&str>) -> Self {
        let client = RegisteredClient { id: id.into(), secret: secret.map(Into::into) };
        self.clients.insert(issuer.trim_end_matches('/').into(), client);
        self
    }

    /// Lets a server's metadata lead to hosts with private addresses, as in a company's network.
    /// By default only a server whose own URL has such an address can do that.
    #[must_use]
    pub fn allow_private_addresses(self) -> Self {
        Self { allows_private_addresses: true, ..self }
    }
}

impl fmt::Debug for McpOAuth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpOAuth").field("client_name", &self.client_name).finish_non_exhaustive()
    }
}

/// Leaves out the link, with which anyone could sign this owner in to an account of their own.
impl fmt::Debug for SignInLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignInLink").field("server", &self.server).finish_non_exhaustive()
    }
}
