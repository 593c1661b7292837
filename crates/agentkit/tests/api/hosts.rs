//! The presets for hosts. A provider at a host's own address is only ever built, never called, and
//! every provider that is called has a key, so none looks for a cloud's credentials.

use agentkit::{
    Block, Effort, Environment, Error, ErrorKind, Message, OpenAiChat, Provider, QueryOptions,
    json, load_provider,
    openai_chat::Host,
    provider::{OutputFormat, Request},
};
use agentkit_mock::{Dialect, Mock, Options, Protocol, Reply};
use futures::StreamExt;

use crate::support::{agent_in, agent_with_clock, assert_has, quick, request_of, say, server};

const VERTEX_PATH: &str =
    "/v1/projects/acme/locations/eu/publishers/anthropic/models/m:streamRawPredict";

/// Each backend, the variable of its key, and the path of its requests.
const HOSTS: [(&str, &str, &str); 11] = [
    ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", "/anthropic/v1/messages"),
    ("vertex", "AGENTKIT_API_KEY", VERTEX_PATH),
    ("foundry", "ANTHROPIC_FOUNDRY_API_KEY", "/anthropic/v1/messages"),
    ("azure", "AZURE_OPENAI_API_KEY", "/openai/v1/responses"),
    ("bedrock-openai", "AWS_BEARER_TOKEN_BEDROCK", "/openai/v1/responses"),
    ("gemini", "GOOGLE_API_KEY", "/v1beta/openai/chat/completions"),
    ("openrouter", "OPENROUTER_API_KEY", "/api/v1/chat/completions"),
    ("groq", "GROQ_API_KEY", "/openai/v1/chat/completions"),
    ("mistral", "MISTRAL_API_KEY", "/v1/chat/completions"),
    ("deepseek", "DEEPSEEK_API_KEY", "/v1/chat/completions"),
    ("ollama", "OLLAMA_API_KEY", "/v1/chat/completions"),
];

