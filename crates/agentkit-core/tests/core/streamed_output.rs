//! Partial values while a typed answer streams, and validators.

use std::sync::{Arc, Mutex};

use agentkit_core::hook::Verdict;
use agentkit_core::provider::{ProviderEvent, ProviderInfo, ProviderStream};
use fastrand::Rng;
use futures::StreamExt;

use crate::support::*;

/// Streams one reply in exactly these pieces.
struct Pieces(Vec<String>);

impl Provider for Pieces {
    fn describe(&self, _: Option<&str>) -> ProviderInfo {
        ProviderInfo::new("pieces", Some("pieces"))
    }

    fn generate(&self, _: Request) -> ProviderStream {
        let message = Message::assistant(self.0.concat());
        let done = ProviderEvent::done(message, Usage::default(), StopReason::END_TURN);
        let deltas = self.0.clone().into_iter().map(ProviderEvent::TextDelta);
        futures::stream::iter(deltas.chain([done]).map(Ok)).boxed()
    }
}

fn any_object() -> OutputSchema {
    OutputSchema::new(json!({"type": "object"})).unwrap()
}

fn one_reply(pieces: Vec<String>, schema: &OutputSchema) -> OutputStream<Value> {
    let once = QueryOptions::new().output_retries(0);
    let agent = Agent::builder().provider(Pieces(pieces)).options(once).build().unwrap();
    agent.stream("go").output_json_stream(schema)
}

fn by_character(text: &str) -> Vec<String> {
    text.chars().map(String::from).collect()
}

/// Each different partial value in turn, and the checked one.
async fn watch<T: 'static>(mut stream: OutputStream<T>) -> (Vec<Option<Value>>, Result<T>) {
    let mut seen = Vec::new();
    while stream.next().await.is_some() {
        seen.push(stream.partial().cloned());
    }
    seen.dedup();
    (seen, stream.finish().await.map(|output| output.value))
}

/// Whether `part` can become `whole` by growing at its end.
fn grows_into(part: &Value, whole: &Value) -> bool {
    let children_grow = |part: Vec<&Value>, whole: Vec<&Value>| {
        part.split_last().is_none_or(|(last, earlier)| {
            whole.starts_with(earlier)
                && whole.get(earlier.len()).is_some_and(|next| grows_into(last, next))
        })
    };
    match (part, whole) {
        (Value::String(part), Value::String(whole)) => whole.starts_with(part),
        (Value::Array(part), Value::Array(whole)) => {
            children_grow(part.iter().collect(), whole.iter().collect())
        }
        (Value::Object(part), Value::Object(whole)) => {
            part.keys().eq(whole.keys().take(part.len()))
                && children_grow(part.values().collect(), whole.values().collect())
        }
        _ => part == whole,
    }
}

fn pick<'a>(rng: &mut Rng, from: &[&'a str]) -> &'a str {
    from[rng.usize(..from.len())]
}

fn random_string(rng: &mut Rng) -> String {
    let parts = [
        "a",
        " ",
        "é",
        "語",
        "😀",
        "{",
        "}",
        "]",
        ",",
        ":",
        "</think>",
        "<think>",
        "```",
        r"\n",
        r"\\",
        r#"\""#,
        r"\/",
        r"\t",
        r"\b",
        r"\u00e9",
        r"\u0000",
        r"\ud83d\ude00",
        r"\uDBFF\uDFFF",
        r"\uD7FF",
    ];
    (0..rng.usize(..6)).map(|_| pick(rng, &parts)).collect()
}

/// JSON text in any of the spellings that the grammar allows.
fn random_json(rng: &mut Rng, depth: u8) -> String {
    let scalars = [
        "null",
        "true",
        "false",
        "0",
        "-0",
        "1250",
        "-17",
        "0.1",
        "2.5e-3",
        "1E+2",
        "1e300",
        "18446744073709551615",
        "123456789012345678901234567890",
    ];
    let value = match rng.u8(..if depth == 0 { 2 } else { 4 }) {
        0 => pick(rng, &scalars).to_owned(),
        1 => format!("\"{}\"", random_string(rng)),
        2 => {
            let items: Vec<_> = (0..rng.usize(..4)).map(|_| random_json(rng, depth - 1)).collect();
            format!("[{}{}]", items.join(","), pick(rng, &["", " "]))
        }
        _ => random_object(rng, depth - 1),
    };
    format!("{}{value}{}", pick(rng, &["", "", " ", "\r\n\t"]), pick(rng, &["", "", " ", "\n"]))
}

fn random_object(rng: &mut Rng, depth: u8) -> String {
    let members: Vec<_> = (0..rng.usize(..5))
        .map(|n| format!("\"{n}{}\" :{}", random_string(rng), random_json(rng, depth)))
        .collect();
    format!("{{{}{}}}", pick(rng, &["", "\n "]), members.join(", "))
}

