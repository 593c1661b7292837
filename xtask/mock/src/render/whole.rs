//! Folds a reply's events into the one document that a batch returns.

use serde_json::{Value, json};

use crate::request::{Protocol, list, string};

pub(crate) fn reply(protocol: Protocol, events: &[String]) -> Value {
    let data = |event: &String| serde_json::from_str::<Value>(event.split_once("data: ")?.1).ok();
    let mut events = events.iter().filter_map(data);
    match protocol {
        Protocol::Claude => message(events),
        Protocol::Responses => events.next_back().unwrap_or_default()["response"].take(),
        Protocol::Chat => completion(events),
    }
}

fn append(text: &mut Value, more: &Value) {
    *text = [string(text), string(more)].concat().into();
}

fn message(events: impl Iterator<Item = Value>) -> Value {
    let (mut message, mut blocks, mut input) = (Value::Null, Vec::new(), String::new());
    for mut event in events {
        let (kind, delta) = (string(&event["type"]).to_owned(), event["delta"].take());
        match (&*kind, blocks.last_mut()) {
            ("message_start", _) => message = event["message"].take(),
            ("content_block_start", _) => blocks.push(event["content_block"].take()),
            ("content_block_delta", Some(block)) => {
                input += string(&delta["partial_json"]);
                for key in ["text", "thinking", "signature"] {
                    delta.get(key).into_iter().for_each(|more| append(&mut block[key], more));
                }
            }
            ("content_block_stop", Some(block)) if !input.is_empty() => {
                block["input"] =
                    serde_json::from_str(&std::mem::take(&mut input)).unwrap_or(json!({}));
            }
            ("message_delta", _) => {
                for (key, value) in delta.as_object().into_iter().flatten() {
                    message[key] = value.clone();
                }
                message["usage"] = event["usage"].take();
            }
            _ => {}
        }
    }
    message["content"] = blocks.into();
    message
}

fn completion(chunks: impl Iterator<Item = Value>) -> Value {
    let mut message = json!({"role": "assistant", "content": null, "refusal": null});
    let (mut whole, mut finish, mut calls) = (json!({}), Value::Null, Vec::<Value>::new());
    for chunk in chunks {
        let choice = &chunk["choices"][0];
        for key in ["content", "refusal", "reasoning_content"] {
            let more = choice["delta"].get(key).filter(|more| *more != "");
            more.into_iter().for_each(|more| append(&mut message[key], more));
        }
        for call in list(&choice["delta"]["tool_calls"]) {
            match calls.last_mut().filter(|_| call["id"].is_null()) {
                Some(open) => {
                    append(&mut open["function"]["arguments"], &call["function"]["arguments"])
                }
                None => calls.push(
                    json!({"id": call["id"], "type": "function", "function": call["function"]}),
                ),
            }
        }
        if !choice["finish_reason"].is_null() {
            finish = choice["finish_reason"].clone();
        }
        whole = chunk;
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    whole["object"] = "chat.completion".into();
    whole["choices"] = json!([{"index": 0, "message": message, "finish_reason": finish}]);
    whole
}
