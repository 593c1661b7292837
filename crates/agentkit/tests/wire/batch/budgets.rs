//! A budget around a batch, and waits that outlast every ordinary limit.

use std::time::Duration;

use agentkit::{Budget, Price, Provider, QueryOptions};
use agentkit_mock::{Mock, Protocol, Reply, Usage};
use futures::future::join_all;

use super::Job;
use crate::rig::{eventually, finish, says};

on_each_protocol!(a_budget_charges_half_and_nothing_for_what_did_not_run);

const USAGE: Usage = Usage { input: 100, output: 10, cache_read: 0, cache_write: 0 };

async fn a_budget_charges_half_and_nothing_for_what_did_not_run(protocol: Protocol) {
    let failures = [Reply::expired(), Reply::error(agentkit_mock::Fault::Overloaded)];
    let job =
        Job::on(protocol, Mock::script(failures.into_iter().chain([says("Hi").usage(USAGE)])));
    let prices = [(job.rig.backend.model, Price::per_million(2.0, 10.0))];
    let budget = Budget::money(1.0, prices).unwrap();
    let agent = job.rig.builder().provider(budget.wrap(job.batch()));
    let agent = agent.options(QueryOptions::new().max_tokens(100)).build().unwrap();
    finish(agent.stream("Go")).await;
    assert_eq!(budget.spent(), 0.000_15);
}

/// Runs two sessions under a cap that has room for the worst case of only one. The first waits a
/// day for its batch, and the second as long for the budget.
async fn wait_a_day(job: &Job, provider: impl Provider) {
    let agent = job.rig.builder().provider(provider);
    let agent = agent.options(QueryOptions::new().max_tokens(10_000)).build().unwrap();
    let turns = join_all(["a", "b"].map(async |prompt| {
        let session = agent.create_session(QueryOptions::new()).await?;
        session.stream(prompt).finish().await
    }));
    let clock = async {
        eventually(|| job.sizes() == [1]).await;
        for hour in 0..70 {
            job.rig.mock.hold_batches(hour < 25);
            tokio::time::sleep(Duration::from_millis(if hour < 25 { 5 } else { 200 })).await;
            // Time stands still only for the jump, since it would race ahead of the sockets.
            tokio::time::pause();
            tokio::time::advance(Duration::from_secs(3600)).await;
            tokio::time::resume();
        }
    };
    job.rig.mock.hold_batches(true);
    tokio::select! {
        turns = turns => assert!(turns.iter().all(Result::is_ok), "{turns:?}"),
        () = clock => panic!("the turns did not end"),
    }
    assert_eq!(job.sizes(), [1, 1]);
}

fn slow_job() -> (Job, agentkit::Batch) {
    let mut job = Job::on(Protocol::Claude, Mock::answer(|_| says("Hi").usage(USAGE)));
    // A jump must not cut off an exchange that happens to be under way.
    job.rig = job.rig.http(|http| http.idle_timeout(Duration::from_secs(20 * 3600)));
    let batch = job.batch().poll_interval(Duration::from_secs(3600));
    (job, batch)
}

#[tokio::test]
async fn a_turn_and_a_budgets_queue_wait_for_over_a_day() {
    let (job, batch) = slow_job();
    let budget = Budget::tokens(15_000);
    wait_a_day(&job, budget.wrap(batch)).await;
    assert_eq!(budget.spent(), 220.0);
}

#[tokio::test]
async fn a_shared_budget_holds_its_reservation_for_over_a_day() {
    let (job, batch) = slow_job();
    let shared = || Budget::tokens(15_000).shared(job.store.clone(), "cap");
    let budget = shared();
    wait_a_day(&job, budget.wrap(batch)).await;
    budget.release().await.unwrap();
    assert_eq!(shared().spent().await.unwrap(), 220.0);
}

#[tokio::test]
async fn a_batched_sub_agent_outlasts_the_usual_limit_on_a_tool() {
    use agentkit::{SubAgent, Tool};

    let (job, batch) = slow_job();
    let limit = |child: agentkit::AgentBuilder| {
        SubAgent::new(child.build().unwrap(), "Helps.").definition().timeout
    };
    let batched = job.rig.builder().provider(Budget::tokens(15_000).wrap(batch));
    assert_eq!(limit(batched), Some(Duration::from_secs(30 * 24 * 3600)));
    assert_eq!(limit(job.rig.builder()), None);
}
