//! Decides what of a turn's events and messages a browser may see.

use std::sync::Arc;

use super::{
    citation::{make_public, with_public_citations},
    failure::{log_lost_turn, refusal, sentence},
};
use crate::{
    Block, BlockKind, Cursor, Error, Event, Follower, History, InputSource, Message, Preview,
    Result, Role, Session, StopReason, ToolResult, Value,
};

const FAILED: &str = "The call failed or did not finish.";
/// It begins as the loop's own words do, so that [`ToolResult::is_denied`] still holds.
const DENIED: &str = "The call was denied: it was not allowed.";
/// Begins the last line of a result whose input a hook or a decision changed.
const CHANGED_INPUT: &str = "[The approver changed the input to ";

/// Takes out of one turn's events what was meant for the model or the log. Both protocols use it,
/// and so should a route of your own that sends events to a browser.
///
/// | Event | What passes |
/// |---|---|
/// | A reply that awaits a verdict | No deltas, `Citation` or `ToolUse`. Its `MessageStop` has it whole |
/// | A rejected reply | A `MessageStop` with an empty message, and none of its calls' results |
/// | A citation, also in a message | No quote, and no `url` but one that is safe as a link |
/// | `ToolStart` | The input, the title and the kind, but no paths or changes. Nothing if a hook or a decision rewrote the input |
/// | A failed or denied call | A fixed sentence, unless the error is [public](crate::ToolError::public) |
/// | `Retry` | The error's kind, with a fixed sentence |
/// | `Input` | Only the user's own messages, and public ones |
/// | `ApprovalRequest` | No preview. If it is not the user's, no id and no input either |
/// | `ToolDeferred` | No payload. If it is not the user's, no id and no input either |
/// | `Compaction`, and unknown events | Nothing |
///
/// A sub-agent's events are treated alike.
#[derive(Debug, Default)]
#[must_use]
pub struct Filter {
    audience: Audience,
    own: Agent,
    /// The running sub-agents, by their call and their path.
    nested: Vec<(String, Vec<String>, Agent)>,
    /// The withheld parts of a reply that the server paused. The verdict comes with its last part.
    paused: Vec<Block>,
    /// The session's id, if the events come from a follower that joined a turn.
    joined: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Audience {
    streams_ahead: bool,
    /// Whether the reader runs this process, as an editor's user does, and so may know its files
    /// and its errors.
    is_local: bool,
}

/// Where one agent's events stand. A reply whose start was not seen counts as awaiting a verdict.
#[derive(Debug, Default)]
struct Agent {
    is_streamed: bool,
    rejected_calls: Vec<String>,
}

impl Filter {
    /// A filter for a turn's events from their start.
    pub fn new() -> Self {
        Self::default()
    }

    /// Passes a reply's deltas ahead of its verdict, so the user can read one that is then rejected.
    pub fn stream_ahead(mut self) -> Self {
        self.audience.streams_ahead = true;
        self
    }

    /// Passes the details of calls, and their errors, too.
    pub(super) fn for_local_user(mut self) -> Self {
        self.audience.is_local = true;
        self
    }

    /// As [`Session::follow`], with a filter that has seen the events up to `after`.
    ///
    /// # Errors
    /// As [`Session::follow`].
    pub async fn follow(
        session: &Session,
        after: Option<Cursor>,
    ) -> Result<Option<(Follower, Self)>> {
        let Some(follower) = session.follow(after.clone()).await? else { return Ok(None) };
        let mut filter = Self { joined: Some(session.id().into()), ..Self::of(&follower) };
        if let Some(after) = after.filter(|after| *after != after.start())
            && let Some(mut earlier) = session.follow(Some(after.start())).await?
        {
            while let Some(Ok((cursor, event))) = earlier.next().await {
                filter.event(event);
                if cursor >= after {
                    break;
                }
            }
        }
        Ok(Some((follower, filter)))
    }

    /// A resumed turn may go on in the middle of a paused reply, which its history withholds.
    pub(super) fn of(follower: &Follower) -> Self {
        let messages = follower.prompt();
        let parts = messages.iter().skip(paused_reply_start(messages));
        Self { paused: parts.flat_map(|part| part.content.clone()).collect(), ..Self::default() }
    }

    /// The event as a browser may see it, if at all.
    pub fn event(&mut self, mut event: Event) -> Option<Event> {
        let passes = match &mut event {
            Event::Nested { tool_use_id, agent_path, event, .. } => {
                let audience = self.audience;
                // Sub-agents that run side by side can have one path, so a verdict on one must not
                // release what another wrote. The earlier parts of their paused replies are dropped.
                self.sub_agent(tool_use_id, agent_path).edit(event, audience, &mut Vec::new())
            }
            own => {
                if let Event::ToolResult { tool_result, .. } = own {
                    self.nested.retain(|(call, ..)| *call != tool_result.tool_use_id);
                }
                self.own.edit(own, self.audience, &mut self.paused)
            }
        };
        passes.then_some(event)
    }

    /// The error that ended the events, with its kind and the sentence of
    /// [`explain`](super::explain) as its message.
    pub fn error(&self, error: &Error) -> Error {
        if let Some(session_id) = &self.joined {
            log_lost_turn(session_id, error);
        }
        public_error(error)
    }

