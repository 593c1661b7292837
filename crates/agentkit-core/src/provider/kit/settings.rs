//! What every provider's builder collects, and how the environment and a preset complete it.

use crate::data::{error::Error, error::Result};
use crate::provider::environment::Environment;
#[cfg(any(feature = "aws", feature = "gcp"))]
use crate::provider::http::cloud;
use crate::provider::http::{
    cloud::Bedrock, credentials::ApiKey, options::BaseUrl, options::HttpOptions,
};

/// Ollama speaks all three protocols, and is known by this.
const OLLAMA_PORT: &str = ":11434";

/// The variables and servers of a vendor or a host.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    /// The variables that hold its key, strongest first.
    pub keys: &'static [&'static str],
    /// The variables that hold its base URL, strongest first.
    pub urls: &'static [&'static str],
    /// The domains of its own servers, which always need credentials.
    pub domains: &'static [&'static str],
}

/// A builder's settings. What is set here wins over `environment`.
#[derive(Clone, Default)]
pub struct Settings {
    /// The key.
    pub api_key: Option<ApiKey>,
    /// The variable that the key came from, once the settings are resolved.
    pub key_variable: Option<&'static str>,
    /// The base URL, not yet checked.
    pub base_url: Option<String>,
    /// The default model.
    pub model: Option<String>,
    /// The context window of every model, in tokens.
    pub context_window: Option<u64>,
    /// Each deployment's name, and the model behind it.
    pub deployments: Vec<(String, String)>,
    /// The connection's settings.
    pub http: Option<HttpOptions>,
    /// Fills what is unset.
    pub environment: Environment,
}

impl Settings {
    /// The builder's own connection settings, else the environment's.
    pub fn http(&self) -> HttpOptions {
        self.http.as_ref().unwrap_or(self.environment.http()).clone()
    }

    /// Fills the key and the model from the environment, checks all, and gives the base URL.
    /// `default_url` is asked only if none is set, so that only then its variables are needed.
    ///
    /// # Errors
    /// `Config` for a bad base URL, model or window, and for no key at one of the preset's servers.
    pub fn resolve(
        &mut self,
        preset: Preset,
        default_url: impl FnOnce(&Environment) -> Result<String>,
    ) -> Result<BaseUrl> {
        let url = self.fill(preset, default_url)?;
        let cure = "A server of your own (AGENTKIT_BASE_URL) needs no key";
        self.require_credentials(preset, &url, cure).map(|()| url)
    }

    /// Resolves for Bedrock, whose variables for `urls` depend on the protocol. With the feature
    /// `aws`, AWS's own credentials stand in for a key.
    ///
    /// # Errors
    /// As [`resolve`](Self::resolve), and `Config` if a region is needed and there is none.
    pub fn resolve_bedrock(
        &mut self,
        urls: &'static [&'static str],
        mantle: bool,
    ) -> Result<Bedrock> {
        let domains = &["amazonaws.com", "api.aws"];
        let preset = Preset { keys: &["AWS_BEARER_TOKEN_BEDROCK"], urls, domains };
        let region = Bedrock::region(&self.environment);
        let url = self.fill(preset, |_| Ok(Bedrock::origin(&region.clone()?, mantle)))?;
        let bedrock = Bedrock::at(url, mantle, region.as_deref().ok());
        #[cfg(feature = "aws")]
        if !self.has_credentials() {
            let Bedrock { url, is_mantle, .. } = &bedrock;
            let (environment, http) = (&self.environment, self.http());
            self.http = Some(cloud::aws::sign(environment, http, url, &region?, *is_mantle));
        }
        let cure = "To use a role, enable the feature `aws`";
        self.require_credentials(preset, &bedrock.url, cure).map(|()| bedrock)
    }

    /// Resolves for Vertex. With the feature `gcp`, Google's own credentials stand in for a key.
    ///
    /// # Errors
    /// As [`resolve`](Self::resolve).
    pub fn resolve_vertex(
        &mut self,
        urls: &'static [&'static str],
        origin: String,
    ) -> Result<BaseUrl> {
        let preset = Preset { keys: &[], urls, domains: &["googleapis.com"] };
        let url = self.fill(preset, |_| Ok(origin))?;
        #[cfg(feature = "gcp")]
        if !self.has_credentials() {
            self.http = Some(cloud::gcp::sign(&self.environment, self.http(), &url));
        }
        let cure = "To use a role, enable the feature `gcp`";
        self.require_credentials(preset, &url, cure).map(|()| url)
    }

    /// Sends the key in this header too.
    pub fn repeat_key_in(&mut self, header: &'static str) {
        self.http_mut().key_copy = Some(header);
    }

    /// Fails a reply whose count of tokens shows that the server has cut the prompt.
    pub fn expect_cut_prompts(&mut self) {
        self.http_mut().cuts_prompts = true;
    }

    /// Adds the headers that `variable` lists as lines of `Name: value`, and then each header of
    /// `single` whose variable is set. A header that is there already stays.
    ///
    /// # Errors
    /// `Config` for a line that is no header.
    pub fn add_headers(&mut self, variable: &str, single: &[(&str, &str)]) -> Result<()> {
        let lines = self.environment.get(variable).unwrap_or_default().lines();
        let listed = lines.filter(|line| !line.trim().is_empty()).map(|line| line.split_once(':'));
        let mut headers = listed.collect::<Option<Vec<_>>>().ok_or_else(|| {
            Error::config(format!("{variable} has a line that is not written as `Name: value`"))
        })?;
        headers.extend(
            single.iter().filter_map(|(name, from)| Some((*name, self.environment.get(from)?))),
        );
        let mut http = self.http();
        for (name, value) in headers {
            if !http.headers.iter().any(|(given, _)| given.eq_ignore_ascii_case(name.trim())) {
                http = http.header(name.trim(), value.trim());
            }
        }
        self.http = Some(http);
        Ok(())
    }

    fn http_mut(&mut self) -> &mut HttpOptions {
        self.http.get_or_insert_with(|| self.environment.http().clone())
    }

    fn has_credentials(&self) -> bool {
        self.api_key.is_some() || self.http().signer.is_some()
    }

    fn require_credentials(&self, preset: Preset, url: &BaseUrl, cure: &str) -> Result<()> {
        let host = url.host();
        if self.has_credentials() || !preset.domains.iter().any(|own| is_within(&host, own)) {
            return Ok(());
        }
        let names: String = preset.keys.iter().map(|name| format!(" or {name}")).collect();
        Err(Error::config(format!(
            "there is no API key for {host}; set AGENTKIT_API_KEY{names}, or give the provider's \
             builder an `api_key`. {cure}"
        )))
    }

    /// All of [`resolve`](Self::resolve) but the check for credentials.
    fn fill(
        &mut self,
        preset: Preset,
        default_url: impl FnOnce(&Environment) -> Result<String>,
    ) -> Result<BaseUrl> {
        let variable = |ours, theirs| self.environment.first_set(&[&[ours][..], theirs].concat());
        let url = match (&self.base_url, variable("AGENTKIT_BASE_URL", preset.urls)) {
            (Some(url), _) => BaseUrl::parse(url)?,
            (None, Some((name, url))) => {
                BaseUrl::parse(url).map_err(|fault| Error::config(format!("{name}: {fault}")))?
            }
            (None, None) => BaseUrl::parse(&default_url(&self.environment)?)?,
        };
        if self.api_key.is_none() {
            let set = variable("AGENTKIT_API_KEY", preset.keys);
            (self.key_variable, self.api_key) = set.map(|(name, key)| (name, key.into())).unzip();
        }
        if url.host().ends_with(OLLAMA_PORT) {
            self.expect_cut_prompts();
        }
        let model = self.model.as_deref().or(self.environment.get("AGENTKIT_MODEL"));
        self.model = model.map(|model| model.trim().to_owned());
        if self.model.as_deref() == Some("") {
            return Err(Error::config("the provider's `model` is empty; name one or leave it out"));
        }
        if self.context_window == Some(0) {
            return Err(Error::config("`context_window` is 0; give the model's size in tokens"));
        }
        Ok(url)
    }
}

