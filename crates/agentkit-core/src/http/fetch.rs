//! One small exchange with a server that issues credentials.

use std::time::Duration;

use reqwest::{Request, header::HeaderMap};

use super::{client, options::HttpOptions, url::BaseUrl};
use crate::data::{error, error::Error, error::ErrorKind, error::Result};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Outside a cloud, nothing answers at a metadata service's address.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 1 << 20;

/// Sends `request` once, with the proxy and certificates of `options` but none of its headers, and
/// gives the status, headers and body. A plain `http` URL is a metadata service, which no proxy
/// can reach.
///
/// # Errors
/// `Transport` if the exchange fails or takes over 30 seconds; `LimitExceeded` beyond 1 MiB.
pub async fn fetch(
    options: &HttpOptions,
    request: impl TryInto<Request>,
) -> Result<(u16, HeaderMap, Vec<u8>)> {
    let mut request: Request =
        request.try_into().map_err(|_| Error::config("a credential server's URL is not valid"))?;
    let url = BaseUrl(request.url().clone());
    let client = match url.0.scheme() {
        "http" => client::direct(METADATA_CONNECT_TIMEOUT)?,
        _ => client::build(&url, options)?,
    };
    let broken = |fault: reqwest::Error| {
        let fault = error::chain(&fault.without_url());
        Error::new(ErrorKind::Transport, format!("the request to {url:?} failed: {fault}"))
    };
    *request.timeout_mut() = Some(TIMEOUT);
    let mut response = client.execute(request).await.map_err(broken)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BYTES {
            let message = format!("{url:?} answered with over {MAX_BYTES} bytes");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
    }
    Ok((response.status().as_u16(), std::mem::take(response.headers_mut()), body))
}
