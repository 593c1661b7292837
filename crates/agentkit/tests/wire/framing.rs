//! Server-sent events read the same however they are framed and split, and the same as an
//! independent client reads them.

use std::sync::{Arc, Mutex};

use agentkit::{ErrorKind, Value};
use agentkit_mock::{End, Mock, Protocol, Reply};
use futures::StreamExt;
use reqwest_eventsource::{Event, EventSource};

use crate::rig::{Rig, drain, says, shown, soon};

on_each_protocol!(
    a_split_at_any_byte_changes_nothing,
    a_leading_byte_order_mark_is_skipped,
    any_framing_reads_as_another_client_reads_it,
    an_event_of_megabytes_arrives_whole,
    the_last_event_needs_no_blank_line,
    a_body_that_ends_within_an_event_is_incomplete,
);

const TEXT: &str = "日本語🙂 é";

/// The body of `reply` on this protocol.
pub async fn body_of(protocol: Protocol, reply: Reply) -> String {
    let body = Arc::new(Mutex::new(String::new()));
    let copy = Arc::clone(&body);
    let reply = reply.edit(move |events| *copy.lock().unwrap() = events.concat());
    Rig::new(protocol, [reply, says("Done.")]).succeeds().await;
    body.lock().unwrap().clone()
}

async fn a_split_at_any_byte_changes_nothing(protocol: Protocol) {
    // CRLF gives the reader one more thing to keep across a split.
    let body = body_of(protocol, says(TEXT)).await.replace('\n', "\r\n");
    let whole = Reply::raw(200, body.clone());
    let first = body.find("日本語").unwrap();
    let around_text = first.saturating_sub(150)..first + 150;
    let mut replies: Vec<_> = around_text.map(|at| whole.clone().split_at([at])).collect();
    replies.push(whole.split_at(0..body.len()));

    let rig = Rig::new(protocol, replies.clone());
    let agent = rig.agent();
    for _ in replies {
        let (events, turn) = drain(agent.stream("Go")).await;
        assert_eq!((shown(&events).as_str(), turn.unwrap().text.as_str()), (TEXT, TEXT));
    }
}

async fn a_leading_byte_order_mark_is_skipped(protocol: Protocol) {
    let reply = says(TEXT).edit(move |events| {
        // Chat's first chunk says nothing, so its loss would not show.
        events.drain(..usize::from(protocol == Protocol::Chat));
        events[0].insert(0, '\u{feff}');
    });
    for reply in [reply.clone(), reply.split_at([1, 2, 3])] {
        assert_eq!(Rig::new(protocol, [reply]).succeeds().await.text, TEXT);
    }
}

/// The same events with other line ends, comments, unused fields, and data over several lines.
fn reframe(body: &str, random: &mut fastrand::Rng) -> String {
    let newline = random.choice(["\n", "\r\n", "\r"]).unwrap();
    let mut lines = Vec::new();
    for line in body.lines() {
        if random.u8(..4) == 0 {
            let noise = [": keep-alive", ":", ":data: {}", "id: 7", "retry: 100", "other: field"];
            lines.push(random.choice(noise).unwrap().to_owned());
        }
        let space = if random.bool() { " " } else { "" };
        match line.split_once(": ") {
            Some(("data", data)) if data.starts_with('{') && random.bool() => {
                let pretty = format!("{:#}", serde_json::from_str::<Value>(data).unwrap());
                lines.extend(pretty.lines().map(|part| format!("data:{space}{part}")));
            }
            Some((field, value)) => lines.push(format!("{field}:{space}{value}")),
            None => lines.extend(vec![String::new(); random.usize(1..3)]),
        }
    }
    lines.join(newline) + newline + ": end\n"
}

