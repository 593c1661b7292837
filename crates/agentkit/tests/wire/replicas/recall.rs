//! Fetching a cleared result after a redaction, a fork or a change of provider.

use std::sync::Arc;

use agentkit::store::{SessionKey, SessionStoreExt};
use agentkit::{Compaction, Message, Session, json};
use agentkit_mock::{Protocol, Reply};

use super::{Site, database, manager, results};
use crate::rig::{Rig, echoes, finish, open, says};

on_each_protocol!(
    a_redacted_text_cannot_be_fetched_back,
    a_fork_and_another_provider_fetch_what_was_cleared,
);

const SECRET: &str = "hunter2";

fn text_of(step: usize) -> String {
    format!("{}step {step} has the key {SECRET}", "word ".repeat(200))
}

/// The site's session, on a new replica that uses the server of `rig`.
async fn replica(site: &Site, rig: &Rig) -> Session {
    let agent = rig.builder().session_manager(manager(site.folder.path()).await);
    open(agent.compaction(Compaction::new().clear_from(500))).await
}

/// A site whose first turn had so many steps that its oldest are cleared.
async fn after_long_work(protocol: Protocol) -> (Site, Session) {
    let steps = (0..45).map(|step| echoes(&text_of(step)).thinking("Next."));
    let site = Site::new(protocol, steps.chain([says("Done.")]));
    let session = replica(&site, &site.rig).await;
    finish(session.stream("Work.")).await;
    assert_eq!(site.sent("step 0 "), 0);
    (site, session)
}

/// Has the model fetch the first result that its request shows a note for.
async fn fetch_first(rig: &Rig, session: &Session) -> String {
    rig.mock.push([says("Yes.")]);
    finish(session.stream("Still there?")).await;
    let note = rig.mock.last().results().remove(0);
    let id = note.strip_prefix("It ran. [cleared: recall id ").expect(&note).trim_end_matches(']');
    rig.mock.push([Reply::new().call("recall_cleared", json!({"id": id})), says("There.")]);
    let fetched = results(&finish(session.stream("Fetch it.")).await.messages).remove(0);
    assert_eq!(rig.mock.last().results().pop().unwrap(), fetched);
    fetched
}

async fn a_redacted_text_cannot_be_fetched_back(protocol: Protocol) {
    let (site, session) = after_long_work(protocol).await;
    assert_eq!(fetch_first(&site.rig, &session).await, text_of(0));

    let redact = |message: &Arc<Message>| {
        Arc::new(serde_json::from_str(&json!(message).to_string().replace(SECRET, "*")).unwrap())
    };
    let (store, key) = (database(site.folder.path()).await, SessionKey::new("default", "one"));
    let rewrite = store.atomic_update(&key, |record| {
        // Dropping the first step too moves every later one.
        let kept = record.state.history.iter().enumerate().filter(|(at, _)| ![1, 2].contains(at));
        record.state.history = kept.map(|(_, message)| redact(message)).collect();
        record
            .turns
            .iter_mut()
            .for_each(|turn| turn.output = turn.output.iter().map(redact).collect());
        Ok(())
    });
    rewrite.await.unwrap();

    let before = site.rig.request_count();
    // The first handle still has the view from before the rewrite.
    for session in [session, replica(&site, &site.rig).await] {
        assert_eq!(fetch_first(&site.rig, &session).await, text_of(1).replace(SECRET, "*"));
        assert!(!session.export().await.unwrap().contains(SECRET));
    }
    let requests = site.rig.mock.requests();
    assert!(requests[before..].iter().all(|request| !request.body.contains(SECRET)));
}

async fn a_fork_and_another_provider_fetch_what_was_cleared(protocol: Protocol) {
    let (site, session) = after_long_work(protocol).await;
    for other in Protocol::ALL {
        let rig = Rig::new(other, []);
        assert_eq!(fetch_first(&rig, &replica(&site, &rig).await).await, text_of(0));
    }
    let forks = [session.fork().await.unwrap(), session.fork_at(1).await.unwrap()];
    site.replica().await.build().unwrap().delete_session("one").await.unwrap();
    for fork in forks {
        assert_eq!(fetch_first(&site.rig, &fork).await, text_of(0));
    }
}
