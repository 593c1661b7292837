//! Sends a job: waits for its calls, records it, and only then creates it.

use std::time::SystemTime;

use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::engine::{Engine, Pace};
use super::{encode, jobs::Draft, record::Header, service};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::http::exchange::Exchange;
use crate::util::sync::lock;

/// A steady trickle of calls keeps a batch open for at most this many times `gather_time`.
const MAX_GATHER_TIMES: u32 = 60;

#[derive(Deserialize)]
struct Created {
    id: String,
}

impl Engine {
    /// Sends the job if it is a draft. Returns the error of a create that may have succeeded.
    pub(super) async fn submit(&self, number: usize, pace: Pace) -> Option<Error> {
        self.gather(number, pace).await?;
        let _sending = self.sending.lock().await;
        let (mut header, draft) =
            self.with_job(number, |job| Some((job.header.clone(), job.draft.take()?)))??;
        header.size = draft.lines.iter().flatten().count();
        let (size, bytes) = (header.size, draft.bytes);
        // A gateway may take less than the vendor, so the calls go again in smaller batches.
        let shown = |error: Error| {
            let is_too_large = error.status() == Some(413) && size > 1;
            if is_too_large {
                lock(&self.jobs).learned_max_bytes = Some(bytes / 2);
            }
            (!is_too_large).then_some(error)
        };
        let create = match self.stage(number, &mut header, draft).await {
            Ok(create) => create,
            Err(error) => {
                let error = shown(error);
                lock(&self.jobs).void(number, error.as_ref());
                return None;
            }
        };
        match self.connection(&header).json::<Created>(create).await {
            Ok(created) => self.confirm(number, &header.id, &created.id).await,
            Err(error) if was_refused(&error) => {
                self.void(number, &header.id, shown(error).as_ref()).await;
            }
            Err(error) => return Some(error),
        }
        None
    }

    /// Waits until the draft takes no more calls. `None` if the job is no draft.
    async fn gather(&self, number: usize, pace: Pace) -> Option<()> {
        let latest = Instant::now() + pace.gather_time * MAX_GATHER_TIMES;
        loop {
            let wait = self.with_job(number, |job| {
                let draft = job.draft.as_mut()?;
                let due = latest.min(draft.joined_at + pace.gather_time);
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
    async fn stage(&self, number: usize, header: &mut Header, draft: Draft) -> Result<Exchange> {
        if header.size == 0 || lock(&self.jobs).is_cancelled {
            return Err(service::cancelled());
        }
        let (http, service) = (self.connection(header), &self.api.service);
        let newest = service.list(&http, None, 1).await.map_err(|error| match error.status() {
            Some(404 | 405 | 501) => {
                let message = format!("the server of {http:?} has no batch API: {error}");
                Error::new(ErrorKind::Unsupported, message)
            }
            _ => error,
        })?;
        header.newer_than = newest.batches.into_iter().next().map(|batch| batch.id);
        let lines = draft.lines.into_iter().flatten().collect();
        let lines = encode::join(self.api.clone(), header.id.clone(), lines);
        let create = service.stage(&http, &header.id, lines).await?;
        header.created_at = SystemTime::now();

        let mut record = self.record.lock().await;
        let submission = self.with_job(number, |job| {
            job.header = header.clone();
            job.submission()
        });
        record.add(&submission.ok_or_else(service::cancelled)?).await?;
        self.with_job(number, |job| job.is_recorded = true);
        Ok(create)
    }
}

/// Whether a create surely made no batch.
fn was_refused(error: &Error) -> bool {
    error.is_unsent() || matches!(error.status(), Some(400..=407 | 410..=498))
}
