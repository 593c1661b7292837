//! Has the model write the summary that compaction puts in place of the oldest messages.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::{MAX_OVERFLOW_RETRIES, compaction::Compaction, is_too_large, window_filled};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, estimate::BYTES_PER_TOKEN, message::Message,
    message::StopReason, options::QueryOptions,
};
use crate::provider::{ProviderInfo, Reply, Request};
use crate::util::text;

/// A transcript that needs more pieces than this loses its middle.
const MAX_SUMMARY_PIECES: usize = 32;
const SMALLEST_PIECE_BYTES: usize = 256;
/// How often a piece is asked for again after an empty answer, as reasoning models sometimes give.
const MAX_EMPTY_RETRIES: u32 = 2;

/// The model that a view is for.
pub(crate) trait Model: Sync {
    fn info(&self) -> &ProviderInfo;

    /// The next request, without its messages.
    fn request(&self) -> &Request;

    /// Makes a call that the turn pays for and its reader does not see.
    fn call_aside(&self, request: Box<Request>) -> BoxFuture<'_, Result<Box<Reply>>>;
}

pub(super) struct Summarizer<'a> {
    pub(super) compaction: &'a Compaction,
    pub(super) model: &'a dyn Model,
}

impl Summarizer<'_> {
    /// Reads the transcript in pieces that fit, each with the summary of all before it. It also
    /// returns whether any text had to be left out on the way.
    pub(super) async fn summarize(
        &self,
        mut so_far: Option<String>,
        transcript: &str,
        token_budget: u64,
    ) -> Result<(String, bool)> {
        let budget_bytes =
            usize::try_from(token_budget.saturating_mul(BYTES_PER_TOKEN)).unwrap_or(usize::MAX);
        let mut piece_bytes = (budget_bytes / 4 * 3).max(SMALLEST_PIECE_BYTES);
        let (mut rest, mut overflows, mut has_lost) = (transcript.to_owned(), 0, false);
        for pieces_left in (1..=MAX_SUMMARY_PIECES).rev() {
            let summary_bytes = piece_bytes / 3;
            has_lost |= rest.len() > piece_bytes.saturating_mul(pieces_left)
                || so_far.as_ref().is_some_and(|summary| summary.len() > summary_bytes);
            rest = text::head_and_tail(&rest, piece_bytes.saturating_mul(pieces_left)).into_owned();
            let end = if pieces_left == 1 { rest.len() } else { end_of_piece(&rest, piece_bytes) };
            let (piece, later) = rest.split_at_checked(end).unwrap_or((&rest, ""));
            let request = self.summary_request(so_far.as_deref(), piece, summary_bytes);
            so_far = match self.ask_for_summary(request, summary_bytes).await {
                Err(error)
                    if (error.kind() == ErrorKind::ContextOverflow || is_too_large(&error))
                        && overflows < MAX_OVERFLOW_RETRIES
                        && pieces_left > 1 =>
                {
                    (piece_bytes, overflows) = ((end / 2).max(SMALLEST_PIECE_BYTES), overflows + 1);
                    continue;
                }
                summary => Some(summary?),
            };
            rest = later.to_owned();
            if rest.is_empty() {
                has_lost |= so_far.as_ref().is_some_and(|summary| summary.len() > summary_bytes);
                break;
            }
        }
        Ok((so_far.unwrap_or_default(), has_lost))
    }

    async fn ask_for_summary(&self, request: Box<Request>, bytes: usize) -> Result<String> {
        let mut retries = 0;
        loop {
            let reply = self.model.call_aside(request.clone()).await;
            let is_empty = reply.as_ref().is_ok_and(|reply| reply.message.text().trim().is_empty());
            match reply.and_then(|reply| summary_of(&reply, bytes)) {
                Err(error)
                    if error.kind() == ErrorKind::InvalidOutput
                        && (is_empty || error.is_retryable())
                        && retries < MAX_EMPTY_RETRIES =>
                {
                    retries += 1
                }
                summary => return summary,
            }
        }
    }

    fn summary_request(
        &self,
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
        let ours = &self.model.request().options;
        // A limit that suits the turn's replies may be too low for a summary.
        let needed = (3 * summary_words(summary_bytes))
            .min(self.model.info().max_output_tokens.unwrap_or(u32::MAX));
        let mut options = QueryOptions {
            max_tokens: ours.max_tokens.map(|limit| limit.max(needed)),
            tags: ours.tags.clone(),
            ..QueryOptions::new()
        };
        if self.compaction.model.is_none() {
            (options.effort, options.vendor) = (ours.effort, ours.vendor.clone());
        }
        let model = self.compaction.model.as_ref().unwrap_or(&self.model.request().model);
        let mut request = Request::new(model, [Message::user(prompt)]);
        request.instructions = Some(self.compaction.summariser_instructions());
        request.options = Arc::new(options);
        request.is_one_off = true;
        Box::new(request)
    }
}

/// Where a piece of at most `bytes` ends: if it can, between two lines, so that no call is cut in two.
fn end_of_piece(text: &str, bytes: usize) -> usize {
    let end = text.floor_char_boundary(bytes);
    let line_end = text.get(..end).and_then(|piece| piece.rfind('\n')).map(|at| at + 1);
    line_end.filter(|at| end < text.len() && *at > end / 2).unwrap_or(end)
}

/// The number of words to ask for, so that the summary stays well within `bytes`.
fn summary_words(bytes: usize) -> u32 {
    (bytes / 10).clamp(10, 2000) as u32
}

/// The summary in `reply`. One that is empty or broke off early is an error, because it would stand
/// for the messages that it covers in every later request.
fn summary_of(reply: &Reply, bytes: usize) -> Result<String> {
    let (text, stop_reason) = (reply.message.text(), &reply.stop_reason);
    if *stop_reason == StopReason::CONTEXT_WINDOW_EXCEEDED {
        return Err(window_filled());
    }
    if *stop_reason == StopReason::REFUSAL {
        return Err(Error::new(ErrorKind::Refused, "the model refused to write a summary"));
    }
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
