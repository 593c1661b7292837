//! The store's calls in SQLite's SQL. Each runs in a transaction that it may share, so a write
//! checks its expectations before it changes a row.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use agentkit_core::store::{Fork, ListedSession, Revision, SessionKey, Snapshot, Write};
use rusqlite::{Connection, OptionalExtension, params};

use crate::{
    fault::Outcome,
    rows::{self, Change, Head, Lane, Row},
};

pub(super) fn write(db: &Connection, key: &SessionKey, write: &Write) -> Outcome<Revision> {
    let head = head(db, key)?;
    let revision = write.next_revision(key, head.map(|head| head.revision))?;
    let change = Change::new(write, head);
    let id = match head {
        Some(Head { id, .. }) => update_head(db, id, revision, &change).map(|()| id)?,
        None => insert_head(db, key, revision, change.journal_len)?,
    };
    for lane in change.cleared_lanes {
        db.prepare_cached("DELETE FROM agentkit_entries WHERE session = ? AND lane = ?")?
            .execute(params![id, lane])?;
    }
    insert(db, id, change.added)?;
    Ok(revision)
}

pub(super) fn read(
    db: &Connection,
    key: &SessionKey,
    since: Option<Revision>,
) -> Outcome<Snapshot> {
    let head = head(db, key)?.ok_or_else(|| key.not_found())?;
    let mut statement = db.prepare_cached(
        "SELECT lane, position, kind, version, required, checksum, data FROM agentkit_entries
         WHERE session = ? AND (lane, position) >= (0, ?)",
    )?;
    let rows =
        statement.query_map([head.id, head.revision.log_start(since).cast_signed()], |row| {
            Ok(Row {
                lane: row.get(0)?,
                position: row.get(1)?,
                kind: row.get::<_, Vec<u8>>(2)?.into(),
                version: row.get(3)?,
                required: row.get(4)?,
                checksum: row.get(5)?,
                data: row.get::<_, Vec<u8>>(6)?.into(),
            })
        })?;
    rows::snapshot(head, since, rows.collect::<Result<_, _>>()?)
}

pub(super) fn delete(db: &Connection, key: &SessionKey) -> Outcome<()> {
    db.prepare_cached("DELETE FROM agentkit_sessions WHERE agent_id = ? AND session_id = ?")?
        .execute([key.agent_id.as_bytes(), key.session_id.as_bytes()])?;
    Ok(())
}

pub(super) fn fork(db: &Connection, fork: &Fork) -> Outcome<Revision> {
    let parent = head(db, &fork.from)?.ok_or_else(|| fork.from.not_found())?;
    let revision = fork.check(parent.revision)?;
    rows::check_absent(&fork.to, head(db, &fork.to)?)?;
    let id = insert_head(db, &fork.to, revision, 0)?;
    let entries = fork.entries.cast_signed();
    let copied = db.execute(
        "INSERT INTO agentkit_entries
         SELECT ?, lane, position, kind, version, required, checksum, data FROM agentkit_entries
         WHERE session = ? AND lane = 0 AND position < ?",
        [id, parent.id, entries],
    )?;
    rows::check_copied(copied as u64, fork.entries)?;
    insert(db, id, rows::rows(Lane::Log, entries, &fork.extra))?;
    Ok(revision)
}

pub(super) fn list(
    db: &Connection,
    agent_id: &str,
    after: Option<&ListedSession>,
    limit: usize,
) -> Outcome<Vec<ListedSession>> {
    let (time, id) = after.map_or((i64::MAX, ""), |row| (micros(row.updated_at), &row.session_id));
    let limit = i64::try_from(limit).unwrap_or(i64::MAX);
    let mut statement = db.prepare_cached(
        "SELECT session_id, updated_at FROM agentkit_sessions
         WHERE agent_id = ? AND (updated_at, session_id) < (?, ?)
         ORDER BY updated_at DESC, session_id DESC LIMIT ?",
    )?;
    let parameters = params![agent_id.as_bytes(), time, id.as_bytes(), limit];
    let listed = statement.query_and_then(parameters, |row| {
        let id = rows::session_id(row.get(0)?)?;
        let elapsed = u64::try_from(row.get::<_, i64>(1)?).ok().map(Duration::from_micros);
        let time = elapsed.and_then(|elapsed| UNIX_EPOCH.checked_add(elapsed));
        let time = time.ok_or_else(|| format!("the time of session {id:?} is damaged"))?;
        Ok(ListedSession::new(id, time))
    })?;
    listed.collect()
}

fn head(db: &Connection, key: &SessionKey) -> Outcome<Option<Head>> {
    let mut statement = db.prepare_cached(
        "SELECT id, epoch, sequence, log_len, journal_len FROM agentkit_sessions
         WHERE agent_id = ? AND session_id = ?",
    )?;
    let key = [key.agent_id.as_bytes(), key.session_id.as_bytes()];
    Ok(statement.query_row(key, |row| Head::read(|index| row.get(index))).optional()?)
}

fn insert_head(
    db: &Connection,
    key: &SessionKey,
    revision: Revision,
    journal_len: i64,
) -> Outcome<i64> {
    let mut statement = db.prepare_cached(
        "INSERT INTO agentkit_sessions
             (agent_id, session_id, epoch, sequence, log_len, journal_len, updated_at)
         VALUES (?, ?, ?, ?, ?, ?, ?)",
    )?;
    let (agent, session) = (key.agent_id.as_bytes(), key.session_id.as_bytes());
    let [epoch, sequence, log_len] = rows::columns(revision);
    let now = micros(SystemTime::now());
    Ok(statement.insert((agent, session, epoch, sequence, log_len, journal_len, now))?)
}

fn update_head(db: &Connection, id: i64, revision: Revision, change: &Change) -> Outcome<()> {
    let [epoch, sequence, log_len] = rows::columns(revision);
    db.prepare_cached(
        "UPDATE agentkit_sessions SET epoch = ?, sequence = ?, log_len = ?, journal_len = ?
         WHERE id = ?",
    )?
    .execute([epoch, sequence, log_len, change.journal_len, id])?;
    // The time has its own statement, because setting it rewrites an index even to the same value.
    if change.log_changed {
        db.prepare_cached("UPDATE agentkit_sessions SET updated_at = ? WHERE id = ?")?
            .execute([micros(SystemTime::now()), id])?;
    }
    Ok(())
}

fn insert<'a>(db: &Connection, id: i64, rows: impl IntoIterator<Item = Row<'a>>) -> Outcome<()> {
    let mut statement =
        db.prepare_cached("INSERT INTO agentkit_entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
    for Row { lane, position, kind, version, required, checksum, data } in rows {
        statement.execute((id, lane, position, &*kind, version, required, checksum, &*data))?;
    }
    Ok(())
}

fn micros(time: SystemTime) -> i64 {
    let elapsed = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    i64::try_from(elapsed.as_micros()).unwrap_or(i64::MAX)
}
