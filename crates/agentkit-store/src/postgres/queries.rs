//! The calls that have a statement or a transaction to themselves. Parameters name their types, which
//! saves the round trip of preparing. No setting, lock or statement outlives its transaction.

use std::time::Duration;

use agentkit_core::store::{Claim, Entry, Fork, ListedSession, Revision, Search, SessionKey};
use agentkit_core::{Error, ErrorKind};
use tokio_postgres::{Client, types::Type};

use super::failure::is_broken;
use crate::{
    fault::Outcome,
    rows::{self, Head, Lane},
};

/// Keeps a large import's messages far below the protocol's limit of 1 GB.
pub(super) const PART_BYTES: usize = 16 << 20;

pub(super) async fn settle(db: &Client, token: i64, timeout: Duration) -> Outcome<()> {
    let parameters = [(&token as _, Type::INT8), (&millis(timeout) as _, Type::INT8)];
    db.execute_typed("CALL agentkit_settle($1, $2)", &parameters).await?;
    Ok(())
}

pub(super) async fn delete(
    db: &Client,
    token: i64,
    timeout: Duration,
    key: &SessionKey,
    at: Option<Revision>,
) -> Outcome<()> {
    let row = db
        .query_typed_one(
            "CALL agentkit_delete($1, $2, $3, $4, $5)",
            &[
                (&token, Type::INT8),
                (&millis(timeout), Type::INT8),
                (&key.agent_id.as_bytes(), Type::BYTEA),
                (&key.session_id.as_bytes(), Type::BYTEA),
                (&at.map(|at| rows::columns(at).to_vec()), Type::INT8_ARRAY),
            ],
        )
        .await?;
    if at.is_some() && !row.try_get::<_, bool>(0)? {
        let message = format!("{key} was changed or deleted by another writer");
        return Err(Error::new(ErrorKind::Conflict, message).into());
    }
    Ok(())
}

/// Takes no lock on the parent, whose entries stay as they are for as long as its epoch does.
pub(super) async fn fork(
    db: &Client,
    token: i64,
    timeout: Duration,
    fork: &Fork,
) -> Outcome<Revision> {
    let opening = format!("CALL agentkit_begin({token}, {})", millis(timeout));
    transact(db, timeout, &opening, async {
        let (parent, revision) = check_parent(db, fork).await?;
        let [epoch, sequence, log_len] = rows::columns(revision);
        let created = db
            .query_typed_opt(
                "INSERT INTO agentkit_sessions (agent_id, session_id, root_agent, owner,
                     epoch, sequence, log_len, journal_len, has_journal, updated_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, 0, false, clock_timestamp())
                 ON CONFLICT (agent_id, session_id) DO NOTHING RETURNING id",
                &[
                    (&fork.to.agent_id.as_bytes(), Type::BYTEA),
                    (&fork.to.session_id.as_bytes(), Type::BYTEA),
                    (&fork.to.root_agent().as_bytes(), Type::BYTEA),
                    (&fork.to.owner().as_bytes(), Type::BYTEA),
                    (&epoch, Type::INT8),
                    (&sequence, Type::INT8),
                    (&log_len, Type::INT8),
                ],
            )
            .await?;
        rows::check_absent(&fork.to, created.is_none())?;
        let id: i64 = created.ok_or("the fork has no row")?.try_get(0)?;
        let entries = fork.entries.cast_signed();
        let copied = db
            .execute_typed(
                "INSERT INTO agentkit_entries
                 SELECT $1, lane, position, kind, version, required, checksum, data
                 FROM agentkit_entries WHERE session = $2 AND lane = 0 AND position < $3",
                &[(&id, Type::INT8), (&parent, Type::INT8), (&entries, Type::INT8)],
            )
            .await?;
        // An epoch never comes back, so one that is still there was there during the copy.
        check_parent(db, fork).await?;
        rows::check_copied(copied, fork.entries)?;
        insert(db, id, Lane::Log, entries, &fork.extra).await?;
        Ok(revision)
    })
    .await
}

/// Gives the id of the parent's row, and the fork's first revision.
async fn check_parent(db: &Client, fork: &Fork) -> Outcome<(i64, Revision)> {
    let row = db
        .query_typed_opt(
            "SELECT id, epoch, sequence, log_len, journal_len FROM agentkit_sessions
             WHERE agent_id = $1 AND session_id = $2",
            &[
                (&fork.from.agent_id.as_bytes(), Type::BYTEA),
                (&fork.from.session_id.as_bytes(), Type::BYTEA),
            ],
        )
        .await?
        .ok_or_else(|| fork.from.not_found())?;
    let parent = Head::read(|index| row.try_get(index))?;
    Ok((parent.id, fork.check(parent.revision)?))
}

