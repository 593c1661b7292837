use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use agentkit_core::provider::{PromptCache, ProviderInfo, ProviderStream};
use agentkit_core::telemetry::{CacheMiss, ProviderCallReport, TurnReport};

use crate::support::*;

const RECALL: &str = "recall_cleared";
const LIFETIME: Duration = Duration::from_secs(300);

/// A scripted provider that says it has a prompt cache.
struct Caching(ScriptedProvider, Duration);

impl Provider for Caching {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let mut info = self.0.describe(model);
        info.cache = Some(PromptCache::new(self.1, 1024));
        info
    }

    fn generate(&self, request: Request) -> ProviderStream {
        self.0.generate(request)
    }
}

/// The prompt `work N` makes N calls of `write`, and `call NAME INPUT` makes that one call.
fn model() -> ScriptedProvider {
    ScriptedProvider::from_fn(|request| {
        let prompt = request.messages.iter().rfind(|message| message.is_prompt()).unwrap().text();
        let this_turn = request.messages.iter().rev().take_while(|message| !message.is_prompt());
        let step = this_turn.filter(|message| message.role == Role::Assistant).count();
        match prompt.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["work", steps] if step < steps.parse().unwrap() => {
                let input = json!({"path": format!("f{step}"), "text": "in ".repeat(1000)});
                Say::text("I write. ".repeat(30)).and_tool_call("write", input)
            }
            ["call", name, input] if step == 0 => Say::tool_call(name, input.parse().unwrap()),
            _ => Say::text("Done."),
        }
        .usage(Usage::new(10, 2))
    })
}

fn output_of(path: &str) -> String {
    format!("{path} has the key hunter2: {}", "é€ ".repeat(1000))
}

fn coder(provider: &ScriptedProvider) -> AgentBuilder {
    let write =
        tool("write", |input, _| async move { Ok(output_of(input["path"].as_str().unwrap())) });
    let skill = tool("skill", |_, _| async { Ok("Be careful. ".repeat(100)) }).keep_results();
    let dump = tool("dump", |_, _| async { Ok(huge()) });
    builder(provider).tools([write, skill, dump, failing("fail")])
}

fn failing(name: &str) -> FunctionTool {
    tool(name, |_, _| async { Err(ToolError::new("db://secret is down. ".repeat(20))) })
}

fn huge() -> String {
    (0..40_000).map(|line| format!("{line}€\n")).collect()
}

async fn say(session: &Session, prompt: &str) -> TurnSummary {
    session.stream(prompt).finish().await.unwrap()
}

async fn recall(session: &Session, input: Value) -> (String, bool) {
    results(&say(session, &format!("call {RECALL} {input}")).await.messages).remove(0)
}

fn sent(provider: &ScriptedProvider) -> Request {
    provider.requests().pop().unwrap()
}

fn offers_recall(request: &Request) -> bool {
    request.tools.iter().any(|tool| tool.name == RECALL)
}

fn extends(later: &Request, earlier: &Request) -> bool {
    later.messages.iter().take(earlier.messages.len()).eq(earlier.messages.iter())
}

fn tokens(messages: &History) -> u64 {
    messages.iter().map(|message| ContextLimits::default().estimate(message)).sum()
}

#[tokio::test]
async fn old_calls_are_cleared_rarely_and_only_they() {
    let provider = model();
    let session = coder(&provider).build().unwrap().default_session();
    say(&session, "call skill {}").await;
    say(&session, "work 150").await;
    let (history, requests) = (session.history().await.unwrap(), provider.requests());
    assert_eq!(results(&history)[1].0, output_of("f0"));

    for request in &requests {
        let whole: History = history.iter().take(request.messages.len()).cloned().collect();
        assert_eq!(texts(&request.messages), texts(&whole));
        assert!(request.messages.iter().rev().take(20).eq(whole.iter().rev().take(20)));
        assert_eq!(offers_recall(request), request.messages != whole);
        assert!(tokens(&whole) >= 40_000 || request.messages == whole);
    }
    let pairs = requests.windows(2);
    let clearings: Vec<_> = pairs.filter(|pair| !extends(&pair[1], &pair[0])).collect();
    assert!((3..=8).contains(&clearings.len()), "{}", clearings.len());
    for pair in clearings {
        // The cache has an entry where the last clearing ended, and the next one changes nothing before it.
        let ([_, marked], [read, written]) = (pair[0].cache_points, pair[1].cache_points);
        assert!(marked == read && read < written);
        assert!(pair[0].messages.iter().take(read).eq(pair[1].messages.iter().take(read)));
    }

    let view = sent(&provider).messages;
    assert!(tokens(&view) * 3 < tokens(&history));
    assert_eq!(results(&view)[0], results(&history)[0]);
    assert_eq!(results(&view)[1], ("It ran. [cleared: recall id 6.0]".into(), false));
    let input = view.get(5).unwrap().tool_uses().next().unwrap().input().unwrap();
    assert_eq!(input, json!({"path": "f0", "text": "[cleared: recall id 5.1]"}));
}

