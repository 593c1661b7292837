//! Reasoning returns unchanged to the server that wrote it, and to no other.

use agentkit::{
    Compaction, Event, FunctionTool, Query, QueryOptions, SlidingWindowTruncator, StopReason,
    TokenTruncator, Value, json,
};
use agentkit_mock::{Item, Mock, Protocol, Reply, Request, Stop};

use crate::rig::{Backend, Rig, drain, finish, no_input, open, says, shown};

on_each_protocol!(
    thinking_is_streamed_apart_from_the_answer,
    reasoning_stays_with_its_provider,
    a_reply_of_reasoning_alone_does_not_break_the_next_turn,
);

fn thoughts(request: &Request) -> Vec<String> {
    let thoughts = request.items().into_iter().filter_map(|item| match item {
        Item::Thinking(text) => Some(text),
        _ => None,
    });
    thoughts.collect()
}

fn types(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().filter_map(|each| each["type"].as_str()).collect()
}

/// Thinks before a call and before the answer, naming the request in each thought.
fn thinker() -> Mock {
    Mock::answer(|request| {
        let reply = Reply::new().thinking(format!("t{}", request.index));
        match request.items().last() {
            Some(Item::User(_)) => reply.call("echo", json!({"text": "a"})),
            _ => reply.text("Done."),
        }
    })
}

async fn thinking_is_streamed_apart_from_the_answer(protocol: Protocol) {
    let rig = Rig::new(protocol, [Reply::new().thinking("Let me think.").text("Yes.")]);
    let (events, turn) = drain(rig.agent().stream("Go")).await;
    let thinking = events.iter().filter_map(|event| match event {
        Event::ThinkingDelta { text, .. } => Some(text.as_str()),
        _ => None,
    });
    assert_eq!(thinking.collect::<String>(), "Let me think.");
    assert_eq!((shown(&events).as_str(), turn.unwrap().text.as_str()), ("Yes.", "Yes."));
}

#[tokio::test]
async fn claude_gets_its_blocks_back_in_order_also_after_export() {
    let step = Reply::new().thinking("A plan.").redacted_thinking().thinking("").text("Now.");
    let replies = [step.call("echo", json!({})), says("Done."), says("Again.")];
    let rig = Rig::new(Protocol::Claude, replies);
    let session = rig.session().await;
    finish(session.stream("Go")).await;
    let export = session.export().await.unwrap();
    finish(rig.agent().import_session(&export, Some("copy")).await.unwrap().stream("More")).await;
    for request in &rig.mock.requests()[1..] {
        assert_eq!(
            types(&request.messages()[1]["content"]),
            ["thinking", "redacted_thinking", "thinking", "text", "tool_use"]
        );
    }
}

#[tokio::test]
async fn responses_gets_its_items_back_in_order_also_after_resume() {
    let step = Reply::new().redacted_thinking().text("Now.").thinking("A plan.");
    let replies = [step.call("echo", json!({})), says("Done."), says("Again.")];
    let rig = Rig::new(Protocol::Responses, replies);
    for prompt in ["Go", "More"] {
        finish(rig.session().await.stream(prompt)).await;
    }
    for request in &rig.mock.requests()[1..] {
        assert_eq!(request.json["store"], false);
        assert_eq!(request.json["include"], json!(["reasoning.encrypted_content"]));
        let first = request.messages().iter().position(|item| item["type"] == "reasoning").unwrap();
        let items = Value::from(&request.messages()[first..first + 5]);
        assert_eq!(
            types(&items),
            ["reasoning", "message", "reasoning", "function_call", "function_call_output"]
        );
        assert_eq!((&items[0]["summary"], &items[1]["phase"]), (&json!([]), &json!("commentary")));
        assert_eq!(items[2]["summary"], json!([{"type": "summary_text", "text": "A plan."}]));
    }
}

