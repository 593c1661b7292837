//! What the clones of a `Batch` share: its jobs and their record.

use std::sync::{Arc, Mutex, atomic::AtomicBool, atomic::Ordering::SeqCst};
use std::{collections::BTreeSet, time::Duration, time::SystemTime};

use tokio::{sync::oneshot, task::JoinHandle, time::Instant};

use super::encode::{Line, Prepared, custom_id};
use super::jobs::{Delivery, Draft, Job, Jobs, Place};
use super::record::{Change, Header, Record};
use super::{lookup::Lookup, task::Task};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::http::exchange::Connection;
use crate::provider::kit::batch::{BatchApi, cancelled};
use crate::storage::{SessionKey, SessionStore};
use crate::util::{ids, sync::lock};

/// How often a write starts over because another process came first.
const MAX_RACES: usize = 100;

#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) poll_interval: Duration,
    pub(super) gather_time: Duration,
    pub(super) max_requests: usize,
}

impl Default for Pace {
    fn default() -> Self {
        let (poll_interval, gather_time) = (Duration::from_secs(60), Duration::from_secs(1));
        Self { poll_interval, gather_time, max_requests: usize::MAX }
    }
}

pub(super) struct Engine {
    pub(super) api: Arc<BatchApi>,
    pub(super) name: String,
    provider: String,
    pub(super) jobs: Mutex<Jobs>,
    /// Locked until `jobs` agrees with what was written.
    pub(super) record: tokio::sync::Mutex<Record>,
    is_loaded: AtomicBool,
    /// Held while a batch is being sent, so that a cancellation can wait for its id.
    pub(super) sending: tokio::sync::Mutex<()>,
}

impl Engine {
    pub(super) fn new(
        api: BatchApi,
        provider: String,
        store: Arc<dyn SessionStore>,
        key: SessionKey,
    ) -> Self {
        let name = key.session_id.clone();
        let record = Record::new(store, key).into();
        let (jobs, is_loaded, sending) = Default::default();
        Self { api: Arc::new(api), name, provider, jobs, record, is_loaded, sending }
    }

    /// Reads the record if this process has not yet, or if it `must_be_current`. A task does it, since
    /// a call that is not polled would block the rest.
    pub(super) async fn load(self: &Arc<Self>, must_be_current: bool) -> Result<()> {
        let is_due = move |engine: &Self| must_be_current || !engine.is_loaded.load(SeqCst);
        if !is_due(self) {
            return Ok(());
        }
        let engine = self.clone();
        let loading = tokio::spawn(async move {
            let mut record = engine.record.lock().await;
            if is_due(&engine) && (!engine.is_loaded.load(SeqCst) || record.has_changed().await?) {
                engine.catch_up(&mut record).await?;
                engine.is_loaded.store(true, SeqCst);
            }
            Ok(())
        });
        loading.await.unwrap_or_else(|_| Err(task_ended()))
    }

    async fn catch_up(&self, record: &mut Record) -> Result<()> {
        record.load().await.map(|stored| lock(&self.jobs).catch_up(stored))
    }

