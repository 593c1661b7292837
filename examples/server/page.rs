//! The page's files, and the routes that only the page uses.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use agentkit::{
    Error, ErrorKind, Message, Result, Role, Session, TurnRecord, TurnStatus, Value, json,
    store::ListedSession,
    ui::{self, Filter},
};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Path, Query, State, rejection::QueryRejection},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use serde::Deserialize;
use serde_json::Map;

use crate::{LEASE, api::Api, failure::Failure, markdown, request::Body, transcript};

const CHATS_PER_PAGE: usize = 30;
const TITLE: &str = "title";
const OPENING: &str = "opening";
const MAX_TITLE_CHARS: usize = 80;
const MAX_MARKDOWN_BYTES: usize = 8 << 20;

pub(crate) fn files() -> Router {
    let file = |media_type, text| get(async move || ([(header::CONTENT_TYPE, media_type)], text));
    let script = |text| file("text/javascript; charset=utf-8", text);
    Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("page/index.html")))
        .route("/style.css", file("text/css; charset=utf-8", include_str!("page/style.css")))
        .route("/api.js", script(include_str!("page/api.js")))
        .route("/app.js", script(include_str!("page/app.js")))
        .route("/chats.js", script(include_str!("page/chats.js")))
        .route("/follow.js", script(include_str!("page/follow.js")))
        .route("/log.js", script(include_str!("page/log.js")))
        .route("/markdown.js", script(include_str!("page/markdown.js")))
        .route("/outbox.js", script(include_str!("page/outbox.js")))
        .route("/patch.js", script(include_str!("page/patch.js")))
}

pub(crate) fn routes() -> Router<Api> {
    Router::new()
        .route("/chats", get(list))
        .route("/chats/{id}", get(view))
        .route("/chats/{id}/title", put(rename))
        .route("/chats/{id}/settle", post(settle))
        .route("/chats/{id}/regenerate", post(regenerate))
        .route("/markdown", post(render).layer(DefaultBodyLimit::max(MAX_MARKDOWN_BYTES)))
}

#[derive(Deserialize)]
struct Paging {
    /// The last chat of the page before: `NANOSECONDS:ID`.
    after: Option<String>,
}

async fn list(
    State(api): State<Api>,
    paging: Result<Query<Paging>, QueryRejection>,
) -> Result<Json<Value>, Failure> {
    let parse = |after: String| {
        let (nanos, id) = after.split_once(':')?;
        Some(ListedSession::new(id, UNIX_EPOCH + Duration::from_nanos(nanos.parse().ok()?)))
    };
    let invalid = || Failure::invalid("`after` is not the `next` of a page");
    let after = paging?.0.after.map(|after| parse(after).ok_or_else(invalid)).transpose()?;
    let agent = &api.agent;
    let mut rows = agent.list_sessions(after.as_ref(), CHATS_PER_PAGE + 1).await?;
    let has_more = rows.len() > CHATS_PER_PAGE;
    rows.truncate(CHATS_PER_PAGE);
    let next = rows.last().filter(|_| has_more).map(|last| {
        let since_epoch = last.updated_at.duration_since(UNIX_EPOCH).unwrap_or_default();
        format!("{}:{}", since_epoch.as_nanos(), last.session_id)
    });
    let mut chats = Vec::new();
    for ListedSession { session_id, .. } in rows {
        let title =
            async { title(&api, &session_id, &agent.session_metadata(&session_id).await?).await };
        // A chat that cannot be read is still listed, so that it can be deleted.
        let title = title.await.unwrap_or_else(|error| {
            tracing::error!(session_id, ?error, "cannot read a chat");
            "Unreadable chat".into()
        });
        chats.push(json!({"title": title, "id": session_id}));
    }
    Ok(Json(json!({"chats": chats, "next": next})))
}

