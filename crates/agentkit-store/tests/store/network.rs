//! PostgreSQL across a link that is slow, breaks or freezes, behind a pooler, and in a failover.

use std::{
    cell::Cell,
    time::{Duration, UNIX_EPOCH},
};

use agentkit_core::{
    Agent, ErrorKind, QueryOptions, SessionManager, SessionStore,
    store::{Claim, Due, Edit, Expect, Revision, Write},
    testing::{ScriptedProvider, ScriptedReply, check_store},
};
use agentkit_store::PostgresStore;
use futures::future::{join, join_all};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::spawn_blocking,
    time::timeout,
};

use crate::{
    database::{Database, append, fails, key, notes},
    postgres_server::{PASSWORD, Server, connect},
    relay::{Intercepted, Relay},
    sessions::world::until,
};

/// The message that ends a request, and its counterpart outside a transaction.
const SYNC: &[u8] = b"S\0\0\0\x04";
const READY: &[u8] = b"Z\0\0\0\x05I";

struct Scene {
    store: PostgresStore,
    /// Of the session `s`, which holds `first`.
    revision: Revision,
    relay: Relay,
    server: Server,
}

impl Scene {
    async fn new(delay: Duration) -> Self {
        let server = Server::start();
        let relay = Relay::start(&server, delay).await;
        let store = PostgresStore::open(&relay.url).await.unwrap();
        let revision = store.write(&key("s"), append(&["first"])).await.unwrap();
        relay.round_trips();
        Self { store, revision, relay, server }
    }

    async fn holds(&self, texts: &[&str]) {
        assert_eq!(self.store.read(&key("s"), None).await.unwrap().log, notes(texts));
    }
}

fn append_at(revision: Revision, text: &str) -> Write {
    Write::new(Expect::At(revision)).log(Edit::Append(notes(&[text])))
}

