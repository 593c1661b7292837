//! Sessions on SQLite that move between replicas, each with a session manager of its own.
#![cfg(all(feature = "mcp", feature = "permissions", feature = "sqlite", feature = "testing"))]

mod branches;
mod budgets;
mod endings;
mod idempotence;
mod instructions;
mod recall;
mod rules;
mod steering;
mod sub_agents;
mod summaries;
mod timers;
mod tool_search;

use std::fs;
use std::path::Path;

use agentkit::store::SqliteStore;
use agentkit::tools::Workspace;
use agentkit::{AgentBuilder, Error, Event, Follower, History, Session, SessionManager};
use agentkit_mock::{Mock, Protocol, Reply, Request};
use tempfile::TempDir;

use crate::rig::{Rig, open, soon};

/// A strict server, and a folder with a database and a workspace.
struct Site {
    rig: Rig,
    folder: TempDir,
}

impl Site {
    fn new(protocol: Protocol, replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::on(protocol, Mock::script(replies))
    }

    fn on(protocol: Protocol, mock: Mock) -> Self {
        Self { rig: Rig::on(protocol, mock), folder: TempDir::new().unwrap() }
    }

    /// An agent that knows of the others only through the database.
    async fn replica(&self) -> AgentBuilder {
        self.rig.builder().session_manager(manager(self.folder.path()).await)
    }

    /// The site's one session, on a new replica.
    async fn session(&self) -> Session {
        open(self.replica().await).await
    }

    fn workspace(&self, files: &[(&str, &str)]) -> Workspace {
        let root = self.folder.path().join("work");
        for (name, text) in files {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), text).unwrap();
        }
        Workspace::open(root).unwrap()
    }

    /// How often the latest request holds `text`.
    fn sent(&self, text: &str) -> usize {
        self.rig.mock.last().body.matches(text).count()
    }
}

async fn database(folder: &Path) -> SqliteStore {
    SqliteStore::open(folder.join("sessions.db")).await.unwrap()
}

async fn manager(folder: &Path) -> SessionManager {
    SessionManager::new(database(folder).await).resumable(true)
}

fn asks_for_summary(request: &Request) -> bool {
    request.prompt().contains("<conversation>")
}

async fn follow(session: &Session) -> Follower {
    session.follow(None).await.unwrap().expect("a turn to follow")
}

/// A follower's remaining events, and the error that ended them, if one did.
async fn rest(mut follower: Follower) -> (Vec<Event>, Option<Error>) {
    let mut events = Vec::new();
    loop {
        match soon(follower.next()).await {
            Some(Ok((_, event))) => events.push(event),
            end => return (events, end.and_then(Result::err)),
        }
    }
}

/// Reads up to the first event that `is_wanted`.
async fn until(follower: &mut Follower, is_wanted: impl Fn(&Event) -> bool) {
    while !is_wanted(&soon(follower.next()).await.unwrap().unwrap().1) {}
}

fn prompts(history: &History) -> Vec<String> {
    history.iter().filter(|message| message.is_prompt()).map(|message| message.text()).collect()
}

fn results(history: &History) -> Vec<String> {
    history
        .iter()
        .flat_map(|message| message.tool_results())
        .map(|result| result.text().into())
        .collect()
}
