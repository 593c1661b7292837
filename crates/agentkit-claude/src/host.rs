//! The clouds that serve Claude: where each is, how it takes credentials, and what it lacks.

use agentkit_core::{
    Environment, Error, ErrorKind, Result,
    http::BaseUrl,
    kit::{Bedrock, Preset, Settings, Vendor, unsupported, url_part},
};

use crate::{DEFAULT_MODEL, VENDOR_HOST};

const RUNTIME_URL: &str = "ANTHROPIC_BEDROCK_BASE_URL";
const MANTLE_URL: &str = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL";
const TOKEN: &str = "ANTHROPIC_AUTH_TOKEN";
const FOUNDRY_TOKEN: &str = "ANTHROPIC_FOUNDRY_AUTH_TOKEN";

const ANTHROPIC: Preset = Preset {
    keys: &["ANTHROPIC_API_KEY", TOKEN],
    urls: &["ANTHROPIC_BASE_URL"],
    domains: &[VENDOR_HOST],
};
const FOUNDRY: Preset = Preset {
    keys: &[FOUNDRY_TOKEN, "ANTHROPIC_FOUNDRY_API_KEY"],
    urls: &["ANTHROPIC_FOUNDRY_BASE_URL"],
    domains: &["services.ai.azure.com"],
};

/// A cloud that serves Claude. Its variables come from the builder's
/// [`environment`](crate::ClaudeBuilder::environment), and those of Anthropic's own API are not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Host {
    /// Amazon Bedrock: `AWS_REGION`, with `AWS_BEARER_TOKEN_BEDROCK` or the feature `aws`.
    Bedrock,
    /// Google Vertex AI: `CLOUD_ML_REGION` and `ANTHROPIC_VERTEX_PROJECT_ID`, with an access token
    /// as the key or the feature `gcp`.
    Vertex,
    /// Microsoft Foundry: `ANTHROPIC_FOUNDRY_RESOURCE`, with `ANTHROPIC_FOUNDRY_API_KEY` or
    /// `ANTHROPIC_FOUNDRY_AUTH_TOKEN`.
    Foundry,
}

/// Where a provider's requests go.
pub(crate) struct Target {
    pub(crate) url: BaseUrl,
    /// Whether the key goes as a bearer token.
    pub(crate) bearer: bool,
    pub(crate) default_model: String,
}

impl Target {
    /// Also completes `settings` with the key or a signer, and with the model.
    pub(crate) fn resolve(host: Option<Host>, settings: &mut Settings) -> Result<Self> {
        settings.add_headers("ANTHROPIC_CUSTOM_HEADERS", &[])?;
        let Some(host) = host else {
            let base = settings.resolve(ANTHROPIC, |_| Ok(format!("https://{VENDOR_HOST}")))?;
            let url = messages_url(&base, "");
            let bearer = settings.key_variable == Some(TOKEN);
            return Ok(Self { url, bearer, default_model: DEFAULT_MODEL.into() });
        };
        let target = match host {
            Host::Bedrock => Self::bedrock(settings),
            Host::Vertex => Self::vertex(settings),
            Host::Foundry => Self::foundry(settings),
        }?;
        // This is Claude Code's variable, and `[1m]` is its own mark, which no host knows.
        if let (None, Some(model)) = (&settings.model, settings.environment.get("ANTHROPIC_MODEL"))
        {
            settings.model = Some(model.trim_end_matches("[1m]").into());
        }
        Ok(target)
    }

    fn bedrock(settings: &mut Settings) -> Result<Self> {
        let environment = &settings.environment;
        let is_set = |name| environment.get(name).is_some();
        let mantle = switch(environment, "CLAUDE_CODE_USE_MANTLE")?
            .unwrap_or(is_set(MANTLE_URL) && !is_set(RUNTIME_URL));
        let from_variable = settings.base_url.is_none() && !is_set("AGENTKIT_BASE_URL");
        let urls = if mantle { &[MANTLE_URL] } else { &[RUNTIME_URL] };
        let Bedrock { url: mut base, id_prefix, .. } = settings.resolve_bedrock(urls, mantle)?;
        // Runtime's variable leaves out `/anthropic`, after a gateway's prefix too.
        if from_variable && !mantle && !base.path().split('/').any(|part| part == "anthropic") {
            base = base.join("/anthropic");
        }
        let default_model = format!("{id_prefix}anthropic.{DEFAULT_MODEL}");
        Ok(Self { url: messages_url(&base, "/anthropic"), bearer: true, default_model })
    }