/// The backend, beside the vendors' own variables, which it must not read.
fn named(backend: &str) -> Environment {
    Environment::from_iter([
        ("AGENTKIT_BACKEND", backend),
        ("ANTHROPIC_API_KEY", "foreign"),
        ("OPENAI_API_KEY", "foreign"),
        ("ANTHROPIC_BASE_URL", "foreign"),
        ("OPENAI_BASE_URL", "foreign"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ])
}

fn at(mock: &Mock, backend: &str) -> Environment {
    named(backend)
        .with("AGENTKIT_BASE_URL", mock.url())
        .with("AGENTKIT_API_KEY", "general-key")
        .with("CLOUD_ML_REGION", "eu")
        .with("GOOGLE_CLOUD_PROJECT", "acme")
        .with_http(quick().max_retries(0))
}

async fn call(environment: &Environment, request: Request) -> Result<(), Error> {
    let events: Vec<_> = load_provider(environment)?.generate(request).collect().await;
    events.into_iter().try_for_each(|event| event.map(drop))
}

fn hello(model: &str) -> Request {
    Request::new(model, vec![Message::user("Hello")])
}

#[tokio::test]
async fn a_host_takes_its_own_key_or_the_general_one_and_keeps_its_path() {
    let mock = server();
    for (backend, variable, path) in HOSTS {
        let others = HOSTS.iter().map(|host| host.1);
        let all = others.fold(at(&mock, backend), |all, name| all.with(name, "foreign"));
        let own = all.with("AGENTKIT_MODEL", "m").with("AGENTKIT_API_KEY", "");
        let own = own.with(variable, "own-key");
        let general = own.clone().with("AGENTKIT_API_KEY", "general-key");
        for (environment, key) in [(own, "own-key"), (general, "general-key")] {
            let request = request_of(&agent_in(environment), &mock).await;
            assert_eq!((&*request.target, request.model()), (path, "m"), "{backend}");
            let bearer = request.header("authorization").and_then(|it| it.strip_prefix("Bearer "));
            assert_eq!(bearer.xor(request.header("x-api-key")), Some(key), "{backend}");
            assert!(!format!("{request:?}").contains("foreign"), "{backend}");
        }
    }
}

#[tokio::test]
async fn a_tool_loop_runs_on_every_host() {
    for (backend, ..) in HOSTS {
        let mock = Mock::script([Reply::new().call("clock", json!({})), say("Noon.")]);
        let provider = load_provider(&at(&mock, backend).with("AGENTKIT_MODEL", "m")).unwrap();
        assert_eq!(
            agent_with_clock(provider).stream("Time?").finish().await.unwrap().text,
            "Noon."
        );
        mock.assert_valid();
    }
}

#[tokio::test]
async fn a_hosts_own_url_variable_is_read_as_its_sdk_reads_it() {
    let mock = server();
    for (backend, variable, suffix, path) in [
        ("bedrock", "ANTHROPIC_BEDROCK_BASE_URL", "/gw", "/gw/anthropic/v1/messages"),
        ("bedrock", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "/anthropic", "/anthropic/v1/messages"),
        ("vertex", "ANTHROPIC_VERTEX_BASE_URL", "/v1/", VERTEX_PATH),
        ("foundry", "ANTHROPIC_FOUNDRY_BASE_URL", "/anthropic/", "/anthropic/v1/messages"),
        ("azure", "AZURE_OPENAI_ENDPOINT", "/", "/openai/v1/responses"),
        ("azure", "AZURE_OPENAI_ENDPOINT", "/openai/v1/", "/openai/v1/responses"),
        ("bedrock-openai", "AWS_BEDROCK_BASE_URL", "/openai/v1", "/openai/v1/responses"),
        ("ollama", "OLLAMA_HOST", "", "/v1/chat/completions"),
    ] {
        let environment = at(&mock, backend).with("AGENTKIT_MODEL", "m");
        let environment =
            environment.with("AGENTKIT_BASE_URL", "").with(variable, mock.url() + suffix);
        // A preset that missed the variable fails here, before it can send anything elsewhere.
        let environment = environment.with_http(quick().max_retries(0).proxy(mock.url()));
        let target = request_of(&agent_in(environment), &mock).await.target.clone();
        assert_eq!(target, mock.url() + path);
    }
}

#[test]
fn each_service_has_its_address() {
    for (host, ollama_host, url) in [
        (Host::OpenRouter, "", "https://openrouter.ai/api/v1"),
        (Host::Groq, "", "https://api.groq.com/openai/v1"),
        (Host::Mistral, "", "https://api.mistral.ai/v1"),
        (Host::DeepSeek, "", "https://api.deepseek.com/v1"),
        (Host::Ollama, "", "http://127.0.0.1:11434/v1"),
        (Host::Ollama, "0.0.0.0", "http://127.0.0.1:11434/v1"),
        (Host::Ollama, ":9", "http://127.0.0.1:9/v1"),
        (Host::Ollama, "[::1]", "http://[::1]:11434/v1"),
        (Host::Ollama, "gpu.example:9", "http://gpu.example:9/v1"),
        (Host::Ollama, "https://ollama.com", "https://ollama.com/v1"),
    ] {
        let environment = Environment::new().with("OLLAMA_HOST", ollama_host);
        let built = OpenAiChat::builder().host(host).api_key("k").environment(environment).build();
        assert_has(&format!("{built:?}"), &format!("({url}/chat/completions)"));
    }
}

#[test]
fn a_missing_or_bad_variable_is_named() {
    let key = ("AGENTKIT_API_KEY", "k");
    let cases: &[(_, &[_], _)] = &[
        ("bedrock", &[key], "set AWS_REGION or AWS_DEFAULT_REGION"),
        ("bedrock-openai", &[key], "set AWS_REGION"),
        ("bedrock", &[key, ("AWS_DEFAULT_REGION", "a.example/")], "AWS_DEFAULT_REGION does not"),
        ("bedrock", &[key, ("CLAUDE_CODE_USE_MANTLE", "maybe")], "CLAUDE_CODE_USE_MANTLE"),
        ("vertex", &[key], "set CLOUD_ML_REGION"),
        ("vertex", &[key, ("CLOUD_ML_REGION", "eu")], "set ANTHROPIC_VERTEX_PROJECT_ID"),
        ("foundry", &[key], "set ANTHROPIC_FOUNDRY_RESOURCE"),
        ("foundry", &[("ANTHROPIC_FOUNDRY_RESOURCE", "r")], "ANTHROPIC_FOUNDRY_API_KEY"),
        ("azure", &[key], "set AZURE_OPENAI_ENDPOINT"),
        ("azure", &[("AZURE_OPENAI_ENDPOINT", "https://r.openai.azure.com")], "_OPENAI_API_KEY"),
        ("gemini", &[], "GEMINI_API_KEY"),
        ("openrouter", &[], "OPENROUTER_API_KEY"),
        ("groq", &[], "GROQ_API_KEY"),
        ("mistral", &[], "MISTRAL_API_KEY"),
        ("deepseek", &[], "DEEPSEEK_API_KEY"),
        ("ollama", &[("OLLAMA_HOST", "box:port")], "OLLAMA_HOST"),
    ];
    for (backend, variables, expected) in cases {
        let environment = variables.iter().fold(named(backend), |all, (k, v)| all.with(*k, *v));
        let error = load_provider(&environment).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_has(error.message(), expected);
    }
}

#[tokio::test]
async fn a_models_limits_and_rules_follow_it_to_a_host() {
    let mock = server();
    let arn = "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-4-6-v1";
    for (backend, model, window) in [
        ("bedrock", None, Some(1_000_000)),
        ("bedrock", Some("us-gov.anthropic.claude-haiku-4-5-20251001-v1:0"), Some(200_000)),
        ("bedrock", Some(arn), Some(1_000_000)),
        ("vertex", Some("claude-haiku-4-5@20251001"), Some(200_000)),
        ("foundry", Some("claude-opus-4-6[1m]"), Some(1_000_000)),
        ("foundry", Some("my-deployment"), None),
        ("bedrock-openai", None, Some(1_050_000)),
        ("openrouter", Some("openai/gpt-4o"), Some(128_000)),
        ("openrouter", Some("google/gemini-2.5-pro"), Some(1_048_576)),
        ("gemini", Some("gemini-3.8-flash"), Some(1_048_576)),
        ("gemini", Some("gemini-flash-latest"), Some(1_048_576)),
        ("bedrock", Some("us.anthropic.claude-sonnet-4-5-20250929-v1:0"), Some(200_000)),
        ("openrouter", Some("anthropic/claude-opus-5.5:nitro"), Some(1_000_000)),
        ("openrouter", Some("anthropic/claude-haiku-4.5"), Some(200_000)),
        ("deepseek", Some("deepseek-v4-pro"), Some(1_000_000)),
        ("mistral", Some("mistral-medium-latest"), Some(262_144)),
    ] {
        let described = load_provider(&at(&mock, backend)).unwrap().describe(model);
        assert_eq!(described.context_window, window, "{backend} {model:?}");
    }
    for (backend, id, base_model) in [
        ("bedrock", "eu.anthropic.claude-opus-5-6", ""),
        ("bedrock-openai", "global.openai.gpt-6.2-sol", ""),
        ("foundry", "prod", "claude-opus-5-6"),
        ("azure", "prod", "gpt-6.2-sol"),
    ] {
        let environment = at(&mock, backend).with("AGENTKIT_MODEL", id);
        let environment = environment.with("AGENTKIT_BASE_MODEL", base_model);
        let mut request = hello(id);
        call(&environment, request.clone()).await.unwrap();
        assert_eq!(mock.last().model(), id);
        request.options = QueryOptions::new().temperature(0.5).into();
        assert_has(call(&environment, request).await.unwrap_err().message(), "no `temperature`");
    }
    let from_claude_code = at(&mock, "vertex").with("ANTHROPIC_MODEL", "claude-opus-4-6[1m]");
    let request = request_of(&agent_in(from_claude_code), &mock).await;
    assert_eq!(request.model(), "claude-opus-4-6");
    assert_eq!(request.json["anthropic_version"], "vertex-2023-10-16");
    call(&at(&mock, "vertex"), hello("../a?b")).await.unwrap();
    assert!(mock.last().target.ends_with("/models/..%2Fa%3Fb:streamRawPredict"));
}

#[tokio::test]
async fn strict_schemas_are_off_on_bedrock_and_have_a_switch() {
    let mock = server();
    let schema = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    for (backend, switch, strict) in [
        ("bedrock", "", false),
        ("bedrock", "1", true),
        ("vertex", "", true),
        ("vertex", "0", false),
    ] {
        let mut request = hello("m");
        request.output = Some(OutputFormat::new("place", schema.clone()).into());
        call(&at(&mock, backend).with("AGENTKIT_STRICT_SCHEMAS", switch), request).await.unwrap();
        let body = &mock.last().json;
        assert_eq!(body["output_config"]["format"].is_object(), strict, "{backend} {switch}");
        assert_has(&body["system"].to_string(), "city");
    }
}

#[tokio::test]
async fn what_a_host_lacks_is_refused_by_name_or_noted() {
    let mock = server();
    for (backend, vendor, field, name) in [
        ("bedrock", "claude", "tools", "web_search_20250305"),
        ("bedrock", "claude", "betas", "files-api-2025-04-14"),
        ("vertex", "claude", "tools", "code_execution_20250825"),
        ("bedrock-openai", "openai", "tools", "web_search"),
    ] {
        let element = if field == "tools" { json!({"type": name}) } else { json!(name) };
        let mut request = hello("m");
        request.options = QueryOptions::new().vendor(vendor, json!({field: [element]})).into();
        let error = call(&at(&mock, backend), request).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_has(error.message(), name);
    }
    assert_eq!(mock.connections(), 0);
    let linked = Message::user("See").with(Block::image_url("https://example.com/a.png"));
    for backend in ["bedrock", "vertex"] {
        let error = call(&at(&mock, backend), Request::new("m", vec![linked.clone()])).await;
        assert_has(error.unwrap_err().message(), "from its URL");
        let later = vec![linked.clone(), Message::assistant("Yes."), Message::user("And?")];
        call(&at(&mock, backend), Request::new("m", later)).await.unwrap();
        assert_has(&mock.last().body, "An attachment was left out");
    }
    call(&at(&mock, "foundry"), Request::new("m", vec![linked])).await.unwrap();
    assert_has(&mock.last().body, "a.png");
}

#[tokio::test]
async fn a_hosts_errors_have_our_kinds() {
    let aws = |status, kind: &str| {
        let reply = Reply::raw(status, r#"{"Message":"Why."}"#);
        reply.header("x-amzn-errortype", format!("{kind}:http://internal.example/"))
    };
    let google = r#"[{"error":{"code":429,"message":"Why.","status":"RESOURCE_EXHAUSTED"}}]"#;
    let azure = r#"{"error":{"code":"content_filter","message":"Why."}}"#;
    for (backend, reply, kind) in [
        ("bedrock", aws(403, "AccessDeniedException"), ErrorKind::Auth),
        ("bedrock", aws(408, "ModelTimeoutException"), ErrorKind::Timeout),
        ("bedrock", aws(424, "ModelErrorException"), ErrorKind::Overloaded),
        ("bedrock", aws(429, "ThrottlingException"), ErrorKind::RateLimited),
        ("bedrock", aws(400, "ValidationException"), ErrorKind::InvalidRequest),
        ("bedrock", aws(400, "ServiceQuotaExceededException"), ErrorKind::Quota),
        ("bedrock-openai", aws(424, "ModelErrorException"), ErrorKind::Overloaded),
        ("vertex", Reply::raw(429, google), ErrorKind::RateLimited),
        ("azure", Reply::raw(400, azure), ErrorKind::Refused),
    ] {
        let error = call(&at(&Mock::script([reply]), backend), hello("m")).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.message().ends_with("): Why."), "{error}");
    }
}

#[test]
fn bedrock_caps_the_input_and_has_its_own_ids_in_gov_cloud() {
    let mock = server();
    let on_bedrock = load_provider(&at(&mock, "bedrock-openai")).unwrap();
    assert_eq!(on_bedrock.describe(Some("global.openai.gpt-5.5")).max_input_tokens, Some(922_000));
    for (backend, id) in [
        ("bedrock", "us-gov.anthropic.claude-sonnet-5-6"),
        ("bedrock-openai", "us-gov.openai.gpt-6.2-sol"),
    ] {
        let provider = load_provider(&at(&mock, backend).with("AWS_REGION", "us-gov-west-1"));
        assert_eq!(provider.unwrap().describe(None).model.unwrap(), id);
    }
}

#[tokio::test]
async fn a_deployment_on_chat_completions_has_the_rules_of_its_model() {
    let mock = server();
    let deployed = at(&mock, "openai-chat")
        .with("AGENTKIT_MODEL", "support")
        .with("AGENTKIT_BASE_MODEL", "gpt-6-luna");
    let request = request_of(&agent_with_clock(load_provider(&deployed).unwrap()), &mock).await;
    assert_eq!((request.model(), &request.json["reasoning_effort"]), ("support", &json!("none")));
    for (model, sent) in [("support", "xhigh"), ("gpt-6.2-sol", "xhigh"), ("local", "max")] {
        let mut request = hello(model);
        request.options = QueryOptions::new().effort(Effort::Max).into();
        call(&deployed, request).await.unwrap();
        assert_eq!(mock.last().json["reasoning_effort"], sent, "{model}");
    }
}

#[tokio::test]
async fn only_deepseek_flash_gets_images() {
    let mock = Options::default().dialect(Dialect::DeepSeek).answer(|_| say("Hello."));
    let image = Block::image_data("image/png", agentkit_mock::png(1, 1));
    let ask = async |model| {
        let prompt = Message::new(agentkit::Role::User, [image.clone()]);
        call(&at(&mock, "deepseek"), Request::new(model, vec![prompt])).await
    };
    ask("deepseek-flash").await.unwrap();
    assert_eq!(mock.last().messages()[0]["content"][0]["type"], "image_url");
    assert_eq!(ask("deepseek-v4-pro").await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn a_prompt_that_ollama_cuts_is_an_overflow_on_every_protocol() {
    let mock =
        Options::default().dialect(Dialect::Ollama).context_limit(4096).answer(|_| say("Hello."));
    // The loopback server acts as the proxy, so this name is never looked up.
    let by_port = Protocol::ALL.map(|protocol| {
        let environment = at(&mock, protocol.backend()).with_http(quick().proxy(mock.url()));
        environment.with("AGENTKIT_BASE_URL", "http://ollama.invalid:11434")
    });
    let ask = async |environment: &Environment, text: String| {
        call(environment, Request::new("m", vec![Message::user(text)]))
            .await
            .err()
            .map(|error| error.kind())
    };
    for environment in by_port.iter().chain([&at(&mock, "ollama")]) {
        for (text, expected) in [
            ("Invoice total ".repeat(1000), None),
            ("Invoice total ".repeat(1600), Some(ErrorKind::ContextOverflow)),
            ("Invoice total ".repeat(18_000), Some(ErrorKind::ContextOverflow)),
        ] {
            assert_eq!(ask(environment, text).await, expected);
        }
    }
    // Old messages are dropped whole, which leaves any count. A rule of dashes has few tokens.
    let counted = |input| say("Hello.").usage(agentkit_mock::Usage { input, ..Default::default() });
    let mock = Mock::script([counted(1500), counted(1500), counted(1500)]);
    let long = "Invoice total ".repeat(1000);
    assert_eq!(ask(&at(&mock, "ollama"), long.clone()).await, Some(ErrorKind::ContextOverflow));
    assert_eq!(ask(&at(&mock, "ollama"), "-".repeat(50_000)).await, None);
    assert_eq!(ask(&at(&mock, "groq"), long).await, None);
}
