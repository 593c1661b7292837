//! 100,000 jobs on PostgreSQL, for three workers that are killed and deployed meanwhile.
//!
//! It fails unless each job is answered once, had its effect under one key, and reached `on_end`.

use std::{collections::HashMap, collections::HashSet, env, time::Duration};

use agentkit::{Agent, Mail, Message, QueryOptions, Session, provider::Request};
use anyhow::{Context, Result, ensure};
use common::Figure;
use futures::{StreamExt, TryStreamExt, stream};
use p_agentkit::Immediate;
use p_durable::replica::{self, JOB, Replica, Report};
use p_durable::{builder, postgres_server::Server};
use tokio::{sync::mpsc::unbounded_channel, time::Instant, time::timeout};

const OWNERS: usize = 100;
/// Half are kills and half are deploys.
const RESTARTS: usize = 40;
/// How many jobs are sent or checked at once.
const AT_ONCE: usize = 64;
/// The longest that the workers may be silent.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Tally {
    /// The idempotency key of each session's effect.
    effects: HashMap<String, String>,
    repeated_effects: usize,
    ended: HashSet<String>,
    repeated_ends: usize,
    memory_kb: Vec<f64>,
}

#[tokio::main]
async fn main() -> Result<()> {
    replica::serve_if_asked().await?;
    let jobs = env::var("AGENTKIT_BENCH_JOBS").map_or(Ok(100_000), |jobs| jobs.parse())?;
    let server = Server::start();
    let (url, (reporter, mut reports)) = (server.url(), unbounded_channel());
    let model = Immediate(|_: &Request| Message::assistant("This process has no worker."));
    let agent = builder(&url).await?.provider(model).build()?;
    let start = || Replica::start(&url, reporter.clone());
    // One worker lives throughout, so that its memory can show a leak.
    let (mut survivor, mut others) = (start().await?, vec![start().await?, start().await?]);

    let (mut tally, started) = (Tally::default(), Instant::now());
    let work = async {
        for stage in 1..=RESTARTS + 1 {
            while tally.ended.len() < jobs * stage / (RESTARTS + 1) {
                let report = timeout(PATIENCE, reports.recv()).await.ok().flatten();
                tally.add(
                    report.with_context(|| format!("only {} jobs ended", tally.ended.len()))?,
                )?;
            }
            survivor.ask_for_memory().await?;
            if stage <= RESTARTS {
                let old = others.swap_remove(fastrand::usize(..others.len()));
                if stage % 2 == 0 { old.kill().await } else { old.stop().await }?;
                others.push(start().await?);
            }
        }
        anyhow::Ok(())
    };
    tokio::try_join!(for_each_job(&agent, jobs, send), work)?;
    let rate = jobs as f64 / started.elapsed().as_secs_f64();
    for replica in others.into_iter().chain([survivor]) {
        replica.stop().await?;
    }
    drop(reporter);
    while let Some(report) = reports.recv().await {
        tally.add(report)?;
    }
    ensure!(tally.effects.len() == jobs, "only {} jobs had their effect", tally.effects.len());
    for_each_job(&agent, jobs, check).await?;

    let Tally { repeated_effects, repeated_ends, memory_kb, .. } = tally;
    let [half, end] = [RESTARTS / 2, RESTARTS].map(|stage| memory_kb[stage] / 1024.0);
    let figures = [
        Figure::new("Jobs answered once, each with its effect", jobs as f64, "jobs"),
        Figure::new("Their rate, with sending and restarts", rate, "jobs a second"),
        Figure::new("Tool calls repeated under the same key", repeated_effects as f64, "calls"),
        Figure::new("`on_end` calls repeated", repeated_ends as f64, "calls"),
        Figure::new("A worker's memory after half of the jobs", half, "MB"),
        Figure::new("Its memory at the end ÷ that", end / half, "times").at_most(1.2),
    ];
    figures.iter().try_for_each(Figure::print)
}

impl Tally {
    fn add(&mut self, report: Report) -> Result<()> {
        match report {
            Report::Effect { session, idempotency_key: key } => {
                let earlier = self.effects.insert(session, key.clone());
                self.repeated_effects += usize::from(earlier.is_some());
                ensure!(earlier.is_none_or(|it| it == key), "an effect ran under a second key");
            }
            Report::Ended { session } => {
                self.repeated_ends += usize::from(!self.ended.insert(session));
            }
            Report::Memory { kb } => self.memory_kb.push(kb),
            Report::ModelCall { .. } => {}
        }
        Ok(())
    }
}

async fn for_each_job(
    agent: &Agent,
    jobs: usize,
    act: impl AsyncFn(Session, usize) -> Result<()>,
) -> Result<()> {
    let one = async |job: usize| {
        let owner = agent.for_owner(&(job % OWNERS).to_string());
        let session = owner.open_session(&job.to_string(), QueryOptions::new()).await?;
        act(session, job).await.with_context(|| format!("job {job}"))
    };
    stream::iter(0..jobs).map(Ok).try_for_each_concurrent(AT_ONCE, one).await
}

/// Each tenth job is a timer, and each seventh is delivered twice.
async fn send(session: Session, job: usize) -> Result<()> {
    let delay = if job.is_multiple_of(10) { fastrand::u64(1..10_000) } else { 0 };
    let mail = Mail::new("key", JOB).after(Duration::from_millis(delay));
    if job.is_multiple_of(7) {
        session.send(mail.clone()).await?;
    }
    Ok(session.send(mail).await?)
}

async fn check(session: Session, _: usize) -> Result<()> {
    let turns = session.turns().await?;
    let [turn] = &turns[..] else { anyhow::bail!("it has {} turns", turns.len()) };
    let texts: Vec<_> =
        turn.output.iter().flat_map(|it| it.tool_results()).map(|it| it.text()).collect();
    ensure!(turn.keys == ["key"] && texts == ["acted"] && turn.output.len() == 3, "{turn:?}");
    ensure!(session.pending().await?.is_none(), "it has a second turn that is unfinished");
    Ok(())
}
