//! rig's agent, with its own tool loop.

mod billed;

use std::sync::Arc;

use anyhow::Result;
use common::{API_KEY, Args, Backend, Clients, PROMPT, Text, drive, tool};
use futures::StreamExt;
use rig::agent::MultiTurnStreamItem::StreamAssistantItem;
use rig::http_client::ReqwestClient;
use rig::providers::{anthropic::AnthropicConfig, openai::OpenAIConfig};
use rig::streaming::{Item, StreamEvent};
use rig::tool::{Tool, ToolContext};
use rig::{Agent, AgentBuilder, DynModel, operation::Completion};

fn main() -> Result<()> {
    common::run(client)
}

async fn client(args: Args) -> Result<()> {
    let (backend, scenario) = (args.backend, args.route()?.scenario);
    if scenario.is_billed() {
        let play = || {
            let args = args.clone();
            billed::play(move || model(&args, true), backend, scenario)
        };
        return drive(&args, play).await;
    }
    let agent = || AgentBuilder::new(model(&args, false)).max_tokens(1024).tool(Read).build();
    let agents = Clients::new(&args, || Ok(Arc::new(agent())))?;
    drive(&args, || converse(agents.next())).await
}

/// With an HTTP client like rig's default one, which all of a process's models would share.
fn model(args: &Args, is_cached: bool) -> DynModel<Completion> {
    let (url, name) = (&args.base_url, args.backend.model());
    let http = ReqwestClient::from(reqwest::Client::new());
    let openai = OpenAIConfig::new(API_KEY).with_base_url(format!("{url}/v1"));
    match args.backend {
        Backend::Claude => {
            let claude = AnthropicConfig::new(API_KEY).with_base_url(url);
            let mut model = claude.connect(http).completion(name);
            if is_cached {
                model.wire = model.wire.with_prompt_caching();
            }
            model.erase()
        }
        Backend::Openai => {
            let mut model = openai.connect(http).responses(name);
            if is_cached {
                model.wire = model.wire.with_system_instructions_as_messages();
            }
            model.erase()
        }
        Backend::OpenaiChat => openai.connect(http).chat(name).erase(),
    }
}

async fn converse(agent: Arc<Agent>) -> Result<Text> {
    let mut seen = Text::default();
    let mut stream = agent.prompt(PROMPT).max_turns(1000).stream();
    while let Some(item) = stream.next().await {
        if let StreamAssistantItem(Item::Event(StreamEvent::Text { text, .. })) = item? {
            seen.add(&text);
        }
    }
    Ok(seen)
}

struct Read;

impl Tool for Read {
    const NAME: &'static str = tool::NAME;
    type Args = tool::Input;
    type Output = String;
    type Error = std::io::Error;

    fn description(&self) -> String {
        tool::DESCRIPTION.into()
    }

    fn parameters(&self) -> serde_json::Value {
        tool::schema()
    }

    async fn call(&self, _: &mut ToolContext, input: tool::Input) -> Result<String, Self::Error> {
        Ok(tool::call(&input.path))
    }
}
