//! The archives of `cargo package` hold all that the crates need, with every feature on.

use agentkit::{Agent, Result, SessionManager, store, tools::Workspace};

#[tokio::main]
async fn main() -> Result<()> {
    let agent = async || {
        let sessions = SessionManager::new(store::open("sqlite:sessions.db").await?);
        Agent::builder().tools(Workspace::open(".")?.file_tools()).session_manager(sessions).build()
    };
    let turn = agent().await?.default_session().stream("Look around.").finish().await?;
    let stored = agent().await?.default_session().history().await?;
    println!("{} ({} messages)", turn.text, stored.len());
    Ok(())
}
