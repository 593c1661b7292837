//! A refused turn stays in the history, and no later request holds any of it.

use crate::context::is_summary;
use crate::support::*;

const FLAGGED: &str = "FLAGGED";

fn is_flagged(request: &Request) -> bool {
    json!(request.messages).to_string().contains(FLAGGED)
}

/// Refuses every request that holds `FLAGGED`. It calls the tools that the prompt names, in order.
fn classifier() -> ScriptedProvider {
    ScriptedProvider::from_fn(|request| {
        if is_flagged(request) {
            return Say::text("No.").stop_reason(StopReason::REFUSAL);
        }
        let this_turn = request.messages.iter().rev().take_while(|m| !m.is_prompt()).count();
        let prompt = request.messages.iter().rfind(|m| m.is_prompt()).unwrap().text();
        match prompt.strip_prefix("call ").and_then(|names| names.split(' ').nth(this_turn / 2)) {
            Some(name) => call(name),
            None => Say::text("Yes."),
        }
    })
}

fn agent(provider: &ScriptedProvider) -> AgentBuilder {
    builder(provider).tool(tool("fetch", |_, _| async { Ok(FLAGGED.to_owned()) }).read_only())
}

async fn say(session: &Session, prompt: &str) -> StopReason {
    session.stream(prompt).finish_partial().await.unwrap().stop_reason
}

/// The texts of the request that one more prompt makes.
async fn next_request(session: &Session, provider: &ScriptedProvider) -> Vec<String> {
    assert_eq!(say(session, "next").await, StopReason::END_TURN);
    texts(&provider.requests().last().unwrap().messages)
}

async fn export(session: &Session) -> Value {
    serde_json::from_str(&session.export().await.unwrap()).unwrap()
}

/// Removes what release 0.1.0 does not write.
fn as_released(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(as_released),
        Value::Object(fields) => {
            fields.retain(|key, value| key != "left_out" && value["format"] != "agentkit.refusal");
            fields.values_mut().for_each(as_released);
        }
        _ => {}
    }
}

#[tokio::test]
async fn it_stays_out_after_a_resume_a_fork_a_rewrite_and_an_import() {
    for released in [false, true] {
        let (provider, store) = (classifier(), MemoryStore::new());
        let agent =
            agent(&provider).session_manager(SessionManager::new(store.clone())).build().unwrap();
        let first = new_session(&agent).await;
        for prompt in ["one", "call fetch", "two", FLAGGED] {
            say(&first, prompt).await;
        }
        let mut exported = export(&first).await;
        if released {
            as_released(&mut exported);
        }
        let session = agent.import_session(&exported.to_string(), Some("copy")).await.unwrap();
        assert_eq!(session.history().await.unwrap().len(), 10);

        // A fork's record has its parent's messages without their turns.
        let (rewritten, edited) = (session.fork().await.unwrap(), session.fork().await.unwrap());
        store.put(&store.get(&key(&rewritten)).await.unwrap()).await.unwrap();
        let mut record = store.get(&key(&edited)).await.unwrap();
        record.state.history = record.state.history.iter().skip(2).cloned().collect();
        store.put(&record).await.unwrap();
        assert_eq!(next_request(&edited, &provider).await, ["two", "Yes.", "next"]);

        for session in [session.fork().await.unwrap(), rewritten, session, first] {
            assert_eq!(
                next_request(&session, &provider).await,
                ["one", "Yes.", "two", "Yes.", "next"]
            );
        }
    }
}

#[tokio::test]
async fn it_stays_out_of_a_history_that_the_release_rewrote() {
    let provider = classifier();
    let agent = agent(&provider).build().unwrap();
    let session = new_session(&agent).await;
    for prompt in ["secret", FLAGGED, "two"] {
        say(&session, prompt).await;
    }
    let redacted: History = session.history().await.unwrap().iter().skip(2).cloned().collect();
    let mut exported = export(&session).await;
    let entry = json!({"kind": "history", "version": 1, "required": true, "data": redacted});
    exported["log"].as_array_mut().unwrap().push(entry);
    as_released(&mut exported);
    let session = agent.import_session(&exported.to_string(), Some("copy")).await.unwrap();
    assert_eq!(next_request(&session, &provider).await, ["two", "Yes.", "next"]);
}

#[tokio::test]
async fn it_stays_out_of_a_history_that_the_caller_keeps() {
    let provider = classifier();
    let (agent, mut history) = (agent(&provider).build().unwrap(), History::new());
    for prompt in ["one", "call fetch", "two"] {
        let query = Query::new(prompt).options(QueryOptions::new().history(history.clone()));
        history
            .extend(agent.stream(query).finish_partial().await.unwrap().messages.iter().cloned());
        history = serde_json::from_value(json!(history)).unwrap();
    }
    assert_eq!(texts(&provider.requests().last().unwrap().messages), ["one", "Yes.", "two"]);
    assert_eq!(history.len(), 8);
}

fn compacting(provider: &ScriptedProvider) -> Agent {
    let long = tool("long", |_, _| async { Ok("x".repeat(1200)) });
    agent(provider)
        .tool(long)
        .compaction(Compaction::new().max_message_tokens(1000))
        .build()
        .unwrap()
}

