//! The store's calls in PostgreSQL's SQL. Each runs in a transaction, and those that write hold the
//! session's lock. Parameters name their types, which saves the round trip of preparing.

use agentkit_core::store::{Fork, ListedSession, Revision, SessionKey, Snapshot, Write};
use tokio_postgres::{Client, types::Type};

use crate::{
    fault::Outcome,
    rows::{self, Change, Head, Lane, Row, SCHEMA_VERSION},
};

/// Keeps a large import's messages far below the protocol's limit of 1 GB.
const BATCH_BYTES: usize = 16 << 20;

pub(super) async fn prepare_schema(db: &Client) -> Outcome<()> {
    let found = db
        .query_typed(
            "SELECT relname::text FROM pg_class
             WHERE relname IN ('agentkit_entries', 'agentkit_schema', 'agentkit_sessions')
                 AND pg_table_is_visible(oid)
             ORDER BY relname",
            &[],
        )
        .await?;
    let tables = found.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
    if tables.is_empty() {
        let schema = include_str!("schema.sql");
        let creation = format!("{schema} INSERT INTO agentkit_schema VALUES ({SCHEMA_VERSION})");
        return Ok(db.batch_execute(&creation).await?);
    }
    // A newer schema may have other tables, so the version comes first.
    if tables.contains(&"agentkit_schema") {
        let row = db.query_typed_one("SELECT max(version) FROM agentkit_schema", &[]).await;
        let version = row.and_then(|row| row.try_get(0)).map_err(|error| {
            let cause = error.as_db_error().map_or(error.to_string(), ToString::to_string);
            format!("its table agentkit_schema gives no schema version ({cause})")
        })?;
        rows::check_schema_version(version)?;
    }
    if tables.len() < 3 {
        return Err(format!(
            "it has {} but not the rest of a session store; choose another database or search_path",
            tables.join(" and ")
        )
        .into());
    }
    Ok(())
}

pub(super) async fn write(db: &Client, key: &SessionKey, write: &Write) -> Outcome<Revision> {
    let head = head(db, key, "").await?;
    let revision = write.next_revision(key, head.map(|head| head.revision))?;
    save(db, key, revision, &Change::new(write, head)).await?;
    Ok(revision)
}

pub(super) async fn read(
    db: &Client,
    key: &SessionKey,
    since: Option<Revision>,
) -> Outcome<Snapshot> {
    let [epoch, _, log_len] = since.map_or([0; 3], rows::columns);
    // One statement sees one moment. The last arm is `Revision::log_start`. Each arm is one
    // range of the index, so that a read costs what is new.
    let found = db
        .query_typed(
            "SELECT id, epoch, sequence, log_len, journal_len,
                 lane, position, kind, version, required, checksum, data
             FROM agentkit_sessions s LEFT JOIN LATERAL (
                 SELECT * FROM agentkit_entries WHERE session = s.id AND lane = 1
                 UNION ALL
                 SELECT * FROM agentkit_entries WHERE session = s.id AND lane = 0 AND position >= $4
                 UNION ALL
                 (SELECT * FROM agentkit_entries WHERE session = s.id AND lane = 0 AND position < $4
                     AND (s.epoch <> $3 OR s.log_len < $4) OFFSET 0)
             ) e ON true
             WHERE s.agent_id = $1 AND s.session_id = $2",
            &[
                (&key.agent_id.as_bytes(), Type::BYTEA),
                (&key.session_id.as_bytes(), Type::BYTEA),
                (&epoch, Type::INT8),
                (&log_len, Type::INT8),
            ],
        )
        .await?;
    let first = found.first().ok_or_else(|| key.not_found())?;
    let head = Head::read(|index| first.try_get(index))?;
    let mut rows = Vec::with_capacity(found.len());
    for row in &found {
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
    rows::snapshot(head, since, rows)
}

pub(super) async fn delete(db: &Client, key: &SessionKey) -> Outcome<()> {
    db.execute_typed(
        "DELETE FROM agentkit_sessions WHERE agent_id = $1 AND session_id = $2",
        &[(&key.agent_id.as_bytes(), Type::BYTEA), (&key.session_id.as_bytes(), Type::BYTEA)],
    )
    .await?;
    Ok(())
}

pub(super) async fn fork(db: &Client, fork: &Fork) -> Outcome<Revision> {
    // Every write changes the session's row, so its lock holds the parent still.
    let parent = head(db, &fork.from, "FOR SHARE").await?.ok_or_else(|| fork.from.not_found())?;
    let revision = fork.check(parent.revision)?;
    rows::check_absent(&fork.to, head(db, &fork.to, "").await?)?;
    let entries = fork.entries.cast_signed();
    let added = rows::rows(Lane::Log, entries, &fork.extra).collect();
    let change = Change { cleared_lanes: Vec::new(), added, journal_len: 0, log_changed: true };
    let id = save(db, &fork.to, revision, &change).await?;
    let copied = db
        .execute_typed(
            "INSERT INTO agentkit_entries
             SELECT $1, lane, position, kind, version, required, checksum, data
             FROM agentkit_entries WHERE session = $2 AND lane = 0 AND position < $3",
            &[(&id, Type::INT8), (&parent.id, Type::INT8), (&entries, Type::INT8)],
        )
        .await?;
    rows::check_copied(copied, fork.entries)?;
    Ok(revision)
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
             WHERE agent_id = $1 AND (updated_at, session_id) < (coalesce($2, 'infinity'), $3)
             ORDER BY updated_at DESC, session_id DESC LIMIT $4",
            &[
                (&agent_id.as_bytes(), Type::BYTEA),
                (&after.map(|row| row.updated_at), Type::TIMESTAMPTZ),
                (&after.map_or("", |row| &row.session_id).as_bytes(), Type::BYTEA),
                (&i64::try_from(limit).unwrap_or(i64::MAX), Type::INT8),
            ],
        )
        .await?;
    found
        .iter()
        .map(|row| Ok(ListedSession::new(rows::session_id(row.try_get(0)?)?, row.try_get(1)?)))
        .collect()
}

