//! A worker with default settings in another process: the running program again.

use std::{env, process, process::Stdio, time::Duration};

use agentkit::provider::{ProviderEvent, ProviderInfo, ProviderStream, Request};
use agentkit::{FunctionTool, Message, Provider, StopReason, ToolError, Usage, json};
use anyhow::{Context, Result, ensure};
use futures::{FutureExt, StreamExt, stream};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, stdin};
use tokio::process::{Child, Command};
use tokio::{sync::mpsc::UnboundedSender, time::sleep};

use crate::{TOOL, builder, tool_call};

/// The prompt that is answered at once.
pub const PING: &str = "ping";
/// The prompt that takes one call of an idempotent tool.
pub const JOB: &str = "job";
/// The prompt that takes a tool round every 100 ms.
pub const STEPS: &str = "steps";
/// The prompt whose reply has a word every 50 ms, and no end.
pub const STREAM: &str = "stream";

const URL_VARIABLE: &str = "AGENTKIT_BENCH_REPLICA";

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The model was called in this process, for any prompt but a job's.
    ModelCall {
        process: u32,
    },
    Effect {
        session: String,
        idempotency_key: String,
    },
    /// `on_end` was called.
    Ended {
        session: String,
    },
    Memory {
        kb: f64,
    },
}

impl Report {
    fn print(&self) {
        println!("{}", json!(self));
    }
}

pub struct Replica(Child);

impl Replica {
    /// Returns once it has opened the store. The program's `main` must begin with [`serve_if_asked`].
    pub async fn start(url: &str, reports: UnboundedSender<Report>) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.env(URL_VARIABLE, url).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        lines.next_line().await?.context("a replica did not start")?;
        tokio::spawn(async move {
            while let Some(line) = lines.next_line().await? {
                reports.send(serde_json::from_str(&line)?)?;
            }
            anyhow::Ok(())
        });
        Ok(Self(child))
    }

    pub fn id(&self) -> Option<u32> {
        self.0.id()
    }

    /// It answers with [`Report::Memory`].
    pub async fn ask_for_memory(&mut self) -> Result<()> {
        Ok(self.0.stdin.as_mut().context("no input")?.write_all(b"\n").await?)
    }

    pub async fn kill(mut self) -> Result<()> {
        Ok(self.0.kill().await?)
    }

    /// Has it drain and exit, as in a deploy.
    pub async fn stop(mut self) -> Result<()> {
        // Waiting closes its input first.
        ensure!(self.0.wait().await?.success(), "a replica failed");
        Ok(())
    }

    pub fn freeze(&self) -> Result<()> {
        let id = self.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(kill_process(id.context("the replica has ended")?, Signal::STOP)?)
    }
}

/// In a process that [`Replica::start`] made, this runs the worker and never returns.
pub async fn serve_if_asked() -> Result<()> {
    let Ok(url) = env::var(URL_VARIABLE) else { return Ok(()) };
    let tool =
        FunctionTool::raw(TOOL, "Acts", json!({"type": "object"}), |_, context| async move {
            let session = context.session_id().unwrap_or_default().to_owned();
            Report::Effect { session, idempotency_key: context.idempotency_key() }.print();
            Ok::<_, ToolError>("acted")
        });
    let agent = builder(&url).await?.provider(Model).tool(tool.idempotent()).build()?;
    let worker = agent.worker().on_end(|session, _| async move {
        Report::Ended { session: session.id().to_owned() }.print();
        Ok(())
    });
    println!("starting");
    worker.start().await?;
    let mut orders = BufReader::new(stdin()).lines();
    while orders.next_line().await?.is_some() {
        Report::Memory { kb: common::usage::rss_kb()? }.print();
    }
    agent.drain(Duration::from_secs(20)).await;
    process::exit(0)
}

struct Model;

impl Provider for Model {
    fn describe(&self, _: Option<&str>) -> ProviderInfo {
        ProviderInfo::new("bench", Some("model"))
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let prompt = request.messages.get(0).map(|first| first.text()).unwrap_or_default();
        if prompt != JOB {
            Report::ModelCall { process: process::id() }.print();
        }
        let step = request.messages.len();
        let (ms, reply, stop_reason) = match (prompt.as_str(), step) {
            (STREAM, _) => {
                let word = |()| Ok(ProviderEvent::TextDelta("word ".into()));
                let words = stream::repeat(Duration::from_millis(50)).then(sleep).map(word);
                return words.boxed();
            }
            (STEPS, _) => (100, tool_call(step), StopReason::TOOL_USE),
            (JOB, 1) => (1, tool_call(step), StopReason::TOOL_USE),
            _ => (1, Message::assistant("done"), StopReason::END_TURN),
        };
        let done = ProviderEvent::done(reply, Usage::new(9, 9), stop_reason);
        sleep(Duration::from_millis(ms)).map(|()| Ok(done)).into_stream().boxed()
    }
}
