//! Messages that reach a turn while it runs.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn steering_comes_before_the_next_call_and_the_queue_at_the_end() {
    let provider = script([
        call("a"),
        Say::text("one"),
        Say::text("two"),
        Say::text("three"),
        Say::text("four"),
    ]);
    let session =
        builder(&provider).tool(Counter::default().tool("a")).build().unwrap().default_session();
    let mut stream = session.stream("go");
    let handle = stream.handle();
    until(&mut stream, "tool_use").await;
    handle.queue("q1").unwrap();
    handle.steer("s1").unwrap();
    handle.queue("q2").unwrap();
    assert_eq!(
        json!(until(&mut stream, "input").await),
        json!({"type": "input", "turn_id": 1, "message": {"role": "user", "content": [{"type": "text", "text": "s1"}]}, "source": "user"})
    );
    until(&mut stream, "text_delta").await;
    handle.steer("s2").unwrap();
    let turn = stream.finish().await.unwrap();
    assert_eq!(
        texts(&turn.messages),
        ["go", "", "", "s1", "one", "s2", "two", "q1", "three", "q2", "four"]
    );
    assert_eq!(turn.messages.iter().filter(|message| message.is_steered()).count(), 4);
    assert_eq!((turn.text.as_str(), session.history().await.unwrap()), ("four", turn.messages));
    assert!(handle.unsent().is_empty());
}

#[tokio::test]
async fn a_full_or_closed_inbox_and_a_bad_message_are_errors() {
    let agent = builder(&echo()).build().unwrap();
    let mut stream = agent.stream("go");
    let handle = stream.handle();
    fails(handle.steer(" "), ErrorKind::InvalidRequest, "empty");
    (0..64).for_each(|n| handle.steer(n.to_string()).unwrap());
    fails(handle.queue("65"), ErrorKind::LimitExceeded, "64 messages");
    until(&mut stream, "message_stop").await;
    fails(handle.steer("late"), ErrorKind::InvalidRequest, "has ended");
    assert_eq!(stream.finish().await.unwrap().messages.len(), 66);

    let dropped = agent.stream("go").handle();
    fails(dropped.steer("late"), ErrorKind::InvalidRequest, "has ended");
}

#[tokio::test]
async fn a_turn_that_cannot_go_on_keeps_its_answer_and_returns_the_message() {
    for (reply, max_turns) in
        [(Say::text("last"), 1), (Say::text("last").stop_reason(StopReason::REFUSAL), 9)]
    {
        let agent = builder(&script([reply])).options(QueryOptions::new().max_turns(max_turns));
        let stream = agent.build().unwrap().stream("go");
        let handle = stream.handle();
        handle.queue("more").unwrap();
        assert_eq!(stream.finish_partial().await.unwrap().text, "last");
        assert_eq!(handle.unsent(), [Message::user("more")]);
    }
}

/// Sends messages at random moments of turns that end in every way, on a store that is slow or fails.
#[tokio::test(start_paused = true)]
async fn no_message_is_lost_or_doubled_however_the_turn_ends() {
    let (mut delivered, mut returned) = (0, 0);
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let replies = (0..random.usize(..6)).map(|_| match random.u8(..8) {
            0 => call("browser"),
            1 => Say::text("paused").stop_reason(StopReason::PAUSE_TURN),
            2 => call("a").stop_reason(StopReason::MAX_TOKENS),
            3..6 => call("a"),
            _ => Say::text("some words"),
        });
        let provider = script(replies.collect::<Vec<_>>());
        let (resumable, mut faults) = (random.bool(), random.fork());
        let store = FaultyStore::new(move |_| {
            [Fault::None, Fault::Slow, Fault::After, Fault::Before]
                [faults.usize(..if resumable { 4 } else { 2 })]
        });
        let tools = [
            Counter::default().tool("a"),
            FunctionTool::client("browser", "", json!({"type": "object"})),
        ];
        let agent = builder(&provider)
            .tools(tools)
            .session_manager(SessionManager::new(store).resumable(resumable));
        let Ok(session) = agent.build().unwrap().create_session(QueryOptions::new()).await else {
            continue;
        };

        let mut stream = session.stream("go");
        let (handle, mut accepted, mut reported) = (stream.handle(), Vec::new(), Vec::new());
        for n in 0..random.usize(..60) {
            let text = format!("m{n}");
            let sent = match random.u8(..8) {
                0 => handle.steer(&*text).is_ok(),
                1 => handle.queue(&*text).is_ok(),
                _ => false,
            };
            accepted.extend(sent.then_some(text));
            // Giving up on an event now and then lets the drop below come in the middle of a write.
            if let Ok(Some(Ok(Event::Input { message, .. }))) =
                tokio::time::timeout(Duration::from_millis(600), stream.next()).await
            {
                reported.push(message.text());
            }
        }
        if random.bool() {
            handle.cancel();
        }
        drop(stream);

        let pending = session.pending().await.unwrap().map(|turn| turn.messages);
        let stored = texts(&pending.unwrap_or(session.history().await.unwrap()));
        let mut sent: Vec<_> = stored.into_iter().filter(|text| text.starts_with('m')).collect();
        if !resumable && sent.is_empty() {
            // The turn left nothing behind, and the messages that it reported went with its prompt.
            sent.clone_from(&reported);
        }
        assert!(sent.starts_with(&reported), "seed {seed}: {sent:?} {reported:?}");
        (delivered, returned) = (delivered + sent.len(), returned + handle.unsent().len());
        sent.extend(handle.unsent().iter().map(Message::text));
        sent.sort();
        accepted.sort();
        assert_eq!(sent, accepted, "seed {seed}");
    }
    assert!(delivered > 100 && returned > 100, "{delivered} {returned}");
}
