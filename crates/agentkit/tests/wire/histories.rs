//! Random conversations that move between providers: every request is one that the vendor takes.

use std::sync::Arc;

use agentkit::{
    Agent, Block, Fallback, History, Message, Query, QueryOptions, SlidingWindowTruncator,
    TokenTruncator, json,
};
use agentkit_mock::{Dialect, Fault, Item, Options, Protocol, Reply, Request, Stop};
use fastrand::Rng;

use crate::rig::{PDF, PNG, Rig, echoes, finish, says};

on_each_protocol!(a_window_of_any_size_starts_with_a_prompt_and_keeps_the_newest);

fn assert_window(request: &Request, newest: &str) {
    let items = request.items();
    assert!(matches!(items[1], Item::User(_)), "{items:#?}");
    assert!(
        items.iter().any(|item| matches!(item, Item::User(text) if text.contains(newest))),
        "{items:#?}"
    );
}

async fn a_window_of_any_size_starts_with_a_prompt_and_keeps_the_newest(protocol: Protocol) {
    let rig = Rig::new(protocol, [echoes("a").call("echo", json!({"text": "b"})), says("Done.")]);
    let history = rig.succeeds().await.messages;
    let agent = rig.agent();
    for size in 1..=5 {
        rig.mock.push([says("Ok.")]);
        let window = SlidingWindowTruncator::new(size);
        let options = QueryOptions::new().history(history.clone()).context_truncator(window);
        finish(agent.stream(Query::new("Newest").options(options))).await;
        assert_window(&rig.mock.last(), "Newest");
        assert_eq!(rig.mock.last().results().len(), if size == 5 { 2 } else { 0 });
    }
}

/// Ids as servers really make them: repeated, long, or with characters that others refuse.
const ODD_IDS: [&str; 4] = [
    "call_0",
    "functions.echo:0",
    "functions_echo_0",
    "chatcmpl-tool-0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef",
];

const ODD_ARGUMENTS: [&str; 7] = [
    "",
    "[]",
    r#"{"text":"#,
    r#"{"text":"a"}{"text":"b"}"#,
    r#"{"text":"half a pair \ud83d"}"#,
    r#"{"text":1e999}"#,
    "{\"text\":\"a raw\nline end\"}",
];

