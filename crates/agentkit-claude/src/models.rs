//! What is known of each model. One that is not listed gets whatever the caller asks for.

use std::time::Duration;

use agentkit_core::{
    Effort::{self, High, Low, Max, Medium, XHigh},
    kit::is_model,
    provider::PromptCache,
};

#[derive(Clone, Copy)]
pub(crate) struct Model {
    pub(crate) thinks_by_default: bool,
    /// The thinking types `adaptive`, `enabled` and `disabled`.
    pub(crate) adaptive: bool,
    pub(crate) budget: bool,
    pub(crate) can_stop_thinking: bool,
    pub(crate) efforts: &'static [Effort],
    pub(crate) forced_choice: bool,
    pub(crate) temperature: bool,
    /// Whether the last message may be the assistant's.
    pub(crate) prefill: bool,
    /// Whether thinking is valid only after the very prefix that it followed.
    pub(crate) binds_thinking: bool,
    /// Whether Anthropic's own API takes 256 strict tools, and any number of optional properties.
    pub(crate) large_strict_limits: bool,
    /// Whether a system message among the others can add a tool.
    pub(crate) tool_additions: bool,
    min_cached_tokens: u64,
    pub(crate) output_cap: u32,
    pub(crate) context_window: u64,
}

const LATEST: Model = Model {
    thinks_by_default: true,
    adaptive: true,
    budget: false,
    can_stop_thinking: false,
    efforts: &[Low, Medium, High, XHigh, Max],
    forced_choice: false,
    temperature: false,
    prefill: false,
    binds_thinking: true,
    large_strict_limits: false,
    tool_additions: true,
    min_cached_tokens: 512,
    output_cap: 128_000,
    context_window: 1_000_000,
};
const FABLE_5: Model = Model { forced_choice: true, binds_thinking: false, ..LATEST };
const V5: Model = Model { can_stop_thinking: true, ..FABLE_5 };
const V4_8: Model = Model { thinks_by_default: false, min_cached_tokens: 1024, ..V5 };
const V4_7: Model = Model { tool_additions: false, min_cached_tokens: 2048, ..V4_8 };
const V4_6: Model = Model {
    budget: true,
    efforts: &[Low, Medium, High, Max],
    temperature: true,
    min_cached_tokens: 4096,
    ..V4_7
};
const V4_5: Model = Model {
    adaptive: false,
    efforts: &[],
    prefill: true,
    output_cap: 64_000,
    context_window: 200_000,
    ..V4_6
};

const MODELS: &[(&[&str], Model)] = &[
    (
        &["sonnet-5-6", "opus-5-6"],
        Model { large_strict_limits: true, min_cached_tokens: 1024, ..LATEST },
    ),
    (&["fable-5-2", "mythos-5-2", "opus-5-5", "sonnet-5-5", "fable-5-1", "mythos-5-1"], LATEST),
    (&["haiku-5-5"], Model { can_stop_thinking: true, forced_choice: true, ..LATEST }),
    (&["fable-5", "mythos-5"], FABLE_5),
    (&["opus-5"], V5),
    (&["sonnet-5"], Model { tool_additions: false, min_cached_tokens: 1024, ..V5 }),
    (&["opus-4-8"], V4_8),
    (&["opus-4-7"], V4_7),
    (&["opus-4-6"], V4_6),
    (&["sonnet-4-6"], Model { min_cached_tokens: 1024, ..V4_6 }),
    (&["opus-4-5"], Model { efforts: &[Low, Medium, High], ..V4_5 }),
    (&["haiku-4-5", "sonnet-4-5"], V4_5),
];

impl Model {
    pub(crate) fn find(id: &str) -> Option<Self> {
        let id = id.strip_prefix("claude-")?;
        let listed = MODELS.iter().find(|(names, _)| names.iter().any(|name| is_model(id, name)));
        listed.map(|(_, model)| *model)
    }

    pub(crate) fn prompt_cache(self) -> PromptCache {
        PromptCache::new(Duration::from_mins(5), self.min_cached_tokens)
    }
}

/// The protocol requires a limit. This one leaves room for long thinking and fits every known cap.
pub(crate) fn default_max_tokens(model: Option<Model>) -> u32 {
    if model.is_some() { 64_000 } else { 32_000 }
}

/// The most images that one request may hold.
pub(crate) fn max_images(model: Option<Model>) -> usize {
    if model.is_some_and(|model| model.context_window <= 200_000) { 100 } else { 600 }
}
