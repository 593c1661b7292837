//! [`Scenario::Served`] over TLS, in HTTP/2 for a client that offers it and HTTP/1.1 for the others.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use common::{Backend, STREAMS_PER_CONNECTION, Scenario, words};
use h2::{RecvStream, server::SendResponse};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep_until};
use tokio_rustls::rustls::{ServerConfig, crypto::aws_lc_rs};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::http::{HEAD, Request, TERMINATOR, push_chunk};
use crate::{Server, destination, events, short_reply};

type Socket = TlsStream<TcpStream>;

/// Starts listening on a thread of its own.
pub fn start(server: Arc<Server>, root_file: &Path) -> Result<SocketAddr> {
    let acceptor = acceptor(root_file)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
    let address = listener.local_addr()?;
    let accept = async move {
        for connection in 0.. {
            let (socket, _) = listener.accept().await?;
            let server = Arc::clone(&server);
            tokio::spawn(reported(serve(server, acceptor.clone(), socket, connection)));
        }
        Ok(())
    };
    thread::spawn(move || runtime.block_on(reported(accept)));
    Ok(address)
}

fn acceptor(root_file: &Path) -> Result<TlsAcceptor> {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
    fs::write(root_file, root.pem())?;
    let key = KeyPair::generate()?;
    let leaf = CertificateParams::new([Ipv4Addr::LOCALHOST.to_string()])?.signed_by(&key, &root)?;
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![leaf.der().clone()], key.into())?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}

/// Prints the error of `work`, unless it only means that a client has hung up.
async fn reported(work: impl Future<Output = Result<()>>) {
    if let Err(error) = work.await
        && !error.is::<io::Error>()
        && !error.is::<h2::Error>()
    {
        eprintln!("server: {error:#}");
    }
}

async fn serve(
    server: Arc<Server>,
    tls: TlsAcceptor,
    socket: TcpStream,
    connection: usize,
) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut socket = tls.accept(socket).await?;
    if socket.get_ref().1.alpn_protocol() == Some(b"h2") {
        let mut streams = h2::server::Builder::new()
            .max_concurrent_streams(STREAMS_PER_CONNECTION as u32)
            .handshake(socket)
            .await?;
        while let Some((request, respond)) = streams.accept().await.transpose()? {
            tokio::spawn(reported(answer_http2(Arc::clone(&server), connection, request, respond)));
        }
        return Ok(());
    }
    while let Some(request) = read_request(&mut socket).await? {
        answer(&server, connection, &request.path, Sink::Http1(&mut socket, HEAD.to_vec())).await?;
    }
    Ok(())
}

/// The requests are small, so each read parses all that has come.
async fn read_request(socket: &mut Socket) -> Result<Option<Request>> {
    let mut received = Vec::with_capacity(2048);
    while socket.read_buf(&mut received).await? > 0 {
        if memchr::memmem::find(&received, b"\r\n\r\n").is_some() {
            match Request::read(&mut &received[..]) {
                Err(unfinished) if unfinished.is::<io::Error>() => {}
                request => return request,
            }
        }
    }
    Ok(None)
}

async fn answer_http2(
    server: Arc<Server>,
    connection: usize,
    request: http::Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Result<()> {
    let (head, mut body) = request.into_parts();
    while let Some(data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
    }
    let response = http::Response::builder()
        .header("content-type", "text/event-stream")
        .header("request-id", "req_1")
        .header("x-ratelimit-remaining-requests", "9");
    let stream = respond.send_response(response.body(())?, false)?;
    answer(&server, connection, head.uri.path(), Sink::Http2(stream)).await
}

async fn answer(server: &Server, connection: usize, path: &str, mut sink: Sink<'_>) -> Result<()> {
    static REPLIES: LazyLock<[Vec<String>; 3]> = LazyLock::new(|| {
        Backend::ALL.map(|backend| events::text(backend, 0, words(Scenario::SERVED_REPLY)))
    });
    let (route, backend) = destination(path)?;
    let Scenario::Served(sessions) = route.scenario else {
        bail!("{route} is not played over TLS")
    };
    if server.is_warm_up(route) {
        return sink.send(&short_reply(backend, 0), true).await;
    }
    let (place, mut pacing_starts) = server.with_run(route.run, |run| {
        let place = run.count(connection);
        run.traffic.is_http2 = matches!(sink, Sink::Http2(_));
        if place + 1 == sessions {
            // The pause lets the client see the last stream open before the deltas come.
            run.pacing_starts.send_replace(Some(Instant::now() + 5 * Scenario::SERVED_PAUSE));
        }
        (place, run.pacing_starts.subscribe())
    });

    let (opening, rest) = REPLIES[backend as usize].split_at(events::before_text(backend) + 1);
    let (deltas, closing) = rest.split_at(Scenario::SERVED_REPLY - 1);
    sink.send(opening, false).await?;
    let start = (*pacing_starts.wait_for(Option::is_some).await?).context("no start")?;
    // The streams' deltas are spread evenly over time. Neighbours in time are on different
    // connections, whether a client fills its connections one by one or uses them in turn.
    let phase = place * (STREAMS_PER_CONNECTION + 1) % sessions;
    let mut due = start + Scenario::SERVED_PAUSE.mul_f64(phase as f64 / sessions as f64);
    for delta in deltas.chunks(1) {
        sleep_until(due).await;
        sink.send(delta, false).await?;
        due += Scenario::SERVED_PAUSE;
    }
    sink.send(closing, true).await
}

/// Where a reply goes. Each event is a chunk or a frame of its own.
enum Sink<'a> {
    /// With the bytes that the next write begins with.
    Http1(&'a mut Socket, Vec<u8>),
    Http2(h2::SendStream<Bytes>),
}

impl Sink<'_> {
    async fn send(&mut self, events: &[String], is_end: bool) -> Result<()> {
        match self {
            Self::Http1(socket, wire) => {
                events.iter().for_each(|event| push_chunk(wire, event.as_bytes()));
                wire.extend_from_slice(if is_end { TERMINATOR } else { b"" });
                socket.write_all(wire).await?;
                socket.flush().await?;
                wire.clear();
            }
            Self::Http2(stream) => {
                for (index, event) in events.iter().enumerate() {
                    stream.send_data(event.clone().into(), is_end && index + 1 == events.len())?;
                }
            }
        }
        Ok(())
    }
}