/// The name that the user gave the chat, or else the beginning of its first message. That is stored
/// when it is first needed, so that a list of chats does not load their histories each time.
async fn title(api: &Api, id: &str, metadata: &Map<String, Value>) -> Result<String> {
    if let Some(title) = [TITLE, OPENING].iter().find_map(|key| metadata.get(*key)?.as_str()) {
        return Ok(title.to_owned());
    }
    let session = api.agent.resume_session(id).await?;
    let unread = session.unread().await?;
    let (turns, pending) = transcript::turns(&session).await?;
    let first =
        turns.first().map(|turn| &*turn.input).or_else(|| Some(pending.as_ref()?.messages.get(0)?));
    let Some(first) = first.or(unread.first().map(|mail| &mail.message)) else {
        return Ok("New chat".into());
    };
    let opening = Some(as_title(&first.text())).filter(|text| !text.is_empty());
    let opening = opening.unwrap_or_else(|| "Attachment".into());
    // An unfinished turn may yet be discarded.
    if !turns.is_empty() {
        session.set_metadata(OPENING, opening.as_str()).await?;
    }
    Ok(opening)
}

fn as_title(text: &str) -> String {
    let words = text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars()));
    words.skip(1).take(MAX_TITLE_CHARS).collect()
}

#[derive(Deserialize)]
struct Title {
    title: String,
}

async fn rename(
    State(api): State<Api>,
    Path(id): Path<String>,
    Body(Title { title }): Body<Title>,
) -> Result<StatusCode, Failure> {
    let title = Some(as_title(&title)).filter(|title| !title.is_empty());
    api.resume(&id).await?.set_metadata(TITLE, title).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Known {
    /// The `version` that the page has. If it still holds, the answer is 204.
    version: Option<String>,
}

async fn view(
    State(api): State<Api>,
    Path(id): Path<String>,
    known: Result<Query<Known>, QueryRejection>,
) -> Result<Response, Failure> {
    let no_chat = || Json(json!({"state": "idle", "turns": []})).into_response();
    let Some(session) = api.find(&id).await? else { return Ok(no_chat()) };
    match changed_view(&api, &session, known?.0).await {
        Ok(Some(view)) => Ok(Json(view).into_response()),
        Ok(None) => Ok(StatusCode::NO_CONTENT.into_response()),
        // The chat was deleted while it was being read.
        Err(error) if error.kind() == ErrorKind::SessionNotFound => Ok(no_chat()),
        Err(error) => Err(error.into()),
    }
}

/// All that the page draws. A turn that can be followed is given as it was before its first event.
async fn changed_view(api: &Api, session: &Session, known: Known) -> Result<Option<Value>> {
    // In this order, a message that a turn takes in between is seen twice rather than not at all.
    let mut unread = session.unread().await?;
    let (turns, pending) = transcript::turns(session).await?;
    let pending_keys = pending.as_ref().map(|turn| &turn.keys);
    let taken = || turns.iter().map(|turn| &turn.keys).chain(pending_keys).flatten();
    unread.retain(|mail| !taken().any(|key| *key == mail.key));
    let unread = unread.iter().map(|mail| {
        json!({"id": mail.key, "text": mail.message.text(), "is_due": mail.at <= SystemTime::now()})
    });

    let state = transcript::state(pending.as_ref());
    let follower = if state == "running" { session.follow(None).await? } else { None };
    let key = pending.as_ref().map(|turn| turn.key.as_str());
    let follower = follower.filter(|turn| turn.is_running() && Some(turn.turn_key()) == key);
    let unfinished = pending.as_ref().map(|turn| {
        let messages = follower.as_ref().map_or(&turn.messages, |follower| follower.prompt());
        let mut events = transcript::replay(messages.iter(), None);
        events.extend(transcript::question(api, turn));
        json!({"id": turn.turn_id, "key": turn.key, "events": events})
    });
    let error = pending.as_ref().and_then(|turn| turn.error.as_ref());
    let leased_for = pending.as_ref().and_then(|turn| turn.leased_for);
    let mut view = json!({
        "title": title(api, session.id(), &session.metadata().await?).await?,
        "state": state,
        "unfinished": unfinished,
        "unread": unread.collect::<Value>(),
        "can_follow": follower.is_some(),
        "has_lost_its_server": leased_for.is_some_and(|left| left < LEASE * 3 / 5),
        "goes_on": pending.as_ref().is_some_and(|turn| turn.status == TurnStatus::Interrupted),
        "reason": error.map(|error| Filter::new().error(error).message().to_owned()),
    });

    let mut version = DefaultHasher::new();
    (view.to_string(), pending_keys, turns.last().map(|turn| turn.committed_at)).hash(&mut version);
    let version = version.finish().to_string();
    if known.version.as_ref() == Some(&version) {
        return Ok(None);
    }
    // Most looks find no change, and so never pay for what grows with the chat.
    let records = session.turns().await?;
    if let Some(turn) = &pending {
        let earlier = turn.messages.get(0).and_then(|it| replaced(&records, turn.turn_id, it));
        view["unfinished"]["earlier"] = earlier.into();
    }
    view["version"] = version.into();
    view["taken"] = taken().map(String::as_str).collect();
    view["turns"] = turns.iter().map(|turn| committed(turn, &records)).collect();
    Ok(Some(view))
}

/// The text of the answer that a turn was started to replace. It is shown until there is a new one.
fn replaced(records: &[TurnRecord], turn_id: u64, prompt: &Message) -> Option<String> {
    let before = &records[..records.partition_point(|turn| turn.turn_id < turn_id)];
    let is_replaced = |turn: &&TurnRecord| turn.rewound && turn.input.content == prompt.content;
    before.iter().rev().take_while(is_replaced).find_map(|turn| {
        let output = ui::public_messages(&turn.output, Some(&turn.stop_reason));
        let reply = output.iter().rfind(|message| message.role == Role::Assistant)?;
        Some(reply.text()).filter(|text| !text.trim().is_empty())
    })
}

fn committed(turn: &TurnRecord, records: &[TurnRecord]) -> Value {
    let is_blank = turn.output.last().is_none_or(|reply| reply.text().trim().is_empty());
    let notice = match turn.stop_reason.as_str() {
        "cancelled" | "stopped" => Some("The answer was stopped."),
        "interrupted" => Some("The answer was not finished."),
        "refusal" => Some("The model declined to answer, or a content filter stopped it."),
        "max_tokens" => Some("The answer was cut off at its length limit."),
        "model_context_window_exceeded" => Some("The answer was cut off: this chat is too long."),
        _ => is_blank.then_some("The model gave an empty answer."),
    };
    let earlier = replaced(records, turn.turn_id, &turn.input).filter(|_| is_blank);
    let events = transcript::committed(turn);
    json!({"id": turn.turn_id, "events": events, "notice": notice, "earlier": earlier})
}

fn has_calls<'a>(mut messages: impl Iterator<Item = &'a Arc<Message>>) -> bool {
    messages.any(|message| message.tool_uses().next().is_some())
}

