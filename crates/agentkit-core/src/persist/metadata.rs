//! A session's metadata, such as its title, in a side record.

use std::time::SystemTime;

use serde_json::{Map, Value};

use super::{
    format::Lane, format::Metadata, format::MetadataEntry, side, stored_session::StoredSession,
};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{Edit, SessionKey, SessionStore, Snapshot};

const MAX_METADATA_BYTES: usize = 64 << 10;

impl StoredSession {
    pub(crate) async fn metadata(&self) -> Result<Map<String, Value>> {
        self.read_metadata(self.created_at().await?).await
    }

    /// Sets these keys in one write, and removes those whose value is null.
    pub(crate) async fn set_metadata(&self, changes: Map<String, Value>) -> Result<()> {
        let key = side::key(side::METADATA, &self.key)?;
        let session_created_at = self.created_at().await?;
        let change = side::update(self.manager.store(), &key, None, |record| {
            let mut values = values_of(parse(record)?, session_created_at);
            values.extend(changes.clone());
            values.retain(|_, value| !value.is_null());
            let entry =
                MetadataEntry::Values(Metadata { session_created_at, values }).to_entry()?;
            if entry.data().len() > MAX_METADATA_BYTES {
                let message = format!(
                    "the metadata of {} would be over 64 KiB; keep large values elsewhere",
                    self.key
                );
                return Err(Error::new(ErrorKind::LimitExceeded, message));
            }
            Ok(Some((Edit::Replace(vec![entry]), Edit::Keep)))
        });
        change.await.map(drop)
    }

    /// Gives a new fork or import its metadata. Having none costs no write.
    pub(crate) async fn inherit_metadata(&self, values: Map<String, Value>) -> Result<()> {
        if values.is_empty() { Ok(()) } else { self.set_metadata(values).await }
    }

    pub(crate) async fn created_at(&self) -> Result<SystemTime> {
        self.view(|log, _| Ok(log.created_at)).await
    }

    pub(super) async fn read_metadata(&self, created_at: SystemTime) -> Result<Map<String, Value>> {
        Ok(values_of(read(self.manager.store(), &self.key).await?, created_at))
    }
}

pub(crate) async fn read(
    store: &dyn SessionStore,
    session: &SessionKey,
) -> Result<Option<Metadata>> {
    // A key that is too long to be written can have no record.
    let Ok(key) = side::key(side::METADATA, session) else { return Ok(None) };
    parse(side::read(store, &key, None).await?)
}

fn parse(record: Option<Snapshot>) -> Result<Option<Metadata>> {
    let Some(entry) = record.as_ref().and_then(|record| record.log.first()) else {
        return Ok(None);
    };
    Ok(MetadataEntry::from_entry(entry, 0)?.map(|MetadataEntry::Values(stored)| stored))
}

/// The values, unless they are those of an earlier session with the same id.
fn values_of(stored: Option<Metadata>, created_at: SystemTime) -> Map<String, Value> {
    let current = stored.filter(|stored| stored.session_created_at == created_at);
    current.map(|stored| stored.values).unwrap_or_default()
}
