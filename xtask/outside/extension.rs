//! Implements every public trait with only its required methods and only public items. If a change
//! stops this from compiling, it breaks users.

use std::{collections::HashMap, sync::Mutex};

use agentkit::{
    Agent, ContextLimits, ContextTruncator, Environment, History, Message, Provider, QueryOptions,
    Result, SessionManager, SessionStore, StopReason, Telemetry, Tool, ToolContext, ToolDefinition,
    ToolError, ToolOutput, Usage, Value, async_trait, http, json,
    provider::{MessageEncoder, ProviderEvent, ProviderInfo, ProviderStream, Request},
    store::{Edit, Entry, Expect, Revision, SessionKey, Snapshot, Write},
};

struct Parrot;

impl Provider for Parrot {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        ProviderInfo::new("parrot", model.or(Some("grey")))
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let text = request.messages.last().map(|message| message.text()).unwrap_or_default();
        let done =
            ProviderEvent::done(Message::assistant(&text), Usage::new(1, 1), StopReason::END_TURN);
        Box::pin(futures::stream::iter([Ok(ProviderEvent::TextDelta(text)), Ok(done)]))
    }
}

#[derive(Default)]
struct MapStore(Mutex<HashMap<SessionKey, Snapshot>>);

fn edited(mut lane: Vec<Entry>, edit: Edit) -> Vec<Entry> {
    match edit {
        Edit::Keep => {}
        Edit::Append(entries) => lane.extend(entries),
        Edit::Replace(entries) => lane = entries,
    }
    lane
}

#[async_trait]
impl SessionStore for MapStore {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        let (Expect::Absent | Expect::At(_) | Expect::Any) = write.expect;
        let mut sessions = self.0.lock().unwrap();
        let revision = write.next_revision(key, sessions.get(key).map(|old| old.revision))?;
        let (log, journal) =
            sessions.remove(key).map(|old| (old.log, old.journal)).unwrap_or_default();
        let new = Snapshot::new(revision, edited(log, write.log), edited(journal, write.journal));
        sessions.insert(key.clone(), new);
        Ok(revision)
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        let mut all = self.0.lock().unwrap().get(key).cloned().ok_or_else(|| key.not_found())?;
        all.log.drain(..all.revision.log_start(since) as usize);
        Ok(all)
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.0.lock().unwrap().remove(key);
        Ok(())
    }
}

/// The least that each of the other traits asks for.
struct Minimal;

#[async_trait]
impl Tool for Minimal {
    fn definition(&self) -> ToolDefinition {
        ToolDefinition::new("echo", "Returns its input.", json!({"type": "object"}))
    }

    async fn call(&self, input: Value, _: ToolContext) -> Result<ToolOutput, ToolError> {
        Ok(input.into())
    }
}

impl ContextTruncator for Minimal {
    fn truncate(&self, messages: &History, _: &ContextLimits) -> History {
        messages.clone()
    }
}

impl Telemetry for Minimal {}

impl MessageEncoder for Minimal {
    fn same_settings(&self, _: &Self) -> bool {
        true
    }

    fn encode(&mut self, message: &Message, out: &mut Vec<u8>) -> Result<()> {
        out.extend(message.text().bytes());
        Ok(())
    }
}

impl http::Protocol for Minimal {
    fn prepare(&self, request: &Request, _: Option<&agentkit::Error>) -> Result<http::Attempt> {
        request.encode_messages(Minimal, |_, body| http::Attempt::new([body], Minimal))
    }
}

impl http::Decoder for Minimal {
    fn decode(
        &mut self,
        _: Option<&str>,
        data: &str,
        out: &mut std::collections::VecDeque<ProviderEvent>,
    ) -> Result<()> {
        out.push_back(ProviderEvent::TextDelta(data.into()));
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    agentkit::testing::check_store(&MapStore::default()).await?;
    let url = http::BaseUrl::parse("http://127.0.0.1:9")?.join("/never-called");
    http::Endpoint::new(url, None, http::HttpOptions::new(), Minimal)?;
    let attempt =
        http::Protocol::prepare(&Minimal, &Request::new("m", [Message::user("a")]), None)?;
    assert_eq!(attempt.body(), b"a");

    agentkit::register_provider("Parrot", |_| Ok(Parrot));
    let agent = Agent::builder()
        .environment(Environment::new().with("AGENTKIT_BACKEND", "parrot"))
        .session_manager(SessionManager::new(MapStore::default()))
        .options(QueryOptions::new().context_truncator(Minimal))
        .tool(Minimal)
        .telemetry(Minimal)
        .build()?;
    let session = agent.create_session(QueryOptions::new()).await?;
    session.stream("Hello").finish().await?;
    let fork = session.fork().await?;
    let turn = fork.stream("Pieces of eight").finish().await?;
    println!("{} ({} messages)", turn.text, fork.history().await?.len());
    Ok(())
}
