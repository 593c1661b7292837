//! How a reply ends: its stop reason and its usage.

use agentkit::{ErrorKind, StopReason, Usage};
use agentkit_mock::{Mock, Protocol, Reply, Stop};
use serde_json::{Value, json};

use crate::{
    rig::{self, Outcome},
    streams::read,
};

/// The usage of a reply in which the server wrote `usage` as this JSON text.
async fn usage(protocol: Protocol, usage: &str) -> Usage {
    let events = match protocol {
        Protocol::Claude => vec![
            r#"{"type":"content_block_start","content_block":{"type":"text","text":"Hi"}}"#,
            r#"{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":USAGE}"#,
            r#"{"type":"message_stop"}"#,
        ],
        Protocol::Responses => vec![
            r#"{"type":"response.output_text.delta","delta":"Hi"}"#,
            r#"{"type":"response.completed","response":{"usage":USAGE}}"#,
        ],
        Protocol::Chat => {
            vec![r#"{"choices":[{"delta":{"content":"Hi"},"finish_reason":"stop"}],"usage":USAGE}"#]
        }
    };
    let events = events.into_iter().map(|event| event.replace("USAGE", usage).into());
    let reply = read(protocol, events).await.end.unwrap();
    assert_eq!(reply.message.text(), "Hi");
    reply.usage
}

#[tokio::test]
async fn a_whole_number_counts_however_it_is_written_and_any_other_count_is_unknown() {
    let whole = ["10", "10.0", "1e1", r#""10""#, r#""10.0""#].map(|text| (text, Some(10)));
    let odd = ["-7", "1.5", "1e999", "1e20", r#""many""#, r#""NaN""#, "true", "[10]", "{}", "null"];
    for protocol in Protocol::ALL {
        let (input, output) = match protocol {
            Protocol::Chat => ("prompt_tokens", "completion_tokens"),
            _ => ("input_tokens", "output_tokens"),
        };
        for (text, count) in whole.into_iter().chain(odd.map(|text| (text, None))) {
            let details = format!(r#"{{"reasoning_tokens":{text},"thinking_tokens":{text}}}"#);
            let json = format!(r#"{{"{input}":5,"{output}":{text},"{output}_details":{details}}}"#);
            let read = usage(protocol, &json).await;
            let counts = [read.input_tokens, read.output_tokens, read.reasoning_tokens];
            assert_eq!(counts, [Some(5), count, count], "{protocol:?} {text}");
        }
        for shape in ["[1]", "0", r#""none""#, "false"] {
            assert_eq!(usage(protocol, shape).await, Usage::default());
            let json =
                format!(r#"{{"{input}":5,"{output}_details":{shape},"iterations":{shape}}}"#);
            assert_eq!(usage(protocol, &json).await.input_tokens, Some(5));
        }
    }
}

#[tokio::test]
async fn cache_writes_by_lifetime_and_searches_are_kept_only_where_reported() {
    let claude = json!({
        "cache_creation_input_tokens": 60,
        "cache_creation": {
            "ephemeral_5m_input_tokens": 10,
            "ephemeral_1h_input_tokens": 20,
            "ephemeral_24h_input_tokens": 30,
        },
        "server_tool_use": {"web_search_requests": 2},
    });
    let from_claude = json!({
        "cache_creation_input_tokens": 60,
        "cache_creation_1h_input_tokens": 20,
        "cache_creation_24h_input_tokens": 30,
        "web_search_requests": 2,
    });
    let split = json!({"ttl_30m_tokens": 10, "ttl_12h_tokens": 50});
    let details = json!({"cache_write_tokens": 60, "cache_write_tokens_details": split});
    let from_openai =
        json!({"cache_creation_input_tokens": 60, "cache_creation_12h_input_tokens": 50});
    for (protocol, reported, expected) in [
        (Protocol::Claude, claude, &from_claude),
        (Protocol::Responses, json!({"input_tokens_details": details}), &from_openai),
        (Protocol::Chat, json!({"prompt_tokens_details": details}), &from_openai),
    ] {
        let mut read = usage(protocol, &reported.to_string()).await;
        assert_eq!(&json!(read), expected, "{protocol:?}");
        read.accumulate(read);
        for (name, count) in expected.as_object().unwrap() {
            assert_eq!(json!(read)[name], count.as_u64().unwrap() * 2, "{name}");
        }
    }
}

#[tokio::test]
async fn claudes_own_compactions_are_added_to_the_usage() {
    let pass = |kind, input, output| json!({"type": kind, "input_tokens": input, "output_tokens": output, "cache_read_input_tokens": 4});
    let mut counts = pass("message", 600, 30);
    counts["iterations"] =
        json!([pass("compaction", 150_000, 900), pass("compaction", 1000, 70), counts.clone()]);
    let read = usage(Protocol::Claude, &counts.to_string()).await;
    assert_eq!((read.input_tokens, read.cache_read_input_tokens), (Some(151_612), Some(12)));
    assert_eq!((read.output_tokens, read.total_tokens), (Some(1000), Some(152_612)));
}

async fn chat_ending(last: Value) -> Outcome {
    let text = json!({"choices": [{"delta": {"content": "Some"}}], "usage": {"prompt_tokens": 3}});
    read(Protocol::Chat, [text, last, json!("[DONE]")]).await
}

fn finish(reason: &str) -> Value {
    json!({"choices": [{"delta": {}, "finish_reason": reason}]})
}

#[tokio::test]
async fn a_finish_reason_is_known_by_the_part_before_its_colon() {
    for (reason, stop) in [
        ("content_filter: PROHIBITED_CONTENT", StopReason::REFUSAL),
        ("RECITATION", StopReason::REFUSAL),
        ("MODEL_ARMOR", StopReason::REFUSAL),
        ("ESCALATION", StopReason::REFUSAL),
        ("CONTINUATION", StopReason::MAX_TOKENS),
        ("novel: REASON", StopReason::new("novel: reason")),
    ] {
        assert_eq!(chat_ending(finish(reason)).await.end.unwrap().stop_reason, stop);
    }
    for reason in [
        "function_call_filter: MALFORMED_FUNCTION_CALL",
        "MALFORMED_RESPONSE",
        "UNEXPECTED_TOOL_CALL",
    ] {
        let error = chat_ending(finish(reason)).await.end.unwrap_err();
        assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::InvalidOutput, true));
        assert!(error.message().contains(reason), "{error}");
        assert_eq!(error.usage().unwrap().input_tokens, Some(3));
    }
}

#[tokio::test]
async fn a_stream_that_groq_stops_early_is_an_error() {
    let stopped = |error: Value| json!({"choices": [], "x_groq": {"error": error}});
    let error = chat_ending(stopped("over_capacity".into())).await.end.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overloaded);
    assert!(error.message().contains("over_capacity"), "{error}");
    assert_eq!(chat_ending(stopped(Value::Null)).await.end.unwrap().message.text(), "Some");
}

#[tokio::test]
async fn a_full_window_is_not_the_output_limit() {
    let mock = Mock::script([Reply::new().text("A stub").stop(Stop::WindowFull)]);
    let claude = rig::call(&rig::provider(Protocol::Claude, &mock), rig::prompt()).await;
    for outcome in [claude, chat_ending(finish("model_length")).await] {
        assert_eq!(outcome.end.unwrap().stop_reason, StopReason::CONTEXT_WINDOW_EXCEEDED);
    }
}

#[tokio::test]
async fn the_explanation_of_a_refusal_is_shown_and_never_sent_as_the_models_words() {
    let mock = rig::agreeable();
    mock.push([Reply::new().text("Well,").refuse("It was flagged.")]);
    let refused = rig::call(&rig::provider(Protocol::Claude, &mock), rig::prompt()).await;
    let message = refused.end.unwrap().message;
    assert_eq!([refused.text, message.text()], ["Well,\n\nIt was flagged."; 2]);
    // The mark is stored with the message, so its name must never change.
    assert_eq!(message.content[1].native.as_ref().unwrap().format, "agentkit.explanation");
    for protocol in Protocol::ALL {
        let request = rig::follow_up(&message);
        let body = rig::sent(&rig::provider(protocol, &mock), &mock, request).await.unwrap();
        let body = body.to_string();
        assert!(body.contains("Well,") && !body.contains("flagged"), "{body}");
    }
}

#[tokio::test]
async fn a_reply_has_the_servers_own_id_and_model() {
    for protocol in Protocol::ALL {
        let dated = |event: &mut String| *event = event.replace(rig::MODEL, "snapshot-2027");
        let mock =
            Mock::script([Reply::new().text("Hi").edit(move |all| all.iter_mut().for_each(dated))]);
        let reply = rig::call(&rig::provider(protocol, &mock), rig::prompt()).await.end.unwrap();
        let start = if protocol == Protocol::Claude {
            "msg_"
        } else if protocol == Protocol::Chat {
            "chatcmpl_"
        } else {
            "resp_"
        };
        assert!(reply.id.unwrap().starts_with(start), "{protocol:?}");
        assert_eq!((reply.model.as_deref(), reply.usage_by_model), (Some("snapshot-2027"), vec![]));
    }
}