async fn reasoning_stays_with_its_provider(protocol: Protocol) {
    for other in Protocol::ALL {
        let mut rig = Rig::on(protocol, thinker());
        finish(rig.session().await.stream("One")).await;
        assert_eq!(thoughts(&rig.mock.last()), ["t0"]);

        let elsewhere = Mock::script([says("Hello.")]);
        let home = std::mem::replace(&mut rig.backend, Backend::new(other, elsewhere.url()));
        let options = QueryOptions::new().model(rig.backend.model);
        finish(rig.session().await.stream(Query::new("Two").options(options))).await;
        elsewhere.assert_valid();
        let request = elsewhere.last();
        assert_eq!(request.results(), ["a"]);
        assert!(!request.body.contains("\"t0") && !request.body.contains("=="), "{}", request.body);

        rig.backend = home;
        finish(rig.session().await.stream("Three")).await;
        if protocol != Protocol::Chat {
            assert_eq!(thoughts(&rig.mock.last()), ["t0", "t1", "t2"]);
        }
    }
}

async fn a_reply_of_reasoning_alone_does_not_break_the_next_turn(protocol: Protocol) {
    let unsigned = Reply::new().thinking("Cut sh").stop(Stop::MaxTokens).edit(|events| {
        events.retain(|event| !event.contains("signature_delta"));
    });
    let trailing = says("Yes.").thinking("And also").stop(Stop::MaxTokens);
    for reply in [unsigned, trailing, Reply::new().thinking("Nothing to say.")] {
        let rig =
            Rig::new(protocol, [reply, Reply::new().thinking("Hm.").text("Ok."), says("Ok.")]);
        for prompt in ["One", "Two", "Three"] {
            finish(rig.session().await.stream(prompt)).await;
        }
    }
}

#[tokio::test]
async fn blank_text_between_two_thoughts_does_not_join_them() {
    let step = Reply::new().thinking("One.").text("\n\n").thinking("Two.").call("echo", json!({}));
    let rig =
        Rig::new(Protocol::Claude, [step, Reply::new().thinking("Hm.").text("Ok."), says("Ok.")]);
    for prompt in ["One", "Two"] {
        finish(rig.session().await.stream(prompt)).await;
    }
}

#[tokio::test]
async fn claude_goes_on_after_its_prefix_changes() {
    let extra = || FunctionTool::raw("extra", "", no_input(), |_, _| async { Ok("") });
    let rig = Rig::on(Protocol::Claude, thinker());
    finish(rig.session().await.stream("One")).await;
    for prompt in ["Two", "Three"] {
        finish(open(rig.builder().tool(extra())).await.stream(prompt)).await;
    }
    assert_eq!(thoughts(&rig.mock.last()), ["t2", "t3", "t4"], "only stale thinking is left out");

    // Back with the first tools, the first turn's thinking is valid again, and the rest is not.
    for prompt in ["Four", "Five"] {
        finish(rig.session().await.stream(prompt)).await;
    }
    assert!(thoughts(&rig.mock.last()).ends_with(&["t6".into(), "t7".into(), "t8".into()]));

    let history = rig.session().await.history().await.unwrap();
    let agent = rig.builder().instructions("Be thorough.").build().unwrap();
    finish(agent.stream(Query::new("Six").options(QueryOptions::new().history(history)))).await;
    assert_eq!(thoughts(&rig.mock.last()), ["t10"]);
}

#[tokio::test]
async fn claude_goes_on_under_a_sliding_window() {
    for size in 1..8 {
        let rig = Rig::on(Protocol::Claude, thinker());
        let options = QueryOptions::new().context_truncator(SlidingWindowTruncator::new(size));
        for prompt in ["One", "Two", "Three", "Four"] {
            finish(open(rig.builder().options(options.clone())).await.stream(prompt)).await;
        }
    }
}

#[tokio::test]
async fn a_refused_signature_is_recovered_from_for_good() {
    let corrupt = |reply: Reply| {
        reply.edit(|events| events.iter_mut().for_each(|event| *event = event.replace("==", "=")))
    };
    for model in ["claude-sonnet-5-6", "claude-sonnet-4-6"] {
        let mut rig = Rig::on(Protocol::Claude, thinker()).model(model);
        rig.refusals = 1;
        finish(rig.session().await.stream("One")).await;
        rig.mock.push([corrupt(Reply::new().thinking("corrupt").text("Yes."))]);
        for prompt in ["Two", "Three", "Four", "Five"] {
            finish(rig.session().await.stream(prompt)).await;
        }
        assert_eq!(rig.mock.violations()[0].request, 3);
        assert!(thoughts(&rig.mock.last()).ends_with(&["t6".into(), "t7".into(), "t8".into()]));
        assert!(rig.mock.last().extends(&rig.mock.requests()[4]), "the cache keeps hitting");
    }
}

