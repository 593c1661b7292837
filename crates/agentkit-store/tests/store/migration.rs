//! From schema version 1 to 2, and what finding work costs afterwards.

use std::{
    collections::BTreeSet,
    env, fs,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use agentkit_core::{
    SessionStore,
    store::{Claim, Search, SessionKey},
};
use futures::future::join_all;

use crate::{
    database::{Database, append, key, try_open},
    old_data::{Form, unopened},
    postgres_server::connect,
    sessions::world::until,
};

/// Makes the test binary open this URL, as the process that is killed.
const OPEN_VARIABLE: &str = "AGENTKIT_TEST_OPEN";
/// Sets the size of the larger database in the comparison of costs.
const SIZE_VARIABLE: &str = "AGENTKIT_TEST_SESSIONS";

on_both!(
    every_fixture_is_migrated_once_by_replicas_that_start_together,
    a_kill_leaves_the_old_schema_whole,
    an_earlier_release_cannot_add_a_session_afterwards,
    idle_sessions_do_not_slow_claims_or_searches,
);

async fn every_fixture_is_migrated_once_by_replicas_that_start_together(database: Database) {
    let stems = ["v1", "0.1.0/sessions", "17ff80d/sessions", "additions/sessions"];
    let (form, stems) = if database.is_sqlite() {
        (Form::Sqlite, &stems[..])
    } else {
        (Form::Postgres, &stems[..3])
    };
    let (mut owned, mut unfinished) = (0, 0);
    for stem in stems {
        let database = unopened(form, stem).await;
        let (all, with_journal) =
            (database.keys("true").await, database.keys("journal_len > 0").await);
        let sum = "SELECT CAST(sum(checksum + epoch % 1000 + sequence) AS bigint)
                   FROM agentkit_entries JOIN agentkit_sessions ON id = session";
        let before = database.number(sum).await;
        let store = join_all((0..6).map(|_| database.open())).await.remove(0);
        assert_eq!((version(&database).await, database.number(sum).await), (2, before));

        let (mut due, mut found) = (BTreeSet::new(), BTreeSet::new());
        for key in &all {
            store.read(key, None).await.unwrap();
            let mut search = Search::new(key.root_agent(), usize::MAX);
            search.owner = Some(key.owner().to_owned());
            assert!(store.find(search.clone()).await.unwrap().contains(key), "{key}");
            search.with_journal = true;
            found.extend(store.find(search).await.unwrap());
            let claim = Claim::new(key.root_agent(), UNIX_EPOCH, UNIX_EPOCH, usize::MAX);
            due.extend(store.claim_due(claim).await.unwrap());
        }
        assert_eq!((&due, &found), (&with_journal, &with_journal));
        assert_eq!(database.keys("due_at IS NOT NULL").await, with_journal);
        owned += all.iter().filter(|key| !key.owner().is_empty()).count();
        unfinished += due.len();
    }
    assert!(owned > 0 && unfinished > 0);
}

async fn a_kill_leaves_the_old_schema_whole(database: Database) {
    if let Ok(url) = env::var(OPEN_VARIABLE) {
        return try_open(&url).await.unwrap();
    }
    fill_version_1(&database, 30_000).await;
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    command.env(OPEN_VARIABLE, &database.url).stdout(Stdio::null());
    // Each arm stalls the migration late, when it has changed the rows.
    if database.is_sqlite() {
        let stall = "CREATE TRIGGER stall AFTER UPDATE ON agentkit_sessions WHEN new.id = 30000
                     BEGIN SELECT sum(a.id % b.id) FROM agentkit_sessions a, agentkit_sessions b; END";
        database.execute(stall).await;
        let mut child = command.spawn().unwrap();
        let log = database.file().with_extension("db-wal");
        until(async || fs::metadata(&log).is_ok_and(|log| log.len() > 100_000)).await;
        child.kill().and_then(|()| child.wait()).unwrap();
        database.execute("DROP TRIGGER stall").await;
    } else {
        let blocker = connect(&database.url).await;
        blocker.batch_execute("BEGIN; LOCK TABLE agentkit_schema IN SHARE MODE").await.unwrap();
        let mut child = command.spawn().unwrap();
        let stalled = "SELECT count(*) FROM pg_locks WHERE relation = 'agentkit_schema'::regclass AND NOT granted";
        until(async || database.number(stalled).await == 1).await;
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    assert_eq!(version(&database).await, 1);
    let store = database.open().await;
    assert_eq!(store.find(Search::new("agent", usize::MAX)).await.unwrap().len(), 30_000);
}

async fn an_earlier_release_cannot_add_a_session_afterwards(database: Database) {
    database.open().await.write(&key("s"), append(&["x"])).await.unwrap();
    let insert = "INSERT INTO agentkit_sessions
                      (agent_id, session_id, epoch, sequence, log_len, journal_len, updated_at)
                  SELECT agent_id, agent_id, 1, 1, 0, 0, updated_at FROM agentkit_sessions";
    let error = database.try_execute(insert).await.unwrap_err();
    assert!(error.contains("upgrade agentkit") || error.contains("root_agent"), "{error}");
}

async fn idle_sessions_do_not_slow_claims_or_searches(small: Database) {
    let large = if small.is_sqlite() { Database::sqlite() } else { Database::postgres().await };
    let size = env::var(SIZE_VARIABLE).map_or(50_000, |size| size.parse().unwrap());
    let mut stores = Vec::new();
    for (database, size) in [(&small, 1000), (&large, size)] {
        fill_version_1(database, size).await;
        let started = Instant::now();
        stores.push(database.open().await);
        println!("migrating {size} sessions: {:?}", started.elapsed());
    }
    let mut with_journal = Search::new("agent", 100);
    with_journal.with_journal = true;
    let mut of_owner = Search::new("agent", 100);
    of_owner.owner = Some("7".to_owned());
    for (what, search) in
        [("claim", None), ("journal", Some(with_journal)), ("owner", Some(of_owner))]
    {
        // The fastest of many calls is the one that the machine's other work disturbed least.
        let mut fastest = [Duration::MAX; 2];
        for _ in 0..100 {
            for (store, fastest) in stores.iter().zip(&mut fastest) {
                let started = Instant::now();
                assert_eq!(look(store, search.clone()).await.len(), 10);
                *fastest = started.elapsed().min(*fastest);
            }
        }
        println!("{what}, among 1000 and {size} sessions: {fastest:?}");
        assert!(fastest[1] <= 2 * fastest[0], "{what}: {fastest:?}");
    }
}

async fn look(store: &dyn SessionStore, search: Option<Search>) -> Vec<SessionKey> {
    let now = SystemTime::now();
    match search {
        Some(search) => store.find(search).await.unwrap(),
        None => store.claim_due(Claim::new("agent", now, now, 100)).await.unwrap(),
    }
}

/// Each owner has ten sessions, and ten sessions of all have a journal.
async fn fill_version_1(database: &Database, sessions: usize) {
    let (schema, bytes, now) = if database.is_sqlite() {
        let schema = concat!(
            include_str!("../../src/sqlite/schema/1.sql"),
            "PRAGMA application_id = 0x61676b74; PRAGMA user_version = 1; PRAGMA journal_mode = WAL;"
        );
        (schema, "BLOB", "0")
    } else {
        let schema = concat!(
            include_str!("../../src/postgres/schema/1.sql"),
            "INSERT INTO agentkit_schema VALUES (1);"
        );
        (schema, "bytea", "now()")
    };
    let sql = format!(
        "{schema}
         WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {sessions})
         INSERT INTO agentkit_sessions
             (agent_id, session_id, epoch, sequence, log_len, journal_len, updated_at)
         SELECT CAST('agentkit:owner:5:agent:' || (n / 10) AS {bytes}), CAST('chat-' || n AS {bytes}),
             1, 1, 0, CASE n % ({sessions} / 10) WHEN 0 THEN 1 ELSE 0 END, {now}
         FROM numbers"
    );
    database.execute(&sql).await;
}

async fn version(database: &Database) -> i64 {
    let sql = if database.is_sqlite() {
        "PRAGMA user_version"
    } else {
        "SELECT version::bigint FROM agentkit_schema"
    };
    database.number(sql).await
}
