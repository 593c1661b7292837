//! Calls, results, stop reasons and usage, alike on every protocol.

use agentkit::{
    Block, ErrorKind, Event, FunctionTool, Message, Query, QueryOptions, StopReason, ToolChoice,
    ToolError, json,
};
use agentkit_mock::{Item, Mock, Protocol, Reply, Stop, Usage};

use crate::rig::{PDF, PNG, Rig, drain, echoes, finish, kind, no_input, open, says, shown};

on_each_protocol!(
    a_call_runs_and_its_result_returns,
    parallel_calls_are_answered_in_order,
    a_failing_call_becomes_an_error_result,
    a_forced_choice_applies_to_the_first_request_only,
    a_model_that_never_stops_calling_meets_the_round_limit,
    blank_content_is_never_sent_back,
    a_call_without_arguments_runs_and_returns_with_an_empty_object,
    a_call_cut_by_the_output_limit_never_runs,
    a_refusal_completes_the_turn_with_its_words,
    call_ids_may_repeat_from_reply_to_reply,
    usage_counts_the_cache_once_and_adds_up,
    images_and_documents_reach_the_model,
);

async fn a_call_runs_and_its_result_returns(protocol: Protocol) {
    let first = says("Let me see.").call_with_id("c1", "echo", json!({"text": "naïve \"x\"\n"}));
    let rig = Rig::new(protocol, [first, says("All done.")]);
    let (events, turn) = drain(rig.agent().stream("Go")).await;

    let mut kinds: Vec<_> = events.iter().map(kind).collect();
    kinds.dedup();
    assert_eq!(
        kinds.join(" "),
        "message_start text_delta tool_input_delta tool_use message_stop tool_start tool_result \
         message_start text_delta message_stop turn_end"
    );
    assert_eq!(shown(&events), "Let me see.All done.");
    let turn = turn.unwrap();
    assert_eq!((turn.text.as_str(), turn.stop_reason), ("All done.", StopReason::END_TURN));
    let input = json!({"text": "naïve \"x\"\n"}).to_string();
    assert_eq!(
        rig.mock.last().items(),
        [
            Item::System("Be brief.".into()),
            Item::User("Go".into()),
            Item::Assistant("Let me see.".into()),
            Item::Call { id: "c1".into(), name: "echo".into(), input },
            Item::Result { id: "c1".into(), text: "naïve \"x\"\n".into() },
        ]
    );
    assert_eq!(rig.mock.last().tools(), ["echo", "picture"]);
    assert_eq!(rig.mock.last().target, protocol.path());
}

async fn parallel_calls_are_answered_in_order(protocol: Protocol) {
    let calls = echoes("a").call("echo", json!({"text": "b"})).call("echo", json!({"text": "c"}));
    let rig = Rig::new(protocol, [calls, says("Done.")]);
    rig.succeeds().await;
    assert_eq!(rig.mock.last().results(), ["a", "b", "c"]);
}

async fn a_failing_call_becomes_an_error_result(protocol: Protocol) {
    let calls = Reply::new()
        .call("panics", json!({}))
        .call("fails", json!({}))
        .call("fails", json!({"silently": true}))
        .call("functions.no such tool", json!({}))
        .call_text("echo", "{'text': oops}")
        .call_text("echo", "[1, 2]");
    let rig = Rig::new(protocol, [calls, says("Sorry.")]);
    let panics = FunctionTool::raw("panics", "", no_input(), |input, _| async move {
        Ok(input["absent"].as_str().unwrap().to_owned())
    });
    let fails = FunctionTool::raw("fails", "", no_input(), |input, _| async move {
        Err::<String, _>(ToolError::new(if input == json!({}) { "the disk is full" } else { "" }))
    });
    let turn = finish(rig.builder().tool(panics).tool(fails).build().unwrap().stream("Go")).await;

    let errors = turn.messages.get(2).unwrap().tool_results().filter(|result| result.is_error);
    assert_eq!(errors.count(), 6);
    assert!(rig.mock.last().results()[1].contains("the disk is full"));
    assert!(rig.runs().is_empty());
}

async fn a_forced_choice_applies_to_the_first_request_only(protocol: Protocol) {
    for choice in [ToolChoice::Required, ToolChoice::Tool("echo".into())] {
        let mock = Mock::answer(|request| match request.forces_tool() {
            true => echoes("forced"),
            false => says("Done."),
        });
        let mut rig = Rig::on(protocol, mock);
        if protocol == Protocol::Claude {
            rig = rig.model("claude-haiku-5-5");
        }
        let query = Query::new("Go").options(QueryOptions::new().tool_choice(choice));
        finish(rig.agent().stream(query)).await;
        assert_eq!((rig.request_count(), rig.runs().len()), (2, 1));
    }
}

async fn a_model_that_never_stops_calling_meets_the_round_limit(protocol: Protocol) {
    let rig = Rig::on(protocol, Mock::answer(|_| echoes("again")));
    let query = Query::new("Go").options(QueryOptions::new().max_turns(3));
    let error = rig.agent().stream(query).finish().await.unwrap_err();
    assert_eq!((error.kind(), rig.request_count()), (ErrorKind::MaxTurnsExceeded, 3));
    assert_eq!(error.usage().unwrap().output_tokens, Some(30));
}

