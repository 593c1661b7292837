use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

pub use agentkit_core::{
    provider::Request,
    store::*,
    testing::{ScriptedProvider, ScriptedReply as Say},
    *,
};

pub fn script(replies: impl IntoIterator<Item = Say>) -> ScriptedProvider {
    ScriptedProvider::new(replies)
}

pub fn builder(provider: &ScriptedProvider) -> AgentBuilder {
    Agent::builder().provider(provider.clone())
}

pub fn call(name: &str) -> Say {
    Say::tool_call(name, json!({}))
}

/// Answers each prompt with "re: PROMPT", at 10 tokens in and 2 out.
pub fn echo() -> ScriptedProvider {
    ScriptedProvider::from_fn(|request| {
        Say::text(format!("re: {}", last(request).text())).usage(Usage::new(10, 2))
    })
}

/// Calls these tools, one a reply, and then says "done". It keeps no state, so it can be resumed.
pub fn stepper(tools: &'static [&'static str]) -> ScriptedProvider {
    ScriptedProvider::from_fn(move |request| {
        let this_turn = request.messages.iter().rev().take_while(|m| !m.is_prompt());
        let step = this_turn.filter(|message| message.role == Role::Assistant).count();
        tools.get(step).map_or(Say::text("all done"), |name| call(name)).usage(Usage::new(10, 2))
    })
}

pub fn last(request: &Request) -> &Message {
    request.messages.last().unwrap()
}

pub fn texts(history: &History) -> Vec<String> {
    history.iter().map(|message| message.text()).collect()
}

pub fn results(history: &History) -> Vec<(String, bool)> {
    let all = history.iter().flat_map(|message| message.tool_results());
    all.map(|result| (result.text().into_owned(), result.is_error)).collect()
}

pub fn tool<F>(
    name: &str,
    run: impl Fn(Value, ToolContext) -> F + Send + Sync + 'static,
) -> FunctionTool
where
    F: Future<Output = Result<String, ToolError>> + Send + 'static,
{
    FunctionTool::raw(name, "A tool.", json!({"type": "object"}), run)
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    pub fn add(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// A tool that counts its runs and returns its input.
    pub fn tool(&self, name: &str) -> FunctionTool {
        let runs = self.clone();
        tool(name, move |input, _| {
            runs.add();
            async move { Ok(input.to_string()) }
        })
    }

    /// A tool whose first run reports progress and hangs.
    pub fn hanging_tool(&self, name: &str) -> FunctionTool {
        let runs = self.clone();
        tool(name, move |_, context| {
            let first = runs.add() == 1;
            async move {
                if first {
                    context.progress("hanging");
                    std::future::pending::<()>().await;
                }
                Ok("second run".into())
            }
        })
    }
}

pub async fn events(mut stream: EventStream) -> Vec<Event> {
    let mut all = Vec::new();
    while let Some(event) = stream.next().await {
        all.push(event.unwrap());
    }
    all
}

pub fn kind(event: &Event) -> String {
    json!(event)["type"].as_str().unwrap().to_owned()
}

/// Reads up to and including the first event of this type.
pub async fn until(stream: &mut EventStream, wanted: &str) -> Event {
    loop {
        let event = stream.next().await.expect(wanted).unwrap();
        if kind(&event) == wanted {
            return event;
        }
    }
}

#[track_caller]
pub fn fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.message().contains(words), "{error}");
    error
}

pub async fn new_session(agent: &Agent) -> Session {
    agent.create_session(QueryOptions::new()).await.unwrap()
}

pub fn key(session: &Session) -> SessionKey {
    SessionKey::new("default", session.id())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    /// The write fails and does not happen.
    Before,
    /// The write happens and its answer is lost.
    After,
    /// The write happens, and the store answers nothing from then on.
    AfterAndDown,
    Slow,
}

type Plan = dyn FnMut(&Write) -> Fault + Send;

/// A memory store behind a connection that fails as planned.
#[derive(Clone)]
pub struct FaultyStore {
    pub inner: MemoryStore,
    plan: Arc<Mutex<Box<Plan>>>,
    down: Counter,
    pub entries_read: Counter,
}

impl FaultyStore {
    pub fn new(plan: impl FnMut(&Write) -> Fault + Send + 'static) -> Self {
        Self {
            inner: MemoryStore::new(),
            plan: Arc::new(Mutex::new(Box::new(plan))),
            down: Counter::default(),
            entries_read: Counter::default(),
        }
    }

    fn require(&self, up: bool) -> Result<()> {
        match up && self.down.get() == 0 {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Store, "connection lost")),
        }
    }
}

pub fn is_commit(write: &Write) -> bool {
    matches!(&write.log, Edit::Append(entries) if entries.iter().any(|entry| entry.kind() == "turn"))
}

#[async_trait]
impl SessionStore for FaultyStore {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        let fault = (self.plan.lock().unwrap())(&write);
        self.require(fault != Fault::Before)?;
        if fault == Fault::Slow {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        let revision = self.inner.write(key, write).await?;
        if fault == Fault::AfterAndDown {
            self.down.add();
        }
        self.require(fault != Fault::After).map(|()| revision)
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.require(true)?;
        let snapshot = self.inner.read(key, since).await;
        snapshot.iter().flat_map(|read| &read.log).for_each(|_| _ = self.entries_read.add());
        tokio::task::yield_now().await;
        snapshot
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.inner.delete(key).await
    }
}
