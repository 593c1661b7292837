//! Answers a batch of calls: prepares and reviews each, runs them side by side, and records each
//! result as it comes.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tracing::Instrument;

use super::{control::EventSlot, recorder::Recorder};
use crate::data::{
    approval::Decision, approval::DeferredCall, approval::PendingApproval, approval::Wait,
    block::Block, block::BlockKind, error::Error, error::ErrorKind, error::Result,
    history::History, history::UNCHECKED_FORMAT, message::DENIED, message::ToolResult,
    message::ToolUse, preview::Preview,
};
use crate::event::Event;
use crate::output::nulls::drop_added_nulls;
use crate::state::step::{Answered, Deferred, Step, Suspended, ToolStart};
use crate::state::{
    next::Rules, next::TOOLS_ARE_OFF, open_call::OpenCall, open_call::Started,
    turn::OUTCOME_UNKNOWN, turn::TurnState,
};
use crate::telemetry::watch::{Reporter, ToolWatch};
use crate::tool::context::{Deferral, ResumedChild, ToolContext};
use crate::tool::{
    Tool, ToolError, ToolOutput, hook::step::ApprovalRequest, scope::Note, set::ToolSet,
};
use crate::util::{ids, sync::lock, text::panic_message};

pub(super) struct ToolRunner {
    reporter: Reporter,
    slot: Arc<EventSlot>,
    /// The limit for a tool that has none of its own.
    timeout: Duration,
    max_parallel: usize,
}

struct Job {
    /// The call's position in its reply.
    index: usize,
    /// The call as spans and telemetry get it, without the changes of this review.
    reported: ToolUse,
    call: ApprovalRequest,
    /// Whether a hook or a decision changed the model's input.
    input_changed: bool,
    work: Work,
}

enum Work {
    Run(Arc<dyn Tool>, Duration),
    /// Nothing runs, because the call was refused or a resume has brought its result.
    Answer(Result<ToolOutput, ToolError>),
}

impl ToolRunner {
    pub(super) fn new(
        reporter: Reporter,
        slot: Arc<EventSlot>,
        timeout: Duration,
        max_parallel: usize,
    ) -> Self {
        Self { reporter, slot, timeout, max_parallel }
    }

    /// Answers the calls at these positions, up to the first that must wait for a decision.
    pub(super) async fn run(
        &self,
        calls: Vec<usize>,
        state: &mut TurnState,
        rules: &Rules,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let mut jobs = Vec::new();
        for index in calls {
            let Some(call) = state.calls.get(index).cloned() else { continue };
            let (mut job, refusal) = self.prepare(state.replies, index, &call, rules);
            let decision = match refusal {
                _ if job.take_answers(&call) => Decision::Allow,
                Some(why) => job.refuse(why),
                None => self.review(&mut job, call, state.start.reviewed).await?,
            };
            if decision.suspends() {
                self.run_jobs(jobs, state, recorder).await?;
                require_storage(recorder, "the approver")?;
                let preview = shown_preview(&job.call, self.timeout).await?;
                let question = job.question(decision == Decision::AskUser, preview);
                return recorder.record(state, [question]).await;
            }
            jobs.push(job);
        }
        self.run_jobs(jobs, state, recorder).await
    }

