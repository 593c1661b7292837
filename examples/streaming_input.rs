//! A session fed line by line from standard input: `cargo run --example streaming_input`.

use std::io::BufRead;

use agentkit::{Agent, QueryOptions};
use agentkit_examples::{decoded, environment, print_turn};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let agent = Agent::builder().environment(environment()?).build()?;
    let session = agent.create_session(QueryOptions::new()).await?;

    // Reading blocks this thread, on which nothing else runs between turns.
    for line in decoded(std::io::stdin()).lines() {
        let line = line?;
        if !line.trim().is_empty() {
            print_turn(session.stream(line)).await?;
        }
    }
    eprintln!("{} turns", session.info().await?.total_usage.turn_count);
    Ok(())
}
