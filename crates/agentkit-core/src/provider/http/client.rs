//! Builds what reqwest sends with: the client, with its proxy and certificates, and a body.

use std::{pin::Pin, task::Context, task::Poll, time::Duration};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use reqwest::{Certificate, Client, ClientBuilder, Proxy, redirect::Policy};

use super::{connect::SharedHandshake, options::BaseUrl, options::HttpOptions};
use crate::data::{error, error::Error, error::Result};
use crate::provider::encoded::Encoded;

/// What one paused reader can hold of an HTTP/2 connection's window, and the whole window. With
/// hyper's defaults of 2 and 5 MiB, three paused readers would stop every call on the connection.
const HTTP2_STREAM_WINDOW: u32 = 256 << 10;
const HTTP2_CONNECTION_WINDOW: u32 = 1 << 30;
/// How long an HTTP/2 connection may be silent before a ping, and then before it counts as dead.
const PING_WAIT: Duration = Duration::from_secs(20);
/// A body up to this size is sent as one piece. In HTTP/2 each piece is a frame, and a server may
/// close a connection that has too many small frames waiting, as the `h2` crate does.
const JOINED_BYTES: usize = 16 << 10;
const PROXY_SCHEMES: [&str; 6] = ["http", "https", "socks4", "socks4a", "socks5", "socks5h"];

pub(super) fn build(url: &BaseUrl, options: &HttpOptions) -> Result<Client> {
    let mut builder = Client::builder()
        .user_agent(concat!("agentkit/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(options.connect_timeout)
        .redirect(Policy::none())
        .retry(reqwest::retry::never());
    builder = if options.offers_http2(url) {
        // A dead connection must be gone before a call on it times out, or the retry would use it.
        let ping_wait = PING_WAIT.min(options.idle_timeout / 3);
        builder
            .connector_layer(tower_layer::layer_fn(SharedHandshake::new))
            .http2_keep_alive_interval(ping_wait)
            .http2_keep_alive_timeout(ping_wait)
            .http2_keep_alive_while_idle(true)
            .http2_initial_stream_window_size(HTTP2_STREAM_WINDOW)
            .http2_initial_connection_window_size(HTTP2_CONNECTION_WINDOW)
    } else {
        builder.http1_only()
    };
    // By reqwest's default, the kernel gives up after 30 s on a request that the server has not
    // read yet. The kernel takes the limit in milliseconds, as an `i32`.
    #[cfg(any(target_os = "android", target_os = "fuchsia", target_os = "linux"))]
    {
        let longest = Duration::from_millis(i32::MAX as u64);
        builder = builder.tcp_user_timeout(options.idle_timeout.min(longest));
    }
    if let Some(proxy_url) = &options.proxy {
        builder = builder.proxy(proxy(proxy_url)?);
    } else if url.is_loopback() {
        builder = builder.no_proxy();
    }
    let builder = with_roots(builder, url, options)?;
    builder.build().map_err(|error| invalid("the HTTP client could not be set up", error))
}

fn proxy(url: &str) -> Result<Proxy> {
    // reqwest accepts any scheme, and then connects directly if it does not know it.
    if let Some((scheme, _)) = url.trim().split_once("://")
        && !PROXY_SCHEMES.iter().any(|known| scheme.eq_ignore_ascii_case(known))
    {
        let known = PROXY_SCHEMES.join(", ");
        return Err(Error::config(format!("the proxy URL is not valid: use a scheme of {known}")));
    }
    Proxy::all(url).map_err(|error| invalid("the proxy URL is not valid", error))
}

fn with_roots(
    builder: ClientBuilder,
    url: &BaseUrl,
    options: &HttpOptions,
) -> Result<ClientBuilder> {
    let mut roots = Vec::new();
    for pem in &options.root_certificates {
        match Certificate::from_pem_bundle(pem) {
            Ok(found) if !found.is_empty() => roots.extend(found),
            _ => return Err(Error::config("`root_certificates` holds no PEM certificate")),
        }
    }
    // A local plain server needs no trust store, which takes time to load and may be missing.
    let plain = url.0.scheme() == "http" && url.is_loopback() && options.proxy.is_none();
    Ok(if plain { builder.tls_certs_only(roots) } else { builder.tls_certs_merge(roots) })
}

fn invalid(what: &str, error: reqwest::Error) -> Error {
    Error::config(format!("{what}: {}", error::chain(&error.without_url())))
}

/// A body of shared pieces.
pub(super) fn body(pieces: &[Encoded]) -> reqwest::Body {
    let filled: Vec<Bytes> = pieces.iter().filter(|p| !p.is_empty()).map(|p| p.0.clone()).collect();
    match filled.iter().map(Bytes::len).sum() {
        ..=JOINED_BYTES => filled.concat().into(),
        bytes => streamed_body(bytes, filled.into_iter().map(Ok)),
    }
}

/// A body whose `pieces` add up to `bytes`, so it is sent with `content-length` and is not chunked.
pub(super) fn streamed_body(
    bytes: usize,
    pieces: impl Iterator<Item = Result<Bytes>> + Send + Sync + Unpin + 'static,
) -> reqwest::Body {
    reqwest::Body::wrap(Pieces { pieces, bytes_left: bytes })
}

struct Pieces<I> {
    pieces: I,
    bytes_left: usize,
}

impl<I: Iterator<Item = Result<Bytes>> + Unpin> Body for Pieces<I> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        Poll::Ready(self.pieces.next().map(|piece| {
            let piece = piece?;
            self.bytes_left = self.bytes_left.saturating_sub(piece.len());
            Ok(Frame::data(piece))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.bytes_left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes_left as u64)
    }
}
