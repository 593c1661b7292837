//! Replies in which a server hands over: to another model, or to the client.

use agentkit::{Block, ErrorKind, Native, StopReason, Usage, provider::Reply};
use agentkit_mock::Protocol;
use serde_json::{Value, json};

use crate::rig;
use crate::streams::{claude, read};

/// The types of the blocks or items with which `reply` goes back to a strict server.
async fn replayed(protocol: Protocol, reply: &Reply) -> Vec<String> {
    let (mock, mut message) = (rig::agreeable(), reply.message.clone());
    message.origin.as_mut().unwrap().host = mock.url().replace("http://", "");
    let request = rig::follow_up(&message);
    let body = rig::sent(&rig::provider(protocol, &mock), &mock, request).await.unwrap();
    let parts = match body["input"].as_array() {
        Some(items) => &items[1..items.len() - 1],
        None => body["messages"][1]["content"].as_array().unwrap(),
    };
    parts.iter().map(|part| part["type"].as_str().unwrap().to_owned()).collect()
}

fn pass(kind: &str, model: &str, output: u64) -> Value {
    json!({"type": kind, "model": model, "input_tokens": 1000, "output_tokens": output})
}

async fn claude_reply(blocks: Vec<Value>, passes: Value) -> Reply {
    let mut events = claude(blocks, json!({"stop_reason": "end_turn"}));
    let last_delta = events.len() - 2;
    events[last_delta]["usage"] =
        json!({"input_tokens": 1000, "output_tokens": 100, "iterations": passes});
    read(Protocol::Claude, events).await.end.unwrap()
}

#[tokio::test]
async fn what_a_declined_model_began_is_dropped_but_for_its_text_and_finished_searches() {
    let blocks = vec![
        json!({"type": "thinking", "thinking": "Hm.", "signature": "s"}),
        json!({"type": "text", "text": "First, "}),
        json!({"type": "server_tool_use", "id": "done", "name": "web_search", "input": {}}),
        json!({"type": "web_search_tool_result", "tool_use_id": "done", "content": []}),
        json!({"type": "server_tool_use", "id": "open", "name": "web_search", "input": {}}),
        json!({"type": "tool_use", "id": "a", "name": "first", "input": {}}),
        json!({"type": "fallback", "from": {"model": "asked"}, "to": {"model": "other"}}),
        json!({"type": "text", "text": "no."}),
    ];
    let reply = claude_reply(blocks, json!([])).await;
    assert_eq!((reply.message.tool_uses().count(), &*reply.message.text()), (0, "First, no."));
    assert_eq!(
        (&reply.stop_reason, reply.model.as_deref()),
        (&StopReason::END_TURN, Some("other"))
    );
    let kept = ["text", "server_tool_use", "web_search_tool_result", "fallback", "text"];
    assert_eq!(replayed(Protocol::Claude, &reply).await, kept);
}

#[tokio::test]
async fn each_billed_pass_counts_under_its_own_model() {
    let served = pass("fallback_message", "other", 100);
    for (passes, parts) in [
        (json!([pass("message", "asked", 900), served]), vec![("asked", 900), ("other", 100)]),
        (json!([pass("message", "asked", 0), served]), vec![("other", 100)]),
        (
            json!([pass("message", "other", 60), pass("fallback_message", "other", 40)]),
            vec![("other", 100)],
        ),
        (
            json!([pass("advisor_message", "advisor", 50), pass("message", rig::MODEL, 100)]),
            vec![("advisor", 50), (rig::MODEL, 100)],
        ),
    ] {
        let reply = claude_reply(vec![json!({"type": "text", "text": "Hi"})], passes).await;
        let mut sum = Usage::default();
        reply.usage_by_model.iter().for_each(|(_, part)| sum.accumulate(*part));
        assert_eq!((reply.usage, sum.input_tokens), (sum, Some(1000 * parts.len() as u64)));
        let read = reply
            .usage_by_model
            .iter()
            .map(|(model, usage)| (&**model, usage.output_tokens.unwrap()));
        assert_eq!(read.collect::<Vec<_>>(), parts);
    }
}

async fn responses_reply(output: &[Value]) -> agentkit::Result<Reply> {
    let response = json!({"output": output, "usage": {"input_tokens": 7}});
    read(Protocol::Responses, [json!({"type": "response.completed", "response": response})])
        .await
        .end
}

fn message() -> Value {
    json!({"type": "message", "content": [{"type": "output_text", "text": "Hi"}]})
}

#[tokio::test]
async fn a_hosted_tool_that_waits_for_the_client_is_unsupported() {
    for item in [
        json!({"type": "mcp_approval_request", "id": "mcpr_1", "name": "drop"}),
        json!({"type": "apply_patch_call", "call_id": "a"}),
        json!({"type": "shell_call", "call_id": "a"}),
        json!({"type": "custom_tool_call", "call_id": "a"}),
        json!({"type": "tool_search_call", "call_id": "a", "execution": "client"}),
    ] {
        let error = responses_reply(&[message(), item.clone()]).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.usage().unwrap().input_tokens),
            (ErrorKind::Unsupported, Some(7))
        );
        assert!(error.message().contains(item["type"].as_str().unwrap()), "{error}");

        // A session may hold such an item already.
        let mut stored = responses_reply(&[message()]).await.unwrap();
        stored.message.content.push(Block::opaque(Native::new("openai.item", item.to_string())));
        assert_eq!(replayed(Protocol::Responses, &stored).await, ["message"]);
    }
}

#[tokio::test]
async fn hosted_items_go_back_without_their_output_only_members() {
    let output = [
        json!({"type": "compaction", "encrypted_content": "x", "created_by": "server"}),
        json!({"type": "shell_call", "call_id": "a", "created_by": "server"}),
        json!({"type": "shell_call_output", "call_id": "a", "created_by": "server"}),
        json!({"type": "function_call", "call_id": "b", "name": "first", "created_by": "server"}),
    ];
    let reply = responses_reply(&output).await.unwrap();
    let kinds = output.map(|item| item["type"].as_str().unwrap().to_owned());
    assert_eq!(replayed(Protocol::Responses, &reply).await, kinds);
}

#[tokio::test]
async fn an_item_that_needs_its_id_is_left_out_with_its_reasoning() {
    let mut output = vec![json!({"type": "reasoning", "id": "rs_1", "summary": []})];
    for kind in ["program", "program_output", "clock_call", "clock_call_output", "video_read_call"]
    {
        output.push(json!({"type": kind, "id": kind, "call_id": "a"}));
    }
    output.push(message());
    let reply = responses_reply(&output).await.unwrap();
    assert_eq!(replayed(Protocol::Responses, &reply).await, ["message"]);
}

#[tokio::test]
async fn the_ledger_prices_each_attempt_at_its_own_model() {
    use agentkit::{Agent, Price, Prices};

    let mut events = claude(vec![json!({"type": "text", "text": "Hi"})], json!({}));
    let passes = [pass("message", "asked", 900), pass("fallback_message", "other", 100)];
    events[2]["usage"] = json!({"input_tokens": 1000, "output_tokens": 100, "iterations": passes});
    let mock = agentkit_mock::Mock::script([crate::streams::stream(events)]);
    let agent = Agent::builder().provider(rig::provider(Protocol::Claude, &mock)).model("asked");
    let turn = agent.build().unwrap().stream("Go").finish().await.unwrap();
    let prices = Prices::default()
        .with("asked", Price::per_million(10.0, 50.0))
        .with("other", Price::per_million(5.0, 25.0));
    assert_eq!(prices.cost(&turn.ledger).to_string(), "0.062500");
}
