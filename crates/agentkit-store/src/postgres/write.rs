//! Writes, as the parameters and results of the procedure `agentkit_write`.

use std::{sync::Arc, time::Duration};

use agentkit_core::store::{Edit, Expect, Revision, SessionKey, Write};
use tokio_postgres::{Client, types::Type};

use super::{
    gates::{self, Pass},
    queries::{self, PART_BYTES, column},
    queue::Call,
};
use crate::{
    fault::Outcome,
    rows::{self, Head, Lane, Row},
};

/// How long writes that share a statement wait for a lock, before each is sent alone.
const SHARED_LOCK_WAIT: Duration = Duration::from_millis(100);

pub(super) type KeyedWrite = (SessionKey, Write);

pub(super) struct WriteCall {
    pub(super) write: Arc<KeyedWrite>,
    pub(super) pass: Pass,
}

impl Call for WriteCall {
    /// `None` if the session came or went during the write, which must then be sent again.
    type Answer = Option<Revision>;

    fn key(&self) -> &SessionKey {
        &self.write.0
    }

    fn bytes(&self) -> usize {
        let entries = lanes(&self.write.1).into_iter().flat_map(|(_, edit)| rows::added(edit));
        entries.map(|entry| entry.data().len()).sum()
    }

    async fn send(
        db: &Client,
        calls: &mut [Self],
        timeout: Duration,
    ) -> Outcome<Vec<Outcome<Self::Answer>>> {
        let is_large = calls.iter().map(Self::bytes).sum::<usize>() > PART_BYTES;
        let lock_wait = if calls.len() > 1 { SHARED_LOCK_WAIT.min(timeout) } else { timeout };
        let (writes, passes): (Vec<_>, _) =
            calls.iter_mut().map(|call| (&*call.write, &mut call.pass)).unzip();
        let writes = &writes;
        let results = gates::attempt(passes, |token| async move {
            if is_large {
                apply_in_parts(db, token, timeout, writes).await
            } else {
                apply(db, token, lock_wait, writes, true).await
            }
        });
        let answers =
            results.await?.into_iter().zip(writes).map(|(result, (key, write))| match result {
                Applied::Written(head) => Ok(Some(head.revision)),
                Applied::Refused(current) => Ok(write.next_revision(key, current).map(|_| None)?),
            });
        Ok(answers.collect())
    }
}

enum Applied {
    /// With the session's row after the write.
    Written(Head),
    /// With the session's revision, if it exists.
    Refused(Option<Revision>),
}

fn lanes(write: &Write) -> [(Lane, &Edit); 2] {
    [(Lane::Log, &write.log), (Lane::Journal, &write.journal)]
}

/// For a write whose entries are too large for one message.
async fn apply_in_parts(
    db: &Client,
    token: i64,
    timeout: Duration,
    writes: &[&KeyedWrite],
) -> Outcome<Vec<Applied>> {
    queries::transact(db, timeout, "", async {
        let results = apply(db, token, timeout, writes, false).await?;
        for (result, (_, write)) in results.iter().zip(writes) {
            let Applied::Written(head) = result else { continue };
            let ends = [head.revision.log_len.cast_signed(), head.journal_len];
            for ((lane, edit), end) in lanes(write).into_iter().zip(ends) {
                let entries = rows::added(edit);
                queries::insert(db, head.id, lane, end - entries.len() as i64, entries).await?;
            }
        }
        Ok(results)
    })
    .await
}

