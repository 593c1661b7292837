//! Shapes the history into a request's messages: compaction first, then the truncator.

use std::sync::Arc;

use super::{running::Turn, watch::Purpose};
use crate::context::{compaction::Compaction, compaction::Summary, compaction::transcript};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, estimate::BYTES_PER_TOKEN,
    estimate::estimate_tokens, history::History, message::Message, message::StopReason,
    options::QueryOptions, truncator::ContextLimits,
};
use crate::event::Event;
use crate::provider::{Reply, Request};
use crate::state::step::Step;
use crate::util::text;

/// The first retry has three quarters of the token budget and each later one half, so the last has 2%.
pub(super) const MAX_OVERFLOW_RETRIES: u32 = 6;
/// The tokens kept free for a reply whose limit is not known.
const DEFAULT_REPLY_TOKENS: u64 = 4096;
/// A transcript that needs more calls than this loses its middle.
const MAX_SUMMARY_CALLS: usize = 32;
const SMALLEST_PIECE_BYTES: usize = 256;

impl Turn {
    pub(super) async fn fitted_messages(&mut self) -> Result<History> {
        let compaction = self.agent.settings.compaction.clone();
        let truncator = self.request.options.context_truncator.clone();
        if compaction.is_none() && truncator.is_none() {
            return Ok(Summary::view(self.state.summary.as_ref(), &self.state.history, None));
        }
        let limits = self.limits();
        let token_budget =
            compaction.as_ref().and_then(|compaction| compaction.token_budget(&limits));
        if let Some((compaction, token_budget)) = compaction.zip(token_budget) {
            self.compact(&compaction, token_budget).await?;
        }
        let view = Summary::view(self.state.summary.as_ref(), &self.state.history, token_budget);
        let Some(truncator) = truncator else { return Ok(view) };
        let messages = truncator.truncate(&view, &limits);
        let pairing = if messages.is_empty() {
            Err("there are none".into())
        } else {
            messages.check_pairing()
        };
        pairing.map_err(|fault| {
            Error::config(format!("the truncator's messages are not valid: {fault}"))
        })?;
        Ok(messages)
    }

    /// Fewer messages than `sent`, which overflowed, if a policy can find them.
    pub(super) async fn shrunk_messages(
        &mut self,
        sent: &History,
        overflows: u32,
    ) -> Result<Option<History>> {
        let sent = estimate_tokens(sent.iter().cloned());
        let token_budget = if overflows == 0 { sent / 4 * 3 } else { sent / 2 };
        let earlier = self.learned_token_budget.replace(token_budget);
        let messages = self.fitted_messages().await?;
        if estimate_tokens(messages.iter().cloned()) >= sent {
            self.learned_token_budget = earlier;
            return Ok(None);
        }
        Ok(Some(messages))
    }

    /// Lets the session's later turns start with the token budget that has just proved enough.
    pub(super) fn remember_token_budget(&self) {
        if let Some((recorder, token_budget)) =
            self.recorder.as_ref().zip(self.learned_token_budget)
        {
            recorder.leased.session.local().learned_token_budget =
                Some((self.request.model.clone(), token_budget));
        }
    }

    fn limits(&self) -> ContextLimits {
        let known = self.provider.context_window.map(|window| {
            let reply = match (self.request.options.max_tokens, self.provider.max_output_tokens) {
                (Some(asked), _) => u64::from(asked).min(window / 2),
                (None, most) => most.map_or(DEFAULT_REPLY_TOKENS, u64::from).min(window / 4),
            };
            let preamble = self.request.preamble_size().estimated_tokens();
            (window - reply).saturating_sub(preamble).max(window / 8)
        });
        ContextLimits { message_tokens: known.into_iter().chain(self.learned_token_budget).min() }
    }

    async fn compact(&mut self, compaction: &Compaction, token_budget: u64) -> Result<()> {
        let (earlier, history) = (self.state.summary.as_ref(), &self.state.history);
        let Some(covers) = Summary::next_cut(earlier, history, token_budget) else { return Ok(()) };
        let from = earlier.map_or(0, |summary| summary.covers);
        let transcript = transcript(history.iter_from(from).take(covers - from));
        let so_far = earlier.map(|summary| summary.text.to_string());
        let text = self.summarise(compaction, so_far, &transcript, token_budget).await?;
        self.record([Step::Compaction(Summary { covers, text: text.as_str().into() })]).await?;
        let turn_id = self.scope.turn_id;
        self.slot
            .emit(Event::Compaction { turn_id, summarized_messages: covers, summary: text })
            .await;
        Ok(())
    }

