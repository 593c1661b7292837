//! Once a message is accepted, it is answered once. Each `replica` has a manager of its own.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, atomic::AtomicUsize, atomic::Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use futures::{FutureExt, StreamExt};
use tokio::sync::Semaphore;

use crate::support::*;

const SOON: Duration = Duration::from_secs(30);
const MS: Duration = Duration::from_millis(1);

fn replica(store: &MemoryStore, agent: AgentBuilder) -> Agent {
    agent.session_manager(SessionManager::new(store.clone()).lease(600 * MS)).build().unwrap()
}

async fn open(agent: &Agent, id: &str) -> Session {
    agent.open_session(id, QueryOptions::new()).await.unwrap()
}

async fn eventually<T>(mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + SOON;
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened");
        tokio::time::sleep(10 * MS).await;
    }
}

async fn with_status(session: &Session, status: TurnStatus) -> PendingTurn {
    eventually(async || session.pending().await.unwrap().filter(|turn| turn.status == status)).await
}

/// What `on_end` has heard: each turn's keys, and its text, its outcome or its error's kind.
#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<String>>>);

impl Heard {
    fn on(&self, worker: Worker) -> Worker {
        let heard = self.clone();
        worker.on_end(move |_, EndedTurn { keys, result, .. }| {
            let how = match result {
                Ok(turn) if turn.outcome == Outcome::Completed => turn.text,
                Ok(turn) => format!("{:?}", turn.outcome),
                Err(error) => error.kind().to_string(),
            };
            heard.0.lock().unwrap().push(format!("{}: {how}", keys.join("+")));
            async { Ok(()) }
        })
    }

    async fn expect(&self, expected: &[&str]) {
        eventually(async || (self.0.lock().unwrap().len() >= expected.len()).then_some(())).await;
        assert_eq!(*self.0.lock().unwrap(), expected);
    }
}

/// Runs a worker on a runtime of its own until `is_time`, and then ends it as a kill would.
async fn kill_when(agent: Agent, is_time: impl Fn() -> bool + Send + 'static) {
    let process = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            agent.worker().start().await.unwrap();
            eventually(async || is_time().then_some(())).await;
        });
    };
    tokio::task::spawn_blocking(process).await.unwrap();
}

#[tokio::test]
async fn a_message_that_is_delivered_to_two_replicas_again_and_again_is_answered_once() {
    let (store, model, heard) = (MemoryStore::new(), echo(), Heard::default());
    let mut sessions = Vec::new();
    for _ in 0..2 {
        let agent = replica(&store, builder(&model));
        heard.on(agent.worker()).start().await.unwrap();
        sessions.push(open(&agent.for_owner("acme").for_owner("kim"), "chat").await);
    }
    for _ in 0..2 {
        let sends = sessions.iter().map(|session| session.send(Mail::new("event-1", "hi")));
        futures::future::try_join_all(sends).await.unwrap();
        assert_eq!(sessions[1].answer("event-1", SOON).await.unwrap().text, "re: hi");
    }
    sessions[0].send(Mail::new("event-2", "bye")).await.unwrap();
    sessions[0].answer("event-2", SOON).await.unwrap();
    assert_eq!(texts(&sessions[0].history().await.unwrap()), ["hi", "re: hi", "bye", "re: bye"]);
    eventually(async || heard.0.lock().unwrap().contains(&"event-2: re: bye".into()).then_some(()))
        .await;
    // Nothing stays due, and the inbox keeps no text.
    tokio::time::sleep(900 * MS).await;
    let far = SystemTime::now() + SOON;
    assert_eq!(store.claim_due(Claim::new("default", far, far, 9)).await.unwrap(), []);
    for key in store.find(Search::new("default", 9)).await.unwrap() {
        let log = store.read(&key, None).await.unwrap().log;
        assert!(log.iter().all(|entry| entry.kind() != "message"), "{key}");
    }
}

