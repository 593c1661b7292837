//! What `useChat` posts, and the little of it that is believed.

use std::{any::Any, fmt};

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{answer::Answer, chunks::Chunks, whole_answer};
use crate::ui::{
    Sse, attachment,
    conversation::{Conversation, Label, turn_name},
    failure::invalid,
    launch::{Launcher, decision, keep_unfinished},
};
use crate::{
    Block, Error, ErrorKind, Message, QueryOptions, Result, Resume, Session, ToolError, Value,
};

/// The JSON body that `useChat` posts. It may hold the whole history, or only the last message.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
#[must_use]
pub struct Request {
    id: String,
    messages: Vec<UiMessage>,
    #[serde(default)]
    trigger: Trigger,
    message_id: Option<String>,
    /// Set by a page on version 7, which can take back a step. Version 6 fails on that chunk.
    #[serde(default)]
    reset_step: bool,
    #[serde(skip)]
    launcher: Launcher,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Trigger {
    #[default]
    SubmitMessage,
    RegenerateMessage,
}

#[derive(Deserialize)]
struct UiMessage {
    #[serde(default)]
    id: String,
    role: String,
    /// JSON text, since few parts are read, and a `Value` can take 30 times the room.
    #[serde(deserialize_with = "json_text")]
    parts: Vec<u8>,
}

/// A `RawValue` would do, but cannot be read inside an application's `#[serde(flatten)]` field.
fn json_text<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
    let mut out = serde_json::Serializer::new(Vec::new());
    serde_transcode::transcode(input, &mut out).map_err(serde::de::Error::custom)?;
    Ok(out.into_inner())
}

/// Enough of a part to tell whether the rest of it is needed.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PartHead {
    r#type: String,
    tool_call_id: String,
}

impl Request {
    /// The chat's id. The client chooses it, so look it up among the user's own sessions, with
    /// [`for_owner`](crate::Agent::for_owner).
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Sets the options of the turn, if this request starts one. A resumed turn keeps its own.
    pub fn options(mut self, options: QueryOptions) -> Self {
        self.launcher.options = Some(options);
        self
    }

    /// Adds a value for tools and hooks, as [`Query::context`](crate::Query::context) does.
    pub fn context(mut self, value: impl Any + Send + Sync) -> Self {
        self.launcher.add_context(value);
        self
    }

    /// Streams a reply ahead of an `after_model` hook's verdict. The user can then read one that is
    /// rejected, until it is taken back.
    pub fn stream_ahead(mut self) -> Self {
        self.launcher.streams_ahead = true;
        self
    }

    /// Does what the request asks in a detached turn, and streams the answer.
    ///
    /// - A new user message starts a turn. An unfinished turn is first kept as history. But while the
    ///   chat waits for someone else's decision or result, the message waits in the
    ///   [inbox](Session::send), and joins the turn when it goes on.
    /// - While a detached turn runs, a new message waits in the inbox too. It joins that turn or gets the
    ///   next, whose answer is then streamed. The inbox cannot keep [`options`](Self::options), so a
    ///   request that has them gets `TurnInProgress`.
    /// - A repeated message gets the answer that it has so far, and never a second one.
    /// - An edit or a regeneration [rewinds](Session::rewind) to before that message. But regenerating
    ///   a turn that failed resumes it, so that nothing that it did is done again.
    /// - A decision, or the output of a client-side tool, resumes the suspended turn.
    ///
    /// # Errors
    /// `InvalidRequest` for a message or attachment that cannot be used, or if nothing waits for
    /// the client's answers; `TurnPending` for an edit or an answer while the chat waits for someone else;
    /// `TurnInProgress`; `Conflict`; `Store`. [`status`](crate::ui::status)
    /// and [`explain`](crate::ui::explain) make a response of them.
    pub async fn respond(mut self, session: &Session) -> Result<Sse> {
        let conversation = Conversation::load(session).await?;
        // A decision on an earlier message comes with that message's id.
        let named = self.messages.iter().rposition(|message| {
            self.trigger == Trigger::SubmitMessage && Some(&message.id) == self.message_id.as_ref()
        });
        self.messages.truncate(named.map_or(usize::MAX, |at| at + 1));
        match self.messages.pop() {
            Some(last) if last.role == "user" => self.start(session, conversation, last).await,
            Some(last) if last.role == "assistant" => {
                self.resume(session, conversation, last).await
            }
            _ => Err(invalid("the last message must be the user's or the assistant's")),
        }
    }

