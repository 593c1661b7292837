//! Environment variables as a value.

use std::collections::BTreeMap;

#[cfg(feature = "http")]
use super::http::options::HttpOptions;

/// A set of environment variables. Providers are configured from one, so that a test or a `.env`
/// file never has to change the process's own.
#[derive(Clone, Default)]
pub struct Environment {
    variables: BTreeMap<String, String>,
    #[cfg(feature = "http")]
    http: HttpOptions,
}

impl Environment {
    /// No variables.
    pub fn new() -> Self {
        Self::default()
    }

    /// The variables of this process.
    pub fn from_process() -> Self {
        std::env::vars_os()
            .map(|(name, value)| {
                (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
            })
            .collect()
    }

    /// Sets a variable.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Sets the retries, limits, headers and proxy of whichever backend is loaded from this
    /// environment. A provider's builder that is given its own keeps those.
    #[cfg(feature = "http")]
    #[must_use]
    pub fn with_http(self, http: HttpOptions) -> Self {
        Self { http, ..self }
    }

    /// What [`with_http`](Self::with_http) set, else the defaults.
    #[cfg(feature = "http")]
    pub fn http(&self) -> &HttpOptions {
        &self.http
    }

    /// A variable's value, trimmed. An empty one counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// The names of the variables that were given, empty ones too.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.variables.keys().map(String::as_str)
    }

    /// The first of these variables that is set, and its value.
    #[cfg(feature = "http")]
    pub(crate) fn first_set(&self, names: &[&'static str]) -> Option<(&'static str, &str)> {
        names.iter().find_map(|name| Some((*name, self.get(name)?)))
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(variables: I) -> Self {
        variables.into_iter().fold(Self::new(), |all, (name, value)| all.with(name, value))
    }
}

// Shows the names only, since values can be keys.
debug_as!(Environment, |environment, f| f
    .debug_set()
    .entries(environment.variables.keys())
    .finish());
