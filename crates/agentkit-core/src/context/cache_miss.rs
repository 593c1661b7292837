//! Tells a miss in the prompt cache that should have been a hit, and its likely cause.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::data::{
    definition::ToolDefinition, history::History, options::QueryOptions, usage::Usage,
};
use crate::provider::{ProviderInfo, Request};

/// Why a provider read little from its prompt cache, although the conversation's previous call had
/// left its request there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheMiss {
    /// The pause since that call was longer than the cache's lifetime.
    Expired,
    /// Another model was asked.
    ModelChanged,
    /// The tools differ.
    ToolsChanged,
    /// The instructions differ, as they do if they hold the time.
    InstructionsChanged,
    /// An earlier message differs or is gone, after a hook's edit, a truncator's cut or a rewind.
    MessagesChanged,
    /// The effort, the choice of tool or a vendor option differs.
    OptionsChanged,
    /// The request extends the previous one, so the provider evicted it or routed it elsewhere.
    Unexplained,
}

impl CacheMiss {
    /// The cause in snake case, as spans have it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::ModelChanged => "model_changed",
            Self::ToolsChanged => "tools_changed",
            Self::InstructionsChanged => "instructions_changed",
            Self::MessagesChanged => "messages_changed",
            Self::OptionsChanged => "options_changed",
            Self::Unexplained => "unexplained",
        }
    }
}

/// A request that the provider's cache should now hold.
pub(super) struct CachedRequest {
    model: String,
    instructions: Option<Arc<str>>,
    tools: Arc<[ToolDefinition]>,
    messages: History,
    options: Arc<QueryOptions>,
    tokens: u64,
    lifetime: Duration,
    answered_at: Instant,
}

impl CachedRequest {
    /// It is `None` unless the provider has a cache that takes a request of the reported size.
    pub(super) fn of(request: &Request, usage: &Usage, info: &ProviderInfo) -> Option<Box<Self>> {
        let cache = info.cache.as_ref().filter(|_| !request.is_one_off)?;
        Some(Box::new(Self {
            tokens: usage.input_tokens.filter(|tokens| *tokens >= cache.min_tokens)?,
            model: request.model.clone(),
            instructions: request.instructions.clone(),
            tools: request.tools.clone(),
            messages: request.messages.clone(),
            options: request.options.clone(),
            lifetime: cache.lifetime,
            answered_at: Instant::now(),
        }))
    }

    /// Why the `next` request read under half of this one from the cache, if it did.
    pub(super) fn missed_by(&self, next: &Request, usage: &Usage) -> Option<CacheMiss> {
        if usage.cache_read_input_tokens? >= self.tokens.min(usage.input_tokens?) / 2 {
            return None;
        }
        let (ours, theirs) = (&self.options, &next.options);
        Some(if self.model != next.model {
            CacheMiss::ModelChanged
        } else if self.answered_at.elapsed() > self.lifetime {
            CacheMiss::Expired
        } else if self.tools != next.tools {
            CacheMiss::ToolsChanged
        } else if self.instructions != next.instructions {
            CacheMiss::InstructionsChanged
        } else if !next.messages.starts_with(&self.messages) {
            CacheMiss::MessagesChanged
        } else if (ours.effort, &ours.tool_choice, &ours.vendor)
            != (theirs.effort, &theirs.tool_choice, &theirs.vendor)
        {
            CacheMiss::OptionsChanged
        } else {
            CacheMiss::Unexplained
        })
    }
}
