//! Whether a reply piles up in memory while its reader is slow.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use common::{Backend, Figure, PROMPT, Scenario, usage};
use p_agentkit::{builder, text_of, url_of};

/// Between 40 and 90 MB on the wire, sent as fast as the socket takes it.
const DELTAS: usize = 300_000;
const SLOW_EVENTS: usize = 300;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let url = url_of(Scenario::Text(DELTAS))?;
    for backend in Backend::ALL {
        let session = builder(backend, &url)?.build()?.default_session();
        let mut events = session.stream(PROMPT);
        let mut before = 0.0;
        for read in 0..SLOW_EVENTS {
            events.next().await.context("the turn ended early")??;
            if read == 1 {
                before = usage::rss_kb()?;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let growth = usage::rss_kb()? - before;
        // One of the slow events was `message_start`.
        ensure!(text_of(events).await?.deltas == DELTAS - (SLOW_EVENTS - 1), "deltas were lost");
        let name = format!("{}: RSS growth in 3 s at 100 events a second", backend.name());
        Figure::new(name, growth, "KB").at_most(1024.0).print()?;
    }
    Ok(())
}
