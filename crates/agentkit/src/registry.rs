//! Backends by name.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, PoisonError, RwLock},
};

use agentkit_core::{Environment, Error, ErrorKind, Provider, Result};

const DEFAULT_BACKEND: &str = "claude";

type Loader = Arc<dyn Fn(&Environment) -> Result<Arc<dyn Provider>> + Send + Sync>;

static LOADERS: LazyLock<RwLock<BTreeMap<String, Loader>>> = LazyLock::new(|| {
    let built_in: [(&str, Loader); _] = [
        #[cfg(feature = "claude")]
        ("claude", loader(|env| crate::Claude::builder().environment(env.clone()).build())),
        #[cfg(feature = "openai")]
        ("openai", loader(|env| crate::OpenAi::builder().environment(env.clone()).build())),
        #[cfg(feature = "openai")]
        (
            "openai-responses",
            loader(|env| crate::OpenAi::builder().environment(env.clone()).build()),
        ),
        #[cfg(feature = "openai-chat")]
        (
            "openai-chat",
            loader(|env| crate::OpenAiChat::builder().environment(env.clone()).build()),
        ),
    ];
    RwLock::new(built_in.into_iter().map(|(name, loader)| (name.to_owned(), loader)).collect())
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
/// `Config` for an unknown name, listing the known ones, or for a missing key or bad base URL.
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
