//! Details of what is sent.

use agentkit::{
    Block, Claude, Effort, ErrorKind, Message, OpenAiChat, QueryOptions, Role, ToolChoice,
    ToolResult, ToolUse,
    openai_chat::Server,
    provider::{OutputFormat, Request},
};
use agentkit_mock::{Protocol, Reply};
use serde_json::{Value, json};

use crate::rig::{self, MODEL, sent, with_options};

async fn body(protocol: Protocol, request: Request) -> agentkit::Result<Value> {
    let mock = rig::agreeable();
    sent(&rig::provider(protocol, &mock), &mock, request).await
}

async fn chat_body(server: Server, request: Request) -> agentkit::Result<Value> {
    let mock = rig::agreeable();
    let chat = OpenAiChat::builder().base_url(mock.url()).server(server).build().unwrap();
    sent(&chat, &mock, request).await
}

fn step(calls: &[ToolUse], result: impl Fn(&ToolUse) -> ToolResult) -> [Message; 2] {
    [
        Message::new(Role::Assistant, calls.iter().cloned().map(Block::tool_use)),
        Message::new(Role::User, calls.iter().map(result).map(Block::tool_result)),
    ]
}

#[tokio::test]
async fn vendor_options_merge_with_ours_and_never_replace_them() {
    let options = |fields| QueryOptions::new().effort(Effort::Low).vendor("openai", fields);
    let fields = json!({
        "reasoning": {"summary": "auto"}, "include": ["file_search_call.results"],
        "tools": [{"type": "web_search"}], "store": true,
    });
    let merged = body(Protocol::Responses, with_options(MODEL, options(fields))).await.unwrap();
    assert_eq!(merged["reasoning"], json!({"effort": "low", "summary": "auto"}));
    assert_eq!(
        merged["include"],
        json!(["reasoning.encrypted_content", "file_search_call.results"])
    );
    assert_eq!(
        (&merged["tools"][2]["type"], &merged["store"]),
        (&json!("web_search"), &json!(true))
    );

    for (fields, name) in [
        (json!({"reasoning": {"effort": "high"}}), "`reasoning.effort`"),
        (json!({"stream": false}), "`stream`"),
        (json!({"input": []}), "`input`"),
        (json!({"tools": {}}), "`tools`"),
        (json!({"tools": [{"type": "function", "name": "first"}]}), "`first`"),
    ] {
        let error =
            body(Protocol::Responses, with_options(MODEL, options(fields))).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.message().contains(name), "{error}");
    }
}

