//! What the presets for hosts share: their variables, their model ids and Bedrock's rules.

use super::{openai::hosts::is_within, settings::Settings};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::environment::Environment;
use crate::http::{failure::error_from_body, url::BaseUrl};

/// A host's own variables and servers.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    /// The variables that hold its key, strongest first.
    pub keys: &'static [&'static str],
    /// The variables that hold its base URL, strongest first.
    pub urls: &'static [&'static str],
    /// The domains of its own servers, which always need credentials.
    pub domains: &'static [&'static str],
    /// The cargo feature that supplies credentials in place of a key.
    pub feature: Option<&'static str>,
}

impl Preset {
    /// Amazon Bedrock, whose URL variables depend on the protocol.
    pub const fn bedrock(urls: &'static [&'static str]) -> Self {
        let domains = &["amazonaws.com", "api.aws"];
        Self { keys: &["AWS_BEARER_TOKEN_BEDROCK"], urls, domains, feature: Some("aws") }
    }

    /// Like [`Settings::resolve`]. `default_url` is asked only if no base URL is set, so that only
    /// then its variables are needed.
    ///
    /// # Errors
    /// `Config` for a bad base URL, model or window.
    pub fn resolve(
        self,
        settings: &mut Settings,
        default_url: impl FnOnce(&Environment) -> Result<String>,
    ) -> Result<BaseUrl> {
        let url = match settings.given_url(self.urls)? {
            Some(url) => url,
            None => BaseUrl::parse(&default_url(&settings.environment)?)?,
        };
        settings.fill(self.keys)?;
        Ok(url)
    }

    /// Checks that a request to one of the host's own servers would carry credentials.
    ///
    /// # Errors
    /// `Config`, naming the variables.
    pub fn require_credentials(self, settings: &Settings, url: &BaseUrl) -> Result<()> {
        let host = url.host();
        if settings.has_credentials() || !self.domains.iter().any(|own| is_within(&host, own)) {
            return Ok(());
        }
        let names: String = self.keys.iter().map(|name| format!(" or {name}")).collect();
        let role = self.feature.map(|name| format!(". To use a role, enable the feature `{name}`"));
        Err(Error::config(format!(
            "there is no API key for {host}; set AGENTKIT_API_KEY{names}, or give the provider's \
             builder an `api_key`{}",
            role.unwrap_or_default()
        )))
    }
}

/// The value of the first of `variables` that is set, as a part of a host name or a path. It may
/// hold letters, digits and `punctuation`, so it cannot lead a request elsewhere.
///
/// # Errors
/// `Config`, naming the variable, if none is set or the value has another character.
pub fn url_part<'a>(
    environment: &'a Environment,
    what: &str,
    variables: &[&'static str],
    punctuation: &str,
) -> Result<&'a str> {
    let Some((name, value)) = environment.first_set(variables) else {
        return Err(Error::config(format!("there is no {what}; set {}", variables.join(" or "))));
    };
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    if value.starts_with(is_plain) && value.chars().all(|c| is_plain(c) || punctuation.contains(c))
    {
        return Ok(value);
    }
    Err(Error::config(format!(
        "{name} does not name a {what}; it takes only letters, digits and `{punctuation}`"
    )))
}

/// The region of Bedrock.
///
/// # Errors
/// As [`url_part`].
pub fn aws_region(environment: &Environment) -> Result<&str> {
    url_part(environment, "region", &["AWS_REGION", "AWS_DEFAULT_REGION"], "-")
}

/// The origin of Bedrock's Runtime or Mantle endpoint.
///
/// # Errors
/// As [`aws_region`].
pub fn bedrock_origin(environment: &Environment, mantle: bool) -> Result<String> {
    let region = aws_region(environment)?;
    Ok(if mantle {
        format!("https://bedrock-mantle.{region}.api.aws")
    } else {
        format!("https://bedrock-runtime.{region}.amazonaws.com")
    })
}

/// Whether `url` is Bedrock's Mantle endpoint, directly or through a VPC endpoint.
pub fn is_mantle(url: &BaseUrl) -> bool {
    url.host().split('.').any(|label| label == "bedrock-mantle")
}

/// Classifies an error of Bedrock, which answers 424 when the model behind it has failed.
pub fn bedrock_error(status: u16, body: &str) -> Error {
    let error = error_from_body(status, body);
    match status {
        424 => Error::new(ErrorKind::Overloaded, error.message()).with_status(status),
        _ => error,
    }
}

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
