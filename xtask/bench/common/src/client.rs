//! The command line of every client, and the measurement around its conversation.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::{Backend, Route, Scenario, tool, usage};

pub const API_KEY: &str = "dummy";
pub const PROMPT: &str = "hi";
/// The number of streams that [`Mode::Memory`] holds open.
pub const OPEN_STREAMS: usize = 2000;

/// More connections in progress than this could overflow the server's listen queue.
const OPENING_AT_ONCE: usize = 50;
/// Long enough for every stream to get another delta.
const SETTLING_TIME: Duration = Duration::from_millis(1500);
/// A client that opens no further stream in this time has reached its limit.
const STALLED_TIME: Duration = Duration::from_secs(5);

static STREAMS_WITH_TEXT: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// Time one conversation
    Cpu,
    /// Time one conversation on a spawned task, as a server would run it
    CpuOnTask,
    /// Hold many streams open and read the resident set
    Memory,
    /// Time many paced conversations on a multi-threaded runtime, and read the resident set
    Served,
    /// Start many conversations on one client, and count those that get text
    Carried,
}

#[derive(Clone, clap::Parser)]
pub struct Args {
    pub backend: Backend,
    /// Without `/v1`
    pub base_url: String,
    pub mode: Mode,
    /// For agentkit: do not offer HTTP/2
    #[arg(long)]
    pub http1: bool,
    /// For agentkit: clear no old results
    #[arg(long)]
    pub whole_history: bool,
    /// For agentkit: add three hooks that change nothing
    #[arg(long)]
    pub hooks: bool,
}

/// Reads the command line, refuses any server that is not on loopback, and runs `client` on the
/// runtime that the mode calls for.
pub fn run(client: impl AsyncFnOnce(Args) -> Result<()>) -> Result<()> {
    let args = <Args as clap::Parser>::parse();
    args.route()?;
    let mut runtime = match args.mode {
        Mode::Served | Mode::Carried => Builder::new_multi_thread(),
        _ => Builder::new_current_thread(),
    };
    runtime.enable_all().build()?.block_on(client(args))
}

impl Args {
    pub fn route(&self) -> Result<Route> {
        let path = ["http://127.0.0.1:", "https://127.0.0.1:"]
            .into_iter()
            .find_map(|start| self.base_url.strip_prefix(start))
            .context("the base URL must name 127.0.0.1 and a port")?
            .trim_start_matches(|c: char| c.is_ascii_digit());
        Route::parse(path)
    }
}

/// The HTTP clients of a floor or a peer. Each has one HTTP/2 connection, so `served` takes several.
pub struct Clients<T> {
    all: Vec<T>,
    used: AtomicUsize,
}

impl<T: Clone> Clients<T> {
    pub fn new(args: &Args, build: impl Fn() -> Result<T>) -> Result<Self> {
        let count =
            if args.mode == Mode::Served { args.route()?.scenario.connections() } else { 1 };
        let all = (0..count).map(|_| build()).collect::<Result<_>>()?;
        Ok(Self { all, used: AtomicUsize::new(0) })
    }

    /// Each in turn.
    pub fn next(&self) -> T {
        self.all[self.used.fetch_add(1, Relaxed) % self.all.len()].clone()
    }
}

/// The text that the application saw in one conversation.
#[derive(Clone, Copy, Default, PartialEq, Debug, Serialize, Deserialize)]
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
#[derive(Clone, Serialize, Deserialize)]
pub enum Report {
    Cpu {
        ms: f64,
        text: Text,
        tool_calls: usize,
    },
    Memory {
        kb_per_stream: f64,
    },
    Carried {
        sessions: usize,
    },
    /// The times run from when every stream has its first delta. All of them saw `text`.
    Served {
        ms: f64,
        wall_ms: f64,
        kb_per_stream: f64,
        text: Text,
    },
}

/// Measures `converse` and prints the [`Report`]. Each call of it must start a new conversation,
/// send [`PROMPT`], answer the tool calls, and fail at the first error.
pub async fn drive<F>(args: &Args, converse: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = Result<Text>> + Send + 'static,
{
    let Route { scenario, warm_up, .. } = args.route()?;
    for _ in 0..if warm_up { scenario.connections() } else { 0 } {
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
        Mode::Served | Mode::Carried => match scenario {
            Scenario::Served(most) if args.mode == Mode::Carried => {
                open(most, converse).await?.detach_all();
                Report::Carried { sessions: STREAMS_WITH_TEXT.load(Relaxed) }
            }
            Scenario::Served(sessions) => serve(sessions, converse).await?,
            other => bail!("{other:?} is not paced for many sessions"),
        },
    };
    println!("{}", serde_json::to_string(&report)?);
    Ok(())
}

async fn hold_open<F>(converse: impl Fn() -> F) -> Result<Report>
where
    F: Future<Output = Result<Text>> + Send + 'static,
{
    let before = usage::rss_kb()?;
    let mut streams = open(OPEN_STREAMS, converse).await?;
    Ok(Report::Memory { kb_per_stream: settled_growth(before, &mut streams).await? })
}

async fn serve<F>(sessions: usize, converse: impl Fn() -> F) -> Result<Report>
where
    F: Future<Output = Result<Text>> + Send + 'static,
{
    let before = usage::rss_kb()?;
    let mut streams = open(sessions, converse).await?;
    let (cpu_before, started) = (usage::cpu_ms(), Instant::now());
    let kb_per_stream = settled_growth(before, &mut streams).await?;
    let texts = streams.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    let (ms, wall_ms) = (usage::cpu_ms() - cpu_before, started.elapsed().as_secs_f64() * 1e3);
    let text = *texts.first().context("there was no session")?;
    ensure!(texts.iter().all(|other| *other == text), "the sessions saw different texts");
    Ok(Report::Served { ms, wall_ms, kb_per_stream, text })
}

/// Starts `count` conversations on tasks, and waits until each has had a delta, or until no
/// further one gets any.
async fn open<F>(count: usize, converse: impl Fn() -> F) -> Result<JoinSet<Result<Text>>>
where
    F: Future<Output = Result<Text>> + Send + 'static,
{
    STREAMS_WITH_TEXT.store(0, Relaxed);
    let (mut streams, mut progress) = (JoinSet::new(), Instant::now());
    while STREAMS_WITH_TEXT.load(Relaxed) < count && progress.elapsed() < STALLED_TIME {
        let wanted = count.min(STREAMS_WITH_TEXT.load(Relaxed) + OPENING_AT_ONCE);
        while streams.len() < wanted {
            streams.spawn(converse());
            progress = Instant::now();
        }
        sleep(Duration::from_millis(1)).await;
        require_all_open(&mut streams)?;
    }
    Ok(streams)
}

/// The growth of the resident set since it was `before`, in KB for each stream.
async fn settled_growth(before: f64, streams: &mut JoinSet<Result<Text>>) -> Result<f64> {
    sleep(SETTLING_TIME).await;
    let growth = usage::rss_kb()? - before;
    require_all_open(streams)?;
    ensure!(STREAMS_WITH_TEXT.load(Relaxed) == streams.len(), "some streams got no text");
    ensure!(growth > 0.0, "the resident set did not grow");
    Ok(growth / streams.len() as f64)
}

fn require_all_open(streams: &mut JoinSet<Result<Text>>) -> Result<()> {
    match streams.try_join_next() {
        None => Ok(()),
        Some(outcome) => bail!("a stream ended early, after {:?}", outcome??),
    }
}
