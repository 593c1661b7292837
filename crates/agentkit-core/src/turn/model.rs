//! Gets the model's next reply: steering, `before_model`, the view, the call, its recoveries and
//! `after_model`, in that order.

use std::{borrow::Cow, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use tracing::Instrument;

use super::{control::EventSlot, offers::Offers, recorder::Recorder};
use crate::context::{
    manager::ContextCache, manager::ContextManager, manager::Recovery, manager::Source,
    summarize::Model, window_filled,
};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, message::Message,
    message::Role, message::StopReason, message::ToolResult, options::QueryOptions,
    options::ToolChoice,
};
use crate::event::Event;
use crate::provider::{Provider, ProviderEvent, ProviderInfo, Reply, Request};
use crate::state::{
    next::Rules, step::Added, step::Answered, step::Empty, step::Replied, step::Step,
    turn::OUTCOME_UNKNOWN, turn::TurnState,
};
use crate::telemetry::watch::{CallWatch, Purpose, Reporter, ToolWatch};
use crate::tool::hook::{
    chain::Hooks, step::ModelStep, step::ToolOffer, step::TurnContext, step::ViewEdits,
};
use crate::tool::{context::ToolContext, set::ToolSet};
use crate::util::sync::lock;

pub(super) struct ModelCaller {
    client: Client,
    context: ContextManager,
    hooked: Option<Box<Hooked>>,
    /// Whether a reply has been asked for and is not recorded yet.
    is_streaming: bool,
    /// Whether a reply that the window cut stands if no room can be made, as it does with no policy.
    keeps_cut_reply: bool,
}

/// Makes single calls: their deltas go to the reader, and their usage to the ledger.
pub(super) struct Client {
    pub(super) provider: Arc<dyn Provider>,
    pub(super) info: ProviderInfo,
    /// This step's request, without its messages.
    pub(super) request: Request,
    pub(super) reporter: Reporter,
    pub(super) slot: Arc<EventSlot>,
    pub(super) cache: Arc<ContextCache>,
}

/// What only a turn with hooks needs.
struct Hooked {
    hooks: Arc<Hooks>,
    /// The request and the tools before any hook has changed them. Each step starts from these.
    request: Request,
    tools: ToolSet,
    view_edits: ViewEdits,
    /// `None` if no hook can add a tool.
    offers: Option<Offers>,
}

/// What has been tried to get one reply.
#[derive(Default)]
struct Retries {
    view: Recovery,
    discarded_replies: u32,
}

impl ModelCaller {
    pub(super) fn new(
        client: Client,
        context: ContextManager,
        tools: &ToolSet,
        keeps_cut_reply: bool,
    ) -> Self {
        let hooked = client.reporter.scope.hooks.clone().map(|hooks| {
            let (request, tools) = (client.request.clone(), tools.clone());
            let offers = request.added_tools.is_some().then(Offers::default);
            Box::new(Hooked { hooks, request, tools, view_edits: ViewEdits::default(), offers })
        });
        Self { client, context, hooked, is_streaming: false, keeps_cut_reply }
    }

    /// Whether a reply is streaming whose text no hook has to judge.
    pub(super) fn may_keep_partial_text(&self) -> bool {
        self.is_streaming && !self.awaits_verdict()
    }

    fn awaits_verdict(&self) -> bool {
        self.hooked.as_ref().is_some_and(|hooked| hooked.hooks.judges_replies)
    }

    /// Records the next reply. It returns without one if a hook stops the turn, or if the step must
    /// be prepared again.
    // Every open stream pays for the size of this future, so all but the model call is boxed.
    pub(super) async fn reply(
        &mut self,
        state: &mut TurnState,
        rules: &mut Rules,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let Some(mut request) = Box::pin(self.prepare(state, rules, recorder)).await? else {
            return Ok(());
        };
        let mut retries: Option<Box<Retries>> = None;
        let reply = loop {
            let sent = request.messages.clone();
            let with_citations = |mut reply: Box<Reply>| {
                reply.message.resolve_citations(&sent);
                reply
            };
            let (error, cut) =
                match self.client.call(request, Purpose::Reply).await.map(with_citations) {
                    Ok(reply) if self.is_overflow(&reply) => (window_filled(), Some(reply)),
                    Ok(reply) => break reply,
                    Err(error) => (error, None),
                };
            let tried = retries.get_or_insert_default();
            let next = Box::pin(self.recover(sent, error, tried, state, rules, recorder)).await;
            request = match (next, cut.filter(|_| self.keeps_cut_reply)) {
                (Err(error), Some(reply)) if error.kind() == ErrorKind::ContextOverflow => {
                    retries = None;
                    break reply;
                }
                (next, _) => next?,
            };
        };
        if let Some(tried) = retries {
            self.context.recovered(&self.client, &tried.view);
        }
        Box::pin(self.judge(*reply, state, rules, recorder)).await
    }

