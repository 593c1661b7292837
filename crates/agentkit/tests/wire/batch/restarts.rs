//! Nothing is paid for twice: after a drop, in the next process, or when a reply is lost.

use std::{collections::BTreeMap, sync::Arc};

use agentkit::{
    Agent, Batch, ErrorKind, FunctionTool, MemoryStore, Query, QueryOptions, TurnSummary, json,
};
use agentkit_mock::{Fault, Mishap, Mock, Protocol, Reply};

use super::Job;
use crate::rig::{echoes, eventually, finish, no_input, says};

on_each_protocol!(
    identical_requests_each_get_a_reply_of_their_own_after_a_restart,
    a_tool_loop_goes_on_from_the_step_that_was_waiting,
    a_side_effect_of_a_killed_run_is_not_repeated,
    a_dropped_call_is_taken_up_by_the_next_one,
    a_batch_whose_reply_was_lost_is_found,
    a_batch_that_was_not_created_is_sent_again,
    doubt_is_reported_and_settled_later,
    results_that_are_out_of_reach_are_not_ordered_again,
);

async fn identical_requests_each_get_a_reply_of_their_own_after_a_restart(protocol: Protocol) {
    let job = Job::new(protocol);
    job.submit_and_leave(&job.batch(), &["same"; 3]).await;
    job.rig.mock.hold_batches(false);
    let batch = job.batch();
    let mut texts = job.texts(&batch, &["same"]).await;
    texts.extend(job.texts(&batch, &["same"; 3]).await);
    texts.sort();
    assert_eq!(texts, ["same 0", "same 1", "same 2", "same 3"]);
    assert_eq!(job.sizes(), [3, 1]);
}

async fn a_tool_loop_goes_on_from_the_step_that_was_waiting(protocol: Protocol) {
    let look = || Reply::new().call("look", json!({}));
    let job = Job::on(protocol, Mock::script([look().thinking("Hm."), look(), says("Done")]));
    let tool = FunctionTool::raw("look", "Looks.", no_input(), |_, _| async { Ok("Nothing.") });
    let tool = Arc::new(tool.read_only());
    let start = |batch| job.rig.builder().tool(tool.clone()).provider(batch).build().unwrap();
    leave_at_the_second_step(&job, start).await;
    assert_eq!(run(start(job.batch())).await.text, "Done");
    assert_eq!(job.sizes(), [1, 1, 1]);
}

async fn a_side_effect_of_a_killed_run_is_not_repeated(protocol: Protocol) {
    let job = Job::on(protocol, Mock::script([echoes("one"), says("Done"), says("Done")]));
    leave_at_the_second_step(&job, |batch| job.agent(&batch)).await;
    assert_eq!(run(job.agent(&job.batch())).await.text, "Done");
    assert!(job.rig.mock.last().results()[0].contains("outcome is unknown"));
    assert_eq!(job.rig.runs().len(), 1);
}

/// Each run has a session with a new id, and so another cache key.
async fn run(agent: Agent) -> TurnSummary {
    finish(agent.create_session(QueryOptions::new()).await.unwrap().stream("Go")).await
}

/// Drops a turn while its second batch runs.
async fn leave_at_the_second_step(job: &Job, start: impl Fn(Batch) -> Agent) {
    let batch = job.batch();
    let second_step_waits = async {
        eventually(|| job.rig.request_count() == 1).await;
        job.rig.mock.hold_batches(true);
        eventually(|| job.sizes().len() == 2 && batch.progress().submitted == 1).await;
    };
    tokio::select! {
        _ = run(start(batch.clone())) => panic!("the batch is held"),
        () = second_step_waits => job.rig.mock.hold_batches(false),
    }
}

async fn a_dropped_call_is_taken_up_by_the_next_one(protocol: Protocol) {
    let job = Job::new(protocol);
    let batch = job.batch();
    job.submit_and_leave(&batch, &["a"]).await;
    job.rig.mock.hold_batches(false);
    assert_eq!(job.texts(&batch, &["a"]).await, ["a 0"]);
    assert_eq!(job.sizes(), [1]);
    assert!(!job.rig.mock.batch_calls().iter().any(|call| call.target.ends_with("/cancel")));
}

