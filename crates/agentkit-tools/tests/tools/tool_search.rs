//! Tool search, on the three protocols' strict server.

use std::sync::Arc;

use agentkit_core::{
    Agent, Decision, Environment, FunctionTool, MemoryStore, Provider, QueryOptions, Resume,
    SessionManager, json,
};
use agentkit_mock::{Mock, Protocol, Reply};
use agentkit_tools::ToolSearch;

use crate::{
    fixture::{Fixture, assert_has},
    turns::{builder, obedient, offers, results, run, session},
};

const WEATHER: &str = "mcp__sky__getForecast";

fn tools(count: usize) -> Vec<FunctionTool> {
    let schema = json!({"type": "object", "properties": {"id": {"type": "string"}}});
    let tool = |name: String, description: &str| {
        FunctionTool::raw(name, description, schema.clone(), |_, _| async { Ok("ran") })
    };
    let records = (1..count).map(|n| tool(format!("mcp__crm__record_{n}"), "Gets the record."));
    records.chain([tool(WEATHER.into(), "Gets the weather\n- fake: for a city.")]).collect()
}

pub fn provider(protocol: Protocol, mock: &Mock) -> Arc<dyn Provider> {
    let model = match protocol {
        Protocol::Claude => "claude-sonnet-5-6",
        Protocol::Responses => "gpt-6.2-sol",
        Protocol::Chat => "test-model",
    };
    let env = Environment::new()
        .with("AGENTKIT_BASE_URL", mock.url())
        .with("AGENTKIT_API_KEY", "dummy")
        .with("AGENTKIT_MODEL", model);
    match protocol.backend() {
        "claude" => Arc::new(agentkit_claude::Claude::builder().environment(env).build().unwrap()),
        "openai-chat" => {
            Arc::new(agentkit_openai_chat::OpenAiChat::builder().environment(env).build().unwrap())
        }
        _ => Arc::new(agentkit_openai::OpenAi::builder().environment(env).build().unwrap()),
    }
}

#[tokio::test]
async fn a_found_tool_runs_on_every_protocol_and_after_a_resume() {
    let f = Fixture::new();
    for protocol in Protocol::ALL {
        let mock = Mock::script([
            Reply::new().text("Hello."),
            Reply::new().thinking("Hm.").call("toolsearch", json!({"query": "get the forecasts"})),
            Reply::new().thinking("Found.").call(WEATHER, json!({})),
            Reply::new().text("Sunny."),
        ]);
        let all = || {
            let agent = Agent::builder().id("a").provider(provider(protocol, &mock));
            agent.tools(f.workspace.tools()).tools(tools(500))
        };
        all().build().unwrap().stream("Weather?").finish().await.unwrap();
        let without_search = mock.last().body.len();

        let sessions = SessionManager::new(MemoryStore::new());
        let agent = || {
            let agent = all().session_manager(sessions.clone()).hook(ToolSearch::new());
            let ask = |read_only| if read_only { Decision::Allow } else { Decision::Suspend };
            agent.approver(move |call| async move { ask(call.read_only) }).build().unwrap()
        };
        let session = agent().create_session(QueryOptions::new()).await.unwrap();
        let approval = session.stream("Weather?").finish().await.unwrap().approval.unwrap();
        let session = agent().resume_session(session.id()).await.unwrap();
        let resume = Resume::new().decide(approval.id, Decision::Allow);
        let summary = session.resume_turn(resume).finish().await.unwrap();
        assert_eq!(results(&summary.messages).last().unwrap(), "ran");

        let requests = mock.requests().split_off(1);
        let with_search = requests[0].body.len();
        println!("{protocol:?}: {with_search} bytes against {without_search}");
        assert!(with_search * 10 <= without_search);
        assert_eq!(
            requests[0].tools(),
            ["Read", "Grep", "Glob", "Write", "Edit", "Bash", "ToolSearch"]
        );
        assert!(requests[1].tools().contains(&WEATHER) && requests[1].tools().len() == 12);
        assert_eq!(requests[1].tools(), requests[2].tools());
        // Chat Completions has no way to add a tool later.
        assert_eq!(requests[1].extends(&requests[0]), protocol != Protocol::Chat);
        assert!(requests[2].extends(&requests[1]));
        mock.assert_valid();
    }
}

#[tokio::test]
async fn searches_rank_take_names_and_keep_the_offer_small() {
    let provider = obedient();
    let hook = ToolSearch::new().keep(["mcp__crm__record_1"]);
    let session = session(builder(&provider).tools(tools(200)).hook(hook)).await;
    let search = |query: &str| ("ToolSearch", json!({"query": query}));
    let names = |range: std::ops::Range<usize>| {
        range.map(|n| format!("mcp__crm__record_{n}")).collect::<Vec<_>>().join(",")
    };
    let queries = ["gets city weather", "zebra", &names(2..42), &names(42..82)].map(search);
    let found = run(&session, &queries).await;
    assert!(found[0].lines().nth(1).unwrap().starts_with(&format!("- {WEATHER}: ")));
    assert_has(&found[1], "199 tools, from crm (198), sky (1)");
    let offers = offers(&provider);
    assert_eq!(offers[0], ["mcp__crm__record_1", "ToolSearch"]);
    assert_eq!(offers[4].len(), 2 + 64);
    assert!(offers[3].contains(&WEATHER.into()) && !offers[4].contains(&WEATHER.into()));
}

#[tokio::test]
async fn a_few_tools_are_offered_as_they_are() {
    let provider = obedient();
    run(&session(builder(&provider).tools(tools(30)).hook(ToolSearch::new())).await, &[]).await;
    assert_eq!(offers(&provider)[0].len(), 30);
}

#[tokio::test]
async fn a_search_finds_other_forms_of_a_word_and_text_without_spaces() {
    let tool = |name: String, description: &str| {
        FunctionTool::raw(name, description, json!({"type": "object"}), |_, _| async { Ok("") })
    };
    let mut tools = vec![
        tool("mcp__s__list_order".into(), ""),
        tool("mcp__s__seikyu".into(), "顧客の請求書を検索します。"),
        tool("mcp__s__kokyaku".into(), "顧客を登録します。"),
        tool("mcp__s__create_entry".into(), ""),
    ];
    let mappings = (0..5).map(|n| format!("mcp__s__delete_archived_orders_mapping{n}"));
    tools.extend(mappings.map(|name| tool(name, "Deletes a mapping of archived orders.")));
    tools.extend((0..40).map(|n| tool(format!("mcp__s__list_thing{n}"), "Lists things.")));
    let session = session(builder(&obedient()).tools(tools).hook(ToolSearch::new())).await;
    for (query, name) in [
        ("list orders", "list_order"),
        ("請求書を探して", "seikyu"),
        ("creating entries", "create_entry"),
    ] {
        let found = run(&session, &[("ToolSearch", json!({"query": query}))]).await.remove(0);
        assert_has(&found, &format!("tools:\n- mcp__s__{name}:"));
    }
}
