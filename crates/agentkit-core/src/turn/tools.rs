//! Answers a reply's calls: checks each, asks the approver, and runs them.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tokio::time::Instant;
use tracing::Instrument;

use super::{running::Turn, watch::ToolWatch};
use crate::data::{
    approval::Decision, approval::PendingApproval, error::Error, error::ErrorKind, error::Result,
    message::Block, message::ToolResult, message::ToolUse, options::ToolChoice,
};
use crate::event::Event;
use crate::hook::ApprovalRequest;
use crate::output::nulls::drop_added_nulls;
use crate::state::{
    step::Answered, step::Step, step::Suspended, step::ToolStart, turn_state::OUTCOME_UNKNOWN,
    turn_state::OpenCall, turn_state::Started,
};
use crate::tool::{Tool, ToolError, ToolOutput, scope::ToolContext};
use crate::util::{ids, sync::lock};

const APPROVAL_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

struct Job {
    index: usize,
    tool_use: ToolUse,
    context: ToolContext,
    /// What to run, or why nothing runs, in words for the model.
    work: Result<Work, String>,
}

struct Work {
    tool: Arc<dyn Tool>,
    input: Value,
    input_changed: bool,
    read_only: bool,
    timeout: Duration,
}

impl Turn {
    /// Answers the calls at these positions, up to the first that must wait for a decision.
    pub(super) async fn run_tools(&mut self, batch: Vec<usize>) -> Result<()> {
        let mut jobs = Vec::new();
        for index in batch {
            let Some(mut call) = self.state.calls.get(index).cloned() else { continue };
            self.correct(&mut call.tool_use);
            let Some(job) = self.review(index, &call).await else {
                self.run_jobs(jobs).await?;
                return self.ask_for_decision(index, call.tool_use).await;
            };
            jobs.push(job);
        }
        self.run_jobs(jobs).await
    }

    /// Gives a nearly right call its one meaning, which is what is then judged, shown and run.
    /// The history keeps what the model wrote.
    fn correct(&self, call: &mut ToolUse) {
        let Some((tool, definition)) = self.rules.tools.resolve(&call.name) else { return };
        call.name.clone_from(&definition.name);
        if let Ok(written @ Value::Object(_)) = call.input() {
            let mut input = written.clone();
            tool.correct_input(&mut input);
            if input != written {
                call.arguments = input.to_string();
            }
        }
    }

    /// Returns `None` if the call must wait for a decision.
    async fn review(&self, index: usize, call: &OpenCall) -> Option<Job> {
        let tool_use = call.tool_use.clone();
        let context = ToolContext::new(self.scope.clone(), tool_use.id.clone());
        let mut work = match self.check(call) {
            Ok(work) => work,
            Err(why) => return Some(Job { index, tool_use, context, work: Err(why) }),
        };
        let decision = match (&call.decision, &self.agent.settings.approver) {
            (Some(decided), _) => decided.clone(),
            (None, None) if self.reviewed => Decision::Suspend,
            (None, None) => Decision::Allow,
            (None, Some(approver)) => {
                let asked = approver(ApprovalRequest {
                    tool_use: tool_use.clone(),
                    input: work.input.clone(),
                    read_only: work.read_only,
                    context: context.clone(),
                });
                let decided = tokio::time::timeout(APPROVAL_TIMEOUT, asked).await;
                decided.unwrap_or_else(|_| Decision::Deny("no one decided within 24 hours".into()))
            }
        };
        let work = match decision {
            Decision::Suspend => return None,
            Decision::Deny(reason) => Err(format!("The call was denied: {reason}")),
            Decision::AllowWith(input) if !input.is_object() => {
                Err("The call was not run: the approver's input is not a JSON object.".into())
            }
            Decision::AllowWith(input) => {
                (work.input_changed, work.input) = (input != work.input, input);
                Ok(work)
            }
            Decision::Allow => Ok(work),
        };
        Some(Job { index, tool_use, context, work })
    }

    fn check(&self, call: &OpenCall) -> Result<Work, String> {
        let name = &call.tool_use.name;
        // A read-only call runs again after a crash, unless its tool has gained side effects since.
        let has_effect = |started| {
            started == Started::WithSideEffects || self.rules.tools.has_side_effects(name)
        };
        if call.started.is_some_and(has_effect) {
            return Err(OUTCOME_UNKNOWN.into());
        }
        // Some servers ignore `tool_choice`.
        if self.request.options.tool_choice == Some(ToolChoice::None) {
            return Err("Tools are switched off for this turn. Answer in plain words.".into());
        }
        let (tool, definition) = self.rules.tools.find(name).ok_or_else(|| {
            format!("There is no tool named `{name}`. The tools are: {}.", self.rules.tools.names())
        })?;
        let mut input = call.tool_use.input().map_err(|fault| {
            format!("The call was not run: {fault}. Call again with a whole JSON object.")
        })?;
        if !input.is_object() {
            return Err("The arguments must be a JSON object. Call again with one.".into());
        }
        if definition.strict {
            drop_added_nulls(&mut input, &definition.input_schema);
        }
        Ok(Work {
            tool: tool.clone(),
            input,
            input_changed: false,
            read_only: definition.read_only,
            timeout: definition.timeout.unwrap_or(self.agent.settings.tool_timeout),
        })
    }

