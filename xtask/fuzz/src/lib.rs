//! What every fuzz target shares. An input is the body of a response: each `data:` line is an event.

mod mutate;

use std::collections::{HashSet, VecDeque};

use agentkit_core::http::Decoder;
use agentkit_core::provider::{ProviderEvent, Reply};
use agentkit_core::{Message, Role, StopReason};
pub use mutate::mutate;

/// Feeds `stream` to `decoder` as the HTTP layer would, and checks what comes out.
pub fn check(mut decoder: impl Decoder, stream: &[u8]) {
    let Ok(stream) = std::str::from_utf8(stream) else { return };
    let is_done = |event: &ProviderEvent| matches!(event, ProviderEvent::Done(_));
    let mut out = VecDeque::new();
    let mut name = None;
    let mut outcome = Ok(());
    for line in stream.lines() {
        match line.split_once(':') {
            Some(("event", value)) => name = Some(value.trim_start()),
            Some(("data", data)) => {
                outcome = decoder.decode(name.take(), data.trim_start(), &mut out)
            }
            _ => {}
        }
        if outcome.is_err() || out.back().is_some_and(is_done) {
            break;
        }
    }
    if outcome.is_ok() && !out.back().is_some_and(is_done) {
        outcome = decoder.end(&mut out);
    }

    let last = out.pop_back();
    assert!(!out.iter().any(is_done), "an event follows the reply");
    if let Some(ProviderEvent::Done(reply)) = last {
        assert!(outcome.is_ok(), "both a reply and an error");
        check_reply(&reply, stream.len());
    }
}

fn check_reply(Reply { message, stop_reason, .. }: &Reply, stream_bytes: usize) {
    assert_eq!(message.role, Role::Assistant);
    let mut ids = HashSet::new();
    for call in message.tool_uses() {
        assert!(!call.id.is_empty() && ids.insert(&call.id), "a result could not name {call:?}");
    }
    assert!(*stop_reason != StopReason::TOOL_USE || !ids.is_empty(), "tool use without a call");

    // Native data is pasted into later requests, so anything but JSON would break them for good.
    let natives = message.content.iter().filter_map(|block| block.native.as_ref());
    for native in natives.chain(&message.native) {
        let parsed = serde_json::from_str::<&serde_json::value::RawValue>(&native.json);
        assert!(parsed.is_ok(), "not JSON: {native:?}");
    }

    let stored = serde_json::to_string(message).expect("a message serialises");
    assert!(stored.len() <= 1000 + 64 * stream_bytes, "the reply is out of all proportion");
    assert_eq!(serde_json::from_str::<Message>(&stored).as_ref().ok(), Some(message));
}