#[tokio::test]
async fn a_timer_fires_at_its_time_unless_it_is_withdrawn() {
    let agent = replica(&MemoryStore::new(), builder(&echo()));
    agent.worker().start().await.unwrap();
    let (session, started) = (open(&agent, "chat").await, Instant::now());
    for (key, delay) in [("late", 1500), ("never", 1000), ("early", 0)] {
        session.send(Mail::new(key, key).after(delay * MS)).await.unwrap();
    }
    assert!(session.withdraw("never").await.unwrap() && !session.withdraw("early").await.unwrap());
    fails(session.answer("late", Duration::ZERO).await, ErrorKind::Timeout, "no answer yet");
    fails(session.answer("never", SOON).await, ErrorKind::Cancelled, "withdrawn");
    fails(session.answer("other", SOON).await, ErrorKind::InvalidRequest, "no message");
    session.answer("late", SOON).await.unwrap();
    assert!(started.elapsed() >= 1500 * MS);
    assert_eq!(
        texts(&session.history().await.unwrap()),
        ["early", "re: early", "late", "re: late"]
    );
}

#[tokio::test]
async fn a_bad_key_or_time_and_a_full_inbox_are_refused_and_nothing_is_lost() {
    let session = builder(&echo()).build().unwrap().default_session();
    fails(session.send(Mail::new("", "hi")).await, ErrorKind::InvalidRequest, "0 bytes");
    fails(session.send(Mail::new("k", " ")).await, ErrorKind::InvalidRequest, "empty");
    fails(
        session.send(Mail::new("k", "hi").after(Duration::MAX)).await,
        ErrorKind::InvalidRequest,
        "ten years",
    );
    for key in 0..1024 {
        session.send(Mail::new(key.to_string(), "hi")).await.unwrap();
    }
    fails(session.send(Mail::new("more", "hi")).await, ErrorKind::LimitExceeded, "1024 messages");
    session.send(Mail::new("7", "a repeat")).await.unwrap();
    assert_eq!(session.unread().await.unwrap().len(), 1024);
}

#[tokio::test]
async fn a_store_that_cannot_find_work_keeps_its_inbox_and_refuses_a_worker() {
    let sessions = SessionManager::new(FaultyStore::new(|_| Fault::None));
    let agent = builder(&stepper(&["look"])).tool(Counter::default().tool("look"));
    let agent = agent.session_manager(sessions).build().unwrap();
    fails(agent.worker().start().await, ErrorKind::Unsupported, "claim_due");
    let session = agent.default_session();
    session.send(Mail::new("k", "and this")).await.unwrap();
    let turn = session.stream("go").finish().await.unwrap();
    assert_eq!(texts(&turn.messages), ["go", "", "", "and this", "all done"]);
    assert_eq!(session.answer("k", SOON).await.unwrap().turn_id, 1);
}

