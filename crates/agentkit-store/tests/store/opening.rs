use std::time::Duration;

use agentkit_core::ErrorKind;
use agentkit_store::{PostgresStore, SqliteStore};
use futures::future::join_all;

use crate::{
    database::{Database, append, fails, key, notes, try_open},
    postgres_server::PASSWORD,
};

on_both!(
    many_may_create_the_schema_at_once,
    a_newer_schema_is_refused,
    plain_sql_can_expire_sessions
);

async fn many_may_create_the_schema_at_once(database: Database) {
    join_all((0..8).map(|_| async {
        database.open().await.write(&key("shared"), append(&["x"])).await.unwrap();
    }))
    .await;
    let log = database.open().await.read(&key("shared"), None).await.unwrap().log;
    assert_eq!(log, notes(&["x"; 8]));
}

async fn a_newer_schema_is_refused(database: Database) {
    database.open().await;
    let sqlite = database.is_sqlite();
    let sql =
        if sqlite { "PRAGMA user_version = 3" } else { "UPDATE agentkit_schema SET version = 3" };
    database.execute(sql).await;
    let words = "version 3, and this agentkit knows version 2; upgrade";
    fails(try_open(&database.url).await, ErrorKind::Store, words);
}

async fn plain_sql_can_expire_sessions(database: Database) {
    database.open().await.write(&key("old"), append(&["x"])).await.unwrap();
    database.execute("DELETE FROM agentkit_sessions").await;
    assert_eq!(database.number("SELECT count(*) FROM agentkit_entries").await, 0);
}

#[tokio::test]
async fn a_bad_url_is_explained_without_its_password() {
    let base = format!("postgres://me:{PASSWORD}@127.0.0.1:1/db");
    for (url, words) in [
        (String::new(), "begins with sqlite:"),
        ("sessions.db".into(), "begins with sqlite:"),
        (format!("mysql://me:{PASSWORD}@127.0.0.1/db"), "begins with sqlite:"),
        (format!("host=127.0.0.1 password={PASSWORD}"), "begins with sqlite:"),
        ("sqlite:".into(), "needs the path of a file"),
        ("sqlite::memory:".into(), "MemoryStore"),
        ("sqlite://a.db?mode=rwc".into(), "no parameters"),
        (format!("postgres:me:{PASSWORD}"), "must begin with postgres://"),
        (format!("postgres://me:{PASSWORD}"), "`port`"),
        (format!("postgres://me:{PASSWORD}@/db"), "names no host"),
        (format!("postgres://me:x@{PASSWORD}@127.0.0.1:1/db"), "%40"),
        (format!("postgres://127.0.0.1:1/db?password=x@{PASSWORD}"), "%40"),
        (format!("{base}?sslmode=yes"), "disable, prefer, require, verify-ca or verify-full"),
        (format!("{base}?sslmode=verify-ca"), "needs sslrootcert"),
        (format!("{base}?sslmode=require&sslrootcert=system"), "needs sslmode=verify-full"),
        (format!("{base}?sslrootcert=no%20such.pem"), "cannot use no such.pem as sslrootcert"),
        (format!("{base}?sslrootcert=Cargo.toml"), "no PEM certificate"),
        (format!("{base}?sslcert=a.pem"), "together"),
        (format!("{base}?sslmode="), "sslmode must be"),
        (format!("{base}?sslmode"), "lacks its `=`"),
        (format!("{base}?gssencmode=require"), "gssencmode can only be disable or prefer"),
        (format!("{base}?client_encoding=LATIN1"), "client_encoding can only be UTF8"),
        (format!("{base}?keepalives_count=many"), "keepalives_count must be a number"),
        (format!("{base}?ssl_max_protocol_version=TLSv1.1"), "must allow TLSv1.2"),
        (format!("postgres://me:{PASSWORD}@[::1/db"), "IPv6"),
        (format!("{base}?colour=blue"), "unknown option `colour`"),
    ] {
        fails(try_open(&url).await, ErrorKind::Config, words);
    }
}

#[tokio::test]
async fn bad_settings_are_refused() {
    let database = Database::sqlite();
    let postgres = PostgresStore::builder(format!("postgres://me:{PASSWORD}@127.0.0.1:1/db"));
    assert!(!format!("{postgres:?}").contains(PASSWORD));
    for timeout in [Duration::ZERO, Duration::MAX] {
        let sqlite = SqliteStore::builder(database.file()).timeout(timeout);
        fails(sqlite.open().await, ErrorKind::Config, "timeout");
        fails(postgres.clone().timeout(timeout).open().await, ErrorKind::Config, "timeout");
    }
    for count in [0, usize::MAX] {
        let outcome = postgres.clone().max_connections(count).open().await;
        fails(outcome, ErrorKind::Config, "max_connections");
    }
}
