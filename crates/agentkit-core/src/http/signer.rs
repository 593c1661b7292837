//! Headers that are computed from the finished request.

use std::collections::BTreeMap;

use async_trait::async_trait;
use reqwest::header::HeaderMap;

use crate::data::error::Result;
use crate::provider::encoded::Encoded;

/// Adds headers to each request just before it is sent: a signature, a cloud's token, or the key of
/// the turn's tenant. Give it to [`HttpOptions::signer`](super::HttpOptions::signer).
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