    /// The step's first request.
    async fn prepare(
        &mut self,
        state: &mut TurnState,
        rules: &mut Rules,
        recorder: &mut Recorder,
    ) -> Result<Option<Box<Request>>> {
        self.reset_request(state);
        // No message may come between the parts of a paused reply.
        let is_paused = state.paused_reply().next().is_some();
        let mail = if is_paused { Vec::new() } else { recorder.mail(state, false).await };
        if !mail.is_empty() {
            recorder.record(state, mail).await?;
        }
        while let Some(steered) = self.take_steering(is_paused) {
            recorder.record(state, inputs(steered, false)).await?;
        }
        if let Some(hooked) = &self.hooked {
            let mut step =
                ModelStep { options: self.client.request.options.clone(), ..ModelStep::default() };
            let takes_messages = !is_paused && !state.has_hook_input;
            let added = hooked
                .hooks
                .before_model(&mut step, self.turn_context(state), takes_messages)
                .await?;
            if !added.is_empty() {
                recorder.record(state, inputs(added, true)).await?;
            }
            if step.is_stopped {
                state.stop_for_hook();
                return Ok(None);
            }
            self.offer_tools(state, rules).await?;
            self.change_request(step, rules)?;
        }
        let edit = |messages| edited(&self.hooked, messages);
        let messages = self.context.messages(source(state, &self.client, &edit)).await;
        let has_summarized = self.record_summary(state, recorder).await?;
        let messages = messages?;
        // A summary takes long, and a message that has come meanwhile is due before this call.
        if has_summarized
            && (!recorder.mail(state, false).await.is_empty()
                || lock(&self.client.slot.inbox).has_steering())
        {
            return Ok(None);
        }
        self.is_streaming = true;
        let (turn_id, awaits_verdict) = (self.client.turn_id(), self.awaits_verdict());
        self.client.slot.emit(Event::MessageStart { turn_id, awaits_verdict }).await;
        Ok(Some(self.request_with(messages, state)))
    }

    fn request_with(&mut self, messages: History, state: &TurnState) -> Box<Request> {
        let mut request = Box::new(self.client.request.clone());
        let offers = self.hooked.as_mut().and_then(|hooked| hooked.offers.as_mut());
        request.added_tools =
            offers.map(|offers| offers.added(&state.history, &request.tools, messages.len()));
        // A call's result extends the request, and a caller who has gone on once may do so again.
        let may_call =
            !request.tools.is_empty() && request.options.tool_choice != Some(ToolChoice::None);
        request.is_one_off &= !may_call && messages.iter().all(|sent| sent.role == Role::User);
        request.messages = messages;
        self.context.complete(request)
    }

    fn reset_request(&mut self, state: &TurnState) {
        let request = &mut self.client.request;
        if let Some(hooked) = &self.hooked {
            *request = hooked.request.clone();
        }
        let forces =
            matches!(request.options.tool_choice, Some(ToolChoice::Required | ToolChoice::Tool(_)));
        // A model that is forced again after each result could never answer.
        if forces && (state.replies > 0 || state.is_continuation()) {
            Arc::make_mut(&mut request.options).tool_choice = None;
        }
    }

    fn take_steering(&self, is_paused: bool) -> Option<Vec<Arc<Message>>> {
        let steered = (!is_paused).then(|| lock(&self.client.slot.inbox).take_steering());
        steered.filter(|steered| !steered.is_empty())
    }

