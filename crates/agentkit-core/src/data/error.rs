//! The one error type.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    history::History, message::StopReason, summary::TurnSummary, usage::ModelCall, usage::Usage,
};

/// A result whose error is agentkit's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Declares [`ErrorKind`] with the name of each kind beside it.
macro_rules! error_kinds {
    ($($(#[$doc:meta])* $kind:ident = $name:literal,)*) => {
        /// What went wrong, in terms that are the same for every provider and store.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* #[serde(rename = $name)] $kind,)*
        }

        impl ErrorKind {
            /// The kind in snake case, as it is serialised: `rate_limited`.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }
        }
    };
}

error_kinds! {
    /// Another turn is running on the session, in this process or another.
    TurnInProgress = "turn_in_progress",
    /// The session has an unfinished turn to resume, keep or discard first.
    TurnPending = "turn_pending",
    /// The store has no session with this id.
    SessionNotFound = "session_not_found",
    /// The session handle was closed.
    SessionClosed = "session_closed",
    /// The model still wanted to go on after `max_turns` round trips.
    MaxTurnsExceeded = "max_turns_exceeded",
    /// The turn was cancelled.
    Cancelled = "cancelled",
    /// The session changed under a conditional write, or already exists.
    Conflict = "conflict",
    /// The store failed in such a way that the commit may or may not have happened.
    CommitUnknown = "commit_unknown",
    /// A setting is missing or wrong.
    Config = "config",
    /// The input or request is not valid, by our check or the server's.
    InvalidRequest = "invalid_request",
    /// The server refused the key, or the key lacks a permission.
    Auth = "auth",
    /// The account is out of credit or over its spending limit. Waiting does not help.
    Quota = "quota",
    /// The server asks for fewer requests or tokens.
    RateLimited = "rate_limited",
    /// The server is overloaded or failed internally.
    Overloaded = "overloaded",
    /// The request does not fit the model's context window.
    ContextOverflow = "context_overflow",
    /// A time limit ran out.
    Timeout = "timeout",
    /// The connection failed, or the stream ended before its last event.
    Transport = "transport",
    /// The server's answer does not follow the protocol.
    Protocol = "protocol",
    /// A size limit was exceeded.
    LimitExceeded = "limit_exceeded",
    /// The call's worst case does not fit what is left of a budget.
    BudgetExceeded = "budget_exceeded",
    /// The model's output is not what was asked for.
    InvalidOutput = "invalid_output",
    /// The model or a content filter refused.
    Refused = "refused",
    /// A tool failed fatally.
    Tool = "tool",
    /// The store failed, or holds damaged data.
    Store = "store",
    /// The provider, model or store cannot do what was asked.
    Unsupported = "unsupported",
    /// A hook failed, panicked or outlasted its time limit.
    Hook = "hook",
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Any failure of agentkit. Branch on [`kind`](Self::kind); `Display` names the cause.
///
/// It serialises as `{"kind":"rate_limited","message":"..."}`, with `status`, `request_id`,
/// `retry_after_ms` and `usage` where they are known.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Error, ErrorKind};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let busy = ScriptedReply::error(Error::new(ErrorKind::Overloaded, "try again later"));
/// let agent = Agent::builder().provider(ScriptedProvider::new([busy])).build()?;
/// let error = agent.stream("Hello?").finish().await.unwrap_err();
/// assert!(error.kind() == ErrorKind::Overloaded && error.is_retryable());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    status: Option<u16>,
    retry_after: Option<Duration>,
    request_id: Option<String>,
    retryable: Option<bool>,
    /// No connection was made, so nothing can have been billed.
    unsent: bool,
    usage: Option<Usage>,
    ledger: Vec<ModelCall>,
    messages: Option<History>,
    raw_output: Option<String>,
    summary: Option<TurnSummary>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of `kind`. The message should name the cause and the cure, and hold no secret.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            status: None,
            retry_after: None,
            request_id: None,
            retryable: None,
            unsent: false,
            usage: None,
            ledger: Vec::new(),
            messages: None,
            raw_output: None,
            summary: None,
            source: None,
        }))
    }

    /// An error of the kind `Hook` from any cause: `search(text).await.map_err(Error::hook)?`.
    pub fn hook(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let cause = cause.into();
        Self::new(ErrorKind::Hook, chain(&*cause)).with_source(cause)
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The text that `Display` shows.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The HTTP status, if a server answered. It is 200 for a failure inside a stream.
    pub fn status(&self) -> Option<u16> {
        self.0.status
    }

    /// How long the server asked to wait, or how long another turn's lease still lasts.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// The server's id for the request, to quote to the vendor.
    pub fn request_id(&self) -> Option<&str> {
        self.0.request_id.as_deref()
    }

    /// What providers reported before the failure. For a turn's error, the whole turn's spend.
    pub fn usage(&self) -> Option<Usage> {
        self.0.usage
    }

    /// The failed turn's model calls. A call whose stream broke is marked `partial`.
    pub fn ledger(&self) -> &[ModelCall] {
        &self.0.ledger
    }

    /// What the failed turn did: its input, its whole replies and a result for each call. It is valid
    /// as a `history`, and empty if the turn never began.
    pub fn messages(&self) -> History {
        self.0.messages.clone().unwrap_or_default()
    }

    /// The turn, if its answer was cut off or refused, or typed output was suspended. A session has
    /// stored it.
    pub fn summary(&self) -> Option<&TurnSummary> {
        self.0.summary.as_ref()
    }

    /// The model's last answer, if it was cut off or refused, or typed output failed.
    pub fn raw_output(&self) -> Option<&str> {
        self.0.raw_output.as_deref()
    }

    /// Whether sending the same thing again later may succeed.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::{Overloaded, RateLimited, Timeout, Transport, TurnInProgress};
        let by_kind =
            matches!(self.kind(), RateLimited | Overloaded | Timeout | Transport | TurnInProgress);
        self.0.retryable.unwrap_or(by_kind)
    }

    /// Sets [`status`](Self::status).
    #[must_use]
    pub fn with_status(mut self, status: u16) -> Self {
        self.0.status = Some(status);
        self
    }

    /// Sets [`retry_after`](Self::retry_after).
    #[must_use]
    pub fn with_retry_after(mut self, delay: Duration) -> Self {
        self.0.retry_after = Some(delay);
        self
    }

    /// Sets [`request_id`](Self::request_id).
    #[must_use]
    pub fn with_request_id(mut self, id: impl Into<String>) -> Self {
        self.0.request_id = Some(id.into());
        self
    }

    /// Sets [`usage`](Self::usage).
    #[must_use]
    pub fn with_usage(mut self, usage: Usage) -> Self {
        self.0.usage = Some(usage);
        self
    }

    /// Overrides what the kind implies for [`is_retryable`](Self::is_retryable).
    #[must_use]
    pub fn with_retryable(mut self, retryable: bool) -> Self {
        self.0.retryable = Some(retryable);
        self
    }

    /// Sets the underlying error that `source()` returns.
    #[must_use]
    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        self.0.source = Some(Arc::from(source.into()));
        self
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn invalid_request(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidRequest, message)
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the turn was cancelled")
    }

    /// The error for a final reply that stopped for this reason, unless its answer is whole.
    pub(crate) fn partial_answer(stop_reason: &StopReason) -> Option<Self> {
        let (kind, message) = if *stop_reason == StopReason::REFUSAL {
            (ErrorKind::Refused, "the model refused to answer")
        } else if *stop_reason == StopReason::MAX_TOKENS {
            (ErrorKind::InvalidOutput, "the output limit cut the answer; raise `max_tokens`")
        } else if *stop_reason == StopReason::CONTEXT_WINDOW_EXCEEDED {
            (
                ErrorKind::InvalidOutput,
                "the context window cut the answer; shorten the input, or turn on compaction",
            )
        } else {
            return None;
        };
        Some(Self::new(kind, message))
    }

    pub(crate) fn with_summary(self, turn: TurnSummary) -> Self {
        let mut error =
            self.with_ledger(turn.ledger.clone()).with_messages(Some(turn.messages.clone()));
        (error.0.raw_output, error.0.summary) = (Some(turn.text.clone()), Some(turn));
        error
    }

    pub(crate) fn with_messages(mut self, messages: Option<History>) -> Self {
        self.0.messages = messages;
        self
    }

    pub(crate) fn with_ledger(mut self, ledger: Vec<ModelCall>) -> Self {
        self.0.usage = Some(Usage::sum(&ledger)).filter(|usage| *usage != Usage::default());
        self.0.ledger = ledger;
        self
    }

    #[cfg(feature = "http")]
    pub(crate) fn with_unsent(mut self, unsent: bool) -> Self {
        self.0.unsent = unsent;
        self
    }

    pub(crate) fn is_unsent(&self) -> bool {
        self.0.unsent
    }

    pub(crate) fn with_raw_output(mut self, text: String) -> Self {
        self.0.raw_output = Some(text);
        self
    }

    /// Rewrites every text that a server could have put a secret in.
    #[cfg(feature = "http")]
    pub(crate) fn map_text(mut self, rewrite: impl Fn(&str) -> String) -> Self {
        self.0.message = rewrite(&self.0.message);
        self.0.request_id = self.0.request_id.as_deref().map(&rewrite);
        self.0.source.take_if(|source| {
            let shown = format!("{source} {source:?}");
            rewrite(&shown) != shown
        });
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

// `main` prints a returned error with `Debug`, so it stays short.
debug_as!(Error, |error, f| {
    let mut out = f.debug_struct("Error");
    out.field("kind", &error.0.kind).field("message", &error.0.message);
    if let Some(status) = &error.0.status {
        out.field("status", status);
    }
    if let Some(id) = &error.0.request_id {
        out.field("request_id", id);
    }
    if let Some(source) = &error.0.source {
        out.field("source", source);
    }
    out.finish()
});

#[derive(Serialize, Deserialize)]
struct ErrorJson {
    kind: ErrorKind,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

impl Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Details { kind, status, usage, .. } = *self.0;
        let (message, request_id) = (self.0.message.clone(), self.0.request_id.clone());
        let retry_after_ms = self.retry_after().map(crate::util::clock::millis);
        ErrorJson { kind, message, status, request_id, retry_after_ms, usage }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let ErrorJson { kind, message, status, request_id, retry_after_ms, usage } =
            ErrorJson::deserialize(deserializer)?;
        let retry_after = retry_after_ms.map(Duration::from_millis);
        let plain = *Self::new(kind, message).0;
        Ok(Self(Box::new(Details { status, request_id, retry_after, usage, ..plain })))
    }
}

/// An error and its sources on one line, each said once.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).take(16) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
