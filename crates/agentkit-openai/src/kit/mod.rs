//! What the Responses and Chat Completions providers share: OpenAI's variables, its models, its
//! strict mode and batch API, and the hosts that speak its protocols.
//!
//! This module is outside the promise of compatibility, and any release may change it.

#[cfg(feature = "batch")]
mod batch;
mod marks;
mod messages;
mod models;
mod strict;
mod usage;

use agentkit_core::kit::{Preset, Settings, is_within};
use agentkit_core::{Message, Result, http::BaseUrl, provider::Request};

#[cfg(feature = "batch")]
pub use self::batch::OpenAiBatches;
pub use self::marks::{Mark, breakpoints};
pub use self::messages::{Encoder, WireForm};
pub use self::models::{Model, describe, has_breakpoints, is_own_model};
pub use self::strict::{plain_parameters, strict_parameters, strict_schema};
pub use self::usage::Counts;

/// OpenAI's own server.
pub const HOST: &str = "api.openai.com";
const OPENAI: Preset =
    Preset { keys: &["OPENAI_API_KEY"], urls: &["OPENAI_BASE_URL"], domains: &[HOST] };

/// The name of Azure OpenAI in spans, by OpenTelemetry's conventions.
pub const AZURE: &str = "azure.ai.openai";
/// DeepSeek's.
pub const DEEPSEEK: &str = "deepseek";
/// The Gemini API's.
pub const GEMINI: &str = "gcp.gemini";
/// Groq's.
pub const GROQ: &str = "groq";
/// Mistral's.
pub const MISTRAL: &str = "mistral_ai";

/// Other names under `azure.com`, such as those of virtual machines, can be any server.
const VENDORS: [(&str, &str); 9] = [
    ("openai.azure.com", AZURE),
    ("cognitiveservices.azure.com", AZURE),
    ("services.ai.azure.com", AZURE),
    ("deepseek.com", DEEPSEEK),
    ("generativelanguage.googleapis.com", GEMINI),
    ("groq.com", GROQ),
    ("mistral.ai", MISTRAL),
    ("perplexity.ai", "perplexity"),
    ("x.ai", "x_ai"),
];

/// Completes `settings` from OpenAI's own variables, and gives the base URL.
///
/// # Errors
/// As [`Settings::resolve`].
pub fn resolve(settings: &mut Settings) -> Result<BaseUrl> {
    let scope = [("openai-organization", "OPENAI_ORG_ID"), ("openai-project", "OPENAI_PROJECT_ID")];
    settings.add_headers("OPENAI_CUSTOM_HEADERS", &scope)?;
    settings.resolve(OPENAI, |_| Ok(format!("https://{HOST}")))
}

/// The position of the first message whose reasoning may go back. A reply has native data in the
/// format `mark` if the server had refused the reasoning before it, as it just has if `restarts`.
pub fn reasoning_from(request: &Request, mark: &str, restarts: bool) -> usize {
    let restarted = |m: &Message| m.native.as_ref().is_some_and(|native| native.format == mark);
    let count = request.messages.len();
    if restarts {
        return count;
    }
    request.messages.iter().rev().position(|m| restarted(m)).map_or(0, |i| count - 1 - i)
}

/// The value of `gen_ai.provider.name` for a host of another vendor than OpenAI.
pub fn span_name(host: &str) -> Option<&'static str> {
    VENDORS.iter().find(|(domain, _)| is_within(host, domain)).map(|(_, name)| *name)
}

#[cfg(test)]
mod tests {
    use super::span_name;

    #[test]
    fn a_vendor_is_known_only_by_its_own_domains() {
        for (host, name) in [
            ("acme.openai.azure.com", Some("azure.ai.openai")),
            ("acme.services.ai.azure.com:8443", Some("azure.ai.openai")),
            ("vm.westus.cloudapp.azure.com", None),
            ("api.x.ai", Some("x_ai")),
            ("max.ai", None),
            ("api.openai.com", None),
        ] {
            assert_eq!(span_name(host), name, "{host}");
        }
    }
}