    /// Passes the results that a stateless caller gave through the `after_tool` hooks. The caller
    /// keeps its own copy, so each turn that is sent them does this again.
    pub(super) async fn rewrite_given_results(
        &self,
        state: &mut TurnState,
        rules: &Rules,
    ) -> Result<()> {
        let Some(hooks) = &self.reporter.scope.hooks else { return Ok(()) };
        let is_marked = |block: &Block| {
            block.native.as_ref().is_some_and(|native| native.format == UNCHECKED_FORMAT)
        };
        let mut history = History::new();
        for mut message in state.history.iter().cloned() {
            // Results that end the history are the caller's even if `push_result` did not add them.
            let is_by_hand =
                Arc::ptr_eq(&message, &state.start.input) && !message.content.iter().any(is_marked);
            let is_given = |block: &Block| {
                matches!(block.kind, BlockKind::ToolResult { .. })
                    && (is_by_hand || is_marked(block))
            };
            if message.content.iter().any(is_given) {
                for block in
                    Arc::make_mut(&mut message).content.iter_mut().filter(|block| is_given(block))
                {
                    let BlockKind::ToolResult { tool_result } = &mut block.kind else { continue };
                    let mut calls =
                        history.last().into_iter().flat_map(|reply| reply.tool_uses()).enumerate();
                    let Some((index, call)) =
                        calls.find(|(_, call)| call.id == tool_result.tool_use_id)
                    else {
                        continue;
                    };
                    let (job, _) = self.prepare(0, index, &OpenCall::new(call.clone()), rules);
                    hooks.after_tool(&job.call, tool_result).await?;
                }
            }
            history.push(message);
        }
        state.history = history;
        Ok(())
    }

    /// The job for a call, and the reason for the model if it must not start.
    fn prepare(
        &self,
        reply: u32,
        index: usize,
        call: &OpenCall,
        rules: &Rules,
    ) -> (Job, Option<String>) {
        let (mut tool_use, input_changed) = call.settled_form();
        let found = rules.tools.resolve(&tool_use.name);
        let mut input = tool_use.input();
        if let (Some((tool, definition)), Ok(input @ Value::Object(_))) = (found, &mut input) {
            // A nearly right call gets its one meaning, which is what is judged, shown and run.
            // The history keeps what the model wrote.
            let written = input.clone();
            // A hook's input has been judged and shown as it is, and a resume must run just that.
            if !input_changed {
                tool.correct_input(input);
            }
            tool_use.name.clone_from(&definition.name);
            if *input != written {
                tool_use.arguments = input.to_string();
            }
            if definition.strict {
                drop_added_nulls(input, &definition.input_schema);
            }
        }
        let refusal = refusal(call, &tool_use, &input, rules);
        let work = match found {
            Some((tool, definition)) => {
                Work::Run(tool.clone(), definition.timeout.unwrap_or(self.timeout))
            }
            None => Work::Answer(Err(ToolError::new(unknown_tool(&tool_use, &rules.tools)))),
        };
        let call = ApprovalRequest {
            context: ToolContext::new(
                self.reporter.scope.clone(),
                reply,
                index,
                tool_use.id.clone(),
            ),
            tool_use: tool_use.clone(),
            tool: found.map(|(tool, _)| tool.clone()),
            input: input.unwrap_or_default(),
            read_only: found.is_none_or(|(_, definition)| definition.read_only),
            needs_approval: found.is_some_and(|(_, definition)| definition.needs_approval),
        };
        (Job { index, reported: tool_use, call, input_changed, work }, refusal)
    }

