//! Budget, Limiter, Fallback, and record and replay, around real providers.

use std::{fs, time::Duration};

use agentkit::{
    Agent, Budget, ErrorKind, Event, EventStream, Fallback, Limiter, Provider, QueryOptions, Value,
    json,
    testing::{RecordingProvider, ReplayProvider},
};
use agentkit_mock::{End, Fault, Item, Mock, Protocol, Reply, Usage};

use crate::support::{agent_with_clock, assert_has, provider, quick, say};

fn agent(provider: impl Provider) -> Agent {
    let options = QueryOptions::new().max_tokens(500);
    Agent::builder().provider(provider).options(options).build().unwrap()
}

fn costing_30(text: &str) -> Reply {
    say(text).usage(Usage { input: 20, output: 10, ..Usage::default() })
}

fn broken() -> Reply {
    costing_30("Half a reply").until("Half").end(End::Cut)
}

/// What one broken attempt is charged: all of `max_tokens`, and the input as reported or reserved.
async fn cost_of_a_broken_attempt(protocol: Protocol) -> f64 {
    let (mock, budget) = (Mock::script([broken()]), Budget::tokens(100_000));
    let failed = agent(budget.wrap(provider(protocol, &mock, quick()))).stream("Hi").finish().await;
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::Transport);
    assert!(budget.spent() >= 520.0, "{protocol:?}: {budget:?}");
    budget.spent()
}

#[tokio::test]
async fn a_budget_charges_each_broken_attempt_and_no_http_error() {
    for protocol in Protocol::ALL {
        let each = cost_of_a_broken_attempt(protocol).await;
        let overloaded = Reply::error(Fault::Overloaded);
        let mock = Mock::script([broken(), overloaded, broken(), costing_30("Whole.")]);
        let budget = Budget::tokens(100_000);
        let http = quick().retry_partial_replies(true).max_retries(3);
        let turn = agent(budget.wrap(provider(protocol, &mock, http))).stream("Hi").finish().await;
        assert_eq!(turn.unwrap().text, "Whole.");
        assert_eq!(budget.spent(), 2.0 * each + 30.0, "{protocol:?}");
        assert_eq!(budget.remaining(), 100_000.0 - budget.spent());
    }
}

#[tokio::test]
async fn a_retry_that_the_budget_cannot_pay_is_not_sent() {
    for protocol in Protocol::ALL {
        let cap = 2.0 * cost_of_a_broken_attempt(protocol).await + 400.0;
        let (mock, budget) = (Mock::answer(|_| broken()), Budget::tokens(cap as u64));
        let http = quick().retry_partial_replies(true).max_retries(9);
        let turn = agent(budget.wrap(provider(protocol, &mock, http))).stream("Hi").finish().await;
        assert_eq!(turn.unwrap_err().kind(), ErrorKind::BudgetExceeded);
        assert_eq!((mock.requests().len(), budget.spent()), (2, cap - 400.0), "{protocol:?}");
    }
}

#[tokio::test]
async fn a_429_at_one_provider_holds_back_all_that_share_the_limiter() {
    for protocol in Protocol::ALL {
        let limited = Reply::error(Fault::RateLimited).header("retry-after-ms", "400");
        let (first, second) = (Mock::script([limited, say("A.")]), Mock::script([say("B.")]));
        let limiter = Limiter::new();
        let [one, other] =
            [&first, &second].map(|mock| agent(limiter.wrap(provider(protocol, mock, quick()))));

        let mut events = one.stream("Hi");
        let error = loop {
            if let Event::Retry { error, .. } = events.next().await.unwrap().unwrap() {
                break error;
            }
        };
        assert_eq!((error.kind(), error.status()), (ErrorKind::RateLimited, Some(429)));
        assert_eq!(other.stream("Hi").finish().await.unwrap().text, "B.");
        assert!(second.last().time - first.requests()[0].time >= Duration::from_millis(400));
        assert_eq!(events.finish().await.unwrap().text, "A.");
    }
}

