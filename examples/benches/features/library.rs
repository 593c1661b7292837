//! Programs on the library. Each runs in a new process of this benchmark.

use std::{env, time::Duration};

use agentkit::{
    Agent, AgentBuilder, Block, Budget, Decision, Environment, Fallback, FunctionTool, Limiter,
    Mail, Message, Price, QueryOptions, Resume, Session, SessionManager, Source, SubAgent,
    TurnSummary, hook, json, load_provider, store,
    testing::{RecordingProvider, ReplayProvider},
};
use agentkit_mock::Reply;
use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    Case,
    model::{self, END, Script},
    process::{Process, Usage},
    rig::Rig,
    text,
};

/// `NAME SIZE`, for the process that does the work.
pub const WORK_VARIABLE: &str = "AGENTKIT_BENCH_WORK";
const PATIENCE: Duration = Duration::from_secs(600);

pub const CASES: &[Case] = &[
    Case {
        name: "turns with hooks, a shared cap, a limiter and a fallback",
        size: 30,
        model: model::talks,
        run: |rig, size| start(rig, "guarded", size),
    },
    Case {
        name: "turns, then a fork, a rewind, an export, an import and a summary",
        size: 30,
        model: model::talks,
        run: |rig, size| start(rig, "history", size),
    },
    Case {
        name: "steps of 8 KB, cleared and recalled",
        size: 40,
        model: lookups,
        run: |rig, size| start(rig, "steps", size),
    },
    Case {
        name: "steps, recorded and replayed",
        size: 40,
        model: lookups,
        run: |rig, size| start(rig, "replay", size),
    },
    Case {
        name: "approvals in a turn",
        size: 20,
        model: |count| model::steps(count, |step| call("act", step)),
        run: |rig, size| start(rig, "approvals", size),
    },
    Case {
        name: "approvals in a sub-agent",
        size: 20,
        model: |count| {
            model::steps(count + 1, |step| match step {
                0 => Reply::new().call("helper", json!({"prompt": text::prompt(0)})),
                _ => call("act", step),
            })
        },
        run: |rig, size| start(rig, "approvals", size),
    },
    Case {
        name: "messages and timers for one session",
        size: 30,
        model: model::talks,
        run: |rig, size| start(rig, "inbox", size),
    },
    Case {
        name: "jobs with typed results",
        size: 100,
        model: |_| findings(5),
        run: |rig, size| start(rig, "jobs", size),
    },
    Case {
        name: "tenants' waiting turns, listed and erased",
        size: 50,
        model: |_| Box::new(|number, _| call("act", number)),
        run: |rig, size| start(rig, "tenants", size),
    },
    Case {
        name: "items of a streamed typed answer",
        size: 300,
        model: findings,
        run: |rig, size| start(rig, "typed", size),
    },
    Case {
        name: "sources, each cited",
        size: 100,
        model: |_| cites_all(),
        run: |rig, size| start(rig, "citations", size),
    },
    Case {
        name: "turns with an image of 100 KB",
        size: 5,
        model: model::talks,
        run: |rig, size| start(rig, "images", size),
    },
];

fn start(rig: &Rig, work: &str, size: usize) -> Result<Usage> {
    let mut command = rig.command(env::current_exe()?);
    Ok(Process::run(command.env(WORK_VARIABLE, format!("{work} {size}")))?.1)
}

#[tokio::main]
pub async fn work(work: &str) -> Result<()> {
    let (name, size) = work.split_once(' ').context("no size")?;
    let size = size.parse()?;
    let sessions = SessionManager::new(store::open(&env::var("AGENTKIT_STORE")?).await?);
    let agent = with_tools().session_manager(sessions);
    match name {
        "guarded" => guarded(agent, size).await,
        "history" => history(agent, size).await,
        "steps" => ask(&agent.build()?.default_session(), text::prompt(0)).await,
        "replay" => replay().await,
        "approvals" => approvals(agent, size).await,
        "inbox" => inbox(agent, size).await,
        "jobs" => jobs(agent, size).await,
        "tenants" => tenants(agent, size).await,
        "typed" => typed(agent, size).await,
        "citations" => citations(agent, size).await,
        "images" => images(agent, size).await,
        _ => bail!("no work is named {name}"),
    }
}

#[derive(Deserialize, JsonSchema)]
struct Step {
    number: usize,
}

#[derive(Deserialize, JsonSchema)]
struct Findings {
    findings: Vec<Finding>,
}

