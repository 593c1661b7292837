//! API keys, and keeping them out of errors.

use std::{sync::Arc, time::SystemTime};

use futures::{FutureExt, future::BoxFuture};

use super::expiring::Expiring;
use crate::data::{error::Error, error::Result};

/// A shorter secret, such as a local server's placeholder `x`, would match ordinary words.
const SHORTEST_SECRET: usize = 6;

/// A secret that authorises requests. Make one from a string with `into()`. `Debug` never shows it.
#[derive(Clone)]
pub struct ApiKey(Source);

#[derive(Clone)]
enum Source {
    Fixed(Arc<str>),
    Refreshing(Arc<dyn Fn() -> BoxFuture<'static, Result<String>> + Send + Sync>),
}

impl ApiKey {
    /// A key that `fetch` supplies before every attempt, within the idle timeout. `fetch` does its
    /// own caching, and its error fails the attempt.
    pub fn refreshing<F>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String>> + Send + 'static,
    {
        Self(Source::Refreshing(Arc::new(move || fetch().boxed())))
    }

    /// A token that `fetch` supplies with the time at which it expires. One call fetches the next
    /// for all, 5 minutes before then or at half of a shorter life. If that fails, the old token
    /// serves until it expires.
    pub fn expiring<F>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, SystemTime)>> + Send + 'static,
    {
        let shared = Arc::new((Expiring::default(), fetch));
        Self::refreshing(move || {
            let shared = shared.clone();
            async move { shared.0.get(&shared.1).await }
        })
    }

    pub(super) fn fixed(&self) -> Option<&str> {
        match &self.0 {
            Source::Fixed(key) => Some(key),
            Source::Refreshing(_) => None,
        }
    }

    pub(super) async fn current(&self) -> Result<Arc<str>> {
        match &self.0 {
            Source::Fixed(key) => Ok(key.clone()),
            Source::Refreshing(fetch) => Ok(fetch().await?.trim().into()),
        }
    }
}

impl From<&str> for ApiKey {
    fn from(key: &str) -> Self {
        Self(Source::Fixed(key.trim().into()))
    }
}

impl From<String> for ApiKey {
    fn from(key: String) -> Self {
        key.as_str().into()
    }
}

debug_as!(ApiKey, |_, f| f.write_str("ApiKey(..)"));

/// Removes secrets that a server echoed. It runs before a message is shortened, so that no cut
/// leaves half of one behind.
pub(super) fn redact<'a>(error: Error, secrets: impl Iterator<Item = &'a str>) -> Error {
    let secrets: Vec<&str> = secrets.filter(|secret| secret.len() >= SHORTEST_SECRET).collect();
    error.map_text(|text| {
        let mut text = text.to_owned();
        for secret in &secrets {
            let in_json = secret.replace('/', "\\/");
            let in_url = secret.replace('/', "%2F").replace('+', "%2B").replace('=', "%3D");
            for spelling in [*secret, &in_json, &in_url] {
                text = text.replace(spelling, "[redacted]");
            }
        }
        text
    })
}
