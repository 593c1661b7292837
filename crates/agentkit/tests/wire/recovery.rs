//! Requests that a server turns away, and how the loop changes them so that the session goes on.

use agentkit::{
    AgentBuilder, Block, Compaction, ErrorKind, FunctionTool, Message, Query, QueryOptions,
    StopReason, TokenTruncator, Value, http::error_from_body, json,
};
use agentkit_mock::{
    Dialect, FLAGGED, Fault, Mock, Protocol, Reply, Request, Stop, damaged_png, png,
};

use crate::rig::{Rig, drain, echoes, finish, kind, no_input, open, says, shown};

on_each_protocol!(
    a_refused_turn_is_stored_and_never_sent_again,
    an_image_that_the_server_refuses_becomes_a_note_for_good,
    a_refused_image_in_the_prompt_is_the_callers_error,
    too_many_images_cost_the_older_ones,
    a_413_drops_the_oldest_attachments_first,
    a_413_for_text_drops_messages,
    a_413_that_nothing_can_cure_keeps_its_kind,
    every_servers_overflow_shrinks_the_view,
);

/// The status and body with which each server reports an overflow.
pub fn overflows() -> Vec<(u16, Value)> {
    let saying = |text: &str| json!({"error": {"type": "invalid_request_error", "message": text}});
    let flat = |text: &str| json!({"object": "error", "message": text, "code": 400});
    let tgi = "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8192.";
    vec![
        (400, saying("prompt is too long: 9000 tokens > 8192 maximum")),
        (400, json!({"error": {"code": "context_length_exceeded", "message": "Too long."}})),
        (400, json!({"error": {"type": "exceed_context_size_error", "message": "Too long."}})),
        (400, saying("The input token count (9000) exceeds the maximum number of tokens allowed")),
        (400, flat("The prompt (length 9000) is longer than the maximum model length of 8192.")),
        (
            400,
            flat(
                "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
            ),
        ),
        (400, json!({"error": "the prompt is longer than the context length currently available"})),
        (400, json!({"message": "Input is too long for requested model."})),
        (422, json!({"error": tgi, "error_type": "validation"})),
    ]
}

#[test]
fn flagged_input_and_a_full_flex_tier_have_their_kinds() {
    let kind = |status, body: Value| error_from_body(status, &body.to_string()).kind();
    let flagged =
        json!({"error": {"code": 403, "message": "Flagged.", "metadata": {"reasons": ["x"]}}});
    assert_eq!(kind(403, flagged.clone()), ErrorKind::Refused);
    assert_eq!(kind(200, flagged), ErrorKind::Refused);
    assert_eq!(kind(403, json!({"error": {"code": 403, "message": "No."}})), ErrorKind::Auth);
    assert_eq!(
        kind(498, json!({"error": {"message": "Capacity exceeded."}})),
        ErrorKind::Overloaded
    );
}

fn with_policy(agent: AgentBuilder, compacts: bool) -> AgentBuilder {
    match compacts {
        true => agent.compaction(Compaction::new()),
        false => agent.options(QueryOptions::new().context_truncator(TokenTruncator::new())),
    }
}

/// An agent whose tool `look` returns a PNG of so many `bytes`, or a `damaged` one.
fn looking(rig: &Rig) -> AgentBuilder {
    rig.builder().tool(FunctionTool::raw("look", "Looks.", no_input(), |input, _| async move {
        let mut image = if input["damaged"] == true { damaged_png() } else { png(100, 100) };
        image.resize(input["bytes"].as_u64().unwrap_or(100) as usize, 0);
        Ok(Block::image_data("image/png", image))
    }))
}

fn looks(input: Value) -> Reply {
    Reply::new().call("look", input)
}

/// The request's attachments in order: `i` for an image, and `n` for a note in place of one.
fn attachments(request: &Request) -> String {
    let images = request.body.match_indices("iVBORw0KGg").map(|(at, _)| (at, 'i'));
    let notes = request.body.match_indices("An attachment was left out").map(|(at, _)| (at, 'n'));
    let mut found: Vec<_> = images.chain(notes).collect();
    found.sort_unstable();
    found.into_iter().map(|(_, letter)| letter).collect()
}

