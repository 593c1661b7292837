//! The client of the comparisons.

use agentkit::http::HttpOptions;
use agentkit::{Agent, AgentBuilder, Decision, FunctionTool, QueryOptions, ToolError, hook};
use anyhow::Result;
use common::{Args, Scenario, Text, coding, drive};
use p_agentkit::{builder_with, converse, read, text_of};

fn main() -> Result<()> {
    common::run(client)
}

async fn client(args: Args) -> Result<()> {
    let http = if args.http2 { HttpOptions::new().http2(true) } else { HttpOptions::new() };
    let builder = builder_with(args.backend, &args.base_url, http)?;
    let builder = if args.hooks { with_idle_hooks(builder) } else { builder };
    if let Scenario::Coding(steps) = args.route()?.scenario {
        let tools = coding::TOOLS.iter().map(coding_tool);
        let agent = builder.instructions(coding::instructions()).tools(tools).build()?;
        return drive(&args, || code(agent.clone(), steps)).await;
    }
    let agent = builder.tool(read(|| async {})).build()?;
    drive(&args, || converse(agent.clone())).await
}

/// The loop asks each hook at every point of a step, whichever method the hook has.
fn with_idle_hooks(builder: AgentBuilder) -> AgentBuilder {
    builder
        .hook(hook::before_model(|step, _| async { Ok(step) }))
        .hook(hook::before_tool(|_| async { Ok(Decision::Allow) }))
        .hook(hook::after_tool(|_, result| async { Ok(result) }))
}

fn coding_tool(tool: &'static coding::Tool) -> FunctionTool {
    FunctionTool::raw(tool.name, tool.description, tool.schema(), move |input, _| async move {
        Ok::<_, ToolError>(tool.call(&input))
    })
}

async fn code(agent: Agent, steps: usize) -> Result<Text> {
    let session = agent.create_session(QueryOptions::new()).await?;
    let mut seen = Text::default();
    for turn in 0..steps / coding::STEPS_PER_TURN {
        let Text { deltas, bytes } = text_of(session.stream(coding::prompt(turn))).await?;
        seen = Text { deltas: seen.deltas + deltas, bytes: seen.bytes + bytes };
    }
    Ok(seen)
}