    /// Asks the hooks which tools the latest model call is offered.
    pub(super) async fn offer_tools(&mut self, state: &TurnState, rules: &mut Rules) -> Result<()> {
        let Some(hooked) = &self.hooked else { return Ok(()) };
        let mut turn = self.turn_context(state);
        if !state.calls.is_empty() {
            // The turn was resumed, and the offer must be the one that its open reply had.
            (turn.messages, turn.step) =
                (turn.messages.first(turn.messages.len() - 1), turn.step - 1);
        }
        let mut offer = ToolOffer::new(hooked.tools.clone(), hooked.request.options.clone());
        hooked.hooks.tools(&mut offer, &turn).await?;
        rules.tools = offer.finish()?;
        self.client.request.tools = rules.tools.definitions().clone();
        Ok(())
    }

    fn change_request(&mut self, step: ModelStep, rules: &mut Rules) -> Result<()> {
        let ModelStep { options, instructions, view_edits, .. } = step;
        let Client { provider, info, request, .. } = &mut self.client;
        if !Arc::ptr_eq(&options, &request.options) {
            check_changed_options(&options, &request.options)?;
        }
        rules.tools.check_choice(&options)?;
        rules.tools_are_off = options.tool_choice == Some(ToolChoice::None);
        if let Some(model) = &options.model {
            request.model.clone_from(model);
        }
        if info.model.as_ref() != Some(&request.model) {
            *info = provider.describe(Some(&request.model));
        }
        request.options = options;
        if !instructions.is_empty() {
            let own = request.instructions.as_deref().map(str::to_owned);
            let parts: Vec<String> = own.into_iter().chain(instructions).collect();
            request.instructions = Some(parts.join("\n\n").into());
        }
        if let Some(hooked) = &mut self.hooked {
            hooked.view_edits = view_edits;
        }
        Ok(())
    }

    /// Records the summary that the latest view needed, and returns whether there was one.
    async fn record_summary(
        &mut self,
        state: &mut TurnState,
        recorder: &mut Recorder,
    ) -> Result<bool> {
        let Some(summary) = self.context.take_new_summary() else { return Ok(false) };
        recorder.record(state, [Step::Compaction(summary)]).await.map(|()| true)
    }

    /// Whether the window's end cut the reply, and a policy could make room for the rest.
    fn is_overflow(&self, reply: &Reply) -> bool {
        reply.stop_reason == StopReason::CONTEXT_WINDOW_EXCEEDED
            && self.context.has_policy(&self.client)
    }

    /// The request to send after `sent` failed with `error`, or that error if nothing can help.
    async fn recover(
        &mut self,
        sent: History,
        error: Error,
        tried: &mut Retries,
        state: &mut TurnState,
        rules: &Rules,
        recorder: &mut Recorder,
    ) -> Result<Box<Request>> {
        let messages = match error.kind() {
            // The server gave up on a reply that it could not hold to a schema or a call's form.
            ErrorKind::InvalidOutput if error.is_retryable() => {
                tried.discarded_replies += 1;
                (tried.discarded_replies <= rules.output_retries).then_some(sent)
            }
            ErrorKind::Refused => {
                record_refusal(state, recorder).await;
                None
            }
            _ => {
                let edit = |messages| edited(&self.hooked, messages);
                let source = source(state, &self.client, &edit);
                let messages = self.context.recover(source, &sent, &error, &mut tried.view).await;
                self.record_summary(state, recorder).await?;
                messages?
            }
        };
        let Some(messages) = messages else { return Err(error) };
        let (turn_id, delay) = (self.client.turn_id(), Duration::ZERO);
        self.client.slot.emit(Event::Retry { turn_id, delay, discard_partial: true, error }).await;
        Ok(self.request_with(messages, state))
    }