    /// Asks the hooks about a job, unless a resume has decided, and applies the decision to it.
    async fn review(&self, job: &mut Job, call: OpenCall, needs_review: bool) -> Result<Decision> {
        let scope = &self.reporter.scope;
        // An approver's wait is limited by `hook_timeout`, and is not the calling tool's time.
        let _pause = scope.callers_clock.as_ref().map(|clock| clock.pause());
        let may_have_run = call.has_side_effect();
        let decision =
            match (call.decision, scope.hooks.as_ref().filter(|hooks| hooks.reviews_calls)) {
                // The hooks have not seen the edited input, so they check it now.
                (Some(Decision::AllowWith(input)), Some(hooks))
                    if input.is_object() && input != job.call.input =>
                {
                    job.call.set_input(input);
                    let by_user = call.asked.is_some_and(|asked| asked.approval.user_may_decide);
                    match hooks.before_tool(&mut job.call).await? {
                        // A user's edit must not stand in for a decision that is not theirs to make.
                        Decision::Suspend if by_user => Decision::Suspend,
                        Decision::Suspend | Decision::AskUser => Decision::Allow,
                        decision => decision,
                    }
                }
                (Some(decided), _) => decided,
                (None, Some(hooks)) => hooks.before_tool(&mut job.call).await?,
                // The turn began with hooks, and this agent has none.
                (None, None) if needs_review => Decision::Suspend,
                (None, None) => Decision::Allow,
            };
        match &decision {
            Decision::Allow | Decision::Suspend | Decision::AskUser => {}
            Decision::AllowWith(input) if input.is_object() => job.call.set_input(input.clone()),
            Decision::AllowWith(_) => {
                return Ok(job.refuse(
                    "The call was not run: the approver's input is not a JSON object.".into(),
                ));
            }
            // Only the repeat of an idempotent call is denied, and its first run stands.
            Decision::Deny(_) if may_have_run => return Ok(job.refuse(OUTCOME_UNKNOWN.into())),
            Decision::Deny(reason) => return Ok(job.refuse(format!("{DENIED}{reason}"))),
        }
        job.input_changed |= job.call.tool_use.arguments != job.reported.arguments;
        Ok(decision)
    }

    async fn run_jobs(
        &self,
        jobs: Vec<Job>,
        state: &mut TurnState,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let starts: Vec<_> = jobs.iter().filter_map(Job::start).collect();
        if !starts.is_empty() {
            recorder.save(state, starts).await?;
        }
        let (mut waiting, mut running) = (jobs.into_iter(), FuturesUnordered::new());
        let mut contexts: Vec<(usize, ToolContext)> = Vec::new();
        let scope = &self.reporter.scope;
        loop {
            for job in waiting.by_ref().take(self.max_parallel - running.len()) {
                let watch = ToolWatch::start(&self.reporter, &job.reported, &job.call.context);
                let (index, span) = (job.index, watch.span.clone());
                contexts.push((index, job.call.context.clone()));
                running.push(job.run(watch).instrument(span).map(move |step| (index, step)));
            }
            let finished = tokio::select! {
                biased;
                finished = running.next() => match finished {
                    Some(finished) => Some(finished),
                    None => return Ok(()),
                },
                () = scope.notes.on_push.notified() => None,
            };
            let (index, step) = finished.unzip();
            // The calls go unpolled from here on. For a sub-agent's, the outermost turn sees to the clock.
            let own_clocks = contexts.iter().filter(|_| scope.parent.is_none());
            let pauses: Vec<_> = own_clocks.map(|(_, context)| context.0.clock.pause()).collect();
            let saved = match step {
                Some(Ok(step)) => save_end_of_call(step, state, recorder).await,
                Some(Err(error)) => Err(error),
                None => Ok(()),
            };
            // A call's last notes come before its result, and before the error that it ends the turn with.
            self.emit_notes(&contexts).await?;
            saved?;
            recorder.emit().await;
            drop(pauses);
            contexts.retain(|(other, _)| Some(*other) != index);
        }
    }

    async fn emit_notes(&self, contexts: &[(usize, ToolContext)]) -> Result<()> {
        let scope = &self.reporter.scope;
        let turn_id = scope.turn_id;
        for (index, note) in scope.notes.take() {
            let Ok(at) = contexts.binary_search_by_key(&index, |(index, _)| *index) else {
                continue;
            };
            let context = &contexts[at].1;
            let tool_use_id = context.tool_use_id().to_owned();
            let event = match note {
                Note::ChildEvent(agent_path, event) => {
                    Event::Nested { turn_id, tool_use_id, agent_path, event }
                }
                Note::Start(event) => *event,
                Note::Progress(mut text) | Note::ChildText(mut text) => {
                    if let Some(hooks) = scope.hooks.as_ref().filter(|_| !text.is_empty()) {
                        hooks.edit_progress(&mut text, context)?;
                        if text.is_empty() {
                            continue;
                        }
                    }
                    Event::ToolProgress { turn_id, tool_use_id, text }
                }
            };
            self.slot.emit(event).await;
        }
        Ok(())
    }
}