/// The text deltas that reqwest-eventsource finds in the server's next reply.
async fn read_independently(client: &eventsource_reqwest::Client, mock: &Mock) -> Vec<String> {
    let request = client.post(mock.url() + "/v1/responses");
    let mut source =
        EventSource::new(request.body(r#"{"model":"m","input":"Go","stream":true}"#)).unwrap();
    let mut deltas = Vec::new();
    while let Some(Ok(event)) = soon(source.next()).await {
        let Event::Message(message) = event else { continue };
        let data: Value = serde_json::from_str(&message.data).unwrap_or_default();
        let places =
            [&data["delta"]["text"], &data["delta"], &data["choices"][0]["delta"]["content"]];
        deltas.extend(places.into_iter().find_map(Value::as_str).map(str::to_owned));
    }
    deltas.retain(|delta| !delta.is_empty());
    deltas
}

async fn any_framing_reads_as_another_client_reads_it(protocol: Protocol) {
    const AWKWARD: &str = "data: a\n\n : b\r\n \u{2028} \u{feff}c\0 🙂";
    let body = body_of(protocol, says(AWKWARD)).await;
    let rig = Rig::new(protocol, []);
    let agent = rig.agent();
    let client = eventsource_reqwest::Client::builder().no_proxy().build().unwrap();
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let body = reframe(&body, &mut random);
        let splits: Vec<_> = (0..40).map(|_| random.usize(..body.len())).collect();
        rig.mock.push(vec![Reply::raw(200, body).split_at(splits); 2]);

        let (events, turn) = drain(agent.stream("Go")).await;
        assert_eq!(turn.unwrap().text, AWKWARD, "seed {seed}");
        let ours = events.chunks(1).map(shown).filter(|delta| !delta.is_empty());
        assert_eq!(
            ours.collect::<Vec<_>>(),
            read_independently(&client, &rig.mock).await,
            "seed {seed}"
        );
    }
}

async fn an_event_of_megabytes_arrives_whole(protocol: Protocol) {
    let text = "語".repeat(700_000);
    let body = body_of(protocol, says("§")).await.replace('§', &text);
    let splits = (0..body.len()).step_by(16 * 1024);
    let rig = Rig::new(protocol, [Reply::raw(200, body).split_at(splits)]);
    assert!(rig.succeeds().await.text == text);
}

async fn the_last_event_needs_no_blank_line(protocol: Protocol) {
    let body = body_of(protocol, says(TEXT)).await;
    // Chat Completions is also whole without its `[DONE]`, and then the last event has the usage.
    let last = body.trim_end().trim_end_matches("data: [DONE]").trim_end();
    let usage = Rig::new(protocol, [Reply::raw(200, body.clone())]).succeeds().await.usage;
    for whole in [body.trim_end(), last] {
        for ending in ["", "\n", "\r\n", "\r"] {
            let rig = Rig::new(protocol, [Reply::raw(200, format!("{whole}{ending}"))]);
            let turn = rig.succeeds().await;
            assert_eq!((turn.text.as_str(), turn.usage), (TEXT, usage));
        }
    }
}

async fn a_body_that_ends_within_an_event_is_incomplete(protocol: Protocol) {
    let body = body_of(protocol, says(TEXT)).await;
    let text = body.find("日本語").unwrap();
    let end_of_event = text + body[text..].find("\n\n").unwrap();
    // Each of these ends, inside a character too, comes before the reply's last event.
    let mut cuts: Vec<_> = (text - 3..=end_of_event + 12).map(|at| (at, End::Clean)).collect();
    if protocol != Protocol::Chat {
        let whole = body.trim_end().len();
        cuts.extend([(whole - 1, End::Clean), (whole, End::Cut)]);
    }
    let reply = |&(at, end): &(usize, End)| Reply::raw(200, &body.as_bytes()[..at]).end(end);
    let rig = Rig::new(protocol, cuts.iter().map(reply)).http(|http| http.max_retries(0));
    let agent = rig.agent();
    for cut in cuts {
        let error = drain(agent.stream("Go")).await.1.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Transport, "{cut:?}: {error}");
    }
}
