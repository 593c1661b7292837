//! How much replicas read and store for turns that move between them.

use std::sync::{Arc, Mutex, atomic::AtomicUsize, atomic::Ordering::SeqCst};

use futures::StreamExt;

use super::{MS, open};
use crate::support::*;

/// Has only what turns need, and counts the entries that are read.
#[derive(Clone, Default)]
pub struct Metered(MemoryStore, Arc<AtomicUsize>);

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
