//! `chat --acp`: the same agent in an editor, which gives each session a root and servers of its own.

use std::{sync::Arc, time::Duration};

use agentkit::{Agent, Decision, Result, ui::acp};
use tokio::signal::unix::SignalKind;

use crate::{memory, options::Options, received, setup::Setup, stopped_by};

pub(crate) async fn serve(mut options: Options) -> Result<()> {
    // An editor expects to load a session again after a restart.
    if options.store.is_none() {
        options.store = Some(format!("sqlite:{}", memory::folder()?.join("sessions.db").display()));
    }
    let setup = Arc::new(Setup::load(&options).await?);
    // All the agents of a run share their sessions, so any of them can stop every turn.
    let without_tools = setup.agent(None)?;
    let outcome = tokio::select! {
        outcome = acp::serve(move |project| agent(setup.clone(), project)) => outcome,
        () = received(SignalKind::terminate()) => Err(stopped_by("SIGTERM")),
        () = received(SignalKind::interrupt()) => Err(stopped_by("Ctrl-C")),
    };
    without_tools.drain(Duration::ZERO).await;
    outcome
}

async fn agent(setup: Arc<Setup>, project: acp::Project) -> Result<Agent> {
    let toolbox = setup.toolbox(Some(&project.root), project.mcp_servers).await?;
    let toolbox = toolbox.map(|toolbox| toolbox.on_ask(|_| async { Decision::AskUser }));
    setup.agent(setup.start(toolbox).await?.as_ref())
}
