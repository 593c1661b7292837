//! The provider and its builder.

#[cfg(feature = "batch")]
mod batch;
mod decode;
pub(crate) mod host;
mod input;
mod request;

use agentkit_core::{
    Environment, Provider, Result,
    http::{ApiKey, Endpoint, HttpOptions},
    kit::{ModelIds, Settings},
    provider::{ProviderInfo, ProviderStream, Request},
};

use self::{host::Host, host::Target, request::Responses};
use crate::kit as openai;

const NAME: &str = "openai";
const DEFAULT_MODEL: &str = "gpt-6.2-sol";

/// A block's native slot holds the members of its item that the block has no field for.
const ITEM_FORMAT: &str = "openai.item";
/// Marks a reply before which the server refused encrypted reasoning, so that none is sent again.
const RESTART_FORMAT: &str = "openai.restart";

/// The provider named `openai`. Clones share their connections.
#[derive(Clone, Debug)]
pub struct OpenAi {
    endpoint: Endpoint,
    model: String,
    ids: ModelIds,
    span_name: Option<&'static str>,
    context_window: Option<u64>,
}

impl OpenAi {
    /// A builder that reads no environment variable unless it is given an environment.
    pub fn builder() -> OpenAiBuilder {
        OpenAiBuilder { settings: Settings::default(), host: None }
    }

    /// A provider set up from this process's variables; see [`OpenAiBuilder::environment`].
    ///
    /// # Errors
    /// As [`OpenAiBuilder::build`].
    pub fn from_env() -> Result<Self> {
        Self::builder().environment(Environment::from_process()).build()
    }
}

impl Provider for OpenAi {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let model = model.unwrap_or(&self.model);
        let mut info = openai::describe(NAME, Some(model), &self.ids, self.context_window);
        // Bedrock caps the input of every model with the largest window.
        if self.span_name == Some(host::BEDROCK)
            && self.context_window.is_none()
            && info.context_window == Some(1_050_000)
        {
            info.max_input_tokens.get_or_insert(922_000);
        }
        info.span_name = self.span_name.map(str::to_owned);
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

/// Sets up an [`OpenAi`].
#[derive(Clone, Debug)]
#[must_use]
pub struct OpenAiBuilder {
    settings: Settings,
    host: Option<Host>,
}

impl OpenAiBuilder {
    /// Sets the key, which is sent as a bearer token.
    pub fn api_key(mut self, key: impl Into<ApiKey>) -> Self {
        self.settings.api_key = Some(key.into());
        self
    }

    /// Sets another server than OpenAI's, which needs no key. Requests go to `/responses` under
    /// this URL, or to `/v1/responses` for a bare host.
    pub fn base_url(mut self, url: impl Into<String>) -> Self {
        self.settings.base_url = Some(url.into());
        self
    }

    /// Sets the model for requests that name none. By default `gpt-6.2-sol`.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.settings.model = Some(model.into());
        self
    }

    /// Reaches the models on a cloud, with that host's variables and rules. A base URL that is a bare
    /// `http://host:port` then replaces only the origin.
    pub fn host(mut self, host: Host) -> Self {
        self.host = Some(host);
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

    /// Fills what is left unset from `AGENTKIT_API_KEY` or else `OPENAI_API_KEY`,
    /// `AGENTKIT_BASE_URL` or else `OPENAI_BASE_URL`, and `AGENTKIT_MODEL`. `OPENAI_ORG_ID`,
    /// `OPENAI_PROJECT_ID` and `OPENAI_CUSTOM_HEADERS` become headers.
    pub fn environment(mut self, environment: Environment) -> Self {
        self.settings.environment = environment;
        self
    }

    /// Makes the provider. It sends nothing yet.
    ///
    /// # Errors
    /// `Config` if the vendor's or host's own server has no key, or a setting is missing or not valid.
    pub fn build(self) -> Result<OpenAi> {
        let Self { mut settings, host } = self;
        let Target { url, default_model, span_name, has_server_tools } =
            Target::resolve(host, &mut settings)?;
        let model = settings.model.get_or_insert(default_model).clone();
        let ids = ModelIds::new(&settings, host.is_some());
        let protocol = Responses::new(&url, host, has_server_tools, ids.clone());
        let auth = settings.api_key.take().map(|key| ("authorization", key));
        Ok(OpenAi {
            endpoint: Endpoint::new(url, auth, settings.http(), protocol)?,
            model,
            ids,
            span_name,
            context_window: settings.context_window,
        })
    }
}

/// The stream decoder, for fuzzing.
#[cfg(fuzzing)]
#[doc(hidden)]
pub fn decoder() -> impl agentkit_core::http::Decoder {
    decode::Reply::new(agentkit_core::Origin::new(NAME, openai::HOST, DEFAULT_MODEL), None, false)
}
