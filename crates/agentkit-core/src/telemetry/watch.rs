//! Reports each turn, model call and tool call exactly once: to its span, to telemetry and to the
//! ledger. A watch that is dropped unfinished reports a cancellation.

use std::{sync::Arc, time::Instant};

use tracing::Span;

use super::{ProviderCallReport, Telemetry, ToolExecutionReport, TurnInfo, TurnReport, spans};
use crate::context::cache_miss::CacheMiss;
use crate::data::summary::{Outcome, TurnSummary};
use crate::data::{
    billing::Attempt, error::Error, error::ErrorKind, error::Result, history::History,
    message::StopReason, message::ToolResult, message::ToolUse, usage::ModelCall, usage::Usage,
};
use crate::provider::{ProviderInfo, Reply, Request, Retry};
use crate::tool::{context::ToolContext, scope::Scope};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Reply,
    /// A summary for compaction. The reader sees none of its events.
    Summary,
}

/// Who hears of an agent's turns.
#[derive(Clone, Default)]
pub(crate) struct Listeners {
    pub(crate) telemetry: Vec<Arc<dyn Telemetry>>,
    pub(crate) trace_content: bool,
}

/// Starts the watches of one turn.
#[derive(Clone)]
pub(crate) struct Reporter {
    listeners: Arc<Listeners>,
    pub(crate) scope: Arc<Scope>,
    turn_span: Span,
}

impl Reporter {
    fn turn_info(&self) -> TurnInfo<'_> {
        let Scope { agent_id, session_id, turn_id, tags, .. } = &*self.scope;
        TurnInfo { agent_id, session_id: session_id.as_deref(), turn_id: *turn_id, tags }
    }

    fn tell(&self, report: impl Fn(&dyn Telemetry)) {
        self.listeners.telemetry.iter().for_each(|telemetry| report(&**telemetry));
    }

    fn end(&self, span: &Span, usage: Usage, reason: Option<&StopReason>, error: Option<&Error>) {
        spans::ended(span, self.traces_content(), usage, reason, error);
    }

    fn traces_content(&self) -> bool {
        self.listeners.trace_content
    }
}

pub(crate) struct TurnWatch {
    reporter: Reporter,
    /// How many ledger rows were reported before the turn was resumed.
    reported_rows: usize,
    /// When the turn started. Every watch takes this out when it reports, so it reports once.
    started: Option<Instant>,
}

impl TurnWatch {
    pub(crate) fn start(listeners: Arc<Listeners>, scope: Scope) -> Self {
        let reporter =
            Reporter { listeners, turn_span: spans::turn(&scope), scope: Arc::new(scope) };
        Self { reporter, reported_rows: 0, started: Some(Instant::now()) }
    }

    /// Notes what is known once the turn has its number and model.
    pub(crate) fn began(
        &mut self,
        scope: Arc<Scope>,
        provider: &ProviderInfo,
        model: &str,
        reported_rows: usize,
    ) -> Reporter {
        spans::turn_began(&self.reporter.turn_span, &scope, provider, model);
        (self.reporter.scope, self.reported_rows) = (scope, reported_rows);
        self.reporter.clone()
    }

    pub(crate) fn fail(mut self, error: Error) -> Error {
        let error = error.with_ledger(self.reporter.scope.ledger());
        self.report(Err(&error));
        error
    }

    pub(crate) fn finish(mut self, result: Result<TurnSummary>) -> Result<TurnSummary> {
        match result {
            Ok(summary) => {
                self.report(Ok(&summary));
                Ok(summary)
            }
            Err(error) => Err(self.fail(error)),
        }
    }

    /// Reports work that is no turn of the conversation, and so has only its ledger.
    pub(crate) fn finish_aside(mut self) {
        let ledger = self.reporter.scope.ledger();
        self.report(Ok(&TurnSummary {
            turn_id: 0,
            outcome: Outcome::Completed,
            text: String::new(),
            messages: History::new(),
            usage: Usage::sum(&ledger),
            ledger,
            stop_reason: StopReason::END_TURN,
            approval: None,
            deferred: Vec::new(),
        }));
    }