    async fn ask_for_decision(&mut self, index: usize, tool_use: ToolUse) -> Result<()> {
        if self.recorder.is_none() {
            let message =
                "the approver suspended a stateless turn, which nothing can store; use a session";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let approval = PendingApproval { id: ids::ulid(), tool_use };
        self.record([Step::Suspend(Suspended { call: index, approval })]).await
    }

    async fn run_jobs(&mut self, jobs: Vec<Job>) -> Result<()> {
        let starts = jobs.iter().filter_map(|job| {
            Some(ToolStart { call: job.index, read_only: job.work.as_ref().ok()?.read_only })
        });
        let starts: Vec<ToolStart> = starts.collect();
        if starts.iter().any(|start| !start.read_only)
            && let Some(recorder) = &self.recorder
        {
            recorder.check_lease().await?;
        }
        if !starts.is_empty() {
            self.record(starts.into_iter().map(Step::ToolStart)).await?;
        }

        let (mut waiting, mut running) = (jobs.into_iter(), FuturesUnordered::new());
        loop {
            let free = self.agent.settings.max_parallel_tools - running.len();
            for job in waiting.by_ref().take(free) {
                let watch =
                    ToolWatch::start(self.reporter(), &self.span, &job.tool_use, &job.context);
                let span = watch.span.clone();
                running.push(job.run(watch).instrument(span));
            }
            let finished = tokio::select! {
                biased;
                finished = running.next() => match finished {
                    Some(finished) => Some(finished),
                    None => return Ok(()),
                },
                () = self.scope.on_progress.notified() => None,
            };
            let (answered, stalled_at) = (finished.transpose()?, Instant::now());
            if let Some(answered) = &answered {
                self.record([Step::ToolResult(Box::new(answered.clone()))]).await?;
            }
            let turn_id = self.scope.turn_id;
            let notes = std::mem::take(&mut *lock(&self.scope.progress));
            for (tool_use_id, text) in notes {
                self.slot.emit(Event::ToolProgress { turn_id, tool_use_id, text }).await;
            }
            if let Some(Answered { result, .. }) = answered {
                self.slot.emit(Event::ToolResult { turn_id, tool_result: result }).await;
            }
            *lock(&self.scope.stalled) += stalled_at.elapsed();
        }
    }
}

impl Job {
    /// Fails only for a fatal tool error.
    async fn run(self, watch: ToolWatch) -> Result<Answered> {
        let Self { index, tool_use, context, work } = self;
        let (mut note, mut kind) = (None, ErrorKind::Tool);
        let outcome = match work {
            Err(why) => Err(ToolError::new(why)),
            Ok(Work { tool, input, input_changed, timeout, .. }) => {
                note =
                    input_changed.then(|| format!("[The approver changed the input to {input}]"));
                let call = AssertUnwindSafe(async { tool.call(input, context.clone()).await });
                match context.0.scope.timeout(timeout, call.catch_unwind()).await {
                    Some(returned) => returned.unwrap_or_else(panicked).and_then(sendable),
                    None => {
                        kind = ErrorKind::Timeout;
                        context.0.cancelled.cancel();
                        Err(ToolError::new(format!(
                            "The call was stopped after {timeout:?}, and may have had part of its \
                             effect. Try a smaller task."
                        )))
                    }
                }
            }
        };
        let fatal = outcome.as_ref().err().and_then(|failure| failure.fatal);
        let mut result = match outcome {
            Ok(output) => ToolResult::new(&tool_use, output.content),
            Err(failure) => ToolResult::error(&tool_use, failure.message()),
        };
        result.content.extend(note.map(Block::text));
        watch.finish(&result, kind);
        match fatal {
            Some(kind) => Err(Error::new(
                kind,
                format!("the tool `{}` failed: {}", result.name, result.text()),
            )),
            None => Ok(Answered { call: index, result }),
        }
    }
}

fn panicked(payload: Box<dyn Any + Send>) -> Result<ToolOutput, ToolError> {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Err(ToolError::new(format!("The tool panicked: {message}")))
}

fn sendable(output: ToolOutput) -> Result<ToolOutput, ToolError> {
    match output.content.iter().all(Block::is_content) {
        true if output.is_error => Err(ToolError::new(
            output.content.iter().filter_map(Block::as_text).collect::<String>(),
        )),
        true => Ok(output),
        false => Err(ToolError::new(
            "The tool returned a block that is not text, an image or a document.",
        )),
    }
}
