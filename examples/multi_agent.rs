//! An agent as a tool of another: `cargo run --example multi_agent`.

use agentkit::{Agent, SubAgent, load_provider};
use agentkit_examples::{environment, print_turn};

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
    let turn = print_turn(editor.stream(prompt)).await?;

    // The ledger has the sub-agent's calls too.
    for call in &turn.ledger {
        let tokens = call.usage.total_tokens.map_or("unreported".into(), |n| n.to_string());
        eprintln!("{}: {tokens} tokens", call.agent_path.join(" > "));
    }
    Ok(())
}
