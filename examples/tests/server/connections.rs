//! Signals, and clients that stall.

use std::time::Duration;

use agentkit_mock::{End, Mock, Reply};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use crate::{
    client::{Events, text},
    replica::{PATIENCE, Replica, until},
    turns::stalled,
};

const HEAD: &str = "POST /api/sessions/s/turns HTTP/1.1\r\nhost: localhost\r\n\
                    content-type: application/json\r\ncontent-length: 14\r\n\r\n";
const BODY: &str = r#"{"text":"Hi."}"#;

impl Replica {
    /// A connection with a small receive buffer, on which `sent` was written.
    async fn connect(&self, sent: &str) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(4096).unwrap();
        let address = self.url.strip_prefix("http://").unwrap().parse().unwrap();
        let mut stream = socket.connect(address).await.unwrap();
        stream.write_all(sent.as_bytes()).await.unwrap();
        stream
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.process.id().unwrap());
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Waits for a clean exit, and starts another replica on the same store.
    pub async fn successor(&mut self, model: &Mock) -> Self {
        assert!(timeout(PATIENCE, self.process.wait()).await.unwrap().unwrap().success());
        Self::start(model, &["--store", &self.store()]).await
    }
}

/// More than the sockets' buffers hold, and then it stalls.
fn flood() -> Reply {
    let many_deltas = |frames: &mut Vec<String>| {
        let at = frames.iter().position(|frame| frame.contains("Once")).unwrap();
        let large = frames[at].replace("Once", &"x".repeat(40_000));
        frames.splice(at.., std::iter::repeat_n(large, 250));
    };
    Reply::new().text("Once upon a time").edit(many_deltas).end(End::Stall)
}

#[tokio::test]
async fn a_running_turn_finishes_after_a_signal() {
    for signal in ["TERM", "INT"] {
        let model = Mock::script([Reply::new().text("The end.").delay(Duration::from_secs(1))]);
        let mut server = Replica::start(&model, &["--grace", "100"]).await;
        let (events, ()) = tokio::join!(Events::all(server.turn("s", "A story.")), async {
            until("the model's request", async || model.requests().len() == 1).await;
            server.signal(signal);
        });
        assert_eq!(text(&events), "The end.");
        assert_eq!(server.successor(&model).await.show("s").await["state"], "idle");
    }
}

#[tokio::test]
async fn turns_that_outlast_the_grace_get_an_error_and_give_back_their_leases() {
    let model = Mock::answer(|request| if request.index == 0 { flood() } else { stalled() });
    let mut server = Replica::start(&model, &["--grace", "0", "--client-timeout", "100"]).await;
    let _never_read = server.connect(&format!("{HEAD}{BODY}")).await;
    until("the model's request", async || model.requests().len() == 1).await;
    let mut streams = Vec::new();
    for id in 0..50 {
        let mut events = Events::open(server.turn(&id.to_string(), "A story."));
        while events.next().await.unwrap()["type"] != "text_delta" {}
        streams.push(events);
    }
    server.signal("TERM");
    for mut events in streams {
        let last = events.next().await.unwrap();
        assert_eq!((&last["type"], &last["kind"]), (&"error".into(), &"cancelled".into()));
    }
    let next = server.successor(&model).await;
    for id in (0..50).map(|id| id.to_string()).chain(["s".into()]) {
        assert_eq!(next.show(&id).await["state"], "interrupted", "{id}");
    }
}

#[tokio::test]
async fn a_client_that_stops_sending_is_disconnected() {
    let model = Mock::script([]);
    let server = Replica::start(&model, &["--client-timeout", "2"]).await;
    let get = "GET /api/sessions HTTP/1.1\r\nhost: localhost\r\n";
    let cases = [
        (String::new(), ""),
        (HEAD[..40].into(), ""),
        (format!("{HEAD}{}", &BODY[..5]), "HTTP/1.1 408"),
        (format!("{get}\r\n"), "HTTP/1.1 200"),
        (format!("{get}content-length: 9\r\n\r\nhalf"), "HTTP/1.1 200"),
    ];
    let closed = cases.iter().map(async |(sent, status)| {
        let (mut stream, mut answer) = (server.connect(sent).await, String::new());
        timeout(PATIENCE, stream.read_to_string(&mut answer)).await.unwrap().unwrap();
        assert!(answer.starts_with(status), "{sent:?} got {answer:?}");
    });
    futures::future::join_all(closed).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_turn() {
    let model = Mock::script([flood()]);
    let server = Replica::start(&model, &["--client-timeout", "2"]).await;
    let _never_read = server.connect(&format!("{HEAD}{BODY}")).await;
    until("the model's request", async || model.requests().len() == 1).await;
    until("the lease end", async || server.show("s").await["state"] == "interrupted").await;
    until("the model's request close", async || model.open_connections() == 0).await;
}
