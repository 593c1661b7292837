//! A job's task: waits for its calls, records and creates its batch, and hands out the results.

use std::{collections::HashMap, sync::Arc, time::Duration, time::SystemTime};

use serde::{Deserialize, de::IgnoredAny};
use tokio::time::{Instant, sleep, timeout_at};

use super::engine::{Engine, Pace};
use super::record::{Change, Header, Record};
use super::{encode, jobs::Draft, jobs::Job, lookup::Lookup};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::http::exchange::Exchange;
use crate::provider::kit::batch::{Outcome, Status, cancelled};
use crate::util::sync::lock;

/// Three times what the vendors give a batch, so that it outlasts an outage too.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(72 * 3600);
/// How many polls in a row may fail in a way that does not look passing, such as with a 404.
const MAX_REFUSED_POLLS: u32 = 3;
/// A steady trickle of calls keeps a batch open for at most this many times `gather_time`.
const MAX_GATHER_TIMES: u32 = 60;

#[derive(Deserialize)]
struct Created {
    id: String,
}

pub(super) struct Task {
    pub(super) engine: Arc<Engine>,
    /// The job's number in [`Engine::jobs`].
    pub(super) number: usize,
    pub(super) pace: Pace,
}

impl Task {
    /// Once the job is sent, this runs only while a call waits for it.
    pub(super) async fn run(self) {
        let mut lost_reply = self.submit().await;
        loop {
            let outcome = self.collect(lost_reply.take()).await;
            let mut jobs = lock(&self.engine.jobs);
            if let Err(error) = outcome {
                jobs.fail_waiting(self.number, &error);
            }
            match jobs.by_number.get_mut(&self.number) {
                Some(job) if job.waiting > 0 => {}
                Some(job) => return job.task = None,
                None => return,
            }
        }
    }

    /// Sends the job if it is a draft. Returns the error of a create that may have succeeded.
    async fn submit(&self) -> Option<Error> {
        self.gather().await?;
        let _sending = self.engine.sending.lock().await;
        let (mut header, draft) =
            self.with_job(|job| Some((job.header.clone(), job.draft.take()?)))??;
        header.size = draft.lines.iter().flatten().count();
        let (size, bytes) = (header.size, draft.bytes);
        // A gateway may take less than the vendor, so the calls go again in smaller batches.
        let shown = |error: Error| {
            let is_too_large = error.status() == Some(413) && size > 1;
            if is_too_large {
                lock(&self.engine.jobs).learned_max_bytes = Some(bytes / 2);
            }
            (!is_too_large).then_some(error)
        };
        let create = match self.stage(&mut header, draft).await {
            Ok(Some(create)) => create,
            unsent => {
                let error = unsent.err().and_then(shown);
                lock(&self.engine.jobs).void(self.number, error.as_ref());
                return None;
            }
        };
        match self.engine.connection(&header).json::<Created>(create).await {
            Ok(created) => self.confirm(&header.id, &created.id).await,
            Err(error) if was_refused(&error) => {
                self.void(&header.id, shown(error).as_ref()).await;
            }
            Err(error) => return Some(error),
        }
        None
    }

    /// Waits until the draft takes no more calls. `None` if the job is no draft.
    async fn gather(&self) -> Option<()> {
        let latest = Instant::now() + self.pace.gather_time * MAX_GATHER_TIMES;
        loop {
            let wait = self.with_job(|job| {
                let draft = job.draft.as_mut()?;
                let due = latest.min(draft.joined_at + self.pace.gather_time);
                draft.is_closed |= due <= Instant::now();
                Some((!draft.is_closed).then(|| (due, draft.on_close.clone())))
            })??;
            let Some((due, on_close)) = wait else { return Some(()) };
            let _ = timeout_at(due, on_close.notified()).await;
            // Calls that were kept from running by a busy thread still join.
            tokio::task::yield_now().await;
        }
    }

    /// Does all that comes before the create and costs nothing. The record is written last.
    /// `None` if that shows that another process has sent some of the calls, so all must enter again.
    async fn stage(&self, header: &mut Header, draft: Draft) -> Result<Option<Exchange>> {
        if header.size == 0 || lock(&self.engine.jobs).is_cancelled {
            return Err(cancelled());
        }
        let (http, service) = (self.engine.connection(header), &self.engine.api.service);
        let newest = service.list(&http, None, 1).await.map_err(|error| match error.status() {
            Some(404 | 405 | 501) => {
                let message = format!("the server of {http:?} has no batch API: {error}");
                Error::new(ErrorKind::Unsupported, message)
            }
            _ => error,
        })?;
        header.newer_than = newest.batches.into_iter().next().map(|batch| batch.id);
        let lines = draft.lines.into_iter().flatten().collect();
        let lines = encode::join(self.engine.api.clone(), header.id.clone(), lines);
        let create = service.stage(&http, &header.id, lines).await?;
        header.created_at = SystemTime::now();

        let mut record = self.engine.record.lock().await;
        self.with_job(|job| job.header = header.clone());
        let add = self.engine.write(&mut record, |jobs| jobs.unsent(self.number).map(Change::Add));
        let is_recorded = add.await?;
        self.with_job(|job| job.is_recorded = is_recorded);
        Ok(is_recorded.then_some(create))
    }

