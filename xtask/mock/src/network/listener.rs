//! A loopback port with a runtime of its own, so that it serves blocking and async tests alike.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::{Builder, Runtime};

/// Enough for a thousand calls at once, each of which holds up to six sockets in this process.
const OPEN_FILES: u64 = 16_384;
const BACKLOG: u32 = 2048;

/// Dropping it closes the port and all its connections.
pub(super) struct Listener {
    pub(super) address: SocketAddr,
    runtime: Option<Runtime>,
}

impl Listener {
    /// Runs `serve` in a task for each connection.
    pub(super) fn start<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> io::Result<Self>
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        rlimit::increase_nofile_limit(OPEN_FILES)?;
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = socket.local_addr()?;
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().build()?;
        let listener = {
            let _context = runtime.enter();
            socket.listen(BACKLOG)?
        };
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let _ = client.set_nodelay(true);
                tokio::spawn(serve(client));
            }
        });
        Ok(Self { address, runtime: Some(runtime) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A plain drop would block, which is not allowed in an async test.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

pub(super) async fn connect(server: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(server).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}
