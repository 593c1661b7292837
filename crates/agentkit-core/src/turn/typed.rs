//! The calls that run a turn for a value.

use std::{pin::Pin, sync::Arc, task::Context, task::Poll, task::ready};

use async_trait::async_trait;
use futures::{Stream, StreamExt};
use serde_json::Value;

use super::{control::TurnHandle, start::Launch, stream::EventStream};
use crate::data::summary::{Outcome, TurnSummary};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, message::Message, message::Role,
    message::StopReason,
};
use crate::event::Event;
use crate::output::{OutputCheck, partial::PartialAnswer, schema::OutputSchema, schema::Reader};
use crate::provider::Reply;
use crate::tool::hook::{Hook, Verdict, step::TurnContext};

/// A checked value, and the turn that produced it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output<T> {
    /// The value.
    pub value: T,
    /// The turn, with its usage and the raw text.
    pub turn: TurnSummary,
}

impl<T> Output<T> {
    pub(crate) fn read(turn: TurnSummary, reader: &Reader<T>) -> Result<Self> {
        let failure = match turn.messages.last().map(|reply| reader.read(reply)) {
            _ if turn.outcome == Outcome::Suspended => {
                let message = "the turn is suspended for approval or a result; answer, and ask `resume_turn` for the output";
                return Err(Error::new(ErrorKind::TurnPending, message).with_summary(turn));
            }
            _ if turn.stop_reason == StopReason::STOPPED => Error::new(
                ErrorKind::InvalidOutput,
                "a hook stopped the turn before it had an answer",
            ),
            Some(Ok(value)) => return Ok(Output { value, turn }),
            _ => Error::new(
                ErrorKind::InvalidOutput,
                "the answer is not of the type that was asked for",
            ),
        };
        Err(failure.with_ledger(turn.ledger).with_raw_output(turn.text))
    }
}

impl EventStream {
    /// Runs the turn, tools and all, for a value of type `T`.
    ///
    /// The schema comes from the type, and the provider's structured output enforces as much of it
    /// as it can. The answer is checked against all of it, and one that fails is asked for again
    /// with the fault, up to `output_retries` times. A session commits only a valid answer.
    ///
    /// # Errors
    /// `InvalidOutput` if no answer was valid or the output limit cut it, and `Refused`; both keep
    /// [`raw_output`](Error::raw_output) and the usage. `TurnPending` if the turn was suspended.
    /// `Config` if the stream has already been polled. Else the turn's error.
    #[cfg(feature = "schemars")]
    pub async fn output<T>(self) -> Result<Output<T>>
    where
        T: serde::de::DeserializeOwned + schemars::JsonSchema + 'static,
    {
        self.output_stream().finish().await
    }

    /// Runs the turn for a JSON value that fits a schema given at run time. A `Value` holds numbers
    /// of 64 bits; for longer ones ask for strings, or read the turn's text.
    ///
    /// # Errors
    /// `InvalidOutput` if no answer was valid or the output limit cut it, and `Refused`; both keep
    /// [`raw_output`](Error::raw_output) and the usage. `TurnPending` if the turn was suspended.
    /// `Config` if the stream has already been polled. Else the turn's error.
    pub async fn output_json(self, schema: &OutputSchema) -> Result<Output<Value>> {
        self.output_json_stream(schema).finish().await
    }

    /// Asks for a value as [`output`](Self::output) does, and returns a stream on which you can
    /// watch it grow or add a check of your own.
    #[cfg(feature = "schemars")]
    pub fn output_stream<T>(self) -> OutputStream<T>
    where
        T: serde::de::DeserializeOwned + schemars::JsonSchema + 'static,
    {
        OutputStream::new(self, Reader::of())
    }

    /// The streamed form of [`output_json`](Self::output_json).
    pub fn output_json_stream(self, schema: &OutputSchema) -> OutputStream<Value> {
        OutputStream::new(self, Ok(Reader { schema: schema.clone(), convert: Ok }))
    }
}

/// The events of a turn that ends in a value; see [`EventStream::output_json_stream`].
///
/// It is read, and cancelled by a drop, as an [`EventStream`] is.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, OutputSchema, json};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> agentkit_core::Result<()> {
/// let model = ScriptedProvider::new([ScriptedReply::text(r#"{"title": "Soft rain"}"#)]);
/// let agent = Agent::builder().provider(model).build()?;
/// let schema = OutputSchema::new(json!({"type": "object", "required": ["title"]}))?;
///
/// let mut stream = agent.stream("Name a poem.").output_json_stream(&schema);
/// while let Some(event) = stream.next().await {
///     event?;
///     if let Some(title) = stream.partial().and_then(|poem| poem["title"].as_str()) {
///         assert!("Soft rain".starts_with(title));
///     }
/// }
/// assert_eq!(stream.finish().await?.value["title"], "Soft rain");
/// # Ok(())
/// # }
/// ```
#[must_use = "a turn does nothing until its stream is polled"]
pub struct OutputStream<T> {
    events: EventStream,
    /// An error here has cancelled the turn, and is reported in place of the cancellation.
    reader: Result<Reader<T>>,
    answer: PartialAnswer,
}

