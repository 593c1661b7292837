use crate::support::*;

/// Made-up models and prices, in each of the forms that litellm's table has.
const TABLE: &str = r#"{
  "sample_spec": {"mode": "one of: chat, embedding", "input_cost_per_token": 0.0, "output_cost_per_token": 0.0},
  "rules": {"rules": []},
  "embedder": {"mode": "embedding", "input_cost_per_token": 1e-8, "output_cost_per_token": 0.0},
  "unpriced": {"mode": "chat", "max_input_tokens": 8192},
  "by-request": {"input_cost_per_token": 0, "output_cost_per_token": 1e-6, "input_cost_per_request": 0.005},
  "latest": {"alias_of": "tiered"},
  "tiered": {
    "mode": "chat",
    "input_cost_per_token": 2e-6,
    "output_cost_per_token": 1e-5,
    "cache_read_input_token_cost": 1e-7,
    "cache_creation_input_token_cost": 2.5e-6,
    "cache_creation_input_token_cost_above_1hr": 4e-6,
    "cache_creation_input_token_cost_above_12hr": 5e-6,
    "input_cost_per_token_priority": 9e-6,
    "input_cost_per_token_batches": 1e-6,
    "output_cost_per_token_batches": 6e-6,
    "input_cost_per_token_above_200k_tokens": 4e-6,
    "output_cost_per_token_above_200k_tokens": 1.5e-5,
    "cache_creation_input_token_cost_above_1hr_above_200k_tokens": 7e-6,
    "search_context_cost_per_query": {"search_context_size_medium": 0.01}
  },
  "cloud/tiered": {"mode": "responses", "input_cost_per_token": 3e-6, "output_cost_per_token": 2e-5},
  "ranged": {"mode": "chat", "tiered_pricing": [
    {"range": [0, 32000.0], "input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6, "output_cost_per_reasoning_token": 8e-6},
    {"range": [32000.0, 128000.0], "input_cost_per_token": 3e-6, "output_cost_per_token": 4e-6}
  ]}
}"#;

fn used(input: u64, output: u64, more: Value) -> Usage {
    let mut usage = Usage::new(input, output);
    usage.merge(serde_json::from_value(more).unwrap());
    usage
}

fn plain(input: u64, output: u64) -> Usage {
    Usage::new(input, output)
}

fn cached() -> Value {
    json!({
        "cache_read_input_tokens": 500,
        "cache_creation_input_tokens": 400,
        "cache_creation_1h_input_tokens": 100,
        "cache_creation_12h_input_tokens": 50,
    })
}

#[test]
fn each_count_is_priced_at_its_own_rate_and_a_gap_is_unknown() {
    let short = Price::per_million(2.0, 10.0).cache_read(0.25);
    let price =
        short.cache_write_1h(4.0).cache_write_12h(5.0).cache_write_24h(6.0).web_search(0.01);
    // 100 plain, 500 read, 250 short-lived, 100 for an hour, 50 for 12 hours, and 10 of output.
    assert_eq!(price.cost(used(1000, 10, cached())), Some(1700.0 / 1e6));
    let day = json!({"cache_creation_input_tokens": 10, "cache_creation_24h_input_tokens": 10});
    assert_eq!(price.cost(used(10, 0, day)), Some(60.0 / 1e6));
    let batch = used(1000, 100, json!({"batch_requests": 1, "web_search_requests": 2}));
    assert_eq!(price.cost(batch), Some(0.0215));
    assert_eq!(price.batch_factor(0.25).cost(batch), Some(0.02075));
    let hidden_reasoning = used(10, 1, json!({"total_tokens": 20, "reasoning_tokens": 9}));
    assert_eq!(price.cost(hidden_reasoning), Some(120.0 / 1e6));

    assert_eq!(short.cost(used(1000, 10, cached())), None);
    assert_eq!(short.cost(batch), None);
    for half in [json!({"input_tokens": 5}), json!({"output_tokens": 5})] {
        assert_eq!(price.cost(serde_json::from_value(half).unwrap()), None);
    }
    assert_eq!(Price::per_million(f64::NAN, 1.0).cost(plain(1, 1)), None);
}

