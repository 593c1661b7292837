//! Shapes the history into a request's messages, and shapes them again when the server refuses them.
//! Read [`ContextManager::messages`] first.

use std::{collections::BTreeSet, sync::Arc, sync::Mutex, time::SystemTime};

use super::{
    MAX_OVERFLOW_RETRIES, attachments, cache_miss::CacheMiss, cache_miss::CachedRequest,
    clear::Terms, compaction::Compaction, compaction::Summary, compaction::transcript,
    fit::result_bytes, is_too_large, learned::Learned, learned::LearnedLimits, note, recall,
    recall::MAX_SHOWN_BYTES, recall::Notes, recall::Recall, refusal::interrupted_turns,
    summarize::Model, summarize::Summarizer, truncate::TokenTruncator, view::View, view::ViewCache,
    view::hidden_messages,
};
use crate::data::{
    definition::is_spelling_of, error::Error, error::ErrorKind, error::Result,
    estimate::BYTES_PER_TOKEN, estimate::estimate_tokens, history::History, message::Message,
    message::ToolResult, truncator::ContextLimits, truncator::ContextTruncator, usage::Usage,
};
use crate::provider::{ProviderInfo, Request};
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
    last_request: Mutex<Option<Box<CachedRequest>>>,
}

impl ContextCache {
    pub(crate) fn clear(&self) {
        *lock(&self.view) = None;
        *lock(&self.last_request) = None;
    }

