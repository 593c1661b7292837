//! A session's metadata, such as its title, in a side record.

use std::time::SystemTime;

use serde_json::{Map, Value};

use super::{
    format::Lane, format::Metadata, format::MetadataEntry, side, stored_session::StoredSession,
};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{Edit, Expect, SessionKey, SessionStore, Write};

const MAX_METADATA_BYTES: usize = 64 << 10;

impl StoredSession {
    pub(crate) async fn metadata(&self) -> Result<Map<String, Value>> {
        Ok(self.read_metadata(self.created_at().await?).await?.0)
    }

    /// Sets these keys in one write, and removes those whose value is null.
    pub(crate) async fn set_metadata(&self, changes: Map<String, Value>) -> Result<()> {
        let key = side::key(side::METADATA, &self.key)?;
        let session_created_at = self.created_at().await?;
        for _ in 0..side::MAX_RACES {
            let (mut values, expect) = self.read_metadata(session_created_at).await?;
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
            match self
                .manager
                .store()
                .write(&key, Write::new(expect).log(Edit::Replace(vec![entry])))
                .await
            {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                written => return written.map(drop),
            }
        }
        Err(side::kept_changing(&key))
    }

    /// Gives a new fork or import its metadata. Having none costs no write.
    pub(crate) async fn inherit_metadata(&self, values: Map<String, Value>) -> Result<()> {
        if values.is_empty() { Ok(()) } else { self.set_metadata(values).await }
    }

    pub(crate) async fn created_at(&self) -> Result<SystemTime> {
        self.view(|log, _| Ok(log.created_at)).await
    }

    pub(super) async fn read_metadata(
        &self,
        created_at: SystemTime,
    ) -> Result<(Map<String, Value>, Expect)> {
        let (stored, expect) = read(self.manager.store(), &self.key).await?;
        let current = stored.filter(|stored| stored.session_created_at == created_at);
        Ok((current.map(|stored| stored.values).unwrap_or_default(), expect))
    }
}

/// The stored metadata, and what a write that replaces it must expect.
pub(crate) async fn read(
    store: &dyn SessionStore,
    session: &SessionKey,
) -> Result<(Option<Metadata>, Expect)> {
    // A key that is too long to be written can have no record.
    let Ok(key) = side::key(side::METADATA, session) else { return Ok((None, Expect::Absent)) };
    let Some(record) = side::read(store, &key, None).await? else {
        return Ok((None, Expect::Absent));
    };
    let entry = record.log.first().map(|entry| MetadataEntry::from_entry(entry, 0)).transpose()?;
    Ok((entry.flatten().map(|MetadataEntry::Values(stored)| stored), Expect::At(record.revision)))
}