#[tokio::test]
async fn a_job_has_a_typed_answer_and_context_values() {
    #[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
    struct Total(u32);

    let whose =
        tool("whose", |_, context| async move { Ok(context.get::<String>().unwrap().clone()) });
    let model = script([call("whose"), Say::text("twelve"), Say::text(r#"{"value": 12}"#)]);
    let agent = replica(&MemoryStore::new(), builder(&model).tool(whose));
    let owner = |session: Session| async move { Ok(session.owners()[0].clone()) };
    agent.worker().context(owner).start().await.unwrap();
    let job = open(&agent.for_owner("acme"), "job-1").await;
    job.send(Mail::new("job", "Add.").output::<Total>()).await.unwrap();
    let output = job.output::<Total>("job", SOON).await.unwrap();
    assert_eq!((output.value, &*results(&output.turn.messages)[0].0), (Total(12), "acme"));
}

#[tokio::test]
async fn a_message_waits_behind_an_approval_where_staff_see_it_and_then_reaches_the_model() {
    let (model, heard, runs) = (stepper(&["refund"]), Heard::default(), Counter::default());
    let agent = builder(&model).tool(runs.tool("refund")).approver(|_| async { Decision::Suspend });
    let agent = replica(&MemoryStore::new(), agent);
    heard.on(agent.worker()).start().await.unwrap();
    let session = open(&agent.for_owner("acme"), "chat").await;
    session.send(Mail::new("a", "Refund it.")).await.unwrap();
    heard.expect(&["a: Suspended"]).await;
    session.send(Mail::new("b", "No, wrong order.")).await.unwrap();

    let (queued, turn) = agent.unfinished_turns(None, 9).await.unwrap().remove(0);
    assert_eq!((queued.owners(), turn.status), (&["acme".to_owned()][..], TurnStatus::Suspended));
    assert_eq!(queued.unread().await.unwrap()[0].message.text(), "No, wrong order.");
    assert!(agent.unfinished_turns(Some(&queued), 9).await.unwrap().is_empty());
    assert!(agent.for_owner("other").unfinished_turns(None, 9).await.unwrap().is_empty());
    let denial = Resume::new().decide(turn.approval.unwrap().id, Decision::Deny("wrong".into()));
    queued.resume_turn(denial).finish().await.unwrap();
    heard.expect(&["a: Suspended", "a+b: all done"]).await;
    assert_eq!((last(&model.requests()[1]).text().as_str(), runs.get()), ("No, wrong order.", 0));
}

#[tokio::test]
async fn an_approval_and_a_deferred_call_expire() {
    let page = FunctionTool::client("page", "", json!({"type": "object"})).read_only();
    let agent =
        builder(&stepper(&["refund", "page"])).tools([Counter::default().tool("refund"), page]);
    let agent = agent.approver(|call| async move {
        if call.read_only { Decision::Allow } else { Decision::Suspend }
    });
    let agent = replica(&MemoryStore::new(), agent);
    agent.worker().approval_timeout(300 * MS).result_timeout(200 * MS).start().await.unwrap();
    let (session, started) = (open(&agent, "chat").await, Instant::now());
    session.stream("go").finish().await.unwrap();
    let turn = eventually(async || session.turns().await.unwrap().pop()).await;
    let results = results(&turn.output.into_iter().collect());
    assert!(
        results[0].0.contains("no one decided within 300ms")
            && results[1].0.contains("No result came")
    );
    assert!(started.elapsed() >= 500 * MS && turn.decisions[0].by.as_deref() == Some("timeout"));
}

#[tokio::test]
async fn a_passing_failure_is_retried_and_any_other_is_left_until_a_new_message_comes() {
    let failure = |kind| Say::error(Error::new(kind, "the cause"));
    let overloaded = || failure(ErrorKind::Overloaded);
    let replies = [
        overloaded(),
        overloaded(),
        Say::text("one"),
        failure(ErrorKind::Auth),
        overloaded(),
        overloaded(),
        overloaded(),
    ];
    let (model, heard) = (script(replies), Heard::default());
    let agent = replica(&MemoryStore::new(), builder(&model));
    heard.on(agent.worker()).retries(3, 20 * MS).start().await.unwrap();
    let session = open(&agent, "chat").await;
    session.send(Mail::new("a", "a")).await.unwrap();
    assert_eq!(session.answer("a", SOON).await.unwrap().text, "one");

    session.send(Mail::new("b", "b")).await.unwrap();
    fails(session.answer("b", SOON).await, ErrorKind::Auth, "the cause");
    heard.expect(&["a: one", "b: auth"]).await;
    session.send(Mail::new("c", "c")).await.unwrap();
    fails(session.answer("c", SOON).await, ErrorKind::Overloaded, "the cause");
    heard.expect(&["a: one", "b: auth", "b: cancelled", "c: overloaded"]).await;
    let left = with_status(&session, TurnStatus::Failed).await;
    assert_eq!((left.keys, left.attempts, model.requests().len()), (vec!["c".to_owned()], 3, 7));

    session.discard_pending().await.unwrap();
    fails(session.answer("c", SOON).await, ErrorKind::Cancelled, "discarded");
}

#[tokio::test]
async fn another_replica_finishes_a_killed_turn_and_repeats_only_an_idempotent_call() {
    for is_idempotent in [false, true] {
        let (store, runs) = (MemoryStore::new(), Counter::default());
        let agent = || {
            let pay = runs.hanging_tool("pay");
            replica(
                &store,
                builder(&stepper(&["pay"])).tool(if is_idempotent {
                    pay.idempotent()
                } else {
                    pay
                }),
            )
        };
        let (survivor, started) = (agent(), runs.clone());
        let session = open(&survivor, "chat").await;
        session.send(Mail::new("a", "Pay.")).await.unwrap();
        kill_when(agent(), move || started.get() == 1).await;
        survivor.worker().start().await.unwrap();
        let (result, _) = results(&session.answer("a", SOON).await.unwrap().messages).remove(0);
        let (expected, count) =
            if is_idempotent { ("second run", 2) } else { ("outcome is unknown", 1) };
        assert!(result.contains(expected) && runs.get() == count, "{result}");
    }
}

#[tokio::test]
async fn a_turn_that_kills_its_process_each_time_is_left_and_stop_clears_it() {
    let (store, model) =
        (MemoryStore::new(), ScriptedProvider::from_fn(|_| Say::text("").then_stall()));
    let survivor = replica(&store, builder(&model));
    let session = open(&survivor, "chat").await;
    session.send(Mail::new("a", "Poison.")).await.unwrap();
    for calls in 1..=5 {
        let seen = model.clone();
        kill_when(replica(&store, builder(&model)), move || seen.requests().len() == calls).await;
    }
    survivor.worker().start().await.unwrap();
    fails(session.answer("a", SOON).await, ErrorKind::Cancelled, "died 5 times");
    session.cancel_turn().await.unwrap();
    assert!(session.pending().await.unwrap().is_none() && model.requests().len() == 5);
}

#[tokio::test]
async fn a_deploy_parks_turns_between_steps_and_leaves_no_unknown_outcome() {
    let (store, runs) = (MemoryStore::new(), Counter::default());
    let agent = || {
        let runs = runs.clone();
        let slow = tool("slow", move |_, _| {
            runs.add();
            async {
                tokio::time::sleep(200 * MS).await;
                Ok("done".into())
            }
        });
        replica(&store, builder(&stepper(&["slow"; 4])).tool(slow))
    };
    let (old, new, mut sessions) = (agent(), agent(), Vec::new());
    for id in 0..20 {
        sessions.push(open(&new, &id.to_string()).await);
        sessions[id].send(Mail::new("a", "Go.")).await.unwrap();
    }
    old.worker().start().await.unwrap();
    eventually(async || (runs.get() >= 20).then_some(())).await;
    old.drain(SOON).await;
    let parked = new.unfinished_turns(None, 99).await.unwrap();
    assert!(
        parked.iter().all(|(_, turn)| (turn.status, turn.attempts) == (TurnStatus::Interrupted, 0))
    );
    assert!(!parked.is_empty() && runs.get() < 80);
    new.worker().start().await.unwrap();
    for session in sessions {
        let turn = session.answer("a", SOON).await.unwrap();
        assert_eq!(results(&turn.messages), vec![("done".into(), false); 4]);
    }
    assert_eq!(runs.get(), 80);
}

#[tokio::test]
async fn a_callback_that_fails_is_called_again_and_holds_up_no_answer() {
    let (agent, calls, posted) =
        (replica(&MemoryStore::new(), builder(&echo())), Counter::default(), Heard::default());
    let (is_up, heard) = (Counter::default(), posted.clone());
    let (up, counted) = (is_up.clone(), calls.clone());
    let post = move |_, turn: EndedTurn| {
        let is_up = (counted.add(), up.get() > 0).1;
        let heard = heard.clone();
        async move {
            assert!(is_up, "a panic is a failure too");
            heard.0.lock().unwrap().push(turn.result?.text);
            Ok(())
        }
    };
    agent.worker().retries(3, 20 * MS).on_end(post).start().await.unwrap();
    let session = open(&agent, "chat").await;
    for key in ["a", "b"] {
        session.send(Mail::new(key, key)).await.unwrap();
        session.answer(key, SOON).await.unwrap();
    }
    eventually(async || (calls.get() > 2).then_some(())).await;
    is_up.add();
    posted.expect(&["re: a", "re: b"]).await;
}

#[tokio::test]
async fn one_owners_backlog_does_not_starve_another_and_concurrency_is_bounded() {
    let (running, most) = (Arc::new(()), Arc::new(Mutex::new(0)));
    let (held, seen) = (Arc::downgrade(&running), most.clone());
    let slow = tool("slow", move |_, _| {
        let held = held.upgrade().unwrap();
        let mut most = seen.lock().unwrap();
        *most = (Arc::strong_count(&held) - 1).max(*most);
        async move {
            tokio::time::sleep(50 * MS).await;
            drop(held);
            Ok(String::new())
        }
    });
    let model = stepper(&["slow"]);
    let agent = replica(&MemoryStore::new(), builder(&model).tool(slow));
    for job in 0..1000 {
        open(&agent.for_owner("big"), &job.to_string())
            .await
            .send(Mail::new("job", "Go."))
            .await
            .unwrap();
    }
    let small = open(&agent.for_owner("small"), "only").await;
    small.send(Mail::new("job", "Go.")).await.unwrap();
    agent.worker().concurrency(4).start().await.unwrap();
    small.answer("job", SOON).await.unwrap();
    assert!(model.requests().len() < 500, "{}", model.requests().len());
    assert_eq!(*most.lock().unwrap(), 4);
    agent.drain(SOON).await;
}

#[tokio::test]
async fn retention_takes_only_idle_sessions_and_erasure_takes_all_of_an_owner() {
    let store = MemoryStore::new();
    let asks = builder(&stepper(&["pay"])).tool(Counter::default().tool("pay"));
    let agent = replica(&store, asks.approver(|_| async { Decision::Suspend }));
    let (acme, other) = (agent.for_owner("acme"), agent.for_owner("acme:other"));
    open(&acme.for_owner("kim"), "old").await.set_metadata("title", "Old").await.unwrap();
    open(&acme.for_owner("kim"), "asks").await.stream("go").finish().await.unwrap();
    open(&acme, "timer").await.send(Mail::new("k", "later").after(SOON)).await.unwrap();
    tokio::time::sleep(1000 * MS).await;
    open(&other, "fresh").await.set_metadata("title", "Fresh").await.unwrap();
    let stored = async || {
        let keys = store.find(Search::new("default", 99)).await.unwrap();
        let mut ids: Vec<_> = keys.into_iter().map(|key| key.session_id).collect();
        ids.sort();
        ids.join(" ")
    };
    assert_eq!(agent.delete_idle_sessions(900 * MS).await.unwrap(), 1);
    assert_eq!(stored().await, "asks fresh fresh timer timer");
    fails(agent.delete_all_sessions().await, ErrorKind::Config, "for_owner");
    acme.for_owner("kim").delete_all_sessions().await.unwrap();
    assert_eq!(stored().await, "fresh fresh timer timer");
    acme.delete_all_sessions().await.unwrap();
    assert_eq!(stored().await, "fresh fresh");
}

/// A process whose store calls each take one of its permits, so that a test can interleave two.
#[derive(Clone)]
struct Stepped(MemoryStore, Arc<Semaphore>);

impl Stepped {
    async fn step(&self) -> &MemoryStore {
        self.1.acquire().await.unwrap().forget();
        &self.0
    }

    async fn allow(&self, calls: usize) {
        self.1.add_permits(calls);
        tokio::time::sleep(MS).await;
    }
}

#[async_trait]
impl SessionStore for Stepped {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        self.step().await.write(key, write).await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.step().await.read(key, since).await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.step().await.delete(key).await
    }

    async fn delete_at(&self, key: &SessionKey, revision: Revision) -> Result<()> {
        self.step().await.delete_at(key, revision).await
    }

    async fn find(&self, search: Search) -> Result<Vec<SessionKey>> {
        self.0.find(search).await
    }
}

#[tokio::test(start_paused = true)]
async fn retention_never_deletes_an_accepted_message_wherever_either_side_pauses_or_dies() {
    const ALL: usize = 99;
    let mut outcomes = BTreeSet::new();
    let pauses = (0..6).flat_map(|sent| (0..16).map(move |deleted| (sent, deleted)));
    for (sent, deleted) in pauses {
        for (has_inbox, last_steps) in [false, true].into_iter().flat_map(|has_inbox| {
            ["send delete", "delete send", "send", "resend delete", "late send delete"]
                .map(|steps| (has_inbox, steps))
        }) {
            let store = MemoryStore::new();
            let observer = replica(&store, builder(&echo()));
            let old = open(&observer, "chat").await;
            old.set_metadata("title", "Old").await.unwrap();
            if has_inbox {
                old.send(Mail::new("timer", "never").after(SOON)).await.unwrap();
                assert!(old.withdraw("timer").await.unwrap());
            }
            let process = || {
                let stepped = Stepped(store.clone(), Arc::new(Semaphore::new(0)));
                let sessions = SessionManager::new(stepped.clone());
                (builder(&echo()).session_manager(sessions).build().unwrap(), stepped)
            };
            let ((agent, sender), (other, deleter)) = (process(), process());
            let send = async |agent: Agent| {
                agent.resume_session("chat").await?.send(Mail::new("k", "hi")).await
            };
            let sending = tokio::spawn(send(agent));
            let deleting =
                tokio::spawn(async move { other.delete_idle_sessions(Duration::ZERO).await });
            if last_steps.starts_with("late") {
                deleter.allow(deleted).await;
                sender.allow(sent).await;
                deleter.allow(1).await;
            } else {
                sender.allow(sent).await;
                deleter.allow(deleted).await;
            }
            let mut is_accepted = false;
            for step in last_steps.split(' ') {
                match step {
                    "send" => sender.allow(ALL).await,
                    "delete" => deleter.allow(ALL).await,
                    "resend" => {
                        let session = open(&observer, "chat").await;
                        is_accepted = session.send(Mail::new("k", "hi")).await.is_ok();
                    }
                    _ => {}
                }
            }
            sending.abort();
            deleting.abort();
            match sending.await {
                Ok(Ok(())) => is_accepted = true,
                Ok(Err(error)) => assert_eq!(error.kind(), ErrorKind::SessionNotFound),
                Err(_) => assert!(is_accepted),
            }
            let case = format!("{sent} and {deleted} calls, then {last_steps}; inbox {has_inbox}");
            observer.delete_idle_sessions(Duration::ZERO).await.unwrap();
            if is_accepted {
                let session = observer.resume_session("chat").await.expect(&case);
                assert_eq!(session.unread().await.unwrap().len(), 1, "{case}");
            } else {
                assert_eq!(store.find(Search::new("default", 9)).await.unwrap(), [], "{case}");
            }
            outcomes.insert(is_accepted);
        }
    }
    assert_eq!(outcomes.len(), 2);
}

#[tokio::test]
async fn stop_ends_a_killed_turn_without_waiting_for_its_lease() {
    let store = MemoryStore::new();
    let model = ScriptedProvider::from_fn(|_| Say::text("Half").then_stall());
    let agent = || {
        let sessions = SessionManager::new(store.clone()).lease(Duration::from_secs(3600));
        builder(&model).session_manager(sessions).build().unwrap()
    };
    let session = open(&agent(), "chat").await;
    session.send(Mail::new("a", "Go.")).await.unwrap();
    let events = SessionKey::new("agentkit:events:default", "chat");
    let seen = store.clone();
    kill_when(agent(), move || seen.read(&events, None).now_or_never().unwrap().is_ok()).await;
    session.cancel_turn().await.unwrap();
    assert!(session.pending().await.unwrap().is_none());
    assert_eq!(session.turns().await.unwrap()[0].keys, ["a"]);
}

#[tokio::test]
async fn a_failed_turn_keeps_its_error_and_request_id_when_it_is_kept_and_exported() {
    let revoked = Error::new(ErrorKind::Auth, "the key was revoked").with_request_id("req_7");
    let agent = builder(&script([Say::error(revoked)]));
    let agent = agent.session_manager(SessionManager::default().resumable(true)).build().unwrap();
    let session = open(&agent, "chat").await;
    session.stream("Go.").finish().await.unwrap_err();
    session.keep_pending().await.unwrap();
    let copy = agent.import_session(&session.export().await.unwrap(), Some("copy")).await.unwrap();
    let turns = copy.turns().await.unwrap();
    let error = turns[0].error().unwrap();
    assert_eq!((error.kind(), error.request_id()), (ErrorKind::Auth, Some("req_7")));
}

/// The ids of the ledger rows that were reported.
#[derive(Clone, Default)]
struct Billing(Arc<Mutex<Vec<Option<String>>>>);

impl Telemetry for Billing {
    fn on_turn_complete(&self, report: &telemetry::TurnReport) {
        self.0.lock().unwrap().extend(report.ledger.iter().map(|call| call.id.clone()));
    }
}

#[tokio::test]
async fn the_calls_of_a_killed_turn_that_is_not_resumable_are_billed_by_the_next() {
    for discards in [false, true] {
        let (store, runs, billing) = (MemoryStore::new(), Counter::default(), Billing::default());
        let dying = replica(&store, builder(&stepper(&["pay"])).tool(runs.hanging_tool("pay")));
        let process = move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                open(&dying, "chat").await.stream("Pay.").detach().await.unwrap();
                eventually(async || (runs.get() == 1).then_some(())).await;
            });
        };
        tokio::task::spawn_blocking(process).await.unwrap();
        tokio::time::sleep(700 * MS).await;
        let session =
            open(&replica(&store, builder(&echo()).telemetry(billing.clone())), "chat").await;
        if discards {
            session.discard_pending().await.unwrap();
            assert_eq!(billing.0.lock().unwrap().len(), 1);
        }
        session.stream("Hello?").finish().await.unwrap();
        assert!(
            matches!(&billing.0.lock().unwrap()[..], [Some(first), Some(second)] if first != second)
        );
    }
}

