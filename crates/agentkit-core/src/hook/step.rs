//! What hooks see of a turn, and what they can change about one model call.

use std::{any::Any, collections::BTreeMap, sync::Arc};

use crate::data::{history::History, message::Message, options::QueryOptions, usage::ModelCall};
use crate::tool::scope::Scope;

pub(crate) type ViewEdit = Box<dyn Fn(History) -> History + Send + Sync>;

/// The turn that a hook is called for. Clones are cheap.
#[derive(Clone, Debug)]
pub struct TurnContext {
    pub(crate) scope: Arc<Scope>,
    pub(crate) messages: History,
    pub(crate) prompt: Arc<Message>,
    pub(crate) step: u32,
    pub(crate) hidden_messages: usize,
}

impl TurnContext {
    /// The agent's id.
    pub fn agent_id(&self) -> &str {
        &self.scope.agent_id
    }

    /// The session's id, if the turn, or the turn that runs it as a tool, has a session.
    pub fn session_id(&self) -> Option<&str> {
        self.scope.session_id.as_deref()
    }

    /// The turn's number.
    pub fn turn_id(&self) -> u64 {
        self.scope.turn_id
    }

    /// The caller's tags.
    pub fn tags(&self) -> &BTreeMap<String, String> {
        &self.scope.tags
    }

    /// The value of this type that the caller gave to [`Query::context`](crate::Query::context).
    pub fn get<T: Any + Send + Sync>(&self) -> Option<&T> {
        self.scope.extensions.get()
    }

    /// The message that began the turn.
    pub fn prompt(&self) -> &Message {
        &self.prompt
    }

    /// How many replies the turn has had, so 0 for its first model call.
    pub fn step(&self) -> u32 {
        self.step
    }

    /// The whole history so far, earlier turns included, whatever compaction shows the model.
    pub fn messages(&self) -> &History {
        &self.messages
    }

    /// How many of the oldest [`messages`](Self::messages) the model may no longer see, after a
    /// summary, a truncator's cut or a refused turn. It sees every later one. The count is that of the
    /// latest request, so a turn's first step knows only of a summary.
    pub fn hidden_messages(&self) -> usize {
        self.hidden_messages
    }

    /// Adds a model call that the hook made itself to the turn's ledger and usage.
    pub fn report_usage(&self, call: ModelCall) {
        self.scope.charge(call);
    }
}

/// The next model call, as [`Hook::before_model`](super::Hook::before_model) can change it.
///
/// Added messages and a stop are stored. The other changes hold for this one request, and may cost
/// the prompt cache.
#[derive(Default)]
pub struct ModelStep {
    pub(crate) messages: Vec<Message>,
    pub(crate) is_stopped: bool,
    pub(crate) options: Arc<QueryOptions>,
    pub(crate) instructions: Vec<String>,
    pub(crate) view_edits: Vec<ViewEdit>,
}

impl ModelStep {
    /// Adds a user message to the history, such as retrieved text. The reader gets an `input` event.
    /// It is ignored while the server has paused a reply, since no message may interrupt that.
    pub fn add_message(&mut self, message: impl Into<Message>) {
        self.messages.push(message.into());
    }

    /// Makes no model call, and commits the turn with the stop reason `stopped`. To commit nothing,
    /// return an error from the hook.
    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// The options of this request, such as its `model`. The loop's own (`history`,
    /// `allowed_tools`, `max_turns` and `output_retries`) are fixed, and changing one is an error.
    pub fn options_mut(&mut self) -> &mut QueryOptions {
        Arc::make_mut(&mut self.options)
    }

    /// Appends text to the instructions of this request.
    pub fn add_instructions(&mut self, text: impl Into<String>) {
        self.instructions.push(text.into());
    }

    /// Changes the messages of this request, never the stored history. `edit` runs for each attempt,
    /// after compaction and before the truncator. It must keep each call with its result, or the
    /// turn fails with `Config`.
    pub fn edit_view(&mut self, edit: impl Fn(History) -> History + Send + Sync + 'static) {
        self.view_edits.push(Box::new(edit));
    }
}

debug_as!(ModelStep, |step, f| f
    .debug_struct("ModelStep")
    .field("options", &step.options)
    .finish_non_exhaustive());
