//! Limits on time and size end a call that would otherwise hang or fill the memory.

use std::time::{Duration, Instant};

use agentkit::{ErrorKind, Event};
use agentkit_mock::{End, Fault, Protocol, Reply};

use crate::rig::{PATIENCE, Rig, echoes, finish, says};

on_each_protocol!(
    silence_meets_the_idle_limit,
    silence_meets_an_idle_limit_by_default,
    pings_keep_a_slow_reply_alive,
    endless_pings_meet_the_overall_limit,
    a_slow_reader_is_not_a_silent_server,
    bursts_between_large_chunks_arrive_whole_and_in_order,
    a_whole_reply_does_not_wait_for_the_body_to_end,
    an_endless_line_meets_the_default_event_limit,
    an_endless_event_meets_the_event_limit,
    an_endless_reply_meets_the_reply_limit,
    an_endless_error_body_meets_its_limit,
);

const SHORT: Duration = Duration::from_millis(200);

fn ping(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Claude => "event: ping\ndata: {\"type\": \"ping\"}\n\n",
        _ => ": PROCESSING\n\n",
    }
}

async fn silence_meets_the_idle_limit(protocol: Protocol) {
    let before_headers = says("Late").delay(PATIENCE * 2);
    let after_headers = says("Never").take(0).end(End::Stall);
    let after_text = says("Half a reply").until("Half").end(End::Stall);
    for reply in [before_headers, after_headers, after_text] {
        let rig = Rig::new(protocol, [reply]).http(|http| http.idle_timeout(SHORT).max_retries(0));
        let start = Instant::now();
        assert_eq!(rig.fails().await.kind(), ErrorKind::Timeout);
        assert!(start.elapsed() >= SHORT);
    }
}

async fn silence_meets_an_idle_limit_by_default(protocol: Protocol) {
    let rig = Rig::new(protocol, [says("Half a reply").until("Half").end(End::Stall)]);
    let mut stream = rig.agent().stream("Go");
    while !matches!(stream.next().await.unwrap().unwrap(), Event::TextDelta { .. }) {}
    tokio::time::pause();
    let outcome = tokio::time::timeout(Duration::from_secs(601), stream.finish()).await;
    assert_eq!(outcome.expect("it hangs").unwrap_err().kind(), ErrorKind::Timeout);
}

async fn pings_keep_a_slow_reply_alive(protocol: Protocol) {
    let reply = says("At last").pace(Duration::from_millis(50)).edit(move |events| {
        let answer = events.split_off(1).concat();
        events.extend(vec![ping(protocol).to_owned(); 45]);
        events.push(answer);
    });
    let rig = Rig::new(protocol, [reply]).http(|http| http.idle_timeout(Duration::from_secs(2)));
    assert_eq!(rig.succeeds().await.text, "At last");
}

async fn endless_pings_meet_the_overall_limit(protocol: Protocol) {
    for interval in [Duration::from_millis(20), Duration::from_micros(50)] {
        let reply = Reply::new().take(1).end(End::Repeat(ping(protocol).as_bytes(), interval));
        let rig = Rig::new(protocol, [reply]).http(|http| http.call_timeout(SHORT));
        assert_eq!(rig.fails().await.kind(), ErrorKind::Timeout);
    }
}

async fn a_slow_reader_is_not_a_silent_server(protocol: Protocol) {
    let idle = Duration::from_secs(2);
    let reply = says("One two three").pace(Duration::from_millis(5));
    let rig = Rig::new(protocol, [reply]).http(|http| http.idle_timeout(idle));
    let mut stream = rig.agent().stream("Go");
    while !matches!(stream.next().await.unwrap().unwrap(), Event::TextDelta { .. }) {}
    tokio::time::pause();
    tokio::time::advance(idle * 2).await;
    tokio::time::resume();
    assert_eq!(finish(stream).await.text, "One two three");
}

async fn bursts_between_large_chunks_arrive_whole_and_in_order(protocol: Protocol) {
    let text = (0..3000).map(|word| word.to_string()).collect::<Vec<_>>().join(" ");
    // Each burst fills a batch, and the large chunk after it returns the reader to direct reading.
    let offsets = (0..250_000).step_by(97).filter(|at| at % 40_000 < 30_000);
    let rig = Rig::new(protocol, [says(&text).split_at(offsets)]);
    let (mut stream, mut seen) = (rig.agent().stream("Go"), String::new());
    while let Some(event) = stream.next().await {
        if let Event::TextDelta { text, .. } = event.unwrap() {
            seen += &text;
        }
    }
    assert_eq!((&seen, &finish(stream).await.text), (&text, &text));
}

async fn a_whole_reply_does_not_wait_for_the_body_to_end(protocol: Protocol) {
    for end in [End::Stall, End::Cut] {
        let rig = Rig::new(protocol, [echoes("a").end(end), says("Whole").end(end)]);
        assert_eq!(rig.succeeds().await.text, "Whole");
    }
}

static FILLER: [u8; 1 << 16] = [b'x'; 1 << 16];

async fn an_endless_line_meets_the_default_event_limit(protocol: Protocol) {
    let reply = Reply::raw(200, "data: ").end(End::Repeat(&FILLER, Duration::ZERO));
    let rig = Rig::new(protocol, [reply]);
    assert_eq!(rig.fails().await.kind(), ErrorKind::LimitExceeded);
}

async fn an_endless_event_meets_the_event_limit(protocol: Protocol) {
    for line in [&b"data: xxxxxxxxxxxxxxxx\n"[..], b"data: xxxxxxxxxxxxxxxx\r\n", b"data:\r"] {
        let reply = Reply::raw(200, "").end(End::Repeat(line, Duration::ZERO));
        let rig = Rig::new(protocol, [reply]).http(|http| http.max_event_bytes(10_000));
        assert_eq!(rig.fails().await.kind(), ErrorKind::LimitExceeded);
    }
}

async fn an_endless_reply_meets_the_reply_limit(protocol: Protocol) {
    let word = "x".repeat(999) + " ";
    let long = word.repeat(101);
    let limited = |reply| Rig::new(protocol, [reply]).http(|http| http.max_reply_bytes(100_000));
    for reply in [says(&long), Reply::new().thinking(&long), Reply::new().call_text("echo", &long)]
    {
        assert_eq!(limited(reply).fails().await.kind(), ErrorKind::LimitExceeded);
    }
    assert_eq!(limited(says(&word.repeat(99))).succeeds().await.text.len(), 99_000);
}

async fn an_endless_error_body_meets_its_limit(protocol: Protocol) {
    let reply = Reply::error(Fault::Auth).end(End::Repeat(&FILLER, Duration::ZERO));
    let error = Rig::new(protocol, [reply]).fails().await;
    assert_eq!((error.kind(), error.status()), (ErrorKind::LimitExceeded, Some(401)));
    assert!(error.to_string().len() < 10_000);
}
