//! The agent that wrote the fixture `0.2.0`.

use agentkit_claude::Claude;
use agentkit_core::provider::{Provider, ProviderInfo, ProviderStream, Request};
use agentkit_core::{
    Agent, AgentBuilder, Compaction, FunctionTool, Session, SessionManager, hook, json,
};
use agentkit_mock::{Mock, Reply};

use super::{Charges, Form, claude, fixture_text, restore};
use crate::database::Database;

/// The SQL forms hold the same entries, and `schema-2` has PostgreSQL's schema.
pub(super) const FORMS: [Form; 2] = [Form::Sqlite, Form::Export];

/// Its model fetches the first result when it is asked to.
pub(super) struct Desk {
    pub(super) agent: Agent,
    pub(super) model: Mock,
    pub(super) charges: Charges,
    _database: Database,
}

impl Desk {
    pub(super) async fn open(form: Form) -> Self {
        let (_database, store) = restore(form, "0.2.0/sessions").await;
        let model = Mock::answer(|request| match request.results().last() {
            Some(last) if request.prompt() == "Fetch it." && !last.contains("item 0 ") => {
                Reply::new().call("recall_cleared", json!({"id": "2.0"}))
            }
            _ if request.prompt() == "Steered." => Reply::new().text("{}"),
            _ => Reply::new().text("Done."),
        });
        let charges = Charges::default();
        let agent = builder(&model, &charges).session_manager(SessionManager::new(store));
        let agent = agent.build().unwrap();
        if form == Form::Export {
            for export in fixture_text("0.2.0/exports.jsonl").lines() {
                let session = agent.import_session(export, None).await.unwrap();
                assert_eq!(session.export().await.unwrap(), export);
            }
        }
        Self { agent, model, charges, _database }
    }

    /// Takes one more turn, and returns the session with the body of the last request.
    pub(super) async fn go_on(&self, id: &str, prompt: &str) -> (Session, String) {
        let session = self.agent.resume_session(id).await.unwrap();
        assert_eq!(session.stream(prompt).finish().await.unwrap().text, "Done.");
        self.model.assert_valid();
        (session, self.model.last().body.clone())
    }
}

/// Claims no prompt cache, so that the fixture's age causes no new clearing.
struct Uncached(Claude);

impl Provider for Uncached {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let mut info = self.0.describe(model);
        info.cache = None;
        info
    }

    fn generate(&self, request: Request) -> ProviderStream {
        self.0.generate(request)
    }
}

/// It is offered `locate` from a session's second turn on.
fn builder(model: &Mock, charges: &Charges) -> AgentBuilder {
    let offer = hook::tools(|offer, turn| {
        if turn.turn_id() > 1 && turn.session_id() == Some("offered") {
            offer.add(FunctionTool::client("locate", "Finds the user.", json!({"type": "object"})));
        }
    });
    let agent = Agent::builder().id("agent").provider(Uncached(claude(model))).tool(charges.tool());
    agent.hook(offer).compaction(Compaction::new().clear_from(100))
}
