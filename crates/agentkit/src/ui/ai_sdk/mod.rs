//! The AI SDK's UI message stream, which `useChat` reads in versions 6 and 7. It needs the feature
//! `ai-sdk`.
//!
//! ```
//! use agentkit::ui::{Sse, ai_sdk};
//! use agentkit::{Agent, QueryOptions, Result};
//!
//! /// Answers `POST /api/chat`. Send the stream with `ai_sdk::HEADERS`.
//! async fn chat(agent: &Agent, user: &str, request: ai_sdk::Request) -> Result<Sse> {
//!     let session = agent.for_owner(user).open_session(request.id(), QueryOptions::new()).await?;
//!     request.respond(&session).await
//! }
//! ```

mod answer;
mod chunks;
mod history;
mod request;
#[cfg(feature = "axum")]
mod routes;

use self::chunks::Chunks;
#[cfg(feature = "axum")]
pub use self::routes::routes;
pub use self::{history::messages, request::Request};
use super::{
    Filter, Sse,
    conversation::{Conversation, turn_name},
    public_messages,
};
use crate::{Follower, Result, Session};

/// The headers of a response whose body is an [`Sse`] of this protocol.
pub const HEADERS: [(&str, &str); 4] = [
    ("content-type", "text/event-stream"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
    ("x-vercel-ai-ui-message-stream", "v1"),
];

/// Answers `GET API/ID/stream`: the running turn's answer from its start, and then as it goes on.
/// If no detached turn runs it returns `None`, for which the status is 204.
///
/// # Errors
/// As [`Session::follow`].
pub async fn follow(session: &Session) -> Result<Option<Sse>> {
    let Some(turn) = Filter::follow(session, None).await?.filter(|(turn, _)| turn.is_running())
    else {
        return Ok(None);
    };
    Ok(Some(whole_answer(turn, &Conversation::load(session).await?, false)))
}

/// Streams a turn to a client that builds its message anew, so the steps from before a resume come first.
fn whole_answer(turn: (Follower, Filter), earlier: &Conversation, can_reset_step: bool) -> Sse {
    let (follower, _) = &turn;
    let mut translator = earlier.translator_before(follower.turn_id());
    let mut chunks = Chunks::new(turn_name(follower.turn_id()));
    chunks.can_reset_step = can_reset_step;
    translator.replay(&public_messages(follower.prompt().iter().skip(1), None), &mut chunks);
    Sse::relay(turn, translator, chunks)
}
