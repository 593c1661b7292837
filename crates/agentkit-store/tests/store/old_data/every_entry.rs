//! The fixture `v1`: one session with every kind of block, and every kind of entry of its time.

use std::collections::BTreeSet;

use agentkit_claude::Claude;
use agentkit_core::{
    Agent, Block, Decision, ErrorKind, FunctionTool, History, Message, Native, Origin, Resume,
    Role, SessionManager, ToolResult, ToolUse, json,
    store::{Entry, SessionKey, SessionStoreExt},
};
use agentkit_mock::{Item, Mock, Reply};

use super::{Charges, Form, fixture_text, restore};

const AGENT: &str = "agent";
const SESSION: &str = "ticket/7 'é'\0";
const SUMMARY: &str = "They looked at a chart.";

in_each_form!(the_session_is_read_and_continued);

fn kinds(entries: &[Entry]) -> BTreeSet<&str> {
    entries.iter().map(Entry::kind).collect()
}

async fn the_session_is_read_and_continued(form: Form) {
    let (_database, store) = restore(form, "v1").await;
    let model = Mock::script([Reply::new().text(r#"{"total": 2}"#), Reply::new().text("Bye.")]);
    let provider = Claude::builder().base_url(model.url()).api_key("key").model("test-model");
    let look = FunctionTool::client("look", "Looks.", json!({"type": "object"}));
    let agent = Agent::builder().id(AGENT).tools([look, Charges::default().tool()]);
    let agent = agent.session_manager(SessionManager::new(store.clone()).resumable(true));
    let agent = agent.provider(provider.build().unwrap()).build().unwrap();
    if form == Form::Export {
        let session = agent.import_session(&fixture_text("v1.json"), None).await.unwrap();
        assert_eq!(session.export().await.unwrap(), fixture_text("v1.json"));
    }

    let lanes = store.read(&SessionKey::new(AGENT, SESSION), None).await.unwrap();
    let log = "session turn history settings fork example.com/note compaction";
    assert_eq!(kinds(&lanes.log), log.split(' ').collect());
    let journal = "turn_start compaction reply prompt spend approval_request approval_decision \
                   tool_start tool_result";
    let lease = (form != Form::Export).then_some("lease");
    assert_eq!(kinds(&lanes.journal), journal.split(' ').chain(lease).collect());

    let stored = store.get(&SessionKey::new(AGENT, SESSION)).await.unwrap();
    assert_eq!(stored.state.options.model.as_deref(), Some("model-2"));
    assert!(stored.instructions.unwrap().starts_with("Be brief."));

    assert_eq!(agent.list_sessions(None, 9).await.unwrap()[0].session_id, SESSION);
    let session = agent.resume_session(SESSION).await.unwrap();

    let state = session.state().await.unwrap();
    let added = Message::user("Added by the application.");
    let history: History = first_turn().into_iter().chain([added]).chain(second_turn()).collect();
    assert_eq!(state.history, history);
    // The stored model is another provider's, so it gives way.
    assert_eq!((state.options.model.as_deref(), state.options.max_tokens), (None, Some(4000)));
    assert_eq!(state.options.tags["tenant"], "acme");
    let info = session.info().await.unwrap();
    assert_eq!(info.parent_id.as_deref(), Some("parent"));
    assert_eq!((info.direct_usage.turn_count, info.total_usage.turn_count), (1, 2));
    let inherited = |count: fn(agentkit_core::Usage) -> Option<u64>| {
        count(info.total_usage.usage).unwrap() - count(info.direct_usage.usage).unwrap()
    };
    assert_eq!((inherited(|it| it.input_tokens), inherited(|it| it.reasoning_tokens)), (200, 10));

    let pending = session.pending().await.unwrap().unwrap();
    assert_eq!((pending.turn_id, pending.leased_for), (3, None));
    assert_eq!(**pending.messages.get(3).unwrap(), two_charges());
    let question = pending.approval.unwrap();
    assert_eq!(question.tool_use.id, "call_3");

    let turn = session.resume_turn(Resume::new().decide(question.id, Decision::Allow));
    assert_eq!(turn.finish().await.unwrap().text, r#"{"total": 2}"#);
    let request = model.last();
    assert_eq!(request.results(), [r#"charged "pen""#, "charged ink"]);
    assert!(
        request
            .items()
            .iter()
            .any(|item| matches!(item, Item::User(text) if text.contains(SUMMARY)))
    );
    assert_eq!(session.stream("Thanks.").finish().await.unwrap().turn_id, 4);
    assert_eq!(session.fork_at(2).await.unwrap().history().await.unwrap(), history);
    // The history was rewritten after the first turn.
    assert_eq!(session.fork_at(1).await.unwrap_err().kind(), ErrorKind::InvalidRequest);
    model.assert_valid();
}

fn image() -> Block {
    Block::image_data("image/png", *b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
}

fn seen() -> Vec<Block> {
    vec![Block::text("a chart\0"), image()]
}

/// The first turn, which has every kind of block.
fn first_turn() -> [Message; 4] {
    let native = |json: &str| Native::new("script", json);
    let input = Message::user("What is in these? \0 é 🦀")
        .with(image())
        .with(Block::image_url("https://example.com/a.png"))
        .with(Block::pdf_data(*b"%PDF-1.7"))
        .with(Block::pdf_url("https://example.com/a.pdf"));
    let call = ToolUse::new("call_1", "look", r#"{ "item": "chart" }"#);
    let mut reply = Message::new(
        Role::Assistant,
        [
            Block::thinking("Search, then look.").with_native(native(r#"{"signature":"c2ln"}"#)),
            Block::redacted_thinking(native(r#"{"data":"c2VjcmV0"}"#)),
            Block::server_tool_use(ToolUse::new("search_1", "web_search", r#"{"query":"chart"}"#)),
            Block::opaque(native(r#"{"z": 1.0, "a": [1e3]}"#)),
            Block::text("Let me look.").with_native(native(r#"{"citations":[]}"#)),
            Block::tool_use(call.clone()),
        ],
    );
    reply.origin = Some(Origin::new("script", "127.0.0.1:1", "model-1"));
    reply.native = Some(native(r#"{"id":"message_1"}"#));
    let result = Message::new(Role::User, [Block::tool_result(ToolResult::new(&call, seen()))]);
    [input, reply, result, Message::assistant("A chart.")]
}

/// The second turn, long enough to be summarised in the third.
fn second_turn() -> [Message; 2] {
    [Message::user("Describe it."), Message::assistant("It rises and falls. ".repeat(100))]
}

/// The third turn's reply after an invalid answer. It is suspended at its second call.
fn two_charges() -> Message {
    let call = |id, item| ToolUse::new(id, "charge", json!({"item": item}).to_string());
    Message::new(
        Role::Assistant,
        [call("call_2", "pen"), call("call_3", "ink")].map(Block::tool_use),
    )
}
