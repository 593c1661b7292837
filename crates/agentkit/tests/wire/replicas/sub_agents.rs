//! Sub-agents with MCP, detached turns, waiting calls and time limits.

use std::fs;
use std::time::Duration;

use agentkit::testing::{ScriptedProvider, ScriptedReply};
use agentkit::tools::{Mcp, McpServer, Permissions};
use agentkit::{
    Agent, Decision, Event, FunctionTool, Outcome, Resume, Session, StopReason, SubAgent, hook,
    json,
};
use agentkit_mock::{Protocol, Reply};
use tokio::time::{Instant, sleep};

use super::{Site, follow, rest, results};
use crate::rig::{eventually, finish, kind, no_input, open, says};

on_each_protocol!(a_childs_mcp_call_suspends_a_detached_turn_and_another_replica_decides);

/// A lead with rules and a redaction, whose sub-agent has a server process of this replica's own.
async fn lead_of_clerk(site: &Site) -> Session {
    let workspace = site.workspace(&[("bank.sh", include_str!("bank.sh"))]);
    let bank = McpServer::stdio("bank", "bash", ["bank.sh"]).current_dir(workspace.root());
    let locate = FunctionTool::client("locate", "Asks the browser.", no_input());
    let clerk = site.rig.builder().name("clerk").tool(locate).hook(Mcp::new([bank]));
    let rules = Permissions::new(&workspace).allow_unmatched(true);
    rules.ask("mcp__bank__pay").unwrap();
    let redact = hook::after_tool(|_, mut result| async move {
        result.edit_text(|text| *text = text.replace("4711", "[redacted]"));
        Ok(result)
    });
    let clerk = SubAgent::new(clerk.build().unwrap(), "Pays bills.");
    open(site.replica().await.name("lead").tool(clerk).hook(rules).hook(redact)).await
}

fn hands_over() -> Reply {
    Reply::new().thinking("For the clerk.").call("clerk", json!({"prompt": "Pay the rent."}))
}

fn calls_at_the_bank(site: &Site) -> String {
    fs::read_to_string(site.folder.path().join("work/calls")).unwrap_or_default()
}

async fn a_childs_mcp_call_suspends_a_detached_turn_and_another_replica_decides(
    protocol: Protocol,
) {
    let pays = Reply::new().thinking("Now pay.").call("mcp__bank__pay", json!({"euros": 900}));
    let site = Site::new(protocol, [hands_over(), pays, says("It is paid."), says("All done.")]);
    let (here, there) = (lead_of_clerk(&site).await, lead_of_clerk(&site).await);
    here.stream("See to the rent.").detach().await.unwrap();

    let (events, error) = rest(follow(&there).await).await;
    assert!(error.is_none(), "{error:?}");
    let [.., Event::ApprovalRequest { approval_id, tool_use, agent_path, .. }, end] = &events[..]
    else {
        panic!("{events:#?}")
    };
    assert!(matches!(end, Event::TurnEnd { outcome: Outcome::Suspended, .. }));
    assert_eq!((&*tool_use.name, &*agent_path.join(" ")), ("mcp__bank__pay", "lead clerk"));
    assert_eq!(calls_at_the_bank(&site), "");

    let decision = Decision::AllowWith(json!({"euros": 800}));
    there.resume_turn(Resume::new().decide(approval_id, decision)).detach().await.unwrap();
    let (events, error) = rest(follow(&here).await).await;
    assert!(error.is_none(), "{error:?}");
    let shown = json!(events).to_string();
    assert!(shown.contains("account [redacted]") && !shown.contains("account 4711"), "{shown}");
    let calls = calls_at_the_bank(&site);
    assert!(calls.lines().count() == 1 && calls.contains(r#""euros":800"#), "{calls}");

    let requests = site.rig.mock.requests();
    assert!(requests[2].extends(&requests[1]) && requests[3].extends(&requests[0]));
    assert_eq!(results(&here.history().await.unwrap()), ["It is paid."]);
    assert_eq!(here.turns().await.unwrap()[0].ledger.len(), 4);
}

#[tokio::test]
async fn cancelling_inside_a_child_cancels_its_mcp_call_and_answers_every_open_call() {
    let waits = Reply::new().call("locate", json!({})).call("mcp__bank__wait", json!({}));
    let site = Site::new(Protocol::Claude, [hands_over(), waits, says("Hello.")]);
    let (here, there) = (lead_of_clerk(&site).await, lead_of_clerk(&site).await);
    here.stream("See to the rent.").detach().await.unwrap();
    eventually(|| calls_at_the_bank(&site).contains("wait")).await;
    there.steer("Never mind.").await.unwrap();
    there.cancel_turn().await.unwrap();

    let kinds: Vec<_> = rest(follow(&there).await).await.0.iter().map(kind).collect();
    assert_eq!(kinds[kinds.len() - 3..], ["tool_result", "unsent", "turn_end"]);
    eventually(|| calls_at_the_bank(&site).contains("notifications/cancelled")).await;
    let turn = there.turns().await.unwrap().remove(0);
    assert_eq!((turn.stop_reason, turn.ledger.len()), (StopReason::CANCELLED, 2));
    assert!(results(&there.history().await.unwrap())[0].contains("outcome is unknown"));
    assert_eq!(finish(there.stream("Hello?")).await.text, "Hello.");
}

const MINUTE: Duration = Duration::from_secs(60);

/// An agent with a `tool_timeout` of 10 minutes that calls `tool` once, and repeats its result.
fn caller_of(tool: impl agentkit::Tool) -> agentkit::AgentBuilder {
    let name = tool.definition().name;
    let model = ScriptedProvider::from_fn(move |request| match results(&request.messages).pop() {
        Some(result) => ScriptedReply::text(result),
        None => ScriptedReply::tool_call(&name, json!({"prompt": "Go."})),
    });
    Agent::builder().provider(model).tool(tool).tool_timeout(MINUTE * 10)
}

/// The lead's answer and the minutes that it took, when its grandchild's call is approved after an
/// hour and then runs for this long.
async fn after_a_slow_approval(minutes: u32) -> (String, u64) {
    let work = FunctionTool::raw("work", "Works.", no_input(), move |_, _| async move {
        sleep(MINUTE * minutes).await;
        Ok("Worked.")
    });
    let grandchild = caller_of(work.timeout(MINUTE * 100)).approver(|_| async {
        sleep(MINUTE * 60).await;
        Decision::Allow
    });
    let child = caller_of(SubAgent::new(grandchild.name("grandchild").build().unwrap(), "Works."));
    let child = child.name("child").tool_timeout(MINUTE * 20).build().unwrap();
    let lead = caller_of(SubAgent::new(child, "Works.")).build().unwrap();
    let start = Instant::now();
    let text = lead.stream("Go.").finish().await.unwrap().text;
    (text, start.elapsed().as_secs() / 60)
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_childs_approver_does_not_count_towards_the_tool_timeout() {
    assert_eq!(after_a_slow_approval(9).await, ("Worked.".into(), 69));
    let (text, minutes) = after_a_slow_approval(11).await;
    assert!(text.contains("stopped after 600s") && minutes == 70, "{text} after {minutes}");
}