#[tokio::test]
async fn the_summariser_does_not_read_it_and_a_summary_that_did_is_not_sent() {
    let provider = classifier();
    let (agent, long) = (compacting(&provider), "y".repeat(1200));
    let session = new_session(&agent).await;
    for prompt in [&long, FLAGGED, &long, &long] {
        say(&session, prompt).await;
    }
    assert!(provider.requests().iter().any(is_summary));
    assert_eq!(provider.requests().iter().filter(|request| is_flagged(request)).count(), 1);
    let summaries = || provider.requests().iter().filter(|request| is_summary(request)).count();
    let before = summaries();
    next_request(&agent.resume_session(session.id()).await.unwrap(), &provider).await;
    assert_eq!(summaries(), before, "the stored summary is used");

    let mut exported = export(&session).await;
    as_released(&mut exported);
    let log = exported["log"].as_array_mut().unwrap();
    log.iter_mut().rfind(|entry| entry["kind"] == "compaction").unwrap()["data"]["text"] =
        json!(FLAGGED);
    let released = agent.import_session(&exported.to_string(), Some("copy")).await.unwrap();
    next_request(&released, &provider).await;
}

#[tokio::test]
async fn a_summary_that_was_written_inside_it_goes_with_it() {
    let calls = Counter::default();
    let provider = ScriptedProvider::from_fn(move |request| match () {
        () if is_summary(request) => Say::text("Gist."),
        () if texts(&request.messages)[0] == "next" => Say::text("Yes."),
        () if calls.add() < 5 => call("long"),
        () => Say::text("No.").stop_reason(StopReason::REFUSAL),
    });
    let session = compacting(&provider).default_session();
    assert_eq!(say(&session, "task").await, StopReason::REFUSAL);
    assert!(provider.requests().iter().any(is_summary));
    let sent = next_request(&session, &provider).await;
    assert!(
        sent.len() == 2 && sent[1].ends_with("- long: 4 call(s), whose details are left out"),
        "{sent:?}"
    );
}

#[tokio::test]
async fn a_refused_summary_gives_way_to_truncation() {
    let provider = ScriptedProvider::from_fn(|request| match is_summary(request) {
        true => Say::text("No.").stop_reason(StopReason::REFUSAL),
        false => Say::text("Yes."),
    });
    let session = compacting(&provider).default_session();
    for _ in 0..6 {
        assert_eq!(say(&session, &"y".repeat(1200)).await, StopReason::END_TURN);
        assert!(provider.requests().last().unwrap().messages.len() <= 3);
    }
}

#[tokio::test]
async fn a_refused_summary_is_written_without_interrupted_turns_which_then_stay_out() {
    let (provider, long) = (classifier(), "y".repeat(2400));
    let earlier = [
        Message::user("answered"),
        Message::assistant("Yes."),
        Message::user(format!("{FLAGGED} {long}")),
    ];
    let sessions = SessionManager::new(MemoryStore::new());
    let with_budget = |tokens| {
        let compaction = Compaction::new().max_message_tokens(tokens);
        agent(&provider).session_manager(sessions.clone()).compaction(compaction).build().unwrap()
    };
    let options = QueryOptions::new().history(History::from_iter(earlier));
    let session = with_budget(1000).open_session("one", options).await.unwrap();
    assert_eq!(say(&session, &long).await, StopReason::END_TURN);

    let roomy = with_budget(100_000).resume_session("one").await.unwrap();
    next_request(&roomy, &provider).await;
    let summary = provider.requests().into_iter().rfind(is_summary).unwrap();
    assert!(summary.messages.iter().any(|message| message.text().contains("answered")));
}

fn resumable(provider: &ScriptedProvider) -> Session {
    let sessions = SessionManager::new(MemoryStore::new()).resumable(true);
    agent(provider).session_manager(sessions).build().unwrap().default_session()
}

#[tokio::test]
async fn a_turn_that_failed_as_refused_stays_out_when_it_is_kept() {
    let filtered = Say::error(Error::new(ErrorKind::Refused, "filtered"));
    let provider = script([filtered, Say::text("Yes.")]);
    let session = resumable(&provider);
    fails(session.stream(FLAGGED).finish().await, ErrorKind::Refused, "filtered");
    session.keep_pending().await.unwrap();
    assert_eq!(next_request(&session, &provider).await, ["next"]);

    let provider = classifier();
    let session = resumable(&provider);
    let typed = session
        .stream(FLAGGED)
        .output_json(&OutputSchema::new(json!({"type": "object"})).unwrap())
        .await;
    fails(typed, ErrorKind::Refused, "refused");
    session.keep_pending().await.unwrap();
    assert_eq!(next_request(&session, &provider).await, ["next"]);
}

#[tokio::test]
async fn two_refusals_in_a_row_take_the_unanswered_turn_before_them_along() {
    let provider = classifier();
    let session = resumable(&provider);
    say(&session, "one").await;
    let mut stream = session.stream("call fetch");
    until(&mut stream, "tool_result").await;
    drop(stream);
    session.keep_pending().await.unwrap();
    for _ in 0..2 {
        assert_eq!(say(&session, "harmless").await, StopReason::REFUSAL);
    }
    assert_eq!(next_request(&session, &provider).await, ["one", "Yes.", "next"]);
}
