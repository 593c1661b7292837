//! Detached turns that end from outside: a deletion, a cancellation, or a killed process.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{env, fs};

use agentkit::store::Edit;
use agentkit::testing::{ScriptedProvider, ScriptedReply};
use agentkit::{
    Agent, ErrorKind, Event, FunctionTool, QueryOptions, Resume, SessionManager, StopReason, json,
};
use agentkit_mock::{End, Mock, Protocol, Reply};
use tokio::time::sleep;

use super::{Site, database, follow, manager, prompts, rest, results, until};
use crate::faulty_store::{Fault, FaultyStore};
use crate::rig::{Backend, PATIENCE, eventually, finish, no_input, open, says, soon};

/// A tool that adds a byte to the file `effects`, and never returns.
fn hang(folder: &Path) -> FunctionTool {
    let effects = folder.join("effects");
    FunctionTool::raw("hang", "Hangs.", no_input(), move |_, context| {
        fs::write(&effects, fs::read_to_string(&effects).unwrap_or_default() + "x").unwrap();
        context.progress("Hanging.");
        std::future::pending::<Result<(), _>>()
    })
}

fn is_progress(event: &Event) -> bool {
    matches!(event, Event::ToolProgress { .. })
}

/// Deletes a session whose model has gone silent, so that no write tells the turn of it.
async fn delete_while_followed(from: usize, is_created_again: bool) {
    let site = Site::new(Protocol::Claude, [says("Old").until("Old").end(End::Stall), says("New")]);
    let agents = [site.replica().await, site.replica().await].map(|agent| agent.build().unwrap());
    let open = async |on: usize| agents[on].open_session("one", QueryOptions::new()).await.unwrap();
    open(0).await.stream("First.").detach().await.unwrap();
    let mut followers = [follow(&open(0).await).await, follow(&open(1).await).await];
    for follower in &mut followers {
        until(follower, |event| matches!(event, Event::TextDelta { .. })).await;
    }

    agents[from].delete_session("one").await.unwrap();
    if is_created_again {
        open(from).await.stream("Second.").detach().await.unwrap();
    }
    let [local, remote] = followers;
    assert_eq!(rest(local).await.1.unwrap().kind(), ErrorKind::Cancelled);
    assert_eq!(rest(remote).await.1.unwrap().kind(), ErrorKind::SessionNotFound);
    if is_created_again {
        assert!(rest(follow(&open(0).await).await).await.1.is_none());
        assert_eq!(prompts(&open(0).await.history().await.unwrap()), ["Second."]);
    } else {
        eventually(|| site.rig.mock.open_connections() == 0).await;
        assert!(agents[0].list_sessions(None, 1).await.unwrap().is_empty());
    }
}

#[tokio::test]
async fn deleting_a_session_on_any_replica_ends_its_turn_and_its_followers() {
    tokio::join!(delete_while_followed(0, false), delete_while_followed(1, false));
}

#[tokio::test]
async fn so_does_a_deletion_whose_id_is_used_again_at_once() {
    tokio::join!(delete_while_followed(0, true), delete_while_followed(1, true));
}

#[tokio::test]
async fn cancelling_answers_a_call_that_waits_and_refuses_its_late_result() {
    let calls = Reply::new().call("locate", json!({})).call("hang", json!({}));
    let site = Site::new(Protocol::Responses, [calls, says("Hello.")]);
    let locate = FunctionTool::client("locate", "Asks the browser.", no_input());
    let here = open(site.replica().await.tools([locate, hang(site.folder.path())])).await;
    let there = site.session().await;
    here.stream("Go.").detach().await.unwrap();
    until(&mut follow(&there).await, is_progress).await;
    let waiting = there.pending().await.unwrap().unwrap().deferred.remove(0);
    there.cancel_turn().await.unwrap();

    let results = results(&there.history().await.unwrap());
    assert!(results.len() == 2 && results.iter().all(|text| text.contains("outcome is unknown")));
    let late = there.resume_turn(Resume::new().result(waiting.id, Ok("Oslo".into())));
    assert_eq!(late.finish().await.unwrap_err().kind(), ErrorKind::InvalidRequest);
    assert_eq!(finish(there.stream("Hello?")).await.text, "Hello.");
}

on_each_protocol!(a_reply_that_was_cancelled_on_its_way_to_a_refusal_leaves_no_session_stuck);