    /// Writes the change that `decide` asks for, if any. If another process has written first, it
    /// takes that in and asks again.
    pub(super) async fn write<'a>(
        &self,
        record: &mut Record,
        mut decide: impl FnMut(&Jobs) -> Option<Change<'a>>,
    ) -> Result<bool> {
        for _ in 0..MAX_RACES {
            let Some(change) = decide(&lock(&self.jobs)) else { return Ok(false) };
            if record.write(change).await? {
                return Ok(true);
            }
            self.catch_up(record).await?;
        }
        Err(record.fault(ErrorKind::Conflict, "kept changing").with_retryable(true))
    }

    /// Gives a call the slot of a request that was submitted, or else a new one.
    pub(super) fn enter(
        self: &Arc<Self>,
        request: Prepared<'_>,
        pace: Pace,
    ) -> Result<(Place, oneshot::Receiver<Delivery>)> {
        let mut jobs = lock(&self.jobs);
        let place @ (number, _) = match jobs.place_of(&request) {
            Some(place) => place,
            None if jobs.is_cancelled => return Err(cancelled()),
            None => self.draft(&mut jobs, &request, pace)?,
        };
        let delivery = jobs.wait(place);
        if let Some(job) = jobs.by_number.get_mut(&number)
            && job.waiting > 0
            && job.task.as_ref().is_none_or(JoinHandle::is_finished)
        {
            job.task = Some(tokio::spawn(Task { engine: self.clone(), number, pace }.run()));
        }
        Ok((place, delivery))
    }

    fn draft(&self, jobs: &mut Jobs, request: &Prepared<'_>, pace: Pace) -> Result<Place> {
        let (max_requests, vendor_bytes) = self.api.service.limits();
        let max_bytes = jobs.learned_max_bytes.unwrap_or(vendor_bytes);
        let takes_it = |job: &Job| {
            let is_open =
                |draft: &Draft| !draft.is_closed && draft.model == request.source.request.model;
            job.draft.as_ref().is_some_and(is_open) && job.header.headers == request.headers
        };
        loop {
            let found = jobs.by_number.iter().rfind(|(_, job)| takes_it(job)).map(|(n, _)| *n);
            let number = found.unwrap_or_else(|| self.start_draft(jobs, request));
            let job = jobs.by_number.get_mut(&number).ok_or_else(task_ended)?;
            let position = job.len();
            let (text, _) =
                self.api.service.line(&custom_id(&job.header.id, position), &request.body);
            let bytes = text.len() + 1;
            let draft = job.draft.as_mut().ok_or_else(task_ended)?;
            if found.is_some() && draft.bytes + bytes > max_bytes {
                draft.close();
                continue;
            }
            if bytes > vendor_bytes {
                jobs.void(number, None);
                let message = format!("the request is over the {vendor_bytes} bytes of a batch");
                return Err(Error::new(ErrorKind::LimitExceeded, message).with_unsent(true));
            }
            if position + 1 >= max_requests.min(pace.max_requests) {
                draft.close();
            }
            let line = Line { source: request.source.clone(), position, bytes };
            return jobs.push(number, request.fingerprint, line).ok_or_else(task_ended);
        }
    }

    fn start_draft(&self, jobs: &mut Jobs, request: &Prepared<'_>) -> usize {
        let header = Header {
            id: ids::ulid(),
            provider: self.provider.clone(),
            headers: request.headers.clone(),
            created_at: SystemTime::now(),
            size: 0,
            newer_than: None,
            vendor_id: None,
        };
        let draft = Draft {
            model: request.source.request.model.clone(),
            lines: Vec::new(),
            bytes: 0,
            joined_at: Instant::now(),
            is_closed: false,
            on_close: Arc::default(),
        };
        jobs.add(header, Some(draft))
    }

    /// Records that the reply at this place is handed out, and tells whether it was before. A task
    /// writes, since a call that is not polled would block the rest.
    pub(super) async fn note_delivery(self: &Arc<Self>, (number, at): Place) -> Result<bool> {
        match lock(&self.jobs).by_number.get_mut(&number) {
            Some(job) if !job.delivered.contains(&at) => job.to_deliver.insert(at),
            known => return Ok(known.is_some()),
        };
        let engine = self.clone();
        let noting = tokio::spawn(async move {
            let mut record = engine.record.lock().await;
            let (mut positions, mut is_replayed) = (BTreeSet::new(), false);
            let deliver = engine.write(&mut record, |jobs| {
                // Another call's write may have taken this position along.
                let job = jobs.by_number.get(&number).filter(|job| job.to_deliver.contains(&at))?;
                is_replayed = job.delivered.contains(&at);
                positions = &job.to_deliver - &job.delivered;
                (!is_replayed).then(|| Change::Deliver(job.header.id.clone(), positions.clone()))
            });
            let written = deliver.await;
            if let Some(job) = lock(&engine.jobs).by_number.get_mut(&number) {
                job.to_deliver.remove(&at);
                if matches!(written, Ok(true)) {
                    job.to_deliver.retain(|at| !positions.contains(at));
                    job.delivered.extend(positions);
                }
            }
            written.map(|_| is_replayed)
        });
        noting.await.unwrap_or_else(|_| Err(task_ended()))
    }

    pub(super) fn connection(&self, header: &Header) -> Connection {
        self.api.http.with_headers(&header.headers)
    }

    pub(super) async fn forget_delivered(self: &Arc<Self>) -> Result<()> {
        self.load(false).await?;
        let mut record = self.record.lock().await;
        let mut kept = BTreeSet::new();
        let replace = self.write(&mut record, |jobs| {
            let batches = jobs.undelivered();
            kept = batches.iter().map(|batch| batch.header.id.clone()).collect();
            Some(Change::Replace(batches))
        });
        replace.await?;
        let jobs = &mut lock(&self.jobs).by_number;
        jobs.retain(|_, job| !job.is_recorded || kept.contains(&job.header.id));
        Ok(())
    }

    pub(super) async fn cancel(self: &Arc<Self>) -> Result<()> {
        {
            let mut jobs = lock(&self.jobs);
            jobs.is_cancelled = true;
            jobs.by_number.values_mut().flat_map(|job| &mut job.draft).for_each(Draft::close);
        }
        self.load(true).await?;
        drop(self.sending.lock().await);
        let running: Vec<Header> = (lock(&self.jobs).by_number.values())
            .filter(|job| job.is_recorded && !job.has_ended && job.header.provider == self.provider)
            .map(|job| job.header.clone())
            .collect();
        let mut outcome = Ok(());
        for header in running {
            outcome = outcome.and(self.cancel_batch(&header).await);
        }
        outcome
    }

    async fn cancel_batch(&self, header: &Header) -> Result<()> {
        let (http, service) = (self.connection(header), &self.api.service);
        let Some(id) = Lookup::new(self, header).id_to_cancel().await? else { return Ok(()) };
        match http.json::<serde::de::IgnoredAny>(service.cancel(&id)).await {
            // Both vendors refuse to cancel a batch that has ended.
            Err(error) if !service.status(&http, &id).await?.has_ended => Err(error),
            _ => Ok(()),
        }
    }
}

pub(super) fn task_ended() -> Error {
    Error::new(ErrorKind::Cancelled, "the task that looked after the batch has ended")
}
