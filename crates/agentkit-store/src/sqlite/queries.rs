//! The store's calls in SQLite's SQL. Each runs in a transaction that it may share, so a write
//! checks its expectations before it changes a row.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use agentkit_core::store::{
    Claim, Due, Edit, Expect, Fork, ListedSession, Revision, Search, SessionKey, Snapshot, Write,
};
use rusqlite::{Connection, OptionalExtension, params};

use crate::{
    fault::Outcome,
    rows::{self, Head, Lane, Row},
};

pub(super) fn write(db: &Connection, key: &SessionKey, write: &Write) -> Outcome<Revision> {
    let head = head(db, key)?;
    let revision = write.next_revision(key, head.map(|head| head.revision))?;
    let kept = head.filter(|_| !matches!(write.journal, Edit::Replace(_)));
    let added = rows::added(&write.journal).len() as i64;
    let journal_len = kept.map_or(0, |head| head.journal_len).saturating_add(added);
    let id = match head {
        Some(Head { id, .. }) => update_head(db, id, revision, journal_len, write).map(|()| id)?,
        None => insert_head(db, key, revision, journal_len)?,
    };
    change_due(db, id, write.due)?;
    edit(db, id, Lane::Log, &write.log, revision.log_len.cast_signed())?;
    edit(db, id, Lane::Journal, &write.journal, journal_len)?;
    Ok(revision)
}

pub(super) fn read(
    db: &Connection,
    key: &SessionKey,
    since: Option<Revision>,
    skip: i64,
) -> Outcome<Snapshot> {
    let head = head(db, key)?.ok_or_else(|| key.not_found())?;
    let mut statement = db.prepare_cached(
        "SELECT lane, position, kind, version, required, checksum, data FROM agentkit_entries
         WHERE session = ?1 AND lane = 0 AND position >= ?2
         UNION ALL
         SELECT lane, position, kind, version, required, checksum, data FROM agentkit_entries
         WHERE session = ?1 AND (lane, position) >= (1, ?3)",
    )?;
    let rows = statement.query_map(
        [head.id, head.revision.log_start(since).cast_signed(), skip],
        |row| {
            Ok(Row {
                lane: row.get(0)?,
                position: row.get(1)?,
                kind: row.get::<_, Vec<u8>>(2)?.into(),
                version: row.get(3)?,
                required: row.get(4)?,
                checksum: row.get(5)?,
                data: row.get::<_, Vec<u8>>(6)?.into(),
            })
        },
    )?;
    rows::snapshot(head, since, skip, rows.collect::<Result<_, _>>()?)
}

pub(super) fn delete(db: &Connection, key: &SessionKey) -> Outcome<()> {
    db.prepare_cached("DELETE FROM agentkit_sessions WHERE agent_id = ? AND session_id = ?")?
        .execute([key.agent_id.as_bytes(), key.session_id.as_bytes()])?;
    Ok(())
}

pub(super) fn delete_at(db: &Connection, key: &SessionKey, revision: Revision) -> Outcome<()> {
    let current = head(db, key)?.map(|head| head.revision);
    Write::new(Expect::At(revision)).next_revision(key, current)?;
    delete(db, key)
}

pub(super) fn fork(db: &Connection, fork: &Fork) -> Outcome<Revision> {
    let parent = head(db, &fork.from)?.ok_or_else(|| fork.from.not_found())?;
    let revision = fork.check(parent.revision)?;
    rows::check_absent(&fork.to, head(db, &fork.to)?.is_some())?;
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
    let limit = rows::limit(limit);
    let mut statement = db.prepare_cached(
        "SELECT session_id, updated_at FROM agentkit_sessions
         WHERE agent_id = ? AND (updated_at, session_id) < (?, ?)
         ORDER BY updated_at DESC, session_id DESC LIMIT ?",
    )?;
    let parameters = params![agent_id.as_bytes(), time, id.as_bytes(), limit];
    let listed = statement.query_and_then(parameters, |row| {
        let id = rows::id(row.get(0)?)?;
        let elapsed = u64::try_from(row.get::<_, i64>(1)?).ok().map(Duration::from_micros);
        let time = elapsed.and_then(|elapsed| UNIX_EPOCH.checked_add(elapsed));
        let time = time.ok_or_else(|| format!("the time of session {id:?} is damaged"))?;
        Ok(ListedSession::new(id, time))
    })?;
    listed.collect()
}

