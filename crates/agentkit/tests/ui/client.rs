//! What a client can send and get on both protocols, and what the server logs meanwhile.

use std::{cell::RefCell, io, sync::Once, time::Duration};

use agentkit::{
    AgentBuilder, MemoryStore, Result, Session, SessionManager, Value, json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::{Sse, ag_ui, ai_sdk},
};

use crate::{agent, events};

pub fn said(id: &str, text: &str) -> Value {
    json!({"id": id, "role": "user", "parts": [{"type": "text", "text": text}]})
}

pub fn chat(message: Value, trigger: &str) -> ai_sdk::Request {
    let body = json!({"id": "chat", "trigger": trigger, "messages": [message]});
    serde_json::from_value(body).unwrap()
}

pub async fn submit(session: &Session, message: Value) -> Result<Sse> {
    chat(message, "submit-message").respond(session).await
}

/// An AG-UI run. With no prompt and no `resume` entry, it asks for a snapshot.
pub fn run(prompt: Option<&str>, resume: Value) -> ag_ui::Request {
    let message = prompt.map(|text| json!({"id": text, "role": "user", "content": text}));
    let messages = Vec::from_iter(message);
    let body = json!({"threadId": "t", "runId": "r", "messages": messages, "resume": resume});
    serde_json::from_value(body).unwrap()
}

pub async fn snapshot(session: &Session) -> Vec<Value> {
    events(run(None, Value::Null).respond(session).await.unwrap()).await
}

/// One turn, as JSON text from each route that shows it.
pub struct Views {
    /// `useChat`'s own stream, one that reconnects to it on another replica, and AG-UI's.
    pub streams: [String; 3],
    /// `useChat`'s history and AG-UI's snapshot.
    pub histories: [String; 2],
}

impl Views {
    /// Runs the turn once on each protocol.
    pub async fn of(
        script: impl Fn() -> Vec<ScriptedReply>,
        build: impl Fn(&ScriptedProvider) -> AgentBuilder,
    ) -> Self {
        let replicas = || {
            // The first reply is late, so that the turn still runs when the client reconnects.
            let mut replies = script();
            replies[0] = replies[0].clone().delay(Duration::from_secs(1));
            let (model, store) =
                (ScriptedProvider::new(replies), std::sync::Arc::new(MemoryStore::new()));
            [build(&model), agent(&model)].map(|builder| {
                let sessions = SessionManager::new(store.clone()).resumable(true);
                builder.session_manager(sessions).build().unwrap().default_session()
            })
        };
        let [session, elsewhere] = replicas();
        let live = submit(&session, said("1", "Go.")).await.unwrap();
        let reconnected = ai_sdk::follow(&elsewhere).await.unwrap().unwrap();
        let (live, reconnected) = tokio::join!(events(live), events(reconnected));
        let history = ai_sdk::messages(&elsewhere).await.unwrap();

        let [session, elsewhere] = replicas();
        let thread = events(run(Some("Go."), Value::Null).respond(&session).await.unwrap()).await;
        // A run would go on with a turn that failed.
        if thread.last().unwrap()["type"] == "RUN_ERROR" {
            session.keep_pending().await.unwrap();
        }
        let text = |values: Vec<Value>| Value::from(values).to_string();
        Self {
            streams: [live, reconnected, thread].map(text),
            histories: [history, snapshot(&elsewhere).await].map(text),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.streams.iter().chain(&self.histories)
    }

    #[track_caller]
    pub fn assert_hides(&self, text: &str) {
        for view in self.all() {
            assert!(!view.contains(text), "{text:?} is in {view}");
        }
    }

    #[track_caller]
    pub fn assert_shows(&self, text: &str) {
        for view in self.all() {
            assert!(view.contains(text), "{text:?} is not in {view}");
        }
    }

    #[track_caller]
    pub fn assert_streams(&self, text: &str) {
        for view in &self.streams {
            assert!(view.contains(text), "{text:?} is not in {view}");
        }
    }
}

thread_local! {
    static LOGGED: RefCell<Vec<u8>> = RefCell::default();
}

/// What is logged on the test's own thread, which runs all its tasks.
pub struct Log;

impl Log {
    pub fn start() -> Self {
        static SUBSCRIBER: Once = Once::new();
        SUBSCRIBER.call_once(|| tracing_subscriber::fmt().with_writer(|| Self).init());
        Self
    }

    pub fn count(&self, text: &str) -> usize {
        LOGGED.with_borrow(|log| {
            String::from_utf8_lossy(log).lines().filter(|line| line.contains(text)).count()
        })
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOGGED.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