async fn a_reply_that_was_cancelled_on_its_way_to_a_refusal_leaves_no_session_stuck(
    protocol: Protocol,
) {
    let mock = Mock::answer(|request| match (request.index, request.body.contains("forbidden")) {
        (0, _) => says("Well").until("Well").end(End::Stall),
        (_, true) => says("Well, no.").refuse("No."),
        (_, false) => says("Hello."),
    });
    let site = Site::on(protocol, mock);
    let session = site.session().await;
    session.stream("A forbidden thing.").detach().await.unwrap();
    until(&mut follow(&session).await, |event| matches!(event, Event::TextDelta { .. })).await;
    session.cancel_turn().await.unwrap();
    for expected in [StopReason::REFUSAL, StopReason::REFUSAL, StopReason::END_TURN] {
        assert_eq!(finish(site.session().await.stream("Hello?")).await.stop_reason, expected);
    }
}

/// This test runs itself in a second process, as the replica that it then kills.
#[tokio::test]
async fn a_killed_process_leaves_its_followers_an_error_and_its_turn_pending() {
    const FOLDER: &str = "AGENTKIT_TEST_REPLICA_FOLDER";
    const URL: &str = "AGENTKIT_TEST_REPLICA_URL";
    if let (Ok(folder), Ok(url)) = (env::var(FOLDER), env::var(URL)) {
        let sessions = manager(folder.as_ref()).await.lease(Duration::from_secs(2));
        let agent = Agent::builder().provider(Backend::new(Protocol::Claude, url).provider());
        let session = open(agent.session_manager(sessions).tool(hang(folder.as_ref()))).await;
        let stream = session.stream("Go.");
        stream.handle().steer("Take care.").unwrap();
        stream.detach().await.unwrap();
        return sleep(PATIENCE).await;
    }
    let site = Site::new(Protocol::Claude, [Reply::new().call("hang", json!({})), says("Done.")]);
    let folder = site.folder.path();
    drop(database(folder).await);
    let mut replica = tokio::process::Command::new(env::current_exe().unwrap());
    replica.arg("a_killed_process_leaves").env(FOLDER, folder).env(URL, site.rig.mock.url());
    let mut replica = replica.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    eventually(|| folder.join("effects").exists()).await;
    let session = open(site.replica().await.tool(hang(folder))).await;
    let mut follower = soon(async {
        loop {
            match session.follow(None).await.unwrap() {
                Some(follower) => return follower,
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    })
    .await;
    until(&mut follower, is_progress).await;
    replica.kill().await.unwrap();

    let (steered, (_, error)) = tokio::join!(session.steer("Still there?"), rest(follower));
    steered.unwrap();
    assert_eq!(error.unwrap().kind(), ErrorKind::Cancelled);
    let pending = session.pending().await.unwrap().unwrap();
    assert_eq!((pending.unknown_outcomes.len(), pending.leased_for), (1, None));
    session.resume_turn(Resume::new()).detach().await.unwrap();
    assert!(rest(follow(&site.session().await).await).await.1.is_none());
    assert_eq!(session.history().await.unwrap().last().unwrap().text(), "Done.");
    assert_eq!(["Take care.", "outcome is unknown", "Still there?"].map(|t| site.sent(t)), [1; 3]);
    assert_eq!(fs::read_to_string(folder.join("effects")).unwrap(), "x");
}

#[tokio::test(start_paused = true)]
async fn a_turn_whose_last_events_are_stored_late_does_not_clear_those_of_the_next() {
    let second = Duration::from_secs(1);
    let replies =
        [ScriptedReply::text("One.").delay(second), ScriptedReply::text("Two").then_stall()];
    let (model, loses_events) = (ScriptedProvider::new(replies), Arc::new(AtomicBool::new(false)));
    let is_lossy = loses_events.clone();
    let link = FaultyStore::new(move |write| match &write.log {
        Edit::Append(entries) if is_lossy.load(SeqCst) && entries[0].kind() == "events" => {
            Fault::Before
        }
        _ => Fault::None,
    });
    let replica =
        |sessions| open(Agent::builder().provider(model.clone()).session_manager(sessions));
    let here = replica(SessionManager::new(link.clone())).await;
    let there = replica(SessionManager::new(link.inner)).await;

    let first = here.stream("Go.").detach().await.unwrap();
    loses_events.store(true, SeqCst);
    rest(first.follow().unwrap()).await;
    there.stream("Go on.").detach().await.unwrap();
    loses_events.store(false, SeqCst);
    sleep(second * 90).await;
    assert_eq!(follow(&here).await.turn_id(), 2);
    here.cancel_turn().await.unwrap();
}
