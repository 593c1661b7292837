//! Plays the model of the `bill` workloads, and keeps their bill.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use common::trace::{self, Trace};
use common::{Backend, Bill, Cause, Loss, Scenario, coding, fleet, tool, words};
use serde_json::{Value, json};

use crate::cache::{Cache, Tokens};
use crate::events::{Call, Reply};
use crate::prompt::{Lifetime, Prompt};

const SUMMARY_WORDS: usize = 1000;
/// In `bill-real`, the model fetches this much back after so many steps, if anything is cleared.
const FETCHED_BYTES: usize = 4096;
const STEPS_PER_FETCH: usize = 20;

#[derive(Default)]
pub struct Model {
    cache: Cache,
    perfect_cache: Cache,
    trace: Option<Trace>,
    step: usize,
    calls: usize,
    /// How much of the previous step's prompt was cached, all of which the next should read.
    cached_tokens: usize,
    cleared_results: usize,
    /// Why the next step's prompt may not extend the previous one.
    excuse: Option<Cause>,
    /// The size of each result so far, when it was new.
    result_sizes: Vec<usize>,
    fetch_due: usize,
    /// The id of the previous step's fetch, and the bytes that its result must have.
    fetch: Option<(String, usize)>,
}

/// What the model says at a step, and the tools that it calls.
type Answer = (Vec<String>, Vec<(&'static str, Value)>);

impl Model {
    /// Bills a request, and returns the events of its reply.
    pub fn answer(
        &mut self,
        backend: Backend,
        scenario: Scenario,
        request: &[u8],
        bill: &mut Bill,
    ) -> Result<Vec<String>> {
        if let (Scenario::Trace(number), None) = (scenario, &self.trace) {
            self.trace = Some(Trace::load(number)?);
        }
        let prompt = Prompt::read(backend, &serde_json::from_slice(request)?)?;
        let now = self.time_of(self.step);
        let tokens = self.cache.send(&prompt, now);
        bill.paid += tokens.price;
        bill.ideal += self.perfect_cache.send_perfectly(&prompt, !prompt.has_tools, now).price;
        bill.largest_prompt = bill.largest_prompt.max(prompt.tokens());

        let (round, first_serial) = (self.step + bill.summaries, self.calls);
        let (text, calls) = match scenario {
            Scenario::Fleet(_) => self.fleet_answer(&prompt)?,
            // Only compaction asks without tools.
            _ if !prompt.has_tools => {
                bill.summaries += 1;
                self.excuse = Some(Cause::Compaction);
                (words(SUMMARY_WORDS).map(String::from).collect(), Vec::new())
            }
            _ => {
                self.check(&prompt, tokens, bill)?;
                self.session_answer(scenario, &prompt, bill)?
            }
        };
        self.calls += calls.len();
        let calls = (calls.into_iter().zip(first_serial..)).map(|((name, input), serial)| Call {
            serial,
            name,
            argument_pieces: vec![input.to_string()],
        });
        let deltas = text.iter().map(String::as_str).collect();
        Ok(Reply { round, deltas, calls: calls.collect(), tokens }.events(backend))
    }

    /// Only a trace has pauses.
    fn time_of(&self, step: usize) -> Duration {
        let step = self.trace.as_ref().and_then(|trace| trace.steps.get(step));
        step.map_or(Duration::ZERO, |step| step.time)
    }

    /// Checks that a session's request lacks no result, and notes if it lost the cache.
    fn check(&mut self, prompt: &Prompt, tokens: Tokens, bill: &mut Bill) -> Result<()> {
        let (step, results) = (self.step, &prompt.results);
        let count = results.len();
        ensure!(bill.summaries > 0 || count == self.calls, "step {step} has {count} results");
        if let Some((call, bytes)) = self.fetch.take() {
            let is_fetched = results.iter().any(|(id, text)| *id == call && text.len() >= bytes);
            ensure!(is_fetched, "step {step} lacks the {bytes} bytes that were fetched back");
        }
        let new = results.iter().skip(self.result_sizes.len());
        self.result_sizes.extend(new.map(|(_, text)| text.len()));

        let cleared = results.iter().filter_map(|(_, text)| cleared_id(text)).count();
        let has_cleared = cleared > std::mem::replace(&mut self.cleared_results, cleared);
        let pause = self.time_of(step) - self.time_of(step.saturating_sub(1));
        let excuse = self.excuse.take();
        if tokens.read < std::mem::replace(&mut self.cached_tokens, tokens.read + tokens.written) {
            let cause = match excuse {
                _ if pause > Lifetime::named(prompt.backend, &Value::Null).time => Cause::Expiry,
                Some(Cause::Compaction) => Cause::Compaction,
                _ if has_cleared => Cause::Clearing,
                other => other.unwrap_or(Cause::Other),
            };
            bill.losses.push(Loss { step, cause, unread_tokens: tokens.written + tokens.plain });
        }
        Ok(())
    }

    fn session_answer(
        &mut self,
        scenario: Scenario,
        prompt: &Prompt,
        bill: &mut Bill,
    ) -> Result<Answer> {
        let step = self.step;
        self.step += 1;
        let Some(trace) = &self.trace else {
            let calls = coding::calls(step, matches!(scenario, Scenario::CodingFull(_)));
            let loads_tools = calls.iter().any(|(name, _)| *name == coding::SEARCH_TOOL);
            self.excuse = loads_tools.then_some(Cause::ToolsLoaded);
            return Ok((if calls.is_empty() { short_text() } else { Vec::new() }, calls));
        };
        let Some(traced) = trace.steps.get(step) else { bail!("the trace has no step {step}") };
        let text = (traced.text_bytes > 0).then(|| trace::filler(traced.text_bytes));
        let mut calls: Vec<_> = traced.calls.clone().map(|n| trace.calls[n].request(n)).collect();
        // A fetch that is due at an answer waits for the next step with calls.
        if step >= self.fetch_due && !calls.is_empty() {
            self.fetch_due = (step / STEPS_PER_FETCH + 1) * STEPS_PER_FETCH;
            if let Some((id, bytes)) = self.result_to_fetch(prompt) {
                self.fetch = Some((format!("call_{}", self.calls + calls.len()), bytes));
                calls.push((tool::RECALL, json!({"id": id, "limit": FETCHED_BYTES})));
                bill.fetches += 1;
            }
        }
        Ok((text.into_iter().collect(), calls))
    }

    /// The newest cleared result that fills a fetch, or else the largest, and the bytes it gives.
    fn result_to_fetch<'a>(&self, prompt: &'a Prompt) -> Option<(&'a str, usize)> {
        let sized = prompt.results.iter().zip(&self.result_sizes);
        let cleared = sized.filter_map(|((_, text), size)| Some((cleared_id(text)?, *size)));
        cleared.map(|(id, size)| (id, size.min(FETCHED_BYTES))).max_by_key(|(_, bytes)| *bytes)
    }

    fn fleet_answer(&mut self, prompt: &Prompt) -> Result<Answer> {
        let (round, place) =
            (self.step / fleet::REQUESTS_PER_ROUND, self.step % fleet::REQUESTS_PER_ROUND);
        self.step += 1;
        Ok(match (place, prompt.results.len()) {
            (0, 0) => (Vec::new(), vec![("Read", json!({"path": fleet::path(round)}))]),
            (1 | 2, 1) => (short_text(), Vec::new()),
            (3, 0) => (vec![fleet::EXTRACTED.into()], Vec::new()),
            (_, results) => bail!("request {place} of round {round} has {results} results"),
        })
    }
}

fn short_text() -> Vec<String> {
    words(Scenario::SHORT_REPLY).map(String::from).collect()
}

/// The id in the note that agentkit leaves for a cleared result.
fn cleared_id(result: &str) -> Option<&str> {
    result.split_once(tool::CLEARED_MARK)?.1.split([']', ',']).next()
}