fn long_history() -> Query {
    let pair = [Message::user("word ".repeat(200)), Message::assistant("word ".repeat(200))];
    let history: Vec<_> = std::iter::repeat_n(pair, 20).flatten().collect();
    Query::new("Go").options(QueryOptions::new().history(history))
}

async fn a_refused_turn_is_stored_and_never_sent_again(protocol: Protocol) {
    let rig = Rig::new(protocol, [says("Hi."), echoes(FLAGGED), says("Unused."), says("Sure.")]);
    finish(rig.session().await.stream("Hello")).await;
    assert_eq!(
        finish(rig.session().await.stream("Fetch it")).await.stop_reason,
        StopReason::REFUSAL
    );
    assert_eq!(finish(rig.session().await.stream("Something else")).await.text, "Sure.");
    let body = &rig.mock.last().body;
    assert!(body.contains("Hi.") && !body.contains("Fetch it") && !body.contains("cannot help"));
    let history = rig.session().await.history().await.unwrap();
    let note_of_the_call = history.iter().filter(|message| !message.is_public());
    assert_eq!((history.len(), note_of_the_call.count()), (9, 1));
}

async fn an_image_that_the_server_refuses_becomes_a_note_for_good(protocol: Protocol) {
    let (good, damaged) = (|| looks(json!({})), looks(json!({"damaged": true})));
    let mut rig = Rig::new(protocol, [good(), damaged, says("Done."), good(), says("Done.")]);
    rig.refusals = 1;
    let (events, turn) = drain(open(looking(&rig)).await.stream("Look")).await;
    assert_eq!((turn.unwrap().text.as_str(), &*attachments(&rig.mock.last())), ("Done.", "in"));
    assert_eq!(events.iter().filter(|event| kind(event) == "retry").count(), 1);

    let resumed = open(looking(&rig)).await;
    finish(resumed.stream("Look again")).await;
    assert_eq!(attachments(&rig.mock.last()), "ini");
    assert!(!json!(resumed.history().await.unwrap()).to_string().contains("left out"));
}

async fn a_refused_image_in_the_prompt_is_the_callers_error(protocol: Protocol) {
    let mut rig = Rig::new(protocol, [says("Sure.")]);
    rig.refusals = 2;
    rig.sessions = rig.sessions.clone().resumable(true);
    let session = rig.session().await;
    let prompt = Message::user("What is it?").with(Block::image_data("image/png", damaged_png()));
    assert_eq!(
        session.stream(prompt).finish().await.unwrap_err().kind(),
        ErrorKind::InvalidRequest
    );
    assert_eq!(rig.request_count(), 1);

    session.keep_pending().await.unwrap();
    assert_eq!(finish(session.stream("Something else")).await.text, "Sure.");
    assert_eq!(attachments(&rig.mock.last()), "n");
}

async fn too_many_images_cost_the_older_ones(protocol: Protocol) {
    let refusal =
        json!({"error": {"message": "At most 2 image(s) may be provided in one request."}});
    let mock = Mock::answer(move |request| match attachments(request) {
        sent if sent.matches('i').count() > 2 => Reply::raw(400, refusal.to_string()),
        sent if sent.len() < 5 => looks(json!({})),
        _ => says("Done."),
    });
    let rig = Rig::on(protocol, mock);
    finish(open(looking(&rig)).await.stream("Look")).await;
    assert_eq!(attachments(&rig.mock.last()), "nnnni");
}

