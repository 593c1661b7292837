//! The lease and its writes, on a store that fails. Time is paused, so the waits are exact.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

impl FaultyStore {
    /// Whether the latest lease has not been given back.
    async fn is_leased(&self, session: &Session) -> bool {
        let journal = self.inner.read(&key(session), None).await.unwrap().journal;
        let lease = journal.iter().rfind(|entry| entry.kind() == "lease");
        lease.is_some_and(|lease| !String::from_utf8_lossy(lease.data()).contains("1970-01-01"))
    }

    async fn journal(&self, session: &Session) -> Vec<String> {
        let journal = self.inner.read(&key(session), None).await.unwrap().journal;
        journal.iter().map(|entry| entry.kind().to_owned()).collect()
    }
}

/// A session whose turns call the tools `a` and `b`.
async fn session_on(store: impl SessionStore, resumable: bool, runs: &Counter) -> Session {
    let agent = builder(&stepper(&["a", "b"])).tools([runs.tool("a"), runs.tool("b")]);
    let agent = agent.session_manager(SessionManager::new(store).resumable(resumable));
    agent.build().unwrap().open_session("one", QueryOptions::new()).await.unwrap()
}

/// Runs a turn with pauses for renewals, and returns its journal's steps just before the commit.
async fn steps_of_a_turn(store: FaultyStore) -> Vec<String> {
    let runs = Counter::default();
    let session = session_on(store.clone(), true, &runs).await;
    let mut stream = session.stream("go");
    for event in ["tool_use", "tool_result", "tool_use", "text_delta"] {
        until(&mut stream, event).await;
        sleep(45 * SECOND).await;
    }
    let mut steps = store.journal(&session).await;
    steps.retain(|kind| kind != "lease");
    stream.finish().await.unwrap();
    assert_eq!((runs.get(), session.turns().await.unwrap().len()), (2, 1));
    steps
}