#[derive(Deserialize, JsonSchema)]
struct Finding {
    line: usize,
    text: String,
}

fn call(tool: &str, number: usize) -> Reply {
    Reply::new().text(text::prose(number, 200)).call(tool, json!({"number": number}))
}

/// From the fortieth on, every twentieth step fetches the first result back.
fn lookups(count: usize) -> Script {
    model::steps(count, |step| match step % 20 {
        19 if step > 20 => Reply::new().call("recall_cleared", json!({"id": "2.0"})),
        _ => call("look_up", step),
    })
}

fn findings(count: usize) -> Script {
    let finding = |line| json!({"line": line, "text": text::prose(line, 100)});
    let answer = json!({"findings": (0..count).map(finding).collect::<Vec<_>>()}).to_string();
    Box::new(move |_, _| Reply::new().text(&answer))
}

fn cites_all() -> Script {
    Box::new(|_, request| {
        let rests = request.body.split("Cite this source by writing ").skip(1);
        let labels = rests.filter_map(|rest| rest.split(' ').next()).enumerate();
        let statement = |(number, label)| format!("{} {label} ", text::prose(number, 100));
        Reply::new().text(labels.map(statement).collect::<String>())
    })
}

fn with_tools() -> AgentBuilder {
    let result = |step: Step, _| async move { Ok(text::code(step.number, 8000)) };
    Agent::builder()
        .instructions(text::prose(0, 4000))
        .options(QueryOptions::new().max_turns(u32::MAX))
        .tool(FunctionTool::typed("look_up", "Looks something up.", result).read_only())
        .tool(FunctionTool::typed("act", "Does something.", result))
}

fn with_approver(agent: AgentBuilder) -> AgentBuilder {
    agent.approver(|call| async move {
        if call.tool_use.name == "act" { Decision::Suspend } else { Decision::Allow }
    })
}

fn whole(turn: TurnSummary) -> Result<()> {
    ensure!(turn.text.ends_with(END), "the answer is not whole: {:?}", turn.text);
    Ok(())
}

async fn ask(session: &Session, prompt: impl Into<Message>) -> Result<()> {
    whole(session.stream(prompt.into()).finish().await?)
}

/// Each turn opens its session, as a web request does.
async fn converse(agent: &Agent, turns: usize) -> Result<Session> {
    let open = || agent.open_session("chat", QueryOptions::new());
    for number in 0..turns {
        ask(&open().await?, text::prompt(number)).await?;
    }
    Ok(open().await?)
}

async fn guarded(agent: AgentBuilder, turns: usize) -> Result<()> {
    let provider = load_provider(&Environment::from_process())?;
    let model = "claude-sonnet-5-6";
    let budget = Budget::money(1e4, [(model, Price::per_million(2.0, 10.0))])?;
    let budget = budget.shared(store::open(&env::var("AGENTKIT_STORE")?).await?, "all");
    let limited = Limiter::new().tokens_per_minute(1 << 40).wrap(provider.clone());
    let agent = agent
        .provider(budget.wrap(Fallback::new(limited).or(provider, model)))
        .hook(hook::before_model(|mut step, _| async move {
            step.add_instructions("Today is Monday.");
            Ok(step)
        }))
        .hook(hook::after_model(|_, _| async { Ok(hook::Verdict::Accept) }));
    converse(&agent.build()?, turns).await?;
    ensure!(budget.spent().await? > 0.0, "nothing was charged");
    Ok(())
}

async fn history(agent: AgentBuilder, turns: usize) -> Result<()> {
    let agent = agent.build()?;
    let fork = converse(&agent, turns).await?.fork().await?;
    fork.rewind(turns as u64 / 2).await?;
    let copy = agent.import_session(&fork.export().await?, Some("copy")).await?;
    ensure!(copy.history().await?.len() == turns, "the copy lost turns");
    copy.compact().await?;
    ask(&copy, text::prompt(turns)).await
}

async fn replay() -> Result<()> {
    let provider = load_provider(&Environment::from_process())?;
    let recorded = with_tools().provider(RecordingProvider::create(provider, "calls.jsonl")?);
    whole(recorded.build()?.stream(text::prompt(0)).finish().await?)?;
    let replayed = with_tools().provider(ReplayProvider::open("calls.jsonl")?);
    whole(replayed.build()?.stream(text::prompt(0)).finish().await?)
}

