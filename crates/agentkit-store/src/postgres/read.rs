//! Reads, as the parameters and results of the function `agentkit_read`.

use std::time::Duration;

use agentkit_core::store::{Revision, SessionKey, Snapshot};
use tokio_postgres::{Client, types::Type};

use super::{
    queries::column,
    queue::{Call, MOST_BYTES},
};
use crate::{
    fault::Outcome,
    rows::{self, Head, Row},
};

pub(super) struct ReadCall {
    pub(super) key: SessionKey,
    pub(super) since: Option<Revision>,
    /// How many of the journal's entries to leave out.
    pub(super) skip: i64,
}

impl Call for ReadCall {
    type Answer = Snapshot;

    fn key(&self) -> &SessionKey {
        &self.key
    }

    /// A guess: a whole session may be long, while most other reads find nothing new.
    fn bytes(&self) -> usize {
        if self.since.is_some() { 0 } else { MOST_BYTES / 16 }
    }

    async fn send(db: &Client, calls: &mut [Self], _: Duration) -> Outcome<Vec<Outcome<Snapshot>>> {
        let since = column(calls, |call| call.since.map_or([0; 3], rows::columns));
        let found = db
            .query_typed(
                "SELECT * FROM agentkit_read($1, $2, $3, $4, $5)",
                &[
                    (&column(calls, |call| call.key.agent_id.as_bytes()), Type::BYTEA_ARRAY),
                    (&column(calls, |call| call.key.session_id.as_bytes()), Type::BYTEA_ARRAY),
                    (&column(&since, |[epoch, ..]| epoch), Type::INT8_ARRAY),
                    (&column(&since, |[.., log_len]| log_len), Type::INT8_ARRAY),
                    (&column(calls, |call| call.skip), Type::INT8_ARRAY),
                ],
            )
            .await?;
        let mut by_call = vec![Vec::new(); calls.len()];
        for row in &found {
            let index = usize::try_from(row.try_get::<_, i64>(12)? - 1)?;
            by_call.get_mut(index).ok_or("the server answered a read that was not made")?.push(row);
        }
        Ok(calls.iter().zip(by_call).map(|(call, found)| call.snapshot(&found)).collect())
    }
}

impl ReadCall {
    fn snapshot(&self, found: &[&tokio_postgres::Row]) -> Outcome<Snapshot> {
        let first = found.first().ok_or_else(|| self.key.not_found())?;
        let head = Head::read(|index| first.try_get(index))?;
        let mut rows = Vec::with_capacity(found.len());
        for row in found {
            let Some(lane) = row.try_get(5)? else { continue };
            rows.push(Row {
                lane,
                position: row.try_get(6)?,
                kind: row.try_get::<_, &[u8]>(7)?.into(),
                version: row.try_get(8)?,
                required: row.try_get(9)?,
                checksum: row.try_get(10)?,
                data: row.try_get::<_, &[u8]>(11)?.into(),
            });
        }
        rows::snapshot(head, self.since, self.skip, rows)
    }
}