    fn sub_agent(&mut self, call: &str, path: &[String]) -> &mut Agent {
        let known = self.nested.iter().position(|known| known.0 == call && known.1 == path);
        let at = known.unwrap_or_else(|| {
            self.nested.push((call.into(), path.into(), Agent::default()));
            self.nested.len() - 1
        });
        &mut self.nested[at].2
    }
}

impl Agent {
    /// Removes what is private from `event`, and returns whether the rest may pass.
    fn edit(&mut self, event: &mut Event, audience: Audience, paused: &mut Vec<Block>) -> bool {
        if let Event::MessageStop { message, .. } = event {
            *message = with_public_citations(message);
        }
        match event {
            Event::MessageStart { awaits_verdict, .. } => {
                self.is_streamed =
                    (audience.streams_ahead || !*awaits_verdict) && paused.is_empty();
                self.rejected_calls.clear();
            }
            Event::TextDelta { .. }
            | Event::ThinkingDelta { .. }
            | Event::ToolInputDelta { .. }
            | Event::ToolUse { .. } => return self.is_streamed,
            Event::Citation { citation, .. } => {
                make_public(citation);
                return self.is_streamed;
            }
            Event::MessageStop { message, is_rejected: true, .. } => {
                self.rejected_calls = message.tool_uses().map(|call| call.id.clone()).collect();
                *message = Arc::new(Message::new(Role::Assistant, []));
                paused.clear();
            }
            Event::MessageStop { message, stop_reason, .. } if !self.is_streamed => {
                let is_paused =
                    *stop_reason == StopReason::PAUSE_TURN && message.tool_uses().next().is_none();
                paused.extend(message.content.iter().cloned());
                let whole = if is_paused { Vec::new() } else { std::mem::take(paused) };
                *message = Arc::new(Message::new(Role::Assistant, whole));
            }
            Event::Retry { error, discard_partial, .. } => {
                *error = public_error(error);
                *discard_partial &= self.is_streamed;
            }
            Event::ToolResult { tool_result, .. } => {
                if !audience.is_local {
                    edit_result(tool_result);
                }
                return !self.rejected_calls.contains(&tool_result.tool_use_id);
            }
            Event::Input { source, is_public, .. } => {
                return *source == InputSource::User || *is_public;
            }
            // A hook may have put a secret in the input, which the title can quote.
            Event::ToolStart { is_rewritten, preview, .. } if !audience.is_local => {
                if let Some(preview) = preview {
                    **preview = Preview::new(preview.kind, std::mem::take(&mut preview.title));
                }
                return !*is_rewritten;
            }
            // A hook may have changed the input, for the eyes of whoever decides.
            Event::ApprovalRequest {
                user_may_decide: false,
                approval_id,
                tool_use,
                preview,
                ..
            } => {
                approval_id.clear();
                tool_use.arguments.clear();
                *preview = None;
            }
            Event::ApprovalRequest { preview, .. } if !audience.is_local => *preview = None,
            Event::ToolDeferred { user_may_answer, deferred_id, tool_use, payload, .. } => {
                **payload = Value::Null;
                if !*user_may_answer {
                    deferred_id.clear();
                    tool_use.arguments.clear();
                }
            }
            Event::MessageStop { .. }
            | Event::ToolStart { .. }
            | Event::ToolProgress { .. }
            | Event::ApprovalRequest { .. }
            | Event::Unsent { .. }
            | Event::TurnEnd { .. } => {}
            _ => return false,
        }
        true
    }
}

/// What a browser may see of one turn's stored messages, by the rules of [`Filter`]. Empty replies
/// are left out too. `stop_reason` is the turn's, or `None` if it is unfinished.
pub fn public_messages<'a>(
    messages: impl IntoIterator<Item = &'a Arc<Message>>,
    stop_reason: Option<&StopReason>,
) -> Vec<Arc<Message>> {
    let messages: History = messages.into_iter().cloned().collect();
    let rejected = messages.rejected_replies();
    let is_rejected = |at: usize| rejected.binary_search(&at).is_ok();
    let is_cut_short = stop_reason.is_none_or(|reason| *reason == StopReason::INTERRUPTED);
    let judged = if is_cut_short { paused_reply_start(&messages) } else { messages.len() };
    let public = messages.iter().take(judged).enumerate().filter_map(|(at, message)| {
        if message.tool_results().next().is_none() {
            let is_shown = message.is_public() && !message.content.is_empty() && !is_rejected(at);
            return is_shown.then(|| with_public_citations(message));
        }
        if at.checked_sub(1).is_some_and(is_rejected) {
            return None;
        }
        let results = message.tool_results().cloned().map(|mut result| {
            edit_result(&mut result);
            Block::tool_result(result)
        });
        Some(Arc::new(Message::new(Role::User, results)))
    });
    public.collect()
}

/// Where the paused reply that ends an unfinished turn begins. A final reply would have ended the turn.
fn paused_reply_start(messages: &History) -> usize {
    let is_part = |message: &&Arc<Message>| {
        message.role == Role::Assistant && message.tool_uses().next().is_none()
    };
    messages.len() - messages.iter().rev().take_while(is_part).count()
}

fn edit_result(result: &mut ToolResult) {
    if result.is_error && !result.is_public {
        result.content = vec![Block::text(if result.is_denied() { DENIED } else { FAILED })];
    } else if let Some(BlockKind::Text { text, .. }) =
        result.content.last_mut().map(|last| &mut last.kind)
    {
        // The note is a block of its own, but an event from another replica has its texts joined.
        match text.rsplit_once('\n') {
            Some((rest, line)) if line.starts_with(CHANGED_INPUT) => text.truncate(rest.len()),
            None if text.starts_with(CHANGED_INPUT) => drop(result.content.pop()),
            _ => {}
        }
    }
}

fn public_error(error: &Error) -> Error {
    refusal(error.kind(), sentence(error))
}
