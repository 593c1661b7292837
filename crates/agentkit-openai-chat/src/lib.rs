//! The Chat Completions provider for agentkit, an SDK for LLM agents. It calls OpenAI, or one of
//! the many servers that speak this protocol, such as vLLM, llama.cpp and Ollama.
//!
//! ```
//! use agentkit_core::{Agent, Result};
//! use agentkit_openai_chat::{OpenAiChat, Server};
//!
//! async fn ask(question: &str) -> Result<String> {
//!     let local = OpenAiChat::builder()
//!         .base_url("http://127.0.0.1:9000")
//!         .server(Server::vllm())
//!         .model("Qwen/Qwen3-8B")
//!         .build()?;
//!     let agent = Agent::builder().provider(local).build()?;
//!     Ok(agent.stream(question).finish().await?.text)
//! }
//! ```
//!
//! [`Server`] describes what a server accepts. [`Host`] has the address and the environment
//! variables of each known service. The `agentkit` crate re-exports this crate as
//! `agentkit::openai_chat`.
//!
//! To send fields that agentkit has no option for, use `QueryOptions::vendor` with the name
//! `openai-chat`. Its `tools` are added to the agent's, and any other field goes into the request.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `batch` | Lets `agentkit_core::Batch` send this provider's calls through the batch API |

#[cfg(feature = "batch")]
mod batch;
mod decode;
mod host;
mod messages;
mod options;
mod request;
mod server;

use agentkit_core::{
    Environment, Provider, Result,
    http::{ApiKey, Endpoint, HttpOptions},
    kit::{ModelIds, Settings},
    provider::{ProviderInfo, ProviderStream, Request},
};
use agentkit_openai::kit as openai;

use crate::request::Completions;
pub use crate::{host::Host, server::Server};

const NAME: &str = "openai-chat";
const DEFAULT_MODEL: &str = "gpt-6.1-terra";

/// A thinking block's native slot names the `field` that its text came in, and holds the
/// `reasoning_details`. A call's holds its `extra_content`, and a text's its `annotations`.
const BLOCK_FORMAT: &str = "openai-chat.block";
/// Marks a reply before which the server refused a signature, so that none is sent again.
const RESTART_FORMAT: &str = "openai-chat.restart";

/// The provider named `openai-chat`. Clones share their connections.
#[derive(Clone, Debug)]
pub struct OpenAiChat {
    endpoint: Endpoint,
    model: Option<String>,
    ids: ModelIds,
    #[cfg_attr(not(feature = "batch"), expect(dead_code))]
    host: Option<Host>,
    /// Whether the server is a known service, whose ids tell their models.
    is_service: bool,
    span_name: &'static str,
    context_window: Option<u64>,
}

impl OpenAiChat {
    /// A builder that reads no environment variable unless it is given an environment.
    pub fn builder() -> OpenAiChatBuilder {
        OpenAiChatBuilder { settings: Settings::default(), server: None, host: None }
    }

    /// A provider set up from this process's variables; see [`OpenAiChatBuilder::environment`].
    ///
    /// # Errors
    /// As [`OpenAiChatBuilder::build`].
    pub fn from_env() -> Result<Self> {
        Self::builder().environment(Environment::from_process()).build()
    }
}

impl Provider for OpenAiChat {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let model = model.or(self.model.as_deref());
        let mut info = openai::describe(NAME, model, &self.ids, self.context_window);
        if let Some(model) = model.filter(|_| self.is_service) {
            host::describe(self.ids.vendor_id(model), &mut info);
        }
        info.span_name = Some(self.span_name.into());
        info
    }

    fn generate(&self, request: Request) -> ProviderStream {
        self.endpoint.call(request)
    }

    #[cfg(feature = "batch")]
    fn batch_api(&self) -> Result<agentkit_core::kit::batch::BatchApi> {
        batch::api(self)
    }
}

/// Sets up an [`OpenAiChat`].
#[derive(Clone, Debug)]
#[must_use]
pub struct OpenAiChatBuilder {
    settings: Settings,
    server: Option<Server>,
    host: Option<Host>,
}

