use std::{sync::Arc, time::Duration};

use agentkit::{
    Agent, Claude, Environment, FunctionTool, OpenAi, OpenAiChat, Provider, http::HttpOptions, json,
};
use agentkit_mock::{Mock, Protocol, Reply, Request};

pub fn say(text: &str) -> Reply {
    Reply::new().text(text)
}

pub fn server() -> Mock {
    Mock::answer(|_| say("Hello."))
}

pub fn pointing_at(mock: &Mock, backend: &str) -> Environment {
    Environment::from_iter([("AGENTKIT_BACKEND", backend), ("AGENTKIT_BASE_URL", &mock.url())])
}

/// Runs one turn, which must reach `mock`, and gives its request.
pub async fn request_of(agent: &Agent, mock: &Mock) -> Arc<Request> {
    let before = mock.requests().len();
    assert_eq!(agent.stream("Hi").finish().await.unwrap().text, "Hello.");
    assert_eq!(mock.requests().len(), before + 1);
    mock.last()
}

pub fn agent_in(environment: Environment) -> Agent {
    Agent::builder().environment(environment).build().unwrap()
}

pub fn quick() -> HttpOptions {
    HttpOptions::new().first_retry_delay(Duration::from_millis(1))
}

pub fn provider(protocol: Protocol, mock: &Mock, http: HttpOptions) -> Arc<dyn Provider> {
    macro_rules! build {
        ($provider:ty) => {{
            let builder = <$provider>::builder().base_url(mock.url()).model("test-model");
            Arc::new(builder.api_key("sk-test-secret").http(http).build().unwrap())
        }};
    }
    match protocol {
        Protocol::Claude => build!(Claude),
        Protocol::Responses => build!(OpenAi),
        Protocol::Chat => build!(OpenAiChat),
    }
}

pub fn agent_with_clock(provider: impl Provider) -> Agent {
    let schema = json!({"type": "object", "properties": {}});
    let clock = FunctionTool::raw("clock", "Tells the time.", schema, |_, _| async { Ok("noon") });
    Agent::builder().provider(provider).tool(clock).build().unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
