//! The client of `bill-real`: a trace's session with the built-in tools, at the trace's times.

use std::fs;

use agentkit::{Event, QueryOptions};
use agentkit_tools::Workspace;
use anyhow::{Result, bail};
use common::trace::{self, Trace};
use common::{Args, Text};
use tokio::time::{pause, resume, sleep};

/// The traces' agent showed 50 KB of a file, which is more than the default.
const MAX_OUTPUT_BYTES: usize = 60_000;

pub async fn converse(args: &Args, trace: &Trace) -> Result<Text> {
    let root = tempfile::tempdir()?;
    fs::create_dir(root.path().join("src"))?;
    for (serial, call) in trace.calls.iter().enumerate() {
        if let Some(text) = call.file() {
            fs::write(root.path().join(trace::path(serial)), text)?;
        }
    }
    let workspace = Workspace::open(root.path())?.max_output_bytes(MAX_OUTPUT_BYTES);
    let agent = p_agentkit::builder_for(args)?.instructions(trace::instructions());
    let agent = agent.tools(workspace.tools()).build()?;
    let session = agent.create_session(QueryOptions::new()).await?;

    let mut pauses = trace.steps.windows(2).map(|pair| pair[1].time - pair[0].time);
    let mut seen = Text::default();
    for &bytes in &trace.prompts {
        let mut events = session.stream(trace::filler(bytes));
        while let Some(event) = events.next().await {
            match event? {
                Event::TextDelta { text, .. } => seen.add(text),
                // Nothing runs between a reply and its calls, so the clock can jump there.
                Event::MessageStop { .. } => {
                    pause();
                    sleep(pauses.next().unwrap_or_default()).await;
                    resume();
                }
                Event::ToolResult { tool_result, .. } if tool_result.is_error => {
                    bail!("a call of {} failed: {}", tool_result.name, tool_result.text());
                }
                Event::Retry { error, .. } => return Err(error.into()),
                _ => {}
            }
        }
    }
    Ok(seen)
}
