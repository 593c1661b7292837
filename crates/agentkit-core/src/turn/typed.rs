//! The calls that run a turn for a value.

use std::sync::Arc;

use serde_json::Value;

use super::stream::EventStream;
use crate::data::{error::Error, error::ErrorKind, error::Result, message::StopReason};
use crate::event::{Outcome, TurnSummary};
use crate::output::{OutputCheck, schema::OutputSchema};

/// A checked value, and the turn that produced it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output<T> {
    /// The value.
    pub value: T,
    /// The turn, with its usage and the raw text.
    pub turn: TurnSummary,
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
        let schema = crate::output::schema::schema_of::<T>()?;
        self.run_for(&schema, |value| crate::schema::check::deserialize(&value)).await
    }

    /// Runs the turn for a JSON value that fits a schema given at run time. A `Value` holds numbers
    /// of 64 bits; for longer ones ask for strings, or read the turn's text.
    ///
    /// # Errors
    /// `InvalidOutput` if no answer was valid or the output limit cut it, and `Refused`; both keep
    /// [`raw_output`](Error::raw_output) and the usage. `TurnPending` if the turn was suspended.
    /// `Config` if the stream has already been polled. Else the turn's error.
    pub async fn output_json(self, schema: &OutputSchema) -> Result<Output<Value>> {
        self.run_for(schema, Ok).await
    }

    async fn run_for<T: 'static>(
        mut self,
        schema: &OutputSchema,
        convert: fn(Value) -> Result<T, String>,
    ) -> Result<Output<T>> {
        let launch = self.unstarted.as_mut().ok_or_else(|| {
            Error::config("typed output must be asked for before the stream's first event is read")
        })?;
        let judge = schema.clone();
        launch.output_check = Some(OutputCheck {
            format: schema.format.clone(),
            check: Arc::new(move |reply| judge.read(reply).and_then(convert).map(drop)),
        });
        let turn = self.finish().await?;
        let failure = match turn.messages.last().map(|reply| schema.read(reply).and_then(convert)) {
            _ if turn.outcome == Outcome::Suspended => Error::new(
                ErrorKind::TurnPending,
                "the turn is suspended for approval or a result; answer, and ask `resume_turn` for the output",
            ),
            _ if turn.stop_reason == StopReason::STOPPED => Error::new(
                ErrorKind::InvalidOutput,
                "a hook stopped the turn before it had an answer",
            ),
            Some(Ok(value)) => return Ok(Output { value, turn }),
            _ => Error::new(ErrorKind::InvalidOutput, "the answer no longer reads as it did"),
        };
        Err(failure.with_ledger(turn.ledger).with_raw_output(turn.text))
    }
}
