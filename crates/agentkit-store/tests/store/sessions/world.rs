//! A database, a model server and a record of side effects, which a test's workers share.

use std::{fs, sync::mpsc::Sender, time::Duration};

use agentkit_core::json;
use agentkit_mock::{Item, Mock, Reply, Request};
use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::{sleep, timeout},
};

use super::worker::Setup;
use crate::database::Database;

/// Only a test that has hung waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct World {
    pub setup: Setup,
    pub model: Mock,
    pub database: Database,
    held: UnboundedReceiver<Sender<Reply>>,
}

impl World {
    /// The model answers a prompt with `done PROMPT`. Before that, a prompt that begins with `buy`
    /// gets two rounds of calls, and one that begins with `held` gets what the test says.
    pub fn new(database: Database) -> Self {
        let (hold, held) = unbounded_channel();
        let model =
            Mock::answer(move |request| match (request.prompt(), results_this_turn(request)) {
                (prompt, 0) if prompt.starts_with("held") => {
                    let (answer, reply) = std::sync::mpsc::channel();
                    hold.send(answer).unwrap();
                    reply.recv().unwrap_or_else(|_| Reply::hang_up())
                }
                (prompt, 0) if prompt.starts_with("buy") => {
                    let look = Reply::new().thinking("Look, then buy.").call("look", json!({}));
                    charge(charge(look, &format!("{prompt}/a")), &format!("{prompt}/b"))
                }
                (prompt, 3) if prompt.starts_with("buy") => {
                    charge(Reply::new().thinking("One more."), &format!("{prompt}/c"))
                }
                (prompt, _) => Reply::new().thinking("That is all.").text(format!("done {prompt}")),
            });
        let setup = Setup {
            store: database.url.clone(),
            model: model.url(),
            effects: database.folder.path().join("effects"),
            session: "session".into(),
            lease: Duration::from_secs(3600),
            resumable: true,
            ask_approval: false,
            drop_root: false,
        };
        Self { setup, model, database, held }
    }

    /// Waits for the request of a `held` prompt, and gives the way to answer it.
    pub async fn held(&mut self) -> Sender<Reply> {
        timeout(PATIENCE, self.held.recv()).await.unwrap().unwrap()
    }

    /// The prompts of the committed turns, as a new reader finds them.
    pub async fn prompts(&self) -> Vec<String> {
        self.model.assert_valid();
        let turns = self.setup.session().await.unwrap().turns().await.unwrap();
        turns.iter().map(|turn| turn.input.text()).collect()
    }

    /// The items charged, in order.
    pub fn effects(&self) -> Vec<String> {
        fs::read_to_string(&self.setup.effects)
            .unwrap_or_default()
            .lines()
            .map(Into::into)
            .collect()
    }
}

pub fn charge(reply: Reply, item: &str) -> Reply {
    reply.call("charge", json!({"item": item}))
}

fn results_this_turn(request: &Request) -> usize {
    let turn = request.items().into_iter().rev().take_while(|item| !matches!(item, Item::User(_)));
    turn.filter(|item| matches!(item, Item::Result { .. })).count()
}

pub async fn until(condition: impl AsyncFn() -> bool) {
    let wait = async {
        while !condition().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap();
}
