//! Servers that repeat or replace the arguments of a call while they stream it.

use std::collections::HashMap;

use agentkit::provider::ProviderEvent;
use agentkit_mock::{Mock, Protocol};
use futures::StreamExt;
use serde_json::{Value, json};

use crate::{rig, streams::stream};

const WHOLE: &str = r#"{"command":"echo x"}"#;

/// The arguments of each call, checked against the deltas that the reader saw.
async fn arguments(protocol: Protocol, events: Vec<Value>) -> Vec<String> {
    let mock = Mock::script([stream(events)]);
    let mut events = rig::provider(protocol, &mock).generate(rig::prompt());
    let mut shown = HashMap::<String, String>::new();
    let reply = loop {
        match events.next().await.unwrap().unwrap() {
            ProviderEvent::ToolInputDelta(delta) => {
                shown.entry(delta.id).or_default().push_str(&delta.text);
            }
            ProviderEvent::Done(reply) => break reply,
            _ => {}
        }
    };
    let calls = reply.message.tool_uses().map(|call| {
        assert_eq!(shown.remove(&call.id).unwrap_or_default(), call.arguments);
        call.arguments.clone()
    });
    let calls = calls.collect();
    assert!(shown.is_empty(), "deltas of no call: {shown:?}");
    calls
}

/// Each row is a fragment's index, id, name and arguments.
async fn chat(rows: &Value) -> Vec<String> {
    let chunks = rows.as_array().unwrap().iter().map(|row| {
        let function = json!({"name": row[2], "arguments": row[3]});
        let call = json!({"index": row[0], "id": row[1], "function": function});
        json!({"choices": [{"delta": {"tool_calls": [call]}}]})
    });
    let end = json!({"choices": [{"delta": {}, "finish_reason": "tool_calls"}]});
    arguments(Protocol::Chat, chunks.chain([end]).collect()).await
}