#[tokio::test]
async fn callers_with_identical_requests_get_their_own_replies_back_in_any_order() {
    let job = Job::new(Protocol::Claude);
    let run = async |users: [&str; 3]| {
        let agent = job.agent(&job.batch());
        let query = |user| Query::new("same").options(QueryOptions::new().tag("user", user));
        let turn = async |user| (user, finish(agent.stream(query(user))).await.text);
        let texts = futures::future::join_all(users.map(turn)).await.into_iter();
        texts.map(|(user, text)| (user.to_owned(), text)).collect::<BTreeMap<_, _>>()
    };
    assert_eq!(run(["x", "y", "z"]).await, run(["z", "x", "y"]).await);
    assert_eq!(job.sizes(), [3]);
}

#[tokio::test]
async fn only_delivered_results_are_forgotten() {
    let job = Job::new(Protocol::Claude);
    job.submit_and_leave(&job.batch(), &["a", "b"]).await;
    job.rig.mock.hold_batches(false);
    let batch = job.batch();
    job.texts(&batch, &["a"]).await;
    batch.forget_delivered().await.unwrap();
    assert_eq!(job.texts(&job.batch(), &["a", "b"]).await[0], "a 2");
    assert_eq!(job.sizes(), [2, 1]);
}

/// Another user of the account sends a batch of the same size before ours is looked for.
async fn a_batch_whose_reply_was_lost_is_found(protocol: Protocol) {
    for lost in [Reply::hang_up(), Reply::error(Fault::Server), Reply::raw(200, "<html>")] {
        let job = Job::new(protocol);
        job.rig.mock.hold_batches(true);
        let mut lost = Some(lost);
        job.rig.mock.disturb_batches(move |call| {
            lost.take_if(|_| call.creates_batch()).map(Mishap::ReplyLost)
        });
        let other = async {
            eventually(|| job.sizes().len() == 1).await;
            let other =
                Batch::new(job.rig.backend.provider(), MemoryStore::new(), "other").unwrap();
            job.submit_and_leave(&other.gather_time(std::time::Duration::ZERO), &["theirs"]).await;
            job.rig.mock.hold_batches(false);
        };
        let batch = job.batch();
        let (texts, ()) = tokio::join!(job.texts(&batch, &["ours"]), other);
        assert!(texts[0].starts_with("ours"), "{texts:?}");
        assert_eq!(job.sizes(), [1, 1]);
    }
}

async fn a_batch_that_was_not_created_is_sent_again(protocol: Protocol) {
    let job = Job::new(protocol);
    job.texts(&job.batch(), &["earlier"]).await;
    let mut refusals = vec![Reply::hang_up(), Reply::error(Fault::RateLimited)];
    job.rig.mock.disturb_batches(move |call| {
        refusals.pop_if(|_| call.creates_batch()).map(Mishap::Refused)
    });
    assert_eq!(job.texts(&job.batch(), &["a"]).await, ["a 1"]);
    assert_eq!(job.texts(&job.batch(), &["a"]).await, ["a 1"]);
    assert_eq!(job.sizes(), [1, 1]);
}

async fn doubt_is_reported_and_settled_later(protocol: Protocol) {
    let job = Job::new(protocol);
    let mut is_down = false;
    job.rig.mock.disturb_batches(move |call| {
        if call.creates_batch() {
            is_down = true;
            return Some(Mishap::ReplyLost(Reply::hang_up()));
        }
        is_down.then(|| Mishap::Refused(Reply::error(Fault::Server)))
    });
    for _process in 0..2 {
        let error = job.ask(&job.batch(), &["a"]).await.remove(0).unwrap_err();
        assert!(error.message().contains("in doubt") && !error.is_retryable(), "{error}");
    }
    assert!(job.batch().cancel().await.unwrap_err().message().contains("in doubt"));
    job.rig.mock.disturb_batches(|_| None);
    assert_eq!(job.texts(&job.batch(), &["a"]).await, ["a 0"]);
    assert_eq!(job.sizes(), [1]);
}

async fn results_that_are_out_of_reach_are_not_ordered_again(protocol: Protocol) {
    let job = Job::new(protocol);
    let batch = job.batch();
    job.submit_and_leave(&batch, &["a"]).await;
    let echo = format!(r#"{{"error":{{"message":"Bad key {}"}}}}"#, crate::rig::KEY);
    job.rig.mock.disturb_batches(move |_| Some(Mishap::Refused(Reply::raw(401, &*echo))));
    let error = job.ask(&batch, &["a"]).await.remove(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Protocol);
    assert!(error.message().contains("batch_0") && error.message().contains("Bad key"), "{error}");
    assert!(!format!("{error:?}").contains(crate::rig::KEY));

    job.rig.mock.disturb_batches(|_| None);
    job.rig.mock.hold_batches(false);
    assert_eq!(job.texts(&batch, &["a"]).await, ["a 0"]);
}