    fn report(&mut self, result: Result<&TurnSummary, &Error>) {
        let Some(started) = self.started.take() else { return };
        let ledger = result.map_or_else(Error::ledger, |summary| &summary.ledger);
        let ledger = ledger.get(self.reported_rows..).unwrap_or_default();
        let report = TurnReport {
            turn: self.reporter.turn_info(),
            duration: started.elapsed(),
            outcome: result.ok().map(|summary| summary.outcome),
            stop_reason: result.ok().map(|summary| &summary.stop_reason),
            usage: Usage::sum(ledger),
            ledger,
            error: result.err(),
        };
        self.reporter.end(&self.reporter.turn_span, report.usage, report.stop_reason, report.error);
        self.reporter.tell(|telemetry| telemetry.on_turn_complete(&report));
    }
}

impl Drop for TurnWatch {
    fn drop(&mut self) {
        if self.started.is_some() {
            self.report(Err(&Error::cancelled().with_ledger(self.reporter.scope.ledger())));
        }
    }
}

pub(crate) struct CallWatch {
    reporter: Reporter,
    pub(crate) span: Span,
    pub(crate) request: Box<Request>,
    started: Option<Instant>,
    purpose: Purpose,
    /// The provider, model, usage and content of the present attempt.
    provider: String,
    model: String,
    usage: Option<Box<Usage>>,
    pub(crate) has_content: bool,
    pub(crate) cache_miss: Option<CacheMiss>,
    /// The usage of all attempts that have ended. Both are boxed to keep an open stream small.
    total: Option<Box<Usage>>,
}

impl CallWatch {
    pub(crate) fn start(
        reporter: &Reporter,
        provider: &ProviderInfo,
        request: Box<Request>,
        purpose: Purpose,
    ) -> Self {
        let (scope, content) = (&reporter.scope, reporter.traces_content());
        Self {
            span: spans::model_call(&reporter.turn_span, scope, content, provider, &request),
            reporter: reporter.clone(),
            started: Some(Instant::now()),
            purpose,
            provider: provider.name.clone(),
            model: request.model.clone(),
            request,
            usage: None,
            has_content: false,
            cache_miss: None,
            total: None,
        }
    }

    /// Adds to what the present attempt has reported.
    pub(crate) fn count(&mut self, usage: Usage) {
        self.usage.get_or_insert_default().merge(usage);
    }

    /// Ends the present attempt, and returns its usage with the `last` report.
    fn take_usage(&mut self, last: Usage) -> Usage {
        let mut usage = *self.usage.take().unwrap_or_default();
        usage.merge(last);
        usage
    }

    pub(crate) fn retry(&mut self, retry: &Retry) {
        let usage = self.charge_failed(&retry.error);
        if let Some(started) = self.started {
            let report = self.report_of(started, usage, Err(&retry.error));
            self.reporter.tell(|telemetry| telemetry.on_provider_retry(&report));
        }
        if let Some(next) = &retry.next {
            self.provider.clone_from(&next.name);
            self.model = next.model.clone().unwrap_or_default();
        }
    }

    pub(crate) fn finish(mut self, mut result: Result<Box<Reply>>) -> Result<Box<Reply>> {
        match &mut result {
            Ok(reply) => {
                if let Some(origin) = &reply.message.origin {
                    self.provider.clone_from(&origin.provider);
                    self.model.clone_from(&origin.model);
                }
                reply.usage = self.take_usage(reply.usage);
                reply.usage.normalize();
                if reply.usage_by_model.is_empty() {
                    self.charge(reply.usage, reply.id.as_deref(), false);
                }
                // The model that answered is the last, so the report names it.
                for (model, usage) in &reply.usage_by_model {
                    self.model.clone_from(model);
                    self.charge(*usage, reply.id.as_deref(), false);
                }
            }
            Err(error) => _ = self.charge_failed(error),
        }
        self.report(result.as_deref());
        result
    }