    /// Notes an answered request, and says why it missed the prompt cache, if a hit was due.
    pub(crate) fn answered(
        &self,
        request: &Request,
        usage: &Usage,
        info: &ProviderInfo,
    ) -> Option<CacheMiss> {
        let cached = CachedRequest::of(request, usage, info);
        std::mem::replace(&mut *lock(&self.last_request), cached)?.missed_by(request, usage)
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
    compaction: Compaction,
    /// When the conversation's last model call before this turn ended. The first request takes it.
    last_call_at: Option<SystemTime>,
    notes: Option<Box<Notes>>,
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
        compaction: Compaction,
        cache: Arc<ContextCache>,
        stored: &Learned,
        last_call_at: Option<SystemTime>,
        has_hooks: bool,
    ) -> Self {
        let learned = stored.current(&lock(&cache.learned));
        Self {
            compaction,
            last_call_at,
            notes: None,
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

    /// Gives a request for the latest view the tool that recalls, and its places for the cache.
    pub(crate) fn complete(&mut self, mut request: Box<Request>) -> Box<Request> {
        if let Some(notes) = &mut self.notes {
            notes.complete(&mut request);
        }
        request
    }

    /// The results of the calls in `reply` that must not reach a tool, by their positions.
    pub(crate) fn answers(
        &self,
        reply: &Message,
        source: Source<'_>,
    ) -> Result<Vec<(usize, ToolResult)>> {
        let Some(notes) = &self.notes else { return Ok(Vec::new()) };
        let recall =
            Recall { history: source.history, edit: source.edit, page_bytes: notes.page_bytes };
        let answers = reply.tool_uses().map(|call| recall.answer(call).transpose()).enumerate();
        answers.filter_map(|(index, answer)| Some(answer?.map(|result| (index, result)))).collect()
    }

    /// A summary of the whole history, unless the last one is that.
    pub(crate) async fn summarize_all(
        compaction: Compaction,
        stored: &Learned,
        source: Source<'_>,
    ) -> Result<Option<Summary>> {
        let manager = Self::new(compaction, Arc::default(), stored, None, false);
        // A refused turn is left out only once a prompt follows it.
        let (mut view, mut next) = (View::default(), source.history.clone());
        next.push(Message::user(""));
        view.update(&next, source.summary, None, None);
        let cut = source.history.len();
        if view.before(cut).next().is_none() {
            return Ok(None);
        }
        let token_budget = manager.compaction.token_budget(&manager.limits(source.model));
        let token_budget = token_budget.unwrap_or(u64::MAX);
        manager.summarize(&view, cut, token_budget, source).await.map(Some)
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
        self.compaction.summarizes || model.request().options.context_truncator.is_some()
    }

    fn token_budget(&self, model: &dyn Model) -> Option<u64> {
        self.compaction.summarizes.then(|| self.compaction.token_budget(&self.limits(model)))?
    }

    /// An agent with a tool of the built-in one's name could not recall, so nothing is cleared for it.
    fn terms(&self, model: &dyn Model) -> Option<Terms> {
        let tools = &model.request().tools;
        let from_tokens = self.compaction.clear_from?;
        let kept = tools.iter().filter(|tool| tool.keep_results).map(|tool| tool.name.clone());
        let terms = Terms { from_tokens, kept_tools: kept.collect() };
        tools.iter().all(|tool| !is_spelling_of(&tool.name, recall::NAME)).then_some(terms)
    }

    /// Whether the provider's cache has lost the conversation. A batch knows a request by its hash,
    /// so its requests must not depend on the time.
    fn has_expired(&mut self, cache: &mut ViewCache, source: Source<'_>) -> bool {
        let stored = self.last_call_at.take().and_then(|at| at.elapsed().ok());
        let pause = cache.pause_before(source.history).max(stored);
        let info = source.model.info();
        !info.is_batched && info.cache.as_ref().is_some_and(|cache| pause > Some(cache.lifetime))
    }

    /// The history with its summary and without its refused turns. It clears and summarises if that is due.
    async fn compacted(&mut self, source: Source<'_>) -> Result<History> {
        let Source { history, summary, model, .. } = source;
        let token_budget = self.token_budget(model);
        // A short history has no old calls, so only a result that is too large could change it.
        let shown = self.compaction.clear_from.map(|_| MAX_SHOWN_BYTES as u64 / BYTES_PER_TOKEN);
        let fits = |tokens: u64| {
            history.len() <= SHORT_HISTORY
                && estimate_tokens(history.iter().map(|message| &**message)) <= tokens
        };
        let most = token_budget.map(|budget| budget / 2).into_iter().chain(shown).min();
        if most.is_none_or(fits) && summary.is_none() && history.refusals().is_empty() {
            (self.last_call_at, self.notes) = (None, None);
            return Ok(history.clone());
        }
        let mut cache = lock(&self.cache.view).take().unwrap_or_default();
        let (terms, has_expired) = (self.terms(model), self.has_expired(&mut cache, source));
        let update = |view: &mut View, new: &Option<Summary>| {
            view.update(history, new.as_ref().or(summary), token_budget, terms.as_ref());
        };
        let shape = |view: &View| (view.covered(), view.settled(), view.has_notes);
        let earlier = shape(&cache.view);
        update(&mut cache.view, &self.new_summary);
        if has_expired && let Some(cleared) = cache.view.cleared_now() {
            self.new_summary = Some(cleared);
            update(&mut cache.view, &self.new_summary);
        }
        if let Some((tokens, cut)) = token_budget.zip(cache.view.next_cut()) {
            Box::pin(self.compact(&cache.view, cut, tokens, source)).await?;
            update(&mut cache.view, &self.new_summary);
        }
        if shape(&cache.view) != earlier {
            // The policy has chosen this miss.
            *lock(&self.cache.last_request) = None;
        }
        self.notes = cache.view.has_notes.then(|| {
            let mut notes = self.notes.take().unwrap_or_default();
            let room = result_bytes(token_budget.unwrap_or(u64::MAX)).min(MAX_SHOWN_BYTES);
            (notes.settled, notes.page_bytes) = (cache.view.settled(), room / 4 * 3);
            notes
        });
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
        source: Source<'_>,
    ) -> Result<()> {
        let fits = view.tokens <= token_budget;
        match self.summary_failure {
            Some(SummaryFailure::Refused) => return Ok(()),
            Some(SummaryFailure::Unusable) if fits => return Ok(()),
            _ => {}
        }
        match self.summarize(view, cut, token_budget, source).await {
            Ok(summary) => (self.new_summary, self.summary_failure) = (Some(summary), None),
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

    async fn summarize(
        &self,
        view: &View,
        cut: usize,
        token_budget: u64,
        Source { history, model, .. }: Source<'_>,
    ) -> Result<Summary> {
        let so_far = view.summary.as_ref().filter(|summary| summary.covers > 0);
        let so_far = || so_far.map(|summary| summary.text.to_string());
        let summarizer = Summarizer { compaction: &self.compaction, model };
        let whole = transcript(view.before(cut).map(|(_, message)| message));
        let (text, has_lost) = match summarizer.summarize(so_far(), &whole, token_budget).await {
            // An interrupted turn is the likely cause. If it were only truncated away, a larger
            // budget would bring it back, and every later request would be refused.
            Err(error) if error.kind() == ErrorKind::Refused => {
                let suspects = interrupted_turns(history);
                let rest = view.before(cut).filter(|(at, _)| !suspects.contains(at));
                let rest = transcript(rest.map(|(_, message)| message));
                if rest == whole {
                    return Err(error);
                }
                (summarizer.summarize(so_far(), &rest, token_budget).await?.0, true)
            }
            written => written?,
        };
        let mut summary = view.summary_up_to(cut, &text);
        if has_lost {
            let calls = note::counted(history, summary.covers, &model.request().tools);
            summary.text = format!("{}{calls}", summary.text).into();
        }
        Ok(summary)
    }

    fn truncated(&self, messages: History, model: &dyn Model) -> Result<History> {
        let Some(truncator) = &model.request().options.context_truncator else {
            return Ok(messages);
        };
        let mut cache = lock(&self.cache.view).take().unwrap_or_default();
        let limits = ContextLimits { memo: Some(cache.truncator.clone()), ..self.limits(model) };
        let messages = truncator.truncate(&messages, &limits);
        let pairing = cache.check_view(&messages);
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