impl OpenAiChatBuilder {
    /// Sets the key, which is sent as a bearer token unless the [`Server`] names another header.
    pub fn api_key(mut self, key: impl Into<ApiKey>) -> Self {
        self.settings.api_key = Some(key.into());
        self
    }

    /// Sets another server than OpenAI's, which needs no key. Requests go to `/chat/completions`
    /// under this URL. A bare host gets the server's usual path first, which is `/v1` for most.
    pub fn base_url(mut self, url: impl Into<String>) -> Self {
        self.settings.base_url = Some(url.into());
        self
    }

    /// Sets the model for requests that name none. By default it is `gpt-6.1-terra` at OpenAI,
    /// and `default` for llama.cpp and for an unknown server on this machine, which usually has
    /// only one. Elsewhere there is no default.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.settings.model = Some(model.into());
        self
    }

    /// Reaches a known service, with that host's variables and rules. A base URL that is a bare
    /// `http://host:port` then replaces only the origin.
    pub fn host(mut self, host: Host) -> Self {
        self.host = Some(host);
        self
    }

    /// Sets the context window that is reported for every model, in tokens.
    pub fn context_window(mut self, tokens: u64) -> Self {
        self.settings.context_window = Some(tokens);
        self
    }

    /// Sets headers, proxy, retries and limits.
    pub fn http(mut self, options: HttpOptions) -> Self {
        self.settings.http = Some(options);
        self
    }

    /// Fills what is left unset from `AGENTKIT_API_KEY` or else `OPENAI_API_KEY`,
    /// `AGENTKIT_BASE_URL` or else `OPENAI_BASE_URL`, and `AGENTKIT_MODEL`. `OPENAI_ORG_ID`,
    /// `OPENAI_PROJECT_ID` and `OPENAI_CUSTOM_HEADERS` become headers.
    pub fn environment(mut self, environment: Environment) -> Self {
        self.settings.environment = environment;
        self
    }

    /// Says how the server differs from others. By default this is chosen from the base URL.
    pub fn server(mut self, server: Server) -> Self {
        self.server = Some(server);
        self
    }

    /// Makes the provider. It sends nothing yet.
    ///
    /// # Errors
    /// `Config` if OpenAI's or the host's own server has no key, or a setting is not valid.
    pub fn build(self) -> Result<OpenAiChat> {
        let Self { mut settings, server, host } = self;
        let base = match host {
            Some(host) => host.resolve(&mut settings)?,
            None => openai::resolve(&mut settings)?,
        };
        let server = server.or(host.map(Host::server)).or_else(|| Server::recognize(&base));
        let table = server.clone().unwrap_or_default();
        let url = match base.path() {
            "" => base.join(table.path).join("/chat/completions"),
            path if path.ends_with("/chat/completions") => base.clone(),
            _ => base.join("/chat/completions"),
        };
        let local = server.is_none() && base.is_loopback();
        let default_model = table.default_model.or(local.then_some(server::ANY_MODEL));
        let auth = settings.api_key.take().map(|key| (&*table.key_header, key));
        if table.cuts_prompts {
            settings.expect_cut_prompts();
        }
        // A service has its own rules for the models that it passes on.
        let is_service = host.is_some() || table.is_service;
        let ids = if is_service { ModelIds::default() } else { ModelIds::new(&settings, false) };
        let protocol =
            Completions { host: base.host(), server, ids, breakpoints: openai::breakpoints() };
        Ok(OpenAiChat {
            endpoint: Endpoint::new(url, auth, settings.http(), protocol)?,
            ids: ModelIds::new(&settings, is_service),
            host,
            is_service,
            model: settings.model.or(default_model.map(str::to_owned)),
            span_name: table.span_name.or(openai::span_name(&base.host())).unwrap_or("openai"),
            context_window: settings.context_window,
        })
    }
}

/// The stream decoder, for fuzzing.
#[cfg(fuzzing)]
#[doc(hidden)]
pub fn decoder() -> impl agentkit_core::http::Decoder {
    decode::Reply::new(agentkit_core::Origin::new(NAME, openai::HOST, DEFAULT_MODEL), false)
}
