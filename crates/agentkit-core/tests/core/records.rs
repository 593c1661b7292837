use std::sync::Arc;

use crate::support::*;

async fn stored(prompts: &[&str]) -> (MemoryStore, Agent, Session) {
    let store = MemoryStore::new();
    let agent =
        builder(&echo()).session_manager(SessionManager::new(store.clone())).build().unwrap();
    let session = new_session(&agent).await;
    for prompt in prompts {
        session.stream(*prompt).finish().await.unwrap();
    }
    (store, agent, session)
}

async fn append(store: &MemoryStore, session: &Session, entry: Entry) {
    store
        .write(&key(session), Write::new(Expect::Any).log(Edit::Append(vec![entry])))
        .await
        .unwrap();
}

#[tokio::test]
async fn records_are_created_read_replaced_and_deleted() {
    let (store, agent, _) = stored(&[]).await;
    let mut record = SessionRecord::new("default", "mine");
    record.state.history = [Message::user("hi"), Message::assistant("hello")].into();
    store.create(&record).await.unwrap();
    fails(store.create(&record).await, ErrorKind::Conflict, "already exists");
    let session = agent.resume_session("mine").await.unwrap();
    session.stream("more").finish().await.unwrap();

    let read = store.get(&record.key()).await.unwrap();
    assert_eq!(
        (read.state.version, read.state.history.len(), read.turns.len()),
        (SESSION_STATE_VERSION, 4, 1)
    );
    store.put(&record).await.unwrap();
    assert_eq!(session.history().await.unwrap().len(), 2);
    store.put(&read).await.unwrap();
    assert_eq!(
        (session.turns().await.unwrap(), session.history().await.unwrap()),
        (read.turns, read.state.history)
    );
    store.delete(&record.key()).await.unwrap();
    fails(store.get(&record.key()).await, ErrorKind::SessionNotFound, "mine");
}

#[tokio::test]
async fn an_update_can_redact_and_a_live_handle_sees_it() {
    let (store, _, session) = stored(&["secret", "two"]).await;
    let redact = |record: &mut SessionRecord| {
        record.turns[0].input = Arc::new(Message::user("removed"));
        record.turns[0].output.clear();
        record.state.history = record.state.history.iter().skip(2).cloned().collect();
        Ok(())
    };
    store.atomic_update(&key(&session), redact).await.unwrap();
    assert_eq!(session.stream("three").finish().await.unwrap().turn_id, 3);
    assert_eq!(texts(&session.history().await.unwrap()), ["two", "re: two", "three", "re: three"]);
    assert!(!session.export().await.unwrap().contains("secret"));
    fails(session.fork_at(2).await, ErrorKind::InvalidRequest, "no turn 2");
    assert_eq!(session.fork_at(3).await.unwrap().history().await.unwrap().len(), 4);

    let mut running = session.stream("four");
    until(&mut running, "message_start").await;
    fails(store.atomic_update(&key(&session), |_| Ok(())).await, ErrorKind::TurnInProgress, "");
    store.put(&store.get(&key(&session)).await.unwrap()).await.unwrap();
    fails(running.finish().await, ErrorKind::Conflict, "rewritten");
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_updates_lose_nothing() {
    let (store, _, session) = stored(&[]).await;
    let tasks = (0..20).map(|_| {
        let (store, key) = (store.clone(), key(&session));
        let push = |record: &mut SessionRecord| {
            record.state.history.push(Message::user("x"));
            Ok(())
        };
        tokio::spawn(async move { store.atomic_update(&key, push).await.unwrap() })
    });
    futures::future::try_join_all(tasks).await.unwrap();
    assert_eq!(session.history().await.unwrap().len(), 20);
}

#[tokio::test]
async fn an_unknown_optional_entry_survives_a_rewrite_a_fork_and_an_export() {
    let (store, agent, session) = stored(&["one"]).await;
    let future = Entry::new("bookmark", 7, false, vec![0, 255]);
    append(&store, &session, future.clone()).await;
    store
        .write(&key(&session), Write::new(Expect::Any).journal(Edit::Append(vec![future.clone()])))
        .await
        .unwrap();
    session.stream("two").finish().await.unwrap();
    store.atomic_update(&key(&session), |_| Ok(())).await.unwrap();
    let fork = session.fork().await.unwrap();
    let copy = agent.import_session(&fork.export().await.unwrap(), Some("copy")).await.unwrap();
    assert!(store.read(&key(&copy), None).await.unwrap().log.contains(&future));
    assert_eq!(copy.history().await.unwrap().len(), 4);
}

#[tokio::test]
async fn an_unknown_required_or_damaged_entry_refuses_the_load_by_name() {
    for (entry, kind, words) in [
        (
            Entry::new("merge", 1, true, b"{}".to_vec()),
            ErrorKind::Unsupported,
            "log entry 2 (`merge`, version 1)",
        ),
        (Entry::new("turn", 2, true, b"{}".to_vec()), ErrorKind::Unsupported, "upgrade agentkit"),
        (
            Entry::new("turn", 1, true, b"{\"tur".to_vec()),
            ErrorKind::Store,
            "log entry 2 (`turn`) is damaged",
        ),
    ] {
        let (store, agent, session) = stored(&["one"]).await;
        append(&store, &session, entry).await;
        let before = store.read(&key(&session), None).await.unwrap();
        fails(agent.resume_session(session.id()).await, kind, words);
        for _ in 0..2 {
            fails(session.stream("two").finish().await, kind, session.id());
        }
        assert_eq!(store.read(&key(&session), None).await.unwrap(), before);
    }
}

#[test]
fn a_history_acts_like_a_vector_whatever_shares_it() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut versions = vec![(History::new(), Vec::new())];
    for n in 0..400 {
        let (mut history, mut model) =
            versions[versions.len() - 1 - rng.usize(..versions.len().min(3))].clone();
        history.push(Message::user(n.to_string()));
        model.push(n.to_string());
        versions.push((history, model));
    }
    for (history, model) in &versions {
        assert_eq!((&texts(history), history.len()), (model, model.len()));
        assert!(
            (0..=model.len()).all(|at| history.get(at).map(|m| m.text()).as_ref() == model.get(at))
        );
    }
}