impl Job {
    /// Hands the call what a resume has brought for it, and returns whether there was anything.
    fn take_answers(&mut self, call: &OpenCall) -> bool {
        let Some(mut answers) = call.answers.as_deref().cloned() else { return false };
        if let Some(Wait::Child(_)) = call.deferred.as_ref().map(|deferred| &deferred.wait) {
            let child = ResumedChild { suspensions: call.suspensions.clone(), answers };
            *lock(&self.call.context.0.resumes) = Some(Box::new(child));
        } else {
            self.work =
                Work::Answer(answers.results.pop().map_or(Ok(().into()), |(_, result)| result));
        }
        true
    }

    /// Answers the call with `why` in place of running it. That needs no further decision.
    fn refuse(&mut self, why: String) -> Decision {
        self.call.tool_use = self.reported.clone();
        (self.work, self.input_changed) = (Work::Answer(Err(ToolError::new(why))), false);
        Decision::Allow
    }

    fn question(self, user_may_decide: bool, preview: Option<Box<Preview>>) -> Step {
        let agent_path = self.call.context.0.scope.sub_agent_path();
        let approval = PendingApproval {
            id: ids::ulid(),
            tool_use: self.call.tool_use,
            agent_path,
            user_may_decide,
            preview,
        };
        Step::Suspend(Box::new(Suspended {
            call: self.index,
            approval,
            input_changed: self.input_changed,
        }))
    }

    fn start(&self) -> Option<Step> {
        let start = ToolStart { call: self.index, read_only: self.call.read_only };
        matches!(self.work, Work::Run(..)).then_some(Step::ToolStart(start))
    }

    /// Returns a result, or a deferral. It fails for a fatal tool error and for a hook's failure.
    async fn run(self, watch: ToolWatch) -> Result<Step> {
        let Self { index, mut call, input_changed, work, .. } = self;
        let hooks = call.context.0.scope.hooks.clone();
        let note =
            input_changed.then(|| format!("[The approver changed the input to {}]", call.input));
        let mut kind = ErrorKind::Tool;
        let outcome = match work {
            Work::Answer(outcome) => outcome,
            Work::Run(tool, limit) => {
                let (scope, tool_use) = (&call.context.0.scope, call.tool_use.clone());
                let (turn_id, preview) = (scope.turn_id, shown_preview(&call, limit).await?);
                let start =
                    Event::ToolStart { turn_id, tool_use, is_rewritten: input_changed, preview };
                scope.notes.push(index, Note::Start(Box::new(start)));
                let input = if hooks.is_some() { call.input.clone() } else { call.input.take() };
                let running =
                    AssertUnwindSafe(async { tool.call(input, call.context.clone()).await });
                let ended = call.context.0.clock.timeout(limit, running.catch_unwind()).await;
                match ended {
                    Some(Ok(_)) if let Some(wait) = take_deferral(&call) => {
                        watch.defer();
                        return Ok(Step::Defer(Box::new(Deferred {
                            call: index,
                            tool_use: call.tool_use,
                            input_changed,
                            wait,
                        })));
                    }
                    Some(Ok(outcome)) => outcome,
                    Some(Err(panic)) => Err(ToolError::new(format!(
                        "The tool panicked: {}",
                        panic_message(&*panic)
                    ))),
                    None => {
                        kind = ErrorKind::Timeout;
                        call.context.0.cancelled.cancel();
                        Err(ToolError::new(format!(
                            "The call was stopped after {limit:?}, and may have had part of its \
                             effect. Try a smaller task."
                        )))
                    }
                }
            }
        };
        let fatal = outcome.as_ref().err().and_then(|failure| failure.fatal);
        let mut result = result_of(&call.tool_use, outcome);
        result.content.extend(note.map(Block::text));
        if let Some(hooks) = hooks {
            hooks.after_tool(&call, &mut result).await?;
        }
        watch.finish(&result, kind);
        match fatal {
            Some(kind) => Err(Error::new(
                kind,
                format!("the tool `{}` failed: {}", result.name, result.text()),
            )),
            None => Ok(Step::ToolResult(Box::new(Answered { call: index, result }))),
        }
    }
}