    /// Returns the attempt's usage. One that the server turned away cost nothing, and gets no row.
    fn charge_failed(&mut self, error: &Error) -> Usage {
        let usage = self.take_usage(error.usage().unwrap_or_default());
        let has_content = self.has_content;
        if (Attempt { usage, error: Some(error), has_content }).may_be_billed() {
            self.charge(usage, error.request_id(), true);
        }
        usage
    }

    fn charge(&mut self, usage: Usage, request_id: Option<&str>, partial: bool) {
        let row = ModelCall::new(&self.provider, &self.model, usage);
        self.has_content = false;
        self.total.get_or_insert_default().accumulate(row.usage);
        self.reporter.scope.charge(ModelCall {
            request_id: request_id.map(str::to_owned),
            partial,
            compaction: self.purpose == Purpose::Summary,
            ..row
        });
    }

    fn report_of<'a>(
        &'a self,
        started: Instant,
        usage: Usage,
        result: Result<&'a Reply, &'a Error>,
    ) -> ProviderCallReport<'a> {
        ProviderCallReport {
            turn: self.reporter.turn_info(),
            provider: &self.provider,
            model: &self.model,
            request: &self.request,
            duration: started.elapsed(),
            stop_reason: result.ok().map(|reply| &reply.stop_reason),
            cache_miss: self.cache_miss,
            usage,
            error: result.err(),
        }
    }

    fn report(&mut self, result: Result<&Reply, &Error>) {
        let Some(started) = self.started.take() else { return };
        let total = self.total.as_deref().copied().unwrap_or_default();
        let report = self.report_of(started, total, result);
        if let Ok(reply) = result {
            spans::replied(&self.span, self.reporter.traces_content(), &self.model, reply);
            self.span.record("agentkit.cache_miss", self.cache_miss.map(CacheMiss::as_str));
        }
        self.reporter.end(&self.span, report.usage, report.stop_reason, report.error);
        self.reporter.tell(|telemetry| telemetry.on_provider_call(&report));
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

pub(crate) struct ToolWatch {
    reporter: Reporter,
    context: ToolContext,
    call: ToolUse,
    pub(crate) span: Span,
    started: Option<Instant>,
}

impl ToolWatch {
    pub(crate) fn start(reporter: &Reporter, call: &ToolUse, context: &ToolContext) -> Self {
        Self {
            context: context.clone(),
            call: call.clone(),
            span: spans::tool_call(
                &reporter.turn_span,
                &reporter.scope,
                reporter.traces_content(),
                call,
            ),
            reporter: reporter.clone(),
            started: Some(Instant::now()),
        }
    }

    /// A deferred call is reported once, when its result comes. Only its span ends here.
    pub(crate) fn defer(mut self) {
        self.started = None;
        self.context.0.ended.cancel();
    }

    /// `kind` is the kind of error to report if the result is an error.
    pub(crate) fn finish(mut self, result: &ToolResult, kind: ErrorKind) {
        spans::tool_returned(&self.span, self.reporter.traces_content(), result);
        self.report(result.is_error.then(|| Error::new(kind, result.text())).as_ref());
    }

    fn report(&mut self, error: Option<&Error>) {
        let Some(started) = self.started.take() else { return };
        self.context.0.ended.cancel();
        let report = ToolExecutionReport {
            turn: self.reporter.turn_info(),
            call: &self.call,
            duration: started.elapsed(),
            is_error: error.is_some(),
            error,
        };
        self.reporter.end(&self.span, Usage::default(), None, error);
        self.reporter.tell(|telemetry| telemetry.on_tool_execution(&report));
    }
}

impl Drop for ToolWatch {
    fn drop(&mut self) {
        if self.started.is_some() {
            self.context.0.cancelled.cancel();
            self.report(Some(&Error::cancelled()));
        }
    }
}