async fn approvals(agent: AgentBuilder, count: usize) -> Result<()> {
    let helper = SubAgent::new(with_tools().name("helper").build()?, "Helps.");
    let agent = with_approver(agent).tool(helper).build()?;
    let mut turn = agent.default_session().stream(text::prompt(0)).finish().await?;
    for _ in 0..count {
        let allow = Resume::new().decide(turn.approval.context("no question")?.id, Decision::Allow);
        turn = agent.resume_session("default").await?.resume_turn(allow).finish().await?;
    }
    whole(turn)
}

async fn inbox(agent: AgentBuilder, count: usize) -> Result<()> {
    let agent = agent.build()?;
    agent.worker().on_end(|_, _| async { Ok(()) }).start().await?;
    for number in 0..count {
        let session = agent.open_session("chat", QueryOptions::new()).await?;
        let (key, timer) = (format!("event-{number}"), format!("timer-{number}"));
        session.send(Mail::new(&key, text::prompt(number))).await?;
        session.send(Mail::new(&timer, "Remind them.").after(PATIENCE)).await?;
        whole(session.answer(&key, PATIENCE).await?)?;
        ensure!(session.withdraw(&timer).await?, "a timer was lost");
    }
    agent.drain(PATIENCE).await;
    Ok(())
}

async fn jobs(agent: AgentBuilder, count: usize) -> Result<()> {
    let agent = agent.build()?;
    agent.worker().start().await?;
    let job = async |number| {
        let session = agent.open_session(&format!("job-{number}"), QueryOptions::new()).await?;
        session.send(Mail::new("job", text::prose(number, 2000)).output::<Findings>()).await?;
        let result = session.output::<Findings>("job", PATIENCE).await?;
        ensure!(result.value.findings.len() == 5, "a result is not whole");
        Ok(())
    };
    try_join_all((0..count).map(job)).await?;
    agent.drain(PATIENCE).await;
    Ok(())
}

async fn tenants(agent: AgentBuilder, count: usize) -> Result<()> {
    let agent = with_approver(agent).build()?;
    let tenants: Vec<_> = (0..count).map(|number| agent.for_owner(&number.to_string())).collect();
    for (number, tenant) in tenants.iter().enumerate() {
        tenant.default_session().stream(text::prompt(number)).finish().await?;
    }
    let (mut listed, mut last) = (0, None);
    while listed < count {
        let mut page = agent.unfinished_turns(last.as_ref(), 50).await?;
        listed += page.len();
        last = Some(page.pop().context("a waiting turn is not listed")?.0);
    }
    ensure!(agent.delete_idle_sessions(Duration::ZERO).await? == 0, "a waiting turn was deleted");
    for tenant in tenants {
        tenant.delete_all_sessions().await?;
    }
    ensure!(agent.unfinished_turns(None, 1).await?.is_empty(), "a session was not erased");
    Ok(())
}

async fn typed(agent: AgentBuilder, count: usize) -> Result<()> {
    let session = agent.build()?.default_session();
    let mut stream = session.stream(text::prompt(0)).output_stream::<Findings>();
    let mut shown = 0;
    while let Some(event) = stream.next().await {
        event?;
        shown = stream.partial().and_then(|all| all["findings"].as_array()).map_or(shown, Vec::len);
    }
    let last = stream.finish().await?.value.findings.pop().context("no findings")?;
    ensure!(shown == count && last.line == count - 1 && !last.text.is_empty(), "items were lost");
    Ok(())
}

async fn citations(agent: AgentBuilder, count: usize) -> Result<()> {
    let environment = Environment::from_process().with("AGENTKIT_BACKEND", "openai");
    let session = agent.provider(load_provider(&environment)?).build()?.default_session();
    let source = |number| {
        let source =
            Source::new(format!("Page {number}")).url(format!("https://a.example/{number}"));
        Block::text(text::code(number, 500)).with_source(source)
    };
    let prompt = (0..count).map(source).fold(Message::user(text::prompt(0)), Message::with);
    let turn = session.stream(prompt).finish().await?;
    ensure!(turn.citations().len() == count, "{} citations", turn.citations().len());
    Ok(())
}

async fn images(agent: AgentBuilder, count: usize) -> Result<()> {
    let session = agent.build()?.default_session();
    for number in 0..count {
        let mut image = agentkit_mock::png(800, 600);
        image.extend(std::iter::repeat_with(|| fastrand::u8(..)).take(100_000));
        ask(
            &session,
            Message::user(text::prompt(number)).with(Block::image_data("image/png", image)),
        )
        .await?;
    }
    Ok(())
}
