//! The loop, which serves stateless calls and sessions alike. Read [`Turn::run_to_end`] first.

mod begin;
mod context;
mod journal;
mod model;
mod progress;
mod tools;
mod watch;

use std::sync::Arc;

pub(crate) use self::{
    begin::{Input, Launch},
    progress::Progress,
};
use self::{journal::Recorder, watch::TurnWatch};
use crate::{
    Agent, Error, ErrorKind, Event, Message, Outcome, PendingApproval, Result, StopReason,
    TurnSummary, Usage,
    event::Link,
    output::Expectation,
    provider::{ProviderInfo, Reply, Request},
    session::format::{Replied, Step},
    tool::{Scope, ToolSet},
};

const DEFAULT_MAX_TURNS: u32 = 500;
const DEFAULT_OUTPUT_RETRIES: u32 = 2;

struct Turn {
    agent: Agent,
    link: Arc<Link>,
    scope: Arc<Scope>,
    span: tracing::Span,
    provider: ProviderInfo,
    tools: ToolSet,
    /// Every request but for its messages.
    request: Request,
    expectation: Option<Expectation>,
    progress: Progress,
    /// Whether its calls need approval, which lasts through a resume by any agent.
    reviewed: bool,
    /// `None` for a stateless call.
    recorder: Option<Recorder>,
    /// The room for messages that overflows have shown.
    learned_room: Option<u64>,
}

enum Ending {
    /// With the last reply's `MessageStop` and what follows it, which wait for the commit.
    Completed(Vec<Event>),
    Suspended(PendingApproval),
}

/// What a reply leads to.
enum Next {
    RunTools,
    Continue,
    AskAgain(String),
    Fail(Error),
    Finish,
}

/// Runs a turn from its lease to its commit.
pub(crate) async fn run(launch: Box<Launch>, link: Arc<Link>) -> Result<TurnSummary> {
    // The turn is declared last, so a drop ends its model and tool calls before it is reported.
    let mut watch = TurnWatch::start(&launch);
    let mut turn = match Box::pin(begin::begin(launch, link, &mut watch)).await {
        Ok(turn) => turn,
        Err(error) => return Err(watch.fail(error)),
    };
    let ending = turn.run_to_end().await;
    Box::pin(turn.conclude(ending, watch)).await
}

impl Turn {
    async fn run_to_end(&mut self) -> Result<Ending> {
        let max_turns = self.request.options.max_turns.unwrap_or(DEFAULT_MAX_TURNS);
        // A resumed turn goes on counting. One that is resumed at its limit gets as many again.
        for round_trip in self.progress.replies % max_turns + 1..=max_turns {
            if !self.progress.calls.is_empty()
                && let Some(approval) = Box::pin(self.run_tools()).await?
            {
                return Ok(Ending::Suspended(approval));
            }
            let reply = self.ask_model().await?;
            if let Some(ending) = Box::pin(self.take_reply(reply, round_trip == max_turns)).await? {
                return Ok(ending);
            }
        }
        // The last reply's calls stay unrun, since the model could never hear what they did.
        let message =
            format!("the model was not done after {max_turns} round trips; raise `max_turns`");
        Err(Error::new(ErrorKind::MaxTurnsExceeded, message))
    }

    async fn take_reply(&mut self, reply: Box<Reply>, is_last: bool) -> Result<Option<Ending>> {
        let next = self.next_after(&reply, is_last);
        let Reply { message, usage, stop_reason } = *reply;
        let (turn_id, message) = (self.scope.turn_id, Arc::new(message));
        let step =
            Step::Reply(Replied { message: message.clone(), stop_reason: stop_reason.clone() });
        match &next {
            Next::RunTools | Next::Continue => self.record([step]).await?,
            Next::AskAgain(fault) => {
                let prompt = format!(
                    "Your answer is not valid: {fault}\nReply with only the corrected JSON."
                );
                self.record([step, Step::Prompt(Arc::new(Message::from_loop(prompt)))]).await?;
            }
            // The commit stores it.
            Next::Finish => _ = self.progress.apply(step),
            Next::Fail(_) => {}
        }
        for tool_use in message.tool_uses().cloned() {
            self.link.emit(Event::ToolUse { turn_id, tool_use }).await;
        }
        let stop = Event::MessageStop { turn_id, message, usage, stop_reason: stop_reason.clone() };
        if let Next::Finish = next {
            let results = self.refuse_unfinished_calls(&stop_reason);
            return Ok(Some(Ending::Completed([stop].into_iter().chain(results).collect())));
        }
        self.link.emit(stop).await;
        if let Next::Fail(error) = next { Err(error) } else { Ok(None) }
    }