/// Unless `is_whole`, it leaves the entries and the commit to the caller.
async fn apply(
    db: &Client,
    token: i64,
    lock_wait: Duration,
    writes: &[&KeyedWrite],
    is_whole: bool,
) -> Outcome<Vec<Applied>> {
    let (mut numbers, mut distances, mut entries) = (Vec::new(), Vec::new(), Vec::new());
    let mut new_epochs = Vec::with_capacity(writes.len());
    for (number, (key, write)) in (1..).zip(writes) {
        new_epochs.push(Write::new(Expect::Absent).next_revision(key, None)?.epoch.cast_signed());
        for (lane, edit) in lanes(write).into_iter().filter(|_| is_whole) {
            let added = rows::added(edit);
            numbers.extend(added.iter().map(|_| -> i32 { number }));
            distances.extend((1..=added.len() as i64).rev());
            entries.extend(added.iter().map(|entry| Row::new(lane, 0, entry)));
        }
    }
    let (keys, writes): (Vec<_>, Vec<_>) = writes.iter().map(|(key, write)| (key, write)).unzip();
    let expected = column(&writes, |write| match write.expect {
        Expect::At(revision) => rows::columns(revision).map(Some),
        Expect::Absent | Expect::Any => [None; 3],
    });
    let due = column(&writes, |write| rows::due_change(write.due));
    let clears = |edit: &Edit| matches!(edit, Edit::Replace(_));
    let count = |edit: &Edit| rows::added(edit).len() as i64;
    let row = db
        .query_typed_one(
            "CALL agentkit_write($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15,
                 $16, $17, $18, $19, $20, $21, $22, $23, $24, $25, $26, $27, $28, $29)",
            &[
                (&token, Type::INT8),
                (&queries::millis(lock_wait), Type::INT8),
                (&is_whole, Type::BOOL),
                (&column(&keys, |key| key.agent_id.as_bytes()), Type::BYTEA_ARRAY),
                (&column(&keys, |key| key.session_id.as_bytes()), Type::BYTEA_ARRAY),
                (&column(&keys, |key| key.root_agent().as_bytes()), Type::BYTEA_ARRAY),
                (&column(&keys, |key| key.owner().as_bytes()), Type::BYTEA_ARRAY),
                (&column(&expected, |[epoch, ..]| epoch.is_none()), Type::BOOL_ARRAY),
                (&column(&writes, |write| write.expect != Expect::Absent), Type::BOOL_ARRAY),
                (&column(&expected, |[epoch, ..]| epoch), Type::INT8_ARRAY),
                (&column(&expected, |[_, sequence, _]| sequence), Type::INT8_ARRAY),
                (&column(&expected, |[.., log_len]| log_len), Type::INT8_ARRAY),
                (&new_epochs, Type::INT8_ARRAY),
                (&column(&writes, |write| write.log != Edit::Keep), Type::BOOL_ARRAY),
                (&column(&writes, |write| clears(&write.log)), Type::BOOL_ARRAY),
                (&column(&writes, |write| count(&write.log)), Type::INT8_ARRAY),
                (&column(&writes, |write| clears(&write.journal)), Type::BOOL_ARRAY),
                (&column(&writes, |write| count(&write.journal)), Type::INT8_ARRAY),
                (&column(&due, |(keeps, _)| keeps), Type::BOOL_ARRAY),
                (&column(&due, |(_, time)| time), Type::TIMESTAMPTZ_ARRAY),
                (&numbers, Type::INT4_ARRAY),
                (&column(&entries, |row| row.lane), Type::INT2_ARRAY),
                (&distances, Type::INT8_ARRAY),
                (&column(&entries, |row| &*row.kind), Type::BYTEA_ARRAY),
                (&column(&entries, |row| row.version), Type::INT8_ARRAY),
                (&column(&entries, |row| row.required), Type::BOOL_ARRAY),
                (&column(&entries, |row| row.checksum), Type::INT8_ARRAY),
                // What bit 7 of the position flips; see `agentkit_checksum`.
                (&column(&entries, |row| row.checksum ^ row.crc32_at(1 << 7)), Type::INT8_ARRAY),
                (&column(&entries, |row| &*row.data), Type::BYTEA_ARRAY),
            ],
        )
        .await?;
    let heads = (0..5).map(|index| row.try_get(index)).collect::<Result<Vec<Vec<_>>, _>>()?;
    let applied = (0..writes.len()).map(|write| {
        let cell = |index: usize| -> Option<i64> { *heads.get(index)?.get(write)? };
        if let Ok(head) = Head::read(|index| cell(index).ok_or(())) {
            return Applied::Written(head);
        }
        let current = [1, 2, 3].map(|index| cell(index).map(i64::cast_unsigned));
        let [Some(epoch), Some(sequence), Some(log_len)] = current else {
            return Applied::Refused(None);
        };
        Applied::Refused(Some(Revision::new(epoch, sequence, log_len)))
    });
    Ok(applied.collect())
}