#[tokio::test]
async fn one_setting_or_a_truncator_turns_it_off() {
    let truncating = QueryOptions::new().context_truncator(TokenTruncator::new());
    let provider = model();
    for agent in [
        coder(&provider).compaction(Compaction::new().clear_from(None)),
        coder(&provider).compaction(Compaction::off()),
        coder(&provider).options(truncating),
        coder(&provider).tool(failing(RECALL)),
    ] {
        let session = agent.build().unwrap().default_session();
        say(&session, "call dump {}").await;
        say(&session, "work 50").await;
        let (history, view) = (session.history().await.unwrap(), sent(&provider).messages);
        assert!(view.iter().eq(history.iter().take(history.len() - 1)));
    }
}

#[tokio::test]
async fn what_was_cleared_comes_back_whole_and_unasked() {
    let provider = model();
    let agent = coder(&provider).approver(|call| async move {
        assert_ne!(call.tool_use.name, RECALL);
        Decision::Allow
    });
    let session = agent.build().unwrap().default_session();
    say(&session, "call fail {}").await;
    say(&session, "work 50").await;
    assert_eq!(
        results(&sent(&provider).messages)[0].0,
        "It ended in an error. [cleared: recall id 2.0]"
    );

    assert_eq!(recall(&session, json!({"id": "6.0"})).await, (output_of("f0"), false));
    assert_eq!(recall(&session, json!({"id": 6.0})).await, (output_of("f0"), false));
    let input: Value = recall(&session, json!({"id": "5.1"})).await.0.parse().unwrap();
    assert_eq!(input, json!({"path": "f0", "text": "in ".repeat(1000)}));
    // It stays a failure, which no browser is shown.
    assert_eq!(
        recall(&session, json!({"id": "2.0"})).await,
        ("db://secret is down. ".repeat(20), true)
    );
    for id in [json!("0.0"), json!("5.0"), json!("9999.0"), json!("six"), json!(null)] {
        let (text, is_error) = recall(&session, json!({"id": id})).await;
        assert!(is_error && text.starts_with("Nothing has this `id`"), "{text}");
    }
    let past_the_end = json!({"id": "6.0", "offset": u64::MAX, "limit": u64::MAX});
    assert_eq!(recall(&session, past_the_end).await.0, "[It has only 6024 bytes]");
}

