//! A proxy that tunnels by HTTP's CONNECT or by SOCKS5.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Notify;

use super::listener::{Listener, connect};

const SOCKS_VERSION: u8 = 5;

type Client = BufReader<TcpStream>;

/// A proxy to one server. It refuses a tunnel to any other address.
pub struct Proxy {
    listener: Listener,
    tunnels: Arc<Tunnels>,
}

#[derive(Default)]
struct Tunnels {
    opened: AtomicUsize,
    frozen: Notify,
}

impl Proxy {
    /// Starts a proxy that speaks both CONNECT and SOCKS5, and reaches only `server`.
    #[expect(clippy::expect_used, reason = "no test can go on without its proxy")]
    pub fn to(server: SocketAddr) -> Self {
        let tunnels = Arc::<Tunnels>::default();
        let shared = Arc::clone(&tunnels);
        let listener = Listener::start(move |client| serve(client, server, Arc::clone(&shared)));
        Self { listener: listener.expect("a free loopback port"), tunnels }
    }

    /// The proxy's URL with this scheme: `http`, `socks5` or `socks5h`.
    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.listener.address)
    }

    /// How many tunnels it has opened.
    pub fn tunnels(&self) -> usize {
        self.tunnels.opened.load(SeqCst)
    }

    /// Stops forwarding in the open tunnels and does not close them, as a router does that has
    /// forgotten a connection. New tunnels work.
    pub fn freeze(&self) {
        self.tunnels.frozen.notify_waiters();
    }
}

async fn serve(client: TcpStream, server: SocketAddr, tunnels: Arc<Tunnels>) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let is_socks = client.fill_buf().await?.first() == Some(&SOCKS_VERSION);
    let target =
        if is_socks { socks_target(&mut client).await? } else { http_target(&mut client).await? };
    let allowed = target == server.to_string();
    let answer: &[u8] = match (is_socks, allowed) {
        (true, true) => &[SOCKS_VERSION, 0, 0, 1, 0, 0, 0, 0, 0, 0],
        (true, false) => &[SOCKS_VERSION, 2, 0, 1, 0, 0, 0, 0, 0, 0],
        (false, true) => b"HTTP/1.1 200 OK\r\n\r\n",
        (false, false) => b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n",
    };
    client.write_all(answer).await?;
    if allowed {
        tunnels.opened.fetch_add(1, SeqCst);
        let mut server = connect(server).await?;
        tokio::select! {
            biased;
            () = tunnels.frozen.notified() => std::future::pending().await,
            copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied?,
        };
    }
    Ok(())
}

/// Reads a request's head, and returns the `host:port` of a CONNECT or else nothing.
async fn http_target(client: &mut Client) -> io::Result<String> {
    let mut lines = client.lines();
    let first = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let target = first.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next());
    Ok(target.unwrap_or_default().to_owned())
}

/// Agrees on no authentication, and returns the `host:port` that the client asks for (RFC 1928).
async fn socks_target(client: &mut Client) -> io::Result<String> {
    let _version = client.read_u8().await?;
    let _methods = counted_bytes(client).await?;
    client.write_all(&[SOCKS_VERSION, 0]).await?;
    let [_version, _command, _reserved, address_type] = client.read_u32().await?.to_be_bytes();
    let host = match address_type {
        1 => Ipv4Addr::from(client.read_u32().await?).to_string(),
        3 => String::from_utf8_lossy(&counted_bytes(client).await?).into_owned(),
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    Ok(format!("{host}:{}", client.read_u16().await?))
}

async fn counted_bytes(client: &mut Client) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}
