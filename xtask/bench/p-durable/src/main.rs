//! Turns a second on a durable store: `p-durable sqlite|postgres agentkit|floor`.
//!
//! The floor makes one bare durable commit for each turn, one at a time, of the same text.

use std::{env, path::Path};

use agentkit::{Agent, Message, QueryOptions, SessionManager, provider::Request};
use anyhow::{Context, Result, bail, ensure};
use common::Figure;
use p_agentkit::Immediate;
use p_durable::postgres_server::{Schema, connect};
use tokio::{task::JoinSet, time::Instant};

const SESSIONS: usize = 256;
const TURNS_PER_SESSION: usize = 20;
const TURNS: usize = SESSIONS * TURNS_PER_SESSION;
/// The size of a prompt, and of a reply.
const MESSAGE_BYTES: usize = 500;

const CREATE: &str = "CREATE TABLE turns (id BIGINT PRIMARY KEY, text TEXT NOT NULL)";
const INSERT: &str = "INSERT INTO turns VALUES ($1, $2)";
const COUNT: &str = "SELECT count(*) FROM turns";

#[tokio::main]
async fn main() -> Result<()> {
    // Not the temporary folder, which may be in memory.
    let folder = tempfile::tempdir_in(env::current_exe()?.parent().context("no folder")?)?;
    let file = folder.path().join("sessions.db");
    let arguments: Vec<_> = env::args().skip(1).collect();
    let seconds = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["sqlite", "agentkit"] => sessions(&format!("sqlite:{}", file.display())).await?,
        ["sqlite", "floor"] => sqlite_floor(&file)?,
        ["postgres", "agentkit"] => sessions(&Schema::create().await.url).await?,
        ["postgres", "floor"] => postgres_floor(&Schema::create().await.url).await?,
        _ => bail!("the arguments are sqlite or postgres, and then agentkit or floor"),
    };
    Figure::new(arguments.join(" "), TURNS as f64 / seconds, "turns a second").print()
}

fn text(bytes: usize) -> String {
    (0..bytes).map(|_| fastrand::alphanumeric()).collect()
}

async fn agent(url: &str) -> Result<Agent> {
    let model = Immediate(|_: &Request| Message::assistant(text(MESSAGE_BYTES)));
    let store = SessionManager::new(agentkit_store::open(url).await?);
    Ok(Agent::builder().id("bench").provider(model).session_manager(store).build()?)
}

async fn sessions(url: &str) -> Result<f64> {
    let writer = agent(url).await?;
    let mut sessions = Vec::new();
    for _ in 0..SESSIONS {
        sessions.push(writer.create_session(QueryOptions::new()).await?);
    }
    let started = Instant::now();
    let converse = |session: agentkit::Session| async move {
        for _ in 0..TURNS_PER_SESSION {
            session.stream(text(MESSAGE_BYTES)).finish().await?;
        }
        anyhow::Ok(())
    };
    let running: JoinSet<_> = sessions.iter().cloned().map(converse).collect();
    running.join_all().await.into_iter().collect::<Result<()>>()?;
    let seconds = started.elapsed().as_secs_f64();

    let reader = agent(url).await?;
    for session in sessions {
        let messages = reader.resume_session(session.id()).await?.history().await?.len();
        ensure!(messages == 2 * TURNS_PER_SESSION, "a session has {messages} messages");
    }
    Ok(seconds)
}

fn sqlite_floor(file: &Path) -> Result<f64> {
    let database = rusqlite::Connection::open(file)?;
    // As durable as the store's own settings.
    database.pragma_update(None, "journal_mode", "WAL")?;
    database
        .execute_batch(&format!("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; {CREATE}"))?;
    let mut insert = database.prepare(INSERT)?;
    let started = Instant::now();
    for id in 0..TURNS as i64 {
        insert.execute((id, text(2 * MESSAGE_BYTES)))?;
    }
    let seconds = started.elapsed().as_secs_f64();
    ensure!(database.query_row(COUNT, [], |row| row.get::<_, i64>(0))? == TURNS as i64);
    Ok(seconds)
}

async fn postgres_floor(url: &str) -> Result<f64> {
    let database = connect(url).await;
    database.batch_execute(&format!("SET synchronous_commit = on; {CREATE}")).await?;
    let insert = database.prepare(INSERT).await?;
    let started = Instant::now();
    for id in 0..TURNS as i64 {
        database.execute(&insert, &[&id, &text(2 * MESSAGE_BYTES)]).await?;
    }
    let seconds = started.elapsed().as_secs_f64();
    ensure!(database.query_one(COUNT, &[]).await?.try_get::<_, i64>(0)? == TURNS as i64);
    Ok(seconds)
}
