//! Hooks, steering and waiting calls never make a request that a server refuses.

use std::sync::{Arc, Mutex};

use agentkit::hook::{self, ModelStep, Verdict};
use agentkit::{
    AgentBuilder, Block, Effort, FunctionTool, Hook, Message, Outcome, Query, Resume, StopReason,
    ToolResult, Value, json,
};
use agentkit_mock::{Dialect, Item, Options, Protocol, Reply, Request, Stop};

use crate::rig::{PNG, Rig, finish, kind, no_input, open, soon};

/// A server, with two of its models.
type Server = (Protocol, Dialect, [&'static str; 2]);

const SERVERS: [Server; 8] = [
    (Protocol::Claude, Dialect::OpenAi, ["claude-sonnet-5-6", "claude-haiku-4-5"]),
    (Protocol::Claude, Dialect::OpenAi, ["claude-haiku-4-5", "claude-opus-5-6"]),
    (Protocol::Claude, Dialect::OpenAi, ["claude-sonnet-4-6", "claude-sonnet-5-6"]),
    (Protocol::Responses, Dialect::OpenAi, ["gpt-6.2-sol", "gpt-4.1"]),
    (Protocol::Chat, Dialect::OpenAi, ["local-model", "other-model"]),
    (Protocol::Chat, Dialect::Mistral, ["mistral-large", "mistral-small"]),
    (Protocol::Chat, Dialect::DeepSeek, ["deepseek-reasoner", "deepseek-chat"]),
    (Protocol::Chat, Dialect::Gemini, ["gemini-pro", "gemini-flash"]),
];

/// A rig for each server, with the name of its other model.
fn rigs(replies: &[Reply]) -> impl Iterator<Item = (Rig, &'static str)> {
    SERVERS.into_iter().map(|(protocol, dialect, [model, other])| {
        println!("{protocol:?} {dialect:?} {model}");
        let mock = Options::default().dialect(dialect).script(replies.to_vec());
        let mut rig = Rig::on(protocol, mock).model(model);
        rig.backend.dialect = dialect;
        (rig, other)
    })
}

fn calls(tools: &[&str]) -> Reply {
    let reply = Reply::new().thinking("A plan.");
    tools.iter().fold(reply, |reply, tool| reply.call(tool, json!({"text": tool})))
}

fn answer() -> Reply {
    Reply::new().thinking("That is all.").text("Done.")
}

fn at_each_step(edit: impl Fn(&mut ModelStep, u32) + Send + Sync + 'static) -> impl Hook {
    hook::before_model(move |mut step, turn| {
        edit(&mut step, turn.step());
        async { Ok(step) }
    })
}

fn with_browser(rig: &Rig) -> AgentBuilder {
    rig.builder().tool(FunctionTool::client("browser", "Browses.", no_input()))
}

/// Asserts that the user's texts and the results in `request` hold these words once, in this order.
#[track_caller]
fn assert_heard(request: &Request, words: &[&str]) {
    let texts = request.items().into_iter().filter_map(|item| match item {
        Item::User(text) | Item::Result { text, .. } => Some(text + "\n"),
        _ => None,
    });
    let heard: String = texts.collect();
    let is_once = words.iter().all(|word| heard.matches(word).count() == 1);
    assert!(is_once && words.is_sorted_by_key(|word| heard.find(word)), "{words:?} in {heard:?}");
}

#[tokio::test]
async fn a_hooks_messages_follow_the_prompt_and_the_results() {
    for (rig, _) in rigs(&[calls(&["echo", "picture"]), answer(), answer()]) {
        let takes_images = rig.backend.dialect != Dialect::DeepSeek;
        let notes = at_each_step(move |step, number| {
            step.add_message(format!("note {number}"));
            let image = takes_images.then(|| Block::image_data("image/png", PNG));
            step.add_message(image.into_iter().fold(Message::user("See:"), Message::with));
        });
        finish(open(rig.builder().hook(notes)).await.stream("Go")).await;
        finish(rig.session().await.stream("More")).await;
        assert_heard(&rig.mock.last(), &["Go", "note 0", "echo", "note 1", "More"]);
    }
}

#[tokio::test]
async fn steering_follows_results_and_the_queue_follows_a_reply() {
    for (rig, _) in rigs(&[calls(&["echo"]), calls(&["picture"]), answer(), answer()]) {
        let mut stream = rig.session().await.stream("Go");
        while kind(&soon(stream.next()).await.unwrap().unwrap()) != "tool_use" {}
        let handle = stream.handle();
        handle.queue("then").unwrap();
        handle.steer("first").unwrap();
        handle.steer("second").unwrap();
        finish(stream).await;
        assert_heard(&rig.mock.requests()[1], &["Go", "echo", "first", "second"]);
        assert_heard(&rig.mock.last(), &["Go", "echo", "first", "second", "then"]);
    }
}

#[tokio::test]
async fn a_waiting_message_follows_a_reply_that_is_cut_or_has_no_text() {
    let cut = Reply::new().thinking("A plan.").call_text("echo", r#"{"te"#).stop(Stop::MaxTokens);
    for last in [cut, Reply::new().thinking("Hm.").stop(Stop::MaxTokens), Reply::new()] {
        for (rig, _) in rigs(&[last.clone(), answer()]) {
            let stream = rig.session().await.stream("Go");
            stream.handle().queue("then").unwrap();
            assert_eq!((finish(stream).await.text.as_str(), rig.runs().len()), ("Done.", 0));
            assert_heard(&rig.mock.last(), &["Go", "then"]);
        }
    }
}

#[tokio::test]
async fn a_reply_is_sent_back_with_its_calls_open() {
    for (rig, _) in rigs(&[calls(&["echo", "picture"]), answer(), answer(), answer()]) {
        let judge = hook::after_model(|_, turn| async move {
            let step = turn.step();
            Ok(if step < 2 { Verdict::Retry(format!("No {step}")) } else { Verdict::Accept })
        });
        finish(open(rig.builder().hook(judge)).await.stream("Go")).await;
        finish(rig.session().await.stream("More")).await;
        assert_eq!((rig.runs().len(), rig.mock.last().results().len()), (0, 2));
        assert_heard(&rig.mock.last(), &["Go", "No 0", "No 1", "More"]);
    }
}

#[tokio::test]
async fn a_new_prompt_follows_a_stop() {
    for (stop_at, has_note) in [(0, false), (0, true), (1, false), (1, true)] {
        for (rig, _) in rigs(&[calls(&["echo"]), answer()]) {
            let stop = at_each_step(move |step, number| {
                if number == stop_at {
                    if has_note {
                        step.add_message("note");
                    }
                    step.stop();
                }
            });
            let turn = finish(open(rig.builder().hook(stop)).await.stream("Go")).await;
            assert_eq!(turn.stop_reason, StopReason::STOPPED);
            assert_eq!(finish(rig.session().await.stream("More")).await.text, "Done.");
            // A prompt that was stopped before any model saw it stays unseen.
            let heard: &[&str] = if stop_at == 0 { &["More"] } else { &["Go", "More"] };
            assert_heard(&rig.mock.last(), heard);
        }
    }
}

/// Three steps with calls and an answer, and then a turn without hooks.
fn four_steps() -> [Reply; 5] {
    [calls(&["echo"]), calls(&["echo"]), calls(&["echo"]), answer(), answer()]
}

async fn run_four_steps(rig: &Rig, hook: impl Hook) -> Vec<Arc<Request>> {
    finish(open(rig.builder().hook(hook)).await.stream("Go")).await;
    finish(rig.session().await.stream("More")).await;
    assert_eq!((rig.runs().len(), rig.request_count()), (3, 5));
    rig.mock.requests()
}

#[tokio::test]
async fn the_tools_change_between_steps() {
    for (rig, _) in rigs(&four_steps()) {
        let tools = hook::tools(|offer, turn| match turn.step() {
            1 => offer.add(FunctionTool::client("browser", "Browses.", no_input())),
            2 => offer.retain(|tool| tool.name == "echo"),
            3 => offer.retain(|_| false),
            _ => {}
        });
        let requests = run_four_steps(&rig, tools).await;
        assert_eq!(requests[1].tools(), ["echo", "picture", "browser"]);
        assert_eq!(requests[2].tools(), ["echo"]);
        let last = &requests[3];
        assert!(last.tools().is_empty() || last.json["tool_choice"].to_string().contains("none"));
    }
}

#[tokio::test]
async fn the_instructions_change_between_steps() {
    for (rig, _) in rigs(&four_steps()) {
        let hook = at_each_step(|step, number| step.add_instructions(format!("Step {number}.")));
        let requests = run_four_steps(&rig, hook).await;
        assert_eq!(requests[2].instructions(), "Be brief.\n\nStep 2.");
        assert_eq!(requests[4].instructions(), "Be brief.");
    }
}

#[tokio::test]
async fn the_model_changes_between_steps() {
    for (rig, other) in rigs(&four_steps()) {
        let hook = at_each_step(move |step, number| {
            step.options_mut().model = Some(other.to_owned()).filter(|_| number % 2 == 1);
        });
        let (own, requests) = (rig.backend.model, run_four_steps(&rig, hook).await);
        let models: Vec<_> = requests.iter().map(|request| request.model()).collect();
        assert_eq!(models, [own, other, own, other, own]);
    }
}

#[tokio::test]
async fn thinking_is_switched_on_in_the_middle_of_a_loop() {
    let replies = [Reply::new().call("echo", json!({})), calls(&["echo"]), answer()];
    let can_be_switched = |rig: &Rig| {
        ["claude-haiku-4-5", "claude-sonnet-4-6", "deepseek-reasoner"].contains(&rig.backend.model)
    };
    for (rig, _) in rigs(&replies).filter(|(rig, _)| can_be_switched(rig)) {
        let takes_budget = rig.backend.model == "claude-haiku-4-5";
        let hook = at_each_step(move |step, number| match (number, takes_budget) {
            (1, true) => step.options_mut().budget_tokens = Some(2000),
            (1, false) => step.options_mut().effort = Some(Effort::High),
            _ => step.options_mut().effort = Some(Effort::None),
        });
        assert_eq!(finish(open(rig.builder().hook(hook)).await.stream("Go")).await.text, "Done.");
    }
}

#[tokio::test]
async fn an_edited_view_changes_what_earlier_thinking_was_signed_over() {
    for (rig, _) in rigs(&four_steps()) {
        let hook = at_each_step(|step, number| {
            step.edit_view(move |messages| {
                let prompt = Arc::new(Message::user(format!("View {number}")));
                [prompt].into_iter().chain(messages.iter().skip(1).cloned()).collect()
            });
        });
        assert_heard(&run_four_steps(&rig, hook).await[3], &["View 3"]);
    }
}

#[tokio::test]
async fn deferred_results_arrive_out_of_order_and_steering_follows_them() {
    for (rig, _) in rigs(&[calls(&["browser", "echo", "browser"]), answer()]) {
        let waiting = finish(open(with_browser(&rig)).await.stream("Go")).await.deferred;
        let second = Resume::new().result(&waiting[1].id, Err("closed".into()));
        let turn = finish(open(with_browser(&rig)).await.resume_turn(second)).await;
        assert_eq!(turn.outcome, Outcome::Suspended);
        let screenshot = Block::image_data("image/png", PNG);
        let first = Resume::new().result(&waiting[0].id, Ok(screenshot.into()));
        let stream = open(with_browser(&rig)).await.resume_turn(first);
        stream.handle().steer("Hurry").unwrap();
        assert_eq!(finish(stream).await.text, "Done.");
        assert_heard(&rig.mock.last(), &["Go", "echo", "closed", "Hurry"]);
    }
}

#[tokio::test]
async fn a_stateless_turn_continues_with_its_results_in_any_order() {
    for (rig, _) in rigs(&[calls(&["browser", "echo", "browser"]), answer()]) {
        let agent = with_browser(&rig).build().unwrap();
        let turn = finish(agent.stream("Go")).await;
        let mut history = turn.messages;
        for (call, page) in turn.deferred.iter().zip(["page one", "page two"]).rev() {
            history.push_result(ToolResult::new(&call.tool_use, [Block::text(page)]));
        }
        assert_eq!(finish(agent.stream(Query::continuing(history))).await.text, "Done.");
        let request = rig.mock.last();
        let (mut asked, mut answered) = (Vec::new(), Vec::new());
        for item in request.items() {
            match item {
                Item::Call { id, .. } => asked.push(id),
                Item::Result { id, text } => answered.push((id, text)),
                _ => {}
            }
        }
        for pair in asked.into_iter().zip(["page one", "echo", "page two"].map(String::from)) {
            assert!(answered.contains(&pair), "{pair:?} in {answered:?}");
        }
    }
}

#[tokio::test]
async fn a_corrected_call_is_replayed_as_valid_json() {
    let twice_encoded = json!(r#"{"text":"a\nb"}"#).to_string();
    for arguments in [twice_encoded.as_str(), "{\"text\":\"a\nb\"}"] {
        for (rig, _) in rigs(&[Reply::new().thinking("Hm.").call_text("echo", arguments), answer()])
        {
            let seen = Arc::new(Mutex::new(Value::Null));
            let shown = seen.clone();
            let agent = rig.builder().approver(move |call| {
                *shown.lock().unwrap() = call.input;
                async { agentkit::Decision::Allow }
            });
            finish(open(agent).await.stream("Go")).await;
            let meant = json!({"text": "a\nb"});
            assert_eq!((&rig.runs()[0], &*seen.lock().unwrap()), (&meant, &meant));
            let replayed = rig.mock.last().items().into_iter().find_map(|item| match item {
                Item::Call { input, .. } => Some(input),
                _ => None,
            });
            assert_eq!(replayed.unwrap().parse::<Value>().unwrap(), meant, "{arguments}");
        }
    }
}

/// Code that waits in Claude's container takes a message of results and nothing else.
#[tokio::test]
async fn no_text_follows_the_results_that_claudes_code_waits_for() {
    let in_code = calls(&["echo"]).in_container("c1", "2999-01-01T00:00:00Z");
    let rig = Rig::new(Protocol::Claude, [in_code, answer()]);
    let notes = at_each_step(|step, number| step.add_message(format!("note {number}")));
    finish(open(rig.builder().hook(notes)).await.stream("Go")).await;
    let request = rig.mock.last();
    assert_heard(&request, &["Go", "note 0", "echo", "note 1"]);
    assert!(!request.body.contains("code_execution"), "{}", request.body);
}
