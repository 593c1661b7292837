use agentkit_core::testing::{RecordingProvider, ReplayProvider};

use crate::support::*;

fn agent(provider: impl Provider) -> Agent {
    Agent::builder().provider(provider).tool(Counter::default().tool("a")).build().unwrap()
}

#[tokio::test]
async fn a_recording_replays_the_same_events_and_errors_in_any_order() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("calls.jsonl");
    let limited = Error::new(ErrorKind::RateLimited, "slow down").with_status(429);
    let real =
        script([call("a"), Say::text("all done").usage(Usage::new(3, 4)), Say::error(limited)]);
    let recording = agent(RecordingProvider::create(real, &path).unwrap());
    let live = events(recording.stream("first")).await;
    recording.stream("second").finish().await.unwrap_err();

    let replaying = agent(ReplayProvider::open(&path).unwrap());
    let words = "request.messages[0].content[0].text is \"other\", but was recorded as \"first\"";
    fails(replaying.stream("other").finish().await, ErrorKind::Config, words);
    assert_eq!(
        fails(replaying.stream("second").finish().await, ErrorKind::RateLimited, "slow down")
            .status(),
        Some(429)
    );
    assert_eq!(json!(events(replaying.stream("first")).await), json!(live));
    fails(replaying.stream("first").finish().await, ErrorKind::Config, "no call left");

    let text = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, &text[..text.len() - 9]).unwrap();
    fails(ReplayProvider::open(&path), ErrorKind::Config, "line 4");
    fails(ReplayProvider::open(folder.path().join("missing")), ErrorKind::Config, "missing");
}

#[tokio::test]
async fn a_recording_of_the_first_release_still_replays() {
    let replay = ReplayProvider::open("tests/core/fixtures/recording.jsonl").unwrap();
    let turn =
        Agent::builder().provider(replay).build().unwrap().stream("hi").finish().await.unwrap();
    assert_eq!((turn.text.as_str(), turn.usage.total_tokens), ("Hello", Some(7)));
}
