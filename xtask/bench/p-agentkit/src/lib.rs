//! agentkit as users run it: the public API, default settings, and a session on `MemoryStore`.

use agentkit::http::HttpOptions;
use agentkit::openai_chat::Server;
use agentkit::provider::{ProviderEvent, ProviderInfo, ProviderStream, Request};
use agentkit::{
    Agent, AgentBuilder, Claude, Compaction, Event, EventStream, FunctionTool, Message, OpenAi,
    OpenAiChat, Provider, QueryOptions, StopReason, ToolError, Usage,
};
use anyhow::{Context, Result, ensure};
use common::{API_KEY, Args, Backend, PROMPT, Route, Scenario, Text, tool};

/// An agent for a route of the server, with no tool yet.
pub fn builder(backend: Backend, base_url: &str) -> Result<AgentBuilder> {
    builder_with(backend, base_url, HttpOptions::new())
}

/// The same, with the settings that the command line changes.
pub fn builder_for(args: &Args) -> Result<AgentBuilder> {
    let http = if args.http1 { HttpOptions::new().http2(false) } else { HttpOptions::new() };
    let agent = builder_with(args.backend, &args.base_url, http)?;
    Ok(if args.whole_history {
        agent.compaction(Compaction::new().clear_from(None))
    } else {
        agent
    })
}

fn builder_with(backend: Backend, base_url: &str, http: HttpOptions) -> Result<AgentBuilder> {
    let (agent, url) = (Agent::builder().model(backend.model()), format!("{base_url}/v1"));
    Ok(match backend {
        Backend::Claude => {
            agent.provider(Claude::builder().api_key(API_KEY).base_url(url).http(http).build()?)
        }
        Backend::Openai => {
            agent.provider(OpenAi::builder().api_key(API_KEY).base_url(url).http(http).build()?)
        }
        Backend::OpenaiChat => {
            // The server imitates OpenAI, whose settings agentkit would choose by the host's name.
            let chat = OpenAiChat::builder().server(Server::openai());
            agent.provider(chat.api_key(API_KEY).base_url(url).http(http).build()?)
        }
    })
}

/// A model in this process that replies at once, for the benchmarks that are not about HTTP.
pub struct Immediate<F>(pub F);

impl<F: Fn(&Request) -> Message + Send + Sync + 'static> Provider for Immediate<F> {
    fn describe(&self, _: Option<&str>) -> ProviderInfo {
        ProviderInfo::new("bench", Some("model"))
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let reply = self.0(&request);
        let has_calls = reply.tool_uses().next().is_some();
        let stop_reason = if has_calls { StopReason::TOOL_USE } else { StopReason::END_TURN };
        Box::pin(futures::stream::once(async {
            // As a real call does, it lets the other sessions run.
            tokio::task::yield_now().await;
            Ok(ProviderEvent::done(reply, Usage::new(9, 9), stop_reason))
        }))
    }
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