/// Answers 413 to a body of more than `limit` bytes.
fn limited(limit: usize, answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Mock {
    Mock::answer(move |request| match request.body.len() > limit {
        true => Reply::error(Fault::TooLarge),
        false => answer(request),
    })
}

async fn a_413_drops_the_oldest_attachments_first(protocol: Protocol) {
    for compacts in [false, true] {
        let mock = limited(320_000, |request| match attachments(request).len() {
            ..12 => looks(json!({"bytes": 34_000})),
            _ => says("Done."),
        });
        let rig = Rig::on(protocol, mock);
        for prompt in ["Look", "Thanks"] {
            let session = open(with_policy(looking(&rig), compacts)).await;
            assert_eq!(finish(session.stream(prompt)).await.text, "Done.");
        }
        let sent = attachments(&rig.mock.last());
        assert!(sent.starts_with("nnn") && sent.ends_with("iii") && !sent.contains("in"), "{sent}");
        assert_eq!(rig.request_count(), 15, "one 413 is enough for later steps and handles");
    }
}

async fn a_413_for_text_drops_messages(protocol: Protocol) {
    for compacts in [false, true] {
        let rig = Rig::on(protocol, limited(15_000, |_| says("Done.")));
        let agent = with_policy(rig.builder(), compacts).build().unwrap();
        assert_eq!(finish(agent.stream(long_history())).await.text, "Done.");
    }
}

async fn a_413_that_nothing_can_cure_keeps_its_kind(protocol: Protocol) {
    let rig = Rig::on(protocol, limited(15_000, |_| says("Done.")));
    let image = Block::image_data("image/png", [png(100, 100), vec![0; 20_000]].concat());
    for (agent, query) in [
        (rig.builder(), long_history()),
        (with_policy(rig.builder(), false), Message::user("What is it?").with(image).into()),
    ] {
        let error = agent.build().unwrap().stream(query).finish().await.unwrap_err();
        assert_eq!((error.kind(), error.status()), (ErrorKind::LimitExceeded, Some(413)));
    }
    assert_eq!(rig.request_count(), 2);
}

async fn every_servers_overflow_shrinks_the_view(protocol: Protocol) {
    for (status, body) in overflows() {
        let rig = Rig::new(protocol, [Reply::raw(status, body.to_string()), says("Done.")]);
        let turn = with_policy(rig.builder(), false).build().unwrap().stream(long_history());
        assert_eq!(
            turn.finish().await.unwrap_or_else(|error| panic!("{body}: {error}")).text,
            "Done."
        );
        assert!(rig.mock.last().tokens() < rig.mock.requests()[0].tokens());
    }
}

#[tokio::test]
async fn a_reply_that_fills_the_window_is_an_overflow_only_for_a_context_policy() {
    for (protocol, dialect) in
        [(Protocol::Claude, Dialect::OpenAi), (Protocol::Chat, Dialect::Mistral)]
    {
        let stub = || says("The beg").stop(Stop::WindowFull);
        let script = [stub(), stub(), says("Whole."), stub()];
        let mut rig =
            Rig::on(protocol, agentkit_mock::Options::default().dialect(dialect).script(script));
        rig.backend.dialect = dialect;
        let turn = finish(rig.agent().stream(long_history())).await;
        assert_eq!(turn.stop_reason, StopReason::CONTEXT_WINDOW_EXCEEDED);

        let agent = with_policy(rig.builder(), false).build().unwrap();
        let (events, turn) = drain(agent.stream(long_history())).await;
        let turn = turn.unwrap();
        assert_eq!((&*shown(&events), &*turn.text, turn.ledger.len()), ("Whole.", "Whole.", 2));
        let error = agent.stream("Go").finish().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ContextOverflow);
    }
}

#[tokio::test]
async fn a_reply_that_the_server_gave_up_on_is_discarded_and_asked_for_again() {
    let failed = || {
        says(r#"{"a"#).edit(|events| {
            events.iter_mut().for_each(|e| *e = e.replace("end_turn", "schema_enforcement_failed"));
        })
    };
    let rig = Rig::new(Protocol::Claude, [failed(), failed(), says("Whole."), failed()]);
    let (events, turn) = drain(rig.agent().stream("Go")).await;
    let turn = turn.unwrap();
    assert_eq!((&*shown(&events), turn.messages.len(), turn.ledger.len()), ("Whole.", 2, 3));
    assert_eq!(rig.mock.last().body, rig.mock.requests()[0].body);

    let once = Query::new("Go").options(QueryOptions::new().output_retries(0));
    assert_eq!(
        rig.agent().stream(once).finish().await.unwrap_err().kind(),
        ErrorKind::InvalidOutput
    );
}
