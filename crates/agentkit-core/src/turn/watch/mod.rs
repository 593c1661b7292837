//! Reports each turn, model call and tool call exactly once: to its span, to telemetry and to the
//! ledger. A watch that is dropped unfinished reports a cancellation.

mod spans;

use std::{sync::Arc, time::Instant};

use tracing::Span;

use super::{Input, Launch, Turn, model::Purpose};
use crate::{
    Agent, Error, ErrorKind, ModelCall, QueryOptions, Result, Telemetry, ToolContext, ToolResult,
    ToolUse, TurnSummary, Usage,
    provider::{Reply, Request, Retry},
    telemetry::{ProviderCallReport, ToolExecutionReport, TurnInfo, TurnReport},
    tool::Scope,
};

fn info(scope: &Scope) -> TurnInfo<'_> {
    let Scope { agent_id, session_id, turn_id, tags, .. } = scope;
    TurnInfo { agent_id, session_id: session_id.as_deref(), turn_id: *turn_id, tags }
}

fn tell(agent: &Agent, report: impl Fn(&dyn Telemetry)) {
    agent.0.settings.telemetry.iter().for_each(|telemetry| report(&**telemetry));
}

pub(super) struct TurnWatch {
    agent: Agent,
    scope: Arc<Scope>,
    span: Span,
    /// `None` once it has reported.
    started: Option<Instant>,
}

impl TurnWatch {
    pub(super) fn start(launch: &Launch) -> Self {
        let own = match &launch.input {
            Input::New(query) => query.options.tags.clone(),
            Input::Resume(_) => Default::default(),
        };
        let tags = launch.agent.0.settings.options.tags.clone().into_iter().chain(own).collect();
        let scope = Arc::new(launch.scope(0, &QueryOptions { tags, ..QueryOptions::new() }));
        let span = spans::turn(&launch.agent, &scope);
        Self { agent: launch.agent.clone(), scope, span, started: Some(Instant::now()) }
    }

    pub(super) fn began(&mut self, turn: &mut Turn) {
        self.scope = turn.scope.clone();
        turn.span = self.span.clone();
        spans::turn_began(turn);
    }

    pub(super) fn fail(mut self, error: Error) -> Error {
        let error = error.with_ledger(self.scope.ledger());
        self.report(Err(&error));
        error
    }

    pub(super) fn finish(mut self, result: Result<TurnSummary>) -> Result<TurnSummary> {
        match result {
            Ok(summary) => {
                self.report(Ok(&summary));
                Ok(summary)
            }
            Err(error) => Err(self.fail(error)),
        }
    }

    fn report(&mut self, result: Result<&TurnSummary, &Error>) {
        let Some(started) = self.started.take() else { return };
        let ledger = result.map_or_else(Error::ledger, |summary| &summary.ledger);
        let report = TurnReport {
            turn: info(&self.scope),
            duration: started.elapsed(),
            outcome: result.ok().map(|summary| summary.outcome),
            stop_reason: result.ok().map(|summary| &summary.stop_reason),
            usage: Usage::sum(ledger),
            ledger,
            error: result.err(),
        };
        spans::ended(&self.span, &self.agent, report.usage, report.stop_reason, report.error);
        tell(&self.agent, |telemetry| telemetry.on_turn_complete(&report));
    }
}

impl Drop for TurnWatch {
    fn drop(&mut self) {
        if self.started.is_some() {
            self.report(Err(&Error::cancelled().with_ledger(self.scope.ledger())));
        }
    }
}

pub(super) struct CallWatch {
    agent: Agent,
    scope: Arc<Scope>,
    pub(super) span: Span,
    pub(super) request: Box<Request>,
    started: Option<Instant>,
    purpose: Purpose,
    /// Of the present attempt.
    provider: String,
    model: String,
    pub(super) usage: Usage,
    pub(super) has_content: bool,
    /// Of all attempts that have ended.
    total: Usage,
}

impl CallWatch {
    pub(super) fn start(turn: &Turn, request: Box<Request>, purpose: Purpose) -> Self {
        Self {
            agent: turn.agent.clone(),
            scope: turn.scope.clone(),
            span: spans::model_call(turn, &request),
            started: Some(Instant::now()),
            purpose,
            provider: turn.provider.name.clone(),
            model: request.model.clone(),
            request,
            usage: Usage::default(),
            has_content: false,
            total: Usage::default(),
        }
    }

