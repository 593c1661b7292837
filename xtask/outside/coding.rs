//! A coding agent for the current folder. Type a task, and type on while it works to steer it.
//! Its argument is an MCP config file that you trust, since that runs the programs it names.
//!
//! Needs the features `mcp`, `permissions` and `skills`, `anyhow`, and Tokio with `io-std` and
//! `io-util`.

use std::io::Write;

use agentkit::tools::{Bash, McpServer, Toolbox, Workspace};
use agentkit::{Agent, Decision, Event, Resume, Session};
use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin, stdin};

#[tokio::main]
async fn main() -> Result<()> {
    let servers = McpServer::load(std::env::args().nth(1).context("usage: coding MCP_CONFIG")?)?;
    let toolbox = Toolbox::builder(&Workspace::open(".")?)?.servers(servers).start().await?;
    toolbox.permissions().deny("Read(.env)")?;
    toolbox.permissions().allow("Bash(cargo test:*)")?;
    for server in toolbox.mcp().status() {
        println!("[{}: {}]", server.name, server.state);
    }
    for warning in toolbox.warnings() {
        println!("[{warning}]");
    }
    let agent =
        toolbox.equip(Agent::builder)?.instructions("You are a careful programmer.").build()?;

    let session = agent.default_session();
    let mut typed = BufReader::new(stdin()).lines();
    while let Some(task) = typed.next_line().await? {
        match work(&session, task, &mut typed).await {
            Ok(()) => println!("\n[done]"),
            Err(error) => println!("\n[failed: {error:#}]"),
        }
    }
    toolbox.close().await;
    Ok(())
}

/// Runs one turn. A line that is typed meanwhile steers it, or answers its question.
async fn work(session: &Session, task: String, typed: &mut Lines<BufReader<Stdin>>) -> Result<()> {
    let mut events = session.stream(task);
    loop {
        let turn = events.handle();
        let event = tokio::select! {
            event = events.next() => event.transpose()?,
            Ok(Some(line)) = typed.next_line() => {
                match turn.steer(line) {
                    Ok(()) => println!("\n[noted]"),
                    Err(error) => println!("\n[not sent: {error}]"),
                }
                continue;
            }
        };
        match event {
            Some(Event::TextDelta { text, .. }) => print!("{text}"),
            Some(Event::ToolUse { tool_use, .. }) => println!("\n[{}]", tool_use.name),
            Some(Event::ApprovalRequest { approval_id, tool_use, .. }) => {
                events.finish().await?;
                if let Some(access) = Bash::requested_access(&tool_use) {
                    println!("{access}");
                }
                println!("Allow {} {}? [y/N]", tool_use.name, tool_use.arguments);
                let decision = match typed.next_line().await?.as_deref() {
                    Some("y") => Bash::grant(&tool_use),
                    _ => Decision::Deny("The user said no.".into()),
                };
                events = session.resume_turn(Resume::new().decide(approval_id, decision));
                // A suspended turn gives back the lines that it has not yet sent.
                for message in turn.unsent() {
                    events.handle().steer(message)?;
                }
            }
            Some(_) => {}
            None => return Ok(()),
        }
        std::io::stdout().flush()?;
    }
}
