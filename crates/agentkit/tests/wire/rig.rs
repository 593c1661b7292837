//! A strict server, and agents that talk to it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use agentkit::http::{ApiKey, HttpOptions};
use agentkit::openai_chat::Server;
use agentkit::{
    Agent, AgentBuilder, Block, Claude, Error, Event, EventStream, FunctionTool, MemoryStore,
    OpenAi, OpenAiChat, Provider, QueryOptions, Session, SessionManager, TurnSummary, Value, json,
};
use agentkit_mock::{Dialect, Mock, Protocol, Reply};

pub const KEY: &str = "sk-test-0123456789abcdef";
pub const PNG: &[u8] = b"\x89PNG\r\n\x1a\n";
pub const PDF: &[u8] = b"%PDF-1.7\n";
/// Longer than anything here takes on a loaded machine, and shorter than any default limit.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The settings of a provider.
#[derive(Clone)]
pub struct Backend {
    pub protocol: Protocol,
    pub dialect: Dialect,
    pub url: String,
    pub model: &'static str,
    pub key: ApiKey,
    pub http: HttpOptions,
    pub window: Option<u64>,
}

impl Backend {
    pub fn new(protocol: Protocol, url: String) -> Self {
        let model = match protocol {
            Protocol::Claude => "claude-sonnet-5-6",
            Protocol::Responses => "gpt-6.2-sol",
            Protocol::Chat => "local-model",
        };
        let http = HttpOptions::new().first_retry_delay(Duration::from_millis(1));
        Self { protocol, dialect: Dialect::OpenAi, url, model, key: KEY.into(), http, window: None }
    }

    pub fn provider(&self) -> Arc<dyn Provider> {
        macro_rules! build {
            ($builder:expr) => {{
                let builder = $builder.base_url(&self.url).model(self.model);
                let mut builder = builder.api_key(self.key.clone()).http(self.http.clone());
                if let Some(tokens) = self.window {
                    builder = builder.context_window(tokens);
                }
                Arc::new(builder.build().unwrap())
            }};
        }
        let chat = |server| OpenAiChat::builder().server(server);
        match (self.protocol, self.dialect) {
            (Protocol::Claude, _) => build!(Claude::builder()),
            (Protocol::Responses, _) => build!(OpenAi::builder()),
            (_, Dialect::DeepSeek) => build!(chat(Server::deepseek())),
            (_, Dialect::Gemini) => build!(chat(Server::gemini())),
            (_, Dialect::Mistral) => build!(chat(Server::mistral())),
            _ if self.model.starts_with("gpt-") => build!(chat(Server::openai())),
            _ => build!(OpenAiChat::builder()),
        }
    }
}

/// Its agents share a store, so each can resume the others' sessions. Dropping it asserts that the
/// server refused no request.
pub struct Rig {
    pub mock: Mock,
    pub backend: Backend,
    pub sessions: SessionManager,
    /// How many refused requests the test expects.
    pub refusals: usize,
    runs: Arc<Mutex<Vec<Value>>>,
}

impl Rig {
    pub fn new(protocol: Protocol, replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::on(protocol, Mock::script(replies))
    }

    pub fn on(protocol: Protocol, mock: Mock) -> Self {
        let backend = Backend::new(protocol, mock.url());
        let sessions = SessionManager::new(MemoryStore::new());
        Self { mock, backend, sessions, refusals: 0, runs: Arc::default() }
    }

    pub fn http(mut self, change: impl FnOnce(HttpOptions) -> HttpOptions) -> Self {
        self.backend.http = change(self.backend.http.clone());
        self
    }

    pub fn model(mut self, model: &'static str) -> Self {
        self.backend.model = model;
        self
    }

