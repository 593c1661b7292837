//! Each request repeats the one before byte for byte, so that prompt caches hit.

use std::{collections::HashMap, sync::Arc, time::Duration};

use agentkit::openai_chat::Server;
use agentkit::provider::Request as Call;
use agentkit::{
    Agent, AgentBuilder, Block, Claude, Decision, FunctionTool, Message, OpenAiChat, Provider,
    QueryOptions, Resume, Role, SlidingWindowTruncator, ToolChoice, ToolResult, ToolUse, Value,
    claude::Host, hook, json,
};
use agentkit_mock::{Item, Mock, Protocol, Reply, Request};
use futures::StreamExt;
use serde_json::value::RawValue;

use crate::rig::{KEY, PNG, Rig, echoes, finish, no_input, open, says};

on_each_protocol!(requests_repeat_their_prefix_across_turns_resume_and_fork);

/// The bytes of the tools, the instructions and the messages, less cache marks and the last `]`.
fn prefix(request: &Request) -> String {
    let fields: HashMap<&str, &RawValue> = serde_json::from_str(&request.body).unwrap();
    let parts = ["tools", "system", "instructions", "messages", "input"].map(|key| fields.get(key));
    let text: String = parts.into_iter().flatten().map(|raw| raw.get()).collect();
    text.strip_suffix(']').unwrap().replace(r#","cache_control":{"type":"ephemeral"}"#, "")
}

async fn requests_repeat_their_prefix_across_turns_resume_and_fork(protocol: Protocol) {
    // Spacing, key order, escapes and numbers that a round trip through a JSON tree would change.
    let odd =
        r#"{ "z": 1.50, "text": "caf\u00e9\/", "a": 1e3, "big": 123456789012345678901234567890 }"#;
    let first = Reply::new().thinking("A plan.").text("Now.").call_text("echo", odd);
    let second = Reply::new().server_search("cats").call("picture", json!({}));
    let turn = [first, second, Reply::new().thinking("So.").text("Done.")];
    let rig = Rig::new(protocol, std::iter::repeat_n(turn, 5).flatten());

    let session = rig.session().await;
    finish(session.stream(Message::user("One").with(Block::image_data("image/png", PNG)))).await;
    finish(session.stream("Two")).await;
    let resumed = rig.session().await;
    finish(resumed.stream("Three")).await;
    let fork = resumed.fork().await.unwrap();
    finish(fork.stream("Four")).await;
    let export = fork.export().await.unwrap();
    finish(rig.agent().import_session(&export, Some("copy")).await.unwrap().stream("Five")).await;

    let requests = rig.mock.requests();
    assert_eq!(requests.len(), 15);
    for pair in requests.windows(2) {
        let (earlier, later) = (prefix(&pair[0]), prefix(&pair[1]));
        assert!(later.starts_with(&earlier), "request {}:\n{earlier}\n{later}", pair[1].index);
    }
}

#[tokio::test]
async fn claude_marks_the_cache_unless_told_not_to() {
    let rig = Rig::new(Protocol::Claude, [echoes("a"), says("Done."), says("Hi")]);
    rig.succeeds().await;
    for request in rig.mock.requests() {
        let last =
            request.messages().last().unwrap()["content"].as_array().unwrap().last().unwrap();
        assert!(request.json.get("cache_control").or(last.get("cache_control")).is_some());
    }
    let claude = Claude::builder().base_url(rig.mock.url()).prompt_caching(false).build().unwrap();
    finish(
        Agent::builder().provider(claude).instructions("Be brief.").build().unwrap().stream("Go"),
    )
    .await;
    assert!(!rig.mock.last().body.contains("cache_control"));
}

/// A rig for each way to mark a cache, with the provider that uses it.
fn marking_rigs() -> Vec<(Rig, Arc<dyn Provider>)> {
    let rig = |protocol, model| Rig::on(protocol, Mock::answer(|_| says("Hi"))).model(model);
    let direct = [
        rig(Protocol::Claude, "claude-sonnet-5-6"),
        rig(Protocol::Responses, "gpt-6.2-sol"),
        rig(Protocol::Responses, "gpt-5.6"),
        rig(Protocol::Chat, "gpt-6.1-terra"),
    ];
    let direct = direct.map(|rig| (rig.backend.provider(), rig));
    let routed = ["anthropic/claude-opus-5.5", "openai/gpt-6.1-terra"].map(|model| {
        let rig = rig(Protocol::Chat, model);
        (chat(&rig, Server::openrouter()), rig)
    });
    direct.into_iter().chain(routed).map(|(provider, rig)| (rig, provider)).collect()
}

fn chat(rig: &Rig, server: Server) -> Arc<dyn Provider> {
    let builder = OpenAiChat::builder().base_url(rig.mock.url()).api_key(KEY);
    Arc::new(builder.model(rig.backend.model).server(server).build().unwrap())
}

/// The text that each cached prefix ends with, the mark that a server places by itself included.
fn cached_ends(request: &Request) -> Vec<String> {
    fn walk(value: &Value, texts: &mut Vec<(String, bool)>) {
        value.as_array().into_iter().flatten().for_each(|each| walk(each, texts));
        for inner in ["text", "content", "output"].into_iter().filter_map(|key| value.get(key)) {
            walk(inner, texts);
        }
        texts.extend(value.as_str().map(|text| (text.to_owned(), false)));
        if value.get("cache_control").or(value.get("prompt_cache_breakpoint")).is_some() {
            texts.last_mut().unwrap().1 = true;
        }
    }
    let (body, mut texts) = (&request.json, Vec::new());
    ["system", "input", "messages"].into_iter().for_each(|key| walk(&body[key], &mut texts));
    texts.last_mut().unwrap().1 |= match request.model().contains("gpt-") {
        true => body["prompt_cache_options"]["mode"] != "explicit",
        false => body["cache_control"] == json!({"type": "ephemeral"}),
    };
    texts.into_iter().filter(|(_, is_marked)| *is_marked).map(|(text, _)| text).collect()
}

#[tokio::test]
async fn instructions_are_cached_and_so_is_only_a_prompt_that_may_be_extended() {
    for (rig, provider) in marking_rigs() {
        let plain = || Agent::builder().provider(provider.clone()).instructions("Be brief.");
        let with_tools = || rig.builder().provider(provider.clone());
        let ends = async |turn| {
            finish(turn).await;
            assert!(rig.mock.last().json.get("prompt_cache_key").is_none());
            cached_ends(&rig.mock.last())
        };
        let no_calls = QueryOptions::new().tool_choice(ToolChoice::None);
        for one_off in [plain(), with_tools().options(no_calls)] {
            let ends = ends(one_off.build().unwrap().stream("Go")).await;
            assert_eq!(ends, ["Be brief."], "{}", rig.backend.model);
        }
        let earlier =
            QueryOptions::new().history([Message::user("Hi"), Message::assistant("Yes?")]);
        for turn in [
            open(plain()).await.stream("Go"),
            with_tools().build().unwrap().stream("Go"),
            plain().build().unwrap().stream(agentkit::Query::from("Go").options(earlier)),
        ] {
            let mut ends = ends(turn).await;
            ends.retain(|end| end != "Hi");
            assert_eq!(ends, ["Be brief.", "Go"], "{}", rig.backend.model);
        }
    }
}

/// A prompt and five steps, whose results are "1" to "5". The last step makes `calls` calls.
fn steps(model: &str, calls: usize) -> Call {
    let mut messages = vec![Message::user("Go")];
    for step in 1..=5 {
        let calls = 0..if step == 5 { calls } else { 1 };
        let calls = calls.map(|call| ToolUse::new(format!("call_{step}_{call}"), "echo", "{}"));
        let results =
            calls.clone().map(|call| ToolResult::new(&call, [Block::text(step.to_string())]));
        messages.push(Message::new(Role::Assistant, calls.map(Block::tool_use)));
        messages.push(Message::new(Role::User, results.map(Block::tool_result)));
    }
    let mut request = Call::new(model, messages);
    request.instructions = Some("Be brief.".into());
    request
}

#[tokio::test]
async fn the_prefixes_that_a_request_asks_for_are_cached_within_four_marks() {
    for (rig, provider) in marking_rigs() {
        let send = async |points, calls| {
            let mut request = steps(rig.backend.model, calls);
            request.cache_points = points;
            provider.generate(request).for_each(|event| async { drop(event.unwrap()) }).await;
            rig.mock.last()
        };
        // The second point follows a reply, which can hold no mark.
        let (before, after) = (send([0, 3], 1).await, send([3, 6], 1).await);
        assert_eq!(cached_ends(&after), ["Be brief.", "1", "2", "5"], "{}", rig.backend.model);
        assert!(after.extends(&before));
        if rig.backend.protocol == Protocol::Claude {
            // The last mark is too far from the previous request's to find it.
            assert_eq!(cached_ends(&*send([3, 6], 12).await), ["1", "2", "4", "5"]);
        }
    }
}

#[tokio::test]
async fn a_server_that_routes_by_a_key_gets_one_for_each_session() {
    for (protocol, model, server, field) in [
        (Protocol::Responses, "gpt-5.5", None, "prompt_cache_key"),
        (Protocol::Chat, "gpt-5.2", None, "prompt_cache_key"),
        (Protocol::Chat, "mistral-medium-latest", Some(Server::mistral()), "prompt_cache_key"),
        (Protocol::Chat, "deepseek/deepseek-flash", Some(Server::openrouter()), "session_id"),
    ] {
        let rig = Rig::on(protocol, Mock::answer(|_| says("Hi"))).model(model);
        let provider = server.map_or(rig.backend.provider(), |server| chat(&rig, server));
        let agent = rig.builder().provider(provider).build().unwrap();
        let long_id = "ü".repeat(200);
        for id in ["one", "one", &long_id, &long_id] {
            finish(agent.open_session(id, QueryOptions::new()).await.unwrap().stream("Go")).await;
        }
        let requests = rig.mock.requests();
        let keys: Vec<_> = requests.iter().map(|each| each.json[field].as_str().unwrap()).collect();
        assert!(keys[0] == keys[1] && keys[1] != keys[2] && keys[2] == keys[3], "{keys:?}");
        assert!(
            !["cache_control", "breakpoint"].iter().any(|mark| requests[0].body.contains(mark))
        );
    }
}

#[test]
fn a_provider_describes_its_cache() {
    let caches = marking_rigs().into_iter().map(|(_, provider)| {
        let cache = provider.describe(None).cache.unwrap();
        (cache.lifetime, cache.min_tokens)
    });
    let expected = [5, 30, 30, 30, 5, 30].map(|minutes| (Duration::from_mins(minutes), 1024));
    assert_eq!(caches.collect::<Vec<_>>(), expected);
    assert_eq!(Rig::new(Protocol::Chat, []).backend.provider().describe(None).cache, None);
}

/// An agent that gains the tool `one` after its first result, `two` and `three` after its second, and
/// `four` with the prompt "More". A call of `one` waits for approval.
fn loading(rig: &Rig, provider: &Arc<dyn Provider>) -> AgentBuilder {
    let tools = hook::tools(|offer, turn| {
        let results = turn.messages().iter().flat_map(|message| message.tool_results()).count();
        let has_more = turn.messages().iter().any(|message| message.text() == "More");
        let due = [
            ("four", has_more),
            ("two", results > 1),
            ("three", results > 1),
            ("one", results > 0),
        ];
        for (name, _) in due.into_iter().filter(|(_, is_due)| *is_due) {
            offer.add(FunctionTool::raw(name, "Counts.", no_input(), |_, _| async { Ok("Done.") }));
        }
    });
    rig.builder().provider(provider.clone()).hook(tools).approver(|call| async move {
        if call.tool_use.name == "one" { Decision::Suspend } else { Decision::Allow }
    })
}

/// A rig for each way to add a tool, with its provider and a word that only this way sends.
fn loading_rigs() -> Vec<(Rig, Arc<dyn Provider>, &'static str)> {
    let calls = |name| Reply::new().thinking("Hm.").call(name, json!({}));
    let replies = [calls("echo"), calls("one"), calls("two"), says("Done."), calls("four")];
    let replies = replies.into_iter().chain(std::iter::repeat_n(says("Done."), 3));
    let rigs = [
        (Protocol::Claude, "claude-sonnet-5-6", None, "tool_definition"),
        (Protocol::Claude, "claude-sonnet-5-6", Some(Host::Foundry), "tool_addition"),
        (Protocol::Claude, "claude-sonnet-5", None, "tool_name"),
        (Protocol::Responses, "gpt-6.2-sol", None, "additional_tools"),
        (Protocol::Responses, "gpt-5.4", None, "additional_tools"),
    ];
    let rigs = rigs.map(|(protocol, model, host, word)| {
        let rig = Rig::new(protocol, replies.clone()).model(model);
        let provider = host.map_or(rig.backend.provider(), |host| {
            let builder = Claude::builder().host(host);
            Arc::new(builder.base_url(rig.mock.url()).api_key(KEY).model(model).build().unwrap())
        });
        (rig, provider, word)
    });
    rigs.into()
}

async fn load_tools(rig: &Rig, provider: &Arc<dyn Provider>) {
    let asked = finish(open(loading(rig, provider)).await.stream("Go")).await.approval.unwrap();
    let resume = Resume::new().decide(asked.id, Decision::Allow);
    finish(open(loading(rig, provider)).await.resume_turn(resume)).await;
    finish(open(loading(rig, provider)).await.stream("More")).await;
}

#[tokio::test]
async fn a_loaded_tool_extends_the_request_across_a_resume_a_turn_and_an_import() {
    for (rig, provider, word) in loading_rigs() {
        load_tools(&rig, &provider).await;
        let export = rig.session().await.export().await.unwrap();
        let agent = loading(&rig, &provider).build().unwrap();
        finish(agent.import_session(&export, Some("copy")).await.unwrap().stream("Again")).await;

        let requests = rig.mock.requests();
        let all = ["echo", "picture", "one", "two", "three", "four"];
        for (request, offered) in requests.iter().zip([2, 3, 5, 5, 6, 6, 6]) {
            assert_eq!(request.tools(), all[..offered], "{word}");
        }
        for pair in requests.windows(2) {
            assert!(pair[1].extends(&pair[0]), "{word}:\n{}\n{}", pair[0].body, pair[1].body);
            if !pair[1].body.contains("defer_loading") {
                assert!(prefix(&pair[1]).starts_with(&prefix(&pair[0])), "{word}");
            }
        }
        let thoughts = requests[6].items().into_iter().filter(|i| matches!(i, Item::Thinking(_)));
        assert_eq!(thoughts.count(), 4, "{word}");
        assert!(requests[6].body.contains(word));
    }
}

#[tokio::test]
async fn a_loaded_tool_stays_when_its_place_is_cut_off_and_can_be_forced() {
    for (rig, provider, word) in loading_rigs() {
        load_tools(&rig, &provider).await;
        let window = QueryOptions::new().context_truncator(SlidingWindowTruncator::new(5));
        finish(open(loading(&rig, &provider).options(window)).await.stream("Again")).await;
        let (before, cut) = (&rig.mock.requests()[5], rig.mock.last());
        assert!(cut.messages().len() < before.messages().len());
        assert_eq!((cut.tools().len(), &cut.json["tools"]), (6, &before.json["tools"]), "{word}");

        if rig.backend.model != "claude-sonnet-5-6" {
            let forced = QueryOptions::new().tool_choice(ToolChoice::Tool("two".into()));
            finish(open(loading(&rig, &provider).options(forced)).await.stream("Two")).await;
            let is_in_head = rig.mock.last().json["tools"].to_string().contains("two");
            assert_eq!(is_in_head, rig.backend.model != "gpt-6.2-sol");
        }
    }
}

#[tokio::test]
async fn a_gateway_that_refuses_a_form_is_asked_for_it_only_once() {
    for (protocol, model, word) in [
        (Protocol::Claude, "claude-sonnet-5-6", "tool_addition"),
        (Protocol::Claude, "claude-sonnet-4-6", "defer_loading"),
        (Protocol::Responses, "gpt-6.2-sol", "additional_tools"),
        (Protocol::Responses, "gpt-6.2-sol", "prompt_cache_breakpoint"),
        (Protocol::Chat, "gpt-6.1-terra", "prompt_cache_breakpoint"),
    ] {
        let gateway = Mock::answer(move |request| match request.results().len() {
            _ if request.body.contains(word) => {
                let error = json!({"error": {"message": format!("Unknown parameter: '{word}'.")}});
                Reply::raw(400, error.to_string())
            }
            0 | 1 => echoes("a"),
            _ => says("Done."),
        });
        let rig = Rig::on(protocol, gateway).model(model);
        finish(open(loading(&rig, &rig.backend.provider())).await.stream("Go")).await;
        let refused = rig.mock.requests().iter().filter(|each| each.body.contains(word)).count();
        assert_eq!((refused, rig.mock.last().tools().len()), (1, 5), "{word}");
    }
}
