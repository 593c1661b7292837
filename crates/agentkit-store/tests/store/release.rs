//! Sessions that release 0.1.0 stored. Each opens whole, and goes on with no side effect repeated.

use std::{fs, path::Path, sync::Arc};

use agentkit_core::{
    Agent, Decision, ErrorKind, History, MemoryStore, Resume, Session, SessionStore,
};
use agentkit_mock::{Item, Mock};

use crate::{
    database::{Database, fails},
    postgres_server::Schema,
    scene::{self, Charges, SCHEMA, SESSIONS, SUMMARY, long_answer, reply},
    sessions::world::PATIENCE,
};

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/0.1.0").join(name)).unwrap()
}

fn export(name: &str) -> String {
    String::from_utf8(fixture(&format!("{name}.json"))).unwrap().trim_end().to_owned()
}

#[tokio::test]
async fn the_sqlite_file_opens_and_goes_on() {
    let database = Database::sqlite();
    fs::write(database.file(), fixture("sessions.db")).unwrap();
    let stage = Stage::new(database.open().await);
    // The release made its exports from this file.
    for name in SESSIONS {
        assert_eq!(stage.session(name).await.export().await.unwrap(), export(name));
    }
    stage.check_all().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_postgres_dump_opens_and_goes_on() {
    let Schema { name, url } = Schema::create().await;
    let database = Database::at(url);
    let dump = String::from_utf8(fixture("sessions.sql")).unwrap().replace(SCHEMA, &name);
    database.execute(&format!("DROP SCHEMA {name}; {dump}")).await;
    Stage::new(database.open().await).check_all().await;
}

#[tokio::test]
async fn the_exports_open_and_go_on() {
    let stage = Stage::new(Arc::new(MemoryStore::new()));
    for name in SESSIONS {
        let session = stage.agent.import_session(&export(name), None).await.unwrap();
        assert_eq!(session.export().await.unwrap(), export(name));
    }
    stage.check_all().await;
}

struct Stage {
    agent: Agent,
    model: Mock,
    charges: Charges,
}

impl Stage {
    fn new(store: Arc<dyn SessionStore>) -> Self {
        let (model, charges) = (Mock::answer(|_| reply().text("Done.")), Charges::default());
        let agent = scene::agent(store, false, &model.url(), &charges).build().unwrap();
        Self { agent, model, charges }
    }

    async fn session(&self, name: &str) -> Session {
        let listed = self.agent.list_sessions(None, 9).await.unwrap();
        assert_eq!(listed.len(), SESSIONS.len());
        let mut ids = listed.iter().map(|session| session.session_id.as_str());
        let fork_id = ids.find(|id| !SESSIONS.contains(id)).unwrap();
        self.agent.resume_session(if name == "fork" { fork_id } else { name }).await.unwrap()
    }

    async fn check_all(&self) {
        let checks = async {
            self.check_suspended().await;
            self.check_killed().await;
            self.check_compacted("compacted", "And the wind?", None, 3).await;
            self.check_compacted("fork", "And the sun?", Some("compacted"), 1).await;
        };
        // A tool that wrongly ran again would never return.
        tokio::time::timeout(PATIENCE, checks).await.unwrap();
        self.model.assert_valid();
    }

    async fn check_suspended(&self) {
        let session = self.session("suspended").await;
        assert_eq!(texts(&session.history().await.unwrap()), ["Hello.", "re: Hello."]);
        fails(session.stream("Other.").finish().await, ErrorKind::TurnPending, "unfinished");
        let pending = session.pending().await.unwrap().unwrap();
        assert_eq!((pending.turn_id, pending.usage.input_tokens), (2, Some(100)));
        assert_eq!(pending.unknown_outcomes, []);
        let question = pending.approval.unwrap();
        assert_eq!(question.tool_use.input().unwrap()["item"], "ink");

        self.resume(&session, Resume::new().decide(question.id, Decision::Allow)).await;
        assert_eq!(self.take_charges(), ["ink"]);
        assert_eq!(self.model.last().results(), ["charged pen", "charged ink"]);
    }

    async fn check_killed(&self) {
        let session = self.session("killed").await;
        assert_eq!(texts(&session.history().await.unwrap()), ["Hello.", "re: Hello."]);
        let pending = session.pending().await.unwrap().unwrap();
        assert_eq!((pending.turn_id, pending.leased_for), (2, None));
        let [unknown] = &pending.unknown_outcomes[..] else { panic!("{pending:?}") };
        assert_eq!(unknown.input().unwrap()["item"], "lamp");

        self.resume(&session, Resume::new()).await;
        assert_eq!(self.take_charges(), ["chair"]);
        let results = self.model.last().results();
        assert_eq!([&results[0], &results[2]], ["charged desk", "charged chair"]);
        assert!(results[1].contains("outcome is unknown"), "{results:?}");
    }

    /// Finishes the second turn, whose earlier spend and signed thinking must both survive.
    async fn resume(&self, session: &Session, resume: Resume) {
        let turn = session.resume_turn(resume).finish().await.unwrap();
        assert_eq!((turn.turn_id, turn.text.as_str()), (2, "Done."));
        let total = session.info().await.unwrap().total_usage;
        assert_eq!((total.turn_count, total.usage.input_tokens), (2, Some(300)));
        assert!(session.pending().await.unwrap().is_none());
        let items = self.model.last().items();
        assert_eq!(items.iter().filter(|item| matches!(item, Item::Thinking(_))).count(), 2);
    }

    async fn check_compacted(&self, name: &str, last: &str, parent: Option<&str>, own_turns: u64) {
        let session = self.session(name).await;
        let (long, answer) = (long_answer(), format!("re: {last}"));
        assert_eq!(
            texts(&session.history().await.unwrap()),
            ["Explain the tides.", &long, "And the moon?", "re: And the moon?", last, &answer]
        );
        let info = session.info().await.unwrap();
        assert_eq!((info.parent_id.as_deref(), info.direct_usage.turn_count), (parent, own_turns));
        // Three turns, and a summary that took three calls.
        let total = info.total_usage;
        assert_eq!((total.turn_count, total.usage.input_tokens), (3, Some(600)));

        assert_eq!(session.stream("Thanks.").finish().await.unwrap().turn_id, 4);
        let sent = &self.model.last().body;
        assert!(
            sent.contains(SUMMARY) && sent.contains(&answer) && !sent.contains(&long),
            "{sent}"
        );
    }

    fn take_charges(&self) -> Vec<String> {
        std::mem::take(&mut self.charges.lock().unwrap())
    }
}

fn texts(history: &History) -> Vec<String> {
    history.iter().map(|message| message.text()).collect()
}
