//! What is tried again, when, and what the reader is told.

use std::time::{Duration, SystemTime};

use agentkit::http::HttpOptions;
use agentkit::{ErrorKind, Event, EventStream, Fallback};
use agentkit_mock::{End, Fault, Mock, Protocol, Reply};

use crate::rig::{Rig, drain, echoes, says, shown, soon};

on_each_protocol!(
    passing_failures_are_retried_with_the_same_request,
    lasting_failures_are_not_retried,
    a_silent_attempt_is_retried,
    retries_back_off_and_run_out,
    a_wrong_address_fails_after_two_retries,
    retry_after_is_waited_out,
    each_form_of_retry_after_is_read,
    a_delay_of_a_day_fails_at_once_and_is_reported,
    cancelling_ends_a_wait_at_once,
    a_broken_reply_is_retried_only_on_request_and_never_joined,
);

async fn passing_failures_are_retried_with_the_same_request(protocol: Protocol) {
    let statuses = [408, 409, 500, 502, 504].map(|status| Reply::raw(status, "Try later"));
    let others = [
        Reply::error(Fault::RateLimited),
        Reply::error(Fault::Overloaded),
        Reply::raw(400, "{}").header("x-should-retry", "true"),
        Reply::hang_up(),
        Reply::new().take(0).end(End::Error(Fault::Overloaded)),
        Reply::new().take(1).end(End::Error(Fault::Server)),
        Reply::new().take(1).end(End::Cut),
        Reply::new().take(1),
    ];
    for failure in statuses.into_iter().chain(others) {
        let rig = Rig::new(protocol, [echoes("once"), failure, says("Fine.")]);
        let (events, turn) = drain(rig.agent().stream("Go")).await;
        assert_eq!((turn.unwrap().text.as_str(), shown(&events).as_str()), ("Fine.", "Fine."));
        assert_eq!(delays(&events).len(), 1);
        assert_eq!(rig.mock.requests()[1].body, rig.mock.last().body);
        assert_eq!(rig.runs().len(), 1);
    }
}

async fn lasting_failures_are_not_retried(protocol: Protocol) {
    let faults = [Fault::Auth, Fault::Quota, Fault::Overflow].map(Reply::error);
    let others = [
        Reply::raw(400, "{}"),
        Reply::raw(404, ""),
        Reply::error(Fault::Server).header("x-should-retry", "false"),
        Reply::new().take(1).end(End::Error(Fault::Quota)),
    ];
    for failure in faults.into_iter().chain(others) {
        let rig = Rig::new(protocol, [failure]);
        let error = rig.fails().await;
        assert_eq!((rig.request_count(), error.is_retryable()), (1, false), "{error}");
    }
}

async fn a_silent_attempt_is_retried(protocol: Protocol) {
    let rig = Rig::on(protocol, Mock::answer(|_| says("Fine.")));
    let rig = rig.http(|http| http.idle_timeout(Duration::from_secs(1)));
    rig.mock.push([Reply::new().take(1).end(End::Stall)]);
    assert_eq!(rig.succeeds().await.text, "Fine.");
}

fn delays(events: &[Event]) -> Vec<Duration> {
    let delays = events.iter().filter_map(|event| match event {
        Event::Retry { delay, .. } => Some(*delay),
        _ => None,
    });
    delays.collect()
}

async fn retries_back_off_and_run_out(protocol: Protocol) {
    let broken = || Rig::on(protocol, Mock::answer(|_| Reply::error(Fault::Server)));
    let rig = broken();
    let error = rig.fails().await;
    assert_eq!((rig.request_count(), error.status()), (13, Some(500)));
    assert_eq!(error.request_id(), Some("req_12"));

    let rig = broken().http(|http| http.max_retries(7));
    let delays = delays(&drain(rig.agent().stream("Go")).await.0);
    let full = [1, 2, 4, 8, 16, 16, 16].map(Duration::from_millis);
    assert_eq!(delays.len(), full.len());
    assert!(delays.iter().zip(full).all(|(delay, full)| (full * 3 / 4..=full).contains(delay)));
    assert_ne!(delays, full, "there is no jitter");
}

async fn a_wrong_address_fails_after_two_retries(protocol: Protocol) {
    // A socket that is bound and does not listen keeps its port, and refuses every connection.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let mut rig = Rig::new(protocol, []);
    rig.backend.url = format!("https://{}", closed.local_addr().unwrap());
    let (events, turn) = drain(rig.agent().stream("Go")).await;
    assert_eq!((turn.unwrap_err().kind(), delays(&events).len()), (ErrorKind::Transport, 2));
}

/// The time that a call with the default options waits for a server that gives these replies, and
/// then the last one for ever.
async fn patience_with(mut replies: Vec<Reply>) -> Duration {
    let last = replies.pop().unwrap();
    let rig = Rig::on(Protocol::Claude, Mock::answer(move |_| last.clone()));
    let rig = rig.http(|_| HttpOptions::new());
    rig.mock.push(replies);
    let (mut stream, mut waited) = (rig.agent().stream("Go"), Duration::ZERO);
    while let Ok(event) = soon(stream.next()).await.unwrap() {
        if let Event::Retry { delay, .. } = event {
            waited += delay;
            tokio::time::pause();
            tokio::time::advance(delay).await;
            tokio::time::resume();
        }
    }
    waited
}

