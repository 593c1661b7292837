//! How to reach one server.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use agentkit_core::Result;
use futures::{FutureExt, future::BoxFuture};

#[cfg(feature = "mcp-oauth")]
use super::McpOAuth;
use super::{Elicitation, ElicitationAnswer, config, elicitation::Handler};
use crate::workspace::{DEFAULT_MAX_OUTPUT, MIN_OUTPUT};

pub(super) type TokenSource = Arc<dyn Fn() -> BoxFuture<'static, Result<String>> + Send + Sync>;

/// A server to give to [`Mcp::new`](crate::Mcp::new): a program, or a URL.
///
/// `Display` shows what would be run or reached, for asking the user whether to trust it. For a
/// server from a file, that is as the file has it, so no variable's value is shown.
#[derive(Clone)]
pub struct McpServer {
    pub(super) name: String,
    pub(super) address: Address,
    pub(super) shown: String,
    pub(super) warnings: Vec<String>,
    pub(super) env: BTreeMap<OsString, OsString>,
    pub(super) current_dir: Option<PathBuf>,
    pub(super) headers: Vec<(String, String)>,
    pub(super) token: Option<TokenSource>,
    #[cfg(feature = "mcp-oauth")]
    pub(super) oauth: Option<McpOAuth>,
    pub(super) on_elicitation: Option<Handler>,
    pub(super) read_only: Vec<String>,
    pub(super) included: Option<Vec<String>>,
    pub(super) excluded: Vec<String>,
    pub(super) timeout: Duration,
    pub(super) start_timeout: Duration,
    pub(super) max_output: usize,
}

#[derive(Clone)]
pub(super) enum Address {
    Program(OsString, Vec<OsString>),
    Url(String),
    Disabled,
    /// Its entry in a config file cannot be used, for this reason.
    Unusable(String),
}

impl McpServer {
    /// A program that speaks MCP on its standard input and output.
    ///
    /// Of this process's variables it gets only `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and
    /// `USER`, or their like on Windows, and those that name proxies and certificates.
    pub fn stdio(
        name: impl Into<String>,
        program: impl Into<OsString>,
        args: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        let (program, args) = (program.into(), args.into_iter().map(Into::into).collect());
        let words = std::iter::once(&program).chain(&args).map(|word| word.to_string_lossy());
        let shown = words.collect::<Vec<_>>().join(" ");
        Self::new(name.into(), Address::Program(program, args), shown)
    }

    /// A server that speaks Streamable HTTP at `url`.
    pub fn http(name: impl Into<String>, url: impl Into<String>) -> Self {
        let url = url.into();
        Self::new(name.into(), Address::Url(url.clone()), url)
    }

    /// The servers of a config file, for changing them before use, or for joining several files.
    ///
    /// It reads the forms of Claude Code, Claude Desktop, Cursor, VS Code, Gemini CLI and Cline. A
    /// server whose entry is malformed, or needs an unset variable or the old SSE transport, is
    /// loaded, and fails to start with that reason. A server of a `.mcp.json` is disabled if the
    /// project's settings name it in `disabledMcpjsonServers`.
    ///
    /// # Errors
    /// [`Config`](agentkit_core::ErrorKind::Config), with the file and the cause, if the file or
    /// those settings cannot be read or are malformed.
    pub fn load(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        config::load(path.as_ref())
    }

    pub(super) fn new(name: String, address: Address, shown: String) -> Self {
        Self {
            name,
            address,
            shown,
            warnings: Vec::new(),
            env: BTreeMap::new(),
            current_dir: None,
            headers: Vec::new(),
            token: None,
            #[cfg(feature = "mcp-oauth")]
            oauth: None,
            on_elicitation: None,
            read_only: Vec::new(),
            included: None,
            excluded: Vec::new(),
            timeout: Duration::from_secs(300),
            start_timeout: Duration::from_secs(30),
            max_output: DEFAULT_MAX_OUTPUT,
        }
    }

    /// The server's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sets a variable for the program.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// The folder in which the program runs.
    #[must_use]
    pub fn current_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { current_dir: Some(folder.into()), ..self }
    }

    /// Sends a header with every HTTP request.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Asks `token` for a bearer token before every HTTP request, so it should keep a token until
    /// that expires. It replaces an `Authorization` header.
    #[must_use]
    pub fn token<F>(self, token: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String>> + Send + 'static,
    {
        Self { token: Some(Arc::new(move || token().boxed())), ..self }
    }

    /// Lets each owner sign in to the server, if it asks for that. Each then has a connection and a
    /// list of tools of their own.
    ///
    /// It does nothing for a program, or for a server with a [`token`](Self::token) or an
    /// `Authorization` header, so it can be given to all the servers of a config file.
    #[cfg(feature = "mcp-oauth")]
    #[must_use]
    pub fn oauth(self, oauth: McpOAuth) -> Self {
        Self { oauth: Some(oauth), ..self }
    }

    /// Lets the server ask the user to fill in a form during a call. The call's
    /// [`timeout`](Self::timeout) does not run meanwhile.
    #[must_use]
    pub fn on_elicitation<F>(
        self,
        handler: impl Fn(Elicitation) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ElicitationAnswer> + Send + 'static,
    {
        Self { on_elicitation: Some(Arc::new(move |form| handler(form).boxed())), ..self }
    }

    /// Declares that these tools, by the server's own names for them, have no side effects; `"*"`
    /// stands for all. Such calls run beside each other, and again after a crash. What a server
    /// says of its own tools is not believed.
    #[must_use]
    pub fn read_only(mut self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.read_only.extend(tools.into_iter().map(Into::into));
        self
    }

    /// How long a call may go without an answer or a progress report: 5 minutes unless set. The
    /// agent's `tool_timeout` limits the whole call.
    #[must_use]
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: limit, ..self }
    }

    /// How long the server may take to start and list its tools: 30 seconds unless set.
    #[must_use]
    pub fn start_timeout(self, limit: Duration) -> Self {
        Self { start_timeout: limit, ..self }
    }

    /// Limits the text of each result: 40,000 bytes unless set. Less than 2,000 counts as 2,000.
    #[must_use]
    pub fn max_output_bytes(self, limit: usize) -> Self {
        Self { max_output: limit.max(MIN_OUTPUT), ..self }
    }

    pub(super) fn offers(&self, tool: &str) -> bool {
        let names = |tools: &Vec<String>| tools.iter().any(|name| name == tool);
        self.included.as_ref().is_none_or(names) && !names(&self.excluded)
    }
}

/// Control characters are escaped, so that a config file cannot hide a part of its command.
impl fmt::Display for McpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        format!("{}: {}", self.name, self.shown).chars().try_for_each(|character| match character {
            '"' | '\'' | '\\' => write!(f, "{character}"),
            _ => write!(f, "{}", character.escape_debug()),
        })
    }
}

/// Shows the name only, since arguments, URLs and headers can hold keys.
impl fmt::Debug for McpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpServer").field("name", &self.name).finish_non_exhaustive()
    }
}