/// A reply that follows from the request's size alone, so that a seed replays whatever the ports.
fn random_reply(request: &Request) -> Reply {
    let items = request.items();
    let seed = request
        .prompt()
        .bytes()
        .fold(items.len() as u64, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let mut random = Rng::with_seed(seed);
    let mut reply = Reply::new();
    for _ in 0..random.u8(..4) {
        reply = match random.u8(..8) {
            0 | 1 => reply.thinking("A thought."),
            2 => reply.thinking(""),
            3 => reply.redacted_thinking(),
            4 => reply.server_search("cats"),
            5 => reply.text(random.choice(["", " ", "\n\n"]).unwrap()),
            _ => reply.text("Some words. "),
        };
    }
    // A window can hide the turn's earlier steps, so a step is followed by a call only now and then.
    let opens_turn = items.last().is_some_and(|item| !matches!(item, Item::Result { .. }));
    let calls = if opens_turn || request.index.is_multiple_of(3) { random.usize(..4) } else { 0 };
    for position in 0..calls {
        reply = match random.u8(..8) {
            0 => reply.call("picture", json!({})),
            1 => reply.call_text("echo", random.choice(ODD_ARGUMENTS).unwrap()),
            2 => reply.call("no.such tool", json!({})),
            3 | 4 if request.protocol == Protocol::Chat => reply.call_with_id(
                ODD_IDS[position + seed as usize % 2],
                "echo",
                json!({"text": "odd"}),
            ),
            _ => reply.call("echo", json!({"text": random.choice(["", " ", "text"]).unwrap()})),
        };
    }
    match random.u8(..12) {
        0 => reply.stop(Stop::MaxTokens),
        1 => reply.stop(Stop::Refusal),
        _ => reply,
    }
}

fn random_prompt(random: &mut Rng, text: &str, dialect: Dialect) -> Message {
    let prompt = Message::user(text);
    match random.u8(..8) {
        0 => prompt.with(Block::text(" ")),
        1 if dialect != Dialect::DeepSeek => prompt.with(Block::image_data("image/png", PNG)),
        2 if dialect == Dialect::OpenAi => prompt.with(Block::pdf_data(PDF)),
        _ => prompt,
    }
}

fn servers() -> Vec<(Rig, Agent)> {
    let servers = [
        (Protocol::Claude, Dialect::OpenAi, "claude-sonnet-5-6"),
        (Protocol::Claude, Dialect::OpenAi, "claude-sonnet-4-6"),
        (Protocol::Responses, Dialect::OpenAi, "gpt-6.2-sol"),
        (Protocol::Chat, Dialect::OpenAi, "gpt-6.1-terra"),
        (Protocol::Chat, Dialect::DeepSeek, "deepseek-flash"),
        (Protocol::Chat, Dialect::Gemini, "gemini-3.8-flash"),
        (Protocol::Chat, Dialect::Mistral, "mistral-medium-latest"),
    ];
    let start = |(protocol, dialect, model)| {
        let mock = Options::default().dialect(dialect).answer(random_reply);
        let mut rig = Rig::on(protocol, mock).model(model);
        rig.backend.dialect = dialect;
        let agent = rig.agent();
        (rig, agent)
    };
    servers.map(start).into()
}

/// Runs one turn, and returns its messages as a store would give them back.
async fn turn((rig, agent): &(Rig, Agent), prompt: Message, options: QueryOptions) -> Vec<Message> {
    let (text, first) = (prompt.content[0].as_text().unwrap().to_owned(), rig.request_count());
    let outcome = agent.stream(Query::new(prompt).options(options)).finish_partial().await;
    rig.mock.assert_valid();
    let turn = outcome.unwrap_or_else(|error| panic!("{text} on {}: {error}", rig.backend.model));
    rig.mock.requests()[first..].iter().for_each(|request| assert_window(request, &text));
    let stored = |message: &Arc<Message>| {
        serde_json::from_str(&serde_json::to_string(message).unwrap()).unwrap()
    };
    turn.messages.iter().map(stored).collect()
}

async fn random_history(servers: &[(Rig, Agent)], seed: u64, truncates: bool) -> History {
    let mut random = Rng::with_seed(seed);
    let mut history = History::new();
    let mut server = &servers[0];
    for number in 0..5 {
        if random.bool() {
            server = random.choice(servers).unwrap();
        }
        let options = QueryOptions::new().history(history.clone());
        let options = match random.u8(..6) {
            0 if truncates => {
                options.context_truncator(SlidingWindowTruncator::new(random.usize(1..9)))
            }
            1 if truncates => options
                .context_truncator(TokenTruncator::new().max_message_tokens(random.u64(100..2000))),
            2 if truncates => {
                options.allowed_tools(random.choice([&["echo"][..], &[]]).unwrap().to_vec())
            }
            _ => options,
        };
        let text = format!("Seed {seed}, turn {number}");
        let prompt = random_prompt(&mut random, &text, server.0.backend.dialect);
        turn(server, prompt, options).await.into_iter().for_each(|message| history.push(message));
    }
    history
}

#[tokio::test]
async fn a_conversation_may_change_provider_window_and_tools_at_any_turn() {
    let servers = servers();
    for seed in 0..200 {
        random_history(&servers, seed, true).await;
    }
}

#[tokio::test]
async fn any_history_at_any_window_size_suits_every_provider() {
    let servers = servers();
    for seed in 1000..1012 {
        let history = random_history(&servers, seed, false).await;
        for size in 1..=history.len() + 1 {
            let window = SlidingWindowTruncator::new(size);
            let options = QueryOptions::new().history(history.clone()).context_truncator(window);
            for server in &servers {
                server.0.mock.push([says("Ok.")]);
                turn(server, Message::user(format!("Seed {seed}, size {size}")), options.clone())
                    .await;
            }
        }
    }
}

#[tokio::test]
async fn any_provider_can_take_over_in_the_middle_of_a_turn() {
    let servers = servers();
    for (first, _) in &servers {
        for (second, _) in servers.iter().filter(|(second, _)| !std::ptr::eq(first, second)) {
            let step = || Reply::new().thinking("Hm.").call("echo", json!({"text": "a"}));
            first.mock.push([step(), Reply::error(Fault::Quota), Reply::error(Fault::Quota)]);
            second.mock.push([step(), says("Done.")]);
            let providers = Fallback::new(first.backend.provider());
            let providers = providers.or(second.backend.provider(), second.backend.model);
            let turn =
                first.builder().provider(providers).build().unwrap().stream("Go").finish().await;
            second.mock.assert_valid();
            assert_eq!(turn.unwrap().text, "Done.");
            assert_eq!(second.mock.last().results(), ["a", "a"]);
        }
    }
}
