//! Each `SharedBudget` that is made anew on a store stands for another process.

use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

/// Answers after a second, at 10 tokens in and 90 out.
fn slow() -> ScriptedProvider {
    ScriptedProvider::from_fn(|_| {
        Say::text("ok").usage(Usage::new(10, 90)).delay(Duration::from_secs(1))
    })
}

fn process(store: &(impl SessionStore + Clone), cap: u64) -> SharedBudget {
    Budget::tokens(cap).shared(store.clone(), "team")
}

fn agent(budget: &SharedBudget, provider: &ScriptedProvider) -> AgentBuilder {
    let options = QueryOptions::new().max_tokens(100);
    Agent::builder().provider(budget.wrap(provider.clone())).options(options)
}

/// One call, which reserves 302 tokens.
async fn ask(budget: &SharedBudget, provider: &ScriptedProvider) -> Result<TurnSummary> {
    agent(budget, provider).build()?.stream("hi").finish().await
}

async fn books(budget: &SharedBudget) -> (f64, f64) {
    (budget.spent().await.unwrap(), budget.remaining().await.unwrap())
}

fn counting_store() -> (FaultyStore, Counter) {
    let writes = Counter::default();
    let count = writes.clone();
    let store = FaultyStore::new(move |_| {
        count.add();
        Fault::None
    });
    (store, writes)
}

#[tokio::test(start_paused = true)]
async fn a_budget_made_for_each_call_shares_its_owners_blocks() {
    let ((store, writes), provider) = (counting_store(), slow());
    let budget = process(&store, 10_000_000).per(Period::Month);
    // The two take turns, so that one always has a call in flight.
    let caller = async |delay| {
        sleep(Duration::from_millis(delay)).await;
        for _ in 0..150 {
            ask(&budget.account("acme"), &provider).await.unwrap();
        }
    };
    join_all([0, 500].map(caller)).await;
    assert!(writes.get() <= 15, "{}", writes.get());
    assert_eq!(books(&budget.account("acme")).await, (30_000.0, 9_970_000.0));
    assert_eq!(books(&budget.account("other")).await, (0.0, 10_000_000.0));
    assert_eq!(books(&budget).await, (0.0, 10_000_000.0));
}

#[tokio::test(start_paused = true)]
async fn a_tag_picks_the_account_for_sub_agents_too() {
    let budget = process(&MemoryStore::new(), 100_000).per_tag("tenant");
    let helper = agent(&budget, &slow()).name("helper").build().unwrap();
    let delegate = Say::tool_call("helper", json!({"prompt": "go"})).usage(Usage::new(10, 1));
    let provider = script([delegate, Say::text("done").usage(Usage::new(10, 1))]);
    let top = agent(&budget, &provider).tool(agent_tool(helper, "")).build().unwrap();
    let session = top.create_session(QueryOptions::new().tag("tenant", "acme")).await.unwrap();
    session.stream("hi").finish().await.unwrap();
    assert_eq!(budget.account("acme").spent().await.unwrap(), 122.0);

    fails(top.stream("hi").finish().await, ErrorKind::Config, "each `tenant`; set that tag");
    fails(budget.spent().await, ErrorKind::Config, "`account`");
    for owner in [String::new(), "x".repeat(510)] {
        fails(ask(&budget.account(&owner), &provider).await, ErrorKind::Config, "1 to 512");
    }
    assert_eq!(provider.requests().len(), 2);
}

