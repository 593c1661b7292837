//! rig's agent, with its own tool loop.

mod coding;

use std::sync::Arc;

use anyhow::Result;
use common::{API_KEY, Args, Backend, PROMPT, Scenario, Text, drive, tool};
use futures::StreamExt;
use rig::agent::MultiTurnStreamItem::StreamAssistantItem;
use rig::providers::{anthropic::AnthropicConfig, openai::OpenAIConfig};
use rig::streaming::{Item, StreamEvent};
use rig::tool::{Tool, ToolContext};
use rig::{Agent, AgentBuilder, DynModel, operation::Completion};

fn main() -> Result<()> {
    common::run(client)
}

async fn client(args: Args) -> Result<()> {
    let (url, name) = (&args.base_url, args.backend.model());
    let claude = || AnthropicConfig::new(API_KEY).with_base_url(url).client();
    let openai = || OpenAIConfig::new(API_KEY).with_base_url(format!("{url}/v1")).client();
    let scenario = args.route()?.scenario;
    let model: DynModel<Completion> = match args.backend {
        Backend::Claude if matches!(scenario, Scenario::Coding(_)) => {
            let mut model = claude().completion(name);
            model.wire = model.wire.with_prompt_caching();
            model.erase()
        }
        Backend::Claude => claude().completion(name).erase(),
        Backend::Openai => openai().responses(name).erase(),
        Backend::OpenaiChat => openai().chat(name).erase(),
    };
    if let Scenario::Coding(steps) = scenario {
        let agent = Arc::new(coding::agent(model, args.backend));
        return drive(&args, || coding::converse(Arc::clone(&agent), steps)).await;
    }
    let agent = Arc::new(AgentBuilder::new(model).max_tokens(1024).tool(Read).build());
    drive(&args, || converse(Arc::clone(&agent))).await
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