pub(super) async fn list(
    db: &Client,
    agent_id: &str,
    after: Option<&ListedSession>,
    limit: usize,
) -> Outcome<Vec<ListedSession>> {
    let found = db
        .query_typed(
            "SELECT session_id, updated_at FROM agentkit_sessions
             WHERE agent_id = $1 AND updated_at > '-infinity'
                 AND (updated_at, session_id) < (coalesce($2, 'infinity'), $3)
             ORDER BY updated_at DESC, session_id DESC LIMIT $4",
            &[
                (&agent_id.as_bytes(), Type::BYTEA),
                (&after.map(|row| row.updated_at), Type::TIMESTAMPTZ),
                (&after.map_or("", |row| &row.session_id).as_bytes(), Type::BYTEA),
                (&rows::limit(limit), Type::INT8),
            ],
        )
        .await?;
    found
        .iter()
        .map(|row| Ok(ListedSession::new(rows::id(row.try_get(0)?)?, row.try_get(1)?)))
        .collect()
}

pub(super) async fn claim_due(
    db: &Client,
    timeout: Duration,
    claim: &Claim,
) -> Outcome<Vec<SessionKey>> {
    let row = db
        .query_typed_one(
            "CALL agentkit_claim_due($1, $2, $3, $4, $5, $6)",
            &[
                (&millis(timeout), Type::INT8),
                (&claim.agent.as_bytes(), Type::BYTEA),
                (&rows::storable(claim.now), Type::TIMESTAMPTZ),
                (&rows::storable(claim.until), Type::TIMESTAMPTZ),
                (&rows::limit(claim.limit), Type::INT8),
                (&column(&claim.except_owners, String::as_bytes), Type::BYTEA_ARRAY),
            ],
        )
        .await?;
    let (agents, sessions): (Vec<_>, Vec<_>) = (row.try_get(0)?, row.try_get(1)?);
    agents.into_iter().zip(sessions).map(|(agent, session)| rows::key(agent, session)).collect()
}

pub(super) async fn find(db: &Client, search: &Search) -> Outcome<Vec<SessionKey>> {
    let (agent, session) = rows::search_start(search);
    // The statement is planned for its values, so each search gets the index that suits it.
    let found = db
        .query_typed(
            "SELECT agent_id, session_id FROM agentkit_sessions
             WHERE root_agent = $1 AND (agent_id, session_id) > ($2, $3)
                 AND ($4 IS NULL OR owner = $4 AND owner >= '')
                 AND (NOT $5 OR has_journal)
                 AND ($6 IS NULL OR updated_at < $6)
             ORDER BY agent_id, session_id LIMIT $7",
            &[
                (&search.agent.as_bytes(), Type::BYTEA),
                (&agent, Type::BYTEA),
                (&session, Type::BYTEA),
                (&search.owner.as_ref().map(String::as_bytes), Type::BYTEA),
                (&search.with_journal, Type::BOOL),
                (&search.changed_before.map(rows::storable), Type::TIMESTAMPTZ),
                (&rows::limit(search.limit), Type::INT8),
            ],
        )
        .await?;
    found.iter().map(|row| rows::key(row.try_get(0)?, row.try_get(1)?)).collect()
}

/// Runs the statements `opening` and then `work` in a transaction. Commits a success, and rolls a
/// failure back. The server ends it if this client is silent for `timeout`.
pub(super) async fn transact<T>(
    db: &Client,
    timeout: Duration,
    opening: &str,
    work: impl Future<Output = Outcome<T>>,
) -> Outcome<T> {
    let begin = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;
         SET LOCAL idle_in_transaction_session_timeout = {}; {opening}",
        millis(timeout)
    );
    let outcome = match db.batch_execute(&begin).await {
        Ok(()) => work.await,
        Err(error) => Err(error.into()),
    };
    match &outcome {
        Ok(_) => db.batch_execute("COMMIT").await?,
        Err(fault) if is_broken(fault) => {}
        Err(_) => db.batch_execute("ROLLBACK").await?,
    }
    outcome
}

/// Adds `entries` to the session with the row `id`, from the position `start` on.
pub(super) async fn insert(
    db: &Client,
    id: i64,
    lane: Lane,
    start: i64,
    entries: &[Entry],
) -> Outcome<()> {
    let all: Vec<_> = rows::rows(lane, start, entries).collect();
    let mut rest = all.as_slice();
    while !rest.is_empty() {
        let mut bytes = 0;
        let fitting = rest.iter().take_while(|row| {
            bytes += row.data.len();
            bytes <= PART_BYTES
        });
        let (part, later) = rest.split_at(fitting.count().max(1));
        db.execute_typed(
            "INSERT INTO agentkit_entries SELECT $1, * FROM unnest($2, $3, $4, $5, $6, $7, $8)",
            &[
                (&id, Type::INT8),
                (&column(part, |row| row.lane), Type::INT2_ARRAY),
                (&column(part, |row| row.position), Type::INT8_ARRAY),
                (&column(part, |row| &*row.kind), Type::BYTEA_ARRAY),
                (&column(part, |row| row.version), Type::INT8_ARRAY),
                (&column(part, |row| row.required), Type::BOOL_ARRAY),
                (&column(part, |row| row.checksum), Type::INT8_ARRAY),
                (&column(part, |row| &*row.data), Type::BYTEA_ARRAY),
            ],
        )
        .await?;
        rest = later;
    }
    Ok(())
}

/// One field of each row, as an array parameter.
pub(super) fn column<'a, R, T>(rows: &'a [R], field: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(field).collect()
}

pub(super) fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}
