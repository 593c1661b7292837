//! A TCP relay on loopback that counts, delays and intercepts a client's requests.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::oneshot,
    time::sleep,
};

use crate::postgres_server::Server;

pub struct Relay {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    connections: usize,
    round_trips: usize,
    bytes: usize,
    trap: Option<oneshot::Sender<Intercepted>>,
}

/// A request that the server has not got, and both ends of its connection.
pub struct Intercepted {
    pub request: Vec<u8>,
    pub client: TcpStream,
    pub server: TcpStream,
}

impl Relay {
    /// Each round trip takes `delay` longer.
    pub async fn start(server: &Server, delay: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = Server::url_at(listener.local_addr().unwrap().port());
        let (state, port) = (Arc::<Mutex<State>>::default(), server.port);
        let shared = Arc::clone(&state);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                shared.lock().unwrap().connections += 1;
                tokio::spawn(forward(client, port, delay, Arc::clone(&shared)));
            }
        });
        Self { url, state }
    }

    pub fn connections(&self) -> usize {
        self.state.lock().unwrap().connections
    }

    /// Since the last call.
    pub fn round_trips(&self) -> usize {
        std::mem::take(&mut self.state.lock().unwrap().round_trips)
    }

    /// In both directions, since the last call.
    #[allow(dead_code, reason = "for a benchmark that shares this module")]
    pub fn bytes(&self) -> usize {
        std::mem::take(&mut self.state.lock().unwrap().bytes)
    }

    /// Takes the next request out of the relay, with its connection.
    pub fn intercept(&self) -> oneshot::Receiver<Intercepted> {
        let (trap, caught) = oneshot::channel();
        self.state.lock().unwrap().trap = Some(trap);
        caught
    }
}

async fn forward(
    mut client: TcpStream,
    port: u16,
    delay: Duration,
    state: Arc<Mutex<State>>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut request, mut answer) = (Vec::with_capacity(1 << 16), Vec::with_capacity(1 << 16));
    let mut is_answered = true;
    loop {
        let read = tokio::select! {
            read = client.read_buf(&mut request) => read?,
            read = server.read_buf(&mut answer) => read?,
        };
        if read == 0 {
            return Ok(());
        }
        state.lock().unwrap().bytes += read;
        if request.is_empty() {
            is_answered = true;
        } else if std::mem::take(&mut is_answered) {
            let trap = state.lock().unwrap().trap.take();
            if let Some(trap) = trap {
                drop(trap.send(Intercepted { request, client, server }));
                return Ok(());
            }
            state.lock().unwrap().round_trips += 1;
            // Even a sleep of no time lasts until the timer's next millisecond.
            if !delay.is_zero() {
                sleep(delay).await;
            }
        }
        server.write_all(&request).await?;
        client.write_all(&answer).await?;
        request.clear();
        answer.clear();
    }
}
