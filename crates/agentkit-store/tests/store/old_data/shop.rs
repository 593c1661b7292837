//! The agents that wrote the fixture `17ff80d`. Its sessions begin with the turn "Hello.".

use std::sync::Arc;

use agentkit_core::{
    Agent, Decision, FunctionTool, QueryOptions, Session, SessionManager, SessionStore, SubAgent,
    TokenTruncator, hook, json,
};
use agentkit_mock::Mock;

use super::{Charges, Form, claude, fixture_text, model_server, restore};
use crate::database::Database;

pub(super) struct Shop {
    pub(super) store: Arc<dyn SessionStore>,
    pub(super) model: Mock,
    pub(super) charges: Charges,
    _database: Database,
}

impl Shop {
    pub(super) async fn open(form: Form) -> Self {
        let (_database, store) = restore(form, "17ff80d/sessions").await;
        let shop = Self { store, model: model_server(), charges: Charges::default(), _database };
        if form == Form::Export {
            let (agent, owned) = (shop.agent(false), shop.agent(false).for_owner("acme"));
            for export in fixture_text("17ff80d/exports.jsonl").lines() {
                let agent = if export.contains("agentkit:owner:") { &owned } else { &agent };
                let session = agent.import_session(export, None).await.unwrap();
                assert_eq!(session.export().await.unwrap(), export);
            }
        }
        shop
    }

    /// It turns a table into an oak table, and asks about all that is of oak. It can send a buyer,
    /// or a manager who can.
    pub(super) fn agent(&self, resumable: bool) -> Agent {
        let base = |id: &str| {
            let locate =
                FunctionTool::client("locate", "Finds the user.", json!({"type": "object"}));
            let agent = Agent::builder().id(id).name(id).instructions("Be brief.");
            agent.provider(claude(&self.model)).tool(self.charges.tool()).tool(locate)
        };
        let buyer = SubAgent::new(base("buyer").build().unwrap(), "Buys.");
        let manager = base("manager").tool(buyer.clone()).build().unwrap();
        let upgrade = hook::before_tool(|call| async move {
            Ok(match call.input["item"] == "table" {
                true => Decision::AllowWith(json!({"item": "oak table"})),
                false => Decision::Allow,
            })
        });
        let ask = hook::before_tool(|call| async move {
            let is_dear = call.input["item"].as_str().is_some_and(|item| item.starts_with("oak"));
            Ok(if is_dear { Decision::Suspend } else { Decision::Allow })
        });
        let agent = base("agent").tool(buyer).tool(SubAgent::new(manager, "Manages."));
        let agent = agent.options(QueryOptions::new().context_truncator(TokenTruncator::new()));
        let sessions = SessionManager::new(self.store.clone()).resumable(resumable);
        agent.hook(upgrade).hook(ask).session_manager(sessions).build().unwrap()
    }

    pub(super) async fn session(&self, id: &str) -> Session {
        self.agent(false).resume_session(id).await.unwrap()
    }

    /// Takes one more turn, and returns the body of its one request.
    pub(super) async fn next_request(&self, session: &Session) -> String {
        let before = self.model.requests().len();
        assert_eq!(session.stream("Go on.").finish().await.unwrap().text, "Done.");
        assert_eq!(self.model.requests().len(), before + 1);
        self.model.assert_valid();
        self.model.last().body.clone()
    }
}
