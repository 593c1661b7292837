//! Finds a recorded batch whose id is not known: the reply to its create was lost, or the process
//! died before it came.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::engine::{Engine, Pace};
use super::{record::Header, task::LONGEST_WAIT};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::kit::batch::Mark;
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

pub(super) struct Lookup<'a> {
    engine: &'a Engine,
    header: &'a Header,
    /// The batches that proved to be others'.
    strangers: Vec<String>,
}

impl<'a> Lookup<'a> {
    pub(super) fn new(engine: &'a Engine, header: &'a Header) -> Self {
        Self { engine, header, strangers: Vec::new() }
    }

    /// The vendor's id for the job, or `None` if it was not created.
    pub(super) async fn run(mut self, pace: Pace) -> Result<Option<String>> {
        let (mut misses, mut failures) = (0, 0);
        let deadline = Instant::now() + LONGEST_WAIT;
        loop {
            let mut pause = pace.poll_interval;
            match self.look().await {
                Ok(Sighting::Found(id)) => return Ok(Some(id)),
                Ok(Sighting::Alike(id)) if deadline.elapsed() > Duration::ZERO => {
                    return Err(self.in_doubt(&format!("{id} may be it, and does not end")));
                }
                Ok(Sighting::Alike(_)) => (misses, failures) = (0, 0),
                Ok(Sighting::Absent) if misses + 1 == LOOKS => return Ok(None),
                Ok(Sighting::Absent) => (misses, pause) = (misses + 1, pause.max(LEAST_PAUSE)),
                Err(error) if error.is_retryable() && failures + 1 < MAX_FAILED_LOOKS => {
                    failures += 1
                }
                Err(error) => {
                    return Err(self.in_doubt(error.message()).with_source(error));
                }
            }
            sleep(pause).await;
        }
    }

    /// The vendor's id for the job, if it exists. A batch that may be another's is never cancelled.
    pub(super) async fn id_to_cancel(mut self) -> Result<Option<String>> {
        if self.header.vendor_id.is_some() {
            return Ok(self.header.vendor_id.clone());
        }
        match self.look().await {
            Ok(Sighting::Found(id)) => Ok(Some(id)),
            Ok(Sighting::Absent) => Ok(None),
            Ok(Sighting::Alike(id)) => {
                Err(self.in_doubt(&format!("{id} may be it, and was not cancelled")))
            }
            Err(error) => Err(self.in_doubt(error.message()).with_source(error)),
        }
    }

    /// Goes through the batches that are newer than the job.
    async fn look(&mut self) -> Result<Sighting> {
        let (http, service) = (self.engine.connection(self.header), &self.engine.api.service);
        let (mut after, mut sighting) = (None, Sighting::Absent);
        for _ in 0..MAX_PAGES {
            let page = service.list(&http, after.as_deref(), PAGE_SIZE).await?;
            after = page.batches.last().map(|batch| batch.id.clone()).filter(|_| page.has_more);
            for batch in page.batches {
                if self.header.newer_than.as_ref() == Some(&batch.id) {
                    return Ok(sighting);
                }
                let is_ours = match batch.mark {
                    Mark::Label(label) => Some(label.as_ref() == Some(&self.header.id)),
                    Mark::Size(size) if size != self.header.size => Some(false),
                    Mark::Size(_)
                        if self.strangers.contains(&batch.id) || self.knows(&batch.id) =>
                    {
                        continue;
                    }
                    Mark::Size(_) => {
                        let is_ours = self.has_our_results(&batch.id).await?;
                        self.strangers.extend((is_ours == Some(false)).then(|| batch.id.clone()));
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
        let jobs = lock(&self.engine.jobs);
        jobs.by_number.values().any(|job| job.header.vendor_id.as_deref() == Some(vendor_id))
    }

    /// Tells by the first `custom_id` of a batch's results. `None` while it is running.
    async fn has_our_results(&self, vendor_id: &str) -> Result<Option<bool>> {
        let (http, service) = (self.engine.connection(self.header), &self.engine.api.service);
        let status = service.status(&http, vendor_id).await?;
        if !status.has_ended {
            return Ok(None);
        }
        for download in status.results {
            let mut answer = http.open(download).await?;
            while let Some(line) = answer.line().await? {
                if let Some((custom_id, _)) = service.result(&line) {
                    return Ok(Some(self.header.position(&custom_id).is_some()));
                }
            }
        }
        Err(Error::new(ErrorKind::Protocol, format!("{vendor_id} has no result that can be read")))
    }

    /// Its kind is one that nothing retries or falls back on, and that a budget charges.
    fn in_doubt(&self, cause: &str) -> Error {
        let message = format!(
            "it is in doubt whether a batch of {} requests was created, so they are not sent again: \
             {cause}. Run again to look once more. If the vendor's console shows no such batch, \
             use another record than `{}`",
            self.header.size, self.engine.name
        );
        Error::new(ErrorKind::Protocol, message)
    }
}