#[tokio::test(start_paused = true)]
async fn no_mix_of_failed_writes_loses_or_doubles_a_step() {
    let expected = steps_of_a_turn(FaultyStore::new(|_| Fault::None)).await;
    assert_eq!(expected.iter().filter(|kind| *kind == "tool_result").count(), 2);
    let faults = [Fault::None, Fault::Before, Fault::After, Fault::Late];
    // Every run of two faults, at every write after the session's header and the first lease.
    for first in 3..35 {
        for pair in faults.into_iter().flat_map(|one| faults.map(|other| [one, other])) {
            let writes = Counter::default();
            let fault = move |_: &Write| {
                let position = writes.add().checked_sub(first);
                position.and_then(|at| pair.get(at).copied()).unwrap_or(Fault::None)
            };
            assert_eq!(
                steps_of_a_turn(FaultyStore::new(fault)).await,
                expected,
                "{first}: {pair:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_at_any_event_fails_no_turn() {
    for (resumable, read) in (1..14).flat_map(|read| [(false, read), (true, read)]) {
        let (store, runs) = (FaultyStore::new(|_| Fault::None), Counter::default());
        let session = session_on(store.clone(), resumable, &runs).await;
        let mut stream = session.stream("go");
        for _ in 0..read {
            stream.next().await;
        }
        store.go_down_for(5 * SECOND);
        assert_eq!(stream.finish().await.unwrap().ledger.len(), 3);
        assert_eq!(runs.get(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_given_back_after_a_long_outage() {
    for (event, kind) in [("tool_use", ErrorKind::Store), ("text_delta", ErrorKind::CommitUnknown)]
    {
        let store = FaultyStore::new(|_| Fault::None);
        let session = session_on(store.clone(), false, &Counter::default()).await;
        let mut stream = session.stream("go");
        until(&mut stream, event).await;
        store.go_down_for(9 * SECOND);
        fails(stream.finish().await, kind, "connection lost");
        assert!(store.is_leased(&session).await);
        sleep(4 * SECOND).await;
        assert!(!store.is_leased(&session).await);
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_turn_waits_for_neither_an_outage_nor_the_next_retry_of_a_release() {
    let store = FaultyStore::new(|_| Fault::None);
    let session = session_on(store.clone(), false, &Counter::default()).await;
    let mut stream = session.stream("go");
    until(&mut stream, "message_start").await;
    store.go_down_for(5 * SECOND);
    drop(stream);
    let started = Instant::now();
    fails(session.stream("early").finish().await, ErrorKind::Store, "connection lost");
    sleep(5 * SECOND).await;
    session.stream("next").finish().await.unwrap();
    assert_eq!(started.elapsed(), 5 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_release_is_given_up_when_the_lease_has_run_out() {
    let store = FaultyStore::new(|_| Fault::None);
    let session = session_on(store.clone(), false, &Counter::default()).await;
    let mut stream = session.stream("go");
    until(&mut stream, "message_start").await;
    store.go_down_for(1000 * SECOND);
    drop(stream);
    sleep(32 * SECOND).await;
    let calls = store.connection().calls;
    sleep(100 * SECOND).await;
    assert!(calls > 30 && store.connection().calls == calls, "{calls}");
}

#[tokio::test(start_paused = true)]
async fn a_stuck_release_delays_only_its_own_store() {
    let is_release = |write: &Write| write.journal == Edit::Replace(Vec::new());
    let stuck =
        FaultyStore::new(move |write| if is_release(write) { Fault::Hangs } else { Fault::None });
    let session = session_on(stuck, false, &Counter::default()).await;
    let mut stream = session.stream("go");
    until(&mut stream, "message_start").await;
    drop(stream);

    let started = Instant::now();
    let namesake = session_on(MemoryStore::new(), false, &Counter::default()).await;
    namesake.stream("go").finish().await.unwrap();
    namesake.close().await;
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_turn_through_another_manager_waits_for_a_release_in_the_same_database() {
    let store = FaultyStore::new(|_| Fault::Slow);
    let session = session_on(store.clone(), false, &Counter::default()).await;
    let other = session_on(store, false, &Counter::default()).await;
    let mut stream = session.stream("dropped");
    until(&mut stream, "message_start").await;
    drop(stream);
    assert_eq!(other.stream("next").finish().await.unwrap().turn_id, 1);
}

#[tokio::test(start_paused = true)]
async fn a_day_of_renewals_leaves_a_short_journal_that_resumes() {
    let (store, runs) = (FaultyStore::new(|_| Fault::None), Counter::default());
    let session = session_on(store.clone(), true, &runs).await;
    let mut stream = session.stream("go");
    until(&mut stream, "tool_result").await;
    for _ in 0..24 {
        sleep(3600 * SECOND).await;
        let journal = store.journal(&session).await;
        assert!(journal.iter().filter(|kind| *kind == "lease").count() <= 9, "{journal:?}");
    }
    fails(session.stream("other").finish().await, ErrorKind::TurnInProgress, "");
    drop(stream);
    session.resume_turn(Resume::new()).finish().await.unwrap();
    assert_eq!((runs.get(), session.history().await.unwrap().len()), (2, 6));
}

#[tokio::test(start_paused = true)]
async fn leases_never_outgrow_the_steps_of_a_turn_that_is_resumed_again_and_again() {
    let store = FaultyStore::new(|_| Fault::None);
    let agent = builder(&stepper(&["a"])).tool(Counter::default().tool("a"));
    let agent = agent.approver(|_| async { Decision::Suspend });
    let agent = agent.session_manager(SessionManager::new(store.clone())).build().unwrap();
    let session = new_session(&agent).await;
    let question = session.stream("go").finish().await.unwrap().approval.unwrap();
    for _ in 0..100 {
        let again = session.resume_turn(Resume::new()).finish().await.unwrap();
        assert_eq!(again.approval.unwrap().id, question.id);
    }
    let journal = store.journal(&session).await;
    // Each resume adds two lease entries.
    let (leases, steps): (Vec<_>, Vec<_>) = journal.iter().partition(|kind| *kind == "lease");
    assert!(leases.len() <= steps.len().max(8) + 2, "{journal:?}");
}

#[tokio::test(start_paused = true)]
async fn a_turn_costs_two_writes_and_reads_only_if_its_handle_is_stale() {
    let store = FaultyStore::new(|_| Fault::None);
    let replica =
        || builder(&echo()).session_manager(SessionManager::new(store.clone())).build().unwrap();
    let first = new_session(&replica()).await;
    let calls_of_a_turn = async |session: &Session| {
        let before = store.connection().calls;
        let turn_id = session.stream("go").finish().await.unwrap().turn_id;
        (turn_id, store.connection().calls - before)
    };
    assert_eq!([calls_of_a_turn(&first).await, calls_of_a_turn(&first).await], [(1, 2), (2, 2)]);
    let second = replica().resume_session(first.id()).await.unwrap();
    assert_eq!(calls_of_a_turn(&second).await, (3, 2));
    assert_eq!([calls_of_a_turn(&first).await, calls_of_a_turn(&first).await], [(4, 4), (5, 2)]);
    assert_eq!(second.history().await.unwrap().len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_handle_that_saw_its_session_idle_finds_what_another_has_done_since() {
    let failing = script([call("a"), Say::error(connection_lost())]);
    let store = MemoryStore::new();
    let replica = || {
        let agent = builder(&failing).tool(Counter::default().tool("a"));
        agent.session_manager(SessionManager::new(store.clone()).resumable(true)).build().unwrap()
    };
    let agent = replica();
    let session = new_session(&agent).await;
    let mut idle = Vec::new();
    for _ in 0..3 {
        idle.push(replica().resume_session(session.id()).await.unwrap());
    }
    let mut running = session.stream("go");
    until(&mut running, "tool_result").await;
    fails(idle[0].stream("no").finish().await, ErrorKind::TurnInProgress, "another turn");
    running.finish().await.unwrap_err();
    fails(idle[1].stream("no").finish().await, ErrorKind::TurnPending, "unfinished turn");
    agent.delete_session(session.id()).await.unwrap();
    fails(idle[2].stream("no").finish().await, ErrorKind::SessionNotFound, "there is no");
}
