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

/// Calls its one tool, if it has one, and then answers. Each call costs 15 tokens.
fn delegating() -> ScriptedProvider {
    ScriptedProvider::from_fn(|request| {
        let reply = match (request.tools.first(), request.messages.len()) {
            (Some(tool), 1) => Say::tool_call(&tool.name, json!({"prompt": "go"})),
            _ => Say::text("done"),
        };
        reply.usage(Usage::new(10, 5))
    })
}

#[tokio::test]
async fn a_callers_budgets_cover_its_sub_agents_once() {
    let down = || script([Say::error(Error::new(ErrorKind::Overloaded, "").with_status(529))]);
    for case in ["own provider", "same budget", "same budget behind a fallback", "own budget"] {
        let (budget, own) = (Budget::tokens(100_000), Budget::tokens(100_000));
        let shared = Budget::tokens(100_000).shared(MemoryStore::new(), "team").per_tag("owner");
        let leaf = match case {
            "own provider" => capped(delegating()),
            "same budget" => capped(shared.account("acme").wrap(budget.wrap(delegating()))),
            "own budget" => capped(own.wrap(delegating())),
            _ => capped(Fallback::new(down()).or(budget.wrap(delegating()), "spare")),
        };
        let middle = capped(delegating()).tool(agent_tool(leaf.build().unwrap(), ""));
        let lead = capped(Limiter::new().wrap(budget.wrap(shared.wrap(delegating()))));
        let lead = lead.tool(SubAgent::new(middle.build().unwrap(), "")).build().unwrap();
        lead.for_owner("acme").stream("hi").finish().await.unwrap();

        let spent = (budget.spent(), shared.account("acme").spent().await.unwrap(), own.spent());
        assert_eq!(spent, (75.0, 75.0, if case == "own budget" { 15.0 } else { 0.0 }), "{case}");
    }
}

