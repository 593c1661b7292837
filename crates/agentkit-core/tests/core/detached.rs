//! Turns that run with no reader, followed and controlled from this replica and from another.

use std::time::Duration;

use futures::StreamExt;
use tokio::time::sleep;

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

/// Sends each delta of a scripted reply 20 ms after the one before.
#[derive(Clone)]
struct Paced(ScriptedProvider);

impl Provider for Paced {
    fn describe(&self, model: Option<&str>) -> provider::ProviderInfo {
        self.0.describe(model)
    }

    fn generate(&self, request: Request) -> provider::ProviderStream {
        Box::pin(self.0.generate(request).then(|event| async {
            sleep(SECOND / 50).await;
            event
        }))
    }
}

struct Cluster {
    store: FaultyStore,
    provider: ScriptedProvider,
    runs: Counter,
}

impl Cluster {
    fn new(replies: impl IntoIterator<Item = Say>) -> Self {
        Self {
            store: FaultyStore::new(|_| Fault::None),
            provider: script(replies),
            runs: Counter::default(),
        }
    }

    /// Each replica has a manager of its own, and so knows of the others only through the store.
    fn replica(&self) -> (Agent, SessionManager) {
        let manager = SessionManager::new(self.store.clone()).resumable(true);
        let browser = FunctionTool::client("browser", "", json!({"type": "object"}));
        let tools = [self.runs.tool("save"), Counter::default().hanging_tool("hang"), browser];
        let agent = Agent::builder().provider(Paced(self.provider.clone())).tools(tools);
        (agent.session_manager(manager.clone()).build().unwrap(), manager)
    }

    fn session(&self) -> Session {
        self.replica().0.default_session()
    }
}

fn words(count: usize) -> String {
    (0..count).map(|n| format!("é{n} ")).collect()
}

async fn follow(session: &Session) -> Follower {
    session.follow(None).await.unwrap().unwrap()
}

/// The events as text, in which joined and separate deltas look the same.
async fn read(follower: impl futures::Stream<Item = Result<(Cursor, Event)>>) -> String {
    let shown = follower.map(|item| match item {
        Ok((_, Event::TextDelta { text, .. })) => text,
        Ok((_, event)) => format!("[{}]", kind(&event)),
        Err(error) => format!("[error {}]", error.kind()),
    });
    shown.collect().await
}

fn whole_reply(text: &str) -> String {
    format!("[message_start]{text}[message_stop][turn_end]")
}

#[tokio::test(start_paused = true)]
async fn a_turn_ends_with_no_reader_and_is_followed_for_a_minute() {
    let cluster = Cluster::new([Say::text(words(200))]);
    let (here, there) = (cluster.session(), cluster.session());
    assert!(there.follow(None).await.unwrap().is_none());
    drop(here.stream("go").detach().await.unwrap());
    fails(there.stream("too").detach().await, ErrorKind::TurnInProgress, "another turn");
    let (early, never_read) = (follow(&there).await, follow(&here).await);
    assert!(early.is_running() && texts(early.prompt()) == ["go"]);
    sleep(SECOND * 10).await;
    assert_eq!(texts(&there.history().await.unwrap()), ["go".into(), words(200)]);

    let late = follow(&there).await;
    assert!(!late.is_running());
    for follower in [early, never_read, late] {
        assert_eq!(read(follower).await, whole_reply(&words(200)));
    }
    let (last, end) = follow(&there).await.collect::<Vec<_>>().await.pop().unwrap().unwrap();
    assert!(matches!(end, Event::TurnEnd { outcome: Outcome::Completed, .. }));
    assert!(there.follow(Some(last)).await.unwrap().is_none());
    sleep(SECOND * 60).await;
    assert!(there.follow(None).await.unwrap().is_none());
    let record = cluster
        .store
        .inner
        .read(&SessionKey::new("agentkit:events:default", "default"), None)
        .await;
    assert!(record.unwrap().log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_cursor_means_the_same_on_every_replica_even_while_writes_fail() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut faults = random.fork();
        let is_events = |write: &Write| matches!(&write.log, Edit::Append(entries) if entries[0].kind() == "events");
        let plan = move |write: &Write| {
            [Fault::None, Fault::Before, Fault::After, Fault::Slow]
                [faults.usize(..if is_events(write) { 4 } else { 1 })]
        };
        let cluster = Cluster {
            store: FaultyStore::new(plan),
            ..Cluster::new([
                Say::text(words(50)).and_tool_call("save", json!({})),
                Say::text(words(90)),
            ])
        };
        let replicas = [cluster.session(), cluster.session()];
        replicas[0].stream("go").detach().await.unwrap();
        let (mut seen, mut cursor) = (String::new(), None);
        while !seen.ends_with("[turn_end]") {
            let follower =
                replicas[random.usize(..2)].follow(cursor.clone()).await.unwrap().unwrap();
            let items: Vec<_> = follower.take(random.usize(1..9)).collect().await;
            cursor = Some(items.last().unwrap().as_ref().unwrap().0.to_string().parse().unwrap());
            seen += &read(futures::stream::iter(items)).await;
            sleep(SECOND / 10 * random.u32(..3)).await;
        }
        let first = format!(
            "[message_start]{}[tool_input_delta][tool_use][message_stop][tool_start][tool_result]",
            words(50)
        );
        assert_eq!(seen, first + &whole_reply(&words(90)), "seed {seed}");
    }
    fails("1-2".parse::<Cursor>(), ErrorKind::InvalidRequest, "not the cursor");
}

