//! The events of a stream, borrowed from their text.

use agentkit_core::{
    Usage,
    kit::{Count, Lenient, List, Members, Name, Text},
};
use serde::Deserialize;
use serde_json::value::RawValue;

/// The fields of all events together, so that one pass reads any of them.
#[derive(Deserialize)]
pub(super) struct Event<'a> {
    #[serde(borrow, rename = "type")]
    pub(super) kind: Option<Text<'a>>,
    pub(super) index: Option<u64>,
    pub(super) delta: Option<Delta<'a>>,
    pub(super) content_block: Option<Members<'a>>,
    pub(super) message: Option<Box<Snapshot<'a>>>,
    #[serde(default)]
    pub(super) usage: Lenient<Box<Counts>>,
    pub(super) error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Delta<'a> {
    #[serde(borrow, rename = "type")]
    pub(super) kind: Option<Text<'a>>,
    #[serde(alias = "thinking", alias = "partial_json")]
    pub(super) text: Option<Text<'a>>,
    pub(super) signature: Option<&'a RawValue>,
    pub(super) citation: Option<&'a RawValue>,
    pub(super) stop_reason: Option<Box<str>>,
    pub(super) stop_details: Option<Box<Members<'a>>>,
    pub(super) container: Option<&'a RawValue>,
}

/// All that is read of an event that does not fit [`Event`].
#[derive(Deserialize)]
pub(super) struct Outline<'a> {
    #[serde(borrow, rename = "type")]
    pub(super) kind: Option<Text<'a>>,
    pub(super) delta: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Snapshot<'a> {
    #[serde(default)]
    pub(super) id: Name,
    #[serde(default)]
    pub(super) model: Name,
    #[serde(borrow)]
    pub(super) content: Option<List<Members<'a>>>,
    pub(super) container: Option<&'a RawValue>,
    pub(super) stop_reason: Option<Box<str>>,
    #[serde(default)]
    pub(super) usage: Lenient<Counts>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Counts {
    /// The counts of each pass that the server made over the conversation.
    iterations: Option<Box<RawValue>>,
    /// A pass has a type, and can name its model.
    r#type: Name,
    model: Name,
    input_tokens: Count,
    output_tokens: Count,
    cache_read_input_tokens: Count,
    cache_creation_input_tokens: Count,
    cache_creation: Lenient<CacheWrites>,
    output_tokens_details: Lenient<OutputDetails>,
    server_tool_use: Lenient<ServerTools>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct CacheWrites {
    ephemeral_1h_input_tokens: Count,
    ephemeral_24h_input_tokens: Count,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct ServerTools {
    web_search_requests: Count,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct OutputDetails {
    thinking_tokens: Count,
}

impl Counts {
    /// The counts as sent, in which the input leaves out the cache.
    pub(super) fn reported(&self) -> Usage {
        let mut usage = Usage::default();
        usage.input_tokens = self.input_tokens.0;
        usage.output_tokens = self.output_tokens.0;
        usage.cache_read_input_tokens = self.cache_read_input_tokens.0;
        usage.cache_creation_input_tokens = self.cache_creation_input_tokens.0;
        let writes = self.cache_creation.0.unwrap_or_default();
        usage.cache_creation_1h_input_tokens = writes.ephemeral_1h_input_tokens.0;
        usage.cache_creation_24h_input_tokens = writes.ephemeral_24h_input_tokens.0;
        usage.web_search_requests = self.server_tool_use.0.and_then(|t| t.web_search_requests.0);
        usage.reasoning_tokens = self.output_tokens_details.0.and_then(|d| d.thinking_tokens.0);
        usage
    }

    /// What the other counts leave out, if the passes are listed.
    pub(super) fn passes(&self) -> Option<Passes> {
        let listed: List<&RawValue> = serde_json::from_str(self.iterations.as_ref()?.get()).ok()?;
        let read = |pass: &RawValue| serde_json::from_str::<Self>(pass.get()).ok();
        let listed: Vec<Self> = listed.0.into_iter().filter_map(read).collect();
        let last = listed.iter().rfind(|pass| pass.r#type.0.as_deref() == Some("fallback_message"));
        let mut passes =
            Passes { served_by: last.and_then(|pass| pass.model.0.clone()), ..Passes::default() };
        for pass in listed {
            let usage = pass.reported();
            let was_declined = passes.served_by.is_some() && pass.model.0 != passes.served_by;
            match pass.r#type.0.as_deref() {
                Some("compaction") => passes.compactions.accumulate(usage),
                // An attempt that is declined before any output is not billed.
                Some("message") if !was_declined || usage.output_tokens == Some(0) => {}
                Some("message" | "advisor_message") => {
                    passes.by_others.push((pass.model.0, with_cache(usage)));
                }
                _ => {}
            }
        }
        Some(passes)
    }
}

/// What the server did for a reply besides the passes of the model that answered.
#[derive(Default)]
pub(super) struct Passes {
    /// The model that answered, if the one that was asked had declined.
    pub(super) served_by: Option<String>,
    pub(super) compactions: Usage,
    /// The billed passes of advisors and of models that declined, with the model if it was named.
    pub(super) by_others: Vec<(Option<String>, Usage)>,
}

/// Reported counts in agentkit's terms, where the input is the whole prompt.
pub(super) fn with_cache(mut usage: Usage) -> Usage {
    let cached = [usage.cache_read_input_tokens, usage.cache_creation_input_tokens];
    usage.input_tokens = usage
        .input_tokens
        .map(|input| cached.into_iter().flatten().fold(input, u64::saturating_add));
    usage.normalize();
    usage
}
