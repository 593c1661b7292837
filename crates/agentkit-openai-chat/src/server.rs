//! How servers that speak Chat Completions differ.

use std::borrow::Cow;

use agentkit_core::{http::BaseUrl, kit::is_within};
use agentkit_openai::kit as openai;

use crate::DEFAULT_MODEL;

/// The name sent to a server that has one model and ignores the name.
pub(crate) const ANY_MODEL: &str = "default";

/// What one server needs and takes. Start from a known server or from [`generic`](Self::generic),
/// and change what differs: `Server::vllm().images(false)`.
///
/// Only requests depend on it. Replies are read the same way from every server.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Server {
    pub(crate) path: &'static str,
    pub(crate) default_model: Option<&'static str>,
    /// The vendor's name in spans, if it is not `openai`.
    pub(crate) span_name: Option<&'static str>,
    /// Whether it is a service with its own ids for models.
    pub(crate) is_service: bool,
    /// Whether it routes ids such as `anthropic/claude-opus-5.5` to other servers, and passes on each
    /// vendor's cache marks.
    pub(crate) is_router: bool,
    /// Whether it cuts a prompt that is too long, in place of refusing it.
    pub(crate) cuts_prompts: bool,
    /// Whether it takes the effort `max`. If not, that goes as `xhigh`.
    pub(crate) max_effort: bool,
    /// The models that take images although `images` is off.
    pub(crate) image_models: &'static [&'static str],
    pub(crate) key_header: Cow<'static, str>,
    pub(crate) required_choice: Cow<'static, str>,
    pub(crate) reasoning: Reasoning,
    pub(crate) max_completion_tokens: bool,
    pub(crate) stream_options: bool,
    pub(crate) prompt_cache_key: bool,
    pub(crate) images: bool,
    pub(crate) gifs: bool,
    pub(crate) image_urls: bool,
    pub(crate) pdfs: bool,
    pub(crate) pdf_part: PdfPart,
    pub(crate) strict_tools: bool,
    pub(crate) schema_references: bool,
    pub(crate) forced_tool_choice: bool,
    pub(crate) named_tool_choice: bool,
    pub(crate) json_schema: bool,
    pub(crate) json_with_tools: bool,
    pub(crate) schema_in_instructions: bool,
    pub(crate) short_call_ids: bool,
    pub(crate) user_after_tool: bool,
}

/// How a server is told to reason, and what it wants back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reasoning {
    /// `reasoning_effort`.
    Effort,
    /// A `reasoning` object, which also takes a budget.
    Object,
    /// It thinks until `thinking` says not to. Meanwhile it takes no forced tool choice, and
    /// every call needs `reasoning_content`.
    Switched,
    /// `reasoning_effort`, and every step of calls needs a thought signature.
    Signed,
}

/// The type of content part in which a server takes a PDF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PdfPart {
    File,
    DocumentUrl,
    ImageUrl,
}

impl Default for Server {
    fn default() -> Self {
        Self::generic()
    }
}