#[tokio::test]
async fn a_sub_agent_with_its_own_provider_is_stopped_at_its_callers_cap() {
    let (budget, provider) = (Budget::tokens(10_000), delegating());
    let child = Agent::builder().provider(provider.clone());
    let child = child.options(QueryOptions::new().max_tokens(10_000)).build().unwrap();
    let lead = capped(budget.wrap(delegating())).tool(SubAgent::new(child, "")).build().unwrap();
    fails(lead.stream("hi").finish().await, ErrorKind::BudgetExceeded, "9985 of");
    assert!(provider.requests().is_empty());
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

/// Falls back by itself from the model that was asked to this one.
struct ServedBy(&'static str);

impl Provider for ServedBy {
    fn describe(&self, model: Option<&str>) -> provider::ProviderInfo {
        provider::ProviderInfo::new("server", model)
    }

    fn generate(&self, request: Request) -> provider::ProviderStream {
        let usage = Usage::new(30, 5);
        let mut reply = provider::Reply::new(Message::assistant("a"), usage, StopReason::END_TURN);
        reply.usage_by_model =
            vec![(request.model, Usage::new(10, 0)), (self.0.into(), Usage::new(20, 5))];
        Box::pin(futures::stream::iter([Ok(provider::ProviderEvent::Done(reply.into()))]))
    }
}

#[tokio::test]
async fn each_model_that_a_server_used_is_charged_at_its_own_price() {
    let prices =
        [("asked", 1.0), ("dear", 10.0)].map(|(m, rate)| (m, Price::per_million(rate, rate)));
    // A model with no price costs the reservation: 202 tokens at 1.25, and 100 at 1.
    for (other, millionths) in [("dear", 10.0 + 250.0), ("unlisted", 352.5)] {
        let budget = Budget::money(1.0, prices).unwrap();
        let agent = capped(budget.wrap(ServedBy(other))).model("asked").build().unwrap();
        agent.stream("hi").finish().await.unwrap();
        assert_eq!(budget.spent(), millionths / 1e6, "{other}");
    }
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

#[tokio::test]
async fn a_model_with_no_known_limit_gets_one_from_the_budget() {
    let sent = async |cap, provider: ScriptedProvider, options| {
        let agent = agent_of(Budget::tokens(cap).wrap(provider.clone()));
        agent.stream(Query::new("hi").options(options)).finish().await.unwrap();
        provider.requests()[0].options.max_tokens.unwrap()
    };
    let unset = QueryOptions::new;
    assert_eq!(sent(200_000, echo(), unset()).await, 8192);
    assert_eq!(sent(200_000, echo(), unset().budget_tokens(10_000)).await, 18_192);
    assert_eq!(sent(200_000, echo().context_window(8000), unset()).await, 2000);
    assert_eq!(sent(3202, echo(), unset()).await, 3000);
}

#[tokio::test]
async fn a_pdf_is_reserved_by_its_pages() {
    // With no usage reported, a call is charged its reservation.
    let pages = async |pdf: String| {
        let budget = Budget::tokens(10_000_000);
        let provider = script([Say::text("no usage")]).context_window(1_000_000);
        let prompt = Message::user("read").with(Block::pdf_data(pdf.into_bytes()));
        capped(budget.wrap(provider)).build().unwrap().stream(prompt).finish().await.unwrap();
        budget.spent() as u64 / 16_384
    };
    let (page, stream) = ("<</Type /Page/Parent 2 0 R>>", "<</Length 9/Length1 9>>stream");
    assert_eq!(pages("%PDF-1.7\n%%EOF".into()).await, 1);
    assert_eq!(pages(format!("<</Type/Pages>>{}{}", page.repeat(3), stream.repeat(9))).await, 3);
    assert_eq!(pages(format!("<</Type/ObjStm>>{}", stream.repeat(9))).await, 9);
    assert_eq!(pages(page.repeat(500)).await, 1_000_000 / 16_384);
}

/// A provider whose replies are at most 64,000 tokens unless `max_tokens` is set, as Claude's are.
#[derive(Clone)]
struct WithDefaultLimit<P>(P);

impl<P: Provider> Provider for WithDefaultLimit<P> {
    fn describe(&self, model: Option<&str>) -> provider::ProviderInfo {
        let mut info = self.0.describe(model);
        info.max_output_tokens = Some(64_000);
        info
    }

    fn generate(&self, request: Request) -> provider::ProviderStream {
        self.0.generate(request)
    }
}

/// Announces a retry after a 429, waits out its 10 seconds, and then lets the script answer.
struct RetriesOnce(ScriptedProvider);

impl Provider for RetriesOnce {
    fn describe(&self, model: Option<&str>) -> provider::ProviderInfo {
        self.0.describe(model)
    }

    fn generate(&self, request: Request) -> provider::ProviderStream {
        use futures::{StreamExt, stream};
        let (script, delay) = (self.0.clone(), Duration::from_secs(10));
        let limited = Error::new(ErrorKind::RateLimited, "").with_status(429);
        let again = stream::once(async move {
            tokio::time::sleep(delay).await;
            script.generate(request)
        });
        stream::iter([Ok(provider::ProviderEvent::retry(limited, delay))])
            .chain(again.flatten())
            .boxed()
    }
}

fn agent_of(provider: impl Provider) -> Agent {
    Agent::builder().provider(provider).build().unwrap()
}

fn limited_to(tokens: u32, prompt: &str) -> Query {
    Query::new(prompt).options(QueryOptions::new().max_tokens(tokens))
}

/// Answers after a second, at 10 tokens in and 5 out.
fn slow() -> ScriptedProvider {
    ScriptedProvider::from_fn(|_| {
        Say::text("ok").usage(Usage::new(10, 5)).delay(Duration::from_secs(1))
    })
}

/// Polls the stream until nothing more happens for a moment.
async fn run_until_it_waits(stream: &mut EventStream) {
    let run = async { while stream.next().await.is_some() {} };
    tokio::time::timeout(Duration::from_millis(1), run).await.unwrap_err();
}

#[tokio::test]
async fn a_default_limit_is_lowered_to_what_is_left() {
    let sent = async |cap, options: QueryOptions| {
        let budget = Budget::money(cap, [("scripted", Price::per_million(3.0, 15.0))]).unwrap();
        let provider = script([Say::text("no usage")]);
        let agent = agent_of(budget.wrap(WithDefaultLimit(provider.clone())));
        let turn = agent.stream(Query::new("hi").options(options)).finish().await;
        assert!(budget.spent() <= cap, "{budget:?}");
        turn.map(|_| provider.requests()[0].options.max_tokens).map_err(|error| error.kind())
    };
    let unset = QueryOptions::new;
    assert_eq!(sent(1.0, unset()).await, Ok(None));
    // The input's 204 tokens can cost $0.000765, and the rest pays for 33,282 tokens.
    assert_eq!(sent(0.5, unset()).await, Ok(Some(33_282)));
    assert_eq!(sent(0.0162, unset()).await, Ok(Some(1029)));
    let refused = Err(ErrorKind::BudgetExceeded);
    assert_eq!(sent(0.0161, unset()).await, refused);
    assert_eq!(sent(0.5, unset().max_tokens(64_000)).await, refused);
    assert_eq!(sent(0.5, unset().budget_tokens(32_000)).await, Ok(Some(33_282)));
    assert_eq!(sent(0.5, unset().budget_tokens(33_000)).await, refused);
}

#[tokio::test(start_paused = true)]
async fn lowered_calls_take_turns_and_survive_their_retries() {
    let (budget, provider) = (Budget::tokens(5000), slow());
    let agent = agent_of(budget.wrap(WithDefaultLimit(RetriesOnce(provider.clone()))));
    futures::future::try_join_all((0..3).map(|_| agent.stream("hi").finish())).await.unwrap();
    let limits: Vec<_> =
        provider.requests().iter().map(|r| r.options.max_tokens.unwrap()).collect();
    assert_eq!(limits, [limits[0], limits[0] - 15, limits[0] - 30]);
    assert_eq!((budget.spent(), budget.remaining()), (45.0, 4955.0));
}

#[tokio::test(start_paused = true)]
async fn a_large_call_is_not_overtaken_by_later_small_ones() {
    let provider = slow();
    let agent = agent_of(Budget::tokens(100_000).wrap(provider.clone()));
    let small = (0..16).map(|n| {
        let agent = &agent;
        async move {
            tokio::time::sleep(Duration::from_millis(n * 50)).await;
            for _ in 0..20 {
                agent.stream(limited_to(4000, "small")).finish().await.unwrap();
            }
        }
    });
    let large = async {
        tokio::time::sleep(Duration::from_millis(2920)).await;
        let arrived_after = provider.requests().len();
        agent.stream(limited_to(64_000, "large")).finish().await.unwrap();
        arrived_after
    };
    let (_, arrived_after) = tokio::join!(futures::future::join_all(small), large);
    assert_eq!(last(&provider.requests()[arrived_after]).text(), "large");
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_go_in_order_of_arrival() {
    let provider = slow();
    let agent = agent_of(Budget::tokens(1_000_000).wrap(provider.clone()));
    let mut turns = Vec::new();
    for n in 0..300 {
        let mut stream =
            agent.stream(limited_to(if n % 3 == 1 { 600_000 } else { 500_000 }, &n.to_string()));
        run_until_it_waits(&mut stream).await;
        turns.push(tokio::spawn(stream.finish()));
    }
    futures::future::join_all(turns).await;
    let order: Vec<usize> =
        provider.requests().iter().map(|r| last(r).text().parse().unwrap()).collect();
    assert_eq!(order, Vec::from_iter(0..300));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_that_is_dropped_or_not_polled_holds_up_no_one() {
    let budget = Budget::tokens(1000);
    let agent = agent_of(budget.wrap(slow()));
    let [mut first, mut dropped, mut unpolled] =
        [(); 3].map(|()| agent.stream(limited_to(600, "hi")));
    for stream in [&mut first, &mut dropped, &mut unpolled] {
        run_until_it_waits(stream).await;
    }
    drop(dropped);
    first.finish().await.unwrap();
    let later = agent.stream(limited_to(600, "hi")).finish();
    tokio::time::timeout(Duration::from_secs(3), later).await.unwrap().unwrap();
    unpolled.finish().await.unwrap();
    assert_eq!((budget.spent(), budget.remaining()), (45.0, 955.0));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_cancelled_before_it_is_sent_costs_nothing() {
    let (outer, inner) = (Budget::tokens(1_000_000), Budget::tokens(1_000_000));
    let (limiter, provider) = (Limiter::new().concurrency(1), slow());
    let chain = Fallback::new(inner.wrap(limiter.wrap(provider.clone())));
    let agent = agent_of(outer.wrap(WithDefaultLimit(chain)));
    let mut streams: Vec<_> = (0..15).map(|_| agent.stream(limited_to(64_000, "hi"))).collect();
    for stream in &mut streams {
        run_until_it_waits(stream).await;
    }
    streams.truncate(2);
    streams.remove(0).finish().await.unwrap();
    assert_eq!((outer.spent(), inner.spent()), (15.0, 15.0));

    // The call that was queued is sent next, and from then on a cancellation is charged.
    run_until_it_waits(&mut streams[0]).await;
    drop(streams);
    assert_eq!(provider.requests().len(), 2);
    assert!(outer.spent() > 64_000.0 && inner.spent() == outer.spent(), "{outer:?} {inner:?}");
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_is_cancelled_during_its_delay_costs_nothing() {
    for (millis, is_charged) in [(9000, false), (10_500, true)] {
        let budget = Budget::tokens(1000);
        let turn =
            agent_of(budget.wrap(RetriesOnce(slow()))).stream(limited_to(100, "hi")).finish();
        tokio::time::timeout(Duration::from_millis(millis), turn).await.unwrap_err();
        assert_eq!(budget.spent() > 0.0, is_charged);
        assert_eq!(budget.remaining(), 1000.0 - budget.spent());
    }
}
