//! Core and one provider crate are a whole agent: a session with a tool loop.

use agentkit_claude::Claude;
use agentkit_core::{Agent, FunctionTool, Result, json};

#[tokio::main]
async fn main() -> Result<()> {
    let schema = json!({"type": "object"});
    let look = FunctionTool::raw("look", "Looks.", schema, |_, _| async { Ok("nothing") });
    let session =
        Agent::builder().provider(Claude::from_env()?).tool(look).build()?.default_session();
    let turn = session.stream("Look around.").finish().await?;
    println!("{} ({} messages)", turn.text, session.history().await?.len());
    Ok(())
}
