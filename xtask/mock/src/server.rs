//! The server: accepts connections, judges requests, and keeps the record.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufReader};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use crate::batch::{self, Batches};
use crate::render::{self, Scene};
use crate::reply::{Body, End, Fault, Reply, Usage};
use crate::request::{Protocol, Request};
use crate::rules::{self, Dialect, Violation};
use crate::wire;

type Answer = Box<dyn Fn(&Request) -> Reply + Send + Sync>;

/// Settings for a [`Mock`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    dialect: Dialect,
    context_limit: Option<u64>,
    pub(crate) request_limit: Option<usize>,
    unchecked: bool,
}

impl Options {
    /// Behaves as this server does on Chat Completions.
    pub fn dialect(mut self, dialect: Dialect) -> Self {
        self.dialect = dialect;
        self
    }

    /// Answers with the vendor's overflow error when [`Request::tokens`] exceeds `tokens`. That is
    /// no violation, and takes no reply from the script.
    pub fn context_limit(mut self, tokens: u64) -> Self {
        self.context_limit = Some(tokens);
        self
    }

    /// Answers with the vendor's 413 when a request's body exceeds `bytes`, in place of
    /// [`Protocol::max_request_bytes`]. That is no violation, and takes no reply from the script.
    pub fn request_limit(mut self, bytes: usize) -> Self {
        self.request_limit = Some(bytes);
        self
    }

    /// Applies no protocol's rules, for a server of something else, such as tokens.
    pub fn unchecked(mut self) -> Self {
        self.unchecked = true;
        self
    }

    /// Like [`Mock::script`].
    pub fn script(self, replies: impl IntoIterator<Item = Reply>) -> Mock {
        Mock::start(self, replies.into_iter().collect(), None)
    }

    /// Like [`Mock::answer`].
    pub fn answer(self, answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Mock {
        Mock::start(self, VecDeque::new(), Some(Box::new(answer)))
    }
}

/// A running server.
pub struct Mock(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    address: SocketAddr,
    pub(crate) options: Options,
    answer: Option<Answer>,
    state: Mutex<State>,
    pub(crate) batches: Mutex<Batches>,
}

#[derive(Default)]
struct State {
    script: VecDeque<Reply>,
    requests: Vec<Arc<Request>>,
    violations: Vec<Violation>,
    overflows: usize,
    connections: usize,
    open: HashMap<usize, Arc<TcpStream>>,
    stopped: bool,
}

impl Mock {
    /// Gives these replies in order. A request beyond them is a violation.
    pub fn script(replies: impl IntoIterator<Item = Reply>) -> Self {
        Options::default().script(replies)
    }

    /// Asks `answer` for each reply.
    pub fn answer(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Options::default().answer(answer)
    }

    #[expect(clippy::expect_used, reason = "no test can go on without its server")]
    fn start(options: Options, script: VecDeque<Reply>, answer: Option<Answer>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free loopback port");
        let address = listener.local_addr().expect("the listener's address");
        let state = Mutex::new(State { script, ..State::default() });
        let shared =
            Arc::new(Shared { address, options, answer, state, batches: Mutex::default() });
        let server = Arc::clone(&shared);
        thread::spawn(move || server.accept(&listener));
        Self(shared)
    }

    /// The base URL, `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://{}", self.0.address)
    }

    /// The address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Adds replies to the script. They come before an [`answer`](Self::answer) closure's.
    pub fn push(&self, replies: impl IntoIterator<Item = Reply>) {
        self.0.state().script.extend(replies);
    }

    /// Every model request so far, refused ones and those of ended batches included.
    pub fn requests(&self) -> Vec<Arc<Request>> {
        self.0.state().requests.clone()
    }

    /// The newest request. Panics if there is none.
    #[track_caller]
    #[expect(clippy::expect_used, reason = "this is an assertion")]
    pub fn last(&self) -> Arc<Request> {
        self.0.state().requests.last().cloned().expect("the server got no request")
    }

    /// How many connections clients have opened.
    pub fn connections(&self) -> usize {
        self.0.state().connections
    }

    /// How many connections are open now.
    pub fn open_connections(&self) -> usize {
        self.0.state().open.len()
    }

    /// How many requests exceeded the context limit or the limit on their size.
    pub fn overflows(&self) -> usize {
        self.0.state().overflows
    }

    /// The rules broken so far.
    pub fn violations(&self) -> Vec<Violation> {
        self.0.state().violations.clone()
    }

