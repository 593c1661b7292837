//! Both web protocols, through `server`. Like their clients, each request has the whole history.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Case, model,
    process::Usage,
    rig::Rig,
    server::{Server, first, saves_notes, whole},
    text,
};

pub const USE_CHAT: &[Case] = &[
    Case { name: "turns, and a reload", size: 30, model: model::talks, run: use_chat_turns },
    Case { name: "approvals in a turn", size: 20, model: saves_notes, run: use_chat_approvals },
    Case {
        name: "KB of one answer",
        size: 30,
        model: model::long_answer,
        run: |rig, _| use_chat_turns(rig, 1),
    },
];

pub const AG_UI: &[Case] = &[
    Case { name: "turns, and a reload", size: 30, model: model::talks, run: ag_ui_turns },
    Case { name: "approvals in a turn", size: 20, model: saves_notes, run: ag_ui_approvals },
    Case {
        name: "KB of one answer",
        size: 30,
        model: model::long_answer,
        run: |rig, _| ag_ui_turns(rig, 1),
    },
];

fn use_chat(server: &Server, messages: &[Value]) -> Result<Vec<Value>> {
    server.post("chat", json!({"id": "chat", "messages": messages}))
}

fn use_chat_prompt(number: usize) -> Value {
    let parts = json!([{"type": "text", "text": text::prompt(number)}]);
    json!({"id": format!("user-{number}"), "role": "user", "parts": parts})
}

fn use_chat_turns(rig: &Rig, count: usize) -> Result<Usage> {
    let (server, mut messages) = (Server::start(rig)?, Vec::new());
    for number in 0..count {
        messages.push(use_chat_prompt(number));
        let chunks = use_chat(&server, &messages)?;
        let parts = json!([{"type": "text", "text": whole(&chunks, "text-delta", "delta")?}]);
        let id = &first(&chunks, "start")?["messageId"];
        messages.push(json!({"id": id, "role": "assistant", "parts": parts}));
    }
    let history = server.get("chat/chat")?;
    ensure!(history.as_array().map(Vec::len) == Some(2 * count), "the reload lost messages");
    server.stop()
}

fn use_chat_approvals(rig: &Rig, count: usize) -> Result<Usage> {
    let (server, mut parts) = (Server::start(rig)?, Vec::new());
    let mut chunks = use_chat(&server, &[use_chat_prompt(0)])?;
    let id = first(&chunks, "start")?["messageId"].clone();
    for _ in 0..count {
        let question = first(&chunks, "tool-approval-request")?;
        parts.push(json!({
            "type": "tool-save_note",
            "toolCallId": question["toolCallId"],
            "input": first(&chunks, "tool-input-available")?["input"],
            "state": "approval-responded",
            "approval": {"id": question["approvalId"], "approved": true},
        }));
        let answer = json!({"id": id, "role": "assistant", "parts": parts});
        chunks = use_chat(&server, &[use_chat_prompt(0), answer])?;
    }
    whole(&chunks, "text-delta", "delta")?;
    server.stop()
}

/// Adds the text that the run brings to the messages.
fn ag_ui(server: &Server, messages: &mut Vec<Value>, resume: Value) -> Result<Vec<Value>> {
    let run = messages.len().to_string();
    let body = json!({"threadId": "chat", "runId": run, "messages": messages, "resume": resume});
    let events = server.post("ag-ui", body)?;
    if let Ok(start) = first(&events, "TEXT_MESSAGE_START") {
        let deltas = events.iter().filter(|event| event["type"] == "TEXT_MESSAGE_CONTENT");
        let text: String = deltas.filter_map(|event| event["delta"].as_str()).collect();
        messages.push(json!({"id": start["messageId"], "role": "assistant", "content": text}));
    }
    Ok(events)
}

fn ag_ui_prompt(number: usize) -> Value {
    json!({"id": format!("user-{number}"), "role": "user", "content": text::prompt(number)})
}

fn ag_ui_turns(rig: &Rig, count: usize) -> Result<Usage> {
    let (server, mut messages) = (Server::start(rig)?, Vec::new());
    for number in 0..count {
        messages.push(ag_ui_prompt(number));
        whole(&ag_ui(&server, &mut messages, Value::Null)?, "TEXT_MESSAGE_CONTENT", "delta")?;
    }
    let events = ag_ui(&server, &mut Vec::new(), Value::Null)?;
    let history = first(&events, "MESSAGES_SNAPSHOT")?.to_string();
    ensure!(history.matches(model::END).count() == count, "the reload lost answers");
    server.stop()
}

fn ag_ui_approvals(rig: &Rig, count: usize) -> Result<Usage> {
    let (server, mut messages) = (Server::start(rig)?, vec![ag_ui_prompt(0)]);
    let mut events = ag_ui(&server, &mut messages, Value::Null)?;
    for _ in 0..count {
        let id = &first(&events, "RUN_FINISHED")?["outcome"]["interrupts"][0]["id"];
        let allow =
            json!([{"interruptId": id, "status": "resolved", "payload": {"approved": true}}]);
        events = ag_ui(&server, &mut messages, allow)?;
    }
    whole(&events, "TEXT_MESSAGE_CONTENT", "delta")?;
    server.stop()
}