async fn head(db: &Client, key: &SessionKey, locking: &'static str) -> Outcome<Option<Head>> {
    let query = format!(
        "SELECT id, epoch, sequence, log_len, journal_len FROM agentkit_sessions
         WHERE agent_id = $1 AND session_id = $2 {locking}"
    );
    let (agent, session) = (key.agent_id.as_bytes(), key.session_id.as_bytes());
    let row = db.query_typed_opt(&query, &[(&agent, Type::BYTEA), (&session, Type::BYTEA)]).await?;
    Ok(row.map(|row| Head::read(|index| row.try_get(index))).transpose()?)
}

/// Returns the id of the session's row.
async fn save(
    db: &Client,
    key: &SessionKey,
    revision: Revision,
    change: &Change<'_>,
) -> Outcome<i64> {
    let [epoch, sequence, log_len] = rows::columns(revision);
    let row = db
        .query_typed_one(
            "WITH head AS (
                 INSERT INTO agentkit_sessions AS s
                     (agent_id, session_id, epoch, sequence, log_len, journal_len, updated_at)
                 VALUES ($1, $2, $3, $4, $5, $6, clock_timestamp())
                 ON CONFLICT (agent_id, session_id) DO UPDATE
                 SET epoch = $3, sequence = $4, log_len = $5, journal_len = $6,
                     updated_at = CASE WHEN $7 THEN excluded.updated_at ELSE s.updated_at END
                 RETURNING id
             ), cleared AS (
                 DELETE FROM agentkit_entries
                 WHERE session = (SELECT id FROM head) AND lane = ANY ($8)
             )
             SELECT id FROM head",
            &[
                (&key.agent_id.as_bytes(), Type::BYTEA),
                (&key.session_id.as_bytes(), Type::BYTEA),
                (&epoch, Type::INT8),
                (&sequence, Type::INT8),
                (&log_len, Type::INT8),
                (&change.journal_len, Type::INT8),
                (&change.log_changed, Type::BOOL),
                (&change.cleared_lanes, Type::INT2_ARRAY),
            ],
        )
        .await?;
    let id = row.try_get(0)?;
    let mut rest = change.added.as_slice();
    while !rest.is_empty() {
        let mut bytes = 0;
        let fitting = rest.iter().take_while(|row| {
            bytes += row.data.len();
            bytes <= BATCH_BYTES
        });
        let (batch, later) = rest.split_at(fitting.count().max(1));
        insert(db, id, batch).await?;
        rest = later;
    }
    Ok(id)
}

async fn insert(db: &Client, id: i64, rows: &[Row<'_>]) -> Outcome<()> {
    fn column<'a, T>(rows: &'a [Row<'a>], field: fn(&'a Row<'a>) -> T) -> Vec<T> {
        rows.iter().map(field).collect()
    }
    db.execute_typed(
        "INSERT INTO agentkit_entries SELECT $1, * FROM unnest($2, $3, $4, $5, $6, $7, $8)",
        &[
            (&id, Type::INT8),
            (&column(rows, |row| row.lane), Type::INT2_ARRAY),
            (&column(rows, |row| row.position), Type::INT8_ARRAY),
            (&column(rows, |row| &*row.kind), Type::BYTEA_ARRAY),
            (&column(rows, |row| row.version), Type::INT8_ARRAY),
            (&column(rows, |row| row.required), Type::BOOL_ARRAY),
            (&column(rows, |row| row.checksum), Type::INT8_ARRAY),
            (&column(rows, |row| &*row.data), Type::BYTEA_ARRAY),
        ],
    )
    .await?;
    Ok(())
}
