//! Shapes the history into a request's messages, and shapes them again when the server refuses them.
//! Read [`ContextManager::messages`] first.

use std::{collections::BTreeSet, sync::Arc, sync::Mutex, time::SystemTime};

use super::{
    MAX_OVERFLOW_RETRIES, attachments, compaction::Compaction, compaction::Summary,
    compaction::transcript, is_too_large, learned::Learned, learned::LearnedLimits, note,
    summarize::Model, summarize::Summarizer, truncate::TokenTruncator, view::View, view::ViewCache,
    view::hidden_messages,
};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, estimate::estimate_tokens, history::History,
    truncator::ContextLimits, truncator::ContextTruncator,
};
use crate::util::sync::lock;

/// The tokens kept free for a reply whose limit is not known.
const DEFAULT_REPLY_TOKENS: u64 = 4096;
/// A history of at most this many messages is measured anew for each request, and needs no cache.
const SHORT_HISTORY: usize = 16;
/// A session that has remembered more refused attachments than this forgets them, and learns anew
/// which of them its view still holds.
const MAX_REFUSED_ATTACHMENTS: usize = 4096;

/// What one turn of a session leaves for the next.
#[derive(Default)]
pub(crate) struct ContextCache {
    view: Mutex<Option<Box<ViewCache>>>,
    /// The limits that turns have learned since the last commit, which the next commit stores.
    pub(crate) learned: Mutex<Learned>,
}

impl ContextCache {
    pub(crate) fn clear(&self) {
        *lock(&self.view) = None;
    }
}

/// What a view is made of.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub(crate) history: &'a History,
    pub(crate) summary: Option<&'a Summary>,
    pub(crate) model: &'a dyn Model,
    /// The hooks' edits, which come after compaction and before the truncator.
    pub(crate) edit: &'a (dyn Fn(History) -> Result<History> + Sync),
}

/// What has been tried since the server refused a step's request.
#[derive(Default)]
pub(crate) struct Recovery {
    overflows: u32,
    /// The sets of attachments that are still to be tried without, once the server has refused one.
    suspects: Option<std::vec::IntoIter<BTreeSet<u64>>>,
}

/// Why a turn goes on without a summary that is due.
#[derive(Clone, Copy)]
enum SummaryFailure {
    /// The summary was empty or broke off. The turn asks again once its messages do not fit.
    Unusable,
    /// The model refused, and would refuse the same transcript in every later turn. The turn drops
    /// its oldest messages instead.
    Refused,
}

pub(crate) struct ContextManager {
    compaction: Option<Compaction>,
    cache: Arc<ContextCache>,
    learned: Learned,
    /// A summary that has been written, and that the turn has not taken yet.
    new_summary: Option<Summary>,
    summary_failure: Option<SummaryFailure>,
    /// The position in the history from which the latest view had every message, if hooks may ask.
    hidden_messages: Option<usize>,
}

impl ContextManager {
    /// `stored` are the limits that the session's log holds.
    pub(crate) fn new(
        compaction: Option<Compaction>,
        cache: Arc<ContextCache>,
        stored: &Learned,
        has_hooks: bool,
    ) -> Self {
        let learned = stored.current(&lock(&cache.learned));
        Self {
            compaction,
            cache,
            learned,
            new_summary: None,
            summary_failure: None,
            hidden_messages: has_hooks.then_some(0),
        }
    }

    /// The messages for one attempt at a reply.
    pub(crate) async fn messages(&mut self, source: Source<'_>) -> Result<History> {
        let messages = self.compacted(source).await?;
        let messages = self.truncated((source.edit)(messages)?, source.model)?;
        if let Some(hidden) = &mut self.hidden_messages {
            *hidden = hidden_messages(source.history, &messages);
        }
        Ok(self.with_attachment_notes(messages, source.model))
    }

    /// The messages to try after the server refused `sent` with `error`, if other ones can help.
    pub(crate) async fn recover(
        &mut self,
        source: Source<'_>,
        sent: &History,
        error: &Error,
        tried: &mut Recovery,
    ) -> Result<Option<History>> {
        match error.kind() {
            ErrorKind::ContextOverflow => self.shrunk(source, sent, false, tried).await,
            _ if is_too_large(error) => self.shrunk(source, sent, true, tried).await,
            ErrorKind::InvalidRequest => self.without_suspects(source, sent, error, tried).await,
            _ => Ok(None),
        }
    }

