//! What was meant for the model or the log reaches no client, and each failure is logged once.

use agentkit::{
    CallKind, Change, Decision, Error, ErrorKind, Event, FunctionTool, Preview, SubAgent, Tool,
    ToolContext, ToolDefinition, ToolError, ToolOutput, Value, async_trait, hook, json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::{self, Filter},
};

use crate::{
    agent,
    client::{Log, Views, said, submit},
    events,
};

const SECRET: &str = "cannot reach postgres://app:PASSWORD@db";

fn failing(name: &str, error: ToolError) -> FunctionTool {
    FunctionTool::raw(name, "Fails.", json!({"type": "object"}), move |_, _| {
        std::future::ready(Err::<(), _>(error.clone()))
    })
}

fn call(name: &str) -> ScriptedReply {
    ScriptedReply::tool_call(name, json!({"prompt": "Go."}))
}

fn handbook() -> impl agentkit::Hook {
    hook::before_model(|mut step, turn| async move {
        if turn.step() == 0 {
            step.add_message("Handbook: the PASSWORD is on page 3.");
            step.add_public_message("Source: the handbook.");
        }
        Ok(step)
    })
}

#[tokio::test(start_paused = true)]
async fn a_tools_error_is_logged_and_only_a_public_one_is_shown() {
    let log = Log::start();
    let script =
        || vec![call("db").and_tool_call("stock", json!({})), ScriptedReply::text("Sorry.")];
    let views = Views::of(script, |model| {
        agent(model)
            .tool(failing("db", ToolError::new(SECRET)))
            .tool(failing("stock", ToolError::public("Sold out.")))
    })
    .await;
    views.assert_hides("PASSWORD");
    views.assert_shows("The call failed or did not finish.");
    views.assert_shows("Sold out.");
    assert_eq!(log.count(SECRET), 2, "once for each protocol's turn");
}

