//! Expiry and erasure, beside senders.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::sync::Semaphore;

use super::{MS, SOON, open, replica};
use crate::support::*;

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

/// More store calls than either side makes.
const ALL: usize = 99;

/// A process whose store calls each take one of its permits, so that a test can interleave two.
#[derive(Clone)]
struct Stepped(MemoryStore, Arc<Semaphore>);

impl Stepped {
    fn process(store: &MemoryStore) -> (Agent, Self) {
        let stepped = Self(store.clone(), Arc::new(Semaphore::new(0)));
        let sessions = SessionManager::new(stepped.clone());
        (builder(&echo()).session_manager(sessions).build().unwrap(), stepped)
    }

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
            let ((agent, sender), (other, deleter)) =
                (Stepped::process(&store), Stepped::process(&store));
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

#[tokio::test(start_paused = true)]
async fn no_timer_outlasts_the_deletion_of_its_session_wherever_either_side_pauses() {
    let mut outcomes = BTreeSet::new();
    for (sent, deleted) in (0..6).flat_map(|sent| (0..9).map(move |deleted| (sent, deleted))) {
        let store = MemoryStore::new();
        open(&replica(&store, builder(&echo())), "chat").await;
        let ((agent, sender), (other, deleter)) =
            (Stepped::process(&store), Stepped::process(&store));
        let sending = tokio::spawn(async move {
            agent.resume_session("chat").await?.send(Mail::new("k", "hi").after(SOON)).await
        });
        let deleting = tokio::spawn(async move { other.delete_session("chat").await });
        sender.allow(sent).await;
        deleter.allow(deleted).await;
        sender.allow(ALL).await;
        deleter.allow(ALL).await;
        deleting.await.unwrap().unwrap();
        outcomes.insert(sending.await.unwrap().is_ok());
        let left = store.find(Search::new("default", 9)).await.unwrap();
        assert_eq!(left, [], "{sent} and {deleted} calls");
    }
    assert_eq!(outcomes.len(), 2);
}
