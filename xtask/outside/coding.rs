//! A sandboxed coding agent: for the current folder in a terminal, or with `--acp` for an editor.
//! Needs the features `acp`, `permissions` and `skills`.

use agentkit::tools::{Question, Toolbox, ToolboxBuilder, Workspace};
use agentkit::{Agent, Decision, Result, ui::acp};

#[tokio::main]
async fn main() -> Result<()> {
    if std::env::args().any(|argument| argument == "--acp") {
        return acp::serve(in_editor).await;
    }
    let mut toolbox = Toolbox::builder(&Workspace::open(".")?)?.on_ask(ask);
    let wishes = toolbox.untrusted();
    if !wishes.is_empty() && read(format!("May the project {wishes:?}? [y/N]")).await == "y" {
        toolbox = toolbox.trust_project();
    }
    let session = agent(toolbox).await?.default_session();
    loop {
        let task = read("Type a task, or nothing to quit.".into()).await;
        if task.is_empty() {
            return Ok(());
        }
        let turn = session.stream(task).finish().await;
        println!("{}", turn.map_or_else(|error| format!("Failed: {error}"), |turn| turn.text));
    }
}

async fn in_editor(project: acp::Project) -> Result<Agent> {
    let toolbox = Toolbox::builder(&Workspace::open(&project.root)?)?.servers(project.mcp_servers);
    agent(toolbox.on_ask(|_| async { Decision::AskUser })).await
}

async fn agent(toolbox: ToolboxBuilder) -> Result<Agent> {
    let toolbox = toolbox.start().await?;
    toolbox.warnings().iter().for_each(|warning| eprintln!("{warning}"));
    toolbox.equip(Agent::builder)?.instructions("You are a careful programmer.").build()
}

async fn ask(question: Question) -> Decision {
    let agrees = read(format!("{question} [y/N]")).await == "y";
    if agrees { question.approve() } else { Decision::Deny("The user said no.".into()) }
}

async fn read(prompt: String) -> String {
    println!("{prompt}");
    let line = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()?.ok());
    line.await.ok().flatten().unwrap_or_default()
}