#[derive(Deserialize)]
struct Settlement {
    turn: String,
    discard: bool,
}

/// Ends a turn that is suspended or interrupted. One that has called a tool is never discarded,
/// because what the tool did must stay visible to the user and the model.
async fn settle(
    State(api): State<Api>,
    Path(id): Path<String>,
    Body(Settlement { turn, discard }): Body<Settlement>,
) -> Result<StatusCode, Failure> {
    let session = api.resume(&id).await?.for_turn(turn);
    api.require_no_wait_for_others(&session).await?;
    match session.pending().await? {
        Some(turn) if discard && !has_calls(turn.messages.iter()) => {
            session.discard_pending().await?
        }
        Some(_) => session.keep_pending().await?,
        None => {}
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Regeneration {
    turn_id: u64,
}

/// Asks the last prompt again. The earlier answer is replaced, unless it has called a tool.
async fn regenerate(
    State(api): State<Api>,
    Path(id): Path<String>,
    Body(Regeneration { turn_id }): Body<Regeneration>,
) -> Result<StatusCode, Failure> {
    let session = api.resume(&id).await?;
    let (mut turns, _) = transcript::turns(&session).await?;
    let outdated = || Error::new(ErrorKind::Conflict, format!("turn {turn_id} is not the last"));
    let last = turns.pop().filter(|last| last.turn_id == turn_id).ok_or_else(outdated)?;
    if !has_calls(last.output.iter()) {
        session.rewind(turns.last().map_or(0, |turn| turn.turn_id)).await?;
    }
    session.stream(Message::clone(&last.input)).detach().await?;
    Ok(StatusCode::ACCEPTED)
}

async fn render(Body(texts): Body<Vec<String>>) -> Json<Vec<String>> {
    Json(texts.iter().map(|text| markdown::to_html(text)).collect())
}
