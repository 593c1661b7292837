//! Backends by name. The registry is the process's, so each test registers names of its own.

use agentkit::{Agent, Error, ErrorKind, OpenAiChat, load_provider, register_provider};
use agentkit_mock::Protocol;

use crate::support::{agent_in, assert_has, pointing_at, provider, quick, request_of, server};

#[tokio::test]
async fn names_are_trimmed_and_case_blind_and_claude_is_the_default() {
    let mock = server();
    for (name, protocol) in [
        ("", Protocol::Claude),
        (" \t", Protocol::Claude),
        ("claude", Protocol::Claude),
        (" Claude\r\n", Protocol::Claude),
        ("openai", Protocol::Responses),
        ("OpenAI", Protocol::Responses),
        ("openai-responses", Protocol::Responses),
        (" OPENAI-Responses", Protocol::Responses),
        ("openai-chat", Protocol::Chat),
        ("OpenAI-Chat ", Protocol::Chat),
    ] {
        let environment = pointing_at(&mock, name);
        assert_eq!(load_provider(&environment).unwrap().describe(None).name, protocol.backend());
        assert_eq!(request_of(&agent_in(environment), &mock).await.protocol, protocol, "{name:?}");
    }
    let unset = [("AGENTKIT_BASE_URL", mock.url())].into_iter().collect();
    assert_eq!(request_of(&agent_in(unset), &mock).await.protocol, Protocol::Claude);
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    register_provider("listed", |env| OpenAiChat::builder().environment(env.clone()).build());
    let error = Agent::builder().environment(pointing_at(&server(), "gpt")).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_has(error.message(), "\"gpt\" is unknown; set AGENTKIT_BACKEND");
    let known: Vec<_> = error.message().rsplit(": ").next().unwrap().split(", ").collect();
    for name in ["claude", "openai", "openai-responses", "openai-chat", "listed"] {
        assert!(known.contains(&name), "{error}");
    }
}

#[tokio::test]
async fn an_explicit_provider_wins_and_takes_nothing_from_the_environment() {
    let (explicit, named) = (server(), server());
    for protocol in Protocol::ALL {
        for backend in ["claude", "no such backend"] {
            let environment = pointing_at(&named, backend)
                .with("AGENTKIT_MODEL", "unwanted")
                .with("AGENTKIT_API_KEY", "unwanted");
            let builder = Agent::builder().provider(provider(protocol, &explicit, quick()));
            let agent = builder.environment(environment).build().unwrap();
            let request = request_of(&agent, &explicit).await;
            assert_eq!(request.protocol, protocol);
            assert!(!format!("{request:?}").contains("unwanted"));
        }
    }
    assert_eq!(named.connections(), 0);
}

#[tokio::test]
async fn a_registered_loader_gets_the_environment_and_can_be_replaced() {
    let mock = server();
    let environment = pointing_at(&mock, "ACME").with("ACME_TOKEN", "t-1");
    register_provider(" Acme ", |env| {
        OpenAiChat::builder()
            .api_key(env.get("ACME_TOKEN").unwrap())
            .environment(env.clone())
            .build()
    });
    let first = agent_in(environment.clone());
    assert_eq!(request_of(&first, &mock).await.header("authorization"), Some("Bearer t-1"));

    register_provider("acme", |env| load_provider(&env.clone().with("AGENTKIT_BACKEND", "openai")));
    assert_eq!(request_of(&agent_in(environment), &mock).await.protocol, Protocol::Responses);
    assert_eq!(request_of(&first, &mock).await.protocol, Protocol::Chat);
}

#[test]
fn a_loaders_error_reaches_the_builder() {
    register_provider::<OpenAiChat>("locked", |_| Err(Error::new(ErrorKind::Auth, "log in first")));
    let error = Agent::builder().environment(pointing_at(&server(), "locked")).build().unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::Auth, "log in first"));
}
