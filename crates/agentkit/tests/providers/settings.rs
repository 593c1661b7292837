//! Builders, the environment and what a provider says about itself.

use std::sync::Arc;

use agentkit::{
    Claude, Environment, ErrorKind, OpenAi, OpenAiChat, Provider, Result, openai_chat::Server,
};
use agentkit_mock::Protocol;

use crate::rig;

fn from(protocol: Protocol, variables: &[(&str, &str)]) -> Result<Arc<dyn Provider>> {
    let environment: Environment = variables.iter().copied().collect();
    Ok(match protocol {
        Protocol::Claude => Arc::new(Claude::builder().environment(environment.clone()).build()?),
        Protocol::Responses => {
            Arc::new(OpenAi::builder().environment(environment.clone()).build()?)
        }
        Protocol::Chat => Arc::new(OpenAiChat::builder().environment(environment.clone()).build()?),
    })
}

/// The vendor's variables for key and URL, and the other vendor's for the key.
fn names(protocol: Protocol) -> [&'static str; 3] {
    match protocol {
        Protocol::Claude => ["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "OPENAI_API_KEY"],
        _ => ["OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY"],
    }
}

#[test]
fn a_missing_key_or_bad_url_names_its_cure() {
    for protocol in Protocol::ALL {
        let [key, url, other_key] = names(protocol);
        let error = from(protocol, &[(other_key, "theirs"), (key, " ")]).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.message().contains(&format!("set AGENTKIT_API_KEY or {key}")), "{error}");

        let error = from(protocol, &[(url, "localhost:8080")]).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.message().starts_with(url) && error.message().contains("http://"), "{error}");
    }
}

#[tokio::test]
async fn our_variables_win_and_the_other_vendors_key_is_never_sent() {
    for protocol in Protocol::ALL {
        let (mock, [key, url, other_key]) = (rig::agreeable(), names(protocol));
        let base = mock.url();
        let key_sent = async |variables: &[(&str, &str)]| {
            rig::sent(&from(protocol, variables).unwrap(), &mock, rig::prompt()).await.unwrap();
            let request = mock.last();
            let sent = request.header("x-api-key").or(request.header("authorization"));
            sent.map(|key| key.trim_start_matches("Bearer ").to_owned())
        };
        assert_eq!(key_sent(&[(url, &base), (other_key, "theirs")]).await, None);
        assert_eq!(key_sent(&[(url, &base), (key, "vendor")]).await.unwrap(), "vendor");
        let both =
            [("AGENTKIT_BASE_URL", &*base), (url, "bad"), ("AGENTKIT_API_KEY", "ours"), (key, "x")];
        assert_eq!(key_sent(&both).await.unwrap(), "ours");
    }
}

#[tokio::test]
async fn a_server_decides_the_path_of_a_bare_host_and_the_header_of_the_key() {
    let mock = rig::agreeable();
    let builder = OpenAiChat::builder().server(Server::azure()).api_key("secret");
    let bare = builder.clone().base_url(mock.url()).build().unwrap();
    rig::sent(&bare, &mock, rig::prompt()).await.unwrap();
    assert_eq!(mock.last().target, "/openai/v1/chat/completions");
    assert_eq!(mock.last().header("api-key"), Some("secret"));

    let url = format!("{}/openai/deployments/d?api-version=1", mock.url());
    rig::sent(&builder.base_url(url).build().unwrap(), &mock, rig::prompt()).await.unwrap();
    assert_eq!(mock.last().target, "/openai/deployments/d/chat/completions?api-version=1");
}

#[test]
fn defaults_and_limits_are_described() {
    let url = ("AGENTKIT_BASE_URL", "http://127.0.0.1:9");
    let describe = |protocol, model| {
        let info = from(protocol, &[url]).unwrap().describe(model);
        (info.model.unwrap(), info.context_window, info.max_output_tokens)
    };
    let sonnet = ("claude-sonnet-5-6".into(), Some(1_000_000), Some(64_000));
    assert_eq!(describe(Protocol::Claude, None), sonnet);
    assert_eq!(describe(Protocol::Claude, Some("new")), ("new".into(), None, Some(32_000)));
    let sol = ("gpt-6.2-sol".into(), Some(1_050_000), Some(128_000));
    assert_eq!(describe(Protocol::Responses, None), sol);
    assert_eq!(describe(Protocol::Chat, None), ("default".into(), None, None));

    let chat = |server| OpenAiChat::builder().base_url(url.1).server(server).context_window(8192);
    let info = chat(Server::openai()).build().unwrap().describe(None);
    assert_eq!((info.model.as_deref(), info.context_window), (Some("gpt-6.1-terra"), Some(8192)));
    assert_eq!(chat(Server::ollama()).build().unwrap().describe(None).model, None);
    for protocol in Protocol::ALL {
        let named = from(protocol, &[url, ("AGENTKIT_MODEL", " Mine ")]).unwrap();
        assert_eq!(named.describe(None).model.unwrap(), "Mine");
    }
}

const LOOPBACK: [(&str, &str); 2] =
    [("AGENTKIT_BASE_URL", "http://127.0.0.1:9"), ("AGENTKIT_API_KEY", "dummy")];

#[test]
fn listed_models_have_their_windows() {
    let limits = |protocol, model| {
        let info = from(protocol, &LOOPBACK).unwrap().describe(Some(model));
        (info.context_window.unwrap(), info.max_input_tokens)
    };
    for (model, window) in [
        ("claude-opus-4-5-20251101", 200_000),
        ("claude-haiku-4-5", 200_000),
        ("claude-sonnet-4-5", 200_000),
        ("claude-sonnet-4-6", 1_000_000),
        ("claude-mythos-5-1", 1_000_000),
    ] {
        assert_eq!(limits(Protocol::Claude, model), (window, None), "{model}");
    }
    for (model, expected) in [
        ("gpt-6.1-terra", (1_050_000, Some(922_000))),
        ("gpt-5.4", (1_050_000, None)),
        ("gpt-5.5-pro", (1_050_000, None)),
        ("gpt-5.2-pro", (400_000, Some(272_000))),
        ("gpt-5.3-codex", (400_000, Some(272_000))),
        ("gpt-5.4-mini", (400_000, Some(272_000))),
        ("gpt-4.1", (1_047_576, None)),
        ("gpt-4o", (128_000, None)),
    ] {
        assert_eq!([Protocol::Responses, Protocol::Chat].map(|p| limits(p, model)), [expected; 2]);
    }
    let own =
        OpenAi::builder().environment(LOOPBACK.into_iter().collect()).context_window(2_000_000);
    assert_eq!(own.build().unwrap().describe(None).max_input_tokens, None);
}

#[test]
fn spans_name_the_vendor_of_a_known_server() {
    for (server, name) in [
        (Server::azure(), "azure.ai.openai"),
        (Server::deepseek(), "deepseek"),
        (Server::gemini(), "gcp.gemini"),
        (Server::groq(), "groq"),
        (Server::mistral(), "mistral_ai"),
        (Server::generic(), "openai"),
    ] {
        let chat = OpenAiChat::builder().environment(LOOPBACK.into_iter().collect()).server(server);
        assert_eq!(chat.build().unwrap().describe(None).span_name.unwrap(), name);
    }
}