    async fn start(
        mut self,
        session: &Session,
        mut conversation: Conversation,
        message: UiMessage,
    ) -> Result<Sse> {
        let turns = &conversation.turns;
        let position = |id: &str| turns.iter().rposition(|turn| turn.label.id == id);
        let stored = position(&message.id);
        if let Some(pending) = conversation.interrupted()
            && self.trigger == Trigger::RegenerateMessage
            && stored.is_some_and(|at| turns[at].id == Some(pending.turn_id))
        {
            let turn = self.launcher.resume(session, pending, Resume::new()).await?;
            return Ok(whole_answer(turn, &conversation, self.reset_step));
        }
        let is_edit = self.message_id.as_ref() == Some(&message.id);
        let (prompt, first_dropped) = match stored {
            Some(at) if self.trigger == Trigger::RegenerateMessage => {
                (Message::clone(&turns[at].prompt), stored)
            }
            // The edited message may have been refused, and then only those before it are stored.
            None if is_edit && self.trigger == Trigger::SubmitMessage => {
                let before = self.messages.iter().rev().find_map(|earlier| position(&earlier.id));
                (message.into_prompt()?, before.map(|at| at + 1).filter(|at| *at < turns.len()))
            }
            _ => (message.into_prompt()?, stored.filter(|_| is_edit)),
        };
        // `sendMessage()` sends the last message again, in the form of an edit.
        let is_unchanged = |at: usize| match &turns[at..] {
            [last] => {
                self.trigger == Trigger::SubmitMessage && last.prompt.content == prompt.content
            }
            _ => false,
        };
        let Some(first_dropped) = first_dropped.filter(|at| !is_unchanged(*at)) else {
            let (session, mail) = (session.clone(), conversation.mail(prompt));
            let answer = Answer { session, mail, can_reset_step: self.reset_step };
            return answer.stream(self.launcher, conversation).await;
        };
        if turns[first_dropped].id.is_none() {
            return Err(invalid("a message from before this chat began cannot be changed"));
        }
        keep_unfinished(session, &conversation).await?;
        conversation.turns.truncate(first_dropped);
        session.rewind(conversation.turns.last().and_then(|turn| turn.id).unwrap_or(0)).await?;
        let turn = self.launcher.start(session, prompt, None).await?;
        Ok(whole_answer(turn, &conversation, self.reset_step))
    }

    async fn resume(
        mut self,
        session: &Session,
        conversation: Conversation,
        message: UiMessage,
    ) -> Result<Sse> {
        let not_open = || invalid("nothing waits for this answer; it may have been given already");
        let pending = conversation.pending.as_ref().ok_or_else(not_open)?;
        let name = turn_name(pending.turn_id);
        if message.id.starts_with("turn-") && message.id != name {
            return Err(Error::new(ErrorKind::Conflict, "the answer is for another turn"));
        }
        let mut chunks = Chunks::new(name);
        chunks.can_reset_step = self.reset_step;
        let translator = conversation.catch_up(pending, &mut chunks);
        chunks.restart();

        let (mut answers, mut is_answered) = (Resume::new(), false);
        let is_asked = |call: &str| chunks.questions.iter().any(|asked| asked.call == call);
        let parts = message.parts_where(|head| is_asked(&head.tool_call_id))?;
        for question in &mut chunks.questions {
            let mut newest_first = parts.iter().rev();
            let Some(part) = newest_first.find(|part| part["toolCallId"] == question.call) else {
                continue;
            };
            let (id, approval) = (&question.id, &part["approval"]);
            answers = match (question.is_approval, part["state"].as_str()) {
                (true, Some("approval-responded")) if approval["id"] == *id => {
                    let is_approved = approval["approved"] == true;
                    answers.decide(id, decision(is_approved, approval["reason"].as_str()))
                }
                (false, Some("output-available")) if part["preliminary"] != true => {
                    let output = &part["output"];
                    let text = output.as_str().map_or_else(|| output.to_string(), Into::into);
                    answers.result(id, Ok(text.into()))
                }
                (false, Some("output-error")) => {
                    let why = part["errorText"].as_str().unwrap_or("The tool failed.");
                    answers.result(id, Err(ToolError::public(why)))
                }
                _ => continue,
            };
            (question.answer, is_answered) = (Some(part.clone()), true);
        }
        if !is_answered {
            conversation.require_no_wait_for_others()?;
            return Err(not_open());
        }
        let turn = self.launcher.resume(session, pending, answers).await?;
        Ok(Sse::relay(turn, translator, chunks))
    }
}

impl UiMessage {
    fn parts_where(&self, is_needed: impl Fn(&PartHead) -> bool) -> Result<Vec<Value>> {
        let refuse = |_| invalid("a message's `parts` must be a list of parts");
        let mut parts: Vec<&RawValue> = serde_json::from_slice(&self.parts).map_err(refuse)?;
        parts.retain(|part| is_needed(&serde_json::from_str(part.get()).unwrap_or_default()));
        parts.iter().map(|part| serde_json::from_str(part.get()).map_err(refuse)).collect()
    }

    fn into_prompt(self) -> Result<Message> {
        // Other parts, such as `data-*`, are the page's own and not meant for a model.
        let parts = self.parts_where(|head| ["text", "file"].contains(&&*head.r#type))?;
        let (mut label, mut blocks) = (Label { id: self.id, ..Label::default() }, Vec::new());
        for part in &parts {
            let field = |name: &str| part[name].as_str();
            match (field("type"), field("text")) {
                (Some("text"), Some(text)) if !text.is_empty() => blocks.push(Block::text(text)),
                (Some("file"), _) => {
                    let (url, name) = (field("url").unwrap_or_default(), field("filename"));
                    label.files.insert(blocks.len(), name.map(Into::into));
                    blocks.push(attachment::read(url, field("mediaType"), name)?);
                }
                _ => {}
            }
        }
        label.prompt(blocks)
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("id", &self.id).finish_non_exhaustive()
    }
}
