use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use agentkit_core::{ErrorKind, SessionStore};
use agentkit_store::SqliteStore;
use rusqlite::{Connection, config::DbConfig};

use crate::database::{Database, append, fails, key, notes, try_open};

/// The `-shm` file is only SQLite's shared memory.
fn files(database: &Database) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(database.folder.path()).unwrap().map(|file| file.unwrap().path());
    let paths = paths.filter(|path| !path.to_str().unwrap().ends_with("-shm"));
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

async fn is_refused_untouched(database: &Database, words: &str) {
    let before = files(database);
    let error = fails(try_open(&database.url).await, ErrorKind::Store, words);
    assert!(error.message().contains(database.file().to_str().unwrap()), "{error}");
    assert!(files(database) == before, "{words}: the files changed");
}

#[tokio::test]
async fn a_file_that_is_no_database_is_left_untouched() {
    for content in ["\n".to_owned(), "a note".to_owned(), "a long letter ".repeat(1000)] {
        let database = Database::sqlite();
        fs::write(database.file(), content).unwrap();
        is_refused_untouched(&database, "not a database").await;
    }
}

#[tokio::test]
async fn another_programs_database_is_left_untouched() {
    for (sql, keep_wal) in [
        ("CREATE TABLE orders (id)", false),
        ("PRAGMA application_id = 7", false),
        ("PRAGMA journal_mode = WAL; CREATE TABLE orders (id)", false),
        ("PRAGMA journal_mode = WAL; CREATE TABLE orders (id)", true),
    ] {
        let database = Database::sqlite();
        let other = Connection::open(database.file()).unwrap();
        other.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, keep_wal).unwrap();
        other.execute_batch(sql).unwrap();
        drop(other);
        is_refused_untouched(&database, "another program's database").await;
    }
}

#[tokio::test]
async fn a_file_cut_short_is_an_error() {
    let database = Database::sqlite();
    database.open().await.write(&key("s"), append(&[&"x".repeat(100_000)])).await.unwrap();
    fs::File::options().write(true).open(database.file()).unwrap().set_len(50_000).unwrap();
    is_refused_untouched(&database, "malformed").await;
}

#[tokio::test]
async fn paths_are_taken_as_written() {
    let database = Database::sqlite();
    let folder = database.folder.path();
    let path = folder.join("é '#%20.db");
    fs::write(&path, "").unwrap();
    let store = agentkit_store::open(&format!("sqlite://{}", path.display())).await.unwrap();
    store.write(&key("s"), append(&["x"])).await.unwrap();
    let again = SqliteStore::open(&path).await.unwrap();
    assert_eq!(again.read(&key("s"), None).await.unwrap().log, notes(&["x"]));
    assert!(folder.join("é '#%20.db-wal").exists());

    fails(SqliteStore::open(folder.join("no/a.db")).await, ErrorKind::Store, "there is no folder");
    fails(SqliteStore::open(folder).await, ErrorKind::Store, "cannot open");
}

/// On this single thread, a write that blocked would never let the lock's holder go on.
#[tokio::test]
async fn a_locked_file_blocks_no_thread_or_reader_and_no_writer_for_ever() {
    let database = Database::sqlite();
    let patient = database.open().await;
    patient.write(&key("s"), append(&["first"])).await.unwrap();
    let hasty = SqliteStore::builder(database.file()).timeout(Duration::from_millis(50));
    let hasty = hasty.open().await.unwrap();
    let other = Connection::open(database.file()).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();

    let key = key("s");
    let (written, ()) = tokio::join!(patient.write(&key, append(&["second"])), async {
        fails(hasty.write(&key, append(&["lost"])).await, ErrorKind::Store, "locked");
        assert_eq!(patient.read(&key, None).await.unwrap().log, notes(&["first"]));
        other.execute_batch("ROLLBACK").unwrap();
    });
    written.unwrap();
    assert_eq!(hasty.read(&key, None).await.unwrap().log, notes(&["first", "second"]));
}