#[tokio::test]
async fn refused_encrypted_reasoning_is_recovered_from_for_good() {
    let mut rig = Rig::on(Protocol::Responses, thinker());
    rig.refusals = 1;
    rig.mock.push([Reply::new().thinking("corrupt").text("Yes.").edit(|events| {
        events.iter_mut().for_each(|event| *event = event.replace("==", "="));
    })]);
    for prompt in ["One", "Two", "Three"] {
        finish(rig.session().await.stream(prompt)).await;
    }
    assert!(thoughts(&rig.mock.last()).ends_with(&["t2".into(), "t3".into(), "t4".into()]));
}

#[tokio::test]
async fn a_paused_turn_continues_without_a_new_prompt() {
    let paused =
        |text| Reply::new().thinking("Hm.").text(text).server_search("cats").stop(Stop::PauseTurn);
    let last = Reply::new().thinking("So.").text("Found.");
    let rig =
        Rig::new(Protocol::Claude, [paused("Looking. "), paused("More. "), last, says("Ok.")]);
    let turn = finish(rig.session().await.stream("Go")).await;
    assert_eq!(
        (turn.text.as_str(), turn.stop_reason),
        ("Looking. More. Found.", StopReason::END_TURN)
    );
    assert_eq!(rig.mock.last().messages().last().unwrap()["role"], "assistant");
    finish(rig.session().await.stream("Thanks")).await;
    assert_eq!(thoughts(&rig.mock.last()), ["Hm.", "Hm.", "So."]);
}

#[tokio::test]
async fn server_tools_are_switched_on_by_vendor_options_and_never_run_here() {
    for (protocol, tool) in [
        (Protocol::Claude, json!({"type": "web_search_20250305", "name": "web_search"})),
        (Protocol::Responses, json!({"type": "web_search"})),
    ] {
        let search = Reply::new().thinking("Hm.").server_search("cats").text("Found.");
        let rig = Rig::new(protocol, [search, says("Ok.")]);
        let options = QueryOptions::new().vendor(protocol.backend(), json!({"tools": [tool]}));
        for prompt in ["One", "Two"] {
            let session = open(rig.builder().options(options.clone())).await;
            assert_eq!(finish(session.stream(prompt)).await.messages.len(), 2);
        }
        let request = rig.mock.last();
        assert_eq!(request.tools()[..2], ["echo", "picture"]);
        assert_eq!(request.json["tools"][2]["type"], tool["type"]);
        assert!(request.body.contains(r#""query":"cats""#));
    }
}

#[tokio::test]
async fn a_server_call_that_never_got_its_result_is_not_sent_back() {
    let cut = says("Looking.").server_search("cats").stop(Stop::MaxTokens).edit(|events| {
        events.retain(|event| !event.contains(r#""index":2"#));
    });
    let rig =
        Rig::new(Protocol::Claude, [cut, Reply::new().thinking("Hm.").text("Ok."), says("Ok.")]);
    for prompt in ["One", "Two", "Three"] {
        finish(rig.session().await.stream(prompt)).await;
    }
    assert_eq!(thoughts(&rig.mock.last()), ["Hm."]);
}

/// With a budget, a model thinks once, at the start of its turn, and Claude wants that block back
/// for as long as the turn is open.
#[tokio::test]
async fn a_thinking_budget_survives_the_loss_of_the_turns_first_step() {
    let budget = || QueryOptions::new().budget_tokens(2000);
    for (options, compacts) in [
        (budget().context_truncator(SlidingWindowTruncator::new(5)), false),
        (budget().context_truncator(TokenTruncator::new().max_message_tokens(500)), false),
        (budget(), true),
    ] {
        let mock = Mock::answer(|request| {
            let opens = matches!(request.items().last(), Some(Item::User(_)));
            let reply = if opens { Reply::new().thinking("A plan.") } else { Reply::new() };
            match request.tools().is_empty() || request.index > 20 {
                true => reply.text("Done."),
                false => reply.call("echo", json!({"text": "word ".repeat(20)})),
            }
        });
        let rig = Rig::on(Protocol::Claude, mock).model("claude-haiku-4-5");
        let mut agent = rig.builder().options(options);
        if compacts {
            agent = agent.compaction(Compaction::new().max_message_tokens(500));
        }
        finish(agent.build().unwrap().stream("Go")).await;
    }
}
