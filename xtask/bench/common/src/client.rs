//! The command line of every client, and the measurement around its conversation.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::{Backend, Route, tool, usage};

pub const API_KEY: &str = "dummy";
pub const PROMPT: &str = "hi";
/// The number of streams that [`Mode::Memory`] holds open.
pub const OPEN_STREAMS: usize = 2000;

/// More connections in progress than this could overflow the server's listen queue.
const OPENING_AT_ONCE: usize = 50;
/// Long enough for every stream to get another delta.
const SETTLING_TIME: Duration = Duration::from_millis(1500);

static STREAMS_WITH_TEXT: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// Time one conversation
    Cpu,
    /// Time one conversation on a spawned task, as a server would run it
    CpuOnTask,
    /// Hold many streams open and read the resident set
    Memory,
}

#[derive(Clone, clap::Parser)]
pub struct Args {
    pub backend: Backend,
    /// Without `/v1`
    pub base_url: String,
    pub mode: Mode,
}

impl Args {
    /// Reads the command line, and refuses any server that is not on loopback.
    pub fn get() -> Result<Self> {
        let args = <Self as clap::Parser>::parse();
        args.route()?;
        Ok(args)
    }

    pub fn route(&self) -> Result<Route> {
        let path = self
            .base_url
            .strip_prefix("http://127.0.0.1:")
            .context("the base URL must start with http://127.0.0.1:PORT")?
            .trim_start_matches(|c: char| c.is_ascii_digit());
        Route::parse(path)
    }
}

/// The text that the application saw in one conversation.
#[derive(Default, PartialEq, Debug, Serialize, Deserialize)]
pub struct Text {
    pub deltas: usize,
    pub bytes: usize,
}

impl Text {
    /// Counts a delta, unless it is empty.
    #[inline]
    pub fn add(&mut self, delta: impl AsRef<[u8]>) {
        let size = delta.as_ref().len();
        if size == 0 {
            return;
        }
        if self.deltas == 0 {
            STREAMS_WITH_TEXT.fetch_add(1, Relaxed);
        }
        self.deltas += 1;
        self.bytes += size;
    }
}

/// What a client prints.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Cpu { ms: f64, text: Text, tool_calls: usize },
    Memory { kb_per_stream: f64 },
}

/// Measures `converse` and prints the [`Report`]. Each call of it must start a new conversation,
/// send [`PROMPT`], answer the tool calls, and fail at the first error.
pub async fn drive<F>(args: &Args, converse: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = Result<Text>> + Send + 'static,
{
    if args.route()?.warm_up {
        converse().await.context("the warm-up failed")?;
    }
    let report = match args.mode {
        Mode::Cpu | Mode::CpuOnTask => {
            let before = usage::cpu_ms();
            let text = match args.mode {
                Mode::CpuOnTask => tokio::spawn(converse()).await??,
                _ => converse().await?,
            };
            Report::Cpu { ms: usage::cpu_ms() - before, text, tool_calls: tool::calls() }
        }
        Mode::Memory => hold_open(converse).await?,
    };
    println!("{}", serde_json::to_string(&report)?);
    Ok(())
}

async fn hold_open<F>(converse: impl Fn() -> F) -> Result<Report>
where
    F: Future<Output = Result<Text>> + Send + 'static,
{
    let before = usage::rss_kb()?;
    STREAMS_WITH_TEXT.store(0, Relaxed);
    let mut streams = JoinSet::new();
    while STREAMS_WITH_TEXT.load(Relaxed) < OPEN_STREAMS {
        let wanted = OPEN_STREAMS.min(STREAMS_WITH_TEXT.load(Relaxed) + OPENING_AT_ONCE);
        while streams.len() < wanted {
            streams.spawn(converse());
        }
        sleep(Duration::from_millis(1)).await;
        require_all_open(&mut streams)?;
    }
    sleep(SETTLING_TIME).await;
    let growth = usage::rss_kb()? - before;
    require_all_open(&mut streams)?;
    ensure!(growth > 0.0, "the resident set did not grow");
    Ok(Report::Memory { kb_per_stream: growth / OPEN_STREAMS as f64 })
}

fn require_all_open(streams: &mut JoinSet<Result<Text>>) -> Result<()> {
    match streams.try_join_next() {
        None => Ok(()),
        Some(outcome) => bail!("a stream ended early, after {:?}", outcome??),
    }
}
