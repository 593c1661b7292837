//! Opening the file: nothing is written until it is known to be ours or empty.
//!
//! Once it exists, only SQLite may open it. Closing any other descriptor of the file would drop the
//! POSIX locks of every connection in this process.

use std::{
    fs,
    path::{self, Path},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use rusqlite::{Connection, ErrorCode, TransactionBehavior, config::DbConfig};

use crate::{
    fault::Outcome,
    rows::{self, MIGRATION_LIMIT, SCHEMA_VERSION},
};

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"agkt");
const SMALLEST_DATABASE: u64 = 512;
/// What the write-ahead log shrinks to after a large write.
const WAL_LIMIT: i64 = 16 << 20;

/// A connection to write with, and one to read with.
pub(super) fn open(path: &Path, timeout: Duration) -> Outcome<[Connection; 2]> {
    // SQLite would read a relative path that begins with `file:` as a URI.
    let path = path::absolute(path)?;
    if let Some(folder) = path.parent().filter(|folder| !folder.is_dir()) {
        return Err(format!("there is no folder {}", folder.display()).into());
    }
    // SQLite takes a file of one byte for an empty one.
    if fs::metadata(&path).is_ok_and(|file| (1..SMALLEST_DATABASE).contains(&file.len())) {
        return Err("file is not a database; choose another path".into());
    }
    create_private(&path)?;

    let mut wal = path.clone().into_os_string();
    wal.push("-wal");
    let has_wal = Path::new(&wal).exists();
    let mut writer = connect(&path, timeout)?;
    // Closing would otherwise move another program's write-ahead log into its file.
    writer.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_wal)?;
    // Without this, deleted rows stay readable in the file's free space.
    writer.pragma_update(None, "secure_delete", true)?;
    match version(&writer)? {
        SCHEMA_VERSION => {}
        0 => upgrade(&mut writer)?,
        _ => {
            // Another process may be migrating a large file.
            writer.busy_timeout(timeout.max(MIGRATION_LIMIT))?;
            upgrade(&mut writer)?;
            writer.busy_timeout(timeout)?;
        }
    }
    writer.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    use_wal(&writer, timeout)?;
    writer.pragma_update(None, "journal_size_limit", WAL_LIMIT)?;
    Ok([writer, connect(&path, timeout)?])
}

/// Makes an absent file that only its owner can read. SQLite gives `-wal` and `-shm` the same mode.
fn create_private(path: &Path) -> Outcome<()> {
    // No other store of this process may lock the new file before this descriptor is closed.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = CREATING.lock();
    if !path.exists() {
        let mut options = fs::File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.append(true).create(true).open(path)?;
    }
    Ok(())
}

fn connect(path: &Path, timeout: Duration) -> Outcome<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(timeout)?;
    Ok(connection)
}

/// 0 for an empty database, and an error for any that we cannot use.
fn version(db: &Connection) -> Outcome<i32> {
    let marks: (i32, i32, i64) = db.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    match marks {
        (0, 0, 0) => Ok(0),
        (APPLICATION_ID, version, _) => rows::check_schema_version(version).map(|()| version),
        _ => {
            Err("it is another program's database, not a session store; choose another path".into())
        }
    }
}

/// Brings the schema to the current version in one transaction.
fn upgrade(db: &mut Connection) -> Outcome<()> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    match version(&transaction)? {
        SCHEMA_VERSION => return Ok(()),
        0 => transaction.execute_batch(include_str!("schema/1.sql"))?,
        _ => {}
    }
    record_lineage(&transaction)?;
    transaction.execute_batch(include_str!("schema/2.sql"))?;
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", SCHEMA_VERSION)?;
    Ok(transaction.commit()?)
}

/// Fills the table from which `2.sql` takes each session's root agent and owner.
fn record_lineage(db: &Connection) -> Outcome<()> {
    db.execute_batch(
        "CREATE TABLE agentkit_lineage (agent_id BLOB PRIMARY KEY, root_agent BLOB, owner BLOB)",
    )?;
    let mut insert = db.prepare("INSERT INTO agentkit_lineage VALUES (?, ?, ?)")?;
    let mut select = db.prepare("SELECT DISTINCT agent_id FROM agentkit_sessions")?;
    for agent in select.query_map([], |row| row.get::<_, Vec<u8>>(0))? {
        let agent = agent?;
        let key = rows::key_of_agent(&agent);
        insert.execute((agent, key.root_agent().as_bytes(), key.owner().as_bytes()))?;
    }
    Ok(())
}

fn use_wal(db: &Connection, timeout: Duration) -> Outcome<()> {
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")?;
    let started = Instant::now();
    loop {
        let Err(error) = db.pragma_update(None, "journal_mode", "WAL") else { return Ok(()) };
        // SQLite does not wait for this lock by itself.
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || started.elapsed() > timeout
        {
            return Err(error.into());
        }
        thread::sleep(Duration::from_millis(5));
    }
}
