//! Whether ten times the work costs about ten times the CPU, with a model in this process.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use agentkit::{
    Agent, AgentBuilder, Block, Budget, Decision, FunctionTool, Message, Outcome, Provider,
    QueryOptions, Resume, Role, TokenTruncator, ToolError, ToolUse, json, provider::Request,
};
use anyhow::{Context, Result, ensure};
use common::{Figure, PROMPT, usage};
use p_agentkit::Immediate;
use tokio::task::JoinSet;

const RUNS: usize = 5;
const TARGET: f64 = 12.0;
const KB: usize = 1000;
const TOOL: &str = "work";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    compare("truncated steps with 1 KB results", 500, async |n| steps(n, KB).await).await?;
    compare("truncated steps with 100 KB results", 50, async |n| steps(n, 100 * KB).await).await?;
    compare("approvals in a turn, with 20 KB results", 40, approvals).await?;
    compare("calls in a turn that wait for their results", 40, deferred_calls).await?;
    compare("calls that wait for a budget", 1000, budget_waiters).await?;
    compare("turns in a fork", 1000, fork).await
}

/// The milliseconds of CPU that some work took, and the agent whose store holds what it left.
type Cost = (f64, Agent);

/// Prints the ratio of the medians. A sample of the small size is the mean of ten. Every session is
/// kept until the end, so that neither size gets memory that the other has freed.
async fn compare(name: &str, size: usize, cost: impl AsyncFn(usize) -> Result<Cost>) -> Result<()> {
    let (mut samples, mut kept) = ([Vec::new(), Vec::new()], Vec::new());
    for _ in 0..RUNS {
        for (samples, repeats) in samples.iter_mut().zip([10, 1]) {
            let mut total = 0.0;
            for _ in 0..repeats {
                let (ms, agent) = cost(10 * size / repeats).await?;
                total += ms;
                kept.push(agent);
            }
            samples.push(total / repeats as f64);
        }
    }
    let [small, large] = samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[RUNS / 2]
    });
    let name = format!("{size} and {} {name}: {small:.1} and {large:.1} ms", 10 * size);
    Figure::new(name, large / small, "times").at_most(TARGET).print()
}

/// A model that makes this many calls, one in each reply, and then answers.
fn model(calls: usize) -> impl Provider {
    let replies = AtomicUsize::new(0);
    Immediate(move |_: &Request| match replies.fetch_add(1, Relaxed) {
        step if step < calls => {
            let call = ToolUse::new(format!("call_{step}"), TOOL, "{}");
            Message::new(Role::Assistant, [Block::tool_use(call)])
        }
        _ => Message::assistant("Done."),
    })
}

fn with_tool(calls: usize, result_bytes: usize) -> AgentBuilder {
    let tool =
        FunctionTool::raw(TOOL, "Works", json!({"type": "object"}), move |_, _| async move {
            Ok::<_, ToolError>("x".repeat(result_bytes))
        });
    Agent::builder().provider(model(calls)).tool(tool)
}

async fn steps(count: usize, result_bytes: usize) -> Result<Cost> {
    let truncator = TokenTruncator::new().max_message_tokens(20_000);
    let options = QueryOptions::new().max_turns(u32::MAX).context_truncator(truncator);
    let agent = with_tool(count, result_bytes).options(options).build()?;
    let session = agent.default_session();
    let before = usage::cpu_ms();
    let turn = session.stream(PROMPT).finish().await?;
    ensure!(turn.messages.len() == 2 * count + 2, "steps were lost");
    Ok((usage::cpu_ms() - before, agent))
}

async fn approvals(count: usize) -> Result<Cost> {
    let agent = with_tool(count, 20 * KB).approver(|_| async { Decision::Suspend }).build()?;
    let session = agent.default_session();
    let before = usage::cpu_ms();
    let mut turn = session.stream(PROMPT).finish().await?;
    for _ in 0..count {
        let id = turn.approval.context("no call waits for an approval")?.id;
        turn = session.resume_turn(Resume::new().decide(id, Decision::Allow)).finish().await?;
    }
    ensure!(turn.outcome == Outcome::Completed, "the turn did not complete");
    Ok((usage::cpu_ms() - before, agent))
}

async fn deferred_calls(count: usize) -> Result<Cost> {
    let tool = FunctionTool::client(TOOL, "Works", json!({"type": "object"}));
    let agent = Agent::builder().provider(model(count)).tool(tool).build()?;
    let session = agent.default_session();
    let before = usage::cpu_ms();
    let mut turn = session.stream(PROMPT).finish().await?;
    for _ in 0..count {
        let id = turn.deferred.pop().context("no call waits for its result")?.id;
        let resume = Resume::new().result(id, Ok("x".repeat(20 * KB).into()));
        turn = session.resume_turn(resume).finish().await?;
    }
    ensure!(turn.outcome == Outcome::Completed, "the turn did not complete");
    Ok((usage::cpu_ms() - before, agent))
}

async fn budget_waiters(count: usize) -> Result<Cost> {
    const MAX_TOKENS: u32 = 1_000_000;
    // It has room for ten calls at once, and what they spend is too little to change that.
    let budget = Budget::tokens(u64::from(MAX_TOKENS) * 21 / 2);
    let options = QueryOptions::new().max_tokens(MAX_TOKENS);
    let agent = Agent::builder().provider(budget.wrap(model(0))).options(options).build()?;
    let before = usage::cpu_ms();
    let calls: JoinSet<_> = (0..count).map(|_| agent.stream(PROMPT).finish()).collect();
    calls.join_all().await.into_iter().try_for_each(|turn| turn.map(drop))?;
    Ok((usage::cpu_ms() - before, agent))
}

/// The cost of forking a session, loading the fork and taking a turn in it.
async fn fork(turns: usize) -> Result<Cost> {
    let agent = Agent::builder().provider(model(0)).build()?;
    let session = agent.create_session(QueryOptions::new()).await?;
    for _ in 0..turns {
        session.stream("x".repeat(KB)).finish().await?;
    }
    let before = usage::cpu_ms();
    let fork = agent.resume_session(session.fork().await?.id()).await?;
    fork.stream(PROMPT).finish().await?;
    ensure!(fork.history().await?.len() == 2 * (turns + 1), "the fork lost turns");
    Ok((usage::cpu_ms() - before, agent))
}
