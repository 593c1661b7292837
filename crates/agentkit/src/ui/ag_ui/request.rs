//! What an AG-UI client posts, and the little of it that is believed.

use std::{any::Any, fmt};

use serde::Deserialize;
use serde_json::Map;

use super::{
    client_tools::{ClientTools, Declared},
    run::{Run, interrupt_id},
    thread::{Thread, content},
};
use crate::ui::{
    Sse, attachment,
    conversation::{Conversation, Label, turn_name},
    explain,
    failure::invalid,
    launch::{Launcher, decision},
    sse::SseEncoder,
    update::{Encoder, Update},
};
use crate::{
    Block, Decision, Error, ErrorKind, Mail, PendingTurn, QueryOptions, Result, Resume, Session,
    ToolError, Value,
};

/// The JSON body of a run, which AG-UI calls `RunAgentInput`.
///
/// Its `context`, `state` and `forwardedProps` are not read. To use them, make this a
/// `#[serde(flatten)]` field of your own struct.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
#[must_use]
pub struct Request {
    thread_id: String,
    run_id: String,
    messages: Vec<Map<String, Value>>,
    tools: Option<Vec<Declared>>,
    resume: Option<Vec<ResumeEntry>>,
    #[serde(skip)]
    launcher: Launcher,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ResumeEntry {
    interrupt_id: String,
    status: String,
    #[serde(default)]
    payload: Value,
}

impl Request {
    /// The thread's id. The client chooses it, so look it up among the user's own sessions, with
    /// [`for_owner`](crate::Agent::for_owner).
    pub fn id(&self) -> &str {
        &self.thread_id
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
    /// - A `resume` entry, or a tool message for a waiting call, resumes the suspended turn.
    /// - A run that brings nothing new goes on with a turn that failed. Otherwise it gets the stored
    ///   history as a snapshot, and the open questions. So any run is safe to repeat.
    ///
    /// A message, tool or `resume` entry that cannot be used gets a stream with `RUN_ERROR`.
    ///
    /// # Errors
    /// `TurnPending` if too many messages wait;
    /// `TurnInProgress`; `Conflict`; `Store`. [`status`](crate::ui::status) and
    /// [`explain`](crate::ui::explain) make a response of them.
    pub async fn respond(self, session: &Session) -> Result<Sse> {
        let mut refusal = Run::new(&self.thread_id, &self.run_id);
        match self.run(session).await {
            Err(error) if error.kind() == ErrorKind::InvalidRequest => {
                refusal.update(Update::Failure(&invalid(explain(&error))));
                Ok(Sse::whole(refusal.take_frames()))
            }
            other => other,
        }
    }

    async fn run(mut self, session: &Session) -> Result<Sse> {
        self.launcher.add_context(ClientTools::new(self.tools.take().unwrap_or_default())?);
        let mut conversation = Conversation::load(session).await?;
        let mut run = Run::new(&self.thread_id, &self.run_id);
        run.out.thread = Thread::new(self.messages.drain(..).map(Value::Object));
        let decided = self.decision(&conversation)?;

        if let Some(mail) = new_mail(run.out.thread.messages(), &conversation)? {
            if decided.as_ref().is_some_and(|(_, decision)| !matches!(decision, Decision::Deny(_)))
            {
                return Err(invalid("send an approval and a new message in separate runs"));
            }
            if let Some(turn) = self.launcher.accept(session, &mut conversation, &mail).await? {
                run.set_turn(turn.0.turn_id());
                let translator = conversation.translator_before(turn.0.turn_id());
                return Ok(Sse::relay(turn, translator, run));
            }
        }
        if let Some(pending) = &conversation.pending {
            run.set_turn(pending.turn_id);
            // The client has the turn so far, so these events are not sent.
            let mut earlier = Run::new(&self.thread_id, &self.run_id);
            let translator = conversation.catch_up(pending, &mut earlier);
            let mut answers = results(pending, &earlier, &mut run)?;
            let is_waiting = conversation.interrupted().is_none();
            if decided.is_some() || !run.out.answered_by_client.is_empty() || !is_waiting {
                if let Some((id, decision)) = decided {
                    answers = answers.decide(id, decision);
                }
                if !is_waiting {
                    // The client may hold the beginning of the reply that failed.
                    run.out.thread = Run::new("", "").snapshot(&conversation).out.thread;
                    run.out.push_snapshot();
                }
                let turn = self.launcher.resume(session, pending, answers).await?;
                return Ok(Sse::relay(turn, translator, run));
            }
            if pending.leased_for.is_some() {
                return Err(Error::new(ErrorKind::TurnInProgress, "a turn is running"));
            }
        }
        let mut snapshot = Run::new(&self.thread_id, &self.run_id).snapshot(&conversation);
        Ok(Sse::whole(snapshot.take_frames()))
    }

    /// The decision on the user's open approval, with its id. An entry for another changes nothing.
    fn decision(&self, conversation: &Conversation) -> Result<Option<(String, Decision)>> {
        let open = conversation.pending.as_ref().and_then(|pending| {
            let id = &pending.approval.as_ref().filter(|approval| approval.user_may_decide)?.id;
            Some((id, interrupt_id(&turn_name(pending.turn_id), id)))
        });
        let mut decided = None;
        for entry in self.resume.iter().flatten() {
            let (id, decision) = (&entry.interrupt_id, entry.decision()?);
            let turn = id.split_once(':').map(|(turn, _)| turn);
            match &open {
                Some((_, open)) if open == id && decided.is_some() => {
                    return Err(invalid(format!("the interrupt {id:?} is answered twice")));
                }
                Some((approval, open)) if open == id => {
                    decided = Some(((*approval).clone(), decision))
                }
                _ if conversation.turns.iter().any(|known| Some(&*known.name) == turn) => {}
                _ => return Err(invalid(format!("this thread has no interrupt {id:?}"))),
            }
        }
        Ok(decided)
    }
}

impl ResumeEntry {
    fn decision(&self) -> Result<Decision> {
        let payload = &self.payload;
        match (self.status.as_str(), payload["approved"].as_bool(), &payload["editedArgs"]) {
            ("cancelled", ..) => Ok(decision(false, Some("the user dismissed the question"))),
            ("resolved", Some(true), edited @ Value::Object(_)) => {
                Ok(Decision::AllowWith(edited.clone()))
            }
            ("resolved", Some(is_approved), Value::Null) => {
                Ok(decision(is_approved, payload["reason"].as_str()))
            }
            ("resolved", Some(false), _) => Ok(decision(false, payload["reason"].as_str())),
            _ => Err(invalid(
                "a resume entry must be `cancelled`, or `resolved` with a boolean `approved` and \
                 optionally an object `editedArgs` as its payload",
            )),
        }
    }
}

/// The last message, if it is the user's, and no turn has taken it or is about to.
fn new_mail(messages: &[Value], conversation: &Conversation) -> Result<Option<Mail>> {
    let is_spoken = |message: &&Value| {
        ["user", "assistant", "tool"].iter().any(|role| message["role"] == *role)
    };
    let Some(last) = messages.iter().rfind(is_spoken).filter(|last| last["role"] == "user") else {
        return Ok(None);
    };
    let id = last["id"].as_str().unwrap_or_default();
    let prompt = Label { id: id.into(), ..Label::default() }.prompt(blocks(&last["content"])?)?;
    // A snapshot joins a message's texts, which would give it another key.
    let is_same = |unread: &&Mail| {
        Label::of(&unread.message).is_some_and(|label| label.id == id)
            && content(&unread.message.content) == content(&prompt.content)
    };
    let mail = match conversation.unread.iter().find(is_same) {
        Some(_) if conversation.pending.is_some() => return Ok(None),
        Some(unread) => unread.clone(),
        None => conversation.mail(prompt),
    };
    // A message that joined a turn has an id of the server's, which begins with the turn's.
    let has_joined =
        conversation.turns.iter().any(|turn| id.starts_with(&format!("{}-", turn.name)));
    Ok((!has_joined && conversation.turn_with(&mail).is_none()).then_some(mail))
}

/// The client's results for the calls that wait for it. `earlier` knows them by the client's ids.
fn results(pending: &PendingTurn, earlier: &Run, run: &mut Run) -> Result<Resume> {
    let mut answers = Resume::new();
    let answerable = pending.deferred.iter().filter(|call| call.user_may_answer);
    for (deferred, own_call) in answerable.zip(&earlier.waiting_calls) {
        let call = match deferred.agent_path.is_empty() {
            true => Some(own_call.clone()),
            false => run.nested_call(&deferred.agent_path, &deferred.tool_use.id),
        };
        let Some((message, call)) = call.and_then(|id| run.out.thread.result_of(&id).zip(Some(id)))
        else {
            continue;
        };
        let result = match message["error"].as_str() {
            Some(why) => Err(ToolError::public(why)),
            None => Ok(blocks(&message["content"])?.into()),
        };
        answers = answers.result(&deferred.id, result);
        run.out.answered_by_client.push(call);
    }
    Ok(answers)
}

fn blocks(content: &Value) -> Result<Vec<Block>> {
    let block = |part: &Value| {
        if let Some(text) = part["text"].as_str() {
            return Ok(Block::text(text));
        }
        let (source, name) = (&part["source"], part["metadata"]["filename"].as_str());
        let (value, media_type) =
            (source["value"].as_str().unwrap_or_default(), source["mimeType"].as_str());
        match source["type"] == "data" {
            true => attachment::from_base64(value, media_type, name),
            false => attachment::read(value, media_type, name),
        }
    };
    match content {
        Value::String(text) => Ok(vec![Block::text(text)]),
        Value::Array(parts) => parts.iter().map(block).collect(),
        _ => Err(invalid("a message's `content` must be a string or a list of parts")),
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("id", &self.thread_id).finish_non_exhaustive()
    }
}