fn random_split(rng: &mut Rng, text: &str) -> Vec<String> {
    let (mut characters, longest) = (text.chars().peekable(), [1, 3, 12, 200][rng.usize(..4)]);
    let mut pieces = Vec::new();
    while characters.peek().is_some() {
        pieces.push(characters.by_ref().take(rng.usize(..=longest)).collect());
    }
    pieces
}

#[tokio::test]
async fn partial_values_grow_into_what_serde_json_reads_however_the_text_is_split() {
    let settings = [
        ("", ""),
        ("\u{feff} ", "\n"),
        ("```json\n", "\n```"),
        ("Voilà, see [1] or\n{name}:\r\n``` JSON\r\n", "\r\n```\r\nIt is not {\"total\": 99}, no."),
        ("Here it is: ", "\n\nI used no <think> tag."),
        ("<think>\n{\"total\": 99}\n{\"a\": \"</think>", ""),
        ("[THINK]{\"total\": 99}[/THINK]", "\n<Thinking>\n{\"total\": 99}\n</Thinking>"),
    ];
    let schema = any_object();
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let (json, (before, after)) =
            (random_object(rng, 3), settings[rng.usize(..settings.len())]);
        let whole: Value = serde_json::from_str(&json).unwrap();
        let text = format!("{before}{json}{after}");
        let (seen, value) = watch(one_reply(random_split(rng, &text), &schema)).await;
        let seen: Vec<_> = seen.into_iter().skip(1).map(|value| value.expect(&text)).collect();
        assert!(seen.windows(2).all(|pair| grows_into(&pair[0], &pair[1])), "{text}: {seen:?}");
        assert_eq!((seen.last(), value.expect(&text)), (Some(&whole), whole.clone()), "{text}");
    }
}

#[tokio::test]
async fn damaged_json_never_ends_in_a_value_that_serde_json_would_not_read() {
    let schema = any_object();
    let mut broken = 0;
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let inner = random_object(rng, 2).replace("think>", "");
        let at = inner.floor_char_boundary(rng.usize(..inner.len()));
        let damage = pick(rng, &["\"", "\\", ",", ":", "]", "[", "\n", "é", "0", "x", r"\ud83d"]);
        let text = format!("{{\"a\":{}{damage}{},\"end\":1}}", &inner[..at], &inner[at..]);
        let (seen, _) = watch(one_reply(random_split(rng, &text), &schema)).await;
        let ended = seen.last().cloned().flatten().filter(|value| value["end"] == 1);
        assert_eq!(ended, serde_json::from_str(&text).ok(), "{text}");
        broken += usize::from(ended.is_none());
    }
    assert!((100..500).contains(&broken), "{broken}");
}

#[tokio::test]
async fn a_string_shows_as_it_is_written_and_a_number_only_when_whole() {
    let text = r#"{"a":"x\ud83d\ude00","n":[1250],"a":""}"#;
    let (seen, _) = watch(one_reply(by_character(text), &any_object())).await;
    assert_eq!(
        json!(seen),
        json!([
            null, {}, {"a": ""}, {"a": "x"}, {"a": "x😀"}, {"a": "x😀", "n": []},
            {"a": "x😀", "n": [1250]}, {"a": "", "n": [1250]}
        ])
    );
}

#[tokio::test]
async fn what_turns_out_not_to_be_the_answer_is_taken_back() {
    let deep = format!("{{\"a\":{}", "[".repeat(100_000));
    for (text, expected) in [
        ("{\"n\":9}\nNo.</think>{\"n\":1}", json!([null, {}, {"n": 9}, null, {}, {"n": 1}])),
        ("{\"n\":9 oops,\"m\":\n{\"n\":1}}", json!([null, {}, {"n": 9}, null])),
        ("[\n{\"n\":9},\n{\"n\":1}]", json!([null])),
        ("I would not say {\"n\":9} here.", json!([null])),
        ("A block of its own.{\"n\":1}", json!([null, {}, {"n": 1}])),
    ] {
        assert_eq!(json!(watch(one_reply(by_character(text), &any_object())).await.0), expected);
    }
    let (seen, value) = watch(one_reply(vec![deep], &any_object())).await;
    assert_eq!(seen, [None]);
    fails(value, ErrorKind::InvalidOutput, "recursion limit");
}