#[tokio::test]
async fn a_busy_server_is_not_waited_out_while_another_can_take_over() {
    let busy = || {
        let rig = Rig::on(Protocol::Claude, Mock::answer(|_| Reply::error(Fault::Overloaded)));
        rig.http(|_| HttpOptions::new().first_retry_delay(Duration::from_millis(1)))
    };
    let [first, second, last] = [busy(), busy(), busy()];
    let chain = Fallback::new(first.backend.provider()).or(second.backend.provider(), "claude-a");
    let agent =
        first.builder().provider(chain.or(last.backend.provider(), "claude-b")).build().unwrap();
    assert_eq!(drain(agent.stream("Go")).await.1.unwrap_err().kind(), ErrorKind::Overloaded);
    assert_eq!([first, second, last].map(|rig| rig.request_count()), [3, 3, 13]);
}

#[tokio::test]
async fn by_default_a_busy_server_is_waited_out_for_about_a_minute() {
    let overloaded = Reply::error(Fault::Overloaded);
    let limited = |seconds| Reply::error(Fault::RateLimited).header("retry-after", seconds);
    for replies in [
        vec![overloaded.clone()],
        vec![limited("1")],
        vec![limited("25")],
        [vec![overloaded.clone(); 3], vec![Reply::hang_up(), overloaded]].concat(),
    ] {
        let waited = patience_with(replies).await;
        assert!((50..=75).contains(&waited.as_secs()), "{waited:?}");
    }
    assert!(patience_with(vec![Reply::hang_up()]).await <= Duration::from_millis(1500));
}

async fn retry_after_is_waited_out(protocol: Protocol) {
    let limited = Reply::error(Fault::RateLimited).header("retry-after", "1");
    let rig = Rig::new(protocol, [limited, says("Fine.")]);
    rig.succeeds().await;
    assert!(rig.mock.last().time - rig.mock.requests()[0].time >= Duration::from_secs(1));
}

async fn next_delay(stream: &mut EventStream) -> Duration {
    loop {
        if let Event::Retry { delay, .. } = soon(stream.next()).await.unwrap().unwrap() {
            return delay;
        }
    }
}

async fn each_form_of_retry_after_is_read(protocol: Protocol) {
    let in_a_minute = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(60));
    let backoff = 0..=1;
    for (headers, millis) in [
        (vec![("retry-after", in_a_minute.as_str())], 30_000..=60_000),
        (vec![("retry-after", "2")], 2000..=2000),
        (vec![("retry-after", "1.5")], 1500..=1500),
        (vec![("retry-after", "9"), ("retry-after-ms", "250")], 250..=250),
        (vec![("retry-after", "9"), ("retry-after-ms", "soon")], 9000..=9000),
        (vec![("retry-after", "Thu, 01 Jan 2015 00:00:00 GMT")], backoff.clone()),
        (vec![("retry-after", "-3")], backoff.clone()),
        (vec![("retry-after", "NaN")], backoff),
    ] {
        let limited = Reply::error(Fault::RateLimited);
        let reply = headers.iter().fold(limited, |reply, (name, value)| reply.header(name, *value));
        let rig = Rig::new(protocol, [reply]);
        let delay = next_delay(&mut rig.agent().stream("Go")).await;
        assert!(millis.contains(&delay.as_millis()), "{headers:?} gave {delay:?}");
    }
}

async fn a_delay_of_a_day_fails_at_once_and_is_reported(protocol: Protocol) {
    let day = Duration::from_secs(86_400);
    let limited = |seconds: &str| Reply::error(Fault::RateLimited).header("retry-after", seconds);
    let rig = Rig::new(protocol, [limited("86400"), limited("99999999999999999999999")]);
    let error = rig.fails().await;
    assert_eq!((error.kind(), error.retry_after()), (ErrorKind::RateLimited, Some(day)));
    assert!(rig.fails().await.retry_after() > Some(day));
}

async fn cancelling_ends_a_wait_at_once(protocol: Protocol) {
    let rig = Rig::new(protocol, [Reply::error(Fault::RateLimited).header("retry-after", "100")]);
    let mut stream = rig.agent().stream("Go");
    next_delay(&mut stream).await;
    let handle = stream.cancel_handle();
    let (outcome, ()) = tokio::join!(soon(stream.finish()), async {
        tokio::time::sleep(Duration::from_millis(20)).await;
        handle.cancel();
    });
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
}

async fn a_broken_reply_is_retried_only_on_request_and_never_joined(protocol: Protocol) {
    for end in [End::Cut, End::Clean, End::Error(Fault::Overloaded)] {
        let broken =
            says("Wrong start").call_text("echo", r#"{"text":"half of a call, and its end"}"#);
        let replies = [broken.until("half").end(end), says("Right answer")];
        let rig = Rig::new(protocol, replies.clone());
        rig.fails().await;
        assert_eq!(rig.request_count(), 1);

        let rig = Rig::new(protocol, replies).http(|http| http.retry_partial_replies(true));
        let (events, turn) = drain(rig.agent().stream("Go")).await;
        assert_eq!(shown(&events), "Right answer");
        let reply = turn.unwrap().messages.last().cloned().unwrap();
        assert_eq!((reply.content.len(), reply.text().as_str()), (1, "Right answer"));
        assert!(rig.runs().is_empty());
    }
}
