//! An agent as a tool of another: `cargo run --example multi_agent`.

use std::io::{self, Write};

use agentkit::{Agent, Event, StopReason, SubAgent, load_provider};
use agentkit_examples::{environment, printable};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let provider = load_provider(&environment()?)?;
    let poet = Agent::builder()
        .name("poet")
        .provider(provider.clone())
        .instructions("You write poems of two lines.")
        .build()?;
    let editor = Agent::builder()
        .name("editor")
        .provider(provider)
        .instructions("Ask the poet for any poem, then give it a title.")
        .tool(SubAgent::new(poet, "Writes a short poem."))
        .build()?;

    let prompt = std::env::args().nth(1).unwrap_or_else(|| "Get me a poem about rain.".into());
    let (mut events, mut out) = (editor.stream(prompt), io::stdout());
    while let Some(event) = events.next().await {
        // The poet's events arrive in the editor's stream, as they happen.
        let event = match event? {
            Event::Nested { event, .. } => *event,
            own => own,
        };
        let text = match event {
            Event::TextDelta { text, .. } => text,
            Event::MessageStop { message, .. } => {
                let line_end = if message.text().is_empty() { "" } else { "\n" };
                let calls =
                    message.tool_uses().map(|call| format!("> {} {}\n", call.name, call.arguments));
                line_end.to_owned() + &calls.collect::<String>()
            }
            Event::ToolResult { tool_result, .. } => format!("< {}\n", tool_result.text()),
            _ => continue,
        };
        write!(out, "{}", printable(&text))?;
        out.flush()?;
    }
    let turn = events.finish().await?;
    if turn.stop_reason != StopReason::END_TURN {
        writeln!(out, "[stopped: {}]", printable(turn.stop_reason.as_str()))?;
    }

    // The ledger has the sub-agent's calls too.
    for call in &turn.ledger {
        let tokens = call.usage.total_tokens.map_or("unreported".into(), |n| n.to_string());
        eprintln!("{}: {tokens} tokens", call.agent_path.join(" > "));
    }
    Ok(())
}