#[test]
fn a_tier_applies_to_the_whole_call_once_the_prompt_is_over_its_threshold() {
    let flat = |rate| Price::per_million(rate, rate);
    let price = flat(1.0).above(200, flat(3.0)).above(100, flat(9.0)).above(100, flat(2.0));
    let costs = [100, 101, 200, 201].map(|input| price.cost(plain(input, 10)).unwrap());
    assert_eq!(costs, [110.0, 222.0, 420.0, 633.0].map(|millionths| millionths / 1e6));
    let mostly_cached = used(101, 0, json!({"cache_read_input_tokens": 100, "batch_requests": 1}));
    assert_eq!(price.cost(mostly_cached), Some(101.0 / 1e6));

    let crowded = price.above(300, flat(4.0)).above(400, flat(5.0));
    assert_eq!(crowded.cost(plain(1, 1)), None);
    fails(Budget::money(1.0, [("m", crowded)]), ErrorKind::Config, "at most 3 tiers");
}

#[test]
fn the_litellm_table_is_read_in_all_its_forms() {
    let prices = Prices::from_litellm(TABLE).unwrap();
    let models: Vec<_> = prices.clone().into_iter().map(|(model, _)| model).collect();
    assert_eq!(models, ["cloud/tiered", "latest", "ranged", "tiered"]);
    let batch = || json!({"batch_requests": 1});
    let hour = json!({"cache_creation_input_tokens": 1000, "cache_creation_1h_input_tokens": 1000});
    for (model, usage, millionths) in [
        ("tiered", used(1000, 10, cached()), Some(1625.0)),
        ("latest", used(10, 1, json!({"web_search_requests": 3})), Some(30_030.0)),
        ("tiered", used(1000, 100, batch()), Some(1600.0)),
        ("tiered", plain(200_000, 10), Some(400_100.0)),
        ("tiered", used(201_000, 10, hour), Some(807_150.0)),
        // The tier lists no rate for cache reads, so they double as the input does.
        ("tiered", used(300_000, 0, json!({"cache_read_input_tokens": 300_000})), Some(60_000.0)),
        ("tiered", used(300_000, 0, batch()), None),
        ("cloud/tiered", used(10, 1, batch()), None),
        ("cloud/tiered", used(10, 1, json!({"cache_read_input_tokens": 5})), None),
        ("ranged", used(32_000, 30, json!({"reasoning_tokens": 20})), Some(32_180.0)),
        ("ranged", plain(32_001, 10), Some(96_043.0)),
    ] {
        let cost = prices.get(model).unwrap().cost(usage);
        assert_eq!(cost, millionths.map(|cost| cost / 1e6), "{model} {usage:?}");
    }
    let hosted = Prices::from_iter([("tiered", prices.get("cloud/tiered").unwrap())]);
    assert_eq!(prices.of_host("cloud"), hosted);
    let from_windows = format!("\u{feff}{}", TABLE.replace('\n', "\r\n"));
    assert_eq!(Prices::from_litellm(&from_windows).unwrap(), prices);
}

