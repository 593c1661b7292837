//! The fixture `0.1.0`: a suspended turn, a killed one, a compacted session and its fork.

use agentkit_core::{Agent, Decision, ErrorKind, Resume, Session, SessionManager};
use agentkit_mock::{Item, Mock};

use super::{Charges, Form, claude, fixture_text, model_server, restore, texts};
use crate::database::fails;

/// The names of the exports. All but the fork, whose id is generated, are also the sessions' ids.
const SESSIONS: [&str; 4] = ["suspended", "killed", "compacted", "fork"];
const SUMMARY: &str = "They discussed the tides.";

in_each_form!(each_session_opens_and_goes_on);

async fn each_session_opens_and_goes_on(form: Form) {
    let (_database, store) = restore(form, "0.1.0/sessions").await;
    let (model, charges) = (model_server(), Charges::default());
    let agent = Agent::builder().id("agent").instructions("Be brief.").provider(claude(&model));
    let agent = agent.tool(charges.tool()).session_manager(SessionManager::new(store));
    let stage = Stage { agent: agent.build().unwrap(), model, charges };
    for name in SESSIONS {
        let export = fixture_text(&format!("0.1.0/{name}.json"));
        let session = match form {
            Form::Export => stage.agent.import_session(&export, None).await.unwrap(),
            // The release made its exports from this file.
            Form::Sqlite => stage.session(name).await,
            Form::Postgres => break,
        };
        assert_eq!(session.export().await.unwrap(), export);
    }
    stage.check_suspended().await;
    stage.check_killed().await;
    stage.check_compacted("compacted", "And the wind?", None, 3).await;
    stage.check_compacted("fork", "And the sun?", Some("compacted"), 1).await;
    stage.model.assert_valid();
}

struct Stage {
    agent: Agent,
    model: Mock,
    charges: Charges,
}

impl Stage {
    async fn session(&self, name: &str) -> Session {
        let listed = self.agent.list_sessions(None, 9).await.unwrap();
        assert_eq!(listed.len(), SESSIONS.len());
        let mut ids = listed.iter().map(|session| session.session_id.as_str());
        let fork_id = ids.find(|id| !SESSIONS.contains(id)).unwrap();
        self.agent.resume_session(if name == "fork" { fork_id } else { name }).await.unwrap()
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
        assert_eq!(self.charges.take(), ["ink"]);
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
        assert_eq!(self.charges.take(), ["chair"]);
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
        let (long, answer) = ("The sea rises and falls. ".repeat(100), format!("re: {last}"));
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
}
