//! 10,000 sessions in a tool loop at once.

use std::sync::Arc;

use anyhow::{Result, ensure};
use common::{Backend, Figure, Scenario, tool};
use p_agentkit::{builder, converse, read, url_of};
use tokio::{sync::Barrier, task::JoinSet, time::Instant};

const SESSIONS: usize = 10_000;
const ROUNDS: usize = 3;

#[tokio::main]
async fn main() -> Result<()> {
    let url = url_of(Scenario::Loop(ROUNDS))?;
    for backend in Backend::ALL {
        // No call returns until every session is in one, so all are in mid-turn together.
        let everyone = Arc::new(Barrier::new(SESSIONS));
        let meet = move || {
            let everyone = everyone.clone();
            async move { _ = everyone.wait().await }
        };
        let agent = builder(backend, &url)?.tool(read(meet)).build()?;
        let (started, calls_before) = (Instant::now(), tool::calls());
        let mut sessions: JoinSet<_> = (0..SESSIONS).map(|_| converse(agent.clone())).collect();
        while let Some(text) = sessions.join_next().await {
            ensure!(text??.deltas == Scenario::SHORT_REPLY, "a session saw the wrong reply");
        }
        ensure!(tool::calls() - calls_before == SESSIONS * ROUNDS, "calls were lost or doubled");
        let name = format!("{}: all finished, with no error or retry, in", backend.name());
        Figure::new(name, started.elapsed().as_secs_f64(), "s").print()?;
    }
    Ok(())
}
