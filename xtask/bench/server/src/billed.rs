//! Plays the model of the coding session, and keeps its bill.

use anyhow::{Result, ensure};
use common::{Backend, Bill, Cause, Loss, coding, words};

use crate::cache::{Cache, Prompt, Tokens};
use crate::events::{self, Call};
use crate::short_reply;

const SUMMARY_WORDS: usize = 1000;

#[derive(Default)]
pub struct Session {
    cache: Cache,
    step: usize,
    calls: usize,
    /// The size of the previous step's prompt, all of which the next should read from the cache.
    previous_tokens: usize,
    /// Why the next step's prompt cannot extend the previous one.
    excuse: Option<Cause>,
}

impl Session {
    /// Bills a request, and returns the events of its reply.
    pub fn answer(
        &mut self,
        backend: Backend,
        request: &[u8],
        is_full: bool,
        bill: &mut Bill,
    ) -> Result<Vec<String>> {
        let prompt = Prompt::read(backend, serde_json::from_slice(request)?)?;
        let (size, tokens) = (prompt.tokens(), self.cache.send(&prompt));
        bill.paid += tokens.price();
        bill.without_cache += size as f64;
        // Only compaction asks without tools.
        if prompt.tools == 0 {
            bill.summaries += 1;
            self.excuse = Some(Cause::Compaction);
            return Ok(events::text(backend, self.step, words(SUMMARY_WORDS)));
        }

        let (step, results) = (self.step, prompt.results);
        ensure!(bill.summaries > 0 || results == self.calls, "step {step} has {results} results");
        let read = self.previous_tokens.min(size);
        bill.ideal += Tokens { read, written: size - read, plain: 0 }.price();
        if tokens.read < self.previous_tokens {
            let cause = self.excuse.unwrap_or(Cause::Other);
            bill.losses.push(Loss { step, cause, unread_tokens: size - tokens.read });
        }

        let calls: Vec<_> = (coding::calls(step, is_full).into_iter().zip(self.calls..))
            .map(|((name, input), serial)| Call {
                serial,
                name,
                argument_pieces: vec![input.to_string()],
            })
            .collect();
        let loads_tools = calls.iter().any(|call| call.name == coding::SEARCH_TOOL);
        self.excuse = loads_tools.then_some(Cause::ToolsLoaded);
        (self.step, self.calls, self.previous_tokens) = (step + 1, self.calls + calls.len(), size);
        Ok(match calls.is_empty() {
            true => short_reply(backend, step),
            false => events::tool_calls(backend, step, &calls),
        })
    }
}
