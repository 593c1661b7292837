//! The loop's decisions as a table.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json, value::RawValue};

use super::{
    next::Action, next::Rules, step::Added, step::Answered, step::Decided, step::Deferred,
    step::Feedback, step::Replied, step::Start, step::Step, step::Suspended, step::ToolStart,
    turn::TurnState,
};
use crate::data::{
    approval::Decision, approval::DeferredCall, approval::PendingApproval,
    approval::SuspendedChild, approval::Wait, block::Block, definition::ToolDefinition,
    history::History, message::Mark, message::Message, message::Role, message::StopReason,
    message::ToolResult, message::ToolUse, options::QueryOptions,
};
use crate::tool::{Answers, Tool, ToolError, ToolOutput, context::ToolContext, set::ToolSet};

struct Named(&'static str);

#[async_trait]
impl Tool for Named {
    fn definition(&self) -> ToolDefinition {
        let definition = ToolDefinition::new(self.0, "", json!({"type": "object"}));
        ToolDefinition { read_only: self.0 == "read", ..definition }
    }

    async fn call(&self, _: Value, _: ToolContext) -> Result<ToolOutput, ToolError> {
        Err("A state runs no tool.".into())
    }
}

fn new_state() -> TurnState {
    let (input, options) = (Arc::new(Message::user("go")), QueryOptions::new());
    let start = Start {
        input,
        options: Arc::new(options),
        output: None,
        resumable: false,
        reviewed: false,
        key: None,
        note: None,
        mail: None,
        notifies: false,
    };
    TurnState::new(History::new(), None, Arc::new(start))
}

fn rules(state: &TurnState, max_turns: u32) -> Rules {
    let tools = ToolSet::new(vec![Arc::new(Named("read")), Arc::new(Named("write"))]).unwrap();
    Rules::new(state, &QueryOptions::new().max_turns(max_turns), tools, None)
}

fn replied(stop_reason: &str, tools: &[&str]) -> Replied {
    let calls = tools.iter().map(|name| Block::tool_use(ToolUse::new("id", *name, "{}")));
    let message = Message::new(Role::Assistant, calls).with(Block::text("text"));
    Replied {
        message: Arc::new(message),
        stop_reason: StopReason::new(stop_reason),
        usage: Box::default(),
        is_rejected: false,
    }
}

fn reply(stop_reason: &str, tools: &[&str]) -> Step {
    Step::Reply(replied(stop_reason, tools))
}

fn calls(tools: &[&str]) -> Step {
    reply("tool_use", tools)
}

fn any_call() -> ToolUse {
    ToolUse::new("id", "write", "{}")
}

fn start(call: usize) -> Step {
    Step::ToolStart(ToolStart { call, read_only: false })
}

fn result(call: usize) -> Step {
    Step::ToolResult(Box::new(Answered { call, result: ToolResult::new(&any_call(), []) }))
}

fn question(call: usize) -> PendingApproval {
    PendingApproval {
        preview: None,
        id: format!("ask {call}"),
        tool_use: any_call(),
        agent_path: Vec::new(),
        user_may_decide: false,
    }
}

fn ask(call: usize) -> Step {
    Step::Suspend(Box::new(Suspended { call, approval: question(call), input_changed: false }))
}

fn allow(call: usize) -> Step {
    Step::Decide(Box::new(Decided { call, decision: Decision::Allow }))
}

fn waits(call: usize, wait: Wait) -> Step {
    Step::Defer(Box::new(Deferred { call, tool_use: any_call(), input_changed: false, wait }))
}

fn defer(call: usize) -> Step {
    let (id, payload) = (format!("wait {call}"), Value::Null);
    waits(
        call,
        Wait::Result(DeferredCall {
            id,
            tool_use: any_call(),
            payload,
            agent_path: Vec::new(),
            user_may_answer: false,
        }),
    )
}

fn child(call: usize) -> Step {
    let (steps, approval) = (RawValue::NULL.to_owned(), Some(question(call)));
    waits(
        call,
        Wait::Child(Arc::new(SuspendedChild {
            continues: false,
            agent_id: "child".into(),
            steps,
            approval,
            deferred: Vec::new(),
            folded: Default::default(),
        })),
    )
}

fn input(from_hook: bool) -> Step {
    Step::Input(Added {
        mail: None,
        message: Arc::new(Message::user("more").marked(Mark::Private)),
        from_hook,
    })
}

fn prompt() -> Step {
    Step::Prompt(Feedback {
        message: Arc::new(Message::user("again").marked(Mark::Private)),
        from_hook: true,
    })
}

fn fold(mut state: TurnState, steps: Vec<Step>) -> TurnState {
    steps.into_iter().for_each(|step| assert!(state.apply(step)));
    state
}

fn name(action: Action) -> String {
    match action {
        Action::Fail(error) => format!("Fail({})", error.kind()),
        other => format!("{other:?}"),
    }
}

#[test]
fn each_state_has_one_next_action() {
    let round = || [calls(&["read"]), result(0)];
    let table = [
        (vec![], "CallModel"),
        (vec![reply("end_turn", &[])], "Commit"),
        (vec![reply("refusal", &[])], "Commit"),
        (vec![reply("tool_use", &[])], "Commit"),
        (vec![reply("pause_turn", &[])], "CallModel"),
        (vec![reply("max_tokens", &["write"]), result(0)], "Commit"),
        (vec![reply("end_turn", &[]), prompt()], "CallModel"),
        (vec![reply("end_turn", &[]), input(false)], "CallModel"),
        (vec![reply("end_turn", &["write"])], "RunTools([0])"),
        (vec![calls(&["write", "write"])], "RunTools([0])"),
        (vec![calls(&["read", "READ", "ghost", "write", "read"])], "RunTools([0, 1, 2])"),
        (vec![calls(&["write", "read", "read"]), result(0)], "RunTools([1, 2])"),
        (vec![calls(&["read", "read", "read"]), result(1)], "RunTools([0, 2])"),
        (vec![calls(&["write"]), start(0)], "RunTools([0])"),
        (vec![calls(&["write"]), start(0), result(0)], "CallModel"),
        (vec![calls(&["write", "read"]), ask(0)], "Suspend"),
        (vec![calls(&["write", "read"]), ask(0), allow(0)], "RunTools([0])"),
        (vec![calls(&["write", "write"]), defer(0)], "RunTools([1])"),
        (vec![calls(&["write", "write"]), defer(0), defer(1)], "Suspend"),
        (vec![calls(&["write", "write"]), defer(0), ask(1)], "Suspend"),
        (vec![calls(&["write", "write"]), defer(0), result(1), result(0)], "CallModel"),
        (vec![calls(&["write", "read"]), child(0)], "Suspend"),
        ([round(), round()].concat(), "CallModel"),
        ([&round()[..], &round(), &[calls(&["write"])]].concat(), "Fail(max_turns_exceeded)"),
        ([&round()[..], &round(), &[reply("end_turn", &[])]].concat(), "Commit"),
    ];
    for (row, (steps, expected)) in table.into_iter().enumerate() {
        let rules = rules(&new_state(), 3);
        assert_eq!(name(fold(new_state(), steps).next(&rules)), expected, "row {row}");
    }
}

#[test]
fn a_turn_resumed_at_its_limit_gets_as_many_replies_again() {
    let state = fold(new_state(), vec![calls(&["write"])]);
    let resumed = rules(&state, 1);
    assert_eq!(name(state.next(&resumed)), "RunTools([0])");
    let state = fold(state, vec![result(0), calls(&["write"])]);
    assert_eq!(name(state.next(&resumed)), "Fail(max_turns_exceeded)");
}

#[test]
fn an_answered_call_goes_before_all_others() {
    let mut state = fold(new_state(), vec![calls(&["read", "read"]), child(0), defer(1)]);
    let results = vec![("wait 1".into(), Ok(().into()))];
    state.take_answers(&Answers { decision: None, results }).unwrap();
    assert_eq!(name(state.next(&rules(&state, 9))), "RunTools([1])");
}
