//! TLS in front of a [`Mock`], with HTTP/1.1 and HTTP/2.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use hyper::body::Incoming;
use hyper::{Request, Response, Version, client, server, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::{ServerConfig, crypto::aws_lc_rs};

use super::listener::{Listener, connect};
use crate::server::Mock;

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// The versions of HTTP that a [`Tls`] server offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Versions {
    /// HTTP/1.1 alone.
    Http1,
    /// HTTP/2 for a client that offers it, and HTTP/1.1 for the others, as the vendors do.
    Both {
        /// The most requests at once on one HTTP/2 connection.
        max_streams: u32,
    },
}

/// An `https` address for a [`Mock`], with a certificate from a root of its own.
pub struct Tls {
    listener: Listener,
    root: String,
    front: Arc<Front>,
}

struct Front {
    acceptor: TlsAcceptor,
    versions: Versions,
    mock: SocketAddr,
    http1_connections: AtomicUsize,
    http2_connections: AtomicUsize,
    refusals_left: AtomicUsize,
    going_away: Notify,
}

impl Tls {
    /// Serves `mock` with a certificate for `127.0.0.1`.
    pub fn new(mock: &Mock, versions: Versions) -> Self {
        Self::named(mock, versions, "127.0.0.1")
    }

    /// Serves `mock` with a certificate for the host `name`. The URL still names `127.0.0.1`.
    #[expect(clippy::expect_used, reason = "no test can go on without its server")]
    pub fn named(mock: &Mock, versions: Versions, name: &str) -> Self {
        let (acceptor, root) = acceptor(name, versions).expect("a certificate");
        let front = Arc::new(Front {
            acceptor,
            versions,
            mock: mock.address(),
            http1_connections: AtomicUsize::new(0),
            http2_connections: AtomicUsize::new(0),
            refusals_left: AtomicUsize::new(0),
            going_away: Notify::new(),
        });
        let server = Arc::clone(&front);
        let listener = Listener::start(move |client| Arc::clone(&server).serve(client));
        Self { listener: listener.expect("a free loopback port"), root, front }
    }

    /// The base URL, `https://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("https://{}", self.listener.address)
    }

    /// The address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// The certificate that a client must trust, as PEM.
    pub fn root_certificate(&self) -> String {
        self.root.clone()
    }

    /// How many handshakes have agreed on HTTP/1.1.
    pub fn http1_connections(&self) -> usize {
        self.front.http1_connections.load(SeqCst)
    }

    /// How many handshakes have agreed on HTTP/2.
    pub fn http2_connections(&self) -> usize {
        self.front.http2_connections.load(SeqCst)
    }

    /// Answers the next `count` HTTP/2 requests with `REFUSED_STREAM`. The mock does not see them.
    pub fn refuse_streams(&self, count: usize) {
        self.front.refusals_left.store(count, SeqCst);
    }

    /// Sends `GOAWAY` on the open HTTP/2 connections, as a server does before it restarts. Their
    /// requests in flight are finished.
    pub fn go_away(&self) {
        self.front.going_away.notify_waiters();
    }
}

impl Front {
    async fn serve(self: Arc<Self>, client: TcpStream) -> io::Result<()> {
        let mut client = self.acceptor.accept(client).await?;
        let mock = self.mock;
        if let Versions::Both { max_streams } = self.versions
            && client.get_ref().1.alpn_protocol() == Some(b"h2")
        {
            self.http2_connections.fetch_add(1, SeqCst);
            let mut http2 = server::conn::http2::Builder::new(TokioExecutor::new());
            http2.max_concurrent_streams(max_streams);
            let service = service_fn(|request| {
                let left = self.refusals_left.try_update(SeqCst, SeqCst, |n| n.checked_sub(1));
                async move {
                    if left.is_ok() {
                        return Err(h2::Error::from(h2::Reason::REFUSED_STREAM));
                    }
                    forward(request, mock).await.map_err(|_| h2::Reason::INTERNAL_ERROR.into())
                }
            });
            let mut served = std::pin::pin!(http2.serve_connection(TokioIo::new(client), service));
            tokio::select! {
                ended = &mut served => return ended.map_err(io::Error::other),
                () = self.going_away.notified() => served.as_mut().graceful_shutdown(),
            }
            return served.await.map_err(io::Error::other);
        }
        self.http1_connections.fetch_add(1, SeqCst);
        tokio::io::copy_bidirectional(&mut client, &mut connect(mock).await?).await.map(drop)
    }
}

/// Passes one HTTP/2 request to the mock, on an HTTP/1.1 connection of its own.
async fn forward(mut request: Request<Incoming>, mock: SocketAddr) -> Fallible<Response<Incoming>> {
    let socket = TokioIo::new(connect(mock).await?);
    let (mut sender, connection) = client::conn::http1::handshake(socket).await?;
    tokio::spawn(connection);
    *request.uri_mut() = request.uri().path_and_query().cloned().ok_or("no path")?.into();
    *request.version_mut() = Version::HTTP_11;
    Ok(sender.send_request(request).await?)
}

/// Returns the acceptor for the host `name`, and the root of its certificate as PEM.
fn acceptor(name: &str, versions: Versions) -> Fallible<(TlsAcceptor, String)> {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let leaf = CertificateParams::new([name.to_owned()])?.signed_by(&key, &root)?;
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![leaf.der().clone()], key.into())?;
    config.alpn_protocols = match versions {
        Versions::Http1 => vec![b"http/1.1".into()],
        Versions::Both { .. } => vec![b"h2".into(), b"http/1.1".into()],
    };
    Ok((TlsAcceptor::from(Arc::new(config)), root.pem()))
}
