//! A stored session as the events that it streamed, so that the page draws both in one way.

use std::sync::Arc;

use agentkit::{
    BlockKind, Message, PendingTurn, Result, Role, Session, StopReason, ToolUse, TurnRecord, Value,
    json, ui,
};

use crate::api::Api;

/// The turns that have not been rewound, and the unfinished one.
pub(crate) async fn turns(session: &Session) -> Result<(Vec<TurnRecord>, Option<PendingTurn>)> {
    // In this order, a turn that commits in between is seen twice rather than not at all.
    let (pending, mut turns) = (session.pending().await?, session.turns().await?);
    let pending = pending.filter(|pending| turns.iter().all(|turn| turn.turn_id < pending.turn_id));
    turns.retain(|turn| !turn.rewound);
    Ok((turns, pending))
}

pub(crate) fn state(pending: Option<&PendingTurn>) -> &'static str {
    match pending {
        None => "idle",
        Some(turn) if turn.leased_for.is_some() => "running",
        Some(turn) if turn.approval.is_some() || !turn.deferred.is_empty() => "suspended",
        Some(_) => "interrupted",
    }
}

/// `{"state":"idle","events":[...]}`, and `turn` with the key of an unfinished turn.
pub(crate) async fn of(api: &Api, session: &Session) -> Result<Value> {
    let (turns, pending) = turns(session).await?;
    let mut events: Vec<_> = turns.iter().flat_map(committed).collect();
    if let Some(pending) = &pending {
        events.extend(replay(pending.messages.iter(), None));
        events.extend(question(api, pending));
    }
    let mut transcript = json!({"state": state(pending.as_ref()), "events": events});
    if let Some(pending) = pending {
        transcript["turn"] = pending.key.into();
    }
    Ok(transcript)
}

/// The `approval_request` event of a turn that waits for a decision. As in a stream, it has no id and
/// no input if the decision is someone else's.
pub(crate) fn question(api: &Api, pending: &PendingTurn) -> Option<Value> {
    let approval = pending.approval.as_ref().filter(|_| pending.leased_for.is_none())?;
    let (mut id, mut tool_use) = (approval.id.as_str(), call(&approval.tool_use));
    if !api.may_decide(approval) {
        (id, tool_use["input"]) = ("", json!({}));
    }
    Some(json!({"type": "approval_request", "approval_id": id, "tool_use": tool_use}))
}

pub(crate) fn committed(turn: &TurnRecord) -> Vec<Value> {
    replay([&turn.input].into_iter().chain(&turn.output), Some(&turn.stop_reason))
}

/// What a browser may see of one turn's messages.
pub(crate) fn replay<'a>(
    messages: impl Iterator<Item = &'a Arc<Message>>,
    stop_reason: Option<&StopReason>,
) -> Vec<Value> {
    ui::public_messages(messages, stop_reason).iter().flat_map(|message| events(message)).collect()
}

fn events(message: &Message) -> impl Iterator<Item = Value> {
    let citations = message.citations().into_iter();
    let blocks = message.content.iter().filter_map(|block| match &block.kind {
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
    });
    blocks.chain(citations.map(|citation| json!({"type": "citation", "citation": citation})))
}

fn call(call: &ToolUse) -> Value {
    let input = call.input().unwrap_or_else(|_| json!(call.arguments));
    json!({"id": call.id, "name": call.name, "input": input})
}
