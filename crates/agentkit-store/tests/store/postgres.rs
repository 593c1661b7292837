use std::{
    net::TcpListener,
    time::{Duration, UNIX_EPOCH},
};

use agentkit_core::{
    ErrorKind, SessionStore,
    store::{Claim, Due, Edit},
};
use agentkit_store::PostgresStore;
use futures::future::{join, join_all};

use crate::{
    database::{Database, append, fails, key, notes, try_open},
    postgres_server::{PASSWORD, Server, connect},
    sessions::world::until,
};

const TABLES: &str =
    "SELECT count(*) FROM information_schema.tables WHERE table_schema = current_schema()";

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn another_programs_tables_are_left_untouched() {
    for (table, words) in [
        ("agentkit_sessions", "has agentkit_sessions but not the rest"),
        ("agentkit_schema", "agentkit_schema gives no schema version"),
    ] {
        let database = Database::postgres().await;
        database.execute(&format!("CREATE TABLE {table} AS SELECT 7::bigint AS n")).await;
        fails(try_open(&database.url).await, ErrorKind::Store, words);
        assert_eq!(database.number(TABLES).await, 1);
        assert_eq!(database.number(&format!("SELECT n FROM {table}")).await, 7);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_store_lives_beside_an_applications_tables() {
    let database = Database::postgres().await;
    database.execute("CREATE TABLE sessions (id int)").await;
    let store = PostgresStore::open(&database.url).await.unwrap();
    assert_eq!(database.number(TABLES).await, 5);
    assert!(!format!("{store:?}").contains(PASSWORD));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn no_call_scans_a_table_that_one_session_fills() {
    let database = Database::postgres().await;
    let store = PostgresStore::builder(&database.url).max_connections(1).open().await.unwrap();
    let long = store.write(&key("long"), append(&["x"; 5000])).await.unwrap();
    database.execute("ANALYZE agentkit_entries").await;
    let short = store.write(&key("short"), append(&["x"])).await.unwrap();
    for (id, since) in [("short", None), ("short", Some(short)), ("long", Some(long))] {
        store.read(&key(id), since).await.unwrap();
    }
    store.delete(&key("short")).await.unwrap();

    // A connection reports its counts when it closes, at the latest.
    drop(store);
    let count = async |what: &str| {
        let table = "pg_stat_user_tables WHERE relid = 'agentkit_entries'::regclass";
        database.number(&format!("SELECT {what} FROM {table}")).await
    };
    let reported = async { while count("n_tup_del").await == 0 {} };
    tokio::time::timeout(Duration::from_secs(120), reported).await.unwrap();
    assert!(count("seq_tup_read + idx_tup_fetch").await < 100);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn plans_that_were_made_for_empty_tables_stay_cheap() {
    let database = Database::postgres().await;
    let store = PostgresStore::builder(&database.url).max_connections(1).open().await.unwrap();
    database.execute("ALTER TABLE agentkit_sessions SET (autovacuum_enabled = off)").await;
    for number in 0..500 {
        let key = key(&number.to_string());
        let write = append(&["x"]).journal(Edit::Replace(notes(&["y"]))).due(Due::At(UNIX_EPOCH));
        store.write(&key, write.clone()).await.unwrap();
        store.write(&key, write).await.unwrap();
        store.read(&key, None).await.unwrap();
    }
    store.claim_due(Claim::new("agent", UNIX_EPOCH, UNIX_EPOCH, 1)).await.unwrap();
    store.delete(&key("0")).await.unwrap();

    drop(store);
    let sessions = "relid = 'agentkit_sessions'::regclass";
    let deleted = format!("SELECT n_tup_del FROM pg_stat_user_tables WHERE {sessions}");
    until(async || database.number(&deleted).await == 1).await;
    let others = "pg_stat_user_indexes WHERE indexrelname NOT LIKE '%key'";
    let scans = format!("SELECT sum(idx_scan)::bigint FROM {others} AND {sessions}");
    assert_eq!(database.number(&scans).await, 1, "only the claim needs another index than a key's");
    let read = "SELECT sum(seq_tup_read + idx_tup_fetch)::bigint FROM pg_stat_user_tables
                WHERE schemaname = current_schema()";
    assert!(database.number(read).await < 500 * 20);
}

#[tokio::test]
async fn a_silent_server_runs_into_the_time_limit() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let builder = PostgresStore::builder(format!("postgres://me:{PASSWORD}@{address}/db"));
    let outcome = builder.timeout(Duration::from_millis(100)).open().await;
    let error = fails(outcome, ErrorKind::Store, "no answer within 100ms");
    assert!(error.message().contains(&format!("{address}/db")), "{error}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_read_waits_for_the_commit_of_a_write_that_was_given_up() {
    let database = Database::postgres().await;
    let store = database.open().await;
    database
        .execute(
            "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN PERFORM pg_sleep(2); RETURN NULL; END';
             CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON agentkit_entries
                 INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stall()",
        )
        .await;
    let stalled = "SELECT count(*) FROM pg_stat_activity JOIN pg_locks USING (pid)
                   WHERE wait_event = 'PgSleep' AND relation = 'agentkit_entries'::regclass";
    let key = key("s");
    tokio::select! {
        _ = store.write(&key, append(&["late"])) => {}
        () = async { while database.number(stalled).await == 0 {} } => {}
    }
    assert_eq!(store.read(&key, None).await.unwrap().log, notes(&["late"]));
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn the_pool_is_bounded_and_reconnects_and_commits_are_durable() {
    let server = Server::start();
    server.configure("synchronous_commit = off\nwal_writer_delay = 10s");
    server.configure("default_transaction_isolation = serializable");
    server.crash();
    server.start_again();
    let database = Database::at(server.url());
    let wrong = server.url().replace(PASSWORD, &format!("{PASSWORD}x"));
    fails(try_open(&wrong).await, ErrorKind::Store, "password authentication failed");

    let store = PostgresStore::builder(server.url()).max_connections(3).open().await.unwrap();
    let key = key("s");
    let blocker = connect(&server.url()).await;
    blocker.batch_execute("BEGIN; LOCK TABLE agentkit_sessions").await.unwrap();
    let release = async {
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
        until(async || database.number(waiting).await >= 3).await;
        blocker.batch_execute("ROLLBACK").await.unwrap();
    };
    let (lists, ()) = join(join_all((0..30).map(|_| store.list("agent", None, 1))), release).await;
    assert!(lists.iter().all(Result::is_ok));
    // Under the server's own isolation level, these would fail each other.
    let other =
        PostgresStore::open(format!("{}?application_name=other", server.url())).await.unwrap();
    let writes =
        [&store, &other].repeat(15).into_iter().map(|store| store.write(&key, append(&["x"])));
    for outcome in join_all(writes).await {
        outcome.unwrap();
    }
    let ours = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'agentkit'";
    assert_eq!(database.number(ours).await, 3);

    server.crash();
    server.start_again();
    store.write(&key, append(&["x"])).await.unwrap();
    server.crash();
    fails(store.read(&key, None).await, ErrorKind::Store, "error connecting to server");
    server.start_again();
    assert_eq!(store.read(&key, None).await.unwrap().log, notes(&["x"; 31]));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn entries_go_with_a_session_that_sql_deletes() {
    let database = Database::postgres().await;
    let store = database.open().await;
    for id in ["a", "b", "c"] {
        store.write(&key(id), append(&["one", "two"])).await.unwrap();
    }
    let deletions = [
        ("DELETE FROM agentkit_sessions WHERE session_id = 'a'", 4),
        ("TRUNCATE agentkit_sessions CASCADE", 0),
    ];
    for (deletion, left) in deletions {
        database.execute(deletion).await;
        assert_eq!(database.number("SELECT count(*) FROM agentkit_entries").await, left);
    }
}
