//! The sandbox's only way out: an HTTP proxy that reaches the open hosts.

use std::{
    io,
    net::SocketAddr,
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpStream, UnixListener, UnixStream, lookup_host},
    runtime,
    sync::oneshot,
    task::JoinSet,
    time::timeout,
};

use super::hosts::Hosts;
use crate::util::{host::Host, locked};

const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_BYTES: u64 = 64 * 1024;
/// For reading a request's head and connecting to its host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Dropping it closes its connections.
pub(super) struct Proxy {
    hosts: Arc<Mutex<Hosts>>,
    _stop: oneshot::Sender<()>,
}

impl Proxy {
    /// It has a thread of its own, since a job goes on while the caller's runtime is blocked.
    pub(super) fn start(socket: &Path) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _context = runtime.enter();
            UnixListener::bind(socket)?
        };
        let (stop, stopped) = oneshot::channel();
        let proxy = Self { hosts: Arc::default(), _stop: stop };
        let hosts = Arc::clone(&proxy.hosts);
        thread::Builder::new().name("agentkit-proxy".into()).spawn(move || {
            runtime.spawn(accept(listener, hosts));
            let _ = runtime.block_on(stopped);
        })?;
        Ok(proxy)
    }

    pub(super) fn hosts(&self) -> MutexGuard<'_, Hosts> {
        locked(&self.hosts)
    }
}

async fn accept(listener: UnixListener, hosts: Arc<Mutex<Hosts>>) {
    let mut connections = JoinSet::new();
    loop {
        // Finished connections count until they are joined, so this waits only if all are open.
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((client, _)) => drop(connections.spawn(serve(client, Arc::clone(&hosts)))),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn serve(client: UnixStream, hosts: Arc<Mutex<Hosts>>) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let connected = timeout(CONNECT_TIMEOUT, connect(&mut client, &hosts)).await;
    match connected.map_err(io::Error::from).flatten() {
        Ok(mut server) => copy_bidirectional(&mut client, &mut server).await.map(drop),
        Err(cause) => {
            let status = match cause.kind() {
                io::ErrorKind::PermissionDenied => "403 Forbidden",
                io::ErrorKind::InvalidData => "400 Bad Request",
                _ => "502 Bad Gateway",
            };
            let answer =
                format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\nSandbox proxy: {cause}\n");
            client.write_all(answer.as_bytes()).await
        }
    }
}

/// Reads one request's head and connects to its host. All later bytes go to that host.
async fn connect(
    client: &mut BufReader<UnixStream>,
    hosts: &Mutex<Hosts>,
) -> io::Result<TcpStream> {
    let malformed = || io::Error::new(io::ErrorKind::InvalidData, "not a proxy request");
    let (mut head, mut limited) = (String::new(), (&mut *client).take(MAX_HEAD_BYTES));
    while !head.ends_with("\r\n\r\n") {
        if limited.read_line(&mut head).await? == 0 {
            return Err(malformed());
        }
    }
    let request = Request::parse(&head).ok_or_else(malformed)?;
    let host = &request.host;
    let refused = |why| io::Error::new(io::ErrorKind::PermissionDenied, format!("{host} {why}"));
    // The name is not even looked up before this, since a lookup carries data out.
    if !locked(hosts).admit(host) {
        return Err(refused("is not open"));
    }
    let found = lookup_host((host.name.as_str(), host.port.unwrap_or(80))).await?;
    let addresses: Vec<SocketAddr> = found.filter(|found| host.may_be_at(found.ip())).collect();
    if addresses.is_empty() {
        return Err(refused("leads to a local address"));
    }
    let mut server = TcpStream::connect(&addresses[..]).await?;
    match request.forwarded_head {
        Some(head) => server.write_all(head.as_bytes()).await?,
        None => client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").await?,
    }
    Ok(server)
}

struct Request {
    host: Host,
    /// What the server gets first. A tunnel has none.
    forwarded_head: Option<String>,
}

impl Request {
    fn parse(head: &str) -> Option<Self> {
        let (method, rest) = head.split_once(' ')?;
        let (target, rest) = rest.split_once(' ')?;
        if method == "CONNECT" {
            return Some(Self { host: Host::parse(target)?, forwarded_head: None });
        }
        let url = target.strip_prefix("http://")?;
        let (authority, path) = url.split_once('/').unwrap_or((url, ""));
        let is_for_proxy = |line: &&str| {
            let line = line.to_ascii_lowercase();
            line.starts_with("connection:") || line.starts_with("proxy-")
        };
        let lines: Vec<_> = rest.trim_end().lines().filter(|line| !is_for_proxy(line)).collect();
        // The client must not send its next request, perhaps for another host, on this connection.
        let head = format!("{method} /{path} {}\r\nConnection: close\r\n\r\n", lines.join("\r\n"));
        Some(Self { host: Host::parse(authority)?, forwarded_head: Some(head) })
    }
}
