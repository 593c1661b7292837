//! The client of the comparisons.

use agentkit::{
    Agent, AgentBuilder, Decision, FunctionTool, OutputSchema, QueryOptions, ToolError, hook,
};
use anyhow::Result;
use common::{Args, Scenario, Text, coding, drive, fleet};
use p_agentkit::{builder_for, converse, read, text_of};

fn main() -> Result<()> {
    common::run(client)
}

async fn client(args: Args) -> Result<()> {
    let builder = builder_for(&args)?;
    let builder = if args.hooks { with_idle_hooks(builder) } else { builder };
    match args.route()?.scenario {
        Scenario::Coding(steps) => {
            let agent = coder(builder)?;
            let prompts = (0..steps / coding::STEPS_PER_TURN).map(coding::prompt);
            drive(&args, || chat(agent.clone(), prompts.clone().collect(), Text::default())).await
        }
        Scenario::Fleet(rounds) => {
            let extractor = builder_for(&args)?.instructions(coding::instructions()).build()?;
            let coder = coder(builder)?;
            drive(&args, || run_fleet(coder.clone(), extractor.clone(), rounds)).await
        }
        _ => {
            let agent = builder.tool(read(|| async {})).build()?;
            drive(&args, || converse(agent.clone())).await
        }
    }
}

/// The loop asks each hook at every point of a step, whichever method the hook has.
fn with_idle_hooks(builder: AgentBuilder) -> AgentBuilder {
    builder
        .hook(hook::before_model(|step, _| async { Ok(step) }))
        .hook(hook::before_tool(|_| async { Ok(Decision::Allow) }))
        .hook(hook::after_tool(|_, result| async { Ok(result) }))
}

fn coder(builder: AgentBuilder) -> Result<Agent> {
    let tools = coding::TOOLS.iter().take(3).map(coding_tool);
    Ok(builder.instructions(coding::instructions()).tools(tools).build()?)
}

fn coding_tool(tool: &'static coding::Tool) -> FunctionTool {
    FunctionTool::raw(tool.name, tool.description, tool.schema(), move |input, _| async move {
        Ok::<_, ToolError>(tool.call(&input))
    })
}

/// Runs a new session, and adds its text to `seen`.
async fn chat(agent: Agent, prompts: Vec<String>, mut seen: Text) -> Result<Text> {
    let session = agent.create_session(QueryOptions::new()).await?;
    for prompt in prompts {
        let Text { deltas, bytes } = text_of(session.stream(prompt)).await?;
        seen = Text { deltas: seen.deltas + deltas, bytes: seen.bytes + bytes };
    }
    Ok(seen)
}

async fn run_fleet(coder: Agent, extractor: Agent, rounds: usize) -> Result<Text> {
    let (schema, mut seen) = (OutputSchema::new(fleet::schema())?, Text::default());
    for round in 0..rounds {
        seen = chat(coder.clone(), fleet::prompts(round).into(), seen).await?;
        let output = extractor.stream(fleet::document(round)).output_json(&schema).await?;
        seen.add(output.value.to_string());
    }
    Ok(seen)
}
