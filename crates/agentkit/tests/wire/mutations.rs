//! Damaged streams, at random: a turn fails cleanly or succeeds, and the session stays usable.

use agentkit::{ErrorKind, QueryOptions, Value, json};
use agentkit_mock::{Mock, Protocol, Reply};
use fastrand::Rng;

use crate::framing::body_of;
use crate::rig::{Rig, drain, says};

on_each_protocol!(a_damaged_stream_never_panics_hangs_or_half_commits);

/// Replaces one value, at any depth, with one of another type or an extreme one.
fn confuse(value: &mut Value, random: &mut Rng) {
    let children: Vec<&mut Value> = match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    match random.choice(children).filter(|_| random.u8(..5) > 0) {
        Some(child) => confuse(child, random),
        None => {
            let odd =
                json!([null, "", "é", -1, 1.5, 4_000_000_000_u64, u64::MAX, [], {}, [null], true]);
            *value = random.choice(odd.as_array().unwrap()).unwrap().clone();
        }
    }
}

fn damage(body: &str, random: &mut Rng) -> Vec<u8> {
    let mut events: Vec<String> = body.split_inclusive("\n\n").map(str::to_owned).collect();
    for _ in 0..random.u8(1..4) {
        let (here, there) = (random.usize(..events.len()), random.usize(..events.len()));
        match random.u8(..6) {
            0 => drop(events.remove(here)),
            1 => events.swap(here, there),
            2 => events.insert(there, events[here].clone()),
            _ => {
                let (head, data) = events[here].split_once("data: ").unwrap();
                let mut data = serde_json::from_str(data).unwrap_or_default();
                confuse(&mut data, random);
                events[here] = format!("{head}data: {data}\n\n");
            }
        }
    }
    let mut bytes = events.concat().into_bytes();
    if random.u8(..8) == 0 {
        let at = random.usize(..bytes.len());
        bytes[at] = random.u8(..);
    }
    bytes
}

async fn a_damaged_stream_never_panics_hangs_or_half_commits(protocol: Protocol) {
    let reply = Reply::new().thinking("A plan.").server_search("cats").text("Two words");
    let body =
        body_of(protocol, reply.call("echo", json!({"text": "é"})).call("echo", json!({}))).await;
    // A damaged signature or id may well be refused when it returns, so no rig judges this server.
    let mock = Mock::answer(|_| says("Done."));
    let mut rig = Rig::new(protocol, []).http(|http| http.max_retries(0));
    rig.backend.url = mock.url();
    let agent = rig.agent();

    let mut failures = 0;
    for seed in 0..400 {
        mock.push([Reply::raw(200, damage(&body, &mut Rng::with_seed(seed)))]);
        let session = agent.create_session(QueryOptions::new()).await.unwrap();
        let (sent, runs) = (mock.requests().len(), rig.runs().len());
        let outcome = drain(session.stream("Go")).await.1;
        let stored = agent.resume_session(session.id()).await.unwrap().history().await.unwrap();
        assert_eq!(
            stored.len(),
            outcome.as_ref().map_or(0, |turn| turn.messages.len()),
            "seed {seed}"
        );
        let requests = mock.requests();
        assert!(requests[sent..].iter().all(|request| request.json.is_object()), "seed {seed}");
        if let (Err(error), 1) = (outcome, requests.len() - sent) {
            failures += 1;
            assert!(
                matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Transport),
                "seed {seed}: {error:?}"
            );
            assert_eq!(rig.runs().len(), runs, "seed {seed}: a tool ran");
        }
    }
    assert!((1..400).contains(&failures), "both outcomes occur");
}
