//! Finds a recorded batch whose id is not known: the reply to its create was lost, or the process
//! died before it came.

use std::time::Duration;

use tokio::time::sleep;

use super::engine::{Engine, Pace};
use super::{collect::position, record::Header, service::Mark};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::util::sync::lock;

const PAGE_SIZE: usize = 100;
const MAX_PAGES: usize = 100;
/// A create may still be on its way, so a batch is absent only if this many looks in a row miss it.
const LOOKS: u32 = 3;
const LEAST_PAUSE: Duration = Duration::from_secs(1);
const MAX_FAILED_LOOKS: u32 = 10;

enum Sighting {
    Found(String),
    /// A batch of the same size is running. Only its results will tell whose it is.
    Alike(String),
    Absent,
}

impl Engine {
    /// The vendor's id for the job, or `None` if it was not created.
    pub(super) async fn look_up(&self, header: &Header, pace: Pace) -> Result<Option<String>> {
        let (mut strangers, mut misses, mut failures) = (Vec::new(), 0, 0);
        let deadline = super::collect::deadline();
        loop {
            let mut pause = pace.poll_interval;
            match self.look(header, &mut strangers).await {
                Ok(Sighting::Found(id)) => return Ok(Some(id)),
                Ok(Sighting::Alike(id)) if deadline.elapsed() > Duration::ZERO => {
                    return Err(self.in_doubt(header, &format!("{id} may be it, and does not end")));
                }
                Ok(Sighting::Alike(_)) => (misses, failures) = (0, 0),
                Ok(Sighting::Absent) if misses + 1 == LOOKS => return Ok(None),
                Ok(Sighting::Absent) => (misses, pause) = (misses + 1, pause.max(LEAST_PAUSE)),
                Err(error) if error.is_retryable() && failures + 1 < MAX_FAILED_LOOKS => {
                    failures += 1
                }
                Err(error) => {
                    return Err(self.in_doubt(header, error.message()).with_source(error));
                }
            }
            sleep(pause).await;
        }
    }

    /// The vendor's id for the job, if it exists. A batch that may be another's is never cancelled.
    pub(super) async fn id_to_cancel(&self, header: &Header) -> Result<Option<String>> {
        if header.vendor_id.is_some() {
            return Ok(header.vendor_id.clone());
        }
        match self.look(header, &mut Vec::new()).await {
            Ok(Sighting::Found(id)) => Ok(Some(id)),
            Ok(Sighting::Absent) => Ok(None),
            Ok(Sighting::Alike(id)) => {
                Err(self.in_doubt(header, &format!("{id} may be it, and was not cancelled")))
            }
            Err(error) => Err(self.in_doubt(header, error.message()).with_source(error)),
        }
    }

    /// Goes through the batches that are newer than the job. `strangers` proved to be others'.
    async fn look(&self, header: &Header, strangers: &mut Vec<String>) -> Result<Sighting> {
        let (http, service) = (self.connection(header), &self.api.service);
        let (mut after, mut sighting) = (None, Sighting::Absent);
        for _ in 0..MAX_PAGES {
            let page = service.list(&http, after.as_deref(), PAGE_SIZE).await?;
            after = page.batches.last().map(|batch| batch.id.clone()).filter(|_| page.has_more);
            for batch in page.batches {
                if header.newer_than.as_ref() == Some(&batch.id) {
                    return Ok(sighting);
                }
                let is_ours = match batch.mark {
                    Mark::Label(label) => Some(label.as_ref() == Some(&header.id)),
                    Mark::Size(size) if size != header.size => Some(false),
                    Mark::Size(_) if strangers.contains(&batch.id) || self.knows(&batch.id) => {
                        continue;
                    }
                    Mark::Size(_) => {
                        let is_ours = self.has_our_results(header, &batch.id).await?;
                        strangers.extend((is_ours == Some(false)).then(|| batch.id.clone()));
                        is_ours
                    }
                };
                match is_ours {
                    Some(true) => return Ok(Sighting::Found(batch.id)),
                    Some(false) => {}
                    None => sighting = Sighting::Alike(batch.id),
                }
            }
            if after.is_none() {
                return Ok(sighting);
            }
        }
        let message = format!("the account has over {} newer batches", PAGE_SIZE * MAX_PAGES);
        Err(Error::new(ErrorKind::LimitExceeded, message))
    }

    fn knows(&self, vendor_id: &str) -> bool {
        let jobs = lock(&self.jobs);
        jobs.by_number.values().any(|job| job.header.vendor_id.as_deref() == Some(vendor_id))
    }

    /// Tells by the first `custom_id` of a batch's results. `None` while it is running.
    async fn has_our_results(&self, header: &Header, vendor_id: &str) -> Result<Option<bool>> {
        let (http, service) = (self.connection(header), &self.api.service);
        let status = service.status(&http, vendor_id).await?;
        if !status.has_ended {
            return Ok(None);
        }
        for download in status.results {
            let mut answer = http.open(download).await?;
            while let Some(line) = answer.line().await? {
                if let Some((custom_id, _)) = service.result(&line) {
                    return Ok(Some(position(header, &custom_id).is_some()));
                }
            }
        }
        Err(Error::new(ErrorKind::Protocol, format!("{vendor_id} has no result that can be read")))
    }

    /// Its kind is one that nothing retries or falls back on, and that a budget charges.
    fn in_doubt(&self, header: &Header, cause: &str) -> Error {
        let message = format!(
            "it is in doubt whether a batch of {} requests was created, so they are not sent again: \
             {cause}. Run again to look once more. If the vendor's console shows no such batch, \
             use another record than `{}`",
            header.size, self.name
        );
        Error::new(ErrorKind::Protocol, message)
    }
}