    /// Returns when the results were handed out, or no call waits for them. `lost_reply` is the
    /// error of a create that may have succeeded. An error leaves the job in the record.
    async fn collect(&self, lost_reply: Option<Error>) -> Result<()> {
        let Some(header) = self.with_job(|job| job.header.clone()) else { return Ok(()) };
        let id = match &header.vendor_id {
            Some(id) => id.clone(),
            None => {
                let Some(id) = Lookup::new(&self.engine, &header).run(self.pace).await? else {
                    self.void(&header.id, lost_reply.as_ref()).await;
                    return Ok(());
                };
                self.confirm(&header.id, &id).await;
                id
            }
        };
        let (deadline, mut refusals) = (Instant::now() + LONGEST_WAIT, 0);
        while self.with_job(|job| job.waiting > 0) == Some(true) {
            let mut pause = self.pace.poll_interval;
            let cause = match self.poll(&header, &id).await {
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
                    self.engine.name
                );
                return Err(Error::new(ErrorKind::Protocol, message).with_source(cause));
            }
            sleep(pause).await;
        }
        Ok(())
    }

    /// Asks once. Returns whether the batch has ended, and its results were handed out.
    async fn poll(&self, header: &Header, id: &str) -> Result<bool> {
        let (http, service) = (self.engine.connection(header), &self.engine.api.service);
        let Status { has_ended, processed, results, bad_lines, failure, clean_up } =
            service.status(&http, id).await?;
        let Some((slots, had_ended)) = self.with_job(|job| {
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
        lock(&self.engine.jobs).make_room();
        let is_refused_for_lines = results.is_empty() && !bad_lines.is_empty();
        let mut is_missing = vec![true; slots];
        for download in results {
            let mut answer = http.open(download).await?;
            while let Some(line) = answer.line().await? {
                let Some((custom_id, outcome)) = service.result(&line) else { continue };
                let Some(at) = header.position(&custom_id).filter(|at| *at < slots) else {
                    continue;
                };
                is_missing[at] = false;
                let outcome = match outcome {
                    Outcome::Failed(error) => Outcome::Failed(answer.scrub(error)),
                    reply => reply,
                };
                lock(&self.engine.jobs).deliver((self.number, at), outcome);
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
        let mut jobs = lock(&self.engine.jobs);
        for at in (0..slots).filter(|at| is_missing[*at]) {
            match bad_lines.get(&at) {
                None if is_refused_for_lines => jobs.skip((self.number, at)),
                own => jobs
                    .deliver((self.number, at), Outcome::Failed(own.unwrap_or(&failure).clone())),
            }
        }
        Ok(true)
    }

    /// Notes the vendor's id for a job.
    async fn confirm(&self, id: &str, vendor_id: &str) {
        self.settle(&mut *self.engine.record.lock().await, id, Some(vendor_id)).await;
        self.with_job(|job| job.header.vendor_id = Some(vendor_id.into()));
    }

    /// Removes a recorded job that the vendor does not have. Its calls get `error`, or try again.
    async fn void(&self, id: &str, error: Option<&Error>) {
        let mut record = self.engine.record.lock().await;
        self.settle(&mut record, id, None).await;
        lock(&self.engine.jobs).void(self.number, error);
    }

    /// The batch itself is on record, so a later process can look up what this write would have told it.
    async fn settle(&self, record: &mut Record, id: &str, vendor_id: Option<&str>) {
        if let Err(error) = self.engine.write(record, |_| Some(Change::Settle(id, vendor_id))).await
        {
            tracing::warn!(%error, "what became of a batch could not be recorded");
        }
    }

    fn with_job<T>(&self, work: impl FnOnce(&mut Job) -> T) -> Option<T> {
        lock(&self.engine.jobs).by_number.get_mut(&self.number).map(work)
    }
}

/// Whether a create surely made no batch.
fn was_refused(error: &Error) -> bool {
    error.is_unsent() || matches!(error.status(), Some(400..=407 | 410..=498))
}
