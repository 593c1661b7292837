//! How the cost of a session grows with its history, on each store:
//!
//! ```text
//! cargo bench -p agentkit-store --all-features --bench store
//! ```
//!
//! Times are medians. The short and the long session are measured in turn, so that a change in
//! the machine's load meets both.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

#[path = "../tests/support/postgres.rs"]
mod postgres_server;

use std::{env, fs, process::ExitCode, sync::Arc, time::Instant};

use agentkit_core::{
    Agent, Message, Provider, QueryOptions, Session, SessionManager, SessionStore, StopReason,
    Usage,
    provider::{ProviderEvent, ProviderInfo, ProviderStream, Request},
    store::SessionKey,
};
use agentkit_store::{MemoryStore, PostgresStore, SqliteStore};

use self::postgres_server::{Schema, connect};

const TURN_SAMPLES: usize = 200;
const COPY_SAMPLES: usize = 9;
const TURN_TARGET: f64 = 1.5;
/// Ten times the history, and a tenth more for noise.
const LINEAR_TARGET: f64 = 11.0;

/// Answers at once, so that a turn costs what the session and its store cost.
struct Immediate;

impl Provider for Immediate {
    fn describe(&self, _: Option<&str>) -> ProviderInfo {
        ProviderInfo::new("bench", Some("model"))
    }

    fn generate(&self, _: Request) -> ProviderStream {
        let done = ProviderEvent::done(
            Message::assistant(text(500)),
            Usage::new(9, 9),
            StopReason::END_TURN,
        );
        Box::pin(futures::stream::iter([Ok(done)]))
    }
}

fn text(bytes: usize) -> String {
    (0..bytes).map(|_| fastrand::alphanumeric()).collect()
}

#[tokio::main]
async fn main() -> ExitCode {
    // `cargo test --all-targets` starts benchmarks too, without this argument.
    if !env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    fastrand::seed(1);
    println!(
        "| Store | Measure | Short | Long | Ratio | At most | |\n|---|---|--:|--:|--:|--:|---|"
    );

    let memory = MemoryStore::new();
    let entry_bytes = async || {
        let log = memory.read(&SessionKey::new("bench", "long"), None).await.unwrap().log;
        log.iter().map(|entry| entry.data().len() as f64).sum()
    };
    let mut met = measure("memory", [MemoryStore::new(), memory.clone()], entry_bytes).await;

    // Not the temporary folder, which may be in memory.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let file = folder.path().join("sessions.db");
    let small = SqliteStore::open(folder.path().join("short.db")).await.unwrap();
    let sqlite = [small, SqliteStore::open(&file).await.unwrap()];
    let file_bytes = async || {
        let db = rusqlite::Connection::open(&file).unwrap();
        db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        fs::metadata(&file).unwrap().len() as f64
    };
    met &= measure("SQLite", sqlite, file_bytes).await;

    let (small, Schema { url, .. }) = (Schema::create().await, Schema::create().await);
    let small = PostgresStore::open(small.url).await.unwrap();
    let postgres = [small, PostgresStore::open(&url).await.unwrap()];
    let table_bytes = async || {
        let db = connect(&url).await;
        db.batch_execute("VACUUM FULL ANALYZE agentkit_entries, agentkit_sessions").await.unwrap();
        let size = "SELECT pg_total_relation_size('agentkit_entries')
                            + pg_total_relation_size('agentkit_sessions')";
        db.query_one(size, &[]).await.unwrap().get::<_, i64>(0) as f64
    };
    met &= measure("PostgreSQL", postgres, table_bytes).await;
    // `cargo xtask bench` takes 2 for a missed target, and any other failure for a fault.
    ExitCode::from(if met { 0 } else { 2 })
}

/// The session of ten turns has a store to itself, so that it pays nothing for the long one.
async fn measure(
    name: &str,
    stores: [impl SessionStore + 'static; 2],
    size: impl AsyncFn() -> f64,
) -> bool {
    let stores = stores.map(|store| Arc::new(store) as Arc<dyn SessionStore>);
    // A new manager has no session in its cache.
    let open = |store: &Arc<dyn SessionStore>| {
        let agent = Agent::builder().id("bench").provider(Immediate);
        agent.session_manager(SessionManager::new(store.clone())).build().unwrap()
    };
    let [small, agent] = stores.each_ref().map(open);
    let long = agent.open_session("long", QueryOptions::new()).await.unwrap();
    turns(&long, 1000).await;
    let first_size = size().await;
    turns(&long, 9000).await;
    let sizes = [first_size, size().await].map(|bytes| bytes / 1e6);

    let pair = [long.fork_at(1000).await.unwrap(), long.clone()];
    let (mut forks, mut resumes) = ([vec![], vec![]], [vec![], vec![]]);
    for _ in 0..COPY_SAMPLES {
        for (index, session) in pair.iter().enumerate() {
            let fork = timed(&mut forks[index], session.fork()).await.unwrap();
            agent.delete_session(fork.id()).await.unwrap();
            let replica = open(&stores[1]);
            timed(&mut resumes[index], replica.resume_session(session.id())).await.unwrap();
        }
    }

    let mut commits = [vec![], vec![]];
    let eight_turns = small.create_session(QueryOptions::new()).await.unwrap();
    turns(&eight_turns, 8).await;
    for _ in 0..TURN_SAMPLES {
        let short = eight_turns.fork().await.unwrap();
        for (session, times) in [&short, &long].into_iter().zip(&mut commits) {
            // The first turn on a new handle also loads the session.
            turns(session, 1).await;
            timed(times, turns(session, 1)).await;
        }
        small.delete_session(short.id()).await.unwrap();
    }

    let rows = [
        ("turn 10 and 10,000, with its commit", commits.map(median), "ms", TURN_TARGET),
        ("fork at 1,000 and 10,000 turns", forks.map(median), "ms", LINEAR_TARGET),
        ("resume at 1,000 and 10,000 turns", resumes.map(median), "ms", LINEAR_TARGET),
        ("size at 1,000 and 10,000 turns", sizes, "MB", LINEAR_TARGET),
    ];
    let verdicts = rows.map(|(what, [short, long], unit, target)| {
        let ratio = long / short;
        let verdict = if ratio <= target { "met" } else { "missed" };
        println!(
            "| {name} | {what} | {short:.3} {unit} | {long:.3} {unit} | {ratio:.2} | {target} | {verdict} |"
        );
        ratio <= target
    });
    !verdicts.contains(&false)
}

async fn turns(session: &Session, count: usize) {
    for _ in 0..count {
        session.stream(text(100)).finish().await.unwrap();
    }
}

async fn timed<T>(milliseconds: &mut Vec<f64>, work: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let output = work.await;
    milliseconds.push(started.elapsed().as_secs_f64() * 1e3);
    output
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