/// Counts the entries that are read.
#[derive(Clone, Default)]
struct Metered(MemoryStore, Arc<AtomicUsize>);

#[async_trait]
impl SessionStore for Metered {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        self.0.write(key, write).await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.read_tail(key, since, 0).await
    }

    async fn read_tail(
        &self,
        key: &SessionKey,
        since: Option<Revision>,
        skip: usize,
    ) -> Result<Snapshot> {
        let read = self.0.read_tail(key, since, skip).await?;
        self.1.fetch_add(read.log.len() + read.journal.len(), SeqCst);
        Ok(read)
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.0.delete(key).await
    }
}

#[tokio::test]
async fn approvals_on_new_handles_of_two_replicas_and_messages_read_only_what_is_new() {
    let entries_read = async |count: usize| {
        let (store, runs) = (Metered::default(), Counter::default());
        let model = ScriptedProvider::from_fn(move |request| {
            if request.messages.len() < 2 * count { call("pay") } else { Say::text("done") }
        });
        let replicas = [(); 2].map(|()| {
            let agent =
                builder(&model).tool(runs.tool("pay")).approver(|_| async { Decision::Suspend });
            // A lease that winds down in another store costs a whole read if it has the same key.
            let agent = agent.id(format!("metered-{count}"));
            agent.session_manager(SessionManager::new(store.clone())).build().unwrap()
        });
        open(&replicas[0], "chat").await.stream("Go.").finish().await.unwrap();
        for (step, agent) in replicas.iter().cycle().take(count).enumerate() {
            let session = open(agent, "chat").await;
            let turn = session.pending().await.unwrap().unwrap();
            assert_eq!(turn.messages.len(), 2 * step + 2);
            let resume = Resume::new().decide(turn.approval.unwrap().id, Decision::Allow);
            session.resume_turn(resume).detach().await.unwrap().follow().unwrap().count().await;
            open(agent, "queue").await.send(Mail::new(step.to_string(), "Hi.")).await.unwrap();
        }
        assert_eq!(runs.get(), count);
        for agent in &replicas {
            assert!(open(agent, "chat").await.pending().await.unwrap().is_none());
        }
        store.1.load(SeqCst)
    };
    let (few, many) = (entries_read(20).await, entries_read(200).await);
    assert!(many <= 12 * few, "{few} and {many}");
}

