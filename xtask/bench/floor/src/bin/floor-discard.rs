//! The cost of the socket: reqwest throws each reply away, and the history is kept as bytes that
//! are copied once a round. It reports HTTP chunks in place of text deltas.

use anyhow::Result;
use common::{Args, Text, drive, tool};
use floor::Endpoint;

/// Every protocol names the tool within this many bytes of the start of a call.
const CALL_WITHIN: usize = 1500;

fn main() -> Result<()> {
    common::run(client)
}

async fn client(args: Args) -> Result<()> {
    let endpoint = Endpoint::new(&args)?;
    let expects_calls = args.route()?.scenario.tool_rounds() > 0;
    drive(&args, || converse(endpoint.clone(), expects_calls)).await
}

async fn converse(endpoint: Endpoint, expects_calls: bool) -> Result<Text> {
    let mut seen = Text::default();
    let mut history = format!("[{}", floor::prompt()).into_bytes();
    loop {
        let mut response = endpoint.post([&history[..], b"]"].concat()).await?;
        let (start, mut called) = (seen.bytes, false);
        while let Some(chunk) = response.chunk().await? {
            if expects_calls && seen.bytes - start < CALL_WITHIN {
                called |= memchr::memmem::find(&chunk, b"\"read\"").is_some();
            }
            seen.add(&chunk);
        }
        if !called {
            return Ok(seen);
        }
        for message in floor::tool_round(tool::PATH) {
            history.push(b',');
            serde_json::to_writer(&mut history, &message)?;
        }
    }
}