#[tokio::test(start_paused = true)]
async fn the_next_turn_does_not_cut_off_a_follower_of_this_one() {
    let cluster = Cluster::new(["one", "two", "three"].map(Say::text));
    let (here, there) = (cluster.session(), cluster.session());
    let mut followers = Vec::new();
    for _ in 0..3 {
        let handle = here.stream("go").detach().await.unwrap();
        followers.push(follow(&there).await);
        read(handle.follow().unwrap()).await;
    }
    for (follower, text) in followers.into_iter().zip(["one", "two", "three"]) {
        assert_eq!(read(follower).await, whole_reply(text));
    }
}

#[tokio::test(start_paused = true)]
async fn writes_are_batched_and_a_follower_in_the_same_process_needs_no_store() {
    let writes = Counter::default();
    let counted = writes.clone();
    let plan = move |_: &Write| if counted.add() > 35 { Fault::AfterAndDown } else { Fault::None };
    let cluster =
        Cluster { store: FaultyStore::new(plan), ..Cluster::new([Say::text(words(1000))]) };
    let here = cluster.session();
    here.stream("go").detach().await.unwrap();
    sleep(SECOND * 8).await;
    assert!((20..35).contains(&writes.get()), "{}", writes.get());
    sleep(SECOND * 4).await;
    fails(here.history().await, ErrorKind::Store, "connection lost");
    assert_eq!(
        read(follow(&here).await).await,
        format!("[message_start]{}[error commit_unknown]", words(1000))
    );
}

