//! The stored record of what was submitted. Its layout is a promise, like a session's.

use std::{collections::BTreeSet, sync::Arc, time::Duration, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::persist::{format::Lane, format::kinds, side, side::unless_lost};
use crate::storage::{Edit, Entry, Expect, Revision, SessionKey, SessionStore, Write};

/// How long Anthropic keeps results. OpenAI keeps them a day longer.
const RESULTS_KEPT: Duration = Duration::from_secs(29 * 24 * 3600);

/// A change to the record.
pub(super) enum Change<'a> {
    Add(Submission),
    /// The vendor's id for the batch with this id, or `None` if it was surely not created.
    Settle(&'a str, Option<&'a str>),
    Deliver(String, BTreeSet<usize>),
    Replace(Vec<Submission>),
}

#[derive(Serialize)]
#[serde(untagged)]
enum BatchEntry {
    Batch(Submission),
    Created(Sequel),
    Void(Sequel),
    Delivered(Delivered),
}

kinds!(BatchEntry, "batch record", {
    Batch: "batch", 1, REQUIRED;
    Created: "batch_created", 1, REQUIRED;
    Void: "batch_void", 1, REQUIRED;
    Delivered: "batch_delivered", 1, REQUIRED;
});

/// What a request is known by. It is stored as `REQUEST-CALLER`, both in hexadecimal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Fingerprint {
    /// The start of the SHA-256 of what is sent.
    pub(super) request: [u8; 16],
    /// A hash of its session and tags, which tells identical requests apart.
    pub(super) caller: u32,
}

impl From<Fingerprint> for String {
    fn from(Fingerprint { request, caller }: Fingerprint) -> Self {
        format!("{:032x}-{caller:08x}", u128::from_be_bytes(request))
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (request, caller) = text.split_once('-').unwrap_or_default();
        let request = u128::from_str_radix(request, 16)?.to_be_bytes();
        Ok(Self { request, caller: u32::from_str_radix(caller, 16)? })
    }
}

/// What is known of a batch besides its requests.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Header {
    /// Ours. A request's `custom_id` is this, a hyphen, and its position in `requests`.
    pub(super) id: String,
    pub(super) provider: String,
    /// The protocol's own headers, such as its version. They hold no credentials.
    pub(super) headers: Vec<(String, String)>,
    #[serde(with = "crate::util::clock")]
    pub(super) created_at: SystemTime,
    /// How many requests were sent.
    pub(super) size: usize,
    /// The account's newest batch before this one. A search ends there, and so needs no clock.
    pub(super) newer_than: Option<String>,
    /// The vendor's id, once it is known.
    pub(super) vendor_id: Option<String>,
}

impl Header {
    /// The position of a result's request in the batch, if it is one of the batch's.
    pub(super) fn position(&self, custom_id: &str) -> Option<usize> {
        custom_id.strip_prefix(&self.id)?.strip_prefix('-')?.parse().ok()
    }
}

/// The `batch` entry, which is written before the batch is created.
#[derive(Serialize, Deserialize)]
pub(super) struct Submission {
    #[serde(flatten)]
    pub(super) header: Header,
    /// `None` stands for a request that was not sent, or whose result was forgotten.
    pub(super) requests: Vec<Option<Fingerprint>>,
    /// The positions of the replies that were handed out with a call that has side effects.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) delivered: BTreeSet<usize>,
}

/// The `batch_delivered` entry, which adds to [`Submission::delivered`].
#[derive(Serialize, Deserialize)]
struct Delivered {
    id: String,
    positions: BTreeSet<usize>,
}

/// The `batch_created` entry, and without `vendor_id` the `batch_void` entry.
#[derive(Serialize, Deserialize)]
struct Sequel {
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    vendor_id: Option<String>,
}

pub(super) struct Record {
    store: Arc<dyn SessionStore>,
    key: SessionKey,
    /// Every write is conditional, so what another process has recorded cannot go unnoticed.
    revision: Option<Revision>,
    /// The last entries of the writes that failed, and may have happened all the same.
    unconfirmed: Vec<Option<Entry>>,
}

