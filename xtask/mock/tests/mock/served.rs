//! What only a running server can judge: the opaque values that it issued.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use agentkit_mock::{Dialect, Mock, Options, Protocol, Reply};
use serde_json::{Value, json};

/// The events of the reply, or the number of the rule that was broken.
fn post(mock: &Mock, protocol: Protocol, body: &Value) -> Result<Vec<Value>, u8> {
    let (path, body) = (protocol.path(), body.to_string());
    let mut socket = TcpStream::connect(mock.address()).unwrap();
    let headers = format!("anthropic-version: 2023-06-01\r\ncontent-length: {}", body.len());
    write!(socket, "POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}").unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    if response.starts_with("HTTP/1.1 400") {
        return Err(mock.violations().last().map_or(0, |violation| violation.rule));
    }
    let data = response.lines().filter_map(|line| line.strip_prefix("data: "));
    Ok(data.filter_map(|data| serde_json::from_str(data).ok()).collect())
}

/// Three rounds with Claude, each reply opening with thinking, and a fourth prompt.
fn claude_conversation(model: &str) -> (Mock, Value) {
    let mock = Mock::answer(|_| Reply::new().thinking("Hm").text("Yes"));
    let prompt = json!({"role": "user", "content": [{"type": "text", "text": "Go"}]});
    let mut body = json!({"model": model, "max_tokens": 9, "stream": true, "system": "A", "messages": [prompt]});
    for _ in 0..3 {
        let events = post(&mock, Protocol::Claude, &body).unwrap();
        let signature = events.iter().find_map(|event| event["delta"].get("signature")).unwrap();
        let reply = json!({"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm", "signature": signature},
            {"type": "text", "text": "Yes"},
        ]});
        body["messages"].as_array_mut().unwrap().extend([reply, prompt.clone()]);
    }
    (mock, body)
}

fn strip(body: &mut Value, messages: &[usize]) {
    for &index in messages {
        body["messages"][index]["content"].as_array_mut().unwrap().remove(0);
    }
}

#[test]
fn thinking_is_bound_to_its_prefix() {
    let (mock, good) = claude_conversation("claude-sonnet-5-6");
    let verdict = |edit: &dyn Fn(&mut Value)| {
        let mut body = good.clone();
        edit(&mut body);
        post(&mock, Protocol::Claude, &body).err()
    };
    assert_eq!(verdict(&|_| {}), None);
    assert_eq!(verdict(&|body| body["max_tokens"] = json!(99)), None);
    assert_eq!(
        verdict(&|body| body["messages"][0]["content"][0]["cache_control"] = json!({})),
        None
    );
    for harmless in [&[1][..], &[1, 3], &[5], &[1, 5], &[1, 3, 5]] {
        assert_eq!(verdict(&|body| strip(body, harmless)), None, "{harmless:?}");
    }
    mock.assert_valid();

    let tools = json!([{"name": "f", "input_schema": {"type": "object"}}]);
    assert_eq!(verdict(&|body| body["tools"] = tools.clone()), Some(11));
    assert_eq!(verdict(&|body| body["system"] = json!("B")), Some(11));
    assert_eq!(verdict(&|body| strip(body, &[3])), Some(11));
    assert_eq!(
        verdict(&|body| drop(body["messages"].as_array_mut().unwrap().drain(..2))),
        Some(11)
    );
    assert_eq!(
        verdict(&|body| body["messages"][2]["content"][0]["text"] = json!("Stop")),
        Some(11)
    );
    assert_eq!(
        mock.violations().last().unwrap().message,
        "messages.3.content.0: Invalid `signature` in `thinking` block. \
         The block is bound to a different conversation."
    );
}

