//! What a tool may be given, return and wait for.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::support::*;

fn written(name: &str, arguments: &str) -> Say {
    Say::blocks([Block::tool_use(ToolUse::new("c1", name, arguments))])
}

/// Takes `file_path` as `path`, and returns its input.
struct Lenient(&'static str);

#[async_trait]
impl Tool for Lenient {
    fn definition(&self) -> ToolDefinition {
        ToolDefinition::new(self.0, "", json!({"type": "object"}))
    }

    fn correct_input(&self, input: &mut Value) {
        if let Some(path) = input.as_object_mut().unwrap().remove("file_path") {
            input["path"] = path;
        }
    }

    async fn call(&self, input: Value, _: ToolContext) -> Result<ToolOutput, ToolError> {
        Ok(input.into())
    }
}

#[tokio::test]
async fn a_call_with_one_meaning_runs_and_is_judged_by_that_meaning() {
    for (name, arguments, input) in [
        ("read", r#"{"path":"a"}"#, r#"{"path":"a"}"#),
        ("functions.Read", r#"{"file_path":"a"}"#, r#"{"path":"a"}"#),
        (" READ\n", r#""{\"path\": \"a\"}""#, r#"{"path":"a"}"#),
        ("Read", "{\n\t\"path\": \"a\\\"\n\tb\\\\\"\n}", r#"{"path":"a\"\n\tb\\"}"#),
    ] {
        let provider = script([written(name, arguments), Say::text("done")]);
        let tool: Box<dyn Tool> = Box::new(Lenient("Read"));
        let agent = builder(&provider).tool(tool).approver(move |call| async move {
            assert_eq!(
                (call.tool_use.name.as_str(), call.input.to_string()),
                ("Read", input.into())
            );
            Decision::Suspend
        });
        let session = agent.build().unwrap().default_session();
        let shown = session.stream("go").finish().await.unwrap().approval.unwrap();
        assert_eq!(
            (shown.tool_use.name.as_str(), shown.tool_use.input().unwrap().to_string()),
            ("Read", input.into())
        );
        let turn = session
            .resume_turn(Resume::new().decide(shown.id, Decision::Allow))
            .finish()
            .await
            .unwrap();
        assert_eq!(results(&turn.messages), [(input.into(), false)]);
        assert_eq!(
            turn.messages.get(1).unwrap().tool_uses().next(),
            Some(&ToolUse::new("c1", name, arguments))
        );
    }
}

#[tokio::test]
async fn a_call_with_no_meaning_or_two_does_not_run() {
    for (name, arguments, why) in [
        ("write", "{}", "no tool named"),
        ("READ", "{}", "no tool named"),
        ("read", "{}", "no tool named"),
        ("Read", "{\"path\": \"a\nb", "not valid JSON"),
        ("Read", "{\"path\": \"a\\\nb\"}", "not valid JSON"),
        ("Read", r#""{\"path\": ""#, "must be a JSON object"),
    ] {
        let provider = script([written(name, arguments), Say::text("done")]);
        let agent = builder(&provider).tools(["Read", "read", "Write"].map(Lenient));
        let agent = agent.options(QueryOptions::new().allowed_tools(["Read"])).build().unwrap();
        let (text, is_error) =
            results(&agent.stream("go").finish().await.unwrap().messages).remove(0);
        assert!(is_error && text.contains(why), "{name} {arguments}: {text}");
    }
}

#[tokio::test]
async fn a_tool_can_return_nothing_or_any_serialisable_value() {
    let schema = || json!({"type": "object"});
    let tools = [
        FunctionTool::raw("unit", "", schema(), |_, _| async { Ok(()) }),
        FunctionTool::raw("list", "", schema(), |_, _| async { Ok(Json([1, 2])) }),
        FunctionTool::raw("odd", "", schema(), |_, _| async {
            Ok(Json(HashMap::from([((1, 2), 3)])))
        }),
    ];
    let agent = builder(&stepper(&["unit", "list", "odd"])).tools(tools).build().unwrap();
    let results = results(&agent.stream("go").finish().await.unwrap().messages);
    assert_eq!(results[..2], [("Done.".into(), false), ("[1,2]".into(), false)]);
    assert!(results[2].1 && results[2].0.contains("key must be a string"), "{results:?}");
}

#[tokio::test]
async fn a_tools_error_converts_with_the_question_mark() {
    let failing = tool("t", |_, _| async { Err("no such order".into()) });
    let ours = async { Ok::<_, Error>(failing.call(json!({}), ToolContext::default()).await?) };
    fails(ours.await, ErrorKind::Tool, "no such order");
    let theirs = async { anyhow::Ok(failing.call(json!({}), ToolContext::default()).await?) };
    assert_eq!(theirs.await.unwrap_err().to_string(), "no such order");
}

#[tokio::test(start_paused = true)]
async fn time_spent_waiting_for_the_reader_is_not_the_tools() {
    for (naps, is_error) in [(2, false), (4, true)] {
        let slow = tool("slow", move |_, context| async move {
            context.progress("begun");
            for _ in 0..naps {
                tokio::time::sleep(Duration::from_secs(4)).await;
            }
            Ok("whole".into())
        });
        let agent = builder(&stepper(&["slow"])).tool(slow.timeout(Duration::from_secs(10)));
        let mut stream = agent.build().unwrap().stream("go");
        until(&mut stream, "tool_progress").await;
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert_eq!(results(&stream.finish().await.unwrap().messages)[0].1, is_error);
    }
}

#[tokio::test]
async fn ended_wakes_after_a_normal_end_and_cancelled_does_not() {
    let kept = Arc::new(Mutex::new(None));
    let keep = kept.clone();
    let spawns = tool("spawns", move |_, context| {
        *keep.lock().unwrap() = Some(context);
        async { Ok(String::new()) }
    });
    builder(&stepper(&["spawns"]))
        .tool(spawns)
        .build()
        .unwrap()
        .stream("go")
        .finish()
        .await
        .unwrap();
    let context: ToolContext = kept.lock().unwrap().take().unwrap();
    use futures::FutureExt;
    assert_eq!(
        (context.ended().now_or_never(), context.cancelled().now_or_never()),
        (Some(()), None)
    );
}

#[tokio::test]
async fn stateless_turns_that_start_alike_share_a_cache_key() {
    let provider = echo();
    for (instructions, prompt) in [("Extract.", "one"), ("Extract.", "two"), ("Translate.", "one")]
    {
        builder(&provider)
            .instructions(instructions)
            .build()
            .unwrap()
            .stream(prompt)
            .finish()
            .await
            .unwrap();
    }
    let keys: Vec<_> =
        provider.requests().into_iter().map(|request| request.cache_key.unwrap()).collect();
    assert!(keys[0] == keys[1] && keys[0] != keys[2], "{keys:?}");
}

#[tokio::test]
async fn a_value_too_deep_to_read_back_is_never_stored() {
    let nested = |levels| (0..levels).fold(json!(1), |inner, _| json!({"a": inner}));
    let agent = builder(&stepper(&["t"])).tool(Counter::default().tool("t"));
    let agent = agent.session_manager(SessionManager::default().resumable(true));
    let agent = agent.approver(|_| async { Decision::Suspend }).build().unwrap();
    let session = agent.default_session();
    let deep = QueryOptions::new().vendor("x", nested(125));
    fails(session.set_options(deep.clone()).await, ErrorKind::InvalidRequest, "nested too deeply");
    fails(agent.create_session(deep.clone()).await, ErrorKind::InvalidRequest, "nested too deeply");
    fails(
        session.stream(Query::new("go").options(deep)).finish().await,
        ErrorKind::InvalidRequest,
        "nested too deeply",
    );

    let id = session.stream("go").finish().await.unwrap().approval.unwrap().id;
    let decide = |levels| {
        session.resume_turn(Resume::new().decide(&id, Decision::AllowWith(nested(levels)))).finish()
    };
    fails(decide(126).await, ErrorKind::InvalidRequest, "nested too deeply");
    assert_eq!(decide(100).await.unwrap().outcome, Outcome::Completed);
}
