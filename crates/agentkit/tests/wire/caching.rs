//! Each request repeats the one before byte for byte, so that prompt caches hit.

use std::collections::HashMap;

use agentkit::{Agent, Block, Claude, Message, QueryOptions, json};
use agentkit_mock::{Mock, Protocol, Reply, Request};
use serde_json::value::RawValue;

use crate::rig::{PNG, Rig, echoes, finish, says};

on_each_protocol!(requests_repeat_their_prefix_across_turns_resume_and_fork);

/// The bytes of the tools, the instructions and the messages, less cache marks and the last `]`.
fn prefix(request: &Request) -> String {
    let fields: HashMap<&str, &RawValue> = serde_json::from_str(&request.body).unwrap();
    let parts = ["tools", "system", "instructions", "messages", "input"].map(|key| fields.get(key));
    let text: String = parts.into_iter().flatten().map(|raw| raw.get()).collect();
    text.strip_suffix(']').unwrap().replace(r#","cache_control":{"type":"ephemeral"}"#, "")
}

async fn requests_repeat_their_prefix_across_turns_resume_and_fork(protocol: Protocol) {
    // Spacing, key order, escapes and numbers that a round trip through a JSON tree would change.
    let odd =
        r#"{ "z": 1.50, "text": "caf\u00e9\/", "a": 1e3, "big": 123456789012345678901234567890 }"#;
    let first = Reply::new().thinking("A plan.").text("Now.").call_text("echo", odd);
    let second = Reply::new().server_search("cats").call("picture", json!({}));
    let turn = [first, second, Reply::new().thinking("So.").text("Done.")];
    let rig = Rig::new(protocol, std::iter::repeat_n(turn, 5).flatten());

    let session = rig.session().await;
    finish(session.stream(Message::user("One").with(Block::image_data("image/png", PNG)))).await;
    finish(session.stream("Two")).await;
    let resumed = rig.session().await;
    finish(resumed.stream("Three")).await;
    let fork = resumed.fork().await.unwrap();
    finish(fork.stream("Four")).await;
    let export = fork.export().await.unwrap();
    finish(rig.agent().import_session(&export, Some("copy")).await.unwrap().stream("Five")).await;

    let requests = rig.mock.requests();
    assert_eq!(requests.len(), 15);
    for pair in requests.windows(2) {
        let (earlier, later) = (prefix(&pair[0]), prefix(&pair[1]));
        assert!(later.starts_with(&earlier), "request {}:\n{earlier}\n{later}", pair[1].index);
    }
}

#[tokio::test]
async fn claude_marks_the_cache_unless_told_not_to() {
    let rig = Rig::new(Protocol::Claude, [echoes("a"), says("Done."), says("Hi")]);
    rig.succeeds().await;
    for request in rig.mock.requests() {
        let last =
            request.messages().last().unwrap()["content"].as_array().unwrap().last().unwrap();
        assert!(request.json.get("cache_control").or(last.get("cache_control")).is_some());
    }
    let claude = Claude::builder().base_url(rig.mock.url()).prompt_caching(false).build().unwrap();
    finish(
        Agent::builder().provider(claude).instructions("Be brief.").build().unwrap().stream("Go"),
    )
    .await;
    assert!(!rig.mock.last().body.contains("cache_control"));
}

#[tokio::test]
async fn openai_gets_one_cache_key_for_each_session() {
    for protocol in [Protocol::Responses, Protocol::Chat] {
        let rig = Rig::on(protocol, Mock::answer(|_| says("Hi"))).model("gpt-5.2");
        let long_id = "ü".repeat(200);
        for id in ["one", "one", &long_id, &long_id] {
            let session = rig.agent().open_session(id, QueryOptions::new()).await.unwrap();
            finish(session.stream("Go")).await;
        }
        let requests = rig.mock.requests();
        let keys: Vec<_> =
            requests.iter().map(|each| each.json["prompt_cache_key"].as_str().unwrap()).collect();
        assert!(keys[0] == keys[1] && keys[1] != keys[2] && keys[2] == keys[3], "{keys:?}");
    }
}