async fn blank_content_is_never_sent_back(protocol: Protocol) {
    let beside_call = says("").text(" \n").call("echo", json!({"text": ""}));
    let rig = Rig::new(protocol, [beside_call, Reply::new(), echoes(" "), says("\n"), says("Ok.")]);
    for prompt in ["One", "Two", "Three"] {
        finish(rig.session().await.stream(prompt)).await;
    }
    assert_eq!(rig.mock.last().results().len(), 2);
    assert_eq!(rig.mock.last().prompt(), "Three");
}

async fn a_call_without_arguments_runs_and_returns_with_an_empty_object(protocol: Protocol) {
    let no_fragment = Reply::new().call_text("echo", "");
    let empty_fragment = Reply::new().call_text("echo", "§").edit(|events| {
        events.iter_mut().for_each(|event| *event = event.replace('§', ""));
    });
    for reply in [no_fragment, empty_fragment, Reply::new().call_text("echo", "null")] {
        let rig = Rig::new(protocol, [reply, says("Done.")]);
        rig.succeeds().await;
        assert_eq!(rig.runs(), [json!({})]);
        let items = rig.mock.last().items();
        assert!(matches!(&items[2], Item::Call { input, .. } if input == "{}"), "{items:?}");
    }
}

async fn a_call_cut_by_the_output_limit_never_runs(protocol: Protocol) {
    // The limit can also fall before the first argument, where what is there reads as `{}`.
    for arguments in [r#"{"path":"a.txt","text":"first ha"#, ""] {
        let cut = Reply::new().thinking("Hm.").call_text("echo", arguments).stop(Stop::MaxTokens);
        let rig = Rig::new(protocol, [cut, says("Shorter.")]);
        let turn = finish(rig.session().await.stream("Go")).await;
        assert_eq!(turn.stop_reason, StopReason::MAX_TOKENS);
        let call = turn.messages.get(1).unwrap().tool_uses().next().unwrap();
        assert!(call.arguments == arguments || arguments.is_empty(), "completed: {call:?}");

        finish(rig.session().await.stream("Again")).await;
        assert!(rig.mock.last().results()[0].contains("limit"));
        assert!(rig.runs().is_empty());
    }
}

async fn a_refusal_completes_the_turn_with_its_words(protocol: Protocol) {
    let rig = Rig::new(protocol, [says("I cannot help.").stop(Stop::Refusal), says("Sure.")]);
    let (events, turn) = drain(rig.session().await.stream("Go")).await;
    assert_eq!(turn.unwrap().stop_reason, StopReason::REFUSAL);
    assert_eq!(shown(&events), "I cannot help.");
    assert_eq!(finish(rig.session().await.stream("Something else")).await.text, "Sure.");
}

async fn call_ids_may_repeat_from_reply_to_reply(protocol: Protocol) {
    let call = |text| Reply::new().call_with_id("call_0", "echo", json!({"text": text}));
    let rig = Rig::new(protocol, [call("a"), call("b"), says("Done.")]);
    rig.succeeds().await;
    assert_eq!(rig.mock.last().results(), ["a", "b"]);
}

const CACHED: Usage = Usage { input: 960, output: 40, cache_read: 900, cache_write: 50 };

fn counts(usage: agentkit::Usage) -> [u64; 5] {
    let cache = [usage.cache_read_input_tokens, usage.cache_creation_input_tokens];
    [usage.input_tokens, cache[0], cache[1], usage.output_tokens, usage.total_tokens]
        .map(Option::unwrap)
}

async fn usage_counts_the_cache_once_and_adds_up(protocol: Protocol) {
    let rig = Rig::new(protocol, [echoes("a").usage(CACHED), says("Done.").usage(CACHED)]);
    let (events, turn) = drain(rig.agent().stream("Go")).await;
    let per_call = events.iter().filter_map(|event| match event {
        Event::MessageStop { usage, .. } => Some(counts(*usage)),
        _ => None,
    });
    assert_eq!(per_call.collect::<Vec<_>>(), [[960, 900, 50, 40, 1000]; 2]);
    assert_eq!(counts(turn.unwrap().usage), [1920, 1800, 100, 80, 2000]);
}

#[tokio::test]
async fn claude_usage_is_the_same_when_the_last_report_has_only_output() {
    let reply = says("Hi").usage(CACHED).edit(|events| {
        let delta = json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 40}});
        let index = events.len() - 2;
        events[index] = format!("event: message_delta\ndata: {delta}\n\n");
    });
    let turn = Rig::new(Protocol::Claude, [reply]).succeeds().await;
    assert_eq!(counts(turn.usage), [960, 900, 50, 40, 1000]);
}

async fn images_and_documents_reach_the_model(protocol: Protocol) {
    let calls = Reply::new().call("picture", json!({})).call("echo", json!({"text": "after"}));
    let rig = Rig::new(protocol, [calls, says("A cat.")]);
    let prompt = Message::user("Look")
        .with(Block::image_data("image/png", PNG))
        .with(Block::image_url("https://example.com/cat.png"))
        .with(Block::pdf_data(PDF));
    finish(open(rig.builder()).await.stream(prompt)).await;
    let body = &rig.mock.last().body;
    assert_eq!(body.matches("iVBORw0KGgo=").count(), 2, "the prompt's image and the tool's");
    assert_eq!(body.matches("JVBERi0xLjcK").count(), 1);
    assert_eq!(body.matches("https://example.com/cat.png").count(), 1);
}
