//! The fixture `0.2.0`: what a session stores of how it is shown, to the model and to people.

use std::sync::{Arc, Mutex};

use agentkit_claude::Claude;
use agentkit_core::provider::{Provider, ProviderInfo, ProviderStream, Request};
use agentkit_core::{
    Agent, AgentBuilder, CallKind, Change, Citation, Compaction, Decision, FunctionTool, Mail,
    Resume, Session, SessionManager, Source, hook, json,
};
use agentkit_mock::{Mock, Reply};

use super::{Charges, Form, claude, fixture_text, restore};
use crate::{database::Database, sessions::world::PATIENCE, sessions::world::until};

/// The SQL forms hold the same entries, and `schema-2` has PostgreSQL's schema.
const FORMS: [Form; 2] = [Form::Sqlite, Form::Export];

/// The agent of the fixture, whose model fetches the first result when it is asked to.
struct Desk {
    agent: Agent,
    model: Mock,
    charges: Charges,
    _database: Database,
}

impl Desk {
    async fn open(form: Form) -> Self {
        let (_database, store) = restore(form, "0.2.0/sessions").await;
        let model = Mock::answer(|request| match request.results().last() {
            Some(last) if request.prompt() == "Fetch it." && !last.contains("item 0 ") => {
                Reply::new().call("recall_cleared", json!({"id": "2.0"}))
            }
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
    async fn go_on(&self, id: &str, prompt: &str) -> (Session, String) {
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

#[tokio::test]
async fn calls_that_were_cleared_after_a_pause_stay_so_and_can_be_fetched() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        desk.go_on("cleared", "Fetch it.").await;
        let results = desk.model.last().results();
        assert_eq!(results[0], "It ran. [cleared: recall id 2.0]");
        assert!(results.last().unwrap().starts_with("charged item 0 "));
    }
}

#[tokio::test]
async fn a_requested_summary_is_sent_and_its_usage_counts() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let info = desk.agent.resume_session("compacted").await.unwrap().info().await.unwrap();
        let tokens = [info.direct_usage, info.total_usage].map(|sum| sum.usage.input_tokens);
        assert_eq!(tokens, [Some(100), Some(200)]);
        let (_, sent) = desk.go_on("compacted", "Go on.").await;
        assert!(sent.contains("A greeting.") && !sent.contains("Hello."), "{sent}");
    }
}

#[tokio::test]
async fn an_approval_keeps_its_preview() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let session = desk.agent.resume_session("previewed").await.unwrap();
        let approval = session.pending().await.unwrap().unwrap().approval.unwrap();
        let preview = approval.preview.unwrap();
        assert_eq!((preview.kind, &*preview.title), (CallKind::Edit, "Charge for ink"));
        assert_eq!(json!(preview.paths), json!(["/shop/bill"]));
        assert_eq!(preview.changes, [Change::new("bill", Some("pen".into()), "pen, ink")]);
        session
            .resume_turn(Resume::new().decide(approval.id, Decision::Allow))
            .finish()
            .await
            .unwrap();
        assert_eq!(desk.charges.take(), ["ink"]);
        desk.model.assert_valid();
    }
}

#[tokio::test]
async fn a_late_tool_is_declared_where_it_joined_so_that_earlier_thinking_stays_valid() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let (_, sent) = desk.go_on("offered", "Go on.").await;
        let places = ["First thought.", "Finds the user.", "Second thought."];
        assert!(places.map(|text| sent.find(text).expect(text)).is_sorted(), "{sent}");
    }
}

#[tokio::test]
async fn sources_and_citations_are_whole() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let (session, sent) = desk.go_on("cited", "Go on.").await;
        let history = session.history().await.unwrap();
        let source = Source::new("Returns").url("https://shop.example/returns").id("kb-17");
        let mut citation = Citation::new(source.clone(), 9..16);
        (citation.quote, citation.page) = (Some("within 30 days".into()), Some(3));
        assert_eq!(json!(history.get(0).unwrap().content[1])["cite_as"], json!(source));
        assert_eq!(history.get(1).unwrap().citations(), [citation]);
        assert!(sent.contains("shop.example/returns") && !sent.contains("kb-17"), "{sent}");
    }
}

#[tokio::test]
async fn a_callback_goes_on_after_the_turn_that_it_last_heard_of() {
    let (desk, heard) = (Desk::open(Form::Sqlite).await, Arc::new(Mutex::new(Vec::new())));
    let listener = heard.clone();
    let worker = desk.agent.worker().on_end(move |_, turn| {
        listener.lock().unwrap().push(turn.keys.join("+"));
        async { Ok(()) }
    });
    worker.start().await.unwrap();
    let session = desk.agent.resume_session("heard").await.unwrap();
    for key in ["first", "second"] {
        session.send(Mail::new(key, "Hello.")).await.unwrap();
    }
    until(async || !heard.lock().unwrap().is_empty()).await;
    desk.agent.drain(PATIENCE).await;
    assert_eq!(*heard.lock().unwrap(), ["second"]);
}