impl Record {
    pub(super) fn new(store: Arc<dyn SessionStore>, key: SessionKey) -> Self {
        Self { store, key, revision: None, unconfirmed: Vec::new() }
    }

    /// Whether anyone else has written since this process last read or wrote.
    pub(super) async fn has_changed(&self) -> Result<bool> {
        let news = side::read(&*self.store, &self.key, self.revision).await?;
        Ok(news.map(|news| news.revision) != self.revision)
    }

    /// The batches that may exist, and whose results the vendor still keeps.
    pub(super) async fn load(&mut self) -> Result<Vec<Submission>> {
        let Some(snapshot) = side::read(&*self.store, &self.key, None).await? else {
            self.revision = None;
            return Ok(Vec::new());
        };
        let mut batches: Vec<Submission> = Vec::new();
        for (index, entry) in (0..).zip(&snapshot.log) {
            let read = BatchEntry::from_entry(entry, index)
                .map_err(|error| self.fault(error.kind(), &format!("cannot be read: {error}")))?;
            match read {
                Some(BatchEntry::Batch(batch)) => batches.push(batch),
                Some(BatchEntry::Created(Sequel { id, vendor_id })) => {
                    if let Some(batch) = batches.iter_mut().rfind(|batch| batch.header.id == id) {
                        batch.header.vendor_id = vendor_id;
                    }
                }
                Some(BatchEntry::Delivered(Delivered { id, positions })) => {
                    if let Some(batch) = batches.iter_mut().rfind(|batch| batch.header.id == id) {
                        batch.delivered.extend(positions);
                    }
                }
                Some(BatchEntry::Void(void)) => batches.retain(|batch| batch.header.id != void.id),
                None => {}
            }
        }
        self.revision = Some(snapshot.revision);
        batches.retain(|b| !b.header.created_at.elapsed().is_ok_and(|age| age > RESULTS_KEPT));
        Ok(batches)
    }

    /// Returns false, and writes nothing, if another process has written since the last load.
    pub(super) async fn write(&mut self, change: Change<'_>) -> Result<bool> {
        let append = |entry: BatchEntry| entry.to_entry().map(|entry| Edit::Append(vec![entry]));
        let edit = match change {
            Change::Add(batch) => append(BatchEntry::Batch(batch))?,
            Change::Settle(id, vendor_id) => {
                let kind = if vendor_id.is_some() { BatchEntry::Created } else { BatchEntry::Void };
                append(kind(Sequel { id: id.into(), vendor_id: vendor_id.map(str::to_owned) }))?
            }
            Change::Deliver(id, positions) => {
                append(BatchEntry::Delivered(Delivered { id, positions }))?
            }
            Change::Replace(batches) => {
                let entries = batches.into_iter().map(|batch| BatchEntry::Batch(batch).to_entry());
                Edit::Replace(entries.collect::<Result<_>>()?)
            }
        };
        if !self.unconfirmed.is_empty() {
            // The revision is still ours if the record ends as one of those writes left it.
            if let Some(snapshot) = side::read(&*self.store, &self.key, None).await?
                && self.unconfirmed.contains(&snapshot.log.last().cloned())
            {
                self.revision = Some(snapshot.revision);
            }
            self.unconfirmed.clear();
        }
        if let Edit::Append(entries) | Edit::Replace(entries) = &edit {
            self.unconfirmed.push(entries.last().cloned());
        }
        let write = Write::new(self.revision.map_or(Expect::Absent, Expect::At)).log(edit);
        let written = unless_lost(self.store.write(&self.key, write).await)?;
        self.unconfirmed.clear();
        self.revision = written.or(self.revision);
        Ok(written.is_some())
    }

    pub(super) fn fault(&self, kind: ErrorKind, fault: &str) -> Error {
        Error::new(kind, format!("the record of the batches `{}` {fault}", self.key.session_id))
    }
}
