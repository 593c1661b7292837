//! How soon work reaches a worker on PostgreSQL, and what other replicas cost an unrelated turn.

use std::{process, time::Duration};

use agentkit::{Agent, Event, Mail, Message, QueryOptions, Session, provider::Request};
use anyhow::{Context, Result, bail};
use common::Figure;
use p_agentkit::Immediate;
use p_durable::replica::{self, PING, Replica, Report, STEPS, STREAM};
use p_durable::{builder, median, postgres_server::Schema, postgres_server::Server, relay::Relay};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::{task::JoinSet, time::Instant, time::sleep, time::timeout};

const PATIENCE: Duration = Duration::from_secs(60);
const FOLLOWED_TURNS: usize = 20;
const FOLLOWERS: usize = 2000;

type Reports = UnboundedReceiver<Report>;

#[tokio::main]
async fn main() -> Result<()> {
    replica::serve_if_asked().await?;
    let message = "From a message to its model call";
    print(&format!("{message}, in the sender's process"), to_model_call(true).await?, 50.0)?;
    print(&format!("{message}, in another process"), to_model_call(false).await?, 1000.0)?;
    let takeover = "Until another replica continues a turn";
    print(&format!("{takeover}, after an orderly stop"), takeovers(false, 9).await?, 1000.0)?;
    print(&format!("{takeover}, after a kill"), takeovers(true, 3).await?, 15_000.0)?;
    unrelated_turns().await
}

fn print(name: &str, mut samples: Vec<f64>, target: f64) -> Result<()> {
    Figure::new(format!("{name}: median"), median(&mut samples), "ms").print()?;
    let longest = samples.iter().copied().fold(0.0, f64::max);
    Figure::new(format!("The longest of {}", samples.len()), longest, "ms").at_most(target).print()
}

fn ms_since(started: Instant) -> f64 {
    started.elapsed().as_secs_f64() * 1000.0
}

/// An agent with no worker, whose model answers at once.
async fn client(url: &str) -> Result<Agent> {
    let model = Immediate(|_: &Request| Message::assistant("done"));
    Ok(builder(url).await?.provider(model).build()?)
}

/// Waits for a model call in any process but `except`, and returns that process.
async fn model_call(reports: &mut Reports, except: Option<u32>) -> Result<u32> {
    loop {
        match timeout(PATIENCE, reports.recv()).await?.context("the replicas have ended")? {
            Report::ModelCall { process } if Some(process) != except => return Ok(process),
            _ => {}
        }
    }
}

async fn to_model_call(is_local: bool) -> Result<Vec<f64>> {
    let (url, (reporter, mut reports)) = (Schema::create().await.url, unbounded_channel());
    let own_reporter = reporter.clone();
    let model = Immediate(move |_: &Request| {
        let _ = own_reporter.send(Report::ModelCall { process: process::id() });
        Message::assistant("done")
    });
    let (agent, mut other) = (builder(&url).await?.provider(model).build()?, None);
    if is_local {
        agent.worker().start().await?;
    } else {
        other = Some(Replica::start(&url, reporter).await?);
    }
    let mut samples = Vec::new();
    for _ in 0..25 {
        let session = agent.create_session(QueryOptions::new()).await?;
        // The worker is idle by then, at any point between two of its polls.
        sleep(Duration::from_millis(fastrand::u64(50..300))).await;
        let started = Instant::now();
        let called = async { model_call(&mut reports, None).await.map(|_| ms_since(started)) };
        let (sent, called) = tokio::join!(session.send(Mail::new("key", PING)), called);
        sent?;
        samples.push(called?);
    }
    agent.drain(PATIENCE).await;
    drop(other);
    Ok(samples)
}

/// The times from the end of the replica that runs a turn to the turn's next model call in the other.
async fn takeovers(kills: bool, count: usize) -> Result<Vec<f64>> {
    let mut samples = Vec::new();
    for _ in 0..count {
        let (url, (reporter, mut reports)) = (Schema::create().await.url, unbounded_channel());
        let first = Replica::start(&url, reporter.clone()).await?;
        let session = client(&url).await?.create_session(QueryOptions::new()).await?;
        session.send(Mail::new("key", STEPS)).await?;
        let owner = model_call(&mut reports, None).await?;
        let _second = Replica::start(&url, reporter).await?;
        sleep(Duration::from_millis(fastrand::u64(100..600))).await;
        let started = Instant::now();
        let end = async { if kills { first.kill().await } else { first.stop().await } };
        let called =
            async { model_call(&mut reports, Some(owner)).await.map(|_| ms_since(started)) };
        let (ended, called) = tokio::join!(end, called);
        ended?;
        samples.push(called?);
    }
    Ok(samples)
}

async fn unrelated_turns() -> Result<()> {
    let server = Server::start();
    let relay = Relay::start(&server, Duration::from_millis(5)).await;
    let agent = client(&relay.url).await?;
    let alone = plain_turn(&agent).await?;
    Figure::new("A new session's turn, 5 ms from the database", alone, "ms").print()?;

    let (reporter, mut reports) = unbounded_channel();
    let replica = Replica::start(&server.url(), reporter).await?;
    let mut sessions = Vec::new();
    for _ in 0..FOLLOWED_TURNS {
        let session = agent.create_session(QueryOptions::new()).await?;
        session.send(Mail::new("key", STREAM)).await?;
        sessions.push(session);
    }
    for _ in &sessions {
        model_call(&mut reports, None).await?;
    }
    sleep(Duration::from_secs(1)).await;
    let (on_text, mut texts) = unbounded_channel();
    let follow = |session: &Session| {
        let (agent, id, mut on_text) =
            (agent.clone(), session.id().to_owned(), Some(on_text.clone()));
        async move {
            let follower = agent.resume_session(&id).await?.follow(None).await?;
            let mut follower = follower.context("a turn cannot be followed")?;
            while let Some((_, event)) = follower.next().await.transpose()? {
                on_text.take_if(|_| matches!(event, Event::TextDelta { .. })).map(|it| it.send(()));
            }
            anyhow::Ok(())
        }
    };
    let started = Instant::now();
    let mut followers: JoinSet<_> = sessions.iter().cycle().take(FOLLOWERS).map(follow).collect();
    for _ in 0..FOLLOWERS {
        timeout(PATIENCE, texts.recv()).await?;
    }
    let name =
        format!("Connecting {FOLLOWERS} followers of {FOLLOWED_TURNS} turns on another replica");
    Figure::new(name, ms_since(started), "ms").print()?;
    let name = "The turn beside those followers ÷ alone";
    Figure::new(name, plain_turn(&agent).await? / alone, "times").at_most(2.0).print()?;

    replica.freeze()?;
    let name = "The turn once that replica is frozen ÷ alone";
    Figure::new(name, plain_turn(&agent).await? / alone, "times").at_most(2.0).print()?;
    match followers.try_join_next() {
        Some(ended) => bail!("a follower ended early: {ended:?}"),
        None => Ok(()),
    }
}

/// The mean time to create a session and take a turn in it. A median would hide a stall.
async fn plain_turn(agent: &Agent) -> Result<f64> {
    const TURNS: u32 = 100;
    let started = Instant::now();
    for _ in 0..TURNS {
        agent.create_session(QueryOptions::new()).await?.stream(PING).finish().await?;
    }
    Ok(ms_since(started) / f64::from(TURNS))
}
