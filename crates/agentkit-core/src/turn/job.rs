//! Runs one call that has been reviewed, and makes a step of how it ended.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;

use super::{time_limit, watch::ToolWatch};
use crate::data::{
    approval::DeferredCall, approval::Wait, error::Error, error::ErrorKind, error::Result,
    message::Block, message::ToolResult, message::ToolUse,
};
use crate::hook::{call::ApprovalRequest, chain::Hooks};
use crate::state::{step::Answered, step::Deferred, step::Step};
use crate::tool::{Tool, ToolError, ToolOutput, context::Deferral};
use crate::util::{ids, sync::lock, text::panic_message};

pub(super) struct Job {
    /// The call's position in its reply.
    pub(super) index: usize,
    /// The call as spans and telemetry get it, without the changes of this review.
    pub(super) reported: ToolUse,
    pub(super) call: ApprovalRequest,
    /// Whether a hook or a decision changed the model's input.
    pub(super) input_changed: bool,
    pub(super) work: Work,
}

pub(super) enum Work {
    Run(Arc<dyn Tool>, Duration),
    /// Nothing runs, because the call was refused or a resume has brought its result.
    Answer(Result<ToolOutput, ToolError>),
}

impl Job {
    pub(super) fn refused(self, why: String) -> Self {
        let call = ApprovalRequest { tool_use: self.reported.clone(), ..self.call };
        Self { work: Work::Answer(Err(ToolError::new(why))), input_changed: false, call, ..self }
    }

    /// Returns a result, or a deferral. It fails for a fatal tool error and for a hook's failure.
    pub(super) async fn run(self, watch: ToolWatch) -> Result<Step> {
        let Self { index, mut call, input_changed, work, .. } = self;
        let scope = call.context.0.scope.clone();
        let hooks = Hooks::of(&scope);
        let note =
            input_changed.then(|| format!("[The approver changed the input to {}]", call.input));
        let mut kind = ErrorKind::Tool;
        let outcome = match work {
            Work::Answer(outcome) => outcome,
            Work::Run(tool, limit) => {
                let input = if hooks.is_some() { call.input.clone() } else { call.input.take() };
                let running =
                    AssertUnwindSafe(async { tool.call(input, call.context.clone()).await });
                match time_limit::run(&scope, limit, running.catch_unwind()).await {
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

fn take_deferral(call: &ApprovalRequest) -> Option<Wait> {
    Some(match *lock(&call.context.0.deferral).take()? {
        Deferral::Child(child) => Wait::Child(child),
        Deferral::Payload(payload) => Wait::Result(DeferredCall {
            id: ids::ulid(),
            tool_use: call.tool_use.clone(),
            payload,
            agent_path: call.context.0.scope.sub_agent_path(),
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
        Err(failure) => ToolResult::error(call, failure.message()),
    }
}