    /// Panics, showing the request, if any broke a rule.
    #[track_caller]
    #[expect(clippy::panic, reason = "this is an assertion")]
    pub fn assert_valid(&self) {
        if let Some(Violation { request, message, .. }) = self.violations().first() {
            let requests = self.requests();
            let body = requests.get(*request).map_or("", |request| &request.body);
            panic!("request {request} was refused: {message}\n{body:.8000}");
        }
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.stopped = true;
        for socket in state.open.values() {
            let _ = socket.shutdown(Shutdown::Both);
        }
        // Wakes the thread that waits in `accept`.
        let _ = TcpStream::connect(self.0.address);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn accept(self: Arc<Self>, listener: &TcpListener) {
        for socket in listener.incoming().flatten().map(Arc::new) {
            let mut state = self.state();
            if state.stopped {
                return;
            }
            let connection = state.connections;
            state.connections += 1;
            state.open.insert(connection, Arc::clone(&socket));
            let open = Open { server: Arc::clone(&self), connection };
            thread::spawn(move || open.server().serve(&socket, connection));
        }
    }

    /// Serves one connection until either side ends it.
    fn serve(&self, socket: &TcpStream, connection: usize) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let mut reader = BufReader::new(socket);
        loop {
            let wire::Incoming { method, target, headers, body } = wire::read(&mut reader)?;
            let time = Instant::now();
            let json = serde_json::from_str(&body).unwrap_or_default();
            let batch_protocol = batch::protocol_of(&target).filter(|_| !self.options.unchecked);
            let protocol =
                batch_protocol.or(Protocol::of_target(&target)).unwrap_or(Protocol::Chat);
            let request = Request {
                index: 0,
                connection,
                time,
                protocol,
                method,
                target,
                headers,
                body,
                json,
            };
            if batch_protocol.is_some() {
                let (request, reply) = batch::serve(self, request);
                self.send(socket, &request, reply)?;
                continue;
            }
            let request = self.keep(request);
            self.send(socket, &request, self.reply_to(&request))?;
        }
    }

    pub(crate) fn reply_to(&self, request: &Request) -> Reply {
        let Options { dialect, context_limit, request_limit, unchecked } = self.options;
        if request.body.len() > request_limit.unwrap_or(request.protocol.max_request_bytes()) {
            self.state().overflows += 1;
            return Reply::error(Fault::TooLarge);
        }
        let refuse = |violation: Violation| {
            let body = render::errors::invalid(request.protocol, dialect, &violation.message);
            self.state().violations.push(Violation { request: request.index, ..violation });
            Reply::raw(400, body.to_string())
        };
        if let Err(violation) = rules::check(request, dialect).and(rules::verify(request, dialect))
            && !unchecked
        {
            return refuse(violation);
        }
        let passed_limit = context_limit.filter(|&limit| request.tokens() > limit);
        self.state().overflows += usize::from(passed_limit.is_some());
        if let Some(limit) = passed_limit.filter(|_| dialect != Dialect::Ollama) {
            let body = render::errors::overflow(request.protocol, request.tokens(), limit);
            return Reply::raw(400, body.to_string());
        }
        let scripted = self.state().script.pop_front();
        let reply = scripted
            .or_else(|| self.answer.as_ref().map(|answer| answer(request)))
            .unwrap_or_else(|| refuse(Violation::new(0, "the script has no reply left".into())));
        match passed_limit {
            Some(input) => reply.usage(Usage { input, output: 10, ..Usage::default() }),
            None => reply,
        }
    }

    pub(crate) fn events(&self, request: &Request, reply: &Reply) -> Vec<String> {
        // The port keeps ids apart when a conversation moves to another server.
        let serial = format!("{:x}x{}", self.address.port(), request.index);
        let mut events = Scene { request, reply, dialect: self.options.dialect, serial }.events();
        reply.edits.iter().for_each(|edit| edit(&mut events));
        events
    }

    /// Gives a request its index, and adds it to the record.
    pub(crate) fn keep(&self, request: Request) -> Arc<Request> {
        let requests = &mut self.state().requests;
        let request = Arc::new(Request { index: requests.len(), ..request });
        requests.push(Arc::clone(&request));
        request
    }

    /// Notes a broken rule of a batch API, which belongs to no model request.
    pub(crate) fn note_violation(&self, message: String) {
        self.state()
            .violations
            .push(Violation { request: usize::MAX, ..Violation::new(0, message) });
    }

    fn send(&self, socket: &TcpStream, request: &Request, reply: Reply) -> io::Result<()> {
        let protocol = request.protocol;
        let (status, mut pieces) = match &reply.body {
            Body::HangUp | Body::Expired => return Err(io::ErrorKind::ConnectionAborted.into()),
            Body::Raw(status, body) => (*status, vec![body.clone()]),
            Body::Error(fault) => {
                let (status, body) = render::errors::http(protocol, *fault);
                (status, vec![body.to_string().into_bytes()])
            }
            Body::Message => {
                (200, self.events(request, &reply).into_iter().map(String::into_bytes).collect())
            }
        };
        if let End::Error(fault) = reply.end {
            pieces.push(render::errors::event(protocol, fault).into_bytes());
        }
        let id_header = if protocol == Protocol::Claude { "request-id" } else { "x-request-id" };
        let reply = reply.header(id_header, format!("req_{}", request.index));
        wire::write(socket, status, &pieces, &reply)
    }
}

/// Closes a connection when its thread ends, even by a panic in a test's closure.
struct Open {
    server: Arc<Shared>,
    connection: usize,
}

impl Open {
    fn server(&self) -> &Shared {
        &self.server
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.server.state().open.remove(&self.connection);
    }
}
