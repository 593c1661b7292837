//! The services that have variables and an address of their own.

use std::time::Duration;

use agentkit_core::{
    Environment, Error, ErrorKind, Result,
    http::BaseUrl,
    kit::{Preset, Settings},
    provider::{PromptCache, ProviderInfo},
};

use crate::Server;

const OLLAMA_PORT: u16 = 11434;
/// The window and the longest reply, in tokens.
type Limits = (u64, Option<u32>);
const GEMINI: Limits = (1_048_576, Some(65_536));
const LIMITS: &[(&[&str], Limits)] = &[
    (&["gemini-flash-latest", "gemini-flash-lite-latest", "gemini-pro-latest"], GEMINI),
    (&["deepseek-flash", "deepseek-v4-flash", "deepseek-v4-pro"], (1_000_000, Some(393_216))),
    (&["mistral-large-latest"], (1_048_576, None)),
    (&["mistral-medium-latest", "mistral-small-latest"], (262_144, None)),
    (&["magistral-medium-latest", "magistral-small-latest"], (262_144, None)),
    (&["ministral-14b-latest", "ministral-8b-latest", "ministral-3b-latest"], (262_144, None)),
    (&["devstral-latest", "devstral-medium-latest", "devstral-small-latest"], (256_000, None)),
    (&["codestral-latest", "pixtral-large-latest"], (128_000, None)),
];

/// A service that speaks Chat Completions. It brings its address and its [`Server`]. Its variables
/// come from the builder's [`environment`](crate::OpenAiChatBuilder::environment), and those of
/// OpenAI are not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Host {
    /// Google's Gemini API: `GEMINI_API_KEY`, else `GOOGLE_API_KEY`.
    Gemini,
    /// OpenRouter: `OPENROUTER_API_KEY`.
    OpenRouter,
    /// Groq: `GROQ_API_KEY`.
    Groq,
    /// Mistral: `MISTRAL_API_KEY`.
    Mistral,
    /// DeepSeek: `DEEPSEEK_API_KEY`.
    DeepSeek,
    /// Ollama, on this machine or at `OLLAMA_HOST`. Its cloud needs `OLLAMA_API_KEY`.
    Ollama,
}

impl Host {
    pub(crate) fn server(self) -> Server {
        match self {
            Self::Gemini => Server::gemini(),
            Self::OpenRouter => Server::openrouter(),
            Self::Groq => Server::groq(),
            Self::Mistral => Server::mistral(),
            Self::DeepSeek => Server::deepseek(),
            Self::Ollama => Server::ollama(),
        }
    }

    /// Gives the base URL, and completes `settings` with the key and the model.
    pub(crate) fn resolve(self, settings: &mut Settings) -> Result<BaseUrl> {
        let (keys, domains): (&[_], &[_; 1]) = match self {
            Self::Gemini => {
                (&["GEMINI_API_KEY", "GOOGLE_API_KEY"], &["generativelanguage.googleapis.com"])
            }
            Self::OpenRouter => (&["OPENROUTER_API_KEY"], &["openrouter.ai"]),
            Self::Groq => (&["GROQ_API_KEY"], &["api.groq.com"]),
            Self::Mistral => (&["MISTRAL_API_KEY"], &["api.mistral.ai"]),
            Self::DeepSeek => (&["DEEPSEEK_API_KEY"], &["api.deepseek.com"]),
            Self::Ollama => (&["OLLAMA_API_KEY"], &["ollama.com"]),
        };
        let preset = Preset { keys, urls: &[], domains };
        settings.resolve(preset, |environment| match self {
            Self::Ollama => ollama_url(environment),
            _ => Ok(format!("https://{}", domains[0])),
        })
    }
}

/// `OLLAMA_HOST` also tells the server where to listen, so it often lacks the scheme or the port.
fn ollama_url(environment: &Environment) -> Result<String> {
    let value = environment.get("OLLAMA_HOST").unwrap_or_default();
    let url = if value.contains("://") {
        value.to_owned()
    } else {
        let (address, path) = value.split_once('/').unwrap_or((value, ""));
        let with_port = address.rsplit_once(':').filter(|_| !address.ends_with(']'));
        let default_port = OLLAMA_PORT.to_string();
        match with_port.unwrap_or((address, &default_port)) {
            ("ollama.com", _) => "https://ollama.com".into(),
            ("" | "0.0.0.0", port) => format!("http://127.0.0.1:{port}/{path}"),
            (name, port) => format!("http://{name}:{port}/{path}"),
        }
    };
    BaseUrl::parse(&url)
        .map_err(|fault| Error::new(ErrorKind::Config, format!("OLLAMA_HOST: {fault}")))?;
    Ok(url)
}

/// Adds the limits and the caches of the services' models that are not OpenAI's.
pub(crate) fn describe(id: &str, info: &mut ProviderInfo) {
    // After a colon, OpenRouter's ids say how to route.
    let id = id.split_once(':').map_or(id, |(model, _)| model);
    let listed = LIMITS.iter().find(|(names, _)| names.contains(&id)).map(|(_, limits)| *limits);
    if let Some((window, output)) =
        listed.or_else(|| gemini_limits(id)).or_else(|| claude_limits(id))
    {
        info.context_window.get_or_insert(window);
        info.max_output_tokens = output;
    }
    if let Some(version) = claude_version(id) {
        let min_tokens = if version >= 4.8 { 1024 } else { 4096 };
        info.cache = Some(PromptCache::new(Duration::from_mins(5), min_tokens));
    }
}

/// For the text models from 2.5 to 4.
fn gemini_limits(id: &str) -> Option<Limits> {
    let (version, kind) = id.strip_prefix("gemini-")?.split_once('-')?;
    let is_text = !["image", "tts", "audio", "live"].iter().any(|other| kind.contains(other));
    match version.parse::<f32>().ok().filter(|_| is_text)? {
        2.5..4.0 => Some(GEMINI),
        4.0..5.0 => Some((GEMINI.0, None)),
        _ => None,
    }
}

/// For OpenRouter's ids, such as `claude-opus-5.5`.
fn claude_version(id: &str) -> Option<f32> {
    id.strip_prefix("claude-")?.split('-').nth(1)?.parse().ok()
}

/// For the models from 4.5 to 5.
fn claude_limits(id: &str) -> Option<Limits> {
    match claude_version(id)? {
        4.5..4.6 => Some((200_000, Some(64_000))),
        4.6..6.0 => Some((1_000_000, Some(128_000))),
        _ => None,
    }
}
