//! One model call: its attempts, each a slot in a batch, as a single stream.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use tokio::sync::oneshot;

use super::engine::{Engine, Pace, task_ended};
use super::{encode::Source, jobs::Delivery, jobs::Place};
use crate::data::{error::Error, error::ErrorKind, error::Result, usage::Usage};
use crate::provider::http::failure::malformed_event;
use crate::provider::kit::batch::Outcome;
use crate::provider::{ProviderEvent, ProviderStream, Request};
use crate::util::sync::lock;

/// How many batches that fail as a whole, for other requests' sake, one call may be sent in.
const MAX_SENDS: u32 = 32;

/// A job has thousands of these, so a waiting call keeps neither its body nor its decoder.
struct Call {
    engine: Arc<Engine>,
    pace: Pace,
    source: Source,
    retries: u32,
    delay: Duration,
    decoded: VecDeque<ProviderEvent>,
}

/// A call's claim on a slot. Dropping it leaves the slot to the next call with the same request.
struct Ticket<'a> {
    engine: &'a Engine,
    place: Option<Place>,
    delivery: oneshot::Receiver<Delivery>,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let Some(place) = self.place else { return };
        let mut jobs = lock(&self.engine.jobs);
        if !matches!(self.delivery.try_recv(), Ok(Delivery::Again | Delivery::Unreached(_))) {
            jobs.release(place);
        }
    }
}

pub(super) fn stream(engine: Arc<Engine>, pace: Pace, request: Request) -> ProviderStream {
    let (retries, delay, decoded) = Default::default();
    let source = Source { request, rejected: None };
    let call = Box::new(Call { engine, pace, source, retries, delay, decoded });
    let events = stream::unfold(Some(call), |call| async {
        let mut call = call?;
        let event = call.next().await;
        let goes_on = !matches!(event, Err(_) | Ok(ProviderEvent::Done(_)));
        Some((event, goes_on.then_some(call)))
    });
    events.boxed()
}

impl Call {
    async fn next(&mut self) -> Result<ProviderEvent> {
        if self.decoded.is_empty() {
            match self.attempt().await? {
                Ok(events) => self.decoded = events,
                Err(error) => return self.retry(error),
            }
        }
        self.decoded.pop_front().ok_or_else(task_ended)
    }

    /// Takes a slot and waits for its reply. The outer error is one that must not be retried.
    async fn attempt(&self) -> Result<Result<VecDeque<ProviderEvent>>> {
        // The boxes keep these futures out of every waiting call.
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).boxed().await;
        }
        // Any other call learns of another process's batches before its own is sent.
        self.engine.load(self.source.request.collect_only).boxed().await?;
        let mut sends = 0;
        loop {
            let (place, delivery) = self.enter(&mut sends)?;
            let mut ticket = Ticket { engine: &self.engine, place: Some(place), delivery };
            let delivery = (&mut ticket.delivery).await;
            ticket.place = None;
            match delivery.map_err(|_| task_ended())? {
                Delivery::Outcome(Outcome::Reply(reply)) => {
                    // Until the reply is handed out, it stays for the next call with this request.
                    ticket.place = Some(place);
                    let events = self.hand_out(reply, place).boxed().await?;
                    ticket.place = None;
                    return Ok(events);
                }
                Delivery::Outcome(Outcome::Failed(error)) => return Ok(Err(error)),
                Delivery::Unreached(error) => return Err(error),
                Delivery::Again => {}
            }
        }
    }

    /// Counts in `sends` each slot that is new, and not one of an earlier process.
    fn enter(&self, sends: &mut u32) -> Result<(Place, oneshot::Receiver<Delivery>)> {
        let prepared = self.source.prepare(&self.engine.api)?;
        let is_new = lock(&self.engine.jobs).place_of(&prepared).is_none();
        if is_new && self.source.request.collect_only {
            let message = "the request is in no batch";
            return Err(Error::new(ErrorKind::Cancelled, message).with_unsent(true));
        }
        *sends += u32::from(is_new);
        if *sends > MAX_SENDS {
            let message = format!("the server refused {MAX_SENDS} batches with this request");
            return Err(Error::invalid_request(message));
        }
        self.engine.enter(prepared, self.pace)
    }

    /// Decodes a reply. One whose calls have side effects goes on record first, so that a later run
    /// that gets it again does not repeat them.
    async fn hand_out(
        &self,
        reply: Box<str>,
        place: Place,
    ) -> Result<Result<VecDeque<ProviderEvent>>> {
        let mut events = self.decode(&reply);
        let tools = &self.source.request.tools;
        let is_read_only =
            |name: &str| tools.iter().any(|tool| tool.name == name && tool.read_only);
        if let Ok(Some(ProviderEvent::Done(reply))) = events.as_mut().map(VecDeque::back_mut)
            && !reply.message.tool_uses().all(|call| is_read_only(&call.name))
        {
            reply.is_replayed = self.engine.note_delivery(place).await?;
        }
        Ok(events)
    }

    /// The events that the reply would have given as a stream, up to `Done`.
    fn decode(&self, reply: &str) -> Result<VecDeque<ProviderEvent>> {
        let (mut decoder, mut out) =
            (self.source.attempt(&self.engine.api)?.decoder, VecDeque::new());
        let events = self.engine.api.service.events(reply);
        let decoded = events.map_err(|fault| malformed_event(fault, reply)).and_then(|events| {
            events.iter().try_for_each(|data| decoder.decode(None, data, &mut out))
        });
        let mut usage = Usage { batch_requests: Some(1), ..Usage::default() };
        for event in &mut out {
            match event {
                ProviderEvent::Usage(reported) => {
                    usage.merge(**reported);
                    **reported = usage;
                }
                ProviderEvent::Done(reply) => {
                    let parts = reply.usage_by_model.iter_mut().map(|(_, part)| part);
                    parts
                        .chain([&mut reply.usage])
                        .for_each(|usage| usage.batch_requests = Some(1));
                }
                _ => {}
            }
        }
        let error = match decoded {
            Ok(()) if matches!(out.back(), Some(ProviderEvent::Done(_))) => return Ok(out),
            Ok(()) => Error::new(ErrorKind::Protocol, "the batch's result is no whole reply"),
            Err(error) => error,
        };
        usage.normalize();
        Err(self.engine.api.http.transport.scrub(error, &[]).with_usage(usage))
    }

    /// Turns a failed attempt into a retry event, or into the call's error.
    fn retry(&mut self, error: Error) -> Result<ProviderEvent> {
        let transport = &self.engine.api.http.transport;
        // Each retry waits for a whole batch, so a busy server gets no more of them than any other.
        let age = Duration::MAX;
        let delay =
            transport.retry_delay(&error, age, &mut self.retries, &mut self.source.rejected);
        let Some(delay) = delay else { return Err(error) };
        self.delay = delay;
        Ok(ProviderEvent::retry(error, self.delay))
    }
}