    /// Reads the transcript in pieces that fit, each with the summary of all before it.
    async fn summarise(
        &self,
        compaction: &Compaction,
        mut so_far: Option<String>,
        transcript: &str,
        token_budget: u64,
    ) -> Result<String> {
        let budget_bytes =
            usize::try_from(token_budget.saturating_mul(BYTES_PER_TOKEN)).unwrap_or(usize::MAX);
        let mut piece_bytes = (budget_bytes / 4 * 3).max(SMALLEST_PIECE_BYTES);
        let (mut rest, mut overflows) = (transcript.to_owned(), 0);
        for calls_left in (1..=MAX_SUMMARY_CALLS).rev() {
            let summary_bytes = piece_bytes / 3;
            rest = text::head_and_tail(&rest, piece_bytes.saturating_mul(calls_left)).into_owned();
            let end =
                if calls_left == 1 { rest.len() } else { rest.floor_char_boundary(piece_bytes) };
            let (piece, later) = rest.split_at_checked(end).unwrap_or((&rest, ""));
            let request = self.summary_request(compaction, so_far.as_deref(), piece, summary_bytes);
            let reply = match self.call_model(request, Purpose::Summary).await {
                Err(error)
                    if error.kind() == ErrorKind::ContextOverflow
                        && overflows < MAX_OVERFLOW_RETRIES
                        && calls_left > 1 =>
                {
                    (piece_bytes, overflows) = ((end / 2).max(SMALLEST_PIECE_BYTES), overflows + 1);
                    continue;
                }
                result => result?,
            };
            so_far = Some(summary_of(&reply, summary_bytes)?);
            rest = later.to_owned();
            if rest.is_empty() {
                break;
            }
        }
        Ok(so_far.unwrap_or_default())
    }

    fn summary_request(
        &self,
        compaction: &Compaction,
        so_far: Option<&str>,
        piece: &str,
        summary_bytes: usize,
    ) -> Box<Request> {
        let earlier = so_far.map(|summary| {
            let summary = text::head_and_tail(summary, summary_bytes);
            format!("<earlier_summary>\n{summary}\n</earlier_summary>\n")
        });
        let prompt = format!(
            "{}<conversation>\n{piece}\n</conversation>\nSummarise all of the above in at most {} words.",
            earlier.unwrap_or_default(),
            summary_words(summary_bytes)
        );
        let ours = &self.request.options;
        // A limit that suits the turn's replies may be too low for a summary.
        let needed = (3 * summary_words(summary_bytes))
            .min(self.provider.max_output_tokens.unwrap_or(u32::MAX));
        let mut options = QueryOptions {
            max_tokens: ours.max_tokens.map(|limit| limit.max(needed)),
            tags: ours.tags.clone(),
            ..QueryOptions::new()
        };
        if compaction.model.is_none() {
            (options.effort, options.vendor) = (ours.effort, ours.vendor.clone());
        }
        let model = compaction.model.as_ref().unwrap_or(&self.request.model);
        let mut request = Request::new(model, [Message::user(prompt)]);
        request.instructions = Some(compaction.summariser_instructions());
        request.options = Arc::new(options);
        Box::new(request)
    }
}

/// The length to ask for, well within `bytes`.
fn summary_words(bytes: usize) -> u32 {
    (bytes / 10).clamp(10, 2000) as u32
}

/// The summary stands for all before it from now on, so one that broke off early will not do.
fn summary_of(reply: &Reply, bytes: usize) -> Result<String> {
    let (text, stop_reason) = (reply.message.text(), &reply.stop_reason);
    let ran_on = *stop_reason == StopReason::MAX_TOKENS
        && text.split_whitespace().count() >= summary_words(bytes) as usize;
    if text.trim().is_empty() || (*stop_reason != StopReason::END_TURN && !ran_on) {
        let message = format!(
            "the model wrote no whole summary for compaction ({stop_reason}); raise `max_tokens`, \
             or name another model in `Compaction`"
        );
        return Err(Error::new(ErrorKind::InvalidOutput, message));
    }
    let note = if ran_on { "\n[The summary was cut here.]" } else { "" };
    Ok(format!("{}{note}", text::head_and_tail(text.trim(), bytes)))
}
