//! What authorises a request: a key, a token that expires, or a signer's headers.

use std::{collections::BTreeMap, sync::Arc, time::Duration, time::SystemTime};

use async_trait::async_trait;
use futures::{FutureExt, future::BoxFuture};
use reqwest::header::HeaderMap;
use tokio::{sync::Mutex, time::Instant};

use crate::data::{error::Error, error::Result};
use crate::provider::encoded::Encoded;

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

/// Adds headers to each request just before it is sent: a signature, a cloud's token, or the key of
/// the turn's tenant. Give it to [`HttpOptions::signer`](super::options::HttpOptions::signer).
///
/// ```
/// use agentkit_core::http::{HttpOptions, Signer, Unsigned};
/// use agentkit_core::{Error, ErrorKind, Result, async_trait};
///
/// struct TenantKeys(std::collections::HashMap<String, String>);
///
/// #[async_trait]
/// impl Signer for TenantKeys {
///     async fn sign(&self, request: &Unsigned<'_>) -> Result<Vec<(String, String)>> {
///         let key = request.tags().get("tenant").and_then(|tenant| self.0.get(tenant));
///         let key = key.ok_or_else(|| Error::new(ErrorKind::Auth, "the tenant has no key"))?;
///         Ok(vec![("x-api-key".into(), key.clone())])
///     }
/// }
///
/// let options = HttpOptions::new().signer(TenantKeys([("acme".into(), "sk-1".into())].into()));
/// ```
#[async_trait]
pub trait Signer: Send + Sync + 'static {
    /// The headers to add, each in place of any of its name. This runs for every attempt and
    /// redirect, within the idle timeout. The values are removed from errors.
    ///
    /// # Errors
    /// An error fails the attempt, which is retried if the error is retryable.
    async fn sign(&self, request: &Unsigned<'_>) -> Result<Vec<(String, String)>>;
}

/// A request as it will be sent, but for the signer's headers.
#[non_exhaustive]
pub struct Unsigned<'a> {
    pub(super) method: &'a str,
    pub(super) url: &'a str,
    pub(super) headers: &'a HeaderMap,
    pub(super) body: &'a [Encoded],
    pub(super) tags: &'a BTreeMap<String, String>,
}

impl Unsigned<'_> {
    /// The method, such as `POST`.
    pub fn method(&self) -> &str {
        self.method
    }

    /// The whole URL.
    pub fn url(&self) -> &str {
        self.url
    }

    /// The headers, with names in lower case. `host`, `content-length` and `user-agent` are added
    /// later.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)))
    }

    /// The body's pieces, in order.
    pub fn body(&self) -> impl Iterator<Item = &[u8]> {
        self.body.iter().map(|piece| &**piece)
    }

    /// The turn's tags.
    pub fn tags(&self) -> &BTreeMap<String, String> {
        self.tags
    }
}

// Leaves out the URL and the headers, which can hold keys.
debug_as!(Unsigned<'_>, |request, f| {
    f.debug_struct("Unsigned").field("method", &request.method).finish_non_exhaustive()
});

/// How long before its expiry a credential is renewed, or half of its life if that is less.
const MARGIN: Duration = Duration::from_secs(300);
/// How long a credential that is still valid stays in use after its renewal has failed.
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// Holds a credential, and lets one caller at a time renew it.
pub(super) struct Expiring<T>(Mutex<State<T>>);

struct State<T> {
    held: Option<Held<T>>,
    /// The last failed fetch and when it ended. The callers that waited for it share its error.
    failed: Option<(Instant, Error)>,
}

/// The times are the wall clock's, which also runs while the machine sleeps.
struct Held<T> {
    value: T,
    renew_at: SystemTime,
    expires_at: SystemTime,
}

impl<T> Default for Expiring<T> {
    fn default() -> Self {
        Self(Mutex::new(State { held: None, failed: None }))
    }
}

impl<T: Clone> Expiring<T> {
    /// The credential. If it is due, `fetch` gives a new one with the time at which that expires.
    ///
    /// # Errors
    /// That of `fetch`, unless the old credential is still valid.
    pub(super) async fn get<F>(&self, fetch: impl FnOnce() -> F) -> Result<T>
    where
        F: Future<Output = Result<(T, SystemTime)>>,
    {
        let asked = Instant::now();
        let mut state = self.0.lock().await;
        match &*state {
            State { held: Some(held), .. } if SystemTime::now() < held.renew_at => {
                return Ok(held.value.clone());
            }
            State { failed: Some((ended, error)), .. } if asked < *ended => {
                return Err(error.clone());
            }
            _ => {}
        }
        let fetched = fetch().await;
        let now = SystemTime::now();
        match (fetched, &mut state.held) {
            (Ok((value, expires_at)), _) => {
                let life = expires_at.duration_since(now).unwrap_or_default();
                let renew_at = expires_at - MARGIN.min(life / 2);
                let held = Held { value: value.clone(), renew_at, expires_at };
                *state = State { held: Some(held), failed: None };
                Ok(value)
            }
            (Err(error), Some(held)) if now < held.expires_at => {
                tracing::warn!(%error, "a credential could not be renewed, and is still valid");
                held.renew_at = held.expires_at.min(now + RETRY_DELAY);
                Ok(held.value.clone())
            }
            (Err(error), _) => {
                state.failed = Some((Instant::now(), error.clone()));
                Err(error)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use futures::future::join_all;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Asks 50 times at once. A fetch gives its own number, or fails if there is no `life`.
    async fn ask(cell: &Expiring<u32>, count: &AtomicU32, life: Option<Duration>) -> Option<u32> {
        let fetch = || async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let number = count.fetch_add(1, SeqCst) + 1;
            life.map(|life| (number, SystemTime::now() + life)).ok_or(Error::config("no token"))
        };
        let answers = join_all((0..50).map(|_| async { cell.get(fetch).await.ok() })).await;
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
        answers[0]
    }

    async fn let_pass(cell: &Expiring<u32>, time: Duration) {
        let mut state = cell.0.lock().await;
        let held = state.held.as_mut().unwrap();
        held.renew_at -= time;
        held.expires_at -= time;
    }

    #[tokio::test(start_paused = true)]
    async fn one_fetch_serves_all_callers_and_comes_before_the_expiry() {
        let (cell, count) = (Expiring::default(), AtomicU32::new(0));
        assert_eq!(ask(&cell, &count, Some(HOUR)).await, Some(1));
        let_pass(&cell, HOUR - 2 * MARGIN).await;
        assert_eq!(ask(&cell, &count, Some(HOUR)).await, Some(1));
        let_pass(&cell, MARGIN).await;
        assert_eq!(ask(&cell, &count, Some(MARGIN)).await, Some(2));
        assert_eq!(count.load(SeqCst), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_renewal_matters_only_after_the_expiry() {
        let (cell, count) = (Expiring::default(), AtomicU32::new(0));
        assert_eq!(ask(&cell, &count, Some(HOUR)).await, Some(1));
        let_pass(&cell, HOUR - MARGIN).await;
        assert_eq!(ask(&cell, &count, None).await, Some(1));
        let_pass(&cell, MARGIN).await;
        assert_eq!(ask(&cell, &count, None).await, None);
        assert_eq!(ask(&cell, &count, Some(HOUR)).await, Some(4));
    }
}