    pub(super) fn retry(&mut self, retry: &Retry) {
        self.charge_failed(&retry.error);
        if let Some(next) = &retry.next {
            self.provider.clone_from(&next.name);
            self.model = next.model.clone().unwrap_or_default();
        }
    }

    pub(super) fn finish(mut self, mut result: Result<Box<Reply>>) -> Result<Box<Reply>> {
        match &mut result {
            Ok(reply) => {
                if let Some(origin) = &reply.message.origin {
                    self.provider.clone_from(&origin.provider);
                    self.model.clone_from(&origin.model);
                }
                self.usage.merge(reply.usage);
                self.usage.normalize();
                reply.usage = self.usage;
                self.charge(false);
            }
            Err(error) => self.charge_failed(error),
        }
        self.report(result.as_deref());
        result
    }

    /// An attempt that the server turned away cost nothing, and gets no row.
    fn charge_failed(&mut self, error: &Error) {
        self.usage.merge(error.usage().unwrap_or_default());
        let may_be_billed =
            matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Timeout) && !error.is_unsent();
        if self.has_content || may_be_billed || self.usage != Usage::default() {
            self.charge(true);
        }
    }

    fn charge(&mut self, partial: bool) {
        let row = ModelCall::new(&self.provider, &self.model, std::mem::take(&mut self.usage));
        self.has_content = false;
        self.total.accumulate(row.usage);
        self.scope.charge(ModelCall {
            partial,
            compaction: self.purpose == Purpose::Summary,
            ..row
        });
    }

    fn report(&mut self, result: Result<&Reply, &Error>) {
        let Some(started) = self.started.take() else { return };
        let report = ProviderCallReport {
            turn: info(&self.scope),
            provider: &self.provider,
            model: &self.model,
            request: &self.request,
            duration: started.elapsed(),
            stop_reason: result.ok().map(|reply| &reply.stop_reason),
            usage: self.total,
            error: result.err(),
        };
        if let Ok(reply) = result {
            spans::replied(&self.span, &self.agent, &self.model, reply);
        }
        spans::ended(&self.span, &self.agent, report.usage, report.stop_reason, report.error);
        tell(&self.agent, |telemetry| telemetry.on_provider_call(&report));
    }
}

impl Drop for CallWatch {
    fn drop(&mut self) {
        if self.started.is_some() {
            let error = Error::cancelled();
            self.charge_failed(&error);
            self.report(Err(&error));
        }
    }
}

pub(super) struct ToolWatch {
    agent: Agent,
    context: ToolContext,
    call: ToolUse,
    pub(super) span: Span,
    started: Option<Instant>,
}

impl ToolWatch {
    pub(super) fn start(turn: &Turn, call: &ToolUse, context: &ToolContext) -> Self {
        Self {
            agent: turn.agent.clone(),
            context: context.clone(),
            call: call.clone(),
            span: spans::tool_call(turn, call),
            started: Some(Instant::now()),
        }
    }

    /// `kind` classes the result if it is an error.
    pub(super) fn finish(mut self, result: &ToolResult, kind: ErrorKind) {
        spans::tool_returned(&self.span, &self.agent, result);
        self.report(result.is_error.then(|| Error::new(kind, result.text())).as_ref());
    }

    fn report(&mut self, error: Option<&Error>) {
        let Some(started) = self.started.take() else { return };
        self.context.0.end();
        let report = ToolExecutionReport {
            turn: info(&self.context.0.scope),
            call: &self.call,
            duration: started.elapsed(),
            is_error: error.is_some(),
            error,
        };
        spans::ended(&self.span, &self.agent, Usage::default(), None, error);
        tell(&self.agent, |telemetry| telemetry.on_tool_execution(&report));
    }
}

impl Drop for ToolWatch {
    fn drop(&mut self) {
        if self.started.is_some() {
            self.context.0.cancel();
            self.report(Some(&Error::cancelled()));
        }
    }
}
