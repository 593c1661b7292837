//! A conversation far longer than the context window keeps working, and keeps the cache warm.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use agentkit::{
    AgentBuilder, Compaction, ErrorKind, FunctionTool, Query, QueryOptions, TokenTruncator, json,
};
use agentkit_mock::{Fault, Item, Mock, Options, Protocol, Reply};

use crate::rig::{Rig, finish, no_input, open, says};

on_each_protocol!(
    a_thousand_steps_fit_by_truncation,
    a_thousand_steps_fit_by_compaction,
    a_cleared_result_is_recalled_in_valid_requests,
    an_unknown_window_is_learnt_from_overflows,
    a_result_larger_than_the_window_is_shortened,
    an_overflow_that_shrinking_cannot_cure_is_an_error,
);

const WINDOW: u64 = 8000;
const TASK: &str = "Count the sheep.";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Policy {
    Truncate,
    Compact,
}

/// A model that calls `work` so many times, and summarises whenever it is offered no tools.
fn rig(protocol: Protocol, steps: usize) -> Rig {
    let done = AtomicUsize::new(0);
    let mock = Options::default().context_limit(WINDOW).answer(move |request| {
        if request.tools().is_empty() {
            return says("Many sheep were counted.");
        }
        match done.fetch_add(1, SeqCst) {
            step if step < steps => {
                Reply::new().thinking("Next.").call("work", json!({"step": step}))
            }
            _ => says("Done."),
        }
    });
    Rig::on(protocol, mock)
}

fn agent(rig: &Rig, policy: Policy, result_bytes: usize) -> AgentBuilder {
    let work = FunctionTool::raw("work", "Works.", no_input(), move |input, _| async move {
        Ok(format!("{}: {}", input["step"], "baa ".repeat(result_bytes / 4)))
    });
    let options = QueryOptions::new().max_turns(2000).max_tokens(500);
    match policy {
        Policy::Truncate => rig.builder().options(options.context_truncator(TokenTruncator::new())),
        Policy::Compact => rig.builder().options(options).compaction(Compaction::new()),
    }
    .tool(work)
}

async fn a_thousand_steps(protocol: Protocol, policy: Policy) {
    let mut rig = rig(protocol, 1000);
    rig.backend.window = Some(WINDOW);
    let session = open(agent(&rig, policy, 100)).await;
    let turn = finish(session.stream(TASK)).await;
    assert_eq!((turn.text.as_str(), rig.mock.overflows()), ("Done.", 0));
    assert_eq!(session.history().await.unwrap().len(), 2002, "the stored history stays whole");

    let requests = rig.mock.requests();
    let summaries = turn.ledger.iter().filter(|call| call.compaction).count();
    assert_eq!((requests.len(), summaries > 0), (1001 + summaries, policy == Policy::Compact));
    let steps = requests.iter().filter(|request| !request.tools().is_empty());
    for (step, request) in steps.enumerate().skip(1) {
        let items = request.items();
        assert!(matches!(&items[1], Item::User(text) if text.starts_with(TASK)), "step {step}");
        let newest = format!("{}: ", step - 1);
        assert!(
            matches!(items.last(), Some(Item::Result { text, .. }) if text.starts_with(&newest))
        );
    }
    let extending = requests.windows(2).filter(|pair| pair[1].extends(&pair[0])).count();
    println!("{protocol:?}, {policy:?}: {extending} of {} extend the one before", requests.len());
    assert!(extending * 10 >= requests.len() * 9, "{extending} of {}", requests.len());

    finish(open(agent(&rig, policy, 100)).await.stream("And the goats?")).await;
    assert_eq!(rig.mock.overflows(), 0);
    assert!(rig.request_count() <= requests.len() + 2, "a resumed session starts from its summary");
}

async fn a_thousand_steps_fit_by_truncation(protocol: Protocol) {
    a_thousand_steps(protocol, Policy::Truncate).await;
}

async fn a_thousand_steps_fit_by_compaction(protocol: Protocol) {
    a_thousand_steps(protocol, Policy::Compact).await;
}

async fn a_cleared_result_is_recalled_in_valid_requests(protocol: Protocol) {
    let mock = Mock::answer(|request| match request.index {
        step @ ..50 => Reply::new()
            .thinking("Next.")
            .call("work", json!({"step": step, "plan": "so ".repeat(500)})),
        50 => Reply::new().thinking("Back.").call("recall_cleared", json!({"id": "2.0"})),
        _ => says("Done."),
    });
    let rig = Rig::on(protocol, mock);
    assert_eq!(
        finish(open(agent(&rig, Policy::Compact, 4000)).await.stream(TASK)).await.text,
        "Done."
    );
    let (requests, last) = (rig.mock.requests(), rig.mock.last());
    assert_eq!(last.results()[0], "It ran. [cleared: recall id 2.0]");
    assert_eq!(last.results()[50], format!("0: {}", "baa ".repeat(1000)));
    assert!(last.body.contains("[cleared: recall id 1.1]"));
    assert!(last.results().iter().filter(|result| result.starts_with("It ran.")).count() >= 20);
    assert!(requests.windows(2).filter(|pair| !pair[1].extends(&pair[0])).count() <= 3);

    finish(open(agent(&rig, Policy::Compact, 0)).await.stream("And the goats?")).await;
    assert!(rig.mock.last().extends(&last), "another handle sends other bytes");
}

async fn an_unknown_window_is_learnt_from_overflows(protocol: Protocol) {
    for policy in [Policy::Truncate, Policy::Compact] {
        let rig = rig(protocol, 60);
        let session = open(agent(&rig, policy, 1500)).await;
        assert_eq!(finish(session.stream(TASK)).await.text, "Done.");
        assert!((1..=3).contains(&rig.mock.overflows()), "{policy:?}: {}", rig.mock.overflows());
        let requests = rig.mock.requests();
        let first = requests.iter().position(|request| request.tokens() > WINDOW).unwrap();
        assert!(
            requests[..=first].windows(2).all(|pair| pair[1].extends(&pair[0])),
            "it shrank early"
        );

        // A new handle starts from the window that the session has stored.
        let overflows = rig.mock.overflows();
        let resumed = open(agent(&rig, policy, 1500)).await;
        assert_eq!(finish(resumed.stream("And the goats?")).await.text, "Done.");
        assert_eq!(rig.mock.overflows(), overflows, "{policy:?}");
    }
}

async fn a_result_larger_than_the_window_is_shortened(protocol: Protocol) {
    for policy in [Policy::Truncate, Policy::Compact] {
        for window in [Some(WINDOW), None] {
            let mut rig = rig(protocol, 3);
            rig.backend.window = window;
            let turn = finish(open(agent(&rig, policy, 200_000)).await.stream(TASK)).await;
            assert_eq!(turn.text, "Done.");
            assert!(rig.mock.last().results().last().unwrap().starts_with("2: baa"));
        }
    }
}

async fn an_overflow_that_shrinking_cannot_cure_is_an_error(protocol: Protocol) {
    for policy in [Policy::Truncate, Policy::Compact] {
        let rig = Rig::on(protocol, Mock::answer(|_| Reply::error(Fault::Overflow)));
        let words = "word ".repeat(50);
        let pair = [agentkit::Message::user(&words), agentkit::Message::assistant(&words)];
        let history: Vec<_> = std::iter::repeat_n(pair, 100).flatten().collect();
        let query = Query::new(TASK).options(QueryOptions::new().history(history));
        let error =
            agent(&rig, policy, 0).build().unwrap().stream(query).finish().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ContextOverflow);
        assert!((2..=20).contains(&rig.request_count()), "{policy:?}: {}", rig.request_count());
    }
}