#[tokio::test]
async fn a_note_is_never_passed_to_a_tool() {
    let (provider, runs) = (model(), Counter::default());
    let session = coder(&provider).tool(runs.tool("save")).build().unwrap().default_session();
    say(&session, "work 50").await;
    for text in
        ["[cleared: recall id 1.1]", "a\n[cleared: recall id 777.0, 9 bytes from offset 1]\nb"]
    {
        let input = json!({"edits": [{"new": text}]});
        let turn = say(&session, &format!("call save {input}")).await;
        assert!(
            results(&turn.messages)[0].0.starts_with("The call was not run: its input has a note")
        );
    }
    assert_eq!(runs.get(), 0);
    say(&session, r#"call save {"text":"[cleared: recall id ID]"}"#).await;
    assert_eq!(runs.get(), 1);
}

#[tokio::test]
async fn a_huge_result_is_read_in_pages() {
    for window in [1_000_000, 30_000] {
        let provider = model().context_window(window);
        let session = coder(&provider).build().unwrap().default_session();
        say(&session, "call dump {}").await;
        let shown = results(&sent(&provider).messages).remove(0).0;
        assert!(shown.len() < 121_000.min(window as usize * 3 / 2) && shown.ends_with("39999€\n"));
        let (start, note) = shown.split_once("\n[cleared: recall id 2.0, ").unwrap();
        assert!(note.contains(&format!("bytes left out from offset {}]", start.len())));

        let mut whole = start.to_owned();
        loop {
            let (page, _) = recall(&session, json!({"id": "2.0", "offset": whole.len()})).await;
            assert_eq!(results(&sent(&provider).messages).pop().unwrap().0, page);
            let Some((text, _)) = page.rsplit_once("\n[") else {
                break whole += &page;
            };
            whole += text;
        }
        assert!(whole == huge());
    }
}

#[tokio::test]
async fn what_a_hook_hides_cannot_be_recalled() {
    let redact = hook::before_model(|mut step, _| {
        step.edit_view(|view| {
            let redacted = view.iter().map(|message| {
                let mut message = Message::clone(message);
                for block in &mut message.content {
                    if let BlockKind::ToolResult { tool_result, .. } = &mut block.kind {
                        tool_result.edit_text(|text| *text = text.replace("hunter2", "*******"));
                    }
                }
                message
            });
            redacted.collect()
        });
        async { Ok(step) }
    });
    let session = coder(&model()).hook(redact).build().unwrap().default_session();
    say(&session, "work 50").await;
    // A page that begins inside the secret would pass the hook.
    let (page, _) = recall(&session, json!({"id": "2.0", "offset": 16, "limit": 6})).await;
    assert!(page.starts_with("******\n"), "{page}");
}

#[tokio::test]
async fn a_source_can_be_cited_again_once_it_is_recalled() {
    let found = || {
        let source = |title: &str| Block::text(title.repeat(200)).with_source(Source::new(title));
        vec![source("a"), Block::image_data("image/png", vec![1]), source("b")]
    };
    let search =
        FunctionTool::raw("search", "", json!({"type": "object"}), move |_, _| async move {
            Ok(found())
        });
    let provider = model();
    let session = coder(&provider).tool(search).build().unwrap().default_session();
    say(&session, "call search {}").await;
    say(&session, "work 50").await;
    assert_eq!(results(&sent(&provider).messages)[0].0, "It ran. [cleared: recall id 2.0]");

    recall(&session, json!({"id": "2.0"})).await;
    assert_eq!(last(&sent(&provider)).tool_results().next().unwrap().content, found());
    let (page, _) = recall(&session, json!({"id": "2.0", "offset": 198, "limit": 5})).await;
    assert_eq!(page, "aa\nbb\n[198 bytes follow from offset 203]");
}

#[tokio::test]
async fn what_is_shown_of_a_huge_result_keeps_its_sources() {
    let page = |number: usize| {
        let title = format!("page {number}");
        Block::text(format!("{title}: {}", "é ".repeat(333))).with_source(Source::new(title))
    };
    let found: Vec<_> = (0..300).map(page).collect();
    let blocks = found.clone();
    let search = FunctionTool::raw("search", "", json!({"type": "object"}), move |_, _| {
        std::future::ready(Ok(blocks.clone()))
    });
    let provider = model();
    let session = coder(&provider).tool(search).build().unwrap().default_session();
    say(&session, "call search {}").await;

    let shown = last(&sent(&provider)).tool_results().next().unwrap().clone();
    assert!(shown.text().len() < 120_100);
    assert_eq!(shown.content[..59], found[..59]);
    assert!(shown.content.ends_with(&found[241..]));
    assert!(shown.content.len() == 120 && shown.content.iter().all(|part| part.source.is_some()));

    let text = shown.text();
    let (start, rest) = text.split_once("\n[cleared: recall id 2.0, ").unwrap();
    let (limit, rest) = rest.split_once(" bytes left out from offset ").unwrap();
    let (offset, end) = rest.split_once("]\n\n").unwrap();
    let whole = found.iter().filter_map(Block::as_text).collect::<Vec<_>>().join("\n");
    assert_eq!(offset, start.len().to_string());
    assert!(whole.starts_with(start) && whole.ends_with(end));
    assert_eq!(start.len() + limit.parse::<usize>().unwrap() + end.len(), whole.len());
}

#[tokio::test]
async fn an_id_that_is_written_as_a_number_never_recalls_another_call() {
    let calls: Vec<_> = (0..12).map(|at| ToolUse::new(format!("c{at}"), "write", "{}")).collect();
    let answer = |call: &ToolUse| ToolResult::new(call, [Block::text(output_of(&call.id))]);
    let history = History::from([
        Message::user("Go."),
        Message::new(Role::Assistant, calls.iter().cloned().map(Block::tool_use)),
        Message::new(Role::User, calls.iter().map(answer).map(Block::tool_result)),
        Message::assistant("Done."),
    ]);
    let agent = coder(&model()).build().unwrap();
    let session = agent.create_session(QueryOptions::new().history(history)).await.unwrap();
    say(&session, "call dump {}").await;

    // A JSON parser reads 2.10 as 2.1.
    let (text, is_error) = recall(&session, json!({"id": 2.10})).await;
    assert!(is_error && text.contains("as a string"), "{text}");
    assert_eq!(recall(&session, json!({"id": "2.10"})).await.0, output_of("c10"));
    assert_eq!(recall(&session, json!({"id": 2.2})).await.0, output_of("c2"));
}

#[tokio::test]
async fn a_call_is_recalled_although_its_id_repeats() {
    let (provider, mut history) = (model(), History::from([Message::user("Go.")]));
    for step in 0..40 {
        let call = ToolUse::new("call_0", "write", json!({"step": step}).to_string());
        let result = ToolResult::new(&call, [Block::text(output_of(&format!("f{step}")))]);
        history.push(Message::new(Role::Assistant, [Block::tool_use(call)]));
        history.push(Message::new(Role::User, [Block::tool_result(result)]));
    }
    history.push(Message::assistant("Done."));
    let agent = coder(&provider).build().unwrap();
    let session = agent.create_session(QueryOptions::new().history(history)).await.unwrap();
    assert_eq!(recall(&session, json!({"id": "8.0"})).await.0, output_of("f3"));
    assert_eq!(recall(&session, json!({"id": "7.0"})).await.0, r#"{"step":3}"#);
}

#[tokio::test]
async fn a_stateless_caller_is_sent_what_a_session_is() {
    let (provider, stateless) = (model(), model());
    let session = coder(&provider).build().unwrap().default_session();
    let (agent, mut history) = (coder(&stateless).build().unwrap(), History::new());
    for _ in 0..12 {
        say(&session, "work 7").await;
        let query = Query::new("work 7").options(QueryOptions::new().history(history.clone()));
        history.extend(agent.stream(query).finish().await.unwrap().messages.iter().cloned());
        assert_eq!(sent(&stateless).messages, sent(&provider).messages);
    }
    assert!(offers_recall(&sent(&stateless)));
}

#[tokio::test(start_paused = true)]
async fn a_lost_cache_is_a_time_to_clear_and_every_replica_knows_it() {
    let (provider, store) = (model(), Arc::new(MemoryStore::new()));
    let replica = || {
        let agent = coder(&provider).provider(Caching(provider.clone(), LIFETIME));
        agent.session_manager(SessionManager::new(store.clone())).build().unwrap()
    };
    let session = new_session(&replica()).await;
    say(&session, "work 16").await;
    tokio::time::advance(LIFETIME / 2).await;
    say(&session, "Thanks.").await;
    assert!(!offers_recall(&sent(&provider)));

    tokio::time::advance(LIFETIME * 2).await;
    let seen = events(session.stream("Back again.")).await;
    let cleared = sent(&provider);
    assert!(offers_recall(&cleared) && seen.iter().all(|event| kind(event) != "compaction"));

    let fork = session.fork().await.unwrap();
    let exported = session.export().await.unwrap();
    let imported = coder(&provider).build().unwrap().import_session(&exported, None).await.unwrap();
    let elsewhere = replica().resume_session(session.id()).await.unwrap();
    for next in [fork, imported, elsewhere] {
        say(&next, "Go on.").await;
        assert!(extends(&sent(&provider), &cleared) && sent(&provider).tools == cleared.tools);
    }

    // The turns that are left were never sent cleared, and are the newest steps again.
    session.rewind(1).await.unwrap();
    let elsewhere = replica().resume_session(session.id()).await.unwrap();
    say(&elsewhere, "work 3").await;
    assert!(!offers_recall(&sent(&provider)));
}

#[tokio::test]
async fn a_replica_knows_the_pause_from_the_store() {
    let (provider, store) = (model(), Arc::new(MemoryStore::new()));
    let replica = |lifetime| {
        let agent = coder(&provider).provider(Caching(provider.clone(), lifetime));
        agent.session_manager(SessionManager::new(store.clone())).build().unwrap().default_session()
    };
    say(&replica(LIFETIME), "work 16").await;
    say(&replica(LIFETIME), "Thanks.").await;
    assert!(!offers_recall(&sent(&provider)));
    say(&replica(Duration::ZERO), "Back again.").await;
    assert!(offers_recall(&sent(&provider)));
}

#[tokio::test]
async fn clearing_comes_before_a_summary() {
    let provider = model().context_window(90_000);
    let session = coder(&provider).build().unwrap().default_session();
    let turn = say(&session, "work 60").await;
    assert!(turn.ledger.iter().all(|call| !call.compaction));

    let turn = say(&session, "work 400").await;
    assert!(turn.ledger.iter().any(|call| call.compaction));
    assert!(provider.requests().iter().all(|request| tokens(&request.messages) < 86_000));
    assert_eq!(recall(&session, json!({"id": "2.0"})).await.0, output_of("f0"));
}

#[derive(Default)]
struct Heard(Mutex<Vec<Option<CacheMiss>>>, Mutex<Vec<(u64, usize)>>);

impl Telemetry for Heard {
    fn on_provider_call(&self, report: &ProviderCallReport) {
        self.0.lock().unwrap().push(report.cache_miss);
    }

    fn on_turn_complete(&self, report: &TurnReport) {
        self.1.lock().unwrap().push((report.turn.turn_id, report.ledger.len()));
    }
}

#[tokio::test]
async fn a_session_is_summarised_on_request() {
    let (provider, heard) = (model(), Arc::new(Heard::default()));
    let agent = coder(&provider).telemetry(heard.clone()).build().unwrap();
    let session = agent.default_session();
    assert_eq!(session.compact().await.unwrap(), []);
    say(&session, "work 2").await;

    let calls = session.compact().await.unwrap();
    assert!(matches!(&calls[..], [call] if call.compaction));
    assert!(last(&sent(&provider)).text().contains("write returned: f1"));
    assert_eq!(heard.1.lock().unwrap().last(), Some(&(0, 1)));
    assert_eq!(session.info().await.unwrap().total_usage.usage.input_tokens, Some(40));
    assert_eq!(session.compact().await.unwrap(), []);
    assert_eq!(session.history().await.unwrap().len(), 6);

    let exported = session.export().await.unwrap();
    let imported = coder(&provider).build().unwrap().import_session(&exported, None).await.unwrap();
    for session in [imported, session.clone()] {
        say(&session, "Next.").await;
        let summary = "Summary of the conversation so far:\n\nDone.";
        assert_eq!(texts(&sent(&provider).messages), [summary, "Next."]);
    }
    session.rewind(0).await.unwrap();
    say(&session, "Anew.").await;
    assert_eq!(texts(&sent(&provider).messages)[0], "Anew.");
}

#[tokio::test]
async fn a_summary_that_was_cut_counts_no_recall_as_a_side_effect() {
    let provider = ScriptedProvider::from_fn(|request| match request.messages.len() {
        _ if request.is_one_off => Say::text("word".repeat(10_000)),
        1 => call("dump"),
        3 => Say::tool_call(RECALL, json!({"id": "2.0", "limit": 10})),
        _ => Say::text("Done."),
    });
    let provider = provider.context_window(30_000);
    let session = coder(&provider).build().unwrap().default_session();
    assert!(!results(&say(&session, "Go.").await.messages)[1].1);
    session.compact().await.unwrap();
    say(&session, "Go on.").await;

    let summary = sent(&provider).messages.get(0).unwrap().text();
    assert!(summary.ends_with("word\n- dump: 1 call(s), whose details are left out"));
}

#[tokio::test]
async fn a_summary_that_was_cut_counts_each_call_of_a_failed_or_refused_turn_once() {
    let provider = ScriptedProvider::from_fn(|request| match last(request).text().as_str() {
        _ if request.is_one_off => Say::text("word".repeat(10_000)),
        "Fail." => call("skill"),
        "" if last(request).tool_results().any(|result| result.name == "skill") => {
            Say::error(Error::new(ErrorKind::InvalidRequest, "no"))
        }
        "Refuse." => call("fail"),
        "" => Say::text("No.").stop_reason(StopReason::REFUSAL),
        _ => Say::text("Done."),
    });
    let provider = provider.context_window(30_000);
    for (prompt, tool) in [("Fail.", "skill"), ("Refuse.", "fail")] {
        let session = coder(&provider).build().unwrap().default_session();
        session.stream(prompt).finish().await.unwrap_err();
        say(&session, "Go on.").await;
        session.compact().await.unwrap();
        say(&session, "And on.").await;

        let summary = sent(&provider).messages.get(0).unwrap().text();
        assert!(
            summary.ends_with(&format!("word\n- {tool}: 1 call(s), whose details are left out"))
        );
    }
}

#[tokio::test]
async fn a_summary_that_fails_changes_nothing_but_the_usage() {
    let cut = Say::text("Half a").stop_reason(StopReason::MAX_TOKENS).usage(Usage::new(7, 1));
    let provider = script([Say::text("Hello."), cut, Say::text("Yes.")]);
    let session = builder(&provider).build().unwrap().default_session();
    say(&session, "Hi.").await;
    let error = fails(session.compact().await, ErrorKind::InvalidOutput, "no whole summary");
    assert_eq!(error.ledger().len(), 1);
    assert_eq!(session.info().await.unwrap().total_usage.usage.input_tokens, Some(7));
    say(&session, "There?").await;
    assert_eq!(texts(&sent(&provider).messages), ["Hi.", "Hello.", "There?"]);
}

#[tokio::test(start_paused = true)]
async fn a_miss_where_a_hit_was_due_is_reported_with_its_cause() {
    let provider = ScriptedProvider::from_fn(|request| {
        let mut usage = Usage::new(5000, 1);
        usage.cache_read_input_tokens = Some(if last(request).text() == "hit" { 4900 } else { 0 });
        Say::text("Yes.").usage(usage)
    });
    let hook = hook::before_model(|mut step, turn| {
        match turn.prompt().text().as_str() {
            "instructions" => step.add_instructions("It is 12:01."),
            "effort" => step.options_mut().effort = Some(Effort::High),
            "model" => step.options_mut().model = Some("other".into()),
            "messages" => step.edit_view(|view| view.iter().skip(2).cloned().collect()),
            _ => {}
        }
        async { Ok(step) }
    });
    let offer = hook::tools(|offer, turn| {
        if turn.prompt().text() == "tools" {
            offer.add(failing("late"));
        }
    });
    let heard = Arc::new(Heard::default());
    let agent = Agent::builder().provider(Caching(provider, LIFETIME)).hook(hook).hook(offer);
    let session = agent.telemetry(heard.clone()).build().unwrap().default_session();
    for (prompt, cause) in [
        ("first", None),
        ("same", Some(CacheMiss::Unexplained)),
        ("instructions", Some(CacheMiss::InstructionsChanged)),
        ("tools", Some(CacheMiss::ToolsChanged)),
        ("effort", Some(CacheMiss::OptionsChanged)),
        ("model", Some(CacheMiss::ModelChanged)),
        ("messages", Some(CacheMiss::MessagesChanged)),
        ("late", Some(CacheMiss::Expired)),
    ] {
        if prompt == "late" {
            tokio::time::advance(LIFETIME * 2).await;
        }
        say(&session, prompt).await;
        say(&session, "hit").await;
        assert_eq!(std::mem::take(&mut *heard.0.lock().unwrap()), [cause, None], "{prompt}");
    }
}
