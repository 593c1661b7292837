//! Signing in to MCP servers: the link, the page that the browser comes back to, and the tokens.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use agentkit::{
    Error, ErrorKind, Result, async_trait,
    tools::{Mcp, McpOAuth, McpServer, SignInLink, TokenStore, state_folder},
};
use axum::{Router, http::StatusCode, http::Uri, routing::get};
use tempfile::NamedTempFile;
use tokio::{net::TcpListener, task::spawn_blocking};

use crate::{
    memory,
    terminal::{Style, can_ask, notice, warn},
};

const TOKEN_FILE: &str = "mcp-tokens.json";

/// It opens a port, so it is made only for a run that has servers.
static OAUTH: LazyLock<Option<McpOAuth>> = LazyLock::new(|| {
    listen().inspect_err(|cause| warn(format!("MCP servers cannot be signed in to: {cause}"))).ok()
});
/// The servers that a browser may come back for, by their descriptions. These are never started.
static SERVERS: Mutex<BTreeMap<String, Mcp>> = Mutex::new(BTreeMap::new());

fn servers() -> MutexGuard<'static, BTreeMap<String, Mcp>> {
    SERVERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets the user sign in to `server`, if it asks for that.
pub(crate) fn enable(server: McpServer) -> McpServer {
    let server = OAUTH.iter().cloned().fold(server, McpServer::oauth);
    servers().insert(server.to_string(), Mcp::new([server.clone()]));
    server
}

/// `/sign-in`. It takes a server's name, or the address at which a browser on another machine ended.
pub(crate) async fn start(mcp: &Mcp, argument: &str) -> Result<()> {
    if argument.starts_with("http://") {
        let server = mcp.finish_sign_in(argument).await?;
        notice(Style::Dim, &format!("Signed in to `{server}`."));
    } else {
        print_link(argument, &mcp.sign_in_link(argument).await?);
    }
    Ok(())
}

/// `/sign-out`.
pub(crate) async fn end(mcp: &Mcp, server: &str) -> Result<()> {
    mcp.sign_out(server).await?;
    notice(Style::Dim, &format!("Signed out of `{server}`."));
    Ok(())
}

fn listen() -> io::Result<McpOAuth> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let redirect_url = format!("http://{}/callback", listener.local_addr()?);
    let page = Router::new().route("/callback", get(callback));
    tokio::spawn(axum::serve(TcpListener::from_std(listener)?, page).into_future());
    Ok(McpOAuth::new(redirect_url, TokenFile, show).client_name("agentkit chat"))
}

async fn show(link: SignInLink) -> Result<()> {
    if !can_ask() {
        let server = link.server;
        let cure = format!("run chat in a terminal, and type `/sign-in {server}`");
        warn(format!("the MCP server `{server}` needs a sign-in: {cure}"));
        return Err(Error::new(ErrorKind::Auth, format!("the user must first {cure}")));
    }
    print_link(&link.server, &link.url);
    Ok(())
}

fn print_link(server: &str, url: &str) {
    notice(Style::Bold, &format!("To sign in to the MCP server `{server}`, open this link:"));
    notice(Style::Plain, url);
}

async fn callback(uri: Uri) -> (StatusCode, String) {
    let servers: Vec<_> = servers().values().cloned().collect();
    let mut refusal = String::new();
    for mcp in servers {
        match mcp.finish_sign_in(&uri.to_string()).await {
            Ok(server) => {
                return (StatusCode::OK, format!("Signed in to {server}. Go back to chat."));
            }
            // The link may be another server's.
            Err(error) if error.kind() == ErrorKind::InvalidRequest => refusal = error.to_string(),
            Err(error) => return (StatusCode::BAD_REQUEST, error.to_string()),
        }
    }
    (StatusCode::BAD_REQUEST, refusal)
}

/// One JSON object in chat's private folder, which commands and the file tools cannot read.
struct TokenFile;

#[async_trait]
impl TokenStore for TokenFile {
    async fn load(&self, key: &str) -> Result<Option<String>> {
        // A server that needs no sign-in must also work without a home folder.
        let Ok(folder) = state_folder() else { return Ok(None) };
        Ok(with_file(&folder, read).await?.remove(key))
    }

    async fn save(&self, key: &str, value: Option<&str>) -> Result<()> {
        let (key, value) = (key.to_owned(), value.map(str::to_owned));
        with_file(&memory::folder()?, move |path| {
            // Another chat may be changing another key.
            let lock = File::create(path.with_extension("lock"))?;
            lock.lock()?;
            let mut tokens = read(path)?;
            match value {
                Some(value) => tokens.insert(key, value),
                None => tokens.remove(&key),
            };
            // A temporary file is made for its user alone.
            let mut file = NamedTempFile::new_in(path.with_file_name(""))?;
            file.write_all(&serde_json::to_vec(&tokens)?)?;
            file.as_file().sync_all()?;
            Ok(file.persist(path).map(drop)?)
        })
        .await
    }
}

async fn with_file<T: Send + 'static>(
    folder: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let path = folder.join(TOKEN_FILE);
    let name = path.display().to_string();
    let outcome = spawn_blocking(move || work(&path)).await.unwrap_or_else(|e| Err(e.into()));
    outcome.map_err(|cause| Error::new(ErrorKind::Store, format!("cannot use `{name}`: {cause}")))
}

fn read(path: &Path) -> io::Result<BTreeMap<String, String>> {
    match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(BTreeMap::new()),
        // The parser's own message could quote a token.
        bytes => serde_json::from_slice(&bytes?)
            .map_err(|_| io::Error::other("it is damaged; delete it, and sign in again")),
    }
}
