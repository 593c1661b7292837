//! What a server's errors have shown about the requests that it accepts.

use std::{collections::BTreeSet, time::Duration, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::provider::ProviderInfo;

/// How long a learned size holds. A server can be given a larger window, and one wrong error must
/// not cramp a session for good. To learn the size again costs only a refused request.
const SIZE_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// The limits that were learned for one model. A session stores them as a `limits` entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LearnedLimits {
    provider: String,
    model: String,
    /// The window that the provider stated. A provider that states another one starts afresh.
    #[serde(skip_serializing_if = "Option::is_none")]
    context_window: Option<u64>,
    #[serde(with = "crate::util::clock")]
    pub(crate) learned_at: SystemTime,
    /// The token budget for messages, lowered after the server reported a context overflow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) message_tokens: Option<u64>,
    /// The byte budget for messages, lowered after the server answered 413.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) message_bytes: Option<u64>,
    /// The fingerprints of the attachments that had to go before the server took a request.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) refused_attachments: BTreeSet<u64>,
}

impl LearnedLimits {
    pub(crate) fn new(provider: &ProviderInfo, model: &str) -> Self {
        Self {
            provider: provider.name.clone(),
            model: model.to_owned(),
            context_window: provider.context_window,
            learned_at: SystemTime::now(),
            message_tokens: None,
            message_bytes: None,
            refused_attachments: BTreeSet::new(),
        }
    }
}

/// The newest limits of each model.
#[derive(Clone, Debug, Default)]
pub(crate) struct Learned(Vec<LearnedLimits>);

impl Learned {
    pub(crate) fn get(&self, provider: &ProviderInfo, model: &str) -> Option<&LearnedLimits> {
        self.0.iter().find(|limits| {
            (&limits.provider, limits.model.as_str(), limits.context_window)
                == (&provider.name, model, provider.context_window)
        })
    }

    pub(crate) fn insert(&mut self, limits: LearnedLimits) {
        self.0.retain(|known| known.provider != limits.provider || known.model != limits.model);
        self.0.push(limits);
    }

    /// These limits with those of `newer` over them, less the sizes that have expired.
    pub(crate) fn current(&self, newer: &Self) -> Self {
        let mut all = self.clone();
        newer.0.iter().for_each(|limits| all.insert(limits.clone()));
        for limits in &mut all.0 {
            if limits.learned_at.elapsed().is_ok_and(|age| age > SIZE_LIFETIME) {
                (limits.message_tokens, limits.message_bytes) = (None, None);
            }
        }
        all
    }

    pub(crate) fn take(&mut self) -> Vec<LearnedLimits> {
        std::mem::take(&mut self.0)
    }
}
