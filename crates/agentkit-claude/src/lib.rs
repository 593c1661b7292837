//! The Claude provider for agentkit, an SDK for LLM agents. It calls Anthropic's Messages API, or
//! another server that speaks that protocol.
//!
//! ```no_run
//! use agentkit_claude::Claude;
//! use agentkit_core::{Agent, Result};
//!
//! #[tokio::main]
//! async fn main() -> Result<()> {
//!     let claude = Claude::from_env()?; // Reads `ANTHROPIC_API_KEY`.
//!     let agent = Agent::builder().provider(claude).build()?;
//!     println!("{}", agent.stream("Why is the sky blue?").finish().await?.text);
//!     Ok(())
//! }
//! ```
//!
//! [`Claude::builder`] sets the key, the model and the URL in code. [`Host`] has the presets for
//! Bedrock, Vertex and Foundry. The `agentkit` crate re-exports this crate as `agentkit::claude`.
//!
//! To send fields that agentkit has no option for, use `QueryOptions::vendor` with the name
//! `claude`. Its `tools` are added to the agent's, its `betas` go into the `anthropic-beta` header,
//! and any other field goes into the request.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `aws` | AWS's own credentials in place of a key, on Bedrock |
//! | `batch` | Lets `agentkit_core::Batch` send this provider's calls through the batch API |
//! | `gcp` | Google's application default credentials in place of a token, on Vertex |

#[cfg(feature = "batch")]
mod batch;
mod decode;
mod host;
mod images;
mod loading;
mod messages;
mod models;
mod options;
mod replay;
mod request;
mod sources;
mod tools;

use agentkit_core::{
    Environment, Provider, Result,
    http::{ApiKey, Endpoint, HttpOptions},
    kit::{ModelIds, Settings},
    provider::{ProviderInfo, ProviderStream, Request},
};

pub use crate::host::Host;
use crate::{host::Target, models::Model, request::Messages};

const NAME: &str = "claude";
const DEFAULT_MODEL: &str = "claude-sonnet-5-6";
const DEFAULT_VERSION: &str = "2023-06-01";
const VENDOR_HOST: &str = "api.anthropic.com";

/// The provider named `claude`. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Claude {
    endpoint: Endpoint,
    model: String,
    ids: ModelIds,
    host: Option<Host>,
    context_window: Option<u64>,
    prompt_caching: bool,
}

impl Claude {
    /// A builder that reads no environment variable unless it is given an environment.
    pub fn builder() -> ClaudeBuilder {
        ClaudeBuilder {
            settings: Settings::default(),
            version: DEFAULT_VERSION.into(),
            betas: Vec::new(),
            prompt_caching: true,
            host: None,
            bearer: false,
            strict_schemas: None,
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
        let known = Model::find(self.ids.vendor_id(model));
        let mut info = ProviderInfo::new(NAME, Some(model));
        info.span_name = Some(self.host.map_or("anthropic", Host::span_name).into());
        info.context_window = self.context_window.or(known.map(|known| known.context_window));
        info.max_output_tokens = Some(models::default_max_tokens(known));
        info.cache = known.filter(|_| self.prompt_caching).map(Model::prompt_cache);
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

/// Sets up a [`Claude`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClaudeBuilder {
    settings: Settings,
    version: String,
    betas: Vec<String>,
    prompt_caching: bool,
    host: Option<Host>,
    bearer: bool,
    strict_schemas: Option<bool>,
}

impl ClaudeBuilder {
    /// Sets the key, which is sent as `x-api-key`, or as a bearer token to Bedrock and Vertex.
    pub fn api_key(mut self, key: impl Into<ApiKey>) -> Self {
        (self.settings.api_key, self.bearer) = (Some(key.into()), false);
        self
    }

    /// Sets a token that is sent in `authorization` in place of a key, such as Entra's for Foundry.
    pub fn bearer_token(self, token: impl Into<ApiKey>) -> Self {
        Self { bearer: true, ..self.api_key(token) }
    }

    /// Reaches Claude on a cloud, with that host's variables and rules. A base URL that is a bare
    /// `http://host:port` then replaces only the origin.
    pub fn host(mut self, host: Host) -> Self {
        self.host = Some(host);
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

    /// Says which model is behind a name that hides it, such as a deployment's, so that its limits
    /// and rules apply. `AGENTKIT_BASE_MODEL` does this for the provider's own model.
    pub fn deployment(mut self, name: impl Into<String>, model: impl Into<String>) -> Self {
        self.settings.deployments.push((name.into(), model.into()));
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

    /// Fills what is left unset from `AGENTKIT_API_KEY`, else `ANTHROPIC_API_KEY`, else the bearer
    /// token `ANTHROPIC_AUTH_TOKEN`; from `AGENTKIT_BASE_URL` or else `ANTHROPIC_BASE_URL`; and from
    /// `AGENTKIT_MODEL` and `ANTHROPIC_CUSTOM_HEADERS`.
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

    /// Sets whether strict tools and typed output use the server's strict mode. If not, the output's
    /// schema goes into the instructions. By default `AGENTKIT_STRICT_SCHEMAS` says, and without it
    /// this is on everywhere but on Bedrock.
    pub fn strict_schemas(mut self, on: bool) -> Self {
        self.strict_schemas = Some(on);
        self
    }

    /// Makes the provider. It sends nothing yet.
    ///
    /// # Errors
    /// `Config` if the vendor's or host's own server has no key, or a setting is missing or not valid.
    pub fn build(self) -> Result<Claude> {
        let Self { mut settings, version, betas, prompt_caching, host, bearer, .. } = self;
        let target = Target::resolve(host, &mut settings)?;
        let model = settings.model.get_or_insert(target.default_model).clone();
        let ids = ModelIds::new(&settings, host.is_some());
        let by_variable = host::switch(&settings.environment, "AGENTKIT_STRICT_SCHEMAS")?;
        let strict_schemas =
            self.strict_schemas.or(by_variable).unwrap_or(host != Some(Host::Bedrock));
        let protocol = Messages {
            host: target.url.host(),
            cloud: host,
            ids: ids.clone(),
            version,
            betas,
            prompt_caching,
            strict_schemas,
            late_tools: loading::optional_form(),
        };
        let header = if bearer || target.bearer { "authorization" } else { "x-api-key" };
        // An Azure gateway in front of Foundry reads the key from this header.
        if host == Some(Host::Foundry) && header == "x-api-key" {
            settings.repeat_key_in("api-key");
        }
        let auth = settings.api_key.take().map(|key| (header, key));
        Ok(Claude {
            endpoint: Endpoint::new(target.url, auth, settings.http(), protocol)?,
            model,
            ids,
            host,
            context_window: settings.context_window,
            prompt_caching,
        })
    }
}

/// The stream decoder, for fuzzing.
#[cfg(fuzzing)]
#[doc(hidden)]
pub fn decoder() -> impl agentkit_core::http::Decoder {
    let origin = agentkit_core::Origin::new(NAME, VENDOR_HOST, DEFAULT_MODEL);
    decode::Reply::new(origin, replay::Note::default())
}