// Leaves out the base URL's text, which can hold a key.
debug_as!(Settings, |settings, f| {
    f.debug_struct("Settings")
        .field("base_url", &settings.base_url.as_deref().and_then(|url| BaseUrl::parse(url).ok()))
        .field("model", &settings.model)
        .field("http", &settings.http)
        .finish_non_exhaustive()
});

/// Gives the vendor's id for a model's id on a host, for look-ups. Requests carry the id as given.
#[derive(Clone, Debug, Default)]
pub struct ModelIds {
    hosted: bool,
    /// Each deployment's name, and the model behind it.
    deployments: Vec<(String, String)>,
}

impl ModelIds {
    /// Without a preset (`hosted`), only the names of deployments are translated.
    /// `AGENTKIT_BASE_MODEL` names the model behind `AGENTKIT_MODEL`, or behind the builder's.
    pub fn new(settings: &Settings, hosted: bool) -> Self {
        let behind = settings.environment.get("AGENTKIT_BASE_MODEL").map(str::to_owned);
        let deployments = settings.deployments.iter().cloned();
        Self {
            hosted,
            deployments: deployments.chain(settings.model.clone().zip(behind)).collect(),
        }
    }

    /// The id under which the model's limits and rules are listed.
    pub fn vendor_id<'a>(&'a self, id: &'a str) -> &'a str {
        match self.deployments.iter().find(|(name, _)| name == id) {
            Some((_, model)) => normalize(model),
            None if self.hosted => normalize(id),
            None => id,
        }
    }
}

fn normalize(id: &str) -> &str {
    let id = id.rsplit_once('/').map_or(id, |(_, last)| last);
    let after_vendor = ["anthropic.", "openai."].into_iter().find_map(|name| id.split_once(name));
    let id = after_vendor.map_or(id, |(_, model)| model);
    let id = id.split_once('@').map_or(id, |(model, _)| model);
    ["[1m]", ":0", "-v1"].into_iter().fold(id, |id, end| id.strip_suffix(end).unwrap_or(id))
}

/// Whether `model` is `name`, or a dated snapshot such as `name-20251101` or `name-2025-11-01`.
pub fn is_model(model: &str, name: &str) -> bool {
    model.strip_prefix(name).is_some_and(|rest| {
        let dated = rest.starts_with("-20")
            && rest.bytes().filter(u8::is_ascii_digit).count() == 8
            && rest.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit());
        rest.is_empty() || dated
    })
}

/// Whether `host`, which may have a port, is `domain` or a name under it.
pub fn is_within(host: &str, domain: &str) -> bool {
    let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
    name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