impl<T: 'static> OutputStream<T> {
    fn new(events: EventStream, reader: Result<Reader<T>>) -> Self {
        Self { events, reader, answer: PartialAnswer::default() }.set_up(|launch, reader| {
            launch.output_check = Some(OutputCheck {
                format: reader.schema.format.clone(),
                check: Arc::new(move |reply| reader.read(reply).map(drop)),
            });
        })
    }

    /// Adds a check of your own, for each value that fits the schema. [`Verdict::Retry`] sends its
    /// text to the model, within `output_retries`, and an error fails the turn. Several run in order.
    ///
    /// A validator is code and is not stored, so add it again to the stream of a resumed turn. If an
    /// event has already been read, the turn fails with `Config`.
    pub fn validator<F>(self, check: impl Fn(T, TurnContext) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Verdict>> + Send + 'static,
    {
        self.set_up(|launch, reader| {
            let earlier = launch.validator.take();
            launch.validator = Some(Arc::new(Validator { earlier, reader, check }));
        })
    }

    fn set_up(mut self, change: impl FnOnce(&mut Launch, Reader<T>)) -> Self {
        self.reader = self.reader.and_then(|reader| {
            let late = "typed output must be asked for before the stream's first event is read";
            let launch = self.events.unstarted.as_mut().ok_or_else(|| Error::config(late))?;
            change(launch, reader.clone());
            Ok(reader)
        });
        if self.reader.is_err() {
            self.events.unstarted = None;
            self.events.handle().cancel();
        }
        self
    }

    /// The next event, or `None` once the turn is over. Dropping this future loses no event.
    #[allow(clippy::should_implement_trait, reason = "it saves importing `StreamExt`")]
    pub fn next(&mut self) -> impl Future<Output = Option<Result<Event>>> + Unpin + Send {
        StreamExt::next(self)
    }

    /// The answer as far as the events read so far have written it, or `None` before it begins.
    ///
    /// Strings, arrays and objects grow with each `TextDelta`, and a number appears once it is
    /// whole. **It is not checked**, and it starts again with each `MessageStart` and `Retry`.
    pub fn partial(&self) -> Option<&Value> {
        self.reader.as_ref().ok()?.schema.unwrapped(self.answer.value()?)
    }

    /// A handle that steers or cancels this turn from any thread.
    pub fn handle(&self) -> TurnHandle {
        self.events.handle()
    }

    /// Runs the turn to its end, skipping the events that are left, and returns the checked value.
    ///
    /// # Errors
    /// As [`EventStream::output_json`], also if the stream has already yielded the error.
    pub async fn finish(self) -> Result<Output<T>> {
        let reader = self.reader?;
        Output::read(self.events.finish_partial().await?, &reader)
    }
}

impl<T> Stream for OutputStream<T> {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let stream = self.get_mut();
        let event = ready!(stream.events.poll_next_unpin(cx));
        match (&event, &stream.reader) {
            (Some(Err(_)), Err(error)) => {
                return Poll::Ready(Some(Err(error.clone())));
            }
            (Some(Ok(Event::TextDelta { text, .. })), _) => stream.answer.push(text),
            (Some(Ok(Event::MessageStart { .. } | Event::Retry { .. })), _) => {
                stream.answer = PartialAnswer::default();
            }
            _ => {}
        }
        Poll::Ready(event)
    }
}

impl<T> std::fmt::Debug for OutputStream<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OutputStream").field("events", &self.events).finish_non_exhaustive()
    }
}

/// The hook through which a caller's own check judges a typed answer.
struct Validator<T, C> {
    /// The validator that was added before this one, and is asked first.
    earlier: Option<Arc<dyn Hook>>,
    reader: Reader<T>,
    check: C,
}

#[async_trait]
impl<T: 'static, C, F> Hook for Validator<T, C>
where
    C: Fn(T, TurnContext) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Verdict>> + Send,
{
    async fn after_model(&self, reply: &Reply, turn: &TurnContext) -> Result<Verdict> {
        if let Some(earlier) = &self.earlier
            && let retry @ Verdict::Retry(_) = earlier.after_model(reply, turn).await?
        {
            return Ok(retry);
        }
        let value = answer(reply, turn).and_then(|answer| self.reader.read(&answer).ok());
        // A reply that has no value is left to the schema's check, which runs next.
        let Some(verdict) = value.map(|value| (self.check)(value, turn.clone())) else {
            return Ok(Verdict::Accept);
        };
        verdict.await
    }
}

/// The message that the schema's check reads, if `reply` is a whole final answer.
///
/// Hooks get a paused reply with all its parts, but the value comes from the last part alone. If
/// the validator read any other text, a value could be returned that it had never seen.
fn answer(reply: &Reply, turn: &TurnContext) -> Option<Message> {
    if Error::partial_answer(&reply.stop_reason).is_some()
        || reply.message.tool_uses().next().is_some()
    {
        return None;
    }
    let paused = turn.messages().iter().rev().take_while(|m| m.role == Role::Assistant);
    let earlier_blocks = paused.map(|part| part.content.len()).sum();
    Some(Message::new(Role::Assistant, reply.message.content.iter().skip(earlier_blocks).cloned()))
}