#[test]
fn thinking_that_was_removed_cannot_come_back() {
    let (mock, mut whole) = claude_conversation("claude-sonnet-5-6");
    let mut stripped = whole.clone();
    strip(&mut stripped, &[1]);
    let events = post(&mock, Protocol::Claude, &stripped).unwrap();
    let signature = events.iter().find_map(|event| event["delta"].get("signature")).unwrap();
    let more = [
        json!({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": signature}]}),
        json!({"role": "user", "content": "Go"}),
    ];
    for (body, verdict) in [(&mut stripped, None), (&mut whole, Some(11))] {
        body["messages"].as_array_mut().unwrap().extend(more.clone());
        assert_eq!(post(&mock, Protocol::Claude, body).err(), verdict);
    }
}

#[test]
fn older_models_verify_the_signature_but_not_the_prefix() {
    let (mock, mut body) = claude_conversation("claude-sonnet-4-6");
    body["system"] = json!("B");
    assert!(post(&mock, Protocol::Claude, &body).is_ok());
    body["messages"][1]["content"][0]["thinking"] = json!("Edited");
    assert_eq!(post(&mock, Protocol::Claude, &body), Err(11));
}

#[test]
fn responses_reasoning_must_return_whole_with_the_item_after_it() {
    let mock = Mock::answer(|_| Reply::new().thinking("Hm").text("Yes"));
    let prompt = json!({"role": "user", "content": "Go"});
    let send = |input: Value| {
        let body = json!({"model": "m", "stream": true, "store": false, "input": input});
        post(&mock, Protocol::Responses, &body)
    };
    let events = send(json!([prompt])).unwrap();
    let output = &events.last().unwrap()["response"]["output"];
    let mut reasoning = output[0].clone();
    reasoning.as_object_mut().unwrap().remove("status");
    assert!(send(json!([prompt, reasoning, output[1], prompt])).is_ok());
    assert_eq!(send(json!([prompt, output[1], prompt])), Err(23));
    assert_eq!(send(json!([prompt, events[1]["item"], output[1], prompt])), Err(25));
}

#[test]
fn gemini_verifies_its_signature() {
    let mock =
        Options::default().dialect(Dialect::Gemini).answer(|_| Reply::new().call("f", json!({})));
    let prompt = json!({"role": "user", "content": "Go"});
    let send = |messages: Value| {
        post(&mock, Protocol::Chat, &json!({"model": "m", "stream": true, "messages": messages}))
    };
    let mut step = send(json!([prompt])).unwrap()[1]["choices"][0]["delta"].clone();
    step["role"] = json!("assistant");
    let result =
        json!({"role": "tool", "tool_call_id": step["tool_calls"][0]["id"], "content": "1"});
    assert!(send(json!([prompt, step, result])).is_ok());
    step["tool_calls"][0]["extra_content"]["google"]["thought_signature"] = json!("c2ln");
    assert_eq!(send(json!([prompt, step, result])), Err(39));
}

#[test]
fn an_overflow_is_no_violation_but_an_empty_script_is() {
    let mock = Options::default().context_limit(50).script([Reply::new().text("Hi")]);
    let send = |text: String| {
        let body = json!({"model": "m", "stream": true, "input": text});
        post(&mock, Protocol::Responses, &body).is_ok()
    };
    assert!(!send("word ".repeat(50)));
    assert!(send("word".into()));
    assert_eq!((mock.overflows(), mock.violations().len()), (1, 0));
    assert!(!send("word".into()));
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| mock.assert_valid())).is_err()
    );
}

#[test]
fn a_request_over_the_size_limit_takes_no_reply() {
    let mock = Options::default().request_limit(200).script([Reply::new().text("Yes")]);
    let ask = |text: String| {
        let messages = json!([{"role": "user", "content": text}]);
        let body = json!({"model": "m", "max_tokens": 9, "stream": true, "messages": messages});
        post(&mock, Protocol::Claude, &body).unwrap()
    };
    assert_eq!((ask("x".repeat(200)), mock.overflows()), (vec![], 1));
    assert_eq!(ask("x".into()).last().unwrap()["type"], "message_stop");
    mock.assert_valid();
}
