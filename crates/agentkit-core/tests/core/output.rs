use schemars::JsonSchema;
use serde::Deserialize;

use crate::support::*;

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Verdict {
    reasoning: String,
    #[schemars(range(min = 1, max = 5))]
    answer: u8,
    #[serde(default)]
    notes: Vec<String>,
}

const VALID: &str = r#"{"reasoning":"r","answer":3}"#;

fn answers(texts: &[&str]) -> ScriptedProvider {
    script(texts.iter().map(|text| Say::text(*text).usage(Usage::new(10, 2))))
}

#[tokio::test]
async fn a_value_comes_after_tools_and_the_schema_keeps_its_order() {
    let provider = script([call("a"), Say::text(VALID)]);
    let session =
        builder(&provider).tool(Counter::default().tool("a")).build().unwrap().default_session();
    let output = session.stream("go").output::<Verdict>().await.unwrap();
    assert_eq!((output.value.answer, output.turn.text.as_str()), (3, VALID));
    let schema = provider.requests()[1].output.clone().unwrap().schema.clone();
    assert_eq!(
        schema["properties"].as_object().unwrap().keys().collect::<Vec<_>>(),
        ["reasoning", "answer", "notes"]
    );
    assert_eq!(session.history().await.unwrap().len(), 4);
}

