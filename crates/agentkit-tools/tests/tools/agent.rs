//! The tools in an agent's loop.

use agentkit_core::{
    Agent, Decision, Event, EventStream, Tool, ToolContext, ToolDefinition, ToolError, ToolOutput,
    Value, async_trait, json,
    testing::{ScriptedProvider, ScriptedReply},
};
use agentkit_tools::Write;

use crate::fixture::{Fixture, assert_has};

fn turn(f: &Fixture, calls: ScriptedReply) -> EventStream {
    let provider = ScriptedProvider::new([calls, ScriptedReply::text("Done.")]);
    Agent::builder().provider(provider).tools(f.tools()).build().unwrap().stream("Go")
}

#[tokio::test]
async fn the_edits_of_one_reply_all_land_in_order() {
    let f = Fixture::new();
    let edit = |old, new| json!({"path": "a", "old_string": old, "new_string": new});
    for _ in 0..100 {
        let calls =
            ScriptedReply::tool_call("Write", json!({"path": "a", "content": "one\ntwo\n"}))
                .and_tool_call("Edit", edit("one", "1"))
                .and_tool_call("Edit", edit("two", "2"))
                .and_tool_call("Read", json!({"path": "a"}))
                .and_tool_call("Edit", edit("1\n2", "1\n2\n3"));
        let summary = turn(&f, calls).finish().await.unwrap();
        let read = summary.messages.iter().flat_map(|message| message.tool_results()).nth(3);
        assert_eq!(read.unwrap().text(), "1\t1\n2\t2");
        assert_eq!(f.text("a"), "1\n2\n3\n");
    }
}

#[tokio::test]
async fn output_arrives_as_progress_while_the_command_runs() {
    let f = Fixture::new();
    // Each part waits until the line before was seen. The first ends inside a line and a character.
    let command = r"printf 'a\n\033[1msk-\344\270'; until [ -e a ]; do sleep 0.01; done
                    printf '\255b\n'; until [ -e sk-中b ]; do sleep 0.01; done";
    let input = json!({"command": command, "timeout_secs": 30});
    let mut events = turn(&f, ScriptedReply::tool_call("Bash", input));
    let mut seen = Vec::new();
    while let Some(event) = events.next().await {
        match event.unwrap() {
            Event::ToolProgress { text, .. } => {
                f.put(text.trim_end(), "");
                seen.push(text);
            }
            Event::ToolResult { tool_result, .. } => seen.push(tool_result.text().into()),
            _ => {}
        }
    }
    assert_eq!(seen, ["a\n", "sk-中b\n", "a\nsk-中b\n[exit code 0]"]);
}

/// The result of a Write to `file_path`, under an approver that denies the `path` "secret".
async fn guarded_write(tool: impl Tool, file_path: &str) -> String {
    let call = ScriptedReply::tool_call("Write", json!({"file_path": file_path, "content": "x"}));
    let agent = Agent::builder()
        .provider(ScriptedProvider::new([call, ScriptedReply::text("Done.")]))
        .tool(tool)
        .approver(|call| async move {
            if call.input["path"] == "secret" {
                Decision::Deny("no".into())
            } else {
                Decision::Allow
            }
        });
    let summary = agent.build().unwrap().stream("Go").finish().await.unwrap();
    summary.messages.iter().flat_map(|message| message.tool_results()).next().unwrap().text().into()
}

#[tokio::test]
async fn the_approver_judges_the_corrected_call() {
    let f = Fixture::new();
    assert_has(&guarded_write(Write::new(&f.workspace), "secret").await, "denied");
    assert_has(&guarded_write(Write::new(&f.workspace), "open").await, "Created open");
    assert_eq!(f.names("."), ["open"]);
}

#[tokio::test]
async fn a_wrapper_that_corrects_nothing_lets_no_call_past_the_approver() {
    struct Wrapper(Write);

    #[async_trait]
    impl Tool for Wrapper {
        fn definition(&self) -> ToolDefinition {
            self.0.definition()
        }

        async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput, ToolError> {
            self.0.call(input, context).await
        }
    }

    let f = Fixture::new();
    let result = guarded_write(Wrapper(Write::new(&f.workspace)), "secret").await;
    assert_has(&result, "no parameter `file_path`");
    assert_eq!(f.names("."), [""; 0]);
}
