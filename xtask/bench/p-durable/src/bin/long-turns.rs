//! What ten times the work costs in a turn that is suspended, detached or steered many times.

use std::future::pending;
use std::sync::{Arc, atomic::AtomicUsize, atomic::Ordering::Relaxed};

use agentkit::store::{Claim, Edit, Entry, Revision, SessionKey, Snapshot, Write};
use agentkit::{
    Agent, AgentBuilder, Decision, ErrorKind, FunctionTool, MemoryStore, Message, QueryOptions,
    Resume, Role, SessionManager, SessionStore, SubAgent, ToolError, TurnHandle, async_trait, json,
    provider::Request,
};
use anyhow::{Context, Result, ensure};
use common::{Figure, usage};
use futures::TryStreamExt;
use p_agentkit::Immediate;
use p_durable::{TOOL, median, tool_call};

const RUNS: usize = 5;
const TARGET: f64 = 12.0;
const RESULT_BYTES: usize = 20_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    compare("results given to a detached turn, with a worker", 10, detached_results).await?;
    compare("approvals of a sub-agent's calls", 20, sub_agent).await?;
    compare("approvals in one reply", 40, one_reply).await?;
    compare("detached turns in a row", 100, detached_turns).await?;
    compare("steered messages", 500, steering).await
}

/// Prints the ratios of the CPU time, and of the bytes that the store read and wrote.
async fn compare(
    name: &str,
    size: usize,
    work: impl AsyncFn(AgentBuilder, usize) -> Result<()>,
) -> Result<()> {
    let (mut cpu, mut megabytes) = ([Vec::new(), Vec::new()], [0.0; 2]);
    for (at, count) in [size, 10 * size].into_iter().enumerate().cycle().take(2 * RUNS) {
        let store = Metered::default();
        let agent = Agent::builder().session_manager(SessionManager::new(store.clone()));
        let before = usage::cpu_ms();
        work(agent.options(QueryOptions::new().max_turns(u32::MAX)), count).await?;
        cpu[at].push(usage::cpu_ms() - before);
        megabytes[at] = store.bytes.load(Relaxed) as f64 / 1e6;
    }
    let [small, large] = megabytes;
    let name = format!("{size} and {} {name}: {small:.2} and {large:.2} MB", 10 * size);
    Figure::new(name, large / small, "times").at_most(TARGET).print()?;
    let [small, large] = cpu.map(|mut samples| median(&mut samples));
    let name = format!("Their CPU: {small:.1} and {large:.1} ms");
    Figure::new(name, large / small, "times").at_most(TARGET).print()
}

/// A model that makes `calls` calls, `at_once` in each reply, and then answers.
fn model(calls: usize, at_once: usize) -> impl agentkit::Provider {
    Immediate(move |request: &Request| match request.messages.len() / 2 * at_once {
        made if made < calls => Message::new(
            Role::Assistant,
            (made..made + at_once).flat_map(|call| tool_call(call).content),
        ),
        _ => Message::assistant("done"),
    })
}

fn tool() -> FunctionTool {
    FunctionTool::raw(TOOL, "Acts", json!({"type": "object"}), |_, _| async {
        Ok::<_, ToolError>("x".repeat(RESULT_BYTES))
    })
}

async fn ended(turn: TurnHandle) -> Result<()> {
    Ok(turn.follow().context("no events")?.try_for_each(async |_| Ok(())).await?)
}

/// Each result comes as a web request does: with a new handle, and a look at the pending turn.
async fn detached_results(agent: AgentBuilder, count: usize) -> Result<()> {
    let tool = FunctionTool::client(TOOL, "Acts", json!({"type": "object"}));
    let agent = agent.provider(model(count, 1)).tool(tool).build()?;
    agent.worker().start().await?;
    ended(agent.default_session().stream("go").detach().await?).await?;
    for _ in 0..count {
        let session = agent.resume_session("default").await?;
        let call = session.pending().await?.and_then(|mut turn| turn.deferred.pop());
        let result = Ok("x".repeat(RESULT_BYTES).into());
        let resume = Resume::new().result(call.context("no call waits")?.id, result);
        ended(session.resume_turn(resume).detach().await?).await?;
    }
    ensure!(agent.default_session().turns().await?.len() == 1, "the turn did not complete");
    agent.drain(std::time::Duration::from_secs(10)).await;
    Ok(())
}