#[tokio::test]
async fn an_invalid_answer_is_asked_for_again_with_its_fault() {
    let provider = answers(&["Sure!", r#"{"reasoning":"r","answer":9}"#, VALID]);
    let output =
        builder(&provider).build().unwrap().stream("go").output::<Verdict>().await.unwrap();
    let requests = provider.requests();
    assert!(last(&requests[1]).text().contains("not JSON"));
    assert!(
        last(&requests[2]).text().contains("'/answer': must be <=5"),
        "{}",
        last(&requests[2]).text()
    );
    assert_eq!(output.turn.usage.total_tokens, Some(36));
}

#[tokio::test]
async fn a_failure_keeps_the_text_and_the_usage_and_commits_nothing() {
    let stopped =
        |reason| script([Say::text("{\"rea").usage(Usage::new(10, 2)).stop_reason(reason)]);
    for (provider, kind, words, tokens) in [
        (answers(&["a", "b", "{\"rea", VALID]), ErrorKind::InvalidOutput, "not JSON", 36),
        (stopped(StopReason::MAX_TOKENS), ErrorKind::InvalidOutput, "max_tokens", 12),
        (stopped(StopReason::REFUSAL), ErrorKind::Refused, "refused", 12),
    ] {
        let session = builder(&provider).build().unwrap().default_session();
        let error = fails(session.stream("go").output::<Verdict>().await, kind, words);
        assert_eq!(
            (error.raw_output(), error.usage().unwrap().total_tokens),
            (Some("{\"rea"), Some(tokens))
        );
        assert!(session.history().await.unwrap().is_empty());
    }
    let once = builder(&answers(&["a", VALID]))
        .options(QueryOptions::new().output_retries(0))
        .build()
        .unwrap();
    fails(once.stream("go").output::<Verdict>().await, ErrorKind::InvalidOutput, "");
}

#[tokio::test]
async fn fences_commentary_and_strict_modes_nulls_are_read_through() {
    let commentary = Say::blocks([Block::text("Thinking aloud."), Block::text(VALID)]);
    let nulls = Say::text(r#"{"reasoning":"r","answer":3,"notes":null}"#);
    let agent = builder(&script([Say::text(format!("```json\n{VALID}\n```")), commentary, nulls]))
        .build()
        .unwrap();
    for _ in 0..3 {
        let value = agent.stream("go").output::<Verdict>().await.unwrap().value;
        assert_eq!(value, Verdict { reasoning: "r".into(), answer: 3, notes: vec![] });
    }
}

#[tokio::test]
async fn a_null_stays_where_the_schema_allows_it() {
    let item = json!({"type": "object", "properties": {"text": {"type": "string"}, "maybe": {"type": ["string", "null"]}}});
    let schema = json!({"type": "object", "$defs": {"item": item}, "properties": {"items": {"type": "array", "items": {"$ref": "#/$defs/item"}}}});
    let written = json!({"items": [{"text": null, "maybe": null}]});
    let expected = json!({"items": [{"maybe": null}]});
    let provider = script([Say::tool_call("a", written.clone()), Say::text(written.to_string())]);
    let strict =
        FunctionTool::raw("a", "", schema.clone(), |input, _| async { Ok(input) }).strict();
    let stream = builder(&provider).tool(strict).build().unwrap().stream("go");
    let output = stream.output_json(&OutputSchema::new(schema).unwrap()).await.unwrap();
    assert_eq!(
        (output.value, &results(&output.turn.messages)[0].0),
        (expected.clone(), &expected.to_string())
    );
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
enum Tree {
    Leaf(u8),
    Fork(Vec<Tree>),
}

#[tokio::test]
async fn a_root_that_is_no_object_is_wrapped_and_its_references_still_hold() {
    let provider = answers(&[r#"{"value":[1,2]}"#, r#"{"value":{"Fork":[{"Leaf":1}]}}"#]);
    let agent = builder(&provider).build().unwrap();
    assert_eq!(agent.stream("go").output::<Vec<u8>>().await.unwrap().value, [1, 2]);
    assert_eq!(
        agent.stream("go").output::<Tree>().await.unwrap().value,
        Tree::Fork(vec![Tree::Leaf(1)])
    );

    // The schema that was sent accepts the answer that was given.
    let sent =
        OutputSchema::new(provider.requests()[1].output.clone().unwrap().schema.clone()).unwrap();
    let again = builder(&answers(&[r#"{"value":{"Fork":[{"Leaf":1}]}}"#])).build().unwrap();
    assert_eq!(
        again.stream("go").output_json(&sent).await.unwrap().value["value"]["Fork"][0]["Leaf"],
        1
    );
}

#[tokio::test]
async fn a_bad_schema_or_a_started_stream_is_refused() {
    for schema in [json!({"type": "thing"}), json!({"$ref": "file:///etc/hostname"}), json!(3)] {
        fails(OutputSchema::new(schema), ErrorKind::Config, "schema is not valid");
    }
    let mut stream = builder(&echo()).build().unwrap().stream("go");
    stream.next().await;
    fails(stream.output::<Verdict>().await, ErrorKind::Config, "before the stream's first event");
}

#[tokio::test]
async fn a_suspended_typed_turn_gives_its_value_on_resume() {
    let agent = builder(&script([call("a"), Say::text(VALID)])).tool(Counter::default().tool("a"));
    let session =
        agent.approver(|_| async { Decision::Suspend }).build().unwrap().default_session();
    fails(session.stream("go").output::<Verdict>().await, ErrorKind::TurnPending, "suspended");
    let id = session.pending().await.unwrap().unwrap().approval.unwrap().id;
    let resumed = session.resume_turn(Resume::new().decide(id, Decision::Allow));
    assert_eq!(resumed.output::<Verdict>().await.unwrap().value.answer, 3);
}

#[tokio::test]
async fn asking_again_never_displaces_the_task() {
    for size in 1..6 {
        let provider = script([call("a"), Say::text("Sure!"), Say::text(VALID)]);
        let window = QueryOptions::new().context_truncator(SlidingWindowTruncator::new(size));
        builder(&provider)
            .options(window)
            .build()
            .unwrap()
            .stream("task")
            .output::<Verdict>()
            .await
            .unwrap();
        let sent = texts(&provider.requests()[2].messages);
        assert_eq!((sent[0].as_str(), sent[sent.len() - 2].as_str()), ("task", "Sure!"));
    }
}

#[tokio::test]
async fn a_typed_turn_that_is_resumed_as_a_plain_one_still_obeys_its_schema() {
    let agent = builder(&script([call("a"), Say::text("{}"), Say::text(VALID)]))
        .tool(Counter::default().tool("a"));
    let session =
        agent.approver(|_| async { Decision::Suspend }).build().unwrap().default_session();
    session.stream("go").output::<Verdict>().await.unwrap_err();
    let id = session.pending().await.unwrap().unwrap().approval.unwrap().id;
    assert_eq!(
        session.resume_turn(Resume::new().decide(id, Decision::Allow)).finish().await.unwrap().text,
        VALID
    );
}

/// What one answer of these text blocks is read as, with no second request.
async fn read_once(blocks: &[&str]) -> Result<Value> {
    let schema = json!({"type": "object", "properties": {"total": {}}});
    let provider = script([Say::blocks(blocks.iter().map(|text| Block::text(*text)))]);
    let agent = builder(&provider).options(QueryOptions::new().output_retries(0)).build()?;
    let output = agent.stream("go").output_json(&OutputSchema::new(schema)?).await?;
    assert_eq!(output.turn.text, blocks.concat(), "the turn keeps what the model wrote");
    Ok(output.value)
}

#[tokio::test]
async fn reasoning_and_words_around_an_answer_are_read_through() {
    for answer in [
        "<think>Maybe {\"total\": 99}? No.</think>\n{\"total\": 12}",
        "Maybe {\"total\": 99}? No.\n</think>\n\n{\"total\": 12}",
        "<think>\n```json\n{\"total\": 99}\n```\n{\"total\": \"</think>```json\n{\"total\": 12}\n```",
        "<think>I end with </think> and then\n{\"total\": 99}\n</think>{\"total\": 12}",
        "[THINK]{\"total\": 99}[/THINK]{\"total\": 12}",
        "{\"total\": 12}\n<Thinking>\n{\"total\": 99}\n</Thinking>",
        "Here it is:\n```json\n{\"total\": 12}\n```",
        "Voilà:\r\n``` JSON\r\n{\"total\": 12}\r\n```\r\nIt is not {\"total\": 99}, see [1] or {name}.",
        "```sh\nsum {a,b}\n```\nThat gives\n```\n{\n  \"total\": 12\n}\n```",
        "Here it is: {\"total\": 12}",
        "{\"total\": 12}\n\nI added the rows, with no <think> tag.",
    ] {
        assert_eq!(read_once(&[answer]).await.expect(answer), json!({"total": 12}), "{answer}");
    }
    // Tags and fences inside the answer's own strings are text.
    let value = json!({"total": "<think>a</think>\n```json\n{\"total\": 99}\n```"});
    for answer in [
        format!("{value}"),
        format!("<think>a</think>{value}"),
        format!("So:\n```json\n{value}\n```\nBye"),
    ] {
        assert_eq!(read_once(&[&answer]).await.unwrap(), value, "{answer}");
    }
}

#[tokio::test]
async fn an_answer_without_one_whole_meaning_is_not_guessed() {
    for (blocks, fault) in [
        (&["<think>\n```json\n{\"total\": 99}\n```"][..], "never closed"),
        (&["<think>\n", "{\"total\": 99}"], "never closed"),
        (&["<think>{\"total\": 99}</think>I cannot tell."], "not JSON"),
        (&["```json\n{\"total\": 99}\n```\n</think>I cannot tell."], "not JSON"),
        (&["I would not say {\"total\": 99} here."], "not JSON"),
        (&["Here:\n```json\n{\"rows\": [\n{\"total\": 99}\n"], "not JSON"),
        (&["Here:\n[\n{\"total\": 99}\n"], "not JSON"),
        (&["{rows:\n{\"total\": 99}\n}"], "not JSON"),
        (&["\"rows\": {\"total\": 99}\n}"], "not JSON"),
        (&["```json\n{\"total\": 99}\n```\nOr rather:\n```json\n{\"total\": 1"], "not JSON"),
        (&["```json\n{\"total\": 99}\n```\nOr rather:\n{\"total\": 12}"], "several"),
        (&["```json\n{\"total\": 12},\n{\"total\": 99}\n```"], "several"),
    ] {
        fails(read_once(blocks).await, ErrorKind::InvalidOutput, fault);
    }
}
