//! Answers a reply's calls: checks each, asks the approver, and runs them.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tracing::Instrument;

use super::{
    Turn,
    progress::{Call, OUTCOME_UNKNOWN, Started},
    watch::ToolWatch,
};
use crate::{
    ApprovalRequest, Block, Decision, Error, ErrorKind, Event, PendingApproval, Result, StopReason,
    Tool, ToolChoice, ToolContext, ToolError, ToolOutput, ToolResult, ToolUse, ids,
    output::drop_added_nulls,
    session::format::{Answered, Step, Suspended, ToolStart},
    sync::lock,
};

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
    /// Returns the question if a call suspends the turn.
    pub(super) async fn run_tools(&mut self) -> Result<Option<PendingApproval>> {
        while let Some(batch) = self.next_batch() {
            let mut jobs = Vec::new();
            for (index, call) in batch {
                let Some(job) = self.review(index, &call).await else {
                    self.run_jobs(jobs).await?;
                    return self.suspend(index, call).await.map(Some);
                };
                jobs.push(job);
            }
            self.run_jobs(jobs).await?;
        }
        Ok(None)
    }

    /// The first open call, and if it has no side effects, its neighbours that have none.
    fn next_batch(&self) -> Option<Vec<(usize, Call)>> {
        let is_harmless = |call: &Call| {
            self.tools.find(&call.tool_use.name).is_none_or(|(_, definition)| definition.read_only)
        };
        let mut open = self.progress.calls.iter().enumerate().filter(|(_, c)| c.result.is_none());
        let first = open.next()?;
        let rest = open.take_while(|(_, call)| is_harmless(first.1) && is_harmless(call));
        Some([first].into_iter().chain(rest).map(|(index, call)| (index, call.clone())).collect())
    }

    /// `None` if the call must wait for a decision.
    async fn review(&self, index: usize, call: &Call) -> Option<Job> {
        if call.awaiting.is_some() {
            return None;
        }
        let tool_use = call.tool_use.clone();
        let context = ToolContext::new(self.scope.clone(), tool_use.id.clone());
        let mut work = match self.check(call) {
            Ok(work) => work,
            Err(why) => return Some(Job { index, tool_use, context, work: Err(why) }),
        };
        let decision = match (&call.decision, &self.agent.0.settings.approver) {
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

    fn check(&self, call: &Call) -> Result<Work, String> {
        let name = &call.tool_use.name;
        let found = self.tools.find(name);
        let still_harmless = found.is_none_or(|(_, definition)| definition.read_only);
        if call
            .started
            .is_some_and(|as_what| as_what == Started::WithSideEffects || !still_harmless)
        {
            return Err(OUTCOME_UNKNOWN.into());
        }
        // Some servers ignore the choice.
        if self.request.options.tool_choice == Some(ToolChoice::None) {
            return Err("Tools are switched off for this turn. Answer in plain words.".into());
        }
        let (tool, definition) = found.ok_or_else(|| {
            format!("There is no tool named `{name}`. The tools are: {}.", self.tools.names())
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
            timeout: definition.timeout.unwrap_or(self.agent.0.settings.tool_timeout),
        })
    }

    async fn suspend(&mut self, index: usize, call: Call) -> Result<PendingApproval> {
        if self.recorder.is_none() {
            let message =
                "the approver suspended a stateless turn, which nothing can store; use a session";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if let Some(asked_before) = call.awaiting {
            return Ok(asked_before);
        }
        let approval = PendingApproval { id: ids::ulid(), tool_use: call.tool_use };
        self.record([Step::Suspend(Suspended { call: index, approval: approval.clone() })]).await?;
        Ok(approval)
    }

    async fn run_jobs(&mut self, jobs: Vec<Job>) -> Result<()> {
        let starts = jobs.iter().filter_map(|job| {
            Some(ToolStart { call: job.index, read_only: job.work.as_ref().ok()?.read_only })
        });
        let starts: Vec<ToolStart> = starts.collect();
        if starts.iter().any(|start| !start.read_only) {
            self.prove_lease().await?;
        }
        if !starts.is_empty() {
            self.record(starts.into_iter().map(Step::ToolStart)).await?;
        }

        let (mut waiting, mut running) = (jobs.into_iter(), FuturesUnordered::new());
        loop {
            let free = self.agent.0.settings.max_parallel_tools - running.len();
            for job in waiting.by_ref().take(free) {
                let watch = ToolWatch::start(self, &job.tool_use, &job.context);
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
            let answered = finished.transpose()?;
            if let Some(answered) = &answered {
                self.record([Step::ToolResult(Box::new(answered.clone()))]).await?;
            }
            let turn_id = self.scope.turn_id;
            let notes = std::mem::take(&mut *lock(&self.scope.progress));
            for (tool_use_id, text) in notes {
                self.link.emit(Event::ToolProgress { turn_id, tool_use_id, text }).await;
            }
            if let Some(Answered { result, .. }) = answered {
                self.link.emit(Event::ToolResult { turn_id, tool_result: result }).await;
            }
        }
    }

    /// Answers the calls of a reply that did not finish, none of which may run.
    pub(super) fn refuse_unfinished_calls(&mut self, stop_reason: &StopReason) -> Vec<Event> {
        let why = if *stop_reason == StopReason::MAX_TOKENS {
            "The call was not run: the output limit cut the reply. Call again with less input."
                .into()
        } else {
            format!("The call was not run: the reply stopped with `{stop_reason}`.")
        };
        let events = self.progress.calls.iter().map(|call| {
            let context = ToolContext::new(self.scope.clone(), call.tool_use.id.clone());
            let tool_result = ToolResult::error(&call.tool_use, &why);
            ToolWatch::start(self, &call.tool_use, &context).finish(&tool_result, ErrorKind::Tool);
            Event::ToolResult { turn_id: self.scope.turn_id, tool_result }
        });
        let events = events.collect();
        self.progress.refuse_calls(|_| why.clone());
        events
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
                match tokio::time::timeout(timeout, call.catch_unwind()).await {
                    Ok(returned) => returned.unwrap_or_else(panicked).and_then(sendable),
                    Err(_) => {
                        kind = ErrorKind::Timeout;
                        context.0.cancel();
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
        true => Ok(output),
        false => Err(ToolError::new(
            "The tool returned a block that is not text, an image or a document.",
        )),
    }
}