    /// Hands the learned limits to the session, once the server has taken a request within them.
    pub(crate) fn recovered(&self, model: &dyn Model, tried: &Recovery) {
        let has_learned = tried.overflows > 0 || tried.suspects.is_some();
        if let Some(limits) = self.learned(model).filter(|_| has_learned) {
            lock(&self.cache.learned).insert(limits.clone());
        }
    }

    pub(crate) fn take_new_summary(&mut self) -> Option<Summary> {
        self.new_summary.take()
    }

    pub(crate) fn hidden_messages(&self) -> usize {
        self.hidden_messages.unwrap_or(0)
    }

    /// Whether a view can be made smaller.
    pub(crate) fn has_policy(&self, model: &dyn Model) -> bool {
        self.compaction.is_some() || model.request().options.context_truncator.is_some()
    }

    /// The history with its summary and without its refused turns. It summarises if that is due.
    async fn compacted(&mut self, source: Source<'_>) -> Result<History> {
        let Source { history, summary, model, .. } = source;
        let token_budget =
            self.compaction.as_ref().and_then(|policy| policy.token_budget(&self.limits(model)));
        let fits = |budget: u64| {
            history.len() <= SHORT_HISTORY
                && estimate_tokens(history.iter().map(|message| &**message)) <= budget / 2
        };
        if token_budget.is_none_or(fits) && summary.is_none() && history.refusals().is_empty() {
            return Ok(history.clone());
        }
        let mut cache = lock(&self.cache.view).take().unwrap_or_default();
        cache.view.update(history, self.new_summary.as_ref().or(summary), token_budget);
        if let Some((tokens, cut)) = token_budget.zip(cache.view.next_cut()) {
            Box::pin(self.compact(&cache.view, cut, tokens, source)).await?;
            cache.view.update(history, self.new_summary.as_ref().or(summary), token_budget);
        }
        let mut messages = cache.view.messages.clone();
        *lock(&self.cache.view) = Some(cache);
        if let (Some(SummaryFailure::Refused), Some(tokens)) = (self.summary_failure, token_budget)
        {
            let truncator = TokenTruncator::new().max_message_tokens(tokens);
            messages = truncator.truncate(&messages, &ContextLimits::default());
        }
        Ok(messages)
    }

    /// Summarises `view` up to `cut`, unless the turn can go on without a summary that failed.
    async fn compact(
        &mut self,
        view: &View,
        cut: usize,
        token_budget: u64,
        Source { history, model, .. }: Source<'_>,
    ) -> Result<()> {
        let Some(compaction) = &self.compaction else { return Ok(()) };
        let fits = view.tokens <= token_budget;
        match self.summary_failure {
            Some(SummaryFailure::Refused) => return Ok(()),
            Some(SummaryFailure::Unusable) if fits => return Ok(()),
            _ => {}
        }
        let transcript = transcript(view.before(cut).map(|(_, message)| message));
        let so_far = view.summary.as_ref().map(|summary| summary.text.to_string());
        match (Summarizer { compaction, model }).summarize(so_far, &transcript, token_budget).await
        {
            Ok((text, has_lost)) => {
                let mut summary = view.summary_up_to(cut, &text);
                if has_lost {
                    let calls =
                        note::counted(&history.first(summary.covers), &model.request().tools);
                    summary.text = format!("{}{calls}", summary.text).into();
                }
                (self.new_summary, self.summary_failure) = (Some(summary), None);
            }
            Err(error) => {
                self.summary_failure = Some(match error.kind() {
                    ErrorKind::Refused => SummaryFailure::Refused,
                    ErrorKind::InvalidOutput if fits => SummaryFailure::Unusable,
                    _ => return Err(error),
                });
                tracing::warn!(kind = %error.kind(), "compaction got no summary; the turn goes on without it");
            }
        }
        Ok(())
    }

    fn truncated(&self, messages: History, model: &dyn Model) -> Result<History> {
        let Some(truncator) = &model.request().options.context_truncator else {
            return Ok(messages);
        };
        let mut cache = lock(&self.cache.view).take().unwrap_or_default();
        let limits = ContextLimits { memo: Some(cache.truncator.clone()), ..self.limits(model) };
        let messages = truncator.truncate(&messages, &limits);
        let pairing = if messages.is_empty() {
            Err("there are none".into())
        } else {
            cache.check_pairing(&messages)
        };
        *lock(&self.cache.view) = Some(cache);
        pairing.map_err(|fault| {
            Error::config(format!("the truncator's messages are not valid: {fault}"))
        })?;
        Ok(messages)
    }

