//! agentkit as users run it: the public API, default settings, and a session on `MemoryStore`.

use agentkit::{
    Agent, AgentBuilder, Environment, Event, EventStream, FunctionTool, QueryOptions, ToolError,
};
use anyhow::{Context, Result, ensure};
use common::{API_KEY, Backend, PROMPT, Route, Scenario, Text, tool};

/// An agent for a route of the server, with no tool yet.
pub fn builder(backend: Backend, base_url: &str) -> AgentBuilder {
    let environment = Environment::new()
        .with("AGENTKIT_BACKEND", backend.name())
        .with("AGENTKIT_BASE_URL", format!("{base_url}/v1"))
        .with("AGENTKIT_API_KEY", API_KEY);
    Agent::builder().environment(environment).model(backend.model())
}

/// The benchmark's tool, which awaits `pause` before it answers. It is not marked read-only, so
/// every call also pays for the write that proves the session's lease.
pub fn read<F>(pause: impl Fn() -> F + Send + Sync + 'static) -> FunctionTool
where
    F: Future<Output = ()> + Send + 'static,
{
    FunctionTool::raw(tool::NAME, tool::DESCRIPTION, tool::schema(), move |input, _| {
        let pause = pause();
        async move {
            pause.await;
            let input: tool::Input = serde_json::from_value(input)?;
            Ok::<_, ToolError>(tool::call(&input.path))
        }
    })
}

/// One turn of a new session.
pub async fn converse(agent: Agent) -> Result<Text> {
    let session = agent.create_session(QueryOptions::new()).await?;
    text_of(session.stream(PROMPT)).await
}

/// Reads a turn to its end. A retry would hide a failure, so it is one.
pub async fn text_of(mut events: EventStream) -> Result<Text> {
    let mut seen = Text::default();
    while let Some(event) = events.next().await {
        match event? {
            Event::TextDelta { text, .. } => seen.add(&text),
            Event::Retry { error, .. } => return Err(error.into()),
            _ => {}
        }
    }
    Ok(seen)
}

/// The base URL of `scenario` on the server that the command line names.
pub fn url_of(scenario: Scenario) -> Result<String> {
    let server = std::env::args().nth(1).context("give the server's URL")?;
    ensure!(server.starts_with("http://127.0.0.1:"), "the server must be on loopback");
    Ok(format!("{server}{}", Route { scenario, warm_up: false, run: 0 }))
}
