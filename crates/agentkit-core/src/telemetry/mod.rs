//! Callbacks for metrics and logs.

pub(crate) mod spans;
pub(crate) mod watch;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use crate::context::cache_miss::CacheMiss;
use crate::data::summary::Outcome;
use crate::data::{
    error::Error, message::StopReason, message::ToolUse, usage::ModelCall, usage::Usage,
};
use crate::provider::Request;

/// Hears of every model call, tool call and turn when it ends, by failure and cancellation too.
///
/// The methods run on the turn's task, or where it is dropped, and must not block or panic.
/// A sub-agent reports to its own `Telemetry`.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Telemetry, Usage, telemetry::TurnReport};
/// use std::sync::{Arc, atomic::AtomicU64, atomic::Ordering::Relaxed};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// #[derive(Default)]
/// struct Tokens(AtomicU64);
///
/// impl Telemetry for Tokens {
///     fn on_turn_complete(&self, report: &TurnReport) {
///         self.0.fetch_add(report.usage.total_tokens.unwrap_or(0), Relaxed);
///     }
/// }
///
/// let provider = ScriptedProvider::new([ScriptedReply::text("Hi.").usage(Usage::new(8, 2))]);
/// let tokens = Arc::new(Tokens::default());
/// Agent::builder().provider(provider).telemetry(tokens.clone()).build()?.stream("Hi").finish().await?;
/// assert_eq!(tokens.0.load(Relaxed), 10);
/// # Ok(()) }
/// ```
#[allow(unused_variables)]
pub trait Telemetry: Send + Sync + 'static {
    /// A model call has ended, after all its retries.
    fn on_provider_call(&self, report: &ProviderCallReport<'_>) {}

    /// An attempt of a model call has failed, as with a 429, and the call goes on. The report has that
    /// attempt's provider, model, error and usage. The call's own report counts that usage too.
    fn on_provider_retry(&self, report: &ProviderCallReport<'_>) {}

    /// A tool call was answered or cancelled. Calls that were refused unrun count too.
    fn on_tool_execution(&self, report: &ToolExecutionReport<'_>) {}

    /// A turn has ended.
    fn on_turn_complete(&self, report: &TurnReport<'_>) {}
}

impl<T: Telemetry + ?Sized> Telemetry for Arc<T> {
    fn on_provider_call(&self, report: &ProviderCallReport<'_>) {
        (**self).on_provider_call(report);
    }

    fn on_provider_retry(&self, report: &ProviderCallReport<'_>) {
        (**self).on_provider_retry(report);
    }

    fn on_tool_execution(&self, report: &ToolExecutionReport<'_>) {
        (**self).on_tool_execution(report);
    }

    fn on_turn_complete(&self, report: &TurnReport<'_>) {
        (**self).on_turn_complete(report);
    }
}

/// The turn that a report belongs to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TurnInfo<'a> {
    /// The agent's id.
    pub agent_id: &'a str,
    /// The session's id; for a sub-agent, that of the session which called it.
    pub session_id: Option<&'a str>,
    /// The turn's number, or 0 for one that was refused before it began.
    pub turn_id: u64,
    /// The caller's tags.
    pub tags: &'a BTreeMap<String, String>,
}

/// A model call that has ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProviderCallReport<'a> {
    /// Its turn.
    pub turn: TurnInfo<'a>,
    /// The provider of the last attempt.
    pub provider: &'a str,
    /// The model of the last attempt.
    pub model: &'a str,
    /// What was asked.
    pub request: &'a Request,
    /// How long it took, waits for retries and for the reader included.
    pub duration: Duration,
    /// Why the model stopped, if it replied.
    pub stop_reason: Option<&'a StopReason>,
    /// What was reported, summed over all attempts.
    pub usage: Usage,
    /// The likely cause, if the provider reported a miss in its prompt cache where a hit was due.
    pub cache_miss: Option<CacheMiss>,
    /// Why it failed.
    pub error: Option<&'a Error>,
}

/// A tool call that has ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ToolExecutionReport<'a> {
    /// Its turn.
    pub turn: TurnInfo<'a>,
    /// The call.
    pub call: &'a ToolUse,
    /// How long it ran.
    pub duration: Duration,
    /// Whether it did not succeed.
    pub is_error: bool,
    /// Why not: `Tool`, `Timeout` or `Cancelled`.
    pub error: Option<&'a Error>,
}

/// A turn that has ended, or has been suspended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TurnReport<'a> {
    /// Which turn.
    pub turn: TurnInfo<'a>,
    /// How long it took.
    pub duration: Duration,
    /// How it ended, unless it failed.
    pub outcome: Option<Outcome>,
    /// Why its last reply stopped, unless it failed.
    pub stop_reason: Option<&'a StopReason>,
    /// The sum of the ledger.
    pub usage: Usage,
    /// A row for each model call that no earlier report of this turn had, also when the turn failed.
    /// So a turn that is suspended and resumed reports each call once.
    pub ledger: &'a [ModelCall],
    /// Why it failed.
    pub error: Option<&'a Error>,
}