    /// Asks the hooks about a reply, and records it with their verdict.
    async fn judge(
        &mut self,
        mut reply: Reply,
        state: &mut TurnState,
        rules: &Rules,
        recorder: &mut Recorder,
    ) -> Result<()> {
        for citation in reply.message.citations() {
            self.client
                .slot
                .emit(Event::Citation { turn_id: self.client.turn_id(), citation })
                .await;
        }
        if reply.stop_reason == StopReason::REFUSAL {
            reply.message.mark_as_refusal();
            // With typed output a refusal fails the turn, and the reply is not recorded.
            if self.client.request.output.is_some() {
                record_refusal(state, recorder).await;
            }
        }
        let offers = self.hooked.as_ref().and_then(|hooked| hooked.offers.as_ref());
        reply.message.offered_tools =
            offers.and_then(|offers| offers.change(&self.client.request.tools));
        let feedback = self.feedback_on(&reply, state).await?;
        let Reply { message, stop_reason, usage, is_replayed, .. } = reply;
        let reply = Replied {
            message: Arc::new(message),
            stop_reason,
            usage: Box::new(usage),
            is_rejected: false,
        };
        let mut steps = match state.steps_for(&reply, feedback.as_deref(), rules) {
            Ok(steps) => steps,
            Err(error) => {
                self.is_streaming = false;
                recorder.emit_rejected(reply).await;
                return Err(error);
            }
        };
        if steps.len() == 1 {
            steps.extend(self.answers_to(&reply.message, is_replayed, state, rules)?);
        }
        self.report_unrun_calls(&reply, &steps);
        let is_sent_back = matches!(steps.last(), Some(Step::Prompt(_)));
        if reply.is_final() && !is_sent_back && state.may_go_on_after(&reply, rules) {
            let mail = recorder.mail(state, true).await;
            steps.extend(if mail.is_empty() {
                inputs(lock(&self.client.slot.inbox).take_or_close(), false)
            } else {
                mail
            });
        }
        self.is_streaming = false;
        recorder.record(state, steps).await
    }

    /// The results that are stored with their reply: those of the view's own calls, since a resume
    /// would lack the hooks' edits, and those of a replayed reply's calls, which may have run.
    fn answers_to(
        &self,
        reply: &Message,
        is_replayed: bool,
        state: &TurnState,
        rules: &Rules,
    ) -> Result<Vec<Step>> {
        let edit = |messages| edited(&self.hooked, messages);
        let mut answers = self.context.answers(reply, source(state, &self.client, &edit))?;
        for (index, call) in reply.tool_uses().enumerate().filter(|_| is_replayed) {
            if rules.tools.has_side_effects(&call.name)
                && answers.iter().all(|(at, _)| *at != index)
            {
                answers.push((index, ToolResult::error(call, OUTCOME_UNKNOWN)));
            }
        }
        let step = |(call, result)| Step::ToolResult(Box::new(Answered { call, result }));
        Ok(answers.into_iter().map(step).collect())
    }

    /// The hooks see a reply that the server paused once, with all its parts.
    async fn feedback_on(&self, reply: &Reply, state: &TurnState) -> Result<Option<String>> {
        let Some(hooked) = &self.hooked else { return Ok(None) };
        if reply.stop_reason == StopReason::PAUSE_TURN && reply.message.tool_uses().next().is_none()
        {
            return Ok(None);
        }
        let mut whole = Cow::Borrowed(reply);
        for earlier in state.paused_reply() {
            whole.to_mut().message.content.splice(..0, earlier.content.iter().cloned());
        }
        hooked.hooks.after_model(&whole, &self.turn_context(state)).await
    }

    /// Telemetry hears of every call, also of one that is answered together with its reply.
    fn report_unrun_calls(&self, reply: &Replied, steps: &[Step]) {
        let reporter = &self.client.reporter;
        let calls: Vec<_> = reply.message.tool_uses().collect();
        for step in steps {
            if let Step::ToolResult(answered) = step
                && let Some(call) = calls.get(answered.call)
            {
                let context =
                    ToolContext::new(reporter.scope.clone(), 0, answered.call, call.id.clone());
                ToolWatch::start(reporter, call, &context)
                    .finish(&answered.result, ErrorKind::Tool);
            }
        }
    }

    fn turn_context(&self, state: &TurnState) -> TurnContext {
        let earlier_prompt = || state.history.iter().rfind(|message| message.is_prompt());
        let prompt = state.is_continuation().then(earlier_prompt).flatten();
        TurnContext {
            scope: self.client.reporter.scope.clone(),
            messages: state.history.clone(),
            prompt: prompt.unwrap_or(&state.start.input).clone(),
            step: state.replies,
            model: self.client.request.model.clone(),
            hidden_messages: state.summarized_messages().max(self.context.hidden_messages()),
        }
    }
}

impl Client {
    fn turn_id(&self) -> u64 {
        self.reporter.scope.turn_id
    }

