//! The turn: its model, its agent, and the client that answers its questions.
//!
//! A hook adds a note and sends the first reply back. The second reply has a call that a hook
//! changes and suspends, two calls that wait, a sub-agent that is suspended twice, and a plain call.
//! The third has one call that waits. The client steers one message and queues another.

use std::{path::Path, time::Duration};

use agentkit_claude::Claude;
use agentkit_core::{
    Agent, AgentBuilder, ApprovalRequest, Block, Decision, Event, EventStream, FunctionTool, Hook,
    Outcome, PendingTurn, QueryOptions, Result, Resume, Session, SessionManager, SubAgent,
    ToolResult, Value, async_trait,
    hook::{ModelStep, TurnContext, Verdict},
    json, provider,
};
use agentkit_mock::{Mock, Reply};
use serde::{Deserialize, Serialize};

use super::{
    evidence::{Evidence, Fact, stamp},
    witness::{KillPoint, Witness},
};
use crate::sessions::world::{PATIENCE, charge};

pub const PROMPT: &str = "order";

#[derive(Clone, Serialize, Deserialize)]
pub struct Scene {
    pub store: String,
    pub model: String,
    pub session: String,
    pub resumable: bool,
    pub evidence: Evidence,
    pub kill: Option<KillPoint>,
}

/// It keeps no state, so it serves any number of turns and processes.
pub fn model() -> Mock {
    Mock::answer(|request| {
        let replies = request.messages().iter().filter(|each| each["role"] == "assistant").count();
        let reply = Reply::new().thinking("A plan.");
        let browse = |reply: Reply| reply.call("browser", json!({}));
        match (request.instructions().as_str(), replies) {
            ("child", 0) => charge(charge(reply, "child/first"), "child/asked"),
            ("child", 1) => browse(reply),
            ("child", 2) => charge(reply, "child/last"),
            _ if request.prompt() == "hello" => reply.text("done hello"),
            ("lead", 0) => charge(reply.text("draft"), "rejected"),
            ("lead", 1) => {
                let reply = browse(browse(charge(reply, "changed")));
                charge(reply.call("helper", json!({"prompt": "help"})), "plain")
            }
            ("lead", 2) => browse(reply),
            _ => reply.text("done"),
        }
    })
}

/// An agent on the model at `url`. Its thinking is signed over all that came before it, so the
/// server notices a history that came back from the store changed.
pub fn agent_on(url: &str) -> AgentBuilder {
    let model = Claude::builder().base_url(url).api_key("key").model("claude-sonnet-5-6");
    Agent::builder().provider(model.build().unwrap())
}

impl Scene {
    pub fn new(store: &str, model: &Mock, folder: &Path, session: &str, resumable: bool) -> Self {
        let evidence = Evidence(folder.join(format!("{session}.jsonl")));
        let (store, session) = (store.into(), session.into());
        Self { store, model: model.url(), session, resumable, evidence, kill: None }
    }

    pub async fn open(&self) -> Session {
        let store = agentkit_store::open(&self.store).await.unwrap();
        let sessions = SessionManager::new(Witness::new(store, self.evidence.clone(), self.kill));
        let sessions = sessions.resumable(self.resumable).lease(Duration::from_millis(150));
        let child = self.agent("child").name("helper").build().unwrap();
        let lead = self.agent("lead").id("agent").tool(SubAgent::new(child, "Helps."));
        let lead =
            lead.hook(Guard).approver(ask_about_some).session_manager(sessions).build().unwrap();
        lead.open_session(&self.session, QueryOptions::new()).await.unwrap()
    }

    fn agent(&self, instructions: &str) -> AgentBuilder {
        let schema = json!({"type": "object", "properties": {"item": {"type": "string"}}});
        let evidence = self.evidence.clone();
        let charge = FunctionTool::raw("charge", "Charges.", schema.clone(), move |input, _| {
            evidence.note(&Fact::Charged(input));
            async { Ok("charged") }
        });
        let browser = FunctionTool::client("browser", "Browses.", schema);
        agent_on(&self.model).instructions(instructions).tools([charge, browser])
    }

    /// Runs the turn from its prompt to its commit.
    pub async fn play(&self, session: &Session) {
        self.follow(session.stream(PROMPT)).await;
        self.finish(session).await;
    }

    /// Answers the pending turn's questions until no turn is pending.
    pub async fn finish(&self, session: &Session) {
        while let Some(turn) = session.pending().await.unwrap() {
            let stream = session.resume_turn(next_answer(&turn));
            let lacks = |label| !turn.messages.iter().any(|each| each.text().contains(label));
            if lacks("steered") {
                stream.handle().steer(stamp("steered")).unwrap();
            }
            if lacks("queued") {
                stream.handle().queue(stamp("queued")).unwrap();
            }
            self.follow(stream).await;
        }
    }

    async fn follow(&self, mut stream: EventStream) {
        while let Some(event) = stream.next().await {
            match event.unwrap() {
                Event::Input { message, .. } => {
                    self.evidence.note(&Fact::InputEvent(message.text()))
                }
                Event::TurnEnd { outcome: Outcome::Suspended, .. } => {
                    self.evidence.note(&Fact::Suspended);
                }
                _ => {}
            }
        }
    }
}

/// Answers one question, so that results arrive both while others wait and as the last.
pub fn next_answer(turn: &PendingTurn) -> Resume {
    let resume = Resume::new().wait_for_lease(PATIENCE);
    match (&turn.approval, &turn.deferred[..]) {
        (Some(approval), [] | [_]) => resume.decide(&approval.id, Decision::Allow),
        (_, [call, ..]) => resume.result(&call.id, Ok("supplied".into())),
        (None, []) => resume,
    }
}

struct Guard;

#[async_trait]
impl Hook for Guard {
    async fn before_model(&self, step: &mut ModelStep, turn: &TurnContext) -> Result<()> {
        if turn.step() == 0 && turn.prompt().text() == PROMPT {
            step.add_message(stamp("note"));
        }
        Ok(())
    }

    async fn after_model(&self, reply: &provider::Reply, _: &TurnContext) -> Result<Verdict> {
        let is_draft = reply.message.text() == "draft";
        Ok(if is_draft { Verdict::Retry(stamp("feedback")) } else { Verdict::Accept })
    }

    async fn before_tool(&self, call: &ApprovalRequest) -> Result<Decision> {
        Ok(match call.input["item"].as_str() {
            Some("changed") => {
                Decision::AllowWith(json!({"item": "changed", "stamp": stamp("change")}))
            }
            _ => Decision::Allow,
        })
    }

    async fn after_tool(&self, _: &ApprovalRequest, result: &mut ToolResult) -> Result<()> {
        result.content.push(Block::text(stamp("checked")));
        Ok(())
    }
}

async fn ask_about_some(call: ApprovalRequest) -> Decision {
    let asks = |item: &Value| item == "changed" || item == "child/asked";
    if asks(&call.input["item"]) { Decision::Suspend } else { Decision::Allow }
}