#[tokio::test(start_paused = true)]
async fn cancelling_from_any_replica_keeps_what_was_done() {
    for from in 0..2 {
        let cluster = Cluster::new([
            call("save"),
            Say::text(words(500)),
            call("hang").and_tool_call("save", json!({})),
            Say::text("next"),
        ]);
        let replicas = [cluster.session(), cluster.session()];
        fails(replicas[from].cancel_turn().await, ErrorKind::InvalidRequest, "no detached turn");
        replicas[0].stream("go").detach().await.unwrap();
        let follower = follow(&replicas[1]).await;
        sleep(SECOND).await;
        replicas[from].steer("never taken").await.unwrap();
        replicas[from].cancel_turn().await.unwrap();
        let history = replicas[1].history().await.unwrap();
        let kept = history.last().unwrap().text();
        assert!(
            history.len() == 4 && kept.len() > 100 && words(500).starts_with(&kept),
            "{history:?}"
        );
        assert!(
            read(follower)
                .await
                .ends_with(&format!("[message_start]{kept}[message_stop][unsent][turn_end]"))
        );

        replicas[0].stream("again").detach().await.unwrap();
        sleep(SECOND).await;
        replicas[from].cancel_turn().await.unwrap();
        assert!(
            read(follow(&replicas[1]).await)
                .await
                .ends_with("[tool_progress][tool_result][tool_result][turn_end]")
        );
        assert_eq!(replicas[1].stream("more").finish().await.unwrap().text, "next");
        let results = results(&replicas[1].history().await.unwrap());
        assert!(
            results[1].0.contains("outcome is unknown")
                && results[2].0.contains("before it had any effect")
        );
        let turns = replicas[1].turns().await.unwrap();
        assert_eq!(
            (&turns[0].stop_reason, turns[0].ledger[1].partial, cluster.runs.get()),
            (&StopReason::CANCELLED, true, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_remote_steer_is_taken_once_or_refused_whenever_it_comes() {
    let mut outcomes = Vec::new();
    for delay in (0..1500).step_by(70) {
        let cluster = Cluster::new([Say::text(words(50)), Say::text("more"), Say::text("never")]);
        let there = cluster.session();
        cluster.session().stream("go").detach().await.unwrap();
        sleep(Duration::from_millis(delay)).await;
        let steered = there.steer("also").await.map_err(|error| error.kind());
        sleep(SECOND * 5).await;
        let expected = if steered.is_ok() { vec!["also", "more"] } else { Vec::new() };
        assert_eq!(texts(&there.history().await.unwrap())[2..], expected, "after {delay} ms");
        outcomes.push(steered);
    }
    outcomes.dedup();
    assert_eq!(outcomes, [Ok(()), Err(ErrorKind::InvalidRequest)]);
}

#[tokio::test(start_paused = true)]
async fn an_action_that_names_an_older_turn_leaves_the_newer_one_alone() {
    let cluster = Cluster::new([call("browser"), call("browser"), Say::text(words(100))]);
    let session = cluster.session();
    session.stream("old").finish().await.unwrap();
    let stale = session.for_turn(session.pending().await.unwrap().unwrap().key);
    stale.discard_pending().await.unwrap();
    session.stream("new").finish().await.unwrap();
    fails(stale.discard_pending().await, ErrorKind::Conflict, "another turn");
    fails(stale.keep_pending().await, ErrorKind::Conflict, "another turn");
    fails(stale.resume_turn(Resume::new()).detach().await, ErrorKind::Conflict, "another turn");

    let pending = session.pending().await.unwrap().unwrap();
    let current = session.for_turn(&pending.key);
    current
        .resume_turn(Resume::new().result(&pending.deferred[0].id, Ok(().into())))
        .detach()
        .await
        .unwrap();
    let follower = follow(&cluster.session()).await;
    // The prompt, the note of the discarded call, and the reply.
    assert_eq!((follower.turn_key(), follower.prompt().len()), (pending.key.as_str(), 3));
    fails(stale.cancel_turn().await, ErrorKind::Conflict, "another turn");
    current.cancel_turn().await.unwrap();
    let (_, end) = follower.collect::<Vec<_>>().await.pop().unwrap().unwrap();
    assert_eq!(json!(end)["outcome"], "cancelled");
}

#[test]
fn followers_get_an_error_when_the_turns_process_dies() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .start_paused(true)
            .build()
            .unwrap()
    };
    let cluster = Cluster::new([call("save"), Say::text("half").then_stall()]);
    let (dying, lease) = (runtime(), Duration::from_millis(150));
    dying.block_on(async {
        let agent = builder(&cluster.provider).tool(cluster.runs.tool("save"));
        let agent = agent.session_manager(
            SessionManager::new(cluster.store.clone()).resumable(true).lease(lease),
        );
        agent.build().unwrap().default_session().stream("go").detach().await.unwrap();
        sleep(SECOND).await;
    });
    // A runtime that is dropped runs no task again, so the lease is never given back.
    drop(dying);
    std::thread::sleep(lease);
    runtime().block_on(async {
        let there = cluster.session();
        assert!(read(follow(&there).await).await.ends_with("[message_start]half[error cancelled]"));
        assert_eq!(there.pending().await.unwrap().unwrap().messages.len(), 3);
    });
}

#[tokio::test(start_paused = true)]
async fn a_drain_lets_short_turns_end_and_gives_back_the_leases_of_the_rest() {
    let cluster = Cluster::new([Say::text(words(20)), Say::text("long").then_stall()]);
    let ((agent, manager), (other, _)) = (cluster.replica(), cluster.replica());
    let mut sessions = Vec::new();
    for id in ["short", "long"] {
        agent
            .open_session(id, QueryOptions::new())
            .await
            .unwrap()
            .stream("go")
            .detach()
            .await
            .unwrap();
        sessions.push(other.resume_session(id).await.unwrap());
    }
    manager.drain(SECOND * 2).await;
    fails(
        agent.default_session().stream("go").detach().await,
        ErrorKind::Overloaded,
        "shutting down",
    );
    assert_eq!(read(follow(&sessions[0]).await).await, whole_reply(&words(20)));
    assert_eq!(read(follow(&sessions[1]).await).await, "[message_start]long[error cancelled]");
    assert_eq!(sessions[1].pending().await.unwrap().unwrap().leased_for, None);
}

#[tokio::test(start_paused = true)]
async fn deleting_a_followed_session_ends_its_followers_and_leaves_no_record() {
    for from in 0..2 {
        let cluster = Cluster::new([Say::text(words(200))]);
        let agents = [cluster.replica().0, cluster.replica().0];
        let here = agents[0].open_session("s", QueryOptions::new()).await.unwrap();
        here.stream("go").detach().await.unwrap();
        here.set_metadata("title", "secret").await.unwrap();
        let followers =
            [follow(&here).await, follow(&agents[1].resume_session("s").await.unwrap()).await];
        sleep(SECOND).await;
        agents[from].delete_session("s").await.unwrap();
        for follower in followers {
            assert!(read(follower).await.contains("[error "));
        }
        sleep(SECOND * 70).await;
        assert_eq!(format!("{:?}", cluster.store.inner), "MemoryStore(0 sessions)");
    }
}

#[tokio::test]
async fn only_an_unread_turn_of_a_session_can_be_detached() {
    let agent = builder(&echo()).build().unwrap();
    fails(agent.stream("go").detach().await, ErrorKind::Config, "only a session's turn");
    let mut begun = agent.default_session().stream("go");
    begun.next().await;
    fails(begun.detach().await, ErrorKind::Config, "before its first event");
    let long = builder(&echo()).id("x".repeat(512)).build().unwrap();
    fails(long.default_session().stream("go").detach().await, ErrorKind::Config, "too long");
    long.default_session().fork().await.unwrap().export().await.unwrap();
    long.delete_session("default").await.unwrap();
}

#[tokio::test]
async fn a_rewind_or_a_rewrite_removes_a_turns_events() {
    for rewinds in [true, false] {
        let store = MemoryStore::new();
        let sessions = SessionManager::new(store.clone());
        let session =
            builder(&echo()).session_manager(sessions.clone()).build().unwrap().default_session();
        session.stream("secret").detach().await.unwrap();
        sessions.drain(std::time::Duration::from_secs(10)).await;
        assert!(session.follow(None).await.unwrap().is_some());
        match rewinds {
            true => session.rewind(0).await.unwrap(),
            false => drop(store.atomic_update(&key(&session), |_| Ok(())).await.unwrap()),
        }
        assert!(session.follow(None).await.unwrap().is_none());
        let events = SessionKey::new("agentkit:events:default", "default");
        assert_eq!(store.read(&events, None).await.unwrap().log, []);
    }
}

#[tokio::test]
async fn events_expire_even_if_their_process_has_exited() {
    let store = MemoryStore::new();
    let sessions = SessionManager::new(store.clone());
    let session =
        builder(&echo()).session_manager(sessions.clone()).build().unwrap().default_session();
    session.stream("go").detach().await.unwrap();
    sessions.drain(std::time::Duration::from_secs(10)).await;
    let events = SessionKey::new("agentkit:events:default", "default");
    for (seconds, is_kept) in [(50, true), (20, false)] {
        let aged = store.read(&events, None).await.unwrap().log.into_iter().map(|entry| {
            if entry.kind() != "events" {
                return entry;
            }
            let mut batch: Value = serde_json::from_slice(entry.data()).unwrap();
            batch["at"] = json!(batch["at"].as_u64().unwrap() - seconds);
            Entry::new("events", 1, true, batch.to_string().into_bytes())
        });
        store
            .write(&events, Write::new(Expect::Any).log(Edit::Replace(aged.collect())))
            .await
            .unwrap();
        assert_eq!(session.follow(None).await.unwrap().is_some(), is_kept);
    }
    assert_eq!(store.read(&events, None).await.unwrap().log, []);
}