#[tokio::test]
async fn fallback_moves_a_tool_loop_to_another_protocol_and_back() {
    let pairs = Protocol::ALL.into_iter().flat_map(|from| Protocol::ALL.map(|to| (from, to)));
    for (from, to) in pairs.filter(|(from, to)| from != to) {
        let call = |thought| Reply::new().thinking(thought).call("clock", json!({}));
        let down = || Reply::error(Fault::Overloaded);
        let first = Mock::script([call("First thought."), down(), down(), say("Still noon.")]);
        let second = Mock::script([call("Second thought."), say("It is noon.")]);
        let chain = Fallback::new(provider(from, &first, quick().max_retries(0)))
            .or(provider(to, &second, quick()), "spare-model");
        let session = agent_with_clock(chain).create_session(QueryOptions::new()).await.unwrap();

        let turn = session.stream("What time is it?").finish().await.unwrap();
        assert_eq!(turn.text, "It is noon.");
        let answered = turn.ledger.iter().filter(|call| !call.usage.is_zero());
        let answered: Vec<_> = answered.map(|call| (&*call.provider, &*call.model)).collect();
        let spare = (to.backend(), "spare-model");
        assert_eq!(answered, [(from.backend(), "test-model"), spare, spare]);
        assert_eq!(second.last().model(), "spare-model");
        assert_eq!(second.last().results(), ["noon", "noon"]);
        assert!(!second.last().body.contains("First thought."));

        assert_eq!(session.stream("And now?").finish().await.unwrap().text, "Still noon.");
        assert!(first.last().items().contains(&Item::Assistant("It is noon.".into())));
        assert_eq!(first.last().results(), ["noon", "noon"]);
        assert!(!first.last().body.contains("Second thought."));
        first.assert_valid();
        second.assert_valid();
    }
}

#[tokio::test]
async fn fallback_does_not_hide_a_bad_key() {
    let (first, second) = (Mock::script([Reply::error(Fault::Auth)]), Mock::script([]));
    let chain = Fallback::new(provider(Protocol::Claude, &first, quick()))
        .or(provider(Protocol::Chat, &second, quick()), "spare-model");
    assert_eq!(agent(chain).stream("Hi").finish().await.unwrap_err().kind(), ErrorKind::Auth);
    assert_eq!(second.connections(), 0);
}

async fn as_json(mut events: EventStream) -> Vec<Value> {
    let mut all = Vec::new();
    while let Some(event) = events.next().await {
        all.push(serde_json::to_value(event.unwrap()).unwrap());
    }
    all
}

#[tokio::test]
async fn a_recorded_session_replays_event_for_event_without_its_server() {
    async fn converse(provider: impl Provider) -> [Vec<Value>; 2] {
        let session = agent_with_clock(provider).create_session(QueryOptions::new()).await.unwrap();
        [as_json(session.stream("Time?")).await, as_json(session.stream("Sure?")).await]
    }
    for protocol in Protocol::ALL {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("calls.jsonl");
        let call = Reply::new().thinking("Look it up.").call("clock", json!({}));
        let mock = Mock::script([call, say("It is noon."), say("Quite sure.")]);
        let real = provider(protocol, &mock, quick());
        let recorded = converse(RecordingProvider::create(real, &path).unwrap()).await;
        drop(mock);

        assert_has(&json!(recorded).to_string(), "Quite sure.");
        assert!(!fs::read_to_string(&path).unwrap().contains("sk-test-secret"));
        assert_eq!(converse(ReplayProvider::open(&path).unwrap()).await, recorded);

        let changed = agent_with_clock(ReplayProvider::open(&path).unwrap());
        let error = changed.stream("Date?").finish().await.unwrap_err();
        assert_has(error.message(), "record it again");
    }
}

#[tokio::test]
async fn a_budget_charges_nothing_when_no_connection_is_made() {
    // Bound but not listening, so the port is ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let claude = agentkit::Claude::builder().base_url(url).http(quick()).build().unwrap();
    let budget = Budget::tokens(1_000_000);
    let error = agent_with_clock(budget.wrap(claude)).stream("Hi").finish().await.unwrap_err();
    assert_eq!((error.kind(), budget.spent()), (ErrorKind::Transport, 0.0));
}