/// The call's preview as a reader may see it. A tool that panics or hangs over it has none.
async fn shown_preview(call: &ApprovalRequest, limit: Duration) -> Result<Option<Box<Preview>>> {
    let asked = tokio::time::timeout(limit, AssertUnwindSafe(call.preview()).catch_unwind());
    let Ok(Ok(Some(mut preview))) = asked.await else { return Ok(None) };
    preview.make_storable();
    if let Some(hooks) = &call.context.0.scope.hooks {
        hooks.edit_preview(&mut preview, &call.context)?;
    }
    Ok(Some(Box::new(preview)))
}

/// Why a call must not start, in words for the model.
fn refusal(
    call: &OpenCall,
    tool_use: &ToolUse,
    input: &Result<Value>,
    rules: &Rules,
) -> Option<String> {
    let tools = &rules.tools;
    // A read-only call runs again after a crash, unless its tool has gained side effects since.
    let had_effect =
        |started| started == Started::WithSideEffects || tools.has_side_effects(&tool_use.name);
    Some(match input {
        _ if call.started.is_some_and(had_effect) && !tools.is_idempotent(&tool_use.name) => {
            OUTCOME_UNKNOWN.into()
        }
        _ if rules.tools_are_off => TOOLS_ARE_OFF.into(),
        _ if tools.resolve(&tool_use.name).is_none() => unknown_tool(tool_use, tools),
        Err(fault) => {
            format!("The call was not run: {fault}. Call again with a whole JSON object.")
        }
        Ok(Value::Object(_)) => return None,
        Ok(_) => "The arguments must be a JSON object. Call again with one.".into(),
    })
}

fn unknown_tool(ToolUse { name, .. }: &ToolUse, tools: &ToolSet) -> String {
    format!("There is no tool named `{name}`. The tools are: {}.", tools.names())
}

async fn save_end_of_call(
    step: Step,
    state: &mut TurnState,
    recorder: &mut Recorder,
) -> Result<()> {
    if matches!(&step, Step::Defer(deferred) if matches!(deferred.wait, Wait::Child(_))) {
        require_storage(recorder, "a sub-agent")?;
    }
    recorder.save(state, [step]).await
}

/// A stateless turn can wait for results, which its caller adds to the history. Anything else
/// needs a session, or a calling turn that stores it.
fn require_storage(recorder: &Recorder, asker: &str) -> Result<()> {
    if recorder.can_suspend() {
        return Ok(());
    }
    let message =
        format!("{asker} suspended a stateless turn, which nothing can store; use a session");
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn take_deferral(call: &ApprovalRequest) -> Option<Wait> {
    Some(match *lock(&call.context.0.deferral).take()? {
        Deferral::Child(child) => Wait::Child(Arc::new(child)),
        Deferral::Result { payload, user_may_answer } => Wait::Result(DeferredCall {
            id: ids::ulid(),
            tool_use: call.tool_use.clone(),
            payload,
            agent_path: call.context.0.scope.sub_agent_path(),
            user_may_answer,
        }),
    })
}

fn result_of(call: &ToolUse, outcome: Result<ToolOutput, ToolError>) -> ToolResult {
    match outcome {
        Ok(ToolOutput { content, is_error }) if content.iter().all(Block::is_content) => {
            ToolResult { is_error, ..ToolResult::new(call, content) }
        }
        Ok(_) => ToolResult::error(
            call,
            "The tool returned a block that is not text, an image or a document.",
        ),
        Err(failure) => {
            ToolResult { is_public: failure.is_public, ..ToolResult::error(call, failure.message) }
        }
    }
}
