//! rig's agent in the `bill` workloads, with all the caching that it offers.

use std::sync::OnceLock;

use anyhow::{Result, bail};
use common::trace::{self, Trace};
use common::{Backend, Scenario, Text, coding, fleet, tool};
use futures::StreamExt;
use rig::agent::MultiTurnStreamItem::{FinalResponse, StreamAssistantItem};
use rig::completion::{CacheRetention, Message};
use rig::providers::openai::extension::OpenAiOptions;
use rig::streaming::{Item, StreamEvent};
use rig::tool::{Tool, ToolContext};
use rig::{Agent, AgentBuilder, DynModel, operation::Completion};
use serde_json::Value;

/// While one is replayed, each call's result is text of the trace's size.
static TRACE: OnceLock<Trace> = OnceLock::new();

pub async fn play(
    model: impl Fn() -> DynModel<Completion>,
    backend: Backend,
    scenario: Scenario,
) -> Result<Text> {
    let builder = |instructions: String| {
        let agent = AgentBuilder::new(model()).max_tokens(1024).preamble(instructions);
        let agent = agent.cache(CacheRetention::Short);
        match backend {
            Backend::Claude => agent,
            _ => agent.provider_option(OpenAiOptions::new().prompt_cache_key("agent")),
        }
    };
    let coder = |instructions| {
        builder(instructions).tool(CodingTool::<0>).tool(CodingTool::<1>).tool(CodingTool::<2>)
    };
    let mut seen = Text::default();
    match scenario {
        Scenario::Coding(steps) => {
            let prompts = (0..steps / coding::STEPS_PER_TURN).map(coding::prompt);
            converse(&coder(coding::instructions()).build(), prompts.collect(), &mut seen).await?;
        }
        Scenario::Trace(number) => {
            let loaded = Trace::load(number)?;
            let prompts = TRACE.get_or_init(|| loaded).prompts.iter().copied().map(trace::filler);
            let agent = coder(trace::instructions()).tool(CodingTool::<3>).tool(CodingTool::<4>);
            converse(&agent.build(), prompts.collect(), &mut seen).await?;
        }
        Scenario::Fleet(rounds) => {
            let coder = coder(coding::instructions()).build();
            let schema = serde_json::from_value(fleet::schema())?;
            let extractor = builder(coding::instructions()).output_schema_raw(schema).build();
            for round in 0..rounds {
                converse(&coder, fleet::prompts(round).into(), &mut seen).await?;
                converse(&extractor, vec![fleet::document(round)], &mut seen).await?;
            }
        }
        other => bail!("rig does not play {other:?}"),
    }
    Ok(seen)
}

async fn converse(agent: &Agent, prompts: Vec<String>, seen: &mut Text) -> Result<()> {
    let mut history = Vec::<Message>::new();
    for prompt in prompts {
        let mut stream = agent.prompt(prompt).history(history.clone()).max_turns(1000).stream();
        while let Some(item) = stream.next().await {
            match item? {
                StreamAssistantItem(Item::Event(StreamEvent::Text { text, .. })) => seen.add(&text),
                FinalResponse(response) => history.extend_from_slice(response.messages()),
                _ => {}
            }
        }
    }
    Ok(())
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
        let (serial, scripted) = (tool::calls(), coding::TOOLS[INDEX].call(&input));
        Ok(TRACE.get().map_or(scripted, |all| trace::filler(all.calls[serial].result_bytes.max(1))))
    }
}
