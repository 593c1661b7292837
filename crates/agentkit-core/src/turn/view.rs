//! Shapes the history into a request's messages. Read [`Turn::fitted_messages`] first.

use std::time::SystemTime;

use super::{running::Turn, view_state::SummaryFailure};
use crate::context::{
    attachments, learned::LearnedLimits, truncate::TokenTruncator, view::View, view::ViewCache,
    view::hidden_messages,
};
use crate::data::{
    error::Error, error::Result, history::History, truncator::ContextLimits,
    truncator::ContextTruncator,
};
use crate::hook::chain::catch;
use crate::util::sync::lock;

/// The tokens kept free for a reply whose limit is not known.
const DEFAULT_REPLY_TOKENS: u64 = 4096;

impl Turn {
    /// The messages for one attempt at a reply.
    pub(super) async fn fitted_messages(&mut self) -> Result<History> {
        let messages = self.compacted().await?;
        let messages = self.truncated(self.edited(messages)?)?;
        if let Some(hooked) = &mut self.hooked {
            hooked.hidden_messages = hidden_messages(&self.state.history, &messages);
        }
        Ok(self.with_attachment_notes(messages))
    }

    pub(super) fn has_context_policy(&self) -> bool {
        self.agent.settings.compaction.is_some() || self.request.options.context_truncator.is_some()
    }

    /// The history with its summary and without its refused turns. It summarises if that is due.
    async fn compacted(&mut self) -> Result<History> {
        let compaction = self.agent.settings.compaction.as_ref();
        let token_budget = compaction.and_then(|policy| policy.token_budget(&self.limits()));
        let (history, summary) = (&self.state.history, &self.state.summary);
        if token_budget.is_none() && summary.is_none() && history.refusals().is_empty() {
            return Ok(history.clone());
        }
        let mut cache = self.take_cache();
        self.update(&mut cache.view, token_budget);
        if let Some((token_budget, cut)) = token_budget.zip(cache.view.next_cut()) {
            Box::pin(self.compact(&cache.view, cut, token_budget)).await?;
            self.update(&mut cache.view, Some(token_budget));
        }
        let mut messages = cache.view.messages.clone();
        self.keep_cache(cache);
        if let (Some(SummaryFailure::Refused), Some(tokens)) =
            (self.view.summary_failure, token_budget)
        {
            let truncator = TokenTruncator::new().max_message_tokens(tokens);
            messages = truncator.truncate(&messages, &ContextLimits::default());
        }
        Ok(messages)
    }

    fn update(&self, view: &mut View, token_budget: Option<u64>) {
        view.update(&self.state.history, self.state.summary.as_ref(), token_budget);
    }

    /// Applies what hooks asked for with `edit_view`.
    fn edited(&self, mut messages: History) -> Result<History> {
        for edit in self.hooked.iter().flat_map(|hooked| &hooked.view_edits) {
            messages = catch("edit_view", || edit(messages))?;
            let pairing = if messages.is_empty() {
                Err("there are none".into())
            } else {
                messages.check_pairing()
            };
            pairing.map_err(|fault| {
                Error::config(format!(
                    "the messages of a hook's `edit_view` are not valid: {fault}"
                ))
            })?;
        }
        Ok(messages)
    }

    fn truncated(&mut self, messages: History) -> Result<History> {
        let Some(truncator) = self.request.options.context_truncator.clone() else {
            return Ok(messages);
        };
        let mut cache = self.take_cache();
        let limits = ContextLimits { memo: Some(cache.truncator.clone()), ..self.limits() };
        let messages = truncator.truncate(&messages, &limits);
        let pairing = if messages.is_empty() {
            Err("there are none".into())
        } else {
            cache.check_pairing(&messages)
        };
        self.keep_cache(cache);
        pairing.map_err(|fault| {
            Error::config(format!("the truncator's messages are not valid: {fault}"))
        })?;
        Ok(messages)
    }

    fn with_attachment_notes(&self, messages: History) -> History {
        let Some(learned) = self.learned() else { return messages };
        let byte_budget = learned.message_bytes.filter(|_| self.has_context_policy());
        if byte_budget.is_none() && learned.refused_attachments.is_empty() {
            return messages;
        }
        attachments::with_notes(&messages, &learned.refused_attachments, byte_budget)
    }

    fn limits(&self) -> ContextLimits {
        let known = self.provider.context_window.map(|window| {
            let reply = match (self.request.options.max_tokens, self.provider.max_output_tokens) {
                (Some(asked), _) => u64::from(asked).min(window / 2),
                (None, most) => most.map_or(DEFAULT_REPLY_TOKENS, u64::from).min(window / 4),
            };
            let input = (window - reply).min(self.provider.max_input_tokens.unwrap_or(u64::MAX));
            let preamble = self.request.preamble_size().estimated_tokens();
            input.saturating_sub(preamble).max(input.min(window / 8))
        });
        let learned = self.learned().and_then(|learned| learned.message_tokens);
        ContextLimits { message_tokens: known.into_iter().chain(learned).min(), memo: None }
    }

    /// What errors have shown about the model of the next request.
    pub(super) fn learned(&self) -> Option<&LearnedLimits> {
        self.view.learned.get(&self.provider, &self.request.model)
    }

    /// Changes the limits of the next request's model, for this turn.
    pub(super) fn learn<T>(&mut self, change: impl FnOnce(&mut LearnedLimits) -> T) -> T {
        let new = || LearnedLimits::new(&self.provider, &self.request.model);
        let mut limits = self.learned().cloned().unwrap_or_else(new);
        limits.learned_at = SystemTime::now();
        let result = change(&mut limits);
        self.view.learned.insert(limits);
        result
    }

    /// Hands the limits to the session once the server has taken a request within them.
    pub(super) fn remember_learned_limits(&self) {
        if let Some((recorder, limits)) = self.recorder.as_ref().zip(self.learned()) {
            recorder.leased.session.local().learned.insert(limits.clone());
        }
    }

    fn take_cache(&mut self) -> Box<ViewCache> {
        let cache = match &self.recorder {
            Some(recorder) => lock(&recorder.leased.session.view_cache).take(),
            None => self.view.cache.take(),
        };
        cache.unwrap_or_default()
    }

    fn keep_cache(&mut self, cache: Box<ViewCache>) {
        match &self.recorder {
            Some(recorder) => *lock(&recorder.leased.session.view_cache) = Some(cache),
            None => self.view.cache = Some(cache),
        }
    }
}
