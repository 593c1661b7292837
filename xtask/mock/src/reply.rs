//! What the server answers, and how it delivers it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

/// Text that the vendors' classifiers refuse. Every request that holds it is refused, so a
/// conversation goes on only once the client leaves the refused turn out.
pub const FLAGGED: &str = "FLAGGED-BY-THE-CLASSIFIER";

/// Why the model stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It finished. On Chat Completions this is `stop`, even beside calls.
    EndTurn,
    /// It wants tools run.
    ToolUse,
    /// It reached the output limit.
    MaxTokens,
    /// It refused; the reply's text is the refusal.
    Refusal,
    /// Claude's `pause_turn`; the other protocols just finish.
    PauseTurn,
    /// The context window filled up. Claude and Mistral say so; the others report the output limit.
    WindowFull,
}

/// The counts that a reply reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The whole prompt, cache reads and writes included.
    pub input: u64,
    /// The reply.
    pub output: u64,
    /// The part of `input` read from the cache.
    pub cache_read: u64,
    /// The part of `input` written to the cache.
    pub cache_write: u64,
}

/// A failure that each vendor reports in its own words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// 401: a bad key.
    Auth,
    /// 429: too many requests for now.
    RateLimited,
    /// 429: no money left.
    Quota,
    /// 500.
    Server,
    /// 529 or 503.
    Overloaded,
    /// 400: the prompt is too long.
    Overflow,
    /// 413: the body is too large.
    TooLarge,
}

/// What follows the last event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum End {
    /// The HTTP terminator, at once.
    #[default]
    Clean,
    /// The HTTP terminator, after this long.
    Late(Duration),
    /// The vendor's error event, then the HTTP terminator.
    Error(Fault),
    /// The socket closes in the middle of the body.
    Cut,
    /// Nothing, until the client leaves.
    Stall,
    /// These bytes at this interval, until the client leaves.
    Repeat(&'static [u8], Duration),
}

#[derive(Clone)]
pub(crate) enum Part {
    Text(String),
    Thinking(String),
    Redacted,
    Call { id: Option<String>, name: String, input: String },
    Search(String),
}

#[derive(Clone, Default)]
pub(crate) enum Body {
    #[default]
    Message,
    Error(Fault),
    Raw(u16, Vec<u8>),
    HangUp,
    Expired,
}

type Edit = Arc<dyn Fn(&mut Vec<String>) + Send + Sync>;

/// One answer of the server.
#[derive(Clone, Default)]
#[must_use]
pub struct Reply {
    pub(crate) body: Body,
    pub(crate) parts: Vec<Part>,
    pub(crate) stop: Option<Stop>,
    pub(crate) explanation: Option<String>,
    /// The id and expiry of the container whose code makes this reply's calls.
    pub(crate) container: Option<(String, String)>,
    pub(crate) usage: Option<Usage>,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) edits: Vec<Edit>,
    pub(crate) splits: Option<Vec<usize>>,
    pub(crate) delay: Duration,
    pub(crate) pace: Duration,
    pub(crate) end: End,
}

impl Reply {
    /// A model's message with no content yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The vendor's HTTP error.
    pub fn error(fault: Fault) -> Self {
        Self { body: Body::Error(fault), ..Self::default() }
    }

    /// Exactly this body: by default an event stream if `status` is 200, and otherwise JSON.
    pub fn raw(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { body: Body::Raw(status, body.into()), ..Self::default() }
    }

    /// No response: the socket closes.
    pub fn hang_up() -> Self {
        Self { body: Body::HangUp, ..Self::default() }
    }

    /// The request's batch expires before it runs. Outside a batch, the socket closes.
    pub fn expired() -> Self {
        Self { body: Body::Expired, ..Self::default() }
    }

    /// Adds text, which is streamed a word at a time.
    pub fn text(self, text: impl Into<String>) -> Self {
        self.part(Part::Text(text.into()))
    }

    /// Adds reasoning, signed or encrypted where the protocol does so.
    pub fn thinking(self, text: impl Into<String>) -> Self {
        self.part(Part::Thinking(text.into()))
    }

    /// Adds reasoning that cannot be read. Chat Completions has none.
    pub fn redacted_thinking(self) -> Self {
        self.part(Part::Redacted)
    }

    /// Adds a tool call with a fresh id. Its arguments are streamed in two halves.
    pub fn call(self, name: &str, input: Value) -> Self {
        self.call_text(name, &input.to_string())
    }

    /// Adds a tool call whose arguments need not be JSON.
    pub fn call_text(self, name: &str, input: &str) -> Self {
        self.part(Part::Call { id: None, name: name.into(), input: input.into() })
    }

    /// Adds a tool call with this id.
    pub fn call_with_id(self, id: &str, name: &str, input: Value) -> Self {
        self.part(Part::Call { id: Some(id.into()), name: name.into(), input: input.to_string() })
    }

    /// Adds a web search that the server ran itself. Chat Completions has none.
    pub fn server_search(self, query: &str) -> Self {
        self.part(Part::Search(query.into()))
    }

    /// Has code in Claude's container make this reply's calls, and wait for their results. The
    /// code ends in the next reply that has no container. `expires_at` is in RFC 3339.
    pub fn in_container(mut self, id: &str, expires_at: &str) -> Self {
        self.container = Some((id.into(), expires_at.into()));
        self
    }

    fn part(mut self, part: Part) -> Self {
        self.parts.push(part);
        self
    }

    /// Sets the stop reason, which otherwise follows from whether there are calls.
    pub fn stop(mut self, stop: Stop) -> Self {
        self.stop = Some(stop);
        self
    }

    /// Refuses, with Claude's explanation in `stop_details`. The other protocols have none.
    pub fn refuse(mut self, explanation: impl Into<String>) -> Self {
        self.explanation = Some(explanation.into());
        self.stop(Stop::Refusal)
    }

    /// Sets the usage, by default [`Request::tokens`](crate::Request::tokens) in and 10 out.
    pub fn usage(mut self, usage: Usage) -> Self {
        self.usage = Some(usage);
        self
    }

    /// Adds a response header. A `content-type` replaces the default one.
    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.to_ascii_lowercase(), value.into()));
        self
    }

    /// Changes a message's events before they are sent. Each is whole, with its blank line.
    pub fn edit(mut self, edit: impl Fn(&mut Vec<String>) + Send + Sync + 'static) -> Self {
        self.edits.push(Arc::new(edit));
        self
    }

    /// Sends only the first `count` events.
    pub fn take(self, count: usize) -> Self {
        self.edit(move |events| events.truncate(count))
    }

    /// Sends no event after the first that contains `needle`.
    pub fn until(self, needle: &'static str) -> Self {
        self.edit(move |events| {
            if let Some(last) = events.iter().position(|event| event.contains(needle)) {
                events.truncate(last + 1);
            }
        })
    }

    /// Divides the body into HTTP chunks at these byte offsets, and not between events.
    pub fn split_at(mut self, offsets: impl IntoIterator<Item = usize>) -> Self {
        self.splits = Some(offsets.into_iter().collect());
        self
    }

    /// Waits before the response's headers.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// Waits after each chunk.
    pub fn pace(mut self, pace: Duration) -> Self {
        self.pace = pace;
        self
    }

    /// Sets what follows the last event.
    pub fn end(mut self, end: End) -> Self {
        self.end = end;
        self
    }
}
