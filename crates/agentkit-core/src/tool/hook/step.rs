//! What hooks see of a turn and of a call, and what they can change about one model call.

use std::{any::Any, collections::BTreeMap, path::Path, sync::Arc};

use serde_json::Value;

use super::chain::catch;
use crate::data::{
    definition::ToolDefinition, error::Error, error::Result, history::History, message::Mark,
    message::Message, message::ToolUse, options::QueryOptions, preview::Preview, usage::ModelCall,
};
use crate::tool::{Tool, context::ToolContext, scope::Scope, set::ToolSet};

/// What hooks asked for with `edit_view`.
#[derive(Default)]
pub(crate) struct ViewEdits(Vec<Box<dyn Fn(History) -> History + Send + Sync>>);

impl ViewEdits {
    pub(crate) fn apply(&self, mut messages: History) -> Result<History> {
        for edit in &self.0 {
            messages = catch("edit_view", || edit(messages))?;
            messages.check_view().map_err(|fault| {
                Error::config(format!(
                    "the messages of a hook's `edit_view` are not valid: {fault}"
                ))
            })?;
        }
        Ok(messages)
    }
}

/// The turn that a hook is called for. Clones are cheap.
#[derive(Clone, Debug)]
pub struct TurnContext {
    pub(crate) scope: Arc<Scope>,
    pub(crate) messages: History,
    pub(crate) prompt: Arc<Message>,
    pub(crate) step: u32,
    pub(crate) model: String,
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

    /// The model that the turn asks, unless a hook names another for a step.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The caller's tags.
    pub fn tags(&self) -> &BTreeMap<String, String> {
        &self.scope.tags
    }

    /// The names that were given to [`for_owner`](crate::Agent::for_owner), the outermost first.
    /// A sub-agent has its caller's.
    pub fn owners(&self) -> &[String] {
        &self.scope.owners
    }

    /// Whether any hook of the turn [hides](crate::Hook::hides_file) `file` from the model.
    pub fn hides_file(&self, tool: &str, start: &Path, file: &Path) -> bool {
        self.scope.hides_file(tool, start, file)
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

/// A call as approvers and hooks see it. The calls before it that have side effects have finished.
#[derive(Clone)]
#[non_exhaustive]
pub struct ApprovalRequest {
    /// The call. If its name or input was nearly right, this is the corrected one.
    pub tool_use: ToolUse,
    /// Its input, exactly as the tool gets it. It is `null` for a call whose arguments are not JSON.
    pub input: Value,
    /// Whether the tool is free of side effects.
    pub read_only: bool,
    /// Whether the tool [asks for](ToolDefinition::needs_approval) a person's approval of each call.
    pub needs_approval: bool,
    /// The turn's ids, tags and context values.
    pub context: ToolContext,
    pub(crate) tool: Option<Arc<dyn Tool>>,
}

debug_as!(ApprovalRequest, |call, f| f
    .debug_struct("ApprovalRequest")
    .field("tool_use", &call.tool_use)
    .field("read_only", &call.read_only)
    .field("context", &call.context)
    .finish_non_exhaustive());

impl ApprovalRequest {
    /// What the tool says that this call would do, for showing to whoever decides.
    pub async fn preview(&self) -> Option<Preview> {
        self.tool.as_ref()?.describe_call(&self.input, &self.context).await
    }

    pub(crate) fn set_input(&mut self, input: Value) {
        if input != self.input {
            (self.tool_use.arguments, self.input) = (input.to_string(), input);
        }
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
    pub(crate) view_edits: ViewEdits,
}

impl ModelStep {
    /// Adds a user message to the history, such as retrieved text. The reader gets an `input` event.
    /// It is ignored while the server has paused a reply, since no message may interrupt that.
    pub fn add_message(&mut self, message: impl Into<Message>) {
        self.messages.push(message.into().marked(Mark::Private));
    }

    /// As [`add_message`](Self::add_message), for a message that a chat's user may see too.
    pub fn add_public_message(&mut self, message: impl Into<Message>) {
        self.messages.push(message.into().marked(Mark::Public));
    }

    /// Makes no model call, and commits the turn with the stop reason `stopped`. Later requests leave
    /// out the prompt and other user messages that no model has been sent. To commit nothing, return
    /// an error from the hook.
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
        self.view_edits.0.push(Box::new(edit));
    }
}

debug_as!(ModelStep, |step, f| f
    .debug_struct("ModelStep")
    .field("options", &step.options)
    .finish_non_exhaustive());

/// The tools that the model is about to be offered; see [`Hook::tools`](super::Hook::tools).
/// It starts as the agent's own, and never holds one that `allowed_tools` leaves out.
pub struct ToolOffer {
    own: ToolSet,
    /// The offer once a hook has changed it, so that an unchanged one costs no copy.
    changed: Option<Vec<(Arc<dyn Tool>, ToolDefinition)>>,
    withheld: Vec<String>,
    options: Arc<QueryOptions>,
}

impl ToolOffer {
    pub(crate) fn new(own: ToolSet, options: Arc<QueryOptions>) -> Self {
        Self { own, changed: None, withheld: Vec::new(), options }
    }

    /// Offers one more tool. A name that is taken or not valid fails the turn with `Config`.
    pub fn add(&mut self, tool: impl Tool) {
        let definition = tool.definition();
        let tools = self.changed.get_or_insert_with(|| self.own.to_vec());
        match &self.options.allowed_tools {
            Some(allowed) if !allowed.contains(&definition.name) => {
                self.withheld.push(definition.name)
            }
            _ => tools.push((Arc::new(tool), definition)),
        }
    }

    /// Hides each tool for which `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(&ToolDefinition) -> bool) {
        let tools = self.changed.get_or_insert_with(|| self.own.to_vec());
        let hidden = tools.extract_if(.., |(_, definition)| !keep(definition));
        self.withheld.extend(hidden.map(|(_, definition)| definition.name));
    }

    /// The tools on offer so far, in the order in which they are sent.
    pub fn definitions(&self) -> impl Iterator<Item = &ToolDefinition> {
        let own = self.own.definitions().iter().filter(|_| self.changed.is_none());
        own.chain(self.changed.iter().flatten().map(|(_, definition)| definition))
    }

    pub(crate) fn finish(self) -> Result<ToolSet> {
        match self.changed {
            Some(tools) => self.own.replaced_by(tools, self.withheld),
            None => Ok(self.own),
        }
    }
}

debug_as!(ToolOffer, |offer, f| f
    .debug_list()
    .entries(offer.definitions().map(|tool| &tool.name))
    .finish());
