use crate::support::*;

#[test]
fn a_bad_agent_is_refused_when_it_is_built() {
    let named = |name: &str| Counter::default().tool(name);
    let shaped = |schema| FunctionTool::raw("t", "", schema, |_, _| async { Ok("") });
    let with = |options| builder(&echo()).tool(named("a")).options(options);
    let new = QueryOptions::new;
    for (agent, words) in [
        (Agent::builder(), "no provider"),
        (builder(&echo()).id(""), "agent id has 0 bytes"),
        (builder(&echo()).model(" "), "`model` is empty"),
        (builder(&echo()).tools([named("a"), named("a")]), "two tools are named `a`"),
        (builder(&echo()).tool(named("has space")), "1 to 64 ASCII"),
        (builder(&echo()).tool(named(&"x".repeat(65))), "1 to 64 ASCII"),
        (builder(&echo()).tool(named("")), "1 to 64 ASCII"),
        (builder(&echo()).tool(shaped(json!({"type": "string"}))), "\"type\": \"object\""),
        (
            builder(&echo()).tool(shaped(json!({"type": "object", "oneOf": []}))),
            "`oneOf` at its root",
        ),
        (builder(&echo()).workspace("no/such/root"), "no/such/root"),
        (builder(&echo()).workspace("Cargo.toml"), "not a directory"),
        (builder(&echo()).max_parallel_tools(0), "max_parallel_tools"),
        (
            builder(&echo()).session_manager(SessionManager::default().lease(Default::default())),
            "lease",
        ),
        (with(new().allowed_tools(["b"])), "unknown tool `b`; the tools are: a"),
        (with(new().history([Message::user("x")])), "an agent has no `history`"),
    ] {
        fails(agent.build(), ErrorKind::Config, words);
    }
}

#[tokio::test]
async fn a_bad_query_is_refused_before_any_request() {
    let provider = echo();
    let agent = builder(&provider).tool(Counter::default().tool("a")).build().unwrap();
    let with = |options| Query::new("go").options(options);
    let new = QueryOptions::new;
    let a_call = ToolUse::new("c1", "a", "{}");
    let dangling = Message::new(Role::Assistant, [Block::tool_use(a_call.clone())]);
    let orphan = Message::new(Role::User, [Block::tool_result(ToolResult::error(&a_call, "x"))]);
    let (config, invalid) = (ErrorKind::Config, ErrorKind::InvalidRequest);
    for (query, kind, words) in [
        (Query::new(""), invalid, "the prompt is empty"),
        (Query::new(" \n"), invalid, "the prompt is empty"),
        (Query::new(Message::new(Role::User, [])), invalid, "the prompt is empty"),
        (Query::new(Message::assistant("x")), invalid, "must be a user message"),
        (Query::new(orphan.clone()), invalid, "only text, images and documents"),
        (
            Query::new(Message::user("x").with(Block::image_url("/tmp/cat.png"))),
            invalid,
            "pass its bytes",
        ),
        (Query::new(Message::user("x").with(Block::pdf_data(vec![]))), invalid, "no bytes"),
        (with(new().history([dangling])), invalid, "`c1`, has no result"),
        (with(new().history([orphan])), invalid, "a result for `c1` but no call"),
        (with(new().allowed_tools(["b"])), config, "`allowed_tools` names the unknown tool `b`"),
        (
            with(new().tool_choice(ToolChoice::Tool("b".into()))),
            config,
            "`tool_choice` names the unknown tool `b`",
        ),
        (
            with(new().allowed_tools([""; 0]).tool_choice(ToolChoice::Required)),
            config,
            "there is no tool",
        ),
        (with(new().max_turns(0)), config, "max_turns"),
        (with(new().max_tokens(0)), config, "max_tokens"),
        (with(new().temperature(f64::NAN)), config, "temperature"),
        (with(new().stop_sequences([""])), config, "stop_sequences"),
        (with(new().vendor("claude", json!(1))), config, "JSON object"),
    ] {
        fails(agent.stream(query.clone()).finish().await, kind, words);
        fails(agent.default_session().stream(query).finish().await, kind, words);
    }
    let seeded = with(new().history([Message::user("x")]));
    fails(agent.default_session().stream(seeded).finish().await, config, "its own history");
    fails(agent.resume_session(&"x".repeat(513)).await, config, "513 bytes");
    assert!(provider.requests().is_empty());
    agent.default_session().stream("fine").finish().await.unwrap();
}

#[test]
fn debug_shows_no_secret() {
    let environment = Environment::new().with("OPENAI_API_KEY", "sk-secret");
    let options = QueryOptions::new().vendor("claude", json!({"authorization_token": "sk-secret"}));
    let shown = format!("{environment:?} {options:?}");
    assert!(
        shown.contains("OPENAI_API_KEY")
            && shown.contains("claude")
            && !shown.contains("sk-secret")
    );
}