/// Hands an intercepted request to the server, and gives its answer.
async fn deliver(request: &[u8], mut server: TcpStream) -> String {
    server.write_all(request).await.unwrap();
    let mut answer = Vec::new();
    while !answer.ends_with(READY) {
        assert_ne!(server.read_buf(&mut answer).await.unwrap(), 0);
    }
    String::from_utf8_lossy(&answer).into_owned()
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_call_is_one_round_trip_and_a_plain_turn_two() {
    let Scene { store, revision, relay, server: _server } = Scene::new(Duration::ZERO).await;
    let write =
        append_at(revision, "x").journal(Edit::Replace(notes(&["y"]))).due(Due::At(UNIX_EPOCH));
    store.write(&key("s"), write.clone()).await.unwrap();
    assert_eq!(relay.round_trips(), 1);
    fails(store.write(&key("s"), write).await, ErrorKind::Conflict, "changed");
    assert_eq!(relay.round_trips(), 1);
    store.read(&key("s"), Some(revision)).await.unwrap();
    assert_eq!(relay.round_trips(), 1);
    store.claim_due(Claim::new("agent", UNIX_EPOCH, UNIX_EPOCH, 9)).await.unwrap();
    assert_eq!(relay.round_trips(), 1);
    store.delete(&key("s")).await.unwrap();
    assert_eq!(relay.round_trips(), 1);

    let provider = ScriptedProvider::new([ScriptedReply::text("Hello.")]);
    let agent = Agent::builder().provider(provider).session_manager(SessionManager::new(store));
    let session = agent.build().unwrap().create_session(QueryOptions::new()).await.unwrap();
    relay.round_trips();
    session.stream("Hi.").finish().await.unwrap();
    assert_eq!((relay.round_trips(), relay.connections()), (2, 1));
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn calls_that_wait_together_share_their_round_trips() {
    let scene = Scene::new(Duration::from_millis(50)).await;
    let store = &PostgresStore::builder(&scene.relay.url).max_connections(2).open().await.unwrap();
    scene.relay.round_trips();
    join_all((0..2000).map(|number| async move {
        let text = number.to_string();
        let first = store.write(&key(&text), append(&["x"])).await.unwrap();
        store.write(&key(&text), append_at(first, &text)).await.unwrap();
        assert_eq!(store.read(&key(&text), Some(first)).await.unwrap().log, notes(&[&text]));
    }))
    .await;
    let round_trips = scene.relay.round_trips();
    assert!(round_trips < 300, "6,000 calls took {round_trips} round trips");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_replica_that_freezes_in_a_write_holds_no_lock() {
    let scene = Scene::new(Duration::ZERO).await;
    let (healthy, key) = (PostgresStore::open(scene.server.url()).await.unwrap(), key("s"));
    let caught = scene.relay.intercept();
    let others = async {
        let Intercepted { request, mut server, client: _client } = caught.await.unwrap();
        server.write_all(request.strip_suffix(SYNC).unwrap()).await.unwrap();
        until(async || healthy.read(&key, None).await.unwrap().log.len() == 2).await;
        healthy.write(&key, append(&["healthy"])).await.unwrap();
    };
    tokio::select! {
        outcome = scene.store.write(&key, append(&["frozen"])) => panic!("{outcome:?}"),
        () = others => scene.holds(&["first", "frozen", "healthy"]).await,
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_locked_session_holds_up_only_its_own_writes() {
    let scene = Scene::new(Duration::ZERO).await;
    let store =
        &PostgresStore::builder(scene.server.url()).max_connections(2).open().await.unwrap();
    let [locked, due] = &[key("s"), key("due")];
    for key in [locked, due] {
        store.write(key, Write::new(Expect::Any).due(Due::At(UNIX_EPOCH))).await.unwrap();
    }
    let blocker = connect(&scene.server.url()).await;
    let lock = "BEGIN; UPDATE agentkit_sessions SET sequence = sequence WHERE session_id = 's'";
    blocker.batch_execute(lock).await.unwrap();
    let others = async {
        let write = async |number: u8| store.write(&key(&number.to_string()), append(&["x"])).await;
        assert!(join_all((0..200).map(write)).await.iter().all(Result::is_ok));
        let reads = join_all((0..12).map(|_| scene.store.read(locked, None))).await;
        assert!(reads.iter().all(Result::is_ok));
        let claimed = store.claim_due(Claim::new("agent", UNIX_EPOCH, UNIX_EPOCH, 9)).await;
        assert_eq!(claimed.unwrap(), std::slice::from_ref(due));
        blocker.batch_execute("ROLLBACK").await.unwrap();
    };
    let (writes, ()) =
        join(join_all((0..12).map(|_| store.write(locked, append(&["x"])))), others).await;
    assert!(writes.iter().all(Result::is_ok), "{writes:?}");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_write_that_arrives_after_the_read_that_settled_it_is_refused() {
    let scene = Scene::new(Duration::ZERO).await;
    let caught = scene.relay.intercept();
    let cut = async { caught.await.map(|it| (it.request, it.server)).unwrap() };
    let (outcome, (request, server)) =
        join(scene.store.write(&key("s"), append(&["late"])), cut).await;
    fails(outcome, ErrorKind::Store, "cannot write");
    scene.holds(&["first"]).await;
    assert!(deliver(&request, server).await.contains("given it up"));
    scene.holds(&["first"]).await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_read_waits_for_a_write_that_outlives_its_connection() {
    let scene = Scene::new(Duration::ZERO).await;
    let (database, key) = (Database::at(scene.server.url()), key("s"));
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
    let blocker = connect(&database.url).await;
    blocker.batch_execute("BEGIN; LOCK TABLE agentkit_entries IN SHARE MODE").await.unwrap();
    let caught = scene.relay.intercept();
    let cut = async {
        let Intercepted { request, mut server, client: _client } = caught.await.unwrap();
        server.write_all(&request).await.unwrap();
        until(async || database.number(waiting).await == 1).await;
        server
    };
    let (outcome, _server) = join(scene.store.write(&key, append(&["slow"])), cut).await;
    fails(outcome, ErrorKind::Store, "cannot write");
    let release = async {
        until(async || database.number(waiting).await == 2).await;
        blocker.batch_execute("ROLLBACK").await.unwrap();
    };
    join(scene.holds(&["first", "slow"]), release).await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_write_whose_answer_is_lost_happens_once_and_is_no_conflict() {
    let scene = Scene::new(Duration::ZERO).await;
    let caught = scene.relay.intercept();
    let lose = async {
        let Intercepted { request, server, client: _client } = caught.await.unwrap();
        deliver(&request, server).await;
    };
    let (outcome, ()) =
        join(scene.store.write(&key("s"), append_at(scene.revision, "x")), lose).await;
    fails(outcome, ErrorKind::Store, "cannot write");
    scene.holds(&["first", "x"]).await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_pooled_connection_that_died_unnoticed_is_replaced() {
    let scene = Scene::new(Duration::ZERO).await;
    drop(scene.relay.intercept());
    scene.store.write(&key("s"), append_at(scene.revision, "x")).await.unwrap();
    drop(scene.relay.intercept());
    scene.holds(&["first", "x"]).await;
    assert_eq!(scene.relay.connections(), 3);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn calls_that_nobody_awaits_give_their_connections_back() {
    let Scene { store, relay, server: _server, .. } = Scene::new(Duration::from_millis(20)).await;
    for number in 0..100 {
        let key = key(&number.to_string());
        let calls = async {
            tokio::join!(
                store.read(&key, None),
                store.write(&key, append(&["x"])),
                store.list("agent", None, 9)
            )
        };
        assert!(timeout(Duration::from_millis(5), calls).await.is_err());
    }
    store.read(&key("s"), None).await.unwrap();
    assert!(relay.connections() <= 10, "{} connections", relay.connections());
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_call_waits_for_an_open_connection_when_the_server_has_no_more() {
    let server = Server::start();
    let role = format!(
        "CREATE ROLE few LOGIN CONNECTION LIMIT 2 PASSWORD '{PASSWORD}'; CREATE SCHEMA AUTHORIZATION few"
    );
    Database::at(server.url()).execute(&role).await;
    let url =
        Relay::start(&server, Duration::from_millis(20)).await.url.replace("agentkit:", "few:");
    let store = &PostgresStore::open(&url).await.unwrap();
    join_all((0..100).map(|number| async move {
        store.list("agent", None, 1).await.unwrap();
        store.write(&key(&number.to_string()), append(&["x"])).await.unwrap();
    }))
    .await;

    Database::at(server.url()).execute("ALTER ROLE few CONNECTION LIMIT 0").await;
    let outcome = PostgresStore::builder(url).timeout(Duration::from_secs(3)).open().await;
    fails(outcome, ErrorKind::Store, "too many connections for role");
}

#[tokio::test]
#[ignore = "needs PgBouncer"]
async fn the_store_conforms_behind_pgbouncer_in_transaction_mode() {
    let server = Server::start();
    let choose = "CREATE SCHEMA agents; ALTER ROLE agentkit SET search_path = agents";
    Database::at(server.url()).execute(choose).await;
    // Far fewer connections than the replicas want, on both of its sides.
    let pooler = server.pgbouncer("default_pool_size = 2\nmax_client_conn = 8");
    let database = Database::at(pooler.url.clone());
    let replicas = join_all((0..3).map(|_| database.open())).await;
    for outcome in join_all(replicas.iter().map(|store| check_store(store))).await {
        outcome.unwrap();
    }
    drop(replicas);
    let direct = Database::at(server.url());
    assert_eq!(direct.number("SELECT count(*) FROM agents.agentkit_schema").await, 1);
    assert_eq!(direct.number("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'").await, 0);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_failover_to_a_synchronous_standby_loses_and_repeats_no_write() {
    let (primary, standby, url) = synchronous_pair().await;
    let store = &PostgresStore::open(url).await.unwrap();

    let (written, failures, is_over) = (&Cell::new(0), &Cell::new(0), &Cell::new(false));
    let writer = async |name: u8| {
        let (key, mut texts) = (key(&name.to_string()), Vec::new());
        let mut revision = store.write(&key, append(&[])).await.unwrap();
        while !is_over.get() {
            let text = texts.len().to_string();
            let before = revision;
            match store.write(&key, append_at(before, &text)).await {
                Ok(next) => revision = next,
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Store, "{error}");
                    failures.set(failures.get() + 1);
                    until(async || store.read(&key, None).await.is_ok()).await;
                    revision = store.read(&key, None).await.unwrap().revision;
                }
            }
            if revision != before {
                texts.push(text);
                written.set(written.get() + 1);
            }
        }
        let texts: Vec<_> = texts.iter().map(String::as_str).collect();
        assert_eq!(store.read(&key, None).await.unwrap().log, notes(&texts));
    };
    let fail_over = async {
        until(async || written.get() > 200).await;
        // On another thread, so that the writers go on meanwhile.
        spawn_blocking(move || primary.crash()).await.unwrap();
        until(async || failures.get() > 0).await;
        Database::at(standby.url()).execute("SELECT pg_promote()").await;
        let before = written.get();
        until(async || written.get() > before + 200).await;
        is_over.set(true);
    };
    join(join_all((0..16).map(writer)), fail_over).await;
}

/// A primary, its synchronous standby, and the URL of whichever takes writes.
pub async fn synchronous_pair() -> (Server, Server, String) {
    let primary = Server::start();
    let standby = primary.standby();
    let database = Database::at(primary.url());
    database.execute("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    database.execute("SELECT pg_reload_conf()").await;
    let synchronous = "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'";
    until(async || database.number(synchronous).await == 1).await;
    let both = format!(",127.0.0.1:{}/postgres?target_session_attrs=read-write", standby.port);
    let url = primary.url().replace("/postgres", &both);
    (primary, standby, url)
}