#[tokio::test]
async fn a_wrapped_root_is_unwrapped_and_each_reply_starts_again() {
    let provider = script([
        Say::text(r#"{"value": [7, "#).stop_reason(StopReason::PAUSE_TURN),
        Say::text(r#"{"value": [8, "#)
            .then_fail(Error::new(ErrorKind::InvalidOutput, "gave up").with_retryable(true)),
        Say::text(r#"{"value": [300]}"#),
        Say::text(r#"{"value": [1, 2]}"#),
    ]);
    let stream = builder(&provider).build().unwrap().stream("go").output_stream::<Vec<u8>>();
    let (seen, value) = watch(stream).await;
    assert_eq!(json!(seen), json!([null, [7], null, [8], null, [300], null, [1], [1, 2]]));
    assert_eq!(value.unwrap(), [1, 2]);
}

fn number(value: impl std::fmt::Display) -> Say {
    Say::text(format!("{{\"value\": {value}}}"))
}

async fn even(value: u8, _: hook::TurnContext) -> Result<Verdict> {
    tokio::task::yield_now().await;
    Ok(if value.is_multiple_of(2) {
        Verdict::Accept
    } else {
        Verdict::Retry(format!("{value} is odd"))
    })
}

#[tokio::test]
async fn validators_see_only_final_values_that_fit_and_send_them_back_in_order() {
    let calls = number(5).and_tool_call("a", json!({}));
    let provider = script([calls, number("\"x\""), number(3), number(2), number(4)]);
    let agent = builder(&provider).tool(Counter::default().tool("a"));
    let session =
        agent.options(QueryOptions::new().output_retries(3)).build().unwrap().default_session();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let stream =
        session.stream("go").output_stream::<u8>().validator(even).validator(move |value, _| {
            log.lock().unwrap().push(value);
            async move {
                Ok(if value > 2 { Verdict::Accept } else { Verdict::Retry("too small".into()) })
            }
        });
    assert_eq!(stream.finish().await.unwrap().value, 4);
    assert_eq!(*seen.lock().unwrap(), [2, 4]);
    let prompts: Vec<_> = provider.requests().iter().map(|request| last(request).text()).collect();
    assert!(prompts[2].contains("not valid"), "{prompts:?}");
    assert_eq!(prompts[3..], ["3 is odd", "too small"]);
}

#[tokio::test]
async fn a_value_that_is_never_accepted_fails_the_turn_and_commits_nothing() {
    let session = builder(&script([1, 3, 5, 2].map(number))).build().unwrap().default_session();
    let output = session.stream("go").output_stream::<u8>().validator(even).finish().await;
    let error = fails(output, ErrorKind::InvalidOutput, "5 is odd");
    assert_eq!(error.raw_output(), Some(r#"{"value": 5}"#));
    let down = |_, _| async { Err(Error::new(ErrorKind::Hook, "the database is down")) };
    let output = session.stream("go").output_stream::<u8>().validator(down).finish().await;
    fails(output, ErrorKind::Hook, "database");
    assert!(session.history().await.unwrap().is_empty());

    let agent = builder(&script([number(1).stop_reason(StopReason::REFUSAL)])).build().unwrap();
    let output = agent.stream("go").output_stream::<u8>().validator(even).finish().await;
    fails(output, ErrorKind::Refused, "refused");
}

#[tokio::test]
async fn the_earlier_part_of_a_paused_reply_cannot_hide_a_value_from_the_validator() {
    let paused = Say::text("<think>Searching").stop_reason(StopReason::PAUSE_TURN);
    let agent = builder(&script([paused, number(3), number(2)])).build().unwrap();
    assert_eq!(
        agent.stream("go").output_stream::<u8>().validator(even).finish().await.unwrap().value,
        2
    );
}

#[tokio::test]
async fn a_typed_turn_can_be_steered_and_a_resumed_one_validated() {
    let provider = script([call("a"), number(1), number(2), number(3), number(4)]);
    let agent = builder(&provider).tool(Counter::default().tool("a"));
    let session =
        agent.approver(|_| async { Decision::Suspend }).build().unwrap().default_session();
    fails(
        session.stream("go").output_stream::<u8>().finish().await,
        ErrorKind::TurnPending,
        "suspended",
    );
    let id = session.pending().await.unwrap().unwrap().approval.unwrap().id;
    let stream =
        session.resume_turn(Resume::new().decide(id, Decision::Allow)).output_stream::<u8>();
    stream.handle().queue("A larger one.").unwrap();
    assert_eq!(stream.validator(even).finish().await.unwrap().value, 4);
}

#[tokio::test]
async fn a_late_validator_ends_the_turn_with_one_error() {
    let session = builder(&script([number(3)])).build().unwrap().default_session();
    let mut stream = session.stream("go").output_stream::<u8>();
    stream.next().await.unwrap().unwrap();
    let mut stream = stream.validator(even);
    fails(stream.next().await.unwrap(), ErrorKind::Config, "before the stream's first event");
    assert!(stream.next().await.is_none());
    fails(stream.finish().await, ErrorKind::Config, "before the stream's first event");
    assert!(session.history().await.unwrap().is_empty());
}
