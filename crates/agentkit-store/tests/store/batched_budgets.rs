//! A batch job under a shared cap that has room for the worst case of only one call.

use std::{sync::Arc, time::Duration};

use agentkit_claude::Claude;
use agentkit_core::{
    Agent, Batch, Budget, ErrorKind, MemoryStore, QueryOptions, SessionStore, SharedBudget,
    http::HttpOptions,
};
use agentkit_mock::{Fault, Mishap, Mock, Reply, Request, Usage};
use tokio::runtime::Runtime;

use crate::{
    database::{Database, fails},
    sessions::world::until,
};

const CAP: u64 = 6000;

on_both!(
    the_next_run_settles_the_first_runs_reservation,
    a_result_that_was_out_of_reach_is_charged_when_it_is_collected
);

/// One run of the job.
struct Run {
    agent: Agent,
    budget: SharedBudget,
}

impl Run {
    fn new(store: Arc<dyn SessionStore>, model_url: &str, batch_name: &str) -> Self {
        let claude = Claude::builder().base_url(model_url).api_key("key").model("test-model");
        let claude = claude.http(HttpOptions::new().max_retries(0)).build().unwrap();
        let batch = Batch::new(claude, store.clone(), batch_name).unwrap();
        let batch = batch.gather_time(Duration::ZERO).poll_interval(Duration::from_millis(5));
        let budget = Budget::tokens(CAP).shared(store, "cap");
        let agent = Agent::builder().options(QueryOptions::new().max_tokens(4000));
        Self { agent: agent.provider(budget.wrap(batch)).build().unwrap(), budget }
    }

    async fn books(&self) -> (f64, f64) {
        (self.budget.spent().await.unwrap(), self.budget.remaining().await.unwrap())
    }
}

fn model() -> Mock {
    Mock::answer(|_| {
        Reply::new().text("Hi").usage(Usage { input: 100, output: 10, ..Usage::default() })
    })
}

async fn the_next_run_settles_the_first_runs_reservation(database: Database) {
    let (store, model) = (database.open().await, model());
    for (runs, is_killed) in [(1.0, true), (2.0, false)] {
        let (prompt, batches) = (format!("Run {runs}"), model.batch_sizes().len());
        model.hold_batches(true);
        // A runtime that ends takes its tasks with it, as a kill does.
        let (runtime, first) =
            (Runtime::new().unwrap(), Run::new(store.clone(), &model.url(), "job"));
        let turn = runtime.spawn(first.agent.stream(prompt.clone()).finish());
        let is_polled = |call: &Arc<Request>| call.target.ends_with(&format!("batch_{batches}"));
        until(async || model.batch_calls().iter().any(is_polled)).await;
        if !is_killed {
            turn.abort();
            turn.await.unwrap_err();
            first.budget.release().await.unwrap();
        }
        runtime.shutdown_background();
        model.hold_batches(false);

        // Under another name the request would be sent again, so it needs room of its own.
        if !is_killed {
            let other = Run::new(store.clone(), &model.url(), "other");
            fails(
                other.agent.stream(&*prompt).finish().await,
                ErrorKind::BudgetExceeded,
                "is left",
            );
        }
        // A third run gets the same result, which has been paid for.
        for _ in 0..2 {
            let next = Run::new(store.clone(), &model.url(), "job");
            assert_eq!(next.agent.stream(&*prompt).finish().await.unwrap().text, "Hi");
            assert_eq!(next.books().await, (110.0 * runs, CAP as f64 - 110.0 * runs));
        }
    }
    assert_eq!(model.batch_sizes(), [1, 1]);
    assert_eq!(store.list("agentkit:budget:cap", None, 9).await.unwrap().len(), 1);
}

async fn a_result_that_was_out_of_reach_is_charged_when_it_is_collected(database: Database) {
    let (store, model) = (database.open().await, model());
    let run = Run::new(store, &model.url(), "job");
    let refusal = || Mishap::Refused(Reply::error(Fault::Auth));
    model.disturb_batches(move |call| call.target.ends_with("batch_0").then(refusal));
    assert_eq!(run.agent.stream("Go").finish().await.unwrap_err().kind(), ErrorKind::Protocol);
    model.disturb_batches(|_| None);
    run.agent.stream("Go").finish().await.unwrap();
    assert_eq!((run.books().await, model.batch_sizes()), ((110.0, 5890.0), vec![1]));
}

#[tokio::test]
async fn a_budget_gives_a_batched_call_the_same_limit_in_every_run() {
    let (store, model) = (MemoryStore::new(), model());
    let ask = async |cap| {
        let claude = Claude::builder().base_url(model.url()).api_key("key").build().unwrap();
        let batch = Batch::new(claude, store.clone(), "job").unwrap().gather_time(Duration::ZERO);
        let budget = Budget::tokens(cap).wrap(batch.poll_interval(Duration::from_millis(5)));
        Agent::builder().provider(budget).build().unwrap().stream("Go").finish().await
    };
    fails(ask(CAP).await, ErrorKind::BudgetExceeded, "`max_tokens`");
    for cap in [70_000, 80_000] {
        ask(cap).await.unwrap();
    }
    assert_eq!(model.batch_sizes(), [1]);
}