    fn with_attachment_notes(&self, messages: History, model: &dyn Model) -> History {
        let Some(learned) = self.learned(model) else { return messages };
        let byte_budget = learned.message_bytes.filter(|_| self.has_policy(model));
        if byte_budget.is_none() && learned.refused_attachments.is_empty() {
            return messages;
        }
        attachments::with_notes(&messages, &learned.refused_attachments, byte_budget)
    }

    /// A smaller view than `sent`, if a policy can find one. With `by_bytes` the oldest attachments
    /// go first, and messages only when that frees nothing.
    async fn shrunk(
        &mut self,
        source: Source<'_>,
        sent: &History,
        by_bytes: bool,
        tried: &mut Recovery,
    ) -> Result<Option<History>> {
        let model = source.model;
        if !self.has_policy(model) || tried.overflows == MAX_OVERFLOW_RETRIES {
            return Ok(None);
        }
        tried.overflows += 1;
        let lowered = |size: u64| if tried.overflows == 1 { size / 4 * 3 } else { size / 2 };
        if by_bytes {
            let bytes = attachments::message_bytes(sent);
            let byte_budget = attachments::next_byte_budget(sent, lowered(bytes));
            let earlier = self.learn(model, |limits| limits.message_bytes.replace(byte_budget));
            let messages = self.messages(source).await?;
            if attachments::message_bytes(&messages) < bytes {
                return Ok(Some(messages));
            }
            self.learn(model, |limits| limits.message_bytes = earlier);
        }
        let tokens = estimate_tokens(sent.iter().cloned());
        self.learn(model, |limits| limits.message_tokens = Some(lowered(tokens)));
        let messages = self.messages(source).await?;
        Ok((estimate_tokens(messages.iter().cloned()) < tokens).then_some(messages))
    }

    /// The view with notes in place of the next set of attachments that `error` may be about.
    async fn without_suspects(
        &mut self,
        source: Source<'_>,
        sent: &History,
        error: &Error,
        tried: &mut Recovery,
    ) -> Result<Option<History>> {
        let suspects = tried.suspects.get_or_insert_with(|| {
            let known = self.learned(source.model).map(|learned| &learned.refused_attachments);
            let known = known.filter(|known| known.len() <= MAX_REFUSED_ATTACHMENTS);
            let mut sets = attachments::suspects(sent, error);
            sets.iter_mut().for_each(|set| set.extend(known.into_iter().flatten()));
            sets.into_iter()
        });
        let Some(refused) = suspects.next() else { return Ok(None) };
        self.learn(source.model, |limits| limits.refused_attachments = refused);
        self.messages(source).await.map(Some)
    }

    fn limits(&self, model: &dyn Model) -> ContextLimits {
        let (info, request) = (model.info(), model.request());
        let known = info.context_window.map(|window| {
            let reply = match (request.options.max_tokens, info.max_output_tokens) {
                (Some(asked), _) => u64::from(asked).min(window / 2),
                (None, most) => most.map_or(DEFAULT_REPLY_TOKENS, u64::from).min(window / 4),
            };
            let input = (window - reply).min(info.max_input_tokens.unwrap_or(u64::MAX));
            let preamble = request.preamble_size().estimated_tokens();
            input.saturating_sub(preamble).max(input.min(window / 8))
        });
        let learned = self.learned(model).and_then(|learned| learned.message_tokens);
        ContextLimits { message_tokens: known.into_iter().chain(learned).min(), memo: None }
    }

    /// What errors have shown about the model.
    fn learned(&self, model: &dyn Model) -> Option<&LearnedLimits> {
        self.learned.get(model.info(), &model.request().model)
    }

    /// Changes the model's limits, for this turn.
    fn learn<T>(&mut self, model: &dyn Model, change: impl FnOnce(&mut LearnedLimits) -> T) -> T {
        let new = || LearnedLimits::new(model.info(), &model.request().model);
        let mut limits = self.learned(model).cloned().unwrap_or_else(new);
        limits.learned_at = SystemTime::now();
        let result = change(&mut limits);
        self.learned.insert(limits);
        result
    }
}