#[test]
fn a_bad_table_is_refused_with_its_cause() {
    for (table, words) in [
        (TABLE[..300].to_owned(), "EOF while parsing"),
        ("[]".into(), "not a JSON object"),
        (r#"{"data": [1]}"#.into(), "no model with `input_cost_per_token`"),
        (TABLE.replace("2e-5", "\"0,00002\""), "`output_cost_per_token` of `cloud/tiered`"),
        (TABLE.replace("2e-5", "-1"), "is -1"),
    ] {
        fails(Prices::from_litellm(&table), ErrorKind::Config, words);
    }
}

#[tokio::test]
async fn a_session_and_a_budget_agree_on_the_cost() {
    let prices = Prices::from_litellm(TABLE).unwrap();
    let budget = Budget::money(10.0, prices.clone()).unwrap();
    let usages = [
        used(1000, 10, cached()),
        plain(150_000, 10),
        plain(150_000, 10),
        plain(250_000, 10),
        used(1000, 100, json!({"batch_requests": 1, "web_search_requests": 1})),
    ];
    let provider = budget.wrap(script(usages.map(|usage| Say::text("ok").usage(usage))));
    let agent = Agent::builder().provider(provider).model("tiered").build().unwrap();
    let session = agent.create_session(QueryOptions::new().max_tokens(100)).await.unwrap();
    for _ in usages {
        session.stream("hi").finish().await.unwrap();
    }
    let turns = session.turns().await.unwrap();
    let cost: Cost = turns.iter().map(|turn| prices.cost(&turn.ledger)).sum();
    assert_eq!((cost.total(), budget.spent()), (Some(1.613_575), 1.613_575));
    assert_eq!(format!("{cost} {cost:.2}"), "1.613575 1.61");
}

#[test]
fn a_ledger_with_gaps_gives_a_lower_bound() {
    let prices = Prices::default().with("known", Price::per_million(1.0, 2.0));
    let row = |model: &str, usage| ModelCall::new("provider", model, usage);
    let mut broken = row("known", plain(100, 1));
    broken.partial = true;
    let gaps = [
        broken,
        row("known", Usage::default()),
        row("known", plain(0, 0)),
        row("new", plain(1, 1)),
    ];
    let mut cost = prices.cost(&[row("known", plain(1000, 100))]);
    cost += prices.cost(&gaps);
    assert_eq!((cost.total(), cost.at_least(), cost.unknown_calls()), (None, 0.001_302, 4));
    assert_eq!(cost.to_string(), "at least 0.001302 (4 calls of unknown cost; no price for `new`)");
}

#[tokio::test]
async fn a_budget_reserves_the_dearest_rates_that_a_call_can_reach() {
    let long = Price::per_million(10.0, 20.0).cache_write_1h(30.0);
    let price = Price::per_million(1.0, 2.0).cache_write_1h(3.0).above(1000, long);
    let charge = async |prompt: String, reply: Say| {
        let budget = Budget::money(1.0, [("scripted", price)]).unwrap();
        let agent = Agent::builder().provider(budget.wrap(script([reply]))).build().unwrap();
        let query = Query::new(prompt).options(QueryOptions::new().max_tokens(100));
        agent.stream(query).finish().await.unwrap();
        (budget.spent() * 1e6).round()
    };
    // A prompt's worst case is its bytes and 200 more tokens.
    assert_eq!(charge("x".repeat(800), Say::text("no usage")).await, 3200.0);
    assert_eq!(charge("x".repeat(801), Say::text("no usage")).await, 32_030.0);
    // Writes for 12 hours have no rate here, so they are charged as those for an hour.
    let usage = used(1000, 10, cached());
    assert_eq!(charge("hi".into(), Say::text("ok").usage(usage)).await, 1383.0);
}

#[tokio::test]
async fn a_budget_charges_a_long_lived_cache_write_with_no_rate_as_vendors_do() {
    for (lifetime, spent) in [("1h", 4.0), ("12h", 5.0)] {
        let mut counts = json!({"cache_creation_input_tokens": 1_000_000});
        counts[format!("cache_creation_{lifetime}_input_tokens")] = json!(1_000_000);
        let model = script([Say::text("ok").usage(used(1_000_000, 0, counts))]);
        let budget = Budget::money(100.0, [("m", Price::per_million(2.0, 10.0))]).unwrap();
        let agent = Agent::builder().provider(budget.wrap(model)).model("m").build().unwrap();
        agent.stream("Hi.").finish().await.unwrap();
        assert_eq!(budget.spent(), spent);
    }
}
