//! The limiter and the fallback, on Tokio's paused clock.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use crate::support::*;

/// The seconds at which the requests of `runs` concurrent turns start, each on its own agent.
async fn starts(
    limiter: Limiter,
    runs: usize,
    reply: impl Fn(usize) -> Say + Send + Sync + 'static,
) -> Vec<u64> {
    let (begin, times) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let log = times.clone();
    let provider = ScriptedProvider::from_fn(move |_| {
        let mut log = log.lock().unwrap();
        log.push(begin.elapsed().as_secs());
        reply(log.len())
    });
    let agent = || {
        Agent::builder()
            .provider(limiter.wrap(provider.clone()))
            .options(QueryOptions::new().max_tokens(400))
    };
    futures::future::join_all((0..runs).map(|_| agent().build().unwrap().stream("hi").finish()))
        .await;
    times.lock().unwrap().clone()
}

fn slow(_: usize) -> Say {
    Say::text("ok").delay(Duration::from_secs(10))
}

#[tokio::test(start_paused = true)]
async fn concurrency_and_requests_per_minute_hold() {
    assert_eq!(starts(Limiter::new().concurrency(2), 5, slow).await, [0, 0, 10, 10, 20]);
    assert_eq!(starts(Limiter::new().requests_per_minute(2), 5, slow).await, [0, 0, 60, 60, 120]);
    let impatient = Limiter::new().requests_per_minute(1).max_wait(Duration::from_secs(90));
    assert_eq!(starts(impatient, 5, slow).await, [0, 60]);
    let stopped =
        Agent::builder().provider(Limiter::new().concurrency(0).wrap(echo())).build().unwrap();
    fails(stopped.stream("hi").finish().await, ErrorKind::Config, "limit is 0");
}

#[tokio::test(start_paused = true)]
async fn tokens_count_at_their_worst_until_they_are_reported() {
    let limiter = |tokens| Limiter::new().tokens_per_minute(tokens);
    assert_eq!(starts(limiter(1000), 4, slow).await, [0, 0, 60, 60]);
    assert_eq!(
        starts(limiter(1000), 4, |n| slow(n).usage(Usage::new(10, 2))).await,
        [0, 0, 10, 10]
    );
    assert_eq!(starts(limiter(100), 2, slow).await, [0, 60]);
}

#[tokio::test(start_paused = true)]
async fn one_429_pauses_every_run() {
    for (asked, pause) in [(30, 30), (86_400, 120)] {
        let limited = move |n| match n {
            1 => Say::error(
                Error::new(ErrorKind::RateLimited, "").with_retry_after(Duration::from_secs(asked)),
            ),
            _ => Say::text("ok"),
        };
        assert_eq!(starts(Limiter::new(), 3, limited).await, [0, pause, pause]);
    }
}

#[tokio::test]
async fn a_fallback_moves_on_for_the_chosen_kinds_and_not_behind_the_readers_back() {
    let failing =
        |kind, text: &str| script([Say::text(text).then_fail(Error::new(kind, "failed"))]);
    let run = async |chain: Fallback| {
        let agent = Agent::builder().provider(chain.or(echo(), "spare")).build().unwrap();
        let mut stream = agent.stream("hi");
        let mut discard = None;
        while let Some(Ok(event)) = stream.next().await {
            discard = discard.or(json!(event)["discard_partial"].as_bool());
        }
        let models = |turn: TurnSummary| {
            turn.ledger
                .iter()
                .map(|row| format!("{} {}", row.model, row.partial))
                .collect::<Vec<_>>()
                .join(", ")
        };
        (discard, stream.finish().await.map(models).map_err(|error| error.kind()))
    };
    use ErrorKind::{Auth, Overloaded};
    assert_eq!(
        run(Fallback::new(failing(Overloaded, ""))).await,
        (Some(false), Ok("spare false".into()))
    );
    assert_eq!(run(Fallback::new(failing(Auth, ""))).await, (None, Err(Auth)));
    assert_eq!(
        run(Fallback::new(failing(Auth, "")).on([Auth])).await,
        (Some(false), Ok("spare false".into()))
    );
    assert_eq!(run(Fallback::new(failing(Overloaded, "half"))).await, (None, Err(Overloaded)));
    let daring = Fallback::new(failing(Overloaded, "half")).retry_partial_replies(true);
    assert_eq!(run(daring).await, (Some(true), Ok("scripted true, spare false".into())));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_stream_that_no_one_polls_holds_up_no_one() {
    let agent = Agent::builder()
        .provider(Limiter::new().requests_per_minute(1).wrap(echo()))
        .build()
        .unwrap();
    let begin = Instant::now();
    agent.stream("first").finish().await.unwrap();
    let mut stalled = agent.stream("second");
    until(&mut stalled, "message_start").await;
    tokio::time::timeout(Duration::from_secs(1), stalled.next()).await.unwrap_err();
    agent.stream("third").finish().await.unwrap();
    assert_eq!(begin.elapsed().as_secs(), 120);
}
