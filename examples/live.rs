//! Checks the configured backend against a real model. `cargo xtask live` runs it.
//!
//! Its argument is the path of the program `mcp-server-time`. Without it, MCP is not checked.
//! `LIVE_TEMPERATURE` sets the temperature, which many hosted models do not take.

use agentkit::{
    Agent, AgentBuilder, Block, Compaction, ErrorKind, FunctionTool, History, Message, Query,
    QueryOptions, Role, Session, SessionManager, ToolResult, ToolUse, TurnSummary, Value, json,
    tools::{Mcp, McpServer, McpState},
};
use agentkit_examples::{environment, print_turn};
use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
struct File {
    /// The file's name, exactly as the user wrote it
    name: String,
}

#[derive(Debug, Deserialize, JsonSchema)]
struct City {
    name: String,
    population: u32,
}

#[tokio::main]
async fn main() -> Result<()> {
    // A run takes minutes on a local model, so one failure does not hide the later checks.
    let mut outcomes =
        vec![tool_loop().await, sessions().await, typed_output().await, recall().await];
    match std::env::args().nth(1) {
        Some(time_server) => outcomes.push(mcp_tool(&time_server).await),
        None => eprintln!("MCP is not checked. To check it, give the path of mcp-server-time."),
    }
    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    failures.iter().for_each(|failure| eprintln!("FAILED: {failure:#}"));
    ensure!(failures.is_empty(), "{} of the {} checks failed", failures.len(), outcomes.len());
    Ok(())
}

fn builder() -> Result<AgentBuilder> {
    let mut options = QueryOptions::new().max_turns(4);
    if let Ok(temperature) = std::env::var("LIVE_TEMPERATURE") {
        options = options.temperature(temperature.parse().context("LIVE_TEMPERATURE")?);
    }
    Ok(Agent::builder().environment(environment()?).options(options))
}

async fn tool_loop() -> Result<()> {
    println!("-- tool loop");
    let read = FunctionTool::typed("Read", "Reads a file.", |file: File, _| async move {
        match file.name.as_str() {
            "notes.txt" => Ok("The release code name is Marigold."),
            _ => Err("There is no such file. The only file is notes.txt.".into()),
        }
    });
    let agent = builder()?.tool(read.read_only()).build()?;
    let prompt = "Read the file notes.txt and tell me the release code name.";
    let turn = print_turn(agent.stream(prompt)).await?;
    ensure!(turn.ledger.len() >= 2, "the model did not call the tool");
    expect(&turn, "Marigold")
}

async fn sessions() -> Result<()> {
    let manager = SessionManager::default();
    let agent = || -> Result<Agent> {
        let builder = builder()?.instructions("Answer in one short sentence.");
        Ok(builder.session_manager(manager.clone()).build()?)
    };
    println!("-- session");
    let first = agent()?.create_session(QueryOptions::new()).await?;
    print_turn(first.stream("My cat is called Juniper and she is grey. Say OK.")).await?;
    first.close().await;

    println!("-- resumed by another agent");
    let resumed = agent()?.resume_session(first.id()).await?;
    expect(&print_turn(resumed.stream("What is my cat called?")).await?, "Juniper")?;

    println!("-- forked");
    let fork = resumed.fork().await?;
    expect(&print_turn(fork.stream("What colour is my cat?")).await?, "grey")?;
    ensure!(turn_counts(&resumed).await? == (2, 2), "the fork changed its parent");
    ensure!(turn_counts(&fork).await? == (1, 3), "the fork's usage is wrong");
    Ok(())
}

async fn turn_counts(session: &Session) -> Result<(u64, u64)> {
    let info = session.info().await?;
    Ok((info.direct_usage.turn_count, info.total_usage.turn_count))
}

async fn typed_output() -> Result<()> {
    println!("-- typed output");
    let agent = builder()?.build()?;
    let prompt = "Give the name and population as JSON: Bergen has 291000 people.";
    let city = match agent.stream(prompt).output::<City>().await {
        Err(error) if error.kind() == ErrorKind::InvalidOutput => {
            anyhow::bail!("{error}\nThe model wrote: {:?}", error.raw_output().unwrap_or_default())
        }
        output => output?,
    };
    println!("{:?} after {} call(s)", city.value, city.turn.ledger.len());
    ensure!(
        (city.value.name.as_str(), city.value.population) == ("Bergen", 291_000),
        "wrong value"
    );
    Ok(())
}

async fn recall() -> Result<()> {
    println!("-- a cleared result");
    // The long input makes clearing pay as soon as the step is an old one.
    let log = json!({"text": "All is well. ".repeat(5000)}).to_string();
    let calls = [ToolUse::new("call_1", "Read", "{}"), ToolUse::new("call_2", "Log", log)];
    let notes = format!("The release code name is Marigold. {}", "The rest is blank. ".repeat(10));
    let results = calls.iter().zip([notes, "Logged.".into()]);
    let results = results.map(|(call, text)| ToolResult::new(call, [Block::text(text)]));
    let mut history = History::from([
        Message::user("Read my notes."),
        Message::new(Role::Assistant, calls.iter().cloned().map(Block::tool_use)),
        Message::new(Role::User, results.map(Block::tool_result)),
    ]);
    // A small model goes on with any pattern, so the later steps are questions with their answers.
    history.push(Message::assistant("I have read your notes."));
    for number in 1..=10 {
        history.push(Message::user(format!("What is {number} plus {number}?")));
        history.push(Message::assistant(format!("{number} plus {number} is {}.", 2 * number)));
    }

    let agent = builder()?.compaction(Compaction::new().clear_from(1000)).build()?;
    let prompt =
        Query::new("Call recall_cleared with the id \"2.0\". What is the release code name?");
    let turn =
        print_turn(agent.stream(prompt.options(QueryOptions::new().history(history)))).await?;
    ensure!(turn.ledger.len() >= 2, "the model did not fetch the result");
    expect(&turn, "Marigold")
}

async fn mcp_tool(time_server: &str) -> Result<()> {
    const TOOL: &str = "mcp__time__get_current_time";
    println!("-- MCP");
    let mcp = Mcp::new([McpServer::stdio("time", time_server, ["--local-timezone", "UTC"])]);
    for server in mcp.start().await {
        ensure!(server.state == McpState::Connected, "the MCP server {}", server.state);
    }
    let agent = builder()?.hook(mcp.clone()).build()?;
    let prompt = Query::new("What is the current time in the timezone Asia/Tokyo?");
    let turn =
        print_turn(agent.stream(prompt.options(QueryOptions::new().allowed_tools([TOOL])))).await;
    mcp.close().await;
    let turn = turn?;

    let results = turn.messages.iter().flat_map(|message| message.tool_results());
    let result = results.filter(|result| result.name == TOOL && !result.is_error).last();
    let result: Value =
        serde_json::from_str(&result.context("no call of the MCP tool worked")?.text())?;
    let time = result["datetime"].as_str().filter(|time| time.ends_with("+09:00"));
    // Only the server knows the minute, which reads the same on a 12-hour clock.
    expect(
        &turn,
        time.and_then(|time| time.get(13..16)).context("the result has no time in Tokyo")?,
    )
}

fn expect(turn: &TurnSummary, word: &str) -> Result<()> {
    let (Some(input), Some(output)) = (turn.usage.input_tokens, turn.usage.output_tokens) else {
        anyhow::bail!("the server reported no usage");
    };
    println!("[{input} tokens in, {output} out]");
    let said = turn.text.to_lowercase().replace("gray", "grey");
    ensure!(said.contains(&word.to_lowercase()), "the answer lacks {word:?}");
    Ok(())
}
