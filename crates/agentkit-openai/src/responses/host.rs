//! The clouds that serve the Responses API.

use agentkit_core::{
    Error, ErrorKind, Result,
    http::BaseUrl,
    kit::{Preset, Settings, unsupported},
};
use serde_json::Value;

use super::DEFAULT_MODEL;
use crate::kit as openai;

/// Bedrock's name in spans.
pub(crate) const BEDROCK: &str = "aws.bedrock";
const AZURE: Preset = Preset {
    keys: &["AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY"],
    urls: &["AZURE_OPENAI_ENDPOINT"],
    domains: &["openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"],
};
const SERVER_TOOLS: [&str; 5] =
    ["web_search", "file_search", "code_interpreter", "image_generation", "mcp"];

/// A cloud that serves OpenAI's models. Its variables come from the builder's
/// [`environment`](crate::OpenAiBuilder::environment), and those of OpenAI's own API are not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Host {
    /// Azure OpenAI: `AZURE_OPENAI_ENDPOINT`, with `AZURE_OPENAI_API_KEY` or
    /// `AZURE_OPENAI_AD_TOKEN`. The model is the deployment's name.
    Azure,
    /// Amazon Bedrock: `AWS_REGION`, with `AWS_BEARER_TOKEN_BEDROCK` or the feature `aws`.
    Bedrock,
}

/// Where a provider's requests go.
pub(crate) struct Target {
    pub(crate) url: BaseUrl,
    pub(crate) default_model: String,
    pub(crate) span_name: Option<&'static str>,
    pub(crate) has_server_tools: bool,
}

impl Target {
    /// Also completes `settings` with the key or a signer, and with the model.
    pub(crate) fn resolve(host: Option<Host>, settings: &mut Settings) -> Result<Self> {
        let (mut default_model, mut has_server_tools) = (DEFAULT_MODEL.to_owned(), true);
        let (base, span_name) = match host {
            None => {
                let base = openai::resolve(settings)?;
                let span_name = openai::span_name(&base.host());
                (base, span_name)
            }
            Some(Host::Azure) => {
                let unset = "there is no endpoint; set AZURE_OPENAI_ENDPOINT, like \
                             https://RESOURCE.openai.azure.com";
                let base =
                    settings.resolve(AZURE, |_| Err(Error::new(ErrorKind::Config, unset)))?;
                (base, Some(openai::AZURE))
            }
            Some(Host::Bedrock) => {
                let bedrock = settings.resolve_bedrock(&["AWS_BEDROCK_BASE_URL"], false)?;
                default_model = format!("{}openai.{DEFAULT_MODEL}", bedrock.id_prefix);
                has_server_tools = bedrock.is_mantle;
                (bedrock.url, Some(BEDROCK))
            }
        };
        let url = base.join(match base.path() {
            "" if host.is_some() || span_name == Some(openai::AZURE) => "/openai/v1/responses",
            "" => "/v1/responses",
            path if path.ends_with("/responses") => "",
            path if host.is_some() && path.ends_with("/openai") => "/v1/responses",
            _ => "/responses",
        });
        Ok(Self { url, default_model, span_name, has_server_tools })
    }
}

/// Refuses the tools that OpenAI's servers would run, for Bedrock's Runtime endpoint.
pub(crate) fn refuse_server_tools(tools: &[Value]) -> Result<()> {
    let mut kinds = tools.iter().filter_map(|tool| tool["type"].as_str());
    match kinds.find(|kind| SERVER_TOOLS.iter().any(|start| kind.starts_with(start))) {
        Some(kind) => {
            Err(unsupported(format!("Bedrock Runtime does not have `{kind}`; remove it")))
        }
        None => Ok(()),
    }
}
