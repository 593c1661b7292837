//! Rows changed behind the store's back.

use agentkit_core::{
    ErrorKind,
    store::{Edit, Fork},
};

use crate::database::{Database, append, fails, key, notes};

on_both!(is_named_and_spares_other_sessions, is_not_overwritten_or_lost_in_a_fork);

async fn is_named_and_spares_other_sessions(database: Database) {
    let store = database.open().await;
    store.write(&key("sound"), append(&["kept"])).await.unwrap();
    let id = "(SELECT max(id) FROM agentkit_sessions)";
    let entry = |change: &str, lane: u8, position: u8| {
        format!("{change} WHERE session = {id} AND lane = {lane} AND position = {position}")
    };
    let set = |change: &str| entry(&format!("UPDATE agentkit_entries SET {change}"), 0, 1);
    let head = |change: &str| format!("UPDATE agentkit_sessions SET {change} WHERE id = {id}");
    let delete = "DELETE FROM agentkit_entries";
    let moved = entry("UPDATE agentkit_entries SET position = 1", 0, 2);
    for (sql, words) in [
        (set("data = substr(data, 2)"), "log entry 1 is damaged"),
        (set("kind = substr(kind, 2)"), "log entry 1 is damaged"),
        (set("version = 2"), "log entry 1 is damaged"),
        (set("required = NOT required"), "log entry 1 is damaged"),
        (format!("{}; {moved}", entry(delete, 0, 1)), "log entry 1 is damaged"),
        (entry(delete, 0, 0), "log entry 0 is missing"),
        (entry(delete, 0, 2), "log entry 2 is missing"),
        (entry(delete, 1, 0), "journal entry 0 is missing"),
        (entry("UPDATE agentkit_entries SET data = kind", 1, 0), "journal entry 0 is damaged"),
        (head("log_len = 2"), "log entry 2 lies beyond"),
        (head("log_len = 9000000000000000000"), "log entry 3 is missing"),
        (head("log_len = -1"), "log entry 0 lies beyond"),
        (head("journal_len = 0"), "journal entry 0 lies beyond"),
    ] {
        let write = append(&["one", "two", "three"]).journal(Edit::Append(notes(&["lease"])));
        store.write(&key("hurt"), write).await.unwrap();
        database.execute(&sql).await;
        let error = fails(store.read(&key("hurt"), None).await, ErrorKind::Store, words);
        assert!(error.message().contains(r#"session "hurt" of agent "agent""#), "{error}");
        store.delete(&key("hurt")).await.unwrap();
    }
    assert_eq!(store.read(&key("sound"), None).await.unwrap().log, notes(&["kept"]));
}

async fn is_not_overwritten_or_lost_in_a_fork(database: Database) {
    let store = database.open().await;
    let at = store.write(&key("parent"), append(&["one", "two", "three"])).await.unwrap();
    let fork = |to| store.fork(Fork::new(key("parent"), at, key(to)));

    database.execute("UPDATE agentkit_entries SET data = kind WHERE position = 1").await;
    fork("copy").await.unwrap();
    fails(store.read(&key("copy"), None).await, ErrorKind::Store, "log entry 1 is damaged");
    store.delete(&key("copy")).await.unwrap();

    database.execute("DELETE FROM agentkit_entries WHERE position = 1").await;
    fails(fork("gap").await, ErrorKind::Store, "2 of the first 3");
    fails(store.read(&key("gap"), None).await, ErrorKind::SessionNotFound, "gap");

    database.execute("UPDATE agentkit_sessions SET log_len = 2").await;
    fails(store.write(&key("parent"), append(&["x"])).await, ErrorKind::Store, "cannot write");
    assert_eq!(database.number("SELECT sum(length(data)) FROM agentkit_entries").await, 8);
}