#[test]
fn a_program_that_returns_from_main_leaves_only_what_it_spent() {
    let (store, writes) = counting_store();
    let run = |program: &dyn Fn(SharedBudget) -> BoxFuture<'static, ()>| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        runtime.unwrap().block_on(program(process(&store, 1_000_000)));
    };
    let failure = Error::new(ErrorKind::Auth, "no").with_status(401);
    for reply in [Say::text("ok").usage(Usage::new(15, 5)), Say::error(failure)] {
        run(&|budget| {
            let agent = agent(&budget, &script([reply.clone()])).build().unwrap();
            let query = Query::new("hi").options(QueryOptions::new().max_tokens(64_000));
            Box::pin(async move { drop(agent.stream(query).finish().await) })
        });
    }
    run(&|budget| Box::pin(async move { assert_eq!(books(&budget).await, (20.0, 999_980.0)) }));
    assert_eq!(writes.get(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_is_settled_soon_or_on_release_and_can_be_credited() {
    let store = MemoryStore::new();
    let (budget, observer) = (process(&store, 100_000), process(&store, 100_000));
    let stop =
        async || timeout(Duration::from_millis(50), ask(&budget, &slow())).await.unwrap_err();
    stop().await;
    assert_eq!(books(&observer).await, (0.0, 100_000.0 - 302.0));
    budget.release().await.unwrap();
    assert_eq!(books(&observer).await, (302.0, 100_000.0 - 302.0));
    stop().await;
    sleep(Duration::from_secs(1)).await;
    assert_eq!(books(&observer).await, (604.0, 100_000.0 - 604.0));

    observer.credit(600.0).await.unwrap();
    assert_eq!(books(&budget).await, (4.0, 99_996.0));
    for amount in [-1.0, f64::NAN] {
        fails(observer.credit(amount).await, ErrorKind::Config, "0 or more");
    }
}

#[tokio::test(start_paused = true)]
async fn a_credit_lets_a_spent_account_go_on() {
    let (budget, provider) = (process(&MemoryStore::new(), 350).account("acme"), slow());
    ask(&budget, &provider).await.unwrap();
    fails(ask(&budget, &provider).await, ErrorKind::BudgetExceeded, "250 of");
    budget.credit(100.0).await.unwrap();
    ask(&budget, &provider).await.unwrap();
    fails(ask(&budget, &provider).await, ErrorKind::BudgetExceeded, "250 of");
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_another_process_but_not_for_long() {
    let store = MemoryStore::new();
    let (first, second, provider) = (process(&store, 500), process(&store, 500), slow());
    let started = Instant::now();
    let (one, other) = tokio::join!(ask(&first, &provider), ask(&second, &provider));
    assert_eq!((one.unwrap().text, other.unwrap().text), ("ok".into(), "ok".into()));
    assert!(started.elapsed() < Duration::from_secs(3));
    let words = "300 of the budget's 500 is left in `team`";
    fails(ask(&first, &provider).await, ErrorKind::BudgetExceeded, words);

    let (first, second) = (first.account("stuck"), second.account("stuck"));
    let stalled = script([Say::text("a").then_stall()]);
    let _stuck = tokio::spawn(agent(&first, &stalled).build().unwrap().stream("hi").finish());
    sleep(Duration::from_secs(1)).await;
    let started = Instant::now();
    fails(ask(&second, &provider).await, ErrorKind::BudgetExceeded, "other processes hold");
    assert_eq!(started.elapsed().as_secs(), 15);
}

#[tokio::test(start_paused = true)]
async fn an_overspent_cap_refuses_at_once_whatever_others_hold() {
    let store = MemoryStore::new();
    let (first, second) = (process(&store, 1000), process(&store, 1000));
    let stalled = script([Say::text("a").then_stall()]);
    let _stuck = tokio::spawn(agent(&first, &stalled).build().unwrap().stream("hi").finish());
    sleep(Duration::from_secs(1)).await;
    ask(&second, &script([Say::text("long").usage(Usage::new(1000, 10))])).await.unwrap();
    let started = Instant::now();
    fails(ask(&second, &slow()).await, ErrorKind::BudgetExceeded, "0 of the budget's 1000");
    assert_eq!(started.elapsed().as_secs(), 0);
}

#[tokio::test(start_paused = true)]
async fn each_deployment_applies_its_own_cap_to_what_is_spent() {
    let (store, provider) = (MemoryStore::new(), slow());
    for (cap, calls) in [(1000, 7), (600, 0), (2000, 10)] {
        let budget = process(&store, cap);
        for _ in 0..calls {
            ask(&budget, &provider).await.unwrap();
        }
        fails(ask(&budget, &provider).await, ErrorKind::BudgetExceeded, "is left");
    }
    let money = Budget::money(1.0, [("scripted", Price::per_million(1.0, 1.0))]).unwrap();
    fails(ask(&money.shared(store, "team"), &provider).await, ErrorKind::Config, "different names");
    assert_eq!(provider.requests().len(), 17);
}

#[tokio::test(start_paused = true)]
async fn usage_beyond_the_reservation_reaches_the_store() {
    let store = MemoryStore::new();
    let provider = script([Say::text("searched").usage(Usage::new(5000, 10))]);
    ask(&process(&store, 2000), &provider).await.unwrap();
    assert_eq!(books(&process(&store, 2000)).await, (5010.0, 0.0));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_fails_or_is_not_understood_refuses_the_call() {
    let provider = slow();
    for fault in [Fault::Before, Fault::After, Fault::AfterAndDown] {
        let budget = process(&FaultyStore::new(move |_| fault), 10_000);
        for outcome in join_all((0..3).map(|_| ask(&budget, &provider))).await {
            fails(outcome, ErrorKind::Store, "`team` cannot be used: connection lost");
        }
    }
    for (version, kind, words) in
        [(1, ErrorKind::Store, "damaged"), (2, ErrorKind::Unsupported, "upgrade")]
    {
        let store = store_with(Entry::new("budget", version, true, b"{".to_vec())).await;
        fails(ask(&process(&store, 10_000), &provider).await, kind, words);
    }
    assert!(provider.requests().is_empty());
}

async fn store_with(entry: Entry) -> MemoryStore {
    let (store, key) = (MemoryStore::new(), SessionKey::new("agentkit:budget:team", "all"));
    store.write(&key, Write::new(Expect::Absent).log(Edit::Replace(vec![entry]))).await.unwrap();
    store
}

#[tokio::test(start_paused = true)]
async fn the_block_of_a_dead_process_counts_as_spent() {
    let dead = json!({"taken": 600, "spent": 50, "written_at": "2020-01-01T00:00:00Z"});
    let record = json!({"unit": "tokens", "closed": 1000, "holders": {"dead": dead}});
    let store = store_with(Entry::new("budget", 1, true, record.to_string().into_bytes())).await;
    let budget = process(&store, 2000);
    assert_eq!(books(&budget).await, (1600.0, 400.0));
    ask(&budget, &slow()).await.unwrap();
    let stored = store.read(&SessionKey::new("agentkit:budget:team", "all"), None).await.unwrap();
    assert_eq!(stored.log[0].data(), br#"{"unit":"tokens","closed":1700,"holders":{}}"#);
}

#[tokio::test(start_paused = true)]
async fn lost_writes_and_lost_answers_leave_the_books_exact() {
    for seed in 0..10 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let faults = [Fault::Before, Fault::After, Fault::Slow, Fault::None, Fault::None];
        let store = FaultyStore::new(move |_| faults[rng.usize(..faults.len())]);
        let provider = slow();
        let budgets: Vec<_> = (0..4).map(|_| process(&store, 20_000)).collect();
        let run = async |worker: usize| {
            let (budget, mut rng) = (&budgets[worker % 4], fastrand::Rng::with_seed(worker as u64));
            loop {
                match ask(budget, &provider).await.map_err(|error| error.kind()) {
                    Err(ErrorKind::BudgetExceeded) => break,
                    Ok(_) | Err(ErrorKind::Store) => {}
                    Err(kind) => panic!("{kind}"),
                }
                match rng.u8(..10) {
                    0 => drop(budget.release().await),
                    1 => sleep(Duration::from_secs(25)).await,
                    _ => {}
                }
            }
        };
        join_all((0..8).map(run)).await;
        sleep(Duration::from_secs(600)).await;
        let billed = provider.requests().len() as f64 * 100.0;
        assert!((18_000.0..=20_000.0).contains(&billed), "seed {seed}: {billed}");
        assert_eq!(books(&process(&store, 20_000)).await, (billed, 20_000.0 - billed), "{seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_account_has_the_cap_that_is_looked_up_and_a_failed_look_up_sends_nothing() {
    let (provider, upgrades) = (slow(), Counter::default());
    let plans = upgrades.clone();
    let budget = process(&MemoryStore::new(), 1000).per(Period::Month).caps(move |account| {
        let upgrades = plans.get() as f64;
        async move {
            sleep(Duration::from_millis(5)).await;
            match account.as_str() {
                "small:eu" => Ok(Some(350.0 + 1000.0 * upgrades)),
                "negative" => Ok(Some(-1.0)),
                "down" => Err(Error::hook("no database")),
                "panics" => panic!("a bug"),
                "hangs" => std::future::pending().await,
                _ => Ok(None),
            }
        }
    });
    let small = budget.account("small:eu");
    ask(&small, &provider).await.unwrap();
    fails(ask(&small, &provider).await, ErrorKind::BudgetExceeded, "350");
    assert_eq!(books(&budget.account("other")).await, (0.0, 1000.0));
    upgrades.add();
    ask(&small, &provider).await.unwrap();
    assert_eq!(books(&small).await, (200.0, 1150.0));
    let faults = [
        ("negative", "not -1"),
        ("down", "no database"),
        ("panics", "a bug"),
        ("hangs", "30 seconds"),
    ];
    for (account, cause) in faults {
        fails(ask(&budget.account(account), &provider).await, ErrorKind::Hook, cause);
    }
    assert_eq!(provider.requests().len(), 2);
}
