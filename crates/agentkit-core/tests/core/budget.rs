use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::support::*;

fn capped(provider: impl Provider) -> AgentBuilder {
    Agent::builder().provider(provider).options(QueryOptions::new().max_tokens(100))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn two_hundred_runs_and_their_sub_agents_never_overspend_one_cap() {
    let (billed, rng) = (Arc::new(Mutex::new(0)), Mutex::new(fastrand::Rng::with_seed(7)));
    let bill = billed.clone();
    let provider = ScriptedProvider::from_fn(move |request| {
        let mut rng = rng.lock().unwrap();
        // As costly as a server can be: a token for each byte, and up to the whole output limit.
        let input: usize = request.messages.iter().map(|message| message.text().len()).sum();
        let usage = Usage::new(input as u64, rng.u64(50..=100));
        *bill.lock().unwrap() += input as u64 + usage.output_tokens.unwrap();
        let reply = match (request.tools.len(), request.messages.len()) {
            _ if rng.u8(..10) == 0 => {
                return Say::text("cut").then_fail(Error::new(ErrorKind::Transport, "cut"));
            }
            (1, 1) => Say::tool_call("helper", json!({"prompt": "y".repeat(500)})),
            _ => Say::text("done"),
        };
        reply.usage(usage).delay(Duration::from_millis(rng.u64(..5)))
    });
    let budget = Budget::tokens(250_000);
    let helper = capped(budget.wrap(provider.clone())).name("helper").build().unwrap();
    let agent = capped(budget.wrap(provider)).tool(agent_tool(helper, "")).build().unwrap();
    let runs = (0..200).map(|_| tokio::spawn(agent.stream("x".repeat(500)).finish()));
    let outcomes = futures::future::try_join_all(runs).await.unwrap();

    let refused = outcomes
        .iter()
        .filter(|o| o.as_ref().is_err_and(|e| e.kind() == ErrorKind::BudgetExceeded));
    assert!(refused.count() > 0);
    let billed = *billed.lock().unwrap() as f64;
    assert!(billed <= budget.spent() && budget.spent() <= 250_000.0, "{billed} {budget:?}");
    // Waiting for reservations, not failing on them, uses the cap up.
    assert!(
        budget.spent() > 245_000.0 && budget.remaining() == 250_000.0 - budget.spent(),
        "{budget:?}"
    );
}

#[tokio::test]
async fn only_what_is_known_is_given_back() {
    let broken = || Error::new(ErrorKind::Transport, "cut").with_status(200);
    let charge = async |reply: Say| {
        let budget = Budget::tokens(1000);
        let mut stream = capped(budget.wrap(script([reply]))).build().unwrap().stream("hi");
        let _ = tokio::time::timeout(Duration::from_millis(50), async {
            while stream.next().await.is_some() {}
        })
        .await;
        drop(stream);
        assert_eq!(budget.remaining(), 1000.0 - budget.spent());
        budget.spent()
    };
    let reserved = charge(Say::text("no usage")).await;
    assert!(reserved > 102.0);
    let mut cached = Usage::new(10, 2);
    cached.cache_creation_input_tokens = Some(8);
    assert_eq!(charge(Say::text("a").usage(cached)).await, 12.0);
    assert_eq!(charge(Say::text("a").then_fail(broken())).await, reserved);
    assert_eq!(charge(Say::text("a").then_stall()).await, reserved);
    assert_eq!(charge(Say::text("a").usage(Usage::new(10, 1)).then_fail(broken())).await, 110.0);
    assert_eq!(
        charge(Say::error(Error::new(ErrorKind::RateLimited, "").with_status(429))).await,
        0.0
    );
}

#[tokio::test]
async fn money_follows_the_prices_of_the_model_that_each_attempt_goes_to() {
    let mut usage = Usage::new(1000, 100);
    (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) = (Some(600), Some(100));
    let prices = [
        ("dear", Price::per_million(300.0, 1500.0)),
        ("cheap", Price::per_million(3.0, 15.0).cache_read(0.3).cache_write(3.75)),
    ];
    let budget = Budget::money(1.0, prices).unwrap();
    let down = script([Say::error(Error::new(ErrorKind::Overloaded, "").with_status(529))]);
    let chain = Fallback::new(down).or(script([Say::text("a").usage(usage)]), "cheap");
    capped(budget.wrap(chain)).model("dear").build().unwrap().stream("hi").finish().await.unwrap();
    assert_eq!(budget.spent(), (300.0 * 3.0 + 600.0 * 0.3 + 100.0 * 3.75 + 100.0 * 15.0) / 1e6);
}

#[tokio::test]
async fn a_call_that_cannot_be_bounded_or_paid_is_never_sent() {
    let provider = echo();
    let tokens = |cap| Budget::tokens(cap).wrap(provider.clone());
    let priced = Budget::money(1.0, [("other", Price::per_million(1.0, 1.0))]).unwrap();
    let pdf = Message::user("read").with(Block::pdf_url("https://example.com/a.pdf"));
    let picture = Message::user("look").with(Block::image_url("https://example.com/a.png"));
    let dear_images = Budget::tokens(9999).image_tokens(9900).wrap(provider.clone());
    for (agent, input, kind, words) in [
        (capped(dear_images), picture, ErrorKind::BudgetExceeded, "could cost 10204"),
        (
            capped(tokens(100)),
            Message::user("hi"),
            ErrorKind::BudgetExceeded,
            "100 of the budget's 100",
        ),
        (
            Agent::builder().provider(tokens(9999)),
            Message::user("hi"),
            ErrorKind::Config,
            "set `max_tokens`",
        ),
        (capped(tokens(9999)), pdf, ErrorKind::Config, "context_window"),
        (
            capped(priced.wrap(provider.clone())),
            Message::user("hi"),
            ErrorKind::Config,
            "no price for `scripted`",
        ),
    ] {
        fails(agent.build().unwrap().stream(input).finish().await, kind, words);
    }
    assert!(provider.requests().is_empty());
    fails(
        Budget::money(f64::NAN, [("m", Price::per_million(1.0, 1.0))]),
        ErrorKind::Config,
        "finite",
    );
    fails(
        Budget::money(1.0, [("m", Price::per_million(-1.0, 1.0))]),
        ErrorKind::Config,
        "0 or more",
    );
}
