//! Claude for agentkit, through Anthropic's Messages API or a server that speaks it.
//!
//! ```
//! use agentkit_claude::Claude;
//! use agentkit_core::Provider;
//!
//! let claude = Claude::builder().api_key("sk-ant-...").model("claude-opus-5-6").build()?;
//! assert_eq!(claude.describe(None).context_window, Some(1_000_000));
//! # Ok::<(), agentkit_core::Error>(())
//! ```
//!
//! Give the provider to an agent's builder. Vendor options go under the name `claude`: `tools` are
//! added to the agent's, `betas` go into the `anthropic-beta` header, and any other field goes into
//! the request.

mod decode;
mod images;
mod messages;
mod models;
mod options;
mod replay;
mod request;
mod tools;

use agentkit_core::{
    Environment, Provider, Result,
    http::{ApiKey, Endpoint, HttpOptions},
    provider::{ProviderInfo, ProviderStream, Request},
    wire::{Settings, Variables},
};

use crate::{models::Model, request::Messages};

const NAME: &str = "claude";
const DEFAULT_MODEL: &str = "claude-sonnet-5-6";
const DEFAULT_VERSION: &str = "2023-06-01";
const ANTHROPIC: Variables = Variables {
    api_key: "ANTHROPIC_API_KEY",
    base_url: "ANTHROPIC_BASE_URL",
    host: "api.anthropic.com",
};

/// The provider named `claude`. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Claude {
    endpoint: Endpoint,
    model: String,
    context_window: Option<u64>,
}

impl Claude {
    /// A builder that reads no environment variable unless it is given an environment.
    pub fn builder() -> ClaudeBuilder {
        ClaudeBuilder {
            settings: Settings::default(),
            version: DEFAULT_VERSION.into(),
            betas: Vec::new(),
            prompt_caching: true,
        }
    }

    /// A provider set up from this process's variables; see [`ClaudeBuilder::environment`].
    ///
    /// # Errors
    /// As [`ClaudeBuilder::build`].
    pub fn from_env() -> Result<Self> {
        Self::builder().environment(Environment::from_process()).build()
    }
}

impl Provider for Claude {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let model = model.unwrap_or(&self.model);
        let known = Model::find(model);
        let mut info = ProviderInfo::new(NAME, Some(model));
        info.span_name = Some("anthropic".into());
        info.context_window = self.context_window.or(known.map(|known| known.context_window));
        info.max_output_tokens = Some(models::default_max_tokens(known));
        info
    }

    fn generate(&self, request: Request) -> ProviderStream {
        self.endpoint.call(request)
    }
}

/// Sets up a [`Claude`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClaudeBuilder {
    settings: Settings,
    version: String,
    betas: Vec<String>,
    prompt_caching: bool,
}

impl ClaudeBuilder {
    /// Sets the key, which is sent as `x-api-key`.
    pub fn api_key(mut self, key: impl Into<ApiKey>) -> Self {
        self.settings.api_key = Some(key.into());
        self
    }

    /// Sets another server than Anthropic's, with or without a final `/v1`. It needs no key.
    pub fn base_url(mut self, url: impl Into<String>) -> Self {
        self.settings.base_url = Some(url.into());
        self
    }

    /// Sets the model for requests that name none. By default `claude-sonnet-5-6`.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.settings.model = Some(model.into());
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

    /// Fills what is left unset from `AGENTKIT_API_KEY` or else `ANTHROPIC_API_KEY`,
    /// `AGENTKIT_BASE_URL` or else `ANTHROPIC_BASE_URL`, and `AGENTKIT_MODEL`.
    pub fn environment(mut self, environment: Environment) -> Self {
        self.settings.environment = environment;
        self
    }

    /// Sets the `anthropic-version` header. By default `2023-06-01`, which gateways know and which
    /// takes a temperature.
    pub fn version(mut self, version: impl Into<String>) -> Self {
        self.version = version.into();
        self
    }

    /// Adds a beta feature to the `anthropic-beta` header of every request.
    pub fn beta(mut self, name: impl Into<String>) -> Self {
        self.betas.push(name.into());
        self
    }

    /// Sets whether requests carry cache marks, as they do by default.
    pub fn prompt_caching(mut self, on: bool) -> Self {
        self.prompt_caching = on;
        self
    }

    /// Makes the provider. It sends nothing yet.
    ///
    /// # Errors
    /// `Config` if Anthropic's own server has no key, or a setting is not valid.
    pub fn build(self) -> Result<Claude> {
        let Self { mut settings, version, betas, prompt_caching } = self;
        let base = settings.resolve(ANTHROPIC)?;
        let url = base.join(match base.path() {
            path if path.ends_with("/v1/messages") => "",
            path if path.ends_with("/v1") => "/messages",
            _ => "/v1/messages",
        });
        let protocol = Messages { host: base.host(), version, betas, prompt_caching };
        let auth = settings.api_key.take().map(|key| ("x-api-key", key));
        Ok(Claude {
            endpoint: Endpoint::new(url, auth, settings.http(), protocol)?,
            model: settings.model.unwrap_or_else(|| DEFAULT_MODEL.into()),
            context_window: settings.context_window,
        })
    }
}

/// The stream decoder, for fuzzing.
#[cfg(fuzzing)]
#[doc(hidden)]
pub fn decoder() -> impl agentkit_core::http::Decoder {
    let origin = agentkit_core::Origin::new(NAME, ANTHROPIC.host, DEFAULT_MODEL);
    decode::Reply::new(origin, replay::Note::default())
}
