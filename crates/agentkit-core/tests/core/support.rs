use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

pub use agentkit_core::{
    provider::Request,
    store::*,
    testing::{ScriptedProvider, ScriptedReply as Say},
    *,
};

pub use crate::faulty_store::{Fault, FaultyStore, connection_lost};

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

pub fn is_commit(write: &Write) -> bool {
    matches!(&write.log, Edit::Append(entries) if entries.iter().any(|entry| entry.kind() == "turn"))
}
