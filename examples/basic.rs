//! One stateless question: `cargo run --example basic -- "Why is the sky blue?"`.

use agentkit::Agent;
use agentkit_examples::{environment, print_turn};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let prompt = std::env::args().nth(1).unwrap_or_else(|| "Why is the sky blue?".into());
    let agent = Agent::builder()
        .environment(environment()?)
        .instructions("Answer in one or two sentences.")
        .build()?;

    let turn = print_turn(agent.stream(prompt)).await?;
    if let (Some(input), Some(output)) = (turn.usage.input_tokens, turn.usage.output_tokens) {
        eprintln!("{input} tokens in, {output} out");
    }
    Ok(())
}
