//! Turns of three tool rounds on PostgreSQL, 32 at once, with each step stored before the next.
//!
//! If `AGENTKIT_BENCH_PYTHON` names a Python with the packages of `requirements.txt`, it runs those peers too.

use std::{env, process::Command};

use agentkit::{Agent, FunctionTool, Message, QueryOptions, SessionManager, ToolError};
use agentkit::{json, provider::Request};
use anyhow::{Result, ensure};
use common::Figure;
use p_agentkit::Immediate;
use p_durable::{TOOL, median, postgres_server::Server, tool_call};
use tokio::{task::JoinSet, time::Instant};

const AT_ONCE: usize = 32;
const RUNS: usize = 3;
/// The prompt, and three replies with their results.
const MESSAGES_BEFORE_ANSWER: usize = 7;
const UNIT: &str = "turns a second";
/// Each peer's argument and name, and as many turns for each lane as take it a few seconds.
const PEERS: [(&str, &str, usize); 2] =
    [("langgraph", "LangGraph", 12), ("dbos", "Pydantic AI on DBOS", 4)];

#[tokio::main]
async fn main() -> Result<()> {
    let mut rates = Vec::new();
    for _ in 0..RUNS {
        rates.push(agentkit(&Server::start().url(), 100).await?);
    }
    let ours = median(&mut rates);
    Figure::new("agentkit", ours, UNIT).print()?;
    let Some(python) = env::var_os("AGENTKIT_BENCH_PYTHON") else { return Ok(()) };
    let mut fastest: f64 = 0.0;
    for (argument, name, turns) in PEERS {
        let run = |_| {
            let (server, mut command) = (Server::start(), Command::new(&python));
            command.args(["-c", include_str!("../../peers.py"), argument, &server.url()]);
            let output = command.args([AT_ONCE, turns].map(|it| it.to_string())).output()?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            Ok(String::from_utf8(output.stdout)?.trim().parse()?)
        };
        let rate = median(&mut (0..RUNS).map(run).collect::<Result<Vec<f64>>>()?);
        fastest = fastest.max(rate);
        Figure::new(name, rate, UNIT).print()?;
    }
    Figure::new("The faster peer ÷ agentkit", 100.0 * fastest / ours, "%").at_most(10.0).print()
}

async fn agentkit(url: &str, turns: usize) -> Result<f64> {
    let model = Immediate(|request: &Request| match request.messages.len() {
        MESSAGES_BEFORE_ANSWER => Message::assistant("done"),
        step => tool_call(step),
    });
    let tool = FunctionTool::raw(TOOL, "Acts", json!({"type": "object"}), |_, _| async {
        Ok::<_, ToolError>("x".repeat(1000))
    });
    let sessions = SessionManager::new(agentkit_store::open(url).await?).resumable(true);
    let agent = Agent::builder().provider(model).tool(tool).session_manager(sessions).build()?;
    lane(agent.clone(), 1).await?;
    let started = Instant::now();
    let lanes: JoinSet<_> = (0..AT_ONCE).map(|_| lane(agent.clone(), turns)).collect();
    lanes.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok((AT_ONCE * turns) as f64 / started.elapsed().as_secs_f64())
}

/// Each turn has a new session, as each of the peers' has a new thread or workflow.
async fn lane(agent: Agent, turns: usize) -> Result<()> {
    for _ in 0..turns {
        let turn = agent.create_session(QueryOptions::new()).await?.stream("go").finish().await?;
        ensure!(turn.text == "done" && turn.messages.len() == MESSAGES_BEFORE_ANSWER + 1);
    }
    Ok(())
}