#[tokio::test]
async fn a_call_that_is_sent_again_comes_once_with_its_real_arguments() {
    let (head, tail) = WHOLE.split_at(12);
    let texts: [&[&str]; 8] = [
        &[head, tail, WHOLE],
        &[head, tail, WHOLE, WHOLE],
        &[head, tail, head, tail],
        &[head, tail, r#"{ "command": "echo x" }"#],
        &[head, WHOLE],
        &["", "{", head, head, WHOLE],
        &["{", head, WHOLE, WHOLE],
        &[WHOLE, WHOLE],
    ];
    let labels = [(Some("c1"), Some("f")), (Some("c1"), None), (None, Some("f")), (None, None)];
    for texts in texts {
        for (index, (id, name)) in [Some(0), None].into_iter().flat_map(|i| labels.map(|l| (i, l)))
        {
            let later = texts[1..].iter().map(|text| json!([index, id, name, text]));
            let rows = [json!([index, "c1", "f", texts[0]])].into_iter().chain(later).collect();
            assert_eq!(chat(&rows).await, [WHOLE], "{rows}");
        }
    }
}

#[tokio::test]
async fn real_arguments_replace_an_empty_object() {
    let (head, tail) = WHOLE.split_at(12);
    for rows in [
        json!([[0, "c1", "f", "{}"], [0, null, null, WHOLE]]),
        json!([[0, "c1", "f", "{}"], [0, null, null, head], [0, null, null, tail]]),
        json!([[0, "c1", "f", {}], [0, "c1", null, head], [0, "c1", null, WHOLE]]),
        json!([[0, "c1", "f", "{ }"], [0, null, "f", WHOLE], [0, "c1", "f", WHOLE]]),
        json!([[0, "c1", "f", WHOLE], [0, null, null, "{}"]]),
    ] {
        assert_eq!(chat(&rows).await, [WHOLE], "{rows}");
    }
    assert_eq!(chat(&json!([[0, "c1", "f", "{}"], [0, "c1", "f", "{}"]])).await, ["{}"]);
}

#[tokio::test]
async fn calls_that_something_tells_apart_stay_separate() {
    let other = r#"{"command":"ls"}"#;
    let (first, second) = (json!([0, "c1", "f", WHOLE]), json!([0, "c1", "f", other]));
    for (rows, expected) in [
        (json!([first, [0, "c2", "f", WHOLE]]), [WHOLE, WHOLE]),
        (json!([first, [0, null, "f", WHOLE], [0, "c2", "f", WHOLE]]), [WHOLE, WHOLE]),
        (json!([first, [1, "c1", "f", WHOLE]]), [WHOLE, WHOLE]),
        (json!([first, [0, "c1", "g", WHOLE]]), [WHOLE, WHOLE]),
        (json!([[null, null, "f", WHOLE], [null, null, "f", WHOLE]]), [WHOLE, WHOLE]),
        (json!([first, second, first, second]), [WHOLE, other]),
        (json!([first, [0, "c2", "f", other], first, [0, "c2", "f", other]]), [WHOLE, other]),
    ] {
        assert_eq!(chat(&rows).await, expected, "{rows}");
    }
}

fn unlabelled(texts: &[&str]) -> Value {
    let later = texts.iter().map(|text| json!([0, null, null, text]));
    [json!([0, "c1", "f", ""])].into_iter().chain(later).collect()
}

#[tokio::test]
async fn arguments_without_one_whole_meaning_stay_as_they_came() {
    for texts in [
        &[WHOLE, r#"{"command":"ls"}"#][..],
        &[WHOLE, r#"{"comm"#],
        &[r#"{"a":"#, r#"{"a":"#, "1}"],
        &["{", r#"{"a":"#],
    ] {
        assert_eq!(chat(&unlabelled(texts)).await, [texts.concat()]);
    }
}

#[tokio::test]
async fn valid_arguments_lose_no_byte_however_they_are_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    for whole in [r#"{"a":{"a":{"a":{}}}}"#, r#"{"a":[{},{},{"a":[{}]}]} "#, r#"{"{":"{}{}{"}"#] {
        for _ in 0..40 {
            let mut cuts: Vec<_> = (1..whole.len()).filter(|_| random.u8(..4) == 0).collect();
            cuts.insert(0, 0);
            cuts.push(whole.len());
            let texts: Vec<_> = cuts.windows(2).map(|pair| &whole[pair[0]..pair[1]]).collect();
            assert_eq!(chat(&unlabelled(&texts)).await, [whole], "{texts:?}");
        }
    }
    for texts in [&[r#"{"a":"#, r#"{"a":"#, "1}}"][..], &[r#"{"a":"#, r#"{"a":1}"#, "}"]] {
        assert_eq!(chat(&unlabelled(texts)).await, [texts.concat()]);
    }
}

#[tokio::test]
async fn responses_takes_a_call_that_is_announced_or_finished_twice_once() {
    let event = |kind: &str, arguments: &str| {
        let item = json!({"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "f",
            "arguments": arguments});
        json!({"type": format!("response.output_item.{kind}"), "output_index": 0, "item": item})
    };
    let (added, done) = (event("added", ""), event("done", WHOLE));
    let end = json!({"type": "response.completed", "response": {}});
    let events = vec![added.clone(), added, done.clone(), done, end];
    assert_eq!(arguments(Protocol::Responses, events).await, [WHOLE]);
}

#[tokio::test]
async fn claude_takes_a_call_that_a_gateway_repeats_or_replaces_once() {
    let block = json!({"type": "tool_use", "id": "c1", "name": "f", "input": {}});
    let start = json!({"type": "content_block_start", "index": 0, "content_block": block});
    let delta = |text: &str| {
        let delta = json!({"type": "input_json_delta", "partial_json": text});
        json!({"type": "content_block_delta", "index": 0, "delta": delta})
    };
    let (head, tail) = WHOLE.split_at(12);
    for middle in [
        vec![start.clone(), delta(head), delta(tail)],
        vec![delta(head), delta(tail), start.clone(), delta(WHOLE)],
        vec![delta("{}"), delta(head), delta(tail)],
        vec![delta(head), delta(WHOLE)],
    ] {
        let events = [vec![start.clone()], middle, vec![json!({"type": "message_stop"})]].concat();
        assert_eq!(arguments(Protocol::Claude, events).await, [WHOLE]);
    }
}
