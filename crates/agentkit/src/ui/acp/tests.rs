//! What `chat --acp` cannot show. `cargo xtask interop acp` covers the rest, with the official clients.
#![allow(clippy::unwrap_used)]

use futures::{StreamExt, channel::mpsc};

use super::*;
use crate::{
    AgentBuilder, Block, Citation, Decision, FunctionTool, Resume, Source, Value,
    hook::{self, Verdict},
    json,
    testing::{ScriptedProvider, ScriptedReply},
};

struct Client {
    agent: Agent,
    requests: mpsc::UnboundedSender<io::Result<String>>,
    replies: mpsc::UnboundedReceiver<String>,
    session_id: Value,
    updates: Vec<Value>,
}

impl Client {
    async fn of(builder: AgentBuilder) -> Self {
        let agent = builder.build().unwrap();
        let ((requests, incoming), (outgoing, replies)) = (mpsc::unbounded(), mpsc::unbounded());
        let served = agent.clone();
        let server = Server::new(move |_| std::future::ready(Ok(served.clone())).boxed());
        tokio::spawn(server.run(Lines::new(outgoing.sink_map_err(io::Error::other), incoming)));
        let mut client =
            Self { agent, requests, replies, session_id: Value::Null, updates: Vec::new() };
        client.request("initialize", json!({"protocolVersion": 1})).await;
        let project = json!({"cwd": std::env::temp_dir(), "mcpServers": []});
        client.session_id = client.request("session/new", project).await["sessionId"].take();
        client
    }

    async fn request(&mut self, method: &str, params: Value) -> Value {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        self.requests.unbounded_send(Ok(request.to_string())).unwrap();
        loop {
            let mut message: Value =
                serde_json::from_str(&self.replies.next().await.unwrap()).unwrap();
            if message["method"] != "session/update" {
                assert!(message.get("result").is_some(), "{message}");
                return message["result"].take();
            }
            self.updates.push(message["params"]["update"].take());
        }
    }

    async fn ask(&mut self, text: &str) -> Value {
        let params =
            json!({"sessionId": self.session_id, "prompt": [{"type": "text", "text": text}]});
        self.request("session/prompt", params).await["stopReason"].take()
    }

    fn said(&self) -> String {
        let chunks =
            self.updates.iter().filter(|update| update["sessionUpdate"] == "agent_message_chunk");
        chunks.filter_map(|chunk| chunk["content"]["text"].as_str()).collect()
    }
}

fn with_refund(model: &ScriptedProvider) -> AgentBuilder {
    let refund = FunctionTool::raw("refund", "Pays.", json!({"type": "object"}), |_, _| async {
        Ok("Paid.")
    });
    Agent::builder().provider(model.clone()).tool(refund)
}

fn call(name: &str) -> ScriptedReply {
    ScriptedReply::tool_call(name, json!({}))
}

#[tokio::test]
async fn an_approval_for_staff_is_not_asked_and_a_prompt_waits_behind_it() {
    let model = ScriptedProvider::new([call("refund"), ScriptedReply::text("It is paid.")]);
    let mut client =
        Client::of(with_refund(&model).approver(|_| async { Decision::Suspend })).await;
    assert_eq!([client.ask("Refund.").await, client.ask("Any news?").await], ["end_turn"; 2]);
    assert_eq!(client.said().matches("This session waits").count(), 2);

    let session = client.agent.resume_session(client.session_id.as_str().unwrap()).await.unwrap();
    let id = session.pending().await.unwrap().unwrap().approval.unwrap().id;
    session.resume_turn(Resume::new().decide(id, Decision::Allow)).finish().await.unwrap();
    assert_eq!(model.requests()[1].messages.last().unwrap().text(), "Any news?");
}

#[tokio::test]
async fn a_client_side_tool_fails_and_the_turn_goes_on() {
    let model = ScriptedProvider::new([call("locate"), ScriptedReply::text("I am lost.")]);
    let locate = FunctionTool::client("locate", "Locates.", json!({"type": "object"}));
    let mut client = Client::of(with_refund(&model).tool(locate)).await;
    assert_eq!(
        (client.ask("Where?").await, client.said()),
        ("end_turn".into(), "I am lost.".into())
    );
    let failed = client.updates.iter().find(|update| update["status"] == "failed").unwrap();
    assert!(failed.to_string().contains("editor cannot run"), "{failed}");
}

#[tokio::test]
async fn a_rejected_reply_is_never_shown() {
    let model = ScriptedProvider::new(["Guaranteed.", "Perhaps."].map(ScriptedReply::text));
    let guard = hook::after_model(|reply, _| {
        let is_bold = reply.message.text() == "Guaranteed.";
        std::future::ready(Ok(if is_bold { Verdict::Retry("No.".into()) } else { Verdict::Accept }))
    });
    let mut client = Client::of(with_refund(&model).hook(guard)).await;
    client.ask("Will it work?").await;
    assert_eq!(client.said(), "Perhaps.");
}

#[tokio::test]
async fn a_refusal_and_too_many_steps_are_stop_reasons() {
    let refusal = ScriptedReply::text("No.").stop_reason(crate::StopReason::REFUSAL);
    let model = ScriptedProvider::new([refusal, call("refund"), call("refund")]);
    let mut client =
        Client::of(with_refund(&model).options(QueryOptions::new().max_turns(1))).await;
    assert_eq!(
        [client.ask("Lie.").await, client.ask("Pay.").await],
        ["refusal", "max_turn_requests"]
    );
}

#[tokio::test]
async fn sources_follow_their_reply_and_only_a_safe_one_is_a_link() {
    let sources = [
        Source::new("a](b").url("https://example.com/(c)"),
        Source::new("Policy").url("javascript:go()"),
    ];
    let text =
        Block::text("Yes.").with_citations(sources.map(|source| Citation::new(source, 0..4)));
    let mut client =
        Client::of(with_refund(&ScriptedProvider::new([ScriptedReply::blocks([text])]))).await;
    client.ask("May I?").await;
    let links: Vec<_> = client
        .updates
        .iter()
        .map(|update| &update["content"])
        .filter(|content| content["uri"].is_string())
        .collect();
    assert_eq!(
        links,
        [&json!({"type": "resource_link", "name": "a (b", "uri": "https://example.com/%28c%29"})]
    );
    assert!(client.said().contains("Source: Policy"), "{}", client.said());
}

#[test]
fn no_output_can_close_its_fence() {
    assert_eq!(content::fenced("a\n````\n"), "`````\na\n````\n`````".into());
}