#[tokio::test]
async fn a_killed_turns_calls_are_billed_once_when_it_is_kept_or_discarded() {
    for keeps in [true, false] {
        let (store, runs, billing) = (MemoryStore::new(), Counter::default(), Billing::default());
        let agent = || builder(&stepper(&["pay"])).tool(runs.hanging_tool("pay"));
        let session = open(&replica(&store, agent().telemetry(billing.clone())), "chat").await;
        session.send(Mail::new("a", "Pay.")).await.unwrap();
        let started = runs.clone();
        kill_when(replica(&store, agent()), move || started.get() == 1).await;
        with_status(&session, TurnStatus::Interrupted).await;
        if keeps { session.keep_pending().await } else { session.discard_pending().await }.unwrap();
        session.discard_pending().await.unwrap();
        assert!(matches!(billing.0.lock().unwrap()[..], [Some(_)]));
    }
}

#[tokio::test(start_paused = true)]
async fn the_followers_of_a_turn_in_another_process_share_one_poll_until_the_last_leaves() {
    let store = FaultyStore::new(|_| Fault::None);
    let model = ScriptedProvider::from_fn(|_| Say::text("It begins").then_stall());
    let here = builder(&model).session_manager(SessionManager::new(store.inner.clone()));
    let there =
        builder(&model).session_manager(SessionManager::new(store.clone())).build().unwrap();
    open(&here.build().unwrap(), "chat").await.stream("Go.").detach().await.unwrap();
    let (mut followers, texts) = (tokio::task::JoinSet::new(), Arc::new(Mutex::new(String::new())));
    for _ in 0..50 {
        let (session, texts) = (open(&there, "chat").await, texts.clone());
        let mut follower = session.follow(None).await.unwrap().unwrap();
        session.close().await;
        followers.spawn(async move {
            while let Some(item) = follower.next().await {
                if let (_, Event::TextDelta { text, .. }) = item.unwrap() {
                    texts.lock().unwrap().push_str(&text);
                }
            }
        });
    }
    let calls_in_five_seconds = async || {
        let before = store.connection().calls;
        tokio::time::sleep(5000 * MS).await;
        store.connection().calls - before
    };
    assert!((20..40).contains(&calls_in_five_seconds().await));
    assert!(followers.try_join_next().is_none());
    assert_eq!(*texts.lock().unwrap(), "It begins".repeat(50));
    followers.shutdown().await;
    assert_eq!(calls_in_five_seconds().await, 0);
}

