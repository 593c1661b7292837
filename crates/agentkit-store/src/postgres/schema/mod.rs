//! Creating the tables and routines, and migrating those of an earlier release. The routines are
//! part of the schema, so changing a released one needs a new version.

use std::time::Duration;

use tokio_postgres::{Client, types::Type};

use super::queries::{column, transact};
use crate::{
    fault::Outcome,
    rows::{self, SCHEMA_VERSION},
};

/// The advisory lock under which the schema changes.
const LOCK: i64 = i64::from_be_bytes(*b"agentkit");

/// 0 if there are no tables, and an error for any that we cannot use.
pub(super) async fn version(db: &Client) -> Outcome<i32> {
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
    let mut version = 0;
    // A newer schema may have other tables, so the version comes first.
    if tables.contains(&"agentkit_schema") {
        let row = db.query_typed_one("SELECT max(version) FROM agentkit_schema", &[]).await;
        version = row.and_then(|row| row.try_get(0)).map_err(|error| {
            let cause = error.as_db_error().map_or(error.to_string(), ToString::to_string);
            format!("its table agentkit_schema gives no schema version ({cause})")
        })?;
        rows::check_schema_version(version)?;
    }
    if (1..3).contains(&tables.len()) {
        return Err(format!(
            "it has {} but not the rest of a session store; choose another database or search_path",
            tables.join(" and ")
        )
        .into());
    }
    Ok(version)
}

/// Brings the schema to the current version in one transaction. `timeout` limits how long this
/// client may be silent, and how long it waits for the tables' other users.
pub(super) async fn upgrade(db: &Client, timeout: Duration) -> Outcome<()> {
    let opening = format!(
        "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0;
         SELECT pg_advisory_xact_lock({LOCK}); SET LOCAL lock_timeout = {}",
        timeout.as_millis()
    );
    transact(db, timeout, &opening, async {
        match version(db).await? {
            SCHEMA_VERSION => return Ok(()),
            0 => db.batch_execute(include_str!("1.sql")).await?,
            // Tables that were found further along the search path get their routines beside them.
            _ => {
                db.batch_execute(
                    "SELECT set_config('search_path', relnamespace::regnamespace::text, true)
                 FROM pg_class WHERE oid = 'agentkit_sessions'::regclass;
                 LOCK TABLE agentkit_sessions",
                )
                .await?
            }
        }
        record_lineage(db).await?;
        db.batch_execute(concat!(include_str!("2.sql"), include_str!("routines.sql"))).await?;
        let stamp = format!(
            "DELETE FROM agentkit_schema; INSERT INTO agentkit_schema VALUES ({SCHEMA_VERSION})"
        );
        Ok(db.batch_execute(&stamp).await?)
    })
    .await
}

/// Fills the table from which `2.sql` takes each session's root agent and owner.
async fn record_lineage(db: &Client) -> Outcome<()> {
    db.batch_execute(
        "CREATE TABLE agentkit_lineage (agent_id bytea, root_agent bytea, owner bytea);
         DECLARE agents CURSOR FOR SELECT DISTINCT agent_id FROM agentkit_sessions",
    )
    .await?;
    loop {
        let page = db.query_typed("FETCH 5000 FROM agents", &[]).await?;
        if page.is_empty() {
            return Ok(db.batch_execute("CLOSE agents; ANALYZE agentkit_lineage").await?);
        }
        let agents = page.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&[u8]>, _>>()?;
        let keys = column(&agents, |agent| rows::key_of_agent(agent));
        db.execute_typed(
            "INSERT INTO agentkit_lineage SELECT * FROM unnest($1, $2, $3)",
            &[
                (&agents, Type::BYTEA_ARRAY),
                (&column(&keys, |key| key.root_agent().as_bytes()), Type::BYTEA_ARRAY),
                (&column(&keys, |key| key.owner().as_bytes()), Type::BYTEA_ARRAY),
            ],
        )
        .await?;
    }
}
