//! What the turns of a worker cost: their bills after a kill, and their budgets.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Heard, MS, SOON, eventually, kill_when, open, replica, with_status};
use crate::support::*;

/// The ids of the ledger rows that were reported.
#[derive(Clone, Default)]
struct Billing(Arc<Mutex<Vec<Option<String>>>>);

impl Telemetry for Billing {
    fn on_turn_complete(&self, report: &telemetry::TurnReport) {
        self.0.lock().unwrap().extend(report.ledger.iter().map(|call| call.id.clone()));
    }
}

#[tokio::test]
async fn the_calls_of_a_killed_turn_that_is_not_resumable_are_billed_by_the_next() {
    for discards in [false, true] {
        let (store, runs, billing) = (MemoryStore::new(), Counter::default(), Billing::default());
        let dying = replica(&store, builder(&stepper(&["pay"])).tool(runs.hanging_tool("pay")));
        let process = move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                open(&dying, "chat").await.stream("Pay.").detach().await.unwrap();
                eventually(async || (runs.get() == 1).then_some(())).await;
            });
        };
        tokio::task::spawn_blocking(process).await.unwrap();
        tokio::time::sleep(700 * MS).await;
        let session =
            open(&replica(&store, builder(&echo()).telemetry(billing.clone())), "chat").await;
        if discards {
            session.discard_pending().await.unwrap();
            assert_eq!(billing.0.lock().unwrap().len(), 1);
        }
        session.stream("Hello?").finish().await.unwrap();
        assert!(
            matches!(&billing.0.lock().unwrap()[..], [Some(first), Some(second)] if first != second)
        );
    }
}

#[tokio::test]
async fn a_killed_turns_calls_are_billed_once_when_it_is_kept_or_discarded() {
    for keeps in [true, false] {
        let (store, runs, billing) = (MemoryStore::new(), Counter::default(), Billing::default());
        let agent = || builder(&stepper(&["pay"])).tool(runs.hanging_tool("pay"));
        let session = open(&replica(&store, agent().telemetry(billing.clone())), "chat").await;
        session.send(Mail::new("a", "Pay.")).await.unwrap();
        let started = runs.clone();
        kill_when(replica(&store, agent()), move || started.get() == 1).await;
        with_status(&session, TurnStatus::Interrupted).await;
        if keeps { session.keep_pending().await } else { session.discard_pending().await }.unwrap();
        session.discard_pending().await.unwrap();
        assert!(matches!(billing.0.lock().unwrap()[..], [Some(_)]));
    }
}

/// A replica whose cap has room for the worst case of one call.
fn capped(store: &MemoryStore, model: &ScriptedProvider) -> (Agent, SharedBudget) {
    let budget = Budget::tokens(15_000).shared(store.clone(), "cap").per_tag("owner");
    let agent = Agent::builder().provider(budget.wrap(model.clone()));
    (replica(store, agent.options(QueryOptions::new().max_tokens(10_000))), budget)
}

#[tokio::test]
async fn a_spent_cap_fails_only_its_owners_messages_with_its_cause_until_there_is_credit() {
    let model = ScriptedProvider::from_fn(|_| Say::text("Yes.").usage(Usage::new(9000, 0)));
    let ((agent, budget), heard) = (capped(&MemoryStore::new(), &model), Heard::default());
    heard.on(agent.worker()).start().await.unwrap();
    let session = open(&agent.for_owner("acme"), "chat").await;
    for (key, reports) in [("a", 1), ("b", 2), ("c", 4)] {
        session.send(Mail::new(key, key)).await.unwrap();
        eventually(async || (heard.0.lock().unwrap().len() == reports).then_some(())).await;
    }
    heard
        .expect(&["a: Yes.", "b: budget_exceeded", "b: budget_exceeded", "c: budget_exceeded"])
        .await;
    for key in ["b", "c"] {
        fails(session.answer(key, SOON).await, ErrorKind::BudgetExceeded, "raise the cap");
    }
    let other = open(&agent.for_owner("other"), "chat").await;
    other.send(Mail::new("a", "a")).await.unwrap();
    other.answer("a", SOON).await.unwrap();

    budget.account("acme").credit(9000.0).await.unwrap();
    session.resume_turn(Resume::new()).finish().await.unwrap();
    assert_eq!(session.answer("c", SOON).await.unwrap().text, "Yes.");
    let requests = model.requests();
    assert_eq!(requests.len(), 3);
    assert_eq!(texts(&requests[2].messages), ["a", "Yes.", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn a_turn_is_tried_again_if_another_replica_only_holds_the_cap() {
    let (store, model) = (MemoryStore::new(), echo());
    let mut slow = capped(&store, &model).0.for_owner("acme").stream("First.");
    until(&mut slow, "text_delta").await;
    let (agent, _) = capped(&store, &model);
    agent.worker().retries(12, Duration::ZERO).start().await.unwrap();
    let session = open(&agent.for_owner("acme"), "chat").await;
    session.send(Mail::new("a", "Second.")).await.unwrap();
    eventually(async || session.pending().await.unwrap().filter(|turn| turn.attempts > 0)).await;
    slow.finish().await.unwrap();
    assert_eq!(session.answer("a", SOON).await.unwrap().text, "re: Second.");
}