    fn next_after(&self, Reply { message, stop_reason, .. }: &Reply, is_last: bool) -> Next {
        let whole = [StopReason::TOOL_USE, StopReason::END_TURN, StopReason::PAUSE_TURN];
        let has_calls = message.tool_uses().next().is_some();
        if has_calls && whole.contains(stop_reason) {
            return Next::RunTools;
        }
        if *stop_reason == StopReason::PAUSE_TURN {
            return Next::Continue;
        }
        let Some(expectation) = &self.expectation else { return Next::Finish };
        let retries = self.request.options.output_retries.unwrap_or(DEFAULT_OUTPUT_RETRIES);
        let (kind, fault) = if *stop_reason == StopReason::REFUSAL {
            (ErrorKind::Refused, "the model refused to answer".to_owned())
        } else if *stop_reason == StopReason::MAX_TOKENS {
            (ErrorKind::InvalidOutput, "the output limit cut the answer; raise `max_tokens`".into())
        } else if has_calls {
            (ErrorKind::InvalidOutput, format!("the model stopped ({stop_reason}) in a tool call"))
        } else {
            match (expectation.check)(message) {
                Ok(()) => return Next::Finish,
                Err(fault) if self.progress.output_retries < retries && !is_last => {
                    return Next::AskAgain(fault);
                }
                Err(fault) => {
                    (ErrorKind::InvalidOutput, format!("the answer is not valid: {fault}"))
                }
            }
        };
        Next::Fail(Error::new(kind, fault).with_raw_output(message.text()))
    }

    /// Commits, suspends or releases, and only then tells the reader.
    async fn conclude(
        mut self: Box<Self>,
        ending: Result<Ending>,
        watch: TurnWatch,
    ) -> Result<TurnSummary> {
        let (mut events, approval) = match ending {
            Ok(Ending::Completed(events)) => (events, None),
            Ok(Ending::Suspended(approval)) => (Vec::new(), Some(approval)),
            Err(error) => {
                let error = watch.fail(error);
                if let Some(recorder) = self.recorder.take() {
                    recorder.held.lease.release().await;
                }
                return Err(error);
            }
        };
        let (turn_id, ledger) = (self.scope.turn_id, self.scope.ledger());
        let summary = TurnSummary {
            turn_id,
            outcome: if approval.is_some() { Outcome::Suspended } else { Outcome::Completed },
            text: String::new(),
            messages: self.progress.messages(),
            usage: Usage::sum(&ledger),
            ledger,
            stop_reason: self.progress.stop_reason.clone().unwrap_or(StopReason::END_TURN),
            approval,
        };
        if let Err(error) = self.link.begin_commit() {
            return Err(watch.fail(error));
        }
        let summary = match self.recorder.take() {
            Some(recorder) => {
                recorder.conclude(&self.progress, &self.scope, summary, watch).await?
            }
            None => watch.finish(Ok(summary))?,
        };
        if let Some(PendingApproval { id, tool_use }) = summary.approval.clone() {
            events.push(Event::ApprovalRequest { turn_id, approval_id: id, tool_use });
        }
        events.push(Event::TurnEnd { turn_id, outcome: summary.outcome, usage: summary.usage });
        for event in events {
            self.link.emit(event).await;
        }
        Ok(summary)
    }
}
