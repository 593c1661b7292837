//! Our requests to each host beside those in `sdk_requests.json`, which were captured from the
//! vendors' Python SDKs (anthropic 2.25.0 and openai 3.76.1) with dummy keys.

use agentkit::{
    Claude, Environment, Message, OpenAi, OpenAiChat, Provider, QueryOptions, claude,
    http::HttpOptions, openai, openai_chat, openai_chat::Server, provider::Request,
};
use futures::StreamExt;
use serde_json::{Value, json};

use crate::support::{assert_has, server};

const KEY: &str = "fake-api-key";
const TOKEN: &str = "fake-access-token";

/// The provider for a case, and its `Debug`, which shows its URL. `origin` replaces the host's.
fn provider(case: &str, origin: Option<&str>) -> (Box<dyn Provider>, String) {
    let (file, name) = case.split_once('/').unwrap();
    let region = if ["us", "eu", "us-east5"].contains(&name) { name } else { "global" };
    let env = Environment::from_iter([
        ("AGENTKIT_BASE_URL", origin.unwrap_or_default()),
        ("AWS_REGION", "us-east-1"),
        ("AWS_BEARER_TOKEN_BEDROCK", KEY),
        ("CLAUDE_CODE_USE_MANTLE", if name.starts_with("mantle") { "1" } else { "" }),
        ("CLOUD_ML_REGION", region),
        ("ANTHROPIC_VERTEX_PROJECT_ID", "example-project"),
        ("ANTHROPIC_FOUNDRY_RESOURCE", "example"),
        ("ANTHROPIC_FOUNDRY_API_KEY", KEY),
        ("ANTHROPIC_FOUNDRY_AUTH_TOKEN", if name == "entra" { TOKEN } else { "" }),
        ("AZURE_OPENAI_ENDPOINT", "https://example.openai.azure.com/"),
        ("AZURE_OPENAI_API_KEY", KEY),
        ("AZURE_OPENAI_AD_TOKEN", if name == "dated_entra" { TOKEN } else { "" }),
        ("GEMINI_API_KEY", KEY),
    ]);
    macro_rules! built {
        ($builder:expr) => {{
            let provider = $builder.environment(env).build().unwrap();
            let shown = format!("{provider:?}");
            (Box::new(provider), shown)
        }};
    }
    let claude = |host| {
        let builder = Claude::builder().host(host).version("2026-10-21").prompt_caching(false);
        if name.ends_with("beta") { builder.beta("example-beta-2026-01-01") } else { builder }
    };
    // The endpoints without a preset are reached through their whole URL.
    let url = cases()[case]["url"].as_str().unwrap().to_owned();
    let (own_origin, target) = split(&url);
    let url = format!("{}{target}", origin.unwrap_or(own_origin));
    let (responses, chat) = (OpenAi::builder(), OpenAiChat::builder());
    match (file, name) {
        ("claude-bedrock", _) => built!(claude(claude::Host::Bedrock)),
        ("claude-foundry", _) => built!(claude(claude::Host::Foundry)),
        ("claude-vertex", _) => built!(claude(claude::Host::Vertex).api_key(TOKEN)),
        ("gemini", "gemini_api") => built!(chat.host(openai_chat::Host::Gemini)),
        ("gemini", _) => built!(chat.server(Server::gemini()).base_url(url).api_key(TOKEN)),
        (_, "v1_responses") => built!(responses.host(openai::Host::Azure)),
        (_, "dated_entra") => built!(responses.host(openai::Host::Azure).base_url(url)),
        (_, "dated_responses") => {
            built!(responses.base_url(url).http(HttpOptions::new().header("api-key", KEY)))
        }
        (_, "dated_chat") => built!(chat.server(Server::azure()).base_url(url).api_key(KEY)),
        (_, "v1_chat" | "runtime_chat" | "mantle_chat") => built!(chat.base_url(url).api_key(KEY)),
        (_, "runtime_key") => built!(responses.host(openai::Host::Bedrock)),
        (_, "mantle_key") => {
            built!(responses.host(openai::Host::Bedrock).base_url(origin.unwrap_or(own_origin)))
        }
        ("openai-vertex", _) => built!(responses.base_url(url).api_key(TOKEN)),
        _ => panic!("{case} has no provider"),
    }
}

fn cases() -> Value {
    serde_json::from_str(include_str!("sdk_requests.json")).unwrap()
}

/// A URL's origin, and the rest.
fn split(url: &str) -> (&str, &str) {
    url.split_at(url.match_indices('/').nth(2).unwrap().0)
}

/// The SDK's body with what we write differently: Claude's prompt as a block, a typed item and
/// encrypted reasoning on Responses, and the request for usage on Chat Completions.
fn in_our_spelling(case: &str, mut body: Value) -> Value {
    if case.starts_with("claude") {
        body["messages"][0]["content"] = json!([{"type": "text", "text": "Hello"}]);
    } else if body["input"].is_array() {
        body["input"][0]["type"] = "message".into();
        body["input"][0]["content"] = json!([{"type": "input_text", "text": "Hello"}]);
        body["include"] = json!(["reasoning.encrypted_content"]);
    } else {
        body["stream_options"] = json!({"include_usage": true});
    }
    body
}

#[tokio::test]
async fn each_request_is_the_official_sdks() {
    let (mock, mut compared) = (server(), 0);
    for (case, expected) in cases().as_object().unwrap() {
        // We always stream, and agentkit-openai's `aws` test has the signed requests.
        if case.ends_with("not_streamed") || case.ends_with("sigv4") {
            continue;
        }
        let (origin, target) = split(expected["url"].as_str().unwrap());
        // This provider is never called.
        assert_has(&provider(case, None).1, &format!("Endpoint({origin}/"));

        let in_url = target.rsplit('/').next().and_then(|last| last.split(':').next());
        let model = expected["body"]["model"].as_str().or(in_url).unwrap();
        let mut request = Request::new(model, vec![Message::user("Hello")]);
        if case.starts_with("claude") {
            request.options = QueryOptions::new().max_tokens(64).into();
        }
        let events: Vec<_> = provider(case, Some(&mock.url())).0.generate(request).collect().await;
        assert!(events.iter().all(Result::is_ok), "{case}: {events:?}");

        let sent = mock.last();
        assert_eq!(sent.method, expected["method"], "{case}");
        assert_eq!(sent.target, target, "{case}");
        assert_eq!(sent.json, in_our_spelling(case, expected["body"].clone()), "{case}");
        let mut headers = expected["headers"].clone();
        headers["accept"] = "text/event-stream, application/json".into();
        let ours = sent.headers.iter().cloned();
        let ours =
            ours.filter(|(name, _)| !["host", "content-length", "user-agent"].contains(&&**name));
        assert_eq!(Value::from_iter(ours), headers, "{case}");
        compared += 1;
    }
    assert_eq!(compared, 23);
}