#[tokio::test]
async fn a_resumed_run_stores_what_it_adds_and_another_process_gets_its_earlier_messages() {
    let (store, runs) = (FaultyStore::new(|_| Fault::None), Counter::default());
    let agent = |sessions| {
        let agent =
            builder(&stepper(&["a", "a", "a"])).tool(runs.tool("a")).session_manager(sessions);
        agent.approver(|_| async { Decision::Suspend }).build().unwrap()
    };
    let here = open(&agent(SessionManager::new(store.clone())), "chat").await;
    let there = open(&agent(SessionManager::new(store.inner.clone())), "chat").await;
    let mut turn = here.stream("Go.").detach().await.unwrap();
    for messages in [2, 4, 6] {
        turn.follow().unwrap().count().await;
        let approval = here.pending().await.unwrap().unwrap().approval.unwrap();
        turn = here
            .resume_turn(Resume::new().decide(approval.id, Decision::Allow))
            .detach()
            .await
            .unwrap();
        let local = turn.follow().unwrap();
        let prompt = local.prompt().clone();
        local.count().await;
        assert_eq!(prompt.len(), messages);
        assert_eq!(*there.follow(None).await.unwrap().unwrap().prompt(), prompt);
    }
    let events = store::SessionKey::new("agentkit:events:default", "chat");
    let log = store::SessionStore::read(&store.inner, &events, None).await.unwrap().log;
    let sizes: Vec<_> =
        log.iter().filter(|entry| entry.kind() == "run").map(|entry| entry.data().len()).collect();
    assert!(sizes.len() == 4 && sizes[3] < sizes[0] + 40, "{sizes:?}");
}