async fn sub_agent(agent: AgentBuilder, count: usize) -> Result<()> {
    let child = Agent::builder().name("helper").provider(model(count, 1)).tool(tool());
    let lead = Immediate(|request: &Request| match request.messages.len() {
        1 => {
            let call = agentkit::ToolUse::new("call", "helper", r#"{"prompt":"go"}"#);
            Message::new(Role::Assistant, [agentkit::Block::tool_use(call)])
        }
        _ => Message::assistant("done"),
    });
    approve_all(agent.provider(lead).tool(SubAgent::new(child.build()?, "Helps")), count).await
}

async fn one_reply(agent: AgentBuilder, count: usize) -> Result<()> {
    approve_all(agent.provider(model(count, count)).tool(tool()), count).await
}

/// Each approval comes on a new handle.
async fn approve_all(agent: AgentBuilder, count: usize) -> Result<()> {
    let agent = agent.approver(|call| async move {
        if call.tool_use.name == TOOL { Decision::Suspend } else { Decision::Allow }
    });
    let agent = agent.build()?;
    let mut turn = agent.default_session().stream("go").finish().await?;
    for _ in 0..count {
        let resume =
            Resume::new().decide(turn.approval.context("no question")?.id, Decision::Allow);
        turn = agent.resume_session("default").await?.resume_turn(resume).finish().await?;
    }
    ensure!(turn.text == "done", "the turn did not complete");
    Ok(())
}

async fn detached_turns(agent: AgentBuilder, count: usize) -> Result<()> {
    let session = agent.provider(model(0, 1)).build()?.default_session();
    for _ in 0..count {
        ended(session.stream("x".repeat(1000)).detach().await?).await?;
    }
    Ok(())
}

/// The turn takes none of them, so all beyond the inbox's limit are refused.
async fn steering(agent: AgentBuilder, count: usize) -> Result<()> {
    let (started, mut has_started) = tokio::sync::watch::channel(());
    let stuck = FunctionTool::raw(TOOL, "Acts", json!({"type": "object"}), move |_, _| {
        started.send_replace(());
        pending::<Result<String, ToolError>>()
    });
    let session = agent.provider(model(1, 1)).tool(stuck).build()?.default_session();
    let turn = session.stream("go").detach().await?;
    has_started.changed().await?;
    for _ in 0..count {
        if let Err(error) = session.steer("Faster.").await {
            ensure!(error.kind() == ErrorKind::LimitExceeded, error);
        }
    }
    turn.cancel();
    ensure!(ended(turn).await.is_err(), "the turn was not cancelled");
    Ok(())
}

/// Counts the bytes of the entries that are read and written.
#[derive(Clone, Default)]
struct Metered {
    store: MemoryStore,
    bytes: Arc<AtomicUsize>,
}

impl Metered {
    fn count(&self, entries: &[Entry]) {
        self.bytes.fetch_add(entries.iter().map(|entry| entry.data().len()).sum(), Relaxed);
    }
}

#[async_trait]
impl SessionStore for Metered {
    async fn write(&self, key: &SessionKey, write: Write) -> agentkit::Result<Revision> {
        for edit in [&write.log, &write.journal] {
            if let Edit::Append(entries) | Edit::Replace(entries) = edit {
                self.count(entries);
            }
        }
        self.store.write(key, write).await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> agentkit::Result<Snapshot> {
        self.read_tail(key, since, 0).await
    }

    async fn read_tail(
        &self,
        key: &SessionKey,
        since: Option<Revision>,
        skip: usize,
    ) -> agentkit::Result<Snapshot> {
        let read = self.store.read_tail(key, since, skip).await?;
        self.count(&read.log);
        self.count(&read.journal);
        Ok(read)
    }

    async fn delete(&self, key: &SessionKey) -> agentkit::Result<()> {
        self.store.delete(key).await
    }

    async fn claim_due(&self, claim: Claim) -> agentkit::Result<Vec<SessionKey>> {
        self.store.claim_due(claim).await
    }
}