pub(super) fn claim_due(db: &Connection, claim: &Claim) -> Outcome<Vec<SessionKey>> {
    let mut statement = db.prepare_cached(
        "SELECT id, owner, agent_id, session_id FROM agentkit_sessions
         INDEXED BY agentkit_sessions_due WHERE root_agent = ? AND due_at <= ? ORDER BY due_at",
    )?;
    let mut due = statement.query((claim.agent.as_bytes(), micros(claim.now)))?;
    let left: HashSet<_> = claim.except_owners.iter().map(String::as_bytes).collect();
    let (mut ids, mut keys) = (Vec::new(), Vec::new());
    while keys.len() < claim.limit
        && let Some(row) = due.next()?
    {
        if !left.contains(row.get_ref(1)?.as_blob()?) {
            ids.push(row.get(0)?);
            keys.push(rows::key(row.get(2)?, row.get(3)?)?);
        }
    }
    drop(due);
    ids.into_iter().try_for_each(|id| change_due(db, id, Due::At(claim.until)))?;
    Ok(keys)
}

pub(super) fn find(db: &Connection, search: &Search) -> Outcome<Vec<SessionKey>> {
    // Without statistics, the planner would take any index that begins with the root agent.
    let source = match (search.with_journal, &search.owner) {
        (true, _) => {
            "agentkit_sessions_with_journal WHERE journal_len > 0 AND (?4 IS NULL OR owner = ?4)"
        }
        (false, Some(_)) => "agentkit_sessions_by_owner WHERE owner = ?4",
        (false, None) => "sqlite_autoindex_agentkit_sessions_1 WHERE ?4 IS NULL",
    };
    let mut statement = db.prepare_cached(&format!(
        "SELECT agent_id, session_id FROM agentkit_sessions INDEXED BY {source}
             AND root_agent = ?1 AND (agent_id, session_id) > (?2, ?3) AND updated_at < ?5
         ORDER BY agent_id, session_id LIMIT ?6"
    ))?;
    let (agent, session) = rows::search_start(search);
    let parameters = (
        search.agent.as_bytes(),
        agent,
        session,
        search.owner.as_ref().map(String::as_bytes),
        search.changed_before.map_or(i64::MAX, micros),
        rows::limit(search.limit),
    );
    statement.query_and_then(parameters, |row| rows::key(row.get(0)?, row.get(1)?))?.collect()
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
             (agent_id, session_id, root_agent, owner, epoch, sequence, log_len, journal_len, updated_at)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
    )?;
    let (agent, session) = (key.agent_id.as_bytes(), key.session_id.as_bytes());
    let [epoch, sequence, log_len] = rows::columns(revision);
    let now = micros(SystemTime::now());
    let (root, owner) = (key.root_agent().as_bytes(), key.owner().as_bytes());
    Ok(statement.insert((
        agent,
        session,
        root,
        owner,
        epoch,
        sequence,
        log_len,
        journal_len,
        now,
    ))?)
}

fn update_head(
    db: &Connection,
    id: i64,
    revision: Revision,
    journal_len: i64,
    write: &Write,
) -> Outcome<()> {
    let [epoch, sequence, log_len] = rows::columns(revision);
    // Setting the time rewrites an index, even to the same value.
    if write.log == Edit::Keep {
        db.prepare_cached(
            "UPDATE agentkit_sessions SET epoch = ?, sequence = ?, log_len = ?, journal_len = ?
             WHERE id = ?",
        )?
        .execute([epoch, sequence, log_len, journal_len, id])?;
    } else {
        db.prepare_cached(
            "UPDATE agentkit_sessions
             SET epoch = ?, sequence = ?, log_len = ?, journal_len = ?, updated_at = ? WHERE id = ?",
        )?
        .execute([epoch, sequence, log_len, journal_len, micros(SystemTime::now()), id])?;
    }
    Ok(())
}

/// Leaves the row and its index alone if the time stays as it is.
fn change_due(db: &Connection, id: i64, due: Due) -> Outcome<()> {
    if due != Due::Keep {
        let (keeps, time) = rows::due_change(due);
        db.prepare_cached(
            "UPDATE agentkit_sessions SET due_at = ?2
             WHERE id = ?1 AND due_at IS NOT ?2 AND (?3 AND due_at < ?2) IS NOT TRUE",
        )?
        .execute((id, time.map(micros), keeps))?;
    }
    Ok(())
}

/// `end` is the lane's length after the edit.
fn edit(db: &Connection, id: i64, lane: Lane, edit: &Edit, end: i64) -> Outcome<()> {
    if let Edit::Replace(_) = edit {
        db.prepare_cached("DELETE FROM agentkit_entries WHERE session = ? AND lane = ?")?
            .execute((id, lane as i16))?;
    }
    match rows::added(edit) {
        [] => Ok(()),
        entries => {
            insert(db, id, rows::rows(lane, end.saturating_sub(entries.len() as i64), entries))
        }
    }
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
    let elapsed = rows::storable(time).duration_since(UNIX_EPOCH).unwrap_or_default();
    i64::try_from(elapsed.as_micros()).unwrap_or(i64::MAX)
}
