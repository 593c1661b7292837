//! rig's agent in the coding session, with all the caching that it offers.

use std::sync::Arc;

use anyhow::Result;
use common::{Backend, Text, coding};
use futures::StreamExt;
use rig::agent::MultiTurnStreamItem::{FinalResponse, StreamAssistantItem};
use rig::completion::{CacheRetention, Message};
use rig::providers::openai::extension::OpenAiOptions;
use rig::streaming::{Item, StreamEvent};
use rig::tool::{Tool, ToolContext};
use rig::{Agent, AgentBuilder, DynModel, operation::Completion};
use serde_json::Value;

pub fn agent(model: DynModel<Completion>, backend: Backend) -> Agent {
    let mut agent = AgentBuilder::new(model)
        .max_tokens(1024)
        .preamble(coding::instructions())
        .cache(CacheRetention::Short);
    if backend != Backend::Claude {
        agent = agent.provider_option(OpenAiOptions::new().prompt_cache_key("session"));
    }
    agent.tool(CodingTool::<0>).tool(CodingTool::<1>).tool(CodingTool::<2>).build()
}

pub async fn converse(agent: Arc<Agent>, steps: usize) -> Result<Text> {
    let (mut seen, mut history) = (Text::default(), Vec::<Message>::new());
    for turn in 0..steps / coding::STEPS_PER_TURN {
        let run = agent.prompt(coding::prompt(turn)).history(history.clone());
        let mut stream = run.max_turns(1000).stream();
        while let Some(item) = stream.next().await {
            match item? {
                StreamAssistantItem(Item::Event(StreamEvent::Text { text, .. })) => seen.add(&text),
                FinalResponse(response) => history.extend_from_slice(response.messages()),
                _ => {}
            }
        }
    }
    Ok(seen)
}

/// The tool at this index of [`coding::TOOLS`].
struct CodingTool<const INDEX: usize>;

impl<const INDEX: usize> Tool for CodingTool<INDEX> {
    const NAME: &'static str = coding::TOOLS[INDEX].name;
    type Args = Value;
    type Output = String;
    type Error = std::io::Error;

    fn description(&self) -> String {
        coding::TOOLS[INDEX].description.into()
    }

    fn parameters(&self) -> Value {
        coding::TOOLS[INDEX].schema()
    }

    async fn call(&self, _: &mut ToolContext, input: Value) -> Result<String, Self::Error> {
        Ok(coding::TOOLS[INDEX].call(&input))
    }
}