    /// An agent with a new provider and two tools: `echo`, which returns its `text`, and `picture`.
    pub fn builder(&self) -> AgentBuilder {
        let runs = Arc::clone(&self.runs);
        let schema = json!({"type": "object", "properties": {"text": {"type": "string"}}});
        let echo = FunctionTool::raw("echo", "Repeats text.", schema, move |input, _| {
            runs.lock().unwrap().push(input.clone());
            async move { Ok(input["text"].as_str().unwrap_or_default().to_owned()) }
        });
        let picture = FunctionTool::raw("picture", "Takes one.", no_input(), |_, _| async {
            Ok(Block::image_data("image/png", PNG))
        });
        let agent = Agent::builder().provider(self.backend.provider()).instructions("Be brief.");
        agent.session_manager(self.sessions.clone()).tool(echo).tool(picture)
    }

    pub fn agent(&self) -> Agent {
        self.builder().build().unwrap()
    }

    /// The rig's one session, as a new agent loads it from the store.
    pub async fn session(&self) -> Session {
        open(self.builder()).await
    }

    /// Runs a stateless turn that must succeed.
    pub async fn succeeds(&self) -> TurnSummary {
        finish(self.agent().stream("Go")).await
    }

    /// Runs a turn that must fail and leave nothing in its session.
    pub async fn fails(&self) -> Error {
        let before = self.session().await.history().await.unwrap().len();
        let (_, outcome) = drain(self.session().await.stream("Go")).await;
        assert_eq!(self.session().await.history().await.unwrap().len(), before);
        outcome.expect_err("the turn should fail")
    }

    /// The input of each run of `echo`.
    pub fn runs(&self) -> Vec<Value> {
        self.runs.lock().unwrap().clone()
    }

    pub fn request_count(&self) -> usize {
        self.mock.requests().len()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let violations = self.mock.violations();
        if std::thread::panicking() {
            eprintln!("refused: {violations:#?}");
        } else if self.refusals == 0 {
            self.mock.assert_valid();
        } else {
            assert_eq!(violations.len(), self.refusals, "{violations:#?}");
        }
    }
}

pub fn no_input() -> Value {
    json!({"type": "object", "properties": {}})
}

pub fn says(text: &str) -> Reply {
    Reply::new().text(text)
}

pub fn echoes(text: &str) -> Reply {
    Reply::new().call("echo", json!({"text": text}))
}

pub async fn open(agent: AgentBuilder) -> Session {
    agent.build().unwrap().open_session("one", QueryOptions::new()).await.unwrap()
}

pub async fn finish(stream: EventStream) -> TurnSummary {
    drain(stream).await.1.unwrap()
}

/// Every event of a turn, and how it ended.
pub async fn drain(mut stream: EventStream) -> (Vec<Event>, Result<TurnSummary, Error>) {
    let mut events = Vec::new();
    while let Some(Ok(event)) = soon(stream.next()).await {
        events.push(event);
    }
    assert!(stream.next().await.is_none(), "a stream ends after its last event or its error");
    (events, stream.finish_partial().await)
}

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it hangs")
}

pub async fn eventually(condition: impl Fn() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// The text that a reader shows who obeys `discard_partial` within one model call.
pub fn shown(events: &[Event]) -> String {
    let mut shown = String::new();
    for event in events {
        match event {
            Event::TextDelta { text, .. } => shown += text,
            Event::Retry { discard_partial: true, .. } => shown.clear(),
            _ => {}
        }
    }
    shown
}

/// The `type` of an event's JSON.
pub fn kind(event: &Event) -> String {
    serde_json::to_value(event).unwrap()["type"].as_str().unwrap().to_owned()
}

/// A Chat Completions stream of these deltas, a finish reason and `[DONE]`.
pub fn chat_stream(deltas: &[Value], finish: Option<&str>) -> Reply {
    let chunk = |delta: &Value, finish: Option<&str>| {
        let choice = json!({"index": 0, "delta": delta, "finish_reason": finish});
        format!("data: {}\n\n", json!({"id": "c", "choices": [choice]}))
    };
    let body: String = deltas.iter().map(|delta| chunk(delta, None)).collect();
    Reply::raw(200, body + &chunk(&json!({}), finish) + "data: [DONE]\n\n")
}
