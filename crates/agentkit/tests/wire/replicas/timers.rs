//! Timers and waiting messages, when their session is rewound, forked, rewritten or deleted.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use agentkit::store::{SessionKey, SessionStore, SessionStoreExt};
use agentkit::{Agent, Decision, History, Mail, QueryOptions, Session};
use agentkit_mock::{Mock, Protocol};

use super::{Site, database, prompts, results};
use crate::rig::{PATIENCE, echoes, eventually, finish, open, says};

const MOMENT: Duration = Duration::from_millis(200);

fn site() -> Site {
    let mock = Mock::answer(|request| match request.prompt().as_str() {
        "Refund it." if request.results().is_empty() => echoes("refunded"),
        prompt => says(&format!("re: {prompt}")),
    });
    Site::on(Protocol::Claude, mock)
}

async fn asking_replica(site: &Site) -> Agent {
    site.replica().await.approver(|_| async { Decision::Suspend }).build().unwrap()
}

async fn chat(agent: &Agent) -> Session {
    agent.open_session("one", QueryOptions::new()).await.unwrap()
}

fn key() -> SessionKey {
    SessionKey::new("default", "one")
}

#[tokio::test]
async fn a_timer_outlasts_a_rewind_stays_out_of_a_fork_and_fires_once() {
    let site = site();
    let session = site.session().await;
    finish(session.stream("Remind me.")).await;
    let timer = Mail::new("timer", "It is time.").after(MOMENT);
    session.send(timer.clone()).await.unwrap();
    let fork = session.fork().await.unwrap();
    session.rewind(0).await.unwrap();

    asking_replica(&site).await.worker().start().await.unwrap();
    session.answer("timer", PATIENCE).await.unwrap();
    assert_eq!(prompts(&session.history().await.unwrap()), ["It is time."]);
    assert!(fork.unread().await.unwrap().is_empty() && fork.turns().await.unwrap().is_empty());

    session.rewind(0).await.unwrap();
    session.send(timer).await.unwrap();
    session.send(Mail::new("last", "Bye.").after(MOMENT)).await.unwrap();
    session.answer("last", PATIENCE).await.unwrap();
    assert_eq!(prompts(&session.history().await.unwrap()), ["Bye."]);
}

#[tokio::test]
async fn a_deleted_sessions_timer_reaches_no_later_session_of_its_id() {
    let site = site();
    let agent = asking_replica(&site).await;
    let old = site.session().await;
    for key in ["timer", "reused"] {
        old.send(Mail::new(key, "Old.").after(MOMENT)).await.unwrap();
    }
    agent.delete_session("one").await.unwrap();
    let new = chat(&agent).await;
    // This handle still remembers the old inbox.
    old.send(Mail::new("reused", "New.").after(MOMENT)).await.unwrap();

    agent.worker().start().await.unwrap();
    assert_eq!(new.answer("reused", PATIENCE).await.unwrap().text, "re: New.");
    assert_eq!(site.sent("Old."), 0);
}

#[tokio::test]
async fn the_callback_hears_of_a_turn_whose_number_a_rewrite_has_freed() {
    let (site, heard) = (site(), Arc::new(Mutex::new(Vec::new())));
    let (agent, listener) = (asking_replica(&site).await, heard.clone());
    let worker = agent.worker().on_end(move |_, turn| {
        listener.lock().unwrap().push((turn.turn_id, turn.result.unwrap().text));
        async { Ok(()) }
    });
    worker.start().await.unwrap();
    let session = chat(&agent).await;
    session.send(Mail::new("a", "A secret.")).await.unwrap();
    eventually(|| !heard.lock().unwrap().is_empty()).await;

    let store = database(site.folder.path()).await;
    let key = key();
    let erase = store.atomic_update(&key, |record| {
        (record.turns, record.state.history) = (Vec::new(), History::new());
        Ok(())
    });
    erase.await.unwrap();
    session.send(Mail::new("b", "Hello.")).await.unwrap();
    eventually(|| heard.lock().unwrap().contains(&(1, "re: Hello.".into()))).await;
    assert_eq!(site.sent("A secret."), 0);
}

#[tokio::test]
async fn a_redacted_message_does_not_come_back_from_the_inbox() {
    let site = site();
    let session = site.session().await;
    session.send(Mail::new("a", "A secret.")).await.unwrap();
    session.send(Mail::new("timer", "Later.").after(PATIENCE * 100)).await.unwrap();
    finish(session.stream("Refund it.")).await;
    assert_eq!(site.sent("A secret."), 1);

    let store = database(site.folder.path()).await;
    let mut record = store.get(&key()).await.unwrap();
    (record.turns, record.state.history) = (Vec::new(), History::new());
    store.put(&record).await.unwrap();
    finish(session.stream("Refund it.")).await;
    assert_eq!(site.sent("A secret."), 0);
    let inbox = store.read(&SessionKey::new("agentkit:inbox:default", "one"), None).await.unwrap();
    assert_eq!(inbox.log.len(), 1);
    assert_eq!(session.unread().await.unwrap()[0].key, "timer");
}

/// Suspends a turn, and lets a worker find that it has nothing to do for it or for `waiting`.
async fn leave_suspended(site: &Site, waiting: Option<Mail>) -> Session {
    let agent = asking_replica(site).await;
    let session = chat(&agent).await;
    finish(session.stream("Refund it.")).await;
    if let Some(mail) = waiting {
        session.send(mail).await.unwrap();
    }
    // The worker takes this later session together with the first, and a drain waits for both.
    let other = agent.create_session(QueryOptions::new()).await.unwrap();
    other.send(Mail::new("other", "Hi.")).await.unwrap();
    agent.worker().start().await.unwrap();
    other.answer("other", PATIENCE).await.unwrap();
    agent.drain(PATIENCE).await;
    open(site.replica().await).await
}

#[tokio::test]
async fn a_message_that_waited_behind_a_turn_is_answered_when_a_rewrite_drops_that() {
    let site = site();
    let session = leave_suspended(&site, Some(Mail::new("a", "Never mind."))).await;
    let store = database(site.folder.path()).await;
    store.put(&store.get(&key()).await.unwrap()).await.unwrap();
    asking_replica(&site).await.worker().start().await.unwrap();
    assert_eq!(session.answer("a", PATIENCE).await.unwrap().text, "re: Never mind.");
}

#[tokio::test]
async fn a_new_limit_on_approvals_applies_to_those_that_already_wait() {
    let site = site();
    let session = leave_suspended(&site, None).await;
    let agent = asking_replica(&site).await;
    agent.worker().approval_timeout(MOMENT).start().await.unwrap();
    eventually(|| !site.rig.mock.last().results().is_empty()).await;
    agent.drain(PATIENCE).await;
    assert!(results(&session.history().await.unwrap())[0].contains("no one decided"));
}
