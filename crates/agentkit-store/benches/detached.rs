//! Detached turns on PostgreSQL, run by one process and followed by another:
//!
//! ```text
//! cargo bench -p agentkit-store --all-features --bench detached
//! ```
//!
//! Each delta carries its number and the time at which it was made, so the follower can check that
//! none is missing and measure how late each arrives.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

#[path = "../tests/support/postgres.rs"]
mod postgres_server;

use std::process::{ExitCode, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};
use std::{env, sync::Arc};

use agentkit_core::provider::{ProviderEvent, ProviderInfo, ProviderStream, Request};
use agentkit_core::store::{Revision, SessionKey, Snapshot, Write};
use agentkit_core::{
    Agent, Event, Message, Outcome, Provider, QueryOptions, Result, Session, SessionManager,
    SessionStore, StopReason, Usage, async_trait,
};
use agentkit_store::PostgresStore;
use futures::{StreamExt, future::join_all, stream};
use tokio::{process::Command, time::sleep};

use self::postgres_server::Schema;

const TURNS: usize = 200;
const DELTAS: u32 = 1500;
const DELTA_PERIOD: Duration = Duration::from_millis(20);
/// Every tenth turn is cancelled by its follower near its end.
const CANCEL_EVERY: usize = 10;
const CANCEL_AT_DELTA: u32 = 1300;
/// Names the database to the process that runs the turns.
const RUNNER_VARIABLE: &str = "AGENTKIT_BENCH_RUNNER";

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

struct Ticking;

impl Provider for Ticking {
    fn describe(&self, _: Option<&str>) -> ProviderInfo {
        ProviderInfo::new("bench", Some("model"))
    }

    fn generate(&self, _: Request) -> ProviderStream {
        let (started, started_at) = (tokio::time::Instant::now(), now());
        let deltas = stream::iter(0..DELTAS).then(move |number| async move {
            // The stamp is the time at which the delta was due, so a slow turn counts as lag too.
            let due = DELTA_PERIOD * number;
            tokio::time::sleep_until(started + due).await;
            ProviderEvent::TextDelta(format!("{number}@{:.3} ", started_at + due.as_secs_f64()))
        });
        let done =
            ProviderEvent::done(Message::assistant("done"), Usage::new(9, 9), StopReason::END_TURN);
        Box::pin(deltas.chain(stream::iter([done])).map(Ok))
    }
}

struct Counting {
    inner: PostgresStore,
    writes: AtomicU64,
}

#[async_trait]
impl SessionStore for Counting {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        self.writes.fetch_add(1, Relaxed);
        self.inner.write(key, write).await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.inner.read(key, since).await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.inner.delete(key).await
    }
}

async fn replica(url: &str) -> (Vec<Session>, SessionManager, Arc<Counting>) {
    let store = Arc::new(Counting {
        inner: PostgresStore::open(url).await.unwrap(),
        writes: AtomicU64::new(0),
    });
    let manager = SessionManager::new(store.clone()).resumable(true);
    let agent =
        Agent::builder().provider(Ticking).session_manager(manager.clone()).build().unwrap();
    let mut sessions = Vec::new();
    for number in 0..TURNS {
        sessions.push(agent.open_session(&number.to_string(), QueryOptions::new()).await.unwrap());
    }
    (sessions, manager, store)
}

/// Runs the turns, and prints how many writes that took.
async fn run_turns(url: &str) {
    let (sessions, manager, store) = replica(url).await;
    for session in sessions {
        session.stream("go").detach().await.unwrap();
    }
    manager.drain(DELTA_PERIOD * DELTAS * 4).await;
    println!("{}", store.writes.load(Relaxed));
}

/// Returns the lag of each delta, and how long the cancellation took if there was one.
async fn follow(session: Session, cancels: bool) -> (Vec<f64>, Option<f64>) {
    let mut follower = loop {
        match session.follow(None).await.unwrap() {
            Some(follower) => break follower,
            None => sleep(Duration::from_millis(200)).await,
        }
    };
    let (mut lags, mut text_so_far, mut cancelling, mut outcome) =
        (Vec::new(), String::new(), None, None);
    while let Some(item) = follower.next().await {
        match item.unwrap().1 {
            Event::TextDelta { text, .. } => {
                for (number, made_at) in
                    text.split_whitespace().map(|word| word.split_once('@').unwrap())
                {
                    assert_eq!(
                        number.parse::<usize>().unwrap(),
                        lags.len(),
                        "a delta is missing or doubled"
                    );
                    lags.push(now() - made_at.parse::<f64>().unwrap());
                }
                text_so_far += &text;
            }
            Event::TurnEnd { outcome: ended, .. } => outcome = Some(ended),
            _ => {}
        }
        if cancels && lags.len() >= CANCEL_AT_DELTA as usize && cancelling.is_none() {
            let (session, asked) = (session.clone(), Instant::now());
            cancelling =
                Some(tokio::spawn(
                    async move { session.cancel_turn().await.map(|()| asked.elapsed()) },
                ));
        }
    }
    let Some(cancelling) = cancelling else {
        assert_eq!((outcome, lags.len()), (Some(Outcome::Completed), DELTAS as usize));
        return (lags, None);
    };
    let kept = session.history().await.unwrap().last().unwrap().text();
    assert_eq!((outcome, kept), (Some(Outcome::Cancelled), text_so_far));
    (lags, Some(cancelling.await.unwrap().unwrap().as_secs_f64()))
}

#[tokio::main]
async fn main() -> ExitCode {
    if let Ok(url) = env::var(RUNNER_VARIABLE) {
        run_turns(&url).await;
        return ExitCode::SUCCESS;
    }
    // `cargo test --all-targets` starts benchmarks too, without this argument.
    if !env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    let schema = Schema::create().await;
    let (sessions, ..) = replica(&schema.url).await;
    let mut runner = Command::new(env::current_exe().unwrap());
    let runner = runner
        .env(RUNNER_VARIABLE, &schema.url)
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let followers = sessions
        .into_iter()
        .enumerate()
        .map(|(number, session)| tokio::spawn(follow(session, number % CANCEL_EVERY == 0)));
    let (lags, cancellations): (Vec<_>, Vec<_>) =
        join_all(followers).await.into_iter().map(Result::unwrap).unzip();
    let writes: f64 = String::from_utf8(runner.wait_with_output().await.unwrap().stdout)
        .unwrap()
        .trim()
        .parse()
        .unwrap();

    let mut lags = lags.concat();
    lags.sort_by(f64::total_cmp);
    let rows = [
        ("A follower's median lag, s", lags[lags.len() / 2], 1.0),
        ("Its 99th percentile, s", lags[lags.len() * 99 / 100], 1.0),
        (
            "The slowest cancellation, s",
            cancellations.into_iter().flatten().fold(0.0, f64::max),
            1.0,
        ),
        (
            "Writes a second for each turn",
            writes / (lags.len() as f64 * DELTA_PERIOD.as_secs_f64()),
            5.0,
        ),
    ];
    println!(
        "{} deltas of {TURNS} turns, none missing or doubled.\n\n| Measure | Result | Under | |\n|---|--:|--:|---|",
        lags.len()
    );
    for (measure, result, target) in rows {
        println!(
            "| {measure} | {result:.2} | {target} | {} |",
            if result < target { "" } else { "MISSED" }
        );
    }
    // `cargo xtask bench` takes 2 for a missed target, and any other failure for a fault.
    ExitCode::from(if rows.iter().all(|(_, result, target)| result < target) { 0 } else { 2 })
}
