//! Backends by name.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, PoisonError, RwLock},
};

use agentkit_core::{Environment, Error, ErrorKind, Provider, Result};

const DEFAULT_BACKEND: &str = "claude";

type Loader = Arc<dyn Fn(&Environment) -> Result<Arc<dyn Provider>> + Send + Sync>;

/// The loaders of one provider: under each of its own names, and for each of its hosts.
#[cfg(any(feature = "claude", feature = "openai", feature = "openai-chat"))]
macro_rules! backends {
    ($provider:ty, $names:expr, $hosts:expr) => {{
        let builder = |env: &Environment| <$provider>::builder().environment(env.clone());
        let own = $names.map(|name| (name, loader(move |env| builder(env).build())));
        let hosted =
            $hosts.map(|(name, host)| (name, loader(move |env| builder(env).host(host).build())));
        own.into_iter().chain(hosted).collect()
    }};
}

static LOADERS: LazyLock<RwLock<BTreeMap<String, Loader>>> = LazyLock::new(|| {
    let groups: [Vec<(&str, Loader)>; _] = [
        #[cfg(feature = "claude")]
        {
            use crate::claude::Host::{Bedrock, Foundry, Vertex};
            let hosts = [("bedrock", Bedrock), ("vertex", Vertex), ("foundry", Foundry)];
            backends!(crate::Claude, ["claude"], hosts)
        },
        #[cfg(feature = "openai")]
        {
            use crate::openai::Host::{Azure, Bedrock};
            let hosts = [("azure", Azure), ("bedrock-openai", Bedrock)];
            backends!(crate::OpenAi, ["openai", "openai-responses"], hosts)
        },
        #[cfg(feature = "openai-chat")]
        {
            use crate::openai_chat::Host::{DeepSeek, Gemini, Groq, Mistral, Ollama, OpenRouter};
            let hosts = [
                ("gemini", Gemini),
                ("openrouter", OpenRouter),
                ("groq", Groq),
                ("mistral", Mistral),
                ("deepseek", DeepSeek),
                ("ollama", Ollama),
            ];
            backends!(crate::OpenAiChat, ["openai-chat"], hosts)
        },
    ];
    let built_in = groups.into_iter().flatten();
    RwLock::new(built_in.map(|(name, loader)| (name.to_owned(), loader)).collect())
});

fn loader<P: Provider>(load: impl Fn(&Environment) -> Result<P> + Send + Sync + 'static) -> Loader {
    Arc::new(move |environment| Ok(Arc::new(load(environment)?)))
}

fn normal(name: &str) -> String {
    name.trim().to_lowercase()
}

/// Makes a backend available to `AGENTKIT_BACKEND`, for the whole process. Names are trimmed and
/// case-blind, and one that is taken, by a built-in backend too, gets the new loader.
pub fn register_provider<P: Provider>(
    name: &str,
    load: impl Fn(&Environment) -> Result<P> + Send + Sync + 'static,
) {
    LOADERS.write().unwrap_or_else(PoisonError::into_inner).insert(normal(name), loader(load));
}

/// The backend that `AGENTKIT_BACKEND` names, by default `claude`, configured from `environment`.
///
/// An agent with no provider calls this itself. Call it to wrap the provider, as in a budget.
///
/// # Errors
/// `Config` for an unknown name, listing the known ones, or for a missing or bad variable.
pub fn load_provider(environment: &Environment) -> Result<Arc<dyn Provider>> {
    let name = normal(environment.get("AGENTKIT_BACKEND").unwrap_or(DEFAULT_BACKEND));
    let loaders = LOADERS.read().unwrap_or_else(PoisonError::into_inner);
    let Some(load) = loaders.get(&name).cloned() else {
        let known: Vec<&str> = loaders.keys().map(String::as_str).collect();
        let known =
            if known.is_empty() { "none; enable a feature".into() } else { known.join(", ") };
        let message =
            format!("the backend {name:?} is unknown; set AGENTKIT_BACKEND to one of: {known}");
        return Err(Error::new(ErrorKind::Config, message));
    };
    // A loader may itself register or load.
    drop(loaders);
    load(environment)
}
