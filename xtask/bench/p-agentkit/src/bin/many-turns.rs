//! Whether 100,000 short turns leave anything behind.

use agentkit::QueryOptions;
use anyhow::{Result, ensure};
use common::{Backend, Figure, PROMPT, Scenario, usage};
use p_agentkit::{builder, text_of, url_of};

const TURNS: usize = 100_000;
/// A store keeps what it is given, so each session is deleted after this many turns.
const TURNS_PER_SESSION: usize = 10;
const SETTLED_AFTER: usize = 10_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let url = url_of(Scenario::Text(Scenario::SHORT_REPLY))?;
    for backend in Backend::ALL {
        let agent = builder(backend, &url)?.build()?;
        let mut settled = 0.0;
        for done in (0..TURNS).step_by(TURNS_PER_SESSION) {
            if done == SETTLED_AFTER {
                settled = usage::rss_kb()?;
            }
            let session = agent.create_session(QueryOptions::new()).await?;
            for _ in 0..TURNS_PER_SESSION {
                let text = text_of(session.stream(PROMPT)).await?;
                ensure!(text.deltas == Scenario::SHORT_REPLY, "a turn saw the wrong reply");
            }
            agent.delete_session(session.id()).await?;
        }
        let name = format!("{}: RSS growth from turn 10,000 to 100,000", backend.name());
        Figure::new(name, usage::rss_kb()? - settled, "KB").at_most(512.0).print()?;
    }
    Ok(())
}
