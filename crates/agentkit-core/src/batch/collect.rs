//! Waits for a batch to end, and hands its results to the calls.

use std::{collections::HashMap, time::Duration};

use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep};

use super::engine::{Engine, Pace};
use super::{record::Header, service::Outcome, service::Status};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::util::sync::lock;

/// Three times what the vendors give a batch, so that it outlasts an outage too.
const LONGEST_WAIT: Duration = Duration::from_secs(72 * 3600);
/// How many polls in a row may fail in a way that does not look passing, such as with a 404.
const MAX_REFUSED_POLLS: u32 = 3;

pub(super) fn deadline() -> Instant {
    Instant::now() + LONGEST_WAIT
}

/// The position of a result's request in the job, if it is one of the job's.
pub(super) fn position(header: &Header, custom_id: &str) -> Option<usize> {
    custom_id.strip_prefix(&header.id)?.strip_prefix('-')?.parse().ok()
}

impl Engine {
    /// Returns when the results were handed out, or no call waits for them. `lost_reply` is the
    /// error of a create that may have succeeded. An error leaves the job in the record.
    pub(super) async fn collect(
        &self,
        number: usize,
        pace: Pace,
        lost_reply: Option<Error>,
    ) -> Result<()> {
        let Some(header) = self.with_job(number, |job| job.header.clone()) else { return Ok(()) };
        let id = match &header.vendor_id {
            Some(id) => id.clone(),
            None => {
                let Some(id) = self.look_up(&header, pace).await? else {
                    self.void(number, &header.id, lost_reply.as_ref()).await;
                    return Ok(());
                };
                self.confirm(number, &header.id, &id).await;
                id
            }
        };
        let (deadline, mut refusals) = (deadline(), 0);
        while self.with_job(number, |job| job.waiting > 0) == Some(true) {
            let mut pause = pace.poll_interval;
            let cause = match self.poll(number, &header, &id).await {
                Ok(true) => break,
                Ok(false) => {
                    refusals = 0;
                    Error::new(ErrorKind::Timeout, "it has not ended in 72 hours")
                }
                Err(error) => {
                    tracing::warn!(%error, batch = id, "a batch could not be read");
                    refusals = if error.is_retryable() { 0 } else { refusals + 1 };
                    pause = pause.max(error.retry_after().unwrap_or_default());
                    error
                }
            };
            if refusals == MAX_REFUSED_POLLS || Instant::now() + pause > deadline {
                let message = format!(
                    "the results of the batch {id} are out of reach: {cause}. It stays in the \
                     record `{}`, so run again to collect them",
                    self.name
                );
                return Err(Error::new(ErrorKind::Protocol, message).with_source(cause));
            }
            sleep(pause).await;
        }
        Ok(())
    }

    /// Asks once. Returns whether the batch has ended, and its results were handed out.
    async fn poll(&self, number: usize, header: &Header, id: &str) -> Result<bool> {
        let (http, service) = (self.connection(header), &self.api.service);
        let Status { has_ended, processed, results, bad_lines, failure, clean_up } =
            service.status(&http, id).await?;
        let Some((slots, had_ended)) = self.with_job(number, |job| {
            job.processed = processed;
            (job.len(), std::mem::replace(&mut job.has_ended, has_ended))
        }) else {
            return Ok(true);
        };
        if !has_ended {
            return Ok(false);
        }
        // This comes first, since the process may exit as soon as the last call has its result.
        if let Some(request) = clean_up.filter(|_| !had_ended)
            && let Err(error) = http.json::<IgnoredAny>(request).await
            && error.status() != Some(404)
        {
            tracing::warn!(%error, batch = id, "a batch's input file could not be deleted");
        }
        lock(&self.jobs).make_room();
        let is_refused_for_lines = results.is_empty() && !bad_lines.is_empty();
        let mut is_missing = vec![true; slots];
        for download in results {
            let mut answer = http.open(download).await?;
            while let Some(line) = answer.line().await? {
                let Some((custom_id, outcome)) = service.result(&line) else { continue };
                let Some(at) = position(header, &custom_id).filter(|at| *at < slots) else {
                    continue;
                };
                is_missing[at] = false;
                let outcome = match outcome {
                    Outcome::Failed(error) => Outcome::Failed(answer.scrub(error)),
                    reply => reply,
                };
                lock(&self.jobs).deliver((number, at), outcome);
                // The calls use up their results, so that those do not pile up.
                tokio::task::coop::consume_budget().await;
            }
        }
        let failure = failure.unwrap_or_else(|| {
            let message = format!(
                "the batch {id} has no result for this request that can be read and is within \
                 `max_event_bytes`"
            );
            Error::new(ErrorKind::Protocol, message)
        });
        // A line's number is its position only if no call was dropped before the batch was sent.
        let bad_lines: HashMap<_, _> =
            bad_lines.into_iter().filter(|_| slots == header.size).collect();
        let mut jobs = lock(&self.jobs);
        for at in (0..slots).filter(|at| is_missing[*at]) {
            match bad_lines.get(&at) {
                None if is_refused_for_lines => jobs.skip((number, at)),
                own => jobs.deliver((number, at), Outcome::Failed(own.unwrap_or(&failure).clone())),
            }
        }
        Ok(true)
    }
}