    async fn call(&self, request: Box<Request>, purpose: Purpose) -> Result<Box<Reply>> {
        let mut watch = CallWatch::start(&self.reporter, &self.info, request, purpose);
        let span = watch.span.clone();
        let result = self.relay(&mut watch, purpose).instrument(span).await;
        if let (Ok(reply), Purpose::Reply) = (&result, purpose) {
            watch.cache_miss = self.cache.answered(&watch.request, &reply.usage, &self.info);
        }
        watch.finish(result)
    }

    async fn relay(&self, watch: &mut CallWatch, purpose: Purpose) -> Result<Box<Reply>> {
        let mut events = self.provider.generate(Request::clone(&watch.request));
        // With these at hand, a delta touches no memory of the turn, which has left the CPU's cache.
        let (slot, turn_id) = (&*self.slot, self.turn_id());
        loop {
            // No event is kept across the wait, or each open stream would hold the room for one.
            let emitted = match events.next().await {
                Some(Ok(ProviderEvent::Done(reply))) => return Ok(reply),
                Some(Ok(event)) => for_reader(event, turn_id, watch)
                    .filter(|_| purpose == Purpose::Reply)
                    .map(|event| slot.emit(event)),
                Some(Err(error)) => return Err(error),
                None => {
                    let message = "incomplete stream: the provider's events ended without a reply";
                    return Err(Error::new(ErrorKind::Transport, message));
                }
            };
            if let Some(emitted) = emitted {
                emitted.await;
            }
        }
    }
}

impl Model for Client {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn request(&self) -> &Request {
        &self.request
    }

    fn call_aside(&self, request: Box<Request>) -> BoxFuture<'_, Result<Box<Reply>>> {
        self.call(request, Purpose::Summary).boxed()
    }
}

/// Notes `event` on the watch, and returns what the reader should see of it.
#[inline]
fn for_reader(event: ProviderEvent, turn_id: u64, watch: &mut CallWatch) -> Option<Event> {
    let had_content = watch.has_content;
    watch.has_content |= event.delta_len().is_some();
    Some(match event {
        ProviderEvent::TextDelta(text) => Event::TextDelta { turn_id, text },
        ProviderEvent::ThinkingDelta(text) => Event::ThinkingDelta { turn_id, text },
        ProviderEvent::ToolInputDelta(delta) => {
            let (tool_use_id, name, text) = (delta.id, delta.name, delta.text);
            Event::ToolInputDelta { turn_id, tool_use_id, name, text }
        }
        ProviderEvent::Retry(retry) => {
            watch.retry(&retry);
            let (delay, error) = (retry.delay, retry.error);
            Event::Retry { turn_id, delay, discard_partial: had_content, error }
        }
        ProviderEvent::Usage(usage) => {
            watch.count(*usage);
            return None;
        }
        ProviderEvent::Done(_) => return None,
    })
}

fn inputs(messages: Vec<Arc<Message>>, from_hook: bool) -> Vec<Step> {
    messages
        .into_iter()
        .map(|message| Step::Input(Added { message, from_hook, mail: None }))
        .collect()
}

fn source<'a>(
    state: &'a TurnState,
    model: &'a Client,
    edit: &'a (dyn Fn(History) -> Result<History> + Sync),
) -> Source<'a> {
    Source { history: &state.history, summary: state.summary.as_ref(), model, edit }
}

fn edited(hooked: &Option<Box<Hooked>>, messages: History) -> Result<History> {
    hooked.iter().try_fold(messages, |messages, hooked| hooked.view_edits.apply(messages))
}

/// Notes in the journal why the turn fails, so that it counts as refused if it is kept.
async fn record_refusal(state: &mut TurnState, recorder: &mut Recorder) {
    // The refusal is the error to report, even if the store fails too.
    let _ = recorder.save(state, [Step::Refused(Empty {})]).await;
}

fn check_changed_options(changed: &QueryOptions, before: &QueryOptions) -> Result<()> {
    let loops_own = |options: &QueryOptions| {
        (
            options.history.len(),
            options.allowed_tools.clone(),
            options.max_turns,
            options.output_retries,
        )
    };
    if loops_own(changed) != loops_own(before) {
        return Err(Error::config(
            "a hook changed `history`, `allowed_tools`, `max_turns` or `output_retries`, which are \
             fixed for a turn; use `edit_view` for messages, and `Hook::tools` for tools",
        ));
    }
    changed.check()
}
