//! What every provider's builder collects, and the rules for the environment.

use crate::data::{error::Error, error::Result};
use crate::environment::Environment;
use crate::http::{key::ApiKey, options::HttpOptions, url::BaseUrl};

/// A vendor's own environment variables and server.
#[derive(Clone, Copy, Debug)]
pub struct Variables {
    /// The variable that holds its key.
    pub api_key: &'static str,
    /// The variable that holds its base URL.
    pub base_url: &'static str,
    /// The host of its own server, which always needs a key.
    pub host: &'static str,
}

/// A builder's settings. What is set here wins over `environment`.
#[derive(Clone, Default)]
pub struct Settings {
    /// The key.
    pub api_key: Option<ApiKey>,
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

    /// Fills `api_key` and `model` from the environment, checks all, and gives the base URL.
    ///
    /// # Errors
    /// `Config` for a bad base URL, model or window, and for no key at the vendor's own server.
    pub fn resolve(&mut self, vendor: Variables) -> Result<BaseUrl> {
        let url = match self.given_url(&[vendor.base_url])? {
            Some(url) => url,
            None => BaseUrl::parse(&format!("https://{}", vendor.host))?,
        };
        self.fill(&[vendor.api_key])?;
        if !self.has_credentials() && url.host() == vendor.host {
            return Err(Error::config(format!(
                "there is no API key for {}; set AGENTKIT_API_KEY or {}, or give the provider's \
                 builder an `api_key`. A server of your own (AGENTKIT_BASE_URL) needs no key",
                vendor.host, vendor.api_key
            )));
        }
        Ok(url)
    }

    /// Whether there is a key or a signer.
    pub fn has_credentials(&self) -> bool {
        self.api_key.is_some() || self.http().signer.is_some()
    }

    /// Sends the key in this header too.
    pub fn repeat_key_in(&mut self, header: &'static str) {
        let mut http = self.http();
        http.key_copy = Some(header);
        self.http = Some(http);
    }

    /// The base URL of the builder, of `AGENTKIT_BASE_URL`, or of the first of `variables`.
    pub(super) fn given_url(&self, variables: &[&'static str]) -> Result<Option<BaseUrl>> {
        if let Some(url) = &self.base_url {
            return BaseUrl::parse(url).map(Some);
        }
        let set = self.environment.first_set(&[&["AGENTKIT_BASE_URL"], variables].concat());
        let parse = |(name, url)| {
            BaseUrl::parse(url).map_err(|fault| Error::config(format!("{name}: {fault}")))
        };
        set.map(parse).transpose()
    }

    /// Takes the key and the model from the environment where they are unset, and checks the rest.
    pub(super) fn fill(&mut self, keys: &[&'static str]) -> Result<()> {
        if self.api_key.is_none() {
            let set = self.environment.first_set(&[&["AGENTKIT_API_KEY"], keys].concat());
            self.api_key = set.map(|(_, key)| key.into());
        }
        let model = self.model.as_deref().or(self.environment.get("AGENTKIT_MODEL"));
        self.model = model.map(|model| model.trim().to_owned());
        if self.model.as_deref() == Some("") {
            return Err(Error::config("the provider's `model` is empty; name one or leave it out"));
        }
        if self.context_window == Some(0) {
            return Err(Error::config("`context_window` is 0; give the model's size in tokens"));
        }
        Ok(())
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
