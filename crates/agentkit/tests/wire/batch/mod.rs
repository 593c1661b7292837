//! `Batch` against the strict server's batch APIs.

mod budgets;
mod record;
mod replies;
mod restarts;
mod sdk;
mod workers;

use std::{sync::Arc, time::Duration};

use agentkit::{Agent, Batch, MemoryStore, Result, SessionStore};
use agentkit_mock::{Mock, Protocol, Reply, Request};
use futures::future::join_all;

use crate::rig::{Rig, eventually, says, soon};

/// A server that answers with the prompt and a serial number, and a store that outlives a `Batch`.
struct Job {
    rig: Rig,
    store: Arc<dyn SessionStore>,
}

impl Job {
    fn new(protocol: Protocol) -> Self {
        Self::on(protocol, Mock::answer(repeat))
    }

    fn on(protocol: Protocol, mock: Mock) -> Self {
        Self { rig: Rig::on(protocol, mock), store: Arc::new(MemoryStore::new()) }
    }

    /// What a new process would make.
    fn batch(&self) -> Batch {
        let batch = Batch::new(self.rig.backend.provider(), self.store.clone(), "job").unwrap();
        batch.poll_interval(Duration::from_millis(5)).gather_time(Duration::from_millis(100))
    }

    fn agent(&self, batch: &Batch) -> Agent {
        self.rig.builder().provider(batch.clone()).build().unwrap()
    }

    /// The text of each prompt's turn.
    async fn ask(&self, batch: &Batch, prompts: &[&str]) -> Vec<Result<String>> {
        let agent = self.agent(batch);
        let turn = async |prompt: &&str| Ok(agent.stream(*prompt).finish().await?.text);
        soon(join_all(prompts.iter().map(turn))).await
    }

    async fn texts(&self, batch: &Batch, prompts: &[&str]) -> Vec<String> {
        self.ask(batch, prompts).await.into_iter().map(Result::unwrap).collect()
    }

    /// Drops the calls once their batch runs.
    async fn submit_and_leave(&self, batch: &Batch, prompts: &[&str]) {
        self.rig.mock.hold_batches(true);
        tokio::select! {
            ended = self.ask(batch, prompts) => panic!("the batch is held: {ended:?}"),
            () = eventually(|| batch.progress().submitted == prompts.len()) => {}
        }
    }

    fn sizes(&self) -> Vec<usize> {
        self.rig.mock.batch_sizes()
    }
}

fn repeat(request: &Request) -> Reply {
    says(&format!("{} {}", request.prompt(), request.index))
}
