use crate::support::*;

/// Replaces a file's text, which is as long as the input's `size`.
struct Replace;

#[async_trait]
impl Tool for Replace {
    fn definition(&self) -> ToolDefinition {
        ToolDefinition::new("replace", "Replaces a file.", json!({"type": "object"}))
    }

    fn correct_input(&self, input: &mut Value) {
        input["path"] = "a.txt".into();
    }

    async fn describe_call(&self, input: &Value, _: &ToolContext) -> Option<Preview> {
        let before = "x".repeat(input["size"].as_u64().expect("a size") as usize);
        let mut preview = Preview::new(CallKind::Edit, "Replace a.txt");
        preview.changes.push(Change::new("a.txt", Some(before), "new"));
        Some(preview)
    }

    async fn call(&self, _: Value, _: ToolContext) -> Result<ToolOutput, ToolError> {
        Ok(().into())
    }
}

fn replacing(input: Value) -> AgentBuilder {
    builder(&script([Say::tool_call("Replace", input), Say::text("Done.")])).tool(Replace)
}

async fn start_of(agent: AgentBuilder) -> Value {
    let seen = events(agent.build().unwrap().stream("go")).await;
    assert_eq!(kind(seen.last().unwrap()), "turn_end");
    let start = json!(seen.iter().find(|event| kind(event) == "tool_start").unwrap());
    assert_eq!(json!(serde_json::from_value::<Event>(start.clone()).unwrap()), start);
    start
}

#[tokio::test]
async fn a_start_has_the_input_that_runs_and_the_tools_preview() {
    let start = start_of(replacing(json!({"size": 2}))).await;
    assert_eq!(start["tool_use"]["name"], "replace");
    assert_eq!(start["tool_use"]["input"], json!({"size": 2, "path": "a.txt"}));
    let change = json!({"path": "a.txt", "before": "xx", "after": "new", "removes": false});
    assert_eq!(
        start["preview"],
        json!({"kind": "edit", "title": "Replace a.txt", "changes": [change]})
    );
    assert_eq!(start.get("is_rewritten"), None);

    let rewriting = replacing(json!({"size": 2})).approver(|call| async move {
        assert_eq!(call.preview().await.unwrap().title, "Replace a.txt");
        Decision::AllowWith(json!({"size": 1}))
    });
    let start = start_of(rewriting).await;
    assert_eq!(
        (&start["is_rewritten"], &start["preview"]["changes"][0]["before"]),
        (&json!(true), &json!("x"))
    );
}

#[tokio::test]
async fn a_change_is_left_out_if_it_is_huge_or_a_redaction_has_not_seen_it() {
    let redacting =
        replacing(json!({"size": 2})).hook(hook::after_tool(|_, result| async { Ok(result) }));
    for agent in [replacing(json!({"size": 300_000})), redacting] {
        assert_eq!(
            start_of(agent).await["preview"],
            json!({"kind": "edit", "title": "Replace a.txt"})
        );
    }
}

#[tokio::test]
async fn a_preview_that_panics_costs_only_itself() {
    assert_eq!(start_of(replacing(json!({}))).await.get("preview"), None);
}

#[tokio::test]
async fn a_stored_question_has_the_preview_and_no_start() {
    let agent = replacing(json!({"size": 2})).approver(|_| async { Decision::Suspend });
    let session = agent.build().unwrap().default_session();
    let seen = events(session.stream("go")).await;
    assert!(seen.iter().all(|event| kind(event) != "tool_start"));
    let stored = session.pending().await.unwrap().unwrap().approval.unwrap().preview.unwrap();
    assert_eq!(stored.changes, [Change::new("a.txt", Some("xx".into()), "new")]);
    assert_eq!(json!(seen[seen.len() - 2])["preview"], json!(stored));
}