macro_rules! switches {
    ($($(#[$doc:meta])+ $name:ident,)+) => {$(
        $(#[$doc])+
        pub fn $name(self, yes: bool) -> Self {
            Self { $name: yes, ..self }
        }
    )+};
}

impl Server {
    /// What most servers take. An unknown host gets this, except for OpenAI's own models, which
    /// are taken to be behind a gateway and get [`openai`](Self::openai).
    pub fn generic() -> Self {
        Self {
            path: "/v1",
            default_model: None,
            span_name: None,
            is_service: false,
            is_router: false,
            cuts_prompts: false,
            max_effort: true,
            image_models: &[],
            key_header: "authorization".into(),
            required_choice: "required".into(),
            reasoning: Reasoning::Effort,
            max_completion_tokens: false,
            stream_options: true,
            prompt_cache_key: false,
            images: true,
            gifs: true,
            image_urls: true,
            pdfs: true,
            pdf_part: PdfPart::File,
            strict_tools: true,
            schema_references: true,
            forced_tool_choice: true,
            named_tool_choice: true,
            json_schema: true,
            json_with_tools: true,
            schema_in_instructions: true,
            short_call_ids: false,
            user_after_tool: true,
        }
    }

    /// OpenAI; chosen for `api.openai.com`.
    pub fn openai() -> Self {
        Self { default_model: Some(DEFAULT_MODEL), max_effort: false, ..Self::generic() }
            .max_completion_tokens(true)
            .prompt_cache_key(true)
            .schema_in_instructions(false)
    }

    /// Azure OpenAI, where the model is the deployment's name; chosen for `*.openai.azure.com`,
    /// `*.cognitiveservices.azure.com` and `*.services.ai.azure.com`.
    pub fn azure() -> Self {
        Self {
            path: "/openai/v1",
            default_model: None,
            span_name: Some(openai::AZURE),
            key_header: "api-key".into(),
            ..Self::openai()
        }
        .pdfs(false)
    }

    /// llama.cpp's server; chosen for port 8080 on this machine.
    pub fn llama_cpp() -> Self {
        Self { default_model: Some(ANY_MODEL), ..Self::vllm() }.named_tool_choice(false)
    }

    /// vLLM; chosen for port 8000 on this machine.
    pub fn vllm() -> Self {
        Self::generic().pdfs(false).json_with_tools(false)
    }

    /// Ollama; chosen for port 11434 and for `ollama.com`.
    pub fn ollama() -> Self {
        Self { cuts_prompts: true, ..Self::vllm() }
            .gifs(false)
            .image_urls(false)
            .strict_tools(false)
            .schema_references(false)
            .forced_tool_choice(false)
            .named_tool_choice(false)
    }

    /// DeepSeek; chosen for `api.deepseek.com`.
    pub fn deepseek() -> Self {
        Self {
            reasoning: Reasoning::Switched,
            span_name: Some(openai::DEEPSEEK),
            is_service: true,
            images: false,
            image_models: &["deepseek-flash"],
            ..Self::generic()
        }
        .pdfs(false)
        .json_schema(false)
    }

    /// OpenRouter; chosen for `openrouter.ai`.
    pub fn openrouter() -> Self {
        Self {
            path: "/api/v1",
            reasoning: Reasoning::Object,
            is_service: true,
            is_router: true,
            ..Self::generic()
        }
    }

    /// Groq; chosen for `api.groq.com`.
    pub fn groq() -> Self {
        Self { path: "/openai/v1", span_name: Some(openai::GROQ), ..Self::generic() }
            .pdfs(false)
            .json_with_tools(false)
    }

    /// Mistral; chosen for `*.mistral.ai`.
    pub fn mistral() -> Self {
        Self {
            required_choice: "any".into(),
            span_name: Some(openai::MISTRAL),
            is_service: true,
            pdf_part: PdfPart::DocumentUrl,
            ..Self::generic()
        }
        .stream_options(false)
        .prompt_cache_key(true)
        .json_with_tools(false)
        .short_call_ids(true)
        .user_after_tool(false)
    }

    /// Gemini's compatible endpoint; chosen for `generativelanguage.googleapis.com`.
    pub fn gemini() -> Self {
        Self {
            path: "/v1beta/openai",
            reasoning: Reasoning::Signed,
            span_name: Some(openai::GEMINI),
            is_service: true,
            pdf_part: PdfPart::ImageUrl,
            ..Self::generic()
        }
        .json_with_tools(false)
    }

    /// Sets the header that carries the key. In `authorization` it goes as a bearer token.
    pub fn key_header(self, name: impl Into<String>) -> Self {
        Self { key_header: name.into().into(), ..self }
    }

    /// Sets the server's word for the tool choice `required`.
    pub fn required_choice(self, word: impl Into<String>) -> Self {
        Self { required_choice: word.into().into(), ..self }
    }

    /// Sets whether the server takes images, for all its models.
    pub fn images(self, yes: bool) -> Self {
        Self { images: yes, image_models: &[], ..self }
    }

    switches! {
        /// Sets whether the output limit is sent as `max_completion_tokens` or as `max_tokens`.
        max_completion_tokens,
        /// Sets whether usage is asked for through `stream_options`.
        stream_options,
        /// Sets whether the server takes OpenAI's fields for the cache: breakpoints for GPT-5.6 and
        /// later, and the session's key as `prompt_cache_key` for any other model.
        prompt_cache_key,
        /// Sets whether the server takes GIF images.
        gifs,
        /// Sets whether the server fetches an image from its URL.
        image_urls,
        /// Sets whether the server takes PDFs.
        pdfs,
        /// Sets whether the server takes strict tools. If not, they are sent as ordinary ones.
        strict_tools,
        /// Sets whether the server reads `$ref`, `oneOf` and `const` in a tool's schema. If not,
        /// definitions are written in place, and the others become `anyOf` and `enum`.
        schema_references,
        /// Sets whether the server can be made to call a tool. If not, a forced tool choice is an
        /// `Unsupported` error.
        forced_tool_choice,
        /// Sets whether the server obeys a tool choice that names a tool, or is `none`. If not,
        /// the request offers only that tool and requires a call, or offers no tool.
        named_tool_choice,
        /// Sets whether the server takes a `json_schema` response format. If not, typed output
        /// asks for `json_object`, with the schema in the instructions.
        json_schema,
        /// Sets whether the model can still call tools under a response format. If not, a request
        /// with tools has the schema of typed output only in its instructions.
        json_with_tools,
        /// Sets whether the instructions repeat the schema of typed output, for a server that
        /// enforces it without showing it to the model.
        schema_in_instructions,
        /// Sets whether call ids must be nine letters and digits.
        short_call_ids,
        /// Sets whether a user message may follow a tool's result. If not, a short assistant
        /// message goes between them.
        user_after_tool,
    }

    pub(crate) fn recognize(url: &BaseUrl) -> Option<Self> {
        let host = url.host();
        let port = host.rsplit_once(':').map_or("", |(_, port)| port);
        let within = |domain| is_within(&host, domain);
        Some(match (openai::span_name(&host), port) {
            (Some(openai::AZURE), _) => Self::azure(),
            (Some(openai::DEEPSEEK), _) => Self::deepseek(),
            (Some(openai::GEMINI), _) => Self::gemini(),
            (Some(openai::GROQ), _) => Self::groq(),
            (Some(openai::MISTRAL), _) => Self::mistral(),
            _ if within(openai::HOST) => Self::openai(),
            _ if within("openrouter.ai") => Self::openrouter(),
            _ if within("ollama.com") || port == "11434" => Self::ollama(),
            (_, "8080") if url.is_loopback() => Self::llama_cpp(),
            (_, "8000") if url.is_loopback() => Self::vllm(),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_known_by_their_urls() {
        for (url, server) in [
            ("https://api.openai.com/v1", Some(Server::openai())),
            ("https://acme.openai.azure.com", Some(Server::azure())),
            ("https://acme.cognitiveservices.azure.com", Some(Server::azure())),
            ("https://acme.services.ai.azure.com", Some(Server::azure())),
            ("https://vm.westus.cloudapp.azure.com", None),
            ("http://vm.westus.cloudapp.azure.com:11434", Some(Server::ollama())),
            ("https://api.deepseek.com", Some(Server::deepseek())),
            ("https://openrouter.ai/api/v1", Some(Server::openrouter())),
            ("https://api.groq.com/openai/v1", Some(Server::groq())),
            ("https://api.mistral.ai/v1", Some(Server::mistral())),
            ("https://generativelanguage.googleapis.com/v1beta/openai", Some(Server::gemini())),
            ("http://gpu.example:11434", Some(Server::ollama())),
            ("http://localhost:8080/v1", Some(Server::llama_cpp())),
            ("http://[::1]:8000", Some(Server::vllm())),
            ("http://gateway.example:8080", None),
            ("https://notgroq.com", None),
        ] {
            assert_eq!(Server::recognize(&BaseUrl::parse(url).unwrap()), server, "{url}");
        }
    }
}
