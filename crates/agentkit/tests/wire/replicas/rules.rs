//! Guards with calls that were corrected, changed or answered from outside.

use agentkit::tools::Permissions;
use agentkit::{
    Block, BlockKind, Decision, FunctionTool, History, Message, Query, Resume, SubAgent,
    ToolResult, hook, json,
};
use agentkit_mock::{Protocol, Reply};

use super::Site;
use crate::rig::{finish, no_input, open, says};

on_each_protocol!(a_deny_rule_holds_for_a_corrected_name_and_argument_at_any_depth);

const FILES: &[(&str, &str)] = &[(".env", "KEY=hunter2"), ("notes", "Buy milk.")];

async fn a_deny_rule_holds_for_a_corrected_name_and_argument_at_any_depth(protocol: Protocol) {
    let nearly_right = || {
        Reply::new()
            .call("read", json!({"path": ".env"}))
            .call("Read", json!({"file_path": ".env"}))
            .call("READ", json!({"filePath": "./.env"}))
            .call("write", json!({"file_path": "new", "content": "x"}))
            .call("read", json!({"file_path": "notes"}))
    };
    let hands_over = Reply::new().call("Helper", json!({"prompt": "You try."}));
    let site =
        Site::new(protocol, [nearly_right(), hands_over, nearly_right(), says("No."), says("No.")]);
    let workspace = site.workspace(FILES);
    let rules = Permissions::new(&workspace).allow_unmatched(true);
    rules.deny("Read(.env)").unwrap();
    rules.deny("Write").unwrap();
    let helper = site.rig.builder().name("helper").tools(workspace.tools()).build().unwrap();
    let agent = site.replica().await.tools(workspace.tools()).tool(SubAgent::new(helper, "Helps."));
    finish(open(agent.hook(rules)).await.stream("Go.")).await;

    let requests = site.rig.mock.requests();
    // The lead is not offered a tool that is denied as a whole. Its sub-agent is, and is denied.
    for (request, on_write) in [(1, "no tool named"), (3, "`Write` forbids")] {
        let results = requests[request].results();
        assert!(
            results[..3].iter().all(|text| text.contains("`Read(.env)` forbids")),
            "{results:?}"
        );
        assert!(results[3].contains(on_write) && results[4].contains("Buy milk."), "{results:?}");
    }
    assert!(requests.iter().all(|request| !request.body.contains("hunter2")));
    assert!(!workspace.root().join("new").exists());
}

#[tokio::test]
async fn a_resume_corrects_no_input_that_the_rules_have_not_judged() {
    let aliased = || Decision::AllowWith(json!({"file_path": ".env"}));
    for is_changed_by_hook in [true, false] {
        let reads = Reply::new().call("read", json!({"file_path": "notes"}));
        let site = Site::new(Protocol::Claude, [reads, says("Done.")]);
        let workspace = site.workspace(FILES);
        let rules = Permissions::new(&workspace);
        rules.deny("Read(.env)").unwrap();
        rules.ask("Read(notes)").unwrap();
        let replica = async || {
            let change = move |_| async move {
                if is_changed_by_hook { aliased() } else { Decision::Allow }
            };
            let agent = site.replica().await.tools(workspace.tools());
            open(agent.approver(change).hook(rules.clone())).await
        };
        let asked = finish(replica().await.stream("Go.")).await.approval.unwrap();
        assert_eq!(asked.tool_use.name, "Read");
        let decision = if is_changed_by_hook { Decision::Allow } else { aliased() };
        finish(replica().await.resume_turn(Resume::new().decide(asked.id, decision))).await;
        assert_eq!(site.sent("hunter2"), 0, "changed by a hook: {is_changed_by_hook}");
    }
}

/// A stateless caller keeps the history, and sends the results that it supplied again with each
/// later query. Only an edit of the view reaches all of those requests.
#[tokio::test]
async fn an_edit_of_the_view_redacts_supplied_results_in_every_later_request() {
    let locates = || Reply::new().call("locate", json!({}));
    let site = Site::new(Protocol::Claude, [locates(), locates(), says("Done.")]);
    let redacted = |mut message: Message| {
        for block in &mut message.content {
            if let BlockKind::ToolResult { tool_result, .. } = &mut block.kind {
                tool_result.edit_text(|text| *text = text.replace("hunter2", "[redacted]"));
            }
        }
        message
    };
    let redact = hook::before_model(move |mut step, _| async move {
        step.edit_view(move |view| view.iter().map(|m| redacted(Message::clone(m))).collect());
        Ok(step)
    });
    let locate = FunctionTool::client("locate", "Asks the browser.", no_input());
    let agent = site.rig.builder().tool(locate).hook(redact).build().unwrap();
    let (mut history, mut turn) = (History::new(), finish(agent.stream("Go.")).await);
    while let Some(call) = turn.deferred.first() {
        history.extend(turn.messages.iter().cloned());
        history.push_result(ToolResult::new(&call.tool_use, [Block::text("hunter2")]));
        turn = finish(agent.stream(Query::continuing(history.clone()))).await;
    }
    let requests = site.rig.mock.requests();
    assert_eq!(requests[2].results(), ["[redacted]"; 2]);
    assert!(requests[2].extends(&requests[1]));
}
