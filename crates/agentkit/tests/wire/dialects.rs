//! Servers that speak Chat Completions in their own way.

use agentkit::{Query, QueryOptions, StopReason, ToolChoice, Value, json};
use agentkit_mock::{Dialect, Options, Protocol, Reply, Stop};

use crate::rig::{Rig, chat_stream, drain, echoes, finish, open, says, shown};

fn rig(dialect: Dialect, replies: impl IntoIterator<Item = Reply>) -> Rig {
    let mut rig = Rig::on(Protocol::Chat, Options::default().dialect(dialect).script(replies));
    rig.backend.dialect = dialect;
    rig
}

fn whole_call(id: Option<&str>, index: Option<u8>, text: &str) -> Value {
    let arguments = json!({"text": text}).to_string();
    let mut call =
        json!({"id": id, "index": index, "function": {"name": "echo", "arguments": arguments}});
    call.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    json!({"tool_calls": [call]})
}

#[tokio::test]
async fn each_dialect_runs_a_loop_over_two_turns() {
    for dialect in [Dialect::OpenAi, Dialect::DeepSeek, Dialect::Gemini, Dialect::Mistral] {
        let step = Reply::new().thinking("A plan.").call("echo", json!({"text": "a"}));
        let steps = [step.call("echo", json!({"text": "b"})), echoes("c"), says("Done.")];
        let rig = rig(dialect, steps.clone().into_iter().chain(steps));
        for prompt in ["One", "Two"] {
            let query = Query::new(prompt).options(QueryOptions::new().max_tokens(500));
            let (events, turn) = drain(rig.session().await.stream(query)).await;
            assert_eq!(turn.unwrap().usage.output_tokens, Some(30), "{dialect:?}");
            assert_eq!(shown(&events), "Done.");
        }
        assert_eq!(rig.mock.last().results(), ["a", "b", "c", "a", "b", "c"]);
    }
}

#[tokio::test]
async fn reasoning_and_signatures_return_where_they_came() {
    let mut signed = whole_call(Some("c1"), Some(0), "a");
    let extra = json!({"google": {"thought_signature": "skip_thought_signature_validator"}});
    signed["tool_calls"][0]["extra_content"] = extra.clone();
    let first = chat_stream(&[json!({"reasoning_content": "Hm."}), signed], Some("tool_calls"));
    // The provider is not told which server this is.
    let mock = Options::default().dialect(Dialect::Gemini).script([first, says("Done.")]);
    let rig = Rig::on(Protocol::Chat, mock);
    let (events, _) = drain(rig.agent().stream("Go")).await;
    assert_eq!(shown(&events), "Done.");
    let request = rig.mock.last();
    assert_eq!(request.messages()[2]["reasoning_content"], "Hm.");
    assert_eq!(request.messages()[2]["tool_calls"][0]["extra_content"], extra);
}

#[tokio::test]
async fn neither_is_sent_to_a_server_that_never_sent_it() {
    let rig = Rig::new(Protocol::Chat, [echoes("a"), says("Done.")]);
    rig.succeeds().await;
    let body = &rig.mock.last().body;
    assert!(!body.contains("reasoning") && !body.contains("extra_content"), "{body}");
}

#[tokio::test]
async fn whole_calls_are_never_joined() {
    for (ids, index) in [
        ([Some("c1"), Some("c2")], Some(0)),
        ([Some("c1"), Some("c2")], None),
        ([None, None], None),
    ] {
        let calls = [whole_call(ids[0], index, "a"), whole_call(ids[1], index, "b")];
        let rig =
            Rig::new(Protocol::Chat, [chat_stream(&calls, Some("tool_calls")), says("Done.")]);
        rig.succeeds().await;
        assert_eq!(rig.mock.last().results(), ["a", "b"], "{ids:?} {index:?}");
    }
}

#[tokio::test]
async fn interleaved_fragments_find_their_calls() {
    let open = |index: u8| json!({"index": index, "id": format!("c{index}"), "function": {"name": "echo", "arguments": "{\"text\":"}});
    let close = |index: u8| json!({"index": index, "id": "", "function": {"name": "", "arguments": format!("\"{index}\"}}")}});
    let deltas = [open(0), open(1), close(0), close(1)].map(|call| json!({"tool_calls": [call]}));
    let rig = Rig::new(Protocol::Chat, [chat_stream(&deltas, Some("tool_calls")), says("Done.")]);
    rig.succeeds().await;
    assert_eq!(rig.mock.last().results(), ["0", "1"]);
}