#[tokio::test]
async fn claude_sends_betas_and_a_version_that_can_forbid_temperature() {
    let mock = rig::agreeable();
    let claude = Claude::builder().base_url(mock.url()).beta("a").version("2026-10-21");
    let claude = claude.build().unwrap();
    let options = QueryOptions::new().vendor("claude", json!({"betas": ["b"]}));
    let body = sent(&claude, &mock, with_options(MODEL, options)).await.unwrap();
    assert_eq!(body.get("betas"), None);
    assert_eq!(mock.last().header("anthropic-beta"), Some("a,b"));
    assert_eq!(mock.last().header("anthropic-version"), Some("2026-10-21"));
    let warm = with_options(MODEL, QueryOptions::new().temperature(1.0));
    assert_eq!(sent(&claude, &mock, warm).await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn claude_keeps_the_last_requests_cache_mark_however_many_blocks_follow() {
    let calls: Vec<_> = (0..30).map(|n| ToolUse::new(format!("c{n}"), "first", "{}")).collect();
    let mut request = with_options(MODEL, QueryOptions::new());
    step(&calls, |call| ToolResult::new(call, []))
        .into_iter()
        .for_each(|m| request.messages.push(m));
    let marked = |body: &Value| {
        let places = ["/tools/1", "/messages/0/content/0", "/messages/2/content/29"];
        let count = body.to_string().matches("cache_control").count();
        (count, places.map(|place| body.pointer(place).unwrap().get("cache_control").is_some()))
    };
    assert_eq!(marked(&body(Protocol::Claude, request.clone()).await.unwrap()), (3, [true; 3]));

    let own = json!({"cache_control": {"type": "ephemeral", "ttl": "1h"}});
    request.options = QueryOptions::new().vendor("claude", own).into();
    assert_eq!(marked(&body(Protocol::Claude, request).await.unwrap()), (1, [false; 3]));
}

#[tokio::test]
async fn claude_gets_as_many_strict_tools_as_fit_and_a_schema_that_does_not_as_text() {
    let mut request = rig::prompt();
    let tools = (0..22).map(|n| rig::tool(&format!("tool{n}"))).map(|mut tool| {
        tool.strict = true;
        tool
    });
    request.tools = tools.collect();
    let map = json!({"type": "object", "additionalProperties": {"type": "integer"}});
    request.output = Some(OutputFormat::new("counts", map.clone()).into());
    let body = body(Protocol::Claude, request).await.unwrap();
    let strict = body["tools"].as_array().unwrap().iter().filter(|tool| tool["strict"] == true);
    assert_eq!((strict.count(), body.get("output_config")), (20, None));
    assert!(body["system"][0]["text"].as_str().unwrap().ends_with(&map.to_string()));
}

#[tokio::test]
async fn a_server_call_that_will_never_be_answered_is_left_out() {
    let events = [
        json!({"type": "content_block_start", "index": 0, "content_block":
            {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}),
        json!({"type": "message_stop"}),
    ];
    let mock = rig::agreeable();
    mock.push([Reply::raw(200, events.map(|event| format!("data: {event}\n\n")).concat())]);
    let claude = rig::provider(Protocol::Claude, &mock);
    let reply = rig::call(&claude, rig::prompt()).await.end.unwrap();
    let body = sent(&claude, &mock, rig::follow_up(&reply.message)).await.unwrap();
    assert!(!body.to_string().contains("srvtoolu_1"), "{body}");
}

#[tokio::test]
async fn any_call_that_a_model_wrote_goes_back_in_a_valid_form() {
    let calls = [
        ToolUse::new("same", "functions.first", r#"{"path":"a"#),
        ToolUse::new("a:b", "", "[1]"),
        ToolUse::new("", "first", r#"{"n":1e999}"#),
        ToolUse::new("x".repeat(100), "é".repeat(100), r#"{"half":"\ud83d"}"#),
    ];
    let image = Block::image_data("image/bmp", [1].as_slice());
    let failed = |call: &ToolUse| {
        let mut result = ToolResult::error(call, " ");
        result.content.extend([image.clone(), Block::pdf_data(b"%PDF".as_slice())]);
        result
    };
    let mut request = rig::prompt();
    [step(&calls, failed), step(&calls, failed)]
        .into_iter()
        .flatten()
        .for_each(|m| request.messages.push(m));
    for protocol in Protocol::ALL {
        let text = body(protocol, request.clone()).await.unwrap().to_string();
        assert_eq!(text.matches("invalid_arguments").count(), 8, "{text}");
        assert_eq!(text.matches("image/bmp").count(), 8, "{text}");
        assert_eq!(text.matches("JVBERg==").count(), 8, "{text}");
    }
}

#[tokio::test]
async fn media_that_the_server_cannot_take_is_an_error_in_the_newest_prompt() {
    let with = |block| Request::new(MODEL, vec![Message::user("See this.").with(block)]);
    let bitmap = Block::image_data("image/bmp", [1].as_slice());
    let errors = [
        body(Protocol::Claude, with(bitmap.clone())).await,
        body(Protocol::Responses, with(bitmap)).await,
        body(Protocol::Chat, with(Block::pdf_url("https://example.com/a.pdf"))).await,
        chat_body(Server::deepseek(), with(Block::image_url("https://example.com/a.png"))).await,
    ];
    assert_eq!(errors.map(|error| error.unwrap_err().kind()), [ErrorKind::Unsupported; 4]);

    let mut later = with(Block::image_url("https://example.com/a.png"));
    later.messages.push(Message::assistant("A cat."));
    later.messages.push(Message::user("Thanks."));
    let text = chat_body(Server::deepseek(), later).await.unwrap().to_string();
    assert!(text.contains("was left out") && !text.contains("a.png"), "{text}");
}

#[tokio::test]
async fn a_server_that_ignores_a_choice_is_offered_nothing_else() {
    let choosing = |choice| with_options(MODEL, QueryOptions::new().tool_choice(choice));
    let named = chat_body(Server::llama_cpp(), choosing(ToolChoice::Tool("second".into()))).await;
    let named = named.unwrap();
    assert_eq!(named["tool_choice"], "required");
    assert_eq!(named["tools"].as_array().unwrap().len(), 1);
    assert_eq!(named["tools"][0]["function"]["name"], "second");
    let none = chat_body(Server::llama_cpp(), choosing(ToolChoice::None)).await.unwrap();
    assert_eq!((none.get("tools"), none.get("tool_choice")), (None, None));
}

#[tokio::test]
async fn effort_takes_each_servers_form() {
    let effort = |model, effort| with_options(model, QueryOptions::new().effort(effort));
    let older =
        body(Protocol::Claude, effort("claude-opus-4-7-20260416", Effort::Max)).await.unwrap();
    assert_eq!(older["thinking"], json!({"type": "adaptive"}));
    assert_eq!(older["output_config"], json!({"effort": "max"}));
    let plain = body(Protocol::Responses, effort("gpt-4o", Effort::None)).await.unwrap();
    assert_eq!(plain.get("reasoning"), None);
    let default = body(Protocol::Chat, with_options("gpt-6-luna", QueryOptions::new())).await;
    assert_eq!(default.unwrap()["reasoning_effort"], "none");
    let off = chat_body(Server::deepseek(), effort(MODEL, Effort::None)).await.unwrap();
    assert_eq!(off["thinking"], json!({"type": "disabled"}));
    let budget = with_options(MODEL, QueryOptions::new().budget_tokens(2000));
    let routed = chat_body(Server::openrouter(), budget).await.unwrap();
    assert_eq!(routed["reasoning"], json!({"max_tokens": 2000}));
}

#[tokio::test]
async fn ollama_is_not_asked_for_what_it_would_ignore() {
    let choosing = |choice| with_options(MODEL, QueryOptions::new().tool_choice(choice));
    let none = chat_body(Server::ollama(), choosing(ToolChoice::None)).await.unwrap();
    assert_eq!(none.get("tools"), None);
    for forced in [ToolChoice::Required, ToolChoice::Tool("first".into())] {
        let error = chat_body(Server::ollama(), choosing(forced)).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.message().contains("tool_choice"));
    }
    let mut request = rig::prompt();
    let schema = json!({"type": "object", "$defs": {"Unit": {"oneOf": [{"const": "m"}]}},
        "properties": {"unit": {"$ref": "#/$defs/Unit", "description": "Of length."}}});
    request.tools = [agentkit::ToolDefinition::new("measure", "Measures.", schema)].into();
    let body = chat_body(Server::ollama(), request).await.unwrap();
    let unit = json!({"description": "Of length.", "anyOf": [{"enum": ["m"]}]});
    let flat = json!({"type": "object", "properties": {"unit": unit}});
    assert_eq!(body["tools"][0]["function"]["parameters"], flat);
}

#[tokio::test]
async fn a_schema_beyond_openais_size_limits_is_sent_without_strict_mode() {
    fn object(fields: impl IntoIterator<Item = (String, Value)>) -> Value {
        let fields: serde_json::Map<_, _> = fields.into_iter().collect();
        json!({"type": "object", "properties": fields})
    }
    fn listing(count: usize, width: usize) -> Value {
        let values: Vec<_> = (0..count).map(|n| format!("{n:width$}")).collect();
        object([("p".into(), json!({"type": "string", "enum": values}))])
    }
    let text = || json!({"type": "string"});
    let limits: [(usize, &dyn Fn(usize) -> Value); 5] = [
        (1000, &|count| listing(count, 4)),
        (250, &|count| listing(count, 100)),
        (5000, &|count| object((0..count).map(|n| (n.to_string(), text())))),
        (120_000, &|length| object([("p".repeat(length), text())])),
        (10, &|levels| (0..levels).fold(text(), |inner, _| object([("p".into(), inner)]))),
    ];
    for (most, schema) in limits {
        for (size, strict) in [(most, 2), (most + 1, 0)] {
            let (mut request, mut tool) = (rig::prompt(), rig::tool("first"));
            (tool.input_schema, tool.strict) = (schema(size), true);
            request.tools = [tool].into();
            request.output = Some(OutputFormat::new("answer", schema(size)).into());
            for protocol in [Protocol::Responses, Protocol::Chat] {
                let body = body(protocol, request.clone()).await.unwrap().to_string();
                assert_eq!(body.matches(r#""strict":true"#).count(), strict, "{size}");
            }
        }
    }
}

#[tokio::test]
async fn an_effort_that_only_later_models_have_is_refused_on_both_openai_protocols() {
    for protocol in [Protocol::Responses, Protocol::Chat] {
        let asking = |model| with_options(model, QueryOptions::new().effort(Effort::XHigh));
        let error = body(protocol, asking("gpt-5.1")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        body(protocol, asking("gpt-5.2")).await.unwrap();
    }
}

#[tokio::test]
async fn claude_5_6_takes_larger_strict_schemas() {
    let fields: serde_json::Map<_, _> =
        (0..40).map(|n| (format!("p{n}"), json!({"type": "string"}))).collect();
    let schema = json!({"type": "object", "properties": fields});
    let mock = rig::agreeable();
    for (model, strict_tools, has_format) in
        [("claude-sonnet-5-6", 30, true), ("claude-sonnet-5-5", 20, false)]
    {
        let mut request = rig::with_options(model, QueryOptions::new());
        request.output = Some(agentkit::provider::OutputFormat::new("wide", schema.clone()).into());
        request.tools = (0..30)
            .map(|n| rig::tool(&format!("t{n}")))
            .map(|mut tool| {
                tool.strict = true;
                tool
            })
            .collect();
        let body =
            rig::sent(&rig::provider(Protocol::Claude, &mock), &mock, request).await.unwrap();
        let strict = body["tools"].as_array().unwrap().iter().filter(|tool| tool["strict"] == true);
        assert_eq!(
            (strict.count(), body["output_config"]["format"].is_object()),
            (strict_tools, has_format)
        );
    }
}

#[tokio::test]
async fn a_tuple_gets_the_items_that_openai_wants() {
    let pair = json!({"type": "array", "prefixItems": [{"type": "number"}]});
    let schema =
        json!({"type": "object", "properties": {"default": pair, "shape": {"const": pair}}});
    let mock = rig::agreeable();
    for protocol in [Protocol::Responses, Protocol::Chat] {
        let mut request = rig::prompt();
        request.tools = [agentkit::ToolDefinition::new("plot", "", schema.clone())].into();
        let body = rig::sent(&rig::provider(protocol, &mock), &mock, request).await.unwrap();
        let mut expected = schema.clone();
        expected["properties"]["default"]["items"] = json!({});
        let tool = &body["tools"][0];
        assert_eq!(tool.get("function").unwrap_or(tool)["parameters"], expected);
    }
}