    fn vertex(settings: &mut Settings) -> Result<Self> {
        let environment = &settings.environment;
        let regions = ["CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"];
        let projects = ["ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"];
        let region = url_part(environment, "region", &regions, "-")?;
        let project = url_part(environment, "project", &projects, "-_.:")?;
        let path = format!("/projects/{project}/locations/{region}/publishers/anthropic/models");
        let origin = match region {
            "global" => "https://aiplatform.googleapis.com".into(),
            "us" | "eu" => format!("https://aiplatform.{region}.rep.googleapis.com"),
            _ => format!("https://{region}-aiplatform.googleapis.com"),
        };
        let base = settings.resolve_vertex(&["ANTHROPIC_VERTEX_BASE_URL"], origin)?;
        let url = base.join(if base.path().is_empty() { "/v1" } else { "" }).join(&path);
        Ok(Self { url, bearer: true, default_model: DEFAULT_MODEL.into() })
    }

    fn foundry(settings: &mut Settings) -> Result<Self> {
        let base = settings.resolve(FOUNDRY, |environment| {
            let resource = url_part(environment, "resource", &["ANTHROPIC_FOUNDRY_RESOURCE"], "-")?;
            Ok(format!("https://{resource}.services.ai.azure.com"))
        })?;
        let bearer = settings.key_variable == Some(FOUNDRY_TOKEN);
        let url = messages_url(&base, "/anthropic");
        Ok(Self { url, bearer, default_model: DEFAULT_MODEL.into() })
    }
}

/// A bare origin gets the host's own `prefix`.
fn messages_url(base: &BaseUrl, prefix: &str) -> BaseUrl {
    match base.path() {
        "" => base.join(prefix).join("/v1/messages"),
        path if path.ends_with("/v1/messages") => base.join(""),
        path if path.ends_with("/v1") => base.join("/messages"),
        _ => base.join("/v1/messages"),
    }
}

/// A variable that turns something on or off.
pub(crate) fn switch(environment: &Environment, name: &str) -> Result<Option<bool>> {
    match environment.get(name).map(str::to_ascii_lowercase).as_deref() {
        None => Ok(None),
        Some("1" | "true" | "yes" | "on") => Ok(Some(true)),
        Some("0" | "false" | "no" | "off") => Ok(Some(false)),
        Some(_) => {
            Err(Error::new(ErrorKind::Config, format!("{name} is not valid; set it to 1 or 0")))
        }
    }
}

impl Host {
    /// The host's name in OpenTelemetry's conventions.
    pub(crate) fn span_name(self) -> &'static str {
        match self {
            Self::Bedrock => "aws.bedrock",
            Self::Vertex => "gcp.vertex_ai",
            Self::Foundry => "azure.ai.inference",
        }
    }

    pub(crate) fn takes_urls(self) -> bool {
        self == Self::Foundry
    }

    /// Refuses the server tools and the Files API where the host lacks them. What Foundry has
    /// depends on the deployment, so there the server decides.
    pub(crate) fn check(self, vendor: Vendor<'_>, betas: &[&str]) -> Result<()> {
        let lacking: &[&str] = match self {
            Self::Bedrock => &["files-api", "web_fetch", "code_execution", "web_search"],
            Self::Vertex => &["files-api", "web_fetch", "code_execution"],
            Self::Foundry => &[],
        };
        let tools = vendor.list("tools")?.iter().filter_map(|tool| tool["type"].as_str());
        let mut asked = tools.chain(betas.iter().copied());
        match asked.find(|name| lacking.iter().any(|start| name.starts_with(start))) {
            Some(name) => Err(unsupported(format!("{self:?} does not have `{name}`; remove it"))),
            None => Ok(()),
        }
    }
}
