//! A stored session as the events that it streamed, so that the page draws both in one way.

use agentkit::{BlockKind, Message, Result, Role, Session, ToolUse, Value, json};

/// `{"state":"idle","events":[...]}`. An unfinished turn is `running`, `suspended` or `interrupted`.
pub(crate) async fn of(session: &Session) -> Result<Value> {
    // In this order, a turn that commits in between is seen twice rather than not at all.
    let (pending, turns) = (session.pending().await?, session.turns().await?);
    let pending = pending.filter(|pending| turns.iter().all(|turn| turn.turn_id < pending.turn_id));

    let committed = turns.iter().flat_map(|turn| [&turn.input].into_iter().chain(&turn.output));
    let messages = committed.chain(pending.iter().flat_map(|turn| turn.messages.iter()));
    let mut events: Vec<_> = messages.flat_map(|message| replay(message)).collect();
    let state = match pending.map(|turn| (turn.leased_for, turn.approval)) {
        None => "idle",
        Some((Some(_), _)) => "running",
        Some((None, None)) => "interrupted",
        Some((None, Some(asked))) => {
            let tool_use = call(&asked.tool_use);
            events.push(
                json!({"type": "approval_request", "approval_id": asked.id, "tool_use": tool_use}),
            );
            "suspended"
        }
    };
    Ok(json!({"state": state, "events": events}))
}

fn replay(message: &Message) -> impl Iterator<Item = Value> {
    message.content.iter().filter_map(|block| match &block.kind {
        BlockKind::Text { text, .. } if message.role == Role::User => {
            Some(json!({"type": "prompt", "text": text}))
        }
        BlockKind::Text { text, .. } => Some(json!({"type": "text_delta", "text": text})),
        BlockKind::Thinking { thinking, .. } => {
            Some(json!({"type": "thinking_delta", "text": thinking}))
        }
        BlockKind::ToolUse { tool_use, .. } => {
            Some(json!({"type": "tool_use", "tool_use": call(tool_use)}))
        }
        BlockKind::ToolResult { tool_result: result, .. } => Some(json!({
            "type": "tool_result",
            "tool_result": {
                "tool_use_id": result.tool_use_id,
                "name": result.name,
                "content": result.text(),
                "is_error": result.is_error,
            },
        })),
        _ => None,
    })
}

fn call(call: &ToolUse) -> Value {
    let input = call.input().unwrap_or_else(|_| json!(call.arguments));
    json!({"id": call.id, "name": call.name, "input": input})
}
