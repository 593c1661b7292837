//! The client of the comparisons.

use anyhow::Result;
use common::{Args, drive};
use p_agentkit::{builder, converse, read};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::get()?;
    let agent = builder(args.backend, &args.base_url).tool(read(|| async {})).build()?;
    drive(&args, || converse(agent.clone())).await
}
