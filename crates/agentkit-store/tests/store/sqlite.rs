use std::{collections::BTreeMap, fs, os::unix::fs::PermissionsExt, path::PathBuf, time::Duration};

use agentkit_core::{
    ErrorKind, SessionStore,
    store::{Edit, Expect, Write},
};
use agentkit_store::SqliteStore;
use futures::{FutureExt, future::join_all};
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

#[tokio::test]
async fn only_the_owner_can_read_new_files_and_a_chosen_mode_stays() {
    let database = Database::sqlite();
    for mode in [0o600, 0o660] {
        let store = database.open().await;
        store.write(&key("s"), append(&["x"])).await.unwrap();
        let files = fs::read_dir(database.folder.path()).unwrap();
        let modes =
            files.map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777);
        assert_eq!(modes.collect::<Vec<_>>(), [mode; 3]);
        drop(store);
        fs::set_permissions(database.file(), PermissionsExt::from_mode(0o660)).unwrap();
    }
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

fn is_on_disk(database: &Database, text: &str) -> bool {
    // Reading the file in this process would drop the locks of the store's connections.
    let mut grep = std::process::Command::new("grep");
    let status = grep.args(["-rqaF", text]).arg(database.folder.path()).status().unwrap();
    assert!(matches!(status.code(), Some(0 | 1)), "{status}");
    status.success()
}

#[tokio::test]
async fn deleted_and_redacted_text_leaves_the_files_at_once() {
    let database = Database::sqlite();
    let store = database.open().await;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let writes = ["deleted", "redacted", "kept"].map(|id| {
            let most = if random.u8(..10) == 0 { 2000 } else { 30 };
            (key(id), append(&[&format!("{id}-text ").repeat(random.usize(1..most))]))
        });
        let writes = writes.iter().map(|(key, write)| store.write(key, write.clone()));
        assert!(join_all(writes).await.iter().all(Result::is_ok));
    }
    assert!(is_on_disk(&database, "deleted-text"));
    store.delete(&key("deleted")).await.unwrap();
    assert!(!is_on_disk(&database, "deleted-text") && is_on_disk(&database, "redacted-text"));
    let redaction = Write::new(Expect::Any).log(Edit::Replace(notes(&["gone"])));
    store.write(&key("redacted"), redaction).await.unwrap();
    assert!(!is_on_disk(&database, "redacted-text") && is_on_disk(&database, "kept-text"));
}

#[tokio::test]
async fn text_that_a_reader_kept_on_disk_leaves_with_the_next_write() {
    let database = Database::sqlite();
    let store = database.open().await;
    store.write(&key("s"), append(&["secret"])).await.unwrap();
    let reader = Connection::open(database.file()).unwrap();
    reader.execute_batch("BEGIN; SELECT count(*) FROM agentkit_entries").unwrap();
    store.delete(&key("s")).await.unwrap();
    assert!(is_on_disk(&database, "secret"));
    reader.execute_batch("COMMIT").unwrap();
    store.write(&key("other"), append(&["x"])).await.unwrap();
    assert!(!is_on_disk(&database, "secret"));
}

/// Queues the writes while another connection holds the lock, so that they wait together.
async fn write_together(
    database: &Database,
    store: &dyn SessionStore,
    writes: Vec<(String, Write)>,
) -> Vec<Option<ErrorKind>> {
    let other = Connection::open(database.file()).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    let write = async |(id, write): (String, Write)| store.write(&key(&id), write).await;
    let mut calls: Vec<_> = writes.into_iter().map(|it| Box::pin(write(it))).collect();
    calls.iter_mut().for_each(|call| assert!(call.now_or_never().is_none()));
    other.execute_batch("ROLLBACK").unwrap();
    join_all(calls).await.iter().map(|outcome| outcome.as_ref().err().map(|e| e.kind())).collect()
}

#[tokio::test]
async fn writes_that_wait_together_share_a_commit_and_conflict_alone() {
    let database = Database::sqlite();
    let store = database.open().await;
    let create =
        |n| (format!("s{}", n / 2), Write::new(Expect::Absent).log(Edit::Append(notes(&["x"]))));
    let outcomes = write_together(&database, &store, (0..200).map(create).collect()).await;
    assert_eq!(outcomes, [None, Some(ErrorKind::Conflict)].repeat(100));
    assert_eq!(database.number("SELECT count(*) FROM agentkit_entries").await, 100);
    // Each commit adds at least one page of 4 KiB to the write-ahead log.
    let wal = fs::metadata(database.folder.path().join("sessions.db-wal")).unwrap();
    assert!(wal.len() < 50 * 4096, "{}", wal.len());
}

#[tokio::test]
async fn a_write_that_breaks_its_transaction_fails_no_neighbour() {
    for undo in ["ABORT", "ROLLBACK"] {
        let database = Database::sqlite();
        let store = database.open().await;
        let trigger = format!(
            "CREATE TRIGGER refuse BEFORE INSERT ON agentkit_entries
             WHEN new.data = CAST('bad' AS BLOB) BEGIN SELECT RAISE({undo}, 'refused'); END"
        );
        database.execute(&trigger).await;
        let writes = ["a", "b", "bad", "c"].map(|text| ("s".to_owned(), append(&[text])));
        let outcomes = write_together(&database, &store, writes.into()).await;
        assert_eq!(outcomes, [None, None, Some(ErrorKind::Store), None]);
        assert_eq!(store.read(&key("s"), None).await.unwrap().log, notes(&["a", "b", "c"]));
    }
}