#[tokio::test]
async fn calls_decide_whether_the_loop_goes_on_and_not_the_finish_reason() {
    let rig =
        Rig::new(Protocol::Chat, [echoes("a").stop(Stop::EndTurn), says("Hi").stop(Stop::ToolUse)]);
    assert_eq!(rig.succeeds().await.stop_reason, StopReason::END_TURN);
    assert_eq!((rig.runs().len(), rig.request_count()), (1, 2));
}

#[tokio::test]
async fn a_tools_image_does_not_break_any_dialect() {
    for dialect in [Dialect::DeepSeek, Dialect::Gemini, Dialect::Mistral] {
        let look = Reply::new().call("picture", json!({}));
        let rig = rig(dialect, [look, echoes("a"), says("A cat.")]);
        rig.succeeds().await;
        assert_eq!(rig.mock.last().body.contains("iVBORw0KGgo="), dialect != Dialect::DeepSeek);
    }
}

#[tokio::test]
async fn deepseek_is_never_forced_while_it_thinks() {
    let rig = rig(Dialect::DeepSeek, [echoes("a"), says("Done.")]);
    let forced = QueryOptions::new().tool_choice(ToolChoice::Required);
    let without_thinking = forced.clone().effort(agentkit::Effort::None);
    finish(rig.agent().stream(Query::new("Go").options(without_thinking))).await;
    assert!(rig.mock.requests()[0].forces_tool());

    let error = rig.agent().stream(Query::new("Go").options(forced)).finish().await.unwrap_err();
    assert!(error.message().contains("tool_choice"), "{error}");
}

#[tokio::test]
async fn a_refused_signature_is_left_out_from_then_on() {
    let detail = json!({"type": "reasoning.text", "text": "Hm.", "signature": "stale"});
    let call = json!({"index": 0, "id": "a", "function": {"name": "echo", "arguments": "{}"}});
    let mut signed = call.clone();
    signed["extra_content"] = json!({"google": {"thought_signature": "stale"}});
    for (delta, refusal, stand_ins) in [
        (
            json!({"reasoning_details": [detail], "tool_calls": [call]}),
            "Invalid `signature` in `thinking` block",
            0,
        ),
        (json!({"tool_calls": [signed]}), "Thought signature is not valid", 1),
    ] {
        let mock = agentkit_mock::Options::default().unchecked().answer(move |request| {
            let error = json!({"error": {"message": "Provider returned error", "metadata": {"raw": refusal}}});
            match request.body.contains("stale") {
                true => agentkit_mock::Reply::raw(400, error.to_string()),
                false => says("Done."),
            }
        });
        mock.push([chat_stream(&[delta], Some("tool_calls"))]);
        let rig = Rig::on(Protocol::Chat, mock);
        for requests in [3, 4] {
            assert_eq!(finish(rig.session().await.stream("Go")).await.text, "Done.");
            assert_eq!(rig.request_count(), requests);
            assert_eq!(rig.mock.last().body.matches("skip_thought_signature").count(), stand_ins);
        }
    }
}

#[tokio::test]
async fn a_session_makes_room_when_ollama_cuts_its_prompt() {
    let options = agentkit_mock::Options::default().dialect(Dialect::Ollama).context_limit(4096);
    let mock =
        options.answer(|request| says(if request.tokens() > 4096 { "Cut." } else { "Whole." }));
    let ollama = agentkit::OpenAiChat::builder().host(agentkit::openai_chat::Host::Ollama);
    let provider = ollama.base_url(mock.url()).api_key("dummy").model("m").build().unwrap();
    let agent =
        agentkit::Agent::builder().provider(provider).compaction(agentkit::Compaction::new());
    let session = open(agent).await;
    for _ in 0..3 {
        assert_eq!(finish(session.stream("Invoice total ".repeat(800))).await.text, "Whole.");
    }
    assert!(mock.overflows() > 0);
}