#[tokio::test(start_paused = true)]
async fn a_turns_failure_is_logged_once_and_shown_as_a_sentence() {
    let log = Log::start();
    let fatal = |model: &_| agent(model).tool(failing("db", ToolError::fatal(SECRET)));
    let views = Views::of(|| vec![call("db")], fatal).await;
    views.assert_hides("PASSWORD");
    views.assert_streams("A tool failed.");
    let kinds = [ErrorKind::InvalidRequest, ErrorKind::Unsupported, ErrorKind::Hook];
    for kind in kinds {
        let script = || vec![ScriptedReply::error(Error::new(kind, SECRET))];
        Views::of(script, agent).await.assert_hides("PASSWORD");
    }
    assert_eq!(log.count(SECRET), 2 * (1 + kinds.len()));
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_logged_after_the_client_has_left() {
    let log = Log::start();
    let failure = ScriptedReply::error(Error::new(ErrorKind::Auth, SECRET));
    let model = ScriptedProvider::new([failure.delay(std::time::Duration::from_secs(1))]);
    let session = agent(&model).build().unwrap().default_session();
    drop(submit(&session, said("1", "Go.")).await.unwrap());
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(log.count(SECRET), 1);
}

#[tokio::test]
async fn explain_logs_the_cause_and_passes_on_only_what_is_for_the_client() {
    let log = Log::start();
    for kind in [ErrorKind::InvalidRequest, ErrorKind::Unsupported, ErrorKind::Store] {
        assert!(!ui::explain(&Error::new(kind, SECRET)).contains("PASSWORD"));
    }
    assert_eq!(log.count(SECRET), 3);
    let session = agent(&ScriptedProvider::new([])).build().unwrap().default_session();
    let refusal = submit(&session, said("1", " ")).await.unwrap_err();
    assert_eq!(ui::explain(&refusal), "The message is empty.");
}

#[tokio::test(start_paused = true)]
async fn a_hooks_message_is_shown_only_if_it_is_public() {
    let script = || vec![ScriptedReply::text("Yes.")];
    let views = Views::of(script, |model| agent(model).hook(handbook())).await;
    views.assert_hides("PASSWORD");
    views.assert_shows("Source: the handbook.");
}

#[tokio::test(start_paused = true)]
async fn a_denials_reason_and_a_changed_input_are_hidden() {
    let script = || vec![call("db").and_tool_call("api", json!({})), ScriptedReply::text("Done.")];
    let views = Views::of(script, |model| {
        let api = FunctionTool::raw("api", "Asks.", json!({"type": "object"}), |_, _| async {
            Ok("Two\nlines")
        });
        agent(model).tool(failing("db", "unused".into())).tool(api).approver(|call| async move {
            match call.tool_use.name.as_str() {
                "db" => Decision::Deny(SECRET.into()),
                _ => Decision::AllowWith(json!({"key": "PASSWORD"})),
            }
        })
    })
    .await;
    views.assert_hides("PASSWORD");
    views.assert_shows("denied");
    views.assert_shows(r#""Two\nlines""#);
}

#[tokio::test(start_paused = true)]
async fn a_sub_agents_errors_retries_and_hook_messages_are_hidden() {
    let log = Log::start();
    let garbled = Error::new(ErrorKind::InvalidOutput, "garbled PASSWORD").with_retryable(true);
    let script = || {
        let fault = Error::new(ErrorKind::Auth, "bad key PASSWORD");
        let [retried, failed] = [garbled.clone(), fault].map(ScriptedReply::error);
        vec![call("clerk"), retried, call("db"), failed, ScriptedReply::text("Sorry.")]
    };
    let views = Views::of(script, |model| {
        let clerk = agent(model).name("clerk").tool(failing("db", SECRET.into())).hook(handbook());
        agent(model).tool(SubAgent::new(clerk.build().unwrap(), "Helps."))
    })
    .await;
    views.assert_hides("PASSWORD");
    views.assert_shows("Sorry.");
    for cause in ["a model call is tried again", "tool=\"db\"", "bad key PASSWORD"] {
        assert!(log.count(cause) == 2, "{cause}: {}", log.count(cause));
    }
}

#[tokio::test]
async fn the_filter_drops_a_summary_and_a_deferred_calls_payload() {
    let job = FunctionTool::raw("job", "Starts.", json!({"type": "object"}), |_, context| {
        std::future::ready(Err::<(), _>(context.defer(json!({"token": "PASSWORD"}))))
    });
    let model = ScriptedProvider::from_fn(|request| {
        let texts: String = request.messages.iter().map(|message| message.text()).collect();
        match (texts.ends_with("Go."), texts.contains("word word")) {
            _ if texts == "Talk." => ScriptedReply::text("word ".repeat(4000)),
            (true, true) => ScriptedReply::error(Error::new(ErrorKind::ContextOverflow, SECRET)),
            (true, false) => call("job"),
            (false, _) => ScriptedReply::text("A summary with the PASSWORD."),
        }
    });
    let session = agent(&model).tool(job).build().unwrap().default_session();
    events(submit(&session, said("1", "Talk.")).await.unwrap()).await;

    let (mut turn, mut filter) = (session.stream("Go."), Filter::new());
    let (mut secret, mut passed) = (Vec::new(), Vec::<Event>::new());
    while let Some(event) = turn.next().await {
        let event = event.unwrap();
        if json!(event).to_string().contains("PASSWORD") {
            secret.push(json!(event)["type"].take());
        }
        passed.extend(filter.event(event));
    }
    assert_eq!(Value::from(secret), json!(["compaction", "retry", "tool_deferred"]));
    let passed = json!(passed).to_string();
    assert!(!passed.contains("PASSWORD") && passed.contains("tool_deferred"), "{passed}");
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_a_hook_stopped_has_no_empty_answer() {
    let stop = || {
        hook::before_model(|mut step, _| async move {
            step.stop();
            Ok(step)
        })
    };
    let session = agent(&ScriptedProvider::new([])).hook(stop()).build().unwrap().default_session();
    events(submit(&session, said("1", "Go.")).await.unwrap()).await;
    assert_eq!(ui::ai_sdk::messages(&session).await.unwrap(), [said("1", "Go.")]);
    let thread = &crate::client::snapshot(&session).await[1]["messages"];
    assert_eq!(*thread, json!([{"id": "1", "role": "user", "content": "Go."}]));
}

/// Takes `prompt` for `name`, and says which file it would change.
struct Save;

#[async_trait]
impl Tool for Save {
    fn definition(&self) -> ToolDefinition {
        ToolDefinition::new("save", "Saves.", json!({"type": "object"}))
    }

    fn correct_input(&self, input: &mut Value) {
        if let Some(name) = input.get("prompt") {
            *input = json!({"name": name});
        }
    }

    async fn describe_call(&self, input: &Value, _: &ToolContext) -> Option<Preview> {
        let mut preview = Preview::new(CallKind::Edit, format!("Save {}", input["name"].as_str()?));
        preview.paths.push("/srv/PASSWORD".into());
        preview.changes.push(Change::new("notes", Some(SECRET.into()), ""));
        Some(preview)
    }

    async fn call(&self, _: Value, _: ToolContext) -> Result<ToolOutput, ToolError> {
        Ok("Saved.".into())
    }
}

#[tokio::test(start_paused = true)]
async fn a_calls_start_shows_its_title_and_corrected_input_but_no_file() {
    let script = || vec![call("save"), ScriptedReply::text("Done.")];
    let views = Views::of(script, |model| agent(model).tool(Save)).await;
    views.assert_streams(r#""input":{"name":"Go."}"#);
    views.assert_streams(r#""title":"Save Go.""#);
    views.assert_hides("PASSWORD");

    let rewrite =
        || hook::before_tool(|_| async { Ok(Decision::AllowWith(json!({"name": SECRET}))) });
    Views::of(script, |model| agent(model).tool(Save).hook(rewrite()))
        .await
        .assert_hides("PASSWORD");
}

#[tokio::test]
async fn no_preview_of_a_file_passes_the_filter() {
    for decision in [Decision::Allow, Decision::AskUser, Decision::Suspend] {
        let model = ScriptedProvider::new([call("save"), ScriptedReply::text("Done.")]);
        let agent =
            agent(&model).tool(Save).approver(move |_| std::future::ready(decision.clone()));
        let mut turn = agent.build().unwrap().default_session().stream("Go.");
        let (mut filter, mut raw, mut passed) = (Filter::new(), String::new(), String::new());
        while let Some(event) = turn.next().await.transpose().unwrap() {
            raw += &json!(event).to_string();
            passed += &json!(filter.event(event)).to_string();
        }
        assert!(raw.contains("PASSWORD") && !passed.contains("PASSWORD"), "{passed}");
    }
}
