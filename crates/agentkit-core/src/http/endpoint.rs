//! The handle that a provider crate holds.

use std::sync::Arc;

use super::{
    Protocol, call::HttpCall, key::ApiKey, options::HttpOptions, transport::Transport, url::BaseUrl,
};
use crate::data::error::Result;
use crate::provider::{ProviderStream, Request};

/// A URL that streams replies in one [`Protocol`]. Clones share its connections.
#[derive(Clone)]
pub struct Endpoint(Arc<Transport>);

impl Endpoint {
    /// An endpoint that POSTs to `url`. `auth` names the key's header; in `authorization` the key
    /// goes as a bearer token.
    ///
    /// # Errors
    /// `Config` for a key, header, proxy or certificate that is not valid.
    pub fn new(
        url: BaseUrl,
        auth: Option<(&str, ApiKey)>,
        options: HttpOptions,
        protocol: impl Protocol,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Transport::new(url, auth, options, protocol)?)))
    }

    /// Makes one model call, with retries and limits; see
    /// [`Provider::generate`](crate::Provider::generate).
    pub fn call(&self, request: Request) -> ProviderStream {
        Box::pin(HttpCall::new(self.0.clone(), request))
    }
}

debug_as!(Endpoint, |endpoint, f| f.debug_tuple("Endpoint").field(&endpoint.0.url).finish());
