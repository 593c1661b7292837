//! Workers on a batch: replicas share its record, and a deploy pays for nothing twice.

use std::time::Duration;

use agentkit::{Agent, Batch, Budget, Mail, QueryOptions, Session, SessionManager};
use agentkit_mock::{Mock, Protocol, Usage};

use super::Job;
use crate::rig::{PATIENCE, echoes, eventually, says};

on_each_protocol!(a_replica_takes_over_the_batched_turn_of_one_that_shuts_down);

/// Each turn calls `echo` once. A reply costs 100 tokens.
fn job(protocol: Protocol) -> Job {
    let mock = Mock::answer(|request| {
        let reply = request.results().first().map_or(echoes("ran"), |result| says(result));
        reply.usage(Usage { input: 100, ..Usage::default() })
    });
    Job::on(protocol, mock)
}

fn replica(job: &Job, batch: &Batch) -> Agent {
    let budget = Budget::tokens(1_000_000).shared(job.store.clone(), "cap");
    let agent = job.rig.builder().provider(budget.wrap(batch.clone()));
    agent.session_manager(SessionManager::new(job.store.clone())).build().unwrap()
}

async fn send(agent: &Agent, id: &str) -> Session {
    let session = agent.open_session(id, QueryOptions::new()).await.unwrap();
    session.send(Mail::new("job", "Go.")).await.unwrap();
    session
}

async fn expect_answer(session: &Session) {
    assert_eq!(session.answer("job", PATIENCE).await.unwrap().text, "ran");
}

async fn a_replica_takes_over_the_batched_turn_of_one_that_shuts_down(protocol: Protocol) {
    let job = job(protocol);
    let batches = [job.batch(), job.batch()];
    let [old, new] = batches.each_ref().map(|batch| replica(&job, batch));
    // The new replica has read the record before the old one adds to it.
    batches[1].forget_delivered().await.unwrap();
    job.rig.mock.hold_batches(true);
    let session = send(&new, "first").await;
    old.worker().start().await.unwrap();
    eventually(|| batches[0].progress().submitted == 1).await;
    old.drain(Duration::ZERO).await;

    new.worker().start().await.unwrap();
    job.rig.mock.hold_batches(false);
    expect_answer(&session).await;
    assert_eq!((job.sizes(), job.rig.runs().len()), (vec![1, 1], 1));
    let budget = Budget::tokens(1_000_000).shared(job.store.clone(), "cap");
    assert_eq!(budget.spent().await.unwrap(), 200.0);
}

#[tokio::test]
async fn two_workers_share_a_name() {
    let (job, mut sessions) = (job(Protocol::Claude), Vec::new());
    for id in 0..12 {
        sessions.push(send(&replica(&job, &job.batch()), &id.to_string()).await);
    }
    for _ in 0..2 {
        replica(&job, &job.batch()).worker().concurrency(3).start().await.unwrap();
    }
    for session in &sessions {
        expect_answer(session).await;
    }
    assert_eq!((job.sizes().iter().sum(), job.rig.runs().len()), (24, 12));
}

#[tokio::test]
async fn a_job_after_a_deploy_does_not_get_the_replies_of_an_earlier_one_like_it() {
    let job = job(Protocol::Claude);
    for day in ["monday", "tuesday"] {
        let agent = replica(&job, &job.batch());
        agent.worker().start().await.unwrap();
        expect_answer(&send(&agent, day).await).await;
        agent.drain(PATIENCE).await;
    }
    assert_eq!(job.rig.runs().len(), 2);
}
