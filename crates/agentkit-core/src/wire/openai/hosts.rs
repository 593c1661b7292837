//! The vendors behind well-known hosts, by their names in OpenTelemetry's conventions.

/// Azure OpenAI.
pub const AZURE: &str = "azure.ai.openai";
/// DeepSeek.
pub const DEEPSEEK: &str = "deepseek";
/// Google's Gemini API.
pub const GEMINI: &str = "gcp.gemini";
/// Groq.
pub const GROQ: &str = "groq";
/// Mistral.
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

/// The value of `gen_ai.provider.name` for a host of another vendor than OpenAI.
pub fn span_name(host: &str) -> Option<&'static str> {
    VENDORS.iter().find(|(domain, _)| is_within(host, domain)).map(|(_, name)| *name)
}

/// Whether `host` is one of Azure's endpoints for OpenAI's models.
pub fn is_azure(host: &str) -> bool {
    span_name(host) == Some(AZURE)
}

/// Whether `host`, which may have a port, is `domain` or a name under it.
pub fn is_within(host: &str, domain: &str) -> bool {
    let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
    name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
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
