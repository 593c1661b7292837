//! Once a message is accepted, it is answered once. Each `replica` has a manager of its own.

mod inbox;
mod reads;
mod recovery;
mod retention;
mod spend;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::support::*;

const SOON: Duration = Duration::from_secs(30);
const MS: Duration = Duration::from_millis(1);

fn replica(store: &MemoryStore, agent: AgentBuilder) -> Agent {
    agent.session_manager(SessionManager::new(store.clone()).lease(600 * MS)).build().unwrap()
}

async fn open(agent: &Agent, id: &str) -> Session {
    agent.open_session(id, QueryOptions::new()).await.unwrap()
}

async fn eventually<T>(mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + SOON;
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened");
        tokio::time::sleep(10 * MS).await;
    }
}

async fn with_status(session: &Session, status: TurnStatus) -> PendingTurn {
    eventually(async || session.pending().await.unwrap().filter(|turn| turn.status == status)).await
}

/// What `on_end` has heard: each turn's keys, and its text, its outcome or its error's kind.
#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<String>>>);

impl Heard {
    fn on(&self, worker: Worker) -> Worker {
        let heard = self.clone();
        worker.on_end(move |_, EndedTurn { keys, result, .. }| {
            let how = match result {
                Ok(turn) if turn.outcome == Outcome::Completed => turn.text,
                Ok(turn) => format!("{:?}", turn.outcome),
                Err(error) => error.kind().to_string(),
            };
            heard.0.lock().unwrap().push(format!("{}: {how}", keys.join("+")));
            async { Ok(()) }
        })
    }

    async fn expect(&self, expected: &[&str]) {
        eventually(async || (self.0.lock().unwrap().len() >= expected.len()).then_some(())).await;
        assert_eq!(*self.0.lock().unwrap(), expected);
    }
}

/// Runs a worker on a runtime of its own until `is_time`, and then ends it as a kill would.
async fn kill_when(agent: Agent, is_time: impl Fn() -> bool + Send + 'static) {
    let process = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            agent.worker().start().await.unwrap();
            eventually(async || is_time().then_some(())).await;
        });
    };
    tokio::task::spawn_blocking(process).await.unwrap();
}
